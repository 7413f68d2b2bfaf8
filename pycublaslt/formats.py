"""The format in which a quantized weight is kept, and views of such a weight: plain data."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from .dtypes import DType
from .policies import Code, QuantPolicy
from .runtime.programs import SCRATCH_ALIGNMENT, BumpAllocator
from .views import View, round_up

# As in packed_weight.cuh.
STRIP = 64
CHUNK = 128


class ScaleLimits(NamedTuple):
    """Says which limits a weight's scales keep to, and so which kernels can run it. quant/ranges.py defines them."""

    fits_fp16: bool = True  # its values survive a rounding to FP16
    usual: bool = True  # no scale is huge or tiny
    even_rows: bool = True  # each row survives a rounding to E4M3 with one scale


@dataclass(frozen=True, eq=False)
class Format:
    """Describes a quantized weight to a plan. Equal formats are one object, which is quick to compare."""

    policy: QuantPolicy
    n: int
    k: int
    scale_type: DType
    has_global_scale: bool
    reordered: bool
    ranges: ScaleLimits

    @staticmethod
    @functools.cache
    def of(
        policy: QuantPolicy,
        n: int,
        k: int,
        scale_type: DType,
        has_global_scale: bool,
        reordered: bool,
        ranges: ScaleLimits,
    ) -> "Format":
        return Format(policy, n, k, scale_type, has_global_scale, reordered, ranges)

    def with_ranges(self, ranges: ScaleLimits) -> "Format":
        return Format.of(self.policy, self.n, self.k, self.scale_type, self.has_global_scale, self.reordered, ranges)

    @property
    def bits(self) -> int:
        return self.policy._code.bits

    @property
    def group_size(self) -> int | None:
        return self.policy.group_size

    @property
    def record_bytes(self) -> int:
        """The size of one group's scale and zero point. Per-row scales are kept elsewhere."""
        return self.scale_type.itemsize * bool(self.group_size) + self.policy.zero_points

    @property
    def padded_shape(self) -> tuple[int, int]:
        return round_up(self.n, STRIP), round_up(self.k, CHUNK)

    @functools.cached_property
    def sections(self) -> dict[str, View]:
        """The flat arrays in the weight's one buffer; packed_weight.cuh gives their order."""
        (rows, columns), policy, buffer = self.padded_shape, self.policy, BumpAllocator()
        records = rows * policy.groups(columns)
        sizes = {
            "codes": (DType.UINT8, rows * columns * policy._code.bits // 8),
            "scales": (self.scale_type, records),
        }
        if policy.zero_points:
            sizes["zeros"] = DType.UINT8, records
        if self.has_global_scale or not policy.group_size:
            sizes["factors"] = DType.FP32, rows
        if policy.group_size and policy._code.takes_fp8:
            sizes["units"] = DType.FP32, rows
        if self.reordered:
            sizes["order"] = DType.INT32, columns  # the column that each stored one stands for
            sizes["stored_at"] = DType.INT32, columns  # its inverse
        return {name: buffer.take(dtype, (size,)) for name, (dtype, size) in sizes.items()}

    @functools.cached_property
    def nbytes(self) -> int:
        return max(section.extent[1] for section in self.sections.values())

    @property
    def is_plain_fp8(self) -> bool:
        """Whether its codes are an operand for any FP8 product with row scales."""
        return self.policy.code == "fp8_e4m3" and not self.policy.group_size

    def code_rows(self, slot: str) -> View:
        """Returns the 8-bit codes as a padded matrix, whose columns are interleaved."""
        return View.dense(slot, DType.FP8_E4M3 if self.is_plain_fp8 else DType.UINT8, self.padded_shape)

    def view(self, slot: str) -> "WeightView":
        """Returns the whole weight [N, K]."""
        return WeightView(slot, self, range(self.n), range(self.k))

    def stack_view(self, slot: str, count: int) -> "WeightView":
        """Returns a stack [E, N, K], whose buffer is those of its weights, one after another."""
        return self.view(slot)._replace(batch=(count,), stack_step=round_up(self.nbytes, SCRATCH_ALIGNMENT))

    def kernel_settings(self) -> dict[str, int | str]:
        return policy_settings(self.policy, self.scale_type) | {"factors": "factors" in self.sections}


class DenseFormat(NamedTuple):
    """Describes a dense 16-bit weight [N, K] to the kernels. `k_first` says that it is laid out as [K, N]."""

    n: int
    k: int
    k_first: bool = False
    bits: int = 16
    group_size: None = None
    record_bytes: int = 0

    def kernel_settings(self) -> dict[str, int | str]:
        unscaled: dict[str, int | str] = {"group": 0, "scale_t": "float", "zero_points": False, "factors": False}
        return {"code_header": "codes_dense", "code_bits": self.bits, **unscaled}


AnyFormat: TypeAlias = Format | DenseFormat


def code_settings(code: Code) -> dict[str, int | str]:
    settings: dict[str, int | str] = {"code_header": code.header, "code_bits": code.bits}
    if code.table:
        settings["code_table"] = ",".join(f"{value.hex()}f" for value in code.table)
        settings["ascending_codes"] = hex(sum(each << 4 * rank for rank, each in enumerate(code.ascending)))
    return settings


def policy_settings(policy: QuantPolicy, scale_type: DType) -> dict[str, int | str]:
    return {
        **code_settings(policy._code),
        "group": policy.group_size or 0,
        "scale_t": scale_type.kernel_name,
        "zero_points": policy.zero_points,
    }


class WeightView(NamedTuple):
    """A view of some `rows` and `columns` of a quantized weight [N, K], whose buffer is the pointer named `slot`.

    It has a `View`'s ways to take parts, but no strides: only the kernels know where an element is.
    """

    slot: str
    format: Format
    rows: range
    columns: range
    transposed: bool = False  # K comes before N
    batch: tuple[int, ...] = ()  # axes that it is broadcast along, or a stack's one
    stack_step: int = 0  # in a stack, the bytes from one weight to the next

    @property
    def dtype(self) -> DType:
        """The dtype of the activations that suit this weight."""
        return DType.FP16 if self.format.scale_type is DType.FP16 else DType.BF16

    @property
    def shape(self) -> tuple[int, ...]:
        n, k = len(self.rows), len(self.columns)
        return (*self.batch, k, n) if self.transposed else (*self.batch, n, k)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def memory(self) -> View:
        """The whole buffer, as bytes."""
        return View.dense(self.slot, DType.UINT8, (self.starts[-1] + self.format.nbytes,))

    @property
    def starts(self) -> range:
        """The offset at which each weight of a stack begins in the buffer."""
        return range(0, self.batch[0] * self.stack_step, self.stack_step) if self.stack_step else range(1)

    @property
    def T(self) -> "WeightView":
        return self._replace(transposed=not self.transposed)

    def section(self, name: str) -> View | None:
        section = self.format.sections.get(name)
        return None if section is None else section._replace(slot=self.slot)

    def broadcast_to(self, shape: tuple[int, ...]) -> "WeightView":
        return self._replace(batch=shape[:-2])

    def narrow(self, axis: int, start: int, length: int) -> "WeightView":
        """Returns at most `length` positions from `start`.

        Batch axes count from 0, and the matrix's axes are -2 and -1.
        """
        if axis >= 0:
            size = min(length, self.batch[axis] - start)
            return self._replace(batch=(*self.batch[:axis], size, *self.batch[axis + 1 :]))
        if axis == (-1 if self.transposed else -2):
            return self._replace(rows=self.rows[start : start + length])
        return self._replace(columns=self.columns[start : start + length])


AnyView: TypeAlias = View | WeightView


def memory_of(view: AnyView) -> View:
    """Returns the elements that a kernel may touch."""
    return view.memory if isinstance(view, WeightView) else view


def with_one_batch_axis(view: AnyView) -> AnyView:
    """Merges a view's batch axes into one, which its strides must allow."""
    if isinstance(view, WeightView):
        return view._replace(batch=(math.prod(view.batch),))
    return view.flattened(2)
