"""Runs a layer that PEFT's LoRA has wrapped, inside a fused block."""

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..hooks import has_hooks
from ..linear import Linear


def is_lora_layer(module: Any) -> bool:
    """Whether it is PEFT's wrapper of one of pycublaslt's layers. Like that layer, it writes to no tensor."""
    is_wrapper = type(module) is getattr(sys.modules.get("peft.tuners.lora.layer"), "Linear", None)
    return is_wrapper and type(module.base_layer) is Linear


def run_adapted(module: Any, x: Tensor) -> Tensor:
    """Adds a plain adapter's result in its second GEMM, where PEFT takes several kernels. All else is left to PEFT."""
    names = module.active_adapters
    if module.disable_adapters or module.merged or len(names) != 1 or names[0] not in module.lora_A:
        return module(x)
    down, up, dropout = module.lora_A[names[0]], module.lora_B[names[0]], module.lora_dropout[names[0]]
    is_plain = all(type(each) is nn.Linear and each.bias is None and not has_hooks(each) for each in (down, up))
    has_one_dtype = torch.is_autocast_enabled(x.device.type) or down.weight.dtype == up.weight.dtype == x.dtype
    if names[0] in module.lora_variant or not (is_plain and has_one_dtype):
        return module(x)
    y, low = module.base_layer(x), F.linear(dropout(x), down.weight)
    rows = torch.addmm(
        y.reshape(-1, y.shape[-1]), low.reshape(-1, low.shape[-1]), up.weight.T, alpha=module.scaling[names[0]]
    )
    return rows.view(y.shape)
