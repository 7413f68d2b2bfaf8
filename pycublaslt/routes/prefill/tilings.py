"""How the prefill kernel may divide a problem, and the rule that picks a way. prefill/tiling.cuh has the fields."""

import functools
import itertools
from typing import NamedTuple

from ...dtypes import DType
from ...formats import CHUNK, STRIP, AnyFormat, DenseFormat, Format
from ...precision import Precision
from ...problem.problem import Problem
from ...runtime.devices import Device
from ...views import ceil_div
from ..epilogue import result_shaped
from ..own_kernels import activation_type, format_of

_TILE_ROWS = (32, 48, 64, 80, 88, 96, 112, 128, 160, 192, 256)
_BAND_ROWS = 1024
_SHARED_BYTES = 227 << 10
_MOST_STAGES = 16
_PIECE_ROWS = 32
# By warpgroups, the largest tile that fits their registers: with one set of sums, with two, and with two and rounding.
_LARGEST_TILES = {1: (128, 128, 128), 2: (256, 192, 160), 3: (192, 128, 112), 4: (128, 64, 64)}


class Arithmetic(NamedTuple):
    """Holds everything that selects a kernel, except the tiling."""

    weight_format: AnyFormat
    activations: DType
    promote: bool = False  # FP8 sums are moved to float32 after each chunk
    results: int = 1  # arrays that pass through shared memory
    may_split: bool = True  # without a split, a row's sum has one order in every tiling

    @property
    def bits(self) -> int:
        return self.weight_format.bits

    @property
    def k_first(self) -> bool:
        return isinstance(self.weight_format, DenseFormat) and self.weight_format.k_first

    @property
    def rounds_weights(self) -> bool:
        group = self.weight_format.group_size
        return bool(group) and not (self.promote and group == CHUNK)


def arithmetic_of(problem: Problem) -> Arithmetic:
    activations = activation_type(problem)
    promote, results = activations.is_fp8 and not problem.fast_accumulation, 1 + ("second" in result_shaped(problem))
    return Arithmetic(format_of(problem), activations, promote, results, may_split=not problem.batch_invariant)


def why_scales_do_not_fit(arithmetic: Arithmetic, precision: Precision) -> str | None:
    assert isinstance(arithmetic.weight_format, Format)
    ranges = arithmetic.weight_format.ranges
    if not ranges.usual:
        return "the weight's scales are too large or too small for it"
    if arithmetic.rounds_weights and precision in (Precision.FP32, Precision.TF32):
        return f"it rounds scaled weights to 16 bits, which {precision.value} forbids"
    if arithmetic.rounds_weights and arithmetic.activations is DType.FP16 and not ranges.fits_fp16:
        return "the weight's values do not fit FP16"
    if arithmetic.rounds_weights and arithmetic.activations.is_fp8 and not ranges.even_rows:
        return "the scales within a row differ too much for E4M3"
    return None


class Ring(NamedTuple):
    stage_k: int
    stages: int
    shared_bytes: int


