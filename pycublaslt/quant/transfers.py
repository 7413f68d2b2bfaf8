"""Work on a weight that the CPU waits for: running a kernel at once, and moving bytes either way."""

import copy as copying
import sys
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

import numpy as np

from ..calls import torch_state
from ..calls.call import Call
from ..calls.frameworks import framework_of
from ..calls.operands import Array, Operand, common_device, describe, read, refuse_specs
from ..dtypes import DType
from ..errors import ArgumentTypeError, UnsupportedError
from ..functions.casts import elementwise
from ..runtime import cuda
from ..runtime.devices import Device, using
from ..runtime.memory import DeviceMemory, own_stream
from ..runtime.programs import Program
from ..steps.host import Values
from ..views import View

OWN = "buffer"  # the slot of a buffer in the programs that it runs

# While set, it provides the memory of new weights. It takes their device and size, and returns an owner and an address.
weight_allocator: ContextVar[Callable[[Device, int], tuple[Any, int]] | None] = ContextVar("allocator", default=None)


class Buffer:
    """Bytes on the CPU or a GPU. Copies use a stream of their own, and are complete when they return."""

    def __init__(self, device: Device, size: int, purpose: str, lasting: bool = False) -> None:
        self.device, self.size = device, size
        self.owner: Any
        if lasting and (allocate := weight_allocator.get()):
            self.owner, self.address = allocate(device, size)
        elif device.is_host:
            self.owner = np.zeros(size, np.uint8)
            self.address = self.owner.ctypes.data
        else:
            self.owner = DeviceMemory(device, size, purpose, pooled=lasting)  # passing ones would leave holes in a pool
            self.address = self.owner.address

    @classmethod
    def borrowed(cls, device: Device, address: int, size: int) -> "Buffer":
        """Returns a read-only buffer over memory that the caller keeps alive."""
        buffer = object.__new__(cls)
        buffer.device, buffer.address, buffer.size, buffer.owner = device, address, size, None
        return buffer

    def part(self, start: int, size: int) -> "Buffer":
        """Returns a buffer over some of the bytes, which keeps all of them alive."""
        part = self.borrowed(self.device, self.address + start, size)
        part.owner = self.owner[start : start + size] if isinstance(self.owner, np.ndarray) else self
        return part

    def write(self, offset: int, values: Values) -> None:
        is_window = values.ndim == 2 and values[:1].flags.c_contiguous and values.strides[0] > values[:1].nbytes > 0
        if is_window and not self.device.is_host:  # some columns of a matrix, which the driver gathers as it copies
            with using(self.device):
                runtime, stream, width = cuda.runtime(), own_stream(self.device), values[0].nbytes
                ends = self.address + offset, width, values.ctypes.data, values.strides[0]
                runtime.memcpy2DAsync(*ends, width, len(values), runtime.memcpyHostToDevice, stream)
                runtime.streamSynchronize(stream)
        else:
            content = np.ascontiguousarray(values)
            copy(self.device, self.address + offset, content.ctypes.data, content.nbytes)

    def read(self, view: View | None = None) -> Values:
        """Returns a dense array in it, or all its bytes."""
        view = view or View.dense("", DType.UINT8, (self.size,))
        if isinstance(self.owner, np.ndarray):
            return self.owner[slice(*view.extent)].view(view.dtype.numpy).reshape(view.shape)
        content = np.empty(view.shape, view.dtype.numpy)
        copy(self.device, content.ctypes.data, self.address + view.offset, content.nbytes)
        return content

    def fetch(self, view: View) -> Values:
        """Returns an array in a CPU buffer, without a copy."""
        return view.at(self.address)

    def run(self, program: Program, buffers: Mapping[str, "Buffer"]) -> None:
        """Runs a program on a GPU, and waits for it. `buffers` are its other slots."""
        pointers = {slot: buffer.address for slot, buffer in {OWN: self, **buffers}.items()}
        with using(self.device):
            program.load(self.device)(pointers, own_stream(self.device), 1.0, 0.0)
            cuda.runtime().streamSynchronize(own_stream(self.device))


def copy(device: Device, target: int, source: int, size: int) -> None:
    """Copies bytes, and waits for that. `device` is the GPU that either address is on, or else the CPU."""
    if device.is_host:
        view = View.dense("", DType.UINT8, (size,))
        view.at(target)[:] = view.at(source)
    elif size:
        with using(device):
            runtime, stream = cuda.runtime(), own_stream(device)
            runtime.memcpyAsync(target, source, size, runtime.memcpyDefault, stream)
            runtime.streamSynchronize(stream)


