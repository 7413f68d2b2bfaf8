"""`generate`'s loop for greedy decoding and sampling, over a recorded step, and the choice of when it applies."""

import contextlib
import logging
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.generation import GenerateDecoderOnlyOutput, GenerationMode

from ..calls.torch_private import has_global_hooks, is_any_autocast_enabled, is_compiled, is_watched
from ..errors import UnsupportedError
from ..torch import transformers_private as private
from ..torch.hooks import has_user_hooks, is_split
from ..torch.layer_types import check_model
from . import attention, recording
from .sampling import Sampler, sampler_for
from .static_cache import why_unreadable
from .stepper import Stepper, cache_name_in

_log = logging.getLogger(__name__)
_why_no_graph: weakref.WeakKeyDictionary[nn.Module, str | None] = weakref.WeakKeyDictionary()  # in a model's last call


def release_graph(model: nn.Module) -> None:
    """Gives torch's allocator back the memory that graph decoding keeps for the temporary tensors of a model's step."""
    check_model(model)
    for module in model.modules():
        recording.pools.pop(module, None)


def _first_that_applies(causes: dict[str, Any]) -> str | None:
    return next((cause for cause, applies in causes.items() if applies), None)


def _lacks_nccl(modules: Sequence[nn.Module]) -> bool:
    """Whether the model is split, and its collectives pass through the CPU, where no graph can hold them."""
    return any(map(is_split, modules)) and "nccl" not in torch.distributed.get_backend()


def _why_model_is_unserved(modules: Sequence[Any]) -> str | None:
    model = modules[0]
    config = model.config.get_text_config(decoder=True)
    # While a PEFT model generates, the model inside it has the wrapper's method.
    adapter = getattr(getattr(model.prepare_inputs_for_generation, "__self__", None), "active_peft_config", None)
    causes = {
        "a model with an encoder": model.config.is_encoder_decoder,
        "a model in training mode": model.training,
        "a model with hooks, or on several devices": has_global_hooks() or any(map(has_user_hooks, modules)),
        "ranks that communicate without NCCL": model.device.type == "cuda" and _lacks_nccl(modules),
        "a model with compiled modules": any(map(is_compiled, modules)),
        "PEFT's prompt learning": getattr(adapter, "is_prompt_learning", False),
        "a model that transformers does not declare fit for a static cache": not private.suits_static_cache(model),
        'attention other than "sdpa" or "eager"': private.attention_name(config)
        not in ("sdpa", "eager", attention.NAME),
        "output_router_logits": getattr(config, "output_router_logits", False),
    }
    return _first_that_applies(causes)


def _why_unserved(
    modules: Sequence[Any], config: Any, kwargs: dict[str, Any], assistant: Any, synced_gpus: bool
) -> str | None:
    mode, mask = config.get_generation_mode(assistant), kwargs.get("attention_mask")
    causes = {
        mode.value.replace("_", " "): mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE),
        "an assistant's drafts": config.is_assistant,
        "synced_gpus": synced_gpus,
        "output_attentions or output_hidden_states": config.output_attentions or config.output_hidden_states,
        "output_router_logits": kwargs.get("output_router_logits"),
        "an attention mask that is not a matrix": mask is not None and getattr(mask, "ndim", 0) != 2,
        "autocast": is_any_autocast_enabled(),
        "a tracer or a dispatch mode": is_watched(),
    }
    cache = kwargs.get(cache_name_in(kwargs))
    return _first_that_applies(causes) or _why_model_is_unserved(modules) or why_unreadable(cache)


def _why_not_by_default(model: Any) -> str | None:
    causes = {
        "a model that was loaded with graph=False": not model.hf_quantizer.quantization_config.graph,
        "a model that is not on a GPU": model.device.type != "cuda",
    }
    return _first_that_applies(causes)


def describe(model: Any) -> str:
    """Says whether plain `generate` decodes a model from the plug-in under a CUDA graph, and why not."""
    with torch.no_grad():
        cause = _why_not_by_default(model) or _why_model_is_unserved(list(model.modules()))
    if cause:
        return f"generate decodes without a CUDA graph, which does not serve {cause}."
    if cause := _why_no_graph.get(model):
        return f"The last call of generate decoded without a CUDA graph, which does not serve {cause}."
    return "generate decodes under a CUDA graph."


def warm_up(model: Any) -> None:
    """Generates a few tokens, which recognises the attention modules and compiles the kernels of a step."""
    if _why_not_by_default(model):
        return
    tokens = torch.ones(1, 2, dtype=torch.long, device=model.device)
    options: dict[str, Any] = dict.fromkeys(("temperature", "top_k", "top_p", "min_p", "max_length"))
    options["do_sample"] = False
    options |= {"max_new_tokens": 2, "min_new_tokens": 2, "num_beams": 1, "eos_token_id": 0, "pad_token_id": 0}
    try:
        type(model).generate(model, tokens, attention_mask=tokens, custom_generate=graph_decode, **options)
    except Exception:  # some models cannot run under a graph, or cannot generate from text alone
        _log.debug("generating to warm up failed", exc_info=True)


