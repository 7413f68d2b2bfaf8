"""Runs a model once to learn how it calls its blocks, so that each block can then be run by itself.

A block is an element of the outermost `ModuleList` or `Sequential` around a layer, or else the layer itself. Where a
block's argument is the previous block's result, the two are linked. Every other tensor is kept on the CPU as it was.
"""

import contextlib
import itertools
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...calls.torch_private import tree_flatten, tree_leaves, tree_map, tree_unflatten
from ...errors import ArgumentError
from ...progress import progress
from ..annotations import DuckModule
from .samples import Batch

DENSE, QUANTIZED = STREAMS = range(2)  # the hidden states of the dense model, and of the one that is being made


class _Reached(BaseException):
    """Ends a forward pass that has gone far enough."""


def _stop(*_: Any) -> None:
    raise _Reached


class _Argument(NamedTuple):
    device: torch.device
    source: Tensor | int  # its values, or its place among the previous call's results


@dataclass(eq=False)
class Call:
    """One call of a block."""

    module: nn.Module
    leaves: list[Any]
    structure: Any
    inputs: list[dict[int, Tensor]]  # the previous call's `results`
    tokens: torch.Size  # the leading axes of its first float argument
    mask: Tensor | None  # of the batch's padding
    # For each stream, those of its results that the next call takes, by their places.
    wanted: set[int] = field(default_factory=set)
    results: list[dict[int, Tensor]] = field(default_factory=lambda: [{} for _ in STREAMS])

    def _value(self, leaf: Any, stream: int) -> Any:
        if not isinstance(leaf, _Argument):
            return leaf
        values = leaf.source if isinstance(leaf.source, Tensor) else self.inputs[stream][leaf.source]
        return values.to(leaf.device, non_blocking=values.is_cpu, copy=True)  # a copy, since the block may write to it

    def run(self, stream: int) -> Any:
        args, kwargs = tree_unflatten([self._value(leaf, stream) for leaf in self.leaves], self.structure)
        return self.module(*args, **kwargs)

    def inputs_of(self, layer: nn.Module, stream: int, finishes: bool = False) -> list[Tensor]:
        """Runs the block as far as one of its layers. Returns that layer's tensors, or none if it is not called.

        If it `finishes`, it goes on to `keep_results`, after which this stream cannot run again.
        """
        found: list[Tensor] = []

        def take(_: nn.Module, *arguments: Any) -> None:
            tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]
            found.extend(map(Tensor.clone, tensors) if finishes else tensors)  # the block may yet write to them
            if not finishes:
                raise _Reached

        with layer.register_forward_pre_hook(take, with_kwargs=True), contextlib.suppress(_Reached):
            (self.keep_results if finishes else self.run)(stream)
        return found

    def keep_results(self, stream: int) -> None:
        """Runs the block for the next one. The results overwrite its own inputs, or else go to the CPU.

        New tensors on a GPU would settle among the activations in torch's allocator, and hold their memory.
        """
        leaves, kept = tree_leaves(self.run(stream)), {}
        for place in self.wanted:
            result, spent = leaves[place], self.inputs[stream].get(place)
            is_alike = spent is not None and (spent.shape, spent.dtype) == (result.shape, result.dtype)
            kept[place] = self.inputs[stream][place].copy_(result) if is_alike else result.to("cpu", copy=True)
        self.results[stream].update(kept)

    def bring_inputs(self, device: torch.device, room: int) -> None:
        """Moves the previous call's results to the block's device, if they take at most `room` bytes."""
        if sum(each.nbytes for stream in self.inputs for each in stream.values()) <= room:
            for stream in self.inputs:
                stream.update({place: each.to(device) for place, each in stream.items()})


@dataclass
class Block:
    rank: int  # in the order of first calls
    calls: list[Call] = field(default_factory=list)
    stages: list[list[DuckModule]] = field(default_factory=list)  # its layers in order; those of a stage share an input


def _identity(tensor: Tensor) -> tuple[int, int]:
    """Tells a tensor from others that are alive, and from itself after a write."""
    return id(tensor), 0 if tensor.is_inference() else tensor._version


