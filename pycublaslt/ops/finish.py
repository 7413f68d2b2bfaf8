"""The finish kernel: copies, casts, padding, and the part of an epilogue that a core did not fuse."""

import math
import struct
from collections.abc import Mapping
from typing import NamedTuple

from ..dtypes import DType
from ..problem import ACTIVATIONS
from ..runtime.compiler import Specialization
from ..runtime.devices import Device
from ..runtime.kernels import kernel_launch
from ..runtime.programs import Program
from ..runtime.views import View, alignment_of, ceil_div

# As in finish.cu.
ROLES = ("source", "a_scale", "b_scale", "c", "bias", "residual", "out_scale", "amax_out", "out")
THREADS = 256
RUN = 8


def is_packable(view: View) -> bool:
    """Whether the kernels can move whole runs of its rows at once."""
    size = view.dtype.itemsize
    aligned = alignment_of(view.alignment, *view.steps[:-1]) >= alignment_of(RUN * size)
    return aligned and view.strides[-1] == size


def is_bytewise(view: View) -> bool:
    return alignment_of(view.alignment, *view.steps) < view.dtype.itemsize


def runs_down(view: View) -> bool:
    """Whether its elements lie closer along a column than along a row."""
    row, column = map(abs, view.steps[-2:])
    return 0 < row < column


class Finish(NamedTuple):
    """`views` are by role, and broadcast to the shape of "out", but for a smaller "source", which zeros extend."""

    views: Mapping[str, View]
    activation: str | None = None
    use_alpha: bool = False

    @property
    def bytes_moved(self) -> int:
        return sum(view.size * view.dtype.itemsize for role, view in self.views.items() if role in ("source", "out"))

    def __str__(self) -> str:
        out, source = self.views["out"], self.views.get("source")
        terms = [role for role in self.views if role not in ("source", "out")] + [self.activation or ""]
        if any(terms) or self.use_alpha or source is None:
            return f"finish kernel: {', '.join(filter(None, terms)) or 'alpha'}"
        name = out.slot if source.slot == "scratch" else source.slot
        changes = [f", cast to {out.dtype}"] * (source.dtype is not out.dtype)
        changes += [f", padded to {out.shape}"] * (source.shape != out.shape)
        return f"copy {name}{''.join(changes)}"

    def specialization(self) -> Specialization:
        """Depends on types and on the number of axes, never on sizes."""
        types = {role: view.dtype for role, view in self.views.items()}
        plain_copy = len(types) == 2 and types.get("source") is types["out"] and not (self.activation or self.use_alpha)
        if plain_copy and types["out"].itemsize == 1:  # E5M2's infinities would saturate on the way through a float
            types = dict.fromkeys(types, DType.UINT8)
        double = DType.FP64 in types.values() or types["out"] is DType.INT32
        return Specialization.of(
            "finish",
            **{f"{role}_t": types[role].kernel_name if role in types else "Absent" for role in ROLES},
            real="double" if double else "float",
            activation=ACTIVATIONS.index(self.activation),
            use_alpha=self.use_alpha,
            axes=len(self.views["out"].shape) - 1,
            runs=self._runs,
            bytewise=any(map(is_bytewise, self.views.values())),
        )

    @property
    def _runs(self) -> int:
        """For each thread: enough loads in flight to fill the memory system, and few enough registers."""
        return 1 if any(view.dtype is DType.FP64 for view in self.views.values()) else 2

    def program(self, device: Device) -> Program:
        views = dict(self.views)
        if not views["out"].size:
            return Program()
        if runs_down(views["out"]) or views["out"].shape[-1] == 1:
            views = {role: view.T for role, view in views.items()}
        out = views["out"]
        source = views.get("source", out)
        *sizes, columns = out.shape
        lines, downwards = math.prod(sizes), runs_down(source)
        lane_bits = 0 if downwards or is_packable(out) else min(5, (ceil_div(columns, RUN) - 1).bit_length())
        parts = ceil_div(columns, RUN << lane_bits)
        threads = lines * ceil_div(parts, self._runs) if downwards else ceil_div(lines * parts << lane_bits, self._runs)

        constants = [*sizes, columns, *source.shape[-2:], lines, parts, lane_bits, downwards]
        for role in ROLES:
            view = views.get(role)
            constants += [*view.steps, is_packable(view) and not lane_bits] if view else [0] * (len(sizes) + 2)
        packed = struct.pack(f"@{len(constants)}q", *constants)
        arrays = [views.get(role) for role in ROLES]
        return Program(
            (kernel_launch(device, self.specialization(), ceil_div(threads, THREADS), THREADS, arrays, packed),)
        )
