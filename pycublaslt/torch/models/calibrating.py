"""Quantizes a model's layers block by block, each fitted to its inputs in the model that is quantized so far."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from ...policies import QuantPolicy
from ...progress import progress
from ...quant.quantizer import quantize
from ...runtime import cuda
from ..annotations import DuckModule
from ..calibration import samples
from ..calibration.experts import Routed, fitted_experts
from ..calibration.fitting import Statistics, has_every_token, row_factors
from ..calibration.tracing import DENSE, QUANTIZED, STREAMS, Block, Call, traced
from ..experts.calling import batched_routing
from ..experts.layout import Layout
from ..layer_types import holds_codes, is_transposed
from ..names import by_cause
from ..spec import LayerSpec
from ..transformers_private import is_transformers_model
from ..weight import QuantizedParameter
from . import tree
from .installing import install, quantized
from .selection import heads_of

Weights: TypeAlias = dict[nn.Module, dict[str, Any]]  # each module's, by their names, as the module holds them


class Target(NamedTuple):
    """A layer to calibrate, or a module of experts with its layout."""

    name: str
    policy: QuantPolicy
    layout: Layout | None = None
    read: Callable[[str], Tensor] | None = None  # gives a dense weight by name, if the module is quantized already


@contextlib.contextmanager
def _standing_in(weights: Weights) -> Iterator[None]:
    with contextlib.ExitStack() as afterwards:
        for module, own in weights.items():
            afterwards.callback(module._parameters.update, dict(module._parameters))
            module._parameters.update(own)
        yield


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modules: list[DuckModule] = list(model.modules())
    with contextlib.ExitStack() as stack, torch.inference_mode(False), torch.no_grad(), cuda.translated():
        for module in modules:
            stack.callback(setattr, module, "training", module.training)
        model.eval()
        # A block is run many times, and would add to a KV cache each time.
        for config in (module.config for module in modules if is_transformers_model(module)):
            if getattr(config, "use_cache", False):
                stack.callback(setattr, config, "use_cache", True)
                config.use_cache = False
        for kind in ("cpu", "cuda"):
            stack.enter_context(torch.autocast(kind, enabled=False))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def _upright(module: nn.Module, weight: Tensor) -> Tensor:
    """Turns a Conv1D's weight into [N, K], or back."""
    return weight.t() if is_transposed(module) else weight


