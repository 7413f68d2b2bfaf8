"""`experts_implementation="pycublaslt"`, which runs a model's dense experts where they lie."""

import functools

import torch
from torch import Tensor

from ..errors import UnsupportedError
from ..torch.annotations import DuckModule
from ..torch.experts.calling import with_post_norm
from ..torch.experts.gates import current_layout, gate_has_changed, layout_of
from ..torch.experts.layout import Layout
from ..torch.operators import experts
from ..torch.spec import LayerSpec, experts_options


@torch.compiler.disable
def _new_recipe(module: DuckModule) -> str:
    """Returns the recipe for the module's gate as it now is. The module keeps it until that gate changes."""
    if (layout := layout_of(module)) is None:
        raise UnsupportedError(
            f"{type(module).__name__} has a gate or parts that pycublaslt lacks; use another experts_implementation"
        )
    shape = layout.shapes_in(module)["down"]
    layout = current_layout(module, type(module), layout, shape)
    slots = dict.fromkeys(layout.dense_slots)
    module._our_recipe = experts_options(LayerSpec.checked(layout.activation), layout.clamps, shape[0], slots)
    return module._our_recipe


def forward(module: DuckModule, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    recipe, layout = _new_recipe(module) if gate_has_changed(module) else module._our_recipe, Layout.by_flags(module)
    routed = functools.partial(experts, parameters=layout.dense_operands(module), options=recipe)
    if layout.has_post_norm:
        return with_post_norm(module, routed, hidden_states, top_k_index, top_k_weights)
    return routed(hidden_states, top_k_index, top_k_weights)
