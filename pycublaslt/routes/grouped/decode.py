"""The grouped backend on tensor cores, by the decode kernel's method."""

import math
from collections.abc import Iterator

from ...dtypes import DType
from ...errors import UnsupportedError
from ...formats import CHUNK
from ...problem.problem import Problem
from ...problem.rows import grouped_class
from ...runtime.devices import Device
from ...runtime.launch import KernelLaunch
from ...runtime.programs import Program, origins
from ...steps.routing import SortPairs
from ...steps.step import base_pointers, values_of_matrices
from ...views import View, ceil_div
from ..base import Settings
from ..decode.tilings import Tiling
from ..own_kernels import TiledRoute, format_of
from .launching import is_in_place, launch_of, most_row_tiles, why_not_tensor_cores, with_rows_ready

_KERNEL = "grouped_decode"
_MOST_PAIRS, _MOST_COUNTED_GROUPS = 256, 512  # as in own_sort.cuh
_MOST_SORTING_BLOCKS = 14  # for each SM; every block repeats the sort, and more would take longer than a launch
_TILE_ROWS = (8, 16, 32)
_BUSY_SLABS = 16  # this many for each SM keep it busy without splitting K among a block's warps
# The fastest slabs, warps_n, teams and depth on an H100, by the most chunks along K.
_DEEP, _HALF_DEEP = (1, 2, 4, 2), (2, 2, 2, 2)
_SHAPES_OF_4_BITS = {8: (2, 4, 1, 2), 16: (2, 4, 1, 3), 24: (1, 4, 1, 3), 64: _HALF_DEEP, math.inf: (2, 4, 2, 1)}
_WIDER_SHAPES = {8: (2, 4, 1, 2), 16: _HALF_DEEP, math.inf: _DEEP}


def _tiling(max_rows: int, slabs: int, warps_n: int, teams: int, depth: int) -> Tiling:
    return Tiling(max_rows, slabs, warps_n, teams, depth=depth, portable=1)


def _fits(tiling: Tiling, problem: Problem) -> bool:
    is_small = tiling.max_rows in _TILE_ROWS and tiling.slabs <= 2 and tiling.warps <= 8
    return is_small and tiling.fits(format_of(problem), problem.device)


def _tilings(problem: Problem) -> Iterator[Tiling]:
    """Yields tilings, with the heuristic's first.

    That assumes uniform routing.
    """
    rows = grouped_class(problem.m)
    max_rows = next((size for size in _TILE_ROWS if 2 * rows <= size * problem.groups), _TILE_ROWS[-1])
    slabs = max(min(rows, problem.groups), rows // max_rows) * ceil_div(problem.n, 16)
    shapes = _SHAPES_OF_4_BITS if format_of(problem).bits == 4 else _WIDER_SHAPES
    busy = slabs / (_BUSY_SLABS * problem.device.multiprocessors) if problem.k > 4 * CHUNK else 1
    if busy >= 1:
        first = next(shape for chunks, shape in shapes.items() if problem.k <= chunks * CHUNK)
    else:
        first = _HALF_DEEP if busy >= 0.5 and shapes is _SHAPES_OF_4_BITS else _DEEP
    yield from (_tiling(max_rows, *shape) for shape in (first, *shapes.values(), _DEEP, (1, 4, 1, 1)))
    yield from (_tiling(size, *first) for size in _TILE_ROWS if size != max_rows)


def why_not_streamed(problem: Problem) -> str | None:
    if reason := why_not_tensor_cores(problem):
        return reason
    if not isinstance(problem.b, View):
        return None if problem.weight.transposed else "the sum runs along the weights' N"
    weights = problem.b, problem.operands.get("up_b", problem.b)
    return (
        None if all(is_in_place(b.T) for b in weights) else "the dense weights are not aligned and contiguous along K"
    )


def streaming_launch(name: str, core: Problem, tiling: Tiling, row_tiles: int, **own: int) -> KernelLaunch:
    """Returns the launch of a kernel that includes streaming.cuh."""
    weight_format = format_of(core)
    shared_bytes = tiling.shared_bytes(weight_format)
    settings = weight_format.kernel_settings() | tiling._asdict() | {"shared_bytes": shared_bytes, **own}
    settings |= {"fp16": core.a.dtype is DType.FP16, "gain_t": "Absent"}
    tiles = row_tiles, tiling.blocks(core.n)
    return launch_of(name, core, tiles, 32 * tiling.warps, settings, shared_bytes)


def sorting_for_itself(product: Program, sort: SortPairs, device: Device) -> Program | None:
    """Returns the program of the GEMM that follows `sort`, changed to do that work too. None if it cannot, or
    would be slower.
    """
    launches, ids = origins(product), sort.views["ids"].merge_leading(1)
    if len(launches) != 1 or not isinstance(launch := launches[0], KernelLaunch) or launch.kernel.name != _KERNEL:
        return None
    if ids is None or launch.constants["m"] > _MOST_PAIRS or launch.constants["groups"] > _MOST_COUNTED_GROUPS:
        return None
    if launch.grid.blocks > _MOST_SORTING_BLOCKS * device.multiprocessors:
        return None
    views = {"ids": ids, "places": sort.views["places"]}
    pointers = {**launch.pointers, **base_pointers(views)}
    constants = {**launch.constants, **values_of_matrices(views, views)}
    return launch._replace(pointers=pointers, constants=constants).program(product.scratch_bytes)


class GroupedDecode(TiledRoute[Tiling]):
    name = "grouped decode"
    accepts = "grouped GEMMs of FP16 or BF16 with quantized weights, or dense ones that are contiguous along K"
    is_grouped = True
    fields = ("max_rows", "slabs", "warps_n", "teams", "depth")
    tiling_type = staticmethod(_tiling)

    def declines(self, problem: Problem) -> str | None:
        return "it needs sorted rows" if "ids" in problem.operands else why_not_streamed(problem)

    def settings_of(self, tiling: Tiling) -> Settings:
        return {field: getattr(tiling, field) for field in self.fields}

    def offers(self, core: Problem) -> Iterator[Settings]:
        return (self.settings_of(tiling) for tiling in dict.fromkeys(_tilings(core)) if _fits(tiling, core))

    def build(self, core: Problem, settings: Settings, scratch_start: int) -> Program:
        tiling = self.tiling_of(settings)
        if not _fits(tiling, core):
            raise UnsupportedError("the grouped decode kernel's settings do not fit these weights or this GPU")
        copy, core = with_rows_ready(core, scratch_start, core.is_quantized and core.weight.format.reordered)
        launch = streaming_launch(_KERNEL, core, tiling, most_row_tiles(core, tiling.max_rows))
        return Program.chain([copy, launch.program()])

    def explain(self, settings: Settings) -> str:
        return "grouped decode kernel, " + ", ".join(f"{field} {settings[field]}" for field in self.fields)
