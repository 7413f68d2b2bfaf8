"""What linear layers and experts have in common: they can hold quantized weights, and store them as plain codes."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..calls.torch_private import assigning_fsdp_parameter
from ..errors import Error, UnsupportedError
from ..quant import plain
from ..quant.weight import QuantizedWeight
from ..runtime.devices import check_device_name
from . import fully_sharded, state
from .cuts import Cut, is_distributed
from .names import inside
from .weight import QuantizedParameter


class QuantizedModule(nn.Module):
    """A module whose weights may be `QuantizedParameter`s.

    Its `state_dict` then has the plain codes and scales of each of its layers, and a guard under each weight's name.
    """

    _parameters: dict[str, Any]
    _cut: Cut | None = None  # if its quantized weights are one rank's part

    def weight_names(self) -> tuple[str, ...]:
        """Returns the names of the parameters that can be quantized."""
        raise NotImplementedError

    def layer_names(self) -> list[str]:
        """Returns the names of the layers as which it is stored. A linear layer has one, the empty name."""
        raise NotImplementedError

    def weight_named(self, layer: str) -> QuantizedWeight:
        """Returns the quantized weight [N, K] of one of the layers."""
        raise NotImplementedError

    def _load_layers(self, weights: Mapping[str, QuantizedWeight], dtype: torch.dtype | None = None) -> None:
        """Takes a weight for each layer, just made `in_torch_memory`. It overwrites the old bytes if it can."""
        raise NotImplementedError

    def _meet_dense_state(self, state_dict: Mapping[str, Any], prefix: str) -> None:
        """Raises, or makes the module dense, when it is quantized and is asked to load dense weights."""
        raise state.refusal(f"{prefix}weight is dense, but the module is quantized; load it before converting")

    def _write_entry(self, key: str, entry: Tensor, copied: bool) -> None:
        """Hears that an entry of the `state_dict` has been written."""
        raise NotImplementedError

    def quantized_weights(self) -> dict[str, QuantizedParameter]:
        found = {name: self._parameters.get(name) for name in self.weight_names()}
        return {name: weight for name, weight in found.items() if isinstance(weight, QuantizedParameter)}

    @property
    def is_quantized(self) -> bool:
        """Whether the module's weights are quantized."""
        return len(self.quantized_weights()) > 0  # torch 2.11 cannot compile `bool` of a dict

    def install(self, weights: Mapping[str, QuantizedParameter]) -> None:
        """Puts quantized weights in place of the module's own, by name."""
        for name, weight in weights.items():
            self.register_parameter(name, weight)  # type: ignore[arg-type]

    def __setattr__(self, name: str, value: Any) -> None:
        """Keeps a weight quantized when FSDP2 shards it. FSDP2 also assigns the shard again after each use."""
        if not (is_distributed(value) and isinstance(value, nn.Parameter) and name in self.quantized_weights()):
            return super().__setattr__(name, value)
        if fsdp_parameter := assigning_fsdp_parameter():
            fully_sharded.keep_quantized(self._parameters[name], value, fsdp_parameter)
        self._parameters[name] = value

    def check_can_become_dense(self) -> None:
        if self._cut:  # transformers would then take this rank's part for the whole weight
            raise UnsupportedError("a model that is split over ranks cannot be dequantized; load it whole for that")

    def make_dense(self, dtype: torch.dtype | None = None) -> None:
        """Gives the module new dense weights with the values of its codes, by default in their own dtype."""
        self.check_can_become_dense()
        for name, weight in self.quantized_weights().items():
            self._parameters[name] = nn.Parameter(weight._dense(dtype).contiguous(), requires_grad=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Serves `to`, `cuda`, `half`, `share_memory` and the like, which must keep the weights quantized."""
        weights = self.quantized_weights()
        for weight in weights.values():
            sample = fn(torch.empty(1, dtype=weight.dtype, device=weight.device))
            check_device_name(sample.device)
            weight._move(sample.device, sample.dtype if sample.is_floating_point() else weight.dtype)
            for tensor in weight._tensors if sample.is_cpu and sample.is_shared() else ():
                tensor.share_memory_()
        with contextlib.ExitStack() as afterwards:
            afterwards.callback(self._parameters.update, weights)
            self._parameters.update(dict.fromkeys(weights))
            return super()._apply(fn, recurse)

    def _key(self, layer: str, part: str) -> str:
        """Returns the key of one of a layer's tensors in the module's `state_dict`."""
        return inside(layer, inside(self._cut.tag, part) if self._cut else part)

    def _entries(self) -> Iterator[tuple[str, Tensor]]:
        """Yields the `state_dict` entries of the quantized weights. torch's own loaders write into them."""
        for layer in self.layer_names():
            for part, tensor in state.plain_tensors(self.weight_named(layer)).items():
                on_write = functools.partial(_on_write, weakref.ref(self), self._key(layer, part), tensor)
                yield self._key(layer, part), state.watched(tensor, on_write)

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        if weights := self.quantized_weights():
            destination.update({prefix + key: entry for key, entry in self._entries()})
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: state.guard(weight.dtype) for name, weight in weights.items()})

    def _load_entries(self, entries: Mapping[str, Tensor], device: torch.device, dtype: Any = None) -> None:
        weights = {}
        for layer in self.layer_names():
            parts = {part: entries[key] for part in plain.NAMES if (key := self._key(layer, part)) in entries}
            with _naming(inside(layer, "weight")):
                weights[layer] = state.from_plain_tensors(parts, device)
        self._load_layers(weights, dtype)

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, metadata: Any, strict: bool, missing: list[str], *others: Any
    ) -> None:
        keys = [self._key(layer, part) for layer in self.layer_names() for part in plain.NAMES]
        if entries := {key: state_dict.pop(prefix + key) for key in keys if prefix + key in state_dict}:
            for name in (*self.weight_names(), *(inside(layer, "weight") for layer in self.layer_names())):
                if state.is_guard(state_dict.get(prefix + name)):
                    del state_dict[prefix + name]
            device = getattr(self, self.weight_names()[0]).device
            if device.type == "meta":  # plain codes are always on the CPU, so only a bias tells where the layer was
                device = state_dict.get(prefix + "bias", next(iter(entries.values()))).device
            with _naming(prefix.removesuffix(".") or type(self).__name__):
                self._load_entries(entries, device)
        elif self.is_quantized and any(prefix + name in state_dict for name in self.weight_names()):
            self._meet_dense_state(state_dict, prefix)  # even where unknown keys are allowed
        elif self.is_quantized:
            missing += [prefix + self._key(layer, part) for layer in self.layer_names() for part in plain.REQUIRED]
        if isinstance(self, QuantizedModule):  # torch then copies each quantized weight to itself, which does nothing
            state_dict.update({prefix + name: weight for name, weight in self.quantized_weights().items()})
        nn.Module._load_from_state_dict(self, state_dict, prefix, metadata, strict, missing, *others)


def _on_write(reference: "weakref.ref[nn.Module]", key: str, entry: Tensor, copied: bool) -> None:
    if isinstance(module := reference(), QuantizedModule) and module.is_quantized:
        module._write_entry(key, entry, copied)


@contextlib.contextmanager
def _naming(place: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise state.refusal(f"{place}: {error}", error) from None
