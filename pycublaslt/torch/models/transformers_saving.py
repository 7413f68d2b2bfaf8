"""Makes a transformers model's `save_pretrained` write a checkpoint of ours. Importing this needs transformers."""

import collections
from typing import Any

import torch
from torch import Tensor, nn
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ...checkpoints.formats import own
from ..experts.module import QuantizedExperts
from ..kinds import is_linear, is_quantized, is_transposed
from ..watched import Watched


def _listed_layers(model: nn.Module) -> dict[str, Any]:
    """Of the dense ones, only those whose weight transformers is sure to store as [N, K], under their own name."""
    holders = collections.Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    return {
        name: {"activation": getattr(module, "activation", None)}
        for name, module in model.named_modules(remove_duplicate=False)
        if is_quantized(module) or (is_linear(module) and not is_transposed(module) and holders[id(module.weight)] == 1)
    }


class Saver(HfQuantizer):
    """The part of a quantizer that transformers consults once a model is loaded."""

    is_trainable = is_compileable = True

    def __init__(self, quantization_config: Any = None, **options: Any) -> None:
        super().__init__(quantization_config or QuantizationConfigMixin(own.METHOD), **options)

    def is_serializable(self) -> bool:
        return True

    def record(self, model: nn.Module, settings: dict[str, Any]) -> None:
        """Puts them into the config that is about to be saved."""
        model.config.quantization_config = settings

    def get_state_dict_and_metadata(self, model: nn.Module) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):  # it then saves only the adapter
            return None, {}
        layers = _listed_layers(model)
        quantized = [name for name in layers if is_quantized(model.get_submodule(name))]
        for name, module in model.named_modules(remove_duplicate=False):
            quantized += (
                [f"{name}.{each}" for each in module.layer_names()] if isinstance(module, QuantizedExperts) else []
            )
        layers = {name: {"activation": None} for name in quantized} | layers
        self.record(model, {"quant_method": own.METHOD, "format_version": own.VERSION, "layers": layers})
        model._weight_conversions = []  # which would give the tensors their former names, and split or join the codes
        state = {name: each.plain() if isinstance(each, Watched) else each for name, each in model.state_dict().items()}
        for name in quantized:
            state[f"{name}.weight"] = torch.full(own.GUARD_SHAPE, torch.nan, dtype=model.dtype)
        return state, {}
