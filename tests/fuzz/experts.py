"""Random grouped products and mixtures of experts, for `products.py` to run. Both have the methods of its `Case`."""

import numpy as np

import pycublaslt as lt
from pycublaslt.planning.candidates import Candidate, compile_all
from tests.support import oracle
from tests.support.experts import Mixture, assert_close, formed_on, random_stack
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
        self.expectations = {}

    def expected(self, route):
        """For each group."""
        if (formed := formed_on(route, self.arrays["b"], self.dtype)) not in self.expectations:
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
        *groups, rest = np.split(self.backend.get(lt.grouped_matmul(**self.arrays, out=out, tune=choice)), self.ends)
        for expected, found in zip(self.expected(choice["route"]), groups, strict=True):
            expected.check(found)
        assert not rest.astype(np.float64).any(), "rows past the last group are not zero"
        self.backend.assert_guards_intact(out)

    def check_inputs(self):
        self.backend.assert_unchanged(*(each for each in self.arrays.values() if id(each) in self.backend.images))


class MixtureCase:
    """By the default rule. Its choices are only the two passes."""

    def __init__(self, backend, seed):
        draw = Draw(seed, 4)
        policy, dtype, options = _format(draw, seed)
        count, width, inner = draw.pick(1, 3, 8, 20), draw.pick(64, 200, 648), draw.pick(35, 72, 256)
        activation, gated = draw.pick(("silu", True), ("silu", True), (lt.ClampedSwiglu(50), True), ("gelu", False))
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
        if choice["route"] == "experts":
            return mixture.check(*self.inputs)
        dy = oracle.random(self.inputs[0].shape, mixture.dtype, 9)
        grads = mixture.layer.backward(backend.put(dy), mixture.layer.forward_train(*map(backend.put, self.inputs))[1])
        assert_close(backend.get(grads.input), mixture.exact(*self.inputs, dy)[0], dy.dtype)

    def check_inputs(self):
        backend = self.mixture.backend
        backend.assert_unchanged(*(each for each in self.mixture.arrays.values() if id(each) in backend.images))


def experts_case(backend, seed):
    return (GroupedCase if seed % 5 else MixtureCase)(backend, seed)
