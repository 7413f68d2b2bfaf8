"""Every private name of transformers that pycublaslt uses. Check this file against each new transformers release.

It imports transformers only once a function needs it, since `pycublaslt.torch` also serves models without it.
"""

import contextlib
import copy
import functools
import importlib
import inspect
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
    """Returns the stored tensors that are only renamed, and those that need a conversion, by the model's names."""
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


def mark_initialized(item: Any, initialized: bool = True) -> None:
    """Tells transformers whether to leave a tensor or a module alone when it initialises a model."""
    item._is_hf_initialized = initialized


def ignored_keys(model: nn.Module, kind: str) -> Collection[str]:
    """Returns the patterns of the keys that may be "missing" from a checkpoint, or "unexpected" in it."""
    return getattr(model, f"_keys_to_ignore_on_load_{kind}", None) or ()


def ignore_unexpected_keys(model: DuckModule, patterns: Collection[str]) -> None:
    model._keys_to_ignore_on_load_unexpected = set(patterns)


def constructor_of(kind: Any) -> Callable[..., nn.Module]:
    """Returns the function that makes a model of a class, or of an Auto class, from a config."""
    return getattr(kind, "from_config", None) or kind._from_config


def generation_config_from_model(folder: Any) -> Any:
    """Reads the generation settings from a folder's config.json, as transformers does if there are no others."""
    from transformers import GenerationConfig

    return GenerationConfig.from_pretrained(folder, config_file_name="config.json", _from_model_config=True)


def sibling_architecture(name: str, model_type: str) -> str | None:
    """Returns the name of the class that serves the same task as the named one, for another type of model."""
    from transformers.models.auto import modeling_auto

    tables = [table for key, table in vars(modeling_auto).items() if key.endswith("_MAPPING_NAMES")]
    found = [table.get(model_type) for table in tables if name in table.values()]
    return next((each for each in found if isinstance(each, str)), None)


def replace_modules_for(model: nn.Module, method: str) -> None:
    """Gives a model the modules that transformers puts in for a format, such as Llama 4's separate experts."""
    from transformers.quantizers import HfQuantizer
    from transformers.utils.quantization_config import QuantizationConfigMixin, QuantizationMethod

    class Replacing:
        quantization_config = QuantizationConfigMixin(QuantizationMethod(method))

    HfQuantizer._convert_model_for_quantization(Replacing, model)


def has_own_adapter(model: nn.Module) -> bool:
    """Whether the model's own `load_adapter` has given it an adapter, which is then all that it saves."""
    return getattr(model, "_hf_peft_config_loaded", False)


def save_under_current_names(model: DuckModule) -> None:
    """Stops `save_pretrained` from giving tensors the names that they were loaded from, or splitting them again."""
    model._weight_conversions = []


def is_idle_hook(hook: Any) -> bool:
    """Whether a hook is one that transformers leaves behind, and has no effect now.

    One kind records hidden states. The others only prepare for gradients: those of the embeddings under gradient
    checkpointing, and those of a parameter that every rank has whole.
    """
    for_gradients = "PreTrainedModel.enable_input_require_grads.", "ReplicatedWithGradAllReduce.install_forward."
    if getattr(hook, "__qualname__", "").startswith(for_gradients):
        return not torch.is_grad_enabled()
    recorders = "transformers.utils.output_capturing"
    return getattr(hook, "__module__", None) == recorders and not sys.modules[recorders]._active_collector.get()


def conversion_base() -> Any:
    """Returns the class of the operations that transformers applies to tensors as it loads them."""
    return importlib.import_module("transformers.core_model_loading").ConversionOps


def wrap_generation(name: str, wrapper: Callable[[Any], Any]) -> None:
    """Replaces one of the methods by which every model generates with `wrapper(method)`."""
    from transformers import GenerationMixin

    attribute = {"generate": "generate", "loop": "_sample", "loop arguments": "_extract_generation_mode_kwargs"}[name]
    method = getattr(GenerationMixin, attribute)
    setattr(GenerationMixin, attribute, functools.wraps(method)(wrapper(method)))


def is_attention_registry(item: object) -> bool:
    return type(item) is getattr(sys.modules.get("transformers.modeling_utils"), "AttentionInterface", None)


