"""`graph_decode`: `generate`'s loop for greedy decoding and sampling, over a captured step."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache
from transformers.generation import GenerateDecoderOnlyOutput, GenerationMode

from ..errors import UnsupportedError
from ..torch.hooks import has_hooks
from ..torch.kinds import check_model
from ..views import round_up
from .static_cache import StepCache, check_readable, layout_of
from .step import Step, fingerprint

_GRANULE = 256  # positions. A cache is a multiple of it
_LEAST_GROWTH = 1024  # attention reads the whole cache, so a long answer starts with a part of what it may need

# Each model's last one. A call takes it out meanwhile, so that another thread's makes its own.
_steps: weakref.WeakKeyDictionary[nn.Module, Step] = weakref.WeakKeyDictionary()


def release_graph(model: nn.Module) -> None:
    """Frees the graph and the cache that `graph_decode` keeps for a model's next call."""
    check_model(model)
    for module in model.modules():
        _steps.pop(module, None)


def _why_unserved(model: Any, config: Any, assistant_model: Any, synced_gpus: bool) -> str | None:
    mode = config.get_generation_mode(assistant_model)
    attention_name = model.config.get_text_config(decoder=True)._attn_implementation
    causes = {
        mode.value.replace("_", " "): mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE),
        "a model with an encoder": model.config.is_encoder_decoder,
        "synced_gpus": synced_gpus,
        "output_attentions or output_hidden_states": config.output_attentions or config.output_hidden_states,
        "a model in training mode": model.training,
        "autocast": torch._C._is_any_autocast_enabled(),
        "a model with hooks, or on several devices": any(map(has_hooks, model.modules())),
        "a model that transformers does not declare fit for a static cache": not model._can_compile_fullgraph,
        'attention other than "sdpa" or "eager"': attention_name not in ("sdpa", "eager"),
    }
    return next((cause for cause, applies in causes.items() if applies), None)


