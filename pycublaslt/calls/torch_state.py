"""pycublaslt's calls bypass torch's dispatcher. This tells torch what they write, and refuses where torch would record
them.
"""

import functools
import importlib
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from ..errors import UnsupportedError

Function = TypeVar("Function", bound=Callable[..., Any])

USE_THE_MODULE = "use pycublaslt.torch.Linear, whose operators torch can see"


def hidden_from_compiler(function: Function) -> Function:
    """Marks a function as `torch.compiler.disable` does, without importing torch: a graph breaks around it."""
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=USE_THE_MODULE)
    return function


@functools.cache
def private() -> Any:
    """Returns the module `torch_private`, which imports torch."""
    return importlib.import_module(".torch_private", __package__)


def _tracer(arrays: Iterable[object]) -> str | None:
    if tracer := private().active_tracer():
        return tracer
    torch = sys.modules["torch"]
    tensors = [array for array in arrays if isinstance(array, torch.Tensor)]
    if any(torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        return "forward-mode differentiation"
    return None


def refuse_tracing(arrays: Iterable[object] = ()) -> None:
    if tracer := _tracer(arrays):
        raise UnsupportedError(f"{tracer} would not see this call, and would record a wrong result; {USE_THE_MODULE}")


def differentiation_probe(tensors: Sequence[Any]) -> Callable[[], bool]:
    """Tells what their guard does not: whether torch might now want a derivative of a call on such tensors."""
    in_forward_ad, is_grad_enabled = private().in_forward_ad, sys.modules["torch"].is_grad_enabled
    requires_grad = any(tensor.requires_grad for tensor in tensors)
    return lambda: in_forward_ad() or (requires_grad and is_grad_enabled())


def as_they_are_now(tensors: tuple[Any, ...]) -> Callable[[], bool]:
    """Returns a quick check that the tensors keep their memory and layout, and that no tracer has started.

    It may say no to harmless changes too, such as entering inference mode.
    """
    if private().is_watched():  # a further watcher would look the same
        return lambda: False
    guard, address_of = private().guard_for(tensors), sys.modules["torch"].Tensor.data_ptr
    addresses, dispatch_modes = [*map(address_of, tensors)], private().dispatch_mode_count
    return lambda: guard(*tensors) and [*map(address_of, tensors)] == addresses and not dispatch_modes()


def mark_written(array: object) -> None:
    """Moves a tensor's version counter, so that a backward pass that saved its old values raises."""
    torch = sys.modules.get("torch")
    if torch and isinstance(array, torch.Tensor):
        torch.autograd.graph.increment_version(array)


def version_of(array: object) -> int | None:
    """Returns torch's count of the writes to an array, or None for an inference tensor or another library's array."""
    try:
        return getattr(array, "_version", None)
    except RuntimeError:
        return None


def reporter(written: Sequence[str]) -> Callable[[Mapping[str, object]], None]:
    """Returns a quick form of `refuse_tracing` and `mark_written`.

    `written` has the roles of the tensors that change.
    """
    # Cheap questions, of which one at least is true whenever `refuse_tracing` could raise. torch.jit.trace needs
    # none: it gives sizes as tensors, so no call under it is ever warm.
    dispatch_modes, function_modes = private().dispatch_mode_count, private().function_mode_count
    has_transforms = private().has_transforms
    in_forward_ad, increment_version = private().in_forward_ad, private().increment_versions

    def report(held: Mapping[str, object]) -> None:
        if dispatch_modes() or function_modes() or has_transforms() or in_forward_ad():
            refuse_tracing(held.values())
        for role in written:
            increment_version((held[role],))

    return report


def marker(written: Sequence[str]) -> Callable[[Mapping[str, object]], None] | None:
    """Returns a quick form of `mark_written` for these roles, or None if there are none."""
    increment_version = private().increment_versions

    def mark(held: Mapping[str, object]) -> None:
        for role in written:
            increment_version((held[role],))

    return mark if written else None
