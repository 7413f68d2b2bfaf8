"""Checks a caller's arguments, and turns them into a `Problem`."""

import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .. import dtypes
from ..calls.overlap import check_distinct_elements
from ..dtypes import DType, DTypeLike
from ..errors import ArgumentError, ArgumentTypeError, UnsupportedError
from ..policies import QuantPolicy, is_upright
from ..precision import AMPConfig, Precision, capability_of, resolve
from ..runtime.devices import Device
from ..views import View, ceil_div
from .problem import ACTIVATIONS, AXES, SCALE_BLOCK, Problem

DEFAULT_WORKSPACE_LIMIT = 32 << 20
WIDE_FLOATS = (DType.FP64, DType.FP32, DType.FP16, DType.BF16)
FP8_TYPES = (DType.FP8_E4M3, DType.FP8_E5M2)
_LONGEST_INTEGER_SUM = (1 << 17) - 1  # 2^17 products of -128 and -128 overflow INT32


class Request(NamedTuple):
    """The options of a product that are not arrays."""

    activation: str | None
    out_dtype: DType | None
    precision: Precision
    workspace_limit: int
    fast_accumulation: bool = False
    # For layers:
    mixed_types: bool = False  # a and b may differ, because the precision converts them
    a_is_gradient: bool = False
    adds_to_bias_grad: bool = False
    rows_axis: str = "m"

    @classmethod
    def parse(cls, activation: Any, out_dtype: DTypeLike, precision: Any, workspace_limit: Any) -> "Request":
        name = activation.lower() if isinstance(activation, str) else activation
        if not isinstance(name, str | None) or name not in ACTIVATIONS:
            raise ArgumentError(f"activation: got {activation!r}; use one of {ACTIVATIONS}")
        limit = DEFAULT_WORKSPACE_LIMIT if workspace_limit is None else count("workspace_limit", workspace_limit)
        element = None if out_dtype is None else dtypes.dtype(out_dtype, "out_dtype")
        if precision is None:
            return cls(name, element, Precision.DEFAULT, limit)
        amp = precision if isinstance(precision, AMPConfig) else AMPConfig(precision)
        return cls(name, element, amp.precision, limit, amp.fast_accumulation)


def count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ArgumentTypeError(f"{name}: got {value!r}; pass an integer")
    if not 0 <= int(value) < 1 << 63:
        raise ArgumentError(f"{name}: got {value}; it must be from 0 to 2**63 - 1")
    return int(value)


def check_type(name: str, found: DType, allowed: tuple[DType, ...] = WIDE_FLOATS) -> None:
    if found not in allowed:
        raise ArgumentTypeError(f"{name} is {found}; it must be {' or '.join(map(str, allowed))}")


def coefficient(name: str, value: Any, problem: Problem) -> float:
    """Checks alpha or beta."""
    if type(value) is not float:
        scalar = isinstance(value, numbers.Real) or (isinstance(value, np.generic) and value.dtype == DType.BF16.numpy)
        if not scalar:
            raise ArgumentTypeError(
                f"{name}: got {type(value).__name__}; pass a real number, or use a_scale for a factor in an array"
            )
        value = math.inf if isinstance(value, int) and abs(value) > DType.FP64.max else float(value)
    real = DType.FP64 if problem.a.dtype is DType.FP64 else DType.FP32
    if not abs(value) <= real.max:
        raise ArgumentError(f"{name}: got {value}; it must be finite in {real}")
    if problem.out.dtype is DType.INT32 and value not in ((1,) if name == "alpha" else (0, 1)):
        raise ArgumentError(f"{name}: got {value}, but an int32 result is exact and unscaled; pass a float out_dtype")
    if name == "beta" and value and problem.c is None:
        raise ArgumentError(f"beta: got {value}, but there is no c for it to scale; pass c, or leave beta out")
    return value


