"""The quantizers of a GEMM's operands."""

import sys

from .. import dtypes
from ..calls.call import Call
from ..calls.operands import Array, Operand
from ..dtypes import FP4_PAIRS, FP8_TYPES, MICRO_BLOCKS, WIDE_FLOATS, DType, DTypeLike
from ..errors import ArgumentError, ArgumentTypeError
from ..problem.problem import SCALE_BLOCK
from ..runtime.devices import Device
from ..runtime.launch import zeroing_program
from ..runtime.programs import BumpAllocator, Program
from ..runtime.streams import StreamLike
from ..steps.amax import Amax
from ..steps.finish import Finish
from ..steps.microscaling import QuantizeMicro
from ..steps.quantize import quantize_steps
from ..steps.step import Step, program_of
from ..views import View, ceil_div
from .casts import run_op

_MICRO_FORMATS = {"mxfp8": (DType.FP8_E4M3, 32), "mxfp4": (DType.FP4_E2M1, 32), "nvfp4": (DType.FP4_E2M1, 16)}
_FLOAT32_BLOCKS = [(1, SCALE_BLOCK), (SCALE_BLOCK, SCALE_BLOCK)]
# By the dtype of the codes. The first is the default.
_BLOCKS = {DType.INT8: _FLOAT32_BLOCKS, DType.FP4_E2M1: [(1, 32), (1, 16)]}
_BLOCKS |= {dtype: [*_FLOAT32_BLOCKS, (1, 32)] for dtype in FP8_TYPES}


def quantize_rows(x: Array, dtype: DTypeLike = "fp8_e4m3", *, stream: StreamLike = None) -> tuple[Array, Array]:
    """Codes like `x` [..., K] and float32 scales [..., 1], such that `codes * scales` is close to `x`."""
    return _quantize(x, dtype, None, stream)


def quantize_blocks(
    x: Array, dtype: DTypeLike = "fp8_e4m3", *, block: tuple[int, int] | None = None, stream: StreamLike = None
) -> tuple[Array, ...]:
    """Quantizes `x` [..., M, K] like `quantize_rows`, but with a scale for each block.

    Args:
        dtype: The codes' dtype, or "mxfp8", "mxfp4" or "nvfp4", which also set the block. FP4 codes come two in a
            byte, as [..., M, K / 2]. NVFP4 has a third result: one float32 scale for all of `x`.
        block: (1, 128), the default, and (128, 128) have float32 scales. (1, 32) has E8M0 scales, and is the default
            for FP4. (1, 16) is NVFP4's, with E4M3 scales.

    Example:
        (a, a_scale, a_all), (w, w_scale, w_all) = (lt.quantize_blocks(each, "nvfp4") for each in (x, weight))
        y = lt.matmul(a, w.T, a_scale=a_scale, b_scale=w_scale.T, alpha=a_all * w_all)
    """
    named = _MICRO_FORMATS.get(dtype.lower()) if isinstance(dtype, str) else None
    element = named[0] if named else dtypes.dtype(dtype)
    if element not in _BLOCKS:
        raise ArgumentTypeError(f"dtype: got {element}; codes are fp8_e4m3, fp8_e5m2, fp4_e2m1 or int8")
    allowed = [(1, named[1])] if named else _BLOCKS[element]
    if block is not None and (not isinstance(block, tuple | list) or tuple(block) not in allowed):
        raise ArgumentError(f"block: got {block!r}; with {dtype}, use {' or '.join(map(str, allowed))}")
    rows, columns = map(int, block or allowed[0])
    return (
        _quantize(x, element, (rows, columns), stream)
        if columns == SCALE_BLOCK
        else _microscale(x, element, columns, stream)
    )


def _checked_source(operands: dict[str, Operand], axes: int) -> View:
    source = operands["x"].array
    if source.dtype not in WIDE_FLOATS[1:]:
        raise ArgumentTypeError(f"x is {source.dtype}; it must be fp32, fp16 or bf16, so cast it first")
    if len(source.shape) < axes:
        raise ArgumentError(f"x has shape {source.shape}; these scales need at least {axes} axes")
    return source


def _microscale(x: Array, element: DType, block: int, stream: StreamLike) -> tuple[Array, ...]:
    is_fp4, scale_type = element is DType.FP4_E2M1, next(each for each, size in MICRO_BLOCKS.items() if size == block)

    def prepare(operands: dict[str, Operand], device: Device) -> Call:
        source = _checked_source(operands, 1)
        *lines, k = source.shape
        if is_fp4 and k % 2:
            raise ArgumentError(f"x has {k} columns; FP4 values come in pairs, so pad it to an even number")
        results = [
            View.dense("codes", DType.UINT8 if is_fp4 else element, (*lines, k // (1 + is_fp4))),
            View.dense("scales", scale_type, (*lines, ceil_div(k, block))),
        ]
        values, codes, scales = (view.broadcast_to((1, *view.shape)) for view in (source, *results))
        scratch, steps, first = BumpAllocator(), list[Step](), Program()
        if values.merge_leading(2) is None or (scale_type is not DType.E8M0 and not values.is_dense):
            steps.append(Finish({"source": values, "out": (values := scratch.take(values.dtype, values.shape))}))
        views = {"values": values.flattened(2), "codes": codes.flattened(2), "scales": scales.flattened(2)}
        if scale_type is not DType.E8M0:
            results.append(View.dense("tensor_scale", DType.FP32, ()))
            views |= {"amax": scratch.take(DType.FP32, (1, 1)), "tensor_scale": results[-1].broadcast_to((1, 1))}
            first = zeroing_program(device, views["amax"])
            steps.append(Amax({"source": values, "amax_out": views["amax"]}))
        program = Program.chain([first, program_of([*steps, QuantizeMicro(views)], device)])
        return Call(program.needing(scratch.size), device, operands, [], results)

    held = run_op(("microscale", element, block), {"x": x}, prepare, stream)
    if is_fp4 and (torch := sys.modules.get("torch")) and isinstance(held["codes"], torch.Tensor):
        held["codes"] = held["codes"].view(getattr(torch, FP4_PAIRS))
    return tuple(held[role] for role in ("codes", "scales", "tensor_scale") if role in held)


def _quantize(x: Array, dtype: DTypeLike, block: tuple[int, int] | None, stream: StreamLike) -> tuple[Array, Array]:
    element = dtypes.dtype(dtype)
    if element not in (*FP8_TYPES, DType.INT8):
        raise ArgumentTypeError(f"dtype: got {element}; codes are fp8_e4m3, fp8_e5m2 or int8")

    def prepare(operands: dict[str, Operand], device: Device) -> Call:
        tile = block if block and block[0] > 1 else (SCALE_BLOCK,)
        source = _checked_source(operands, len(tile))
        counts = [ceil_div(size, step) if block else 1 for size, step in zip(source.shape[-len(tile) :], tile)]
        codes = View.dense("codes", element, source.shape)
        scales = View.dense("scales", DType.FP32, (*source.shape[: -len(tile)], *counts))
        scratch = BumpAllocator()
        matrices = [view.broadcast_to((1, *view.shape)) for view in (source, codes, scales)]
        steps = quantize_steps(matrices[0], matrices[1], matrices[2], scratch, block)
        return Call(program_of(steps, device).needing(scratch.size), device, operands, [], [codes, scales])

    held = run_op(("quantize", element, block), {"x": x}, prepare, stream)
    return held["codes"], held["scales"]
