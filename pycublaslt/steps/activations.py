"""The activations and their slopes, in NumPy."""

import math
from collections.abc import Callable

import numpy as np

from .host import Values

ACTIVATIONS = (None, "relu", "gelu", "gelu_erf", "silu", "relu2")  # numbered in this order in activations.cuh

_GELU_LINEAR = math.sqrt(8 / math.pi)
_GELU_CUBIC = _GELU_LINEAR * 0.044715
_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def sigmoid(x: Values) -> Values:
    return 1 / (1 + np.exp(-x))


# Each smooth activation is x * gate(x). With each gate, its derivative from x and the gate's value.
_GATES: dict[str, tuple[Callable[[Values], Values], Callable[[Values, Values], Values]]] = {
    "gelu": (
        lambda x: sigmoid(x * (_GELU_LINEAR + _GELU_CUBIC * x * x)),
        lambda x, gate: gate * (1 - gate) * (_GELU_LINEAR + 3 * _GELU_CUBIC * x * x),
    ),
    "gelu_erf": (lambda x: _erfc(-x / math.sqrt(2)) / 2, lambda x, gate: np.exp(-x * x / 2) / math.sqrt(2 * math.pi)),
    "silu": (sigmoid, lambda x, gate: gate * (1 - gate)),
}


def activate(activation: str | None, x: Values) -> Values:
    if activation is None:
        return x
    if activation in _GATES:
        return x * _GATES[activation][0](x)
    return np.maximum(x, 0) if activation == "relu" else np.maximum(x, 0) ** 2


def slope(activation: str, x: Values) -> Values:
    if activation not in _GATES:
        return np.heaviside(x, 0) if activation == "relu" else 2 * np.maximum(x, 0)
    gate, gate_slope = _GATES[activation]
    near, value = np.clip(x, -64, 64), gate(x)  # beyond, the gate is flat
    return value + near * gate_slope(near, value)
