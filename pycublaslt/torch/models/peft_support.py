"""Lets PEFT adapt quantized experts, and train a dense copy of a quantized module in `modules_to_save`.

Three of its methods are wrapped, once it is in use. Each does what it did for a model without quantized weights.
"""

import functools
import sys
import warnings
from collections.abc import Iterable
from typing import Any

from torch import nn

from ...errors import UnsupportedError
from ..experts.adapted import Adapter
from ..experts.module import QuantizedExperts
from .installing import dequantize


def adapters_of(wrapper: Any, names: Iterable[str]) -> list[Adapter]:
    """Returns the adapters with these names that one of PEFT's `ParamWrapper`s has for a weight of experts."""
    adapters, count = [], wrapper.num_experts
    for name in names:
        if name in wrapper.lora_A:
            a = wrapper.lora_A[name].weight.unflatten(0, (count, -1))
            b = wrapper.lora_B[name].weight.unflatten(1, (-1, count)).permute(2, 0, 1)
            left, right = (b, a) if getattr(wrapper, "_did_swap_in_out_features", False) else (a.mT, b.mT)
            adapters.append(Adapter(wrapper.parameter_name, left, right, wrapper.scaling[name]))
    return adapters


def _adapted_experts(wrapper: Any) -> QuantizedExperts | None:
    module = wrapper.get_base_layer()
    if not isinstance(module, QuantizedExperts) or wrapper.parameter_name not in module.weight_names():
        return None
    if module._cut:
        raise UnsupportedError("quantized experts that are split over ranks take no adapter; merge it before splitting")
    return module


def _wrap_parameter_adapters(wrapper: Any) -> None:
    """PEFT would add an adapter to the dense weight in every call. Instead, nested wrappers hand theirs inwards."""
    forward, merge = wrapper.forward, wrapper.merge

    @functools.wraps(forward)
    def forward_with_adapters(self: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        if _adapted_experts(self) is None or self.disable_adapters or self.merged or "adapter_names" in kwargs:
            return forward(self, x, *args, **kwargs)
        adapters = [*kwargs.pop("adapters", ()), *adapters_of(self, self.active_adapters)]
        return self.base_layer(x, *args, adapters=adapters, **kwargs)

    @functools.wraps(merge)
    def merge_into_dense(self: Any, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        names = self.active_adapters if adapter_names is None else adapter_names
        if (module := _adapted_experts(self)) is not None and set(names) & set(self.lora_A) - set(self.merged_adapters):
            module._trained = set()  # PEFT has frozen the model
            module.make_dense()
        merge(self, safe_merge, adapter_names)

    wrapper.forward, wrapper.merge = forward_with_adapters, merge_into_dense


@functools.cache
def _wrap_peft() -> None:
    peft = sys.modules["peft"]
    wrapper = peft.utils.other.ModulesToSaveWrapper
    update = wrapper.update

    @functools.wraps(update)
    def update_with_dense_copy(self: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "a quantized weight stays frozen")
            result = update(self, adapter_name, *args, **kwargs)
        if dequantize(trained := self.modules_to_save[adapter_name]):
            trained.requires_grad_(adapter_name in self.active_adapters)
        return result

    wrapper.update = update_with_dense_copy
    if hasattr(peft.tuners.lora, "ParamWrapper"):
        _wrap_parameter_adapters(peft.tuners.lora.ParamWrapper)


def _notice_peft(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if type(parent).__module__.startswith("peft."):
        _wrap_peft()


def register() -> None:
    """Wraps PEFT once one of its classes takes hold of a module. Importing it here would take seconds."""
    nn.modules.module.register_module_module_registration_hook(_notice_peft)
    if "peft" in sys.modules:  # a model may have its adapters already
        _wrap_peft()
