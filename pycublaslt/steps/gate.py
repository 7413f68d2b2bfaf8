"""`activation(gate) * up` and its gradients, as a kernel of its own."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..dtypes import DType
from ..runtime.compiler import Specialization
from ..runtime.devices import Device
from ..runtime.launch import Grid, KernelLaunch
from ..runtime.programs import Program
from ..views import View, ceil_div
from . import host
from .activations import ACTIVATIONS, activate, sigmoid, slope
from .epilogue import Terms
from .host import Values
from .step import (
    RUN,
    arguments_with_matrices,
    base_pointers,
    is_bytewise,
    is_vectorized,
    type_settings,
    values_of_matrices,
)

# A paired product has this many columns of the gate, then the same ones of the up projection, and so on. They are rows
# r and r + 8 of a slab of the weight, whose sums pycublaslt's kernels hold in one thread.
PAIRED_RUN = RUN
IDENTITY = "identity"  # the option of a gate without an activation

ROLES = ("gate", "up", "gate_bias", "up_bias", "dy", "out", "gate_grad", "up_grad")  # as in gate.cu
ARGUMENTS = arguments_with_matrices(ROLES, "rows", "columns", "runs")
_WRITTEN = ("out", "gate_grad", "up_grad")
_THREADS = 256


CLAMP_MODES = ("input", "output", "soft")  # numbered in this order in gating.cuh


class Clamps(NamedTuple):
    """The constants that turn a SiLU gate into a clamped SwiGLU. `lt.ClampedSwiglu` has the formulas."""

    limit: float
    alpha: float
    up_offset: float = 1.0
    mode: str = "input"
    up_limit: float | None = None

    @property
    def limits(self) -> tuple[float, float]:
        return self.limit, self.up_limit or self.limit

    def stored(self) -> tuple[float | str | None, ...]:
        """Returns the fields for a cache key or a pickle. gpt-oss's form has only the first two."""
        return self[:2] if self == Clamps(*self[:2]) else tuple(self)


def gating_settings(activation: str | None, clamps: Clamps | None) -> dict[str, int | str]:
    """Returns the compile-time settings of gating.cuh."""
    settings: dict[str, int | str] = {"activation": ACTIVATIONS.index(activation)}
    if clamps:
        constants = zip(("limit", "up_limit", "alpha", "up_offset"), (*clamps.limits, clamps.alpha, clamps.up_offset))
        settings |= {f"clamp_{name}": float(value).hex() for name, value in constants}
        settings["clamp_mode"] = CLAMP_MODES.index(clamps.mode)
    return settings


def _swish(clamps: Clamps, x: Values) -> Values:
    return activate("silu", clamps.alpha * x) / clamps.alpha


def gating(activation: str | None, clamps: Clamps | None, gate: Values, up: Values) -> tuple[Values, Values]:
    """Returns the two factors of the result."""
    if clamps is None:
        return activate(activation, gate), up
    limit, up_limit = clamps.limits
    if clamps.mode == "soft":
        capped, capped_up = limit * np.tanh(gate / limit), up_limit * np.tanh(up / up_limit)
        return capped * sigmoid(clamps.alpha * gate), capped_up + clamps.up_offset
    other = np.clip(up, -up_limit, up_limit) + clamps.up_offset
    if clamps.mode == "input":
        return _swish(clamps, np.minimum(gate, limit)), other
    return np.minimum(_swish(clamps, gate), limit), other


def _slopes(activation: str | None, clamps: Clamps | None, gate: Values, up: Values) -> tuple[Values | int, ...]:
    """Returns the derivatives of the gate's two factors."""
    if clamps is None:
        return slope(activation, gate) if activation else 1, 1
    limit, up_limit = clamps.limits
    if clamps.mode == "soft":
        tanh, share = np.tanh(gate / limit), sigmoid(clamps.alpha * gate)
        return share * (1 - tanh**2 + limit * tanh * clamps.alpha * (1 - share)), 1 - np.tanh(up / up_limit) ** 2
    is_clamped = (gate if clamps.mode == "input" else _swish(clamps, gate)) > limit
    return np.where(is_clamped, 0, slope("silu", clamps.alpha * gate)), ~(abs(up) > up_limit)


