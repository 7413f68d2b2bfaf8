"""Whether calling a module does more than run its forward."""

import sys
from typing import Any

from torch import nn

_RECORDERS = "transformers.utils.output_capturing"


def _is_idle(hook: Any) -> bool:
    """Whether a hook is one of transformers' recorders of hidden states, and is idle.

    Once installed, those stay in place.
    """
    return getattr(hook, "__module__", None) == _RECORDERS and not sys.modules[_RECORDERS]._active_collector.get()


def has_hooks(module: nn.Module) -> bool:
    """Whether a module has a forward hook.

    A replaced `forward` counts, since that is how accelerate attaches its own.
    """
    if module._forward_pre_hooks or "forward" in module.__dict__:
        return True
    return bool(module._forward_hooks) and not all(_is_idle(hook) for hook in module._forward_hooks.values())
