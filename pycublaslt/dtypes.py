"""Element types and their traits."""

import enum
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from .errors import ArgumentTypeError

DTypeLike: TypeAlias = Any


class DType(enum.Enum):
    """An element type. `eps` is the spacing at 1 and `tiny` the least normal value; both are 0 for integers."""

    # NumPy type, cudaDataType_t, name in kernels
    FP64 = (np.float64, 1, "double")
    FP32 = (np.float32, 0, "float")
    FP16 = (np.float16, 2, "__half")
    BF16 = (ml_dtypes.bfloat16, 14, "__nv_bfloat16")
    FP8_E4M3 = (ml_dtypes.float8_e4m3fn, 28, "__nv_fp8_e4m3")
    FP8_E5M2 = (ml_dtypes.float8_e5m2, 29, "__nv_fp8_e5m2")
    INT32 = (np.int32, 10, "int")
    INT8 = (np.int8, 3, "i8")
    UINT8 = (np.uint8, 8, "u8")

    def __init__(self, scalar: type, cuda_data_type: int, kernel_name: str) -> None:
        self.numpy: np.dtype[Any] = np.dtype(scalar)
        self.cuda_data_type = cuda_data_type
        self.kernel_name = kernel_name
        self.itemsize = self.numpy.itemsize
        self.bits = 8 * self.itemsize
        self.is_float = self.numpy.kind not in "iu"
        self.is_fp8 = self.is_float and self.bits == 8
        limits: Any = ml_dtypes.finfo(self.numpy) if self.is_float else np.iinfo(self.numpy)
        self.max = float(limits.max)
        self.eps = float(limits.eps) if self.is_float else 0.0
        self.tiny = float(limits.smallest_normal) if self.is_float else 0.0

    __hash__ = object.__hash__  # Enum's own is written in Python, and types are hashed on every call

    def __str__(self) -> str:
        return self.name.lower()

    def __repr__(self) -> str:
        return f"DType.{self.name}"


WIDE_FLOATS = (DType.FP64, DType.FP32, DType.FP16, DType.BF16)
FP8_TYPES = (DType.FP8_E4M3, DType.FP8_E5M2)
# Only these arrays may be of int64, which is no `DType`. Their views have a further axis: an integer's 32-bit words.
INDEX_ROLES, INT64 = ("ids", "offsets"), np.dtype(np.int64)

_BY_NAME = {name: member for member in DType for name in (str(member), member.numpy.name)}
_BY_NUMPY: dict[object, DType] = {key: member for member in DType for key in (member.numpy, member.numpy.type)}
_BY_NUMPY[float] = DType.FP64


def dtype(value: DTypeLike, argument: str = "dtype") -> DType:
    """The `DType` for a name, or for a NumPy, ml_dtypes, CuPy or torch type. `argument` names it in errors."""
    if isinstance(value, DType):
        return value
    found = None
    if isinstance(value, np.dtype | type):
        found = _BY_NUMPY.get(value)
    elif isinstance(value, str) or type(value).__module__ == "torch":
        found = _BY_NAME.get(str(value).lower().removeprefix("torch."))
    if found is None:
        raise ArgumentTypeError(
            f"{argument}: the type {value!r} is not supported; "
            f"use one of {', '.join(map(str, DType))}, in the machine's byte order"
        )
    return found


def cuda_data_type(value: DTypeLike) -> int:
    """The `cudaDataType_t` of a type."""
    return dtype(value).cuda_data_type
