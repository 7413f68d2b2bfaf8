"""What each GPU architecture can do, and how fast. Backends and heuristics ask this table, in place of a capability."""

import functools
from typing import NamedTuple, TypeAlias

Capability: TypeAlias = tuple[int, int]


class Architecture(NamedTuple):
    """The rates are dense 16-bit FLOP per SM and clock, with float32 sums."""

    gemm_rate: int  # by the best instruction, which cuBLASLt uses
    mma_rate: int = 0  # by `mma.sync` of shape m16n8k16, which comes with `cp.async`, BF16 and TF32
    has_fp8: bool = False
    has_clusters: bool = False  # and programmatic dependent launch
    has_wgmma: bool = False
    has_block_scales: bool = False  # cuBLASLt takes FP8 scales for rows and for blocks of 128
    has_microscaling: bool = False  # its tensor cores take MXFP8 and NVFP4
    halved_on_geforce: bool = False  # both rates are
    spills_wide_warps: bool = False  # above 16 rows, a decode warp with several slabs spills hundreds of bytes

    @property
    def has_mma(self) -> bool:
        return self.mma_rate > 0


# A row holds from its capability up to the next row's. The rates follow from NVIDIA's published peaks, except two for
# `mma.sync`: Hopper's is five eighths of wgmma's, and the data-centre Blackwell's is assumed to be the A100's.
_ARCHITECTURES = {
    (0, 0): Architecture(256),
    (7, 0): Architecture(1024),
    (8, 0): Architecture(2048, 2048),
    (8, 6): Architecture(1024, 1024, halved_on_geforce=True),
    (8, 7): Architecture(2048, 2048),
    (8, 9): Architecture(1024, 1024, has_fp8=True, halved_on_geforce=True),
    (9, 0): Architecture(4096, 2560, has_fp8=True, has_clusters=True, has_wgmma=True, has_block_scales=True),
    (10, 0): Architecture(8192, 2048, has_fp8=True, has_clusters=True, has_microscaling=True, spills_wide_warps=True),
    (12, 0): Architecture(
        1024,
        1024,
        has_fp8=True,
        has_clusters=True,
        has_microscaling=True,
        halved_on_geforce=True,
        spills_wide_warps=True,
    ),
}


@functools.cache
def architecture_of(capability: Capability) -> Architecture:
    return _ARCHITECTURES[max(first for first in _ARCHITECTURES if first <= capability)]


def least_capability(ability: str) -> Capability:
    """Returns the first capability that has an ability, such as "has_fp8"."""
    return min(capability for capability, row in _ARCHITECTURES.items() if getattr(row, ability))
