"""cuBLASLt's enumerations. Names drop the header's prefix, or as much of it as leaves an identifier."""

from enum import IntEnum, IntFlag
from typing import Any


class Status(IntEnum):
    SUCCESS = 0
    NOT_INITIALIZED = 1
    ALLOC_FAILED = 3
    INVALID_VALUE = 7
    ARCH_MISMATCH = 8
    MAPPING_ERROR = 11
    EXECUTION_FAILED = 13
    INTERNAL_ERROR = 14
    NOT_SUPPORTED = 15
    LICENSE_ERROR = 16


class DataType(IntEnum):
    R_32F = 0
    R_64F = 1
    R_16F = 2
    R_8I = 3
    C_32F = 4
    C_64F = 5
    C_16F = 6
    C_8I = 7
    R_8U = 8
    C_8U = 9
    R_32I = 10
    C_32I = 11
    R_32U = 12
    C_32U = 13
    R_16BF = 14
    C_16BF = 15
    R_4I = 16
    C_4I = 17
    R_4U = 18
    C_4U = 19
    R_16I = 20
    C_16I = 21
    R_16U = 22
    C_16U = 23
    R_64I = 24
    C_64I = 25
    R_64U = 26
    C_64U = 27
    R_8F_E4M3 = 28
    R_8F_UE4M3 = 28
    R_8F_E5M2 = 29
    R_8F_UE8M0 = 30
    R_6F_E2M3 = 31
    R_6F_E3M2 = 32
    R_4F_E2M1 = 33
    R_8F_UE5M3 = 34


class ComputeType(IntEnum):
    COMPUTE_16F = 64
    COMPUTE_16F_PEDANTIC = 65
    COMPUTE_32F = 68
    COMPUTE_32F_PEDANTIC = 69
    COMPUTE_64F = 70
    COMPUTE_64F_PEDANTIC = 71
    COMPUTE_32I = 72
    COMPUTE_32I_PEDANTIC = 73
    COMPUTE_32F_FAST_16F = 74
    COMPUTE_32F_FAST_16BF = 75
    COMPUTE_32F_FAST_TF32 = 77
    COMPUTE_32F_EMULATED_16BFX9 = 78
    COMPUTE_64F_EMULATED_FIXEDPOINT = 79


class Operation(IntEnum):
    N = 0
    T = 1
    C = 2
    HERMITAN = 2
    CONJG = 3


class FillMode(IntEnum):
    LOWER = 0
    UPPER = 1
    FULL = 2


class Order(IntEnum):
    COL = 0
    ROW = 1
    COL32 = 2
    COL4_4R2_8C = 3
    COL32_2R_4R4 = 4


class BatchMode(IntEnum):
    STRIDED = 0
    POINTER_ARRAY = 1
    GROUPED = 2


class IntegerWidth(IntEnum):
    WIDTH_32 = 0
    WIDTH_64 = 1


class BatchInvariance(IntEnum):
    DISABLED = 0
    ALIGN_2B = 1
    ALIGN_4B = 2
    ALIGN_8B = 3
    ALIGN_16B = 4
    AUTO = 8
    UNSET = 0x8000


class PointerMode(IntEnum):
    HOST = 0
    DEVICE = 1
    DEVICE_VECTOR = 2
    ALPHA_DEVICE_VECTOR_BETA_ZERO = 3
    ALPHA_DEVICE_VECTOR_BETA_HOST = 4


class PointerModeMask(IntFlag):
    HOST = 1
    DEVICE = 2
    DEVICE_VECTOR = 4
    ALPHA_DEVICE_VECTOR_BETA_ZERO = 8
    ALPHA_DEVICE_VECTOR_BETA_HOST = 16


class Epilogue(IntEnum):
    DEFAULT = 1
    RELU = 2
    BIAS = 4
    RELU_BIAS = 6
    GELU = 32
    GELU_BIAS = 36
    RELU_AUX = 130
    RELU_AUX_BIAS = 134
    DRELU = 136
    DRELU_BGRAD = 152
    GELU_AUX = 160
    GELU_AUX_BIAS = 164
    DGELU = 192
    DGELU_BGRAD = 208
    BGRADA = 256
    BGRADB = 512


class MatrixScale(IntEnum):
    SCALAR_32F = 0
    VEC16_UE4M3 = 1
    VEC32_UE8M0 = 2
    OUTER_VEC_32F = 3
    VEC128_32F = 4
    BLK128x128_32F = 5
    PER_BATCH_SCALAR_32F = 6
    VEC16_UE5M3 = 8
    VEC128_MN_K4_UE8M0 = 12
    VEC32_MN_K4_UE8M0 = 13


class ReductionScheme(IntFlag):
    NONE = 0
    INPLACE = 1
    COMPUTE_TYPE = 2
    OUTPUT_TYPE = 4
    MASK = 7


class Search(IntEnum):
    BEST_FIT = 0
    LIMITED_BY_ALGO_ID = 1


