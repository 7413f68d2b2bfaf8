"""The steps of a fused block where gradients are needed. They follow autocast, and take layers with LoRA adapters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...precision import Precision
from ..linear import Linear
from ..operators import autocast
from ..spec import FusedSpec, TrainingSpec
from ..training import trained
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
)


class _WaitingNorm(LazyResult):
    def __init__(self, call: FusedCall, x: Tensor, alone: Callable[[], Tensor]) -> None:
        super().__init__(call[0], x, call[1], call[2])
        self._alone = alone

    def plus(self, residual: Tensor | None) -> Tensor:
        return self._alone()


class _WaitingProduct(LazyResult):
    def __init__(self, call: FusedCall, x: Tensor, down_options: str, dtype: torch.dtype) -> None:
        super().__init__(call[0], x, call[1], call[2])
        self.dtype, self._spec = dtype, TrainingSpec(call[0], down_options, str(dtype))

    def takes_as_residual(self, other: Any) -> bool:
        """Under autocast the residual may be float32, and the sum then is too."""
        is_alike = type(other) is Tensor and (other.shape, other.device) == (self.shape, self.device)
        is_wider = is_alike and other.dtype is torch.float32 and self.dtype.itemsize == 2
        return is_alike and (is_wider or other.dtype is self.dtype) and self.is_pending()

    def plus(self, residual: Tensor | None) -> Tensor:
        inputs = {"x": self.x} if residual is None else {"x": self.x, "residual": residual}
        return trained(self._spec, {**inputs, **self.parameters})


def _dtype_of_products(x: Any) -> torch.dtype:
    is_cast = torch.is_autocast_enabled(x.device.type) and x.dtype is not torch.float64
    return torch.get_autocast_dtype(x.device.type) if is_cast else x.dtype


def _are_plain(layers: Sequence[Any]) -> bool:
    return all(type(layer) is Linear and not layer.spec.activation for layer in layers)


def _waiting(call: FusedCall, layers: Sequence[Any], x: Any, down_options: str = "") -> LazyResult | None:
    """Returns None unless the call has every gradient that these layers need, and takes their weights' dtypes."""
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
        return _WaitingProduct(after_norm(call, x.recipe, x.parameters), x.x, down_options, dtype)
    return _WaitingProduct(call, autocast(computed(x)), down_options, dtype)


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
        layers = [run.modules[self.path]]
        call = self.call(run) if _are_plain(layers) else None
        product = call and _waiting(call, layers, x)
        return product if self.takes_residual else computed(product)


@dataclass
class TrainedJoined(JoinedRewrite):
    """Dense layers keep their own weights, which each call joins as it converts them."""

    def _call_of_dense(self, layers: list[Any]) -> FusedCall | None:
        if any(layer.is_quantized or layer.spec.text != layers[0].spec.text for layer in layers):
            return None
        parameters: Parameters = {} if (bias := joint_bias(layers)) is None else {"bias": bias}
        parameters |= {f"{index}.weight": layer._parameter("weight") for index, layer in enumerate(layers)}
        return FusedSpec(layers[0].spec.text), parameters, sum([layer.out_features for layer in layers])

    def _results(self, run: Run, x: Any) -> Sequence[Tensor] | None:
        layers = [run.modules[path] for path in self.joined]
        call = (self._call_of_dense(layers) or self.call(run)) if _are_plain(layers) else None
        if not (product := call and _waiting(call, layers, x)):
            return None
        return product.value().split([layer.out_features for layer in layers], -1)

    def fused(self, run: Run, x: Any) -> Any:
        columns = self.columns(run, x)  # autograd forbids a write to it, even where it is contiguous
        is_copied = columns is not None and self.needs_contiguous
        return columns.clone(memory_format=torch.contiguous_format) if is_copied else columns  # type: ignore[union-attr]


@dataclass
class TrainedMlp(GatedMlpRewrite):
    def _whole(self, run: Run, x: Any) -> LazyResult | None:
        layers = [run.modules[path] for path in (*self.layers(), self.down.path)]
        if not _are_plain(layers) or (first := self.call(run)) is None or (down := self.down.call(run)) is None:
            return None
        parameters = {f"up.{role}": each for role, each in first[1].items()}
        parameters |= {f"down.{role}": each for role, each in down[1].items()}
        weights = [each for role, each in parameters.items() if role.endswith("weight")]
        if any(each.dtype != weights[0].dtype for each in weights) or layers[0].spec.text != layers[1].spec.text:
            return None
        if weights[0].dtype is torch.uint8 and any(each.requires_grad for each in parameters.values()):
            return None  # a quantized MLP gives no gradient for a bias
        return _waiting((first[0], parameters, down[2]), layers, x, down[0].options)

    def fused(self, run: Run, x: Any) -> Any:
        if product := self._whole(run, x):
            return product if self.down.takes_residual else product.value()
        if torch.compiler.is_compiling():
            return None
        gate, up = self.layers()
        results = [Unfused(path).unfused(run, computed(x)) for path in dict.fromkeys((gate, up))]
        gates, ups = results[0].chunk(2, -1) if gate == up else results
        hidden = trained(TrainingSpec(FusedSpec(gate_activation=self.form.activation)), {"x": gates, "up": ups})
        return self.down.take(run, hidden)


def for_training(step: Rewrite) -> Rewrite:
    if isinstance(step, GatedMlpRewrite):
        return TrainedMlp(step.path, step.form, TrainedLinear(**vars(step.down)))
    kinds: dict[type, type] = {NormRewrite: TrainedNorm, LinearRewrite: TrainedLinear, JoinedRewrite: TrainedJoined}
    return kinds[type(step)](**vars(step)) if type(step) in kinds else Unfused(step.path)
