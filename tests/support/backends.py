"""Moves NumPy arrays to where a test runs, keeping their strides and alignment, between guard bytes."""

import ctypes
import functools
import re

import numpy as np
from numpy.lib.array_utils import byte_bounds

from pycublaslt.runtime.devices import get_device

GUARD = 512
GUARD_BYTE = 0xFF  # NaN in every float type, so a stray read shows as well


def _plain(array):
    """A type of the same size that every library knows."""
    return array.dtype if array.dtype.kind == "c" else f"u{array.itemsize}"


def lacks_what_is_asked(error):
    """Whether an error names a kind of FP8 product for which the planner's GPU really has no hardware."""
    if re.search(r"(fp8 needs|FP8 GEMMs need) compute capability 8\.9", str(error)):
        return not get_device(0).architecture.has_fp8
    return "block scales need compute capability 9.0" in str(error) and not get_device(0).architecture.has_block_scales


def told(**facts):
    """A stand-in for `get_device` that changes these facts of every GPU."""
    return lambda ordinal: get_device(ordinal)._replace(**facts if ordinal >= 0 else {})


class Backend:
    def __init__(self):
        self.images = {}  # by id: the array, its buffer, the buffer's first content, and the array's offset

    def put(self, array, misalign=0):
        """A copy with the same strides, whose lowest element lies `misalign` bytes past an aligned address."""
        if not isinstance(array, np.ndarray):
            return array
        low, high = byte_bounds(array) if array.size else (array.ctypes.data,) * 2
        offset = GUARD + misalign + array.ctypes.data - low
        image = np.full(2 * GUARD + misalign + high - low, GUARD_BYTE, np.uint8)
        np.ndarray(array.shape, array.dtype, image, offset, array.strides)[...] = array
        buffer = self.upload(image)
        placed = self.view(buffer, array, offset)
        self.images[id(placed)] = placed, buffer, image, offset
        return placed

    def put_all(self, arguments):
        return {name: self.put(value) for name, value in arguments.items()}

    def assert_unchanged(self, *arrays):
        for array in arrays:
            _, buffer, image, _ = self.images[id(array)]
            assert np.array_equal(self.get(buffer), image), "an array was written"

    def assert_guards_intact(self, array):
        """Nothing was written around or between its elements."""
        _, buffer, image, offset = self.images[id(array)]
        after, before = self.get(buffer), image.copy()
        for content in (after, before):
            np.ndarray(array.shape, _plain(array), content, offset, array.strides)[...] = 0
        assert np.array_equal(after, before), "a byte outside the array was written"


class Host(Backend):
    device = "cpu"
    route = "reference"

    def upload(self, image):
        block = np.empty(image.size + GUARD, np.uint8)
        buffer = block[-block.ctypes.data % GUARD :][: image.size]
        buffer[:] = image
        return buffer

    def view(self, buffer, like, offset):
        return np.ndarray(like.shape, like.dtype, buffer, offset, like.strides)

    def get(self, array):
        assert isinstance(array, np.ndarray)
        return array.copy()


class Cuda(Backend):
    """Uses plain memory copies only, since CuPy would compile a kernel for each kind of strided one."""

    device = "cuda"
    route = "cublaslt"

    def __init__(self):
        import cupy

        super().__init__()
        self.cupy, self.architecture = cupy, get_device(0).architecture
        self.prefill = "prefill" if self.architecture.has_wgmma else "mma prefill"  # the backend for many rows
        self.decodes = {"portable", "decode"} if self.architecture.has_clusters else {"portable"}

    def upload(self, image):
        buffer = self.cupy.asarray(image)
        self.cupy.cuda.get_current_stream().synchronize()
        return buffer

    def view(self, buffer, like, offset):
        if not like.size:
            return self.cupy.ndarray(like.shape, _plain(like)).view(like.dtype)
        memory = self.cupy.cuda.MemoryPointer(buffer.data.mem, buffer.data.ptr - buffer.data.mem.ptr + offset)
        return self.cupy.ndarray(like.shape, _plain(like), memory, like.strides).view(like.dtype)

    def get(self, array):
        assert isinstance(array, self.cupy.ndarray)
        if not array.size:
            return np.empty(array.shape, array.dtype)
        self.synchronize()
        reach = [(size - 1) * stride for size, stride in zip(array.shape, array.strides)]
        low = sum(r for r in reach if r < 0)
        content = np.empty(sum(map(abs, reach)) + array.itemsize, np.uint8)
        runtime = self.cupy.cuda.runtime
        runtime.memcpy(content.ctypes.data, array.data.ptr + low, content.size, runtime.memcpyDeviceToHost)
        return np.ndarray(array.shape, array.dtype, content, -low, array.strides).copy()

    def synchronize(self):
        self.cupy.cuda.runtime.deviceSynchronize()

    def stream(self):
        return self.cupy.cuda.Stream(non_blocking=True)

    def stall(self, stream, milliseconds=50):
        """Keeps a stream busy."""
        _sleep_kernel()((1,), (1,), (np.int64(milliseconds * 1_000_000),), stream=stream)

    def copy(self, target, source, stream):
        target.data.copy_from_device_async(source.data, source.nbytes, stream)

    def capture(self, work, stream=None):
        """In the strictest mode, where an allocation or a wait would spoil the capture."""
        stream = stream or self.stream()
        with stream:
            stream.begin_capture(self.cupy.cuda.runtime.streamCaptureModeGlobal)
            try:
                result = work()
            finally:
                graph = stream.end_capture()
        return graph, result

    def kernel_count(self, work):
        """The nodes of a graph that captures `work`."""
        graph, _ = self.capture(work)
        count = ctypes.c_size_t()
        assert ctypes.CDLL("libcuda.so.1").cuGraphGetNodes(ctypes.c_void_p(graph.graph), None, ctypes.byref(count)) == 0
        return count.value


@functools.cache
def _sleep_kernel():
    import cupy

    source = """extern "C" __global__ void stall(long long nanoseconds) {
      long long start, now;
      asm volatile("mov.u64 %0, %globaltimer;" : "=l"(start));
      do asm volatile("mov.u64 %0, %globaltimer;" : "=l"(now)); while (now - start < nanoseconds);
    }"""
    kernel = cupy.RawKernel(source.replace("%globaltimer", "%%globaltimer"), "stall")
    kernel.compile()
    return kernel
