"""What an MLP does. Its backward pass shares work between the halves."""

import functools
from collections.abc import Collection
from dataclasses import dataclass

from ...dtypes import DType
from ...errors import UnsupportedError
from ...planning.planner import Tune
from ...steps.finish import Finish
from ...steps.norm import NormOptions
from ...views import View
from .base import Operation
from .gated import GatedOperation, Paired, Separate
from .gated_fp8 import is_dense_fp8
from .linear import LinearOperation
from .norm import AfterNorm
from .passes import Pass
from .projection import Projection

_GATED_NEEDS = {"input": "input", "gate": "up", "up": "up"}  # each with the MLP's name for it


@dataclass(frozen=True, eq=False)
class MlpOperation(Operation):
    """The slots of its halves' parameters start with "up." and "down."."""

    up: LinearOperation | GatedOperation
    down: LinearOperation
    keeps_hidden: bool
    tune: Tune

    @staticmethod
    @functools.cache
    def of(up: LinearOperation | GatedOperation, down: LinearOperation, keeps_hidden: bool) -> "MlpOperation":
        follows_cache = {"auto", "cached"} & {up.tune, down.tune}
        return MlpOperation(up, down, keeps_hidden, "auto" if follows_cache else up.tune)

    def retuned(self, tune: Tune) -> "MlpOperation":
        return self.of(self.up.retuned(tune), self.down.retuned(tune), self.keeps_hidden)

    @property
    def norm(self) -> NormOptions | None:
        return self.up.norm

    def without_norm(self) -> "MlpOperation":
        return self.of(self.up.without_norm(), self.down, self.keeps_hidden)

    def forward(self, work: Pass, out_dtype: DType | None, train: bool) -> None:
        if train and self.down.norm:
            raise UnsupportedError("down has a norm, through which an MLP cannot train; train its halves one by one")
        if train and self.norm:
            return AfterNorm(self.without_norm(), self.norm, "up.gain").forward(work, out_dtype, train)
        up, down, x = self.up.projection(work, "up."), self.down.projection(work, "down."), work.views["x"]
        place = work.result if train and self.keeps_hidden else work.temporary
        hidden = place("hidden", x.dtype, up.out_shape(x))
        out = work.result("out", out_dtype or x.dtype, down.out_shape(hidden))
        if not train:  # the first half has read x before the second writes
            work.in_place = (*work.in_place, ("out", "x"))
        up.forward(x, hidden, None, train)
        down.forward(hidden, out, work.views.get("residual"), train)

    def backward(self, work: Pass, needs: Collection[str]) -> None:
        if self.norm:
            return AfterNorm(self.without_norm(), self.norm, "up.gain").backward(work, needs)
        up, down, x = self.up.projection(work, "up."), self.down.projection(work, "down."), work.views["x"]
        hidden = View.dense("hidden", x.dtype, up.out_shape(x))
        dy = work.output_gradient(down.out_shape(hidden))
        dz_down = down.preactivation_gradient(dy, hidden, "down" in needs and "down.bias" in work.views, bool(needs))
        hidden, forms_hidden = hidden.flattened(1), "down" in needs and not self.keeps_hidden
        up_needs = [name for name, asked_as in _GATED_NEEDS.items() if asked_as in needs]
        if forms_hidden and up_needs and _forms_hidden_in_fp8(up, down, hidden, x):
            assert isinstance(up, Separate)
            up.backward_in_fp8(_hidden_gradient(down, dz_down, hidden, True), x, up_needs, (down, dz_down))
            return

        to_form = work.temporary("hidden", x.dtype, hidden.shape) if forms_hidden else None
        if isinstance(up, Projection):
            _back_through_linear(up, down, dz_down, hidden, to_form, needs)
        elif up_needs or to_form:
            up.backward(_hidden_gradient(down, dz_down, hidden, bool(up_needs)), x, up_needs, to_form)
        if "down" in needs:
            down.weight_gradient(dz_down, hidden)


def _forms_hidden_in_fp8(up: Projection | Paired | Separate, down: Projection, hidden: View, x: View) -> bool:
    return isinstance(up, Separate) and up.quantizes_gradients(hidden, x) and is_dense_fp8(down, hidden)


def _hidden_gradient(down: Projection, dz_down: View, hidden: View, is_read: bool) -> View:
    gradient = down.work.temporary("hidden_grad", hidden.dtype, hidden.shape)
    if is_read:
        down.input_gradient(dz_down, hidden, {"out": gradient})
    return gradient


def _back_through_linear(
    up: Projection, down: Projection, dz_down: View, hidden: View, to_form: View | None, needs: Collection[str]
) -> None:
    """Adds the backward pass through a plain `up` layer.

    `to_form` is `hidden` if that must be recomputed. The down GEMM applies the activation's derivative.
    """
    work, activation, preactivation = up.work, up.request.activation, up.view("preactivation")
    x, saved = work.views["x"], preactivation.flattened(1) if preactivation else None
    if "input" in needs or "up" in needs:
        dz_up = work.temporary("up.dz", up.gradient_type(x), hidden.shape)
        views, accumulate = {"out": dz_up, "saved": saved, "activated": to_form}, False
        if "up" in needs and "up.bias" in work.views:
            views["bias_grad"], accumulate = up.parameter_gradient("bias")
        down.input_gradient(dz_down, hidden, views, activation=activation, adds_to_bias_grad=accumulate)
    elif to_form and saved:
        work.add(Finish({"source": saved, "out": to_form}, activation))
    if "input" in needs:
        up.input_gradient(dz_up, x, {"out": work.result("out", x.dtype, x.shape)})
    if "up" in needs:
        up.weight_gradient(dz_up, x)
