"""How the decode kernel may divide a problem, and the rule that picks a way. decode/tiling.cuh explains the fields."""

import itertools
from collections.abc import Iterator
from math import inf
from typing import NamedTuple

from ...formats import CHUNK, AnyFormat
from ...runtime.devices import Device
from ...views import ceil_div, round_up

ROW_CLASSES = (1, 8, 16, 32)
_MOST_BLOCK_SLABS = 14


class Tiling(NamedTuple):
    max_rows: int
    slabs: int
    warps_n: int
    teams: int
    split: int = 1
    depth: int = 2
    early: int = 1
    min_blocks: int = 1
    portable: int = 0

    @property
    def warps(self) -> int:
        return self.warps_n * self.teams

    def blocks(self, n: int) -> int:
        return ceil_div(n, 16 * self.slabs * self.warps_n) * self.split

    def fixed_shared_bytes(self, weight_format: AnyFormat, normed: bool) -> int:
        """Returns the kernel's SHARED_BYTES."""
        bits = weight_format.bits
        groups = CHUNK // weight_format.group_size if weight_format.group_size else 0
        records = groups * 16 * weight_format.record_bytes
        weight_slot = round_up(self.slabs * (256 * bits + records), 128)
        x_slot = self.max_rows * 2 * CHUNK if self.max_rows > 1 else 384
        quads = self.warps_n * self.slabs * 8 * ceil_div(self.max_rows, 2)
        inbox = 16 * round_up(quads, self.split) if self.split > 1 else 0
        if normed:
            return round_up(self.warps * ((self.depth + 1) * weight_slot + 4) + inbox + 8, 128)
        return self.teams * (self.depth + 1) * (self.warps_n * weight_slot + x_slot) + inbox + 8

    def shared_bytes(self, weight_format: AnyFormat, normed: bool = False) -> int:
        normed_x = ceil_div(weight_format.k, CHUNK * self.split) * self.max_rows * 2 * CHUNK if normed else 0
        return self.fixed_shared_bytes(weight_format, normed) + normed_x

    def fits(self, weight_format: AnyFormat, device: Device, normed: bool = False) -> bool:
        """Whether the kernel compiles and launches with these settings, which may come from outside."""
        has_clusters = device.architecture.has_clusters
        return (
            self.max_rows in ROW_CLASSES
            and self.slabs in (1, 2, 3)
            and min(self.warps_n, self.teams, self.min_blocks) >= 1
            and self.warps <= (32 if self.slabs * self.max_rows <= 16 else 16)  # or registers run out
            and self.warps * self.min_blocks <= (48 if self.max_rows == 1 and self.slabs == 1 else 32)
            and self.min_blocks <= 16
            and (self.warps_n == 1 or self.teams < 16)
            and 1 <= self.early <= self.depth <= 4
            and (self.portable, self.split) in (((0, 1), (0, 2), (0, 4), (1, 1)) if has_clusters else ((1, 1),))
            and self.shared_bytes(weight_format, normed) <= device.shared_bytes
        )


# For one row, by the codes' bits: the most slabs for each SM, the most chunks, and then slabs,
# teams and depth. The first that applies is the rule. It favours blocks that all fit at once, with enough to do.
_SINGLE_ROW_RULES: dict[int, list[tuple[float, float, tuple[int, int, int]]]] = {
    4: [
        (2, 32, (1, 8, 2)),
        (2, 40, (1, 8, 3)),
        (2, inf, (1, 16, 2)),
        (3, 20, (1, 4, 3)),
        (3, 36, (1, 12, 1)),
        (3, inf, (1, 12, 2)),
        (inf, 16, (2, 8, 1)),
        (4, 24, (1, 4, 3)),
        (4, 96, (1, 8, 2)),
        (4, inf, (1, 16, 2)),
        (6, 40, (2, 8, 2)),
        (12, 40, (2, 4, 3)),
        (inf, 24, (2, 4, 3)),
        (inf, 40, (1, 4, 3)),
        (inf, inf, (1, 12, 2)),
    ],
    8: [(2, inf, (1, 16, 1)), (inf, 96, (1, 8, 2)), (inf, inf, (1, 16, 1))],
    16: [(1.2, inf, (1, 8, 2)), (1.6, inf, (1, 4, 3)), (inf, inf, (2, 4, 3))],
}


def _single_row_blocks(weight_format: AnyFormat, device: Device) -> Iterator[Tiling]:
    """Yields tilings for one row. x is then too small to be worth sharing, so there are many blocks of one or two
    slabs.
    """
    slabs_each, chunks = ceil_div(weight_format.n, 16) / device.multiprocessors, ceil_div(weight_format.k, CHUNK)
    rules = _SINGLE_ROW_RULES[weight_format.bits]
    rule = next(shape for most_slabs, most_chunks, shape in rules if slabs_each <= most_slabs and chunks <= most_chunks)
    tables = [rules] if weight_format.bits == 16 else [_SINGLE_ROW_RULES[4], _SINGLE_ROW_RULES[8]]
    for slabs, teams, depth in (rule, *(shape for table in tables for *_, shape in table)):
        yield Tiling(1, slabs, 1, teams, depth=depth, early=depth, min_blocks=ceil_div(32, teams))


def _block_slabs(weight_format: AnyFormat, device: Device, split: int) -> int:
    """Returns the fewest slabs per block that fill the GPU in whole waves."""
    slabs, clusters = ceil_div(weight_format.n, 16), device.cluster_room(split)
    return ceil_div(slabs, clusters * ceil_div(slabs, clusters * _MOST_BLOCK_SLABS))


