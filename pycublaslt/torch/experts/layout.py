"""How a transformers module keeps its experts, by its flags, and which gate it has, by its code."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ...errors import UnsupportedError
from ...quant.weight import QuantizedWeight
from ...steps.activations import ACTIVATIONS, activate
from ...steps.gate import Clamps, gating
from ..annotations import DuckModule
from ..structure.interpreter import CASTS, ELEMENTWISE, Interpreter, NotUnderstoodError, Place
from ..structure.reads import Reads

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
    def by_flags(cls, module: DuckModule) -> "Layout":
        """Reads the layout from the module's flags, and leaves the gate unknown."""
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

    def width_in(self, module: nn.Module) -> int:
        """Returns the number of features that the gate of a dense module is given."""
        return getattr(module, self.weight_names[0]).shape[2 if self.is_transposed else 1]

    def shapes_in(self, module: nn.Module) -> dict[str, tuple[int, ...]]:
        """Returns the shape of each projection's weights in a dense module."""
        views = self.by_slot({name: getattr(module, name) for name in self.weight_names})
        return {slot.removesuffix(".weight"): tuple(view.shape) for slot, view in views.items()}


def has_stacked_experts(module: nn.Module) -> bool:
    """Whether it is dense, and has transformers' interface for experts."""
    is_dense = "down_proj" in module._parameters and not isinstance(module.down_proj, QuantizedWeight)
    return is_dense and all(flag in vars(module) for flag in _FLAGS)


def _with_children(module: DuckModule) -> dict[str, nn.Module]:
    return {"": module, **module._modules}


def _with_its_gate(module: nn.Module, kind: type, layout: Layout, width: int) -> tuple[Layout, Reads] | None:
    """Returns the layout with the gate that the class `kind` applies to `width` features, and what that gate reads."""
    interpreter = Interpreter(_with_children(module), {*CASTS, *ELEMENTWISE, "chunk", "split", "clamp"})
    z = np.random.default_rng(0).standard_normal((64, width)) * np.geomspace(0.1, 1e12, 64)[:, None]  # any clamp shows
    x, name = torch.tensor(z, device="cpu"), "_apply_gate" if layout.has_gate else "act_fn"
    try:
        if hasattr(module, name):
            found = interpreter.result_of(interpreter.attribute(Place(""), name), x)
        else:  # quantized experts have lost their class's methods
            found = interpreter.result_of(interpreter.attribute(kind, name), Place(""), x)
    except NotUnderstoodError:
        return None
    constants = itertools.product(sorted(float(each) for each in interpreter.numbers if 0 < each < 1e30), repeat=2)
    gates = [*((activation, None) for activation in ACTIVATIONS), *(("silu", Clamps(*each)) for each in constants)]
    for activation, clamps in gates if isinstance(found, Tensor) else ():
        with np.errstate(over="ignore"):
            factors = gating(activation, clamps, *layout.halves(z)) if layout.has_gate else (activate(activation, z), 1)
        exact, other = np.multiply(*factors), np.abs(factors[1])
        if exact.shape == found.shape and (abs(found.numpy() - exact) <= _TOLERANCE * (abs(exact) + other)).all():
            return layout._replace(activation=activation, clamps=clamps), interpreter.reads
    return None


def layout_of(module: nn.Module) -> Layout | None:
    """Returns None unless pycublaslt's layer computes what this dense module does."""
    if not has_stacked_experts(module) or getattr(module, "has_post_expert_norm", False):
        return None
    layout = Layout.by_flags(module)
    if {name for name, _ in module.named_parameters()} != {*layout.weight_names, *layout.bias_names}:
        return None
    found = _with_its_gate(module, type(module), layout, layout.width_in(module))
    return found[0] if found else None


def gate_has_changed(module: nn.Module) -> bool:
    """Whether `current_layout` must be asked again, because something that the gate reads has another value."""
    reads = module.__dict__.get("_gate_reads")
    return reads is None or reads.first_change(_with_children(module)) is not None


def current_layout(module: DuckModule, kind: type, layout: Layout, width: int) -> Layout:
    """Returns the layout with the gate as it now is, which the module notes for `gate_has_changed`."""
    if (found := _with_its_gate(module, kind, layout, width)) is None:
        raise UnsupportedError(
            f"{kind.__name__} now has a gate that pycublaslt's experts lack; undo the change to its activation or "
            "settings, or use dense experts with another experts_implementation"
        )
    module.__dict__.pop("_gate_reads", None)  # it must come after what it refers to, for a deep copy
    layout, module._gate_reads = found
    return layout
