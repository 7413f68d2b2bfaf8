"""Derives the copies, padding, casts and finish that bring a problem to a core. Plain data: it needs no GPU."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ..dtypes import DType
from ..ops.finish import Finish, runs_down
from ..precision import Precision
from ..problem import Problem
from ..runtime.programs import ScratchLayout
from ..runtime.views import FULL_ALIGNMENT, View, alignment_of, round_up
from .base import Needs

_LARGEST_PITCH = (1 << 31) - 1  # bytes


class Bridge(NamedTuple):
    pad: bool  # copy whatever is not fully aligned, which the fast kernels refuse
    fused: tuple[str, ...]  # the first stages, which the core takes; the finish kernel takes the rest


class Lowered(NamedTuple):
    """The core's operands each have one batch axis, and lines that `lines_of` can describe."""

    prepare: tuple[Finish, ...]
    core: Problem
    finish: tuple[Finish, ...]
    scratch_bytes: int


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


def _usable(view: View, shape: tuple[int, int], dtype: DType, pad: bool, rows_only: bool) -> bool:
    """Whether a core can use the array in place."""
    flat, lines = view.merge_axes(0, len(view.shape) - 2), lines_of(view)
    if flat is None or lines is None or view.dtype is not dtype or view.shape[-2:] != shape or flat.strides[0] < 0:
        return False
    if alignment_of(view.alignment, *view.steps) < dtype.itemsize or (rows_only and not lines.are_rows):
        return False
    return not pad or alignment_of(view.alignment, flat.steps[0], lines.pitch * dtype.itemsize) == FULL_ALIGNMENT


def _flatten(view: View) -> View:
    flat = view.merge_axes(0, len(view.shape) - 2)
    assert flat is not None
    return flat


class _Lowering:
    def __init__(self) -> None:
        self.scratch = ScratchLayout()
        self.prepare: list[Finish] = []

    def copy(self, view: View, shape: tuple[int, int], dtype: DType, by_rows: bool = True) -> View:
        """A dense, padded copy. What the whole batch shares is copied once."""
        batch = view.shape[:-2]
        if not any(view.steps[:-2]):
            view = view._replace(shape=view.shape[-2:], strides=view.strides[-2:])
        target = self.scratch.take(dtype, (*view.shape[:-2], *(shape if by_rows else shape[::-1])))
        target = target if by_rows else target.T
        self.prepare.append(Finish({"source": view, "out": target}))
        return target.broadcast_to((*batch, *shape))

    def vector(self, view: View, length: int, dtype: DType) -> View:
        """The first row of `view`, contiguous and aligned: the heuristic cannot be told of any other."""
        row = view.narrow(-2, 0, 1)
        if _usable(row, (1, length), dtype, False, True) and row.alignment == FULL_ALIGNMENT:
            return row
        return self.copy(row, (1, length), dtype)


def finish_for(problem: Problem, source: View | None) -> Finish:
    """Applies all the problem's stages to a product."""
    views = {
        role: view.broadcast_to(problem.out.shape) for role, view in problem.views.items() if role not in ("a", "b")
    }
    return Finish(views if source is None else {"source": source, **views}, problem.activation)


