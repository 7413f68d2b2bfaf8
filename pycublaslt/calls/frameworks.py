"""What differs between NumPy, CuPy and torch: making arrays, and the current stream."""

import contextlib
import functools
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..dtypes import DType
from ..runtime import cuda
from ..views import dense_strides
from . import torch_state

Shape = tuple[int, ...]


class Framework(NamedTuple):
    allocator: Callable[[Shape, DType, int], Callable[[], tuple[Any, int]]]  # whose result makes (array, pointer)
    stream_getter: Callable[[int], Callable[[], int]]
    on_stream: Callable[[int, int], contextlib.AbstractContextManager[Any]]  # takes the device and a stream's handle


def _numpy_allocator(shape: Shape, dtype: DType, ordinal: int) -> Callable[[], tuple[Any, int]]:
    def allocate() -> tuple[Any, int]:
        array = np.empty(shape, dtype.numpy)
        return array, array.ctypes.data

    return allocate


def _cupy_allocator(shape: Shape, dtype: DType, ordinal: int) -> Callable[[], tuple[Any, int]]:
    ndarray, as_bytes = cuda.cupy().ndarray, dtype.is_float and dtype.itemsize == 1  # CuPy has those only as views

    def allocate() -> tuple[Any, int]:
        array = ndarray(shape, np.uint8).view(dtype.numpy) if as_bytes else ndarray(shape, dtype.numpy)
        return array, array.data.ptr

    return allocate


@functools.cache
def torch_dtype(dtype: DType) -> Any:
    """Returns the `torch.dtype` of the same name."""
    return getattr(sys.modules["torch"], dtype.numpy.name)


def _torch_allocator(shape: Shape, dtype: DType, ordinal: int) -> Callable[[], tuple[Any, int]]:
    torch = sys.modules["torch"]
    element, strides = torch_dtype(dtype), dense_strides(shape, 1)
    private = torch_state.private()

    def allocate() -> tuple[Any, int]:
        if ordinal < 0:
            tensor = private.empty_strided_cpu(shape, strides, element)
        elif private.current_device() == ordinal:
            tensor = private.empty_strided_cuda(shape, strides, element)
        else:
            tensor = torch.empty(shape, dtype=element, device=ordinal)
        return tensor, tensor.data_ptr()

    return allocate


def _cupy_stream_getter(ordinal: int) -> Callable[[], int]:
    current = cuda.cupy().cuda.get_current_stream
    return lambda: current(ordinal).ptr


def _torch_stream_getter(ordinal: int) -> Callable[[], int]:
    return functools.partial(torch_state.private().current_raw_stream, ordinal)


def _on_cupy_stream(ordinal: int, stream: int) -> Any:
    kind = cuda.cupy().cuda.Stream
    return kind.from_external(types.SimpleNamespace(__cuda_stream__=lambda: (0, stream))) if stream else kind.null


def _on_torch_stream(ordinal: int, stream: int) -> Any:
    streams = sys.modules["torch"].cuda
    return streams.stream(streams.ExternalStream(stream, ordinal) if stream else streams.default_stream(ordinal))


FRAMEWORKS = {
    "numpy": Framework(_numpy_allocator, lambda ordinal: lambda: 0, lambda ordinal, stream: contextlib.nullcontext()),
    "cupy": Framework(_cupy_allocator, _cupy_stream_getter, _on_cupy_stream),
    "torch": Framework(_torch_allocator, _torch_stream_getter, _on_torch_stream),
}


def framework_of(kind: str, ordinal: int) -> Framework:
    """Returns the framework that makes the results of a call whose first operand is of this kind."""
    return FRAMEWORKS.get(kind) or FRAMEWORKS["numpy" if ordinal < 0 else "cupy"]
