"""What passes between the ranks of a split layer, as one differentiable operator.

It is no `autograd.Function`, because torch 2.11 compiles one that holds a collective to gradients of zero.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ..calls.torch_private import process_group_named
from .direct import is_unobserved

# "sum" adds the ranks' tensors, and "share" marks one that they all have and use in their own ways.
# "join" puts their features side by side, and "split" takes this rank's. Each is its partner's gradient.
_PARTNERS = {"sum": "share", "share": "sum", "join": "split", "split": "join"}
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # newer torch warns at the old name


def _exchange(x: Tensor, kind: str, sizes: Sequence[int], rank: int, group_name: str) -> Tensor:
    """Runs one collective. It may overwrite x, or return a view of it."""
    group = process_group_named(group_name)
    if kind == "split":
        return x.narrow(-1, sum(sizes[:rank]), sizes[rank])
    if kind == "join":
        padded = F.pad(x, (0, max(sizes) - x.shape[-1])).contiguous()
        parts = padded.new_empty((len(sizes), *padded.shape))
        _all_gather(parts.view(-1), padded.view(-1), group=group)
        return torch.cat([part[..., :size] for part, size in zip(parts, sizes)], dim=-1)
    if kind == "sum":
        dist.all_reduce(x, group=group)
    return x


@torch.library.custom_op("pycublaslt::exchange", mutates_args=())
def exchange_op(x: Tensor, kind: str, sizes: Sequence[int], rank: int, group_name: str) -> Tensor:
    own = x if kind == "join" else x.clone(memory_format=torch.contiguous_format)
    result = _exchange(own, kind, sizes, rank, group_name)
    return result.clone(memory_format=torch.contiguous_format) if kind == "split" else result


@exchange_op.register_fake
def _exchange_fake(x: Tensor, kind: str, sizes: Sequence[int], rank: int, group_name: str) -> Tensor:
    return x.new_empty((*x.shape[:-1], {"join": sum(sizes), "split": sizes[rank]}.get(kind, x.shape[-1])))


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, ctx.kind, *ctx.ranks = inputs


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return exchange_op(grad, _PARTNERS[ctx.kind], *ctx.ranks), None, None, None, None


exchange_op.register_autograd(_differentiate, setup_context=_save_for_backward)


def exchange(x: Tensor, kind: str, sizes: Sequence[int], rank: int, group_name: str) -> Tensor:
    """Runs one collective, differentiably. For "sum", x must be a contiguous tensor that the caller no longer needs."""
    if kind == "share" and not x.requires_grad:
        return x
    if torch.compiler.is_compiling() or (x.requires_grad and torch.is_grad_enabled()) or not is_unobserved([x]):
        return exchange_op(x, kind, sizes, rank, group_name)
    return _exchange(x, kind, sizes, rank, group_name)


def picked(x: Tensor, columns: Tensor, is_shard: bool, sizes: Sequence[int], rank: int, group_name: str) -> Tensor:
    """Returns the input features that a rank's groups stand for under act-order, from a shard of x or all of it."""
    whole = exchange(x, "join", sizes, rank, group_name) if is_shard else x
    return exchange(whole, "share", sizes, rank, group_name).index_select(-1, columns)
