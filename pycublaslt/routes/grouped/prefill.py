"""The grouped backend for many rows in each group, by the prefill kernel's method. See grouped_prefill/work.cuh."""

from collections.abc import Iterator
from typing import NamedTuple

from ...errors import UnsupportedError
from ...formats import CHUNK, STRIP, WeightView
from ...problem.problem import Problem
from ...problem.rows import grouped_class, rows_per_group
from ...runtime.programs import Program
from ...runtime.tensor_maps import TensorMap
from ...views import ceil_div, round_up
from ..base import Settings
from ..own_kernels import format_of
from ..prefill.tilings import Ring, arithmetic_of, ring_within
from .launching import (
    WITH_MAPS,
    launch_of,
    most_row_tiles,
)
from .many_rows import GroupedPrefillRoute, is_k_first, prepared, table_bytes

_TILE_ROWS, _ROW_STEP = (8, 16, 32, 48, 64, 96, 112, 160, 192), 8
_LARGEST_TILES = {2: 192, 3: 192, 4: 96}  # by warpgroups, for their registers
_LARGEST_PROMOTED_TILES = {2: 160, 3: 112, 4: 48}  # which have two sets of sums
_PIECE_ROWS = 32
_FEWEST_BITS_FOR_FP8 = 4096  # in a row of the weight


