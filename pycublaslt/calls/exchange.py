"""Reads arrays of other libraries through DLPack and the CUDA array interface."""

import ctypes
from typing import Any, NamedTuple

import numpy as np

from ..dtypes import INDEX_ROLES, INT64, DType, dtype
from ..errors import ArgumentError, ArgumentTypeError
from ..runtime import cuda
from ..runtime.streams import LEGACY_STREAM
from ..views import dense_strides


class Foreign(NamedTuple):
    owner: object  # keeps the memory alive
    pointer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any  # a `DType`, or INT64
    ordinal: int
    writable: bool
    stream: int | None = None  # on which its contents are ready, if the producer names one
    copied: bool = False  # later changes of the array do not reach it


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _DLVersioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


_READ_ONLY, _COPIED = 1, 2
_HOST_DEVICES, _CUDA_DEVICES = (1, 3), (2, 13)  # plain and pinned; plain and managed
_TYPES = {  # by DLPack's code and bits
    (2, 64): DType.FP64,
    (2, 32): DType.FP32,
    (2, 16): DType.FP16,
    (4, 16): DType.BF16,
    (10, 8): DType.FP8_E4M3,
    (12, 8): DType.FP8_E5M2,
    (14, 8): DType.E8M0,
    (0, 32): DType.INT32,
    (0, 8): DType.INT8,
    (1, 8): DType.UINT8,
    (5, 64): DType.COMPLEX64,
    (5, 128): DType.COMPLEX128,
}
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _export(role: str, array: Any, streams: list[int | None]) -> tuple[object, bool]:
    """Returns a capsule, on the first of `streams` that the producer takes, and whether it would only give a copy."""
    failure: Exception | None = None
    for stream in streams:
        copied = False
        # The last is for a producer from before DLPack 1.0, which takes no other keyword.
        for keywords in ({"max_version": (1, 1), "copy": False}, {"max_version": (1, 1)}, {}):
            try:
                return array.__dlpack__(stream=stream, **keywords), copied
            except (BufferError, RuntimeError, TypeError, ValueError) as error:
                copied, failure = copied or not isinstance(error, TypeError), error
    raise ArgumentError(f"{role}: {type(array).__name__} refused to export itself by DLPack: {failure}") from failure


def from_dlpack(role: str, array: Any) -> Foreign:
    """Reads an array through DLPack.

    The producer orders its writes before CuPy's current stream, as for `cupy.from_dlpack`.
    """
    device_type, ordinal = map(int, array.__dlpack_device__())
    if device_type in _HOST_DEVICES:
        ordinal, stream = -1, None
        capsule, copied = _export(role, array, [None])
    elif device_type in _CUDA_DEVICES:
        stream = cuda.cupy().cuda.get_current_stream(ordinal).ptr
        # A capturing stream cannot wait for work outside its graph. -1 says so, but JAX does not take it.
        capturing = cuda.runtime().streamIsCapturing(stream)
        capsule, copied = _export(role, array, [-1, None] if capturing else [stream or LEGACY_STREAM])
    else:
        raise ArgumentError(f"{role} is on DLPack device type {device_type}; move it to the CPU or to an NVIDIA GPU")

    # The capsule stays unconsumed, so that its own destructor releases the tensor.
    name = _capsule_name(capsule)
    address = _capsule_pointer(capsule, name)
    if name == b"dltensor_versioned":
        managed = _DLVersioned.from_address(address)
        if managed.major != 1:
            raise ArgumentError(f"{role} was exported as DLPack {managed.major}; only version 1 is understood")
        copied = copied or bool(managed.flags & _COPIED)
        tensor, writable = managed.tensor, not (copied or managed.flags & _READ_ONLY)
    else:  # it has no flags, and immutable arrays are exported so too
        tensor, writable = _DLTensor.from_address(address), False
    types = _TYPES | {(0, 64): INT64} if role in INDEX_ROLES else _TYPES
    element: Any = types.get((tensor.code, tensor.bits)) if tensor.lanes == 1 else None
    if element is None:
        raise ArgumentTypeError(
            f"{role}: DLPack's type {tensor.code} of {tensor.lanes} x {tensor.bits} bits is not supported; "
            f"use one of {', '.join(map(str, DType))}"
        )
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = dense_strides(shape, element.itemsize)
    if tensor.strides:
        strides = tuple(stride * element.itemsize for stride in tensor.strides[: tensor.ndim])
    pointer = tensor.data + tensor.byte_offset
    return Foreign(capsule, pointer, shape, strides, element, ordinal, writable, stream, copied)


def from_cuda_array_interface(role: str, array: Any) -> Foreign:
    """Reads an array through the CUDA array interface.

    A view of one of Numba's managed arrays has only NumPy's interface, whose address is valid on the GPU too.
    """
    interface = getattr(array, "__cuda_array_interface__", None) or array.__array_interface__
    if interface.get("mask") is not None:
        raise ArgumentError(f"{role} has a mask, which a matrix product would ignore; fill the masked elements first")
    typestr = interface["typestr"]
    # The interface cannot spell bfloat16 or FP8, so only the array's own attribute tells them apart.
    unnamed = typestr[1] == "V" or typestr[1:] == "f1"
    named = getattr(array, "dtype", typestr) if unnamed else np.dtype(typestr)
    element: Any = INT64 if role in INDEX_ROLES and named == INT64 else dtype(named, role)
    shape = tuple(interface["shape"])
    strides = tuple(interface.get("strides") or dense_strides(shape, element.itemsize))
    pointer, read_only = interface["data"]
    cuda.driver()
    runtime = cuda.runtime()
    ordinal = runtime.pointerGetAttributes(pointer).device if pointer else runtime.getDevice()
    if ordinal < 0:
        raise ArgumentError(f"{role}: its __cuda_array_interface__ points to memory that is on no GPU")
    stream = interface.get("stream")
    stream = 0 if stream == LEGACY_STREAM else stream
    return Foreign(array, pointer or 0, shape, strides, element, ordinal, not read_only, stream)
