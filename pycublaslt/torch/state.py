"""A quantized weight as the plain tensors of a `state_dict` or a pickle."""

import zlib
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from ..calls.torch_private import disable_dispatch_modes
from ..checkpoints.formats.own import GUARD_SHAPE
from ..errors import CheckpointError, Error, OutOfMemoryError, UnsupportedError
from ..quant import plain
from ..quant.transfers import to_host
from ..quant.weight import QuantizedWeight
from ..runtime.devices import parse_device
from . import weight_bytes
from .watched import OnWrite, Watched


class StateError(CheckpointError, RuntimeError):
    """A `state_dict` does not fit. torch's own modules raise `RuntimeError` for that."""


def refusal(text: str, cause: Error | None = None) -> Error:
    return cause if isinstance(cause, OutOfMemoryError) else StateError(text)


def guard(dtype: torch.dtype | None) -> Tensor:
    """Returns the entry that a `state_dict` has under the name of a dense weight that is quantized.

    No weight has its shape, so a loader that does not know the codes raises, and cannot leave the weight random.
    """
    with disable_dispatch_modes(), torch.inference_mode(False):
        return Watched.of(torch.full(GUARD_SHAPE, torch.inf, dtype=dtype, device="cpu"), lambda _: None)


def watched(entry: Tensor, on_write: OnWrite) -> Tensor:
    with disable_dispatch_modes():
        return Watched.of(entry, on_write)


def is_guard(entry: object) -> bool:
    return getattr(entry, "shape", None) == GUARD_SHAPE


def plain_tensors(weight: QuantizedWeight) -> dict[str, Tensor]:
    """Returns a weight's codes, scales and other parts as CPU tensors."""
    with disable_dispatch_modes(), torch.inference_mode(False):
        return {
            name: torch.from_numpy(array.view(np.uint8)).view(getattr(torch, array.dtype.name))
            for name, array in plain.to_arrays(weight._settled()).items()
        }


def from_plain_tensors(tensors: Mapping[str, Tensor], device: torch.device) -> QuantizedWeight:
    arrays = {name: to_host(name, tensor) for name, tensor in tensors.items()}
    with weight_bytes.in_torch_memory():
        return plain.from_arrays(arrays, parse_device(device), "torch")


def checksum(tensors: Mapping[str, Tensor]) -> list[int]:
    return [zlib.crc32(to_host(name, tensor).view(np.uint8).data) for name, tensor in tensors.items()]


def check_unpickled(tensors: Mapping[str, Tensor], stored_checksum: list[int] | None) -> None:
    if stored_checksum and stored_checksum != checksum(tensors):
        raise UnsupportedError(
            "a quantized module's tensors were not read before the module, as happens in torch's legacy file "
            "format; save it without _use_new_zipfile_serialization=False, or save its state_dict"
        )
