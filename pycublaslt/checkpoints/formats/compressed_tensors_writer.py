"""A quantized weight as compressed-tensors stores it, with the same values."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...dtypes import DType
from ...errors import UnsupportedError
from ...policies import QuantPolicy
from ...quant.packing import Parameters
from ...quant.weight import QuantizedWeight
from ...steps.host import Values

BLOCK = 128  # the rows and the columns that share an FP8 scale, in the only blocks that vLLM takes
_E4M3, _BF16 = DType.FP8_E4M3.numpy, DType.BF16.numpy


class Written(NamedTuple):
    tensors: dict[str, Values]  # by the last part of their names
    format: str
    scheme: dict[str, Any]  # the "weights" of its group in the config
    activations: dict[str, Any] | None = None  # and the "input_activations"


def _words(codes: Values, bits: int) -> Values:
    """Packs each row into int32 words, with the first code in the lowest bits and zeros as padding."""
    padded = np.pad(codes, ((0, 0), (0, -codes.shape[1] % (32 // bits))))
    octets = padded if bits == 8 else padded[:, 0::2] | padded[:, 1::2] << 4
    return np.ascontiguousarray(octets).view("<i4")


def _exponents(parameters: Parameters) -> Values | None:
    """Returns the scales as E8M0 exponents, if they are all powers of two in its range."""
    fractions, exponents = np.frexp(parameters.scales.astype(np.float64) * _global_scale(parameters))
    fits = (fractions == 0.5).all() and (abs(exponents - 1) <= 127).all()
    return (exponents + 126).astype(np.uint8) if fits else None


def _fp8(codes: Values, scales: Values, parameters: Parameters, scheme: dict[str, Any]) -> Written:
    tensors, group_size = {"weight": codes.view(_E4M3)}, scheme["group_size"]
    if group_size is None:
        return Written(tensors | {"weight_scale": scales}, "naive-quantized", scheme)
    if group_size == BLOCK and np.array_equal(scales, scales[::BLOCK].repeat(BLOCK, 0)[: len(scales)]):
        scheme = scheme | {"strategy": "block", "group_size": None, "block_structure": [BLOCK, BLOCK]}
        return Written(tensors | {"weight_scale": np.ascontiguousarray(scales[::BLOCK])}, "naive-quantized", scheme)
    if group_size == 32 and (exponents := _exponents(parameters)) is not None:
        scheme = scheme | {"scale_dtype": "torch.uint8"}
        return Written(tensors | {"weight_scale": exponents}, "mxfp8-quantized", scheme)
    raise UnsupportedError(
        "vLLM takes FP8 only with a scale for each row, for each block of 128 x 128, or as MXFP8 (groups of 32, powers "
        "of two); use PerChannelFp8"
    )


def _fp4(codes: Values, parameters: Parameters, group_size: int | None, scheme: dict[str, Any]) -> Written:
    tensors, scales = {"weight_packed": _words(codes, 4).view(np.uint8)}, parameters.scales.astype(np.float32)
    if group_size == 16 and np.array_equal(scales.astype(_E4M3).astype(np.float32), scales):
        divisor = np.array([1 / _global_scale(parameters)], np.float32)
        tensors |= {"weight_scale": scales.astype(_E4M3), "weight_global_scale": divisor}
        scheme = scheme | {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
        return Written(tensors, "nvfp4-pack-quantized", scheme)
    if group_size == 32 and (exponents := _exponents(parameters)) is not None:
        tensors["weight_scale"] = exponents
        return Written(tensors, "mxfp4-pack-quantized", scheme | {"scale_dtype": "torch.uint8"})
    raise UnsupportedError(
        "it holds FP4 only as NVFP4 (groups of 16, E4M3 scales) or MXFP4 (groups of 32, powers of two); use INT4"
    )


def with_one_global_scale(weights: Sequence[Written]) -> list[Written] | None:
    """Returns NVFP4 weights with the same values and one global scale, or None if E4M3 scales cannot hold them."""
    divisors = [each.tensors["weight_global_scale"] for each in weights]
    for divisor in divisors:
        exact = [
            each.tensors["weight_scale"].astype(np.float64) * (divisor.astype(np.float64) / own)
            for each, own in zip(weights, divisors)
        ]
        if all(np.array_equal(scales.astype(_E4M3).astype(np.float64), scales) for scales in exact):
            changes = ({"weight_scale": scales.astype(_E4M3), "weight_global_scale": divisor} for scales in exact)
            return [each._replace(tensors=each.tensors | change) for each, change in zip(weights, changes)]
    return None


def with_fp8_activations(weight: Written) -> Written:
    """Asks for dynamic FP8 activations beside FP8 weights with a scale for each row or block. Others stay the same."""
    if weight.format != "naive-quantized":
        return weight
    by = {"strategy": "group", "group_size": BLOCK} if weight.scheme["strategy"] == "block" else {"strategy": "token"}
    activations = {"type": "float", "num_bits": 8, "symmetric": True, "dynamic": True, **by}
    return weight._replace(format="float-quantized", activations=activations)


def _global_scale(parameters: Parameters) -> float:
    return 1 if parameters.global_scale is None else parameters.global_scale


def _scheme(policy: QuantPolicy) -> dict[str, Any]:
    return {
        "type": "int" if policy.code.startswith("int") else "float",
        "num_bits": policy._code.bits,
        "symmetric": not policy.zero_points,
        "strategy": "group" if policy.group_size else "channel",
        "group_size": policy.group_size,
    }


def written(weight: QuantizedWeight) -> Written:
    """Raises `UnsupportedError` with the reason if the format cannot hold exactly these values."""
    policy, (codes, parameters) = weight.policy, weight._on_host()
    if policy._code.table:
        raise UnsupportedError(f"it has no {policy.code} codes")
    if parameters.column_order is not None:
        raise UnsupportedError("it no longer has act-order, which this weight needs")
    may_be_blocks = (policy.code, policy.group_size) == ("fp8_e4m3", BLOCK)  # which may be partial
    if policy.group_size and weight.shape[1] % policy.group_size and not may_be_blocks:
        raise UnsupportedError(
            f"it has no partial groups, and {policy.group_size} does not divide K = {weight.shape[1]}; "
            "use a group size that does"
        )
    if policy.code == "fp4_e2m1" and parameters.global_scale != 0:
        return _fp4(codes, parameters, policy.group_size, _scheme(policy))
    if _global_scale(parameters) != 1:
        raise UnsupportedError("it has a global scale only for FP4, and none of 0")
    scales = parameters.scales.astype(_BF16) if parameters.scales.dtype == _E4M3 else parameters.scales
    if policy.code == "fp8_e4m3":
        return _fp8(codes, scales, parameters, _scheme(policy))
    bits = policy._code.bits
    tensors = {"weight_packed": _words(codes, bits), "weight_scale": scales, "weight_shape": np.array(codes.shape)}
    if parameters.zero_points is not None:
        tensors["weight_zero_point"] = _words(parameters.zero_points.T, bits).T
    return Written(tensors, "pack-quantized", _scheme(policy))
