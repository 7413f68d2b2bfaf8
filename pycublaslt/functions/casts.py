"""`cast`, and the way in which it and the other small functions run."""

import numbers
from collections.abc import Callable, Hashable, Mapping

from .. import dtypes
from ..arguments import broadcast
from ..calls.call import Call
from ..calls.operands import Array, Operand, common_device, describe, read
from ..dtypes import DType, DTypeLike
from ..errors import ArgumentError, ArgumentTypeError
from ..runtime.devices import Device, using
from ..runtime.store import Memo
from ..runtime.streams import StreamLike
from ..steps.finish import Finish
from ..views import View

_calls: Memo[Hashable, Call] = Memo(1024)


def run_op(
    key: Hashable,
    arrays: Mapping[str, Array | None],
    prepare: Callable[[dict[str, Operand], Device], Call],
    stream: StreamLike,
    alpha: float = 1.0,
) -> dict[str, Array]:
    """Runs the call that `prepare` makes, once for each `key` and signature. Returns the arrays, results included."""
    first = next(iter(arrays))
    if arrays[first] is None:
        raise ArgumentTypeError(f"{first}: got None; pass an array")
    held, pointers, signature = read(arrays, arrays.values())
    if (call := _calls.get((key, signature))) is None:
        operands = describe(signature)
        device = common_device(operands)
        with using(device):
            call = _calls.keep((key, signature), prepare(operands, device))
    call.run(held, pointers, stream, alpha)
    return held


def elementwise(views: Mapping[str, View], alpha_power: int = 0) -> Finish:
    """Returns a finish for arrays of one shape with any number of axes, which are merged where all allow it."""
    shape = views["out"].shape
    joined = {role: view.broadcast_to((1, 1, *shape)) for role, view in views.items()}
    for axis in reversed(range(1, len(shape) + 1)):
        merged = {role: view.merge_axes(axis, axis + 2) for role, view in joined.items()}
        if all(merged.values()):
            joined = {role: view for role, view in merged.items() if view}
    if len(joined["out"].shape) > 2:
        joined = {role: view._replace(shape=view.shape[1:], strides=view.strides[1:]) for role, view in joined.items()}
    return Finish(joined, alpha_power=alpha_power)


def cast(
    x: Array,
    dtype: DTypeLike,
    scale: Array | float | None = None,
    *,
    out: Array | None = None,
    stream: StreamLike = None,
) -> Array:
    """Returns `x / scale` in another dtype, rounded to nearest. FP8 and integers saturate; FP16 overflows to infinity.

    `scale` is a number, or a float32 array that broadcasts to `x`.
    """
    element, by_number = dtypes.dtype(dtype), isinstance(scale, numbers.Real)
    divisor = float(scale) if isinstance(scale, numbers.Real) else 1.0
    if not DType.FP32.tiny <= abs(divisor) <= DType.FP32.max:
        raise ArgumentError(f"scale: got {scale}; it must be finite and not zero in fp32")

    def prepare(operands: dict[str, Operand], device: Device) -> Call:
        source = operands["x"].array
        target = operands["out"].array if out is not None else View.dense("out", element, source.shape)
        if source.dtype.is_complex or element.is_complex:
            raise ArgumentTypeError(f"x, dtype: got {source.dtype} and {element}; cast takes only real types")
        if {source.dtype, element} & {DType.FP4_E2M1, DType.E8M0}:
            raise ArgumentTypeError(
                f"x, dtype: got {source.dtype} and {element}; for FP4 and E8M0, use quantize_blocks"
            )
        if (target.shape, target.dtype) != (source.shape, element):
            raise ArgumentError(
                f"out is {target.dtype} of shape {target.shape}; pass {element} of shape {source.shape}"
            )
        views = {"source": source, "out": target}
        if "scale" in operands:
            given = operands["scale"].array
            if given.dtype is not DType.FP32:
                raise ArgumentTypeError(f"scale is {given.dtype}; it must be fp32")
            views["out_scale"] = broadcast(
                given._replace(shape=(), strides=()) if given.size == 1 else given, source.shape, "x's"
            )
        program = elementwise(views, alpha_power=-1 if by_number else 0).program(device)
        return Call(program, device, operands, ["out"], [target] if out is None else [], [("out", "x")])

    arrays = {"x": x, "scale": None if by_number else scale, "out": out}
    held = run_op(("cast", element, by_number), arrays, prepare, stream, divisor)
    return held["out"] if out is None else out
