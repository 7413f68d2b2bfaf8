"""What a peer's two grouped products need around them to be a block of experts, in Triton, under dependent launch.

A pair is a token and one of its slots, numbered as in ids. The count of experts is a power of two.
"""

import math
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def follow():
    gdc_wait()
    gdc_launch_dependents()


@triton.jit
def count_kernel(ids, counts, N: tl.constexpr, CHUNK: tl.constexpr):
    follow()
    found = tl.zeros([CHUNK], tl.int32)
    for first in tl.static_range(0, N, CHUNK):
        pair = first + tl.arange(0, CHUNK)
        found += (tl.load(ids + pair, pair < N, -1) == tl.program_id(0)).to(tl.int32)
    tl.store(counts + tl.program_id(0), tl.sum(found))


@triton.jit
def sort_kernel(
    ids, counts, pairs, places, owners, offsets,
    N: tl.constexpr, CHUNK: tl.constexpr, E: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    follow()
    expert, lane = tl.program_id(0), tl.arange(0, CHUNK)
    if N <= CHUNK:  # noqa: SIM108  the last expert's count is never used
        sizes = tl.histogram(tl.load(ids + lane, lane < N, E - 1), E)
    else:
        sizes = tl.load(counts + tl.arange(0, E))
    start = tl.sum(tl.where(tl.arange(0, E) < expert, tl.cdiv(sizes, TILE) * TILE, 0))
    filled = start
    for first in range(0, N, CHUNK):
        pair = first + lane
        mine = tl.load(ids + pair, pair < N, -1) == expert
        place = filled + tl.cumsum(mine.to(tl.int32)) - 1
        tl.store(pairs + place, pair, mine)
        tl.store(places + pair, place, mine)
        filled += tl.sum(mine.to(tl.int32))
    end = tl.cdiv(filled, TILE) * TILE
    tl.store(offsets + expert + tl.arange(0, 2), tl.where(tl.arange(0, 2) == 0, start, end))
    if TILE > 1:
        tl.store(pairs + filled + lane, N, filled + lane < end)
        tl.store(owners + start // TILE + lane, expert, start + lane * TILE < end)


@triton.jit
def spread_kernel(x, places, out, K: tl.constexpr, H: tl.constexpr, BLOCK: tl.constexpr):
    follow()
    token, column = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values, rows = tl.load(x + token * H + column, column < H), tl.load(places + token * K + tl.arange(0, K))
    tl.store(out + rows[:, None] * H + column[None, :], values[None, :], column[None, :] < H)


@triton.jit
def gate_kernel(both, out, size, INNER: tl.constexpr, BLOCK: tl.constexpr):
    follow()
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    at = both + index + index // INNER * INNER
    gates, ups = tl.load(at, index < size).to(tl.float32), tl.load(at + INNER, index < size).to(tl.float32)
    tl.store(out + index, gates * tl.sigmoid(gates) * ups, index < size)


@triton.jit
def sum_kernel(y, shares, places, out, K: tl.constexpr, H: tl.constexpr, BLOCK: tl.constexpr):
    follow()
    token, column = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for slot in tl.static_range(K):
        pair = token * K + slot
        row = pair if places is None else tl.load(places + pair)
        total += tl.load(y + row * H + column, column < H).to(tl.float32) * tl.load(shares + pair)
    tl.store(out + token * H + column, total, column < H)


class Order(NamedTuple):
    """Pairs sorted by expert, and padded to whole tiles with the number of pairs."""

    pairs: torch.Tensor
    places: torch.Tensor  # of each pair in that list
    owners: torch.Tensor  # each tile's expert
    offsets: torch.Tensor  # where each expert starts, and then the end


@cache
def one_pair_a_tile(n, tile):
    place = torch.arange(n * tile, dtype=torch.int32)
    return torch.where(place % tile == 0, place // tile, n).to("cuda"), place[-1:].add(1).to("cuda")


def sort(ids, experts, tile):
    n = ids.numel()
    if len(ids) == 1 and tile > 1:  # one token's experts differ, so no kernel is needed
        pairs, end = one_pair_a_tile(n, tile)
        return Order(pairs, None, ids.view(-1), end)
    tiles, chunk = min(n, math.ceil((n + experts * (tile - 1)) / tile)), min(4096, max(256, triton.next_power_of_2(n)))
    order, counts = Order(*map(ids.new_empty, (tiles * tile, n, tiles, experts + 1))), ids.new_empty(experts)
    if n > chunk:
        count_kernel[(experts,)](ids, counts, n, chunk, num_warps=8, launch_pdl=True)
    sort_kernel[(experts,)](ids, counts, *order, n, chunk, experts, tile, num_warps=8, launch_pdl=True)
    return order


class Block(NamedTuple):
    products: list  # each a function of its input and an order
    tiles: list  # rows in each product's tiles, which gather and scatter; or 1, if its rows must be sorted already
    experts: int

    def __call__(self, x, ids, weights):
        orders = {tile: sort(ids, self.experts, tile) for tile in dict.fromkeys(self.tiles)}
        first, second = (orders[tile] for tile in self.tiles)
        (tokens, width), out = x.shape, torch.empty_like(x)
        grid, sizes = (math.ceil(width / 1024), tokens), (ids.shape[1], width, 1024)
        places, rows = (first.places, x.new_empty(ids.numel(), width)) if 1 in orders else (None, x)
        if places is not None:
            spread_kernel[grid](x, places, rows, *sizes, launch_pdl=True)
        both = self.products[0](rows, first)
        hidden = x.new_empty(ids.numel(), both.shape[-1] // 2)
        size = hidden.numel()
        gate_kernel[(math.ceil(size / 1024),)](both, hidden, size, hidden.shape[1], 1024, launch_pdl=True)
        sum_kernel[grid](self.products[1](hidden, second), weights, places, out, *sizes, launch_pdl=True)
        return out
