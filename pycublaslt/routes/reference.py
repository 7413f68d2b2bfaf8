"""The NumPy route for CPU arrays: float64 throughout, rounded once."""

from collections.abc import Mapping

import numpy as np

from ..dtypes import DType
from ..formats import memory_of
from ..precision import Precision
from ..problem.problem import SCALE_BLOCK, Problem
from ..problem.table import STAGE_NAMED, WRITTEN
from ..quant.packing import HostWeight
from ..runtime.programs import Program
from ..steps import host
from ..steps.epilogue import Terms
from ..steps.host import Values
from ..steps.microscaling import scaled_values
from .base import Route, Settings


def _in_tf32(x: Values) -> Values:
    fraction, exponent = np.frexp(x)
    return np.ldexp(np.rint(fraction * 2048), exponent - 11)


def factor(x: Values, scale: Values | None, dtype: DType, precision: Precision) -> Values:
    """Returns a factor with K last, as the multiplication sees it. Broadcast batch axes are not expanded."""
    x = x[tuple(slice(None) if stride else slice(1) for stride in x.strides[:-2])]
    if precision is Precision.FP8:
        x, scale = host.quantize(x, dtype, (1, max(1, x.shape[-1])))
    wide = host.widened(x.astype(dtype.numpy, copy=False))
    if precision is Precision.TF32:
        wide = _in_tf32(wide.real) + 1j * _in_tf32(wide.imag) if dtype.is_complex else _in_tf32(wide)
    if scale is None:
        return wide
    for axis in (-2, -1):
        if scale.shape[axis] not in (1, x.shape[axis]):
            scale = scale.take(np.arange(x.shape[axis]) // SCALE_BLOCK, axis)
    return wide * scale


def row_by_row(a: Values, b: Values) -> Values:
    """Multiplies one row at a time, since BLAS orders a sum by the sizes of its matrices."""
    return (np.ascontiguousarray(a)[..., None, :] @ b[..., None, :, :])[..., 0, :]


def evaluate(problem: Problem, inputs: Mapping[str, Values], alpha: float, beta: float) -> dict[str, Values]:
    """Computes each output in float64, from arrays that have the problem's shapes or are the same part of each.

    "product" is the value before the stages that follow it.
    """
    others, (a_type, b_type) = dict(inputs), problem.factor_types
    a, b = others.pop("a"), others.pop("b")
    # A block's scale varies along K, so the scales go into the factors.
    a_scale, b_scale = others.pop("a_scale", None), others.pop("b_scale", None)
    if problem.is_microscaled:
        assert a_scale is not None and b_scale is not None
        a, b = scaled_values(a, a_scale, problem.k), scaled_values(b.mT, b_scale.mT, problem.k).mT
        a_scale, b_scale, a_type, b_type = None, None, DType.FP64, DType.FP64
    terms = Terms(others, np.complex128 if a_type.is_complex else np.float64, beta=beta, **problem.options)
    with np.errstate(all="ignore"):
        for name in problem.stages_before:
            a = host.saturated(
                STAGE_NAMED[name].compute(a.astype(np.float64, order="C"), terms), problem.a.dtype
            ).astype(a.dtype)
        a = factor(a, a_scale, a_type, problem.precision)
        # A quantized weight is taken as it is.
        arithmetic = (DType.FP32, Precision.DEFAULT) if problem.is_quantized else (b_type, problem.precision)
        b = factor(b.mT, None if b_scale is None else b_scale.mT, *arithmetic).mT
        value = product = alpha * (row_by_row(a, b) if problem.batch_invariant else a @ b)
        for name in problem.stages:
            value = STAGE_NAMED[name].compute(value, terms)
    return terms.results | {"product": product, "out": value}


class Reference(Route):
    name = "reference"
    can_be_invariant = True
    accepts = "CPU arrays, of every type, layout and epilogue"

    def declines(self, problem: Problem) -> str | None:
        return None if problem.device.is_host else "GPU arrays never fall back to the CPU"

    def build(self, core: Problem, settings: Settings, scratch_start: int) -> Program:
        self.refuse_settings(settings)

        def compute(arrays: dict[str, Values], alpha: float, beta: float) -> dict[str, Values]:
            inputs = {role: array for role, array in arrays.items() if role not in WRITTEN}
            if core.is_quantized:
                weight = HostWeight(core.weight.format, inputs["b"]).values()
                inputs["b"] = weight.T if core.weight.transposed else weight
            if core.adds_to_bias_grad:
                inputs["earlier_bias_grad"] = arrays["bias_grad"]
            return evaluate(core, inputs, alpha, beta)

        return host.program({role: memory_of(view) for role, view in core.views.items()}, WRITTEN, compute)

    def explain(self, settings: Settings) -> str:
        return "NumPy in float64"
