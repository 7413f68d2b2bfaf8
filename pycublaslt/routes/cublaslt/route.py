"""The cuBLASLt route: what it accepts, and which algorithms it offers."""

import itertools
import math
from collections.abc import Iterator

from ... import binding
from ...binding import ClusterShape, Tile
from ...binding.library import version_text
from ...dtypes import DType
from ...errors import UnsupportedError
from ...formats import CHUNK, WeightView
from ...lowering.needs import LARGEST_SIZE, Needs
from ...lowering.prologue import batch_overlaps
from ...precision import Precision
from ...problem.problem import Problem
from ...runtime import streams
from ...runtime.programs import BumpAllocator, Program
from ...views import ceil_div, round_up
from ..base import Route, Settings
from . import known_faults
from .algorithms import (
    CLUSTER_SIZES,
    algo_for,
    changed,
    forbidden_flags,
    is_fit,
    preference_for,
    stand_ins,
    suggestions,
    traits_of,
    workspace_bytes,
)
from .coefficients import coefficients_launch
from .gemm import GemmLaunch, gemm_for
from .known_faults import Platform

_FUSED_STAGES = ("scale", "alpha", "c", "bias", "save", "activation", "residual", "output_scale")
_SHARED_INPUT_BYTES, _MOST_EXPANDED = 1 << 20, 64  # the fault spares larger inputs; copies then stay within 64 MiB each
# With a quantized weight, scratch stays within 64 MiB: a dense slice with any unfinished results, and a workspace.
_DEQUANTIZED_BYTES, _DEQUANTIZED_WORKSPACE = 56 << 20, 7 << 20
_DEQUANTIZED_ROWS = 1 << 14  # beside this many, dequantizing again costs little
_LONGEST_SAFE_VECTOR = 3_145_600  # the last multiple of 128 that the fault LONG_VECTOR spares
_SPLITS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 32)
_CLUSTERS = [ClusterShape[f"SHAPE_{shape}x1"] for shape in ("1x1", "2x1", "1x2", "2x2", "4x1", "1x4", "4x2", "2x4")]
_TILE_SIZES = {int(tile): tuple(map(int, tile.name[5:].split("x"))) for tile in Tile if tile}


def _has_fine_scales(problem: Problem) -> bool:
    return problem.device.architecture.has_block_scales and binding.version() >= 120900


def shares_an_input(problem: Problem) -> bool:
    """Whether the products of a batch read the same matrix, or matrices that overlap."""
    inputs = [view for view in (problem.a, problem.b, problem.c, problem.residual) if view]
    return math.prod(problem.batch) > 1 and any(isinstance(v, WeightView) or batch_overlaps(v) for v in inputs)


def _has_faulty_fp8(problem: Problem) -> bool:
    has_fp8 = problem.factor_types[0].is_fp8 and problem.device.architecture.has_fp8
    return has_fp8 and known_faults.FP8_ON_GEFORCE.concerns(Platform.of(problem.device))


