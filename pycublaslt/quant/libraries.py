"""The array library that does the linear algebra of calibration: NumPy on the CPU, and CuPy or torch on a GPU."""

import contextlib
import sys
from typing import Any

import numpy as np

from ..calls.frameworks import framework_of
from ..calls.operands import Array
from ..dtypes import DType
from ..functions.casts import elementwise
from ..policies import QuantPolicy
from ..runtime import cuda
from ..runtime.devices import Device
from ..steps.host import Values
from ..views import View
from . import panels
from .transfers import Buffer, Source, to_framework, to_host


class Library:
    """NumPy. Its subclasses share its operators, and those functions of `functions` that calibration uses."""

    def __init__(self, device: Device, kind: str = "numpy", functions: Any = np) -> None:
        self.device, self.kind, self.functions = device, kind, functions
        self._framework = framework_of(kind, device.ordinal)

    def in_full_precision(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return self._framework.allocator(tuple(shape), dtype, self.device.ordinal)()[0]

    def put(self, values: Values) -> Array:
        return to_framework(values, self.kind, self.device)

    def copy_of(self, source: Source, dtype: DType, part: View | None = None) -> Array:
        """Returns a dense copy of one of the caller's arrays, which may be on another device."""
        return self.put(source.fetch(part).astype(dtype.numpy))

    def as_float32(self, array: Array) -> Array:
        return array.astype(np.float32, copy=False)

    def columns(self, matrix: Array, order: Array) -> Array:
        """Returns these columns of a matrix, in a dense one."""
        return matrix.take(order, axis=1)

    def cholesky(self, matrix: Array) -> Array | None:
        """Returns the dense lower factor, or None if the matrix is not positive definite.

        CuPy's matrices are factored on the CPU too, since pycublaslt does not install cuSOLVER.
        """
        try:
            return self.put(np.linalg.cholesky(to_host("hessian", matrix)))
        except np.linalg.LinAlgError:
            return None

    def round_panel(self, policy: QuantPolicy, rows: panels.Rows, panel: slice, aims: Array | None) -> None:
        panels.round_on_host(policy, rows, panel, aims)


class _Cupy(Library):
    def address(self, array: Array) -> int:
        return array.data.ptr

    def _stream(self) -> int:
        return self._framework.stream_getter(self.device.ordinal)()

    def copy_of(self, source: Source, dtype: DType, part: View | None = None) -> Array:
        if source.device != self.device:
            return super().copy_of(source, dtype, part)
        part = part or source.view
        array, dense = self.empty(part.shape, dtype), View.dense("copy", dtype, part.shape)
        cuda.runtime().streamSynchronize(self._stream())  # the source's stream may be another one
        buffer = Buffer.borrowed(self.device, self.address(array), dense.extent[1])
        source.run(elementwise({"source": part, "out": dense}).program(self.device), {"copy": buffer})
        return array

    def round_panel(self, policy: QuantPolicy, rows: panels.Rows, panel: slice, aims: Array | None) -> None:
        panels.round_on_gpu(policy, rows, panel, aims, self.device, self.address, self._stream())


class _Torch(_Cupy):
    def address(self, array: Array) -> int:
        return array.data_ptr()

    def in_full_precision(self) -> contextlib.AbstractContextManager[Any]:
        return self.functions.autocast("cuda", enabled=False)

    def as_float32(self, array: Array) -> Array:
        return array.float()

    def columns(self, matrix: Array, order: Array) -> Array:
        return matrix.index_select(1, order)

    def cholesky(self, matrix: Array) -> Array | None:
        upper, failure = self.functions.linalg.cholesky_ex(matrix, upper=True)  # which is column-major
        return None if failure else upper.T.contiguous()


def library_for(source: Source) -> Library:
    if source.device.is_host:
        return Library(source.device)
    if source.kind == "torch":
        return _Torch(source.device, "torch", sys.modules["torch"])
    return _Cupy(source.device, "cupy", cuda.cupy())
