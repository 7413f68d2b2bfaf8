"""How a fused block runs: its rewritten code hands each call of a norm, a layer or an MLP to a step."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..decoding.step import running_step
from ..hooks import communicates, is_split, result_features
from ..joined import Part
from ..names import inside
from ..spec import FusedSpec
from ..structure.reads import Reads
from .adapters import is_lora_layer, run_adapted
from .attention import AttentionCall
from .lazy import LazyResult, LazySum, computed
from .recognition import GateForm, NormForm

Parameters: TypeAlias = dict[str, Tensor]
FusedCall: TypeAlias = tuple[FusedSpec, Parameters, int]  # with the features of its result


@dataclass
class FusionPlan:
    """Holds what a block needs to run fused.

    It refers to modules by their paths, so copies of the block can share it.
    """

    kinds: Mapping[str, Any]  # the class of each module that it relies on, parents first
    forward: Callable[..., Any]
    functions: Sequence[Callable[..., Any]]  # the rewritten ones that `forward` calls
    steps: Sequence["Rewrite"]
    reads: Reads
    attention: Mapping[int, AttentionCall]  # by the index of the function that it may replace
    training_steps: Sequence["Rewrite"] = ()  # in place of `steps` where gradients are needed, if it can train


class Run:
    """The state of one call of a fused block. The rewritten code calls these methods."""

    def __init__(self, plan: FusionPlan, modules: Mapping[str, Any], trains: bool = False) -> None:
        self.plan, self.modules, self.trains = plan, modules, trains
        self.steps = plan.training_steps if trains else plan.steps
        # For a joined layer: an input, the layer's result for it, and the index of the step that computed that.
        self.waiting: dict[str, tuple[Tensor, Tensor, int]] = {}

    def take(self, index: int, x: Any) -> Any:
        return self.steps[index].take(self, x)

    def function(self, index: int) -> Callable[..., Any]:
        step = running_step()
        if step and not self.trains and index in self.plan.attention:
            return functools.partial(self.plan.attention[index].run, step, self.plan.functions[index])
        return self.plan.functions[index]

    def columns(self, index: int, x: Any) -> Tensor:
        """Is like `take` for a layer, but its result has been computed, and may be some columns of a wider array."""
        rewrite = self.steps[index]
        columns = rewrite.columns(self, x) if isinstance(rewrite, JoinedRewrite) else None
        return computed(rewrite.take(self, x)) if columns is None else columns

    def add(self, left: Any, right: Any) -> Any:
        if isinstance(right, LazyResult) and right.takes_as_residual(residual := computed(left)):
            return right.plus(residual)
        if isinstance(left, LazyResult) and left.takes_as_residual(residual := computed(right)):
            return left.plus(residual)
        return computed(left) + computed(right)

    def reshaped(self, result: Tensor, *shape: Any) -> Tensor:
        """Stands for `view` and `reshape`, since a joined layer's result may be some columns of a wider array."""
        return result.view(*shape) if isinstance(shape[0], torch.dtype) else result.reshape(*shape)


@dataclass
class Rewrite:
    """Replaces one call of the module with this path."""

    path: str

    def take(self, run: Run, x: Any) -> Any:
        result = (
            self.fused(run, x) if type(x) is Tensor or (isinstance(x, LazyResult) and type(x) is not LazySum) else None
        )
        if result is not None:
            return result
        return self.unfused(run, computed(x))

    def unfused(self, run: Run, x: Any) -> Any:
        module = run.modules[self.path]
        if run.trains and is_lora_layer(module):
            return run_adapted(module, x)
        return module(x) if is_split(module) else run.plan.kinds[self.path].forward(module, x)

    def fused(self, run: Run, x: Any) -> Any:
        """Returns the result, or None to leave it to the module."""
        raise NotImplementedError

    def call(self, run: Run) -> FusedCall | None:
        """Returns its fused call, if it has one for the modules as they now are."""
        raise NotImplementedError

    def layers(self) -> Sequence[str]:
        """Returns the paths of the layers whose products that call computes."""
        return ()

    def inner(self) -> Sequence["Rewrite"]:
        """Returns the rewrites that this one runs, and that the plan does not list."""
        return ()


@dataclass
class NormRewrite(Rewrite):
    form: NormForm
    users: tuple[int, ...] = ()  # the steps that take it into their own call, if it waits for them

    def call(self, run: Run) -> FusedCall | None:
        module = run.modules[self.path]
        gain = module._parameters.get("weight")  # quicker than the attribute, which is all that a replica has
        gain = module.weight if gain is None else gain
        if gain is None:
            return None
        return FusedSpec("", "", "", True, self.form.eps, self.form.offset), {"gain": gain}, len(gain)

    def fused(self, run: Run, x: Any) -> Any:
        if not self.users and torch.compiler.is_compiling():
            return None  # the compiler can join it to its neighbours
        call = self.call(run)
        if call is None or call[1]["gain"].dtype != x.dtype:  # it was recognised only for equal dtypes
            return None
        normed = LazyResult(call[0], computed(x), call[1], call[2])
        return normed if self.users else normed.value()


def after_norm(call: FusedCall, norm: FusedSpec, gain: Parameters) -> FusedCall:
    (options, gate_options, gate_activation, _, _, _), parameters, features = call
    return (
        FusedSpec(options, gate_options, gate_activation, True, norm.eps, norm.offset),
        {**gain, **parameters},
        features,
    )


