"""In which type products are formed."""

import enum
import re
from dataclasses import dataclass
from typing import TypeAlias

from . import dtypes
from .arguments import flag
from .binding import ComputeType
from .dtypes import DType, DTypeLike
from .errors import ArgumentError, UnsupportedError
from .runtime import cuda
from .runtime.architectures import Capability, least_capability
from .runtime.devices import Device, parse_device

CapabilityLike: TypeAlias = Capability | float | str | None
HOST_CAPABILITY = (9, 0)  # CPU arrays are narrowed as they would be on such a GPU


class Precision(enum.Enum):
    """The type in which products are formed. Its name, such as "bf16", serves wherever a member does.

    DEFAULT keeps the operands' type. FP32 forbids any narrowing. TF32, FP16 and BF16 round wider operands to that
    dtype. FP8 quantizes the rows of both, or only the activations of a quantized weight. AUTO narrows float32 to the
    16-bit type that suits the GPU.
    """

    DEFAULT = "default"
    FP32 = "fp32"
    TF32 = "tf32"
    FP16 = "fp16"
    BF16 = "bf16"
    FP8 = "fp8"
    AUTO = "auto"

    __hash__ = object.__hash__


# The type to which a precision converts the operands.
CONVERTED = {
    Precision.TF32: DType.FP32,
    Precision.FP16: DType.FP16,
    Precision.BF16: DType.BF16,
    Precision.FP8: DType.FP8_E4M3,
}
LEAST_CAPABILITY = {
    Precision.TF32: least_capability("has_mma"),
    Precision.BF16: least_capability("has_mma"),
    Precision.FP8: least_capability("has_fp8"),
}
_FAST_COMPUTE_TYPES = {
    Precision.TF32: ComputeType.COMPUTE_32F_FAST_TF32,
    Precision.FP16: ComputeType.COMPUTE_32F_FAST_16F,
    Precision.BF16: ComputeType.COMPUTE_32F_FAST_16BF,
}
COMPUTE_TYPES = {
    DType.FP64: ComputeType.COMPUTE_64F,
    DType.FP32: ComputeType.COMPUTE_32F,
    DType.INT32: ComputeType.COMPUTE_32I,
    DType.COMPLEX64: ComputeType.COMPUTE_32F,
    DType.COMPLEX128: ComputeType.COMPUTE_64F,
}


def sum_type(operand: DType) -> DType:
    return operand if operand in COMPUTE_TYPES else DType.FP32 if operand.is_float else DType.INT32


def capability_of(device: Device) -> Capability:
    return HOST_CAPABILITY if device.is_host else device.capability


def _parse_capability(value: CapabilityLike) -> Capability:
    if value is None:
        return capability_of(parse_device("cuda" if cuda.gpu_available() else "cpu"))
    text = ".".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
    if found := re.fullmatch(r"(\d|1\d)(?:\.(\d))?|(\d+)(\d)", text):  # 9, 9.0 and CuPy's "90"
        return int(found[1] or found[3]), int(found[2] or found[4] or 0)
    raise ArgumentError(f"capability: got {value!r}; give a compute capability such as (9, 0) or 8.9")


