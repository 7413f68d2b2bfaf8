"""What the routes of our own kernels share: they read a quantized weight as it is packed, and have one epilogue."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from ..dtypes import DType
from ..lowering.needs import Needs
from ..precision import CONVERTED, Precision
from ..problem.problem import Problem
from ..steps.gate import activation_named
from ..views import View
from .base import MalformedSettingsError, Route, Settings

TilingT = TypeVar("TilingT", bound=tuple[Any, ...])
_WIDE_TYPES = (DType.FP32, DType.FP16, DType.BF16)  # numbered in this order in epilogue.cuh
# The only scales are those of FP8 activations, and "save" must come last, where it is just the result.
_FUSED_STAGES = ("scale", "bias", "save", "activation", "paired_gate", "residual")

# The structs of epilogue.cuh, as members of a kernel's arguments.
EPILOGUE_POINTERS = tuple(f"pointers.{name}" for name in ("factors", "bias", "up_bias", "residual", "out"))
EPILOGUE_OPTIONS = {f"options.{name}": "u32" for name in ("out_pitch", "residual_pitch", "bias_type", "out_is_float32")}


def activation_type(problem: Problem) -> DType:
    return CONVERTED.get(_precision(problem), problem.a.dtype)


def _precision(problem: Problem) -> Precision:
    """Products of 16-bit activations and codes are exact, which serves for the wider precisions too."""
    return Precision.DEFAULT if problem.precision in (Precision.FP32, Precision.TF32) else problem.precision


def can_fuse(core: Problem) -> bool:
    """The cases of `_FUSED_STAGES` that the epilogue has."""
    if is_gated(core):
        return not (core.preactivation or core.bias or core.activation or core.residual)
    return not (core.preactivation or core.saved or (core.residual and core.out.dtype is DType.FP32))


def is_gated(core: Problem) -> bool:
    return core.paired_gate_activation is not None


def epilogue_activation(core: Problem) -> str | None:
    return activation_named(core.paired_gate_activation) or core.activation


def result_type(core: Problem) -> DType:
    """The kernels' RESULT_T, which a float32 result does not use."""
    return next((view.dtype for view in (core.out, core.a) if view.dtype.bits == 16), DType.BF16)


def epilogue_pointers(core: Problem) -> dict[str, View | None]:
    return {
        "pointers.factors": core.weight.section("factors"),
        "pointers.bias": core.bias or core.gate_bias,
        "pointers.up_bias": core.up_bias,
        "pointers.residual": core.residual,
        "pointers.out": core.out,
    }


def epilogue_options(core: Problem) -> dict[str, int]:
    def pitch(view: View | None) -> int:
        return view.steps[-2] // view.dtype.itemsize if view else 0

    bias = core.bias or core.gate_bias or core.up_bias
    return {
        "options.out_pitch": pitch(core.out),
        "options.residual_pitch": pitch(core.residual),
        "options.bias_type": _WIDE_TYPES.index(bias.dtype) if bias else 0,
        "options.out_is_float32": core.out.dtype is DType.FP32,
    }


class OwnKernelRoute(Route, Generic[TilingT]):
    """Its settings are the fields of a tiling."""

    compiles = True
    tiling_type: Callable[..., TilingT]
    fields: tuple[str, ...]

    def declines(self, problem: Problem) -> str | None:
        if problem.device.is_host:
            return "the arrays are on the host"
        if not problem.is_quantized:
            return "the weight is not quantized"
        if not problem.sums_along_weights_k:
            return "the sum runs along the weight's N"
        return "the activations are wider than 16 bits" if activation_type(problem).bits > 16 else None

    def needs(self, problem: Problem) -> Needs:
        return Needs(
            result_types=_WIDE_TYPES,
            fuses=_FUSED_STAGES,
            precision=_precision(problem),
            k_last=True,
            reads_quantized=True,
            free_bias_types=_WIDE_TYPES,
            largest_batch=1,
        )

    def settings_of(self, tiling: TilingT) -> Settings:
        return dict(zip(self.fields, tiling))

    def tiling_of(self, settings: Settings) -> TilingT:
        if settings.keys() != set(self.fields) or not all(type(value) is int for value in settings.values()):
            raise MalformedSettingsError(f"the settings of the {self.name} kernel are {', '.join(self.fields)}")
        return self.tiling_type(**settings)
