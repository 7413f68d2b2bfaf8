"""The entry points: plan now and run later, or both at once."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from ..calls.operands import Array, Operand, common_device, describe
from ..dtypes import DTypeLike
from ..errors import ArgumentTypeError
from ..precision import PrecisionLike
from ..problem.request import Request
from ..quant.weight import QuantizedWeight
from ..runtime.streams import StreamLike
from .lists import Lists
from .plan import Plan, read_call, views_of
from .planner import Tune, parse_tune, warm_calls

TuneLike: TypeAlias = str | Mapping[str, Any]


def _plan(operands: Mapping[str, Operand], request: Request, tune: Tune, alpha: Any = None, beta: Any = None) -> Plan:
    views, lists = views_of(operands), Lists.among(operands)
    if missing := {"a", "b"} - views.keys() - lists.views.keys():
        raise ArgumentTypeError(f"{min(missing)}: got None; pass an array")
    return Plan(views, common_device(operands), request, tune, alpha, beta, lists)


def plan_matmul(
    a: Array,
    b: Array,
    *,
    c: Array | None = None,
    alpha: complex | Array = 1.0,
    beta: complex | Array | None = None,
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
        a, b: The factors, shaped as for `numpy.matmul`. `b` may be a `QuantizedWeight`'s transpose. These
            and `out` may be lists of matrices that are alike, one for each GEMM of a batch.
        c, residual: Added before and after the activation. They broadcast to the result, and `out` may be either.
        alpha, beta: Finite numbers, complex only if the factors are, or arrays of one element, which are read on
            the device. `beta` defaults to 1 with `c`.
        bias: One value for each column: [N], or [..., 1, N] to give each GEMM of a batch its own.
        activation: "relu", "gelu" (the tanh form), "gelu_erf", "silu" or "relu2" (the square of ReLU).
        a_scale, b_scale: Float32: one value, or one for each row of `a` or column of `b`, or for each FP8 block.
            For MXFP8, MXFP4 and NVFP4, the scales of `quantize_blocks`.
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
    (_, _, signature), alpha, beta = read_call(arrays, alpha, beta, operands)
    return _plan(describe(signature), request, mode, alpha, beta)


def matmul(
    a: Array,
    b: Array,
    *,
    c: Array | None = None,
    alpha: complex | Array | None = None,
    beta: complex | Array | None = None,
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
    (held, pointers, signature), alpha, beta = read_call(arrays, alpha, beta, operands)
    key = mode, request, signature
    if (found := warm_calls.get(key)) is None:
        plan = _plan(described := describe(signature), request, mode)
        found = warm_calls.keep(key, (plan, plan._call_for(described)))
    plan, call = found
    call.run(held, pointers, stream, *plan._coefficients(alpha, beta))
    return held["out"] if out is None else out


# It is set here because `quant/` comes before plans in the order of imports.
QuantizedWeight.__rmatmul__ = lambda weight, x: matmul(x, weight)  # type: ignore[attr-defined]
