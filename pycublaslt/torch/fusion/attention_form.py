"""Recognises an attention module that the single-token attention kernel can replace, by what it computes.

The interpreter establishes that its forward pass is straight-line code. A first probe, in which each column of each
projection holds its own number, shows where the queries, keys and values come from. A second one, with random values,
must then give the same result and the same new cache entries as the kernel's formula.
"""

import enum
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...steps.norm import NormOptions
from ..decoding.attention import Formula, Operands, Rotation, attend_with_torch, rms_normed
from ..hooks import has_hooks, result_features
from ..names import inside
from ..structure.interpreter import Place, checked
from ..structure.reads import Reads
from ..structure.shapes import BATCH, LENGTH, Opaque, ShapeInterpreter, StandIn
from ..transformers_private import is_attention_registry, stock_sdpa
from .functions import function_in_kernels_module, unwrapped

_LAYER_CODES = 1 << 20  # the distance between the numbers of two layers' columns. float32 holds 16 layers' exactly
_TOLERANCE = 2e-5  # some modules take the softmax or the rotation in float32


class Role(enum.Enum):
    """What an argument of the module is."""

    HIDDEN_STATES = enum.auto()
    BOOLEAN_MASK = enum.auto()
    ADDITIVE_MASK = enum.auto()
    CACHE = enum.auto()
    OTHER = enum.auto()  # which the module must not use


class Angles(NamedTuple):
    """The argument that holds the cosines and the sines."""

    entries: int


class Heads(NamedTuple):
    """Columns of a layer's result: `number` heads, which begin at `start` and lie `stride` apart."""

    layer: str
    start: int
    stride: int
    number: int

    def within(self, result: Tensor, width: int) -> Tensor:
        """Returns a view [sequences, heads, width] of a result [sequences, 1, features]."""
        step, offset = result.stride(-1), result.storage_offset()
        strides = result.stride(0), self.stride * step, step
        return result.as_strided((len(result), self.number, width), strides, offset + self.start * step)


class AttentionForm(NamedTuple):
    """What an attention module computes. Modules and parameters are named by their paths."""

    formula: Formula
    sources: tuple[Heads, ...]  # of the queries, the keys, the values and, if there are any, the gates
    width: int
    norms: tuple[str, ...]
    sinks: str | None
    output: str
    cache_index: int
    has_weights: bool  # the module also returns its attention weights, where it would otherwise return None

    def operands(
        self,
        results: Mapping[str, Tensor],
        cache: tuple[Tensor, Tensor],
        mask: Tensor,
        angles: tuple[Tensor, ...],
        parameter: Callable[[str], Tensor],
    ) -> Operands:
        queries, *others = (each.within(results[each.layer], self.width) for each in self.sources)
        named = dict(zip(("new_keys", "new_values", "gates"), others))
        named |= zip(("query_gain", "key_gain"), (parameter(inside(norm, "weight")) for norm in self.norms))
        if self.formula.rotation.columns:
            named |= zip(("cosines", "sines"), (each[:, 0] for each in angles))
        return Operands(queries, *cache, mask, **named, sinks=parameter(self.sinks) if self.sinks else None)


class AttentionModule(NamedTuple):
    """A candidate, with those of its layers and RMS norms that its block has recognised."""

    modules: Mapping[str, Any]
    path: str
    layers: tuple[str, ...]
    norms: Mapping[str, NormOptions]


def _noise(seed: int, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64, device="cpu")


