"""GPU memory of pycublaslt's own. It bypasses the frameworks' pools, so that what is freed really returns to the
device.
"""

import functools
import sys
from typing import Self

from ..errors import OutOfMemoryError
from . import cuda
from .devices import Device, in_primary_context, using


@functools.cache
def own_stream(device: Device) -> int:
    """Returns the stream for copies and allocations that the CPU waits for.

    It is non-blocking, and is never captured.
    """
    runtime = cuda.runtime()
    return runtime.streamCreateWithFlags(runtime.streamNonBlocking)


def _free(device: Device, addresses: list[int]) -> None:
    with in_primary_context(device):
        for address in addresses:
            cuda.driver().cuMemFree(address)


def _allocate(device: Device, size: int, pooled: bool) -> int:
    cu = cuda.driver()
    if not pooled:
        return int(cuda.check(cu.cuMemAlloc(size)))
    address = int(cuda.check(cu.cuMemAllocAsync(size, own_stream(device))))
    cuda.check(cu.cuStreamSynchronize(own_stream(device)))
    return address


def release_cached_memory() -> None:
    """Gives back to the driver the blocks that CuPy and torch keep idle. Under a capture, a graph may point at them."""
    cupy, torch = cuda.cupy(), sys.modules.get("torch")
    if not cupy.cuda.get_current_stream().is_capturing():
        cupy.get_default_memory_pool().free_all_blocks()
    if torch and torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
        torch.cuda.empty_cache()


def _allocate_or_reclaim(device: Device, size: int, pooled: bool) -> int:
    try:
        return _allocate(device, size, pooled)
    except OutOfMemoryError:
        release_cached_memory()
    return _allocate(device, size, pooled)


class DeviceMemory:
    """Freeing it waits for all work that may still use it.

    `pooled` memory is not rounded up to 2 MiB, which would be a tenth of a small weight.
    """

    def __init__(self, device: Device, size: int, purpose: str, pooled: bool = False) -> None:
        pooled = pooled and device.has_pools
        blocks: list[int] = []
        self._finalizer = cuda.release_with(self, _free, device, blocks)
        with using(device):
            try:
                if pooled:  # only a plain block waits when it is freed, so a pooled one has a byte of that kind too
                    blocks.append(_allocate_or_reclaim(device, 1, pooled=False))
                blocks.append(_allocate_or_reclaim(device, max(size, 1), pooled))
            except OutOfMemoryError:
                remedy = (
                    "free some arrays, or pass a buffer as scratch=" if purpose == "scratch" else "free some arrays"
                )
                raise cuda.out_of_memory(
                    f"CUDA out of memory. {device} has no room for {size / 2**20:,.0f} MiB of {purpose}; {remedy}"
                ) from None
        self.address, self.size = blocks[-1], size

    def free(self) -> None:
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.free()
