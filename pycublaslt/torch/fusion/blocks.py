"""A fused block: its class, and the choice at each call between running fused and as before."""

import copy
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_modules

from ...calls import torch_state
from .. import joined
from ..hooks import has_hooks
from ..kinds import twin_of
from .deferred import computed
from .operations import Recipe
from .steps import Norm, Parameters, Product, Run, StandIn, Step, after_norm


def steps_of(module: nn.Module) -> Mapping[str, Step]:
    """Empty unless it is a fused block. A module's comes after its parent's."""
    return vars(module).get("_fused_steps", {})


def start_run(block: nn.Module, steps: Mapping[str, Step], heed_mode: bool = True) -> Run | str:
    """Or the reason why the block must run unfused."""
    modules = {"": block}
    for name, step in steps.items():
        if name:
            parent, _, child = name.rpartition(".")
            module = modules[name] = modules[parent]._modules.get(child)
            if type(module) is not step.kind:
                return f"its {name} has been replaced, as by an adapter"
            if has_hooks(module):
                return f"its {name} has a hook"
        if heed_mode and modules[name].training:
            return "it is in training mode"
    return Run(steps, modules)


def run_fused(run: Run, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    result = StandIn(run, "")(*args, **kwargs)
    return tuple([computed(item) for item in result]) if type(result) is tuple else computed(result)


def _is_plain_inference() -> bool:
    if torch.is_grad_enabled() or torch._C._is_any_autocast_enabled() or forward_ad._current_level >= 0:
        return False
    if torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks:
        return False
    return torch.compiler.is_compiling() or not torch_state.is_watched()


class Described(NamedTuple):
    recipe: Recipe
    parameters: Parameters
    layers: list[Any]  # whose products it computes
    takes_residual: bool


def _calls_of(run: Run) -> Iterator[Described]:
    norms = {step.user: step.call(run, name) for name, step in run.steps.items() if isinstance(step, Norm)}
    for name, step in run.steps.items():
        names = step.layers(name)
        is_within_another = getattr(step, "user", None) or (isinstance(step, Product) and name != names[0])
        if not is_within_another and (call := step.call(run, name)):
            recipe, parameters, _ = after_norm(call, *norms[name][:2]) if name in norms else call
            layers = [run.modules[each] for each in names]
            yield Described(recipe, parameters, layers, isinstance(step, Product) and step.takes_residual)


def fused_calls(model: nn.Module) -> Iterator[Described]:
    """Those that its blocks would now make in evaluation mode."""
    for block in filter(steps_of, model.modules()):
        if isinstance(run := start_run(block, steps_of(block), heed_mode=False), Run):
            yield from _calls_of(run)


@functools.cache
def _fused_class(kind: Any) -> type:
    """A subclass of the same name. An attribute would tie the forward to one object, where copies need their own."""

    @functools.wraps(kind.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        run = start_run(self, self._fused_steps) if _is_plain_inference() else None
        if isinstance(run, Run):
            return run_fused(run, args, kwargs)
        if torch.compiler.is_compiling():
            return kind.forward(self, *args, **kwargs)
        with joined.sharing_products():
            return kind.forward(self, *args, **kwargs)

    def pickled(self: nn.Module, protocol: int) -> Any:
        """As it was before fusing, like the layers in it."""
        unfuse(twin := twin_of(self))
        return object.__new__, (kind,), twin.__getstate__()

    def deep_copy(self: nn.Module, memo: dict[int, Any]) -> nn.Module:
        memo[id(self)] = twin = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    members = {"forward": forward, "__reduce_ex__": pickled, "__deepcopy__": deep_copy, "__copy__": twin_of}
    return type(kind.__name__, (kind,), {**members, "__module__": kind.__module__})


def make_fused(block: nn.Module, steps: Mapping[str, Step]) -> None:
    block.__class__, block._fused_steps = _fused_class(steps[""].kind), steps


def unfuse(block: nn.Module) -> None:
    """Its joined layers stay so."""
    if steps := steps_of(block):
        block.__class__ = steps[""].kind
        del block._fused_steps
