"""The finish kernel: copies, casts, padding, and the part of an epilogue that a core did not fuse."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..dtypes import DType
from ..problem.problem import ACTIVATIONS, WRITTEN
from ..runtime.compiler import Specialization
from ..runtime.devices import Device
from ..runtime.launch import Grid, integers, kernel_program
from ..runtime.programs import SCRATCH, Program
from ..views import View, ceil_div
from . import host
from .step import RUN, is_bytewise, is_vectorizable, lane_bits_for, runs_down, type_settings

# As in finish.cu.
ROLES = ("source", "a_scale", "b_scale", "c", "bias", "preactivation", "residual", "out_scale", "amax_out", "out")
THREADS = 256


class Finish(NamedTuple):
    """`views` are by role, and broadcast to the shape of "out", but for a smaller "source", which zeros extend.

    "amax_out" only ever grows.
    """

    views: Mapping[str, View]
    activation: str | None = None
    alpha_power: int = 0  # 1 multiplies by the call's alpha, and -1 divides
    fill: int = 0  # the value of an absent source

    def __str__(self) -> str:
        out, source = self.views["out"], self.views.get("source")
        if source is None or not self._only_moves:
            terms = [role for role in self.views if role not in ("source", "out")] + [self.activation or ""]
            return f"finish kernel: {', '.join(filter(None, terms)) or ('alpha' if source else 'fill')}"
        changes = [f", cast to {out.dtype}"] * (source.dtype is not out.dtype)
        changes += [f", padded to {out.shape}"] * (source.shape != out.shape)
        return f"copy {out.slot if source.slot == SCRATCH else source.slot}{''.join(changes)}"

    @property
    def _only_moves(self) -> bool:
        return self.views.keys() == {"source", "out"} and not (self.activation or self.alpha_power)

    @property
    def _in_double(self) -> bool:
        return self.views["out"].dtype is DType.INT32 or any(view.dtype is DType.FP64 for view in self.views.values())

    @property
    def _runs(self) -> int:
        """For each thread: enough loads in flight to fill the memory system, and few enough registers."""
        return 1 if self._in_double else 2

    def _views_to_move(self) -> dict[str, View]:
        views, dtype = dict(self.views), self.views["out"].dtype
        if self._only_moves and dtype.itemsize == 1 and views["source"].dtype is dtype:
            # As bytes, because E5M2's infinities would saturate on the way through a float.
            return {role: view._replace(dtype=DType.UINT8) for role, view in views.items()}
        return views

    def specialization(self) -> Specialization:
        """Depends on types and on the number of axes, never on sizes."""
        return Specialization.of(
            "finish",
            **type_settings(ROLES, self._views_to_move()),
            real="double" if self._in_double else "float",
            activation=ACTIVATIONS.index(self.activation),
            alpha_power=self.alpha_power,
            one_out_scale="out_scale" in self.views and not any(self.views["out_scale"].steps),
            axes=len(self.views["out"].shape) - 1,
            runs=self._runs,
            bytewise=is_bytewise(self.views.values()),
        )

    def program(self, device: Device) -> Program:
        views = self._views_to_move()
        if not views["out"].size:
            return Program()
        if device.is_host:
            return host.program(views, WRITTEN, self._compute)
        if runs_down(views["out"]) or views["out"].shape[-1] == 1:
            views = {role: view.T for role, view in views.items()}
        out = views["out"]
        source = views.get("source", out)
        *sizes, columns = out.shape
        lines, downwards = math.prod(sizes), runs_down(source)
        lane_bits = 0 if downwards or is_vectorizable(out) else lane_bits_for(columns)
        parts = ceil_div(columns, RUN << lane_bits)
        threads = lines * ceil_div(parts, self._runs) if downwards else ceil_div(lines * parts << lane_bits, self._runs)

        constants = [*sizes, columns, *source.shape[-2:], self.fill, lines, parts, lane_bits, downwards]
        arrays = [views.get(role) for role in ROLES]
        for view in arrays:
            constants += [*view.steps, is_vectorizable(view) and not lane_bits] if view else [0] * (len(sizes) + 2)
        return kernel_program(
            device, self.specialization(), Grid(ceil_div(threads, THREADS), THREADS), arrays, integers(constants)
        )

    def _compute(self, arrays: dict[str, host.Values], alpha: float, beta: float) -> dict[str, host.Values]:
        value = np.full(arrays.pop("out").shape, self.fill, np.float64 if self._in_double else np.float32)
        if "source" in arrays:
            source = arrays.pop("source")
            value[tuple(map(slice, source.shape))] = source
        value = value * arrays.get("a_scale", 1) * arrays.get("b_scale", 1)
        value = value / alpha if self.alpha_power < 0 else value * alpha**self.alpha_power
        if "amax_out" in arrays:
            arrays["earlier_amax_out"] = arrays["amax_out"]
        return host.epilogue(value, arrays, self.views, self.activation, beta)
