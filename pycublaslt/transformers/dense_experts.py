"""`experts_implementation="pycublaslt"`, which runs a model's dense experts where they lie."""

import functools

import torch
from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from ..errors import UnsupportedError
from ..torch.annotations import DuckModule
from ..torch.experts.calling import with_post_norm
from ..torch.experts.gates import current_layout, gate_has_changed, gate_has_hooks, layout_of
from ..torch.experts.layout import Layout
from ..torch.operators import experts
from ..torch.spec import LayerSpec, experts_options


@torch.compiler.disable
def _new_recipes(module: DuckModule) -> list[str]:
    """Returns the recipes for inference and for training. The module keeps them until its gate changes."""
    if (layout := layout_of(module)) is None:
        raise UnsupportedError(
            f"{type(module).__name__} has a gate or parts that pycublaslt lacks; use another experts_implementation"
        )
    shape = layout.shapes_in(module)["down"]
    layout = current_layout(module, type(module), layout, shape)
    spec, slots = LayerSpec.checked(layout.activation), (layout.dense_slots(), layout.dense_slots(is_trained=True))
    module._our_recipes = [experts_options(spec, layout.clamps, shape[0], dict.fromkeys(each)) for each in slots]
    return module._our_recipes


def forward(module: DuckModule, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    if gate_has_hooks(module):  # transformers' default implementation calls the activation as a module
        return ALL_EXPERTS_FUNCTIONS["grouped_mm"](module, hidden_states, top_k_index, top_k_weights)
    recipes, layout = _new_recipes(module) if gate_has_changed(module) else module._our_recipes, Layout.by_flags(module)
    is_trained = torch.is_grad_enabled() and getattr(module, layout.weight_names[0]).requires_grad
    routed = functools.partial(
        experts, parameters=layout.dense_operands(module, is_trained), options=recipes[1 if is_trained else 0]
    )
    if layout.has_post_norm:
        return with_post_norm(module, routed, hidden_states, top_k_index, top_k_weights)
    return routed(hidden_states, top_k_index, top_k_weights)
