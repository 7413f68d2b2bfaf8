"""The NumPy route for host arrays: float64 throughout, rounded once."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..dtypes import DType
from ..precision import Precision
from ..problem import WRITTEN, Problem
from ..runtime.programs import Program
from .base import Route, Settings

Values: TypeAlias = NDArray[Any]


def _sigmoid(x: Values) -> Values:
    return 1 / (1 + np.exp(-x))


_erfc = np.vectorize(math.erfc, otypes=[np.float64])
_ACTIVATIONS: dict[str | None, Callable[[Values], Values]] = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x)),
    "gelu_erf": lambda x: x * _erfc(-x / math.sqrt(2)) / 2,
    "silu": lambda x: x * _sigmoid(x),
}


def _round_to_tf32(x: Values) -> Values:
    fraction, exponent = np.frexp(x)
    return np.ldexp(np.rint(fraction * 2048), exponent - 11)


def _factor(x: Values, dtype: DType, precision: Precision) -> Values:
    """As the multiplication sees it. Broadcast batch axes are not expanded."""
    x = x[tuple(slice(None) if stride else slice(1) for stride in x.strides[:-2])]
    wide = x.astype(dtype.numpy, copy=False).astype(np.float64, copy=False)
    return _round_to_tf32(wide) if precision is Precision.TF32 else wide


def evaluate(problem: Problem, inputs: Mapping[str, Values], alpha: float, beta: float) -> dict[str, Values]:
    """Each written role's value in float64, from arrays shaped as the problem's, or the same part of each."""

    def wide(role: str, absent: float) -> Values | float:
        return inputs[role].astype(np.float64) if role in inputs else absent

    with np.errstate(all="ignore"):
        a, b = (_factor(inputs[role], dtype, problem.precision) for role, dtype in zip("ab", problem.factor_types))
        value = alpha * ((a * wide("a_scale", 1)) @ (b * wide("b_scale", 1)))
        if beta:
            value = value + beta * wide("c", 0)
        value = _ACTIVATIONS[problem.activation](value + wide("bias", 0)) + wide("residual", 0)
        return {"out": value / wide("out_scale", 1), "amax_out": np.abs(value).max(initial=0)}


class Reference(Route):
    name = "reference"
    accepts = "host arrays, of every type, layout and epilogue"

    def declines(self, problem: Problem) -> str | None:
        return None if problem.device.is_host else "GPU arrays never fall back to the host"

    def build(self, core: Problem, settings: Settings, scratch_start: int) -> Program:
        self.refuse_settings(settings)

        def launch(pointers: dict[str, int], stream: int, alpha: float, beta: float) -> None:
            arrays = {role: view.at(pointers[view.slot]) for role, view in core.views.items()}
            outputs = {role: arrays.pop(role) for role in WRITTEN if role in arrays}
            values = evaluate(core, arrays, alpha, beta)
            with np.errstate(all="ignore"):
                for role, array in outputs.items():
                    array[...] = values[role]

        return Program((launch,))

    def explain(self, settings: Settings) -> str:
        return "NumPy in float64"
