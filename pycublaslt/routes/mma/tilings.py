"""How the `mma.sync` prefill kernels may divide a problem, and the heuristic that picks a way.

mma_prefill/tiling.cuh explains the fields, and gemm/stream_k.cuh the split.
"""

from typing import NamedTuple

from ...formats import STRIP, AnyFormat
from ...runtime.devices import Device
from ...views import ceil_div, round_up
from ..stream_k import MOST_SPLIT, Sharing

STAGE_K = 64
_SHARED_BYTES = 99 << 10  # which every GPU from sm_80 gives one block
_RESERVED_BYTES = 1 << 10  # that the driver takes beside each block's
_FEWEST_STAGES, _MOST_STAGES = 3, 8
_TILE_ROWS = (16, 32, 48, 64, 96, 128)


class Tile(NamedTuple):
    """The part of a tiling that selects a kernel."""

    slabs: int
    warps_n: int
    warps_m: int
    tile_m: int
    resident: int = 1

    @property
    def warps(self) -> int:
        return self.warps_n * self.warps_m

    @property
    def columns(self) -> int:
        return 16 * self.slabs * self.warps_n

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
            and self.warps_m in (1, 2)
            and self.warps in (4, 8)
            and self.columns % STRIP == 0
            and self.tile_m in _TILE_ROWS
            and self.resident in (1, 2)
            and self.slabs * self.tile_m // self.warps_m
            <= (256 if self.warps * self.resident <= 8 else 64)  # registers
            and self.stages(weight_format, device, other_bytes) >= _FEWEST_STAGES
        )

    def kernel_settings(self, weight_format: AnyFormat, device: Device, other_bytes: int = 0) -> dict[str, int | str]:
        stages = self.stages(weight_format, device, other_bytes)
        ring = {"stage_k": STAGE_K, "stages": stages, "shared_bytes": stages * self.slot_bytes(weight_format)}
        return {**weight_format.kernel_settings(), **self._asdict(), **ring, "fp8": False, "promote": False}

    def launch_bytes(self, weight_format: AnyFormat, device: Device, other_bytes: int = 0) -> int:
        """Returns the shared memory to launch with. Dependent launch would place two blocks on an SM wherever two fit."""
        needed = self.stages(weight_format, device, other_bytes) * self.slot_bytes(weight_format) + other_bytes
        return max(needed, device.shared_bytes // (self.resident + 1) + _RESERVED_BYTES)


class Tiling(NamedTuple):
    slabs: int
    warps_n: int
    warps_m: int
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


def ranking(rows: int, weight_format: AnyFormat, device: Device, may_split: bool) -> list[Tiling]:
    found = [Tiling(2, 4, 2, 64, 1, 4 if may_split else 1), Tiling(4, 4, 2, 128, 1, 4 if may_split else 1)]
    return [each for each in found if each.fits(weight_format, device, may_split)]
