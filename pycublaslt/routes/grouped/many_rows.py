"""What the two grouped backends for many rows in each group share. See grouped/table.cuh."""

from ...dtypes import DType
from ...formats import CHUNK, WeightView
from ...lowering.prologue import Preparation
from ...precision import Precision
from ...problem.problem import Problem
from ...problem.rows import rows_per_group
from ...runtime.programs import Program
from ...steps.step import program_of
from ...views import View, round_up
from ..epilogue import can_be_staged
from ..many_rows import why_other_kernel_runs
from ..own_kernels import TiledRoute, TilingT
from ..prefill.tilings import arithmetic_of, why_scales_do_not_fit
from .launching import has_unaligned_elements, is_in_place, why_not_tensor_cores, with_rows_ready

_MOST_GROUPS = 2048  # shared memory has a table of them


def is_k_first(problem: Problem) -> bool:
    return not problem.b.transposed if isinstance(problem.b, WeightView) else not is_in_place(problem.b.T)


def _may_scale_a(problem: Problem) -> bool:
    """Whether the scales may be applied before the MMA.

    That rounds each term, so a group's scale rules it out, except in NVFP4, whose scaled codes are exact in BF16.
    """
    weight = problem.weight.format
    is_exact = not weight.group_size or (weight.policy.code, weight.scale_type) == ("fp4_e2m1", DType.FP8_E4M3)
    return is_exact and problem.a.dtype is DType.BF16 and problem.precision is Precision.DEFAULT


def table_bytes(problem: Problem) -> int:
    """Returns the size of the table of groups, rounded up so that the usual numbers of groups share their kernels."""
    return 8 * (round_up(problem.groups, 256) + 1)


def _why_dense_is_left(problem: Problem, b: View) -> str | None:
    if problem.groups > 1 and b.steps[0] <= 0:
        return "the dense weights do not follow each other"
    up = problem.operands.get("up_b")
    fits = is_in_place(b.T) and is_in_place(up.T) if up else is_in_place(b.T) or is_in_place(b)
    return None if fits else "the dense weights are not aligned and contiguous"


def _with_rows_in_fp8(core: Problem, scratch_start: int) -> tuple[Program, Problem]:
    """Returns the kernels that quantize each row of `a` once, however many sorted rows stand for it."""
    work, (rows, k) = Preparation(), core.a.shape
    work.scratch.size, shape = scratch_start, (rows, round_up(k, 16))
    x = core.a if is_in_place(core.a) else work.copy(core.a, shape, core.a.dtype)
    codes, scales = work.quantize(x, shape, DType.FP8_E4M3, interleaved=True, releases=True)
    program = program_of(work.steps, core.device).needing(work.scratch.size)
    return program, core.with_views({"a": codes, "a_scale": scales}, k=shape[1])


def prepared(core: Problem, scratch_start: int) -> tuple[Program, Problem, dict[str, int | str]]:
    """Returns any copy of `a` that the kernel needs, the problem that remains, and the settings for its layouts."""
    k_first, reordered = is_k_first(core), core.is_quantized and core.weight.format.reordered
    scaled = k_first and core.is_quantized and "factors" in core.weight.format.sections
    if core.has_fp8_activations:
        copy, core = _with_rows_in_fp8(core, scratch_start)
    else:
        copy, core = with_rows_ready(core, scratch_start, reordered and not k_first, scaled)
    scattered = reordered and k_first
    staged = can_be_staged(core) and not scattered
    return (
        copy,
        core,
        {"k_first": k_first, "scattered": scattered, "staged": staged, "fp16": core.a.dtype is not DType.BF16},
    )


class GroupedPrefillRoute(TiledRoute[TilingT]):
    is_grouped = can_be_invariant = True
    uses_wgmma: bool

    def declines(self, problem: Problem) -> str | None:
        if reason := why_not_tensor_cores(problem, self.uses_wgmma) or why_other_kernel_runs(self.uses_wgmma, problem):
            return reason
        if "ids" in problem.operands or problem.groups > _MOST_GROUPS:
            return f"it needs sorted rows, in at most {_MOST_GROUPS} groups"
        if has_unaligned_elements(problem):
            return "some elements are not aligned"
        if isinstance(problem.b, View):
            return _why_dense_is_left(problem, problem.b)
        weight_format = problem.weight.format
        if is_k_first(problem) and "factors" in weight_format.sections and not _may_scale_a(problem):
            return "the sum runs along rows that have factors, and it would round a times those to 16 bits"
        if is_k_first(problem) and weight_format.reordered and "bias" in problem.operands:
            return "the sum runs along the weights' N, and a bias would not follow their column order"
        if problem.has_fp8_activations and weight_format.reordered:
            return "each group's weight has a column order of its own, which x in FP8 cannot follow"
        return why_scales_do_not_fit(arithmetic_of(problem), problem.precision)

    def reservation(self, problem: Problem) -> str | None:
        # The decode kernel is faster for those, unless K is too short to fill its ring.
        few = rows_per_group(problem.m, problem.groups) <= 4 and problem.k > 4 * CHUNK
        return "the groups have few rows" if few and not is_k_first(problem) else None