class InnerShape(IntEnum):
    UNDEFINED = 0
    MMA884 = 1
    MMA1684 = 2
    MMA1688 = 3
    MMA16816 = 4


class NumericalImplFlags(IntFlag):
    FMA = 1
    HMMA = 2
    IMMA = 4
    DMMA = 8
    TENSOR_OP_MASK = 0xFE
    OP_TYPE_MASK = 0xFF
    ACCUMULATOR_16F = 1 << 8
    ACCUMULATOR_32F = 1 << 9
    ACCUMULATOR_64F = 1 << 10
    ACCUMULATOR_32I = 1 << 11
    ACCUMULATOR_TYPE_MASK = 0xFF << 8
    INPUT_16F = 1 << 16
    INPUT_16BF = 1 << 17
    INPUT_TF32 = 1 << 18
    INPUT_32F = 1 << 19
    INPUT_64F = 1 << 20
    INPUT_8I = 1 << 21
    INPUT_8F_E4M3 = 1 << 22
    INPUT_8F_E5M2 = 1 << 23
    OP_INPUT_TYPE_MASK = 0xFF << 16
    GAUSSIAN = 1 << 32


class EmulationStrategy(IntEnum):
    DEFAULT = 0
    PERFORMANT = 1
    EAGER = 2


class EmulationMantissaControl(IntEnum):
    DYNAMIC = 0
    FIXED = 1


class EmulationSpecialValuesSupport(IntFlag):
    NONE = 0
    INFINITY = 1
    NAN = 2
    DEFAULT = 0xFFFF


class LibraryProperty(IntEnum):
    MAJOR_VERSION = 0
    MINOR_VERSION = 1
    PATCH_LEVEL = 2


# The first version that has each of the latest members. An older one may give its number another meaning.
MEMBERS_SINCE: dict[Any, dict[int, int]] = {
    BatchMode: {BatchMode.GROUPED: 130200},
    MatrixScale: {
        MatrixScale.PER_BATCH_SCALAR_32F: 130200,
        MatrixScale.VEC128_MN_K4_UE8M0: 130700,
        MatrixScale.VEC32_MN_K4_UE8M0: 130700,
        MatrixScale.VEC16_UE5M3: 131100,
    },
}


def _numbered(name: str, zero: str, prefix: str, shapes: list[str]) -> Any:
    """Returns an enumeration of shapes in the order of their ids, from 1; "-" marks an id that is not in use."""
    members = {zero: 0} | {prefix + shape: number for number, shape in enumerate(shapes, 1) if shape != "-"}
    return IntEnum(name, members, module=__name__)


def _tile_shapes() -> list[str]:
    first = (
        "8x8 8x16 16x8 8x32 16x16 32x8 8x64 16x32 32x16 64x8 32x32 32x64 64x32 32x128 64x64 128x32 64x128 128x64 "
        "64x256 128x128 256x64 64x512 128x256 256x128 512x64 64x96 96x64 96x128 128x160 160x128 192x128 128x192 "
        "128x96 32x256 256x32"
    )
    # Two grids follow, each cut off at an area, and leaving out the tiles that already have an id.
    fine, coarse = range(8, 769, 8), range(64, 769, 64)
    grids = [f"{m}x{n}" for m in fine for n in coarse if m * n <= 48 * 1024]
    grids += [f"{m}x{n}" for m in coarse for n in fine if m * n <= 64 * 1024]
    last = "256x512 256x1024 512x512 512x1024 4x1 8x1 16x1 24x1 32x1 40x1 48x1 64x1 128x1 192x1 256x1"
    return list(dict.fromkeys([*first.split(), *grids, *last.split()]))


_LATER_STAGES = "32x10 8x4 16x10 8x5 - - 8x3 8xAUTO 16xAUTO 32xAUTO 64xAUTO 128xAUTO 256xAUTO 768xAUTO"
_CLUSTERS = (
    "1x1 2x1 4x1 1x2 2x2 4x2 1x4 2x4 4x4 8x1 1x8 8x2 2x8 16x1 1x16 3x1 5x1 6x1 7x1 9x1 10x1 11x1 12x1 13x1 14x1 15x1 "
    "3x2 5x2 6x2 7x2 1x3 2x3 3x3 4x3 5x3 3x4 1x5 2x5 3x5 1x6 2x6 1x7 2x7 1x9 1x10 1x11 1x12 1x13 1x14 1x15"
)

Tile = _numbered("Tile", "UNDEFINED", "TILE_", _tile_shapes())
Stages = _numbered(
    "Stages",
    "UNDEFINED",
    "STAGES_",
    [f"{size}x{count}" for size in (16, 32, 64, 128) for count in range(1, 7)] + _LATER_STAGES.split(),
)
ClusterShape = _numbered("ClusterShape", "AUTO", "SHAPE_", ["-", *(f"{shape}x1" for shape in _CLUSTERS.split())])
