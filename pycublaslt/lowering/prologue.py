"""Which layouts a GEMM kernel can use in place, and the copies that give it the others."""

from typing import NamedTuple

from ..dtypes import DType
from ..formats import WeightView
from ..problem.problem import Problem
from ..problem.table import STAGE_NAMED
from ..quant.steps import Dequantize, GatherColumns
from ..runtime.programs import SCRATCH_ALIGNMENT, BumpAllocator
from ..steps.finish import Finish
from ..steps.microscaling import TileScales, Widen, tiled_bytes
from ..steps.norm import Norm
from ..steps.quantize import quantize_steps
from ..steps.step import RUN, Step
from ..views import FULL_ALIGNMENT, View, alignment_of, round_up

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
    """Whether a GEMM kernel can use the array in place. `aligned` asks full alignment of every line."""
    flat, lines = view.merge_leading(2), lines_of(view)
    if flat is None or lines is None or view.dtype is not dtype or view.shape[-2:] != shape or flat.strides[0] < 0:
        return False
    if alignment_of(view.alignment, *view.steps) < dtype.itemsize or (rows_only and not lines.are_rows):
        return False
    return not aligned or alignment_of(view.alignment, flat.steps[0], lines.pitch * dtype.itemsize) == FULL_ALIGNMENT


def batch_overlaps(view: View) -> bool:
    """Whether neighbouring matrices of a batch start less than one matrix apart, as they do under broadcasting."""
    low, high = view._replace(shape=view.shape[-2:], strides=view.strides[-2:]).extent
    return any(size > 1 and abs(stride) < high - low for size, stride in zip(view.shape[:-2], view.strides))


def is_small_and_shared(view: View, least_bytes: int) -> bool:
    """Whether a view with one batch axis has small matrices that overlap each other."""
    _, rows, columns = view.shape
    return rows * columns * view.dtype.itemsize < least_bytes and batch_overlaps(view)


def _shared(view: View) -> View:
    """Drops a view's batch axes if one matrix serves them all."""
    return view if any(view.steps[:-2]) else view._replace(shape=view.shape[-2:], strides=view.strides[-2:])


