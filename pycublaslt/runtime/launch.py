"""A launch of one of pycublaslt's kernels as plain data, and loading it."""

import ctypes
import functools
import os
import struct
from collections.abc import Iterable, Mapping
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ..dtypes import DType
from ..errors import UnsupportedError
from ..progress import progress
from ..views import View
from . import compiler, cuda
from .compiler import Specialization
from .devices import Device, using
from .kernel_arguments import MAP_BYTES
from .programs import Program, Ready, Run
from .tensor_maps import TensorMap, encoded

_CONFIG = struct.Struct("@7IPPI4x")  # CUlaunchConfig: grid, block, shared bytes, stream, attributes, their count
_ATTRIBUTE = struct.Struct("@I4x3I52x")  # CUlaunchAttribute: its id, and the first words of its value
_CLUSTER_DIMENSION, _DEPENDENT_LAUNCH = 4, 6
_NO_MAP = bytes(MAP_BYTES)

_loaded: dict[tuple[Specialization, Device], Any] = {}  # never unloaded: a caller's graph may point at any of them


def load(kernel: Specialization, device: Device) -> Any:
    """Returns the kernel as a CuPy `RawKernel`."""
    if (kernel, device) not in _loaded:
        content, path = compiler.cached_cubin(kernel, compiler.architecture(device.capability))
        with using(device):
            module = cuda.cupy().RawModule(path=str(path or _file_in_memory(kernel.name, content)))
            _loaded.setdefault((kernel, device), module.get_function(kernel.name))
    return _loaded[kernel, device]


def _file_in_memory(name: str, content: bytes) -> Path:
    """Returns the path of a file in memory.

    It stays open, because CuPy remembers a module by its path, which a closed descriptor would pass on to another file.
    """
    descriptor = os.memfd_create(name)
    with open(descriptor, "wb", closefd=False) as file:
        file.write(content)
    return Path(f"/proc/self/fd/{descriptor}")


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
    return device.architecture.has_clusters and cuda.check(cuda.driver().cuDriverGetVersion()) >= 12030  # in graphs too


class Grid(NamedTuple):
    blocks: int
    threads: int
    cluster: int = 1
    shared_bytes: int = 0
    dependent: bool = True  # False for a kernel that does not call `wait_for_previous_kernel`


@functools.cache
def _attributes(cluster: int, dependent: bool) -> tuple[Any, int]:
    rows = []
    if cluster > 1:
        rows.append(_ATTRIBUTE.pack(_CLUSTER_DIMENSION, cluster, 1, 1))
    if dependent:
        rows.append(_ATTRIBUTE.pack(_DEPENDENT_LAUNCH, 1, 0, 0))
    return ctypes.create_string_buffer(b"".join(rows)), len(rows)


@functools.cache
def _clusters_at_once(kernel: Specialization, device: Device, threads: int, cluster: int, shared_bytes: int) -> int:
    """Returns how many clusters fit at once. Small GPUs and MIG slices have too few SMs side by side for some."""
    attributes, count = _attributes(cluster, False)
    config = _CONFIG.pack(cluster, 1, 1, threads, 1, 1, shared_bytes, 0, ctypes.addressof(attributes), count)
    found, query = ctypes.c_int(), ctypes.CDLL("libcuda.so.1").cuOccupancyMaxActiveClusters
    with using(device):
        status = query(ctypes.byref(found), _function_handle(kernel, device), config)
    return 0 if status else found.value