def stock_sdpa() -> Callable[..., Any]:
    return importlib.import_module("transformers.integrations.sdpa_attention").sdpa_attention_forward


def attention_name(config: Any) -> str | None:
    return config._attn_implementation


def set_attention_name(config: Any, name: str) -> None:
    """Names the attention function of one config, and not of its sub-configs."""
    config._attn_implementation_internal = name


def suits_static_cache(model: DuckModule) -> bool:
    return model._can_compile_fullgraph


def is_callers_cache(cache: Any) -> bool:
    return getattr(cache, "_is_user_defined", False)


def padding_token(generation_config: Any) -> Tensor:
    return generation_config._pad_token_tensor


def prefill(model: DuckModule, input_ids: Tensor, generation_config: Any, model_kwargs: dict[str, Any]) -> Any:
    """Runs the prompt as `generate` does, and returns the model's outputs."""
    return model._prefill(input_ids, generation_config, model_kwargs)


def has_stock_inputs(model: DuckModule) -> bool:
    """Whether a model leaves it to `GenerationMixin` to make each step's inputs from those of the step before."""
    from transformers import GenerationMixin

    names = "prepare_inputs_for_generation", "_update_model_kwargs_for_generation"
    return all(getattr(getattr(model, name), "__func__", None) is getattr(GenerationMixin, name) for name in names)


def kwargs_for_next_step(model: DuckModule, outputs: Any, model_kwargs: dict[str, Any]) -> dict[str, Any]:
    return model._update_model_kwargs_for_generation(outputs, model_kwargs)


def experts_for_decoding(model: DuckModule) -> contextlib.AbstractContextManager[Any]:
    """Gives dense experts the implementation that `generate` decodes with, which never waits for the GPU."""
    return getattr(model, "_optimize_model_for_decode", contextlib.nullcontext)()


def run_on_local_tensors(layer: Any) -> None:
    """Makes the wrappers of tensor parallelism give a layer plain tensors, also when it computes gradients."""
    layer._hf_quantized_needs_local_tp = True


def _held_by_wrapper(module: nn.Module) -> dict[str, Any]:
    """Returns the variables of the function that a parallel style has put in place of `forward`, if it has."""
    wrapper: Any = module.forward
    if not str(getattr(wrapper, "__module__", "")).startswith("transformers.distributed."):
        return {}
    return dict(zip(wrapper.__code__.co_freevars, (cell.cell_contents for cell in wrapper.__closure__ or ())))


def is_parallel_wrapper(module: nn.Module) -> bool:
    """Whether `forward` is a parallel style's, around this module's own. A copy of a model has the original's."""
    held = _held_by_wrapper(module)
    own = type(module).forward.__get__(module)
    return held.get("module") is module and held.get("original_forward", own) == own


def keeps_shard_local(layer: nn.Module) -> bool:
    """Whether a layer's parallel style takes the whole input, and returns this rank's output features as they are."""
    style: Any = _held_by_wrapper(layer).get("self")
    if (kind := type(style).__name__) == "ColwiseParallel":
        return style.use_local_output and style.input_layouts.is_replicate() and style.output_layouts.is_shard(-1)
    return kind == "PackedColwiseParallel" and style.use_local_output


def has_causal_loss(model: DuckModule) -> bool:
    """Whether a model's own forward pass calls transformers' loss for causal language models."""
    if not is_transformers_model(model) or "_loss_function" in vars(model):
        return False
    losses = importlib.import_module("transformers.loss.loss_utils")
    code = getattr(inspect.unwrap(type(model).forward), "__code__", None)
    is_causal = (
        losses.LOSS_MAPPING.get(getattr(model, "loss_type", None), losses.ForCausalLMLoss) is losses.ForCausalLMLoss
    )
    return is_causal and code is not None and "loss_function" in code.co_names


@contextlib.contextmanager
def replacing_loss(model: DuckModule, wrapper: Callable[..., Tensor]) -> Iterator[None]:
    """Gives a model another loss function for a while, which takes the model's own as its first argument."""
    model._loss_function = functools.partial(wrapper, model.loss_function)
    try:
        yield
    finally:
        model.__dict__.pop("_loss_function", None)
