"""What transformers does to a model as it loads it, asked of transformers itself. Other models have no such rules."""

import copy
import importlib
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .annotations import DuckModule


def is_transformers_model(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ()))


def kept_names(model: DuckModule, dtype: torch.dtype, names: Iterable[str]) -> set[str]:
    """Returns the names of the tensors that a model keeps in float32 when the rest are in `dtype`."""
    if not is_transformers_model(model) or not (plan := model._get_dtype_plan(dtype)):
        return set()
    from transformers.core_model_loading import build_glob_alternation

    return set(filter(build_glob_alternation(list(plan))[0].search, names))


def kept_in_float32(model: nn.Module) -> Iterator[nn.Module]:
    """Yields the modules whose weight a transformers model keeps in float32 among FP16 ones."""
    for inner in filter(is_transformers_model, model.modules()):
        modules = {f"{name}.weight": module for name, module in inner.named_modules()}
        yield from (modules[name] for name in kept_names(inner, torch.float16, modules))


def output_heads(model: DuckModule) -> Iterator[nn.Module]:
    """Yields the output heads of the transformers models inside this one.

    A head is the output embeddings. If those are not a layer, it is the last linear layer of a model that generates,
    or in a classifier the last one outside the base model.
    """
    for inner in filter(is_transformers_model, model.modules()):
        embeddings = inner.get_output_embeddings()
        if isinstance(embeddings, nn.Module) and not isinstance(embeddings, nn.Embedding):
            yield embeddings
        else:
            body = set() if inner.can_generate() else set(inner.base_model.modules())
            yield from [each for each in inner.modules() if isinstance(each, nn.Linear) and each not in body][-1:]


def declared_ties(model: nn.Module) -> Iterator[nn.Module]:
    """Yields the modules whose weight a transformers model declares as tied. While it loads, they are not tied yet."""
    for inner in filter(is_transformers_model, model.modules()):
        names = {name for pair in getattr(inner, "all_tied_weights_keys", {}).items() for name in pair}
        yield from (each for name, each in inner.named_modules(remove_duplicate=False) if f"{name}.weight" in names)


def prepare_saving() -> None:
    """Lets `save_pretrained` write pycublaslt's format for any transformers model that has a quantized weight."""
    if "transformers.modeling_utils" in sys.modules:
        importlib.import_module(f"{__package__}.models.transformers_saving")


class Conversion(NamedTuple):
    """Stored tensors that are split, joined or permuted on their way into the model."""

    converter: Any
    sources: list[tuple[str, str]]  # each one's name, and the converter's pattern that it matches

    def run(self, model: nn.Module, target: str, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """Converts the stored tensors, and returns the results by the model's names, of which `target` is the first."""
        converter = copy.deepcopy(self.converter)
        for source, pattern in self.sources:
            converter.add_tensor(target, source, pattern, lambda source=source: read(source))
        results = converter.convert(target, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}


def match_names(
    model: nn.Module, stored: Iterable[str], wanted: Collection[str]
) -> tuple[dict[str, str], dict[str, Conversion]]:
    """Returns, by the model's names, the stored tensors that only change their name, and those that need
    a conversion.
    """
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    table, known, prefix = get_model_conversion_mapping(model), dict.fromkeys(wanted, True), model.base_model_prefix
    renamings = [entry for entry in table if isinstance(entry, loading.WeightRenaming)]
    converters = [entry for entry in table if isinstance(entry, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    renamed: dict[str, str] = {}
    conversions: dict[str, Conversion] = {}
    for source in sorted(stored, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(source, renamings, converters, prefix, known)
        if name not in known and source in known:
            name, pattern = source, None
        if name in known and pattern is None:
            renamed.setdefault(name, source)
        elif name in known:
            conversions.setdefault(name, Conversion(by_pattern[pattern], [])).sources.append((source, pattern))
    return renamed, conversions


def published_names(model: nn.Module, names: Iterable[str]) -> dict[str, str]:
    """Returns the names under which `save_pretrained` would store these tensors."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    table = get_model_conversion_mapping(model, add_legacy=False)
    backwards = [entry.reverse_transform() for entry in table[::-1] if isinstance(entry, loading.WeightRenaming)]
    return {name: loading.rename_source_key(name, backwards, [])[0] for name in names}


def initialise(model: DuckModule, slots: Iterable[tuple[DuckModule, str]]) -> None:
    """Gives these parameters, which the model declares need not be stored, the values that it computes for them."""
    for tensor in (*model.parameters(), *model.buffers()):
        tensor._is_hf_initialized = True
    for module, part in slots:
        module._is_hf_initialized = getattr(module, part)._is_hf_initialized = False
    model.initialize_weights()
