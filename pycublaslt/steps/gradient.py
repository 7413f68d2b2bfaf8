"""The activation's gradient and the bias's, in one pass over memory and a fixed order."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..dtypes import DType
from ..runtime.compiler import Specialization
from ..runtime.devices import Device
from ..runtime.launch import Grid, KernelLaunch
from ..runtime.programs import BumpAllocator, Program
from ..views import View, ceil_div, round_up
from . import epilogue, host
from .activations import ACTIVATIONS
from .step import (
    RUN,
    arguments_with_matrices,
    base_pointers,
    is_bytewise,
    is_vectorized,
    lane_bits_for,
    type_settings,
    values_of_matrices,
)

ROLES = ("source", "saved", "out", "activated", "sums")  # as in gradient.cu
ARGUMENTS = arguments_with_matrices(ROLES, "lane_bits", "panels", "band_rows", "accumulate")
THREADS = 256
_THREAD_ROWS = 16  # the fewest that a thread takes, unless the matrix ends first
_MOST_BANDS = 1024


class Gradient(NamedTuple):
    """The kernel for an activation's and a bias's gradient.

    `views` are matrices: "source", and any of "saved", "out", "activated" and the single row of "bias_grad".
    """

    views: Mapping[str, View]
    activation: str | None = None
    derive: bool = True  # False if the source already includes the derivative
    accumulate: bool = False  # into "bias_grad"
    scratch_start: int = 0

    def __str__(self) -> str:
        terms = [role for role in ("activated", "bias_grad") if role in self.views]
        if self.derive and "saved" in self.views:
            terms.insert(0, f"{self.activation} derivative")
        return f"gradient kernel: {', '.join(terms)}"

    @property
    def _real(self) -> DType:
        return DType.FP64 if any(view.dtype is DType.FP64 for view in self.views.values()) else DType.FP32

    def program(self, device: Device) -> Program:
        views = dict(self.views)
        rows, columns = views["source"].shape
        if device.is_host:
            return host.program(views, ("out", "activated", "bias_grad"), self._compute)
        total = views.pop("bias_grad", None)
        if not columns or not (rows or total):
            return Program()
        lane_bits = lane_bits_for(columns)
        band_rows = round_up(max(1, ceil_div(rows, _MOST_BANDS)), _THREAD_ROWS * THREADS >> lane_bits)
        bands = ceil_div(rows, band_rows)
        if total is None or bands <= 1:
            return self._pass(views | ({"sums": total} if total else {}), lane_bits, band_rows, self.accumulate)
        scratch = BumpAllocator(self.scratch_start)
        partial = scratch.take(self._real, (bands, round_up(columns, RUN))).narrow(1, 0, columns)
        first = self._pass(views | {"sums": partial}, lane_bits, band_rows, False)
        # Narrow panels, so that many blocks share the few rows that are left.
        second = self._pass({"source": partial, "sums": total}, 1, bands, self.accumulate)
        return Program.chain([first, second]).needing(scratch.size)

    def _pass(self, views: dict[str, View], lane_bits: int, band_rows: int, accumulate: bool) -> Program:
        kernel = Specialization.of(
            "gradient",
            ARGUMENTS,
            **type_settings(ROLES, views),
            real=self._real.kernel_name,
            activation=ACTIVATIONS.index(self.activation) if "saved" in views else 0,
            vectorized=all(is_vectorized(view) for role, view in views.items() if role != "sums"),
            derive=self.derive and "saved" in views,
            bytewise=is_bytewise(views.values()),
        )
        rows, columns = views["source"].shape
        panels = ceil_div(columns, RUN << lane_bits)
        constants = {"lane_bits": lane_bits, "panels": panels, "band_rows": band_rows, "accumulate": accumulate}
        grid = Grid(panels * max(1, ceil_div(rows, band_rows)), THREADS)
        return KernelLaunch(kernel, grid, base_pointers(views), constants | values_of_matrices(ROLES, views)).program()

    def _compute(self, arrays: dict[str, host.Values], alpha: float, beta: float) -> dict[str, host.Values]:
        if self.accumulate:
            arrays["earlier_bias_grad"] = arrays["bias_grad"]
        terms = epilogue.Terms(arrays, np.float64, self.activation)
        value = terms["source"]
        if self.derive and "saved" in terms:
            value = epilogue.apply_activation(value, terms)
        epilogue.record_gradients(value, terms)
        return terms.results | {"out": value}