def copy_buffer(target: Buffer, source: Buffer) -> None:
    if target.device.is_host or source.device.is_host or target.device == source.device:
        copy(source.device if target.device.is_host else target.device, target.address, source.address, source.size)
        return
    with using(target.device):  # between GPUs without peer access, a plain copy fails on pool memory
        runtime, stream = cuda.runtime(), own_stream(target.device)
        ends = target.address, target.device.ordinal, source.address, source.device.ordinal
        runtime.memcpyPeerAsync(*ends, source.size, stream)
        runtime.streamSynchronize(stream)


class Source:
    """Wraps one of the caller's arrays, with its device and stream."""

    def __init__(self, name: str, array: Array) -> None:
        if array is None:
            raise ArgumentTypeError(f"{name}: got None; pass an array")
        self._held, self._pointers, signature = read([name], [array])
        self._operands: dict[str, Operand] = describe(signature)
        self.kind = self._operands[name].kind
        if self.kind == "quantized":
            raise ArgumentTypeError(f"{name} is quantized already; pass a dense array, such as its dequantize()")
        self.view = self._operands[name].array
        self.device = common_device(self._operands)
        self.index: tuple[int, ...] = ()  # in the caller's array

    def matrix(self, index: int) -> "Source":
        """Returns one matrix of a 3-D array."""
        twin, view = copying.copy(self), self.view.narrow(0, index, 1)
        twin.view, twin.index = view._replace(shape=view.shape[1:], strides=view.strides[1:]), (index,)
        return twin

    def run(self, program: Program, buffers: Mapping[str, Buffer]) -> None:
        """Runs a program after the array's writers, and waits for it. `buffers` are its other slots."""
        with using(self.device):
            call = Call(program, self.device, self._operands, [])
            if not self.device.is_host and call.is_capturing(call.current_stream()):
                raise UnsupportedError(
                    "a quantized weight cannot be made while a graph is being captured; make it before"
                )
            call.run(dict(self._held), self._pointers | {slot: buffer.address for slot, buffer in buffers.items()})
            if not self.device.is_host:
                cuda.runtime().streamSynchronize(call.current_stream())

    def fetch(self, part: View | None = None) -> Values:
        """Returns a copy on the CPU."""
        part = part or self.view
        if self.device.is_host:
            refuse_specs(self._operands)
            return part.at(self._pointers[part.slot]).copy()
        dense = View.dense("copy", part.dtype, part.shape)
        buffer = Buffer(self.device, dense.extent[1], "a copy")
        self.run(elementwise({"source": part, "out": dense}).program(self.device), {"copy": buffer})
        return buffer.read(dense)


def to_framework(values: Values, kind: str, device: Device) -> Any:
    """Returns a copy of a CPU array of any dtype, as an array of a framework."""
    if kind == "torch":
        torch_state.refuse_tracing()
    content, framework = np.ascontiguousarray(values), framework_of(kind, device.ordinal)
    with using(device):
        array, address = framework.allocator((content.nbytes,), DType.UINT8, device.ordinal)()
        if not device.is_host:  # its pool may have lent this memory to work that is still running
            cuda.runtime().streamSynchronize(framework.stream_getter(device.ordinal)())
    copy(device, address, content.ctypes.data, content.nbytes)
    element = getattr(sys.modules["torch"], content.dtype.name) if kind == "torch" else content.dtype
    return array.view(element).reshape(values.shape)


def _is_from(module: str, name: str, array: Array) -> bool:
    return isinstance(array, getattr(sys.modules.get(module), name, ()))


def _torch_to_host(name: str, tensor: Array) -> Values:
    try:
        tensor = tensor.detach().cpu().resolve_neg().resolve_conj()
        # A single element counts as contiguous whatever its stride, but its bytes can be viewed only with 1.
        flat = tensor.contiguous().as_strided((tensor.numel(),), (1,))
        octets = flat.view(sys.modules["torch"].uint8).numpy()
        return octets.view(str(tensor.dtype).removeprefix("torch.")).reshape(tuple(tensor.shape))
    except (RuntimeError, TypeError, ValueError) as error:
        if (ours := cuda.translate(error)) is not error:
            raise ours from None
        raise ArgumentTypeError(f"{name} is not a plain tensor with values of its own ({error}); make it one") from None


def to_host(name: str, array: Array) -> Values:
    """Returns an array on the CPU. Unlike an operand, a NumPy, CuPy or torch array may have any dtype here."""
    if isinstance(array, np.ndarray):
        return array
    if _is_from("torch", "Tensor", array):
        return _torch_to_host(name, array)
    if _is_from("cupy", "ndarray", array) and array.dtype.kind in "biu":
        return array.get()
    return Source(name, array).fetch()