def _lazy(call: FusedCall, x: Any) -> LazyResult:
    if isinstance(x, LazyResult) and x.is_pending_norm():
        call, x = after_norm(call, x.recipe, x.parameters), x.x
    return LazyResult(call[0], computed(x), call[1], call[2])


def joint_operand(layers: list[Any]) -> tuple[Tensor, str, Part] | None:
    """Returns the first layer's operand, if the layers are, in order, all the parts of one weight."""
    operands = [layer._operand() for layer in layers]
    for position, (packed, options, part) in enumerate(operands):
        if part is None or (part.position, len(part.sizes)) != (position, len(layers)):
            return None
        if packed is not operands[0][0] or options != operands[0][1]:
            return None
    return operands[0]


def joint_bias(layers: list[Any]) -> Tensor | None:
    biases = [layer._parameter("bias") for layer in layers]
    present = [bias for bias in biases if bias is not None]
    if not present or len(layers) == 1:
        return biases[0]
    return torch.cat(
        [present[0].new_zeros(result_features(layer)) if b is None else b for layer, b in zip(layers, biases)]
    )


@dataclass
class LinearRewrite(Rewrite):
    takes_residual: bool = False

    def layers(self) -> Sequence[str]:
        return (self.path,)

    def call(self, run: Run) -> FusedCall | None:
        layer = run.modules[self.path]
        weight, options, part = layer._operand()
        return None if part else _product_call([layer], weight, options)

    def fused(self, run: Run, x: Any) -> Any:
        if (call := self.call(run)) is None:
            return None
        product = _lazy(call, x)
        return product if self.takes_residual else product.value()


def _product_call(layers: list[Any], weight: Tensor, options: str) -> FusedCall | None:
    if layers[0]._answers_in_weight_dtype or any(map(communicates, layers)):
        return None
    bias = joint_bias(layers)
    parameters = {"weight": weight} if bias is None else {"bias": bias, "weight": weight}
    return FusedSpec(options), parameters, sum([result_features(layer) for layer in layers])


@dataclass
class JoinedRewrite(Rewrite):
    """A layer of a joint weight. The first of them to be called computes the results of all."""

    index: int  # among the plan's steps
    joined: tuple[str, ...]  # the paths of all those layers
    follows: tuple[int, ...]  # the steps since which nothing can have written to a tensor
    needs_contiguous: bool

    def layers(self) -> Sequence[str]:
        return self.joined

    def call(self, run: Run) -> FusedCall | None:
        layers = [run.modules[each] for each in self.joined]
        joint = joint_operand(layers)
        return _product_call(layers, joint[0], joint[1]) if joint and not joint[2].paired else None

    def fused(self, run: Run, x: Any) -> Any:
        columns = self.columns(run, x)
        return columns.contiguous() if columns is not None and self.needs_contiguous else columns

    def columns(self, run: Run, x: Any) -> Tensor | None:
        columns = self._waiting(run, x)
        if columns is None:
            if (parts := self._results(run, x)) is None:
                return None
            for path, part in zip(self.joined, parts):
                if path == self.path:
                    columns = part
                elif isinstance(x, LazyResult):
                    x.columns[path] = part
                else:
                    run.waiting[path] = x, part, self.index
        return columns

    def _results(self, run: Run, x: Any) -> Sequence[Tensor] | None:
        call = self.call(run)
        return call and run.modules[self.path]._operand()[2].split(_lazy(call, x).value())

    def _waiting(self, run: Run, x: Any) -> Tensor | None:
        """Returns the result that another of the layers has computed for this one, unless `x` may have changed."""
        if isinstance(x, LazyResult):
            return x.columns.pop(self.path, None) if x.is_pending() else None
        given, columns, index = run.waiting.pop(self.path, (None, None, -1))
        return columns if given is x and index in self.follows else None


@dataclass
class GatedMlpRewrite(Rewrite):
    form: GateForm
    down: LinearRewrite

    def layers(self) -> Sequence[str]:
        return inside(self.path, self.form.gate), inside(self.path, self.form.up)

    def inner(self) -> Sequence[Rewrite]:
        return (self.down,)

    def call(self, run: Run) -> FusedCall | None:
        gate, up = run.modules[inside(self.path, self.form.gate)], run.modules[inside(self.path, self.form.up)]
        layers, features = ([gate], result_features(up) // 2) if gate is up else ([gate, up], result_features(up))
        for layer in layers:
            if layer._answers_in_weight_dtype or layer.spec.activation or communicates(layer):
                return None
        biases = [layer._parameter("bias") for layer in layers]
        if gate is up and biases[0] is not None:
            biases = list(biases[0].chunk(2))
        parameters = {role: bias for role, bias in zip(("gate.bias", "up.bias"), biases) if bias is not None}
        if (joint := joint_operand(layers)) and joint[2].paired:
            return FusedSpec(joint[1], "", self.form.activation), {**parameters, "weight": joint[0]}, features
        (gate_weight, gate_options, gate_part), (up_weight, options, part) = gate._operand(), up._operand()
        if gate_part or part or (gate is up and up.is_quantized):
            return None
        weights = up_weight.chunk(2) if gate is up else (gate_weight, up_weight)
        parameters = {**parameters, "gate.weight": weights[0], "up.weight": weights[1]}
        return FusedSpec(options, gate_options, self.form.activation), parameters, features

    def fused(self, run: Run, x: Any) -> Any:
        call = self.call(run)
        return None if call is None else self.down.take(run, _lazy(call, x).value())
