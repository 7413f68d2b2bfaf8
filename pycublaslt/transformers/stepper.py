"""Gives a model's logits after the prompt and after each further token, and manages the KV cache meanwhile."""

import logging
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from transformers.cache_utils import Cache

from ..errors import UnsupportedError
from ..runtime import scratch
from ..torch import transformers_private as private
from ..torch.hooks import is_split
from ..views import round_up
from . import static_cache
from .decode_graph import DecodeGraph
from .static_cache import StepCache
from .step_inputs import DeviceInputs, HostPositions

_GRANULE = 256  # positions. A cache is a multiple of it
_LEAST_GROWTH = 1024  # a long answer starts with a part of the cache that it may need, since it may end early

_log = logging.getLogger(__name__)


def cache_name_in(model_kwargs: dict[str, Any]) -> str:
    return next((name for name, value in model_kwargs.items() if isinstance(value, Cache)), "")


class Stepper:
    """Runs the prompt as `generate` does, into its cache, and then each token through a `DecodeGraph`.

    If the first token cannot run that way, it raises with `is_required`, and otherwise goes on without a graph.
    `why_no_graph` then holds the reason.
    """

    def __init__(
        self,
        modules: Sequence[Any],
        input_ids: Tensor,
        config: Any,
        model_kwargs: dict[str, Any],
        may_change: bool,
        is_required: bool,
    ) -> None:
        self._model, self._modules, self._kwargs = modules[0], modules, model_kwargs
        self._may_change, self._is_required = may_change, is_required
        self._is_split = any(map(is_split, modules))
        self.cache_name = cache_name_in(model_kwargs)
        self.why_no_graph: str | None = None
        cache = model_kwargs[self.cache_name]
        self._keeps_cache = config.return_dict_in_generate or private.is_callers_cache(cache)
        self._is_recurrent, self._uses_static_cache = static_cache.has_recurrent_state(cache), True
        self._compile_config = None if config.disable_compile else config.compile_config
        text_config = self._model.config.get_text_config(decoder=True)
        self._positions = getattr(text_config, "max_position_embeddings", None) or math.inf
        self._rope_switch = getattr(text_config, "original_max_position_embeddings", None)
        self._host_positions = None
        is_longrope = "longrope" in str(getattr(text_config, "rope_parameters", ""))
        if is_longrope and model_kwargs.get("position_ids") is not None and not self._compile_config:
            self._host_positions = HostPositions(int(model_kwargs["position_ids"][..., -1].max()))
        scratch.drop_dead_captures()  # freeing the last graph's workspace waits for the GPU, which is idle now
        self._outputs = private.prefill(self._model, input_ids, config, model_kwargs)
        self._start_from(self._outputs.get(self.cache_name, cache))
        self._unseen = self._length - input_ids.shape[1]  # positions of the cache that are not among the tokens
        self._most = self._unseen + config.max_length
        if model_kwargs.get("attention_mask") is None:  # so that the model does not make its own mask
            model_kwargs["attention_mask"] = input_ids.new_ones(len(input_ids), self._length)

    def _start_from(self, cache: Cache) -> None:
        self.callers_cache = cache
        self._prompt_length = self._length = static_cache.length_of(cache)
        self._graph: DecodeGraph | None = None

    def logits(self) -> Tensor:
        return self._outputs.logits[:, -1]

    def can_run_ahead(self, input_ids: Tensor) -> bool:
        """Whether the next step is harmless if `generate` would have stopped before it.

        In a split model it is not, since a rank with a streamer would not join that step's collectives.
        """
        may_write_to_callers_cache = self._is_recurrent or not self._uses_static_cache
        if self._is_split or (self._keeps_cache and may_write_to_callers_cache):
            return False
        return self._length < min(self._most - 1, self._positions) and input_ids.shape[1] - 1 != self._rope_switch

    def advance(self, input_ids: Tensor) -> None:
        """Runs the last token of `input_ids`."""
        if self._host_positions:
            self._host_positions.largest += 1
        if not (self._graph and self._graph.device_inputs):
            self._kwargs = private.kwargs_for_next_step(self._model, self._outputs, self._kwargs)
        if self._graph:
            self._advance_on_static_cache(input_ids)
        elif not (self._uses_static_cache and self._try_static_cache(input_ids)):
            inputs = self._model.prepare_inputs_for_generation(input_ids, next_sequence_length=1, **self._kwargs)
            self._run_plainly(inputs)
        if self._graph and self._graph.failure:
            self.why_no_graph = f"a forward pass that a CUDA graph cannot hold ({self._graph.failure})"

    def _run_plainly(self, inputs: dict[str, Any]) -> None:
        self._outputs = self._model(**inputs, return_dict=True)
        self._start_from(self._outputs[self.cache_name])

    def _try_static_cache(self, input_ids: Tensor) -> bool:
        """Runs the first token on a static cache. Returns False, with nothing changed, if it may fail and does."""
        kwargs = dict(self._kwargs)
        try:
            self._advance_on_static_cache(input_ids)
        except Exception as error:
            if self._is_required or (self._is_recurrent and self._graph):  # whose state may have been written
                raise
            _log.debug("the first step on a static cache failed", exc_info=True)
            self._kwargs, self._graph, self._uses_static_cache = kwargs, None, False
            self.why_no_graph = f"a step that fails on a static cache ({type(error).__name__})"
            return False
        if self._graph and self._graph.failure and self._is_required:
            raise UnsupportedError(
                f"graph_decode cannot record this model as a CUDA graph ({self._graph.failure}). That happens when a "
                "forward pass reads a value from the GPU, as a dynamic rotary embedding does, indexes with a list or "
                "draws random numbers; leave out custom_generate"
            )
        if self._graph and not self._keeps_cache:
            static_cache.drop_keys_and_values(self.callers_cache)
        self._is_required = False
        return True

    def _advance_on_static_cache(self, input_ids: Tensor) -> None:
        if self._graph is None or self._length == self._graph.cache.capacity:
            self._graph = self._graph_with_room()
        cache = self._graph.cache
        if self._graph.device_inputs:
            inputs = {"input_ids": input_ids[:, -1:]}
        else:
            cache.past.fill_(self._length)
            cache.start_step()
            inputs = self._model.prepare_inputs_for_generation(input_ids, next_sequence_length=1, **self._kwargs)
            if inputs.get(self.cache_name) is not cache:  # Phi-3 starts a new one where its rotary embedding changes
                return self._run_plainly(inputs)
        self._outputs = self._graph.run(inputs)
        self._length += 1

    def _graph_with_room(self) -> DecodeGraph:
        old = self._graph
        wanted = max(self._length + 1, min(self._most, self._length + max(_LEAST_GROWTH, self._length // 2)))
        # torch's attention plans anew for each capacity, so there are only four for each doubling.
        capacity = round_up(wanted, max(_GRANULE, 1 << wanted.bit_length() >> 3))
        cache = self._kwargs[self.cache_name] = StepCache(
            old.cache if old else self.callers_cache, capacity, self._length
        )
        graph = DecodeGraph(self._modules, cache, self._compile_config, self._may_change)
        graph.host_positions = self._host_positions
        is_served = old.device_inputs if old else DeviceInputs.serve(self._model, self._kwargs, self._length + 1)
        if is_served and not self._compile_config:
            graph.device_inputs = DeviceInputs(self._model, self._kwargs, cache)
            self._kwargs = graph.device_inputs.kwargs
        return graph

    def finish(self, sequences: Tensor) -> None:
        """Fills the caller's cache with all tokens except the last, as `generate` leaves it."""
        end = min(self._length, self._unseen + sequences.shape[1] - 1)
        if self._graph and self._keeps_cache and end > self._prompt_length:
            self._graph.cache.append_to(self.callers_cache, self._prompt_length, end)