class _Stepper:
    """Gives the logits after each token. The prompt goes through the model as in `generate`, and into its cache."""

    def __init__(self, model: Any, input_ids: Tensor, config: Any, model_kwargs: dict[str, Any]) -> None:
        self._model, self._kwargs = model, model_kwargs
        self.cache_name = next((name for name, value in model_kwargs.items() if isinstance(value, Cache)), "")
        check_readable(model_kwargs.get(self.cache_name))
        self.callers_cache = model_kwargs[self.cache_name]
        self._keeps_cache = config.return_dict_in_generate or getattr(self.callers_cache, "_is_user_defined", False)
        self._compile_config = None if config.disable_compile else config.compile_config
        self._step: Step | None = None
        self._outputs = model._prefill(input_ids, config, model_kwargs)
        self._prompt_length = self._length = int(self.callers_cache.get_seq_length())
        self._most = self._length + config.max_length - input_ids.shape[1]
        if model_kwargs.get("attention_mask") is None:  # so that the step's mask is always made outside the graph
            model_kwargs["attention_mask"] = input_ids.new_ones(len(input_ids), self._length)

    def logits(self) -> Tensor:
        return self._outputs.logits[:, -1]

    @property
    def has_begun(self) -> bool:
        return self._step is not None

    def advance(self, input_ids: Tensor) -> None:
        model, is_first = self._model, self._step is None or self._length == self._step.cache.capacity
        if is_first:
            self._step = self._step_with_room()
        assert self._step
        self._step.cache.past.fill_(self._length)
        self._step.cache.start_step()
        self._kwargs = model._update_model_kwargs_for_generation(self._outputs, self._kwargs)
        self._kwargs[self.cache_name] = self._step.cache
        inputs = model.prepare_inputs_for_generation(input_ids, next_sequence_length=1, **self._kwargs)
        if not self._step.serves(inputs):
            if not is_first:
                raise UnsupportedError(
                    "graph_decode: this model's inputs change their shape; leave out custom_generate"
                )
            self._step.forget_graph()
        self._outputs = self._step.run(model, inputs)
        self._length += 1

    def _step_with_room(self) -> Step:
        source = self._step.cache if self._step else self.callers_cache
        wanted = max(self._length + 1, min(self._most, self._length + max(_LEAST_GROWTH, self._length // 2)))
        step, layout = _steps.pop(self._model, None), layout_of(source)
        fits = step and wanted <= step.cache.capacity <= 2 * wanted + _LEAST_GROWTH and layout_of(step.cache) == layout
        if not (step and fits and step.fingerprint == fingerprint(self._model, self._compile_config)):
            step = None  # its memory goes first
            step = Step(StepCache(source, round_up(wanted, _GRANULE)), self._compile_config)
        step.cache.copy_from(source, self._length)
        if not self._keeps_cache:
            for layer in self.callers_cache.layers:
                layer.keys = layer.values = None
        return step

    def finish(self, new_tokens: int) -> None:
        """The caller's cache then has all tokens but the last, as after `generate`."""
        if self._step:
            if self._keeps_cache and new_tokens > 1:
                self._step.cache.append_to(
                    self.callers_cache, self._prompt_length, self._prompt_length + new_tokens - 1
                )
            if self._step.cache.past.is_cuda:  # the next call may be on another stream
                torch.cuda.current_stream(self._step.cache.past.device).synchronize()
            _steps[self._model] = self._step


def _fetching(tokens: Tensor, unfinished: Tensor) -> Callable[[], tuple[Tensor, bool]]:
    """Starts their copy to the host. The result waits for that alone, and tells whether all sequences have ended."""
    on_host = torch.stack([tokens, unfinished.to(tokens.dtype)]).to("cpu", non_blocking=tokens.is_cuda)
    copied = torch.cuda.current_stream(tokens.device).record_event() if tokens.is_cuda else None

    def wait() -> tuple[Tensor, bool]:
        if copied:
            copied.synchronize()
        return on_host[0].clone(), not on_host[1].any()

    return wait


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

    The model keeps the graph and its cache for the next call, until `release_graph`. With `generate`'s
    `compile_config`, the step is compiled before it is captured.

    Example:
        tokens = model.generate(**inputs, max_new_tokens=200, custom_generate=graph_decode)
    """
    config, assistant = generation_config, model_kwargs.pop("assistant_model", None)
    for name in ("tokenizer", "assistant_tokenizer"):  # `generate` has made its use of them
        model_kwargs.pop(name, None)
    with contextlib.ExitStack() as afterwards:
        if streamer is not None:
            afterwards.callback(streamer.end)  # also after an error, or its reader would wait for ever
        if cause := _why_unserved(model, config, assistant, synced_gpus):
            raise UnsupportedError(f"graph_decode does not serve {cause}; leave out custom_generate")
        stepper = _Stepper(model, input_ids, config, model_kwargs)
        sequences, kept = _decode(stepper, input_ids, logits_processor, stopping_criteria, config, streamer)
        stepper.finish(sequences.shape[1] - input_ids.shape[1])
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
    padding = config._pad_token_tensor.to(sequences.device) if pads else None
    while True:
        logits = stepper.logits().to(sequences.device, torch.float32, copy=True)
        scores = processor(sequences, logits)
        kept = {name: (*earlier, scores if name == "scores" else logits) for name, earlier in kept.items()}
        tokens = torch.multinomial(scores.softmax(-1), 1)[:, 0] if config.do_sample else scores.argmax(-1)
        tokens = tokens if padding is None else torch.where(unfinished, tokens, padding)
        sequences = torch.cat([sequences, tokens[:, None]], -1)
        unfinished = unfinished & ~criteria(sequences, kept.get("scores"))
        fetched = _fetching(tokens, unfinished)
        # The GPU starts on the next token before the host learns of this one. The first is not kept waiting.
        runs_ahead = stepper.has_begun and sequences.shape[1] < config.max_length
        if runs_ahead:
            stepper.advance(sequences)
        on_host, has_ended = fetched()
        if streamer is not None:
            streamer.put(on_host)
        if has_ended:
            return sequences, kept
        if not runs_ahead:
            stepper.advance(sequences)
