"""The entry points: plan now and run later, or both at once."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from ..calls.operands import Array, Operand, Signature, common_device, describe, read
from ..dtypes import DTypeLike
from ..errors import ArgumentTypeError
from ..precision import PrecisionLike
from ..problem.request import Request
from ..runtime.streams import StreamLike
from .plan import KEYWORDS, Plan, read_with, views_of
from .planner import parse_tune, warm_calls

TuneLike: TypeAlias = str | Mapping[str, Any]


def _factors_and_others(signature: Signature) -> dict[str, Operand]:
    operands = describe(signature)
    if missing := {"a", "b"} - operands.keys():
        raise ArgumentTypeError(f"{min(missing)}: got None; pass an array")
    return operands


def plan_matmul(
    a: Array,
    b: Array,
    *,
    c: Array | None = None,
    alpha: complex = 1.0,
    beta: complex | None = None,
    bias: Array | None = None,
    activation: str | None = None,
    residual: Array | None = None,
    a_scale: Array | None = None,
    b_scale: Array | None = None,
    out_scale: Array | None = None,
    amax_out: Array | None = None,
    out: Array | None = None,
    out_dtype: DTypeLike = None,
    precision: PrecisionLike = None,
    tune: TuneLike = "auto",
    workspace_limit: int | None = None,
    **operands: Array | None,
) -> Plan:
    """Plans `(activation(alpha * (a_scale * a) @ (b_scale * b) + beta * c + bias) + residual) / out_scale`.

    The arrays are neither read nor written, so a `Spec` may stand for any of them.

    Args:
        a, b: The factors, shaped as for `numpy.matmul`. `b` may be a `QuantizedWeight`'s transpose.
        c, residual: Added before and after the activation. They broadcast to the result, and `out` may be either.
        alpha, beta: Finite numbers, complex only if the factors are. `beta` defaults to 1 with `c`.
        bias: One value for each column.
        activation: "relu", "gelu" (the tanh form), "gelu_erf", "silu" or "relu2" (the square of ReLU).
        a_scale, b_scale: Float32: one value, or one for each row of `a` or column of `b`, or for each FP8 block.
        out_scale, amax_out: One float32 value each. The latter receives the largest magnitude before the former.
        out, out_dtype: Where the result goes, and its dtype, by default the factors'.
        precision: A `Precision`, its name, or an `AMPConfig`: the dtype in which the factors are multiplied.
        tune: "auto" takes a cached choice, or else picks one by rule. "heuristic" ignores the cache, and "cached"
            requires it. "measure" and "exhaustive" time the candidates, and cache the winner. A `Plan.choice` runs
            exactly that.
        workspace_limit: The most bytes of workspace for cuBLASLt, by default 32 MiB.
        operands: `offsets`, which makes it `grouped_matmul`'s product; any other operand in the table of stages.

    Example:
        plan = lt.plan_matmul(x, weight.T, bias=bias, activation="gelu", tune="measure")
        y = plan.execute(x, weight.T, bias=bias)
    """
    request, mode = Request.parse(activation, out_dtype, precision, workspace_limit), parse_tune(tune)
    arrays = (a, b, out, bias, c, residual, a_scale, b_scale, out_scale, amax_out, None)
    described = _factors_and_others(read_with(arrays, operands)[2])
    return Plan(views_of(described), common_device(described), request, mode, alpha, beta)


def matmul(
    a: Array,
    b: Array,
    *,
    c: Array | None = None,
    alpha: complex | None = None,
    beta: complex | None = None,
    bias: Array | None = None,
    activation: str | None = None,
    residual: Array | None = None,
    a_scale: Array | None = None,
    b_scale: Array | None = None,
    out_scale: Array | None = None,
    amax_out: Array | None = None,
    out: Array | None = None,
    out_dtype: DTypeLike = None,
    precision: PrecisionLike = None,
    tune: TuneLike = "auto",
    workspace_limit: int | None = None,
    scratch: Array | None = None,
    stream: StreamLike = None,
    **operands: Array | None,
) -> Array:
    """Runs `plan_matmul` and `Plan.execute` in one call, with the arguments of both. Returns `out`, or a new array.

    The plan is kept for the next call like this one.

    Example:
        y = lt.matmul(x, weight.T, bias=bias, activation="gelu")
    """
    request, mode = Request.parse(activation, out_dtype, precision, workspace_limit), parse_tune(tune)
    arrays = (a, b, out, bias, c, residual, a_scale, b_scale, out_scale, amax_out, scratch)
    held, pointers, signature = read_with(arrays, operands) if operands else read(KEYWORDS, arrays)
    key = mode, request, signature
    if (found := warm_calls.get(key)) is None:
        described = _factors_and_others(signature)
        plan = Plan(views_of(described), common_device(described), request, mode)
        found = warm_calls.keep(key, (plan, plan._call_for(described)))
    plan, call = found
    call.run(held, pointers, stream, *plan._coefficients(alpha, beta))
    return held["out"] if out is None else out
