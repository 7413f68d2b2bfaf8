"""The public casts and quantizers."""

import numbers
from collections.abc import Callable, Hashable, Mapping

from .. import dtypes
from ..arguments import broadcast
from ..calls.call import Call
from ..calls.operands import Array, Operand, common_device, describe, read
from ..dtypes import FP8_TYPES, WIDE_FLOATS, DType, DTypeLike
from ..errors import ArgumentError, ArgumentTypeError
from ..problem.problem import SCALE_BLOCK
from ..runtime.devices import Device, using
from ..runtime.programs import BumpAllocator
from ..runtime.store import Memo
from ..runtime.streams import StreamLike
from ..steps.finish import Finish
from ..steps.quantize import quantize_steps
from ..steps.step import program_of
from ..views import View, ceil_div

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


def quantize_rows(x: Array, dtype: DTypeLike = "fp8_e4m3", *, stream: StreamLike = None) -> tuple[Array, Array]:
    """Codes like `x` [..., K] and float32 scales [..., 1], such that `codes * scales` is close to `x`."""
    return _quantize(x, dtype, None, stream)


def quantize_blocks(
    x: Array, dtype: DTypeLike = "fp8_e4m3", *, block: tuple[int, int] = (1, SCALE_BLOCK), stream: StreamLike = None
) -> tuple[Array, Array]:
    """Quantizes `x` [..., M, K] like `quantize_rows`, but with a scale for each block: (1, 128), or (128, 128) for a
    weight.
    """
    if not isinstance(block, tuple | list) or tuple(block) not in ((1, SCALE_BLOCK), (SCALE_BLOCK, SCALE_BLOCK)):
        raise ArgumentError(f"block: got {block!r}; use (1, 128) or (128, 128)")
    return _quantize(x, dtype, (int(block[0]), SCALE_BLOCK), stream)


def _quantize(x: Array, dtype: DTypeLike, block: tuple[int, int] | None, stream: StreamLike) -> tuple[Array, Array]:
    element = dtypes.dtype(dtype)
    if element not in (*FP8_TYPES, DType.INT8):
        raise ArgumentTypeError(f"dtype: got {element}; codes are fp8_e4m3, fp8_e5m2 or int8")

    def prepare(operands: dict[str, Operand], device: Device) -> Call:
        source = operands["x"].array
        if source.dtype not in WIDE_FLOATS[1:]:
            raise ArgumentTypeError(f"x is {source.dtype}; it must be fp32, fp16 or bf16, so cast it first")
        tile = block if block and block[0] > 1 else (SCALE_BLOCK,)
        if len(source.shape) < len(tile):
            raise ArgumentError(f"x has shape {source.shape}; these scales need at least {len(tile)} axes")
        counts = [ceil_div(size, step) if block else 1 for size, step in zip(source.shape[-len(tile) :], tile)]
        codes = View.dense("codes", element, source.shape)
        scales = View.dense("scales", DType.FP32, (*source.shape[: -len(tile)], *counts))
        scratch = BumpAllocator()
        matrices = [view.broadcast_to((1, *view.shape)) for view in (source, codes, scales)]
        steps = quantize_steps(matrices[0], matrices[1], matrices[2], scratch, block)
        return Call(program_of(steps, device).needing(scratch.size), device, operands, [], [codes, scales])

    held = run_op(("quantize", element, block), {"x": x}, prepare, stream)
    return held["codes"], held["scales"]
