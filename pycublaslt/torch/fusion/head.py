"""Fuses a transformers model's output head with its loss, in calls that have labels and need gradients.

The model's own code runs. Its head returns logits that are computed only if something reads them, and its loss
function finds the head's operands in those.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..annotations import DuckModule
from ..hooks import has_hooks
from ..linear import Linear
from ..loss import Head, loss_of
from ..operators import autocast_dtype
from ..packing import PLAIN_SPEC
from ..transformers_private import has_causal_loss, replacing_loss
from .blocks import fused_class, may_fuse
from .logits import LazyLogits
from .training import is_plain


def _deferred(layer: Any, x: Tensor) -> Tensor:
    """Stands for the head's forward pass. It copies the operands, since the logits may be read after an update."""
    weight, options, part = layer._operand() if type(layer) is Linear else (layer.weight, PLAIN_SPEC.text, None)
    cast, is_packed = autocast_dtype(x.dtype, x.device), weight.dtype is torch.uint8
    dtype = cast or x.dtype
    is_usual = (
        type(x) is Tensor and type(weight) in (Tensor, nn.Parameter) and (cast or is_packed or weight.dtype is dtype)
    )
    if part or not is_usual or not torch.is_grad_enabled():
        return type(layer).forward(layer, x)
    values: Any = tuple(
        None if each is None else each.detach().to(dtype if each.is_floating_point() else each.dtype, copy=True)
        for each in (x, weight, layer.bias)
    )
    return LazyLogits.of_head(Head(x, None if is_packed else weight, layer.bias, values, options), layer.out_features)


def _loss(stock: Any, logits: Tensor, labels: Tensor, vocab_size: int, *others: Any, **options: Any) -> Tensor:
    """Stands for transformers' loss of a causal language model."""
    ignored, count, targets = (
        options.get("ignore_index", -100),
        options.get("num_items_in_batch"),
        options.get("shift_labels"),
    )
    targets = F.pad(labels, (0, 1), value=ignored)[..., 1:] if targets is None else targets
    form = logits.form() if isinstance(logits, LazyLogits) else None
    fits = logits.shape[-1] == vocab_size and targets.numel() * vocab_size == logits.numel()
    if form is None or others or not fits or targets.dtype is not torch.int64:
        return stock(logits, labels, vocab_size, *others, **options)
    head, scale, cap = form
    logits.is_bypassed = True  # type: ignore[attr-defined]
    loss = loss_of(head, targets.to(logits.device), ignored, "mean" if count is None else "sum", scale, cap).float()
    return loss if count is None else loss / (count.to(loss.device) if isinstance(count, Tensor) else count)


def _can_wait(head: Any) -> bool:
    return is_plain(head) or (type(head) is nn.Linear and not has_hooks(head))


def _model_forward(kind: Any, model: DuckModule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    applies = kwargs.get("labels") is not None and torch.is_grad_enabled() and not torch.compiler.is_compiling()
    if not (applies and may_fuse() and has_causal_loss(model) and _can_wait(head := model.get_output_embeddings())):
        return kind.forward(model, *args, **kwargs)
    head.forward = functools.partial(_deferred, head)
    try:
        with replacing_loss(model, _loss):
            return kind.forward(model, *args, **kwargs)
    finally:
        vars(head).pop("forward", None)


def fuse_loss(model: DuckModule) -> None:
    """Does nothing unless the module is a causal language model of transformers."""
    if not hasattr(type(model), "_unfused_class") and has_causal_loss(model):
        kind: Any = type(model)
        model.__class__ = fused_class(kind, _model_forward)
