"""Saves a whole torch model."""

import collections
import json
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...checkpoints import exporting, folders
from ...checkpoints.loading import Lazy
from ...checkpoints.saving import save
from ...errors import ArgumentError, ArgumentTypeError, Error, UnsupportedError
from ...layers import linear
from ..annotations import DuckModule
from ..cuts import is_distributed
from ..experts.module import QuantizedExperts
from ..layer_types import check_model, is_linear, is_quantized, is_stored_transposed, weight_of
from ..linear import Linear
from ..names import inside
from ..parallel import ColumnParallelLinear, RowParallelLinear
from ..transformers_private import is_transformers_model, kept_names, published_names
from . import tree
from .experts import published_layers
from .stock_loading import loading_of


def _check_whole(name: str, module: nn.Module) -> None:
    is_part = isinstance(module, ColumnParallelLinear | RowParallelLinear) and len(module.sizes) > 1
    is_part = is_part or getattr(module, "_cut", None) is not None
    tensors = tree.stored_parts(module).values()
    if is_part or any(is_distributed(tensor) or hasattr(tensor, "_is_flat_param") for tensor in tensors):
        raise UnsupportedError(
            f"model: {name or 'it'} holds only this rank's part of its weights; save the model before splitting it, or "
            "call a transformers model's save_pretrained on every rank"
        )
    if any(tensor.is_meta for tensor in tensors):
        raise ArgumentError(f"model: {name or 'it'} is on the meta device, or offloaded; load its weights first")


def _extra_tensors(model: nn.Module) -> dict[str, Tensor]:
    extras = {name: value for name, (_, _, value) in tree.extra_state(model).items() if value is not None}
    for name, value in extras.items():
        if not isinstance(value, Tensor):
            raise ArgumentTypeError(
                f"model: its state_dict has a {type(value).__name__} under {name}, and safetensors hold only tensors; "
                "make it a tensor, or use torch.save"
            )
    return extras


def _dtype_of(model: DuckModule) -> torch.dtype:
    """Returns the dtype of most of a model's values, without counting those that transformers keeps in float32."""
    parameters, sizes = dict(model.named_parameters()), collections.Counter[torch.dtype]()
    for name in parameters.keys() - kept_names(model, torch.float16, parameters):
        sizes[parameters[name].dtype] += parameters[name].numel() * parameters[name].is_floating_point()
    return max(sizes, key=sizes.__getitem__) if sizes else model.dtype


def _configs(model: DuckModule) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Returns the model's config, and the files that go beside it."""
    config, files = {}, {}
    try:
        if hasattr(getattr(model, "config", None), "to_json_string"):
            config = json.loads(model.config.to_json_string())
            config |= {"architectures": [type(model).__name__], "dtype": str(_dtype_of(model)).removeprefix("torch.")}
        if hasattr(getattr(model, "generation_config", None), "to_json_string"):
            files["generation_config.json"] = model.generation_config.to_json_string().encode()
    except Error:
        raise
    except (TypeError, ValueError) as error:
        raise ArgumentTypeError(f"model: its config cannot be written as JSON ({error})") from None
    return config, files


def _as_published(
    model: nn.Module, layers: Mapping[str, linear.Linear], tensors: Mapping[str, Tensor]
) -> tuple[Lazy[linear.Linear], dict[str, Tensor]]:
    """Returns the layers and the tensors under the names by which other engines know a MoE's parts."""
    names = published_names(model, [*tensors, *(f"{name}.weight" for name in layers)])
    own = {names[f"{name}.weight"].removesuffix(".weight"): name for name in layers}
    renamed = Lazy(own, lambda name: layers[own[name]], "there is no layer")
    return renamed, {names[name]: each for name, each in tensors.items()}


def save_model(model: nn.Module, folder: str | os.PathLike[str], *, format: str = "pycublaslt") -> None:
    """Saves all that is in a model's `state_dict`, and its configs, as `lt.save_checkpoint` does.

    It may be converted, compiled or wrapped for data parallelism. A tied weight is stored once.
    `format="compressed-tensors"` writes what transformers and other engines read.
    """
    check_model(model)
    model, path = tree.unwrapped(model), folders.as_path("folder", folder)
    layers, tensors, tied = {}, dict[str, Tensor](), {}
    first_names: dict[int, str] = {}
    experts: dict[str, tuple[QuantizedExperts, str]] = {}
    for name, module in tree.named_modules(model):
        _check_whole(name, module)
        own = {}
        for part, tensor in tree.stored_parts(module).items():
            full_name = inside(name, part)
            if (first := first_names.setdefault(id(tensor), full_name)) == full_name:
                own[part] = tensor
            else:
                tied[full_name] = first
        if is_quantized(module) or ("weight" in own and is_linear(module)):
            if format == exporting.METHOD and is_stored_transposed(module):
                raise exporting.conv1d_refusal(name)
            bias, activation = tree.stored_parts(module).get("bias"), isinstance(module, Linear) and module.activation
            bias = None if bias is None else bias.detach()
            precision = module.spec.precision if format == exporting.METHOD and isinstance(module, Linear) else None
            layers[name] = linear.Linear(weight_of(module), bias, activation=activation or None, precision=precision)
            own = {part: tensor for part, tensor in own.items() if part not in ("weight", "bias")}
        if isinstance(module, QuantizedExperts):
            stored = published_layers(model, name, module) if format == exporting.METHOD else {}
            experts |= {inside(name, stored.get(layer, layer)): (module, layer) for layer in module.layer_names()}
        tensors |= {inside(name, part): tensor for part, tensor in own.items()}
    if format == exporting.METHOD:
        declared = getattr(model, "all_tied_weights_keys", {})  # by a transformers model
        exporting.check_ties(tied, {*declared, *declared.values()})
    config, files = _configs(model)

    def layer_named(name: str) -> linear.Linear:  # an expert's weight is copied out only when it is written
        return layers[name] if name in layers else linear.Linear(QuantizedExperts.weight_named(*experts[name]))

    everything: Mapping[str, linear.Linear] = Lazy(layers | experts, layer_named, "there is no layer")
    tensors |= _extra_tensors(model)
    if format == exporting.METHOD and experts and is_transformers_model(model):
        everything, tensors = _as_published(model, everything, tensors)
    inspect = loading_of if is_transformers_model(model) else lambda *_: exporting.Loading()
    save(path, everything, tensors, config, format=format, files=files, notes={"tied": tied}, inspect=inspect)
