"""How a transformers module keeps its experts, and how it is called."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...quant.weight import QuantizedWeight
from ...steps.gate import Clamps
from ..annotations import DuckModule

_FLAGS = ("has_gate", "is_transposed", "has_bias")


class Layout(NamedTuple):
    has_gate: bool
    is_transposed: bool  # a dense weight is [E, K, N]
    has_bias: bool
    is_concatenated: bool  # the gate is the first half of the outputs, and not every second one
    activation: str | None = None
    clamps: Clamps | None = None
    has_post_norm: bool = False  # each expert's result passes through a norm of the module's before it is weighted
    is_batched: bool = False  # as in Llama 4, it takes a row for every expert and token, which is zero unless routed

    @classmethod
    def by_flags(cls, module: DuckModule) -> "Layout":
        """Reads the layout from the module's flags, and leaves the gate unknown."""
        if not _has_flags(module):
            return cls(True, True, False, True, is_batched=True)
        flags = module.has_gate, module.is_transposed, module.has_bias, getattr(module, "is_concatenated", True)
        return cls(*flags, has_post_norm=getattr(module, "has_post_expert_norm", False))

    @property
    def weight_names(self) -> tuple[str, str]:
        return "gate_up_proj" if self.has_gate else "up_proj", "down_proj"

    @property
    def bias_names(self) -> tuple[str, ...]:
        return tuple(f"{name}_bias" for name in self.weight_names if self.has_bias)

    @property
    def projections(self) -> tuple[str, ...]:
        return ("gate", "up", "down") if self.has_gate else ("up", "down")

    def projections_of(self, name: str) -> tuple[str, ...]:
        """Returns the projections that one of the module's weights holds."""
        return ("down",) if name == "down_proj" else self.projections[:-1]

    def rows_of_halves(self, width: int) -> tuple[slice, slice]:
        """Returns where the outputs of the gate and of the up projection are, among all `width` of them."""
        if self.is_concatenated:
            return slice(None, width // 2), slice(width // 2, None)
        return slice(0, None, 2), slice(1, None, 2)

    def halves(self, both: Any) -> tuple[Any, Any]:
        """Splits an array whose second axis has the outputs of both the gate and the up projection."""
        gate, up = self.rows_of_halves(both.shape[1])
        return both[:, gate], both[:, up]

    def joined(self, halves: Sequence[Tensor]) -> Tensor:
        """Joins the results [rows, N] of the first projections as the module's first weight would give them."""
        return torch.cat([*halves], 1) if self.is_concatenated else torch.stack([*halves], 2).flatten(1)

    def by_projection(self, name: str, tensor: Any) -> dict[str, Any]:
        """Views of one of the module's parameters: weights [E, N, K], or biases [E, N]."""
        upright = tensor.swapaxes(1, 2) if self.is_transposed and name in self.weight_names else tensor
        if name.startswith("gate_up"):
            return dict(zip(("gate", "up"), self.halves(upright)))
        return {name.partition("_")[0]: upright}

    def by_slot(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns such views of several parameters, by the slots of `lt.Experts`."""
        return {
            f"{projection}.weight" if name in self.weight_names else f"{projection}_bias": view
            for name, tensor in tensors.items()
            for projection, view in self.by_projection(name, tensor).items()
        }

    @property
    def bias_slots(self) -> list[str]:
        return [f"{each}_bias" for each in self.projections if self.has_bias]

    @property
    def _reads_halves_together(self) -> bool:
        """Whether neither half of the dense first weight is contiguous along any axis, as in gpt-oss."""
        return self.has_gate and self.is_transposed and not self.is_concatenated

    def dense_slots(self, is_trained: bool = False) -> list[str]:
        """Returns the slots of `dense_operands`."""
        projections = self.projections
        if self._reads_halves_together or (is_trained and self.has_gate):
            projections = "halves" if self.is_concatenated else "gate_up", "down"
        return [f"{each}.weight" for each in projections] + [f"{each}_bias" for each in projections if self.has_bias]

    def dense_operands(self, module: nn.Module, is_trained: bool = False) -> dict[str, Tensor]:
        """Returns views of a module's dense parameters, by the slots in which the kernels read them best.

        Trained ones stay whole, or autograd would have to join the gradients of their halves.
        """
        tensors = {name: getattr(module, name) for name in (*self.weight_names, *self.bias_names)}
        if not (self._reads_halves_together or is_trained):
            return self.by_slot(tensors)
        upright = (each.mT if self.is_transposed and each.dim() == 3 else each for each in tensors.values())
        return dict(zip(self.dense_slots(is_trained), upright))

    def shapes_in(self, module: nn.Module) -> dict[str, tuple[int, ...]]:
        """Returns the shape of each projection's weights in a dense module."""
        views = self.by_slot({name: getattr(module, name) for name in self.weight_names})
        return {slot.removesuffix(".weight"): tuple(view.shape) for slot, view in views.items()}


def _has_flags(module: nn.Module) -> bool:
    return all(flag in vars(module) for flag in _FLAGS)


def has_stacked_experts(module: nn.Module) -> bool:
    """Whether it is dense, and has transformers' interface for experts, or looks like Llama 4's."""
    if "down_proj" not in module._parameters or isinstance(module.down_proj, QuantizedWeight):
        return False
    if _has_flags(module):
        return True
    dimensions = {name: parameter.dim() for name, parameter in module.named_parameters()}
    takes_only_rows = len(inspect.signature(type(module).forward).parameters) == 2
    return dimensions == {"gate_up_proj": 3, "down_proj": 3} and takes_only_rows and hasattr(module, "act_fn")
