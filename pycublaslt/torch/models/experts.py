"""Finds and reads the layers in a checkpoint that make up a model's stacked experts."""

import collections
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from ...checkpoints.loading import CheckpointIndex
from ...checkpoints.selection import EXPERT_LAYER
from ...errors import ArgumentError, ArgumentTypeError, CheckpointError, UnsupportedError
from ...quant.host_codes import HostCodes
from ...quant.weight import QuantizedWeight
from ...runtime.devices import Device
from ..annotations import DuckModule
from ..cuts import Cut
from ..experts.gates import layout_of
from ..experts.layout import Layout, has_stacked_experts
from ..experts.module import PRECISIONS, QuantizedExperts, stack_parameters
from ..spec import LayerSpec
from ..transformers_private import is_transformers_model, match_names
from ..weight import QuantizedParameter
from .sharding import EXPERTS, own_part_of_expert

_OLDER_NAMES = {"w1": "gate", "w3": "up", "w2": "down"}


def projection_named(stored: str) -> str:
    """Returns "gate", "up", "gate_up" or "down" for the last part of the name of an expert's layer."""
    return _OLDER_NAMES.get(stored, stored.removesuffix("_proj"))


def check_spec(spec: LayerSpec) -> None:
    if (precision := spec.precision.precision) not in PRECISIONS:
        message = f"precision {precision.value} does not apply to experts, which run in their input's dtype"
        warnings.warn(message, stacklevel=4)


class StoredExperts(NamedTuple):
    """Names the quantized layers in a checkpoint that make up one module of experts."""

    layout: Layout
    layers: Mapping[str, list[str]]  # their names, by projection

    def read(
        self, contents: CheckpointIndex, module: nn.Module, device: Device, dtype: torch.dtype, cut: Cut | None = None
    ) -> dict[str, QuantizedParameter]:
        """Returns the module's quantized weights by name, or this rank's part of them."""
        shapes = self.layout.shapes_in(module)
        weights = collections.defaultdict[str, list[QuantizedWeight]](list)
        for index in cut.span() if cut and cut.axis == EXPERTS else range(shapes["down"][0]):
            for projection, codes in own_part_of_expert(
                cut, self._expert(contents, index, shapes, bool(cut and cut.axis != EXPERTS))
            ).items():
                with contents.naming((self.layers.get(projection) or self.layers["gate_up"])[index]):
                    weights[projection].append(QuantizedWeight._from_host(codes, device, "torch"))
        try:
            stacks = {projection: QuantizedWeight.stack(weights.pop(projection)) for projection in list(weights)}
        except (ArgumentError, ArgumentTypeError) as error:
            contents.layers[self.layers["down"][0]].refuse(f"the experts' {error}")
        return stack_parameters(self.layout, stacks, dtype)

    def _expert(
        self, contents: CheckpointIndex, index: int, shapes: Mapping[str, tuple[int, ...]], in_part: bool
    ) -> dict[str, HostCodes]:
        """Returns the projections of one expert."""
        found: dict[str, HostCodes] = {}
        for stored_as, names in self.layers.items():
            layer, codes = contents.layers[names[index]], contents.codes(names[index], in_part)
            projections = stored_as.split("_")
            n, k = shapes[projections[0]][1:]
            if codes.shape != (shape := (n * len(projections), k)):
                layer.refuse(f"it has shape {codes.shape}, but the model's experts have {shape}")
            if "bias" in layer.tensors and layer.tensors["bias"].array().any():  # auto-gptq adds zeros
                layer.refuse("has no place among the model's experts", "bias")
            halves = (codes.rows(np.arange(2 * n)[half]) for half in self.layout.rows_of_halves(2 * n))
            found |= dict(zip(projections, halves if len(projections) == 2 else [codes]))
        return found


def unsupported_experts(contents: CheckpointIndex, module: str) -> CheckpointError:
    return CheckpointError(
        f"{contents.folder}: {module} is quantized, but has a gate or parts that pycublaslt lacks; use a checkpoint "
        "with dense experts, or read the experts' weights with load_checkpoint"
    )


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
        projections = Layout.by_flags(module).projections
        if "gate" in projections and any(projection == "gate_up" for projection, _ in layers):
            projections = "gate_up", "down"
        _check_complete(contents, prefix, layers, projections, count := len(module.down_proj))
        if dense := [layer for layer in layers.values() if contents.is_dense(layer)]:
            if len(dense) < len(layers):
                contents.layers[dense[0]].refuse("it is dense, but other experts of its module are quantized")
        elif layout := layout_of(module):
            results[name] = StoredExperts(layout, {p: [layers[p, e] for e in range(count)] for p in projections})
        else:
            raise unsupported_experts(contents, name)
    return results


def _check_complete(
    contents: CheckpointIndex,
    prefix: str,
    layers: Collection[tuple[str, int]],
    projections: Collection[str],
    count: int,
) -> None:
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