class CublasLt(Route):
    name = "cublaslt"
    accepts = (
        "GPU arrays of any float or complex type or INT8, or a quantized weight, dequantized in slices; "
        "fuses FP8 scales, alpha, c, bias, ReLU, GELU and its derivative, or a residual"
    )

    def arithmetic(self, problem: Problem) -> Problem:
        """Widens the operands of a dtype whose kernels make illegal accesses on this GPU with this version."""
        if problem.device.is_host or problem.has_fp8_activations:
            return problem
        if _has_faulty_fp8(problem):
            return problem.kept_wide()
        if problem.factor_types[0].bits == 16 and known_faults.HALVES_ON_SPARK.concerns(Platform.of(problem.device)):
            return problem._replace(precision=Precision.TF32)
        return problem

    def declines(self, problem: Problem) -> str | None:
        if problem.device.is_host:
            return "the arrays are on the CPU"
        if not problem.flops:
            return "there is nothing to multiply"
        if problem.k > (1 << 31) - 16:
            return "K does not fit 32 bits"
        factor, architecture = problem.factor_types[0], problem.device.architecture
        if factor is DType.BF16 and not architecture.has_mma:
            return "BF16 needs compute capability 8.0; use FP16 or FP32"
        if factor.is_fp8 and not architecture.has_fp8:
            return 'FP8 GEMMs need compute capability 8.9; pass precision="bf16" to widen the operands'
        if factor is DType.INT8 and known_faults.INT8.concerns(Platform.of(problem.device)):
            return f"in this version, {known_faults.INT8.effect}"
        if _has_faulty_fp8(problem):
            return f"in this version, {known_faults.FP8_ON_GEFORCE.effect}"
        if problem.scale_kind == "block" and not _has_fine_scales(problem):
            return "block scales need compute capability 9.0 and cuBLASLt 12.9; use row scales"
        if problem.scale_kind == "block" and problem.n > LARGEST_SIZE:
            return "N is too large for block scales"
        if problem.has_fp8_activations and not problem.weight.format.is_plain_fp8:
            ranges = problem.weight.format.ranges
            if not (ranges.usual and ranges.even_rows):
                return "the weight's scales are too unusual, or too uneven within a row, for E4M3"
        return None

    def needs(self, problem: Problem) -> Needs:
        needs, platform = self._needs_anywhere(problem), Platform.of(problem.device)
        if shares_an_input(problem) and known_faults.SHARED_INPUT.concerns(platform):
            largest_batch = min(needs.largest_batch, _MOST_EXPANDED)
            needs = needs._replace(least_shared_bytes=_SHARED_INPUT_BYTES, largest_batch=largest_batch)
        if known_faults.LONG_VECTOR.concerns(platform):
            needs = needs._replace(
                largest_rows=min(needs.largest_rows, _LONGEST_SAFE_VECTOR),
                largest_columns=min(needs.largest_columns, _LONGEST_SAFE_VECTOR),
            )
            if problem.k > _LONGEST_SAFE_VECTOR:  # K is never sliced, so the finish kernel adds what beta would
                needs = needs._replace(fuses=tuple(name for name in needs.fuses if name not in ("c", "residual")))
        return needs

    def _needs_anywhere(self, problem: Problem) -> Needs:
        if not problem.is_quantized:
            return self._dense_needs(problem)
        weight_format = problem.weight.format
        if problem.factor_types[0] is DType.FP16 and not weight_format.ranges.fits_fp16:
            problem = problem._replace(precision=Precision.TF32)  # as many digits, and float32's range
        needs = self._dense_needs(problem)
        dense_bytes = (
            0
            if problem.has_fp8_activations and weight_format.is_plain_fp8
            else problem.k * problem.factor_types[1].itemsize
        )
        rows = min(problem.m, _DEQUANTIZED_ROWS) * math.prod(problem.batch)
        result_bytes = rows * needs.result_types[0].itemsize * (2 if problem.c or problem.residual else 1)

        def columns(bytes_each: int) -> int:
            """Returns the width of equal slices whose dequantized copy stays within the limit."""
            most = max(_DEQUANTIZED_BYTES // max(bytes_each, 1) // CHUNK, 1) * CHUNK
            return round_up(ceil_div(problem.n, ceil_div(problem.n, most)), CHUNK)

        return needs._replace(
            precision=problem.precision,
            largest_batch=1 if problem.has_fp8_activations else needs.largest_batch,
            largest_rows=_DEQUANTIZED_ROWS,
            largest_columns=columns(dense_bytes),
            largest_copied_columns=columns(dense_bytes + result_bytes),
            largest_workspace=_DEQUANTIZED_WORKSPACE,
        )

    def _dense_needs(self, problem: Problem) -> Needs:
        factor, blocks = problem.factor_types[0], problem.scale_kind == "block"
        if factor is DType.INT8:
            return Needs(result_types=(DType.INT32,), fuses=_FUSED_STAGES, k_last=True)
        if factor.is_complex:
            return Needs((factor,), _FUSED_STAGES, largest_rows=LARGEST_SIZE // 4, largest_columns=LARGEST_SIZE // 4)
        if not factor.is_fp8:
            tensor_cores = factor.bits == 16 or problem.precision is Precision.TF32
            types, is_copied = (problem.sum_type, factor), problem.is_microscaled
            return Needs(types, _FUSED_STAGES, gains_from_padding=tensor_cores, k_last=is_copied)
        fp8_results = problem.factor_types if problem.scale_kind in (None, "one") else ()
        needs = Needs(
            result_types=(DType.FP32, DType.BF16, DType.FP16, *fp8_results),
            fuses=_FUSED_STAGES,
            k_last=True,
            scale_kinds=("one", "vector", "block") if _has_fine_scales(problem) else ("one",),
            bias_types=dict.fromkeys((DType.FP32, *fp8_results), DType.BF16),
        )
        return needs._replace(row_multiple=4, largest_batch=1) if blocks else needs

    def most_workspace(self, core: Problem) -> int:
        return core.workspace_limit

    def offers(self, core: Problem) -> Iterator[Settings]:
        gemm = gemm_for(core)
        if gemm is None:
            return
        if known_faults.CAPTURE.concerns(Platform.of(core.device)) and streams.blocking_stream_captures():
            raise UnsupportedError(
                f"with cuBLASLt {version_text(binding.version())}, {known_faults.CAPTURE.effect}; plan first, by "
                "making this call once before the capture, or capture on a non-blocking stream"
            )
        alignments = [matrix.alignment for matrix in gemm.matrices]
        preference = preference_for(core.workspace_limit, forbidden_flags(core), *alignments)
        refused, seen = [], []
        for algo in suggestions(gemm, preference):
            if not is_fit(gemm, algo):
                refused.append(algo)
            elif algo not in seen:
                seen.append(algo)
                yield traits_of(bytes(algo)).config
        if refused and not seen:
            yield from (algo.config for algo in stand_ins(gemm, refused, preference))

    def neighbours(self, core: Problem, settings: Settings) -> Iterator[Settings]:
        gemm = gemm_for(core)
        assert gemm is not None
        algo = algo_for(gemm, settings)
        caps = algo.caps
        splits = _SPLITS if caps.splitk_support else (settings["splitk_num"],)
        changes: list[dict[str, int]] = [{"splitk_num": split} for split in splits]
        changes += [{"stages_id": stages} for stages in caps.stages_ids if stages in set(binding.Stages)]
        changes += [{"cta_swizzling": swizzle} for swizzle in range(caps.cta_swizzling_support + 1)]
        clusters = _CLUSTERS if settings["cluster_shape_id"] else [0]
        options = range(min(caps.custom_option_max, 128) + 1)
        changes += [{"cluster_shape_id": c, "custom_option": o} for c, o in itertools.product(clusters, options)]
        changes += [
            {"tile_id": tile, "splitk_num": split} for tile, split in _promising_tiles(core, caps.tile_ids, splits)
        ]
        for change in changes:
            if (neighbour := changed(algo, **change)) != algo and is_fit(gemm, neighbour):
                yield neighbour.config

    def build(self, core: Problem, settings: Settings, scratch_start: int) -> Program:
        gemm = gemm_for(core)
        if gemm is None:
            raise UnsupportedError(f"cuBLASLt cannot fuse {', '.join(core.stages)} here")
        algo = algo_for(gemm, settings)
        size = workspace_bytes(gemm, algo)
        if not (core.alpha or core.beta):
            return Program((GemmLaunch(gemm, algo, scratch_start, size),), scratch_start + size)
        scratch = BumpAllocator(scratch_start)
        places = scratch.take(core.sum_type, (1,)), scratch.take(core.sum_type, (1,))
        launches = coefficients_launch(core, places), GemmLaunch(gemm, algo, scratch.size, size, places)
        return Program(launches, scratch.size + size)

    def explain(self, settings: Settings) -> str:
        parts = [f"cuBLASLt algorithm {settings['id']}"]
        if tile := _TILE_SIZES.get(settings["tile_id"]):
            parts.append("tile {}x{}".format(*tile))
        if settings["splitk_num"] > 1:
            parts.append(f"split-K {settings['splitk_num']}")
        if settings["cluster_shape_id"] in CLUSTER_SIZES:
            parts.append(f"cluster {ClusterShape(settings['cluster_shape_id']).name[6:-2]}")
        return ", ".join([*parts, f"option {settings['custom_option']}"])


def _promising_tiles(core: Problem, tiles: tuple[int, ...], splits: tuple[int, ...]) -> list[tuple[int, int]]:
    """Picks, from thousands of tiles and splits, those that should leave the busiest SM the least work."""

    def cost(option: tuple[int, int]) -> float:
        (along_n, along_m), split = _TILE_SIZES[option[0]], option[1]
        blocks = core.batch[0] * ceil_div(core.n, along_n) * ceil_div(core.m, along_m) * split
        waves = ceil_div(blocks, core.device.multiprocessors)
        per_step = max(along_n * along_m / 64, along_n + along_m)  # arithmetic or loads, whichever takes longer
        reduction = 4 * along_n * along_m if split > 1 else 0
        return waves * (per_step * (core.k / split + 128) + reduction)

    return sorted(itertools.product([tile for tile in tiles if tile in _TILE_SIZES], splits), key=cost)[:160]
