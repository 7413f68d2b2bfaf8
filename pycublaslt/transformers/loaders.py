"""The two ways to get pycublaslt's layers into a model that transformers is loading.

Both install their weights last, since transformers replaces every buffer that no checkpoint holds, as `packed` is.
"""

import contextlib
import math
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps
from transformers.integrations.accelerate import get_device

from ..checkpoints.loading import CheckpointIndex
from ..errors import CheckpointError, Error
from ..formats import Format
from ..policies import QuantPolicy
from ..quant.quantizer import DEFAULT_SCALING, quantize
from ..runtime import cuda
from ..runtime.devices import parse_device
from ..torch import weight_bytes
from ..torch.annotations import DuckModule
from ..torch.experts.module import Packed, QuantizedExperts
from ..torch.layer_types import is_transposed
from ..torch.models import experts
from ..torch.models.conversion import check_quantizable, convert_layer, finish_conversion, transpose_weights
from ..torch.models.filling import Loader, as_our_errors
from ..torch.models.key_map import KeyMap
from ..torch.models.selection import Selection, heads_of
from ..torch.names import by_cause
from ..torch.transformers_private import declared_ties
from .config import PycublasltConfig


def _placeholder(like: Tensor, device: Any) -> Tensor:
    """Returns a tensor of one element, which accelerate can move and transformers leaves alone."""
    tensor: Any = torch.zeros([1] * like.dim(), dtype=like.dtype, device=device)
    tensor = nn.Parameter(tensor, like.requires_grad) if isinstance(like, nn.Parameter) else tensor
    tensor._is_hf_initialized = True
    return tensor


class DenseSource(ConversionOps):
    """Quantizes a dense checkpoint while transformers reads it, which passes each selected weight to `convert`."""

    def __init__(self, model: nn.Module, config: PycublasltConfig) -> None:
        self._policy = config.policy if isinstance(config.policy, QuantPolicy) else None
        self._model, selection = model, Selection(model, config.skip, self._policy is not None)
        heads, spec = heads_of(model), config._spec()
        if isinstance(config.head, QuantPolicy):
            selection.check_not_skipped(heads)
        # The head and tied layers keep their class, since transformers has yet to tie them.
        left = {*heads, *declared_ties(model)}
        converted = [module for module in selection.layers if module not in left]
        self._layers = {f"{selection.layers[module]}.weight": module for module in selection.quantized}
        self._transposed = set(filter(is_transposed, converted))  # their weights arrive as [K, N]
        self._packed: dict[str, tuple[Tensor, Format]] = {}
        self._error: Error | None = None
        selection.report("PycublasltConfig")
        for module in converted:
            convert_layer(module, spec)
        for module in self._transposed:
            module._was_conv1d = False  # until it is loaded, its state_dict must show the weight as it lies
        self._experts: dict[str, QuantizedExperts] = {}  # by the names of their weights
        self._stacks: dict[str, dict[str, Packed]] = {}
        for module, (name, layout) in selection.experts.items():
            experts.check_spec(spec)
            QuantizedExperts.take_over(module, layout, spec.tune)
            self._experts |= {f"{name}.{part}": module for part in layout.weight_names}

    def takes(self, name: str) -> bool:
        return self._policy is not None and (name in self._layers or name in self._experts)

    def element_bytes(self, name: str) -> float | None:
        if not (self._policy and self.takes(name)):
            return None
        k = self._layers[name].in_features if name in self._layers else min(self._experts[name]._shapes["down"][1:])
        return self._policy._code.bits / 8 + 4 / (self._policy.group_size or k)

    def place(self, device_map: Mapping[str, Any] | None) -> None:
        """Does nothing, since transformers itself places the tensors of a dense checkpoint."""

    def convert(self, input_dict: dict[str, Any], **_: Any) -> dict[str, Any]:
        results = dict(input_dict)
        for name in filter(self.takes, input_dict):
            weight = input_dict[name][0] if isinstance(input_dict[name], list) else input_dict[name]
            results[name] = _placeholder(weight, weight.device)
            try:
                if self._error is None:
                    self._quantize(name, weight)
            except Error as error:  # which transformers would bury in its report
                self._error = error.with_traceback(None)
        return results

    def _quantize(self, name: str, weight: Tensor) -> None:
        module, (owner, _, part) = self._layers.get(name) or self._experts[name], name.rpartition(".")
        if weight.shape != (needed := getattr(module, part).shape):
            raise CheckpointError(f"{name} is stored as {tuple(weight.shape)}, but the model's is {tuple(needed)}")
        check_quantizable(owner, weight, part)
        assert self._policy
        torch.cuda.empty_cache()  # or the result would settle in the last dense weight's memory, and hold all of it
        if name in self._experts:
            with cuda.translated():
                self._stacks[name] = experts.quantized(module._layout, part, weight, self._policy, DEFAULT_SCALING)
            return
        with cuda.translated(), weight_bytes.in_torch_memory():
            quantized = quantize(weight.t() if module in self._transposed else weight, self._policy)
            self._packed[name] = weight_bytes.as_tensor(quantized), quantized._format

    def finish(self) -> None:
        if self._error:
            raise self._error
        if missing := self._experts.keys() - self._stacks.keys():
            raise CheckpointError(f"the checkpoint lacks {min(missing)}, or some of its experts")
        for module in dict.fromkeys(self._experts.values()):
            parts = (self._stacks[name] for name, owner in self._experts.items() if owner is module)
            module.hold({slot: each for packed in parts for slot, each in packed.items()})
        transpose_weights(self._transposed)
        for module in self._transposed:
            module._was_conv1d = True
        dense = dict.fromkeys(filter(self.takes, self._layers), "not in the checkpoint as a tensor of its own")
        for name, held in self._packed.items():
            self._layers[name]._hold(*held)
            del dense[name]
        for name, cause in dense.items():
            self._layers[name]._why_dense = cause
        if dense:
            warnings.warn(f"PycublasltConfig leaves these weights dense: {by_cause(dense)}", stacklevel=5)
        finish_conversion(self._model)


