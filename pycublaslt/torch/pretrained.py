"""Between checkpoints and torch models, without the dense form of any quantized weight."""

import json
import os
import re
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..checkpoints import folders
from ..checkpoints.loading import Contents
from ..checkpoints.saving import save_checkpoint
from ..checkpoints.settings import read_json
from ..errors import ArgumentError, CheckpointError, UnavailableError
from ..layers import linear
from ..planning.matmul import TuneLike
from ..precision import PrecisionLike
from ..progress import progress
from ..quant.transfers import to_framework
from ..runtime.devices import Device, parse_device
from .conversion import (
    check_convertible,
    is_linear,
    is_quantized,
    is_transposed,
    leave_fused_paths,
    linear_layers,
    make_ours,
    weight_of,
)
from .operators import Options

# Scales of activations and caches, which stay in 16 bits here, and tables that a model now computes for itself.
_NOT_NEEDED = re.compile(
    r"\.((input|output|activation|k|v|kv|q)_(global_)?(scale|zero_point)|inv_freq|position_ids|attn\.(masked_)?bias)$"
)
_OLDER_NAMES = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}


def _stored_parts(module: nn.Module) -> dict[str, torch.Tensor]:
    parts, passing = module._parameters | module._buffers, module._non_persistent_buffers_set
    return {part: tensor for part, tensor in parts.items() if tensor is not None and part not in passing}


class _Filling:
    """Matches a model's tensors with a checkpoint's. Making it finds every mismatch that the headers can show."""

    def __init__(self, model: nn.Module, contents: Contents) -> None:
        self.model, self.contents = model, contents
        self.prefix = f"{base}." if (base := getattr(model, "base_model_prefix", "")) else ""
        self.quantized = {name for name in contents.layers if not contents.is_dense(name)}
        for name, module in linear_layers(model).items():
            if is_quantized(module):
                raise ArgumentError(f"model: the layer {name!r} is quantized already; pass a model that is not")
        self.slots: dict[str, tuple[nn.Module, str]] = {
            f"{name}.{part}".lstrip("."): (module, part)
            for name, module in model.named_modules(remove_duplicate=False)
            for part in _stored_parts(module)
        }
        self.sources = {name: source for name in self.slots if (source := self._source_of(name))}
        self._check_complete()
        self._check_all_used()

    def _source_of(self, name: str) -> str | None:
        older = next((name.removesuffix(new) + old for new, old in _OLDER_NAMES.items() if name.endswith(new)), name)
        for form in (
            each for base in (name, older) for each in (base, base.removeprefix(self.prefix), self.prefix + base)
        ):
            if form in self.contents.stored or self._quantized_layer(form) is not None:
                return form
        return None

    def _quantized_layer(self, source: str) -> str | None:
        layer, _, part = source.rpartition(".")
        return layer if part == "weight" and layer in self.quantized else None

    def _refuse(self, cause: str) -> None:
        raise CheckpointError(f"{self.contents.folder}: {cause}; is this the checkpoint's own model and config?")

    def _check_complete(self) -> None:
        found = {id(getattr(*self.slots[name])) for name in self.sources}
        if missing := [name for name, slot in self.slots.items() if id(getattr(*slot)) not in found]:
            self._refuse(f"it lacks {len(missing)} of the model's tensors, such as {missing[0]}")
        for name, buffer in self.model.named_buffers():
            if buffer.is_meta and name not in self.slots:
                raise ArgumentError(
                    f"model: the buffer {name} is on the meta device, and no checkpoint holds it; "
                    "put only the parameters there, as from_pretrained does"
                )
        for name, source in self.sources.items():
            module, part = self.slots[name]
            stored = self.contents.activations.get(source.rpartition(".")[0])
            if part == "weight" and stored not in (None, getattr(module, "activation", None)):
                self._refuse(f"{source} was saved with the activation {stored}, which the model's layer lacks")
            if self._quantized_layer(source) is not None and is_linear(module):
                check_convertible(name, module)

    def _check_all_used(self) -> None:
        used = set(self.sources.values())
        for layer in used & {f"{name}.weight".lstrip(".") for name in self.quantized}:
            parts = self.contents.layers[layer.rpartition(".")[0]].tensors
            used |= {stored.name for part, stored in parts.items() if part != "bias"}
        branches = {name.removeprefix(self.prefix).split(".")[0] for name in self.slots}
        ignored = getattr(self.model, "_keys_to_ignore_on_load_unexpected", None) or ()
        others = []
        for name in sorted(self.contents.stored.keys() - used):
            if _NOT_NEEDED.search(f".{name}") or any(re.search(pattern, name) for pattern in ignored):
                continue
            if name.endswith(".bias") and not self.contents.stored[name].array().any():
                continue  # auto-gptq gives every layer one
            if name.removeprefix(self.prefix).split(".")[0] in branches:
                self._refuse(f"the model has no place for {name}, and would compute something else without it")
            others.append(name)
        if others:
            warnings.warn(f"the model does not use {len(others)} stored tensors, such as {others[0]}", stacklevel=4)

    def _value(self, source: str, module: nn.Module, device: Device) -> Any:
        """Dense ones come in the module's own layout."""
        if (layer := self._quantized_layer(source)) is not None:
            weight = self.contents.weight(layer, device, "torch")
            return weight if is_linear(module) else weight.dequantize()  # any other module can only hold its values
        values = self.contents.stored[source].array()
        # Our own format has N first in every layer, where a published one has whatever the model has.
        flipped = is_transposed(module) and source.removesuffix(".weight") in self.contents.activations
        return to_framework(values.T if flipped else values, "torch", device)

    def run(self, device: Device, options: Options) -> None:
        """The model changes only once everything has been read."""
        values: dict[str, Any] = {}
        by_original: dict[int, Any] = {}
        for name, source in progress(self.sources.items(), "loading", "tensors"):
            module, part = self.slots[name]
            original, value = getattr(module, part), self._value(source, module, device)
            dense = isinstance(value, torch.Tensor)
            if tuple(value.shape) != (shape := tuple((original if dense else weight_of(module)).shape)):
                self._refuse(f"{source} has shape {tuple(value.shape)}, but the model's {name} has {shape}")
            if dense:
                value = value.to(original.dtype)
                value = nn.Parameter(value, original.requires_grad) if part in module._parameters else value
                twin = by_original.setdefault(id(original), value)
                value = twin if twin is value or torch.equal(twin, value) else value  # tied, unless the file differs
            values[name] = value
        for name in self.slots.keys() - values.keys():
            if (twin := by_original.get(id(getattr(*self.slots[name])))) is None:
                self._refuse(f"{name} is tied to a weight that is stored only quantized")
            values[name] = twin
        for name, value in values.items():
            module, part = self.slots[name]
            if isinstance(value, torch.Tensor):
                setattr(module, part, value)
            else:
                make_ours(module, options)
                module._adopt(value)
        leave_fused_paths(self.model)
        self.model.to(str(device))


