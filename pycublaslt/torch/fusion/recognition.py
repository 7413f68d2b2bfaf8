"""Tells what a module computes, by running its forward on made-up values. Its class's name counts for nothing."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ...steps.activations import ACTIVATIONS, activate
from ..kinds import twin_of
from ..linear import Linear

_ROWS = 12


class NormForm(NamedTuple):
    eps_name: str  # the attribute that holds it
    offset: float


class GateForm(NamedTuple):
    """The names of an MLP's layers. One layer may be both gate and up, with the gate's rows first."""

    gate: str
    up: str
    down: str
    activation: str


def _wide_values(width: int, seed: int) -> Tensor:
    """Rows from tiny to huge, which show an epsilon or a clamp."""
    values = torch.randn(1, _ROWS, width, generator=torch.Generator().manual_seed(seed), device="cpu") + 0.25
    return values.double() * torch.logspace(-7, 4, _ROWS, dtype=torch.float64, device="cpu")[:, None]


def _result_of(twin: nn.Module, x: Tensor) -> Any:
    try:
        return type(twin).forward(twin, x)
    except Exception:  # it expects something else of its input or its parts
        return None


def _agrees(found: Any, expected: Tensor, tolerance: float) -> bool:
    """Each row to within that share of its largest value."""
    if not isinstance(found, Tensor) or found.shape != expected.shape:
        return False
    return bool(((found - expected).abs() <= tolerance * expected.abs().amax(-1, keepdim=True)).all())


def norm_form(module: nn.Module) -> NormForm | None:
    """None unless it is an RMS norm over the last axis."""
    parameters = dict(module.named_parameters())
    if list(parameters) != ["weight"] or parameters["weight"].dim() != 1 or module._modules or module._buffers:
        return None
    x, gain = _wide_values(len(parameters["weight"]), 0).float(), _wide_values(len(parameters["weight"]), 1)[0, 7]
    found = _result_of(twin_of(module, _parameters=module._parameters | {"weight": gain.float()}), x.clone())
    mean_square = x.double().square().mean(-1, keepdim=True)
    numbers = {name: value for name, value in vars(module).items() if type(value) is float and 0 <= value < 1}
    for (name, eps), offset in itertools.product(numbers.items(), (0.0, 1.0)):
        if _agrees(found, x * (mean_square + eps).rsqrt() * (offset + gain), 1e-5):
            return NormForm(name, offset)
    return None


def can_stand_in_for(module: nn.Module) -> bool:
    return type(module) is Linear and not module._answers_in_weight_dtype


def gate_form(module: nn.Module) -> GateForm | None:
    """None unless it computes `down(activation(gate(x)) * up(x))` with layers of ours, and nothing more."""
    layers = {name: child for name, child in module._modules.items() if can_stand_in_for(child)}
    others = {*module.parameters(), *module.buffers()}
    others -= {tensor for layer in layers.values() for tensor in (*layer.parameters(), *layer.buffers())}
    if len(layers) not in (2, 3) or others or any(layer.activation for layer in layers.values()):
        return None
    results = {name: _wide_values(layer.out_features, seed) for seed, (name, layer) in enumerate(layers.items())}
    inputs: list[tuple[str, Tensor]] = []

    def answering(name: str) -> Callable[[Tensor], Tensor]:
        def call(x: Tensor) -> Tensor:
            inputs.append((name, x.clone()))
            return results[name].clone()

        return call

    twin = twin_of(module, _modules=module._modules | {name: answering(name) for name in layers})
    for width in {layer.in_features for layer in layers.values()}:
        inputs.clear()
        y = _result_of(twin, (x := _wide_values(width, 3)).clone())
        if sorted(name for name, _ in inputs) == sorted(layers):
            *first, (down, hidden) = inputs
            if _agrees(y, results[down], 0) and all(_agrees(given, x, 0) for _, given in first):
                return _gate_among({name: results[name] for name, _ in first}, down, hidden)
    return None


def _gate_among(results: dict[str, Tensor], down: str, hidden: Tensor) -> GateForm | None:
    halves = [(name, half) for name, result in results.items() for half in result.chunk(3 - len(results), -1)]
    orders = itertools.permutations(halves) if len(results) == 2 else [tuple(halves)]
    for ((gate_name, gate), (up_name, up)), activation in itertools.product(orders, filter(None, ACTIVATIONS)):
        with np.errstate(over="ignore"):
            activated = torch.from_numpy(activate(activation, gate.numpy()))
        if gate.shape == up.shape and _agrees(hidden, activated * up, 1e-7):
            return GateForm(gate_name, up_name, down, activation)
    return None
