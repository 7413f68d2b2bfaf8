"""A fused block: its class, and the choice at each call between running fused and as before."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from ...calls.torch_private import has_global_hooks, in_forward_ad, is_any_autocast_enabled, is_watched
from .. import joined
from ..annotations import DuckModule
from ..hooks import has_hooks, has_user_hooks
from ..layer_types import twin_of
from ..linear import Linear
from ..spec import FusedSpec
from .adapters import is_lora_layer
from .mixture import MixtureRewrite
from .rewrites import FusionPlan, LinearRewrite, NormRewrite, Parameters, Run, after_norm


def plan_of(module: nn.Module) -> FusionPlan | None:
    """Returns None unless the module is a fused block."""
    return vars(module).get("_fused_plan")


def start_run(block: DuckModule, plan: FusionPlan, heed_mode: bool = True, trains: bool = False) -> Run | str:
    """Resolves a block's submodules for one fused call, or returns why the plan no longer describes the block."""
    if trains and not plan.training_steps:
        return "its code writes to tensors in place, which fused training does not allow"
    modules, needs_evaluation = {"": block}, heed_mode and (not trains or plan.reads.of_modes)
    for path, kind in plan.kinds.items():
        if path:
            parent, _, child = path.rpartition(".")
            module = modules[path] = modules[parent]._modules.get(child)
            if type(module) is not kind and not (trains and kind is Linear and is_lora_layer(module)):
                return f"its {path} has been replaced, as by an adapter"
            if has_hooks(module) and (trains or kind is not Linear or has_user_hooks(module)):
                return f"its {path} has a hook"
        if needs_evaluation and modules[path].training:
            return "it is in training mode, where it has dropout" if trains else "it is partly in training mode"
    if changed := plan.reads.first_change(modules):
        return f"{changed} has changed since it was fused"
    return Run(plan, modules, trains)


def run_fused(run: Run, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Returns the block's result, or NotImplemented, before anything has run, for arguments that need it unfused."""
    forward = run.plan.forward
    return forward(run.modules[""], *args, _fused_run=run, **kwargs)


def may_fuse() -> bool:
    """Whether nothing is watching the calls that fusing would replace."""
    return not (in_forward_ad() or has_global_hooks()) and (torch.compiler.is_compiling() or not is_watched())


class Described(NamedTuple):
    recipe: FusedSpec
    parameters: Parameters
    layers: list[Any]  # whose products it computes
    takes_residual: bool


def _calls_of(run: Run) -> Iterator[Described]:
    steps = run.plan.steps
    norms = {
        user: norm
        for step in steps
        if isinstance(step, NormRewrite) and (norm := step.call(run))
        for user in step.users
    }
    for index, step in enumerate([*steps, *(each for outer in steps for each in outer.inner())]):
        is_taken_in = isinstance(step, NormRewrite) and any(steps[user].layers() for user in step.users)
        if not is_taken_in and (call := step.call(run)):
            recipe, parameters, _ = after_norm(call, *norms[index][:2]) if index in norms else call
            layers = [run.modules[path] for path in step.layers()]
            yield Described(recipe, parameters, layers, isinstance(step, LinearRewrite) and step.takes_residual)


def fused_calls(model: nn.Module) -> Iterator[Described]:
    """Yields the fused calls that the model's blocks may now make in evaluation mode."""
    for block in model.modules():
        if (plan := plan_of(block)) and isinstance(run := start_run(block, plan, heed_mode=False), Run):
            yield from _calls_of(run)


def fused_mixtures(model: nn.Module) -> set[nn.Module]:
    """Returns the experts whose router and residual are fused."""
    return {
        block.get_submodule(step.form.parts.experts)
        for block in model.modules()
        if (plan := plan_of(block)) and isinstance(start_run(block, plan, heed_mode=False), Run)
        for step in plan.steps
        if isinstance(step, MixtureRewrite)
    }


def _block_forward(kind: Any, block: DuckModule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    trains = block.training or torch.is_grad_enabled()
    run = (
        start_run(block, block._fused_plan, trains=trains)
        if may_fuse() and (trains or not is_any_autocast_enabled())
        else ""
    )
    if isinstance(run, Run) and not trains and (result := run_fused(run, args, kwargs)) is not NotImplemented:
        return result
    with contextlib.nullcontext() if torch.compiler.is_compiling() else joined.sharing_products():
        if isinstance(run, Run) and trains and (result := run_fused(run, args, kwargs)) is not NotImplemented:
            return result
        return kind.forward(block, *args, **kwargs)


@functools.cache
def fused_class(kind: Any, call: Callable[..., Any]) -> type:
    """Returns a subclass with the same name, whose forward pass is `call(kind, module, args, kwargs)`.

    An attribute would tie the forward to one object, where copies need their own.
    """

    @functools.wraps(kind.forward)
    def forward(self: DuckModule, *args: Any, **kwargs: Any) -> Any:
        return call(kind, self, args, kwargs)

    def pickled(self: nn.Module, protocol: int) -> Any:
        """Pickles the block in its unfused form, as the layers in it are pickled."""
        unfuse(twin := twin_of(self))
        return object.__new__, (kind,), twin.__getstate__()

    def deep_copy(self: nn.Module, memo: dict[int, Any]) -> nn.Module:
        memo[id(self)] = twin = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    members = {"forward": forward, "__reduce_ex__": pickled, "__deepcopy__": deep_copy, "__copy__": twin_of}
    return type(kind.__name__, (kind,), {**members, "_unfused_class": kind, "__module__": kind.__module__})


def make_fused(block: DuckModule, plan: FusionPlan) -> None:
    block.__class__, block._fused_plan = fused_class(plan.kinds[""], _block_forward), plan


def unfuse(block: nn.Module) -> None:
    """Gives a fused block its own class back. Its joined layers stay joined."""
    if kind := getattr(type(block), "_unfused_class", None):
        block.__class__ = kind
        vars(block).pop("_fused_plan", None)