def fill(
    model: nn.Module,
    source: str | os.PathLike[str],
    device: str | torch.device = "cuda",
    *,
    revision: str | None = None,
    precision: PrecisionLike = None,
    tune: TuneLike = "auto",
    workspace_limit: int | None = None,
) -> nn.Module:
    """Loads a checkpoint into a model, whose parameters may be on the meta device, and returns the model.

    Layers that are stored quantized become `Linear`s with these options. All else keeps its class and type.
    """
    options, target = Options.checked(None, precision, tune, workspace_limit), parse_device(device)
    _Filling(model, Contents(source, revision)).run(target, options)
    return model


def _without_weights(make: Callable[[], nn.Module]) -> nn.Module:
    """Parameters go to the meta device as they are registered, before they are initialised. Buffers stay real."""
    thread = threading.get_ident()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
        if parameter is None or parameter.is_meta or threading.get_ident() != thread:
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        return make()


def from_pretrained(
    source: str | os.PathLike[str],
    device: str | torch.device = "cuda",
    *,
    dtype: torch.dtype | None = None,
    model_class: Any = None,
    revision: str | None = None,
    **options: Any,
) -> nn.Module:
    """Makes the transformers model that a checkpoint's config describes, fills it, and sets it to evaluation.

    `dtype` defaults to the config's, and `model_class` to its architecture; an Auto class works too.
    """
    try:
        import transformers
    except ImportError:
        raise UnavailableError(
            "from_pretrained needs transformers; install it, or make the model and use fill"
        ) from None
    folder = folders.locate(source, revision)
    settings = folders.read_config(folder, files := folders.list_files(folder))
    if (model_type := settings.get(str, "model_type")) not in transformers.CONFIG_MAPPING:
        settings.refuse(
            f"transformers does not know the model_type {model_type!r}; make the model yourself, and use fill"
        )
    try:
        fields = folders.without_settings(settings.data) | {"model_type": model_type}
        config = transformers.CONFIG_MAPPING[model_type].from_dict(fields)
    except Exception as error:  # its failures have no common class
        settings.refuse(f"transformers does not accept it ({error})")
    name = str(next(iter(settings.get(list, "architectures", default=[])), "AutoModel"))
    if (kind := model_class or getattr(transformers, name, None)) is None or not hasattr(kind, "from_pretrained"):
        settings.refuse(f"transformers has no model {name!r}; pass model_class")
    make = getattr(kind, "from_config", None) or kind._from_config
    model = _without_weights(lambda: make(config, dtype=dtype or config.dtype or torch.float32))
    if "generation_config.json" in files and model.can_generate():
        model.generation_config = transformers.GenerationConfig.from_dict(read_json(files["generation_config.json"]))
    return fill(model, folder, device, **options).eval()


def save_model(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Saves a model, converted or not, as `lt.save_checkpoint` does. A tied weight is stored once."""
    modules, layers, tensors = linear_layers(model), {}, dict[str, torch.Tensor]()
    seen: set[int] = set()
    for name, module in model.named_modules(remove_duplicate=False):
        own = {part: tensor for part, tensor in _stored_parts(module).items() if id(tensor) not in seen}
        seen |= set(map(id, own.values()))
        if name in modules and ("weight" in own or is_quantized(module)):
            bias = None if module.bias is None else module.bias.detach()
            layers[name] = linear.Linear(weight_of(module), bias, activation=getattr(module, "activation", None))
            own = {part: tensor for part, tensor in own.items() if part not in ("weight", "bias")}
        tensors |= {f"{name}.{part}".lstrip("."): tensor for part, tensor in own.items()}
    config = {}
    if hasattr(getattr(model, "config", None), "to_json_string"):
        config = json.loads(model.config.to_json_string())
        config |= {"architectures": [type(model).__name__], "dtype": str(model.dtype).removeprefix("torch.")}
    save_checkpoint(layers, folder, tensors=tensors, config=config)
