"""The steps of a fused block where gradients are needed. They follow autocast, and take layers with LoRA adapters."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...precision import Precision
from ..dtensors import ACTIVATIONS
from ..hooks import has_hooks
from ..linear import Linear
from ..operators import autocast, autocast_dtype
from ..spec import FusedSpec, TrainingSpec
from ..training import trained
from .adapters import Adapter, is_idle, is_lora_layer, plain_adapter
from .lazy import LazyResult, computed
from .rewrites import (
    FusedCall,
    GatedMlpRewrite,
    JoinedRewrite,
    LinearRewrite,
    NormRewrite,
    Parameters,
    Rewrite,
    Run,
    after_norm,
    joint_bias,
    joint_operand,
)


class _WaitingNorm(LazyResult):
    def __init__(self, call: FusedCall, x: Tensor, alone: Callable[[], Tensor]) -> None:
        super().__init__(call[0], x, call[1], call[2])
        self._alone = alone

    def plus(self, residual: Tensor | None) -> Tensor:
        return self._alone()


class _WaitingProduct(LazyResult):
    def __init__(self, call: FusedCall, x: Tensor, dtype: torch.dtype, details: tuple[str, bool, str]) -> None:
        super().__init__(call[0], x, call[1], call[2])
        self.dtype, self.spec = dtype, TrainingSpec(call[0], details[0], str(dtype), details[1], details[2])

    def takes_as_residual(self, other: Any) -> bool:
        """Under autocast the residual may be float32, and the sum then is too."""
        is_alike = type(other) is Tensor and (other.shape, other.device) == (self.shape, self.device)
        is_wider = is_alike and other.dtype is torch.float32 and self.dtype.itemsize == 2
        return is_alike and (is_wider or other.dtype is self.dtype) and self.is_pending()

    def plus(self, residual: Tensor | None) -> Tensor:
        inputs = {"x": self.x} if residual is None else {"x": self.x, "residual": residual}
        return trained(self.spec, {**inputs, **self.parameters})


def _dtype_of_products(x: Any) -> torch.dtype:
    return autocast_dtype(x.dtype, x.device) or x.dtype


def is_plain(layer: Any) -> bool:
    return type(layer) is Linear and not (layer.spec.activation or layer._answers_in_weight_dtype or has_hooks(layer))


def _waiting(call: FusedCall, layers: Sequence[Any], x: Any, *details: Any) -> _WaitingProduct | None:
    """Returns None unless the call takes these weights' dtypes. `details` are the other fields of its spec."""
    dtype, parameters = _dtype_of_products(x), {}
    converts = torch.is_autocast_enabled(x.device.type) and all(
        layer.spec.precision.precision in (Precision.DEFAULT, Precision.FP8) for layer in layers
    )
    for role, tensor in call[1].items():
        if role.endswith("bias"):
            parameters[role] = autocast(tensor)
        elif tensor.dtype in (dtype, torch.uint8) or (converts and tensor.dtype is torch.float32):
            parameters[role] = tensor
        else:
            return None
    call = call[0], parameters, call[2]
    if isinstance(x, LazyResult) and x.is_pending_norm():
        return _WaitingProduct(after_norm(call, x.recipe, x.parameters), x.x, dtype, details)
    return _WaitingProduct(call, autocast(computed(x)), dtype, details)


def _weights_of(layers: list[Any]) -> tuple[Parameters, str, bool] | None:
    """Returns the weights of layers that can run as one, their options, and whether their outputs are paired."""
    if joint := joint_operand(layers):
        return {"weight": joint[0]}, joint[1], joint[2].paired
    weights, options, parts = zip(*[layer._operand() for layer in layers])
    if any(parts) or any(each != options[0] for each in options):
        return None
    if len(layers) == 1:
        return {"weight": weights[0]}, options[0], False
    is_dense = weights[0].dtype is not torch.uint8  # each call joins those as it converts them
    return ({f"{index}.weight": each for index, each in enumerate(weights)}, options[0], False) if is_dense else None


def _adapters_of(modules: list[Any], x: Any) -> dict[int, Adapter] | None:
    """Returns the layers' adapters by position, or None unless one call can take them all."""
    found = {}
    for index, module in enumerate(modules):
        if is_lora_layer(module) and not is_idle(module):
            adapter = plain_adapter(module, _dtype_of_products(x), torch.is_autocast_enabled(x.device.type))
            if adapter is None or torch.compiler.is_compiling() or has_hooks(adapter.dropout):
                return None
            if type(adapter.dropout) is not nn.Identity and (
                type(adapter.dropout) is not nn.Dropout or adapter.dropout.training
            ):
                return None
            found[index] = adapter
    return found


