"""Runs a layer that PEFT's LoRA has wrapped, inside a fused block."""

import sys
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..hooks import has_hooks
from ..linear import Linear


def is_lora_layer(module: Any) -> bool:
    """Whether it is PEFT's wrapper of one of pycublaslt's layers. Like that layer, it writes to no tensor."""
    is_wrapper = type(module) is getattr(sys.modules.get("peft.tuners.lora.layer"), "Linear", None)
    return is_wrapper and type(module.base_layer) is Linear


class Adapter(NamedTuple):
    down: Tensor
    up: Tensor
    factor: float
    dropout: nn.Module


def is_idle(module: Any) -> bool:
    """Whether a wrapper now only calls its layer."""
    return not module.merged and (
        module.disable_adapters or not any(name in module.lora_A for name in module.active_adapters)
    )


def plain_adapter(module: Any, dtype: torch.dtype, is_cast: bool) -> Adapter | None:
    """Returns a wrapper's one active adapter, unless it is a variant such as DoRA or would run in another dtype."""
    names = module.active_adapters
    if module.merged or is_idle(module) or len(names) != 1 or names[0] in module.lora_variant:
        return None
    down, up = module.lora_A[names[0]], module.lora_B[names[0]]
    for each in (down, up):
        if type(each) is not nn.Linear or each.bias is not None or has_hooks(each):
            return None
        if each.weight.dtype is not dtype and not (is_cast and each.weight.dtype is torch.float32):
            return None
    return Adapter(down.weight, up.weight, float(module.scaling[names[0]]), module.lora_dropout[names[0]])


def run_adapted(module: Any, x: Tensor) -> Tensor:
    """Runs a wrapper alone. A plain adapter's result is added in its second GEMM, where PEFT takes several kernels."""
    if (adapter := plain_adapter(module, x.dtype, torch.is_autocast_enabled(x.device.type))) is None:
        return module(x)
    y, low = module.base_layer(x), F.linear(adapter.dropout(x), adapter.down)
    return torch.addmm(
        y.reshape(-1, y.shape[-1]), low.reshape(-1, low.shape[-1]), adapter.up.T, alpha=adapter.factor
    ).view(y.shape)
