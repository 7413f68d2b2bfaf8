"""Element types and their traits."""

import contextlib
import enum
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from .errors import ArgumentTypeError

DTypeLike: TypeAlias = Any


class DType(enum.Enum):
    """An element dtype. `eps` is the spacing at 1 and `tiny` the least normal value; both are 0 for integers.

    A complex type has the limits of its parts, and does not count as a float. FP4 and E8M0 serve only as the values
    and the scales of microscaled operands.
    """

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
    COMPLEX64 = (np.complex64, 4, "float2")
    COMPLEX128 = (np.complex128, 5, "double2")
    FP4_E2M1 = (ml_dtypes.float4_e2m1fn, 33, "u8")
    E8M0 = (ml_dtypes.float8_e8m0fnu, 30, "u8")

    def __init__(self, scalar: type, cuda_data_type: int, kernel_name: str) -> None:
        self.numpy: np.dtype[Any] = np.dtype(scalar)
        self.cuda_data_type = cuda_data_type
        self.kernel_name = kernel_name
        self.itemsize = self.numpy.itemsize
        self.is_integer, self.is_complex = self.numpy.kind in "iu", self.numpy.kind == "c"
        self.is_float = not (self.is_integer or self.is_complex)
        self.is_fp8 = kernel_name.startswith("__nv_fp8")
        part = np.finfo(self.numpy).dtype if self.is_complex else self.numpy
        limits: Any = np.iinfo(part) if self.is_integer else ml_dtypes.finfo(part)
        self.bits: int = limits.bits * (1 + self.is_complex)
        self.max = float(limits.max)
        self.eps = 0.0 if self.is_integer else float(limits.eps)
        self.tiny = 0.0 if self.is_integer else float(limits.smallest_normal)

    __hash__ = object.__hash__  # Enum's own is written in Python, and types are hashed on every call

    def __str__(self) -> str:
        return self.name.lower()

    def __repr__(self) -> str:
        return f"DType.{self.name}"


WIDE_FLOATS = (DType.FP64, DType.FP32, DType.FP16, DType.BF16)
FP8_TYPES = (DType.FP8_E4M3, DType.FP8_E5M2)
MICRO_BLOCKS = {DType.E8M0: 32, DType.FP8_E4M3: 16}  # by the dtype of a microscaled operand's scales
FP4_PAIRS = "float4_e2m1fn_x2"  # torch's name for bytes with two values each
# Only these arrays may be of int64, which is no `DType`. Their views have a further axis: an integer's 32-bit words.
INDEX_ROLES, INT64 = ("ids", "offsets", "targets"), np.dtype(np.int64)

_BY_NAME = {name: member for member in DType for name in (str(member), member.numpy.name)}
_BY_NAME[FP4_PAIRS] = DType.FP4_E2M1
_BY_NUMPY = {member.numpy: member for member in DType}


def dtype(value: DTypeLike, argument: str = "dtype") -> DType:
    """Returns the `DType` for its name, a torch dtype, or what `numpy.dtype` takes. `argument` names it in errors."""
    if isinstance(value, DType):
        return value
    found = None
    if isinstance(value, str) or type(value).__module__ == "torch":
        found = _BY_NAME.get(str(value).lower().removeprefix("torch."))
    if found is None and value is not None:  # which NumPy takes for float64
        with contextlib.suppress(TypeError, ValueError, SyntaxError):
            found = _BY_NUMPY.get(np.dtype(value))
    if found is None:
        raise ArgumentTypeError(
            f"{argument}: the type {value!r} is not supported; "
            f"use one of {', '.join(map(str, DType))}, in the machine's byte order"
        )
    return found


def cuda_data_type(value: DTypeLike) -> int:
    """Returns the `cudaDataType_t` of a dtype."""
    return dtype(value).cuda_data_type