def _projections(run: Run, paths: Sequence[str], x: Any, may_pair: bool = False) -> _WaitingProduct | None:
    """Returns one call for the results of several layers on x side by side, with their adapters, if there is one."""
    modules = [run.modules[path] for path in paths]
    layers = [module.base_layer if is_lora_layer(module) else module for module in modules]
    if (
        not all(map(is_plain, layers))
        or not (found := _weights_of(layers))
        or (adapters := _adapters_of(modules, x)) is None
    ):
        return None
    (parameters, options, paired), sizes, bias = found, [layer.out_features for layer in layers], joint_bias(layers)
    if paired and (bias is not None or len(layers) == 1 or not may_pair):
        return None
    for index, adapter in adapters.items():
        parameters |= {f"lora.{index}.a": adapter.down, f"lora.{index}.b": adapter.up}
    factors = [adapters[index].factor if index in adapters else None for index in range(len(layers))]
    call = FusedSpec(options), parameters if bias is None else {"bias": bias, **parameters}, sum(sizes)
    return _waiting(call, layers, x, "", paired, json.dumps([sizes, factors]) if len(adapters) else "")


@dataclass
class Unfused(Rewrite):
    def fused(self, run: Run, x: Any) -> None:
        return None


@dataclass
class TrainedNorm(NormRewrite):
    def fused(self, run: Run, x: Any) -> Any:
        if (call := self.call(run)) is None:
            return None
        x, is_alike = computed(x), call[1]["gain"].dtype == x.dtype

        def alone() -> Tensor:
            # With two dtypes, only the module knows that of its result. The compiler can join a norm to its neighbours.
            if not is_alike or torch.compiler.is_compiling():
                return self.unfused(run, x)
            return trained(TrainingSpec(call[0]), {"x": x, **call[1]})

        can_wait = self.users and (is_alike or torch.is_autocast_enabled(x.device.type))
        return _WaitingNorm(call, x, alone) if can_wait else alone()


@dataclass
class TrainedLinear(LinearRewrite):
    def fused(self, run: Run, x: Any) -> Any:
        product = _projections(run, [self.path], x)
        return product if self.takes_residual else computed(product)


@dataclass
class TrainedJoined(JoinedRewrite):
    def _results(self, run: Run, x: Any) -> Sequence[Tensor] | None:
        product = _projections(run, self.joined, x)
        sizes = [run.modules[path].out_features for path in self.joined]
        return None if product is None else product.value().split(sizes, -1)

    def fused(self, run: Run, x: Any) -> Any:
        columns = self.columns(run, x)  # autograd forbids a write to it, even where it is contiguous
        is_copied = columns is not None and self.needs_contiguous
        return columns.clone(memory_format=torch.contiguous_format) if is_copied else columns  # type: ignore[union-attr]


@dataclass
class TrainedMlp(GatedMlpRewrite):
    def _whole(self, run: Run, x: Any) -> LazyResult | None:
        layers = [run.modules[path] for path in (*self.layers(), self.down.path)]
        if not all(map(is_plain, layers)) or (first := self.call(run)) is None or (down := self.down.call(run)) is None:
            return None
        parameters = {f"up.{role}": each for role, each in first[1].items()}
        parameters |= {f"down.{role}": each for role, each in down[1].items()}
        weights = [each for role, each in parameters.items() if role.endswith("weight")]
        if any(each.dtype != weights[0].dtype for each in weights) or layers[0].spec.text != layers[1].spec.text:
            return None
        if weights[0].dtype is torch.uint8 and any(each.requires_grad for each in parameters.values()):
            return None  # a quantized MLP gives no gradient for a bias
        return _waiting((first[0], parameters, down[2]), layers, x, down[0].options, False, "")

    def fused(self, run: Run, x: Any) -> Any:
        if product := self._whole(run, x):
            return product if self.down.takes_residual else product.value()
        paths = list(dict.fromkeys(self.layers()))
        if torch.compiler.is_compiling() or (both := _projections(run, paths, x, may_pair=True)) is None:
            gates, ups = self._halves(run, paths, computed(x))
            return self.down.take(run, ACTIVATIONS[self.form.activation](gates) * ups)
        spec = TrainingSpec(FusedSpec(gate_activation=self.form.activation), paired=both.spec.paired)
        return self.down.take(run, trained(spec, {"x": both.value()}))

    def _halves(self, run: Run, paths: list[str], x: Tensor) -> Sequence[Tensor]:
        results = [Unfused(path).unfused(run, x) for path in paths]
        return results if len(paths) > 1 else results[0].chunk(2, -1)


def for_training(step: Rewrite) -> Rewrite:
    if isinstance(step, GatedMlpRewrite):
        return TrainedMlp(step.path, step.form, TrainedLinear(**vars(step.down)))
    kinds: dict[type, type] = {NormRewrite: TrainedNorm, LinearRewrite: TrainedLinear, JoinedRewrite: TrainedJoined}
    return kinds[type(step)](**vars(step)) if type(step) in kinds else Unfused(step.path)
