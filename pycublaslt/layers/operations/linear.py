"""What a linear layer does."""

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ...arguments import check_type
from ...dtypes import DType
from ...errors import ArgumentError
from ...formats import AnyView
from ...planning.planner import Tune
from ...problem.request import Request
from ...steps.norm import NormOptions, check_gain
from .base import Operation
from .norm import AfterNorm
from .passes import Pass
from .projection import Projection


@dataclass(frozen=True, eq=False)
class LinearOperation(Operation):
    """The work of a linear layer. Its slots are "x", "weight", "bias", "gain", "residual" and "out"."""

    request: Request
    tune: Tune
    stored_k_first: bool  # the weight is [K, N]

    @staticmethod
    @functools.cache
    def of(request: Request, tune: Tune, stored_k_first: bool) -> "LinearOperation":
        return LinearOperation(request, tune, stored_k_first)

    def retuned(self, tune: Tune) -> "LinearOperation":
        return self.of(self.request, tune, self.stored_k_first)

    def features(self, parameters: Mapping[str, AnyView]) -> tuple[int, int]:
        """Checks the parameters, and returns N and K."""
        weight, bias = parameters["weight"], parameters.get("bias")
        for view in filter(None, (weight, bias)):
            check_type(view.slot, view.dtype)
        if len(weight.shape) != 2:
            raise ArgumentError(f"weight has shape {weight.shape}; it must be a matrix")
        n, k = weight.T.shape if self.stored_k_first else weight.shape
        if bias and bias.shape != (n,):
            raise ArgumentError(f"bias has shape {bias.shape}; this weight needs ({n},)")
        if gain := parameters.get("gain"):
            check_gain(gain, k)
        return n, k

    def projection(self, work: Pass, prefix: str = "") -> Projection:
        return Projection(work, prefix, self.request, self.tune, self.stored_k_first)

    @property
    def norm(self) -> NormOptions | None:
        return self.request.norm

    def without_norm(self) -> "LinearOperation":
        return self.of(self.request._replace(norm=None), self.tune, self.stored_k_first)

    def forward(self, work: Pass, out_dtype: DType | None, train: bool) -> None:
        if train and self.norm:
            return AfterNorm(self.without_norm(), self.norm).forward(work, out_dtype, train)
        self.features(work.given)
        layer, x = self.projection(work), work.views["x"]
        out = work.result("out", out_dtype or x.dtype, layer.out_shape(x))
        layer.forward(x, out, work.views.get("residual"), train)

    def backward(self, work: Pass, needs: Collection[str]) -> None:
        if self.norm:
            return AfterNorm(self.without_norm(), self.norm).backward(work, needs)
        self.features(work.given)
        layer, x = self.projection(work), work.views["x"]
        dy = work.output_gradient(layer.out_shape(x))
        dz = layer.preactivation_gradient(dy, x, "bias" in needs, "input" in needs or "weight" in needs)
        if "input" in needs:
            layer.input_gradient(dz, x, {"out": work.result("out", x.dtype, x.shape)})
        if "weight" in needs:
            layer.weight_gradient(dz, x)
