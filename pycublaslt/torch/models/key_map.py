"""Matches a model's tensors with a checkpoint's, from the headers alone."""

import re
import warnings
from collections.abc import Collection
from typing import NoReturn

from torch import nn

from ...checkpoints.formats.awq import Awq
from ...checkpoints.formats.compressed_tensors import CompressedTensors
from ...checkpoints.formats.own import Own
from ...checkpoints.loading import CheckpointIndex
from ...checkpoints.selection import ACTIVATION_SCALE, EXPERT_LAYER
from ...errors import ArgumentError, CheckpointError
from ..annotations import DuckModule
from ..layer_types import check_convertible, holds_codes, is_linear
from ..names import inside
from ..transformers_private import Conversion, ignored_keys, is_transformers_model, match_names
from . import tree
from .experts import stored_experts, unsupported_experts

# Tables that a model now computes for itself.
_COMPUTED = r"(^|\.)(inv_freq|position_ids|attn\.(masked_)?bias)$"
_OLDER_NAMES = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}


class KeyMap:
    """Making it finds every mismatch that the headers can show. A quantized layer counts as one tensor, its weight.

    `sources` and `conversions` are by the model's names, which are those of `slots`, `extras` and `scaled`.
    """

    def __init__(self, model: DuckModule, contents: CheckpointIndex, buffers_are_made: bool = True) -> None:
        """Matches the names.

        `buffers_are_made` is false while transformers has yet to compute the buffers that no checkpoint holds.
        """
        self.model, self.contents, self.modules = model, contents, dict(tree.named_modules(model))
        for name, module in self.modules.items():
            if holds_codes(module):
                raise ArgumentError(f"model: the layer {name!r} is quantized already; pass a model that is not")
        self.prefix = f"{base}." if (base := getattr(model, "base_model_prefix", "")) else ""
        self.quantized = {inside(name, "weight"): name for name in contents.layers if not contents.is_dense(name)}
        self.slots = {
            inside(name, part): (module, part)
            for name, module in self.modules.items()
            for part in tree.stored_parts(module)
        }
        self.extras = tree.extra_state(model)
        # AWQ divides the result of some activations by stored scales.
        leaves = [name for name, module in self.modules.items() if name and _holds_nothing(module)]
        self.scaled = {f"{name}.scales": name for name in leaves if isinstance(contents.reader, Awq | Own)}
        self.sources: dict[str, str] = {}
        self.conversions: dict[str, Conversion] = {}
        self.experts = stored_experts(contents, self.modules, self._module_named)
        self.expert_slots = {
            inside(n, part): n for n, each in self.experts.items() for part in each.layout.weight_names
        }
        stored = self._stored_names()
        self._match(stored)
        if buffers_are_made:
            self._check_buffers()
        self._check_layers()
        if not self.conversions:  # whose results are known only once they have run
            self.check_complete(self.sources)
        used = {*self.sources.values(), *(name for each in self.conversions.values() for name, _ in each.sources)}
        self._check_no_codes(used)
        self._check_unused(sorted(stored - used))

    def _check_no_codes(self, used: set[str]) -> None:
        """Raises for an FP8 tensor that belongs to no layer, since it would be read without its scales."""
        others, is_published = self.contents.others, not isinstance(self.contents.reader, Own | None)
        for name in sorted(used & others.keys()):
            if is_published and others[name].dtype.startswith("F8"):
                raise CheckpointError(
                    f"{self.contents.folder}: {name} is quantized but is neither a layer's weight nor a stack of "
                    "experts in a known layout"
                )

    def refuse(self, cause: str) -> NoReturn:
        raise CheckpointError(f"{self.contents.folder}: {cause}; is this the checkpoint's own model and config?")

    def _stored_names(self) -> set[str]:
        layers = [self.contents.layers[name] for name in self.quantized.values()]
        parts = {stored.name for layer in layers for part, stored in layer.tensors.items() if part != "bias"}
        if isinstance(self.contents.reader, CompressedTensors):  # scales that remain beside decompressed weights
            beside = [f".{part}" for part in self.contents.reader.parts if part != "weight"]
            parts |= {f"{name}{suffix}" for name in self.contents.layers for suffix in beside}
        of_experts = (name for each in self.experts.values() for names in each.layers.values() for name in names)
        taken = {inside(name, part) for name in of_experts for part in ("weight", "bias")}
        return (self.contents.stored.keys() - parts | self.quantized.keys()) - taken

    def _module_named(self, stored: str) -> str | None:
        """Returns the model's name for a module of experts, given the checkpoint's."""
        source, wanted = inside(stored, "down_proj"), [name for name in self.slots if name.endswith("down_proj")]
        found = [name for name in wanted if self._plain_source(name, [source])]
        if not found and is_transformers_model(self.model):
            found = list(match_names(self.model, [source], wanted)[0])
        return found[0].rpartition(".")[0] if found else None

    def _match(self, stored: set[str]) -> None:
        wanted = [*self.slots, *self.extras, *self.scaled]
        plainly = {name: source for name in wanted if (source := self._plain_source(name, stored))}
        is_own_state = not self.contents.has_published_names and stored <= set(plainly.values())
        if is_transformers_model(self.model) and not is_own_state:
            self.sources, self.conversions = match_names(self.model, stored, wanted)
        taken = {*self.sources.values(), *(name for each in self.conversions.values() for name, _ in each.sources)}
        self.sources = {name: source for name, source in plainly.items() if source not in taken} | self.sources
        for name, source in self.contents.notes["tied"].items():
            if name in self.slots and name not in self.sources and source in stored:
                self.sources[name] = source

    def _plain_source(self, name: str, stored: Collection[str]) -> str | None:
        older = next((name.removesuffix(new) + old for new, old in _OLDER_NAMES.items() if name.endswith(new)), name)
        forms = (form for base in (name, older) for form in (base, base.removeprefix(self.prefix), self.prefix + base))
        return next((form for form in forms if form in stored), None)

    def _check_buffers(self) -> None:
        for name, buffer in self.model.named_buffers():
            if buffer.is_meta and not any(getattr(*slot) is buffer for slot in self.slots.values()):
                raise ArgumentError(
                    f"model: the buffer {name} is on the meta device, and no checkpoint holds it; "
                    "put only the parameters there, as from_pretrained does"
                )

    def _check_layers(self) -> None:
        for name in self.sources.keys() & self.slots.keys():
            (module, part), source = self.slots[name], self.sources[name]
            activation = self.contents.activations.get(source.rpartition(".")[0])
            if part == "weight" and activation not in (None, getattr(module, "activation", None)):
                self.refuse(f"{source} was saved with the activation {activation}, which the model's layer lacks")
            if source in self.quantized and self.contents.reader:
                self.contents.reader.classes[self.quantized[source]] = [kind.__name__ for kind in type(module).__mro__]
                if is_linear(module):
                    check_convertible(name, module)

    def quantized_layers(self) -> dict[DuckModule, str]:
        """Returns the modules that become quantized ones, each with the name of its layer in the checkpoint."""
        slots = ((self.slots[name], source) for name, source in self.sources.items() if name in self.slots)
        found = ((module, source) for (module, part), source in slots if part == "weight" and source in self.quantized)
        return {module: self.quantized[source] for module, source in found if is_linear(module)}

    def check_complete(self, found: Collection[str]) -> None:
        """Raises unless all of the model's tensors are among `found`, or are tied to one that is."""
        present = {id(getattr(*self.slots[name])) for name in (*found, *self.expert_slots) if name in self.slots}
        absent = [name for name, slot in self.slots.items() if id(getattr(*slot)) not in present]
        optional = ignored_keys(self.model, "missing")
        absent = [name for name in absent if not any(re.search(pattern, name) for pattern in optional)]
        # transformers leaves a missing buffer as the model made it.
        buffers = [name for name in absent if is_transformers_model(self.model) and _is_real_buffer(*self.slots[name])]
        new_head = list(filter(self._is_in_new_head, absent))
        if missing := [name for name in absent if name not in buffers and name not in new_head]:
            self._check_expert_kinds(missing)
            self.refuse(f"it lacks {len(missing)} of the model's tensors, such as {missing[0]}")
        extras = [name for name, (_, _, value) in self.extras.items() if name not in found and value is not None]
        self.left_as_made = list(dict.fromkeys(buffers + new_head + extras))

    def _check_expert_kinds(self, missing: Collection[str]) -> None:
        """Raises if weights are missing because they are quantized experts of a module that cannot take them."""
        prefixes = {match[1] for match in map(EXPERT_LAYER.fullmatch, self.quantized.values()) if match}
        for name in filter(None, map(self._module_named, sorted(prefixes))):
            if inside(name, "down_proj") in missing:
                raise unsupported_experts(self.contents, name)

    def _is_in_new_head(self, name: str) -> bool:
        """Whether a tensor belongs to the head of another task than the checkpoint's, which is yet to be trained."""
        if not is_transformers_model(self.model) or self.model.base_model is self.model or self.model.can_generate():
            return False
        saved_as = self.contents.config.get(list, "architectures", default=[])
        is_another_task = bool(saved_as) and type(self.model).__name__ not in saved_as
        return is_another_task and (not name.startswith(self.prefix) or name.startswith(f"{self.prefix}pooler."))

    def _check_unused(self, names: list[str]) -> None:
        ignored = ignored_keys(self.model, "unexpected")
        unused = []
        for name in names:
            if ACTIVATION_SCALE.search(name) or any(re.search(pattern, name) for pattern in (_COMPUTED, *ignored)):
                continue
            if name.endswith(".bias") and not self.contents.stored[name].array().any():
                continue  # auto-gptq gives every layer one
            if self._would_be_missed(name):
                self.refuse(f"the model has no place for {name}, and would compute something else without it")
            unused.append(name)
        if unused:
            warnings.warn(f"the model does not use {len(unused)} stored tensors, such as {unused[0]}", stacklevel=5)

    def _would_be_missed(self, name: str) -> bool:
        if not is_transformers_model(self.model):
            branches = {slot.removeprefix(self.prefix).split(".")[0] for slot in self.slots}
            return name.removeprefix(self.prefix).split(".")[0] in branches
        # transformers ignores what it does not know. A quantizer, though, may have added a part to a module.
        owner = name.rpartition(".")[0]
        return bool(self.quantized) and bool(owner) and self._plain_source(owner, self.modules) is not None


def _holds_nothing(module: nn.Module) -> bool:
    return not (module._modules or module._parameters or module._buffers)


def _is_real_buffer(module: DuckModule, part: str) -> bool:
    return part in module._buffers and not module._buffers[part].is_meta
