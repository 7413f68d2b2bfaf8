"""How packed bytes stand for a module's dense weight, and how they are pickled."""

import json
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from .. import stored
from ..formats import STRIP, Format
from ..quant.captures import NO_GUARANTEES
from ..quant.weight import QuantizedWeight, Stack
from . import operators, state, weight_bytes
from .joined import Part
from .spec import LayerSpec, format_to_json, parse_format

PLAIN_SPEC = LayerSpec.checked()


class Packing(NamedTuple):
    """Describes the packed tensors of one weight. It is plain data, which the compiler can compare.

    There is one tensor, except for experts whose gate and up projections cannot share one.
    """

    formats: tuple[str, ...]  # as JSON, for each tensor
    global_scales: tuple[tuple[float | None, ...], ...] = ()  # of stacks: for each tensor, every expert's
    part: Part | None = None  # the rows that are this weight's, in their order
    is_transposed: bool = False  # the dense weight is [..., K, N]
    is_interleaved: bool = False  # the dense weight has the gate's and the up projection's rows in turns

    @classmethod
    def of(cls, weights: Sequence[QuantizedWeight], **fields: Any) -> "Packing":
        stacks = [each for each in weights if isinstance(each, Stack)]
        # The limits of the scales are among the bytes too, so all stacks of one shape can share their options.
        formats = [each._format.with_ranges(NO_GUARANTEES) if stacks else each._format for each in weights]
        texts = tuple(json.dumps(format_to_json(each)) for each in formats)
        return cls(texts, tuple(tuple(each._global_scales) for each in stacks), **fields)

    @property
    def experts(self) -> int:
        """The number of weights in each stack, or 0 for a matrix."""
        return len(self.global_scales[0]) if self.global_scales else 0

    def format(self, index: int = 0) -> Format:
        return parse_format(self.formats[index])

    def of_units(self, units: Sequence[int]) -> "Packing":
        """Describes some of a stack's experts, or as many strips of a matrix."""
        if self.experts:
            return self._replace(
                global_scales=tuple(tuple(each[unit] for unit in units) for each in self.global_scales)
            )
        return self._replace(formats=(json.dumps(format_to_json(replace(self.format(), n=len(units) * STRIP))),))

    def stored(self, tensor: Tensor, index: int) -> Any:
        """Returns the whole weight or stack that one of the tensors holds."""
        found = weight_bytes.as_weight(tensor, self.format(index), self.experts)
        return Stack(found._format, found._buffer, self.global_scales[index], "torch") if self.experts else found

    def values(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        """Returns the dense weight."""
        pieces = [
            operators.dequantize_op(tensor, PLAIN_SPEC.options_for(text), dtype, self.experts)
            for tensor, text in zip(tensors, self.formats)
        ]
        values = pieces[0] if len(pieces) == 1 else torch.cat(pieces, -2)
        if self.part:
            values = self.part.split(values.mT)[self.part.position].mT
        if self.is_interleaved:
            values = values.unflatten(-2, (2, -1)).transpose(-2, -3).flatten(-3, -2)
        if self.is_transposed:  # FSDP2 takes only contiguous parameters, which a model's experts are
            return values.mT.contiguous() if self.experts else values.contiguous().mT
        return values.contiguous()


class PickledBytes:
    """Stands for a packed tensor in a pickle, which holds plain codes because the packed order is private."""

    # By the id of the tensor, for as long as a pickler remembers them. Weights that share bytes still do afterwards.
    _known: ClassVar["weakref.WeakValueDictionary[int, PickledBytes]"] = weakref.WeakValueDictionary()

    def __init__(self, tensor: Tensor, packing: Packing, index: int) -> None:
        self._tensor, self._packing, self._index = tensor, packing, index

    @classmethod
    def of(cls, tensor: Tensor, packing: Packing, index: int) -> "PickledBytes":
        return cls._known.setdefault(id(tensor), cls(tensor, packing, index))

    def __reduce__(self) -> tuple[Any, ...]:
        whole = self._packing.stored(self._tensor, self._index)
        codes = [state.plain_tensors(each) for each in (whole if self._packing.experts else [whole])]
        fields = {"codes": codes, "checksums": list(map(state.checksum, codes)), "is_stack": isinstance(whole, Stack)}
        # An empty tensor carries the device, so that `map_location` applies.
        return unpickle_bytes, (stored.pickled({}, {}, device_marker=self._tensor.new_empty(0), **fields),)


def unpickle_bytes(fields: stored.State) -> Tensor:
    """Pickles name this function, so it must stay here."""
    stored.check_version(fields)
    for codes, checksum in zip(fields["codes"], fields["checksums"]):
        state.check_unpickled(codes, checksum)
    weights = [state.from_plain_tensors(codes, fields["device_marker"].device) for codes in fields["codes"]]
    with weight_bytes.in_torch_memory():
        return weight_bytes.as_tensor(QuantizedWeight.stack(weights) if fields["is_stack"] else weights[0])
