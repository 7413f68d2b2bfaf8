"""Gives quantized modules their parts of a model that transformers has split over ranks, and joins those again.

transformers turns parameters into DTensors, and wraps each layer's `forward` in the collectives. A quantized weight
takes its DTensor's place as a plain local one.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...errors import UnsupportedError
from ...quant import plain
from ...quant.host_codes import HostCodes, joined
from ...quant.transfers import to_host
from ...quant.weight import QuantizedWeight, stacked
from ...runtime.devices import HOST
from ...steps.host import Values
from .. import collectives, state, weight_bytes
from ..annotations import DuckModule
from ..cuts import Cut
from ..experts.layout import Layout
from ..experts.module import QuantizedExperts, parameter_taking
from ..linear import Linear
from ..module import QuantizedModule
from ..names import inside
from ..transformers_private import run_on_local_tensors
from ..weight import QuantizedParameter

EXPERTS, OUTPUTS, INPUTS = range(3)  # the axes of a stack [E, N, K]
_MARKER = "_sharded"


def _cut_of_experts(name: str, module: QuantizedExperts) -> Cut | None:
    """Returns the cut of the down projection [E, H, I], if the other parameters are cut to match."""
    layout = module._layout
    first, down, *biases = (Cut.of(name, getattr(module, each)) for each in (*layout.weight_names, *layout.bias_names))
    if not (first or down):
        return None
    if first and down:
        axes = [each.axis and (3 - each.axis if layout.is_transposed else each.axis) for each in (first, down)]
        if axes == [EXPERTS, EXPERTS] and all(each and each.axis == EXPERTS for each in biases):
            return down
        pieces = 2 if layout.has_gate and layout.is_concatenated else 1
        if axes == [OUTPUTS, INPUTS] and first.pieces == pieces and not (biases or layout.has_post_norm):
            return down._replace(axis=INPUTS)
    raise UnsupportedError(f"tp_plan: quantized experts cannot be split as it asks for {name}; use expert parallelism")


def own_part_of_expert(cut: Cut | None, projections: dict[str, HostCodes]) -> dict[str, HostCodes]:
    """Returns a rank's inner features of one expert.

    Under act-order they are those of its groups of the down projection, which then needs no column order.
    """
    if cut is None or cut.axis == EXPERTS:
        return projections
    down, columns = projections["down"].columns(cut.span(), cut.step)
    rows = cut.indices() if columns is None else columns
    return {name: down if name == "down" else each.rows(rows) for name, each in projections.items()}


def own_part_of_weight(layout: Layout | None, name: str, whole: QuantizedParameter, cut: Cut) -> QuantizedParameter:
    """Cuts a linear layer's weight that has just been quantized, or one of experts along their inner features."""
    stored = whole._stored()
    if layout is None:
        with weight_bytes.in_torch_memory():
            return QuantizedParameter.taking([stored[0]._beside(cut.own_codes(stored[0]._host_codes()))], whole.dtype)

    def own(weight: QuantizedWeight) -> QuantizedWeight:
        codes = weight._host_codes()
        if name == "down_proj":
            return weight._beside(codes.columns(cut.span(), cut.step)[0])
        return weight._beside(codes.rows(cut._replace(size=codes.shape[0]).indices()))  # interleaved halves stay paired

    with weight_bytes.in_torch_memory():
        return parameter_taking(layout, name, [stacked(map(own, each), len(each)) for each in stored], whole.dtype)


