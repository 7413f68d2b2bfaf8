"""The buffer in which a module shows the bytes of its quantized weights, and which checks every write to them.

The choice of a kernel depends on the range of a weight's scales, so new bytes cannot go unnoticed. A module's own calls
read the plain tensor underneath, and so pay nothing for the check.
"""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..calls.torch_private import disable_subclasses, is_alias_of, tree_leaves, tree_map
from ..errors import Error, UnsupportedError
from ..formats import Format
from . import weight_bytes
from .watched import Watched, holds_tensors


class Holding(NamedTuple):
    """Describes the bytes of a `PackedBuffer`."""

    format: Format
    count: int = 0  # type: ignore[assignment]  # of the weights in a stack
    is_joint: bool = False  # they are several layers' weights


class PackedBuffer(Watched):
    """A module's buffer, or a view of one. A write that cannot take effect everywhere is undone, and raises."""

    unguarded: Tensor  # a plain tensor with the same memory and version counter
    _holding: Holding  # only the buffer itself has this
    _viewed: "PackedBuffer | None"

    @classmethod
    def around(cls, tensor: Tensor, viewed: "PackedBuffer | None") -> "PackedBuffer":
        with torch.inference_mode(tensor.is_inference()):
            buffer = Tensor._make_subclass(cls, tensor)
        buffer.unguarded, buffer._viewed = tensor, viewed
        return buffer

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, cls)]
        args, kwargs = tree_map(unguarded, (args, kwargs or {}))
        with disable_subclasses():
            if torch.compiler.is_compiling():
                return func(*args, **kwargs)
            buffers = [each if each._viewed is None else each._viewed for each in given]
            written = {id(each): each for each in buffers}.values() if _may_write(func, kwargs) else ()
            backups = [(each, each.unguarded.data, each.unguarded.clone()) for each in written]
            result = func(*args, **kwargs)
            if backups:
                if hasattr(result, "wait"):  # an asynchronous collective
                    result.wait()
                _keep_or_undo(backups)
            return (
                tree_map(lambda item: _guarded_if_view(item, given, buffers), result)
                if holds_tensors(result)
                else result
            )


def _may_write(func: Any, kwargs: dict[str, Any]) -> bool:
    name, module = getattr(func, "__name__", "").partition(".")[0], getattr(func, "__module__", None) or ""
    return (name.endswith("_") and name != "__get__") or "out" in kwargs or module.startswith("torch.distributed")


def _guarded_if_view(item: Any, given: list[PackedBuffer], buffers: list[PackedBuffer]) -> Any:
    for each, buffer in zip(given, buffers) if type(item) is Tensor else ():
        if is_alias_of(item, each.unguarded):
            return each if item is each.unguarded else PackedBuffer.around(item, buffer)
    return item


def _keep_or_undo(backups: list[tuple[PackedBuffer, Tensor, Tensor]]) -> None:
    """Takes each buffer with its memory and a copy of its bytes from before the write."""
    try:
        for buffer, _, before in backups:
            _check_write(buffer.unguarded, before, buffer._holding)
    except Error:
        for buffer, memory, before in backups:
            with torch.inference_mode(memory.is_inference()):
                buffer.unguarded.data = memory.copy_(before)
            torch.autograd.graph.increment_version(buffer.unguarded)
        raise
    finally:
        for buffer, _, _ in backups:  # which may have been given other memory, as by `.data =`
            buffer.data = buffer.unguarded


def _check_write(tensor: Tensor, before: Tensor, holding: Holding) -> None:
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        raise UnsupportedError(
            "a CUDA graph cannot write to a quantized weight; use load_state_dict between its replays"
        )
    if not torch.equal(tensor, before.to(tensor.device)):
        if holding.is_joint or (holding.count and holding.format.has_global_scale):
            others = "the layers that fuse has joined to it" if holding.is_joint else "its experts' global scales"
            raise UnsupportedError(f"this buffer cannot be changed apart from {others}; use load_state_dict")
        torch.autograd.graph.increment_version(tensor)  # which a write through `.data` has not moved
        ranges = weight_bytes.checked_weight(tensor, holding.format, holding.count)._format.ranges
        weight_bytes.check_no_graph_breaks(tensor, holding.format, ranges, holding.count)


# By a plain tensor's id, the last module to take it. torch cannot swap a tensor that has a weak reference itself.
_holders: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


def hold(module: nn.Module, name: str, tensor: Tensor, holding: Holding) -> None:
    """Makes these bytes a module's buffer, which is one object for all the modules that hold them."""
    tensor = unguarded(tensor)
    others = _holders.get(id(tensor), module)._buffers.values()
    known = [
        each for each in others if type(each) is PackedBuffer and each.unguarded is tensor and each._viewed is None
    ]
    buffer = known[0] if known else PackedBuffer.around(tensor, None)
    buffer._holding, _holders[id(tensor)] = holding, module
    module._buffers[name] = buffer
    module._non_persistent_buffers_set.add(name)


def unguarded(buffer: Tensor) -> Tensor:
    """Returns the plain tensor of a module's buffer, for which a tracer or a functional call may have put another."""
    return buffer.unguarded if type(buffer) is PackedBuffer else buffer


def move(buffer: Tensor, device: torch.device) -> None:
    """Moves a module's buffer in place, so that modules which share it still do."""
    with torch.inference_mode(False), disable_subclasses():
        buffer.data = unguarded(buffer).data = unguarded(buffer).to(device)
