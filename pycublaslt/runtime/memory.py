"""GPU memory of our own. It bypasses the frameworks' pools, so that what is freed really returns to the device."""

import functools
from typing import Self

from ..errors import OutOfMemoryError
from . import cuda
from .devices import Device, using


@functools.cache
def own_stream(device: Device) -> int:
    """For copies and allocations that the host waits for. It waits for no other stream, and is never captured."""
    runtime = cuda.runtime()
    return runtime.streamCreateWithFlags(runtime.streamNonBlocking)


def _free(device: Device, addresses: list[int]) -> None:
    with using(device):
        for address in addresses:
            cuda.driver().cuMemFree(address)


class DeviceMemory:
    """Freeing it waits for all work that may still use it.

    `pooled` memory is not rounded up to 2 MiB, which would be a tenth of a small weight.
    """

    def __init__(self, device: Device, size: int, purpose: str, pooled: bool = False) -> None:
        cu = cuda.driver()
        blocks: list[int] = []
        self._finalizer = cuda.release_with(self, _free, device, blocks)
        with using(device):
            try:
                # Only a plain block waits when it is freed, so a pooled one has a byte of that kind before it.
                blocks.append(int(cuda.check(cu.cuMemAlloc(1 if pooled else max(size, 1)))))
                if pooled:
                    blocks.append(int(cuda.check(cu.cuMemAllocAsync(max(size, 1), own_stream(device)))))
                    cuda.check(cu.cuStreamSynchronize(own_stream(device)))
            except OutOfMemoryError:
                raise OutOfMemoryError(
                    f"{device} has no room for {size / 2**20:,.0f} MiB of {purpose}; free the frameworks' cached "
                    "blocks (torch.cuda.empty_cache(), CuPy's free_all_blocks()), or pass a buffer as scratch="
                ) from None
        self.address, self.size = blocks[-1], size

    def free(self) -> None:
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.free()