class KernelLaunch(NamedTuple):
    """The three mappings are by the names in `kernel.arguments`. A pointer or a map that is left out is null.

    Every kernel takes two doubles, which are normally the call's alpha and beta. Complex coefficients do not fit them,
    so a kernel that may run in a complex GEMM takes the real and imaginary parts of one `number` there instead.
    """

    kernel: Specialization
    grid: Grid
    pointers: Mapping[str, View | None]
    constants: Mapping[str, float]
    maps: Mapping[str, TensorMap] = {}
    number: Literal["alpha", "beta"] | float | None = None

    def load(self, device: Device) -> Run:
        kernel, declared, number = self.kernel, self.kernel.arguments, self.number
        assert declared.names.issuperset([*self.pointers, *self.maps])
        function, launch_kernel = _function_handle(kernel, device), _launch_function()
        blocks, threads, cluster, shared_bytes, dependent = self.grid
        if cluster > 1 and not _clusters_at_once(kernel, device, threads, cluster, shared_bytes):
            raise UnsupportedError(
                f"{device} has no room for a cluster of {cluster} blocks of the {kernel.name} kernel"
            )
        places = [(view.slot, view.offset) if view else ("", 0) for view in map(self.pointers.get, declared.pointers)]
        maps = [*map(self.maps.get, declared.maps)]
        pack, constants, pack_config = declared.pack_call, declared.pack_constants(self.constants), _CONFIG.pack
        buffer, count = _attributes(cluster, dependent and _has_dependent_launch(device))
        attributes = ctypes.addressof(buffer)
        byref, c_char_p, two_parameters = ctypes.byref, ctypes.c_char_p, ctypes.c_char_p * 2

        def launch(pointers: dict[str, int], stream: int, alpha: float, beta: float) -> None:
            if number is not None:
                value = alpha if number == "alpha" else beta if number == "beta" else number
                alpha, beta = value.real, value.imag
            addresses = [pointers[slot] + offset if slot else 0 for slot, offset in places]
            arguments = pack(*addresses, alpha, beta) + constants
            config = pack_config(blocks, 1, 1, threads, 1, 1, shared_bytes, stream, attributes, count)
            if maps:
                described = b"".join([encoded(each, pointers[each.slot]) if each else _NO_MAP for each in maps])
                status = launch_kernel(config, function, two_parameters(arguments, described), None)
            else:
                status = launch_kernel(config, function, byref(c_char_p(arguments)), None)
            if status:
                cuda.check((cuda.driver().CUresult(status),))

        return launch

    def program(self, scratch_bytes: int = 0) -> Program:
        return Program((self,), scratch_bytes)


@functools.lru_cache(2048)
def load_on_addresses(
    kernel: Specialization, grid: Grid, constants: tuple[tuple[str, float], ...], device: Device
) -> Run:
    """Returns a launch that takes each of the kernel's pointers by its own name, for callers that have no views."""
    views = {name: View.dense(name, DType.UINT8, ()) for name in kernel.arguments.pointers}
    return KernelLaunch(kernel, grid, views, dict(constants)).load(device)


def kernel_launches(program: Program) -> list[KernelLaunch]:
    return [launch for launch in program.launches if isinstance(launch, KernelLaunch)]


def compile_in_parallel(programs: Iterable[tuple[Program, Device]]) -> None:
    """Puts in the cache all the kernels that loading the programs would compile, on every core."""
    jobs = {
        (launch.kernel, compiler.architecture(device.capability)): None
        for program, device in programs
        for launch in kernel_launches(program)
        if (launch.kernel, device) not in _loaded
    }
    if not jobs:
        return
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)), "pycublaslt-compiler")
    try:
        compiling = {pool.submit(compiler.cached_cubin, *job) for job in jobs}
        with progress(None, "compiling", "kernels", len(jobs)) as bar:
            while compiling:
                # Some libraries make waits resume after a signal, so an endless one would not notice Ctrl-C.
                finished, compiling = wait(compiling, 0.1, FIRST_EXCEPTION)
                bar.update(len([each.result() for each in finished]))
    finally:  # after Ctrl-C, those that have begun finish by themselves
        pool.shutdown(wait=False, cancel_futures=True)


def zeroing_program(device: Device, view: View) -> Program:
    """Sets to zero all the bytes from an array's first to its last."""
    start, end = view.extent

    def launch(pointers: dict[str, int], stream: int, alpha: float, beta: float) -> None:
        if device.is_host:
            ctypes.memset(pointers[view.slot] + start, 0, end - start)
        else:
            cuda.runtime().memsetAsync(pointers[view.slot] + start, 0, end - start, stream)

    return Program((Ready(launch),))
