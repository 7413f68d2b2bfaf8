"""A model's forward pass for one token, captured as a CUDA graph. On the CPU it simply runs each time."""

import contextlib
import functools
import gc
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_unflatten

from ..errors import UnsupportedError
from .static_cache import StepCache

_PLAIN = (bool, int, float, str, type(None))
_WAITING = {"__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy", "nonzero", "equal", "unique"}
_one_at_a_time = threading.Lock()  # captures share a stream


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


def _forward(model: nn.Module, inputs: dict[str, Any]) -> Any:
    return model(**inputs, return_dict=True)


def _refuse(cause: str) -> NoReturn:
    raise UnsupportedError(
        f"graph_decode cannot capture this model, whose forward pass {cause}; leave out custom_generate"
    )


class _NoWaiting(TorchFunctionMode):
    """During a capture, a wait for the GPU would spoil torch's allocator and random numbers too."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _WAITING and getattr(args[0], "is_cuda", False):
            _refuse("reads a value from the GPU, as a dynamic rotary embedding does")
        return func(*args, **kwargs or {})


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
    with contextlib.ExitStack() as afterwards:
        if gc.isenabled():  # or it might free another graph, which a capture forbids
            gc.disable()
            afterwards.callback(gc.enable)
        graph.capture_begin(capture_error_mode="thread_local")
        afterwards.callback(graph.capture_end)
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
            own_inputs = tree_unflatten(self._inputs, structure)
            if self.cache.past.is_cuda:
                with _NoWaiting():
                    self._call(_forward, model, own_inputs)
                self._capture(functools.partial(self._call, self._forward, model, own_inputs))
            else:
                self._outputs = self._call(self._forward, model, own_inputs)
            self.fingerprint = fingerprint(model, self._compile_config)
        if self._graph:
            self._graph.replay()
        return self._outputs

    def _call(self, forward: Callable[..., Any], model: nn.Module, inputs: dict[str, Any]) -> Any:
        """Repeating it changes nothing."""
        self.cache.start_step()
        return forward(model, inputs)

    def _capture(self, call: Callable[[], Any]) -> None:
        device, graph = self.cache.past.device, torch.cuda.CUDAGraph()
        own, side = torch.cuda.current_stream(device), _capture_stream(device)
        with _one_at_a_time, torch.cuda.device(device), torch.cuda.stream(side):
            side.wait_stream(own)
            call()  # whatever compiles, or makes a workspace for this stream, does so now
            side.synchronize()
            try:
                with _capturing(graph):
                    self._outputs = call()
            except RuntimeError as error:
                if "during CUDA graph capture" in str(error):
                    _refuse("copies between the host and the GPU")
                raise
        self._graph = graph


def _form_of(inputs: dict[str, Any]) -> Any:
    leaves, structure = tree_flatten(inputs)
    return structure, [(each.shape, each.dtype) if isinstance(each, Tensor) else _traits(each) for each in leaves]
