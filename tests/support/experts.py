"""Stacks of weights, and a mixture of experts by its published formula in float64."""

import ml_dtypes
import numpy as np

import pycublaslt as lt
from tests.support import oracle
from tests.support.oracle import random
from tests.support.weights import random_codes, rounding_of, values_of


def random_stack(backend, policy, count, n, k, dtype="bf16", seed=0, order_seed=None, **options):
    """The stack and its values. Without a policy it is dense. `order_seed` gives each weight a column order."""
    if policy is None:
        values = random((count, n, k), dtype, seed, scale=k**-0.5)
        return backend.put(values), values.astype(np.float64)
    each = [random_codes(policy, n, k, scale=8 * k**-0.5, seed=1000 * seed + e, **options) for e in range(count)]
    for e, parts in enumerate(each if order_seed is not None else ()):
        parts["column_order"] = np.random.default_rng([order_seed, e]).permutation(k)
    stack = lt.QuantizedWeight.stack([lt.QuantizedWeight.from_codes(policy, **parts) for parts in each])
    return stack.to(backend.device), np.stack([values_of(policy, **parts) for parts in each])


def routing(tokens, top_k, count, seed=0):
    generator = np.random.default_rng([seed, tokens])
    ids = np.argsort(generator.random((tokens, count)))[:, :top_k].astype(np.int32)
    return ids, generator.uniform(0.2, 1, ids.shape).astype(np.float32)


def formed_on(route, b, dtype):
    """The prefill kernel rounds each term once: a group's scaled codes, or `a` times the factor of a row."""
    if not isinstance(b, lt.QuantizedWeight):
        return None
    route = route.replace(" mma", "")
    rounds = route == "grouped prefill" and (b.policy.group_size or not b._view.transposed)
    return rounding_of(b.policy, dtype, rounds, route in ("grouped prefill", "grouped decode"))


def assert_close(actual, exact, dtype):
    """Rounding to `dtype` on the way leaves errors of about half its eps times a row's typical size."""
    assert actual.shape == exact.shape
    eps = max(float(ml_dtypes.finfo(dtype).eps), 2**-46 if dtype == np.float64 else 2**-19)
    typical = np.sqrt(np.mean(exact**2, axis=-1, keepdims=True)) if exact.size else 0
    wrong = ~(abs(actual.astype(np.float64) - exact) <= eps * (4 * typical + abs(exact)))
    assert not wrong.any(), f"{wrong.sum()} of {wrong.size} are wrong: {actual[wrong][:3]}, not {exact[wrong][:3]}"


def clamped_swiglu(gate, g, u):
    """The result, and its derivatives by each half."""
    limit, alpha, up_limit = gate.limit, gate.alpha, gate.up_limit or gate.limit
    g_inside = np.minimum(g, limit) if gate.mode == "input" else g
    s = (1 + np.tanh(alpha * g_inside / 2)) / 2
    if gate.mode == "soft":
        left, right = limit * np.tanh(g / limit) * s, up_limit * np.tanh(u / up_limit) + gate.up_offset
        left_slope, right_slope = s / np.cosh(g / limit) ** 2 + alpha * left * (1 - s), np.cosh(u / up_limit) ** -2
    else:
        left, right = np.minimum(g_inside * s, limit), np.clip(u, -up_limit, up_limit) + gate.up_offset
        left_slope = (s + alpha * g_inside * s * (1 - s)) * ((g if gate.mode == "input" else left) < limit)
        right_slope = abs(u) < up_limit
    return left * right, {"gate": right * left_slope, "up": left * right_slope}


class Mixture:
    """An `lt.Experts` as `layer`, and what it should give."""

    def __init__(
        self, backend, policy, count, width, inner, dtype="bf16", activation="silu", gated=True, biases=False, **options
    ):
        self.backend, self.activation, self.count, self.dtype = backend, activation, count, dtype
        shapes = {"gate": (inner, width)} if gated else {}
        shapes |= {"up": (inner, width), "down": (width, inner)}
        self.arrays, self.values = {"gate": None}, {}
        settings = {name: options.pop(name) for name in options.keys() & {"tune", "precision"}}
        for seed, (name, shape) in enumerate(shapes.items()):
            self.arrays[name], self.values[name] = random_stack(backend, policy, count, *shape, dtype, seed, **options)
            bias = random((count, shape[0]), ("fp32", "bf16", "fp16")[seed], seed) * biases
            self.arrays[f"{name}_bias"] = backend.put(bias) if biases else None
            self.values[f"{name}_bias"] = bias.astype(np.float64)
        self.layer = lt.Experts(**self.arrays, activation=activation, **settings)

    def preactivations(self, e, x):
        halves = self.values.keys() & {"gate", "up"}
        return {name: x @ self.values[name][e].T + self.values[f"{name}_bias"][e] for name in halves}

    def hidden(self, z):
        """With its derivatives by each half's pre-activation."""
        if "gate" not in z:
            return oracle.activate(self.activation, z["up"]), {"up": oracle.slope(self.activation, z["up"])}
        if isinstance(self.activation, lt.ClampedSwiglu):
            return clamped_swiglu(self.activation, z["gate"], z["up"])
        gate = oracle.activate(self.activation, z["gate"])
        return gate * z["up"], {"gate": z["up"] * oracle.slope(self.activation, z["gate"]), "up": gate}

    def exact(self, x, ids, weights, dy=None):
        """The result or, with `dy`, the gradients of `x` and of the weights."""
        x, weights = x.astype(np.float64), weights.astype(np.float64)
        y, dx, dw = np.zeros(x.shape), np.zeros(x.shape), np.zeros(weights.shape)
        for e, slot in np.ndindex(self.count, ids.shape[-1]):
            own = ids[..., slot] == e
            if own.any():
                (hidden, slopes), w = self.hidden(self.preactivations(e, x[own])), weights[..., slot][own, None]
                result = hidden @ self.values["down"][e].T + self.values["down_bias"][e]
                y[own] += w * result
                if dy is not None:
                    dw[..., slot][own] = (dy[own].astype(np.float64) * result).sum(axis=-1)
                    dh = w * dy[own].astype(np.float64) @ self.values["down"][e]
                    dx[own] += sum((dh * slope) @ self.values[name][e] for name, slope in slopes.items())
        return y if dy is None else (dx, dw)

    def check(self, x, ids, weights, layer=None, compare=assert_close):
        backend = self.backend
        *inputs, out = map(backend.put, (x, ids, weights, oracle.poisoned(x.shape, self.dtype)))
        assert (layer or self.layer)(*inputs, out=out) is out
        compare(found := backend.get(out), self.exact(x, ids, weights), x.dtype)
        backend.assert_guards_intact(out)
        backend.assert_unchanged(*inputs)
        return found
