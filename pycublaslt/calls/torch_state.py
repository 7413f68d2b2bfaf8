"""Our calls bypass torch's dispatcher. This tells torch what they write, and refuses where torch would record them."""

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


def _tracer(arrays: Iterable[object]) -> str | None:
    torch = sys.modules["torch"]
    keys, forward_ad = torch._C._TorchDispatchModeKey, torch.autograd.forward_ad
    if torch._C._is_tracing():
        return "torch.jit.trace"
    # Modes of the user's own, such as a counter of operations, only watch.
    modes = [torch._C._get_dispatch_mode(key) for key in (keys.PROXY, keys.FAKE, keys.FUNCTIONAL)]
    if any(modes) or torch._ops._len_torch_dispatch_stack_pre_dispatch():
        return "torch's tracer"
    # Under vmap alone, an array that can be read at all is the same for the whole batch.
    transforms = {level.key() for level in torch._C._functorch.get_interpreter_stack() or ()}
    if transforms - {torch._C._functorch.TransformType.Vmap}:
        return "a transform of torch.func"
    tensors = [array for array in arrays if isinstance(array, torch.Tensor)]
    if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        return "forward-mode differentiation"
    return None


def refuse_tracing(arrays: Iterable[object] = ()) -> None:
    if tracer := _tracer(arrays):
        raise UnsupportedError(f"{tracer} would not see this call, and would record a wrong result; {USE_THE_MODULE}")


def is_watched() -> bool:
    """Whether a tracer, a transform or a mode would notice a call that bypasses the dispatcher."""
    torch = sys.modules["torch"]
    return bool(
        torch._C._len_torch_dispatch_stack()
        or (torch._C._len_torch_function_stack() and torch._ops._len_torch_dispatch_stack_pre_dispatch())
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def guard_for(tensors: Sequence[Any]) -> Callable[..., bool]:
    """torch.compile's own guard. In one call it compares tensors with these: class, type, device, sizes, strides,
    `requires_grad`, and the dispatch keys, which show tracing and transforms but not modes. It holds none of them."""
    guards = sys.modules["torch"]._C._dynamo.guards
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def differentiation_probe(tensors: Sequence[Any]) -> Callable[[], bool]:
    """Tells what their guard does not: whether torch might now want a derivative of a call on such tensors."""
    torch = sys.modules["torch"]
    forward_ad, is_grad_enabled = torch.autograd.forward_ad, torch.is_grad_enabled
    requires_grad = any(tensor.requires_grad for tensor in tensors)
    return lambda: forward_ad._current_level >= 0 or (requires_grad and is_grad_enabled())


def as_they_are_now(tensors: tuple[Any, ...]) -> Callable[[], bool]:
    """A quick check that the tensors keep their memory and layout, and that no tracer has started. It may say no to
    harmless changes too, such as entering inference mode."""
    if is_watched():  # a further watcher would look the same
        return lambda: False
    guard, address_of = guard_for(tensors), sys.modules["torch"].Tensor.data_ptr
    addresses, dispatch_modes = [*map(address_of, tensors)], sys.modules["torch"]._C._len_torch_dispatch_stack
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
    """`refuse_tracing` and `mark_written` for the warm path. `written` are the roles of the tensors that change."""
    torch = sys.modules["torch"]
    # Cheap questions, of which one at least is true whenever `refuse_tracing` could raise. torch.jit.trace needs
    # none: it gives sizes as tensors, so no call under it is ever warm.
    dispatch_modes, function_modes = torch._C._len_torch_dispatch_stack, torch._C._len_torch_function_stack
    has_transforms = torch._C._are_functorch_transforms_active
    forward_ad, increment_version = torch.autograd.forward_ad, torch._C._increment_version

    def report(held: Mapping[str, object]) -> None:
        if dispatch_modes() or function_modes() or has_transforms() or forward_ad._current_level >= 0:
            refuse_tracing(held.values())
        for role in written:
            increment_version((held[role],))

    return report


def marker(written: Sequence[str]) -> Callable[[Mapping[str, object]], None] | None:
    """`mark_written` alone."""
    increment_version = sys.modules["torch"]._C._increment_version

    def mark(held: Mapping[str, object]) -> None:
        for role in written:
            increment_version((held[role],))

    return mark if written else None
