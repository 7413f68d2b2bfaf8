"""What a GEMM kernel asks of the steps around it."""

from collections.abc import Mapping
from typing import NamedTuple

from ..dtypes import DType
from ..precision import Precision

LARGEST_SIZE = 1 << 27  # of M and N, so that a line's bytes fit 32 bits
LARGEST_BATCH = 65535  # a grid's limit


class Needs(NamedTuple):
    """The form to which the bridging steps must bring a problem."""

    result_types: tuple[DType, ...]  # the widest first
    fuses: tuple[str, ...]  # the stages that it may take; the backend can still refuse a case
    precision: Precision | None = None  # in place of the problem's
    is_own_kernel: bool = False  # it reads a quantized weight as it is, and asks alignment of the factors alone
    gains_from_padding: bool = False
    k_last: bool = False  # both factors contiguous along K, and everything fully aligned
    turns_weight: bool = False  # in spite of `k_last`, a dense b may be contiguous along N
    row_multiple: int = 1
    scale_kinds: tuple[str, ...] = ()  # that it can fuse
    bias_types: Mapping[DType, DType] = {}  # by the result's type, where they differ
    free_bias_types: tuple[DType, ...] = ()  # that it takes whatever the result's
    least_shared_bytes: int = 0  # a smaller matrix that a batch shares is copied for each of its GEMMs
    largest_batch: int = LARGEST_BATCH
    largest_rows: int = LARGEST_SIZE
    largest_columns: int = LARGEST_SIZE
    largest_copied_columns: int | None = None  # a lower limit, for when arrays of the result's size are in scratch
    largest_workspace: int = 1 << 63
