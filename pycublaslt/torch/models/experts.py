"""Finds and reads the layers in a checkpoint that make up a model's stacked experts."""

import collections
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import torch
from torch import nn

from ...checkpoints.loading import CheckpointIndex
from ...checkpoints.selection import EXPERT_LAYER
from ...errors import ArgumentError, ArgumentTypeError, CheckpointError, UnsupportedError
from ...precision import Precision
from ...quant.weight import QuantizedWeight
from ...runtime.devices import Device
from ..annotations import DuckModule
from ..experts.layout import Layout, has_stacked_experts, layout_of
from ..experts.module import QuantizedExperts, stack_parameters
from ..spec import LayerSpec
from ..transformers_private import is_transformers_model, match_names
from ..weight import QuantizedParameter

_OLDER_NAMES = {"w1": "gate", "w3": "up", "w2": "down"}


def projection_named(stored: str) -> str:
    """Returns "gate", "up" or "down" for the last part of the name of an expert's layer."""
    return _OLDER_NAMES.get(stored, stored.removesuffix("_proj"))


def check_spec(spec: LayerSpec) -> None:
    """Experts run in their input's own dtype."""
    if spec.precision.batch_invariant:
        raise UnsupportedError("precision: experts are not batch-invariant; pass them in skip=, or leave that out")
    if spec.precision.precision is not Precision.DEFAULT:
        warnings.warn("precision does not apply to experts, which run in their input's dtype", stacklevel=4)


class StoredExperts(NamedTuple):
    """Names the quantized layers in a checkpoint that make up one module of experts."""

    layout: Layout
    layers: Mapping[str, list[str]]  # their names, by projection

    def read(
        self, contents: CheckpointIndex, module: nn.Module, device: Device, dtype: torch.dtype
    ) -> dict[str, QuantizedParameter]:
        """Returns the module's quantized weights, by name."""
        stacks, shapes = {}, self.layout.shapes_in(module)
        for projection, names in self.layers.items():
            weights = [contents.weight(name, device, "torch") for name in names]
            for name, weight in zip(names, weights):
                layer, needed = contents.layers[name], shapes[projection][1:]
                if weight.shape != needed:
                    layer.refuse(f"it has shape {weight.shape}, but the model's experts have {needed}")
                if "bias" in layer.tensors and layer.tensors["bias"].array().any():  # auto-gptq adds zeros
                    layer.refuse("has no place among the model's experts", "bias")
            try:
                stacks[projection] = QuantizedWeight.stack(weights)
            except (ArgumentError, ArgumentTypeError) as error:
                contents.layers[names[0]].refuse(f"the experts' {error}")
        return stack_parameters(self.layout, stacks, dtype)


def stored_experts(
    contents: CheckpointIndex, modules: Mapping[str, DuckModule], module_named: Callable[[str], str | None]
) -> dict[str, StoredExperts]:
    """Finds a checkpoint's quantized experts, keyed by their module's name in the model, which `module_named` gives.

    Dense experts are only checked.
    """
    found: dict[str, dict[tuple[str, int], str]] = collections.defaultdict(dict)
    for match in filter(None, map(EXPERT_LAYER.fullmatch, contents.layers)):
        found[match[1]][projection_named(match[3]), int(match[2])] = match[0]
    results = {}
    for prefix, layers in found.items():
        if (name := module_named(prefix)) is None or not has_stacked_experts(module := modules[name]):
            continue
        _check_complete(contents, prefix, layers, module)
        if dense := [layer for layer in layers.values() if contents.is_dense(layer)]:
            if len(dense) < len(layers):
                contents.layers[dense[0]].refuse("it is dense, but other experts of its module are quantized")
        elif layout := layout_of(module):
            count = len(module.down_proj)
            results[name] = StoredExperts(layout, {p: [layers[p, e] for e in range(count)] for p in layout.projections})
        else:
            raise CheckpointError(
                f"{contents.folder}: {name} is quantized, but has a gate or parts that pycublaslt lacks"
            )
    return results


def _check_complete(
    contents: CheckpointIndex, prefix: str, layers: Collection[tuple[str, int]], module: DuckModule
) -> None:
    projections, count = Layout.by_flags(module).projections, len(module.down_proj)
    expected = {(projection, index) for projection in projections for index in range(count)}
    if differences := expected ^ set(layers):
        projection, index = min(differences)
        verb = "has" if (projection, index) in layers else "lacks"
        raise CheckpointError(
            f"{contents.folder}: it {verb} the {projection} projection of {prefix}.{index}, and the model has "
            f"{count} experts there; is this the checkpoint's own model and config?"
        )


def published_layers(model: nn.Module, name: str, module: QuantizedExperts) -> dict[str, str]:
    """Returns, for each of a module's layers, the name under which transformers would find it and stack it."""
    wanted = [f"{name}.{each}" for each in module._layout.weight_names]
    for spelling in ({}, {f"{new}_proj": old for old, new in _OLDER_NAMES.items()}):
        parts = (layer.partition(".") for layer in module.layer_names())
        names = {f"{index}.{part}": f"{index}.{spelling.get(part, part)}" for index, _, part in parts}
        stored = [f"{name}.{each}.weight" for each in names.values()]
        if not is_transformers_model(model) or len(match_names(model, stored, wanted)[1]) == len(wanted):
            return names
    raise UnsupportedError(
        f"format: this model's readers take {name} only as whole stacks, which compressed-tensors cannot hold; "
        "save it in pycublaslt's format, or leave the experts dense with skip"
    )
