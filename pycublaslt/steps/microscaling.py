"""The kernels for MXFP8, MXFP4 and NVFP4: quantizing, widening, and laying scales out for cuBLASLt."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..dtypes import MICRO_BLOCKS, DType, dtype
from ..runtime.compiler import Specialization
from ..runtime.devices import Device
from ..runtime.launch import Grid, KernelLaunch
from ..runtime.programs import Program
from ..views import View, ceil_div
from . import host
from .host import Values
from .step import arguments_with_matrices, base_pointers, is_bytewise, type_settings, values_of_matrices

# As in kernels/microscaling/.
ROLES, _THREADS, _WIDENED_PIECE = ("values", "codes", "scales", "amax", "tensor_scale"), 256, 16
ARGUMENTS = arguments_with_matrices(ROLES, "pieces_across", "pieces")
TILE_ARGUMENTS, TILE_ROWS, TILE_COLUMNS = arguments_with_matrices(("source", "out"), "tiles_across"), 128, 4


def scaled_values(codes: Values, scales: Values, k: int) -> Values:
    """Returns the values of a factor with K last, in float64. FP4 codes are pairs if there are fewer than `k`."""
    if dtype(codes.dtype) is DType.FP4_E2M1:
        bits = codes.view(np.uint8)
        if bits.shape[-1] < k:
            bits = np.stack([bits, bits >> 4], -1).reshape(*bits.shape[:-1], k)
        codes = (bits & 15).view(codes.dtype)
    each = np.arange(k) // MICRO_BLOCKS[dtype(scales.dtype)]
    return codes.astype(np.float64) * scales.astype(np.float64)[..., each]


def _program(name: str, views: Mapping[str, View], piece: int, **settings: int) -> Program:
    *lines, columns = views["values"].shape
    across = ceil_div(columns, piece)
    constants = {"pieces_across": max(across, 1), "pieces": math.prod(lines) * across}
    settings |= {"block": MICRO_BLOCKS[views["scales"].dtype], "bytewise": is_bytewise(views.values())}
    kernel = Specialization.of(name, ARGUMENTS, **type_settings(ROLES[:2], views), **settings)
    grid = Grid(max(1, ceil_div(constants["pieces"], _THREADS)), _THREADS)
    return KernelLaunch(kernel, grid, base_pointers(views), constants | values_of_matrices(ROLES, views)).program()


class Widen(NamedTuple):
    """On a GPU, writes "codes" times "scales" to "values". They have one batch axis, and K last."""

    views: Mapping[str, View]
    k: int

    def __str__(self) -> str:
        return f"widen {self.views['codes'].slot} to {self.views['values'].dtype}"

    def program(self, device: Device) -> Program:
        return _program("widen_blocks", self.views, _WIDENED_PIECE, pairs=self.views["codes"].shape[-1] < self.k)


class QuantizeMicro(NamedTuple):
    """Writes "codes" and "scales" for "values", which have one batch axis. UINT8 codes are pairs of FP4.

    NVFP4 also reads "amax", and writes "tensor_scale".
    """

    views: Mapping[str, View]

    @property
    def _code_type(self) -> DType:
        return DType.FP4_E2M1 if self.views["codes"].dtype is DType.UINT8 else self.views["codes"].dtype

    def program(self, device: Device) -> Program:
        if device.is_host:
            return host.program(self.views, ("codes", "scales", "tensor_scale"), self._compute)
        block = MICRO_BLOCKS[self.views["scales"].dtype]
        return _program("quantize_micro", self.views, block, largest_code=int(self._code_type.max))

    def _compute(self, arrays: dict[str, Values], *_: float) -> dict[str, Values]:
        values, scale_type, code_type = arrays["values"].astype(np.float32), self.views["scales"].dtype, self._code_type
        block, (*lines, count), k = MICRO_BLOCKS[scale_type], arrays["scales"].shape, values.shape[-1]
        blocks = host.extended(values, (*lines, count * block)).reshape(*lines, count, block)
        wanted, tensor_scale = abs(blocks).max(-1) / np.float32(code_type.max), np.ones((1, 1), np.float32)
        if scale_type is DType.E8M0:
            exponents = np.maximum((wanted.view(np.uint32) + 0x7FFFFF) >> 23, 1)
            scales = np.where(np.isfinite(wanted), exponents, 255).astype(np.uint8).view(scale_type.numpy)
        else:
            tensor_scale = np.maximum(arrays["amax"] / np.float32(code_type.max * scale_type.max), DType.FP32.tiny)
            scales = abs(host.saturated(wanted / tensor_scale, scale_type)).astype(scale_type.numpy)
        divisors = (scales.astype(np.float32) * tensor_scale)[..., None]
        codes = np.where(divisors == 0, 0, blocks / divisors).reshape(*lines, count * block)[..., :k]
        codes = np.clip(codes, -code_type.max, code_type.max)
        if code_type is DType.FP4_E2M1:  # which has no NaN, so the scale alone carries one
            bits = np.where(abs(codes) > 0, codes, 0).astype(code_type.numpy).view(np.uint8)
            codes = bits[..., ::2] | bits[..., 1::2] << 4
        return {"codes": codes, "scales": scales, "tensor_scale": tensor_scale}


def tiled_bytes(scales: View) -> int:
    rows, columns = scales.shape[-2:]
    return ceil_div(rows, TILE_ROWS) * ceil_div(columns, TILE_COLUMNS) * TILE_ROWS * TILE_COLUMNS


class TileScales(NamedTuple):
    """On a GPU, copies one factor's scales from "source", with K last, to the `tiled_bytes` of "out"."""

    views: Mapping[str, View]

    def __str__(self) -> str:
        return f"tile {self.views['source'].slot}"

    def program(self, device: Device) -> Program:
        views, has_sign = self.views, self.views["source"].dtype is DType.FP8_E4M3
        kernel = Specialization.of("tile_scales", TILE_ARGUMENTS, bytewise=0, has_sign=has_sign)
        constants = {"tiles_across": ceil_div(views["source"].shape[-1], TILE_COLUMNS)}
        constants |= values_of_matrices(("source", "out"), views)
        grid = Grid(tiled_bytes(views["source"]) // (TILE_ROWS * TILE_COLUMNS), TILE_ROWS)
        return KernelLaunch(kernel, grid, base_pointers(views), constants).program()
