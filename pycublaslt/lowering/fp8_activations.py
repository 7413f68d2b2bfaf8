"""When a quantized weight's activations go to FP8, once the precision allows it. This holds for every route."""

from ..problem.problem import Problem
from ..problem.rows import grouped_class, row_class, rows_per_group
from ..runtime.devices import Device

_FEWEST_ROWS = 33  # the decode kernel's time is that of reading the weight
_FEWEST_ROWS_BY_RULE = 97
# Measured on an H100, and taken to hold elsewhere in proportion to a GPU's balance, which is its tensor cores' FLOP for
# each byte of memory traffic. Quantizing a row of x takes as long as FP8 saves on this many columns of the result for
# each unit of balance, and its launch as long as FP8 saves on the multiplications of this many seconds at peak.
_COLUMNS_TO_REPAY, _SECONDS_TO_REPAY = 4.7, 3.9e-6
# Without wgmma, other codes must first be converted to E4M3 for cuBLASLt, which moves this many bytes for each.
_BYTES_TO_CONVERT = 2.5
_H100 = Device(0, "H100", (9, 0), 132)  # on the CPU, the reference narrows x where this GPU would


def _rows_per_weight(problem: Problem) -> float:
    return rows_per_group(problem.m, problem.groups) if problem.groups else problem.m


def declines(problem: Problem) -> str | None:
    if problem.has_fp8_activations and not problem.sums_along_weights_k:
        return "the sum runs along the weight's N"
    if problem.has_fp8_activations and _rows_per_weight(problem) < _FEWEST_ROWS and not problem.batch_invariant:
        return f"FP8 gains nothing below {_FEWEST_ROWS} rows"
    return None


def reservation(problem: Problem) -> str | None:
    if not problem.has_fp8_activations:
        return None
    device = _H100 if problem.device.is_host else problem.device
    rows = grouped_class(problem.m) if problem.groups else row_class(problem.m)
    peak = device.flops(device.architecture.gemm_rate)
    balance = peak / device.bandwidth
    uses = round(problem.m / max(problem.a.shape[-2], 1))  # experts quantize a token once for all its slots
    saved = rows * problem.k * (problem.n - _COLUMNS_TO_REPAY * balance / max(uses, 1))
    if _rows_per_weight(problem) < _FEWEST_ROWS_BY_RULE or saved < _SECONDS_TO_REPAY * peak:
        return "at this size, quantizing x costs more than FP8 saves"
    if not (device.architecture.has_wgmma or problem.weight.format.is_plain_fp8) and rows < _BYTES_TO_CONVERT * balance:
        return "at this size, converting the weight to FP8 costs more than that saves"
    return None
