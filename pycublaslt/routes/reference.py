"""The NumPy route for host arrays: float64 throughout, rounded once."""

from collections.abc import Mapping

import numpy as np

from ..dtypes import DType
from ..policies import is_upright
from ..precision import Precision
from ..problem.problem import SCALE_BLOCK, WRITTEN, Problem
from ..quant.packing import Packed
from ..runtime.programs import Program
from ..steps import host
from ..steps.host import Values
from .base import Route, Settings


def _factor(x: Values, scale: Values | None, dtype: DType, precision: Precision) -> Values:
    """A factor with K last, as the multiplication sees it. Broadcast batch axes are not expanded."""
    x = x[tuple(slice(None) if stride else slice(1) for stride in x.strides[:-2])]
    if precision is Precision.FP8:
        x, scale = host.quantize(x, dtype, (1, max(1, x.shape[-1])))
    wide = x.astype(dtype.numpy, copy=False).astype(np.float64, copy=False)
    if precision is Precision.TF32:
        fraction, exponent = np.frexp(wide)
        wide = np.ldexp(np.rint(fraction * 2048), exponent - 11)
    if scale is None:
        return wide
    for axis in (-2, -1):
        if scale.shape[axis] not in (1, x.shape[axis]):
            scale = scale.take(np.arange(x.shape[axis]) // SCALE_BLOCK, axis)
    return wide * scale


def evaluate(problem: Problem, inputs: Mapping[str, Values], alpha: float, beta: float) -> dict[str, Values]:
    """Each written role's value in float64, from arrays shaped as the problem's, or the same part of each."""
    others, (a_type, b_type) = dict(inputs), problem.factor_types
    b_scale = others["b_scale"].mT if "b_scale" in others else None
    with np.errstate(all="ignore"):
        a = _factor(others.pop("a"), others.get("a_scale"), a_type, problem.precision)
        # A quantized weight is taken as it is.
        arithmetic = (DType.FP32, Precision.DEFAULT) if problem.b.packed else (b_type, problem.precision)
        b = _factor(others.pop("b").mT, b_scale, *arithmetic).mT
        return host.epilogue(alpha * (a @ b), others, problem.views, problem.activation, beta)


class Reference(Route):
    name = "reference"
    accepts = "host arrays, of every type, layout and epilogue"

    def declines(self, problem: Problem) -> str | None:
        return None if problem.device.is_host else "GPU arrays never fall back to the host"

    def build(self, core: Problem, settings: Settings, scratch_start: int) -> Program:
        self.refuse_settings(settings)

        def compute(arrays: dict[str, Values], alpha: float, beta: float) -> dict[str, Values]:
            inputs = {role: array for role, array in arrays.items() if role not in WRITTEN}
            if core.b.packed:
                weight = Packed(core.b.packed, inputs["b"]).values()
                inputs["b"] = weight if is_upright(core.b) else weight.T
            if core.adds_to_bias_grad:
                inputs["earlier_bias_grad"] = arrays["bias_grad"]
            return evaluate(core, inputs, alpha, beta)

        return host.program(core.views, WRITTEN, compute)

    def explain(self, settings: Settings) -> str:
        return "NumPy in float64"
