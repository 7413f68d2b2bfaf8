"""The ways to get pycublaslt's layers into a model that transformers is loading.

All install their weights last, since transformers takes every key of a model's `state_dict` for one of its tensors.
"""

import collections
import contextlib
import functools
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.accelerate import get_device

from ..checkpoints.loading import CheckpointIndex
from ..errors import CheckpointError, Error
from ..policies import QuantPolicy
from ..quant.quantizer import DEFAULT_SCALING
from ..runtime.devices import parse_device
from ..torch.annotations import DuckModule
from ..torch.cuts import Cut
from ..torch.experts.layout import Layout
from ..torch.layer_types import holds_codes, is_transposed
from ..torch.models import experts
from ..torch.models.calibrating import Target
from ..torch.models.conversion import check_quantizable, convert
from ..torch.models.filling import Loader, as_our_errors
from ..torch.models.installing import convert_module, finish, install, quantized, transpose_weights
from ..torch.models.key_map import KeyMap
from ..torch.models.selection import Selection, heads_of
from ..torch.models.sharding import EXPERTS, WHOLE, Sharding, own_part_of_weight
from ..torch.names import by_cause
from ..torch.transformers_private import (
    conversion_base,
    declared_ties,
    ignore_unexpected_keys,
    ignored_keys,
    mark_initialized,
)
from ..torch.weight import QuantizedParameter
from .config import PycublasltConfig
from .originals import Originals


def _placeholder(like: Tensor, device: Any) -> Tensor:
    """Returns a tensor of one element, which accelerate can move and transformers leaves alone."""
    tensor: Any = torch.zeros([1] * like.dim(), dtype=like.dtype, device=device)
    tensor = nn.Parameter(tensor, like.requires_grad) if isinstance(like, nn.Parameter) else tensor
    mark_initialized(tensor)
    return tensor


