"""Keeps an operator's tensors for its backward pass.

torch refuses a saved tensor that has been written since, whatever its values. DistributedDataParallel writes every
buffer before each forward pass, so a quantized weight is kept beside torch's list, and is judged by its seal instead.
"""

from typing import Any

import torch
from torch import Tensor

from . import weight_bytes
from .state import StateError


def save_for_backward(ctx: Any, *tensors: Tensor | None) -> None:
    listed, ctx.packed = list(tensors), []
    for index, tensor in enumerate(tensors):
        if tensor is None:
            continue
        if tensor.is_inference():  # torch's own layer saves only what its gradients read, so it can take these
            listed[index] = tensor.clone()
        elif tensor.dtype is torch.uint8 and type(tensor) is Tensor and (seal := weight_bytes.seal_of(tensor)):
            listed[index] = None
            ctx.packed.append((index, tensor, seal))
    ctx.save_for_backward(*listed)


def saved_tensors(ctx: Any) -> list[Any]:
    tensors = list(ctx.saved_tensors)
    for index, tensor, seal in ctx.packed:
        if weight_bytes.seal_of(tensor) != seal:
            raise StateError(
                "a quantized weight has been modified by an inplace operation since the forward pass, so the gradients "
                "would be wrong; call backward before changing it"
            )
        tensors[index] = tensor
    return tensors
