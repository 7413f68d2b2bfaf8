"""The grouped backend for many rows in each group, by the prefill kernel's method. See grouped_prefill/work.cuh."""

from collections.abc import Iterator
from typing import NamedTuple

from ...dtypes import DType
from ...errors import UnsupportedError
from ...formats import CHUNK, STRIP, WeightView
from ...precision import Precision
from ...problem.problem import Problem
from ...runtime.programs import Program
from ...runtime.tensor_maps import TensorMap
from ...steps.step import is_bytewise, is_vectorized
from ...views import View, ceil_div, round_up
from ..base import Settings
from ..own_kernels import TiledRoute, format_of
from ..prefill.tilings import Arithmetic, Ring, ring_within, why_scales_do_not_fit
from .launching import (
    WITH_MAPS,
    arrays_of,
    is_in_place,
    launch_of,
    most_row_tiles,
    why_not_tensor_cores,
    with_rows_ready,
)

_MOST_GROUPS = 2048  # shared memory has a table of them
_TILE_ROWS = {8: 8, 16: 8, 32: 8, 48: 16, 64: 16, 96: 16, 160: 16, 192: 16}  # with each one's step
_LARGEST_TILES = {2: 192, 3: 160, 4: 96}  # by warpgroups, for their registers
_PIECE_ROWS, _BAND = 32, 8


def _is_k_first(problem: Problem) -> bool:
    return not problem.b.transposed if isinstance(problem.b, WeightView) else not is_in_place(problem.b.T)


def _may_scale_a(problem: Problem) -> bool:
    """Whether the scales may be applied before the MMA.

    That rounds each term, so a group's scale rules it out, except in NVFP4, whose scaled codes are exact in BF16.
    """
    weight = problem.weight.format
    is_exact = not weight.group_size or (weight.policy.code, weight.scale_type) == ("fp4_e2m1", DType.FP8_E4M3)
    return is_exact and problem.a.dtype is DType.BF16 and problem.precision is Precision.DEFAULT


def _table_bytes(problem: Problem) -> int:
    """Returns the size of the table of groups, rounded up so that the usual numbers of groups share their kernels."""
    return 8 * (round_up(problem.groups, 256) + 1)


