"""Makes PEFT train a dense copy of a quantized module in `modules_to_save`, and refuse adapters on quantized experts.

Two of its methods are wrapped, once it is in use. Each does what it did for a model without quantized weights.
"""

import contextlib
import copy
import functools
import importlib
import sys
import warnings
from typing import Any

from torch import nn

from ...errors import UnsupportedError
from ..experts.module import QuantizedExperts
from .installing import dequantize


def _check_no_expert_targets(model: nn.Module, config: Any) -> None:
    experts = {name: module for name, module in model.named_modules() if isinstance(module, QuantizedExperts)}
    if not experts:
        return
    config = copy.deepcopy(config)
    # PEFT reads "all-linear" and names such as "up_proj" as including a transformers model's experts.
    with contextlib.suppress(ModuleNotFoundError):
        conversion = importlib.import_module("peft.utils.transformers_weight_conversion")
        conversion.convert_peft_config_for_transformers(config, model=model, conversions=None)
    for name, module in experts.items():
        for weight in (f"{name}.{part}" for part in module.weight_names()):
            if any(f".{weight}".endswith(f".{target}") for target in getattr(config, "target_parameters", None) or ()):
                raise UnsupportedError(
                    f"the adapter targets {weight}, but quantized experts cannot take an adapter; name only other "
                    'layers, such as the attention\'s, or leave the experts dense with skip="experts"'
                )


@functools.cache
def _wrap_peft() -> None:
    peft = sys.modules["peft"]
    tuner, wrapper = peft.tuners.tuners_utils.BaseTuner, peft.utils.other.ModulesToSaveWrapper
    inject, update = tuner.inject_adapter, wrapper.update

    @functools.wraps(inject)
    def inject_adapter(self: Any, model: nn.Module, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
        _check_no_expert_targets(model, self.peft_config[adapter_name])
        return inject(self, model, adapter_name, *args, **kwargs)

    @functools.wraps(update)
    def update_with_dense_copy(self: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "a quantized weight stays frozen")
            result = update(self, adapter_name, *args, **kwargs)
        if dequantize(trained := self.modules_to_save[adapter_name]):
            trained.requires_grad_(adapter_name in self.active_adapters)
        return result

    tuner.inject_adapter, wrapper.update = inject_adapter, update_with_dense_copy


def _notice_peft(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if type(parent).__module__.startswith("peft."):
        _wrap_peft()


def register() -> None:
    """Wraps PEFT once one of its classes takes hold of a module. Importing it here would take seconds."""
    nn.modules.module.register_module_module_registration_hook(_notice_peft)
