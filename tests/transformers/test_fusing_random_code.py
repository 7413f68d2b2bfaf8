"""Blocks whose forward pass is drawn at random, with branches, aliases and writes, keep their results when fused."""

import copy
import random
import runpy

import pytest

import pycublaslt as lt

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

import pycublaslt.torch as ltt  # noqa: E402
from tests.support.families import twin_of  # noqa: E402
from tests.support.tensors import assert_close, normal  # noqa: E402

NAMES = "uvw"
EXPRESSIONS = [
    *["self.norm({0})", "self.q({0})", "self.k({0})", "self.o({0})", "self.mlp({0})", "{0} + {1}"] * 3,
    *["{0}", "{0} * {1}.tanh()", "self.drop({0})", "{0} if flags[2] else {1}", "({0}, {1})[1]", "helper({0}, {1})"],
    *[
        "self.q({0}) * self.k({0}).tanh()",
        "{0} + self.mlp(self.norm({1}))",
        "{0}.view(2, 3, 4, 4).transpose(1, 2).reshape(2, 3, 16)",
    ],
]
WRITES = ["{0}.mul_(0.5)", "{0} -= 1", "{0}.data[0] = 1", "self.kept.append({0})"]
PRELUDE = """
import torch.nn.functional as F
def helper(first, second):
    return second + first
def mlp(self, x):
    return self.down(F.silu(self.gate(x)) * self.up(x))
"""


def statements(generator, count, indent, may_call):
    lines = []
    for _ in range(count):
        target, *operands = generator.choices(NAMES, k=3)
        kind = generator.random()
        if kind < 0.12 and len(indent) < 12:
            lines += [
                f"{indent}if flags[{generator.randrange(2)}]:",
                *statements(generator, 2, indent + "    ", may_call),
            ]
            lines += [f"{indent}else:", *statements(generator, 1, indent + "    ", may_call)]
        elif kind < 0.27:
            lines.append(indent + generator.choice(WRITES).format(target))
        elif kind < 0.4 and may_call:
            lines.append(f"{indent}{target}, _ = self.inner({operands[0]}, flags, v={operands[1]})")
        else:
            lines.append(f"{indent}{target} = {generator.choice(EXPRESSIONS).format(*operands)}")
    return lines


def drawn(seed, folder):
    generator = random.Random(seed)
    source = [
        PRELUDE,
        "def inner(self, u, flags, v):",
        "    w = u",
        *statements(generator, 3, "    ", False),
        "    return u, None",
    ]
    source += [
        "def outer(self, u, flags):",
        "    v = w = u",
        *statements(generator, 6, "    ", True),
        "    return u + v",
    ]
    (path := folder / f"block_{seed}.py").write_text("\n".join(source) + "\n")
    functions = runpy.run_path(path)

    def module(name, **children):
        made = type(name, (nn.Module,), {"forward": functions[name]})()
        for key, child in children.items():
            setattr(made, key, child)
        return made

    def parts():
        layers = {name: nn.Linear(16, 16) for name in ("q", "k", "o", "gate", "up", "down")}
        mlp = module("mlp", **{name: layers.pop(name) for name in ("gate", "up", "down")})
        return {"norm": nn.RMSNorm(16, 1e-3), "mlp": mlp, "drop": nn.Dropout(), "kept": [], **layers}

    torch.manual_seed(seed)
    return module("outer", inner=module("inner", **parts()), **parts()).eval()


@pytest.mark.filterwarnings("ignore:fuse found no block")
def test_random_blocks(tmp_path, calls):
    for seed in range(120):
        original = drawn(seed, tmp_path)
        model = ltt.convert(copy.deepcopy(original), lt.PerChannelInt8())
        twin, x = twin_of(original, model), normal(2, 3, 16, dtype=torch.float32)
        ltt.fuse(model)
        for flags in ((0, 0, 1), (0, 1, 0), (1, 0, 0), (1, 1, 1)):
            with torch.inference_mode():
                given = x.clone(), x.double()
                assert_close(model(given[0], flags), twin(given[1], flags), 1e-4)
            for found, exact in zip(
                [given[0], *model.kept, *model.inner.kept], [given[1], *twin.kept, *twin.inner.kept], strict=True
            ):
                assert_close(found, exact, 1e-4)
    assert {"np", "ng", "pr", "npr"} <= set(calls)
