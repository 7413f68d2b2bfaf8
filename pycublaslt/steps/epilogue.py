"""What the finish and gradient kernels do to a GEMM's result, term by term in NumPy. An absent term changes nothing."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .activations import activate, slope
from .host import Values


class Terms:
    """The operands of an epilogue, by role. The functions below put in `results` what the written roles receive."""

    def __init__(
        self, arrays: Mapping[str, Values], dtype: Any, activation: str | None = None, beta: float = 0.0, **options: Any
    ) -> None:
        self._arrays, self._dtype, self.activation = arrays, dtype, activation
        self.beta = self["beta"] if "beta" in arrays else beta
        self.options = options  # the other stages', by the problem's field
        self.results: dict[str, Values] = {}

    def __contains__(self, role: str) -> bool:
        return role in self._arrays

    def __getitem__(self, role: str) -> Values:
        """Returns an operand in the dtype of the arithmetic."""
        return self._arrays[role].astype(self._dtype)


def apply_scales(value: Values, terms: Terms) -> Values:
    for role in ("a_scale", "b_scale"):
        if role in terms:
            value = value * terms[role]
    return value


def apply_alpha(value: Values, terms: Terms) -> Values:
    return value * terms["alpha"] if "alpha" in terms else value


def add_c(value: Values, terms: Terms) -> Values:
    return value + terms.beta * terms["c"] if "c" in terms and np.any(terms.beta) else value


def add_bias(value: Values, terms: Terms) -> Values:
    return value + terms["bias"] if "bias" in terms else value


def save_preactivation(value: Values, terms: Terms) -> Values:
    terms.results["preactivation"] = value
    return value


def apply_activation(value: Values, terms: Terms) -> Values:
    """Applies the activation or, in a backward pass, its derivative at the saved pre-activation."""
    if "saved" in terms and terms.activation:
        return value * slope(terms.activation, terms["saved"])
    return activate(terms.activation, value)


def add_residual(value: Values, terms: Terms) -> Values:
    return value + terms["residual"] if "residual" in terms else value


def record_gradients(value: Values, terms: Terms) -> Values:
    if "saved" in terms:
        terms.results["activated"] = activate(terms.activation, terms["saved"])
    terms.results["bias_grad"] = value.sum(axis=-2, keepdims=True)
    if "earlier_bias_grad" in terms:
        terms.results["bias_grad"] += terms["earlier_bias_grad"]
    return value


def scale_output(value: Values, terms: Terms) -> Values:
    earlier = terms["earlier_amax_out"].max() if "earlier_amax_out" in terms else 0
    terms.results["amax_out"] = np.maximum(np.abs(value).max(initial=0), earlier)
    return value / terms["out_scale"] if "out_scale" in terms else value
