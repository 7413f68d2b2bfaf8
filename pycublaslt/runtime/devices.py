"""The host and the GPUs, as plain data."""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from ..errors import ArgumentError
from . import cuda


class Device(NamedTuple):
    ordinal: int  # -1 for the host
    model: str
    capability: tuple[int, int] = (0, 0)
    multiprocessors: int = 0
    l2_bytes: int = 0
    shared_bytes: int = 0  # the most that one block may ask for

    @property
    def is_host(self) -> bool:
        return self.ordinal < 0

    def __str__(self) -> str:
        return device_name(self.ordinal)


HOST = Device(-1, "host")


def device_name(ordinal: int) -> str:
    return "cpu" if ordinal < 0 else f"cuda:{ordinal}"


@functools.cache
def get_device(ordinal: int) -> Device:
    if ordinal < 0:
        return HOST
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
    )


def check_device_name(device: object) -> str:
    """A device's name in its usual spelling. Needs no GPU."""
    name = str(device).lower()
    if not re.fullmatch(r"cpu|cuda(:[0-9]+)?", name):
        raise ArgumentError(f'device: got {device!r}; use "cpu", "cuda" or "cuda:N"')
    return name


def parse_device(device: object) -> Device:
    """The device called "cpu", "cuda" (the current GPU) or "cuda:N"."""
    name = check_device_name(device)
    if name == "cpu":
        return HOST
    if name != "cuda":
        return get_device(int(name.removeprefix("cuda:")))
    cuda.driver()
    with cuda.translated():
        return get_device(cuda.runtime().getDevice())


@contextlib.contextmanager
def using(device: Device) -> Iterator[None]:
    """Makes a device current for work other than launches, which must leave any graph capture unharmed."""
    if device.is_host:
        yield
        return
    runtime = cuda.runtime()
    with cuda.translated():
        previous = runtime.getDevice()
        runtime.setDevice(device.ordinal)  # also gives a new thread its context
        try:
            with cuda.relaxed_capture():
                yield
        finally:
            if previous != device.ordinal:
                runtime.setDevice(previous)