def ring_within(
    arithmetic: Arithmetic, warpgroups: int, tile_m: int, stage_k: int, other_bytes: int, per_slot: int = 0
) -> Ring:
    """Returns the longest ring that fits beside a block's other shared memory, which its size includes.

    `per_slot` counts further bytes that the kernel keeps for each slot.
    """
    weight_format = arithmetic.weight_format
    records = ceil_div(stage_k, weight_format.group_size or stage_k) * weight_format.record_bytes
    strip = STRIP * (stage_k * arithmetic.bits // 8 + records)
    slot = tile_m * stage_k * arithmetic.activations.itemsize + warpgroups * strip + 16 + per_slot
    stages = min(_MOST_STAGES, (_SHARED_BYTES - other_bytes) // slot)
    return Ring(stage_k, stages, other_bytes + stages * slot)


class Tiling(NamedTuple):
    warpgroups: int
    tile_m: int
    split: int = 1
    teams: int = 1

    def ring(self, arithmetic: Arithmetic) -> Ring:
        """Returns a ring with as many stages as fit. They are whole chunks, unless only a few of those would fit."""
        fp8, owned_rows = arithmetic.activations.is_fp8, self.tile_m // self.split
        for_each_strip = owned_rows * (128 * arithmetic.results + (self.split - 1) * 4 * STRIP) + 8 * STRIP + 8

        def with_stage(stage_k: int) -> Ring:
            other_bytes = self.teams * (self.warpgroups * for_each_strip + 16)
            return ring_within(arithmetic, self.warpgroups, self.tile_m, stage_k, other_bytes)

        if arithmetic.bits == 16:
            return with_stage(CHUNK // 2)
        whole = with_stage(CHUNK)
        return whole if fp8 or (whole.stages >= 4 and self.warpgroups * self.tile_m < 512) else with_stage(CHUNK // 2)

    def stored_rows(self, arithmetic: Arithmetic) -> int:
        """Returns the rows in one TMA store.

        A dense weight's ring is short, and would run dry during a whole tile's store.
        """
        in_pieces = arithmetic.bits == 16 and self.split == 1 and self.tile_m % _PIECE_ROWS == 0
        return _PIECE_ROWS if in_pieces else self.tile_m // self.split

    def fits(self, arithmetic: Arithmetic) -> bool:
        """Whether the kernel compiles and runs with these settings, which may come from outside."""
        return (
            (consumers := self.teams * self.warpgroups) in _LARGEST_TILES
            and self.teams in ((1, 2) if arithmetic.bits == 16 and self.split == 1 else (1,))
            and self.tile_m in _TILE_ROWS
            and self.tile_m <= _LARGEST_TILES[consumers][arithmetic.promote * (1 + arithmetic.rounds_weights)]
            and self.split in ((1, 2, 4) if arithmetic.may_split else (1,))
            and self.tile_m % (8 * self.split) == 0
            and self.split <= ceil_div(arithmetic.weight_format.k, CHUNK)
            and self.ring(arithmetic).stages >= 3
        )


class Schedule(NamedTuple):
    microseconds: float  # an estimate for an H100, good only for ranking
    tiling: Tiling
    row_tiles: int
    column_tiles: int
    blocks: int


class _Costs(NamedTuple):
    """The costs of one tile on an H100, in nanoseconds.

    The first two are per 1024 columns of K, and the larger decides.
    """

    multiplying: tuple[float, float]  # each strip: for each row, and whatever the rows
    feeding: tuple[float, float, float]  # for each strip, for each row, and whatever the tile
    finishing: float  # for each strip and row
    exchanging: float  # the same, for the sums that go to other blocks


# Fitted to sweeps of tilings from 24 to 4096 rows. By the activations' bits, the codes', and whether sums are promoted.
_COSTS = {
    (16, 4, False): _Costs((18.6, 153), (1000, 9.8, 624), 0, 9.9),
    (16, 8, False): _Costs((17.0, 603), (1090, 9.5, 602), 0, 7.9),
    (16, 16, False): _Costs((17.0, 300), (1500, 9.5, 600), 0, 7.9),
    (8, 4, True): _Costs((10.1, 407), (988, 9.1, 243), 1.9, 6.9),
    (8, 4, False): _Costs((6.4, 931), (1200, 8.2, 370), 2.9, 6.9),
    (8, 8, True): _Costs((10.2, 144), (769, 9.1, 392), 0.5, 12.7),
    (8, 8, False): _Costs((10.2, 144), (769, 9.1, 392), 0.5, 12.7),
}
_LAUNCH_MICROSECONDS = 2
# Of the tilings with two teams, only this one was faster than those with one, on an H200 with K of 768 and 2048. Its
# time is a share of that of the same tile with one team, where a block has several tiles to take in turns.
_PING_PONG, _PING_PONG_SHARE, _PING_PONG_LONGEST_K, _PING_PONG_FEWEST_WAVES = Tiling(2, 128, teams=2), 0.84, 2048, 4


def _tile_microseconds(tiling: Tiling, arithmetic: Arithmetic, strips: int) -> float:
    (_, rows, split, _), costs = tiling, _COSTS[arithmetic.activations.bits, arithmetic.bits, arithmetic.promote]
    multiplying = strips * (rows * costs.multiplying[0] + costs.multiplying[1])
    feeding = strips * costs.feeding[0] + rows * costs.feeding[1] + costs.feeding[2]
    loop = (multiplying**6 + feeding**6) ** (1 / 6) * arithmetic.weight_format.k / 1024 / split
    stages = tiling.ring(arithmetic).stages
    if (arithmetic.bits == 8 and stages < 4) or (arithmetic.results > 1 and stages < 5):  # too few bytes are in flight
        loop *= 1.15
    return (loop + strips * rows * (costs.finishing + costs.exchanging * (split - 1) / split)) / 1000


def schedule(tiling: Tiling, arithmetic: Arithmetic, rows: int, device: Device) -> Schedule:
    strips, row_tiles = ceil_div(arithmetic.weight_format.n, STRIP), ceil_div(rows, tiling.tile_m)
    fewest, room = ceil_div(strips, tiling.warpgroups), device.cluster_room(tiling.split)
    waves = ceil_div(row_tiles * fewest, room)

    def with_columns(columns: int) -> Schedule:
        fewest_strips, wide_tiles = divmod(strips, columns)
        wide_waves, tiles = ceil_div(wide_tiles * row_tiles, room), row_tiles * columns
        # The busiest block's tiles, by their strips.
        counts = {fewest_strips + 1: wide_waves, fewest_strips: waves - wide_waves}
        time = sum(count * _tile_microseconds(tiling, arithmetic, width) for width, count in counts.items())
        if tiling.teams > 1 and waves >= _PING_PONG_FEWEST_WAVES and arithmetic.weight_format.k <= _PING_PONG_LONGEST_K:
            time *= _PING_PONG_SHARE
        blocks = tiles * tiling.split if tiling.split > 1 else min(tiles, room)
        return Schedule(_LAUNCH_MICROSECONDS + time, tiling, row_tiles, columns, blocks)

    # More and narrower tiles can fill the last wave. Only within one band do the narrow ones all come last.
    fills = waves > 1 and rows <= _BAND_ROWS and tiling.split == 1
    filled = min(strips, waves * room // row_tiles) if fills else fewest
    return min(map(with_columns, {fewest, filled}))


@functools.lru_cache(maxsize=256)
def _fitting(arithmetic: Arithmetic) -> list[Tiling]:
    every = itertools.starmap(Tiling, itertools.product(_LARGEST_TILES, _TILE_ROWS, (1, 2, 4)))
    return [tiling for tiling in (*every, _PING_PONG) if tiling.fits(arithmetic)]


def schedules(arithmetic: Arithmetic, rows: int, device: Device) -> list[Schedule]:
    """Yields schedules, with the heuristic's first."""
    found = (schedule(tiling, arithmetic, rows, device) for tiling in _fitting(arithmetic))
    return sorted(each for each in found if each.blocks <= device.cluster_room(each.tiling.split) * each.tiling.split)
