"""`experts_implementation="pycublaslt"`, which runs a model's dense experts where they lie."""

import torch
from torch import Tensor, nn

from ..errors import UnsupportedError
from ..torch.annotations import DuckModule
from ..torch.experts.layout import Layout, current_layout, gate_has_changed, layout_of
from ..torch.operators import experts
from ..torch.spec import experts_options


@torch.compiler.disable
def _new_recipe(module: DuckModule) -> str:
    """Returns the recipe for the module's gate as it now is. The module keeps it until that gate changes."""
    if (layout := layout_of(module)) is None:
        raise UnsupportedError(
            f"{type(module).__name__} has a gate or parts that pycublaslt lacks; use another experts_implementation"
        )
    layout = current_layout(module, type(module), layout, layout.width_in(module))
    slots = dict.fromkeys(_operands(module))
    module._our_recipe = experts_options(layout.activation, layout.clamps, "auto", len(module.down_proj), slots)
    return module._our_recipe


def _operands(module: nn.Module) -> dict[str, Tensor]:
    layout = Layout.by_flags(module)
    return layout.by_slot({name: getattr(module, name) for name in (*layout.weight_names, *layout.bias_names)})


def forward(module: DuckModule, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    recipe = _new_recipe(module) if gate_has_changed(module) else module._our_recipe
    return experts(hidden_states, top_k_index, top_k_weights, _operands(module), recipe)
