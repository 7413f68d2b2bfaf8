"""What a layer does, apart from its parameters. Equal layers share one operation, and so their calls."""

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ..arguments import check_type
from ..dtypes import DType
from ..errors import ArgumentError
from ..formats import AnyView
from ..planning.planner import Tune
from ..problem.request import Request
from ..steps.finish import Finish
from ..views import View
from .passes import Pass
from .projection import Projection


class Operation:
    """Stateless. A subclass says what its passes consist of."""

    tune: Tune  # "auto" if any of its products follows the cache

    def forward(self, work: Pass, out_dtype: DType | None, train: bool) -> None:
        raise NotImplementedError

    def backward(self, work: Pass, needs: Collection[str]) -> None:
        raise NotImplementedError

    def retuned(self, tune: Tune) -> "Operation":
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class LinearOperation(Operation):
    """Its slots are "x", "weight", "bias", "residual" and "out"."""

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
        """Checks the weight and the bias, and returns N and K."""
        weight, bias = parameters["weight"], parameters.get("bias")
        for view in filter(None, (weight, bias)):
            check_type(view.slot, view.dtype)
        if len(weight.shape) != 2:
            raise ArgumentError(f"weight has shape {weight.shape}; it must be a matrix")
        n, k = weight.T.shape if self.stored_k_first else weight.shape
        if bias and bias.shape != (n,):
            raise ArgumentError(f"bias has shape {bias.shape}; this weight needs ({n},)")
        return n, k

    def projection(self, work: Pass, prefix: str = "") -> Projection:
        return Projection(work, prefix, self.request, self.tune, self.stored_k_first)

    def forward(self, work: Pass, out_dtype: DType | None, train: bool) -> None:
        self.features(work.given)
        layer, x = self.projection(work), work.views["x"]
        out = work.result("out", out_dtype or x.dtype, layer.out_shape(x))
        layer.forward(x, out, work.views.get("residual"), train)

    def backward(self, work: Pass, needs: Collection[str]) -> None:
        self.features(work.given)
        layer, x = self.projection(work), work.views["x"]
        dy = work.output_gradient(layer.out_shape(x))
        dz = layer.preactivation_gradient(dy, x, "bias" in needs, "input" in needs or "weight" in needs)
        if "input" in needs:
            layer.input_gradient(dz, x, {"out": work.result("out", x.dtype, x.shape)})
        if "weight" in needs:
            layer.weight_gradient(dz, x)


@dataclass(frozen=True, eq=False)
class MlpOperation(Operation):
    """The slots of its halves' parameters start with "up." and "down."."""

    up: LinearOperation
    down: LinearOperation
    keeps_hidden: bool
    tune: Tune

    @staticmethod
    @functools.cache
    def of(up: LinearOperation, down: LinearOperation, keeps_hidden: bool) -> "MlpOperation":
        follows_cache = {"auto", "cached"} & {up.tune, down.tune}
        return MlpOperation(up, down, keeps_hidden, "auto" if follows_cache else up.tune)

    def retuned(self, tune: Tune) -> "MlpOperation":
        return self.of(self.up.retuned(tune), self.down.retuned(tune), self.keeps_hidden)

    def forward(self, work: Pass, out_dtype: DType | None, train: bool) -> None:
        up, down, x = self.up.projection(work, "up."), self.down.projection(work, "down."), work.views["x"]
        place = work.result if train and self.keeps_hidden else work.temporary
        hidden = place("hidden", x.dtype, up.out_shape(x))
        out = work.result("out", out_dtype or x.dtype, down.out_shape(hidden))
        up.forward(x, hidden, None, train)
        down.forward(hidden, out, work.views.get("residual"), train)

    def backward(self, work: Pass, needs: Collection[str]) -> None:
        up, down, x = self.up.projection(work, "up."), self.down.projection(work, "down."), work.views["x"]
        activation, hidden = self.up.request.activation, View.dense("hidden", x.dtype, up.out_shape(x))
        dy = work.output_gradient(down.out_shape(hidden))
        dz_down = down.preactivation_gradient(dy, hidden, "down" in needs and "down.bias" in work.views, bool(needs))
        hidden = hidden.flattened(1)
        saved = activated = None
        if preactivation := up.view("preactivation"):
            saved = preactivation.flattened(1)
        if "down" in needs and not self.keeps_hidden:
            activated = work.temporary("hidden", x.dtype, hidden.shape)

        if "input" in needs or "up" in needs:
            dz_up = work.temporary("up.dz", up.gradient_type(x), hidden.shape)
            views, accumulate = {"out": dz_up, "saved": saved, "activated": activated}, False
            if "up" in needs and "up.bias" in work.views:
                views["bias_grad"], accumulate = up.parameter_gradient("bias")
            down.input_gradient(dz_down, hidden, views, activation=activation, adds_to_bias_grad=accumulate)
        elif activated and saved:
            work.add(Finish({"source": saved, "out": activated}, activation))
        if "down" in needs:
            down.weight_gradient(dz_down, hidden)
        if "input" in needs:
            up.input_gradient(dz_up, x, {"out": work.result("out", x.dtype, x.shape)})
        if "up" in needs:
            up.weight_gradient(dz_up, x)
