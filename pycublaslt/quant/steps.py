"""The bridging steps of a quantized weight."""

from collections.abc import Mapping
from typing import NamedTuple

from ..policies import CHUNK, SIZE_LIMIT, Format
from ..runtime.compiler import Specialization
from ..runtime.devices import Device
from ..runtime.launch import Grid, integers, kernel_program
from ..runtime.programs import Program
from ..steps import host
from ..steps.step import RUN, is_vectorized, matrix_constants
from ..views import View, ceil_div
from .packing import Packed

_THREADS = 256


class Dequantize(NamedTuple):
    """`views` are "source", part of a quantized weight with N before K, and a dense "out", which may be larger.

    In E4M3, each row is left to be multiplied by its unit or, without groups, its factor.
    """

    views: Mapping[str, View]

    def __str__(self) -> str:
        return f"dequantize {self.views['source'].shape} to {self.views['out'].dtype}"

    def program(self, device: Device) -> Program:
        source, out = self.views["source"], self.views["out"]
        layout: Format = source.packed
        if device.is_host:  # where it is only ever the whole weight
            return host.program(
                self.views, ("out",), lambda arrays, *_: {"out": Packed(layout, arrays["source"]).values()}
            )
        kernel = Specialization.of(
            "dequantize",
            **layout.kernel_settings(),
            reordered=layout.reordered,
            out_t=out.dtype.kernel_name,
            vectorized=is_vectorized(out),
            bytewise=False,
        )
        arrays = [
            *(
                layout.section(name, source.slot)
                for name in ("codes", "scales", "zeros", "factors", "units", "stored_at")
            ),
            out,
        ]
        part = [ceil_div(layout.k, CHUNK), *divmod(source.offset, SIZE_LIMIT), *source.shape]
        threads = ceil_div(out.shape[0], 16) * 8 * ceil_div(out.shape[1], RUN)
        grid = Grid(ceil_div(threads, _THREADS), _THREADS)
        return kernel_program(device, kernel, grid, arrays, integers(part + matrix_constants([out])))


class GatherColumns(NamedTuple):
    """`views` are the 16-bit rows of "source", the weight's "order", and a dense "out", which may be wider."""

    views: Mapping[str, View]
    columns: int

    def __str__(self) -> str:
        return f"gather {self.views['source'].slot} in the weight's order"

    def program(self, device: Device) -> Program:
        source, out = self.views["source"], self.views["out"]
        rows, width = out.shape[-2:]
        row_blocks = ceil_div(width, _THREADS)
        constants = integers([source.strides[-2] // 2, width, self.columns, row_blocks])
        arrays = [source, self.views["order"], out]
        return kernel_program(
            device, Specialization.of("gather_columns"), Grid(rows * row_blocks, _THREADS), arrays, constants
        )
