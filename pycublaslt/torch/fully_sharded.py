"""A quantized weight under FSDP2: each rank holds a part of its packed bytes, and FSDP2 gathers those.

FSDP2 divides a weight along its first axis. A rank holds the strips of 64 rows that cover its part, or its experts.
Those are whole runs of bytes in every section of the packed layout, so gathering them needs no arithmetic.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..calls.torch_private import replace_fsdp_shard, shard_of, wrapper_tensor
from ..errors import ArgumentError, UnsupportedError
from ..formats import STRIP, Format
from ..quant.weight import QuantizedWeight
from ..views import ceil_div, dense_strides
from . import weight_bytes
from .dense_view import CopiedValues
from .packing import Packing
from .weight import QuantizedParameter

aten = torch.ops.aten


def _sections(tensor: Tensor, weight_format: Format, experts: int) -> list[Tensor]:
    """Returns the views [strips or experts, words] of the packed bytes that FSDP2 shards."""
    words = tensor.data.view(torch.int64)  # a write to `data` does not invalidate what autograd has saved
    if experts:
        step = weight_format.stack_view("", experts).stack_step
        return [words.as_strided((experts, weight_format.nbytes // 8), (step // 8, 1))]
    return [
        words[view.extent[0] // 8 : view.extent[1] // 8].view(ceil_div(weight_format.n, STRIP), -1)
        for name, view in weight_format.sections.items()
        if name not in ("order", "stored_at")
    ]


def _tail(tensor: Tensor, weight_format: Format, experts: int) -> Tensor:
    """Returns the bytes that every rank keeps whole: the trailer, and a matrix's column order."""
    if experts:
        return tensor.data[weight_format.stack_view("", experts).memory.size :]
    order = weight_format.sections.get("order")
    return tensor.data[order.extent[0] if order else weight_format.nbytes :]


