"""Tensor-parallel layers on `torch.distributed`: each rank keeps one part of a weight, with exactly its values."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..arguments import count, flag
from ..errors import ArgumentError, ArgumentTypeError
from ..policies import GROUP_SIZES
from ..quant.weight import QuantizedWeight
from ..views import ceil_div
from . import collectives, operators
from .annotations import DuckModule
from .dtensors import after_sum
from .layer_types import check_convertible, is_linear, is_quantized, weight_of
from .linear import Linear
from .spec import LayerSpec


def default_sizes(size: int, ranks: int) -> list[int]:
    """Splits a size into equal parts, as attention heads need, or failing that where a quantized weight can be cut."""
    unit = GROUP_SIZES[0] if size % ranks and size >= ranks * GROUP_SIZES[0] else 1
    ends = [min(size, unit * (ceil_div(size, unit) * rank // ranks)) for rank in range(ranks + 1)]
    return [end - start for start, end in itertools.pairwise(ends)]


def _copy(tensor: Tensor, like: Tensor, device: Any) -> nn.Parameter:
    return nn.Parameter(
        tensor.detach().to(device, copy=True, memory_format=torch.contiguous_format), like.requires_grad
    )


class _Parallel(nn.Module):
    def __init__(self, layer: DuckModule, axis: int, group: Any, sizes: Sequence[int] | None) -> None:
        super().__init__()
        if not is_linear(layer):
            raise ArgumentTypeError(
                f"layer: got {type(layer).__name__}; pass a Linear, torch's or pycublaslt's, or a Conv1D"
            )
        check_convertible("layer", layer)
        if not dist.is_initialized() or dist.get_rank(group) < 0:
            raise ArgumentError("group: this process is in none; call torch.distributed.init_process_group first")
        quantized, ranks, rank = is_quantized(layer), dist.get_world_size(group), dist.get_rank(group)
        self.out_features, self.in_features = shape = weight_of(layer).shape
        self.sizes = default_sizes(shape[axis], ranks) if sizes is None else [count("sizes", size) for size in sizes]
        if len(self.sizes) != ranks or sum(self.sizes) != shape[axis] or not all(self.sizes):
            raise ArgumentError(
                f"sizes: {self.sizes} does not give each of {ranks} ranks a part of {shape[axis]} features"
            )
        # Every rank checks every cut, since one that went on alone would wait for the others for ever.
        cuts = list(itertools.accumulate(self.sizes[:-1]))
        if quantized and axis and layer.weight.policy.group_size and any(cut % GROUP_SIZES[0] for cut in cuts):
            raise ArgumentError(
                f"sizes: grouped columns cannot be cut exactly at {cuts}; give both layers of the pair sizes that "
                f"are multiples of {GROUP_SIZES[0]}"
            )
        self.rank, self.start, self.length = rank, sum(self.sizes[:rank]), self.sizes[rank]
        members: Any = group or dist.group.WORLD
        self.group_name = members.group_name

    def _exchange(self, x: Tensor, kind: str) -> Tensor:
        return collectives.exchange(x, kind, self.sizes, self.rank, self.group_name)

    def _local(self, layer: DuckModule, part: Any, device: Any, activated: bool) -> Linear:
        spec = layer.spec if isinstance(layer, Linear) else LayerSpec.checked()
        part = part.to(str(device)) if isinstance(part, QuantizedWeight) else _copy(part, layer.weight, device)
        return Linear.from_weight(part, **(spec if activated else replace(spec, activation=None)).keywords)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, sizes={self.sizes}"


class ColumnParallelLinear(_Parallel):
    """Computes this rank's share of a layer's output features from the whole input.

    `gather_output` joins the shares.
    """

    def __init__(
        self,
        layer: DuckModule,
        group: Any = None,
        *,
        gather_output: bool = False,
        sizes: Sequence[int] | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__(layer, 0, group, sizes)
        self.gather_output, device = flag("gather_output", gather_output), device or layer.weight.device
        self.local = self._local(layer, weight_of(layer).narrow(0, self.start, self.length), device, activated=True)
        if layer.bias is not None:
            self.local.bias = _copy(layer.bias.narrow(0, self.start, self.length), layer.bias, device)

    def forward(self, input: Tensor) -> Tensor:
        part = self.local(self._exchange(input, "share"))
        return self._exchange(part, "join") if self.gather_output else part


class RowParallelLinear(_Parallel):
    """The whole output, from this rank's share of the input's features or, without `input_is_parallel`, all of them.

    The ranks' parts are summed in float32, or with `wide_sums=False` in the input's dtype, which halves the traffic.
    """

    columns: Tensor | None  # under act-order, the input features that this rank's groups stand for
    bias: nn.Parameter | None

    def __init__(
        self,
        layer: DuckModule,
        group: Any = None,
        *,
        input_is_parallel: bool = True,
        wide_sums: bool = True,
        sizes: Sequence[int] | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__(layer, 1, group, sizes)
        self.input_is_parallel, self.wide_sums = (
            flag("input_is_parallel", input_is_parallel),
            flag("wide_sums", wide_sums),
        )
        self.activation, device = getattr(layer, "activation", None), device or layer.weight.device
        weight = weight_of(layer)
        if isinstance(weight, QuantizedWeight):
            # Under act-order a group's columns are scattered, so a rank takes whole groups, and picks their inputs.
            part, columns = weight._stored_columns(self.start, self.length)
        else:
            part, columns = weight.narrow(1, self.start, self.length), None
        self.local = self._local(layer, part, device, activated=False)
        self.register_buffer("columns", None if columns is None else torch.tensor(columns, device=device))
        self.register_parameter("bias", None if layer.bias is None else _copy(layer.bias, layer.bias, device))

    def _own_features(self, x: Tensor) -> Tensor:
        if x.shape[-1] != (expected := self.length if self.input_is_parallel else self.in_features):
            raise ArgumentError(f"input has shape {tuple(x.shape)}, but this rank takes {expected} features")
        if self.columns is None:
            return x if self.input_is_parallel else self._exchange(x, "split")
        return collectives.picked(x, self.columns, self.input_is_parallel, self.sizes, self.rank, self.group_name)

    def forward(self, input: Tensor) -> Tensor:
        x = self._own_features(operators.autocast(input))
        part = self.local(x, out_dtype=torch.promote_types(x.dtype, torch.float32) if self.wide_sums else None)
        return after_sum(self._exchange(part, "sum"), self.bias, self.activation, x.dtype)