class _Probe(ShapeInterpreter):
    """One run of the module, on numbered columns or on random values, with a record of what it did."""

    def __init__(self, module: AttentionModule, arguments: Mapping[Any, Any], is_random: bool) -> None:
        self._module, self._is_random, modules = module, is_random, module.modules
        self.results = {path: self._result_of_layer(index) for index, path in enumerate(module.layers)}
        self.parameters = {
            inside(path, "weight"): _noise(20 + index, len(modules[path].weight))
            for index, path in enumerate(module.norms)
        }
        own = {inside(module.path, name): each for name, each in modules[module.path].named_parameters(recurse=False)}
        self.vectors = {path: _noise(30, len(each)) for path, each in own.items() if each.dim() == 1}
        self.parameters |= self.vectors
        stand_ins: dict[str, Any] = {path: functools.partial(self._layer, path) for path in module.layers}
        stand_ins |= {path: functools.partial(self._norm, path) for path in module.norms}
        super().__init__(modules, stand_ins | {path: each.clone() for path, each in self.vectors.items()})
        self.inputs: list[tuple[str, Any, Tensor]] = []  # each call of a layer: its path, its input and its result
        self.updates: list[tuple[Tensor, Tensor, Any]] = []
        self.attended: list[tuple[Tensor, dict[str, Any]]] = []  # the queries, and the attention function's options
        self.hidden_states: object = Opaque()
        self.angles: tuple[Tensor, ...] = ()
        self.visible = (_noise(31, BATCH, 1, 1, LENGTH) > -0.5) | (torch.arange(LENGTH, device="cpu") == LENGTH - 1)
        given = {key: self._argument(each) for key, each in arguments.items()}
        tensors = [
            each
            for value in given.values()
            for each in (value if type(value) is tuple else [value])
            if type(each) is Tensor
        ]
        tensors += [self._stand_ins[path] for path in self.vectors]
        copies = [each.clone() for each in tensors]
        self.result = self.result_of(StandIn(lambda: self._forward(given)))
        if not all(map(torch.equal, tensors, copies)):
            self.result = None

    def _forward(self, given: Mapping[Any, Any]) -> Any:
        bound = self.forward_of(Place(self._module.path))
        args = [value for key, value in given.items() if type(key) is int]
        return self._call(
            unwrapped(bound.func), [*bound.args, *args], {k: v for k, v in given.items() if type(k) is str}
        )

    def _result_of_layer(self, index: int) -> Tensor:
        features = result_features(self._module.modules[self._module.layers[index]])
        if self._is_random:
            return 2 * _noise(index, BATCH, 1, features)
        return (index * _LAYER_CODES + torch.arange(features, dtype=torch.float64, device="cpu")).repeat(BATCH, 1, 1)

    def _argument(self, described: Any) -> Any:
        if isinstance(described, Angles):
            tables = [_noise(seed, BATCH, 1, described.entries) for seed in (32, 33)]
            self.angles = tuple(tables) if self._is_random else (torch.ones_like(tables[0]), 0 * tables[0])
            return tuple(each.clone() for each in self.angles)
        match described:
            case Role.HIDDEN_STATES:
                features = self._module.modules[self._module.layers[0]].in_features
                self.hidden_states = _noise(34, BATCH, 1, features)
                return self.hidden_states
            case Role.BOOLEAN_MASK:
                self.mask = self.visible
                return self.mask.clone()
            case Role.ADDITIVE_MASK:
                self.mask = _noise(35, *self.visible.shape).masked_fill(~self.visible, -1e30)
                return self.mask.clone()
            case Role.CACHE:
                self._cache = SimpleNamespace()
                return self._cache
        return Opaque() if described is Role.OTHER else described

    def _layer(self, path: str, x: Tensor) -> Tensor:
        self.inputs.append((path, x, self.results[path].clone()))
        return self.inputs[-1][2]

    def _norm(self, path: str, x: Tensor) -> Tensor:
        return (
            rms_normed(x, self.parameters[inside(path, "weight")], self._module.norms[path]) if self._is_random else x
        )

    def old_cache(self) -> tuple[Tensor, Tensor]:
        """Returns the cache before the call, with room for the new token."""
        _, heads, _, width = self.updates[0][0].shape
        return _noise(36, BATCH, heads, LENGTH, width), _noise(37, BATCH, heads, LENGTH, width)

    def _update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> tuple[Tensor, ...]:
        self.updates.append((Tensor.clone(keys), Tensor.clone(values), layer_idx))
        return tuple(torch.cat([old[:, :, :-1], new], 2) for old, new in zip(self.old_cache(), (keys, values)))

    def _attention_function(self, registry: Any, name: str, default: Any) -> StandIn:
        """Stands for the lookup of transformers' attention function. Only "sdpa" and the module's own are known."""
        function = registry.get(name)
        self.reads.add(self.reads.of_dicts, registry, name, *[function] if function else [])
        if original := getattr(function, "computes_the_same_as", None):
            return self._attention_function(registry, original, None)

        def attention(place: Place, queries: Tensor, *args: Any, **options: Any) -> Any:
            self.attended.append((Tensor.clone(queries), options))
            if function is None:
                return self._call(default, [place, queries, *args], options)
            checked(None, function is stock_sdpa() and not options.get("dropout"))
            return function(self._modules[place.path], queries, *args, **options)

        return StandIn(attention)

    def attribute(self, owner: Any, name: str) -> Any:
        if type(owner) is SimpleNamespace and owner is getattr(self, "_cache", None):
            return checked(StandIn(self._update), name == "update")
        if name == "get_interface" and is_attention_registry(owner):
            return StandIn(functools.partial(self._attention_function, owner))
        return super().attribute(owner, name)

    def global_named(self, function: FunctionType, name: str) -> Any:
        """Sees through the module that the `kernels` package makes of a function, unless a kernel has replaced it."""
        wrapper: Any = function.__globals__.get(name)
        if (wrapped := function_in_kernels_module(wrapper)) is None:
            return super().global_named(function, name)
        self.reads.add(self.reads.of_dicts, function.__globals__, name, wrapper)
        for each in (wrapper, *vars(self._modules[self._module.path]).get("_kernel_funcs", {}).values()):
            self.reads.add(self.reads.of_dicts, vars(each), "forward", *[each.forward] if has_hooks(each) else [])
            checked(None, not has_hooks(each))
        return wrapped

    def is_attention(self) -> bool:
        """Whether the run projected its input, updated the cache and attended once, and returned a last projection."""
        if type(self.result) is not tuple or len(self.result) != 2 or not hasattr(self, "mask"):
            return False
        if len(self.updates) != 1 or len(self.attended) != 1 or type(self.updates[0][2]) is not int or not self.inputs:
            return False
        *projections, (output, _, result) = self.inputs
        is_returned = self.result[0] is result and result.equal(self.results[output])
        return is_returned and all(x is self.hidden_states for _, x, _ in projections)


