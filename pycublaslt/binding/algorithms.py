"""Algorithms: their configuration, their capabilities, and what the heuristic says of them."""

import ctypes
from ctypes import c_int32, c_uint16, c_uint32, c_uint64
from typing import NamedTuple

from ..errors import ArgumentError
from . import enums
from .attributes import Attribute, Attributed, IdList

AlgoWords = c_uint64 * 8


class Algo(Attributed):
    """Wraps `cublasLtMatmulAlgo_t`. Its bytes may be stored, and reused with the same version of cuBLASLt."""

    _prefix = "MatmulAlgoConfig"

    id = Attribute(0, c_int32, int, read_only=True)
    tile_id = Attribute(1, c_uint32, enums.Tile)
    splitk_num = Attribute(2, c_int32, int)
    reduction_scheme = Attribute(3, c_uint32, enums.ReductionScheme)
    cta_swizzling = Attribute(4, c_uint32, int)
    custom_option = Attribute(5, c_uint32, int)
    stages_id = Attribute(6, c_uint32, enums.Stages)
    inner_shape_id = Attribute(7, c_uint16, enums.InnerShape)
    cluster_shape_id = Attribute(8, c_uint16, enums.ClusterShape)

    def __init__(self) -> None:
        self._words = AlgoWords()
        self._kept = {}

    @classmethod
    def from_bytes(cls, data: bytes) -> "Algo":
        if len(data) != ctypes.sizeof(AlgoWords):
            raise ArgumentError(f"data: got {len(data)} bytes; an algorithm is the 64 that bytes(algo) gives")
        algo = cls()
        algo._words = AlgoWords.from_buffer_copy(data)
        return algo

    @property
    def address(self) -> int:
        return ctypes.addressof(self._words)

    @property
    def caps(self) -> "AlgoCaps":
        return AlgoCaps(self)

    @property
    def config(self) -> dict[str, int]:
        """Every attribute, as plain integers."""
        return {name: int(getattr(self, name)) for name in self.attributes()}

    def __bytes__(self) -> bytes:
        return bytes(self._words)

    def __copy__(self) -> "Algo":
        return Algo.from_bytes(bytes(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Algo) and bytes(self) == bytes(other)

    def __repr__(self) -> str:
        return f"Algo({', '.join(f'{name}={value}' for name, value in self.config.items())})"


class AlgoCaps(Attributed):
    """Reports the features that an algorithm supports."""

    _prefix = "MatmulAlgoCap"

    splitk_support = Attribute(0, c_int32, bool, read_only=True)
    reduction_scheme_mask = Attribute(1, c_uint32, enums.ReductionScheme, read_only=True)
    cta_swizzling_support = Attribute(2, c_uint32, int, read_only=True)
    strided_batch_support = Attribute(3, c_int32, bool, read_only=True)
    out_of_place_result_support = Attribute(4, c_int32, bool, read_only=True)
    uplo_support = Attribute(5, c_int32, bool, read_only=True)
    tile_ids = IdList(6)
    custom_option_max = Attribute(7, c_int32, int, read_only=True)
    custom_memory_order = Attribute(10, c_int32, int, read_only=True)
    pointer_mode_mask = Attribute(11, c_uint32, enums.PointerModeMask, read_only=True)
    epilogue_mask = Attribute(12, c_uint32, int, read_only=True)
    stages_ids = IdList(13)
    ld_negative = Attribute(14, c_int32, bool, read_only=True)
    numerical_impl_flags = Attribute(15, c_uint64, enums.NumericalImplFlags, read_only=True)
    min_alignment_a_bytes = Attribute(16, c_uint32, int, read_only=True)
    min_alignment_b_bytes = Attribute(17, c_uint32, int, read_only=True)
    min_alignment_c_bytes = Attribute(18, c_uint32, int, read_only=True)
    min_alignment_d_bytes = Attribute(19, c_uint32, int, read_only=True)
    pointer_array_batch_support = Attribute(21, c_int32, bool, since=120900, read_only=True)
    floating_point_emulation_support = Attribute(22, c_int32, bool, since=120900, read_only=True)
    pointer_array_grouped_support = Attribute(23, c_int32, bool, since=130200, read_only=True)

    def __init__(self, algo: Algo) -> None:
        self._algo = algo

    @property
    def address(self) -> int:
        return self._algo.address


class HeuristicResult(NamedTuple):
    algo: Algo
    workspace_size: int
    waves_count: float
    state: enums.Status = enums.Status.SUCCESS


class RawResult(ctypes.Structure):
    """Mirrors the C struct `cublasLtMatmulHeuristicResult_t`."""

    _fields_ = (
        ("algo", AlgoWords),
        ("workspace_size", ctypes.c_size_t),
        ("state", ctypes.c_int),
        ("waves_count", ctypes.c_float),
        ("reserved", ctypes.c_int * 4),
    )