class _BlockCalibration:
    """The block's modules keep their own weights, except for the moments in which a stream runs."""

    def __init__(self, block: Block, targets: Mapping[nn.Module, Target], scaling: str) -> None:
        self._block, self._targets, self._scaling = block, targets, scaling
        device = next(block.calls[0].module.parameters()).device
        for call in block.calls:
            call.bring_inputs(device, samples.room_on(device) // len(block.calls))
        dense = {module: self._dense_weights(module) for stage in block.stages for module in stage}
        self._streams: list[Weights] = [dense, dict(dense)]

    def _dense_weights(self, module: nn.Module) -> dict[str, Tensor]:
        target = self._targets[module]
        read = target.read or functools.partial(getattr, module)
        return {name: read(name).detach() for name in (target.layout.weight_names if target.layout else ["weight"])}

    def _inputs(self, layer: nn.Module) -> Iterator[tuple[Call, Tensor, list[Tensor]]]:
        """Yields, for each call that reaches a layer, its input in the dense stream and its tensors in the other."""
        for call in self._block.calls:
            with _standing_in(self._streams[QUANTIZED]):
                inputs = call.inputs_of(layer, QUANTIZED)
            if not inputs or not inputs[0].numel():
                continue
            with _standing_in(self._streams[DENSE]):
                finishes = bool(call.wanted) and layer in self._block.stages[-1]
                dense = call.inputs_of(layer, DENSE, finishes) if has_every_token(inputs[0], call) else []
            # Without the same tokens in both streams, there is no drift to make up for.
            yield call, (dense if dense and dense[0].shape == inputs[0].shape else inputs)[0], inputs

    def _statistics(self, layers: list[nn.Module]) -> Statistics:
        statistics = Statistics([_upright(each, self._streams[DENSE][each]["weight"]) for each in layers])
        for call, x, (z, *_) in self._inputs(layers[0]):
            statistics.add(x, z, row_factors(x, call))
        return statistics

    def _fit_layers(self, layers: list[nn.Module]) -> Weights:
        statistics = self._statistics(layers)
        torch.cuda.empty_cache()  # the activations' memory, in which no Hessian would fit
        weights, hessian = statistics.finished()
        return {
            layer: {"weight": quantized(weight, self._targets[layer].policy, self._scaling, hessian=hessian)}
            for layer, weight in zip(layers, weights)
        }

    def _routed(self, module: nn.Module) -> Iterator[Routed]:
        down = self._streams[DENSE][module]["down_proj"]
        for call, x, (z, *choices) in self._inputs(module):
            if not choices:  # a batched module's rows, which the routing weights have scaled already
                ids, shares = batched_routing(z, len(down))
                routed = ids[:, 0] >= 0
                x = x.where(x.any(-1, keepdim=True), z)  # where the dense stream chose another expert
                yield Routed(*(each[routed].to(down.device) for each in (x, z, ids, shares)))
                continue
            factors = row_factors(x, call)
            ids, shares = (each.reshape(len(factors), -1) for each in sorted(choices, key=Tensor.is_floating_point))
            yield Routed(
                *(each.to(down.device) for each in (x.flatten(0, -2), z.flatten(0, -2), ids, factors * shares))
            )

    def _fit_experts(self, module: DuckModule, target: Target) -> Weights:
        assert target.layout
        rounding = functools.partial(quantize, policy=target.policy, scaling=self._scaling)
        return {
            module: fitted_experts(module, target.layout, self._streams[DENSE][module], self._routed(module), rounding)
        }

    def _stand_in_for(self, module: nn.Module, weight: QuantizedParameter) -> Any:
        return weight if holds_codes(module) else _upright(module, weight._dense())

    def _advance(self) -> None:
        """Replaces each call's hidden states with its results."""
        for call in self._block.calls:
            for stream in (stream for stream in STREAMS if call.wanted and not call.results[stream]):
                with _standing_in(self._streams[stream]):
                    call.keep_results(stream)

    def run(self) -> Weights:
        results: Weights = {}
        for stage in self._block.stages:
            target = self._targets[stage[0]]
            fitted = self._fit_experts(stage[0], target) if target.layout else self._fit_layers(stage)
            for module, own in fitted.items():
                self._streams[QUANTIZED][module] = {
                    name: self._stand_in_for(module, each) for name, each in own.items()
                }
            results |= fitted
        self._advance()
        return results


def _install(results: Weights, targets: Mapping[nn.Module, Target], spec: LayerSpec) -> None:
    """Gives a block its new weights, which lie in large blocks of torch's allocator, and must not hold those.

    So they overwrite uncalibrated weights, or else pass through the CPU.
    """
    for holder in list(filter(holds_codes, results)):
        for name, weight in holder.quantized_weights().items():
            weight.copy_(results[holder][name])
        del results[holder]
    places = [(weight, weight.device) for own in results.values() for weight in own.values()]
    for weight, _ in places:
        weight._move(torch.device("cpu"), weight.dtype)
    torch.cuda.empty_cache()
    for weight, device in places:
        weight._move(device, weight.dtype)
    for module, own in results.items():
        install(module, own, spec, targets[module].layout)


def calibrate(
    model: nn.Module,
    calibration: str | samples.Batches,
    targets: Mapping[nn.Module, Target],
    scaling: str,
    spec: LayerSpec,
) -> None:
    """Installs calibrated weights in the targets, a block at a time. Any fault in the data shows before the first.

    A target that cannot be calibrated stays as it is, with a warning.
    """
    model = tree.unwrapped(model)
    with _evaluating(model):
        batches = calibration if isinstance(calibration, samples.Batches) else samples.sampled(model)
        blocks = traced(model, batches, targets.keys(), heads_of(model))
        reached = {module for block in blocks for stage in block.stages for module in stage}
        if left := [target.name for module, target in targets.items() if module not in reached]:
            causes = by_cause(dict.fromkeys(left, "not called on this sample, or called from several places"))
            warnings.warn(f"these weights are quantized without calibration: {causes}", stacklevel=3)
        for block in progress(blocks, "calibrating", "blocks"):
            _install(_BlockCalibration(block, targets, scaling).run(), targets, spec)
            block.calls.clear()
    torch.cuda.empty_cache()