class Preparation:
    """Collects the steps around a GEMM kernel, and the scratch that they fill."""

    def __init__(self) -> None:
        self.scratch = BumpAllocator()
        self.steps: list[Step] = []

    def copy(self, view: View, shape: tuple[int, ...], dtype: DType, by_rows: bool = True) -> View:
        """Returns a dense copy, padded with zeros."""
        source = _shared(view)
        target = self.scratch.take(dtype, (*source.shape[:-2], *(shape if by_rows else shape[::-1])))
        target = target if by_rows else target.T
        self.steps.append(Finish({"source": source, "out": target}))
        return target.broadcast_to((*view.shape[:-2], *shape))

    def expand(self, view: View) -> View:
        """Returns a copy for each product of a batch, which lies as the one matrix does."""
        lines = lines_of(view)
        by_rows = lines is None or lines.are_rows
        target = self.scratch.take(view.dtype, (view if by_rows else view.T).shape)
        self.steps.append(Finish({"source": view, "out": target if by_rows else target.T}))
        return target if by_rows else target.T

    def dense(self, view: View, shape: tuple[int, int], dtype: DType) -> View:
        """Returns a bias or scales as a contiguous and aligned array, since cuBLASLt's heuristic assumes that."""
        fits = view.dtype is dtype and view.shape[-2:] == shape and view.alignment == FULL_ALIGNMENT
        return view if fits and _shared(view).is_dense else self.copy(view, shape, dtype)

    def bias(self, view: View, columns: int, dtype: DType) -> View:
        """Returns a bias as contiguous and aligned rows: one for all, or one for each GEMM of the batch."""
        rows = view.narrow(-2, 0, 1)
        if not any(rows.steps[:-2]):
            return self.dense(rows, (1, columns), dtype)
        if usable(rows, (1, columns), dtype, aligned=True):
            return rows
        return self.copy(rows, (1, round_up(columns, RUN)), dtype).narrow(-1, 0, columns)

    def widen(self, codes: View, scales: View, k: int, shape: tuple[int, int], dtype: DType) -> View:
        """Returns a microscaled factor with K last as its scaled values, padded with zeros."""
        views, batch = {"codes": codes, "scales": scales}, codes.shape[:-2]
        if not any(codes.steps[:-2] + scales.steps[:-2]):
            views = {role: _shared(view) for role, view in views.items()}
        target = self.scratch.take(dtype, (*views["codes"].shape[:-2], *shape))
        views = {role: self._with_one_batch_axis(view) for role, view in views.items()}
        self.steps.append(Widen(views | {"values": target.flattened(2)}, k))
        return target.broadcast_to((*batch, *shape))

    def tile_scales(self, scales: View) -> View:
        """Returns one microscaled matrix's scales, which have K last, as the row of bytes that cuBLASLt reads."""
        target = self.scratch.take(scales.dtype, (1, tiled_bytes(scales)))
        self.steps.append(TileScales({"source": _shared(scales), "out": target}))
        return target

    def _with_one_batch_axis(self, view: View) -> View:
        return view.merge_leading(2) or self.copy(view, view.shape[-2:], view.dtype).flattened(2)

    def ones(self, shape: tuple[int, int], divisor: View | None = None) -> View:
        target = self.scratch.take(DType.FP32, shape)
        self.steps.append(Finish({"out": target} | ({"out_scale": _shared(divisor)} if divisor else {}), fill=1))
        return target

    def quantize(self, view: View, shape: tuple[int, int], dtype: DType, **options: bool) -> tuple[View, View]:
        """Returns padded codes, and a scale for each of their rows."""
        source, norm = _shared(view), self._take_back_norm(view)
        codes = self.scratch.take(dtype, (*source.shape[:-2], *shape))
        scales = self.scratch.take(DType.FP32, (*source.shape[:-2], shape[0], 1))
        if norm:
            views = {**norm.views, "out": codes.flattened(2), "scales": scales.flattened(2)}
            self.steps.append(Norm(views, norm.options, **options))
        else:
            self.steps += quantize_steps(source, codes, scales, self.scratch, None, **options)
        batch = view.shape[:-2]
        return codes.broadcast_to((*batch, *shape)), scales.broadcast_to((*batch, shape[0], 1))

    def _take_back_norm(self, view: View) -> Norm | None:
        """Removes and returns the last step if it is a norm that has just filled this workspace, since its kernel can
        quantize too.
        """
        last = self.steps[-1] if self.steps else None
        if not isinstance(last, Norm) or last.views["out"] != view.merge_leading(2):
            return None
        if self.scratch.size == round_up(view.extent[1], SCRATCH_ALIGNMENT):
            self.scratch.size = view.offset
        del self.steps[-1]
        return last

    def apply(self, name: str, problem: Problem, source: View, out: View) -> None:
        """Runs a stage's own kernel. `out` can be given one batch axis, and the others are copied if they cannot."""
        stage = STAGE_NAMED[name]
        assert stage.step
        views = {"out": out.flattened(2)}
        for role, view in {"source": source, **problem.operands_of([name])}.items():
            views[role] = self._with_one_batch_axis(view)
        self.steps.append(stage.step(views, problem.options[stage.option]) if stage.option else stage.step(views))

    def dequantize(self, weight: WeightView, shape: tuple[int, int], dtype: DType) -> View:
        """Returns a dense copy that lies as the weight does."""
        target = self.scratch.take(dtype, shape[::-1] if weight.transposed else shape)
        self.steps.append(Dequantize(weight._replace(transposed=False, batch=()), target))
        return (target.T if weight.transposed else target).broadcast_to((*weight.batch, *shape))

    def fp8_rows(self, weight: WeightView, shape: tuple[int, int]) -> tuple[View, View]:
        """Returns a quantized weight as E4M3, in place if its codes are that, and a scale for each row."""
        first_row, scales = weight.rows.start, weight.section("units" if weight.format.policy.group_size else "factors")
        assert scales is not None
        scales = scales._replace(shape=(shape[0], 1), strides=(4, 4), offset=scales.offset + 4 * first_row)
        if weight.format.is_plain_fp8:
            codes = weight.format.code_rows(weight.slot).narrow(0, first_row, shape[0]).narrow(1, 0, shape[1])
        else:
            codes = self.dequantize(weight, shape, DType.FP8_E4M3)
        return codes.broadcast_to((*weight.batch, *shape)), scales.broadcast_to((*weight.batch, shape[0], 1))

    def gather(self, x: View, weight: WeightView) -> View:
        """Returns x with its columns in the order in which a quantized weight stores its own."""
        target, order = self.scratch.take(x.dtype, x.shape), weight.section("order")
        assert order is not None
        self.steps.append(GatherColumns({"source": x, "order": order, "out": target}, weight.format.k))
        return target