def by_default(stock_loop: Callable[..., Any], is_ours: Callable[[Any], bool]) -> Callable[..., Any]:
    """Returns a loop that decodes the plug-in's models under a graph where it can, and otherwise is `stock_loop`."""

    def loop(
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **model_kwargs: Any,
    ) -> Any:
        given = input_ids, logits_processor, stopping_criteria, generation_config
        if is_ours(model):
            modules = list(model.modules())
            cause = _why_not_by_default(model) or _why_unserved(
                modules, generation_config, model_kwargs, None, synced_gpus
            )
            cause = cause or ("compile_config" if generation_config.compile_config else None)
            if not cause:
                return _generate(modules, *given, streamer, model_kwargs, is_required=False)
            _note(model, cause)
        return stock_loop(model, *given, synced_gpus, streamer, **model_kwargs)

    return loop


def _note(model: nn.Module, cause: str | None) -> None:
    if cause and cause != _why_no_graph.get(model):
        _log.info("generate decodes without a CUDA graph, which does not serve %s", cause)
    _why_no_graph[model] = cause


def graph_decode(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **model_kwargs: Any,
) -> Any:
    """Pass it to `generate` as `custom_generate` to decode any model under a CUDA graph, or raise if that cannot be.

    A model that was loaded with a `PycublasltConfig` does not need it. Each call records the model anew, so it follows
    any change to the model. With `generate`'s `compile_config`, the step is compiled before it is recorded.

    Example:
        tokens = model.generate(**inputs, max_new_tokens=200, custom_generate=graph_decode)
    """
    assistant, modules = model_kwargs.pop("assistant_model", None), list(model.modules())
    for name in ("tokenizer", "assistant_tokenizer"):  # `generate` has made its use of them
        model_kwargs.pop(name, None)
    if cause := _why_unserved(modules, generation_config, model_kwargs, assistant, synced_gpus):
        if streamer is not None:
            streamer.end()
        raise UnsupportedError(f"graph_decode does not serve {cause}; leave out custom_generate")
    given = input_ids, logits_processor, stopping_criteria, generation_config
    return _generate(modules, *given, streamer, model_kwargs, is_required=True)


def _runs_user_code(callback: object) -> bool:
    """Whether a streamer, logits processor or stopping criterion runs code from outside transformers.

    Such code may change the model between two steps. transformers' own classes can hold a function of the user's.
    """
    if isinstance(callback, list):  # a list of processors or criteria, which can be nested
        return any(map(_runs_user_code, callback))
    parts = [callback, *filter(callable, getattr(callback, "__dict__", {}).values())]
    return not all(type(part).__module__.startswith("transformers.") for part in parts)


def _generate(
    modules: Sequence[Any],
    input_ids: Tensor,
    processors: Any,
    criteria: Any,
    config: Any,
    streamer: Any,
    model_kwargs: dict[str, Any],
    is_required: bool,
) -> Any:
    model = modules[0]
    with contextlib.ExitStack() as afterwards:
        if streamer is not None:
            afterwards.callback(streamer.end)  # also after an error, or its reader would wait for ever
        if (device := model.device).type == "cuda":  # this thread's next graph uses the same memory, on any stream
            afterwards.callback(torch.cuda.current_stream(device).synchronize)
        afterwards.enter_context(attention.selected(model))
        may_change = _runs_user_code([*processors, *criteria, *([] if streamer is None else [streamer])])
        sampler = sampler_for(input_ids, processors, criteria, config)
        stepper = Stepper(modules, input_ids, config, model_kwargs, may_change, is_required)
        sequences = _decode(stepper, sampler, input_ids, streamer)
        stepper.finish(sequences)
    _note(model, stepper.why_no_graph)
    if not config.return_dict_in_generate:
        return sequences
    return GenerateDecoderOnlyOutput(sequences=sequences, **sampler.kept, **{stepper.cache_name: stepper.callers_cache})


def _fetching(state: Tensor) -> Callable[[], tuple[Tensor, bool]]:
    """Starts the copy of a sampler's state to the CPU.

    The result waits for that copy alone, and returns the tokens and whether all sequences have ended.
    """
    on_host = state.to("cpu", non_blocking=state.is_cuda, copy=True)
    copied = torch.cuda.current_stream(state.device).record_event() if state.is_cuda else None

    def wait() -> tuple[Tensor, bool]:
        if copied:
            copied.synchronize()
        if -1 in (unfinished := on_host[1].tolist()):
            raise RuntimeError("no token can be sampled, since the logits hold NaN or infinity, or allow no token")
        return on_host[0].clone(), not any(unfinished)

    return wait


def _decode(stepper: Stepper, sampler: Sampler, sequences: Tensor, streamer: Any) -> Tensor:
    """Launches each step before the CPU learns of the token before it, so the GPU does not wait for the CPU.

    A streamer gets the first token before the step is recorded. A custom one gets every token before the next step,
    which must see what it changes.
    """
    waits, is_custom = streamer is not None, streamer is not None and _runs_user_code(streamer)
    while True:
        sequences = sampler.extended(sequences, stepper.logits())
        fetched = _fetching(sampler.state)
        if runs_ahead := not waits and stepper.can_run_ahead(sequences):
            stepper.advance(sequences)
        (tokens, has_ended), waits = fetched(), is_custom
        if streamer is not None:
            streamer.put(tokens)
        if has_ended:
            return sequences
        if not runs_ahead:
            stepper.advance(sequences)
