"""The finish kernel: copies, casts, padding, and the part of an epilogue that a GEMM kernel did not fuse."""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..dtypes import DType
from ..runtime.compiler import Specialization
from ..runtime.devices import Device
from ..runtime.kernel_arguments import Arguments, of_type
from ..runtime.launch import Grid, KernelLaunch
from ..runtime.programs import SCRATCH, Program
from ..views import View, ceil_div
from . import epilogue, finish_complex, host
from .activations import ACTIVATIONS
from .step import RUN, base_pointers, is_bytewise, is_vectorizable, lane_bits_for, member, runs_down, type_settings

# As in finish.cu.
ROLES: tuple[str, ...] = ("source", "a_scale", "b_scale", "alpha", "c", "beta", "bias", "preactivation", "residual")
ROLES += ("out_scale", "amax_out", "out")
_WRITTEN = ("preactivation", "amax_out", "out")
THREADS = 256


def _stride_members(role: str, axes: int) -> list[str]:
    fields = *(f"outer[{axis}]" for axis in range(axes)), "column", "vectorizable"
    return [f"{member('strides', role)}.{field}" for field in fields]


@functools.cache
def arguments(axes: int) -> Arguments:
    """Returns the kernel's arguments for arrays with this many axes before their columns."""
    names = [f"sizes[{axis}]" for axis in range(axes)]
    names += ["columns", "source_rows", "source_columns", "fill", "lines", "parts", "lane_bits", "downwards"]
    for role in ROLES:
        names += _stride_members(role, axes)
    return Arguments([member("base", role) for role in ROLES], of_type("i64", *names))


class Finish(NamedTuple):
    """The elementwise epilogue kernel.

    `views` are by role, and broadcast to the shape of "out", except that a smaller "source" is extended with zeros.

    "amax_out" only ever grows.
    """

    views: Mapping[str, View]
    activation: str | None = None
    alpha_power: int = 0  # 1 multiplies by the call's alpha, and -1 divides
    fill: int = 0  # the value of an absent source

    def __str__(self) -> str:
        out, source = self.views["out"], self.views.get("source")
        if source is not None and self._only_moves:
            text = f"copy {out.slot if source.slot == SCRATCH else source.slot}"
            if source.dtype is not out.dtype:
                text += f", cast to {out.dtype}"
            if source.shape != out.shape:
                text += f", padded to {out.shape}"
            return text
        terms = [role for role in self.views if role not in ("source", "out")]
        if self.activation:
            terms.append(self.activation)
        if not terms:
            terms.append("alpha" if source else "fill")
        return f"finish kernel: {', '.join(terms)}"

    @property
    def _only_moves(self) -> bool:
        return self.views.keys() == {"source", "out"} and not (self.activation or self.alpha_power)

    @property
    def _in_double(self) -> bool:
        return self.views["out"].dtype is DType.INT32 or any(view.dtype is DType.FP64 for view in self.views.values())

    @property
    def _runs(self) -> int:
        """The runs for each thread: enough loads in flight to fill the memory system, within few enough registers."""
        return 1 if self._in_double else 2

    def _views_to_move(self) -> dict[str, View]:
        views, dtype = dict(self.views), self.views["out"].dtype
        if self._only_moves and dtype.itemsize == 1 and views["source"].dtype is dtype:
            # As bytes, because E5M2's infinities would saturate on the way through a float.
            return {role: view._replace(dtype=DType.UINT8) for role, view in views.items()}
        return views

    def specialization(self) -> Specialization:
        """Depends on types and on the number of axes, never on sizes."""
        axes = len(self.views["out"].shape) - 1
        return Specialization.of(
            "finish",
            arguments(axes),
            **type_settings(ROLES, self._views_to_move()),
            real="double" if self._in_double else "float",
            activation=ACTIVATIONS.index(self.activation),
            alpha_power=self.alpha_power,
            one_out_scale="out_scale" in self.views and not any(self.views["out_scale"].steps),
            axes=axes,
            runs=self._runs,
            bytewise=is_bytewise(self.views.values()),
        )

    def program(self, device: Device) -> Program:
        views = self._views_to_move()
        if not views["out"].size:
            return Program()
        if views["out"].dtype.is_complex:
            return finish_complex.program(views, device)
        if device.is_host:
            return host.program(views, _WRITTEN, self._compute)
        if runs_down(views["out"]) or views["out"].shape[-1] == 1:
            views = {role: view.T for role, view in views.items()}
        out = views["out"]
        source = views.get("source", out)
        *sizes, columns = out.shape
        lines, downwards = math.prod(sizes), runs_down(source)
        lane_bits = 0 if downwards or is_vectorizable(out) else lane_bits_for(columns)
        parts = ceil_div(columns, RUN << lane_bits)
        threads = lines * ceil_div(parts, self._runs) if downwards else ceil_div(lines * parts << lane_bits, self._runs)

        constants = {f"sizes[{axis}]": size for axis, size in enumerate(sizes)}
        constants |= {"columns": columns, "source_rows": source.shape[-2], "source_columns": source.shape[-1]}
        constants |= {"fill": self.fill, "lines": lines, "parts": parts, "lane_bits": lane_bits, "downwards": downwards}
        for role in ROLES:
            names = _stride_members(role, len(sizes))
            if view := views.get(role):
                constants.update(zip(names, (*view.steps, is_vectorizable(view) and not lane_bits), strict=True))
            else:
                constants |= dict.fromkeys(names, 0)
        grid = Grid(ceil_div(threads, THREADS), THREADS)
        return KernelLaunch(self.specialization(), grid, base_pointers(views), constants).program()

    def _compute(self, arrays: dict[str, host.Values], alpha: float, beta: float) -> dict[str, host.Values]:
        value = np.full(arrays["out"].shape, self.fill, np.float64 if self._in_double else np.float32)
        if "source" in arrays:
            value[tuple(map(slice, arrays["source"].shape))] = arrays["source"]
        if "amax_out" in arrays:
            arrays["earlier_amax_out"] = arrays["amax_out"]
        terms = epilogue.Terms(arrays, value.dtype, self.activation, beta)
        value = epilogue.apply_alpha(epilogue.apply_scales(value, terms), terms)
        value = value / alpha if self.alpha_power < 0 else value * alpha**self.alpha_power
        value = epilogue.add_bias(epilogue.add_c(value, terms), terms)
        value = epilogue.apply_activation(epilogue.save_preactivation(value, terms), terms)
        value = epilogue.scale_output(epilogue.add_residual(value, terms), terms)
        return terms.results | {"out": value}