class DenseSource(conversion_base()):  # type: ignore[misc]
    """Quantizes a dense checkpoint while transformers reads it, which passes each selected weight to `convert`."""

    def __init__(self, model: nn.Module, config: PycublasltConfig, files: Sequence[str]) -> None:
        self._policy = config.policy if isinstance(config.policy, QuantPolicy) else None
        self._originals = Originals(model, files) if config.calibration else None
        self._model, selection = model, Selection(model, config.skip, self._policy is not None)
        heads, self._spec = heads_of(model), config._spec()
        if isinstance(config.head, QuantPolicy):
            selection.check_not_skipped(heads)
        # The head and tied layers keep their class, since transformers has yet to tie them.
        left = {*heads, *declared_ties(model)}
        converted = [module for module in selection.layers if module not in left]
        self._transposed = set(filter(is_transposed, converted))  # their weights arrive as [K, N]
        # By the name of each weight that is to be quantized: its module, and the layout if that holds experts.
        self._targets: dict[str, tuple[DuckModule, Layout | None]] = {
            f"{selection.layers[module]}.weight": (module, None) for module in selection.quantized if self._policy
        }
        self._results: dict[str, QuantizedParameter] = {}
        self._error: Error | None = None
        self._sharding = WHOLE
        selection.report("PycublasltConfig")
        for module in converted:
            convert_module(module, self._spec)
        for module in self._transposed:
            module._was_conv1d = False  # until it is loaded, its state_dict must show the weight as it lies
        for module, (name, layout) in selection.experts.items():
            experts.check_spec(self._spec)
            convert_module(module, self._spec, layout)
            self._targets |= {f"{name}.{part}": (module, layout) for part in layout.weight_names}

    def takes(self, name: str) -> bool:
        return name in self._targets

    def element_bytes(self, name: str) -> float | None:
        if not (self._policy and self.takes(name)):
            return None
        module, layout = self._targets[name]
        k = min(module._shapes["down"][1:]) if layout else module.in_features
        return self._policy._code.bits / 8 + 4 / (self._policy.group_size or k)

    def place(self, device_map: Mapping[str, Any] | None) -> None:
        """Does nothing, since transformers itself places the tensors of a dense checkpoint."""

    def follow_split(self) -> None:
        """Takes up how transformers has split the model over the ranks."""
        self._sharding = Sharding.of(self._model, {module for module, _ in self._targets.values()}, self._transposed)

    def _to_quantize(self, name: str, own: Tensor) -> Tensor:
        """Joins the ranks' parts of a matrix, since the choice of its scales depends on all of it."""
        (module, layout), cut = self._targets[name], Cut.of(name, self._sharding.tensors.get(name))
        return own if cut is None or (layout and self._sharding.cuts[module].axis == EXPERTS) else cut.whole_values(own)

    def convert(self, input_dict: dict[str, Any], **_: Any) -> dict[str, Any]:
        results = dict(input_dict)
        for name in filter(self.takes, input_dict):
            weight = input_dict[name][0] if isinstance(input_dict[name], list) else input_dict[name]
            results[name] = _placeholder(weight, weight.device)
            weight = self._to_quantize(name, weight)  # even after an error, since the other ranks wait for it
            try:
                if self._error is None:
                    self._quantize(name, weight)
            except Error as error:  # which transformers would bury in its report
                self._error = error.with_traceback(None)
        return results

    def _quantize(self, name: str, weight: Tensor) -> None:
        (module, layout), (owner, _, part) = self._targets[name], name.rpartition(".")
        needed, cut = getattr(module, part).shape, self._sharding.cuts.get(module)
        if layout and cut and cut.axis == EXPERTS:  # it has only this rank's experts
            needed, cut = (len(cut.span()), *needed[1:]), None
        if weight.shape != needed:
            raise CheckpointError(f"{name} is stored as {tuple(weight.shape)}, but the model's is {tuple(needed)}")
        check_quantizable(owner, weight, part)
        assert self._policy
        torch.cuda.empty_cache()  # or the result would settle in the last dense weight's memory, and hold all of it
        dense = weight.t() if module in self._transposed else weight
        result = quantized(dense, self._policy, DEFAULT_SCALING, layout, part)
        self._results[name] = own_part_of_weight(layout, part, result, cut) if cut else result
        if self._originals:
            self._originals.note(name, weight)

    def _original(self, owner: str, part: str) -> Tensor:
        assert self._originals
        weight = self._originals.read(name := f"{owner}.{part}")
        return weight.t() if self._targets[name][0] in self._transposed else weight

    def calibration_targets(self) -> dict[nn.Module, Target]:
        """Returns the modules that `finish` has given uncalibrated weights."""
        owners = {name.rpartition(".")[0]: target for name, target in self._targets.items()}
        return {
            module: Target(owner, self._policy, layout, functools.partial(self._original, owner))
            for owner, (module, layout) in owners.items()
            if self._policy and holds_codes(module)
        }

    def finish(self) -> None:
        if self._error:
            raise self._error
        dense = {
            name: "not in the checkpoint as a tensor of its own" for name in self._targets if name not in self._results
        }
        if missing := [name for name in dense if self._targets[name][1]]:
            raise CheckpointError(f"the checkpoint lacks {missing[0]}, or some of its experts")
        transpose_weights(self._transposed)
        for module in self._transposed:
            module._was_conv1d = True
        weights = collections.defaultdict[tuple[DuckModule, Layout | None], dict[str, QuantizedParameter]](dict)
        for name, weight in self._results.items():
            (owner, _, part), own = name.rpartition("."), weights[self._targets[name]]
            if not own:
                self._sharding.adopt(owner, self._targets[name][0])
            own[part] = weight
        for (module, layout), own in weights.items():
            install(module, own, self._spec, layout)
        self._results.clear()  # or calibration could not free them
        for name, cause in dense.items():
            self._targets[name][0]._why_dense = cause
        if dense:
            warnings.warn(f"PycublasltConfig leaves these weights dense: {by_cause(dense)}", stacklevel=5)
        finish(self._model)