def activation_named(option: str | None) -> str | None:
    return None if option == IDENTITY else option


def unpaired(value: Values) -> tuple[Values, Values]:
    is_up = np.arange(value.shape[-1]) // PAIRED_RUN % 2 == 1
    return value[..., ~is_up], value[..., is_up]


def in_turns(gate: Values, up: Values) -> Values:
    """Interleaves two halves, which is the inverse of `unpaired`."""
    runs = [half.reshape(-1, PAIRED_RUN) for half in (gate, up)]
    return np.hstack(runs).reshape(*gate.shape[:-1], 2 * gate.shape[-1])


def _with_biases(gate: Values, up: Values, terms: Terms) -> tuple[Values, Values]:
    if "gate_bias" in terms:
        gate = gate + terms["gate_bias"]
    return gate, up + terms["up_bias"] if "up_bias" in terms else up


def apply_gate(value: Values, terms: Terms) -> Values:
    return activate(activation_named(terms.options["gate_activation"]), terms["gate"]) * value


def apply_paired_gate(value: Values, terms: Terms) -> Values:
    gate, up = _with_biases(*unpaired(value), terms)
    return activate(activation_named(terms.options["paired_gate_activation"]), gate) * up


class Gate(NamedTuple):
    """The kernel that applies a gate or its derivative.

    `views` are "gate", "up" and any biases, with "out", or "dy" and the two gradients, or all of those.

    They have at most one batch axis. If `paired`, "gate" and "gate_grad" stand for whole products with both halves.
    """

    views: Mapping[str, View]
    activation: str | None
    paired: bool = False
    clamps: Clamps | None = None

    def __str__(self) -> str:
        return f"gate kernel: {self.activation or IDENTITY}{' and its gradients' if 'dy' in self.views else ''}"

    def program(self, device: Device) -> Program:
        views, like = dict(self.views), self.views.get("out") or self.views["dy"]
        if not like.size:
            return Program()
        if device.is_host:
            return host.program(views, _WRITTEN, self.compute)
        for first, second in (("gate", "up"), ("gate_grad", "up_grad")):
            if self.paired and first in views:
                views[second] = views[first].narrow(-1, PAIRED_RUN, views[first].shape[-1])
        kernel = Specialization.of(
            "gate",
            ARGUMENTS,
            **type_settings(ROLES, views),
            real="double" if any(view.dtype is DType.FP64 for view in views.values()) else "float",
            **gating_settings(self.activation, self.clamps),
            paired=self.paired,
            vectorized=all(map(is_vectorized, views.values())),
            bytewise=is_bytewise(views.values()),
        )
        rows, columns = like.shape[-2:]
        runs = like.size // columns * ceil_div(columns, RUN)
        constants = {"rows": rows, "columns": columns, "runs": runs} | values_of_matrices(ROLES, views)
        return KernelLaunch(kernel, Grid(ceil_div(runs, _THREADS), _THREADS), base_pointers(views), constants).program()

    def compute(self, arrays: dict[str, Values], alpha: float, beta: float) -> dict[str, Values]:
        terms = Terms(arrays, np.float64)
        gate, up = _with_biases(*(unpaired(terms["gate"]) if self.paired else (terms["gate"], terms["up"])), terms)
        activated, other = gating(self.activation, self.clamps, gate, up)
        results = {"out": activated * other}
        if "dy" in terms:
            gate_slope, up_slope = _slopes(self.activation, self.clamps, gate, up)
            results["gate_grad"] = terms["dy"] * other * gate_slope
            results["up_grad"] = terms["dy"] * activated * up_slope
            if self.paired:
                results["gate_grad"] = in_turns(results["gate_grad"], results["up_grad"])
        return results


def separate(views: Mapping[str, View], option: str) -> Gate:
    """Returns the step of the stage "gate"."""
    return Gate({"up" if role == "source" else role: view for role, view in views.items()}, activation_named(option))


def paired(views: Mapping[str, View], option: str) -> Gate:
    """Returns the step of the stage "paired_gate"."""
    renamed = {"gate" if role == "source" else role: view for role, view in views.items()}
    return Gate(renamed, activation_named(option), paired=True)
