"""A quantized weight as the arrays of a saved checkpoint or a `state_dict`. docs/checkpoints.md has the format."""

from collections.abc import Mapping

import numpy as np

from ..errors import ArgumentError
from ..policies import CODES, QuantPolicy
from ..runtime.devices import Device
from ..steps.host import Values
from ..views import ceil_div
from .fields import Fields
from .host_codes import HostCodes
from .packing import Parameters
from .weight import QuantizedWeight

VERSION = 1
REQUIRED = ("format", "codes", "scales")
NAMES = (*REQUIRED, "zero_points", "column_order", "global_scale")


def to_arrays(weight: QuantizedWeight) -> dict[str, Values]:
    policy = weight.policy
    codes, (scales, zero_points, column_order, global_scale) = weight._on_host(8 // policy._code.bits)
    header = [VERSION, list(CODES).index(policy.code), policy.group_size or 0, policy.zero_points, *weight.shape]
    header += [column_order is not None, global_scale is not None]
    factor = None if global_scale is None else np.array([global_scale], np.float32)
    arrays = zip(NAMES, (np.array(header, np.int32), codes, scales, zero_points, column_order, factor))
    return {name: np.array(array, order="C") for name, array in arrays if array is not None}


def from_arrays(arrays: Mapping[str, Values], device: Device, kind: str = "foreign") -> QuantizedWeight:
    return QuantizedWeight._from_host(codes_in(arrays), device, kind)


def codes_in(arrays: Mapping[str, Values]) -> HostCodes:
    if missing := [name for name in REQUIRED if name not in arrays]:
        raise ArgumentError(f"{missing[0]} is missing")
    header = arrays["format"].ravel().tolist() if arrays["format"].dtype == np.int32 else []
    if header[:1] > [VERSION]:
        raise ArgumentError(f"its format is version {header[0]}, and this release reads {VERSION}; upgrade pycublaslt")
    if len(header) != 8 or header[0] != VERSION or not 0 <= header[1] < len(CODES):
        raise ArgumentError(f"format is {arrays['format']}, which describes no weight")
    _, code, group_size, zero_points, n, k, *present = header
    for name, expected in zip(NAMES[-2:], present):
        if (name in arrays) != bool(expected):
            raise ArgumentError(f"{name} is {'missing' if expected else 'present'}, against what format says")
    policy, codes = QuantPolicy(list(CODES)[code], group_size or None, bool(zero_points)), arrays["codes"]
    fields = Fields(policy._code.bits)
    if codes.shape != (shape := (n, ceil_div(k * fields.bits, 8))) or codes.dtype != np.uint8:
        raise ArgumentError(f"codes is {codes.dtype} {codes.shape}; for {policy} it must be uint8 {shape}")
    parameters = Parameters(arrays["scales"], *map(arrays.get, NAMES[3:]))  # type: ignore[arg-type]
    return HostCodes.checked(policy, (n, k), codes, fields, parameters)
