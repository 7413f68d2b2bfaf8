"""How a weight is quantized, and the format in which it is then kept: plain data."""

import functools
import numbers
from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from .dtypes import DType
from .errors import ArgumentError, flag
from .runtime.programs import ScratchLayout
from .views import View, ceil_div, round_up


class Code(NamedTuple):
    header: str  # in kernels/; codes.cuh says what it defines
    bits: int
    largest: float  # magnitude, without a zero point
    zero: int | None = None  # the fixed zero point of an integer code
    float_type: Any = None  # whose bits any other code is
    least: float = 1  # the least magnitude that must survive a rounding of the weight to FP16
    takes_fp8: bool = True  # whether E4M3 holds each code exactly, so that FP8 activations can multiply it

    def are_valid(self, codes: NDArray[Any]) -> NDArray[np.bool_]:
        every = np.arange(256, dtype=np.uint8)
        finite = np.isfinite(every.view(self.float_type or np.uint8).astype(np.float32))
        return (finite & (np.arange(256) >> self.bits == 0))[codes]


# Saved checkpoints hold their positions, so new ones go last.
CODES = {
    "int4": Code("codes_integer", 4, 7, zero=8),
    "int8": Code("codes_integer", 8, 127, zero=128, takes_fp8=False),
    "fp8_e4m3": Code("codes_e4m3", 8, 448, float_type=ml_dtypes.float8_e4m3fn, least=16),
    "fp4_e2m1": Code("codes_e2m1", 4, 6, float_type=ml_dtypes.float4_e2m1fn, least=0.5),
}
GROUP_SIZES = (16, 32, 64, 128)
SCALE_TYPES = (DType.FP32, DType.FP16, DType.BF16, DType.FP8_E4M3)

# As in packed_weight.cuh.
STRIP = 64
CHUNK = 128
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
    """A code, a scale for each `group_size` columns of a row (None: for the row), and optionally a zero point too."""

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
        return f"{self.code} with {scales}{' and zero points' * self.zero_points}"

    @property
    def symmetric(self) -> bool:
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
        return ceil_div(k, self.group_size) if self.group_size else 1


@dataclass(frozen=True)
class NoWeightQuant:
    """The dense weight itself."""


class PerChannelFp8(QuantPolicy):
    def __init__(self) -> None:
        super().__init__("fp8_e4m3")


class PerChannelInt8(QuantPolicy):
    def __init__(self) -> None:
        super().__init__("int8")


class PerGroupInt4(QuantPolicy):
    def __init__(self, group_size: int | None = 128, symmetric: bool = True) -> None:
        super().__init__("int4", _group_size(group_size, GROUP_SIZES[1:]), not flag("symmetric", symmetric))


class PerGroupFp4(QuantPolicy):
    def __init__(self, group_size: int | None = 32) -> None:
        super().__init__("fp4_e2m1", group_size)


class Ranges(NamedTuple):
    """What a weight's scales allow; quant/ranges.py has the limits."""

    fits_fp16: bool = True  # its values survive a rounding to FP16
    usual: bool = True  # no scale is huge or tiny
    even_rows: bool = True  # each row survives a rounding to E4M3 with one scale


@dataclass(frozen=True, eq=False)
class Format:
    """All that a plan knows of a quantized weight. Equal formats are one object, which is quick to compare."""

    policy: QuantPolicy
    n: int
    k: int
    scale_type: DType
    has_global_scale: bool
    reordered: bool
    ranges: Ranges

    @staticmethod
    @functools.cache
    def of(
        policy: QuantPolicy, n: int, k: int, scale_type: DType, has_global_scale: bool, reordered: bool, ranges: Ranges
    ) -> "Format":
        return Format(policy, n, k, scale_type, has_global_scale, reordered, ranges)

    def with_ranges(self, ranges: Ranges) -> "Format":
        return Format.of(self.policy, self.n, self.k, self.scale_type, self.has_global_scale, self.reordered, ranges)

    @property
    def padded_shape(self) -> tuple[int, int]:
        return round_up(self.n, STRIP), round_up(self.k, CHUNK)

    @functools.cached_property
    def sections(self) -> dict[str, View]:
        """The flat arrays in the weight's one buffer; packed_weight.cuh gives their order."""
        (rows, columns), policy, layout = self.padded_shape, self.policy, ScratchLayout()
        records = rows * policy.groups(columns)
        sizes = {
            "codes": (DType.UINT8, rows * columns * policy._code.bits // 8),
            "scales": (self.scale_type, records),
            "zeros": (DType.UINT8, records * policy.zero_points),
            "factors": (DType.FP32, rows * (self.has_global_scale or not policy.group_size)),
            "units": (DType.FP32, rows * (bool(policy.group_size) and policy._code.takes_fp8)),
            "order": (DType.INT32, columns * self.reordered),  # the column that each stored one stands for
            "stored_at": (DType.INT32, columns * self.reordered),  # its inverse
        }
        return {name: layout.take(dtype, (size,)) for name, (dtype, size) in sizes.items() if size}

    @property
    def nbytes(self) -> int:
        return max(section.extent[1] for section in self.sections.values())

    def section(self, name: str, slot: str) -> View | None:
        return self.sections[name]._replace(slot=slot) if name in self.sections else None

    @property
    def is_plain_fp8(self) -> bool:
        """Whether its codes are an operand for any FP8 product with row scales."""
        return self.policy.code == "fp8_e4m3" and not self.policy.group_size

    def code_rows(self, slot: str) -> View:
        """8-bit codes as a padded matrix, whose columns are interleaved."""
        return View.dense(slot, DType.FP8_E4M3 if self.is_plain_fp8 else DType.UINT8, self.padded_shape)

    def view(self, slot: str) -> View:
        """The weight [N, K]. Its strides only number the elements, so that slices and transposes keep their place."""
        dtype = DType.FP16 if self.scale_type is DType.FP16 else DType.BF16
        return View(slot, dtype, (self.n, self.k), (SIZE_LIMIT, 1), packed=self)

    def kernel_settings(self) -> dict[str, int | str]:
        return policy_settings(self.policy, self.scale_type) | {"factors": "factors" in self.sections}


def policy_settings(policy: QuantPolicy, scale_type: DType) -> dict[str, int | str]:
    return {
        "code_header": policy._code.header,
        "code_bits": policy._code.bits,
        "group": policy.group_size or 0,
        "scale_t": scale_type.kernel_name,
        "zero_points": policy.zero_points,
    }


def is_upright(view: View) -> bool:
    """Whether a view of a quantized weight has N before K."""
    return view.strides[-2] != 1 and view.strides[-1] != SIZE_LIMIT
