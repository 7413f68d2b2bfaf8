"""How a kernel's blocks share its tiles, and the workspace for that. gemm/stream_k.cuh explains the method."""

from typing import NamedTuple

from ..dtypes import DType
from ..runtime.kernel_arguments import divisor_members, divisor_values, of_type
from ..runtime.programs import BumpAllocator
from ..views import View

MOST_SPLIT = 16  # a warp's lanes await a tile's contributions, and a range may reach into the next tile
PARTIAL_POINTERS = ("partial.sums", "partial.flags")
SHARING = of_type("u32", "sharing.whole_tiles", "sharing.shared_stages") | divisor_members(
    "sharing.sharers", "sharing.tile_stages"
)


class Sharing(NamedTuple):
    whole_tiles: int
    shared_tiles: int
    sharers: int
    stages: int  # of one tile

    @classmethod
    def of(cls, tiles: int, stages: int, room: int, split: int) -> "Sharing":
        """Shares each tile of a last, partial wave of `room` blocks among about `split` blocks at most."""
        shared = tiles % room
        sharers = min(room, shared * min(split, stages))
        if sharers == shared or shared * stages * sharers >> 32:
            return cls(tiles, 0, 1, stages)
        return cls(tiles - shared, shared, sharers, stages)

    def blocks(self, room: int) -> int:
        return min(room, self.whole_tiles) or self.sharers

    def constants(self) -> dict[str, int]:
        counts = {"sharing.whole_tiles": self.whole_tiles, "sharing.shared_stages": self.shared_tiles * self.stages}
        return (
            counts
            | divisor_values("sharing.sharers", self.sharers)
            | divisor_values("sharing.tile_stages", self.stages)
        )


def partial_sums(scratch: BumpAllocator, blocks: int, warps: int, tile_elements: int) -> dict[str, View]:
    """Takes the workspace of so many sharers, and returns it by the names of the kernel's pointers."""
    sums, flags = scratch.take(DType.FP32, (blocks, tile_elements)), scratch.take(DType.INT32, (blocks, warps, 2))
    return dict(zip(PARTIAL_POINTERS, (sums, flags)))
