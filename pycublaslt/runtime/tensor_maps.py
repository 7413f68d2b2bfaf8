"""Descriptions of a matrix for TMA, which kernels take by value."""

import ctypes
import functools
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from ..views import FULL_ALIGNMENT, View, round_up
from . import cuda
from .kernel_arguments import MAP_BYTES

_SWIZZLES = {64: 2, 128: 3}  # CUtensorMapSwizzle, by the bytes in a box's row
_FETCH_128_BYTES, _FETCH_256_BYTES = 2, 3  # CUtensorMapL2promotion


@functools.cache
def _encode_function() -> Any:
    return ctypes.CDLL("libcuda.so.1").cuTensorMapEncodeTiled


class TensorMap(NamedTuple):
    """A matrix of 1- or 2-byte elements in aligned, contiguous rows, which is moved in swizzled boxes."""

    matrix: View
    box_rows: int
    box_row_bytes: int = 128
    reads_ahead: bool = False  # a miss in L2 fetches 256 bytes of the row

    def encoder(self) -> Callable[[int], bytes]:
        """From the address of the matrix's slot."""
        view, size = self.matrix, self.matrix.dtype.itemsize
        rows, columns = view.shape[-2:]
        arguments = (
            struct.pack("@2Q", columns, rows),
            struct.pack("@Q", view.steps[-2] or round_up(columns * size, FULL_ALIGNMENT)),
            struct.pack("@2I", self.box_row_bytes // size, self.box_rows),
            struct.pack("@2I", 1, 1),
            *(0, _SWIZZLES[self.box_row_bytes], _FETCH_256_BYTES if self.reads_ahead else _FETCH_128_BYTES, 0),
        )

        @functools.lru_cache(maxsize=256)  # equal layers share one launch, each with a weight of its own
        def encode(address: int) -> bytes:
            room = ctypes.create_string_buffer(2 * MAP_BYTES)
            aligned, first = round_up(ctypes.addressof(room), MAP_BYTES), ctypes.c_void_p(address + view.offset)
            if status := _encode_function()(ctypes.c_void_p(aligned), size - 1, 2, first, *arguments):
                cuda.check((cuda.driver().CUresult(status),))
            return ctypes.string_at(aligned, MAP_BYTES)

        return encode
