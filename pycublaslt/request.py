"""Checks a caller's arguments, and turns them into a `Problem`."""

import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from . import dtypes
from .dtypes import DType, DTypeLike
from .errors import ArgumentError, ArgumentTypeError
from .precision import Precision, resolve
from .problem import ACTIVATIONS, AXES, Problem
from .runtime.devices import Device
from .runtime.overlap import check_distinct_elements
from .runtime.views import View

DEFAULT_WORKSPACE_LIMIT = 32 << 20
WIDE_FLOATS = (DType.FP64, DType.FP32, DType.FP16, DType.BF16)
_HOST_CAPABILITY = (9, 0)  # host arrays are narrowed as they would be on this GPU


class Request(NamedTuple):
    """The options of a product that are not arrays."""

    activation: str | None
    out_dtype: DType | None
    precision: Precision
    workspace_limit: int

    @classmethod
    def parse(cls, activation: Any, out_dtype: DTypeLike, precision: Any, workspace_limit: Any) -> "Request":
        name = activation.lower() if isinstance(activation, str) else activation
        if not isinstance(name, str | None) or name not in ACTIVATIONS:
            raise ArgumentError(f"activation: got {activation!r}; use one of {ACTIVATIONS}")
        limit = DEFAULT_WORKSPACE_LIMIT if workspace_limit is None else count("workspace_limit", workspace_limit)
        element = None if out_dtype is None else dtypes.dtype(out_dtype, "out_dtype")
        return cls(name, element, Precision.parse(precision), limit)


def count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ArgumentTypeError(f"{name}: got {value!r}; pass an integer")
    if not 0 <= int(value) < 1 << 63:
        raise ArgumentError(f"{name}: got {value}; it must be from 0 to 2**63 - 1")
    return int(value)


def coefficient(name: str, value: Any, problem: Problem) -> float:
    """Checks alpha or beta."""
    if type(value) is not float:
        scalar = isinstance(value, numbers.Real) or (isinstance(value, np.generic) and value.dtype == DType.BF16.numpy)
        if not scalar:
            raise ArgumentTypeError(
                f"{name}: got {type(value).__name__}; pass a real number, or use a_scale for a factor in an array"
            )
        value = math.inf if isinstance(value, int) and abs(value) > DType.FP64.max else float(value)
    if not abs(value) <= problem.sum_type.max:
        raise ArgumentError(f"{name}: got {value}; it must be finite in {problem.sum_type}")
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
        if role in ("out", "c", "residual"):
            matrices[role] = _restore_axes(_broadcast(view, result_shape, "the result's"), a, b)
        elif role == "bias":
            if view.shape != (n,):
                raise ArgumentError(f"bias has shape {view.shape}; it needs one value for each column, ({n},)")
            matrices[role] = view.broadcast_to(full_shape)
        elif role in ("a_scale", "b_scale"):
            matrices[role] = _scale(view, tuple(batch), (m, 1) if role == "a_scale" else (1, n))
        elif role in ("out_scale", "amax_out"):
            if view.size != 1 or (role == "amax_out" and view.alignment < 4):
                raise ArgumentError(f"{role} has shape {view.shape}; it must be one aligned float32 value")
            matrices[role] = view._replace(shape=(), strides=()).broadcast_to((*batch, 1, 1))

    precision = resolve(request.precision, a.dtype, _HOST_CAPABILITY if device.is_host else device.capability)
    problem = Problem(device, precision, request.workspace_limit, a, b, out, request.activation)
    return problem.with_views(_simplify_batch(matrices)), out


def _check_types(views: Mapping[str, View], request: Request) -> DType:
    """Returns the result's type."""
    a, b = views["a"].dtype, views["b"].dtype
    if a is not b:
        raise ArgumentTypeError(f"a is {a} but b is {b}; their types must match, so cast one of them")
    out_dtype = request.out_dtype or a
    if "out" in views and views["out"].dtype is not out_dtype:
        given = views["out"].dtype
        raise ArgumentTypeError(
            f"out is {given}, but the result is {out_dtype}; pass out_dtype={str(given)!r} for that"
        )
    types = {role: view.dtype for role, view in views.items() if role != "out"} | {"out_dtype": out_dtype}
    for role, dtype in types.items():
        allowed = (DType.FP32,) if role.endswith(("_scale", "amax_out")) else WIDE_FLOATS
        if dtype not in allowed:
            raise ArgumentTypeError(f"{role} is {dtype}; it must be {' or '.join(map(str, allowed))}")
    return out_dtype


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


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    return len(shape) <= len(to) and all(size in (1, wanted) for size, wanted in zip(shape[::-1], to[::-1]))


def _broadcast(view: View, shape: tuple[int, ...], whose: str) -> View:
    if not _broadcasts(view.shape, shape):
        raise ArgumentError(f"{view.slot} has shape {view.shape}, which does not broadcast to {whose}, {shape}")
    return view.broadcast_to(shape)


def _scale(view: View, batch: tuple[int, ...], vector: tuple[int, int]) -> View:
    if view.size == 1:
        return view._replace(shape=(), strides=()).broadcast_to((*batch, *vector))
    if view.shape[-2:] != vector or not _broadcasts(view.shape[:-2], batch):
        raise ArgumentError(f"{view.slot} has shape {view.shape}; it must be one value, or {vector}")
    return view.broadcast_to((*batch, *vector))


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
