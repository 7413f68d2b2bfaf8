"""Brings the calls of transformers' experts modules to the one form that pycublaslt's experts take."""

import functools
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from ..annotations import DuckModule
from .layout import Layout

Routed: TypeAlias = Callable[[Tensor, Tensor, Tensor], Tensor]  # takes x, the ids and the routing weights


def _own(module: DuckModule, method: str) -> Callable[..., Tensor]:
    """Returns a method of the module's own class, which quantized experts have lost."""
    return getattr(module, method, None) or functools.partial(getattr(module._dense_class, method), module)


def apply_gate(module: DuckModule, layout: Layout, z: Tensor) -> Tensor:
    """Applies the module's own gate, in torch, to the results of its first weight."""
    if not layout.has_gate:
        return module.act_fn(z)
    if not layout.is_batched:
        return _own(module, "_apply_gate")(z)
    gate, up = layout.halves(z)
    return module.act_fn(gate) * up


def weighted_sum(rows: Tensor, ids: Tensor, weights: Tensor, count: int) -> Tensor:
    """Adds up each token's rows, which come one for each id. An id that names no expert is skipped."""
    is_known = ((ids >= 0) & (ids < count))[..., None]
    terms = rows.view(*ids.shape, rows.shape[-1]).where(is_known, 0) * weights[..., None].where(is_known, 0)
    return terms.sum(-2).to(rows.dtype)


def batched_routing(rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Returns an id and a routing weight for each row of a batched module's input, whose rows come expert by expert.

    A row of zeros gets no expert, since its result and its gradients are zeros whatever the weights.
    """
    experts = torch.arange(count, dtype=torch.int32, device=rows.device)[:, None]
    ids = experts.where(rows.unflatten(0, (count, -1)).any(-1), -1).view(-1, 1)
    return ids, torch.ones_like(ids, dtype=torch.float32)


def with_post_norm(module: DuckModule, routed: Routed, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Runs each of a token's slots as a token of its own, so that the module's norm sees every expert's result."""
    count, singly = module.down_proj.shape[0], ids.reshape(-1, 1)
    repeated = x[..., None, :].expand(*ids.shape, x.shape[-1]).reshape(-1, x.shape[-1])
    rows = routed(repeated, singly, torch.ones_like(singly, dtype=torch.float32))
    normed = _own(module, "_apply_post_expert_norm")(rows, singly[:, 0].clamp(0, count - 1))
    return weighted_sum(normed, ids, weights, count).to(x.dtype)
