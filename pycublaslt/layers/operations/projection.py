"""The GEMMs and small kernels that one linear layer adds to a pass."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ...dtypes import WIDE_FLOATS, DType
from ...errors import ArgumentError, ArgumentTypeError
from ...formats import AnyView, WeightView
from ...planning.planner import Tune
from ...precision import CONVERTED, Precision
from ...problem.request import Request, resolve_for
from ...steps.gradient import Gradient
from ...views import View
from .passes import Pass


def saved_type(x: View, out: View) -> DType:
    """Returns the dtype of a saved pre-activation, which is the result's unless that is FP8."""
    return out.dtype if out.dtype in WIDE_FLOATS else x.dtype


class Projection(NamedTuple):
    """Holds one linear layer's settings and its parameters in a pass. The names of its slots start with `prefix`."""

    work: Pass
    prefix: str
    request: Request
    tune: Tune
    stored_k_first: bool  # the weight is [K, N]

    def view(self, name: str) -> View | None:
        return self.work.views.get(self.prefix + name)

    @property
    def weight(self) -> AnyView:
        """The weight, viewed as [N, K]."""
        stored = self.work.given[self.prefix + "weight"]
        return stored.T if self.stored_k_first else stored

    def out_shape(self, x: View) -> tuple[int, ...]:
        n, k = self.weight.shape
        if x.shape[-1:] != (k,):
            raise ArgumentError(f"{x.slot} has shape {x.shape}, but the weight takes {k} features; pass [..., {k}]")
        return (*x.shape[:-1], n)

    def resolved(self, x: View) -> Request:
        """Returns the request with the precision that the forward pass really has, which the backward pass
        then shares.
        """
        weight, asked = self.weight.dtype, self.request.precision
        if x.dtype not in WIDE_FLOATS:
            raise ArgumentTypeError(
                f"{x.slot} is {x.dtype}; a layer takes floats of 16 bits or more, and lt.matmul others"
            )
        precision = resolve_for(asked, x, self.weight, self.work.device)
        is_master_weight = weight is DType.FP32 and x.dtype.bits == 16
        converted = isinstance(self.weight, WeightView) or (is_master_weight and precision in CONVERTED)
        if x.dtype is not weight and not converted:
            hint = f", or give the layer precision={str(x.dtype)!r}" if is_master_weight else ""
            raise ArgumentTypeError(f"{x.slot} is {x.dtype} but the weight is {weight}; cast one of them{hint}")
        return self.request._replace(precision=precision)

    def gradient_type(self, x: View) -> DType:
        """Returns the dtype in which the pre-activation's gradient is kept for the two GEMMs that read it."""
        precision = self.resolved(x).precision
        return x.dtype if precision is Precision.FP8 else CONVERTED.get(precision, x.dtype)

    def multiply(self, x: View, views: Mapping[str, View | None], **options: Any) -> None:
        """Adds the forward GEMM, with the layer's own operands and `views`. `options` change its request."""
        own = {"a": x, "b": self.weight.T, "gain": self.view("gain"), "bias": self.view("bias")}
        self.work.multiply({**own, **views}, self.resolved(x)._replace(**options), self.tune)

    def forward(self, x: View, out: View, residual: View | None, train: bool) -> None:
        views = {"out": out, "residual": residual}
        if train and self.request.activation:
            views["preactivation"] = self.work.result(self.prefix + "preactivation", saved_type(x, out), out.shape)
        self.multiply(x, views)

    def parameter_gradient(self, name: str) -> tuple[View, bool]:
        return self.work.gradient_of(self.prefix + name)

    def preactivation_gradient(self, dy: View, x: View, needs_bias: bool, needs_products: bool) -> View:
        """Adds the pre-activation's gradient to the pass, and reduces it into the bias's gradient if that is needed."""
        source, dtype, saved = self.work.as_matrix(dy), self.gradient_type(x), self.view("preactivation")
        views = {"source": source} | ({"saved": saved.flattened(1)} if saved else {})
        if needs_products and (saved or dtype is not source.dtype):
            views["out"] = self.work.temporary(self.prefix + "dz", dtype, source.shape)
        if needs_bias:
            self.bias_gradient(views)
        elif "out" in views:
            self.work.add(Gradient(views, self.request.activation))
        return views.get("out", source)

    def bias_gradient(self, views: dict[str, View]) -> None:
        """Adds the reduction for the bias's gradient. `views` are the gradient kernel's other arrays."""
        total, accumulate = self.parameter_gradient("bias")
        views = views | {"bias_grad": total.broadcast_to((1, *total.shape))}
        self.work.add(Gradient(views, self.request.activation, accumulate=accumulate))

    def backward_request(self, x: View) -> Request:
        return self.resolved(x)._replace(activation=None, a_is_gradient=True, batch_invariant=False)

    def weight_gradient(self, dz: View, x: View) -> None:
        total, accumulate = self.parameter_gradient("weight")
        out = total.T if self.stored_k_first else total
        views = {"a": dz.T, "b": self.work.as_matrix(x), "out": out, "c": out if accumulate else None}
        self.work.multiply(views, self.backward_request(x)._replace(rows_axis="k"), self.tune)

    def input_gradient(self, dz: View, x: View, views: Mapping[str, View | None], **options: str | bool | None) -> None:
        """Adds the GEMM for the input's gradient.

        `views` has "out", and any part of the previous layer's gradient to fuse.
        """
        request = self.backward_request(x)._replace(**options)  # type: ignore[arg-type]
        out = views["out"]
        assert out is not None
        self.work.multiply({"a": dz.split_rows(out.shape[:-1]), "b": self.weight, **views}, request, self.tune)
