"""How a transformers module keeps its experts, by its flags, and which gate it has, by running that."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ...steps.activations import ACTIVATIONS, activate
from ...steps.gate import Clamps, gating

_FLAGS = ("has_gate", "is_transposed", "has_bias")
_TOLERANCE = 1e-6  # some activations have constants of few digits; GELU's two forms differ by 5e-4


class Layout(NamedTuple):
    has_gate: bool
    is_transposed: bool  # a dense weight is [E, K, N]
    has_bias: bool
    is_concatenated: bool  # the gate is the first half of the outputs, and not every second one
    activation: str | None = None
    clamps: Clamps | None = None

    @classmethod
    def by_flags(cls, module: nn.Module) -> "Layout":
        """Without its gate."""
        return cls(module.has_gate, module.is_transposed, module.has_bias, getattr(module, "is_concatenated", True))

    @property
    def weight_names(self) -> tuple[str, str]:
        return "gate_up_proj" if self.has_gate else "up_proj", "down_proj"

    @property
    def bias_names(self) -> tuple[str, ...]:
        return tuple(f"{name}_bias" for name in self.weight_names if self.has_bias)

    @property
    def projections(self) -> tuple[str, ...]:
        return ("gate", "up", "down") if self.has_gate else ("up", "down")

    def halves(self, both: Any) -> tuple[Any, Any]:
        """The gate's and the up projection's, of an array whose second axis has their outputs."""
        inner = both.shape[1] // 2
        return (both[:, :inner], both[:, inner:]) if self.is_concatenated else (both[:, ::2], both[:, 1::2])

    def by_projection(self, name: str, tensor: Any) -> dict[str, Any]:
        """Views of one of the module's parameters: weights [E, N, K], or biases [E, N]."""
        upright = tensor.swapaxes(1, 2) if self.is_transposed and name in self.weight_names else tensor
        if name.startswith("gate_up"):
            return dict(zip(("gate", "up"), self.halves(upright)))
        return {name.partition("_")[0]: upright}

    def by_slot(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The same for several, by the slots of `lt.Experts`."""
        return {
            f"{projection}.weight" if name in self.weight_names else f"{projection}_bias": view
            for name, tensor in tensors.items()
            for projection, view in self.by_projection(name, tensor).items()
        }

    def shapes_in(self, module: nn.Module) -> dict[str, tuple[int, ...]]:
        """Of each projection's weights in a dense module."""
        views = self.by_slot({name: getattr(module, name) for name in self.weight_names})
        return {slot.removesuffix(".weight"): tuple(view.shape) for slot, view in views.items()}


def has_stacked_experts(module: nn.Module) -> bool:
    """Whether it is dense, and has transformers' interface for experts."""
    return "down_proj" in module._parameters and all(flag in vars(module) for flag in _FLAGS)


def _gates(module: nn.Module) -> Iterator[tuple[str | None, Clamps | None]]:
    yield from ((activation, None) for activation in ACTIVATIONS)
    constants = [getattr(module, name, None) for name in Clamps._fields]
    if all(isinstance(each, int | float) and 0 < each < 1e30 for each in constants):
        yield "silu", Clamps(*(float(each or 0) for each in constants))


def layout_of(module: nn.Module) -> Layout | None:
    """None unless our layer computes what this module does."""
    if not has_stacked_experts(module) or getattr(module, "has_post_expert_norm", False):
        return None
    layout = Layout.by_flags(module)
    if {name for name, _ in module.named_parameters()} != {*layout.weight_names, *layout.bias_names}:
        return None
    # Of every size, so that any clamp shows.
    width = getattr(module, layout.weight_names[0]).shape[2 if layout.is_transposed else 1]
    z = np.random.default_rng(0).standard_normal((32, width)) * np.geomspace(0.1, 1e4, 32)[:, None]
    try:
        function = module._apply_gate if layout.has_gate else module.act_fn
        found = function(torch.tensor(z, device="cpu")).numpy()
    except Exception:  # it expects something else of its input
        return None
    for activation, clamps in _gates(module):
        with np.errstate(over="ignore"):
            factors = gating(activation, clamps, *layout.halves(z)) if layout.has_gate else (activate(activation, z), 1)
        exact, other = np.multiply(*factors), np.abs(factors[1])
        if exact.shape == found.shape and (abs(found - exact) <= _TOLERANCE * (abs(exact) + other)).all():
            return layout._replace(activation=activation, clamps=clamps)
    return None
