"""The kernels' arithmetic in NumPy, for host arrays."""

import math
from collections.abc import Callable, Container, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .. import dtypes
from ..dtypes import DType
from ..runtime.programs import Program
from ..views import View, ceil_div

Values: TypeAlias = NDArray[Any]

_GELU_LINEAR = math.sqrt(8 / math.pi)
_GELU_CUBIC = _GELU_LINEAR * 0.044715
_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def _sigmoid(x: Values) -> Values:
    return 1 / (1 + np.exp(-x))


# Each smooth activation is x * gate(x). With each gate, its derivative from x and the gate's value.
_GATES: dict[str, tuple[Callable[[Values], Values], Callable[[Values, Values], Values]]] = {
    "gelu": (
        lambda x: _sigmoid(x * (_GELU_LINEAR + _GELU_CUBIC * x * x)),
        lambda x, gate: gate * (1 - gate) * (_GELU_LINEAR + 3 * _GELU_CUBIC * x * x),
    ),
    "gelu_erf": (lambda x: _erfc(-x / math.sqrt(2)) / 2, lambda x, gate: np.exp(-x * x / 2) / math.sqrt(2 * math.pi)),
    "silu": (_sigmoid, lambda x, gate: gate * (1 - gate)),
}


def activate(activation: str | None, x: Values) -> Values:
    if activation is None:
        return x
    return np.maximum(x, 0) if activation == "relu" else x * _GATES[activation][0](x)


def slope(activation: str, x: Values) -> Values:
    if activation == "relu":
        return np.heaviside(x, 0)
    gate, gate_slope = _GATES[activation]
    near, value = np.clip(x, -64, 64), gate(x)  # beyond, the gate is flat
    return value + near * gate_slope(near, value)


def saturated(values: Values, dtype: DType) -> Values:
    """FP8 and integers stop at their limits, and integers take NaN as 0."""
    if dtype.is_fp8:
        return np.clip(values, -dtype.max, dtype.max)
    if dtype.is_float:
        return values
    return np.clip(np.rint(np.nan_to_num(values)), np.iinfo(dtype.numpy).min, dtype.max)


def epilogue(
    value: Values,
    inputs: Mapping[str, Values],
    wanted: Container[str],
    activation: str | None,
    beta: float,
    derive: bool = True,
) -> dict[str, Values]:
    """All that follows a scaled product, in `value`'s type: what each written role among `wanted` receives."""
    wide = {role: array.astype(value.dtype) for role, array in inputs.items() if role != "c" or beta}
    if "c" in wide:
        value = value + beta * wide["c"]
    if "bias" in wide:
        value = value + wide["bias"]
    results = {"preactivation": value}
    if "saved" not in wide:
        value = activate(activation, value)
    else:
        results["activated"] = activate(activation, wide["saved"])
        value = value * slope(activation, wide["saved"]) if derive and activation else value
    if "residual" in wide:
        value = value + wide["residual"]
    if "bias_grad" in wanted:
        results["bias_grad"] = value.sum(axis=-2, keepdims=True) + wide.get("earlier_bias_grad", 0)
    if "amax_out" in wanted:
        results["amax_out"] = np.maximum(np.abs(value).max(initial=0), np.max(wide.get("earlier_amax_out", 0)))
    return results | {"out": value / wide["out_scale"] if "out_scale" in wide else value}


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
    written: tuple[str, ...],
    compute: Callable[[dict[str, Values], float, float], Mapping[str, Values]],
) -> Program:
    """`compute` takes every role's array, alpha and beta. Nothing is written until it has returned."""

    def launch(pointers: dict[str, int], stream: int, alpha: float, beta: float) -> None:
        arrays = {role: view.at(pointers[view.slot]) for role, view in views.items()}
        with np.errstate(all="ignore"):
            results = compute(dict(arrays), alpha, beta)
            for role in written:
                if role in arrays:
                    exact = np.asarray(results[role]).dtype == arrays[role].dtype
                    arrays[role][...] = (
                        results[role] if exact else saturated(results[role], dtypes.dtype(arrays[role].dtype))
                    )

    return Program((launch,))
