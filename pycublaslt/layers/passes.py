"""Assembles one program from the products and small kernels of a whole forward or backward pass."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

from ..dtypes import DType
from ..errors import ArgumentError, ArgumentTypeError
from ..functions.casts import elementwise
from ..planning.plan import Plan
from ..planning.planner import Tune, memos
from ..precision import CONVERTED, Precision
from ..problem.request import WIDE_FLOATS, Request, check_type, resolve_for
from ..runtime.devices import Device
from ..runtime.programs import Program
from ..runtime.store import Memo
from ..steps.gradient import Gradient
from ..steps.step import Step
from ..views import View

_plans: Memo[tuple[Hashable, ...], Plan] = Memo(4096)  # so that equal layers share them
memos.append(_plans)


class Pass:
    """`views` are by slot: first the caller's arrays, then the results and temporaries that the pass adds."""

    def __init__(self, device: Device, views: Mapping[str, View], tune: Tune | None = None) -> None:
        self.device, self.views, self.tune = device, dict(views), tune
        self.results: list[View] = []
        self.plans: list[Plan] = []
        self._temporaries: list[View] = []
        self._parts: list[Program] = []

    def result(self, slot: str, dtype: DType, shape: tuple[int, ...]) -> View:
        """The caller's array for that slot, or a new one."""
        if slot not in self.views:
            self.views[slot] = View.dense(slot, dtype, shape)
            self.results.append(self.views[slot])
        view = self.views[slot]
        if view.shape != shape:
            raise ArgumentError(f"{slot} has shape {view.shape}; it must have {shape}")
        if view.dtype is not dtype:
            hint = f", or out_dtype={str(view.dtype)!r} to the forward pass" if slot == "out" else ""
            raise ArgumentTypeError(
                f"{slot} is {view.dtype}, but the result is {dtype}; pass an array of that type{hint}"
            )
        return view

    def output_gradient(self, shape: tuple[int, ...]) -> View:
        dy = self.views["dy"]
        if dy.shape != shape:
            raise ArgumentError(f"dy has shape {dy.shape}, but the forward pass gave {shape}; pass its gradient")
        check_type("dy", dy.dtype)
        return dy

    def temporary(self, slot: str, dtype: DType, shape: tuple[int, ...]) -> View:
        self._temporaries.append(View.dense(slot, dtype, shape))
        return self._temporaries[-1]

    def as_matrix(self, view: View) -> View:
        """With its leading axes as one, by a copy where it must."""
        if view.merge_leading(1) is None:
            copy = self.temporary(f"dense {view.slot}", view.dtype, view.shape)
            self.add(elementwise({"source": view, "out": copy}))
            view = copy
        return view.flattened(1)

    def add(self, step: Step) -> None:
        self._parts.append(step.program(self.device))

    def multiply(self, views: Mapping[str, View | None], request: Request, tune: Tune) -> None:
        present = {role: view for role, view in views.items() if view}
        request = request._replace(out_dtype=present["out"].dtype, mixed_types=True)
        key = self.tune or tune, self.device, request, *present.items()
        plan = _plans.get(key) or _plans.keep(key, Plan(present, self.device, request, self.tune or tune))
        self.plans.append(plan)
        self._parts.append(plan._decision.program)

    def program(self, least_scratch: int = 0) -> Program:
        return Program.chain(self._parts).needing(least_scratch).with_temporaries(self._temporaries)


