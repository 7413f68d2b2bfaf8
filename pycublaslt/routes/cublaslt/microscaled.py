"""cuBLASLt's own GEMMs on MXFP8 and NVFP4, for Blackwell."""

import contextlib
from collections.abc import Iterator

from ...dtypes import DType
from ...errors import CublasLtError
from ...lowering.needs import Needs
from ...lowering.prologue import usable
from ...precision import Precision
from ...problem.problem import Problem
from ...views import View
from ..base import Settings
from .route import CublasLt

_SIZE_MULTIPLE = 32  # of K and N, which gives whole blocks and aligned lines in every dtype


def _format(codes: View, scales: View | None, k: int) -> str | None:
    """Names a factor's format if cuBLASLt has it. The factor has K last."""
    if scales and scales.dtype is DType.E8M0:
        return "MXFP8" if codes.dtype.is_fp8 else None
    return "NVFP4" if codes.shape[-1] < k else None


class Microscaled(CublasLt):
    name = "cublaslt microscaled"
    accepts = "two MXFP8 or two NVFP4 operands, without widening, from compute capability 10.0; fuses alpha, c and bias"
    is_unproven = True

    def arithmetic(self, problem: Problem) -> Problem:
        return problem._replace(precision=Precision.DEFAULT) if problem.is_microscaled else problem

    def declines(self, problem: Problem) -> str | None:
        if not problem.is_microscaled or problem.device.is_host or not problem.device.architecture.has_microscaling:
            return "it takes only microscaled operands, from compute capability 10.0"
        assert isinstance(problem.b, View)
        a, b = problem.a, problem.b.T
        formats = {_format(a, problem.a_scale, problem.k), _format(b, problem.b_scale, problem.k)}
        if formats not in ({"MXFP8"}, {"NVFP4"}) or a.dtype is b.dtype is DType.FP8_E5M2:
            return "it takes two operands in MXFP8, of which one is E4M3, or two in NVFP4 as pairs"
        is_in_place = all(usable(each, (each.shape[-2], each.shape[-1]), each.dtype, True) for each in (a, b))
        if problem.k % _SIZE_MULTIPLE or problem.n % _SIZE_MULTIPLE or not is_in_place:
            return f"it takes aligned operands that are contiguous along K, with K and N multiples of {_SIZE_MULTIPLE}"
        return super().declines(problem)

    def needs(self, problem: Problem) -> Needs:
        return Needs(
            (DType.FP32, DType.BF16, DType.FP16),
            ("alpha", "c", "bias"),
            k_last=True,
            scale_kinds=("micro",),
            bias_types={DType.FP32: DType.BF16},
            largest_batch=1,
        )

    def offers(self, core: Problem) -> Iterator[Settings]:
        with contextlib.suppress(CublasLtError):  # it calls some combinations invalid, where it has no kernel for them
            yield from super().offers(core)

    def explain(self, settings: Settings) -> str:
        return f"{super().explain(settings)}, on microscaled operands"
