"""The cuBLASLt route: which algorithms to offer, and which never to run."""

import copy
import itertools
import math
import warnings
from collections.abc import Iterator

from ... import binding
from ...binding import Algo, ClusterShape, NumericalImplFlags, ReductionScheme, Tile
from ...binding.library import version_text
from ...dtypes import DType
from ...errors import ArgumentError, ArgumentTypeError, CublasLtError, UnsupportedError
from ...formats import CHUNK, WeightView
from ...lowering.needs import LARGEST_SIZE, Needs
from ...precision import LEAST_CAPABILITY, Precision
from ...problem.problem import Problem
from ...runtime import streams
from ...runtime.programs import Program
from ...views import ceil_div, round_up
from ..base import Route, Settings
from . import known_faults
from .gemm import Gemm, GemmLaunch, gemm_for, handle_for
from .known_faults import Platform

_HOPPER_ALGO = 66
_HEURISTIC_COUNT = 8
_FUSED_STAGES = ("scale", "c", "bias", "save", "activation", "residual", "output_scale")
_SHARED_INPUT_BYTES, _MOST_EXPANDED = 1 << 20, 64  # the fault spares larger inputs; copies then stay within 64 MiB each
# With a quantized weight, scratch stays within 64 MiB: a dense slice with any unfinished results, and a workspace.
_DEQUANTIZED_BYTES, _DEQUANTIZED_WORKSPACE = 56 << 20, 7 << 20
_DEQUANTIZED_ROWS = 1 << 14  # beside so many, dequantizing again costs little
_SPLITS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 32)
_CLUSTERS = [ClusterShape[f"SHAPE_{shape}x1"] for shape in ("1x1", "2x1", "1x2", "2x2", "4x1", "1x4", "4x2", "2x4")]
_TILE_SIZES = {int(tile): tuple(map(int, tile.name[5:].split("x"))) for tile in Tile if tile}
_CLUSTER_SIZES = {int(shape): math.prod(map(int, shape.name[6:].split("x"))) for shape in ClusterShape if shape}


def known_fault(config: Settings, k: int, largest_pitch_bytes: int) -> str | None:
    """Why an algorithm would give wrong or needlessly rounded results. It applies whatever the library's version."""
    split = config["splitk_num"]
    if split > 1 and config["reduction_scheme"] != ReductionScheme.COMPUTE_TYPE:
        return "it does not keep split-K partial sums in the compute type"
    if config["id"] == _HOPPER_ALGO:
        # The fault needs K // split to be a multiple of the stage size, and every stage size is a multiple of 8.
        if split > 1 and k % split and k // split % 8 == 0:
            return f"it can drop the last columns when {split} splits do not divide K = {k}"
        if largest_pitch_bytes >= 1 << 31:
            return "it overflows on lines that are 2 GiB or more apart"
    return None


def platform_fault(config: Settings, platform: Platform) -> str | None:
    """As `known_fault`, for the faults of some versions on some GPUs."""
    if config["id"] != _HOPPER_ALGO:
        return None
    if known_faults.TENSOR_MEMORY.concerns(platform):
        return known_faults.TENSOR_MEMORY.effect
    if known_faults.WIDE_CLUSTERS.concerns(platform) and _CLUSTER_SIZES.get(config["cluster_shape_id"], 4) >= 4:
        return known_faults.WIDE_CLUSTERS.effect
    return None


def unavoidable_fault(factor: DType, platform: Platform) -> str | None:
    """A warning for a fault that is tied to no algorithm, so that only another library avoids it."""
    by_type = (
        (known_faults.INT8, factor is DType.INT8),
        (known_faults.FP8_ON_GEFORCE, factor.is_fp8),
        (known_faults.HALVES_ON_SPARK, factor.bits == 16),
    )
    for fault in (fault for fault, applies in by_type if applies and fault.concerns(platform)):
        return (
            f"with cuBLASLt {version_text(platform.version)} on {platform.device.model}, {fault.effect} (NVIDIA's "
            f"fault {fault.number}); install pycublaslt[cu13] with nvidia-cublas>={version_text(fault.fixed_in)}"
        )
    return None


def _has_fine_scales(problem: Problem) -> bool:
    return problem.device.capability == (9, 0) and binding.version() >= 120900