def lower(problem: Problem, needs: Needs | None, bridge: Bridge) -> Lowered | None:
    """None if the bridge does not apply to this problem."""
    stages = problem.stages
    if needs is None:
        return Lowered((), problem, (), 0) if bridge == (False, stages) else None
    if bridge.fused != stages[: len(bridge.fused)] or "scale" in bridge.fused or "narrow" in bridge.fused:
        return None
    rest = stages[len(bridge.fused) :]
    if runs_down(problem.out) and not (problem.bias or problem.a_scale or problem.b_scale):
        flipped = {role: view.T for role, view in problem.views.items()}
        problem = problem.with_views(flipped | {"a": flipped["b"], "b": flipped["a"]})

    # Both factors are handled with K last. Each keeps its orientation, and its contiguous axis is what gets padded.
    work, factors = _Lowering(), (problem.a, problem.b.T)
    by_rows = [lines.are_rows if (lines := lines_of(view)) else not runs_down(view) for view in factors]
    unit = FULL_ALIGNMENT // problem.factor_types[0].itemsize if bridge.pad else 1
    m = round_up(problem.m, 1 if by_rows[0] else unit)
    n, k = round_up(problem.n, unit), round_up(problem.k, unit if any(by_rows) else 1)
    a, b_t = (
        view if _usable(view, shape, dtype, bridge.pad, False) else work.copy(view, shape, dtype, rows)
        for view, shape, dtype, rows in zip(factors, ((m, k), (n, k)), problem.factor_types, by_rows)
    )

    # An unfinished result in FP16 could overflow where the finished one does not.
    narrow_result = problem.out.dtype in needs.result_types and not (rest and problem.out.dtype is DType.FP16)
    result_type = problem.out.dtype if narrow_result else needs.result_types[0]
    # out may be c or residual, so it cannot hold an unfinished result while they are unread.
    direct = _usable(problem.out, (m, n), result_type, bridge.pad, True) and not {"c", "residual"} & set(rest)
    result = problem.out if direct else work.scratch.take(result_type, (*problem.batch, m, n))

    core = problem.only(bridge.fused)
    views = {"a": a, "b": b_t.T, "out": result}
    for role, view in (("c", core.c), ("residual", core.residual)):
        if view is not None and _usable(view, (m, n), result_type, bridge.pad, True):
            views[role] = view
        elif view is not None:
            # A copy is no dearer than a finish kernel that would do nothing else.
            if not (bridge.pad and view.dtype is result_type and (direct or rest)):
                return None
            views[role] = work.copy(view, (m, n), result_type)
    if core.bias is not None:
        if core.bias.dtype is not result_type and result_type.eps > problem.out.dtype.eps:
            return None
        views["bias"] = work.vector(core.bias, n, result_type).broadcast_to(result.shape)
    core = core.with_views({role: _flatten(view) for role, view in views.items()})
    core = core._replace(precision=Precision.TF32 if problem.precision is Precision.TF32 else Precision.DEFAULT)

    finish = () if direct and not rest else (finish_for(problem.only(rest), result._replace(shape=problem.out.shape)),)
    return Lowered(tuple(work.prepare), core, finish, work.scratch.size)


def slices(problem: Problem, needs: Needs | None) -> Iterator[Problem]:
    """The problem in parts that are within the core's limits."""
    if needs is None:
        yield problem
        return
    if math.prod(problem.batch) > needs.largest_batch:
        axis = next(axis for axis, size in enumerate(problem.batch) if size > 1)
        parts = problem.slices(axis, max(1, needs.largest_batch // math.prod(problem.batch[axis + 1 :])))
    elif max(problem.m, problem.n) > needs.largest_size:
        parts = problem.slices("m" if problem.m > problem.n else "n", needs.largest_size)
    else:
        yield problem
        return
    for part in parts:
        yield from slices(part, needs)


def bridges(problem: Problem, needs: Needs | None) -> Iterator[tuple[Bridge, Lowered]]:
    """Every distinct way to the core, the rule's favourite first: the most fused, and padded if that should pay."""
    stages = problem.stages
    for count in range(len(stages), -1, -1) if needs else (len(stages),):
        options = [Bridge(pad, stages[:count]) for pad in (False, True)]
        plain, padded = (lower(problem, needs, bridge) for bridge in options)
        ways = [(options[0], plain), (options[1], None if padded == plain else padded)]
        if needs and needs.gains_from_padding and plain and padded and _padding_pays(plain, padded):
            ways.reverse()
        yield from ((bridge, lowered) for bridge, lowered in ways if lowered is not None)


def _padding_pays(plain: Lowered, padded: Lowered) -> bool:
    """By an H100's rates: its kernels for unaligned operands reach 100 TFLOP/s, and the others six times that."""

    def microseconds(lowered: Lowered, flops_per_microsecond: float) -> float:
        copies = sum(2 + step.bytes_moved / 2.3e6 for step in lowered.prepare + lowered.finish)
        return copies + lowered.core.flops / flops_per_microsecond

    return microseconds(padded, 6e8) < microseconds(plain, 1e8)
