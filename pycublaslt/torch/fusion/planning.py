"""Decides a block's steps from the walk through its code, and joins its layers."""

import collections
from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

from ...steps.norm import NormOptions
from ..annotations import DuckModule
from ..linear import Linear
from ..names import inside
from ..structure.reads import Reads
from .attention import AttentionCall
from .functions import RUN
from .joining import join
from .mixture import MixtureRewrite
from .mixture_form import MixtureForm, mixture_form
from .recognition import GateForm, NormForm, can_stand_in_for, gate_form, norm_form
from .rewrites import FusionPlan, GatedMlpRewrite, JoinedRewrite, LinearRewrite, NormRewrite, Rewrite, joint_operand
from .rewriting import Rewriter
from .training import for_training
from .values import OMITTED, Items, ModuleCall, Site, Use, unknown

Unit = NormForm | GateForm | MixtureForm | None  # None is a plain layer


class NotFusedError(Exception):
    """Says why a block stays as it is."""


def _is_within(path: str, parent: str) -> bool:
    return not parent or f"{path}.".startswith(f"{parent}.")


def _units_of(modules: Mapping[str, nn.Module], reads: Reads) -> dict[str, Unit]:
    """Returns the modules that a fused call can replace, by path."""
    units: dict[str, Unit] = {}
    for path, module in modules.items():
        if any(_is_within(path, unit) for unit in units):
            continue
        if can_stand_in_for(module):
            units[path] = None
        elif form := norm_form(modules, path, reads) or gate_form(modules, path, reads):
            units[path] = form
        elif path and (mixture := mixture_form(modules, path, reads)):
            units[path] = mixture
    return units


