"""A MoE's router, which chooses each token's experts: its formula, and the launch of its kernel."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime.compiler import Specialization
from ...runtime.kernel_arguments import Arguments, of_type
from ...runtime.launch import Grid
from ...steps.norm import NORM_CONSTANTS, NormOptions
from ...views import ceil_div
from . import launching
from .launching import FLOATS, type_name
from .step import DecodeStep

ARGUMENTS = Arguments(
    ("x", "gain", "weight", "bias", "correction", "normed", "ids", "shares", *launching.WORKSPACE),
    of_type("double", *NORM_CONSTANTS)
    | of_type("float", "excluded_score", "sum_eps", "scale")
    | {"renormalizes": "u32"},
)
_MOST_TOKENS = 64  # each token reads the whole weight, so a GEMM is faster for more
_MOST_EXPERTS, _MOST_FEATURES = 1024, 16384


class Groups(NamedTuple):
    """Limits the choice to the `kept` best of a `number` of groups, ranked by the sum of their `top` scores."""

    number: int = 1
    kept: int = 1
    top: int = 1
    excluded_score: float = 0.0  # which the experts of the other groups get


class RouterWeights(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None
    correction: Tensor | None = None  # is added to the scores, but only for choosing


class Router(NamedTuple):
    """A router's formula. The routing weights are the chosen experts' scores, renormalised if `sum_eps` is a number."""

    top_k: int
    sigmoid: bool = False  # in place of a softmax
    groups: Groups = Groups()
    sum_eps: float | None = None
    scale: float = 1.0
    rounds_logits: bool = True  # to the dtype of x, where they would otherwise be float32
    rounds_shares: bool = True

    def scores(self, x: Tensor, weights: RouterWeights) -> Tensor:
        wide = torch.promote_types(x.dtype, torch.float32)
        dtype = x.dtype if self.rounds_logits else wide
        bias = None if weights.bias is None else weights.bias.to(dtype)
        logits = F.linear(x.to(dtype), weights.weight.to(dtype), bias)
        return logits.to(wide).sigmoid() if self.sigmoid else logits.softmax(-1, wide)

    def chosen(self, scores: Tensor, correction: Tensor | None) -> Tensor:
        choices = scores if correction is None else scores + correction
        if (groups := self.groups).number > 1:
            grouped = choices.unflatten(-1, (groups.number, -1))
            ranks = grouped.topk(groups.top).values.sum(-1)
            excluded = torch.ones_like(ranks, dtype=torch.bool).scatter(-1, ranks.topk(groups.kept).indices, False)
            choices = grouped.masked_fill(excluded[..., None], groups.excluded_score).flatten(-2)
        return choices.topk(self.top_k).indices

    def shares(self, scores: Tensor, ids: Tensor) -> Tensor:
        shares = scores.gather(-1, ids)
        if self.sum_eps is not None:
            total = shares.sum(-1, keepdim=True)
            shares = shares / (total + self.sum_eps if self.sum_eps else total)
        return shares if self.scale == 1 else shares * self.scale

    def with_torch(self, x: Tensor, weights: RouterWeights) -> tuple[Tensor, Tensor]:
        """Returns each token's experts and their routing weights."""
        ids = self.chosen(scores := self.scores(x, weights), weights.correction)
        return ids, self.shares(scores, ids).to(x.dtype if self.rounds_shares else scores.dtype)

    def fits_kernel(self, x: Tensor, weights: RouterWeights, gain: Tensor | None) -> bool:
        experts, features = weights.weight.shape
        if (
            not launching.has_tensor_cores_for(x)
            or x.shape[-1] != features
            or not 0 < x.numel() <= _MOST_TOKENS * features
        ):
            return False
        vectors = [each for each in (x, weights.weight, gain) if each is not None]
        if any(each.dtype != x.dtype or each.data_ptr() % 16 for each in vectors):
            return False
        tensors = [each for each in (x, gain, *weights) if each is not None]
        if not all(each.device == x.device and each.is_contiguous() and each.dtype in FLOATS for each in tensors):
            return False
        sizes = (gain, features), (weights.bias, experts), (weights.correction, experts)
        if any(each is not None and each.shape != (size,) for each, size in sizes):
            return False
        if experts % self.groups.number or self.top_k > experts:
            return False
        is_small = experts <= _MOST_EXPERTS and features <= _MOST_FEATURES and max(self.top_k, self.groups.number) <= 32
        return is_small and features % 32 == 0

    def kernel(
        self, shape: tuple[int, ...], dtypes: tuple[torch.dtype | None, ...], normed: bool, clusters: bool
    ) -> Specialization:
        """Takes the weight's shape, and the dtypes of the `RouterWeights`."""
        return Specialization.of(
            "route",
            ARGUMENTS,
            **dict(zip(("element_t", "bias_t", "correction_t"), map(type_name, dtypes))),
            **dict(zip(("groups", "kept_groups", "group_top"), self.groups[:3])),
            share_t=type_name(dtypes[0] if self.rounds_shares else torch.float32),
            fp16=dtypes[0] is torch.float16,
            experts=shape[0],
            hidden=shape[1],
            top=self.top_k,
            sigmoid=self.sigmoid,
            rounds=self.rounds_logits,
            normed=normed,
            split=_split_for(shape[0]),
            clusters=clusters,
        )

    def with_kernel(
        self, x: Tensor, weights: RouterWeights, gain: Tensor | None, norm: NormOptions, step: DecodeStep
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns x after the norm, which applies if there is a `gain`, and the results of `with_torch` for that."""
        shape, split = (*x.shape[:-1], self.top_k), _split_for(len(weights.weight))
        normed, ids = x if gain is None else torch.empty_like(x), x.new_empty(shape, dtype=torch.int32)
        shares = x.new_empty(shape, dtype=x.dtype if self.rounds_shares else torch.float32)
        constants = norm.constants() | {"excluded_score": self.groups.excluded_score, "scale": self.scale}
        constants |= {"sum_eps": self.sum_eps or 0.0, "renormalizes": self.sum_eps is not None}
        dtypes = tuple(None if each is None else each.dtype for each in weights)
        launching.launch_teams(
            lambda clusters: self.kernel(weights.weight.shape, dtypes, gain is not None, clusters),
            Grid(ids.numel() // self.top_k * split, 256, split),
            64 * ceil_div(len(weights.weight), 16 * split),
            step,
            {"x": x, "gain": gain, **weights._asdict(), "normed": normed, "ids": ids, "shares": shares},
            constants,
        )
        return normed, ids, shares


def _split_for(experts: int) -> int:
    """Returns the number of blocks that share a token, each with at least 16 experts."""
    return next(split for split in (8, 4, 2, 1) if split == 1 or experts >= 16 * split)
