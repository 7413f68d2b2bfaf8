"""The checks of microscaled factors: MXFP8, MXFP4 and NVFP4, whose 8-bit scales each serve 32 or 16 values along K.

In a problem, FP4 values that come in pairs have the dtype FP4, and half of K as their length.
"""

from collections.abc import Mapping

from ..arguments import check_type
from ..dtypes import FP8_TYPES, MICRO_BLOCKS, DType
from ..errors import ArgumentTypeError, UnsupportedError
from ..formats import AnyView
from ..precision import Precision
from ..runtime.devices import Device
from ..views import View

_SCALE_OF = {"a": "a_scale", "b": "b_scale"}
_FP4_TYPES = (DType.FP4_E2M1, DType.UINT8)


def is_microscaled(views: Mapping[str, AnyView]) -> bool:
    return any(role in views and views[role].dtype in MICRO_BLOCKS for role in _SCALE_OF.values())


def check_types(views: Mapping[str, AnyView]) -> None:
    for factor, role in _SCALE_OF.items():
        if role not in views or views[role].dtype not in MICRO_BLOCKS:
            raise ArgumentTypeError(
                f"{role} is {views[role].dtype if role in views else 'missing'}, but the other factor is microscaled; "
                "pass both as quantize_blocks gives them, or both scales in fp32"
            )
        allowed = _FP4_TYPES + FP8_TYPES * (views[role].dtype is DType.E8M0)
        dtype = views[factor].dtype if isinstance(views[factor], View) else None
        if dtype is None:
            raise ArgumentTypeError(f"{role} is {views[role].dtype}; beside a quantized weight, it must be fp32")
        check_type(f"with {views[role].dtype} in {role}, {factor}", dtype, allowed)


def paired_roles(views: Mapping[str, AnyView]) -> list[str]:
    return [role for role in _SCALE_OF if views[role].dtype is DType.UINT8 and views[role].shape]


def with_k(view: View, role: str, factor: float) -> View:
    """Returns a factor of FP4 pairs with its length along K multiplied, which turns bytes into values or back."""
    shape, axis = list(view.shape), -1 if role == "a" or len(view.shape) == 1 else -2
    shape[axis] = int(shape[axis] * factor)
    return view._replace(dtype=DType.FP4_E2M1, shape=tuple(shape))


def widening_precision(asked: Precision, device: Device) -> Precision:
    """Returns the precision to which the scaled values are widened. BF16 holds them exactly."""
    if asked in (Precision.FP16, Precision.FP8):
        raise UnsupportedError(f"precision: {asked.value} cannot hold microscaled values; leave it out")
    return Precision.BF16 if device.is_host or device.architecture.has_mma else Precision.FP32
