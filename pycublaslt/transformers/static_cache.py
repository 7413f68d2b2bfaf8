"""The keys and values of a captured step, which stay at one address."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import Cache, StaticCache, StaticLayer

from ..errors import UnsupportedError

_READABLE = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.StaticLayer,
    cache_utils.StaticSlidingWindowLayer,
)


def check_readable(cache: Cache | None) -> None:
    kinds = {type(layer) for layer in getattr(cache, "layers", ())}
    if made_on_demand := getattr(cache, "layer_class_to_replicate", None):  # as in a new DynamicCache
        kinds.add(made_on_demand)
    if not isinstance(cache, Cache) or not kinds or kinds - set(_READABLE) or cache.offloading:
        found = ", ".join(sorted(kind.__name__ for kind in kinds)) or "nothing"
        raise UnsupportedError(
            f"graph_decode needs a cache of plain keys and values, not offloaded, and this one holds {found}; leave "
            "use_cache and cache_implementation at their defaults, or leave out custom_generate"
        )


def _extended(states: Tensor, length: int, capacity: int) -> Tensor:
    """Returns keys or values with zeros in the other positions. A sliding layer has only the last before `length`."""
    if states.shape[2] > length:
        states = states[:, :, :length]
    return F.pad(states, (0, 0, length - states.shape[2], capacity - length)).contiguous()


class _Layer(StaticLayer):
    """A layer's static KV cache.

    It keeps every position, and leaves a sliding window to the mask. All layers share `past`.
    """

    def __init__(self, like: Any, capacity: int, length: int, past: Tensor) -> None:
        super().__init__(max_cache_len=capacity)
        self.keys, self.values = (_extended(each, length, capacity) for each in (like.keys, like.values))
        self.dtype, self.device, self.is_initialized = self.keys.dtype, self.keys.device, True
        self.past, self.has_new_token = past, False

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.keys.index_copy_(2, self.past.view(1), key_states)
        self.values.index_copy_(2, self.past.view(1), value_states)
        self.has_new_token = True
        return self.keys, self.values

    def get_seq_length(self) -> Tensor:
        return self.past + 1 if self.has_new_token else self.past


class StepCache(StaticCache):
    """A static KV cache for one token at a time.

    `past` says where that token's keys go, and a step does not advance it.
    """

    def __init__(self, like: Cache, capacity: int, length: int) -> None:
        """Starts with the first `length` positions of `like`."""
        tensors = [each for layer in like.layers for each in (layer.keys, layer.values)]
        if not tensors or not all(isinstance(each, Tensor) and each.dim() == 4 for each in tensors):
            raise UnsupportedError("graph_decode needs keys and values from every layer; leave out custom_generate")
        self.capacity, self.past = capacity, torch.zeros((), dtype=torch.long, device=tensors[0].device)
        Cache.__init__(self, layers=[_Layer(layer, capacity, length, self.past) for layer in like.layers])
        self._additive_masks: list[tuple[Tensor, Tensor]] = []
        for layer in self.layers:  # by which attention knows pycublaslt's keys, and where it keeps a step's masks
            layer.keys.additive_masks = self._additive_masks

    def start_step(self) -> None:
        self._additive_masks.clear()
        for layer in self.layers:
            layer.has_new_token = False

    def append_to(self, target: Cache, start: int, stop: int) -> None:
        for index, layer in enumerate(self.layers):
            target.update(layer.keys[:, :, start:stop], layer.values[:, :, start:stop], index)
