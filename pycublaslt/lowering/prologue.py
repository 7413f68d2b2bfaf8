"""Which layouts a core can use in place, and the copies that give it the others."""

from typing import NamedTuple

from ..dtypes import DType
from ..policies import SIZE_LIMIT, is_upright
from ..quant.steps import Dequantize, GatherColumns
from ..runtime.programs import ScratchLayout
from ..steps.finish import Finish
from ..steps.quantize import quantize_steps
from ..steps.step import Step
from ..views import FULL_ALIGNMENT, View, alignment_of

_LARGEST_PITCH = (1 << 31) - 1  # bytes


class Lines(NamedTuple):
    """A matrix as contiguous lines, `pitch` elements apart, which are its rows or else its columns."""

    are_rows: bool
    pitch: int


def lines_of(view: View) -> Lines | None:
    """Rows are preferred where an axis of length 1 leaves a choice."""
    size = view.dtype.itemsize
    for are_rows, matrix in ((True, view), (False, view.T)):
        (count, length), (pitch, step) = matrix.shape[-2:], matrix.steps[-2:]
        if (length == 1 or step == size) and (count == 1 or length * size <= pitch <= _LARGEST_PITCH):
            return Lines(are_rows, pitch // size or length)
    return None


def usable(view: View, shape: tuple[int, int], dtype: DType, aligned: bool, rows_only: bool = True) -> bool:
    """Whether a core can use the array in place. `aligned` asks full alignment of every line."""
    flat, lines = view.merge_leading(2), lines_of(view)
    if flat is None or lines is None or view.dtype is not dtype or view.shape[-2:] != shape or flat.strides[0] < 0:
        return False
    if alignment_of(view.alignment, *view.steps) < dtype.itemsize or (rows_only and not lines.are_rows):
        return False
    return not aligned or alignment_of(view.alignment, flat.steps[0], lines.pitch * dtype.itemsize) == FULL_ALIGNMENT


def is_small_and_shared(view: View, least_bytes: int) -> bool:
    """For a view with one batch axis."""
    count, rows, columns = view.shape
    return count > 1 and not view.strides[0] and rows * columns * view.dtype.itemsize < least_bytes


def _shared(view: View) -> View:
    """Without its batch axes, if one matrix serves them all."""
    return view if any(view.steps[:-2]) else view._replace(shape=view.shape[-2:], strides=view.strides[-2:])


class Preparation:
    """Collects the steps before a core, and the scratch that they fill."""

    def __init__(self) -> None:
        self.scratch = ScratchLayout()
        self.steps: list[Step] = []

    def copy(self, view: View, shape: tuple[int, int], dtype: DType, by_rows: bool = True) -> View:
        """A dense copy, padded with zeros."""
        source = _shared(view)
        target = self.scratch.take(dtype, (*source.shape[:-2], *(shape if by_rows else shape[::-1])))
        target = target if by_rows else target.T
        self.steps.append(Finish({"source": source, "out": target}))
        return target.broadcast_to((*view.shape[:-2], *shape))

    def expand(self, view: View) -> View:
        """A copy for each product of a batch, which lies as the one matrix does."""
        lines = lines_of(view)
        by_rows = lines is None or lines.are_rows
        target = self.scratch.take(view.dtype, (view if by_rows else view.T).shape)
        self.steps.append(Finish({"source": view, "out": target if by_rows else target.T}))
        return target if by_rows else target.T

    def dense(self, view: View, shape: tuple[int, int], dtype: DType) -> View:
        """A bias or scales, contiguous and aligned: the heuristic cannot be told of any other."""
        fits = view.dtype is dtype and view.shape[-2:] == shape and view.alignment == FULL_ALIGNMENT
        return view if fits and _shared(view).is_dense else self.copy(view, shape, dtype)

    def ones(self, shape: tuple[int, int], divisor: View | None = None) -> View:
        target = self.scratch.take(DType.FP32, shape)
        self.steps.append(Finish({"out": target} | ({"out_scale": _shared(divisor)} if divisor else {}), fill=1))
        return target

    def quantize(self, view: View, shape: tuple[int, int], dtype: DType, **options: bool) -> tuple[View, View]:
        """Padded codes, and a scale for each of their rows."""
        source = _shared(view)
        codes = self.scratch.take(dtype, (*source.shape[:-2], *shape))
        scales = self.scratch.take(DType.FP32, (*source.shape[:-2], shape[0], 1))
        self.steps += quantize_steps(source, codes, scales, self.scratch, None, **options)
        batch = view.shape[:-2]
        return codes.broadcast_to((*batch, *shape)), scales.broadcast_to((*batch, shape[0], 1))

    def dequantize(self, view: View, shape: tuple[int, int], dtype: DType) -> View:
        """A dense copy that lies as the weight does."""
        source, upright = _shared(view), is_upright(view)
        target = self.scratch.take(dtype, shape if upright else shape[::-1])
        self.steps.append(Dequantize({"source": source if upright else source.T, "out": target}))
        return (target if upright else target.T).broadcast_to((*view.shape[:-2], *shape))

    def fp8_rows(self, weight: View, shape: tuple[int, int]) -> tuple[View, View]:
        """A quantized weight as E4M3, in place if its codes are that, and a scale for each row."""
        layout, first_row, batch = weight.packed, weight.offset // SIZE_LIMIT, weight.shape[:-2]
        scales = layout.section("units" if layout.policy.group_size else "factors", weight.slot)
        scales = scales._replace(shape=(shape[0], 1), strides=(4, 4), offset=scales.offset + 4 * first_row)
        if layout.is_plain_fp8:
            codes = layout.code_rows(weight.slot).narrow(0, first_row, shape[0]).narrow(1, 0, shape[1])
        else:
            codes = self.dequantize(weight, shape, DType.FP8_E4M3)
        return codes.broadcast_to((*batch, *shape)), scales.broadcast_to((*batch, shape[0], 1))

    def gather(self, x: View, weight: View) -> View:
        """x with its columns in the order in which a quantized weight stores its own."""
        target, order = self.scratch.take(x.dtype, x.shape), weight.packed.section("order", weight.slot)
        self.steps.append(GatherColumns({"source": x, "order": order, "out": target}, weight.packed.k))
        return target
