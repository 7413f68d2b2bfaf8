"""The keys and values of a captured step, which stay at one address."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import Cache, LinearAttentionLayer, StaticCache, StaticLayer

from ..errors import UnsupportedError

_PLAIN = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.StaticLayer,
    cache_utils.StaticSlidingWindowLayer,
)
# A recurrent layer has a state of fixed size, which a step updates in place. These have keys and values too.
_COMBINED = (
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
)
_EMPTY = getattr(cache_utils, "DummyLayer", LinearAttentionLayer)  # transformers 5.17 has no such class


def why_unreadable(cache: Cache | None) -> str | None:
    """Returns the reason why no `StepCache` can take over from this cache, if there is one."""
    kinds = {type(layer) for layer in getattr(cache, "layers", ())}
    if made_on_demand := getattr(cache, "layer_class_to_replicate", None):  # as in a new DynamicCache
        kinds.add(made_on_demand)
    if others := kinds - {*_PLAIN, *_COMBINED, LinearAttentionLayer, _EMPTY}:
        return f"a cache with a {min(kind.__name__ for kind in others)}"
    if not isinstance(cache, Cache) or not kinds & {*_PLAIN, *_COMBINED}:
        return "generating without a KV cache"
    if cache.offloading or any(getattr(layer, "record_past", False) for layer in cache.layers):
        return "a cache that is offloaded or records its past"
    return None


def has_recurrent_state(cache: Cache) -> bool:
    return any(isinstance(layer, LinearAttentionLayer) for layer in cache.layers)


def _has_keys(layer: Any) -> bool:
    """Whether a layer has stored keys. One that shares another's has none."""
    return isinstance(getattr(layer, "keys", None), Tensor)


def length_of(cache: Cache) -> int:
    return int(next(filter(_has_keys, cache.layers), cache).get_seq_length())


def drop_keys_and_values(cache: Cache) -> None:
    for layer in filter(_has_keys, cache.layers):
        layer.keys = layer.values = None


def _extended(states: Sequence[Tensor], length: int, capacity: int) -> Tensor:
    """Stacks keys or values of one shape, with zeros in the other positions.

    A sliding layer has only the last positions before `length`.
    """
    sequences, heads, stored, width = states[0].shape
    stacked = states[0].new_zeros(len(states), sequences, heads, capacity, width)
    filled = [each[:, :, :length] for each in states] if stored > length else list(states)
    torch.stack(filled, out=stacked[:, :, :, max(0, length - stored) : length])
    return stacked


def _static_copies(tensors: Sequence[Tensor], length: int, capacity: int) -> dict[int, Tensor]:
    """Returns an extended copy of each tensor, by its id. Those of one kind are made together, which is quicker."""
    kinds, copies = collections.defaultdict(list), {}
    for each in tensors:
        kinds[each.shape, each.dtype, each.device].append(each)
    for alike in kinds.values():
        for each, copy in zip(alike, _extended(alike, length, capacity)):
            vars(copy)["is_static_cache"] = True  # by which the attention function knows it
            copies[id(each)] = copy
    return copies


class _Layer(StaticLayer):
    """A layer's static KV cache.

    It keeps every position, and leaves a sliding window to the mask. All layers share `past`.
    """

    def __init__(self, like: Any, copies: Mapping[int, Tensor], past: Tensor) -> None:
        StaticLayer.__init__(self, max_cache_len=copies[id(like.keys)].shape[2])
        self.keys, self.values = copies[id(like.keys)], copies[id(like.values)]
        self.dtype, self.device, self.is_initialized = self.keys.dtype, self.keys.device, True
        self.past, self.has_new_token = past, False

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.keys.index_copy_(2, self.past.view(1), key_states)
        self.values.index_copy_(2, self.past.view(1), value_states)
        self.has_new_token = True
        return self.keys, self.values

    def get_seq_length(self) -> Tensor:
        return self.past + 1 if self.has_new_token else self.past


class _CombinedLayer(_Layer, LinearAttentionLayer):
    """A layer's static KV cache, with the same recurrent state as the layer that it takes over from."""

    def __init__(self, like: Any, copies: Mapping[int, Tensor], past: Tensor) -> None:
        for name, value in vars(like).items():
            setattr(self, name, value)
        super().__init__(like, copies, past)


class StepCache(StaticCache):
    """A static KV cache for one token at a time.

    `past` says where that token's keys go, and a forward pass does not advance it.
    """

    def __init__(self, like: Cache, capacity: int, length: int) -> None:
        """Starts with the first `length` positions of `like`, and shares its recurrent states."""
        tensors = [each for layer in filter(_has_keys, like.layers) for each in (layer.keys, layer.values)]
        if not tensors or not all(isinstance(each, Tensor) and each.dim() == 4 for each in tensors):
            raise UnsupportedError("graph_decode needs keys and values by head in the cache; leave out custom_generate")
        self.capacity, self.past = capacity, torch.full((), length, dtype=torch.long, device=tensors[0].device)
        layers, copies = list(like.layers), _static_copies(tensors, length, capacity)
        for index, layer in enumerate(layers):
            if _has_keys(layer):
                kind = _CombinedLayer if isinstance(layer, LinearAttentionLayer) else _Layer
                layers[index] = kind(layer, copies, self.past)
        Cache.__init__(self, layers=layers)

    @property
    def is_compileable(self) -> bool:
        return True

    def layer_at(self, index: int) -> _Layer | None:
        """Returns a layer's static KV cache, if it has one. Whoever writes to it must set its `has_new_token`."""
        layer = self.layers[index] if 0 <= index < len(self.layers) else None
        return layer if isinstance(layer, _Layer) else None

    def start_step(self) -> None:
        for layer in filter(_has_keys, self.layers):
            layer.has_new_token = False

    def append_to(self, target: Cache, start: int, stop: int) -> None:
        for index, layer in enumerate(self.layers):
            if _has_keys(layer):
                target.update(layer.keys[:, :, start:stop], layer.values[:, :, start:stop], index)
