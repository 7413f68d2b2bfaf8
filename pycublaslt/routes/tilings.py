"""How the decode kernel may divide a problem, and the rule that picks a way. decode_tiling.cuh explains the fields."""

from collections.abc import Iterator
from typing import NamedTuple

from ..policies import CHUNK, CODES, Format
from ..runtime.devices import Device
from ..runtime.views import ceil_div, round_up

ROW_CLASSES = (1, 2, 8, 16, 32)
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

    def shared_bytes(self, layout: Format) -> int:
        bits = CODES[layout.policy.code].bits
        groups = CHUNK // layout.policy.group_size if layout.policy.group_size else 0
        records = groups * 16 * (layout.scale_type.itemsize + layout.policy.zero_points)
        weight_slot = round_up(self.slabs * (256 * bits + records), 128)
        x_slot = round_up(self.max_rows * (2 * CHUNK + 4 * bits), 128)
        quads = self.warps_n * self.slabs * 8 * ceil_div(self.max_rows, 2)
        inbox = 16 * round_up(quads, self.split) if self.split > 1 else 0
        return self.teams * (self.depth + 1) * (self.warps_n * weight_slot + x_slot) + inbox + 8

    def fits(self, layout: Format, device: Device) -> bool:
        """Whether the kernel compiles and launches with these settings, which may come from outside."""
        hopper = device.capability >= (9, 0)
        return (
            self.max_rows in ROW_CLASSES
            and self.slabs in (1, 2, 3)
            and min(self.warps_n, self.teams, self.min_blocks) >= 1
            and self.warps <= (32 if self.slabs * self.max_rows <= 16 else 16)  # or registers run out
            and self.warps * self.min_blocks <= (48 if self.max_rows <= 2 and self.slabs == 1 else 32)
            and self.min_blocks <= 16
            and (self.warps_n == 1 or self.teams < 16)
            and 1 <= self.early <= self.depth <= 4
            and (self.portable, self.split) in (((0, 1), (0, 2), (0, 4), (1, 1)) if hopper else ((1, 1),))
            and self.shared_bytes(layout) <= device.shared_bytes
        )


def _narrow_blocks(max_rows: int, layout: Format, device: Device) -> Iterator[Tiling]:
    """For one or two rows x is too small to be worth sharing, so there are many blocks of one slab or two."""
    slabs, sms = ceil_div(layout.n, 16), device.multiprocessors
    eight_bit = CODES[layout.policy.code].bits == 8
    for per_warp, teams, depth in [
        (1, 16, 1) if eight_bit else (1, 16, 2) if slabs <= 2 * sms and layout.k > 8192 else (1, 8, 2),
        *((1, 8, 2), (1, 16, 1), (1, 16, 2), (1, 8, 1), (1, 4, 2), (2, 4, 1), (2, 8, 1), (2, 8, 2), (1, 4, 3)),
    ]:
        yield Tiling(max_rows, per_warp, 1, teams, depth=depth, early=depth, min_blocks=32 // teams)
    yield Tiling(max_rows, 1, 1, 8, depth=2, early=2, min_blocks=6)


def _wide_blocks(max_rows: int, layout: Format, device: Device, splits: tuple[int, ...]) -> Iterator[Tiling]:
    """With more rows, reading x again costs as much as the weight, so each multiprocessor gets one wide block."""
    slabs = ceil_div(layout.n, 16)
    for split in splits:
        places = device.multiprocessors // split if split < 4 else device.multiprocessors * 10 // 11 // split
        waves = ceil_div(slabs, places * _MOST_BLOCK_SLABS)
        per_block = ceil_div(slabs, places * waves)
        widths = (2, 1, 3) if per_block >= 6 and per_block % 2 == 0 else (1, 2, 3)
        for per_warp in (width for width in widths if round_up(per_block, width) <= per_block * 8 // 7):
            shapes = [
                Tiling(max_rows, per_warp, ceil_div(per_block, per_warp), t, split, d)
                for t in (8, 4, 2, 1)
                for d in (2, 1)
            ]
            fitting = [t for t in shapes if t.warps <= 28 and t._replace(portable=split == 1).fits(layout, device)]
            yield from fitting[:3]
            yield from (tiling._replace(early=2) for tiling in fitting[:3] if tiling.depth == 2)


def tilings(rows: int, layout: Format, device: Device) -> Iterator[Tiling]:
    """The rule's choice, other good ones, and last the rule's choice for a GPU without clusters."""
    max_rows = next(size for size in ROW_CLASSES if rows <= size)
    hopper = device.capability >= (9, 0)

    def options(splits: tuple[int, ...]) -> Iterator[Tiling]:
        if max_rows <= 2:
            yield from _narrow_blocks(max_rows, layout, device)
        else:
            yield from _wide_blocks(max_rows, layout, device, splits)
        yield Tiling(max_rows, 1, 1, 2, depth=1)  # fits anywhere

    portable = [t for option in options((1,)) if (t := option._replace(portable=1)).fits(layout, device)]
    if hopper:
        narrow = ceil_div(layout.n, 16) <= 5 * device.multiprocessors
        yield from dict.fromkeys(t for t in options((2, 4) if narrow else (1, 2)) if t.fits(layout, device))
    yield from portable[:1] if hopper else dict.fromkeys(portable)


def nearby(tiling: Tiling) -> Iterator[Tiling]:
    """With one field changed by a step."""
    for field in ("teams", "depth", "early", "warps_n", "min_blocks"):
        for step in (1, -1):
            yield tiling._replace(**{field: getattr(tiling, field) + step})