def _shares_an_input(problem: Problem) -> bool:
    """Whether one matrix serves all the products of a batch."""
    inputs = [view for view in (problem.a, problem.b, problem.c, problem.residual) if view]
    return math.prod(problem.batch) > 1 and any(isinstance(v, WeightView) or not any(v.steps[:-2]) for v in inputs)


def _forbidden_flags(core: Problem) -> int:
    true_float32 = core.a.dtype is DType.FP32 and core.precision is not Precision.TF32
    return NumericalImplFlags.ACCUMULATOR_16F | (NumericalImplFlags.TENSOR_OP_MASK if true_float32 else 0)


def _workspace_bytes(gemm: Gemm, algo: Algo) -> int:
    """Raises `UnsupportedError` unless the algorithm is fit for the problem."""
    core = gemm.core
    try:
        size = handle_for(core.device).algo_check(gemm.query_desc, *gemm.layouts, algo).workspace_size
    except CublasLtError as error:
        raise UnsupportedError(f"cuBLASLt refuses the algorithm ({binding.status_name(error.status)})") from None
    caps = algo.caps
    fault = known_fault(algo.config, core.k, max(matrix.pitch_bytes for matrix in gemm.matrices))
    fault = fault or platform_fault(algo.config, Platform.of(core.device))
    if size > core.workspace_limit:
        fault = f"it needs {size} bytes of workspace, above the limit"
    elif any(getattr(caps, f"min_alignment_{name}_bytes") > m.alignment for name, m in zip("abcd", gemm.matrices)):
        fault = "it needs better aligned operands"  # the library's own check never sees the pointers
    elif caps.numerical_impl_flags & _forbidden_flags(core):
        fault = "it computes in a narrower type than was asked for"
    elif (core.c or core.residual) and not caps.out_of_place_result_support:
        fault = "it needs c and out to be one array"
    if fault:
        raise UnsupportedError(f"the algorithm is not used: {fault}")
    return size


def _fit(gemm: Gemm, algo: Algo) -> bool:
    try:
        _workspace_bytes(gemm, algo)
    except UnsupportedError:
        return False
    return True


def _changed(algo: Algo, **config: int) -> Algo:
    twin = copy.copy(algo)
    if "splitk_num" in config:
        twin.reduction_scheme = ReductionScheme.COMPUTE_TYPE if config["splitk_num"] > 1 else ReductionScheme.NONE
    for name, value in config.items():
        setattr(twin, name, value)
    return twin


def _stand_ins(gemm: Gemm, refused: list[Algo], preference: binding.Preference) -> list[Algo]:
    """For when each of the heuristic's favourites has a fault. Most lose it without their split or their cluster."""
    handle = handle_for(gemm.core.device)
    sources = (
        lambda: [_changed(old, splitk_num=1) for old in refused],
        lambda: [_changed(old, splitk_num=1, cluster_shape_id=ClusterShape.SHAPE_1x1x1) for old in refused],
        lambda: [each.algo for each in handle.heuristics(gemm.query_desc, *gemm.layouts, preference, 256)],
        lambda: [handle.algo_init(*gemm.types, number) for number in handle.algo_ids(*gemm.types)],
    )
    for source in sources:
        if found := [algo for algo in source() if _fit(gemm, algo)]:  # type: ignore[no-untyped-call]
            return found[:_HEURISTIC_COUNT]
    return []


def _algo(gemm: Gemm, settings: Settings) -> Algo:
    """From its nine numbers, which gives the heuristic's bytes again and, unlike bytes, can be checked."""
    if settings.keys() != Algo.attributes().keys():
        raise UnsupportedError(f"the settings of cuBLASLt are {', '.join(Algo.attributes())}")
    config = dict(settings)
    try:
        return handle_for(gemm.core.device).algo_init(*gemm.types, config.pop("id"), **config)
    except (ArgumentError, ArgumentTypeError, CublasLtError) as error:
        raise UnsupportedError(f"the settings name no algorithm for these types: {error}") from None