def _as_one_step(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Stands for the forward pass of a block that is itself a gated MLP."""
    run = kwargs.pop(RUN)
    return run.take(0, args[0]) if len(args) == 1 and not kwargs else NotImplemented


class _Planning:
    def __init__(
        self,
        modules: Mapping[str, DuckModule],
        units: Mapping[str, Unit],
        sites: list[Site],
        tied: Collection[nn.Module],
    ) -> None:
        self._modules, self._units, self._sites, self._tied = modules, units, sites, tied
        self._joined: dict[str, tuple[str, ...]] = {}  # for each joined layer, all those of its weight

    def _join(self, paths: list[str], paired: bool) -> bool:
        layers = [self._modules[path] for path in dict.fromkeys(paths)]
        if len(set(layers)) == len(layers) and not any(layer in self._tied for layer in layers):
            join(layers, paired)
        return joint_operand(layers) is not None

    def _is_norm(self, value: object) -> bool:
        return isinstance(value, Site) and isinstance(self._units[value.path], NormForm)

    def join_projections(self) -> None:
        """Joins the layers of one module that are each called once, on the same input."""
        calls = collections.Counter(site.path for site in self._sites)
        by_input = collections.defaultdict(list)
        for site in self._sites:
            if self._units[site.path] is None and calls[site.path] == 1:
                by_input[site.inputs - OMITTED, site.path.rpartition(".")[0]].append(site)
        for (inputs, _), (first, *others) in by_input.items():
            is_private = len(inputs) == 1 and all(map(self._is_norm, inputs)) and self._can_wait(*inputs)  # type: ignore[arg-type]
            paths = [first.path, *(site.path for site in others if is_private or first in site.follows)]
            if len(paths) > 1 and self._join(paths, paired=False):
                self._joined |= dict.fromkeys(paths, tuple(paths))

    def _can_wait(self, norm: Site) -> bool:
        """Whether a norm's result goes only to layers and MLPs, and its input is unchanged when the first reads it."""
        are_products = all(isinstance(user, Site) and not self._is_norm(user) for user in norm.uses)
        return bool(norm.uses) and are_products and not norm.late_first_uses

    def _users_of(self, norm: Site) -> tuple[int, ...]:
        """Returns the steps that take a norm into their own call. Several must be layers of one joint weight."""
        users = [user for user in norm.uses if isinstance(user, Site)]
        calls = {self._joined.get(user.path, user.path) for user in users}
        is_one_call = len(calls) == 1 and (len(users) == 1 or users[0].path in self._joined)
        has_columns_ready = all(isinstance(user, Site) and user.path in self._joined for user in norm.late_uses)
        return (
            tuple(map(self._sites.index, users)) if self._can_wait(norm) and is_one_call and has_columns_ready else ()
        )

    def _gated_mlp(self, path: str, form: GateForm, takes_residual: bool) -> GatedMlpRewrite:
        step = GatedMlpRewrite(path, form, LinearRewrite(inside(path, form.down), takes_residual))
        self._join(list(step.layers()), paired=True)
        return step

    def attention_call(self, call: ModuleCall) -> AttentionCall | None:
        """Returns None unless the module has the parts of attention: several layers, norms, and nothing else."""
        indices = {self._sites[index].path: index for index in call.sites}
        layers = {path: index for path, index in indices.items() if self._units[path] is None}
        norms = {path: NormOptions(*form) for path in indices if isinstance(form := self._units[path], NormForm)}
        if len(layers) < 2 or len(layers) + len(norms) < len(indices):
            return None
        firsts = [site for each in call.returns if isinstance(each, Items) and each.items for site in each.items[0]]
        returned = frozenset(index for index in layers.values() if self._sites[index] in firsts)
        return AttentionCall(call.path, layers, norms, returned, call.drops_second_result)

    def step_for(self, index: int) -> Rewrite:
        site = self._sites[index]
        form, uses = self._units[site.path], site.uses
        takes_residual = set(uses) == {Use.ADDITION} and not (site.late_first_uses or site.late_uses)
        if isinstance(form, NormForm):
            return NormRewrite(site.path, form, self._users_of(site))
        if isinstance(form, GateForm):
            return self._gated_mlp(site.path, form, takes_residual)
        if isinstance(form, MixtureForm):
            path, shared_form = form.parts.shared, form.shared_form
            adds_residual = not form.parts.shared_gate
            shared = self._gated_mlp(path, shared_form, adds_residual) if path and shared_form else None
            return MixtureRewrite(site.path, form, shared, takes_residual)
        if site.path not in self._joined:
            return LinearRewrite(site.path, takes_residual)
        # Columns of a wider array will do for code that reshapes them once, and then only transposes or norms them.
        others = [use for use in (*uses, *site.uses_of_views) if not isinstance(use, Site)]
        needs_contiguous = others.count(Use.RESHAPE) > 1 or not set(others) <= {Use.RESHAPE, Use.REARRANGEMENT}
        needs_contiguous |= Use.RESHAPE in site.uses_of_views or (Use.RESHAPE in uses and len(uses) > 1)
        follows = tuple(sorted(map(self._sites.index, site.follows)))
        return JoinedRewrite(site.path, index, self._joined[site.path], follows, needs_contiguous)


class _PlanningForTraining(_Planning):
    """It follows the planning for inference, and also takes dense layers together."""

    def _join(self, paths: list[str], paired: bool) -> bool:
        layers = [self._modules[path] for path in dict.fromkeys(paths)]
        return joint_operand(layers) is not None or not any(layer.is_quantized for layer in layers)


def plan_for(block: nn.Module, tied: Collection[nn.Module]) -> FusionPlan | None:
    """Returns None if fusing would gain nothing. `tied` layers share their weight with others, and are not joined."""
    modules, reads, kind = dict(block.named_modules(remove_duplicate=False)), Reads(), type(block)
    units = _units_of(modules, reads)
    pairs = [path for path, unit in units.items() if isinstance(unit, MixtureForm) and unit.returns_shares]
    rewriter = Rewriter(modules, units, pairs)
    if "" in units:
        forward, sites = _as_one_step, [Site("", unknown(), frozenset())]
        reads.of_modules = [read for read in reads.of_modules if read[:2] != ("", "forward")]  # fusing replaces it
    elif rewritten := rewriter.rewrite_block(kind.forward):
        forward, sites = rewritten, rewriter.sites
    else:
        raise NotFusedError("the source code of its forward pass cannot be read, or cannot be rewritten")
    planning = _Planning(modules, units, sites, tied)
    planning.join_projections()
    steps = [planning.step_for(index) for index in range(len(sites))]
    if all(step == LinearRewrite(step.path) for step in steps):
        return None
    reads.update(rewriter.interpreter.reads)
    for each in (kind, Linear):
        reads.add(reads.of_objects, each, "forward", each.forward)
    named = {*rewriter.relied_on, *(step.path for step in steps), *(path for path, _, _ in reads.of_modules)}
    named |= {path for path in modules for step in steps if _is_within(path, step.path)}
    kinds = {path: type(module) for path, module in modules.items() if any(_is_within(each, path) for each in named)}
    attention = {
        call.function: found for call in rewriter.module_calls.values() if (found := planning.attention_call(call))
    }
    training = _PlanningForTraining(modules, units, sites, tied)
    training.join_projections()
    trained = [] if rewriter.writes_in_place else [for_training(training.step_for(each)) for each in range(len(sites))]
    return FusionPlan(kinds, forward, rewriter.functions, steps, reads, attention, trained)
