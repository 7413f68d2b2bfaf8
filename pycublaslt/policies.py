"""How a weight is quantized: plain data."""

import numbers
from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from .arguments import flag
from .dtypes import DType
from .errors import ArgumentError
from .views import ceil_div


class Code(NamedTuple):
    header: str  # in kernels/; codes.cuh says what it defines
    bits: int
    largest: float  # magnitude, without a zero point
    zero: int | None = None  # the fixed zero point of an integer code
    float_type: Any = None  # whose bits any other code is
    least: float = 1  # the least magnitude that must survive a rounding of the weight to FP16
    takes_fp8: bool = True  # whether E4M3 holds each code exactly, so that FP8 activations can multiply it
    table: tuple[float, ...] = ()  # the values of a code that is neither an integer nor a float

    @property
    def ascending(self) -> list[int]:
        """A table's codes, in the order of their values."""
        return sorted(range(len(self.table)), key=self.table.__getitem__)

    def are_valid(self, codes: NDArray[Any]) -> NDArray[np.bool_]:
        every = np.arange(256, dtype=np.uint8)
        finite = np.isfinite(every.view(self.float_type or np.uint8).astype(np.float32))
        return (finite & (np.arange(256) >> self.bits == 0))[codes]


def _table_code(*values: float) -> Code:
    return Code("codes_table", 4, 1, least=1 / 16, takes_fp8=False, table=tuple(np.array(values, np.float32).tolist()))


_NF4_NEGATIVE = (-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036)
_NF4_POSITIVE = (0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1)
_BNB_FP4_SIZES = tuple(size / 12 for size in (0, 0.0625, 8, 12, 4, 6, 2, 3))

# Saved checkpoints hold their positions, so new ones go last.
CODES = {
    "int4": Code("codes_integer", 4, 7, zero=8),
    "int8": Code("codes_integer", 8, 127, zero=128, takes_fp8=False),
    "fp8_e4m3": Code("codes_e4m3", 8, 448, float_type=ml_dtypes.float8_e4m3fn, least=16),
    "fp4_e2m1": Code("codes_e2m1", 4, 6, float_type=ml_dtypes.float4_e2m1fn, least=0.5),
    "nf4": _table_code(*_NF4_NEGATIVE, 0, *_NF4_POSITIVE),
    "bnb_fp4": _table_code(*_BNB_FP4_SIZES, *(0 - size for size in _BNB_FP4_SIZES)),
}
GROUP_SIZES = (16, 32, 64, 128)
SCALE_TYPES = (DType.FP32, DType.FP16, DType.BF16, DType.FP8_E4M3)

SIZE_LIMIT = 1 << 24  # N and K are below it


def _group_size(value: object, allowed: tuple[int, ...]) -> int | None:
    if value is None:
        return None
    size = int(value) if isinstance(value, numbers.Integral) else 0
    if size not in allowed and (size % allowed[-1] or not 0 < size < SIZE_LIMIT):
        raise ArgumentError(
            f"group_size: got {value!r}; use one of {allowed}, a multiple of the last, or None for one scale a row"
        )
    return size


@dataclass(frozen=True, init=False, eq=False)
class QuantPolicy:
    """Says how `quantize` stores a weight: a small code for each element, times a scale that a group of elements
    shares.

    `PerGroupInt4`, `PerGroupFp4`, `PerGroupNf4`, `PerChannelFp8` and `PerChannelInt8` are the usual cases.

    Args:
        code: "int4", "int8", "fp8_e4m3", "fp4_e2m1", or one of bitsandbytes' tables: "nf4" or "bnb_fp4".
        group_size: The columns of a row that share a scale: 16, 32, 64 or a multiple of 128. None is the whole row.
        zero_points: For integer codes, each group also gets an offset, which suits values that are not centred on 0.
    """

    code: str
    group_size: int | None
    zero_points: bool

    def __init__(self, code: str, group_size: int | None = None, zero_points: bool = False) -> None:
        name = code.lower() if isinstance(code, str) else ""
        if name not in CODES:
            raise ArgumentError(f"code: got {code!r}; use one of {', '.join(CODES)}")
        if flag("zero_points", zero_points) and CODES[name].zero is None:
            raise ArgumentError(f"zero_points: {name} has a sign of its own; they go with int4 and int8")
        vars(self).update(code=name, group_size=_group_size(group_size, GROUP_SIZES), zero_points=zero_points)

    # A preset equals the general policy that it stands for.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, QuantPolicy) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))

    def __str__(self) -> str:
        scales = f"groups of {self.group_size}" if self.group_size else "row scales"
        return f"{self.code} with {scales} and zero points" if self.zero_points else f"{self.code} with {scales}"

    @property
    def symmetric(self) -> bool:
        """Whether it has no zero points."""
        return not self.zero_points

    @property
    def _stored(self) -> "QuantPolicy":
        """The policy of a weight made with this one. A group above 128 columns is kept as several with one scale."""
        too_wide = (self.group_size or 0) > GROUP_SIZES[-1]
        return QuantPolicy(self.code, GROUP_SIZES[-1], self.zero_points) if too_wide else self

    @property
    def _code(self) -> Code:
        return CODES[self.code]

    def groups(self, k: int) -> int:
        """Returns the number of scales in a row of `k` columns."""
        return ceil_div(k, self.group_size) if self.group_size else 1


@dataclass(frozen=True)
class NoWeightQuant:
    """The dense weight itself."""


class PerChannelFp8(QuantPolicy):
    """8-bit floats (E4M3), with one scale for each row of the weight."""

    def __init__(self) -> None:
        super().__init__("fp8_e4m3")


class PerChannelInt8(QuantPolicy):
    """8-bit integers, with one scale for each row of the weight."""

    def __init__(self) -> None:
        super().__init__("int8")


class PerGroupInt4(QuantPolicy):
    """4-bit integers, with a scale for each `group_size` columns of a row and, unless `symmetric`, a zero point."""

    def __init__(self, group_size: int | None = 128, symmetric: bool = True) -> None:
        super().__init__("int4", _group_size(group_size, GROUP_SIZES[1:]), not flag("symmetric", symmetric))


class PerGroupFp4(QuantPolicy):
    """4-bit floats (E2M1), with a scale for each `group_size` columns of a row."""

    def __init__(self, group_size: int | None = 32) -> None:
        super().__init__("fp4_e2m1", group_size)


class PerGroupNf4(QuantPolicy):
    """QLoRA's 4-bit NormalFloat: 16 quantiles of a normal distribution, with a scale for each `group_size` columns."""

    def __init__(self, group_size: int | None = 64) -> None:
        super().__init__("nf4", group_size)
