"""`graph_decode`: `generate`'s loop for greedy decoding and sampling, over a captured step."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache
from transformers.generation import GenerateDecoderOnlyOutput, GenerationMode

from ..calls.torch_private import has_global_hooks, is_any_autocast_enabled
from ..errors import UnsupportedError
from ..runtime import scratch
from ..torch import transformers_private as private
from ..torch.hooks import has_hooks
from ..torch.layer_types import check_model
from ..views import round_up
from . import attention, recording
from .decode_graph import DecodeGraph
from .static_cache import StepCache, check_readable

_GRANULE = 256  # positions. A cache is a multiple of it
_LEAST_GROWTH = 1024  # attention reads the whole cache, so a long answer starts with a part of what it may need


def release_graph(model: nn.Module) -> None:
    """Gives torch's allocator back the memory that `graph_decode` keeps for the temporary tensors of a model's step."""
    check_model(model)
    for module in model.modules():
        recording.pools.pop(module, None)


def _why_unserved(modules: Sequence[Any], config: Any, assistant_model: Any, synced_gpus: bool) -> str | None:
    model = modules[0]
    mode = config.get_generation_mode(assistant_model)
    attention_name = private.attention_name(model.config.get_text_config(decoder=True))
    # While a PEFT model generates, the model inside it has the wrapper's method.
    adapter = getattr(getattr(model.prepare_inputs_for_generation, "__self__", None), "active_peft_config", None)
    causes = {
        mode.value.replace("_", " "): mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE),
        "a model with an encoder": model.config.is_encoder_decoder,
        "synced_gpus": synced_gpus,
        "output_attentions or output_hidden_states": config.output_attentions or config.output_hidden_states,
        "a model in training mode": model.training,
        "autocast": is_any_autocast_enabled(),
        "a model with hooks, or on several devices": has_global_hooks() or any(map(has_hooks, modules)),
        "PEFT's prompt learning": getattr(adapter, "is_prompt_learning", False),
        "a model that transformers does not declare fit for a static cache": not private.suits_static_cache(model),
        'attention other than "sdpa" or "eager"': attention_name not in ("sdpa", "eager", attention.NAME),
    }
    return next((cause for cause, applies in causes.items() if applies), None)


class _Stepper:
    """Gives the logits after each token. The prompt goes through the model as in `generate`, and into its cache."""

    def __init__(
        self, modules: Sequence[Any], input_ids: Tensor, config: Any, model_kwargs: dict[str, Any], may_change: bool
    ) -> None:
        self._model, self._modules, self._kwargs, self._may_change = modules[0], modules, model_kwargs, may_change
        self.cache_name = next((name for name, value in model_kwargs.items() if isinstance(value, Cache)), "")
        check_readable(cache := model_kwargs.get(self.cache_name))
        self._keeps_cache = config.return_dict_in_generate or private.is_callers_cache(cache)
        self._compile_config = None if config.disable_compile else config.compile_config
        text_config = self._model.config.get_text_config(decoder=True)
        self._positions = getattr(text_config, "max_position_embeddings", None) or math.inf
        self._rope_switch = getattr(text_config, "original_max_position_embeddings", None)
        scratch.drop_dead_captures()  # freeing the last graph's workspace waits for the GPU, which is idle now
        self._outputs = private.prefill(self._model, input_ids, config, model_kwargs)
        self._start_from(self._outputs.get(self.cache_name, cache))
        self._unseen = self._length - input_ids.shape[1]  # positions of the cache that are not among the tokens
        self._most = self._unseen + config.max_length
        if model_kwargs.get("attention_mask") is None:  # so that the step's mask is always made outside the graph
            model_kwargs["attention_mask"] = input_ids.new_ones(len(input_ids), self._length)

    def _start_from(self, cache: Cache) -> None:
        self.callers_cache = cache
        self._prompt_length = self._length = int(cache.get_seq_length())
        self._step: DecodeGraph | None = None

    def logits(self) -> Tensor:
        return self._outputs.logits[:, -1]

    def can_run_ahead(self, input_ids: Tensor) -> bool:
        """Whether the next step is harmless if `generate` would have stopped before it."""
        return self._length < min(self._most - 1, self._positions) and input_ids.shape[1] - 1 != self._rope_switch

    def advance(self, input_ids: Tensor) -> None:
        model = self._model
        if self._step is None or self._length == self._step.cache.capacity:
            self._step = self._step_with_room()
        cache = self._step.cache
        cache.past.fill_(self._length)
        cache.start_step()
        self._kwargs = private.kwargs_for_next_step(model, self._outputs, self._kwargs)
        self._kwargs[self.cache_name] = cache
        inputs = model.prepare_inputs_for_generation(input_ids, next_sequence_length=1, **self._kwargs)
        if inputs.get(self.cache_name) is cache:
            self._outputs = self._step.run(inputs)
            self._length += 1
        else:  # Phi-3 starts a new cache where its rotary embedding changes
            self._outputs = model(**inputs, return_dict=True)
            self._start_from(self._outputs[self.cache_name])

    def _step_with_room(self) -> DecodeGraph:
        source = self._step.cache if self._step else self.callers_cache
        wanted = max(self._length + 1, min(self._most, self._length + max(_LEAST_GROWTH, self._length // 2)))
        # Attention plans anew for each capacity, so there are only four for each doubling.
        capacity = round_up(wanted, max(_GRANULE, 1 << wanted.bit_length() >> 3))
        cache = StepCache(source, capacity, self._length)
        if not self._keeps_cache:
            for layer in self.callers_cache.layers:
                layer.keys = layer.values = None
        return DecodeGraph(self._modules, cache, self._compile_config, self._may_change)

    def finish(self, sequences: Tensor) -> None:
        """Fills the caller's cache with all tokens except the last, as `generate` leaves it."""
        end = min(self._length, self._unseen + sequences.shape[1] - 1)
        if self._step and self._keeps_cache and end > self._prompt_length:
            self._step.cache.append_to(self.callers_cache, self._prompt_length, end)


