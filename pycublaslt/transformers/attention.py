"""Picks torch's best kernel for the attention of one new token, in a recorded step or beside pycublaslt's layers.

Its wrapper around transformers' "sdpa" passes every other call on unchanged.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.attention import SDPBackend
from transformers import AttentionInterface

from ..calls.torch_private import attention_backend_for, flash_attention
from ..torch.linear import Linear

_CHANGING_THE_SCORES = ("position_bias", "softcap", "s_aux")


@torch.compiler.assume_constant_result
def _groups_need_no_copies(heads: int, groups: int, widths: tuple[int, int], dtype: torch.dtype, device: Any) -> bool:
    """Whether torch has a kernel for grouped queries under a mask. cuDNN's also splits a long cache among blocks."""
    shapes = (heads, 1, widths[0]), (groups, 256, widths[0]), (groups, 256, widths[1]), (1, 1, 256)
    tensors = [torch.empty(1, *shape, dtype=dtype, device=device) for shape in shapes]
    return attention_backend_for(*tensors, enable_gqa=True) != SDPBackend.MATH.value


def _additive(mask: Tensor, dtype: torch.dtype, known: list[tuple[Tensor, Tensor]]) -> Tensor:
    """Converts a boolean mask into the numbers that attention adds, once, where torch would do so in every layer."""
    for given, converted in known:
        if given is mask:
            return converted
    known.append((mask, torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -torch.inf)))
    return known[-1][1]


def _in_step(query: Tensor, key: Any, value: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    (batch, heads, _, width), groups = query.shape, key.shape[1]
    if mask.dtype is torch.bool and not torch.compiler.is_compiling():
        mask = _additive(mask, query.dtype, key.additive_masks)
    sizes = int(heads), int(groups), (int(width), int(value.shape[-1]))
    if query.is_cuda and _groups_need_no_copies(*sizes, query.dtype, query.device):
        return F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
    # The heads that share a key become the rows of one query, so the keys are not repeated for them.
    return F.scaled_dot_product_attention(query.reshape(batch, groups, -1, width), key, value, mask, scale=scale)


def _on_growing_cache(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor | None:
    """Runs flash attention for one token, if it applies.

    torch would prefer cuDNN, which takes tens of milliseconds to plan for each new length, and so for each token.
    """
    if torch.compiler.is_compiling() or not query.is_cuda or query.shape[-1] % 8:
        return None
    if not can_use_flash_attention(SDPAParams(query, key, value, None, 0.0, False, True)):
        return None
    return flash_attention(query, key, value, scale=scale)[0]


def warm_up(model: Any) -> None:
    """Loads those kernels, with and without a split of the cache, which takes as long as several tokens."""
    widths = [vars(module).get("head_dim") for module in model.modules()] if model.can_generate() else []
    for width in {width for width in widths if isinstance(width, int)}:
        for length in (1, 2048):
            keys = torch.zeros(1, 1, length, width, dtype=model.dtype, device=model.device)
            _on_growing_cache(keys[:, :, :1], keys, keys, None)


def register() -> None:
    sdpa = AttentionInterface()["sdpa"]

    @functools.wraps(sdpa)
    def attend(
        module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *args: Any, **options: Any
    ) -> Any:
        is_usual = not (args or options.get("dropout")) and all(
            options.get(name) is None for name in _CHANGING_THE_SCORES
        )
        result = None
        if is_usual and attention_mask is None:
            if query.shape[2] == 1 and Linear in map(type, module._modules.values()):
                result = _on_growing_cache(query, key, value, options.get("scaling"))
        elif is_usual and hasattr(key, "additive_masks") and attention_mask.shape[1] == query.shape[2] == 1:
            result = _in_step(query, key, value, attention_mask, options.get("scaling"))
        if result is None:
            return sdpa(module, query, key, value, attention_mask, *args, **options)
        return result.reshape(query.shape[0], 1, query.shape[1], -1), None

    AttentionInterface.register("sdpa", attend)
