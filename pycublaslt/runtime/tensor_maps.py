"""Descriptions of a matrix for TMA, which kernels take by value."""

import ctypes
import functools
import struct
from typing import Any, NamedTuple

from ..views import FULL_ALIGNMENT, View, round_up
from . import cuda
from .kernel_arguments import MAP_BYTES

_SWIZZLES = {64: 2, 128: 3}  # CUtensorMapSwizzle, by the bytes in a box's row
_FETCH_128_BYTES, _FETCH_256_BYTES = 2, 3  # CUtensorMapL2promotion
_SIZES, _PITCHES, _BOX = struct.Struct("@3Q"), struct.Struct("@2Q"), struct.Struct("@3I")
_EVERY_ELEMENT = _BOX.pack(1, 1, 1)
_Room = ctypes.c_char * (2 * MAP_BYTES)


class TensorMap(NamedTuple):
    """A matrix of 1- or 2-byte elements in aligned, contiguous rows, which is moved in swizzled boxes."""

    rows: int
    box_rows: int
    slot: str
    offset: int
    columns: int
    itemsize: int
    pitch: int  # in bytes
    box_row_bytes: int
    reads_ahead: bool  # a miss in L2 fetches 256 bytes of the row
    stack: tuple[int, int] = (0, 0)  # with a third axis, its matrices and the bytes from one to the next

    @classmethod
    def of(cls, matrix: View, box_rows: int, box_row_bytes: int = 128, reads_ahead: bool = False) -> "TensorMap":
        (rows, columns), size = matrix.shape[-2:], matrix.dtype.itemsize
        pitch = matrix.steps[-2] or round_up(columns * size, FULL_ALIGNMENT)
        return cls(rows, box_rows, matrix.slot, matrix.offset, columns, size, pitch, box_row_bytes, reads_ahead)

    def with_rows(self, rows: int, box_rows: int = 0) -> "TensorMap":
        return TensorMap(rows, box_rows or self.box_rows, *self[2:])


@functools.cache
def _encode_function() -> Any:
    return ctypes.CDLL("libcuda.so.1").cuTensorMapEncodeTiled


@functools.lru_cache(maxsize=2048)  # equal layers share one launch, each with a weight of its own
def encoded(tensor_map: TensorMap, address: int) -> bytes:
    """Encodes a TMA tensor map. `address` is that of the matrix's slot."""
    rows, box_rows, _, offset, columns, itemsize, pitch, box_row_bytes, reads_ahead, (count, step) = tensor_map
    room = _Room()
    start = -ctypes.addressof(room) % MAP_BYTES
    status = _encode_function()(
        ctypes.byref(room, start),
        itemsize - 1,  # CUtensorMapDataType: UINT8 or UINT16
        3 if count else 2,  # axes
        ctypes.c_void_p(address + offset),
        _SIZES.pack(columns, rows, count),
        _PITCHES.pack(pitch, step),
        _BOX.pack(box_row_bytes // itemsize, box_rows, 1),
        _EVERY_ELEMENT,
        0,  # not interleaved
        _SWIZZLES[box_row_bytes],
        _FETCH_256_BYTES if reads_ahead else _FETCH_128_BYTES,
        0,  # zeros outside the matrix
    )
    if status:
        cuda.check((cuda.driver().CUresult(status),))
    return room.raw[start : start + MAP_BYTES]
