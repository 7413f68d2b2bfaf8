"""The grouped backend for many rows in each group on GPUs without wgmma. See mma_prefill/grouped_mma_prefill.cu."""

from collections.abc import Iterator

from ...errors import UnsupportedError
from ...problem.problem import Problem
from ...problem.rows import rows_per_group
from ...runtime.programs import Program
from ...views import ceil_div
from ..base import Settings
from ..mma.tilings import Tile
from ..own_kernels import format_of
from .launching import launch_of, most_row_tiles
from .many_rows import GroupedPrefillRoute, prepared, table_bytes

_ROW_STEP = 16
_SHORT_K = 2048


def _fits(tile: Tile, problem: Problem) -> bool:
    return tile.fits(format_of(problem), problem.device, table_bytes(problem))


def _tiles(problem: Problem) -> Iterator[Tile]:
    """Yields tiles, with the heuristic's first. Its tile leaves room for the spread of the groups' sizes."""
    rows = rows_per_group(problem.m, problem.groups)
    few = [Tile(4, 4, 32, 2), Tile(2, 4, 32, 2)]
    some = [Tile(4, 4, 64, 2), Tile(2, 4, 64, 2), Tile(2, 8, 64)]
    # With a short K, a second block on the SM hides more of the epilogues than the narrower tile costs.
    many = [Tile(2, 8, 128), Tile(2, 4, 128, 2)][:: -1 if problem.k <= _SHORT_K else 1]
    yield from few + some if rows <= 8 else some + few if rows <= 32 else [*many, Tile(2, 4, 128), *some]
    yield Tile(2, 4, 64)  # which fits any weight on any GPU


class GroupedMmaPrefill(GroupedPrefillRoute[Tile]):
    name = "grouped mma prefill"
    accepts = "grouped GEMMs of FP16 or BF16 with quantized or dense weights, on GPUs without wgmma"
    uses_wgmma = False
    tiling_type, fields = Tile, Tile._fields

    def offers(self, core: Problem) -> Iterator[Settings]:
        return (self.settings_of(tile) for tile in dict.fromkeys(_tiles(core)) if _fits(tile, core))

    def build(self, core: Problem, settings: Settings, scratch_start: int) -> Program:
        if not _fits(tile := self.tiling_of(settings), core):
            raise UnsupportedError("the grouped mma.sync kernel's settings do not fit these weights or this GPU")
        beside_table = format_of(core), core.device, table_bytes(core)
        copy, core, own = prepared(core, scratch_start)
        own |= tile.kernel_settings(*beside_table) | {"row_step": _ROW_STEP}
        tiles = most_row_tiles(core, tile.tile_m), ceil_div(core.n, tile.columns)
        launch = launch_of("grouped_mma_prefill", core, tiles, 32 * tile.warps, own, tile.launch_bytes(*beside_table))
        grid = launch.grid._replace(blocks=min(launch.grid.blocks, tile.resident * core.device.multiprocessors))
        return Program.chain([copy, launch._replace(grid=grid).program()])

    def explain(self, settings: Settings) -> str:
        return f"grouped mma.sync kernel, {self.tiling_of(settings)}"
