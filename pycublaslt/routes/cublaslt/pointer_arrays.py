"""cuBLASLt's pointer-array batches, for lists of matrices and for batch axes that no single stride walks."""

import math
from collections.abc import Iterator

from ... import binding
from ...dtypes import WIDE_FLOATS
from ...lowering.needs import LARGEST_BATCH, LARGEST_SIZE
from ...lowering.prologue import usable
from ...problem.problem import Problem
from ...runtime.programs import BumpAllocator, Program
from ...steps.lists import addresses
from ...views import View, alignment_of
from ..base import Settings
from . import known_faults
from .known_faults import Platform
from .route import CublasLt, shares_an_input

_LEAST_COPIED_BYTES = 1 << 20  # a smaller copy is quicker than filling the tables


def _matrices(problem: Problem) -> dict[str, View]:
    views = problem.views
    return {role: view for role in ("a", "b", "c", "out") if isinstance(view := views.get(role), View)}


def _one_matrix(view: View, is_listed: bool) -> View:
    """Returns what all of a batch's matrices have in common."""
    alignment = alignment_of(view.alignment, *(() if is_listed else view.steps[:-2]))
    return View(view.slot, view.dtype, view.shape[-2:], view.strides[-2:], alignment)


def _are_usable(problem: Problem, aligned: bool) -> bool:
    for role, view in _matrices(problem).items():
        dtype = problem.factor_types[0] if role in ("a", "b") else problem.out.dtype
        matrix, rows_only = _one_matrix(view, role in problem.listed), role not in ("a", "b")
        if view.conjugated or not usable(matrix, (matrix.shape[0], matrix.shape[1]), dtype, aligned, rows_only):
            return False
    return True


def _through_tables(problem: Problem, scratch_start: int = 0) -> tuple[Problem, Program]:
    """Returns the problem with a table's address in place of each operand's, and the program that fills the tables."""
    scratch, count, filling = BumpAllocator(scratch_start), math.prod(problem.batch), []
    views = {role: view.flattened(2) for role, view in problem.operands_of(["alpha", "c"]).items() if role != "c"}
    for role, view in _matrices(problem).items():
        table, program = addresses(view, role in problem.listed, scratch)
        matrix = _one_matrix(view, role in problem.listed)._replace(slot=table.slot, offset=table.offset)
        views[role] = matrix.broadcast_to((count, *matrix.shape))
        filling.append(program)
    return problem.with_views(views, listed=tuple(_matrices(problem))), Program.chain(filling)


class PointerArrays(CublasLt):
    name = "cublaslt pointer arrays"
    accepts = (
        "lists of GPU arrays, and batches without one stride, in floats from 16 bits or complex; fuses alpha and c"
    )
    takes_lists = True

    def declines(self, problem: Problem) -> str | None:
        if not problem.listed and all(view.merge_leading(2) for view in _matrices(problem).values()):
            return "one stride walks each operand's batch"
        if reason := super().declines(problem):
            return reason
        factor, platform = problem.factor_types[0], Platform.of(problem.device)
        if binding.version() < 120900:
            return "it needs cuBLASLt 12.9"
        if problem.is_quantized or not (factor in WIDE_FLOATS or factor.is_complex):
            return "it takes only dense floats from 16 bits, or complex numbers"
        if not {*problem.stages_before, *problem.stages} <= {"alpha", "c"}:
            return "it has no epilogue"
        if problem.out.dtype not in (factor, problem.sum_type) or not _are_usable(problem, aligned=False):
            return "an operand would have to be copied or cast"
        if math.prod(problem.batch) > LARGEST_BATCH or max(problem.m, problem.n) > LARGEST_SIZE // 4:
            return "the batch is too large"
        may_share = problem.listed or shares_an_input(problem)
        for fault in (known_faults.LONG_VECTOR, *[known_faults.SHARED_INPUT] * bool(may_share)):
            if fault.concerns(platform):
                return f"in this version, {fault.effect}"
        return None

    def reservation(self, problem: Problem) -> str | None:
        if problem.listed:
            return None
        copied = [view for view in _matrices(problem).values() if not view.merge_leading(2)]
        if sum(view.size * view.dtype.itemsize for view in copied) < _LEAST_COPIED_BYTES:
            return "copying so small a batch is quicker"
        return None if _are_usable(problem, aligned=True) else "a copy also aligns the operands"

    def needs(self, problem: Problem) -> None:  # type: ignore[override]
        return None

    def offers(self, core: Problem) -> Iterator[Settings]:
        return super().offers(_through_tables(core)[0])

    def neighbours(self, core: Problem, settings: Settings) -> Iterator[Settings]:
        return super().neighbours(_through_tables(core)[0], settings)

    def build(self, core: Problem, settings: Settings, scratch_start: int) -> Program:
        indirect, filling = _through_tables(core, scratch_start)
        return Program.chain([filling, super().build(indirect, settings, filling.scratch_bytes)])

    def explain(self, settings: Settings) -> str:
        return f"{super().explain(settings)}, on pointer arrays"