def make_problem(views: Mapping[str, View], device: Device, request: Request) -> tuple[Problem, View]:
    """The problem, and its result as the caller sees it."""
    a, b = views["a"], views["b"]
    out_dtype = _check_types(views, request)
    matrices, full_shape, result_shape = _as_matrices(a, b)
    out = views.get("out") or View.dense("out", out_dtype, result_shape)
    if out.shape != result_shape:
        raise ArgumentError(f"out has shape {out.shape}, but a @ b has {result_shape}; pass an array of that shape")
    check_distinct_elements(out)

    *batch, m, n = full_shape
    for role, view in {**views, "out": out}.items():
        if role in ("out", "c", "residual", "preactivation", "saved", "activated"):
            matrices[role] = _restore_axes(broadcast(view, result_shape, "the result's"), a, b)
        elif role == "bias":
            if view.shape != (n,):
                raise ArgumentError(f"bias has shape {view.shape}; it needs one value for each column, ({n},)")
            matrices[role] = view.broadcast_to(full_shape)
        elif role in ("a_scale", "b_scale"):
            blocks = ceil_div(a.shape[-1], SCALE_BLOCK)
            shapes = (
                [(m, 1), (m, blocks)]
                if role == "a_scale"
                else [(1, n), (blocks, n), (blocks, ceil_div(n, SCALE_BLOCK))]
            )
            matrices[role] = _scale(view, tuple(batch), shapes if a.dtype.is_fp8 else shapes[:1])
        elif role == "bias_grad":
            matrices[role] = view.broadcast_to((*batch, 1, n))
        elif role in ("out_scale", "amax_out"):
            if view.size != 1 or (role == "amax_out" and view.alignment < 4):
                raise ArgumentError(f"{role} has shape {view.shape}; it must be one aligned float32 value")
            matrices[role] = view._replace(shape=(), strides=()).broadcast_to((*batch, 1, 1))

    precision = resolve_for(request.precision, a, b, device)
    problem = Problem(
        *(device, precision, request.workspace_limit, a, b, out, request.activation),
        fast_accumulation=request.fast_accumulation,
        adds_to_bias_grad=request.adds_to_bias_grad,
        gradient="a" if request.a_is_gradient and precision is Precision.FP8 else None,
        rows_axis=request.rows_axis,
    ).with_views(_simplify_batch(matrices))
    _check_arithmetic(problem)
    return problem, out


def check_precision_suits(asked: Precision, policy: QuantPolicy) -> None:
    if asked is Precision.FP8 and not policy._code.takes_fp8:
        raise UnsupportedError(
            f'precision: "fp8" would round {policy.code} codes to E4M3; leave it out, or use lt.PerChannelFp8()'
        )


def resolve_for(asked: Precision, a: View, b: View, device: Device) -> Precision:
    if not b.packed:
        return resolve(asked, a.dtype, b.dtype, capability_of(device))
    check_precision_suits(asked, b.packed.policy)
    resolved = resolve(asked, a.dtype, a.dtype, capability_of(device))
    # These two forbid rounding the weight to the activations' 16 bits.
    return asked if asked in (Precision.FP32, Precision.TF32) and a.dtype.bits == 16 else resolved


def _check_types(views: Mapping[str, View], request: Request) -> DType:
    """Returns the result's type."""
    a, b = views["a"].dtype, views["b"].dtype
    if views["b"].packed:
        if a not in WIDE_FLOATS:
            raise ArgumentTypeError(f"a is {a}; a quantized weight takes {' or '.join(map(str, WIDE_FLOATS))}")
    elif a is not b and not (a.is_fp8 and b.is_fp8) and not request.mixed_types:
        raise ArgumentTypeError(f"a is {a} but b is {b}; their types must match, so cast one of them")
    if not a.is_float and a is not DType.INT8:
        raise ArgumentTypeError(f"a and b are {a}; they must be of a float type, or int8")
    out_dtype = request.out_dtype or (DType.BF16 if a.is_fp8 else DType.INT32 if a is DType.INT8 else a)
    if "out" in views and (given := views["out"].dtype) is not out_dtype:
        raise ArgumentTypeError(
            f"out is {given}, but the result is {out_dtype}; pass out_dtype={str(given)!r} for that"
        )
    if out_dtype is DType.INT32 and a is DType.INT8:
        for name in sorted(views.keys() - {"a", "b", "c", "out"}) + ["activation"] * bool(request.activation):
            raise ArgumentError(f"{name} cannot apply to an int32 result, which is exact; pass a float out_dtype")
    elif not out_dtype.is_float:
        raise ArgumentTypeError(f"out_dtype is {out_dtype}; it must be a float type, or int32 for int8 operands")
    for role, view in views.items():
        allowed: tuple[DType, ...] = WIDE_FLOATS if out_dtype.is_float else (DType.INT32,)
        if role.endswith(("_scale", "amax_out")):
            allowed = (DType.FP32,)
        if role not in ("a", "b", "out"):
            check_type(role, view.dtype, allowed)
    return out_dtype