class Projection(NamedTuple):
    """One linear layer's settings, and its parameters in a pass. Its slots' names start with `prefix`."""

    work: Pass
    prefix: str
    request: Request
    tune: Tune
    stored_k_first: bool  # the weight is [K, N]

    def view(self, name: str) -> View | None:
        return self.work.views.get(self.prefix + name)

    def _n_first(self, view: View) -> View:
        return view.T if self.stored_k_first else view

    @property
    def weight(self) -> View:
        return self._n_first(self.work.views[self.prefix + "weight"])

    def out_shape(self, x: View) -> tuple[int, ...]:
        n, k = self.weight.shape
        if x.shape[-1:] != (k,):
            raise ArgumentError(f"{x.slot} has shape {x.shape}, but the weight takes {k} features; pass [..., {k}]")
        return (*x.shape[:-1], n)

    def _resolved(self, x: View) -> Request:
        """With the precision that the forward pass really has, which the backward pass then shares."""
        weight, asked = self.weight.dtype, self.request.precision
        if x.dtype not in WIDE_FLOATS:
            raise ArgumentTypeError(
                f"{x.slot} is {x.dtype}; a layer takes floats of 16 bits or more, and lt.matmul others"
            )
        precision = resolve_for(asked, x, self.weight, self.work.device)
        converted = self.weight.packed or (weight is DType.FP32 and x.dtype.bits == 16 and precision in CONVERTED)
        if x.dtype is not weight and not converted:
            hint = (
                f", or give the layer precision={str(x.dtype)!r}" if weight is DType.FP32 and x.dtype.bits == 16 else ""
            )
            raise ArgumentTypeError(f"{x.slot} is {x.dtype} but the weight is {weight}; cast one of them{hint}")
        return self.request._replace(precision=precision)

    def gradient_type(self, x: View) -> DType:
        """In which the pre-activation's gradient is kept for the two products that read it."""
        precision = self._resolved(x).precision
        return x.dtype if precision is Precision.FP8 else CONVERTED.get(precision, x.dtype)

    def forward(self, x: View, out: View, residual: View | None, train: bool) -> None:
        views = {"a": x, "b": self.weight.T, "out": out, "bias": self.view("bias"), "residual": residual}
        if train and self.request.activation:
            # In the result's type, unless that is FP8.
            dtype = out.dtype if out.dtype in WIDE_FLOATS else x.dtype
            views["preactivation"] = self.work.result(self.prefix + "preactivation", dtype, out.shape)
        self.work.multiply(views, self._resolved(x), self.tune)

    def parameter_gradient(self, name: str) -> tuple[View, bool]:
        """Where a parameter's gradient goes, and whether it is added to what is there."""
        parameter, slot = self.work.views[self.prefix + name], f"{self.prefix}{name}_grad"
        given = self.work.views.get(slot)
        dtype = DType.FP32 if given and given.dtype is DType.FP32 else parameter.dtype
        return self.work.result(slot, dtype, parameter.shape), given is not None

    def preactivation_gradient(self, dy: View, x: View, needs_bias: bool, needs_products: bool) -> View:
        """Also sums it into the bias's gradient, if that is needed."""
        source, dtype, saved = self.work.as_matrix(dy), self.gradient_type(x), self.view("preactivation")
        views, accumulate = {"source": source} | ({"saved": saved.flattened(1)} if saved else {}), False
        if needs_products and (saved or dtype is not source.dtype):
            views["out"] = self.work.temporary(self.prefix + "dz", dtype, source.shape)
        if needs_bias:
            total, accumulate = self.parameter_gradient("bias")
            views["bias_grad"] = total.broadcast_to((1, *total.shape))
        if "out" in views or needs_bias:
            self.work.add(Gradient(views, self.request.activation, accumulate=accumulate))
        return views.get("out", source)

    def _backward_request(self, x: View) -> Request:
        return self._resolved(x)._replace(activation=None, a_is_gradient=True)

    def weight_gradient(self, dz: View, x: View) -> None:
        total, accumulate = self.parameter_gradient("weight")
        out = self._n_first(total)
        views = {"a": dz.T, "b": self.work.as_matrix(x), "out": out, "c": out if accumulate else None}
        self.work.multiply(views, self._backward_request(x)._replace(rows_axis="k"), self.tune)

    def input_gradient(self, dz: View, x: View, views: Mapping[str, View | None], **options: str | bool | None) -> None:
        """`views` has "out", and whatever of the previous layer's gradient the product should take on."""
        request = self._backward_request(x)._replace(**options)  # type: ignore[arg-type]
        out = views["out"]
        assert out is not None
        self.work.multiply({"a": dz.split_rows(out.shape[:-1]), "b": self.weight, **views}, request, self.tune)
