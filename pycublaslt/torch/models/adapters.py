"""Merges PEFT's LoRA adapters into a model's linear layers and experts, quantized or not."""

import collections
import functools
import math
import sys
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import ArgumentError, ArgumentTypeError, UnsupportedError
from ...policies import NoWeightQuant, QuantPolicy
from ...problem.request import check_precision_suits
from ...quant.quantizer import DEFAULT_SCALING, check_policy
from ..experts.gates import layout_of
from ..experts.layout import Layout
from ..experts.module import QuantizedExperts
from ..layer_types import (
    check_convertible,
    holds_codes,
    is_linear,
    is_quantized,
    is_stored_transposed,
    is_transposed,
    weight_of,
)
from ..linear import Linear
from ..spec import LayerSpec
from .installing import dequantize, finish, install, quantized
from .peft_support import adapters_of


def _pending(layer: Any) -> list[str]:
    """Returns the names of its active adapters that are not merged yet."""
    return [name for name in layer.active_adapters if name in layer.lora_A and name not in layer.merged_adapters]


def _check_layer(name: str, layer: Any, policy: QuantPolicy | None) -> None:
    base = layer.base_layer
    check_convertible(name, base)
    if isinstance(base, Linear) and base.activation:
        raise UnsupportedError(
            f"model: the adapter of {name} is added after its {base.activation}, so no weight can hold it"
        )
    if isinstance(base, Linear) and policy:
        check_precision_suits(base.spec.precision.precision, policy)
    for adapter in _pending(layer):
        if adapter in layer.lora_variant:
            raise UnsupportedError(f"model: {name} has a variant of LoRA, such as DoRA; use merge_and_unload")
        if layer.lora_B[adapter].bias is not None and base.bias is None:
            raise UnsupportedError(f"model: the adapter of {name} has a bias, but the layer has none to add it to")


def _check_finite(name: str, layer: Any) -> None:
    for adapter in _pending(layer):
        parameters = *layer.lora_A[adapter].parameters(), *layer.lora_B[adapter].parameters()
        if not all(parameter.isfinite().all() for parameter in parameters):
            raise ArgumentError(f"model: the adapter {adapter!r} of {name} is not finite")


def _update(layer: Any) -> Tensor:
    """Returns what the adapters add to the weight [N, K]. It is in float64, which no setting of torch's downcasts."""
    factors = [(layer.lora_B[name].weight, layer.lora_A[name].weight, layer.scaling[name]) for name in _pending(layer)]
    return functools.reduce(torch.add, ((scaling * b.double()) @ a.double() for b, a, scaling in factors))


def _merge(layer: Any, policy: QuantPolicy | None) -> tuple[float, float]:
    """Returns the sums of the squares of the update, and of what quantizing lost."""
    base, update, lost = layer.base_layer, _update(layer), 0.0
    old = base.weight.dequantize() if is_quantized(base) else weight_of(base)
    exact = old.double() + update
    values = exact.to(base.weight.dtype)
    if policy:
        weight = quantized(values, policy, DEFAULT_SCALING)
        lost = float((weight.dequantize() - exact).square().sum())
        install(base, {"weight": weight}, base.spec if isinstance(base, Linear) else LayerSpec.checked())
    else:  # a new parameter, so that whatever was tied to the old one keeps its values
        values = values.t().contiguous().t() if is_stored_transposed(base) else values.contiguous()
        base.weight = nn.Parameter(values.t() if is_transposed(base) else values, base.weight.requires_grad)
    for name in _pending(layer):
        if (bias := layer.lora_B[name].bias) is not None:
            base.bias.add_(bias * layer.scaling[name])
        layer.merged_adapters.append(name)
    return float(update.square().sum()), lost


def _layout_under(wrapper: Any) -> Layout | None:
    """Returns the layout of the experts whose weight one of PEFT's `ParamWrapper`s adapts, if it does that."""
    base = wrapper.get_base_layer()
    layout = base._layout if isinstance(base, QuantizedExperts) else layout_of(base)
    return layout if layout and wrapper.parameter_name in layout.weight_names else None


