"""The attention function "pycublaslt", which computes what "sdpa" does, with the best kernel for each call.

A model has it only while it generates, since parts of transformers, such as continuous batching, insist on "sdpa".
"""

import collections
import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.attention import SDPBackend
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from ..calls.torch_private import attention_backend_for, flash_attention
from ..torch.decoding.attention import Formula, Operands, attend, can_attend
from ..torch.decoding.step import running_step
from ..torch.transformers_private import attention_name, set_attention_name

NAME = "pycublaslt"
_CHANGING_THE_SCORES = ("position_bias", "softcap", "s_aux")
_MOST_SCORES_FOR_FLASH = 1 << 27  # for each head. With more, cuDNN's faster kernel makes up for its planning


@torch.compiler.assume_constant_result
def _groups_need_no_copies(heads: int, groups: int, widths: tuple[int, int], dtype: torch.dtype, device: Any) -> bool:
    """Whether torch has a kernel for grouped queries under a mask. cuDNN's also splits a long cache among blocks."""
    shapes = (heads, 1, widths[0]), (groups, 256, widths[0]), (groups, 256, widths[1]), (1, 1, 256)
    tensors = [torch.empty(1, *shape, dtype=dtype, device=device) for shape in shapes]
    return attention_backend_for(*tensors, enable_gqa=True) != SDPBackend.MATH.value


def _on_static_cache(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    (batch, heads, _, width), groups = query.shape, key.shape[1]
    if step := running_step():
        if can_attend(operands := Operands(query[:, :, 0], key, value, mask)):
            return attend(Formula(width**-0.5 if scale is None else scale), operands, step)
        if mask.dtype is torch.bool:
            mask = step.additive(mask, query.dtype)
    sizes = int(heads), int(groups), (int(width), int(value.shape[-1]))
    if query.is_cuda and _groups_need_no_copies(*sizes, query.dtype, query.device):
        return F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
    # The heads that share a key become the rows of one query, so the keys are not repeated for them.
    return F.scaled_dot_product_attention(query.reshape(batch, groups, -1, width), key, value, mask, scale=scale)


def _with_flash(query: Tensor, key: Tensor, value: Tensor, scale: float | None, is_causal: bool) -> Tensor | None:
    """Runs flash attention, if it applies, and returns the result by token.

    torch would prefer cuDNN, which takes tens of milliseconds to plan for each new length.
    """
    if torch.compiler.is_compiling() or not query.is_cuda or query.shape[-1] % 8:
        return None
    if len(query) * query.shape[2] * key.shape[2] > _MOST_SCORES_FOR_FLASH:
        return None
    if not can_use_flash_attention(SDPAParams(query, key, value, None, 0.0, is_causal, True)):
        return None
    return flash_attention(query, key, value, is_causal=is_causal, scale=scale)[0].transpose(1, 2).contiguous()


def warm_up(model: Any) -> None:
    """Loads those kernels, with and without a split of the cache, which takes as long as several tokens."""
    widths = [vars(module).get("head_dim") for module in model.modules()] if model.can_generate() else []
    for width in {width for width in widths if isinstance(width, int)}:
        for length in (1, 2048):
            keys = torch.zeros(1, 1, length, width, dtype=model.dtype, device=model.device)
            _with_flash(keys[:, :, :1], keys, keys, None, is_causal=False)
            _with_flash(keys, keys, keys, None, is_causal=True)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *args: Any, **options: Any
) -> Any:
    is_usual = not (args or options.get("dropout")) and all(options.get(name) is None for name in _CHANGING_THE_SCORES)
    (batch, heads, tokens, _), scale, result = query.shape, options.get("scaling"), None
    is_static = hasattr(key, "is_static_cache") and hasattr(value, "is_static_cache")
    if is_usual and attention_mask is None and tokens in (1, key.shape[2]):
        is_causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
        result = _with_flash(query, key, value, scale, tokens > 1 and bool(is_causal))
    elif is_usual and is_static and tokens == 1 and attention_mask is not None and attention_mask.shape[1] == 1:
        result = _on_static_cache(query, key, value, attention_mask, scale)
    if result is None:
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, *args, **options)
    return result.reshape(batch, tokens, heads, -1), None


_attend.computes_the_same_as = "sdpa"  # type: ignore[attr-defined]


@functools.cache
def _asks_for_sdpa(module_name: str) -> bool:
    """Whether a model's code may behave otherwise if its attention function has another name."""
    try:
        return '"sdpa"' in inspect.getsource(sys.modules[module_name])
    except (KeyError, OSError, TypeError):
        return True


_selecting = threading.Lock()
_users = collections.Counter[int]()  # by the id of a config, the calls that are running with our name in it


@contextlib.contextmanager
def selected(model: Any) -> Iterator[None]:
    """Gives a decoder that uses transformers' own "sdpa" this function instead."""
    config = model.config.get_text_config(decoder=True)
    is_stock = AttentionInterface()["sdpa"] is sdpa_attention_forward
    with _selecting:
        if (
            applies := is_stock
            and attention_name(config) in ("sdpa", NAME)
            and not _asks_for_sdpa(type(model).__module__)
        ):
            applies = attention_name(config) == "sdpa" or _users[id(config)] > 0  # unless the user has chosen it
        if applies:
            _users[id(config)] += 1
            set_attention_name(config, NAME)
    try:
        yield
    finally:
        with _selecting:
            _users[id(config)] -= applies
            if not _users[id(config)]:
                del _users[id(config)]
                if applies and attention_name(config) == NAME:
                    set_attention_name(config, "sdpa")


def register() -> None:
    AttentionInterface.register(NAME, _attend)
    AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
