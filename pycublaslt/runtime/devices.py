"""The CPU and the GPUs, as plain data."""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..errors import ArgumentError, UnsupportedError
from . import cuda
from .architectures import Architecture, Capability, architecture_of


class Device(NamedTuple):
    ordinal: int  # -1 for the CPU
    model: str
    capability: Capability = (0, 0)
    multiprocessors: int = 0
    l2_bytes: int = 0
    shared_bytes: int = 0  # the most that one block may ask for
    has_pools: bool = True  # some virtual GPUs have no memory pools
    under_mps: bool = False
    # These two default to an H100's.
    clock_hz: float = 1.98e9
    bandwidth: float = 3.35e12  # of its memory, in bytes per second

    @property
    def architecture(self) -> Architecture:
        return architecture_of(self.capability)

    def flops(self, rate: int) -> float:
        """Returns the whole GPU's FLOP per second, at one of its architecture's rates. The CPU counts as one SM."""
        is_halved = self.architecture.halved_on_geforce and "GeForce" in self.model
        return rate * max(self.multiprocessors, 1) * self.clock_hz / (1 + is_halved)

    def cluster_room(self, size: int) -> int:
        """Estimates how many clusters run at once. Clusters of 4 blocks leave a tenth of the SMs unused."""
        return max(1, self.multiprocessors * (10 if size == 4 else 11) // 11 // size)

    @property
    def is_host(self) -> bool:
        return self.ordinal < 0

    def __str__(self) -> str:
        return device_name(self.ordinal)


HOST = Device(-1, "host")
_INTEGRATED_CLOCK_HZ, _INTEGRATED_BANDWIDTH = 1.5e9, 250e9  # for a GPU that reports none, as an integrated one may


def device_name(ordinal: int) -> str:
    return "cpu" if ordinal < 0 else f"cuda:{ordinal}"


@functools.cache
def get_device(ordinal: int) -> Device:
    return HOST if ordinal < 0 else query_gpu(ordinal)


def query_gpu(ordinal: int) -> Device:
    cu = cuda.driver()
    count = cuda.check(cu.cuDeviceGetCount())
    if ordinal >= count:
        raise ArgumentError(f"device: cuda:{ordinal} does not exist; this process sees {count} GPU(s), from cuda:0")
    handle = cuda.check(cu.cuDeviceGet(ordinal))

    def attribute(name: str) -> int:
        return cuda.check(
            cu.cuDeviceGetAttribute(getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), handle)
        )

    return Device(
        ordinal,
        cuda.check(cu.cuDeviceGetName(256, handle)).split(b"\0")[0].decode(),
        (attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")),
        attribute("MULTIPROCESSOR_COUNT"),
        attribute("L2_CACHE_SIZE"),
        attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        bool(attribute("MEMORY_POOLS_SUPPORTED")),
        cuda.check(cu.cuDriverGetVersion()) >= 12030 and bool(attribute("MPS_ENABLED")),
        1e3 * attribute("CLOCK_RATE") or _INTEGRATED_CLOCK_HZ,
        2e3 * attribute("MEMORY_CLOCK_RATE") * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8 or _INTEGRATED_BANDWIDTH,
    )


def check_device_name(device: object) -> str:
    """Returns a device's name in its usual spelling. Needs no GPU."""
    name = str(device).lower()
    if not re.fullmatch(r"cpu|cuda(:[0-9]+)?", name):
        raise ArgumentError(f'device: got {device!r}; use "cpu", "cuda" or "cuda:N"')
    return name


def parse_device(device: object) -> Device:
    """Returns the device called "cpu", "cuda" (the current GPU) or "cuda:N"."""
    name = check_device_name(device)
    if name == "cpu":
        return HOST
    if name != "cuda":
        return get_device(int(name.removeprefix("cuda:")))
    cuda.driver()
    with cuda.translated():
        return get_device(cuda.runtime().getDevice())


@functools.cache
def _primary_context(ordinal: int) -> Any:
    """Returns the primary context, which CuPy and torch use, and which holds pycublaslt's kernels and memory."""
    cu = cuda.driver()
    return cuda.check(cu.cuDevicePrimaryCtxRetain(cuda.check(cu.cuDeviceGet(ordinal))))


def refuse_foreign_context(device: Device) -> None:
    cu = cuda.driver()
    current = int(cuda.check(cu.cuCtxGetCurrent()))
    if current in (0, int(_primary_context(device.ordinal))):
        return
    if int(cuda.check(cu.cuCtxGetDevice())) == device.ordinal:
        raise UnsupportedError(
            f"a CUDA context of the caller's own is current on {device}, whose streams and memory pycublaslt "
            "cannot use; work in the primary context (cuDevicePrimaryCtxRetain), as CuPy and torch do"
        )


@contextlib.contextmanager
def in_primary_context(device: Device) -> Iterator[None]:
    """Afterwards the thread's own context is current again, and no other GPU has been started."""
    cu = cuda.driver()
    previous = cuda.check(cu.cuCtxGetCurrent())
    cuda.check(cu.cuCtxSetCurrent(_primary_context(device.ordinal)))
    try:
        with cuda.translated(), cuda.relaxed_capture():
            yield
    finally:
        # A thread without a context is on the first GPU, and CuPy counts on keeping the one that it has seen there.
        if int(previous) or device.ordinal:
            cu.cuCtxSetCurrent(previous)


def using(device: Device) -> contextlib.AbstractContextManager[None]:
    """Makes a device current for work other than launches, which must leave any graph capture unharmed."""
    if device.is_host:
        return contextlib.nullcontext()
    refuse_foreign_context(device)
    return in_primary_context(device)