class _Division(NamedTuple):
    """How the ranks share a weight."""

    packing: Packing
    sizes: tuple[int, ...]  # of its packed tensors, in bytes
    rows: int  # along its first axis
    ranks: int
    rank: int

    @property
    def unit(self) -> int:
        """The rows that cannot be parted."""
        return 1 if self.packing.experts else STRIP

    def own_rows(self, rank: int) -> range:
        step = ceil_div(self.rows, self.ranks)
        return range(self.rows)[rank * step :][:step]

    def held(self) -> list[list[int]]:
        """Returns the units that each rank holds. An all-gather needs as many from each, so some may repeat."""
        spans = [self.own_rows(rank) or range(1) for rank in range(self.ranks)]
        units = [range(span.start // self.unit, ceil_div(span.stop, self.unit)) for span in spans]
        return [[min(each.start + index, each[-1]) for index in range(max(map(len, units)))] for each in units]


@functools.lru_cache(256)
def _sources(division: _Division, device: torch.device) -> Tensor:
    """Returns the place of each unit among the gathered ones."""
    places = {unit: place for place, unit in enumerate(unit for units in division.held() for unit in units)}
    with torch.inference_mode(False):
        return torch.tensor([places[unit] for unit in range(len(places))], device=device)


class ShardedCodes(CopiedValues):
    """The local tensor of a quantized weight that FSDP2 has sharded. It has the shape and values of the rank's rows."""

    _parts: list[Tensor]  # for each packed tensor, this rank's units [units, words], with their sections side by side
    _tails: list[Tensor]
    _division: _Division

    @classmethod
    def of(
        cls, parts: list[Tensor], tails: list[Tensor], division: _Division, shape: Sequence[int], dtype: torch.dtype
    ) -> "ShardedCodes":
        shard = wrapper_tensor(cls, shape, dense_strides(tuple(shape), 1), dtype, parts[0].device)
        shard._parts, shard._tails, shard._division = parts, tails, division
        return shard

    def _with(self, change: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None) -> "ShardedCodes":
        parts, tails = ([change(each) for each in tensors] for tensors in (self._parts, self._tails))
        return self.of(parts, tails, self._division, self.shape, dtype or self.dtype)

    def _fill(self, tensors: Sequence[Tensor], packing: Packing, parts: Sequence[Tensor], places: Tensor) -> None:
        """Writes the units at these places of the parts into packed tensors."""
        for index, (tensor, part, tail) in enumerate(zip(tensors, parts, self._tails, strict=True)):
            sections = _sections(tensor.data.zero_(), packing.format(index), packing.experts)
            for section, words in zip(sections, part.split([each.shape[1] for each in sections], 1)):
                torch.index_select(words, 0, places, out=section)
            _tail(tensor, packing.format(index), packing.experts).copy_(tail)

    def _dense(self) -> Tensor:
        division = self._division
        rows, units = division.own_rows(division.rank), division.held()[division.rank]
        with torch.inference_mode(False):
            packing = division.packing.of_units(units)
            formats = [packing.format(index) for index in range(len(self._parts))]
            tensors = [weight_bytes.empty(each, packing.experts, self.device) for each in formats]
            self._fill(tensors, packing, self._parts, torch.arange(len(units), device=self.device))
            for tensor, each in zip(tensors, formats):
                weight_bytes.seal(tensor, each)
            return packing.values(tensors, self.dtype)[rows.start % division.unit :][: len(rows)]

    def _write(self, values: Tensor) -> None:
        if not torch.equal(values, self._dense()):
            raise UnsupportedError(
                "a quantized weight that FSDP2 has sharded cannot take other values; load or quantize the same "
                "weights before fully_shard, and restore only what is trained"
            )

    def _writer(self, values: Tensor) -> Callable[[], None]:
        return functools.partial(self._write, values)

    def _shortcut(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func in (aten.detach.default, aten.alias.default):
            return self._with(Tensor.detach)
        if func is aten._to_copy.default and (kwargs.get("dtype") or self.dtype).is_floating_point:
            device = kwargs.get("device") or self.device
            early = bool(kwargs.get("non_blocking")) and self.is_cpu
            return self._with(lambda each: each.to(device, non_blocking=early), kwargs.get("dtype"))
        return NotImplemented

    def untyped_storage(self) -> torch.UntypedStorage:
        """FSDP2 compares it with the storage that it knows, and would otherwise keep a dense copy."""
        return self._parts[0].untyped_storage()

    def is_pinned(self, *_: Any) -> bool:
        return self._parts[0].is_pinned()

    def fsdp_pre_all_gather(self, mesh: Any) -> tuple[tuple[Tensor, ...], None]:
        """Of FSDP2's two signatures, only this one allows uneven shards."""
        return tuple(each.view(torch.uint8) for each in self._parts), None

    def fsdp_post_all_gather(self, gathered: Sequence[Tensor], _: None, dtype: torch.dtype, *, out: Any = None) -> Any:
        """Makes the whole weight. FSDP2 then frees its memory, and passes it as `out` with new memory next time."""
        division, device = self._division, gathered[0].device
        packing, parts = division.packing, [each.view(torch.int64) for each in gathered]
        with torch.inference_mode(False):
            tensors = [gathered[0].new_empty(size) for size in division.sizes] if out is None else out._tensors
            self._fill(tensors, packing, parts, _sources(division, device))
            if out is not None:
                return weight_bytes.note_restored(tensors)
            whole = QuantizedParameter.of(tensors, packing, dtype)
        try:
            whole._stored()
        except ArgumentError:
            raise ArgumentError("fully_shard: the ranks had different quantized weights; give all the same") from None
        return whole, tensors

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<shard {tuple(self.shape)} of a quantized weight, {self.dtype}, on {self.device}>"


def keep_quantized(whole: QuantizedParameter, sharded: Any, fsdp_parameter: Any) -> None:
    """Replaces the dense shard that FSDP2 has just made of a quantized weight, unless it has cut another axis."""
    dense, mesh = shard_of(sharded), sharded.device_mesh
    if isinstance(dense, ShardedCodes) or not sharded.placements[-1].is_shard(0):
        return
    if whole._packing.part and not whole._packing.experts:  # FSDP2 gathers each of the joined layers alone
        with weight_bytes.in_torch_memory():
            whole = QuantizedParameter.taking([QuantizedWeight.concat([whole])], whole.dtype)
    packing, axis, tensors = whole._packing, mesh.ndim - 1, whole._tensors
    sizes = tuple(map(len, tensors))
    division = _Division(packing, sizes, whole.shape[0], mesh.size(axis), mesh.get_local_rank(axis))
    own, layouts = (
        division.held()[division.rank],
        [(packing.format(each), packing.experts) for each in range(len(sizes))],
    )
    parts = [torch.cat([each[own] for each in _sections(tensor, *how)], 1) for tensor, how in zip(tensors, layouts)]
    tails = [_tail(tensor, *how).clone() for tensor, how in zip(tensors, layouts)]
    shard = ShardedCodes.of(parts, tails, division, dense.shape, dense.dtype)
    if dense.device != shard.device:  # it is offloaded
        shard = shard._with(lambda each: each.cpu().pin_memory() if fsdp_parameter.pin_memory else each.cpu())
    replace_fsdp_shard(fsdp_parameter, shard, shard._parts[0])
