"""Quantizes a matrix on the fly, with a scale from each row's or block's largest magnitude."""

from collections.abc import Mapping
from typing import NamedTuple

from ..errors import UnsupportedError
from ..runtime.compiler import Specialization
from ..runtime.devices import Device
from ..runtime.launch import Grid, KernelLaunch
from ..runtime.programs import SCRATCH, BumpAllocator, Program, origins
from ..views import View, alignment_of, ceil_div, round_up
from . import host
from .finish import Finish
from .step import (
    RUN,
    Step,
    arguments_with_matrices,
    base_pointers,
    is_bytewise,
    is_vectorized,
    member,
    runs_down,
    type_settings,
    values_of_matrices,
)

# As in the two kernels.
ROLES = ("source", "codes", "scales")
ARGUMENTS = {
    "quantize_tiles": arguments_with_matrices(ROLES, "tile_columns", "tiles_across", "tiles", "team"),
    "quantize_columns": arguments_with_matrices(ROLES, "panels", "cluster"),
}
_MOST_THREADS = 512
_COLUMN_THREADS, _MOST_CLUSTER, _NARROW_PANEL, _WIDE_PANEL = 256, 8, 32, 64
_HELD = 1 << 15  # values in the registers of a block of `quantize_columns`; its stash holds as many again
_STASH_BYTES = 2 * _HELD


class Codes(NamedTuple):
    """A matrix in FP8."""

    codes: View
    scales: View  # a column, with one for each row


class Quantize(NamedTuple):
    """The kernel that quantizes activations.

    `views` have one batch axis. If "codes" is larger than "source", zeros fill it.
    """

    views: Mapping[str, View]
    block: tuple[int, int] | None = None  # None for one scale a row
    interleaved: bool = False  # on a GPU, in the order of a quantized weight's 8-bit codes
    releases: bool = False  # the next kernel is pycublaslt's, and may start early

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
                lambda arrays, *_: dict(
                    zip(ROLES[1:], host.quantize(host.extended(arrays["source"], codes.shape), codes.dtype, tile))
                ),
            )
        by_columns = self.block is None and runs_down(source) and not self.interleaved
        return self._by_columns(device) if by_columns else self._by_tiles(tile)

    def _launch(self, name: str, source: View, grid: Grid, constants: dict[str, int], **settings: int) -> Program:
        views = {**self.views, "source": source}
        kernel = Specialization.of(
            name,
            ARGUMENTS[name],
            **type_settings(("source", "codes"), views),
            largest_code=int(views["codes"].dtype.max),
            bytewise=is_bytewise([source]),
            **settings,
        )
        return KernelLaunch(kernel, grid, base_pointers(views), constants | values_of_matrices(ROLES, views)).program()

    def _by_tiles(self, tile: tuple[int, int]) -> Program:
        source, codes, scales = (self.views[role] for role in ROLES)
        vectorized = is_vectorized(source) and is_vectorized(codes)
        runs = 16 // source.dtype.itemsize if vectorized else 2  # 128 bytes in flight for each thread
        rows, columns = tile
        across = scales.shape[-1]
        if self.block and rows == 1:
            team, columns, across = columns // RUN, columns * runs, ceil_div(across, runs)
        else:
            tile_runs = rows * ceil_div(columns, RUN)
            team = ceil_div(tile_runs, runs * ceil_div(tile_runs, runs * _MOST_THREADS))
            team = round_up(team, 32) if team > 32 else 1 << (max(team, 1 + self.interleaved) - 1).bit_length()
        tiles, threads = scales.shape[0] * scales.shape[1] * across, team if team > 32 else 128
        grid = Grid(ceil_div(tiles * team, threads), threads)
        constants = {"tile_columns": columns, "tiles_across": across, "tiles": tiles, "team": team}
        settings = {"vectorized": vectorized, "runs": runs, "block_rows": rows if self.block else 0}
        settings |= {"interleaved": self.interleaved, "releases": self.releases}
        return self._launch("quantize_tiles", source, grid, constants, **settings)

    def _by_columns(self, device: Device) -> Program:
        source, codes = self.views["source"].T, self.views["codes"]
        count, columns, rows = codes.shape
        vectorized = is_vectorized(source) and alignment_of(codes.alignment, rows) == 16
        has_clusters = device.architecture.has_clusters
        can_stash = vectorized and source.dtype.bits == 16 and has_clusters and device.shared_bytes > 2 * _STASH_BYTES
        # It halves the blocks, so a small matrix goes without unless its panels would have to be read twice.
        is_large = source.size >= device.multiprocessors * 2 * _HELD
        stash = can_stash and (is_large or rows * _NARROW_PANEL > _MOST_CLUSTER * _HELD)
        held = _HELD * (1 + stash)
        panel = _WIDE_PANEL if stash and rows * _WIDE_PANEL <= _MOST_CLUSTER * held else _NARROW_PANEL
        panels = ceil_div(columns, panel)
        cluster = max(1, min(_MOST_CLUSTER, ceil_div(rows * panel, held))) if has_clusters else 1
        grid = Grid(count * panels * cluster, _COLUMN_THREADS, cluster, _STASH_BYTES if stash else 0)
        constants, settings = {"panels": panels, "cluster": cluster}, {"panel": panel, "stash": stash}
        return self._launch("quantize_columns", source, grid, constants, vectorized=vectorized, **settings)


def quantize_steps(
    source: View,
    codes: View,
    scales: View,
    scratch: BumpAllocator,
    block: tuple[int, int] | None = None,
    **options: bool,
) -> list[Step]:
    """Returns the kernels that quantize an array with any batch axes. `codes` and `scales` are dense."""
    steps: list[Step] = []
    if source.merge_leading(2) is None:
        steps.append(Finish({"source": source, "out": scratch.take(source.dtype, source.shape)}))
        source = steps[0].views["out"]
    return [
        *steps,
        Quantize({role: view.flattened(2) for role, view in zip(ROLES, (source, codes, scales))}, block, **options),
    ]


def _quantizers(program: Program) -> dict[int, KernelLaunch]:
    """Returns, by position, those of a GEMM's launches that quantize a caller's array into workspace of their own."""
    found = {
        i: each
        for i, each in enumerate(origins(program))
        if isinstance(each, KernelLaunch) and each.kernel.name in ARGUMENTS
    }
    sources, targets = ([each.pointers[member("base", role)] for each in found.values()] for role in ROLES[:2])
    is_sliced = len({view.offset for view in targets if view}) < len(found)
    return {} if is_sliced or any(view and view.slot == SCRATCH for view in sources) else found


def without_repeated_quantizing(program: Program, previous: Program) -> Program:
    """Drops the quantizer launches whose results the GEMM just before has left in the workspace, as in a gate's two
    GEMMs.
    """
    done = list(_quantizers(previous).values())
    repeated = {position for position, launch in _quantizers(program).items() if launch in done} if done else ()
    return program._replace(launches=tuple(each for i, each in enumerate(program.launches) if i not in repeated))
