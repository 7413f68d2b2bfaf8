"""Whether calling a module does more than run its forward."""

from torch import nn

from .transformers_private import is_idle_hook


def has_hooks(module: nn.Module) -> bool:
    """Whether a module has a forward hook.

    A replaced `forward` counts, since that is how accelerate attaches its own.
    """
    if module._forward_pre_hooks or "forward" in module.__dict__:
        return True
    return bool(module._forward_hooks) and not all(map(is_idle_hook, module._forward_hooks.values()))
