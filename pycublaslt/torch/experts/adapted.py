"""Runs quantized experts with low-rank adapters, without making their weights dense.

The pairs of a token and an expert are sorted into tiles that each belong to one expert. The frozen weights then take
a grouped GEMM, and the adapters a batched one, which autograd differentiates. No shape depends on the routing, so it
can be compiled and captured.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...steps.gate import PAIRED_RUN
from .. import operators
from ..annotations import DuckModule
from .calling import apply_gate, weighted_sum

_TILE_ROWS = (64, 16, 4)


class Adapter(NamedTuple):
    """Adds `scaling * left @ right` to one of a module's weights, in the orientation that this has there."""

    weight_name: str
    left: Tensor  # [E, rows, rank]
    right: Tensor  # [E, rank, columns]
    scaling: float


class _Tiles(NamedTuple):
    rows: int  # in each
    experts: Tensor  # of each tile; the tiles that no expert has are given the last
    offsets: Tensor  # where each expert's rows end
    places: Tensor  # each pair's row, in the shape of the ids. Skipped pairs come after the last offset

    @classmethod
    def of(cls, ids: Tensor, count: int) -> "_Tiles":
        pairs, rows = ids.numel(), 1
        for size in reversed(_TILE_ROWS):  # padding then adds a quarter of the rows at most, on average
            rows = size if pairs >= 2 * size * count else rows
        tiles = pairs // rows + (count + 1 if rows > 1 else 0)
        keys, order = ids.long().where((ids >= 0) & (ids < count), count).flatten().sort(stable=True)
        bounds = torch.searchsorted(keys, torch.arange(count + 2, device=ids.device))
        own_tiles = (bounds.diff() + rows - 1) // rows
        ends = own_tiles.cumsum(0)
        padding = (ends - own_tiles) * rows - bounds[:-1]  # before each expert's rows
        places = order.scatter(0, order, torch.arange(pairs, device=ids.device) + padding[keys])
        experts = torch.searchsorted(ends, torch.arange(tiles, device=ids.device), right=True).clamp(max=count - 1)
        return cls(rows, experts, ends[:-1] * rows, places.view(ids.shape))


def _frozen_product(module: DuckModule, name: str, x: Tensor, offsets: Tensor) -> Tensor:
    """Multiplies by one of the module's weights, and gives the columns in the dense weight's order."""
    results = [operators.grouped(x, offsets, *each) for each in module.grouped_operands(name)]
    if len(results) < len(module._layout.projections_of(name)):  # one stack has runs of both halves in turn
        results = [half.flatten(1) for half in results[0].unflatten(1, (-1, 2, PAIRED_RUN)).unbind(2)]
    return results[0] if len(results) == 1 else module._layout.joined(results)


def _projected(module: DuckModule, name: str, adapters: Sequence[Adapter], x: Tensor, tiles: _Tiles) -> Tensor:
    z, layout = _frozen_product(module, name, x, tiles.offsets).unflatten(0, (-1, tiles.rows)), module._layout
    if layout.has_bias:
        z = z + getattr(module, f"{name}_bias")[tiles.experts, None].to(z.dtype)
    for weight_name, left, right, scaling in adapters:
        if weight_name == name:
            first, second = (left, right) if layout.is_transposed else (right.mT, left.mT)
            low = x.unflatten(0, (-1, tiles.rows)) @ first[tiles.experts].to(x.dtype)
            z = torch.baddbmm(z, low, second[tiles.experts].to(x.dtype), alpha=scaling)
    return z.flatten(0, 1)


def adapted(module: DuckModule, adapters: Sequence[Adapter], x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Returns what the module gives with the adapters added to its weights."""
    (first, second), count, cast = module._layout.weight_names, module.down_proj.shape[0], operators.autocast(x)
    tiles = _Tiles.of(ids, count)
    rows = cast.new_zeros(tiles.experts.shape[0] * tiles.rows, x.shape[-1])
    rows[tiles.places] = cast[..., None, :].expand(*ids.shape, x.shape[-1])
    hidden = apply_gate(module, module._layout, _projected(module, first, adapters, rows, tiles)).to(cast.dtype)
    return weighted_sum(_projected(module, second, adapters, hidden, tiles)[tiles.places], ids, weights, count).to(
        x.dtype
    )
