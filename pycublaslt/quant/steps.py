"""The bridging steps of a quantized weight."""

from collections.abc import Mapping
from typing import NamedTuple

from ..formats import CHUNK, WeightView
from ..runtime.compiler import Specialization
from ..runtime.devices import Device
from ..runtime.kernel_arguments import Arguments, of_type
from ..runtime.launch import Grid, KernelLaunch
from ..runtime.programs import Program
from ..steps import host
from ..steps.step import RUN, is_vectorized, matrix_members, matrix_values
from ..views import View, ceil_div
from .packing import HostWeight

_THREADS = 256
_SECTIONS = ("codes", "scales", "zeros", "factors", "units", "stored_at")
DEQUANTIZE_ARGUMENTS = Arguments(
    (*_SECTIONS, "out"),
    of_type("i64", "chunks", "first_row", "first_column", "rows", "columns") | matrix_members("matrix"),
)
GATHER_ARGUMENTS = Arguments(("x", "order", "out"), of_type("i64", "x_pitch", "out_pitch", "columns", "row_blocks"))


class Dequantize(NamedTuple):
    """Writes part of a weight, with N before K, into a dense `out`, which may be larger.

    In E4M3, each row is left to be multiplied by its unit or, without groups, its factor.
    """

    weight: WeightView
    out: View

    @property
    def views(self) -> dict[str, View]:
        return {"source": self.weight.memory, "out": self.out}

    def __str__(self) -> str:
        return f"dequantize {self.weight.shape} to {self.out.dtype}"

    def program(self, device: Device) -> Program:
        weight, out = self
        if device.is_host:  # where it is only ever the whole weight
            return host.program(
                self.views, ("out",), lambda arrays, *_: {"out": HostWeight(weight.format, arrays["source"]).values()}
            )
        kernel = Specialization.of(
            "dequantize",
            DEQUANTIZE_ARGUMENTS,
            **weight.format.kernel_settings(),
            reordered=weight.format.reordered,
            out_t=out.dtype.kernel_name,
            vectorized=is_vectorized(out),
            bytewise=False,
        )
        pointers = {name: weight.section(name) for name in _SECTIONS} | {"out": out}
        constants = {
            "chunks": ceil_div(weight.format.k, CHUNK),
            "first_row": weight.rows.start,
            "first_column": weight.columns.start,
            "rows": len(weight.rows),
            "columns": len(weight.columns),
            **matrix_values("matrix", out),
        }
        threads = ceil_div(out.shape[0], 16) * 8 * ceil_div(out.shape[1], RUN)
        return KernelLaunch(kernel, Grid(ceil_div(threads, _THREADS), _THREADS), pointers, constants).program()


class GatherColumns(NamedTuple):
    """Gathers the columns of the 16-bit "source" in the weight's "order" into a dense "out", which may be wider."""

    views: Mapping[str, View]
    columns: int

    def __str__(self) -> str:
        return f"gather {self.views['source'].slot} in the weight's order"

    def program(self, device: Device) -> Program:
        source, out = self.views["source"], self.views["out"]
        rows, width = out.shape[-2:]
        row_blocks = ceil_div(width, _THREADS)
        return KernelLaunch(
            Specialization.of("gather_columns", GATHER_ARGUMENTS),
            Grid(rows * row_blocks, _THREADS),
            {"x": source, "order": self.views["order"], "out": out},
            {"x_pitch": source.strides[-2] // 2, "out_pitch": width, "columns": self.columns, "row_blocks": row_blocks},
        ).program()
