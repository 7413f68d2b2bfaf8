"""A model's modules and tensors under the names that a checkpoint has for them."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ..annotations import DuckModule
from ..linear import Linear
from ..module import QuantizedModule
from ..names import inside

# By class name, the attribute in which each of torch's wrappers keeps its module.
_WRAPPERS = {
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "DistributedDataParallel": "module",
    "DataParallel": "module",
}


def unwrapped(module: DuckModule) -> nn.Module:
    for kind in type(module).__mro__:
        if kind.__name__ in _WRAPPERS and kind.__module__.startswith("torch."):
            return unwrapped(module._modules[_WRAPPERS[kind.__name__]])
    return module


def named_modules(model: nn.Module, name: str = "") -> Iterator[tuple[str, DuckModule]]:
    """Yields a model's modules as if it had no wrappers. A shared module comes under each of its names."""
    yield name, (module := unwrapped(model))
    for part, child in module._modules.items():
        if child is not None:
            yield from named_modules(child, inside(name, part))


def stored_parts(module: nn.Module) -> dict[str, Tensor]:
    """Returns the parameters and buffers that a module's `state_dict` holds as they are."""
    parts, passing = module._parameters | module._buffers, set(module._non_persistent_buffers_set)
    passing.update(module.quantized_weights() if isinstance(module, QuantizedModule) else ())
    return {part: tensor for part, tensor in parts.items() if tensor is not None and part not in passing}


def _has_own_state(module: nn.Module) -> bool:
    usual = next(kind for kind in (Linear, QuantizedModule, nn.Module) if isinstance(module, kind))
    methods = ("get_extra_state", "_save_to_state_dict", "state_dict")
    overrides = any(getattr(type(module), method) is not getattr(usual, method) for method in methods)
    return overrides or bool(module._state_dict_hooks)


def extra_state(model: nn.Module) -> dict[str, tuple[nn.Module, str, Any]]:
    """Returns the `state_dict` entries that are not parameters, buffers or quantized weights.

    Each comes as its module, its key in that module, and its value.
    """
    found: dict[str, tuple[nn.Module, str, Any]] = {}
    for name, module in named_modules(model):
        if _has_own_state(module):
            inner = dict(named_modules(module)) | dict(module.named_modules(remove_duplicate=False))
            for key, value in module.state_dict().items():
                owner, _, part = key.rpartition(".")
                is_usual = owner in inner and (part in stored_parts(inner[owner]) or hasattr(value, "_on_write"))
                if not is_usual and (owner not in inner or not owner or not _has_own_state(inner[owner])):
                    found.setdefault(inside(name, key), (module, key, value))
    return found
