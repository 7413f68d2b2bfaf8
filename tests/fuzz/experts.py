"""Random grouped products and mixtures of experts, for `products.py` to run. Both have the methods of its `Case`."""

import functools

import ml_dtypes
import numpy as np

import pycublaslt as lt
from pycublaslt.planning.candidates import Candidate, compile_all
from tests.support import oracle
from tests.support.experts import Mixture, formed_on, random_stack
from tests.support.problems import Draw
from tests.support.weights import CODE_NAMES


def _format(draw, seed):
    """Each format costs dozens of compilations, so 100,000 seeds in a row share one for each code, and a dense one."""
    kind = Draw(seed // 100_000, number := int(draw.generator.integers(len(CODE_NAMES) + 1)), 3)
    dtype, code = kind.pick("bf16", "bf16", "fp16"), (*CODE_NAMES, None)[number]
    if code is None:
        return None, dtype, {}
    policy = lt.QuantPolicy(code, kind.pick(None, 16, 32, 64, 128, 128), "int" in code and kind.chance(0.5))
    return policy, dtype, {"order_seed": seed if kind.chance(0.2) else None}


class GroupedCase:
    def __init__(self, backend, seed):
        self.backend, draw = backend, Draw(seed, 3)
        policy, self.dtype, options = _format(draw, seed)
        count, n, k = draw.pick(1, 2, 7, 33), draw.pick(8, 40, 101, 264, 520), draw.pick(7, 64, 200, 328, 1032)
        stack, values = random_stack(backend, policy, count, n, k, self.dtype, seed, **options)
        b, self.values = (
            (stack, values) if draw.chance(0.2) else (stack.mT if policy else stack.swapaxes(1, 2), values.mT)
        )
        rows = draw.pick(1, 5, 17, 70, 300, 700)
        self.a = draw.values((rows, self.values.shape[1]), self.dtype)
        offsets = np.sort(draw.generator.integers(rows + 1 + rows // 8, size=count))
        offsets[draw.generator.random(count) < 0.05] = draw.pick(-1, 0, 2**31 - 1)
        self.ends = np.maximum.accumulate(offsets.clip(0, rows))
        self.epilogue = {"bias": draw.values(self.values.shape[::2], "fp32"), "activation": "silu"} if seed % 4 else {}
        self.arrays = {"a": backend.put(self.a, draw.pick(*[0] * 8, 2)), "b": b}
        self.arrays |= backend.put_all({"offsets": offsets.astype(draw.pick("i4", "i8")), **self.epilogue})
        has_fp8 = backend.device == "cpu" or backend.architecture.has_fp8
        takes_fp8 = has_fp8 and policy and policy._code.takes_fp8 and b is not stack
        if takes_fp8 and draw.chance(0.5):
            self.arrays["precision"] = lt.AMPConfig("fp8", fast_accumulation=draw.chance(0.2))
        self.expectations = {}

    def expected(self, choice):
        """For each group."""
        is_fp8 = "precision" in self.arrays and "wide" not in choice
        formed = "to fp8" if is_fp8 else formed_on(choice["route"], self.arrays["b"], self.dtype)
        if formed not in self.expectations:
            self.expectations[formed] = [
                oracle.Expected(self.a[start:end], self.values[group], formed=formed, **self._epilogue_of(group))
                for group, (start, end) in enumerate(zip([0, *self.ends], self.ends))
            ]
        return self.expectations[formed]

    def _epilogue_of(self, group):
        return self.epilogue and self.epilogue | {"bias": self.epilogue["bias"][group]}

    def choices(self):
        plan = lt.plan_matmul(**self.arrays, tune="heuristic")
        compile_all(plan._problem, map(Candidate.from_json, found := plan.candidates()))
        return found

    def check(self, choice):
        out = self.backend.put(oracle.poisoned((len(self.a), self.values.shape[2]), self.dtype))
        *groups, rest = np.split(self.backend.get(lt.matmul(**self.arrays, out=out, tune=choice)), self.ends)
        for expected, found in zip(self.expected(choice), groups, strict=True):
            expected.check(found)
        assert not rest.astype(np.float64).any(), "rows past the last group are not zero"
        self.backend.assert_guards_intact(out)

    def check_inputs(self):
        self.backend.assert_unchanged(*(each for each in self.arrays.values() if id(each) in self.backend.images))


def _squared_errors_of_expert(mixture, e, x, dy):
    """In its rows, and in their share of the input's gradient. Weights and arrays between kernels may be rounded."""
    values, z, step = {name: each[e] for name, each in mixture.values.items()}, mixture.preactivations(e, x), 1e-6
    (hidden, slopes), down = mixture.hidden(z), values["down"]
    in_z = {name: x**2 @ values[name].T ** 2 + z[name] ** 2 for name in z}
    in_hidden = hidden**2 + sum(slopes[name] ** 2 * in_z[name] for name in z)
    in_rows = (in_hidden + hidden**2) @ down.T**2 + (hidden @ down.T + values["down_bias"]) ** 2
    dh, moved = dy @ down, {name: mixture.hidden(z | {name: z[name] + step})[1] for name in z}
    in_dh, in_dx = 2 * dy**2 @ down**2 + dh**2, 0
    for name, slope in slopes.items():
        in_slope = sum(((moved[other][name] - slope) / step) ** 2 * in_z[other] for other in z)
        in_dz = (in_dh + 2 * dh**2) * slope**2 + dh**2 * in_slope
        in_dx += in_dz @ values[name] ** 2 + (dh * slope @ values[name]) ** 2
    return np.stack([in_rows, in_dx])


def squared_errors(mixture, x, ids, weights, dy):
    """For each element of the result and of the input's gradient, the sum of squares of all that rounding scales."""
    x, dy, total = x.astype(np.float64), dy.astype(np.float64), np.zeros((2, *x.shape))
    for e in range(mixture.count):
        shares = (weights * (ids == e)).sum(axis=1, keepdims=True)  # an id that comes twice repeats its errors
        own = shares[:, 0] != 0
        total[:, own] += shares[own] ** 2 * _squared_errors_of_expert(mixture, e, x[own], dy[own])
    return total


def assert_only_rounded(squares, actual, exact, dtype):
    """A rounding's standard deviation is at most 0.29 eps, and 0.21 on average, so this allows seven of them."""
    wrong = ~(
        abs(actual.astype(np.float64) - exact) <= 1.5 * float(ml_dtypes.finfo(dtype).eps) * np.sqrt(squares + exact**2)
    )
    assert not wrong.any(), f"{wrong.sum()} of {wrong.size} are wrong: {actual[wrong][:3]}, not {exact[wrong][:3]}"


class MixtureCase:
    """By the default rule. Its choices are only the two passes."""

    def __init__(self, backend, seed):
        draw = Draw(seed, 4)
        policy, dtype, options = _format(draw, seed)
        count, width, inner = draw.pick(1, 3, 8, 20, 70), draw.pick(64, 200, 648, 648), draw.pick(35, 72, 256)
        clamp = lt.ClampedSwiglu(50, mode=draw.pick("input", "output", "soft"))
        activation, gated = draw.pick(("silu", True), ("silu", True), (clamp, True), ("gelu", False), ("relu2", False))
        self.mixture = Mixture(backend, policy, count, width, inner, dtype, activation, gated, seed % 3 == 0, **options)
        shape = draw.pick(1, 1, 2, 9, 40, 150), draw.pick(1, 2, 4, 8)
        ids = draw.generator.integers(-1, count + 1, size=shape).astype(draw.pick("i4", "i8"))
        self.inputs = (
            oracle.random((shape[0], width), dtype, seed),
            ids,
            draw.generator.uniform(0.2, 1, shape).astype("f4"),
        )

    def choices(self):
        return [{"route": "experts"}, {"route": "experts, backward"}]

    def check(self, choice):
        mixture, backend = self.mixture, self.mixture.backend
        dy = oracle.random(self.inputs[0].shape, mixture.dtype, 9)
        in_y, in_dx = squared_errors(mixture, *self.inputs, dy)
        if choice["route"] == "experts":
            return mixture.check(*self.inputs, compare=functools.partial(assert_only_rounded, in_y))
        grads = mixture.layer.backward(backend.put(dy), mixture.layer.forward_train(*map(backend.put, self.inputs))[1])
        assert_only_rounded(in_dx, backend.get(grads.input), mixture.exact(*self.inputs, dy)[0], dy.dtype)

    def check_inputs(self):
        backend = self.mixture.backend
        backend.assert_unchanged(*(each for each in self.mixture.arrays.values() if id(each) in backend.images))


def experts_case(backend, seed):
    return (GroupedCase if seed % 5 else MixtureCase)(backend, seed)