@dataclass(frozen=True, init=False)
class AMPConfig:
    """A precision, with the answers that code around a layer needs. Pass it as `precision=`.

    Args:
        precision: A `Precision`, or its name.
        fast_accumulation: FP8 sums are not promoted to float32, which is faster and far less accurate on long K.
        batch_invariant: A row's bits depend only on that row and the parameters, on one model of GPU.

    The methods' `capability` is a compute capability such as (9, 0), by default the current GPU's.
    """

    precision: Precision
    fast_accumulation: bool
    batch_invariant: bool = False  # which earlier releases' pickles lack

    def __init__(
        self,
        precision: Precision | str = Precision.AUTO,
        fast_accumulation: bool = False,
        *,
        batch_invariant: bool = False,
    ) -> None:
        try:
            mode = Precision(precision.lower() if isinstance(precision, str) else precision)
        except ValueError:
            names = ", ".join(member.value for member in Precision)
            raise ArgumentError(f"precision: got {precision!r}; use an AMPConfig or one of {names}") from None
        vars(self).update(precision=mode, fast_accumulation=flag("fast_accumulation", fast_accumulation))
        vars(self).update(batch_invariant=flag("batch_invariant", batch_invariant))

    def compute_type(self, dtype: DTypeLike, capability: CapabilityLike = None) -> DType:
        """Returns the type in which products of such operands are formed; FP32 for TF32."""
        element = dtypes.dtype(dtype)
        resolved = resolve(self.precision, element, element, _parse_capability(capability))
        if self.precision in (Precision.FP32, Precision.TF32) and sum_type(element) is DType.FP32:
            return DType.FP32
        return element if element.is_complex else CONVERTED.get(resolved, element)

    def cublas_compute_type(self, dtype: DTypeLike, capability: CapabilityLike = None) -> ComputeType:
        """Returns the compute type that asks cuBLAS for this precision on such operands."""
        element = dtypes.dtype(dtype)
        resolved = resolve(self.precision, element, element, _parse_capability(capability))
        plain = COMPUTE_TYPES[sum_type(element)]
        return _FAST_COMPUTE_TYPES.get(resolved, plain) if element in (DType.FP32, DType.COMPLEX64) else plain

    def use_tensor_cores(self, capability: CapabilityLike = None) -> bool:
        """Whether float32 operands would be multiplied on tensor cores."""
        found = _parse_capability(capability)
        return self._on_float32(found) is not Precision.DEFAULT and found >= (7, 0)

    def use_reduced_precision(self, capability: CapabilityLike = None) -> bool:
        """Whether float32 operands would be converted to a dtype of 16 bits or fewer."""
        return self._on_float32(_parse_capability(capability)) not in (Precision.DEFAULT, Precision.TF32)

    def use_loss_scaling(self, capability: CapabilityLike = None) -> bool:
        """Whether gradients would pass through FP16, whose range is too short for them."""
        return self._on_float32(_parse_capability(capability)) is Precision.FP16

    def _on_float32(self, capability: Capability) -> Precision:
        if capability < LEAST_CAPABILITY.get(self.precision, (0, 0)):
            return Precision.DEFAULT
        return resolve(self.precision, DType.FP32, DType.FP32, capability)


PrecisionLike: TypeAlias = AMPConfig | Precision | str | None


def resolve(precision: Precision, a: DType, b: DType, capability: Capability) -> Precision:
    """Returns the precision that applies to operands of these dtypes, which is DEFAULT if it leaves them as
    they are.
    """
    if capability < (least := LEAST_CAPABILITY.get(precision, (0, 0))):
        raise UnsupportedError(
            f"precision: {precision.value} needs compute capability {least[0]}.{least[1]}, but this GPU has "
            f'{capability[0]}.{capability[1]}; use "auto", which takes what the GPU has'
        )
    if a.is_fp8:
        if precision in (Precision.FP16, Precision.BF16):
            return precision
        # BF16 holds every FP8 value exactly. No tensor core multiplies E5M2 by E5M2 for cuBLASLt.
        widen = precision in (Precision.FP32, Precision.TF32) or a is b is DType.FP8_E5M2
        return Precision.BF16 if widen else Precision.DEFAULT
    if precision is Precision.AUTO and DType.FP32 in (a, b):
        if 16 in (a.bits, b.bits):
            return Precision.FP16 if DType.FP16 in (a, b) else Precision.BF16
        return Precision.BF16 if capability >= (8, 0) else Precision.FP16 if capability >= (7, 0) else Precision.DEFAULT
    if precision not in CONVERTED:
        return Precision.DEFAULT
    if precision is Precision.TF32 and a is DType.COMPLEX64:
        return precision
    if sum_type(a) is not DType.FP32:
        kept = "are multiplied exactly" if a.is_integer else "stay double" if a is DType.FP64 else "keep their type"
        raise ArgumentError(
            f"precision: {precision.value} would downcast {a} operands, which {kept}; cast them, or leave precision out"
        )
    if precision is Precision.TF32:
        return precision if DType.FP32 in (a, b) else Precision.DEFAULT
    return Precision.DEFAULT if a is b is CONVERTED[precision] else precision
