"""Loads our kernels and launches them. Each takes one struct: its pointers, alpha and beta, then its constants.

A kernel that uses TMA takes a second struct, of tensor maps.
"""

import ctypes
import functools
import itertools
import os
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..errors import UnsupportedError
from ..views import View
from . import compiler, cuda
from .compiler import Specialization
from .devices import Device, using
from .programs import Program
from .tensor_maps import MAP_BYTES, TensorMap

_CONFIG = struct.Struct("@7IPPI4x")  # CUlaunchConfig: grid, block, shared bytes, stream, attributes, their count
_ATTRIBUTE = struct.Struct("@I4x3I52x")  # CUlaunchAttribute: its id, and the first words of its value
_CLUSTER_DIMENSION, _DEPENDENT_LAUNCH = 4, 6

_loads = itertools.count()
_loaded: dict[tuple[Specialization, Device], Any] = {}  # never unloaded: a caller's graph may point at any of them


def load(kernel: Specialization, device: Device) -> Any:
    """The kernel as a CuPy `RawKernel`."""
    if (kernel, device) not in _loaded:
        cubin = compiler.cached_cubin(kernel, compiler.architecture(device.capability))
        _loaded.setdefault((kernel, device), _load_cubin(cubin, kernel.name, device))
    return _loaded[kernel, device]


def _load_cubin(cubin: bytes, name: str, device: Device) -> Any:
    """From a file in memory, which needs no disk, and which nobody can change after its checksum was checked."""
    # CuPy remembers modules by path, and descriptors are reused, so each load spells the path in another way.
    spelling = "".join("/." if bit == "1" else "/" for bit in f"{next(_loads):b}")
    with open(os.memfd_create(name), "wb") as file, using(device):
        file.write(cubin)
        file.flush()
        return cuda.cupy().RawModule(path=f"/proc/self/fd{spelling}/{file.fileno()}").get_function(name)


@functools.cache
def _function_handle(kernel: Specialization, device: Device) -> ctypes.c_void_p:
    with using(device):
        raw = load(kernel, device)
        raw.max_dynamic_shared_size_bytes = device.shared_bytes - raw.shared_size_bytes
        return ctypes.c_void_p(raw.kernel.ptr)


@functools.cache
def _launch_function() -> Any:
    # Through ctypes the arguments are immutable bytes, so threads share nothing; cuda-python's are objects to fill in.
    return ctypes.CDLL("libcuda.so.1").cuLaunchKernelEx


@functools.cache
def _has_dependent_launch(device: Device) -> bool:
    return device.capability >= (9, 0) and cuda.check(cuda.driver().cuDriverGetVersion()) >= 12030  # in graphs too


def integers(values: Sequence[int]) -> bytes:
    """Constants for a kernel that declares them all as 64-bit."""
    return struct.pack(f"@{len(values)}q", *values)


class Grid(NamedTuple):
    blocks: int
    threads: int
    cluster: int = 1
    shared_bytes: int = 0
    dependent: bool = True  # False for a kernel that does not call `wait_for_previous_kernel`


@functools.cache
def _attributes(cluster: int, dependent: bool) -> tuple[Any, int]:
    rows = [_ATTRIBUTE.pack(_CLUSTER_DIMENSION, cluster, 1, 1)] * (cluster > 1)
    rows += [_ATTRIBUTE.pack(_DEPENDENT_LAUNCH, 1, 0, 0)] * dependent
    return ctypes.create_string_buffer(b"".join(rows)), len(rows)


@functools.cache
def _clusters_at_once(kernel: Specialization, device: Device, threads: int, cluster: int, shared_bytes: int) -> int:
    """Small GPUs and MIG slices have too few multiprocessors side by side for some clusters."""
    attributes, count = _attributes(cluster, False)
    config = _CONFIG.pack(cluster, 1, 1, threads, 1, 1, shared_bytes, 0, ctypes.addressof(attributes), count)
    found, query = ctypes.c_int(), ctypes.CDLL("libcuda.so.1").cuOccupancyMaxActiveClusters
    with using(device):
        status = query(ctypes.byref(found), _function_handle(kernel, device), config)
    return 0 if status else found.value


def kernel_program(
    device: Device,
    kernel: Specialization,
    grid: Grid,
    arrays: Sequence[View | None],
    constants: bytes,
    maps: Sequence[TensorMap | None] = (),
) -> Program:
    function, launch_kernel = _function_handle(kernel, device), _launch_function()
    blocks, threads, cluster, shared_bytes, dependent = grid
    if cluster > 1 and not _clusters_at_once(kernel, device, threads, cluster, shared_bytes):
        raise UnsupportedError(f"{device} has no room for a cluster of {cluster} blocks of the {kernel.name} kernel")
    places = [(view.slot, view.offset) if view else ("", 0) for view in arrays]
    pack, pack_config = struct.Struct(f"@{len(places)}q2d").pack, _CONFIG.pack
    buffer, count = _attributes(cluster, dependent and _has_dependent_launch(device))
    attributes = ctypes.addressof(buffer)
    byref, c_char_p, two_parameters = ctypes.byref, ctypes.c_char_p, ctypes.c_char_p * 2
    encoders, unused = [(each.matrix.slot, each.encoder()) if each else ("", bytes) for each in maps], bytes(MAP_BYTES)

    def launch(pointers: dict[str, int], stream: int, alpha: float, beta: float) -> None:
        arguments = pack(*[pointers[slot] + offset if slot else 0 for slot, offset in places], alpha, beta) + constants
        config = pack_config(blocks, 1, 1, threads, 1, 1, shared_bytes, stream, attributes, count)
        if encoders:
            encoded = b"".join([encode(pointers[slot]) if slot else unused for slot, encode in encoders])
            status = launch_kernel(config, function, two_parameters(arguments, encoded), None)
        else:
            status = launch_kernel(config, function, byref(c_char_p(arguments)), None)
        if status:
            cuda.check((cuda.driver().CUresult(status),))

    return Program((launch,))


def zeroing_program(device: Device, view: View) -> Program:
    """Sets to zero all the bytes from an array's first to its last."""
    start, end = view.extent

    def launch(pointers: dict[str, int], stream: int, alpha: float, beta: float) -> None:
        if device.is_host:
            ctypes.memset(pointers[view.slot] + start, 0, end - start)
        else:
            cuda.runtime().memsetAsync(pointers[view.slot] + start, 0, end - start, stream)

    return Program((launch,))
