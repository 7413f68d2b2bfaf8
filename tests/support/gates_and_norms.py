"""Layers with a gate or a norm, beside their formula in a wider type."""

import functools

import ml_dtypes
import numpy as np

import pycublaslt as lt
from pycublaslt.calls.operands import common_device, describe, read
from pycublaslt.layers.operations.passes import Pass
from pycublaslt.planning.plan import views_of
from pycublaslt.runtime import devices, scratch
from tests.support import oracle
from tests.support.backends import GUARD_BYTE
from tests.support.oracle import NAMES, Expected, poisoned, random
from tests.support.weights import expected_on, random_weight

STEEPEST = 1.2  # no activation's slope is larger


def normed(x, gain, eps=1e-6, offset=0.0):
    """The norm in `x`'s type, and how far off each element may be: one near a tie can round either way."""
    wide = x.astype(np.longdouble)
    exact = wide / np.sqrt((wide**2).mean(-1, keepdims=True) + eps) * (offset + gain.astype(np.longdouble))
    exact, margin = exact.astype(np.float64), 2.0**-48 if x.dtype == np.float64 else 2.0**-18
    high, low = ((exact * (1 + sign * margin)).astype(x.dtype).astype(np.float64) for sign in (1, -1))
    return exact.astype(x.dtype), abs(high - low)


class ExpectedGate(Expected):
    """`activation(gate) * up + residual`. Each half's error is carried through the other's size."""

    def __init__(self, gate, up, activation, residual):
        self.products, self.dtype, self.divisor = max(gate.products, up.products, key=oracle.LIMITS.get), up.dtype, 1
        activated = oracle.activate(activation, gate.value)
        self.value = self.unscaled = activated * up.value + (0 if residual is None else residual.astype(up.value.dtype))
        self.terms = STEEPEST * gate.terms * abs(up.value) + abs(activated) * up.terms
        gate_slack = STEEPEST * gate.slack
        if activation not in (None, "relu"):
            gate_slack = gate_slack + oracle.ACTIVATION_TERMS.get(self.products, 2**-16) * abs(gate.value)
        self.slack = gate_slack * (abs(up.value) + up.slack) + abs(activated) * up.slack


def poison_scratch():
    """Or an earlier candidate's result could stand in for one that is never written."""
    import cupy

    arena = scratch.arena_for(devices.get_device(0), 0, capturing=False)
    cupy.cuda.runtime.memset(arena.reserve(32 << 20), GUARD_BYTE, arena.size)


class Subject:
    """A `Gated`, or a `Linear` if not `gated`, with random parameters.

    `biases` and `weight_options` have an entry for each half: a type or None, and arguments of `random_codes`.
    """

    def __init__(
        self, backend, n, k, policy=None, dtype="bf16", *, gated=True, activation="silu", biases=(None, None),
        gain=None, eps=1e-6, offset=0.0, precision=None, weight_options=({}, {}),
    ):  # fmt: skip
        self.backend, self.policy, self.dtype, self.activation = backend, policy, dtype, activation
        self.gain, self.norm_options, self.precision = gain, (eps, offset), precision
        self.norm = None if gain is None else lt.RMSNorm(backend.put(gain), eps, offset)
        self.weights, self.values, self.biases = [], [], []
        for seed in range(2 if gated else 1):
            if policy:
                options = {"scale_type": "fp16" if dtype == "fp16" else "bf16"} | weight_options[seed]
                weight, values = random_weight(backend, policy, n, k, seed=seed, **options)
            else:
                weight = backend.put(values := random((n, k), dtype, seed + 10, scale=k**-0.5))
            self.weights.append(weight)
            self.values.append(values)
            self.biases.append(biases[seed] and random((n,), biases[seed], seed + 20))
        self.placed_biases = list(map(backend.put, self.biases))

    def layer(self, tune="heuristic"):
        linear = functools.partial(lt.Linear, precision=self.precision, tune=tune)
        first, *second = zip(self.weights, self.placed_biases)
        if not second:
            return linear(*first, activation=self.activation, norm=self.norm)
        return lt.Gated(linear(*first, activation=self.activation), linear(*second[0]), norm=self.norm)

    def plans(self, layer, arrays):
        """Of its products, for these very arrays."""
        arrays = arrays | layer._slots()
        operands = describe(read(arrays, arrays.values())[2])
        work = Pass(common_device(operands), views_of(operands))
        layer._operation.forward(work, operands["out"].view.dtype, False)
        return [product.plan() for product in work.products]

    def expected(self, x, choices, residual=None, out_dtype=None):
        """`choices` are those of the gate's product and of the other's, or of the one product."""
        x, doubt = (x, None) if self.gain is None else normed(x, self.gain, *self.norm_options)
        epilogue = {"activation": self.activation, "residual": residual} if len(self.values) == 1 else {}
        halves = []
        for values, bias, choice in zip(self.values, self.biases, (choices[0], choices[-1])):
            precision = ("bf16" if x.itemsize > 2 else None) if "wide" in choice else self.precision
            keywords = {"bias": bias, "out_dtype": out_dtype, "precision": precision, **epilogue}
            half = expected_on(choice["route"] if self.policy else None, x, values.T, policy=self.policy, **keywords)
            if doubt is not None:
                half.slack = half.slack + STEEPEST * doubt @ abs(values.T.astype(np.float64))
            halves.append(half)
        return halves[0] if epilogue else ExpectedGate(*halves, self.activation, residual)

    def check(self, x, pick=lambda found: found[:1], residual=None, out_dtype=None, misalign=0):
        """Runs the candidates that `pick` chooses for the last product, and returns their plans."""
        backend, blank = self.backend, poisoned((*x.shape[:-1], len(self.values[0])), out_dtype or NAMES[x.dtype])
        inputs = {"x": backend.put(x, misalign)} | ({} if residual is None else {"residual": backend.put(residual)})
        plans, expectations = [], {}
        for choice in pick(self.plans(self.layer(), inputs | {"out": backend.put(blank)})[-1].candidates()):
            layer, out = self.layer(choice), backend.put(blank)
            if backend.device == "cuda":
                poison_scratch()
            assert layer(**inputs, out=out, out_dtype=out_dtype) is out
            used = self.plans(layer, inputs | {"out": out})
            key = tuple((plan.route, "wide" in plan.choice) for plan in used)
            if key not in expectations:
                expectations[key] = self.expected(x, [plan.choice for plan in used], residual, out_dtype)
            try:
                expectations[key].check(backend.get(out))
                backend.assert_guards_intact(out)
            except AssertionError as error:
                raise AssertionError(f"{error}, with {choice}") from error
            plans.append(used[-1])
        backend.assert_unchanged(*inputs.values(), *([self.norm.gain] if self.norm else []))
        return plans


def gains(k, dtype="bf16"):
    return random((k,), dtype, 30, mean=1, scale=0.3)


def extreme_rows(k, dtype):
    """Zeros, values whose squares overflow or underflow, one outlier, and an ordinary row."""
    info, rows = ml_dtypes.finfo(oracle.TYPES[dtype]), random((6, k), "fp64", 40)
    rows[0] = 0
    rows[1] *= float(info.max) / 8
    rows[2] *= float(info.smallest_normal) * 64
    rows[3, k // 2] = float(info.max)
    rows[4] = np.sign(rows[4]) * float(info.max)
    return rows.astype(oracle.TYPES[dtype])
