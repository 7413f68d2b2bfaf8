"""When a quantized weight's activations go to FP8, once the precision allows it. This holds for every route."""

from ..problem.problem import Problem
from ..problem.rows import row_class

_FEWEST_ROWS = 33  # the decode kernel's time is that of reading the weight
_FEWEST_ROWS_BY_RULE = 97
# On an H100, quantizing a row of x takes as long as FP8 saves on this many columns of the result, and its launch as
# long
# as it saves on this many multiplications.
_COLUMNS_TO_REPAY, _PRODUCTS_TO_REPAY = 1500, 4.2e9


def declines(problem: Problem) -> str | None:
    if problem.has_fp8_activations and not problem.sums_along_weights_k:
        return "the sum runs along the weight's N"
    if problem.has_fp8_activations and problem.m < _FEWEST_ROWS and not problem.batch_invariant:
        return f"FP8 gains nothing below {_FEWEST_ROWS} rows"
    return None


def reservation(problem: Problem) -> str | None:
    saved = row_class(problem.m) * problem.k * (problem.n - _COLUMNS_TO_REPAY)
    if problem.has_fp8_activations and (problem.m < _FEWEST_ROWS_BY_RULE or saved < _PRODUCTS_TO_REPAY):
        return "at this size, quantizing x costs more than FP8 saves"
    return None
