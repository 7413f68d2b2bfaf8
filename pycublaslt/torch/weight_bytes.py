"""A quantized weight as one tensor of bytes, which is all that there is of it.

The packed sections come first. A trailer follows, with all else that depends on the values, so that whatever copies
the tensor copies the weight:

    float32  the global scale, or 0
    3 bytes  its `ScaleLimits`, and 1 of padding
    int64    a seal, which makes the tensor's 64-bit words add up to a digest of the format

The seal tells a copy from the result of arithmetic on the bytes, or from the bytes of another format.
Where a function takes a `count`, the tensor holds a stack of this many weights. Their global scales are not read.
"""

import contextlib
import copy
import functools
import hashlib
import struct
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ..calls.torch_private import disable_dispatch_modes
from ..errors import ArgumentError, UnsupportedError
from ..formats import Format, ScaleLimits
from ..quant.captures import NO_GUARANTEES, would_break
from ..quant.transfers import Buffer, weight_allocator
from ..quant.weight import QuantizedWeight, Stack
from ..runtime import cuda
from ..runtime.devices import Device, get_device, using
from .spec import format_to_json

_TRAILER = struct.Struct("<f3?xQ")
_ROOM_FOR_KERNELS = 256 << 20


def _allocate(device: Device, size: int) -> tuple[Tensor, int]:
    # Made in inference mode, a tensor would have no version counter, and could never pass a gradient on.
    with torch.inference_mode(False), cuda.translated():
        tensor = torch.empty(size + _TRAILER.size, dtype=torch.uint8, device=str(device))
    if tensor.is_cpu:
        return tensor.zero_(), tensor.data_ptr()
    with using(device):  # without a kernel, which a full GPU could not load
        stream = torch.cuda.current_stream(tensor.device)
        cuda.runtime().memsetAsync(tensor.data_ptr(), 0, tensor.numel(), stream.cuda_stream)
        stream.synchronize()  # it is filled on another stream
    return tensor, tensor.data_ptr()


def where_there_is_room(tensor: Tensor) -> Tensor:
    """Returns the tensor, or a copy on the CPU if its GPU is too full to load another of torch's kernels."""
    is_full = tensor.is_cuda and torch.cuda.mem_get_info(tensor.device)[0] < _ROOM_FOR_KERNELS
    return tensor.cpu() if is_full else tensor


@contextlib.contextmanager
def in_torch_memory() -> Iterator[None]:
    """Weights that are made meanwhile live in torch's allocator, with room for a trailer."""
    token = weight_allocator.set(_allocate)
    try:
        yield
    finally:
        weight_allocator.reset(token)


@functools.cache
def _digest(weight_format: Format) -> int:
    """Hashes a format apart from its scale limits. Exported programs hold seals, so the text must stay as it is."""
    fields = ", ".join(map(repr, format_to_json(weight_format)[:-1]))
    text = f"[{fields}, Ranges(fits_fp16=False, usual=False, even_rows=False)]"
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8])


def _sum_of_words(tensor: Tensor) -> int:
    """Sums a tensor's 64-bit words. On a GPU this waits for the tensor's writers."""
    with disable_dispatch_modes(), cuda.translated():
        return int(where_there_is_room(tensor).view(torch.int64).sum()) % 2**64


def empty(weight_format: Format, count: int, device: torch.device) -> Tensor:
    return torch.empty(_size_of(weight_format, count) + _TRAILER.size, dtype=torch.uint8, device=device)


def _size_of(weight_format: Format, count: int) -> int:
    return weight_format.stack_view("", count).memory.size if count else weight_format.nbytes


def seal(tensor: Tensor, weight_format: Format) -> None:
    """Declares that the bytes, as they now are, are a weight of this format."""
    word = _buffer_at(tensor, tensor.numel() - 8, 8)
    word.write(0, np.zeros(8, np.uint8))
    word.write(0, np.array([(_digest(weight_format) - _sum_of_words(tensor)) % 2**64], "<u8").view(np.uint8))


def _buffer_at(tensor: Tensor, start: int, size: int) -> Buffer:
    if tensor.is_cuda:  # the buffer is written on another stream
        torch.cuda.current_stream(tensor.device).synchronize()
    return Buffer.borrowed(get_device(tensor.get_device()), tensor.data_ptr() + start, size)


def as_tensor(weight: QuantizedWeight) -> Tensor:
    """Takes over the memory of a weight that was just made `in_torch_memory`."""
    buffer, trailer = weight._buffer, _TRAILER.pack(weight._global_scale or 0, *weight._format.ranges, 0)
    buffer.write(buffer.owner.numel() - _TRAILER.size, np.frombuffer(trailer, np.uint8))
    seal(buffer.owner, weight._format)
    return buffer.owner


