"""What the backends of pycublaslt's own kernels share: they read a quantized or a dense weight in place."""

import math
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from ..dtypes import DType
from ..formats import AnyFormat, DenseFormat, WeightView
from ..lowering.needs import Needs
from ..lowering.prologue import lines_of, usable
from ..policies import SIZE_LIMIT
from ..precision import CONVERTED, Precision
from ..problem.problem import Problem
from ..views import View
from .base import MalformedSettingsError, Route, Settings

TilingT = TypeVar("TilingT", bound=tuple[Any, ...])
_WIDE_TYPES = (DType.FP32, DType.FP16, DType.BF16)
# The only scales are those of FP8 activations.
_FUSED_STAGES = ("scale", "bias", "save", "activation", "gate", "paired_gate", "residual", "gradients")
FEWEST_DENSE_ELEMENTS = 1 << 19  # a smaller weight is not worth a compilation


def activation_type(problem: Problem) -> DType:
    return CONVERTED.get(_precision(problem), problem.a.dtype)


def _precision(problem: Problem) -> Precision:
    """Products of 16-bit activations and codes are exact, which serves for the wider precisions too."""
    return Precision.DEFAULT if problem.precision in (Precision.FP32, Precision.TF32) else problem.precision


def format_of(problem: Problem) -> AnyFormat:
    if isinstance(problem.b, WeightView):
        return problem.b.format
    lines = lines_of(problem.b.T)
    return DenseFormat(problem.n, problem.k, k_first=bool(lines and not lines.are_rows))


def _is_in_place(view: View, dtype: DType, aligned: bool = True, rows_only: bool = True) -> bool:
    return usable(view, (view.shape[-2], view.shape[-1]), dtype, aligned, rows_only)


def _why_dense_is_left(problem: Problem) -> str | None:
    """Returns why a dense weight is left to cuBLASLt, which takes whatever would need copies or several launches."""
    assert isinstance(problem.b, View)
    dtype, weight = activation_type(problem), problem.b.T
    if problem.n * problem.k < FEWEST_DENSE_ELEMENTS:
        return "the dense weight is small"
    if math.prod(problem.batch) > 1:
        return "it takes no batch of dense GEMMs"
    if not set(problem.stages) <= set(_FUSED_STAGES[1:]):
        return "it would not fuse the stages of this dense GEMM"
    factors_fit = problem.k % 8 == 0 and _is_in_place(problem.a, dtype) and _is_in_place(weight, dtype, rows_only=False)
    if not (factors_fit and _is_in_place(problem.out, problem.out.dtype, aligned=False)):
        return "the dense arrays are strided, unaligned, or of different types"
    return None


def why_table_is_left(problem: Problem) -> str | None:
    if (
        problem.is_quantized
        and problem.weight.format.policy._code.table
        and problem.precision in (Precision.FP32, Precision.TF32)
    ):
        return f"it rounds the codes' values to 16 bits, which {problem.precision.value} forbids"
    return None


def weight_pointers(core: Problem, *sections: str) -> dict[str, View | None]:
    if isinstance(core.b, WeightView):
        return {name: core.b.section(name) for name in sections}
    return {"codes": core.b}


class TiledRoute(Route, Generic[TilingT]):
    """A backend whose kernel settings are the fields of a tiling."""

    compiles = True
    tiling_type: Callable[..., TilingT]
    fields: tuple[str, ...]

    def settings_of(self, tiling: TilingT) -> Settings:
        return dict(zip(self.fields, tiling))

    def tiling_of(self, settings: Settings) -> TilingT:
        if settings.keys() != set(self.fields) or not all(type(value) is int for value in settings.values()):
            raise MalformedSettingsError(f"the settings of the {self.name} kernel are {', '.join(self.fields)}")
        return self.tiling_type(**settings)


class OwnKernelRoute(TiledRoute[TilingT]):
    def declines(self, problem: Problem) -> str | None:
        if problem.device.is_host:
            return "the arrays are on the CPU"
        if not problem.device.architecture.has_mma:
            return "it needs compute capability 8.0"
        if activation_type(problem).bits > 16:
            return "the activations are wider than 16 bits"
        if problem.is_quantized:
            return why_table_is_left(problem) if problem.sums_along_weights_k else "the sum runs along the weight's N"
        if activation_type(problem).bits < 16 or problem.scale_kind in ("block", "micro"):
            return "it multiplies a dense weight only in 16 bits"
        if not problem.flops or max(problem.n, problem.k) >= SIZE_LIMIT:
            return "the dense weight is empty, or too large"
        return None if problem.batch_invariant else _why_dense_is_left(problem)

    def needs(self, problem: Problem) -> Needs:
        return Needs(
            result_types=_WIDE_TYPES,
            fuses=_FUSED_STAGES,
            precision=_precision(problem),
            k_last=True,
            is_own_kernel=True,
            free_bias_types=_WIDE_TYPES,
            largest_batch=1,
        )
