"""The GEMM that is grouped along its sum, which gives the gradients of a grouped GEMM's weights and biases."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..dtypes import DType
from ..precision import sum_type
from ..runtime.compiler import Specialization
from ..runtime.devices import Device
from ..runtime.launch import Grid, KernelLaunch
from ..runtime.programs import Program
from ..views import View, ceil_div
from . import host
from .host import Values
from .step import arguments_with_matrices, base_pointers, is_bytewise, is_vectorized, type_settings, values_of_matrices

# As in kernels/grouped_outer.
ROLES = ("a", "b", "offsets", "sources", "out")
ARGUMENTS = arguments_with_matrices(ROLES, "rows", "tiles_across", "tiles_in_group", "tiles")
_TILE, _SLOT_BYTES, _MOST_STAGES, _GENERAL_TILE = (128, 256), (24 << 10) + 16, 8, (8, 128)


class GroupedOuter(NamedTuple):
    """Computes `out[g] = a[rows].T @ b[rows]` for the rows of each group, which "offsets" gives.

    Without "a", it stands for a column of ones. Any dense "sources" name the row of "b" for each row.
    """

    views: Mapping[str, View]
    accumulate: bool = False

    def __str__(self) -> str:
        return "GEMM grouped along its sum"

    def program(self, device: Device) -> Program:
        views, out, a, b = self.views, self.views["out"], self.views.get("a"), self.views["b"]
        if not out.size:
            return Program()
        if device.is_host:
            return host.program(views, ("out",), self._compute)
        is_fast = (
            bool(a and b.dtype.bits == 16 and is_vectorized(a) and is_vectorized(b)) and device.architecture.has_mma
        )
        down, across = map(ceil_div, out.shape[1:], _TILE if is_fast else _GENERAL_TILE)
        tiles, rows = out.shape[0] * down * across, views.get("sources", b).shape[0]
        constants = {"rows": rows, "tiles_across": across, "tiles_in_group": down * across, "tiles": tiles}
        settings = {"out_t": out.dtype.kernel_name, "real": sum_type(b.dtype).kernel_name}
        flags = {"accumulate": self.accumulate, "bytewise": is_bytewise(views.values())}
        if is_fast:
            stages = min(_MOST_STAGES, device.shared_bytes // _SLOT_BYTES)
            flags["vector_stores"] = out.dtype.bits == 16 and is_vectorized(out) and not self.accumulate
            flags |= {"fp16": b.dtype is DType.FP16, "has_wgmma": device.architecture.has_wgmma}
            kernel = Specialization.of("grouped_outer", ARGUMENTS, stages=stages, **settings, **flags)
            grid = Grid(
                min(tiles, device.multiprocessors),
                384 if flags["has_wgmma"] else 256,
                shared_bytes=stages * _SLOT_BYTES,
            )
        else:
            kernel = Specialization.of("outer_general", ARGUMENTS, **type_settings("ab", views), **settings, **flags)
            grid = Grid(tiles, _GENERAL_TILE[1])
        return KernelLaunch(kernel, grid, base_pointers(views), constants | values_of_matrices(ROLES, views)).program()

    def _compute(self, arrays: dict[str, Values], alpha: float, beta: float) -> dict[str, Values]:
        b = host.widened(arrays["b"][arrays["sources"][:, 0]] if "sources" in arrays else arrays["b"])
        a = host.widened(arrays["a"]) if "a" in arrays else np.ones((len(b), 1))
        ends = np.maximum.accumulate(host.integers(arrays["offsets"]).clip(0, len(b)))
        sums = np.stack([a[start:end].T @ b[start:end] for start, end in zip([0, *ends], ends)])
        return {"out": sums + host.widened(arrays["out"]) if self.accumulate else sums}
