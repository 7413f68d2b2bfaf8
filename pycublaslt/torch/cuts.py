"""Which part of a weight a rank holds, once transformers or torch has split a model over several."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..calls.torch_private import pieces_of, process_group_named, shard_of
from ..errors import CheckpointError, UnsupportedError
from ..policies import GROUP_SIZES
from ..quant.host_codes import HostCodes
from ..steps.host import Values
from ..views import ceil_div


def is_distributed(tensor: object) -> bool:
    """Whether it is a DTensor. Importing that class would take a second."""
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


class Cut(NamedTuple):
    """One axis of a tensor, divided among the ranks as `torch.chunk` would."""

    axis: int
    size: int
    pieces: int  # that are each divided, such as the halves of a fused gate and up projection
    ranks: int
    rank: int
    group_name: str

    @classmethod
    def of(cls, name: str, tensor: Any) -> "Cut | None":
        """Returns None for a tensor that every rank has whole."""
        if not is_distributed(tensor) or all(each.is_replicate() for each in tensor.placements):
            return None
        if (mesh := tensor.device_mesh).ndim > 1:
            raise UnsupportedError(f"{name} is split over a mesh of several axes; use a plain style for it")
        (placement,) = tensor.placements
        axis, group = placement.dim % tensor.dim(), mesh.get_group().group_name
        return cls(axis, tensor.shape[axis], pieces_of(placement), mesh.size(), mesh.get_local_rank(), group)

    @property
    def group(self) -> Any:
        return process_group_named(self.group_name)

    @property
    def step(self) -> int:
        return ceil_div(self.size // self.pieces, self.ranks)

    @property
    def tag(self) -> str:
        """The name under which a `state_dict` has this rank's codes, so that nothing takes them for the whole."""
        return f"shard_{self.rank}_of_{self.ranks}"

    def span(self, rank: int | None = None) -> range:
        """Returns a rank's positions within each piece, by default this one's."""
        return range(self.size // self.pieces)[(self.rank if rank is None else rank) * self.step :][: self.step]

    def indices(self, rank: int | None = None) -> Values:
        return (np.arange(self.pieces)[:, None] * (self.size // self.pieces) + np.array(self.span(rank), int)).ravel()

    def check(self, name: str, is_along_k: bool) -> None:
        """Raises on every rank alike, unless a quantized weight can be cut in this way."""
        if is_along_k and (self.pieces > 1 or self.size % (self.ranks * GROUP_SIZES[0])):
            raise UnsupportedError(
                f"the {self.size} input features of {name} cannot be split {self.ranks} ways, since a "
                f"quantized weight is cut into equal multiples of {GROUP_SIZES[0]}; use another number of ranks"
            )
        if not self.span(self.ranks - 1) or (self.pieces > 1 and self.size % (self.pieces * self.ranks)):
            raise UnsupportedError(f"{name} has {self.size} parts, which {self.ranks} ranks cannot share")

    def own_codes(self, whole: HostCodes) -> HostCodes:
        """Returns this rank's part of a weight [N, K]. Under act-order, its columns are in the order of the groups."""
        return whole.columns(self.span(), self.step)[0] if self.axis else whole.rows(self.indices())

    def own_values(self, whole: Tensor) -> Tensor:
        return whole.index_select(self.axis, torch.from_numpy(self.indices()).to(whole.device))

    def whole_values(self, own: Tensor) -> Tensor:
        """Joins the ranks' parts. Adding zeros is exact, and serves every backend and uneven parts."""
        whole = own.new_zeros([self.size if axis == self.axis else size for axis, size in enumerate(own.shape)])
        dist.all_reduce(
            whole.index_copy_(self.axis, torch.from_numpy(self.indices()).to(own.device), own), group=self.group
        )
        return whole


def laid_out_as(model_tensor: Any, name: str, whole: Tensor) -> Tensor:
    """Returns a whole tensor as the model holds it, which may be as a DTensor."""
    if not is_distributed(model_tensor):
        return whole
    own = cut.own_values(whole) if (cut := Cut.of(name, model_tensor)) else whole
    layout = {"shape": whole.shape, "stride": whole.stride(), "run_check": False}
    return type(model_tensor).from_local(own, model_tensor.device_mesh, model_tensor.placements, **layout)


def is_same(first: Any, second: Any) -> bool:
    """Whether two tensors are split alike and have equal values on all ranks, which must all ask."""
    if is_distributed(first) != is_distributed(second) or Cut.of("", first) != Cut.of("", second):
        return False
    return torch.equal(first, second)


@contextlib.contextmanager
def with_local_parameters(model: nn.Module) -> Iterator[None]:
    """Gives each module its own part of every DTensor for a while, as it has during its forward pass."""
    with contextlib.ExitStack() as afterwards:
        for module in model.modules():
            split: dict[str, Any] = {name: each for name, each in module._parameters.items() if is_distributed(each)}
            afterwards.callback(module._parameters.update, split)
            module._parameters.update({name: shard_of(each) for name, each in split.items()})
        yield


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """Raises on every rank if this work fails on any, so that none goes on to wait for a rank that has left."""
    causes: list[Any] = [None] * dist.get_world_size()
    try:
        yield
    except Exception as error:
        dist.all_gather_object(causes, f"{type(error).__name__}: {error}")
        raise
    dist.all_gather_object(causes, None)
    for rank, cause in enumerate(causes):
        if cause:
            raise CheckpointError(f"rank {rank} could not load its part of the model ({cause})")