class _Tracer:
    def __init__(self) -> None:
        self.blocks: dict[nn.Module, Block] = {}
        self.owners: dict[nn.Module, Block] = {}  # of each layer that has run
        self.shared: set[nn.Module] = set()  # layers with several uses, of which calibration would see only one
        self.start_batch(None)

    def start_batch(self, mask: Tensor | None) -> None:
        self._mask = mask
        self._call: Call | None = None  # the latest
        self._is_inside = False
        # By their identity. Each entry keeps its tensor alive.
        self._results: dict[tuple[int, int], tuple[Tensor, int]] = {}
        self._copies: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}
        self._inputs: dict[nn.Module, tuple[int, int]] = {}  # of the layers in this call
        self._latest_input: Tensor | None = None

    def enter(self, module: nn.Module, *arguments: Any) -> None:
        if self._is_inside:
            return
        block = self.blocks.setdefault(module, Block(len(self.blocks)))
        leaves, structure = tree_flatten(arguments)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        previous = self._call if self._call and self.blocks[self._call.module].rank < block.rank else None
        linked = self._results if previous else {}
        self._copies = {
            key: self._copies.get(key) or (each, each.to("cpu", copy=True))
            for each in tensors
            if (key := _identity(each)) not in linked
        }
        sources = linked | self._copies
        leaves = [_Argument(e.device, sources[_identity(e)][1]) if isinstance(e, Tensor) else e for e in leaves]
        if previous:
            previous.wanted = {linked[key][1] for key in map(_identity, tensors) if key in linked}
        tokens = next((each.shape[:-1] for each in tensors if each.is_floating_point()), torch.Size())
        inputs = previous.results if previous else [{} for _ in STREAMS]
        self._call = Call(module, leaves, structure, inputs, tokens, self._mask)
        self._is_inside, self._inputs, self._latest_input = True, {}, None
        block.calls.append(self._call)

    def leave(self, module: nn.Module, _: Any, result: Any) -> None:
        if self._call and module is self._call.module:
            leaves = enumerate(tree_leaves(result))
            self._results = {_identity(leaf): (leaf, place) for place, leaf in leaves if isinstance(leaf, Tensor)}
            self._is_inside = False

    def meet_layer(self, layer: nn.Module, *arguments: Any) -> None:
        assert self._call
        block, (x, *others) = self.blocks[self._call.module], tree_leaves(arguments)
        if not x.numel():
            return
        if layer in self._inputs or self.owners.get(layer, block) is not block:
            self.shared.add(layer)
        if layer not in self.owners:
            joins = block.stages and not others and self._inputs.get(block.stages[-1][0]) == _identity(x)
            if not (joins and x is self._latest_input):
                block.stages.append([])
            block.stages[-1].append(layer)
            self.owners[layer] = block
        self._inputs[layer], self._latest_input = _identity(x), None if others else x


class _CheckingIds(TorchFunctionMode):
    """Raises for an id outside an embedding table, which on a GPU would end the process's use of CUDA."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.embedding and (wrong := args[0][(args[0] < 0) | (args[0] >= len(args[1]))]).numel():
            raise ArgumentError(
                f"calibration: the id {int(wrong[0])} is outside an embedding table of {len(args[1])} rows; use the "
                "model's own tokenizer, and sequences within its context length"
            )
        return func(*args, **kwargs or {})


def _possible_blocks(model: nn.Module, layers: Collection[nn.Module]) -> list[nn.Module]:
    lists = (module for module in model.modules() if isinstance(module, nn.ModuleList | nn.Sequential))
    elements = (
        each
        for each in itertools.chain(*lists)
        if each is not None and any(inner in layers for inner in each.modules())
    )
    return list(dict.fromkeys([*elements, *layers]))


def _call_model(model: nn.Module, batch: Batch) -> None:
    device = next(model.parameters()).device
    args, kwargs = tree_map(lambda leaf: leaf.to(device, copy=True) if isinstance(leaf, Tensor) else leaf, tuple(batch))
    kwargs.pop("use_cache", None)
    with contextlib.suppress(_Reached), _CheckingIds():
        model(*args, **kwargs)


def traced(
    model: nn.Module, batches: Iterable[Batch], layers: Collection[nn.Module], heads: list[nn.Module]
) -> list[Block]:
    """Returns the blocks in order, with those of the layers that can be calibrated. The model stays as it is."""
    tracer = _Tracer()
    with contextlib.ExitStack() as hooks:
        for module in _possible_blocks(model, layers):
            hooks.enter_context(module.register_forward_pre_hook(tracer.enter, prepend=True, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(tracer.leave))
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(tracer.meet_layer, with_kwargs=True))
        if len(heads) == 1:  # logits are large, and of no use here
            hooks.enter_context(heads[0].register_forward_pre_hook(_stop))
        for batch in progress(batches, "tracing", "batches"):
            mask = batch.kwargs.get("attention_mask")
            tracer.start_batch(mask if isinstance(mask, Tensor) else None)
            _call_model(model, batch)
    for block in tracer.blocks.values():
        stages = ([layer for layer in stage if layer not in tracer.shared] for stage in block.stages)
        block.stages = [stage for stage in stages if stage]
    return list(tracer.blocks.values())
