"""Attention for one new token over a static cache, which takes the place of "sdpa" while a step is captured."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

NAME = "pycublaslt_step"
_CHANGING_THE_SCORES = ("position_bias", "softcap", "s_aux")


def additive(item: Any, dtype: torch.dtype) -> Any:
    """A mask of booleans as the numbers that attention adds, once for all layers. Anything else stays."""
    if not isinstance(item, Tensor) or item.dtype is not torch.bool or item.dim() != 4:
        return item
    return torch.zeros_like(item, dtype=dtype).masked_fill_(~item, -torch.inf)


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> Any:
    (batch, heads, length, width), groups = query.shape, key.shape[1]
    is_usual = not options.get("dropout") and all(options.get(name) is None for name in _CHANGING_THE_SCORES)
    if not is_usual or length != 1 or attention_mask is None or attention_mask.shape[1] != 1:
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **options)
    # The heads that share a key become the rows of one query, so the keys are not repeated for them.
    folded = query.reshape(batch, groups, heads // groups, width)
    result = F.scaled_dot_product_attention(folded, key, value, attention_mask, scale=options.get("scaling"))
    return result.reshape(batch, 1, heads, -1), None


def register() -> None:
    AttentionInterface.register(NAME, _attend)
    AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])


@contextlib.contextmanager
def in_place_of_sdpa(model: nn.Module) -> Iterator[bool]:
    """Tells whether it is. Other calls of the model meanwhile are served as by "sdpa"."""
    config = model.config.get_text_config(decoder=True)
    applies = config._attn_implementation == "sdpa" and model.is_backend_compatible()
    if applies:
        config._attn_implementation = NAME
    try:
        yield applies
    finally:
        if applies:
            config._attn_implementation = "sdpa"
