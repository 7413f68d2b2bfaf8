"""Quantizes a matrix on the fly, with a scale from each row's or block's largest magnitude."""

from collections.abc import Mapping
from typing import NamedTuple

from ..errors import UnsupportedError
from ..runtime.compiler import Specialization
from ..runtime.devices import Device
from ..runtime.kernels import integers, kernel_program
from ..runtime.programs import Program, ScratchLayout
from ..runtime.views import View, ceil_div, round_up
from . import host
from .finish import Finish
from .steps import RUN, Step, is_bytewise, matrix_constants, runs_down, type_settings

# As in the two kernels.
ROLES = ("source", "codes", "scales")
_MOST_THREADS = 512
_RUNS = 4


class Quantize(NamedTuple):
    """`views` have one batch axis. "codes" may be larger than "source", which zeros then extend."""

    views: Mapping[str, View]
    block: tuple[int, int] | None = None  # None for one scale a row

    def __str__(self) -> str:
        return f"quantize {self.views['source'].slot} to {self.views['codes'].dtype}"

    def program(self, device: Device) -> Program:
        source, codes, scales = (self.views[role] for role in ROLES)
        if not scales.size:
            return Program()
        if codes.shape[-1] > 1 << 30:
            raise UnsupportedError(f"{source.slot} has rows of {source.shape[-1]} values; the limit is 2**30")
        tile = self.block or (1, max(1, codes.shape[-1]))
        if device.is_host:
            return host.program(
                self.views,
                ROLES[1:],
                lambda arrays, *_: dict(zip(ROLES[1:], host.quantize(arrays["source"], codes.dtype, tile))),
            )
        if self.block is None and runs_down(source):
            name, source, threads = "quantize_columns", source.T, _MOST_THREADS
            # The widest strips that still give every multiprocessor one.
            runs = codes.shape[0] * ceil_div(codes.shape[1], RUN)
            lane_bits = min(3, max(1, (runs // device.multiprocessors).bit_length() - 1))
            strips = ceil_div(codes.shape[1], RUN << lane_bits)
            blocks, constants = codes.shape[0] * strips, [lane_bits, strips]
        else:
            name, row_runs = "quantize_tiles", ceil_div(tile[1], RUN)
            chunks = ceil_div(tile[0] * row_runs, _RUNS * _MOST_THREADS)
            team = ceil_div(tile[0] * row_runs, _RUNS * chunks)
            team = round_up(team, 32) if team > 32 else 1 << (team - 1).bit_length()
            threads = team if team > 32 else 128
            blocks, constants = ceil_div(scales.size * team, threads), [tile[1], scales.size, team]
        types = type_settings(ROLES[:2], self.views)
        kernel = Specialization.of(
            name, **types, tile_rows=tile[0], largest_code=int(codes.dtype.max), bytewise=is_bytewise([source])
        )
        arrays = [source, codes, scales]
        return kernel_program(device, kernel, blocks, threads, arrays, integers(constants + matrix_constants(arrays)))


def quantize_steps(
    source: View, codes: View, scales: View, scratch: ScratchLayout, block: tuple[int, int] | None = None
) -> list[Step]:
    """For any batch axes. `codes` and `scales` are dense."""
    steps: list[Step] = []
    if source.merge_leading(2) is None:
        steps.append(Finish({"source": source, "out": scratch.take(source.dtype, source.shape)}))
        source = steps[0].views["out"]
    return [*steps, Quantize({role: view.flattened(2) for role, view in zip(ROLES, (source, codes, scales))}, block)]
