"""What the routes of our own kernels share: they read a quantized weight as it is packed, and have one epilogue."""

import struct
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from ..dtypes import DType
from ..lowering.needs import Needs
from ..policies import is_upright
from ..precision import Precision
from ..problem.problem import ACTIVATIONS, Problem
from ..views import View
from .base import MalformedSettingsError, Route, Settings

TilingT = TypeVar("TilingT", bound=tuple[Any, ...])
_WIDE_TYPES = (DType.FP32, DType.FP16, DType.BF16)  # numbered in this order in epilogue.cuh


def activation_type(problem: Problem) -> DType:
    return problem._replace(precision=_precision(problem)).factor_types[0]


def _precision(problem: Problem) -> Precision:
    """Products of 16-bit activations and codes are exact, which serves for the wider precisions too."""
    return Precision.DEFAULT if problem.precision in (Precision.FP32, Precision.TF32) else problem.precision


def fuses(core: Problem) -> bool:
    """The only scales that reach such a core are those of FP8 activations."""
    return (
        set(core.stages) <= {"scale", "bias", "activation", "residual"}
        and not core.saved
        and not (core.residual and core.out.dtype is DType.FP32)
    )


def result_type(core: Problem) -> DType:
    """The kernels' RESULT_T, which a float32 result does not use."""
    return next((view.dtype for view in (core.out, core.a) if view.dtype.bits == 16), DType.BF16)


def epilogue_options(core: Problem) -> bytes:
    """The struct of that name in epilogue.cuh."""

    def pitch(view: View | None) -> int:
        return view.steps[-2] // view.dtype.itemsize if view else 0

    bias_type = _WIDE_TYPES.index(core.bias.dtype) if core.bias else 0
    activation = ACTIVATIONS.index(core.activation)
    return struct.pack(
        "@5I", pitch(core.out), pitch(core.residual), bias_type, activation, core.out.dtype is DType.FP32
    )


class PackedRoute(Route, Generic[TilingT]):
    """Its settings are the fields of a tiling."""

    compiles = True
    tiling_type: Callable[..., TilingT]
    fields: tuple[str, ...]

    def declines(self, problem: Problem) -> str | None:
        if problem.device.is_host:
            return "the arrays are on the host"
        if not problem.b.packed:
            return "the weight is not quantized"
        if not is_upright(problem.b.T):
            return "the sum runs along the weight's N"
        return "the activations are wider than 16 bits" if activation_type(problem).bits > 16 else None

    def needs(self, problem: Problem) -> Needs:
        return Needs(
            result_types=_WIDE_TYPES,
            precision=_precision(problem),
            k_last=True,
            reads_packed=True,
            free_bias_types=_WIDE_TYPES,
            largest_batch=1,
        )

    def settings_of(self, tiling: TilingT) -> Settings:
        return dict(zip(self.fields, tiling))

    def tiling_of(self, settings: Settings) -> TilingT:
        if settings.keys() != set(self.fields) or not all(type(value) is int for value in settings.values()):
            raise MalformedSettingsError(f"the settings of the {self.name} kernel are {', '.join(self.fields)}")
        return self.tiling_type(**settings)
