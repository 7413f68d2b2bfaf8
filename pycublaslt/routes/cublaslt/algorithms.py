"""Which of cuBLASLt's algorithms are fit for a problem, and which must never run."""

import copy
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ... import binding
from ...binding import Algo, ClusterShape, NumericalImplFlags, ReductionScheme
from ...dtypes import DType
from ...errors import ArgumentError, ArgumentTypeError, CublasLtError, UnsupportedError
from ...precision import Precision
from ...problem.problem import Problem
from ...runtime.devices import Device
from ..base import Settings
from . import known_faults
from .gemm import Gemm, handle_for
from .known_faults import Platform

_HOPPER_ALGO = 66
HEURISTIC_COUNT = 8
CLUSTER_SIZES = {int(shape): math.prod(map(int, shape.name[6:].split("x"))) for shape in ClusterShape if shape}


def known_fault(config: Settings, k: int, largest_pitch_bytes: int) -> str | None:
    """Returns why an algorithm would give wrong or needlessly rounded results in any version of cuBLASLt, or None."""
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
    """Returns a fault that the algorithm has in this version of cuBLASLt on this GPU, or None."""
    if config["id"] != _HOPPER_ALGO:
        return None
    if known_faults.TENSOR_MEMORY.concerns(platform):
        return known_faults.TENSOR_MEMORY.effect
    if known_faults.WIDE_CLUSTERS.concerns(platform) and CLUSTER_SIZES.get(config["cluster_shape_id"], 4) >= 4:
        return known_faults.WIDE_CLUSTERS.effect
    return None


def forbidden_flags(core: Problem) -> int:
    flags = int(NumericalImplFlags.ACCUMULATOR_16F)
    if core.a.dtype in (DType.FP32, DType.COMPLEX64) and core.precision is not Precision.TF32:
        flags |= NumericalImplFlags.TENSOR_OP_MASK.value
    if core.a.dtype.is_complex:  # three real products in place of four lose a small part beside a large one
        flags |= NumericalImplFlags.GAUSSIAN.value
    return flags


class _Traits(NamedTuple):
    config: dict[str, int]
    least_alignments: tuple[int, ...]
    numerical_flags: int
    works_out_of_place: bool


@functools.lru_cache(maxsize=1024)  # each is a call into the library, and row counts share few algorithms
def traits_of(algo_bytes: bytes) -> _Traits:
    algo = Algo.from_bytes(algo_bytes)
    caps = algo.caps
    alignments = tuple(getattr(caps, f"min_alignment_{name}_bytes") for name in "abcd")
    return _Traits(algo.config, alignments, int(caps.numerical_impl_flags), caps.out_of_place_result_support)


@functools.lru_cache(maxsize=64)
def preference_for(workspace_limit: int, forbidden_flags: int, *alignments: int) -> binding.Preference:
    return binding.Preference(
        max_workspace_bytes=workspace_limit,
        reduction_scheme_mask=ReductionScheme.COMPUTE_TYPE,
        impl_mask=(1 << 64) - 1 & ~forbidden_flags,
        **{f"min_alignment_{name}_bytes": alignment for name, alignment in zip("abcd", alignments)},
    )


def suggestions(gemm: Gemm, preference: binding.Preference) -> Iterator[Algo]:
    """Yields the algorithms of cuBLASLt's heuristic, best first.

    That one is usually taken, so the others are asked for only later.
    """
    for first, count in ((0, 1), (1, HEURISTIC_COUNT)):
        for result in handle_for(gemm.core.device).heuristics(gemm.query_desc, *gemm.layouts, preference, count)[
            first:
        ]:
            yield result.algo


def workspace_bytes(gemm: Gemm, algo: Algo) -> int:
    """Raises `UnsupportedError` unless the algorithm is fit for the problem."""
    core, algo_bytes = gemm.core, bytes(algo)
    if (size := gemm.workspaces.get(algo_bytes)) is None:
        try:
            size = handle_for(core.device).algo_check(gemm.query_desc, *gemm.layouts, algo).workspace_size
        except CublasLtError as error:
            raise UnsupportedError(f"cuBLASLt refuses the algorithm ({binding.status_name(error.status)})") from None
        gemm.workspaces[algo_bytes] = size
    traits = traits_of(algo_bytes)
    fault = known_fault(traits.config, core.k, max([matrix.pitch_bytes for matrix in gemm.matrices]))
    fault = fault or platform_fault(traits.config, Platform.of(core.device))
    if size > core.workspace_limit:
        fault = f"it needs {size} bytes of workspace, above the limit"
    elif any(least > matrix.alignment for least, matrix in zip(traits.least_alignments, gemm.matrices)):
        fault = "it needs better aligned operands"  # the library's own check never sees the pointers
    elif traits.numerical_flags & forbidden_flags(core):
        fault = "it computes in a narrower type than was asked for"
    elif (core.c or core.residual) and not traits.works_out_of_place:
        fault = "it needs c and out to be one array"
    if fault:
        raise UnsupportedError(f"the algorithm is not used: {fault}")
    return size


def is_fit(gemm: Gemm, algo: Algo) -> bool:
    try:
        workspace_bytes(gemm, algo)
    except UnsupportedError:
        return False
    return True


def changed(algo: Algo, **config: int) -> Algo:
    twin = copy.copy(algo)
    if "splitk_num" in config:
        twin.reduction_scheme = ReductionScheme.COMPUTE_TYPE if config["splitk_num"] > 1 else ReductionScheme.NONE
    for name, value in config.items():
        setattr(twin, name, value)
    return twin


def stand_ins(gemm: Gemm, refused: list[Algo], preference: binding.Preference) -> list[Algo]:
    """Finds replacements when all of the heuristic's algorithms have a fault.

    Most lose it without their split-K or cluster.
    """
    handle = handle_for(gemm.core.device)
    sources = (
        lambda: [changed(old, splitk_num=1) for old in refused],
        lambda: [changed(old, splitk_num=1, cluster_shape_id=ClusterShape.SHAPE_1x1x1) for old in refused],
        lambda: [each.algo for each in handle.heuristics(gemm.query_desc, *gemm.layouts, preference, 256)],
        lambda: [handle.algo_init(*gemm.types, number) for number in handle.algo_ids(*gemm.types)],
    )
    for source in sources:
        if found := [algo for algo in source() if is_fit(gemm, algo)]:  # type: ignore[no-untyped-call]
            return found[:HEURISTIC_COUNT]
    return []


def algo_for(gemm: Gemm, settings: Settings) -> Algo:
    """Returns the algorithm with these settings. Equal settings share it, so it must not be changed."""
    return _algo_from(gemm.core.device, gemm.types, frozenset(settings.items()))


@functools.lru_cache(maxsize=1024)
def _algo_from(device: Device, types: tuple[Any, ...], settings: frozenset[tuple[str, Any]]) -> Algo:
    """Builds an algorithm from its nine settings, which gives the heuristic's bytes again and, unlike bytes, can be
    checked.
    """
    config = dict(sorted(settings))
    if config.keys() != Algo.attributes().keys():
        raise UnsupportedError(f"the settings of cuBLASLt are {', '.join(Algo.attributes())}")
    try:
        return handle_for(device).algo_init(*types, config.pop("id"), **config)  # type: ignore[call-arg]
    except (ArgumentError, ArgumentTypeError, CublasLtError) as error:
        raise UnsupportedError(f"the settings name no algorithm for these types: {error}") from None