class Sharding(NamedTuple):
    """How transformers has split a model whose weights are still to be loaded."""

    tensors: Mapping[str, Tensor]  # its parameters by name, without values
    cuts: Mapping[nn.Module, Cut]  # of the modules that are to be quantized

    @classmethod
    def of(cls, model: nn.Module, quantized: set[nn.Module], conv1ds: Collection[nn.Module] = ()) -> "Sharding":
        """Raises on every rank if a module cannot be cut. `conv1ds` are converted, but not yet marked as Conv1D."""
        cuts: dict[nn.Module, Cut] = {}
        for name, module in model.named_modules():
            if isinstance(module, Linear):
                run_on_local_tensors(module)
                cut = Cut.of(name, module.weight)
                if cut and (module._was_conv1d or module in conv1ds):
                    raise UnsupportedError(f"tp_plan: {name} is a Conv1D, which cannot be split; leave it out")
            else:
                cut = _cut_of_experts(name, module) if isinstance(module, QuantizedExperts) else None
            if cut and module in quantized:
                cut.check(name, cut.axis == (1 if isinstance(module, Linear) else INPUTS))
                cuts[module] = cut
        return cls(dict(model.named_parameters(remove_duplicate=False)), cuts)

    def adopt(self, name: str, module: DuckModule, order: Values | None = None) -> None:
        """Tells a module that the weights which it is about to get are this rank's part.

        `order` is the whole weight's column order, if it has one.
        """
        if (cut := self.cuts.get(module)) is None:
            return
        module._cut = cut
        if isinstance(module, QuantizedExperts):
            count, width, inner = module._shapes["down"]
            count, inner = (len(cut.span()), inner) if cut.axis == EXPERTS else (count, len(cut.span()))
            module._shapes = dict.fromkeys(module._shapes, (count, inner, width)) | {"down": (count, width, inner)}
            # transformers 5.17 adds up the ranks' results only if the module has a parameter that is a sharded DTensor.
            like: Any = self.tensors[inside(name, "down_proj")]
            own = torch.zeros(1, 1, 1, dtype=like.dtype, device=like.device_mesh.device_type)
            marker = type(like).from_local(own, like.device_mesh, like.placements, run_check=False)
            module._parameters[_MARKER] = nn.Parameter(marker, requires_grad=False)
            module.register_state_dict_post_hook(_hide_marker)
            module.register_load_state_dict_pre_hook(_supply_marker)
        elif order is not None and cut.axis:
            device = self.tensors[inside(name, "weight")].device_mesh.device_type  # type: ignore[attr-defined]
            module.register_buffer("_column_order", torch.tensor(order, device=device), persistent=False)
            module.register_forward_pre_hook(_in_column_order)


WHOLE = Sharding({}, {})


def _hide_marker(module: DuckModule, entries: dict[str, Tensor], prefix: str, *_: Any) -> None:
    del entries[prefix + _MARKER]


def _supply_marker(module: DuckModule, entries: dict[str, Tensor], prefix: str, *_: Any) -> None:
    entries[prefix + _MARKER] = module._parameters[_MARKER]


def _in_column_order(module: DuckModule, arguments: tuple[Tensor, ...]) -> tuple[Tensor]:
    """Under act-order a rank keeps whole groups, whose input features lie on all the ranks."""
    (x,), cut = arguments, module._cut
    if x.shape[-1] == cut.size:  # it is whole, and transformers is about to take this rank's range of it
        return (x.index_select(-1, module._column_order),)
    columns = module._column_order.chunk(cut.ranks)[cut.rank]
    return (collectives.picked(x, columns, True, [cut.step] * cut.ranks, cut.rank, cut.group_name),)


_in_column_order.exchanges_inputs = True  # type: ignore[attr-defined]


def _whole_layers(module: DuckModule, parts: list[dict[str, Any]]) -> Iterator[tuple[str, QuantizedWeight]]:
    """Joins the arrays of each rank's layers. Experts that were cut under act-order keep their reordered inner axis."""
    cut = module._cut
    for layer in module.layer_names():
        codes = [plain.codes_in(each[layer]) for each in parts]
        if isinstance(module, Linear):
            rows = np.concatenate([cut.indices(rank) for rank in range(cut.ranks)])
            columns = module._column_order.cpu().numpy() if hasattr(module, "_column_order") else None
            wholes = {layer: joined(codes, cut.axis, columns if cut.axis else rows)}
        elif cut.axis == INPUTS:
            wholes = {layer: joined(codes, int(layer.endswith("down_proj")))}
        else:
            index, projection = layer.split(".")
            wholes = {f"{cut.span(rank)[int(index)]}.{projection}": each for rank, each in enumerate(codes)}
        yield from ((name, QuantizedWeight._from_host(each, HOST, "torch")) for name, each in wholes.items())


def joined_state(model: nn.Module, own: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], list[str]]:
    """Replaces the shards in each rank's `state_dict` with whole layers, and returns those layers' names too.

    Every rank must call it, and only the first gets the whole layers.
    """
    entries, layers = dict(own), list[str]()
    for name, module in model.named_modules():
        if not isinstance(module, QuantizedModule) or (cut := module._cut) is None:
            continue
        if not module.is_quantized:
            raise UnsupportedError(f"{name} has become dense, and holds only this rank's part, so it cannot be saved")
        keys = {
            (layer, part): inside(name, module._key(layer, part))
            for layer in module.layer_names()
            for part in plain.NAMES
        }
        arrays: dict[str, dict[str, Values]] = {layer: {} for layer in module.layer_names()}
        for (layer, part), key in keys.items():
            if key in entries:
                arrays[layer][part] = to_host(key, entries.pop(key))
        parts: Any = [None] * cut.ranks if dist.get_rank() == 0 else None
        dist.gather_object(arrays, parts, 0, cut.group)
        for layer, weight in _whole_layers(module, parts) if parts else ():
            layers.append(full_name := inside(name, layer) if layer else name)
            entries |= {inside(full_name, part): each for part, each in state.plain_tensors(weight).items()}
    return entries, layers
