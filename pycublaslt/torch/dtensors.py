"""A linear layer on DTensors, as torch's `parallelize_module` leaves it: each rank runs the kernels on its shard."""

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ..calls.torch_private import pieces_of, replace_shard, shard_of
from ..errors import UnsupportedError
from ..views import dense_strides
from . import operators, weight_bytes
from .cuts import Cut, is_distributed
from .spec import LayerSpec
from .weight import QuantizedParameter, operand_of

# In torch, for where no kernel's epilogue can apply them, as after a sum over the ranks.
ACTIVATIONS = {
    "relu": F.relu,
    "gelu": lambda z: F.gelu(z, approximate="tanh"),
    "gelu_erf": F.gelu,
    "silu": F.silu,
    "relu2": lambda z: F.relu(z).square(),
}


def after_sum(total: Tensor, bias: Tensor | None, activation: str | None, dtype: torch.dtype) -> Tensor:
    """Finishes a row-parallel layer, once the ranks' parts have been added."""
    total = total if bias is None else total + bias
    return (ACTIVATIONS[activation](total) if activation else total).to(dtype)


def keep_quantized(whole: QuantizedParameter, split: Any) -> None:
    """Replaces the dense shard of a DTensor that was made from a quantized weight with the same values as codes.

    It stays dense unless all ranks had the same weight, since torch scatters the first rank's.
    """
    if split.shape != whole.shape or split.dtype != whole.dtype:
        return
    codes = (settled := whole._settled())._host_codes()
    if cut := Cut.of("weight", split):
        cut.check("a quantized layer", cut.axis == 1)
        if cut.axis and codes.parameters.column_order is not None:
            raise UnsupportedError(
                "a weight with act-order has no shards of consecutive input features; use RowParallelLinear for it"
            )
    with weight_bytes.in_torch_memory():
        weight = settled._beside(cut.own_codes(codes) if cut else codes)
    own = QuantizedParameter.taking([weight], whole.dtype)
    own._move(shard_of(split).device, whole.dtype)
    differences = (own._dense() != shard_of(split)).sum()
    for group in split.device_mesh.get_all_groups():
        dist.all_reduce(differences, group=group)
    if not differences:
        replace_shard(split, own)
        split.requires_grad_(False)


def _product(spec: LayerSpec, x: Tensor, weight: Any, bias: Any, out_dtype: torch.dtype | None) -> Tensor:
    if type(own := shard_of(weight)) is QuantizedParameter:
        packed, options, _ = operand_of(own, spec)
    else:
        packed, options = weight.to_local(), spec.text
    return operators.linear(x, packed, bias, options, out_dtype)


def linear(spec: LayerSpec, x: Any, weight: Any, bias: Any, out_dtype: torch.dtype | None) -> Tensor:
    """Returns a DTensor that is split along its features, or one of partial sums, as torch's own layer does."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    mesh = x.device_mesh
    if not all(is_distributed(each) and each.device_mesh == mesh for each in (weight, bias) if each is not None):
        raise UnsupportedError("input is a DTensor, but the layer is not distributed over its mesh")
    if mesh.ndim > 1 or (placement := weight.placements[0]).is_partial() or pieces_of(placement) > 1:
        raise UnsupportedError("the layer's weight must be replicated or plainly sharded, over a mesh of one axis")
    shape, features = (*x.shape[:-1], weight.shape[0]), Shard(x.dim() - 1)
    layout: Any = {"shape": shape, "stride": dense_strides(shape, 1), "run_check": False}
    if placement.is_shard(1):
        plain = replace(spec, activation=None) if spec.activation else spec
        part = _product(plain, x.redistribute(mesh, [features]).to_local(), weight, None, out_dtype)
        y = DTensor.from_local(part, mesh, [Partial()], **layout)
        if bias is None and not spec.activation:
            return y
        return after_sum(y.redistribute(mesh, [Replicate()]), bias, spec.activation, y.dtype)
    is_split = placement.is_shard()
    whole = x.redistribute(mesh, [Replicate()]).to_local(grad_placements=[Partial()] if is_split else None)
    own_bias = None if bias is None else bias.redistribute(mesh, [placement]).to_local()
    part = _product(spec, whole, weight, own_bias, out_dtype)
    return DTensor.from_local(part, mesh, [features if is_split else placement], **layout)