class CublasLt(Route):
    name = "cublaslt"
    accepts = (
        "GPU arrays of any float type or INT8, or a quantized weight, dequantized in slices; "
        "fuses FP8 scales, c, bias, ReLU, GELU and its slope, or a residual"
    )

    def declines(self, problem: Problem) -> str | None:
        if problem.device.is_host:
            return "the arrays are on the host"
        if not problem.flops:
            return "there is nothing to multiply"
        if problem.k > (1 << 31) - 16:
            return "K does not fit 32 bits"
        factor, capability = problem.factor_types[0], problem.device.capability
        if factor is DType.BF16 and capability < LEAST_CAPABILITY[Precision.BF16]:
            return "BF16 needs compute capability 8.0; use FP16 or FP32"
        if factor.is_fp8 and capability < LEAST_CAPABILITY[Precision.FP8]:
            return 'FP8 products need compute capability 8.9; pass precision="bf16" to widen the operands'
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
        needs = self._needs_anywhere(problem)
        if _shares_an_input(problem) and known_faults.SHARED_INPUT.concerns(Platform.of(problem.device)):
            largest_batch = min(needs.largest_batch, _MOST_EXPANDED)
            return needs._replace(least_shared_bytes=_SHARED_INPUT_BYTES, largest_batch=largest_batch)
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
            """Of even slices."""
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
        if not factor.is_fp8:
            tensor_cores = factor.bits == 16 or problem.precision is Precision.TF32
            return Needs(result_types=(problem.sum_type, factor), fuses=_FUSED_STAGES, gains_from_padding=tensor_cores)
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
        preference = binding.Preference(
            max_workspace_bytes=core.workspace_limit,
            reduction_scheme_mask=ReductionScheme.COMPUTE_TYPE,
            impl_mask=(1 << 64) - 1 & ~int(_forbidden_flags(core)),
            **{f"min_alignment_{name}_bytes": matrix.alignment for name, matrix in zip("abcd", gemm.matrices)},
        )
        results = handle_for(core.device).heuristics(gemm.query_desc, *gemm.layouts, preference, _HEURISTIC_COUNT)
        refused, seen = [], []
        for algo in (result.algo for result in results):
            if not _fit(gemm, algo):
                refused.append(algo)
            elif algo not in seen:
                seen.append(algo)
                yield algo.config
        if refused and not seen:
            yield from (algo.config for algo in _stand_ins(gemm, refused, preference))

    def neighbours(self, core: Problem, settings: Settings) -> Iterator[Settings]:
        gemm = gemm_for(core)
        assert gemm is not None
        algo = _algo(gemm, settings)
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
            if (neighbour := _changed(algo, **change)) != algo and _fit(gemm, neighbour):
                yield neighbour.config

    def build(self, core: Problem, settings: Settings, scratch_start: int) -> Program:
        gemm = gemm_for(core)
        if gemm is None:
            raise UnsupportedError(f"cuBLASLt cannot fuse {', '.join(core.stages)} here")
        algo = _algo(gemm, settings)
        size = _workspace_bytes(gemm, algo)
        if warning := unavoidable_fault(core.a.dtype, Platform.of(core.device)):
            warnings.warn(warning, RuntimeWarning, stacklevel=1)
        return Program((GemmLaunch(gemm, algo, scratch_start, size),), scratch_start + size)

    def explain(self, settings: Settings) -> str:
        parts = [f"cuBLASLt algorithm {settings['id']}"]
        if tile := _TILE_SIZES.get(settings["tile_id"]):
            parts.append("tile {}x{}".format(*tile))
        if settings["splitk_num"] > 1:
            parts.append(f"split-K {settings['splitk_num']}")
        if settings["cluster_shape_id"] in _CLUSTER_SIZES:
            parts.append(f"cluster {ClusterShape(settings['cluster_shape_id']).name[6:-2]}")
        return ", ".join([*parts, f"option {settings['custom_option']}"])


def _promising_tiles(core: Problem, tiles: tuple[int, ...], splits: tuple[int, ...]) -> list[tuple[int, int]]:
    """Of the thousands of tiles and splits, those that should leave the busiest multiprocessor least to do."""

    def cost(option: tuple[int, int]) -> float:
        (along_n, along_m), split = _TILE_SIZES[option[0]], option[1]
        blocks = core.batch[0] * ceil_div(core.n, along_n) * ceil_div(core.m, along_m) * split
        waves = ceil_div(blocks, core.device.multiprocessors)
        per_step = max(along_n * along_m / 64, along_n + along_m)  # arithmetic or loads, whichever takes longer
        reduction = 4 * along_n * along_m if split > 1 else 0
        return waves * (per_step * (core.k / split + 128) + reduction)

    return sorted(itertools.product([tile for tile in tiles if tile in _TILE_SIZES], splits), key=cost)[:160]
