"""Recognises a MoE block by what it computes: a router, quantized experts, and maybe a shared expert.

The interpreter establishes that its forward pass is straight-line code. What it passes to the experts for random
values then tells which router it has.
"""

import functools
import inspect
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..decoding.router import Groups, Router, RouterWeights
from ..experts.module import QuantizedExperts
from ..hooks import has_hooks
from ..linear import Linear
from ..names import inside
from ..structure.interpreter import Place
from ..structure.reads import Reads
from ..structure.shapes import BATCH, LENGTH, ShapeInterpreter
from .recognition import GateForm, gate_form

_TOLERANCE = 2e-5


class Parts(NamedTuple):
    """The paths of a MoE block's modules."""

    experts: str
    shared: str | None  # the shared expert, a gated MLP
    shared_gate: str | None  # a layer with one output, whose sigmoid multiplies the shared expert's result


class MixtureForm(NamedTuple):
    parts: Parts
    shared_form: GateForm | None
    router: Router
    router_tensors: tuple[str | None, ...]  # the paths of its `RouterWeights`
    returns_shares: bool  # its result is a pair, whose second item holds the routing weights [tokens, k]


@functools.lru_cache(16)
def _noise(seed: int, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")


def _made_up(shape: torch.Size, seed: int) -> Tensor:
    """Returns a router's weight, or a bias. The latter is negative, which shows the score of excluded groups."""
    if len(shape) == 1:
        return _noise(seed, *shape) / 5 - 0.75
    weight = _noise(seed, *shape) / math.sqrt(shape[1])
    weight[:, 0] = 1  # so that the first feature shifts all logits, which shows an epsilon
    return weight


def _is_close(found: Any, expected: Tensor) -> bool:
    if type(found) is not Tensor or found.shape != expected.shape or not expected.isfinite().all():
        return False
    return bool(((found - expected).abs() <= _TOLERANCE * expected.abs().amax(-1, keepdim=True)).all())


class _Probe:
    """One run of the block, with stand-ins for its experts, and a record of what they were given."""

    def __init__(
        self, modules: Mapping[str, Any], path: str, parts: Parts, x: Tensor, tensors: Mapping[str, Tensor]
    ) -> None:
        self.calls: list[str] = []
        self._x, self._has_other_input = x, False
        self.results = {
            part: _noise(seed, *x.shape[:-1], 1 if part == parts.shared_gate else x.shape[-1]).to(x.dtype)
            for seed, part in enumerate(parts)
            if part
        }
        stand_ins: dict[str, Any] = {part: functools.partial(self._answer, part) for part in self.results}
        stand_ins[parts.experts] = functools.partial(self._experts, parts.experts)
        copies = {name: each.clone() for name, each in tensors.items()}
        self.interpreter = ShapeInterpreter(modules, stand_ins | copies)
        self.result = self.interpreter.result_of(Place(path), given := x.clone())
        is_untouched = given.equal(x) and all(copies[name].equal(each) for name, each in tensors.items())
        if self._has_other_input or sorted(self.calls) != sorted(self.results) or not is_untouched:
            self.result = None

    def _answer(self, part: str, x: Tensor) -> Tensor:
        self.calls.append(part)
        self._has_other_input |= x.shape[-1] != self._x.shape[-1] or not x.flatten().equal(self._x.flatten())
        return self.results[part].reshape(*x.shape[:-1], -1).clone()

    def _experts(self, part: str, *args: Any, **kwargs: Any) -> Tensor:
        x, ids, shares = inspect.signature(QuantizedExperts.forward).bind(None, *args, **kwargs).args[1:]
        self.ids, self.shares = (each.reshape(self._x.shape[:-1].numel(), -1).clone() for each in (ids, shares))
        return self._answer(part, x)


def _groups(experts: int, numbers: set[float]) -> Iterator[Groups]:
    yield Groups()
    whole = sorted(each for each in numbers if type(each) is int and 0 < each < experts)
    for (kept, count), top, score in itertools.product(itertools.combinations(whole, 2), (2, 1), (-math.inf, 0.0)):
        if experts % count == 0:
            yield Groups(int(count), int(kept), top, score)


def _routers(probe: _Probe, x: Tensor, weights: RouterWeights) -> Iterator[Router]:
    """Yields the routers that choose the same experts as the probe did, with the same routing weights."""
    numbers, ordered = probe.interpreter.numbers, probe.ids.sort().values
    epsilons = [None, *sorted(float(each) for each in numbers | {0} if 0 <= each < 1)]
    for sigmoid in (False, True):
        scores = Router(probe.ids.shape[-1], sigmoid).scores(x, weights)
        for groups in _groups(len(weights.weight), numbers):
            router = Router(probe.ids.shape[-1], sigmoid, groups)
            if router.chosen(scores, weights.correction).sort().values.equal(ordered):
                for sum_eps, scale in itertools.product(epsilons, sorted(numbers | {1})):
                    router = router._replace(sum_eps=sum_eps, scale=float(scale))
                    if _is_close(probe.shares, router.shares(scores, probe.ids)):
                        yield router


def _parts_of(modules: Mapping[str, Any], path: str, reads: Reads) -> tuple[Parts, GateForm | None] | None:
    children = {inside(path, name): child for name, child in modules[path].named_children()}
    experts = [each for each, child in children.items() if type(child) is QuantizedExperts]
    if len(experts) != 1 or has_hooks(modules[experts[0]]):
        return None
    shared = [(each, form) for each in children if (form := gate_form(modules, each, reads))]
    gates = [each for each, child in children.items() if type(child) in (nn.Linear, Linear) and child.out_features == 1]
    name, form = shared[0] if shared else (None, None)
    return Parts(experts[0], name, gates[0] if gates and shared else None), form


def _router_tensors(modules: Mapping[str, Any], path: str, parts: Parts) -> dict[str, torch.Size]:
    """Returns the shapes of the tensors outside the experts that could be a router's, by their paths."""
    experts, features, _ = modules[parts.experts]._shapes["down"]
    named = itertools.chain(modules[path].named_parameters(path), modules[path].named_buffers(path))
    return {
        name: tensor.shape
        for name, tensor in named
        if tensor.shape in ((experts,), (experts, features)) and not any(name.startswith(f"{each}.") for each in parts)
    }


def _in_16_bits(
    modules: Mapping[str, Any], path: str, parts: Parts, x: Tensor, tensors: Mapping[str, Tensor]
) -> tuple[bool, bool] | None:
    """Returns whether the block rounds its logits, and whether it rounds its routing weights, to the dtype of x."""
    for dtype in (torch.bfloat16, torch.float32):  # some models keep their router in float32
        probe = _Probe(
            modules, path, parts, x[:1, :1].bfloat16(), {name: each.to(dtype) for name, each in tensors.items()}
        )
        if probe.result is not None:
            dtypes = probe.interpreter.result_dtypes
            return dtypes.get("linear", dtypes.get("matmul")) is torch.bfloat16, probe.shares.dtype is torch.bfloat16
    return None


def mixture_form(modules: Mapping[str, Any], path: str, reads: Reads) -> MixtureForm | None:
    """Returns None unless the module is a MoE block whose router is a `Router`."""
    own = Reads()
    if (found := _parts_of(modules, path, own)) is None:
        return None
    parts, shared_form = found
    shapes = _router_tensors(modules, path, parts)
    tensors = {name: _made_up(shape, 3 + index) for index, (name, shape) in enumerate(shapes.items())}
    matrices, vectors = ([name for name in shapes if len(shapes[name]) == axes] for axes in (2, 1))
    if len(matrices) != 1:
        return None
    x = _noise(9, BATCH, LENGTH, shapes[matrices[0]][1]).clone()
    x[..., 0] = -torch.linspace(0, 8, LENGTH, device="cpu").square()
    x[:, 1::2, 0] = 0
    probe = _Probe(modules, path, parts, x, tensors)
    result, *others = probe.result if type(probe.result) is tuple and len(probe.result) == 2 else (probe.result,)
    shared = probe.results[parts.shared] if parts.shared else 0
    expected = probe.results[parts.experts] + shared * (
        probe.results[parts.shared_gate].sigmoid() if parts.shared_gate else 1
    )
    if not _is_close(result, expected) or not (roundings := _in_16_bits(modules, path, parts, x, tensors)):
        return None
    for biases in dict.fromkeys(itertools.permutations([*vectors, None, None], 2)):
        names = matrices[0], *biases
        weights = RouterWeights(tensors[matrices[0]], *(tensors[each] if each else None for each in biases))
        for router in _routers(probe, x.flatten(0, 1), weights):
            if all(_is_close(each, router.with_torch(x.flatten(0, 1), weights)[1]) for each in others):
                reads.update(own), reads.update(probe.interpreter.reads)  # type: ignore[func-returns-value]
                router = router._replace(rounds_logits=roundings[0], rounds_shares=roundings[1])
                return MixtureForm(parts, shared_form, router, names, bool(others))
    return None
