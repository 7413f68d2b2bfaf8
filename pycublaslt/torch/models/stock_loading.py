"""What transformers makes of a checkpoint's tensors, found on a model without weights by transformers' own rules."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import nn

from ...checkpoints import exporting
from ...checkpoints.loading import CheckpointIndex
from ...checkpoints.selection import EXPERT_LAYER
from ...errors import CheckpointError, UnsupportedError
from ..annotations import DuckModule
from ..experts.gates import layout_of
from ..experts.layout import Layout, has_stacked_experts
from ..transformers_private import mark_initialized, match_names, replace_modules_for
from .experts import projection_named
from .pretrained import empty_model
from .selection import Selection, heads_of


def _targets(model: nn.Module, layers: Iterable[str]) -> tuple[dict[str, str], dict[str, str]]:
    """Returns the modules that stored layers go to: as their weight, and as a part of what is split or joined."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    renamed, conversions = match_names(model, [f"{layer}.weight" for layer in layers], parameters)
    sources = [(source, name) for name, conversion in conversions.items() for source, _ in conversion.sources]
    whole = {source.removesuffix(".weight"): name.rpartition(".")[0] for name, source in renamed.items()}
    return whole, {source.removesuffix(".weight"): name.rpartition(".")[0] for source, name in sources}


def layers_by_role(contents: CheckpointIndex) -> tuple[set[str], set[str]]:
    """Returns the stored layers that `convert` would leave dense in their model, and the heads among them."""
    model = empty_model(contents.config)
    whole, parts = _targets(model, contents.layers)
    selection = Selection(model, (), quantizes=True)
    quantized, heads = {*selection.quantized, *selection.experts}, heads_of(model)
    modules = {layer: model.get_submodule(name) for layer, name in (whole | parts).items()}
    # A layer that transformers splits or joins on loading cannot stay quantized, unless it is an expert.
    dense = {layer for layer in parts if modules[layer] not in selection.experts}
    dense |= {layer for layer, module in modules.items() if module not in quantized}
    return dense, {layer for layer in whole if modules[layer] in heads}


def places_of(model: nn.Module, layers: Collection[str], stacks: Mapping[str, str]) -> dict[str, tuple[str, str]]:
    """Returns the module that each stored layer goes to, and its name among that module's layers.

    `stacks` has the stored tensor of each layer that is one expert's slice of it.
    """
    whole, parts = _targets(model, [layer for layer in layers if layer not in stacks])
    renamed = match_names(model, set(stacks.values()), dict(model.named_parameters(remove_duplicate=False)))[0]
    owners = {source: name.rpartition(".")[0] for name, source in renamed.items()}
    experts = parts | {layer: owners[stack] for layer, stack in stacks.items()}
    matches = filter(None, map(EXPERT_LAYER.fullmatch, experts))
    places = {each[0]: (experts[each[0]], f"{each[2]}.{projection_named(each[3])}_proj") for each in matches}
    return places | {layer: (owner, "") for layer, owner in whole.items()}


def stack_layouts(contents: CheckpointIndex, stored: Collection[str]) -> dict[str, Layout]:
    """Returns the layouts of those tensors that hold all the experts of a module which can be quantized."""
    model, layouts = empty_model(contents.config), {}
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name, source in match_names(model, stored, parameters)[0].items():
        module, _, part = name.rpartition(".")
        layout, fits = layout_of(model.get_submodule(module)), contents.stored[source].shape == parameters[name].shape
        if layout and fits and part in layout.weight_names and source.endswith(f".{part}"):
            layouts[source] = layout
    return layouts


def loading_of(config: Mapping[str, Any], layers: Mapping[str, bool], others: Collection[str]) -> exporting.Loading:
    """Returns how transformers would load an export, and raises if it would leave a weight random or fail."""
    try:
        model = empty_model(exporting.settings_of(config))
    except CheckpointError:  # transformers does not know the model, so it cannot load it wrongly
        return exporting.Loading()
    replace_modules_for(model, exporting.METHOD)
    whole, parts = _targets(model, layers)
    quantized = [layer for layer, is_quantized in layers.items() if is_quantized]
    for layer in quantized:
        if layer in parts and not has_stacked_experts(model.get_submodule(parts[layer])):
            raise exporting.refusal(layer, "transformers splits or joins it on loading, so it must stay dense; skip it")
        if layer in whole and not isinstance(model.get_submodule(whole[layer]), nn.Linear):
            raise exporting.refusal(layer, "its module is not a linear layer, so it must stay dense; skip it")
    _check_complete(model, [*others, *(f"{layer}.weight" for layer in layers)])
    return exporting.Loading(whole, _reads_weights(model, [whole[layer] for layer in quantized if layer in whole]))


def _check_complete(model: DuckModule, stored: Collection[str]) -> None:
    """Raises if a linear layer of the model finds no weight, while a stored tensor finds no place."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    renamed, conversions = match_names(model, stored, parameters)
    placed = {*renamed.values(), *(source for each in conversions.values() for source, _ in each.sources)}
    strays = {name for name in stored if name not in placed and name.endswith((".weight", "_proj"))}
    tied = model.all_tied_weights_keys
    for name, module in model.named_modules() if strays else ():
        found = f"{name}.weight" in renamed or f"{name}.weight" in tied or f"{name}.weight" in tied.values()
        # A conversion is listed under the first of its results, which are layers of one module.
        converted = any(each.startswith(name.rpartition(".")[0]) for each in conversions)
        if isinstance(module, nn.Linear) and not found and not converted:
            raise UnsupportedError(
                f"this model cannot be saved as {exporting.METHOD}: transformers has no place for {min(strays)}, and "
                f"would leave {name} random; save it in pycublaslt's own format"
            )


def _reads_weights(model: DuckModule, quantized: Iterable[str]) -> bool:
    """Whether the model's initialisation reads the `weight` of these modules, which a compressed one does not have."""
    for name in quantized:
        model.get_submodule(name)._parameters.pop("weight", None)
    for module in model.modules():
        mark_initialized(module, False)
    try:
        model.to("meta").initialize_weights()
    except AttributeError:
        return True
    return False
