"""A model's forward pass for one token, captured as a CUDA graph. On the CPU it simply runs each time."""

import contextlib
import functools
import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from ..errors import UnsupportedError
from . import attention
from .static_cache import StepCache

_PLAIN = (bool, int, float, str, type(None))
_one_at_a_time = threading.Lock()  # a capture changes the model's attention and torch's settings


def _traits(value: Any) -> Any:
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, Tensor):
        return value.data_ptr(), value.shape, value.dtype
    if isinstance(value, dict):
        return [(key, _traits(item)) for key, item in value.items()]
    return [_traits(item) for item in value] if isinstance(value, list | tuple) else id(value)


def fingerprint(model: nn.Module, compile_config: Any) -> list[Any]:
    """What a graph takes for granted: the modules, their settings, and where their tensors are, but not the values."""
    settings = torch.is_inference_mode_enabled(), compile_config and compile_config.to_dict()
    configs = [vars(model.config), vars(model.config.get_text_config(decoder=True))]
    # The root's own attributes include what `generate` notes there.
    modules = [(type(each), _traits(vars(each))) for each in model.modules() if each is not model]
    return [settings, _traits(configs), _traits([model._modules, model._parameters, model._buffers]), modules]


def _forward(model: nn.Module, cache: StepCache, inputs: dict[str, Any], takes_additive_masks: bool) -> Any:
    cache.start_step()
    if takes_additive_masks:
        masks = tree_map(functools.partial(attention.additive, dtype=model.dtype), inputs.get("attention_mask"))
        inputs = {**inputs, "attention_mask": masks}
    return model(**inputs, return_dict=True)


def _compiled(compile_config: Any) -> Callable[..., Any]:
    """Without the compiler's own graphs, since the whole step goes into ours."""
    options = compile_config.to_dict()
    mode = options.pop("mode", None)
    mode = {"reduce-overhead": None, "max-autotune": "max-autotune-no-cudagraphs"}.get(mode, mode)
    return torch.compile(_forward, mode=mode, **options)


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same, since torch keeps a workspace for each."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _capturing(graph: torch.cuda.CUDAGraph) -> Iterator[None]:
    """A wait for the GPU raises before it reaches CUDA, where it would spoil the capture and torch's allocator."""
    with contextlib.ExitStack() as afterwards:
        if gc.isenabled():  # or it might free another graph, which a capture forbids
            gc.disable()
            afterwards.callback(gc.enable)
        graph.capture_begin(capture_error_mode="thread_local")
        afterwards.callback(graph.capture_end)
        afterwards.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
        with warnings.catch_warnings(action="ignore"):  # that it is a prototype
            torch.cuda.set_sync_debug_mode("error")
        yield


class Step:
    """It does not hold the model, which holds it."""

    def __init__(self, cache: StepCache, compile_config: Any) -> None:
        self.cache, self._compile_config = cache, compile_config
        self.fingerprint: list[Any] = []
        self._forward = _compiled(compile_config) if compile_config else _forward
        self._inputs: list[Any] = []  # flattened, and the graph's own
        self._form: Any = None
        self._graph: torch.cuda.CUDAGraph | None = None
        self._outputs: Any = None

    def serves(self, inputs: dict[str, Any]) -> bool:
        return self._form in (None, _form_of(inputs))

    def forget_graph(self) -> None:
        self._form = self._graph = self._outputs = None

    def run(self, model: nn.Module, inputs: dict[str, Any]) -> Any:
        """The model's outputs, which the next run overwrites."""
        leaves, structure = tree_flatten(inputs)
        if self._graph:
            for own, given in zip(self._inputs, leaves):
                if isinstance(own, Tensor):
                    own.copy_(given)
        else:
            self._form, self._inputs = _form_of(inputs), [e.clone() if isinstance(e, Tensor) else e for e in leaves]
            with _one_at_a_time, attention.in_place_of_sdpa(model) as is_ours:
                call = functools.partial(
                    self._forward, model, self.cache, tree_unflatten(self._inputs, structure), is_ours
                )
                self._outputs = self._capture(call) if self.cache.past.is_cuda else call()
            self.fingerprint = fingerprint(model, self._compile_config)
        if self._graph:
            self._graph.replay()
        return self._outputs

    def _capture(self, call: Callable[[], Any]) -> Any:
        device, graph = self.cache.past.device, torch.cuda.CUDAGraph()
        own, side = torch.cuda.current_stream(device), _capture_stream(device)
        side.wait_stream(own)
        with torch.cuda.device(device), torch.cuda.stream(side):
            call()  # whatever compiles or plans does so now
            side.synchronize()
            try:
                with _capturing(graph):
                    outputs = call()
            except RuntimeError as error:
                if "synchronizing" not in str(error):
                    raise
                raise UnsupportedError(
                    "graph_decode cannot capture this model, whose forward pass waits for the GPU, as a dynamic "
                    "rotary embedding does; leave out custom_generate"
                ) from error
        own.wait_stream(side)
        self._graph = graph
        return outputs


def _form_of(inputs: dict[str, Any]) -> Any:
    leaves, structure = tree_flatten(inputs)
    return structure, [(each.shape, each.dtype) if isinstance(each, Tensor) else _traits(each) for each in leaves]
