"""How a fused block runs: its own forward, on a stand-in whose norms, layers and MLPs are fused calls.

A block has a `Step` for each module that is not simply called, by the module's name within the block.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..names import inside
from .deferred import Deferred, computed
from .operations import Recipe
from .recognition import GateForm, NormForm

Parameters: TypeAlias = dict[str, Tensor]
FusedCall: TypeAlias = tuple[Recipe, Parameters, int]  # with the features of its result


class Run:
    """One call of a block."""

    def __init__(self, steps: Mapping[str, "Step"], modules: Mapping[str, Any]) -> None:
        self.steps, self.modules = steps, modules
        self.waiting: dict[str, tuple[Any, Tensor]] = {}  # a joined layer's input and result, computed for another


class StandIn:
    """It has its module's attributes. Calling it, or one of its children, takes that module's step."""

    def __init__(self, run: Run, name: str) -> None:
        object.__setattr__(self, "_place", (run, name))

    def __getattr__(self, attribute: str) -> Any:
        run, name = self._place
        child = inside(name, attribute)
        return StandIn(run, child) if child in run.steps else getattr(run.modules[name], attribute)

    def __setattr__(self, attribute: str, value: Any) -> None:
        run, name = self._place
        setattr(run.modules[name], attribute, value)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        run, name = self._place
        return run.steps[name].take(run, name, args, kwargs)

    __call__ = forward


@dataclass
class Step:
    """By itself, it calls the module as it is. `kind` is the class for which it was made."""

    kind: type

    def take(self, run: Run, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if len(args) == 1 and not kwargs and type(args[0]) in (Tensor, Deferred):
            result = self.on(run, name, args[0])
            if result is not None:
                return result
        return run.modules[name](*map(computed, args), **{key: computed(value) for key, value in kwargs.items()})

    def on(self, run: Run, name: str, x: Any) -> Any:
        """The result for one tensor, or None to leave it to the module."""
        return None

    def call(self, run: Run, name: str) -> FusedCall | None:
        """Its fused call, if it has one for the modules as they now are."""
        return None

    def layers(self, name: str) -> Sequence[str]:
        """Those whose products that call computes."""
        return ()


@dataclass
class Through(Step):
    """A module around fused ones, such as an attention."""

    def take(self, run: Run, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.kind.forward(StandIn(run, name), *args, **kwargs)  # type: ignore[attr-defined]


@dataclass
class IdleDropout(Step):
    def on(self, run: Run, name: str, x: Any) -> Any:
        return x


@dataclass
class Norm(Step):
    form: NormForm
    user: str | None = None  # the layer or MLP that takes it into its own call

    def call(self, run: Run, name: str) -> FusedCall:
        module = run.modules[name]
        gain = module._parameters.get("weight")  # quicker than the attribute, which is all that a replica has
        gain, eps = module.weight if gain is None else gain, getattr(module, self.form.eps_name)
        return Recipe("", "", "", True, eps, self.form.offset), {"gain": gain}, len(gain)

    def on(self, run: Run, name: str, x: Any) -> Any:
        if self.user is None and torch.compiler.is_compiling():
            return None  # the compiler can join it to its neighbours
        recipe, parameters, features = self.call(run, name)
        if parameters["gain"].dtype != x.dtype:  # the result's type would be the module's secret
            return None
        normed = Deferred(recipe, computed(x), parameters, features)
        return normed.value() if self.user is None else normed


def after_norm(call: FusedCall, norm: Recipe, gain: Parameters) -> FusedCall:
    (options, gate_options, gate_activation, _, _, _), parameters, features = call
    return Recipe(options, gate_options, gate_activation, True, norm.eps, norm.offset), {**gain, **parameters}, features


def _deferred(call: FusedCall, x: Any) -> Deferred:
    if isinstance(x, Deferred) and x.is_pending() and not x.recipe.options:
        call, x = after_norm(call, x.recipe, x.parameters), x.x
    return Deferred(call[0], computed(x), call[1], call[2])


def _are_joined(layers: list[Any]) -> bool:
    """Whether they are, in order, all the parts of one weight."""
    first = layers[0]
    for position, layer in enumerate(layers):
        if layer._part is None or (layer._part.position, len(layer._part.sizes)) != (position, len(layers)):
            return False
        if layer._buffers["packed"] is not first._buffers["packed"] or layer.options != first.options:
            return False
    return True


def _joint_bias(layers: list[Any]) -> Tensor | None:
    biases = [layer._parameter("bias") for layer in layers]
    present = [bias for bias in biases if bias is not None]
    if not present or len(layers) == 1:
        return biases[0]
    return torch.cat([present[0].new_zeros(layer.out_features) if b is None else b for layer, b in zip(layers, biases)])


@dataclass
class Product(Step):
    joined: tuple[str, ...] = ()  # the layers of its joint weight, itself among them
    takes_residual: bool = False

    def layers(self, name: str) -> Sequence[str]:
        return self.joined or (name,)

    def call(self, run: Run, name: str) -> FusedCall | None:
        layers = [run.modules[each] for each in self.joined] if run.modules[name]._part else [run.modules[name]]
        if run.modules[name]._part and not (layers and _are_joined(layers) and not layers[0]._part.paired):
            return None
        bias, weight = _joint_bias(layers), layers[0]._operand()
        parameters = {"weight": weight} if bias is None else {"bias": bias, "weight": weight}
        return Recipe(layers[0].options), parameters, sum([layer.out_features for layer in layers])

    def on(self, run: Run, name: str, x: Any) -> Any:
        if name in run.waiting:
            given, result = run.waiting.pop(name)
            if given is x and (not isinstance(x, Deferred) or x.is_pending()):
                return result
        call = self.call(run, name)
        if call is None:
            return None
        product, part = _deferred(call, x), run.modules[name]._part
        if part is None:
            return product if self.takes_residual else product.value()
        for each, columns in zip(self.joined, part.split(product.value())):
            run.waiting[each] = x, columns
        return run.waiting.pop(name)[1]


@dataclass
class GatedMlp(Step):
    form: GateForm

    def layers(self, name: str) -> Sequence[str]:
        return inside(name, self.form.gate), inside(name, self.form.up)

    def call(self, run: Run, name: str) -> FusedCall | None:
        gate, up = run.modules[inside(name, self.form.gate)], run.modules[inside(name, self.form.up)]
        layers, features = ([gate], up.out_features // 2) if gate is up else ([gate, up], up.out_features)
        biases = [layer._parameter("bias") for layer in layers]
        if gate is up and biases[0] is not None:
            biases = list(biases[0].chunk(2))
        parameters = {role: bias for role, bias in zip(("gate.bias", "up.bias"), biases) if bias is not None}
        if _are_joined(layers) and up._part.paired:
            return Recipe(up.options, "", self.form.activation), {**parameters, "weight": up._operand()}, features
        if gate._part or up._part or (gate is up and up.is_quantized):
            return None
        weights = up._operand().chunk(2) if gate is up else (gate._operand(), up._operand())
        parameters = {**parameters, "gate.weight": weights[0], "up.weight": weights[1]}
        return Recipe(up.options, gate.options, self.form.activation), parameters, features

    def on(self, run: Run, name: str, x: Any) -> Any:
        call = self.call(run, name)
        return None if call is None else StandIn(run, inside(name, self.form.down))(_deferred(call, x).value())
