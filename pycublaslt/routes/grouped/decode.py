"""The grouped route on tensor cores, by the decode kernel's method."""

from collections.abc import Iterator

from ...dtypes import DType
from ...errors import UnsupportedError
from ...formats import CHUNK
from ...lowering.prologue import usable
from ...policies import SIZE_LIMIT
from ...problem.problem import Problem
from ...runtime.programs import BumpAllocator, Program
from ...steps.step import RUN
from ...views import View, ceil_div, round_up
from ..base import Settings
from ..decode.tilings import Tiling
from ..own_kernels import TiledRoute, format_of
from .launching import arrays_of, launch_of, most_row_tiles

_TILE_ROWS = (8, 16, 32)
_GATHER_THREADS = 256  # as in gather_rows.cu
_BUSY_SLABS = 16  # so many for each multiprocessor keep it busy without splitting K among a block's warps


def _tiling(max_rows: int, slabs: int, warps_n: int, teams: int, depth: int) -> Tiling:
    return Tiling(max_rows, slabs, warps_n, teams, depth=depth, portable=1)


def _fits(tiling: Tiling, problem: Problem) -> bool:
    is_small = tiling.max_rows in _TILE_ROWS and tiling.slabs <= 2 and tiling.warps <= 8
    return is_small and tiling.fits(format_of(problem), problem.device)


def _tilings(problem: Problem) -> Iterator[Tiling]:
    """The rule's choice first. It supposes even routing, and sees the rows only to the next power of two."""
    rows = max(_TILE_ROWS[0], 1 << (problem.m - 1).bit_length())
    max_rows = next((size for size in _TILE_ROWS if 2 * rows <= size * problem.groups), _TILE_ROWS[-1])
    slabs = max(min(rows, problem.groups), rows // max_rows) * ceil_div(problem.n, 16)
    is_busy = slabs >= _BUSY_SLABS * problem.device.multiprocessors or problem.k <= 4 * CHUNK
    wide, deep = (1 if format_of(problem).bits == 16 and max_rows < 32 else 2, 4, 1, 2), (1, 2, 4, 2)
    shapes = [*((wide, deep) if is_busy else (deep, wide)), (2, 4, 2, 1), (2, 8, 1, 2), (1, 4, 2, 3), (1, 4, 1, 1)]
    yield from (_tiling(max_rows, *shape) for shape in shapes)
    yield from (_tiling(size, *shapes[0]) for size in _TILE_ROWS if size != max_rows)


def _is_in_place(matrices: View) -> bool:
    rows, k = matrices.shape[-2:]
    return k % RUN == 0 and usable(matrices, (rows, k), matrices.dtype, aligned=True)


class GroupedDecode(TiledRoute[Tiling]):
    name = "grouped decode"
    accepts = "grouped products of FP16 or BF16 with quantized weights, or dense ones that are contiguous along K"
    is_grouped = True
    fields = ("max_rows", "slabs", "warps_n", "teams", "depth")
    tiling_type = staticmethod(_tiling)

    def declines(self, problem: Problem) -> str | None:
        if problem.device.is_host:
            return "the arrays are on the host"
        if problem.device.capability < (8, 0):
            return "it needs compute capability 8.0"
        if problem.a.dtype.bits != 16:
            return "the activations are wider than 16 bits"
        if not problem.flops or max(problem.n, problem.k) >= SIZE_LIMIT:
            return "the product is empty, or the weights are too large"
        if not isinstance(problem.b, View):
            return None if problem.weight.transposed else "the sum runs along the weights' N"
        fits = problem.b.dtype is problem.a.dtype and _is_in_place(problem.b.T)
        return None if fits else "the dense weights are not of a's type, or not aligned and contiguous along K"

    def settings_of(self, tiling: Tiling) -> Settings:
        return {field: getattr(tiling, field) for field in self.fields}

    def offers(self, core: Problem) -> Iterator[Settings]:
        return (self.settings_of(tiling) for tiling in dict.fromkeys(_tilings(core)) if _fits(tiling, core))

    def build(self, core: Problem, settings: Settings, scratch_start: int) -> Program:
        tiling, weight_format = self.tiling_of(settings), format_of(core)
        if not _fits(tiling, core):
            raise UnsupportedError("the grouped decode kernel's settings do not fit these weights or this GPU")
        arrays, scratch, parts = arrays_of(core), BumpAllocator(scratch_start), []
        reordered = core.is_quantized and core.weight.format.reordered
        if reordered or not _is_in_place(core.a):
            sorted_rows = scratch.take(core.a.dtype, (core.m, round_up(core.k, RUN)))
            moved = {role: view for role, view in arrays.items() if role in ("x", "offsets", "sources")}
            moved["out"], own = sorted_rows, {"reordered": reordered}
            parts.append(launch_of("gather_rows", core.only(()), moved, (core.m, 1), _GATHER_THREADS, own).program())
            arrays = {role: view for role, view in arrays.items() if role != "sources"} | {"x": sorted_rows}
            core = core._replace(k=sorted_rows.shape[1])
        shared_bytes = tiling.shared_bytes(weight_format)
        constants = weight_format.kernel_settings() | tiling._asdict() | {"shared_bytes": shared_bytes}
        constants |= {"fp16": core.a.dtype is DType.FP16, "gain_t": "Absent"}
        tiles = most_row_tiles(core, tiling.max_rows), tiling.blocks(core.n)
        launch = launch_of("grouped_decode", core, arrays, tiles, 32 * tiling.warps, constants, shared_bytes)
        return Program.chain([*parts, launch.program(scratch.size)])

    def explain(self, settings: Settings) -> str:
        return "grouped decode kernel, " + ", ".join(f"{field} {settings[field]}" for field in self.fields)
