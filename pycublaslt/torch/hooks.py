"""Whether calling a module does more than run its forward, and whether that is only tensor parallelism."""

from typing import Any

import torch
from torch import nn

from .transformers_private import is_idle_hook, is_parallel_wrapper, keeps_shard_local


def _are_idle(hooks: dict[int, Any]) -> bool:
    return not hooks or all(map(is_idle_hook, hooks.values()))


def has_hooks(module: nn.Module) -> bool:
    """Whether a module has a forward hook or, while gradients are enabled, a backward hook.

    A replaced `forward` counts, since that is how accelerate and transformers' tensor parallelism attach their own.
    """
    if (module._backward_hooks or module._backward_pre_hooks) and torch.is_grad_enabled():
        return True
    return "forward" in module.__dict__ or not (
        _are_idle(module._forward_pre_hooks) and _are_idle(module._forward_hooks)
    )


def is_split(module: nn.Module) -> bool:
    """Whether transformers has wrapped the module's forward pass for tensor or expert parallelism."""
    return "forward" in module.__dict__ and not torch.compiler.is_compiling() and is_parallel_wrapper(module)


def has_user_hooks(module: nn.Module) -> bool:
    """Whether a module has a forward hook other than those that exchange a split module's inputs and results."""
    if not is_split(module):
        return has_hooks(module)
    before = {key: hook for key, hook in module._forward_pre_hooks.items() if not hasattr(hook, "exchanges_inputs")}
    return not (_are_idle(before) and _are_idle(module._forward_hooks))


def communicates(layer: nn.Module) -> bool:
    """Whether a layer has a wrapper that must run. A column-parallel layer's does nothing without gradients."""
    return "forward" in layer.__dict__ and not keeps_shard_local(layer)


def result_features(layer: Any) -> int:
    """Returns the width of a linear layer's result on this rank."""
    if "forward" in layer.__dict__ and keeps_shard_local(layer):
        return layer._parameter("weight").shape[0]
    return layer.out_features
