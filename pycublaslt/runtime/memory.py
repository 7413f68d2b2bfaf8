"""GPU memory of our own. It bypasses the frameworks' pools, so that what is freed really returns to the device."""

import weakref
from typing import Self

from ..errors import OutOfMemoryError
from . import cuda
from .devices import Device, using


def _free(device: Device, address: int) -> None:
    with using(device):
        cuda.driver().cuMemFree(address)  # waits for work that may still use it


class DeviceMemory:
    def __init__(self, device: Device, size: int, purpose: str) -> None:
        with using(device):
            try:
                self.address = int(cuda.check(cuda.driver().cuMemAlloc(max(size, 1))))
            except OutOfMemoryError:
                raise OutOfMemoryError(
                    f"{device} has no room for {size / 2**20:,.0f} MiB of {purpose}; free the frameworks' cached "
                    "blocks (torch.cuda.empty_cache(), CuPy's free_all_blocks()), or pass a buffer as scratch="
                ) from None
        self.size = size
        self._finalizer = weakref.finalize(self, _free, device, self.address)
        self._finalizer.atexit = False

    def free(self) -> None:
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.free()
