"""Whether calling a module does more than run its forward."""

import sys
from typing import Any

from torch import nn

_RECORDERS = "transformers.utils.output_capturing"


def _is_idle(hook: Any) -> bool:
    """Once asked for hidden states or attentions, transformers leaves its hooks in place. They act only on request."""
    return getattr(hook, "__module__", None) == _RECORDERS and not sys.modules[_RECORDERS]._active_collector.get()


def has_hooks(module: nn.Module) -> bool:
    """A replaced forward counts, since that is how accelerate attaches its own."""
    if module._forward_pre_hooks or "forward" in module.__dict__:
        return True
    return bool(module._forward_hooks) and not all(_is_idle(hook) for hook in module._forward_hooks.values())