class GroupedTiling(NamedTuple):
    warpgroups: int
    tile_m: int

    def ring(self, problem: Problem) -> Ring:
        """Returns the shared-memory ring, whose size includes the table of groups."""
        fixed = self.warpgroups * 2 * _PIECE_ROWS * 128 + _table_bytes(problem)
        arithmetic, slot = Arithmetic(format_of(problem), problem.a.dtype), (self.warpgroups, self.tile_m)
        whole, half = (ring_within(arithmetic, *slot, stage_k, fixed) for stage_k in (CHUNK, CHUNK // 2))
        takes_chunks = arithmetic.bits < 16 and not _is_k_first(problem) and self.warpgroups * self.tile_m < 512
        return whole if takes_chunks and whole.stages >= 4 else half

    def fits(self, problem: Problem) -> bool:
        """Whether the kernel compiles and runs with these settings, which may come from outside."""
        is_known = self.tile_m in _TILE_ROWS and self.tile_m <= _LARGEST_TILES.get(self.warpgroups, 0)
        return is_known and self.ring(problem).stages >= 3


def _rows_per_group(problem: Problem) -> float:
    """Estimates the rows in a group, assuming uniform routing and rounding M up to a power of two."""
    return (1 << (problem.m - 1).bit_length()) / problem.groups


def _tilings(problem: Problem) -> Iterator[GroupedTiling]:
    """Yields tilings, with the heuristic's first. Its tile leaves room for the spread of the groups' sizes."""
    rows = _rows_per_group(problem)
    if rows <= 16:
        shapes = [(4, 8), (4, 32), (3, 32), (4, 96)] if rows <= 2 else [(4, 32), (3, 32), (4, 16), (4, 96)]
    elif rows <= 64:
        shapes = [(4, 96), (2, 96), (4, 48), (3, 160)]
    elif problem.k <= 2 * CHUNK and format_of(problem).bits == 8:
        shapes = [(2, 192), (3, 160), (4, 96)]
    else:
        shapes = [(3, 160), (4, 96), (2, 192)]
    return (GroupedTiling(*shape) for shape in [*shapes, (2, 64)])


def _maps(problem: Problem, stage_k: int) -> dict[str, TensorMap]:
    if isinstance(b := problem.b, WeightView):
        if b.format.bits < 8:
            return {}
        codes = TensorMap.of(b.format.code_rows(b.slot), STRIP, stage_k, reads_ahead=True)
        return {"weight": codes._replace(stack=(problem.groups, b.stack_step))}
    weights = {"weight": b} | ({"up_weight": problem.operands["up_b"]} if "up_b" in problem.operands else {})
    return {
        name: TensorMap.of(each if _is_k_first(problem) else each.T, STRIP // len(weights), reads_ahead=True)._replace(
            stack=(problem.groups, each.steps[0])
        )
        for name, each in weights.items()
    }


def _why_dense_is_left(problem: Problem, b: View) -> str | None:
    if problem.groups > 1 and b.steps[0] <= 0:
        return "the dense weights do not follow each other"
    up = problem.operands.get("up_b")
    fits = is_in_place(b.T) and is_in_place(up.T) if up else is_in_place(b.T) or is_in_place(b)
    return None if fits else "the dense weights are not aligned and contiguous"


class GroupedPrefill(TiledRoute[GroupedTiling]):
    name = "grouped prefill"
    accepts = "grouped GEMMs of FP16 or BF16 with quantized or dense weights, on compute capability 9.0"
    is_grouped = True
    tiling_type, fields = GroupedTiling, GroupedTiling._fields

    def declines(self, problem: Problem) -> str | None:
        if reason := why_not_tensor_cores(problem):
            return reason
        if problem.device.capability != (9, 0):
            return "it needs compute capability 9.0"
        if "ids" in problem.operands or problem.groups > _MOST_GROUPS:
            return f"it needs sorted rows, in at most {_MOST_GROUPS} groups"
        if is_bytewise(arrays_of(problem).values()):
            return "some elements are not aligned"
        if isinstance(problem.b, View):
            return _why_dense_is_left(problem, problem.b)
        weight_format = problem.weight.format
        if _is_k_first(problem) and "factors" in weight_format.sections and not _may_scale_a(problem):
            return "the sum runs along rows that have factors, and it would round a times those to 16 bits"
        if _is_k_first(problem) and weight_format.reordered and "bias" in problem.operands:
            return "the sum runs along the weights' N, and a bias would not follow their column order"
        return why_scales_do_not_fit(Arithmetic(weight_format, problem.a.dtype), problem.precision)

    def reservation(self, problem: Problem) -> str | None:
        # The decode kernel is faster for those, unless K is too short to fill its ring.
        few = _rows_per_group(problem) <= 4 and problem.k > 4 * CHUNK
        return "the groups have few rows" if few and not _is_k_first(problem) else None

    def offers(self, core: Problem) -> Iterator[Settings]:
        return (self.settings_of(tiling) for tiling in dict.fromkeys(_tilings(core)) if tiling.fits(core))

    def build(self, core: Problem, settings: Settings, scratch_start: int) -> Program:
        if not (tiling := self.tiling_of(settings)).fits(core):
            raise UnsupportedError("the grouped prefill kernel's settings do not fit these weights")
        own, ring, k_first = format_of(core).kernel_settings(), tiling.ring(core), _is_k_first(core)
        maps, reordered = _maps(core, ring.stage_k), core.is_quantized and core.weight.format.reordered
        copy, core = with_rows_ready(core, scratch_start, reordered and not k_first, k_first and bool(own["factors"]))
        results = [view for view in (core.out, core.preactivation) if view and view.dtype.bits == 16]
        own |= {**tiling._asdict(), **ring._asdict(), "shared_bytes": ring.shared_bytes - _table_bytes(core)}
        own |= {"row_step": _TILE_ROWS[tiling.tile_m], "k_first": k_first, "scattered": reordered and k_first}
        own |= {"fp16": core.a.dtype is DType.FP16, "fp8": False, "promote": False}
        own |= {"piece_rows": _PIECE_ROWS, "band": _BAND, "kept_registers": 64 if tiling.warpgroups == 4 else 56}
        own["staged"] = all(map(is_vectorized, results)) and not own["scattered"]
        tiles = most_row_tiles(core, tiling.tile_m), ceil_div(core.n, STRIP * tiling.warpgroups)
        # A block takes a whole SM's shared memory, or dependent launch would place two on one.
        threads, shared_bytes = 128 * (tiling.warpgroups + 1), core.device.shared_bytes
        launch = launch_of(
            "grouped_prefill", core, arrays_of(core), tiles, threads, own, shared_bytes, arguments=WITH_MAPS
        )
        grid = launch.grid._replace(blocks=min(launch.grid.blocks, core.device.multiprocessors))
        return Program.chain([copy, launch._replace(grid=grid, maps=maps).program()])

    def explain(self, settings: Settings) -> str:
        return "grouped prefill kernel, tile up to {tile_m} rows x {warpgroups} strips".format_map(settings)
