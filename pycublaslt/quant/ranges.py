"""Which arithmetic a weight's scales allow. The backends that round scaled codes decline outside these ranges."""

import numpy as np

from .. import dtypes
from ..dtypes import DType
from ..formats import ScaleLimits
from ..policies import QuantPolicy
from ..steps.host import Values

_USUAL_SCALES = (2.0**-70, 8.0)  # the prefill kernel multiplies one by up to 2^125, and sums by as little as 2^-18
_USUAL_GLOBAL_SCALES = (2.0**-30, 2.0**30)
_WIDEST_SPREAD = 2.0**10  # beyond it, a row's smallest groups would fall among E4M3's subnormals


def largest_value(policy: QuantPolicy) -> float:
    """Returns the largest magnitude that a code can stand for, before scaling."""
    code = policy._code
    return (1 << code.bits) - 1 if policy.zero_points else code.zero or code.largest


def row_extremes(scales: Values) -> tuple[Values, Values]:
    """Returns each row's least nonzero magnitude, or infinity, and its largest, in float64."""
    sizes = np.abs(
        scales.astype(np.float32, order="F" if scales.shape[1] <= 32 else "C")
    )  # NumPy reduces short contiguous rows slowly
    bits = sizes.view(np.uint32) - np.uint32(1)  # zeros wrap around, to above all else
    least = (bits.min(axis=1) + np.uint32(1)).view(np.float32)
    with np.errstate(invalid="ignore"):
        return np.where(least == 0, np.inf, least).astype(np.float64), sizes.max(axis=1).astype(np.float64)


def ranges_of(policy: QuantPolicy, scales: Values, global_scale: float | None) -> ScaleLimits:
    factor, (row_least, row_largest) = abs(global_scale or 1), row_extremes(scales)
    least, largest = row_least.min() * factor, row_largest.max() * factor
    # Below FP16's normal range, only multiples of an FP16 scale are exact.
    exact = dtypes.dtype(scales.dtype) is DType.FP16 and factor == 1 and policy._code.zero is not None
    return ScaleLimits(
        fits_fp16=bool(
            largest * largest_value(policy) <= DType.FP16.max
            and (exact or least * policy._code.least >= DType.FP16.tiny)
        ),
        usual=bool(
            _USUAL_SCALES[0] <= least
            and largest < _USUAL_SCALES[1]
            and _USUAL_GLOBAL_SCALES[0] <= factor <= _USUAL_GLOBAL_SCALES[1]
        ),
        even_rows=bool((row_largest <= row_least * _WIDEST_SPREAD).all()),
    )


def powers_to_fit_fp8(policy: QuantPolicy, scales: Values) -> Values:
    """Returns for each row the least power of two that scales all its values into E4M3's range."""
    fraction, exponent = np.frexp(row_extremes(scales)[1] * largest_value(policy) / DType.FP8_E4M3.max)
    return np.ldexp(1.0, exponent - (fraction == 0.5))