class QuantizedSource:
    """Reads all of a quantized checkpoint with pycublaslt's loader, while transformers sees a model with nothing to
    load.
    """

    def __init__(self, model: DuckModule, config: PycublasltConfig, contents: CheckpointIndex) -> None:
        self._model, self._spec, self._contents = model, config._spec(), contents
        for target, source in model.all_tied_weights_keys.items():  # `tie_weights` is switched off at this stage
            owner, _, part = target.rpartition(".")
            setattr(model.get_submodule(owner), part, model.get_parameter_or_buffer(source))
        with as_our_errors(contents.folder, "it cannot be loaded into this model"):
            self._key_map = KeyMap(model, contents, buffers_are_made=False)
        self._layers = self._key_map.quantized_layers()
        self._device_map: Mapping[str, Any] | None = None
        self._undo = contextlib.ExitStack()
        for module in self._layers:
            convert_layer(module, self._spec)  # before accelerate takes hold of its forward
        for name, stored in self._key_map.experts.items():
            experts.check_spec(self._spec)
            QuantizedExperts.take_over(self._key_map.modules[name], stored.layout, self._spec.tune)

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
            module._is_hf_initialized = not any(inner._non_persistent_buffers_set for inner in module.modules())
        self._undo.enter_context(model.register_state_dict_post_hook(lambda _, state, *others: state.clear()))
        ignored = "_keys_to_ignore_on_load_unexpected"
        self._undo.callback(setattr, model, ignored, getattr(model, ignored))
        setattr(model, ignored, {"."})  # the matching has reported those that really are unused

    def finish(self) -> None:
        self._undo.close()
        with as_our_errors(self._contents.folder, "it cannot be loaded into this model"):
            loader = Loader(self._key_map, self._device_of)
            loader.read()
            loader.warn()
            loader.commit(self._spec)

    def _device_of(self, name: str) -> Any:
        return parse_device(torch.device(get_device(self._device_map or {"": "cpu"}, name)))
