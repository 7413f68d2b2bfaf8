"""A model's forward pass for one token, replayed as a CUDA graph. On the CPU it simply runs each time.

A graph serves one call of `generate`. The next call records the model again, so no graph can outlive a change to it.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from ..calls.torch_private import tree_flatten, tree_unflatten
from ..runtime import cuda
from ..torch.annotations import DuckModule
from ..torch.decoding.step import DecodeStep, current_step
from ..torch.experts.layout import has_stacked_experts
from ..torch.transformers_private import experts_for_decoding
from .model_state import ModelState, classes_of, methods_of
from .recording import Recording
from .static_cache import StepCache
from .step_inputs import DeviceInputs, HostPositions

_switching_experts = threading.RLock()
_MOST_ASSIGNING_STEPS = 3  # in a row. Recording every step is slower than running without a graph


def _forward(model: nn.Module, inputs: dict[str, Any]) -> Any:
    return model(**inputs, return_dict=True)


@functools.lru_cache(16)
def _forward_for(methods: frozenset[CodeType]) -> FunctionType:
    """Returns a copy of `_forward` that is compiled apart. The compiler does not notice a class's new method itself."""
    return FunctionType(_forward.__code__.replace(), _forward.__globals__)


def _compiled(modules: Sequence[nn.Module], compile_config: Any) -> Callable[..., Any]:
    """Compiles the forward pass without the compiler's own CUDA graphs, since the whole step goes into one."""
    methods = {method.__code__ for method in methods_of(classes_of(modules))}
    options = compile_config.to_dict()
    mode = options.pop("mode", None)
    mode = {"reduce-overhead": None, "max-autotune": "max-autotune-no-cudagraphs"}.get(mode, mode)
    return torch.compile(_forward_for(frozenset(methods)), mode=mode, **options)


class DecodeGraph:
    """Runs a model on one new token at a time.

    Attributes:
        device_inputs: If it is set, it makes the model's inputs inside the graph, from the `input_ids` alone.
        host_positions: If it is set, it answers the model's tests of its positions.
        failure: Why the step could not be recorded, if so. It then runs without a graph.
    """

    def __init__(self, modules: Sequence[DuckModule], cache: StepCache, compile_config: Any, may_change: bool) -> None:
        """`modules` starts with the model itself. `may_change` says that the caller's code runs between the steps."""
        self._model, self._modules, self.cache, self._may_change = modules[0], modules, cache, may_change
        self._forward = _compiled(modules, compile_config) if compile_config else _forward
        self._must_compile = bool(compile_config)
        self.device_inputs: DeviceInputs | None = None
        self.host_positions: HostPositions | None = None
        self.failure: str | None = None
        self._recording: Recording | None = None
        self._copies_ahead, self._assigning_steps = False, 0
        self._state: ModelState | None = None  # as the recording found it
        self._inputs: list[Any] = []  # flattened; the graph reads these tensors
        self._form: Any = None

    def run(self, inputs: dict[str, Any]) -> Any:
        """Returns the model's outputs, which the next run overwrites."""
        device = self.cache.past.device
        if device.type != "cuda" or self.failure or self._must_compile:  # compiling times kernels, which no graph can
            self._must_compile = False
            return self._call(inputs)
        leaves, structure = tree_flatten(inputs)
        form = structure, [(each.shape, each.dtype) if _is_input(each, device) else each for each in leaves]
        if self._recording and self._serves(form):
            for own, given in zip(self._inputs, leaves):
                if isinstance(own, Tensor):
                    own.copy_(given)
            return self._recording.replay()
        self._recording = None  # its memory goes first
        self._form, self._inputs = form, [each.clone() if _is_input(each, device) else each for each in leaves]
        return self._record_and_run(tree_unflatten(self._inputs, structure))

    def _serves(self, form: Any) -> bool:
        """Whether the recording fits these inputs, and the model as the caller's code has left it."""
        (structure, leaves), (own_structure, own_leaves) = form, self._form
        if structure != own_structure or not all(map(_is_same_leaf, leaves, own_leaves)):
            return False
        if self.host_positions and not self.host_positions.answers_hold():
            return False
        return not (self._may_change and self._state and self._state.has_changed())

    def _call(self, inputs: dict[str, Any]) -> Any:
        self.cache.start_step()
        if self.device_inputs:
            inputs = self.device_inputs.for_model(inputs["input_ids"])
        if self.host_positions:
            inputs = inputs | {"position_ids": self.host_positions.watched(inputs["position_ids"])}
        token = current_step.set(DecodeStep(self.cache, self.cache.past))
        try:
            outputs = self._forward(self._model, inputs)
        finally:
            current_step.reset(token)
        if self.device_inputs:
            self.device_inputs.advance()
        return outputs

    def _record(self, inputs: dict[str, Any], state: ModelState) -> Recording:
        """Records a step. If that fails, it puts the model back into `state`, and raises."""
        try:
            with cuda.translated():
                return Recording(lambda: self._call(inputs), self._model, self.cache.past.device, self._copies_ahead)
        except BaseException:
            state.restore()
            raise

    def _record_and_run(self, inputs: dict[str, Any]) -> Any:
        with contextlib.ExitStack() as stack:
            if any(map(has_stacked_experts, self._modules)):
                stack.enter_context(_switching_experts)
                stack.enter_context(experts_for_decoding(self._model))
            state = ModelState(self._modules)
            try:
                recording = self._record(inputs, state)
            except RuntimeError:
                return self._run_after_failure(inputs)
            # A replay would skip the forward pass's own assignments, so a model that makes any is recorded again.
            self._recording = None if state.has_changed() else recording
        self._assigning_steps = 0 if self._recording else self._assigning_steps + 1
        if self._assigning_steps == _MOST_ASSIGNING_STEPS:
            self.failure = "it changes the model's attributes in every step"
        self._state = ModelState(self._modules) if self._may_change else None
        return recording.replay()

    def _run_after_failure(self, inputs: dict[str, Any]) -> Any:
        """Runs the step without a graph, which finishes any set-up on first use, and tests the next way to record."""
        random_state = torch.get_rng_state()
        outputs = self._call(inputs)
        self._copies_ahead = torch.get_rng_state().equal(random_state)  # random numbers must not become constants
        state = ModelState(self._modules)
        try:
            self._record(inputs, state)
            state.restore()
        except RuntimeError as error:
            self.failure = str(error).partition("\n")[0]
        return outputs


def _is_input(leaf: Any, device: torch.device) -> bool:
    """Whether a graph reads this argument of the model when it runs. Any other is a constant of the graph."""
    return isinstance(leaf, Tensor) and leaf.device == device


def _is_same_leaf(one: Any, other: Any) -> bool:
    if isinstance(one, tuple | int | float | str):
        return type(one) is type(other) and one == other
    return one is other