def note_restored(tensors: Sequence[Tensor]) -> None:
    """Notes that weights which have been checked have the same bytes again, in new memory. Nothing waits for them."""
    for tensor in tensors:
        notes = vars(tensor.untyped_storage())
        notes.pop("pycublaslt_buffers", None)
        if known := notes.get("pycublaslt_weight"):
            (_, _, declared, count), weight = known
            (moved := copy.copy(weight))._buffer = _buffer_of(tensor, declared, count)
            notes["pycublaslt_weight"] = _key(tensor, declared, count), moved
    _part_from_writer(tensors[0])


def _part_from_writer(tensor: Tensor) -> None:
    """The kernels read a weight before the previous kernel has finished, so that one must not be its writer."""
    tensor.new_ones(1)


def _key(tensor: Tensor, weight_format: Format, count: int) -> tuple[object, ...]:
    try:
        return tensor.data_ptr(), tensor._version, weight_format, count
    except RuntimeError:  # made in inference mode
        return tensor.data_ptr(), None, weight_format, count


def as_weight(tensor: Tensor, weight_format: Format, count: int = 0) -> QuantizedWeight:
    """Returns the weight in a tensor, for one call during which the caller holds the tensor.

    On a GPU, the bytes are checked only after a write.
    """
    known = getattr(tensor.untyped_storage(), "pycublaslt_weight", None)
    if known and known[0] == _key(tensor, weight_format, count):
        return known[1]
    return checked_weight(tensor, weight_format, count)


def checked_weight(tensor: Tensor, weight_format: Format, count: int = 0) -> QuantizedWeight:
    """Returns the weight that the bytes hold, after checking their seal. On a GPU this waits for their writers."""
    buffer = _buffer_of(tensor, weight_format, count)

    def with_ranges(ranges: ScaleLimits, global_scale: float | None = None) -> QuantizedWeight:
        found = weight_format.with_ranges(ranges)
        if count:
            return Stack(found, buffer, [None] * count, "torch")
        return QuantizedWeight(found, buffer, global_scale, "torch")

    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        _part_from_writer(tensor)
        return with_ranges(NO_GUARANTEES)
    if _sum_of_words(tensor) != _digest(weight_format):
        raise ArgumentError(
            f"weight: these bytes are not a packed weight of {weight_format.policy}, since they were changed or have "
            "another format; restore the weight with load_state_dict"
        )
    trailer = Buffer.borrowed(buffer.device, buffer.address + buffer.size, _TRAILER.size).read()
    global_scale, *ranges, _ = _TRAILER.unpack(trailer.tobytes())
    weight = with_ranges(ScaleLimits(*ranges), global_scale or None)
    if tensor.is_cuda:
        vars(tensor.untyped_storage())["pycublaslt_weight"] = _key(tensor, weight_format, count), weight
    return weight


def _buffer_of(tensor: Tensor, weight_format: Format, count: int) -> Buffer:
    """Returns the buffer over a tensor's bytes.

    It is the same object for as long as the memory is, since graphs are recorded against it.
    """
    if not (tensor.is_cuda or tensor.is_cpu):
        raise ArgumentError(f"the quantized weight is on {tensor.device}; move it to the CPU or to an NVIDIA GPU")
    nbytes = _size_of(weight_format, count)
    address, size = tensor.data_ptr(), nbytes + _TRAILER.size
    if not address or (tensor.shape, tensor.dtype, tensor.stride(), address % 16) != ((size,), torch.uint8, (1,), 0):
        raise ArgumentError(
            f"weight is {tensor.dtype} {tuple(tensor.shape)}; a packed weight of this format is {size} "
            "contiguous and aligned bytes, so pass the module's own"
        )
    buffers = vars(tensor.untyped_storage()).setdefault("pycublaslt_buffers", {})
    device = get_device(tensor.get_device())
    return buffers.setdefault((address, size), Buffer.borrowed(device, address, nbytes))


def check_no_graph_breaks(
    tensor: Tensor, weight_format: Format | None, ranges: ScaleLimits | None, count: int = 0
) -> None:
    """Raises if a live CUDA graph would go wrong once a weight has scales with these `ranges`.

    None means that the weight is replaced.
    """
    if tensor.is_cuda and would_break(
        _buffer_of(tensor, weight_format, count) if weight_format else tensor.untyped_storage(), ranges
    ):
        change = "is of another format" if ranges is None else "has scales outside the range of the graph's kernels"
        raise UnsupportedError(
            f"a CUDA graph reads this weight, and the new one {change}; delete the graph "
            "(for torch.compile, torch.compiler.reset()), load, and capture again"
        )


def overwrite(tensor: Tensor, weight: QuantizedWeight, count: int = 0) -> None:
    """Overwrites the bytes with a weight of the same format that was just made `in_torch_memory`.

    Captured graphs then see it.
    """
    with torch.inference_mode(tensor.is_inference()):
        tensor.copy_(as_tensor(weight))
    checked_weight(tensor, weight._format, count)
