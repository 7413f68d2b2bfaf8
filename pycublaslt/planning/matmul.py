"""The two entry points: plan now and run later, or both at once."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from ..calls.call import Call
from ..calls.operands import Array, Operand, Signature, common_device, describe, read
from ..dtypes import DTypeLike
from ..errors import ArgumentTypeError
from ..precision import PrecisionLike
from ..problem.request import Request
from ..runtime.store import Memo
from ..runtime.streams import StreamLike
from .plan import ROLES, Plan, views_of
from .planner import memos, parse_tune

TuneLike: TypeAlias = str | Mapping[str, Any]

_one_shots: Memo[tuple[Any, ...], tuple[Plan, Call]] = Memo(2048)
memos.append(_one_shots)


def _factors_and_others(signature: Signature) -> dict[str, Operand]:
    operands = describe(signature)
    for role in sorted({"a", "b"} - operands.keys()):
        raise ArgumentTypeError(f"{role}: got None; pass an array")
    return operands


def plan_matmul(
    a: Array,
    b: Array,
    *,
    c: Array | None = None,
    alpha: float = 1.0,
    beta: float | None = None,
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
) -> Plan:
    """Plans `activation(alpha * (a_scale * a) @ (b_scale * b) + beta * c + bias) + residual`.

    Shapes follow `numpy.matmul`, and a `Spec` may stand for any array. The arrays are neither read nor written.
    `beta` defaults to 1 with `c`, and `workspace_limit` to 32 MiB. docs/plans.md explains `tune`.
    """
    request, mode = Request.parse(activation, out_dtype, precision, workspace_limit), parse_tune(tune)
    *_, signature = read(ROLES, (a, b, out, bias, c, residual, a_scale, b_scale, out_scale, amax_out))
    operands = _factors_and_others(signature)
    return Plan(views_of(operands), common_device(operands), request, mode, alpha, beta)


def matmul(
    a: Array,
    b: Array,
    *,
    c: Array | None = None,
    alpha: float | None = None,
    beta: float | None = None,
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
) -> Array:
    """`plan_matmul` and `Plan.execute` in one call. The plan is kept for the next call like this one."""
    request, mode = Request.parse(activation, out_dtype, precision, workspace_limit), parse_tune(tune)
    held, pointers, signature = read(
        ROLES, (a, b, out, bias, c, residual, a_scale, b_scale, out_scale, amax_out, scratch)
    )
    key = mode, request, signature
    if (found := _one_shots.get(key)) is None:
        operands = _factors_and_others(signature)
        plan = Plan(views_of(operands), common_device(operands), request, mode)
        found = _one_shots.keep(key, (plan, plan._call_for(operands)))
    plan, call = found
    call.run(held, pointers, stream, *plan._coefficients(alpha, beta))
    return held["out"] if out is None else out
