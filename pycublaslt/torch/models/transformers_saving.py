"""Makes a transformers model's `save_pretrained` write a pycublaslt checkpoint.

Importing this needs transformers.
"""

import collections
import functools
import inspect
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ...checkpoints.formats import own
from ..annotations import DuckModule
from ..experts.module import QuantizedExperts
from ..layer_types import holds_codes, is_linear, is_quantized, is_stored_transposed
from ..state import guard, is_guard
from ..transformers_private import has_own_adapter, save_under_current_names
from ..watched import Watched
from .sharding import joined_state

# The `state_dict` argument of the save that is under way. transformers drops it for any model with a quantizer.
_given_state: ContextVar[Mapping[str, Tensor] | None] = ContextVar("given_state", default=None)


def _listed_layers(model: nn.Module, state: Mapping[str, Tensor]) -> dict[str, Any]:
    """Lists the quantized layers, and those dense ones that transformers stores as [N, K] under their own name."""
    holders = collections.Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    layers: dict[str, Any] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, QuantizedExperts):
            names = [f"{name}.{each}" for each in module.layer_names()]
            layers |= {each: {"activation": None} for each in names if f"{each}.codes" in state}
        elif is_linear(module):
            is_plain = not is_stored_transposed(module) and (is_quantized(module) or holders[id(module.weight)] == 1)
            if f"{name}.codes" in state or (is_plain and f"{name}.weight" in state):
                layers[name] = {"activation": getattr(module, "activation", None)}
    return layers


class Saver(HfQuantizer):
    """The part of a quantizer that transformers consults once a model is loaded."""

    is_trainable = is_compileable = True

    def __init__(self, quantization_config: Any = None, **options: Any) -> None:
        super().__init__(quantization_config or QuantizationConfigMixin(own.METHOD), **options)

    def is_serializable(self) -> bool:
        return True

    def record(self, model: DuckModule, settings: dict[str, Any]) -> None:
        """Puts them into the config that is about to be saved."""
        model.config.quantization_config = settings

    def get_state_dict_and_metadata(self, model: DuckModule) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        given = _given_state.get()
        if has_own_adapter(model):
            return None if given is None else dict(given), {}
        state, joined = joined_state(model, model.state_dict() if given is None else given)
        layers = _listed_layers(model, state) | {name: {"activation": None} for name in joined}
        if quantized := [name for name in layers if f"{name}.codes" in state]:
            self.record(model, {"quant_method": own.METHOD, "format_version": own.VERSION, "layers": layers})
            save_under_current_names(model)
        else:
            vars(model.config).pop("quantization_config", None)
        # In a checkpoint each expert's layer has a guard, and the stack has none.
        for name, module in model.named_modules(remove_duplicate=False):
            for part in module.weight_names() if isinstance(module, QuantizedExperts) else ():
                if is_guard(state.get(f"{name}.{part}")):
                    del state[f"{name}.{part}"]
        state |= {f"{name}.weight": guard(model.dtype) for name in quantized}
        return {name: each.plain() if isinstance(each, Watched) else each for name, each in state.items()}, {}


def _wrap_save_pretrained() -> None:
    """Gives a model that has quantized weights a `Saver` when it saves. Other models are saved as before."""
    save = PreTrainedModel.save_pretrained

    @functools.wraps(save)
    def save_pretrained(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        lacks_saver = getattr(self, "hf_quantizer", None) is None and any(map(holds_codes, self.modules()))
        token = _given_state.set(inspect.signature(save).bind(self, *args, **kwargs).arguments.get("state_dict"))
        if lacks_saver:
            self.hf_quantizer = Saver()
        try:
            return save(self, *args, **kwargs)
        finally:
            _given_state.reset(token)

    PreTrainedModel.save_pretrained = save_pretrained


_wrap_save_pretrained()
