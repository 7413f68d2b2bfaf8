"""What a norm does by itself, and in training before another operation."""

import functools
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from ...arguments import check_type
from ...dtypes import DType
from ...errors import ArgumentError
from ...planning.planner import Tune
from ...steps.norm import Norm, NormOptions, check_gain
from ...steps.norm_gradient import NormGradient
from ...views import View
from .base import Operation, Passes
from .passes import Pass


@dataclass(frozen=True, eq=False)
class NormOperation(Operation):
    """The work of an RMS norm alone. Its slots are "x", "gain" and "out"."""

    options: NormOptions
    tune: Tune = "heuristic"  # it has no product to tune

    @staticmethod
    @functools.cache
    def of(options: NormOptions) -> "NormOperation":
        return NormOperation(options)

    def retuned(self, tune: Tune) -> "NormOperation":
        return self

    def backward(self, work: Pass, needs: Collection[str]) -> None:
        _add_gradients(work, "gain", self.options, work.output_gradient(work.views["x"].shape), needs)

    def forward(self, work: Pass, out_dtype: DType | None, train: bool) -> None:
        x, gain = work.views["x"], work.views["gain"]
        check_type("x", x.dtype)
        if not x.shape:
            raise ArgumentError("x is a scalar; a norm needs at least one axis")
        check_gain(gain, x.shape[-1])
        out = work.result("out", x.dtype, x.shape)
        if (rows := out.merge_leading(1)) is None:
            raise ArgumentError("out has unevenly spaced rows; pass a contiguous array")
        work.add(Norm.of(work.as_matrix(x), gain, rows, self.options))


def _add_gradients(work: Pass, slot: str, options: NormOptions, dy: View, needs: Collection[str]) -> None:
    x, accumulate = work.views["x"], False
    source = work.as_matrix(x)
    views = {"source": source, "gain": work.views[slot].broadcast_to(source.shape), "dy": work.as_matrix(dy)}
    if "input" in needs:
        if (rows := work.result("out", x.dtype, x.shape).merge_leading(1)) is None:
            raise ArgumentError("out has unevenly spaced rows; pass a contiguous array")
        views["out"] = rows
    if "norm" in needs:
        total, accumulate = work.gradient_of(slot)
        views["gain_grad"] = total.broadcast_to((1, *total.shape))
    work.add(NormGradient(views, options, accumulate))


class AfterNorm(NamedTuple):
    """Trains an operation on the norm of x. The backward pass computes that norm again, so it is never kept."""

    operation: Passes  # without a norm of its own
    options: NormOptions
    slot: str = "gain"
    dtype: DType | None = None  # of the norm's result, by default that of x

    def _normed(self, work: Pass, is_read: bool = True) -> View:
        x = work.views["x"]
        check_type("x", x.dtype)
        if not x.shape:
            raise ArgumentError("x is a scalar; a norm needs at least one axis")
        check_gain(work.views[self.slot], x.shape[-1])
        normed = work.temporary("normed x", self.dtype or x.dtype, x.shape)
        if is_read:
            work.add(Norm.of(work.as_matrix(x), work.views[self.slot], normed.flattened(1), self.options))
        return normed

    def forward(self, work: Pass, out_dtype: DType | None, train: bool) -> None:
        self.operation.forward(inner := work.seeing({"x": self._normed(work), self.slot: None}), out_dtype, train)
        work.views["out"] = inner.views["out"]

    def backward(self, work: Pass, needs: Collection[str]) -> None:
        others = set(needs) - {"input", "norm"}
        normed, passes_back = self._normed(work, is_read=bool(others)), others != set(needs)
        gradient = work.temporary("normed x_grad", normed.dtype, normed.shape)
        inner = work.seeing({"x": normed, "out": gradient, self.slot: None})
        self.operation.backward(inner, others | {"input"} if passes_back else others)
        if passes_back:
            _add_gradients(work, self.slot, self.options, gradient, needs)
