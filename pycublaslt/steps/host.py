"""The kernels' arithmetic in NumPy, for CPU arrays."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .. import dtypes
from ..dtypes import DType
from ..runtime.programs import Program, Ready
from ..views import View, ceil_div

Values: TypeAlias = NDArray[Any]


def saturated(values: Values, dtype: DType) -> Values:
    """Converts values to a dtype. FP8 and integers saturate at their limits, and integers take NaN as 0."""
    if dtype.is_fp8:
        return np.clip(values, -dtype.max, dtype.max)
    if not dtype.is_integer:
        return values
    return np.clip(np.rint(np.nan_to_num(values)), np.iinfo(dtype.numpy).min, dtype.max)


def widened(values: Values) -> Values:
    """Returns the values as float64 or complex128."""
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64, copy=False)


def integers(words: Values) -> Values:
    """Ids or offsets, from their 32-bit words."""
    return np.ascontiguousarray(words).view(f"i{4 * words.shape[-1]}")[..., 0].astype(np.int64)


def extended(values: Values, shape: tuple[int, ...]) -> Values:
    """Pads an array with zeros to this shape. An array that has the shape already is returned as it is."""
    if values.shape == shape:
        return values
    result = np.zeros(shape, values.dtype)
    result[tuple(map(slice, values.shape))] = values
    return result


def quantize(source: Values, dtype: DType, tile: tuple[int, int]) -> tuple[Values, Values]:
    """Codes, and a float32 scale for each tile of the last two axes, rounded as in the kernels."""
    values = source.astype(np.float32)
    *batch, rows, columns = values.shape
    down, across = ceil_div(rows, tile[0]), max(1, ceil_div(columns, tile[1]))
    padded = np.zeros((*batch, down * tile[0], across * tile[1]), np.float32)
    padded[..., :rows, :columns] = values
    tiles = padded.reshape(*batch, down, tile[0], across, tile[1])
    scales = np.maximum(np.abs(tiles).max(axis=(-3, -1), keepdims=True) / np.float32(dtype.max), DType.FP32.tiny)
    codes = saturated(tiles * (1 / scales), dtype).reshape(padded.shape)[..., :rows, :columns]
    return codes.astype(dtype.numpy), scales.reshape(*batch, down, across)


def program(
    views: Mapping[str, View],
    written: Iterable[str],
    compute: Callable[[dict[str, Values], float, float], Mapping[str, Values]],
) -> Program:
    """Returns a program for the CPU.

    `compute` takes each role's array, alpha and beta, and its results are written once it has returned.
    """

    def launch(pointers: dict[str, int], stream: int, alpha: float, beta: float) -> None:
        arrays = {role: view.at(pointers[view.slot]) for role, view in views.items()}
        with np.errstate(all="ignore"):
            results = compute(
                {role: x.conj() if views[role].conjugated else x for role, x in arrays.items()}, alpha, beta
            )
            for role in written:
                if role in arrays:
                    exact = np.asarray(results[role]).dtype == arrays[role].dtype
                    arrays[role][...] = (
                        results[role] if exact else saturated(results[role], dtypes.dtype(arrays[role].dtype))
                    )

    return Program((Ready(launch),))