def _merge_experts(base: Any, layout: Layout, wrappers: list[Any], policy: QuantPolicy | None) -> tuple[float, float]:
    """Merges all the adapters of one module, like `_merge`."""
    adapters = [each for wrapper in wrappers for each in adapters_of(wrapper, _pending(wrapper))]
    merged: dict[str, Any] = {}
    effect = lost = 0.0
    for name in layout.weight_names:
        weight, own = getattr(base, name), [each for each in adapters if each.weight_name == name]
        if not own and holds_codes(base) and policy:
            continue
        wide = torch.promote_types(weight.dtype, torch.float32)
        values = weight.dequantize() if holds_codes(base) else weight.to(wide, copy=True)
        for expert in range(len(values)) if own else ():
            terms = ((scaling * left[expert].double()) @ right[expert].double() for _, left, right, scaling in own)
            update = functools.reduce(torch.add, terms)
            values[expert], effect = values[expert] + update, effect + float(update.square().sum())
        if policy:
            merged[name] = quantized(values.to(weight.dtype), policy, DEFAULT_SCALING, layout, name)
            lost += float(merged[name].dequantize().sub_(values).square_().sum())
        else:
            merged[name] = nn.Parameter(values.to(weight.dtype).contiguous(), requires_grad=False)
    if policy:
        install(base, merged, LayerSpec.checked(), layout)
    else:
        dequantize(base)
        base._parameters.update(merged)
        base.requires_grad_(False)  # as PEFT had left it
    for wrapper in wrappers:
        wrapper.merged_adapters += _pending(wrapper)
    return effect, lost


@torch.no_grad()
def merge_lora(model: nn.Module, policy: QuantPolicy | NoWeightQuant | None = None) -> nn.Module:
    """Adds a PEFT model's active LoRA adapters into its weights, in place, and returns the model without PEFT.

    Args:
        policy: Without one, the layers that had an adapter become dense, and lose only one rounding to their dtype.
            With one they are quantized again, and a warning says how that error compares with the adapters' effect.
    """
    peft = sys.modules.get("peft")
    if peft is None or not isinstance(model, peft.PeftModel) or not isinstance(model.base_model, peft.LoraModel):
        raise ArgumentTypeError(f"model: got {type(model).__name__}; pass a PeftModel with LoRA adapters")
    check_policy(NoWeightQuant() if policy is None else policy)
    policy = policy if isinstance(policy, QuantPolicy) else None
    layers = {
        name: layer
        for name, layer in model.get_base_model().named_modules()
        if isinstance(layer, peft.tuners.lora.Linear) and is_linear(layer.base_layer) and _pending(layer)
    }
    wrappers: dict[str, Any] = {
        name: layer
        for name, layer in model.get_base_model().named_modules()
        if isinstance(layer, getattr(peft.tuners.lora, "ParamWrapper", ())) and _pending(layer) and _layout_under(layer)
    }
    if not layers and not wrappers:
        raise ArgumentError("model has no active adapter on a linear layer or on experts that is not merged already")
    for name, layer in layers.items():
        _check_layer(name, layer, policy)
    for name, layer in (layers | wrappers).items():
        _check_finite(name, layer)
    experts = collections.defaultdict[tuple[Any, Any], list[Any]](list)
    for wrapper in wrappers.values():
        experts[base := wrapper.get_base_layer(), _layout_under(wrapper)].append(wrapper)
        if policy and isinstance(base, QuantizedExperts):
            check_precision_suits(base._specs[0].precision.precision, policy)

    sums = [_merge(layer, policy) for layer in layers.values()]
    sums += [_merge_experts(base, layout, own, policy) for (base, layout), own in experts.items()]
    effect, lost = map(sum, zip(*sums))
    with warnings.catch_warnings():  # PEFT merges the rest, such as an embedding's adapter
        warnings.filterwarnings("ignore", "(All adapters are already|Already following adapters were) merged")
        merged = model.merge_and_unload()
    finish(merged)
    if policy:
        ratio = math.sqrt(lost / effect) if effect else math.inf
        warnings.warn(
            f"quantizing the merged weights to {policy} moved them {ratio:.2f} times as far as the adapters did; "
            "to lose nothing, merge without a policy, or leave the adapters unmerged",
            stacklevel=3,
        )
    return merged
