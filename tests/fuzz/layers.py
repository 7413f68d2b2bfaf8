"""Random layers with a gate or a norm, for `products.py` to run."""

import numpy as np

import pycublaslt as lt
from tests.support import oracle
from tests.support.gates_and_norms import Subject
from tests.support.problems import Draw, relaid


def _format(draw, seed):
    """Each format costs dozens of compilations, so 100,000 seeds in a row share seven. Two are dense."""
    kind = Draw(seed // 100_000, number := int(draw.kind.generator.integers(7)), 2)
    if number >= 5:
        dtype = draw.kind.pick("bf16", "fp16", "fp32", "fp64")
        return None, dtype, dtype, draw.kind.pick(None, None, None, "fp8" if dtype != "fp64" else None)
    code, dtype = ("int4", "fp8_e4m3", "fp4_e2m1", "int8", "nf4")[number], kind.pick("bf16", "bf16", "fp16")
    policy = lt.QuantPolicy(code, kind.pick(None, 16, 32, 64, 128, 128), "int" in code and kind.chance(0.5))
    return policy, dtype, kind.pick(dtype, dtype, "fp32"), None if number >= 3 else kind.pick(None, None, "fp8")


class LayerCase:
    """One seed's layer and input. It has the methods of `products.Case`."""

    def __init__(self, backend, seed):
        draw = Draw(seed, 2)
        policy, dtype, gain_type, precision = _format(draw, seed)
        n, k = draw.pick(8, 40, 64, 101, 264), draw.pick(7, 128, 200, 328, 1024, 2000)
        leading = (*draw.pick((), (), (), (2,)), draw.pick(1, 1, 2, 7, 8, 9, 16, 17, 33, 70, 130, 300))
        gated, normed = draw.kind.pick((True, True), (True, False), (False, True))
        differences = {"reordered": draw.chance(0.1), "global_scale": draw.pick(*[None] * 8, 0.5)}
        self.subject = Subject(
            backend, n, k, policy, dtype, gated=gated, activation=draw.kind.pick("silu", "silu", *oracle.ACTIVATIONS),
            biases=[draw.kind.pick(None, dtype, "fp32") for _ in range(2)], precision=precision,
            gain=draw.scales((k,)).astype(oracle.TYPES[gain_type]) if normed else None,
            eps=draw.pick(1e-6, 0.0, 0.5), offset=draw.pick(0.0, 1.0),
            weight_options=(differences, draw.pick(differences, {})),
        )  # fmt: skip
        x = draw.values((*leading, k), dtype, draw.pick(1.0, 100.0) if normed else 1.0)
        out_dtype = draw.kind.pick(dtype, dtype, dtype, "fp32") if dtype != "fp64" else dtype
        self.arguments = {
            "x": relaid(x, draw.generator) if draw.chance(0.2) else x,
            "residual": draw.values((*leading, n), out_dtype) if draw.chance(0.25) else None,
            "out_dtype": out_dtype,
            "misalign": draw.pick(*[0] * 8, np.dtype(x.dtype).itemsize),
        }

    def choices(self):
        found = []
        self.subject.check(pick=lambda candidates: found.extend(candidates) or [], **self.arguments)
        return found

    def check(self, choice):
        self.subject.check(pick=lambda _: [choice], **self.arguments)

    def check_inputs(self):
        backend, subject = self.subject.backend, self.subject
        backend.assert_unchanged(
            *(each for each in (*subject.weights, *subject.placed_biases) if id(each) in backend.images)
        )