def _fetching(tokens: Tensor, unfinished: Tensor) -> Callable[[], tuple[Tensor, bool]]:
    """Starts their copy to the CPU. The result waits for that alone, and tells whether all sequences have ended."""
    on_host = torch.stack([tokens, unfinished.to(tokens.dtype)]).to("cpu", non_blocking=tokens.is_cuda)
    copied = torch.cuda.current_stream(tokens.device).record_event() if tokens.is_cuda else None

    def wait() -> tuple[Tensor, bool]:
        if copied:
            copied.synchronize()
        return on_host[0].clone(), not on_host[1].any()

    return wait


def _runs_user_code(callback: object) -> bool:
    """Whether a streamer, logits processor or stopping criterion runs code from outside transformers.

    Such code may change the model between two steps. transformers' own classes can hold a function of the user's.
    """
    if isinstance(callback, list):  # a list of processors or criteria, which can be nested
        return any(map(_runs_user_code, callback))
    parts = [callback, *filter(callable, getattr(callback, "__dict__", {}).values())]
    return not all(type(part).__module__.startswith("transformers.") for part in parts)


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
    """Pass it to `generate` as `custom_generate`. Each new token then takes one launch of a CUDA graph.

    Each call records the model anew, so it follows any change to the model. With `generate`'s `compile_config`, the
    step is compiled before it is recorded.

    Example:
        tokens = model.generate(**inputs, max_new_tokens=200, custom_generate=graph_decode)
    """
    config, assistant = generation_config, model_kwargs.pop("assistant_model", None)
    for name in ("tokenizer", "assistant_tokenizer"):  # `generate` has made its use of them
        model_kwargs.pop(name, None)
    with contextlib.ExitStack() as afterwards:
        if streamer is not None:
            afterwards.callback(streamer.end)  # also after an error, or its reader would wait for ever
        modules = list(model.modules())
        if cause := _why_unserved(modules, config, assistant, synced_gpus):
            raise UnsupportedError(f"graph_decode does not serve {cause}; leave out custom_generate")
        if model.device.type == "cuda":  # this thread's next graph uses the same memory, maybe on another stream
            afterwards.callback(torch.cuda.current_stream(model.device).synchronize)
        afterwards.enter_context(attention.selected(model))
        may_change = _runs_user_code([*logits_processor, *stopping_criteria, *([] if streamer is None else [streamer])])
        stepper = _Stepper(modules, input_ids, config, model_kwargs, may_change)
        sequences, kept = _decode(stepper, input_ids, logits_processor, stopping_criteria, config, streamer)
        stepper.finish(sequences)
    if not config.return_dict_in_generate:
        return sequences
    return GenerateDecoderOnlyOutput(sequences=sequences, **kept, **{stepper.cache_name: stepper.callers_cache})


def _decode(
    stepper: _Stepper, sequences: Tensor, processor: Any, criteria: Any, config: Any, streamer: Any
) -> tuple[Tensor, dict[str, tuple[Tensor, ...]]]:
    """Returns the sequences, and each step's scores and logits where the config asks for them."""
    asked = {"scores": config.output_scores, "logits": config.output_logits} if config.return_dict_in_generate else {}
    kept: dict[str, tuple[Tensor, ...]] = {name: () for name, wanted in asked.items() if wanted}
    unfinished = torch.ones(len(sequences), dtype=torch.bool, device=sequences.device)
    pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    padding = private.padding_token(config).to(sequences.device) if pads else None
    waits_for_streamer = streamer is not None and _runs_user_code(streamer)  # the next step must see what it changes
    while True:
        logits = stepper.logits().to(sequences.device, torch.float32, copy=True)
        scores = processor(sequences, logits)
        kept = {name: (*earlier, scores if name == "scores" else logits) for name, earlier in kept.items()}
        tokens = torch.multinomial(scores.softmax(-1), 1)[:, 0] if config.do_sample else scores.argmax(-1)
        tokens = tokens if padding is None else torch.where(unfinished, tokens, padding)
        sequences = torch.cat([sequences, tokens[:, None]], -1)
        unfinished = unfinished & ~criteria(sequences, kept.get("scores"))
        fetched = _fetching(tokens, unfinished)
        # The next step is launched before the CPU learns of this token. The first is recorded while the prompt runs.
        runs_ahead = not waits_for_streamer and stepper.can_run_ahead(sequences)
        if runs_ahead:
            stepper.advance(sequences)
        on_host, has_ended = fetched()
        if streamer is not None:
            streamer.put(on_host)
        if has_ended:
            return sequences, kept
        if not runs_ahead:
            stepper.advance(sequences)