class GroupedTiling(NamedTuple):
    warpgroups: int
    tile_m: int

    def ring(self, problem: Problem) -> Ring:
        """Returns the shared-memory ring, whose size includes the table of groups."""
        fixed = self.warpgroups * 2 * _PIECE_ROWS * 128 + table_bytes(problem)
        arithmetic, slot = arithmetic_of(problem), (self.warpgroups, self.tile_m)
        if problem.has_fp8_activations:  # each slot has room for its rows' scales
            return ring_within(arithmetic, *slot, CHUNK, fixed, 4 * self.tile_m)
        whole, half = (ring_within(arithmetic, *slot, stage_k, fixed) for stage_k in (CHUNK, CHUNK // 2))
        takes_chunks = arithmetic.bits < 16 and not is_k_first(problem) and self.warpgroups * self.tile_m < 512
        return whole if takes_chunks and whole.stages >= 4 else half

    def fits(self, problem: Problem) -> bool:
        """Whether the kernel compiles and runs with these settings, which may come from outside."""
        largest = _LARGEST_PROMOTED_TILES if arithmetic_of(problem).promote else _LARGEST_TILES
        is_known = self.tile_m in _TILE_ROWS and self.tile_m <= largest.get(self.warpgroups, 0)
        return is_known and self.ring(problem).stages >= 3


def _converts_quickly(problem: Problem) -> bool:
    """Whether the weights are 4-bit integers with few scales. For those, wide tiles of few rows are the fastest."""
    policy = problem.weight.format.policy if problem.is_quantized else None
    return policy is not None and policy.code == "int4" and (policy.group_size or CHUNK) >= CHUNK


def _shapes_for_many_rows(problem: Problem, rows: float) -> list[tuple[int, int]]:
    if problem.k <= 2 * CHUNK and format_of(problem).bits == 8:
        return [(2, 192), (3, 160), (4, 96)]
    if rows <= 128 or not problem.is_quantized or is_k_first(problem):
        return [(3, 160), (4, 96), (2, 192)]
    is_wide = _converts_quickly(problem) and problem.k > 2 * CHUNK and problem.n % (4 * STRIP) == 0
    return [(4, 96), (3, 192), (3, 160)] if is_wide else [(3, 192), (3, 160), (4, 96)]


def _tilings(problem: Problem) -> Iterator[GroupedTiling]:
    """Yields tilings, with the heuristic's first. Its tile leaves room for the spread of the groups' sizes."""
    rows, strips = rows_per_group(problem.m, problem.groups), ceil_div(problem.n, STRIP)
    if rows <= 16:
        is_narrow = rows <= 2 and format_of(problem).bits > 4
        shapes = [(4, 8), (4, 32), (3, 32), (4, 96)] if is_narrow else [(4, 32), (3, 32), (4, 16), (4, 96)]
    elif arithmetic_of(problem).promote:
        wastes_strips = round_up(strips, 3) > 1.1 * strips
        shapes = [(2, 160), (3, 112), (4, 48)] if wastes_strips or 96 < rows <= 128 else [(3, 112), (2, 160), (4, 48)]
    elif rows <= 64:
        shapes = [(4, 96), (2, 96), (4, 48), (3, 160)]
    else:
        shapes = _shapes_for_many_rows(problem, rows)
    return (GroupedTiling(*shape) for shape in [*shapes, (2, 64)])


def _keeps_every_sm_busy(problem: Problem) -> bool:
    """Whether groups of a few rows have many tiles, or just enough for whole waves."""
    rows, count = grouped_class(problem.m), problem.device.multiprocessors
    tiles = min(rows, problem.groups) * ceil_div(problem.n, 4 * STRIP)
    return tiles >= 4 * count or (rows >= problem.groups and tiles >= 0.9 * round_up(tiles, count))


def _maps(problem: Problem, stage_k: int) -> dict[str, TensorMap]:
    if isinstance(b := problem.b, WeightView):
        if b.format.bits < 8:
            return {}
        codes = TensorMap.of(b.format.code_rows(b.slot), STRIP, stage_k, reads_ahead=True)
        return {"weight": codes._replace(stack=(problem.groups, b.stack_step))}
    weights = {"weight": b} | ({"up_weight": problem.operands["up_b"]} if "up_b" in problem.operands else {})
    return {
        name: TensorMap.of(each if is_k_first(problem) else each.T, STRIP // len(weights), reads_ahead=True)._replace(
            stack=(problem.groups, each.steps[0])
        )
        for name, each in weights.items()
    }


class GroupedPrefill(GroupedPrefillRoute[GroupedTiling]):
    name = "grouped prefill"
    accepts = "grouped GEMMs of FP16, BF16 or, with quantized weights, FP8 activations, on compute capability 9.0"
    uses_wgmma = True
    tiling_type, fields = GroupedTiling, GroupedTiling._fields

    def reservation(self, problem: Problem) -> str | None:
        if problem.has_fp8_activations:
            arithmetic = arithmetic_of(problem)
            if arithmetic.rounds_weights or problem.k * arithmetic.bits < _FEWEST_BITS_FOR_FP8:
                return "converting these weights, or storing the results, would take the time that FP8 saves"
        return None if _converts_quickly(problem) and _keeps_every_sm_busy(problem) else super().reservation(problem)

    def offers(self, core: Problem) -> Iterator[Settings]:
        return (self.settings_of(tiling) for tiling in dict.fromkeys(_tilings(core)) if tiling.fits(core))

    def build(self, core: Problem, settings: Settings, scratch_start: int) -> Program:
        if not (tiling := self.tiling_of(settings)).fits(core):
            raise UnsupportedError("the grouped prefill kernel's settings do not fit these weights")
        ring = tiling.ring(core)
        maps = _maps(core, ring.stage_k)
        copy, core, own = prepared(core, scratch_start)
        own |= format_of(core).kernel_settings() | tiling._asdict() | ring._asdict()
        own |= {"shared_bytes": ring.shared_bytes - table_bytes(core)}
        own |= {"fp8": core.has_fp8_activations, "promote": arithmetic_of(core).promote}
        own |= {"row_step": _ROW_STEP, "piece_rows": _PIECE_ROWS}
        own["kept_registers"] = 64 if tiling.warpgroups == 4 else 56
        tiles = most_row_tiles(core, tiling.tile_m), ceil_div(core.n, STRIP * tiling.warpgroups)
        # A block takes a whole SM's shared memory, or dependent launch would place two on one.
        threads, shared_bytes = 128 * (tiling.warpgroups + 1), core.device.shared_bytes
        launch = launch_of("grouped_prefill", core, tiles, threads, own, shared_bytes, arguments=WITH_MAPS)
        grid = launch.grid._replace(blocks=min(launch.grid.blocks, core.device.multiprocessors))
        return Program.chain([copy, launch._replace(grid=grid, maps=maps).program()])

    def explain(self, settings: Settings) -> str:
        return "grouped prefill kernel, tile up to {tile_m} rows x {warpgroups} strips".format_map(settings)