def _heads_in(numbers: Tensor, module: AttentionModule) -> Heads | None:
    """Reads the origin of heads [sequences, heads, 1, width] from the numbers of their first columns."""
    if numbers.dim() != 4 or not numbers.isfinite().all():
        return None
    first, second = int(numbers[0, 0, 0, 0]), int(numbers[0, min(1, numbers.shape[1] - 1), 0, 0])
    index, start = divmod(first, _LAYER_CODES)
    if not 0 <= index < len(module.layers) or second < first:
        return None
    heads = Heads(module.layers[index], start, second - first or numbers.shape[3], numbers.shape[1])
    return heads if _fits(heads, numbers.shape[3], module) else None


def _fits(heads: Heads, width: int, module: AttentionModule) -> bool:
    return heads.start + heads.stride * (heads.number - 1) + width <= result_features(module.modules[heads.layer])


def _rotations(entries: int, width: int) -> Iterator[Rotation]:
    for columns, per_pair in ((entries, False), (2 * entries, True), (entries, True)):
        if 0 < columns <= width and columns % 2 == 0:
            yield from (Rotation(columns, interleaved, per_pair) for interleaved in (False, True))
    yield Rotation()


def _candidates(module: AttentionModule, sources: list[Heads], probe: _Probe) -> Iterator[AttentionForm]:
    (queries, options), query = probe.attended[0], sources[0]
    width, output = queries.shape[-1], probe.inputs[-1][0]
    scale, cap = options.get("scaling") or width**-0.5, options.get("softcap") or 0.0
    beside = [
        Heads(path, 0, width, query.number)
        for path, _, _ in probe.inputs[:-1]
        if path not in {each.layer for each in sources}
    ]
    gates = [each for each in (query._replace(start=query.start + width), *beside) if _fits(each, width, module)]
    sinks = [path for path, each in probe.vectors.items() if len(each) == query.number]
    norms = [
        pair
        for pair in itertools.permutations(module.norms, 2)
        if all(len(module.modules[each].weight) == width for each in pair)
    ]
    rotations = _rotations(probe.angles[0].shape[-1] if probe.angles else 0, width)
    if type(scale) not in (int, float) or type(cap) not in (int, float):
        return
    for rotation, pair, gate, sink, soft_cap in itertools.product(
        rotations, [*norms, ()], [None, *gates], [*sinks, None], dict.fromkeys([cap, 0.0])
    ):
        formula = Formula(scale, soft_cap, rotation, tuple(module.norms[each] for each in pair))
        heads = (*sources, gate) if gate else tuple(sources)
        yield AttentionForm(formula, heads, width, pair, sink, output, probe.updates[0][2], probe.result[1] is not None)


def _agrees(form: AttentionForm, probe: _Probe) -> bool:
    given = form.operands(probe.results, probe.old_cache(), probe.mask, probe.angles, probe.parameters.__getitem__)
    result = attend_with_torch(form.formula, given, LENGTH - 1).reshape(BATCH, 1, -1)
    expected = result, given.keys[:, :, -1:], given.values[:, :, -1:]
    return all(
        type(found) is Tensor
        and found.shape == wanted.shape
        and wanted.isfinite().all()
        and (found - wanted).abs().max() <= _TOLERANCE * wanted.abs().max()
        for found, wanted in zip((probe.inputs[-1][1], *probe.updates[0][:2]), expected)
    )


def attention_form(module: AttentionModule, arguments: Mapping[Any, Any], reads: Reads) -> AttentionForm | None:
    """Returns None unless the module computes the kernel's formula. Either way it adds to `reads` what that rests on.

    `arguments` describes those of the call, by position or by name, as a `Role`, as `Angles` or by a plain value.
    """
    for path in module.layers:
        reads.add(reads.of_modules, path, "out_features", module.modules[path].out_features)
    numbered = _Probe(module, arguments, is_random=False)
    reads.update(numbered.reads)
    if not numbered.is_attention():
        return None
    found = [_heads_in(each, module) for each in (numbered.attended[0][0], *numbered.updates[0][:2])]
    sources, probe = [each for each in found if each], _Probe(module, arguments, is_random=True)
    if len(sources) < 3 or not probe.is_attention():
        return None
    queries, keys, values = probe.attended[0][0], *probe.updates[0][:2]
    if keys.shape != values.shape or keys.shape[-1] != queries.shape[-1] or queries.shape[1] % keys.shape[1]:
        return None
    return next((form for form in _candidates(module, sources, probe) if _agrees(form, probe)), None)
