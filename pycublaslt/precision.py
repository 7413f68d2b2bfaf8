"""In which type products are formed."""

import enum
from typing import TypeAlias

from .dtypes import DType
from .errors import ArgumentError


class Precision(enum.Enum):
    DEFAULT = "default"
    FP32 = "fp32"
    TF32 = "tf32"
    FP16 = "fp16"
    BF16 = "bf16"
    AUTO = "auto"

    __hash__ = object.__hash__

    @classmethod
    def parse(cls, value: "Precision | str | None") -> "Precision":
        if value is None:
            return cls.DEFAULT
        try:
            return cls(value.lower() if isinstance(value, str) else value)
        except ValueError:
            raise ArgumentError(f"precision: got {value!r}; use one of {', '.join(p.value for p in cls)}") from None


PrecisionLike: TypeAlias = Precision | str | None

# The type to which a precision converts the operands.
NARROWED = {Precision.FP16: DType.FP16, Precision.BF16: DType.BF16}


def resolve(precision: Precision, dtype: DType, capability: tuple[int, int]) -> Precision:
    """What a precision does to operands of this type: DEFAULT if it leaves them as they are."""
    if precision is Precision.AUTO:
        if dtype is not DType.FP32 or capability < (7, 0):
            return Precision.DEFAULT
        return Precision.BF16 if capability >= (8, 0) else Precision.FP16
    if precision in (Precision.DEFAULT, Precision.FP32):
        return Precision.DEFAULT
    if dtype is DType.FP64:
        raise ArgumentError(
            f"precision: {precision.value} would narrow fp64 operands, which stay double; cast them first, "
            "or leave precision out"
        )
    if precision is Precision.TF32:
        return precision if dtype is DType.FP32 else Precision.DEFAULT
    return Precision.DEFAULT if NARROWED[precision] is dtype else precision
