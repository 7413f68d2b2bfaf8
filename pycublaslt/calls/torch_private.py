"""Every private name of torch that pycublaslt uses, with the reason. Check this file against each new torch release.

The core runs without torch, so it imports this module only through `torch_state.private`, once it has met a tensor.
"""

import itertools
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_modules
from torch.utils import _python_dispatch, _pytree

_C: Any = torch._C

# torch has no public way to ask whether something is watching or transforming its operators.
dispatch_mode_count: Callable[[], int] = _C._len_torch_dispatch_stack
function_mode_count: Callable[[], int] = _C._len_torch_function_stack
has_transforms: Callable[[], bool] = _C._are_functorch_transforms_active
is_jit_tracing: Callable[[], bool] = _C._is_tracing
disable_dispatch_modes: Callable[[], Any] = _python_dispatch._disable_current_modes

# These have public forms, which take as long as a kernel launch. torch's own compiler calls the same ones.
is_any_autocast_enabled: Callable[[], bool] = _C._is_any_autocast_enabled
increment_versions: Callable[[Sequence[object]], None] = _C._increment_version
empty_strided_cpu = _C._dynamo.guards._empty_strided_cpu

# Tensor subclasses and nested arguments cannot be handled without these.
disable_subclasses = _C.DisableTorchFunctionSubclass
no_torch_function = _C._disabled_torch_function_impl
is_alias_of: Callable[[Tensor, Tensor], bool] = _C._is_alias_of
tree_flatten, tree_unflatten = _pytree.tree_flatten, _pytree.tree_unflatten
tree_leaves, tree_map = _pytree.tree_leaves, _pytree.tree_map

if torch.backends.cuda.is_built():
    # These too are quicker than their public forms. `empty_strided_cuda` allocates only on the current GPU.
    empty_strided_cuda = _C._dynamo.guards._empty_strided_cuda
    current_device: Callable[[], int] = _C._cuda_getDevice
    current_raw_stream: Callable[[int], int] = _C._cuda_getCurrentRawStream

    # The public `torch.cuda.MemPool` aborts the process if it is destroyed while another thread records a graph.
    begin_allocating_to_pool = _C._cuda_beginAllocateCurrentThreadToPool
    end_allocating_to_pool = _C._cuda_endAllocateToPool
    release_pool = _C._cuda_releasePool

# The public way to pick an attention backend sets a process-wide flag, so it is not safe among threads.
attention_backend_for: Callable[..., int] = torch._fused_sdp_choice
flash_attention = torch._scaled_dot_product_flash_attention


def in_forward_ad() -> bool:
    """Whether forward-mode differentiation is active. A custom operator would drop its tangents."""
    return forward_ad._current_level >= 0


def has_global_hooks() -> bool:
    """Whether every module has a forward hook or, while gradients are enabled, a backward hook."""
    if (torch_modules._global_backward_hooks or torch_modules._global_backward_pre_hooks) and torch.is_grad_enabled():
        return True
    return bool(torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks)


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether the module's own `compile` method has been called."""
    return module._compiled_call_impl is not None


def has_own_memory(tensor: Tensor) -> bool:
    """Whether the tensor's values are in memory, unlike those of a meta tensor, a wrapper or a lazy zero tensor."""
    return _C._has_storage(tensor) and not (tensor.is_meta or tensor._is_zerotensor())


def process_group_named(name: str) -> Any:
    """Looks up a process group. A custom operator's arguments must be plain, so it takes the group's name."""
    return sys.modules["torch.distributed.distributed_c10d"]._resolve_process_group(name)


def guard_for(tensors: Sequence[Any]) -> Callable[..., bool]:
    """Returns `torch.compile`'s own guard, which compares tensors with these in one call, and keeps none alive.

    It checks the class, dtype, device, sizes, strides, `requires_grad` and dispatch keys. The keys show tracing and
    transforms, but not modes.
    """
    return _C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def is_watched() -> bool:
    """Whether a tracer, a transform or a mode would notice a call that bypasses the dispatcher."""
    return bool(
        dispatch_mode_count()
        or (function_mode_count() and torch._ops._len_torch_dispatch_stack_pre_dispatch())
        or has_transforms()
        or is_jit_tracing()
    )


def active_tracer() -> str | None:
    """Returns the name of the tracer or transform that is recording operators, if any."""
    if is_jit_tracing():
        return "torch.jit.trace"
    # A mode of the user's own, such as a FLOP counter, only watches.
    keys = _C._TorchDispatchModeKey
    modes = [_C._get_dispatch_mode(key) for key in (keys.PROXY, keys.FAKE, keys.FUNCTIONAL)]
    if any(modes) or torch._ops._len_torch_dispatch_stack_pre_dispatch():
        return "torch's tracer"
    # Under vmap alone, an array that can be read at all is the same for the whole batch.
    transforms = {level.key() for level in _C._functorch.get_interpreter_stack() or ()}
    return "a transform of torch.func" if transforms - {_C._functorch.TransformType.Vmap} else None


def wrapper_tensor(
    kind: type, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: Any, offset: Any = 0
) -> Any:
    """Returns a tensor of a subclass that has no memory, so that its `__torch_dispatch__` serves every operator."""
    with torch.inference_mode(False):
        return Tensor._make_wrapper_subclass(
            kind, shape, strides=strides, storage_offset=offset, dtype=dtype, device=device
        )


def on_memory_of(cls: type[Tensor], tensor: Tensor) -> Any:
    """Returns a tensor of a subclass that shares the memory of a plain one."""
    with torch.inference_mode(False):
        return Tensor._make_subclass(cls, tensor)


def become(tensor: Tensor, other: Tensor) -> None:
    """Exchanges two tensors' classes and contents, so that whatever refers to the first has the second.

    `torch.utils.swap_tensors` refuses a tensor that has a view or a weak reference, as the compiler's guards are.
    """
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__
    tensor.__dict__, other.__dict__ = other.__dict__, tensor.__dict__
    _C._swap_tensor_impl(tensor, other)


def pieces_of(placement: Any) -> int:
    """Returns into how many pieces a DTensor's placement divides an axis before it shards each: 1 for `Shard`."""
    return getattr(placement, "split_factor", 1)


def shard_of(dtensor: Any) -> Any:
    """Returns a DTensor's local tensor itself, where `to_local` gives a view of it."""
    return dtensor._local_tensor


def replace_shard(dtensor: Any, shard: Tensor) -> None:
    dtensor._local_tensor = shard


def assigning_fsdp_parameter() -> Any:
    """Returns FSDP2's record of a parameter if it is assigning a newly made shard to a module, and otherwise None.

    FSDP2 has no hook between cutting a parameter and looking for the shard's own all-gather.
    """
    frames = (frame for frame, _ in itertools.islice(traceback.walk_stack(sys._getframe()), 8))
    found = (each for each in frames if each.f_code.co_qualname == "FSDPParam._init_sharded_param")
    return next((each.f_locals["self"] for each in found), None)


def replace_fsdp_shard(fsdp_parameter: Any, shard: Tensor, memory: Tensor) -> None:
    replace_shard(fsdp_parameter.sharded_param, shard)
    fsdp_parameter._sharded_param_data = memory  # or the dense shard would stay alive