def _check_arithmetic(problem: Problem) -> None:
    in_fp8, blocks = problem.factor_types[0].is_fp8, problem.scale_kind == "block"
    if problem.fast_accumulation and (blocks or not in_fp8):
        raise ArgumentError(
            "precision: fast_accumulation applies only to FP8 products without block scales; leave it out here"
        )
    if blocks and not in_fp8:
        raise UnsupportedError(
            "a_scale, b_scale: block scales need FP8 products; leave precision out, and keep one operand in E4M3"
        )
    if problem.precision is Precision.FP8 and (problem.a_scale or problem.b_scale):
        raise ArgumentError('a_scale, b_scale: precision="fp8" makes its own scales; pass FP8 operands to use yours')
    if problem.may_narrow and not is_upright(problem.b.T) and not problem.gradient:
        raise UnsupportedError('precision: "fp8" needs the sum to run along the weight\'s K; pass b.T, or leave it out')
    if problem.sum_type is DType.INT32 and problem.k > _LONGEST_INTEGER_SUM:
        raise UnsupportedError(
            f"a has {problem.k} columns, and int32 sums of more than {_LONGEST_INTEGER_SUM} can overflow; split K"
        )


def _as_matrices(a: View, b: View) -> tuple[dict[str, View], tuple[int, ...], tuple[int, ...]]:
    """a and b with all batch axes, the result's shape with both matrix axes, and its shape by NumPy's rules."""
    for view in (a, b):
        if not view.shape:
            raise ArgumentError(f"{view.slot} is a scalar; a product needs at least one axis, and alpha scales it")
    left = a.broadcast_to((1, *a.shape)) if len(a.shape) == 1 else a
    right = b.broadcast_to((1, *b.shape)).T if len(b.shape) == 1 else b
    (m, k), (depth, n) = left.shape[-2:], right.shape[-2:]
    if k != depth:
        hint = "; for a weight stored as [N, K], pass b.T" if k == n else ""
        raise ArgumentError(f"a has shape {a.shape} and b has {b.shape}: a's {k} columns need as many rows in b{hint}")
    try:
        batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2]) if len(a.shape) > 2 or len(b.shape) > 2 else ()
    except ValueError:
        raise ArgumentError(f"a has shape {a.shape} and b has {b.shape}: their batch axes do not broadcast") from None
    result_shape = (*batch, *((m,) if len(a.shape) > 1 else ()), *((n,) if len(b.shape) > 1 else ()))
    return (
        {"a": left.broadcast_to((*batch, m, k)), "b": right.broadcast_to((*batch, k, n))},
        (*batch, m, n),
        result_shape,
    )


def _restore_axes(view: View, a: View, b: View) -> View:
    """Gives an array of the result's shape the axes that one-dimensional operands drop."""
    shape, strides = view.shape, view.strides
    if len(b.shape) == 1:
        shape, strides = (*shape, 1), (*strides, 0)
    if len(a.shape) == 1:
        shape, strides = (*shape[:-1], 1, shape[-1]), (*strides[:-1], 0, strides[-1])
    return view._replace(shape=shape, strides=strides)


def broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    return len(shape) <= len(to) and all(size in (1, wanted) for size, wanted in zip(shape[::-1], to[::-1]))


def broadcast(view: View, shape: tuple[int, ...], whose: str) -> View:
    if not broadcasts(view.shape, shape):
        raise ArgumentError(f"{view.slot} has shape {view.shape}, which does not broadcast to {whose}, {shape}")
    return view.broadcast_to(shape)


def _scale(view: View, batch: tuple[int, ...], shapes: list[tuple[int, int]]) -> View:
    """One value counts as the first of the allowed shapes."""
    if view.size == 1:
        return view._replace(shape=(), strides=()).broadcast_to((*batch, *shapes[0]))
    if view.shape[-2:] not in shapes or not broadcasts(view.shape[:-2], batch):
        listed = " or ".join(map(str, dict.fromkeys(shapes)))
        raise ArgumentError(f"{view.slot} has shape {view.shape}; it must be one value, or {listed}")
    return view.broadcast_to((*batch, *view.shape[-2:]))


def _simplify_batch(views: dict[str, View]) -> dict[str, View]:
    """Merges batch axes with each other, and into the rows where one b serves them all."""
    for axis in reversed(range(len(views["out"].shape) - 2)):
        into_rows = axis == len(views["out"].shape) - 3
        merged = {}
        for role, view in views.items():
            if into_rows and AXES[role][0] != "m":
                shape, strides = view.shape, view.strides
                rest = view._replace(shape=(*shape[:axis], *shape[-2:]), strides=(*strides[:axis], *strides[-2:]))
                joined = None if view.steps[axis] else rest
            else:
                joined = view.merge_axes(axis, axis + 2)
            if joined is None:
                break
            merged[role] = joined
        else:
            views = merged
    return {role: view._replace(strides=view.steps) for role, view in views.items()}