def is_one_wave(weight_format: AnyFormat, device: Device) -> bool:
    """Whether one wide block on each SM can take the whole weight."""
    return ceil_div(weight_format.n, 16) <= _MOST_BLOCK_SLABS * device.multiprocessors


def _normed_row_blocks(weight_format: AnyFormat, device: Device) -> Iterator[Tiling]:
    """Yields tilings with a fused norm.

    Every block repeats the norm, so even with one row each SM gets one wide block.
    """
    per_block = _block_slabs(weight_format, device, split=1)
    teams = max(2, ceil_div(12, per_block))
    for more_teams, depth in ((1, 3), (1, 2), (2, 2), (2, 1), (1, 1)):
        yield Tiling(1, 1, per_block, teams * more_teams, depth=depth, early=depth)


def _splits(weight_format: AnyFormat, device: Device) -> tuple[int, ...]:
    """Returns the split-K factors to try, best first. Splitting K lets fewer blocks read each part of x."""
    slabs_each = ceil_div(weight_format.n, 16) / device.multiprocessors
    if slabs_each > 2.5:
        return (1, 2) if slabs_each > 5 else (2, 4)
    balanced = slabs_each < 1.5 or _block_slabs(weight_format, device, 4) <= 2 * _block_slabs(weight_format, device, 2)
    return (4, 2) if balanced or (weight_format.bits == 4 and weight_format.k > 40 * CHUNK) else (2, 4)


def _teams_and_depths(split: int, chunks: int) -> list[tuple[int, int]]:
    """Returns teams and pipeline depths for blocks that take this many chunks, best first.

    Later ones need less shared memory.
    """
    smaller = [(2, 2), (2, 1), (1, 2), (1, 1)]
    if chunks >= 16:
        return [(4, 1 if split == 4 else 2), *smaller]
    return [(4, 1), *smaller] if split == 2 and chunks >= 6 else smaller


def _multi_row_blocks(
    max_rows: int, weight_format: AnyFormat, device: Device, splits: tuple[int, ...], normed: bool
) -> Iterator[Tiling]:
    """Yields tilings for several rows.

    Reading x again then costs as much as the weight, so each SM gets one wide block.
    """
    for split in splits:
        per_block, chunks = _block_slabs(weight_format, device, split), ceil_div(weight_format.k, CHUNK * split)
        widths: tuple[int, ...] = (1, 2) if per_block <= 5 else (3, 1) if per_block in (9, 11, 12) else (2, 1)
        if max_rows > 16 and device.architecture.spills_wide_warps:
            widths = (1,)
        for slabs in widths if split == splits[0] else widths[:1]:
            for teams, depth in _teams_and_depths(split, chunks):
                early = depth if chunks >= 6 * teams else 1
                best = Tiling(max_rows, slabs, ceil_div(per_block, slabs), teams, split, depth, early)
                if best._replace(portable=int(split == 1)).fits(weight_format, device, normed):
                    yield from (best, best._replace(early=3 - early))
                    yield from (best._replace(teams=4, depth=1, early=1), best._replace(teams=2, depth=2, early=2))
                    break


def _dense_blocks(max_rows: int, weight_format: AnyFormat, device: Device) -> Iterator[Tiling]:
    """Yields tilings for a dense weight.

    It outweighs x, so narrow blocks in many waves beat one wide block on each SM.
    """
    slabs_each = ceil_div(weight_format.n, 16) / device.multiprocessors
    if slabs_each > 1.5:
        yield from (Tiling(max_rows, 1, warps, 4, early=2) for warps in ((3, 2) if 2 < slabs_each <= 3 else (2, 3)))
    elif slabs_each > 0.5:
        yield Tiling(max_rows, 1, 2, 4 if weight_format.k > 16 * CHUNK else 2, split=2, early=2)


def tilings(rows: int, weight_format: AnyFormat, device: Device, normed: bool = False) -> Iterator[Tiling]:
    """Yields the heuristic's tiling, other good ones, and last the heuristic's tiling for a GPU without clusters."""
    # A dense weight's buckets do not set 8 rows apart.
    max_rows = next(size for size in ROW_CLASSES if rows <= size and (size, weight_format.bits) != (8, 16))

    def fitting(splits: tuple[int, ...], portable: int) -> list[Tiling]:
        if max_rows > 1:
            blocks = _multi_row_blocks(max_rows, weight_format, device, splits, normed)
            if weight_format.bits == 16 and max_rows == 16 and not normed:
                blocks = itertools.chain(_dense_blocks(max_rows, weight_format, device), blocks)
        else:
            blocks = (_normed_row_blocks if normed else _single_row_blocks)(weight_format, device)
        options = [option._replace(portable=portable) for option in blocks]
        found = [option for option in options if option.fits(weight_format, device, normed)]
        return list(dict.fromkeys(found)) or [Tiling(max_rows, 1, 1, 2, depth=1, portable=portable)]

    if device.architecture.has_clusters:
        yield from fitting(_splits(weight_format, device), portable=0)
        yield fitting((1,), portable=1)[0]
    else:
        yield from fitting((1,), portable=1)


def nearby(tiling: Tiling) -> Iterator[Tiling]:
    """Yields the tilings that differ from this one by one step in one field."""
    for field in ("teams", "depth", "early", "warps_n", "min_blocks"):
        for step in (1, -1):
            yield tiling._replace(**{field: getattr(tiling, field) + step})
