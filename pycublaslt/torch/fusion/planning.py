"""Decides a block's steps from a probe of it, and joins its layers."""

import collections
from collections.abc import Collection
from typing import Any

from torch import nn

from ..names import inside
from .joining import join
from .probe import ADDITION, Probe
from .recognition import can_stand_in_for, gate_form, norm_form
from .steps import GatedMlp, IdleDropout, Norm, Product, Step, Through


def units_of(block: nn.Module) -> dict[str, Step]:
    """The modules that a fused call could replace, each with its step as far as the module alone tells."""
    units: dict[str, Step] = {}
    for name, module in block.named_modules():
        if any(not unit or name.startswith(f"{unit}.") for unit in units):
            continue
        if can_stand_in_for(module):
            units[name] = Product(type(module))
        elif norm := norm_form(module):
            units[name] = Norm(type(module), norm)
        elif gate := gate_form(module):
            units[name] = GatedMlp(type(module), gate)
    return units


class _Planning:
    def __init__(self, block: nn.Module, units: dict[str, Step], probe: Probe, tied: Collection[nn.Module]) -> None:
        self.modules, self.probe, self.tied = dict(block.named_modules()), probe, tied
        self.steps = {name: step for name, step in units.items() if not name or self._is_reached(name)}
        self.called_once = {name: calls[0] for name, calls in probe.calls.items() if len(calls) == 1}

    def _is_reached(self, name: str) -> bool:
        """A stand-in is no container, so it cannot lead into one."""
        parents = (self.modules[".".join(name.split(".")[:depth])] for depth in range(name.count(".") + 1))
        is_hidden = any(isinstance(each, nn.Sequential | nn.ModuleList | nn.ModuleDict) for each in parents)
        return bool(self.probe.calls.get(name)) and self.probe.reaches(name) and not is_hidden

    def _of_kind(self, kind: type) -> dict[str, Any]:
        return {name: step for name, step in self.steps.items() if isinstance(step, kind)}

    def _users(self, name: str) -> list[str]:
        return self.probe.users(self.called_once[name][1]) if name in self.called_once else []

    def _join(self, names: list[str], paired: bool) -> None:
        layers = [self.modules[name] for name in dict.fromkeys(names)]
        if not any(layer in self.tied for layer in layers):
            join(layers, paired)

    def join_projections(self) -> None:
        by_input = collections.defaultdict(list)
        for name in self.called_once:
            if isinstance(self.steps.get(name), Product):
                by_input[id(self.called_once[name][0]), name.rpartition(".")[0]].append(name)
        products = self._of_kind(Product)
        for names in by_input.values():
            if len(names) > 1:
                self._join(names, paired=False)
            for name in names:
                products[name].joined = tuple(names) if self.modules[name]._part else ()
                products[name].takes_residual = self._users(name) == [ADDITION] and not products[name].joined

    def join_gates(self) -> None:
        for name, step in self._of_kind(GatedMlp).items():
            self._join(list(step.layers(name)), paired=True)
            for inner, module in self.modules[name].named_modules(prefix=name):
                self.steps.setdefault(inner, Step(type(module)))
            down = inside(name, step.form.down)
            self.steps[down] = Product(self.steps[down].kind, takes_residual=self._users(name) == [ADDITION])

    def place_norms(self) -> None:
        """A norm goes into the one call that uses its result."""
        for name, step in self._of_kind(Norm).items():
            users = self._users(name)
            first = self.steps.get(users[0]) if users else None
            if isinstance(first, Product | GatedMlp) and users == list(getattr(first, "joined", ()) or users[:1]):
                step.user = users[0]

    def all_steps(self) -> dict[str, Step]:
        """With the modules that lead to the units, parents first."""
        steps: dict[str, Step] = {}
        for name, module in self.modules.items():
            if name in self.steps:
                steps[name] = self.steps[name]
            elif not name or any(unit.startswith(f"{name}.") for unit in self.steps):
                steps[name] = Through(type(module))
            elif type(module) is nn.Dropout and name.rpartition(".")[0] in steps:
                steps[name] = IdleDropout(nn.Dropout)
        return steps


def planned_steps(
    block: nn.Module, units: dict[str, Step], probe: Probe, tied: Collection[nn.Module]
) -> dict[str, Step]:
    """Empty if fusing would gain nothing. `tied` layers share their weight with others, and are not joined."""
    planning = _Planning(block, units, probe, tied)
    planning.join_projections()
    planning.join_gates()
    planning.place_norms()
    gains = any(step != Product(step.kind) for step in planning.steps.values())
    return planning.all_steps() if gains else {}
