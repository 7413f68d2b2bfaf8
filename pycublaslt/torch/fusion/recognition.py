"""Recognises RMS norms, gated MLPs and idle dropout by what they compute. A class's name counts for nothing.

The interpreter establishes that a forward pass is straight-line arithmetic. Its results on made-up values, in each
dtype, then tell which formula that is.
"""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ...steps.activations import ACTIVATIONS, activate
from ..annotations import DuckModule
from ..linear import Linear
from ..names import inside
from ..structure.interpreter import CASTS, ELEMENTWISE, Interpreter, Place
from ..structure.reads import Reads

Form = TypeVar("Form")


class NormForm(NamedTuple):
    eps: float
    offset: float


class GateForm(NamedTuple):
    """The names of an MLP's layers. One layer may be both gate and up, with the gate's rows first."""

    gate: str
    up: str
    down: str
    activation: str


class _Trial(NamedTuple):
    dtype: torch.dtype
    rows: tuple[int, ...]  # the axes before the last. Their number varies, which shows an operation on a fixed axis
    exponents: tuple[int, int]  # the rows' sizes span these powers of ten, which shows an epsilon
    tolerance: float

    def values(self, width: int, seed: int) -> Tensor:
        values = torch.randn(*self.rows, width, generator=torch.Generator().manual_seed(seed), device="cpu") + 0.25
        sizes = torch.logspace(*self.exponents, self.rows[-1], dtype=torch.float64, device="cpu")
        return (values * sizes[:, None]).to(self.dtype)

    def agrees(self, found: Any, expected: Tensor, tolerance: float | None = None) -> bool:
        """Whether each row is within the tolerance, as a share of its largest value."""
        if not isinstance(found, Tensor) or (found.shape, found.dtype) != (expected.shape, self.dtype):
            return False
        limit = (self.tolerance if tolerance is None else tolerance) * expected.abs().amax(-1, keepdim=True)
        return bool(((found.double() - expected.double()).abs() <= limit).all())


_TRIALS = (
    _Trial(torch.float64, (1, 12), (-7, 4), 1e-6),
    _Trial(torch.float32, (2,), (0, 0), 1e-5),
    _Trial(torch.bfloat16, (2, 1, 2), (0, 0), 2**-5),
    _Trial(torch.float16, (2,), (0, 0), 2**-8),
)


def _in_every_trial(forms_in: Callable[[_Trial, Reads], list[Form]], reads: Reads) -> Form | None:
    """Returns the first form that fits in all trials, and then adds to `reads` what the module has read."""
    own = Reads()
    forms = forms_in(_TRIALS[0], own)
    for trial in _TRIALS[1:] if forms else ():
        fitting = forms_in(trial, own)
        forms = [form for form in forms if form in fitting]
    if forms:
        reads.update(own)
    return next(iter(forms), None)


def returns_its_input(modules: Mapping[str, nn.Module], path: str, reads: Reads) -> bool:
    """Whether a module does nothing in evaluation mode, as dropout does."""
    interpreter, x = Interpreter(modules), torch.empty(0, device="cpu")
    if is_idle := interpreter.result_of(Place(path), x) is x:
        reads.update(interpreter.reads)
    return is_idle


def norm_form(modules: Mapping[str, nn.Module], path: str, reads: Reads) -> NormForm | None:
    """Returns None unless the module is an RMS norm over the last axis."""
    weight = modules[path]._parameters.get("weight")
    if weight is None or weight.dim() != 1 or modules[path]._modules:
        return None

    def forms_in(trial: _Trial, own: Reads) -> list[NormForm]:
        x, gain = trial.values(len(weight), 0), _TRIALS[1].values(len(weight), 1)[0].to(trial.dtype)
        operations = {*CASTS, *ELEMENTWISE, "mean", "rms_norm"}
        interpreter = Interpreter(modules, operations, {inside(path, "weight"): gain.clone()})
        found = interpreter.result_of(Place(path), given := x.clone())
        own.update(interpreter.reads)
        mean_square = x.double().square().mean(-1, keepdim=True)
        epsilons = sorted(float(each) for each in interpreter.numbers | {0} if 0 <= each < 1)
        return [
            NormForm(eps, offset)
            for eps, offset in itertools.product(epsilons if given.equal(x) else (), (0.0, 1.0))
            if trial.agrees(found, x.double() * (mean_square + eps).rsqrt() * (offset + gain.double()))
        ]

    return _in_every_trial(forms_in, reads)


def can_stand_in_for(module: nn.Module) -> bool:
    return type(module) is Linear and not module._answers_in_weight_dtype


def gate_form(modules: Mapping[str, DuckModule], path: str, reads: Reads) -> GateForm | None:
    """Returns None unless the module computes `down(activation(gate(x)) * up(x))` on `Linear`s, and nothing more."""
    layers = {name: child for name, child in modules[path]._modules.items() if can_stand_in_for(child)}
    if len(layers) not in (2, 3) or any(layer.activation for layer in layers.values()):
        return None

    def forms_in(trial: _Trial, own: Reads) -> list[GateForm]:
        results = {name: trial.values(layer.out_features, seed) for seed, (name, layer) in enumerate(layers.items())}
        inputs: list[tuple[str, Tensor]] = []

        def answer(name: str, x: Tensor) -> Tensor:
            inputs.append((name, Tensor.clone(x)))
            return results[name].clone()

        stand_ins = {inside(path, name): functools.partial(answer, name) for name in layers}
        interpreter = Interpreter(modules, {*CASTS, *ELEMENTWISE, "chunk", "split"}, stand_ins)
        for width in {layer.in_features for layer in layers.values()}:
            inputs.clear()
            x = trial.values(width, 3)
            y = interpreter.result_of(Place(path), given := x.clone())
            if y is not None and sorted(name for name, _ in inputs) == sorted(layers) and given.equal(x):
                *first, (down, hidden) = inputs
                if trial.agrees(y, results[down], 0) and all(trial.agrees(each, x, 0) for _, each in first):
                    own.update(interpreter.reads)
                    return _gates_among(trial, {name: results[name].double() for name, _ in first}, down, hidden)
        return []

    return _in_every_trial(forms_in, reads)


def _gates_among(trial: _Trial, results: dict[str, Tensor], down: str, hidden: Tensor) -> list[GateForm]:
    halves = [(name, half) for name, result in results.items() for half in result.chunk(3 - len(results), -1)]
    orders = itertools.permutations(halves) if len(results) == 2 else [tuple(halves)]

    def fits(gate: Tensor, up: Tensor, activation: str, columns: slice) -> bool:
        with np.errstate(over="ignore"):
            activated = torch.from_numpy(activate(activation, gate[..., columns].numpy()))
        return trial.agrees(hidden[..., columns], activated * up[..., columns])

    return [
        GateForm(gate_name, up_name, down, activation)
        for ((gate_name, gate), (up_name, up)), activation in itertools.product(orders, filter(None, ACTIVATIONS))
        if gate.shape == up.shape == hidden.shape
        and fits(gate, up, activation, slice(256))  # which rules most out at little cost
        and fits(gate, up, activation, slice(None))
    ]
