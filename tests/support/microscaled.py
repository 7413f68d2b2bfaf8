"""MXFP8, MXFP4 and NVFP4 by their definitions. It shares no code with the package."""

import ml_dtypes
import numpy as np

E8M0, E4M3, FP4 = ml_dtypes.float8_e8m0fnu, ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn
FP4_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
FORMATS = {  # the codes' dtype, the scales', and the block
    "mxfp8": (E4M3, E8M0, 32),
    "mxfp8 in e5m2": (ml_dtypes.float8_e5m2, E8M0, 32),
    "mxfp4": (np.uint8, E8M0, 32),
    "nvfp4": (np.uint8, E4M3, 16),
    "nvfp4, a byte each": (FP4, E4M3, 16),
}


def values_of(codes, scales):
    """Of an operand with K last."""
    if codes.dtype == np.uint8:
        values = np.empty((*codes.shape[:-1], 2 * codes.shape[-1]))
        values[..., 0::2], values[..., 1::2] = FP4_VALUES[codes % 16], FP4_VALUES[codes // 16]
    else:
        values = codes.astype(np.float64)
    if scales.dtype == E8M0:
        exponents = scales.view(np.uint8).astype(np.int64)
        return (
            values
            * np.repeat(np.where(exponents == 255, np.nan, 2.0 ** (exponents - 127)), 32, -1)[..., : values.shape[-1]]
        )
    return values * np.repeat(scales.astype(np.float64), 16, -1)[..., : values.shape[-1]]


def random_operand(generator, name, shape, size=1.0):
    """Codes and scales with K last, whose values are near `size`."""
    (code_type, scale_type, block), (*lines, k) = FORMATS[name], shape
    if code_type is np.uint8:
        codes = generator.integers(256, size=(*lines, k // 2), dtype=np.uint8)
    else:
        codes = (2 * generator.standard_normal(shape)).clip(-6, 6).astype(code_type)
    return codes, (size / 2 * 2 ** generator.uniform(-2, 2, (*lines, -(-k // block)))).astype(scale_type)
