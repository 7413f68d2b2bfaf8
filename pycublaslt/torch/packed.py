"""A quantized weight as operators see it: a tensor of its packed bytes, and plain data for its format."""

import weakref
from typing import Any

import numpy as np
import torch

from .. import dtypes
from ..errors import ArgumentError
from ..policies import Format, QuantPolicy, Ranges
from ..quant.transfers import Buffer
from ..quant.weight import QuantizedWeight
from ..runtime.devices import get_device

_lent: weakref.WeakValueDictionary[int, QuantizedWeight] = weakref.WeakValueDictionary()  # by address


class _Loan:
    """Keeps a weight alive for the tensor that shares its memory."""

    def __init__(self, weight: QuantizedWeight) -> None:
        self.weight, buffer = weight, weight._buffer
        interface = {"version": 3, "data": (buffer.address, False), "shape": (buffer.size,), "typestr": "|u1"}
        setattr(self, "__array_interface__" if buffer.device.is_host else "__cuda_array_interface__", interface)


def as_tensor(weight: QuantizedWeight) -> torch.Tensor:
    _lent[weight._buffer.address], loan = weight, _Loan(weight)
    with torch.inference_mode(False):  # or a module made in that mode could never pass a gradient on
        return torch.as_tensor(np.asarray(loan) if weight.device == "cpu" else loan, device=weight.device)


def as_weight(tensor: torch.Tensor, layout: Format) -> QuantizedWeight:
    """For one call, during which the caller holds the tensor."""
    address = tensor.data_ptr()
    if (weight := _lent.get(address)) is not None and weight._layout is layout:
        return weight
    # A copy, such as torch's own tools make.
    if (tensor.dtype, tensor.shape, tensor.stride(), address % 16) != (torch.uint8, (layout.nbytes,), (1,), 0):
        raise ArgumentError(
            f"weight is {tensor.dtype} {tuple(tensor.shape)}; a packed weight of this format is {layout.nbytes} "
            "contiguous and aligned bytes, so pass the module's own"
        )
    if tensor.is_cuda:  # our kernels read a weight before the kernel ahead has finished, so that must not be its writer
        tensor.new_ones(1)
    return QuantizedWeight(
        layout, Buffer.borrowed(get_device(tensor.get_device()), address, layout.nbytes), None, "torch"
    )


def format_to_json(layout: Format) -> list[Any]:
    traits = layout.has_global_scale, layout.reordered, layout.ranges
    return [list(vars(layout.policy).values()), layout.n, layout.k, str(layout.scale_type), *traits]


def format_from_json(data: list[Any]) -> Format:
    policy, n, k, scale_type, has_global_scale, reordered, ranges = data
    return Format.of(QuantPolicy(*policy), n, k, dtypes.dtype(scale_type), has_global_scale, reordered, Ranges(*ranges))
