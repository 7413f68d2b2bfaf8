"""Stacks of quantized weights, one for each expert, in one buffer."""

import copy
import numbers
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ..calls import operands
from ..errors import ArgumentError, ArgumentTypeError
from ..formats import Format, Ranges
from ..policies import QuantPolicy
from ..runtime.programs import Program, Ready
from ..views import View
from . import transfers
from .transfers import Buffer
from .weight import QuantizedWeight


class Stack(QuantizedWeight):
    """Its format is that of each of its weights."""

    def __init__(self, weight_format: Format, buffer: Buffer, global_scales: Sequence[float | None], kind: str) -> None:
        super().__init__(weight_format, buffer, None, kind)
        self._global_scales, self._view = global_scales, weight_format.stack_view("weight", len(global_scales))

    def __len__(self) -> int:
        return len(self._global_scales)

    def __getitem__(self, index: int) -> QuantizedWeight:
        """One of the weights, sharing the stack's memory."""
        if isinstance(index, bool) or not isinstance(index, numbers.Integral):
            raise ArgumentTypeError(f"a stack's index must be one integer; got {index!r}")
        if not -len(self) <= index < len(self):
            raise ArgumentError(f"the stack has {len(self)} weights, so there is none at {index}")
        buffer = self._buffer.part(self._view.starts[index], self._format.nbytes)
        weight = QuantizedWeight(self._format, buffer, self._global_scales[index], self._kind)
        return weight.T if self._view.transposed else weight

    def __iter__(self) -> Iterator[QuantizedWeight]:
        return map(self.__getitem__, range(len(self)))

    @property
    def T(self) -> QuantizedWeight:
        raise ArgumentError("T would reverse all three axes of a stack; use mT, which swaps the last two")

    @property
    def mT(self) -> "Stack":
        twin = copy.copy(self)
        twin._view = self._view.T
        return twin

    def _upright(self, method: str) -> Format:
        raise ArgumentError(f"{method} takes one matrix, and this is a stack; index it first")

    def _dequantizing(self, out: View) -> Program:
        first = out._replace(shape=out.shape[1:], strides=out.strides[1:], base_alignment=out.narrow(0, 1, 1).alignment)
        run, starts = super()._dequantizing(first).load(self._buffer.device), self._view.starts

        def run_each(pointers: dict[str, int], stream: int, alpha: float, beta: float) -> None:
            for index, start in enumerate(starts):
                places = {"weight": pointers["weight"] + start, "out": pointers["out"] + index * out.strides[0]}
                run(places, stream, alpha, beta)

        return Program((Ready(run_each),))


operands.READERS[Stack] = operands.READERS[QuantizedWeight]


def _traits(weight: QuantizedWeight) -> dict[str, object]:
    weight_format = weight._upright("stack")
    return {
        "policy": QuantPolicy(weight.policy.code, weight.policy.group_size),
        "shape": tuple(weight.shape),
        "device": str(weight.device),
        "scales' type": weight_format.scale_type,
    }


def of_one_layout(weights: Sequence[QuantizedWeight]) -> Iterator[QuantizedWeight]:
    """If some have zero points, a column order or a global scale, the others get ones that change nothing."""
    first = _traits(weights[0])
    for index, weight in enumerate(weights):
        for name, found in _traits(weight).items():
            if found != first[name]:
                raise ArgumentError(f"weights 0 and {index} differ in their {name}, {first[name]} and {found}")
    reordered = any(weight._format.reordered for weight in weights)
    scaled = any(weight._format.has_global_scale for weight in weights)
    policy = max((weight.policy for weight in weights), key=lambda each: each.zero_points)
    for weight in weights:
        if (weight._format.reordered, weight._format.has_global_scale, weight.policy) == (reordered, scaled, policy):
            yield weight
            continue
        codes, parameters = weight._on_host()
        if reordered and parameters.column_order is None:
            parameters = parameters._replace(column_order=np.arange(weight.shape[1]))
        if scaled and parameters.global_scale is None:
            parameters = parameters._replace(global_scale=1.0)
        if policy != weight.policy:
            parameters = parameters._replace(zero_points=np.full(parameters.scales.shape, policy._code.zero, np.uint8))
        yield weight._like(policy, codes, parameters)


def stacked(weights: Iterable[QuantizedWeight], count: int) -> Stack:
    """For weights of one layout. Each is copied as it comes, so they need not all exist at once."""
    formats, global_scales = [], []
    for index, weight in enumerate(weights):
        view, part = weight._format.stack_view("weight", count), weight._buffer
        if not index:
            buffer, kind = Buffer(part.device, view.memory.size, "a stack of weights", lasting=True), weight._kind
        transfers.copy(part.device, buffer.address + view.starts[index], part.address, weight._format.nbytes)
        formats.append(weight._format)
        global_scales.append(weight._global_scale)
    ranges = Ranges(*map(all, zip(*(each.ranges for each in formats))))
    return Stack(formats[0].with_ranges(ranges), buffer, global_scales, kind)
