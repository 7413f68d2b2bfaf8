"""How the `mma.sync` prefill kernels may divide a problem, and the heuristic that picks a way.

mma_prefill/tiling.cuh explains the fields, and gemm/stream_k.cuh the split.
"""

import functools
import itertools
from typing import NamedTuple

from ...formats import AnyFormat
from ...runtime.devices import Device
from ...views import ceil_div, round_up
from ..stream_k import MOST_SPLIT, Sharing

STAGE_K = 64
_SHARED_BYTES = 99 << 10  # which every GPU from sm_80 gives one block
_RESERVED_BYTES = 1 << 10  # that the driver takes beside each block's
_FEWEST_STAGES, _MOST_STAGES = 3, 8
_TILE_ROWS = (32, 48, 64, 96, 128)


class Tile(NamedTuple):
    """The part of a tiling that selects a kernel."""

    slabs: int
    warps: int
    tile_m: int
    resident: int = 1

    @property
    def columns(self) -> int:
        return 16 * self.slabs * self.warps

    def __str__(self) -> str:
        return f"tile {self.tile_m} x {self.columns}, {self.warps} warps, {self.resident} on each SM"

    def slot_bytes(self, weight_format: AnyFormat) -> int:
        records = ceil_div(STAGE_K, weight_format.group_size or STAGE_K) * weight_format.record_bytes
        return round_up(2 * STAGE_K * self.tile_m + self.columns * (STAGE_K * weight_format.bits // 8 + records), 128)

    def stages(self, weight_format: AnyFormat, device: Device, other_bytes: int = 0) -> int:
        """Returns the slots of the longest ring that fits beside a block's other shared memory."""
        room = min(_SHARED_BYTES, (device.shared_bytes + _RESERVED_BYTES) // self.resident - _RESERVED_BYTES)
        return min(_MOST_STAGES, (room - other_bytes) // self.slot_bytes(weight_format))

    def fits(self, weight_format: AnyFormat, device: Device, other_bytes: int = 0) -> bool:
        """Whether the kernel compiles and runs with these settings, which may come from outside."""
        return (
            self.slabs in (1, 2, 4)
            and self.warps in (4, 8)
            and self.tile_m in _TILE_ROWS
            and self.resident in (1, 2)
            and self.slabs * self.tile_m <= (256 if self.warps * self.resident <= 8 else 64)  # registers
            and self.stages(weight_format, device, other_bytes) >= _FEWEST_STAGES
        )

    def kernel_settings(self, weight_format: AnyFormat, device: Device, other_bytes: int = 0) -> dict[str, int | str]:
        stages = self.stages(weight_format, device, other_bytes)
        ring = {"stage_k": STAGE_K, "stages": stages, "shared_bytes": stages * self.slot_bytes(weight_format)}
        return {**weight_format.kernel_settings(), **self._asdict(), **ring, "fp8": False, "promote": False}

    def launch_bytes(self, weight_format: AnyFormat, device: Device, other_bytes: int = 0) -> int:
        """Returns the shared memory to launch with, which is too much for a further block to land on the same SM."""
        needed = self.stages(weight_format, device, other_bytes) * self.slot_bytes(weight_format) + other_bytes
        return max(needed, device.shared_bytes // (self.resident + 1) + _RESERVED_BYTES)


class Tiling(NamedTuple):
    slabs: int
    warps: int
    tile_m: int
    resident: int = 1
    split: int = 1

    @property
    def tile(self) -> Tile:
        return Tile(*self[:-1])

    def fits(self, weight_format: AnyFormat, device: Device, may_split: bool) -> bool:
        return self.tile.fits(weight_format, device) and 1 <= self.split <= (MOST_SPLIT if may_split else 1)

    def room(self, device: Device) -> int:
        return self.resident * device.multiprocessors

    def sharing(self, rows: int, weight_format: AnyFormat, device: Device) -> Sharing:
        tiles = ceil_div(rows, self.tile_m) * ceil_div(weight_format.n, self.tile.columns)
        return Sharing.of(tiles, ceil_div(weight_format.k, STAGE_K), self.room(device), self.split)


# The heuristic's tiles, by slabs, warps and resident blocks. Four slabs pay only for groups of very few rows.
_FORMS = ((2, 8, 1), (2, 4, 1), (2, 4, 2), (1, 4, 1), (1, 4, 2))
_SPLITS = (1, 2, 3, 4, 8)

# What a kernel costs beside its multiplications, in clocks of one SM. These were fitted to timings of sm_80 code on an
# H200, from 32 to 4096 rows. The tensor cores' rate and the memory's bandwidth are the device's own.
_LAUNCH = 4600
_FOR_A_COLUMN, _FOR_A_BYTE = 0.52, 0.018  # of a stage: converting the codes, and copying
_LONE_WARP = 1.06  # the factor where a scheduler has one warp, and nothing to hide its stalls
_FOR_A_RESULT = 0.1
_EXCHANGE, _FOR_A_PARTIAL_SUM, _SECOND_SEGMENT = 2400, 0.09, 1200
_BANDWIDTH_SHARE = 0.8


def microseconds(tiling: Tiling, rows: int, weight_format: AnyFormat, device: Device) -> float:
    """Estimates the time of the busiest SM."""
    tile, sharing, sms = tiling.tile, tiling.sharing(rows, weight_format, device), device.multiprocessors
    whole, shared, results = ceil_div(sharing.whole_tiles, sms), 0, tile.tile_m * tile.columns
    stages, clocks = whole * sharing.stages, float(_LAUNCH)
    if sharing.shared_tiles:
        shared, straddles = ceil_div(sharing.sharers, sms), sharing.sharers % sharing.shared_tiles > 0
        stages += shared * ceil_div(sharing.shared_tiles * sharing.stages, sharing.sharers)
        contributors = ceil_div(sharing.sharers, sharing.shared_tiles) - 1 + straddles
        clocks += _EXCHANGE + _FOR_A_PARTIAL_SUM * contributors * results + _SECOND_SEGMENT * straddles
    stage = 2 * STAGE_K * results * sms * device.clock_hz / device.flops(device.architecture.mma_rate)
    stage += _FOR_A_COLUMN * tile.columns + _FOR_A_BYTE * tile.slot_bytes(weight_format)
    is_lone = tile.warps == 4 and sharing.blocks(tiling.room(device)) <= sms
    multiplying = stages * stage * (_LONE_WARP if is_lone else 1)
    weight_bytes = weight_format.n * weight_format.k * weight_format.bits / 8
    reading = weight_bytes / (_BANDWIDTH_SHARE * device.bandwidth) * device.clock_hz
    clocks += (multiplying**4 + reading**4) ** 0.25 + _FOR_A_RESULT * (whole + shared) * results
    return 1e6 * clocks / device.clock_hz


@functools.lru_cache(maxsize=256)
def _fitting(weight_format: AnyFormat, device: Device) -> list[Tile]:
    every = (Tile(slabs, warps, rows, resident) for slabs, warps, resident in _FORMS for rows in _TILE_ROWS)
    return [tile for tile in every if tile.fits(weight_format, device)]


@functools.lru_cache(maxsize=1024)
def ranking(rows: int, weight_format: AnyFormat, device: Device, may_split: bool) -> list[Tiling]:
    """Returns the tilings that differ in what they run, the fastest by the estimate first."""
    found: dict[tuple[Tile, Sharing], Tiling] = {}
    for tile, split in itertools.product(_fitting(weight_format, device), _SPLITS if may_split else (1,)):
        tiling = Tiling._make((*tile, split))
        found.setdefault((tile, tiling.sharing(rows, weight_format, device)), tiling)
    return sorted(found.values(), key=lambda tiling: microseconds(tiling, rows, weight_format, device))