class LaterConversion:
    """Lets transformers load a dense model, and converts it then.

    That serves calibration on the CPU, where quantized layers would run the sample very slowly.
    """

    def __init__(self, model: nn.Module, config: PycublasltConfig) -> None:
        names = "skip", "head", "calibration", "precision", "tune"
        self.finish = functools.partial(
            convert, model, config.policy, **{name: getattr(config, name) for name in names}
        )

    def takes(self, name: str) -> bool:
        return False

    def element_bytes(self, name: str) -> None:
        """Gives no size, since the weights arrive dense."""

    def place(self, device_map: Mapping[str, Any] | None) -> None:
        """Does nothing, since transformers itself places the tensors of a dense checkpoint."""


class QuantizedSource:
    """Reads a quantized checkpoint with pycublaslt's loader, while transformers sees a model with nothing to load."""

    def __init__(self, model: DuckModule, config: PycublasltConfig, contents: CheckpointIndex) -> None:
        self._model, self._spec, self._contents = model, config._spec(), contents
        self._untied: list[tuple[nn.Module, str, Tensor]] = []
        for target, source in model.all_tied_weights_keys.items():  # `tie_weights` is switched off at this stage
            owner, _, part = target.rpartition(".")
            self._untied.append((model.get_submodule(owner), part, model.get_parameter_or_buffer(target)))
            setattr(model.get_submodule(owner), part, model.get_parameter_or_buffer(source))
        with as_our_errors(contents.folder, "it cannot be loaded into this model"):
            self._key_map = KeyMap(model, contents, buffers_are_made=False)
        self._layers = self._key_map.quantized_layers()
        self._device_map: Mapping[str, Any] | None = None
        self._undo, self._sharding = contextlib.ExitStack(), WHOLE
        for module in self._layers:
            convert_module(module, self._spec)  # before accelerate takes hold of its forward
        for name, stored in self._key_map.experts.items():
            experts.check_spec(self._spec)
            convert_module(self._key_map.modules[name], self._spec, stored.layout)

    def takes(self, name: str) -> bool:
        return False

    def element_bytes(self, name: str) -> float | None:
        module, part = self._key_map.slots.get(name, (self._model, ""))
        if owner := self._key_map.expert_slots.get(name):
            first = self._contents.layers[self._key_map.experts[owner].layers["down"][0]]
            return sum(each.nbytes for each in first.tensors.values()) / math.prod(module._shapes["down"][1:])
        if part != "weight" or module not in self._layers:
            return None
        stored = self._contents.layers[self._layers[module]].tensors.values()
        return sum(each.nbytes for each in stored) / (module.in_features * module.out_features)

    def place(self, device_map: Mapping[str, Any] | None) -> None:
        """Replaces the model's tensors with placeholders, once their sizes have decided the device map."""
        self._device_map, model = device_map, self._model
        for module, part in self._key_map.slots.values():
            self._undo.callback(setattr, module, part, original := getattr(module, part))
            setattr(module, part, _placeholder(original, "cpu"))
        for module in model.modules():  # only buffers that no checkpoint holds are left for transformers to compute
            mark_initialized(module, not any(inner._non_persistent_buffers_set for inner in module.modules()))
        self._undo.enter_context(model.register_state_dict_post_hook(lambda _, state, *others: state.clear()))
        self._undo.callback(ignore_unexpected_keys, model, ignored_keys(model, "unexpected"))
        ignore_unexpected_keys(model, ["."])  # the matching has reported those that really are unused

    def prepare_split(self) -> None:
        """Unties the model, as transformers needs to split it. `finish` gets the whole, tied tensors back."""
        for module, part in self._key_map.slots.values():
            self._undo.callback(setattr, module, part, getattr(module, part))
        for module, part, own in self._untied:
            setattr(module, part, own)

    def follow_split(self) -> None:
        """Takes up how transformers has split the model over the ranks."""
        experts = (self._key_map.modules[name] for name in self._key_map.experts)
        self._sharding = Sharding.of(self._model, {*self._layers, *experts})

    def finish(self) -> None:
        self._undo.close()
        with as_our_errors(self._contents.folder, "it cannot be loaded into this model"):
            loader = Loader(self._key_map, self._device_of, self._sharding)
            loader.read()
            loader.warn()
            loader.commit(self._spec)

    def _device_of(self, name: str) -> Any:
        return parse_device(torch.device(get_device(self._device_map or {"": "cpu"}, name)))
