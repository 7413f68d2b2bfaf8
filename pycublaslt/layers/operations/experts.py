"""What a MoE does: sort the pairs by expert, multiply in groups, and add up each token's rows."""

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ...arguments import broadcast, check_type
from ...dtypes import DType
from ...errors import ArgumentError, ArgumentTypeError
from ...formats import AnyView
from ...functions.casts import elementwise
from ...planning.planner import Tune, can_run
from ...precision import Precision, sum_type
from ...problem.request import Request
from ...steps.gate import IDENTITY, PAIRED_RUN, Clamps, Gate
from ...steps.gradient import Gradient
from ...steps.grouped_outer import GroupedOuter
from ...steps.routing import Combine, SortPairs, Spread
from ...views import View
from .base import Operation
from .passes import Pass, Product


def _check_inputs(work: Pass, width: int) -> None:
    if missing := {"ids", "weights"} - work.views.keys():
        raise ArgumentTypeError(f"{min(missing)}: got None; pass an array")
    x, ids, weights = work.views["x"], work.views["ids"].shape[:-1], work.views["weights"]
    for view in filter(None, (x, weights, work.views.get("residual"))):
        check_type(view.slot, view.dtype)
    if x.shape[-1:] != (width,):
        raise ArgumentError(f"x has shape {x.shape}, but the experts take {width} features; pass [..., {width}]")
    if len(ids) != len(x.shape) or ids[:-1] != x.shape[:-1] or weights.shape != ids:
        raise ArgumentError(
            f"ids has shape {ids} and weights {weights.shape}; for x {x.shape} both must be {x.shape[:-1]} + (k,)"
        )
    for slot, weight in work.views.items():
        if slot.endswith("weight") and weight.dtype is not x.dtype:
            raise ArgumentTypeError(f"x is {x.dtype} but {weight.slot} is {weight.dtype}; cast one of them")


def _combine(work: Pass, views: Mapping[str, View], out: View) -> None:
    target = out if out.merge_leading(1) else work.temporary("dense out", out.dtype, out.shape)
    work.add(Combine({**views, "out": target.flattened(1)}))
    if target != out:
        work.add(elementwise({"source": target, "out": out}))


def _needs_gate_product(work: Pass, train: bool) -> bool:
    """Whether the gate needs a GEMM of its own.

    One GEMM can read a dense gate and up projection if both have the same layout along K.
    """
    gate, up = work.given.get("gate.weight"), work.given.get("up.weight")
    if not (isinstance(gate, View) and isinstance(up, View)):
        return gate is not None
    lie_alike = gate.strides == up.strides and gate.strides[-1] == gate.dtype.itemsize
    return train or not lie_alike or gate.shape[1] % PAIRED_RUN != 0


def _gate_type(hidden: View) -> DType:
    """A gate's input may overflow FP16 where its result does not."""
    return DType.FP32 if hidden.dtype is DType.FP16 else hidden.dtype


def _halves_of(both: View, slot: str) -> tuple[View, View]:
    """Returns the gate's and the up projection's columns of a GEMM with the weight in this slot."""
    (rows, columns), (pitch, step) = both.shape, both.strides
    if slot == "halves.weight":
        return both.narrow(1, 0, columns // 2), both.narrow(1, columns // 2, columns)
    even = both._replace(shape=(rows, columns // 2), strides=(pitch, 2 * step))
    return even, even._replace(offset=both.offset + step)


def _slot_of_both(work: Pass) -> str | None:
    return next((slot for slot in ("gate_up.weight", "halves.weight") if slot in work.given), None)


def _bias_of(slot: str) -> str:
    return slot.replace(".weight", "_bias")


def _add_parameter_gradients(work: Pass, slot: str, dz: View, inputs: dict[str, View]) -> None:
    """Adds the gradients of a weight and its bias. `inputs` has the GEMM's input as "b", and any "sources"."""
    total, accumulate = work.gradient_of(slot)
    work.add(GroupedOuter({"a": dz, **inputs, "offsets": work.views["ends"], "out": total}, accumulate))
    if _bias_of(slot) in work.views:
        total, accumulate = work.gradient_of(_bias_of(slot))
        rows = total._replace(
            shape=(total.shape[0], 1, total.shape[1]), strides=(total.strides[0], 0, total.strides[1])
        )
        work.add(GroupedOuter({"b": dz, "offsets": work.views["ends"], "out": rows}, accumulate))


@dataclass(frozen=True, eq=False)
class ExpertsOperation(Operation):
    """The work of a MoE layer.

    Its weights' slots are "down.weight" and one of these: "up.weight" with an optional "gate.weight"; a "weight" that
    has runs of both in turn; "gate_up.weight", whose even rows are the gate's, with any "gate_up_bias"; or
    "halves.weight", whose first half is the gate's, with any "halves_bias".
    """

    request: Request  # with the gate's activation, or without a gate the up projection's
    clamps: Clamps | None
    tune: Tune

    has_classes = False

    @staticmethod
    @functools.cache
    def of(request: Request, clamps: Clamps | None, tune: Tune) -> "ExpertsOperation":
        return ExpertsOperation(request, clamps, tune)

    def retuned(self, tune: Tune) -> "ExpertsOperation":
        return self.of(self.request, self.clamps, tune)

    def _product(self, work: Pass, views: Mapping[str, AnyView | None], **options: Any) -> Product:
        return work.product(views, self.request._replace(activation=None)._replace(**options), self.tune)

    def forward(self, work: Pass, out_dtype: DType | None, train: bool) -> None:
        x, down = work.views["x"], work.given["down.weight"]
        _check_inputs(work, down.shape[1])
        out = work.result("out", out_dtype or x.dtype, x.shape)
        check_type("out", out.dtype)
        ids, terms = work.as_matrix(work.views["ids"], 2), {"weights": work.as_matrix(work.views["weights"])}
        if residual := work.views.get("residual"):
            terms["residual"] = work.as_matrix(broadcast(residual, x.shape, "the result's"))
        hidden = work.temporary("hidden", x.dtype, (ids.shape[0] * ids.shape[1], down.shape[2]))
        if train or not self._add_unsorted(work, ids, hidden, terms):
            self._add_sorted(work, ids, hidden, terms, train)
        if not train:  # x has been read by then
            work.in_place = (*work.in_place, ("out", "x"))

    def _add_unsorted(self, work: Pass, ids: View, hidden: View, terms: Mapping[str, View]) -> bool:
        """Adds the two GEMMs that serve one token without sorting.

        Returns False, and adds nothing, unless a backend takes both.
        """
        has_one_first_product = not _slot_of_both(work) and not _needs_gate_product(work, False)
        if ids.shape[0] != 1 or not ids.size or self.request.batch_invariant or not has_one_first_product:
            return False
        x, ids = work.views["x"].flattened(1), ids.flattened(1)
        (first,) = self._first_half(
            work, {"a": x.broadcast_to((hidden.shape[0], x.shape[1])), "ids": ids}, hidden, False
        )
        views = {"a": hidden, "b": work.given["down.weight"].T, "ids": ids, "shares": terms["weights"]}
        others = {"bias": work.views.get("down_bias"), "residual": terms.get("residual")}
        products = first, self._product(work, {**views, **others, "out": work.views["out"].flattened(1)})
        if not all(can_run(product.problem, self.tune) for product in products):
            return False
        for product in products:
            work.add_product(product)
        return True

    def _add_sorted(self, work: Pass, ids: View, hidden: View, terms: Mapping[str, View], train: bool) -> None:
        x, down, out = work.views["x"], work.given["down.weight"], work.views["out"]
        (count, width, _), pairs, keep = down.shape, hidden.shape[0], work.result if train else work.temporary
        offsets, places = keep("ends", DType.INT32, (count, 1)), keep("places", DType.INT32, ids.shape[:2])
        sources = keep("sources", DType.INT32, (pairs, 1))
        work.add(SortPairs({"ids": ids, "offsets": offsets, "sources": sources, "places": places}))
        inputs = {"a": work.as_matrix(x), "offsets": offsets, "sources": sources}
        if slot := _slot_of_both(work):
            self._add_both_halves(work, slot, inputs, hidden, train)
        else:
            for product in self._first_half(work, inputs, hidden, train):
                work.add_product(product)
        # A row may overflow FP16 where the weighted sum does not, and must not cost a wider sum its digits.
        rows = keep("rows", x.dtype if x.dtype is out.dtype is DType.BF16 else sum_type(x.dtype), (pairs, width))
        views = {"a": hidden, "b": down.T, "offsets": offsets, "bias": work.views.get("down_bias"), "out": rows}
        work.add_product(self._product(work, views, final_offsets=True))
        _combine(work, {"rows": rows, "places": places, **terms}, out)

    def _add_both_halves(self, work: Pass, slot: str, inputs: dict[str, View], hidden: View, train: bool) -> None:
        """Adds one GEMM for both halves, and a kernel for the gate, since no GEMM can pair their columns."""
        weight, keep = work.given[slot], work.result if train else work.temporary
        both = keep("preactivation", _gate_type(hidden), (hidden.shape[0], weight.shape[1]))
        work.add_product(
            self._product(work, {**inputs, "b": weight.T, "bias": work.views.get(_bias_of(slot)), "out": both})
        )
        gate, up = _halves_of(both, slot)
        work.add(Gate({"gate": gate, "up": up, "out": hidden}, self.request.activation, clamps=self.clamps))

    def _first_half(self, work: Pass, inputs: dict[str, View], hidden: View, train: bool) -> list[Product]:
        given, activation, views = work.given, self.request.activation, {**inputs, "out": hidden}
        gate_bias, up_bias, gate = given.get("gate_bias"), given.get("up_bias"), given.get("gate.weight")
        weight = given.get("weight") or given["up.weight"]
        if train:
            views["preactivation"] = work.result("preactivation", hidden.dtype, (hidden.shape[0], weight.shape[1]))
        if gate and _needs_gate_product(work, train):
            gates = (work.result if train else work.temporary)("gates", _gate_type(hidden), hidden.shape)
            operands = {**views, "b": weight.T, "bias": up_bias, "gate": gates}
            return [
                self._product(work, {**inputs, "b": gate.T, "bias": gate_bias, "out": gates}),
                self._product(work, operands, gate_activation=activation or IDENTITY, clamps=self.clamps),
            ]
        if gate or "weight" in given:
            weights = {"b": gate.T, "up_b": weight.T} if gate else {"b": weight.T}
            operands = {**views, **weights, "gate_bias": gate_bias, "up_bias": up_bias}
            return [self._product(work, operands, paired_gate_activation=activation or IDENTITY, clamps=self.clamps)]
        return [self._product(work, {**views, "b": weight.T, "bias": up_bias}, activation=activation)]

    def backward(self, work: Pass, needs: Collection[str]) -> None:
        """`needs` may name a dense projection, or the slot of its weight or its bias. Each gives both gradients."""
        x, rows, weights, places = (work.views[slot] for slot in ("x", "rows", "weights", "places"))
        dense = [slot for slot in work.views if slot.endswith(".weight")]
        trained = [slot for slot in dense if {slot, _bias_of(slot), slot.removesuffix(".weight")} & set(needs)]
        views = {"dy": work.as_matrix(work.output_gradient(x.shape)), "places": places}
        views["weights"] = work.as_matrix(weights)
        if "weights" in needs:
            views["rows"] = rows
            views["weights_grad"] = work.result("weights_grad", weights.dtype, weights.shape).flattened(1)
        if "input" in needs or trained:
            views["out"] = work.temporary("rows_grad", x.dtype, rows.shape)
        if needs:
            work.add(Spread(views))
        if "out" not in views:
            return
        shape = rows.shape[0], work.given["down.weight"].shape[2]
        hidden = work.temporary("hidden", x.dtype, shape) if "down.weight" in trained else None
        gradients, terms = self._preactivation_gradients(work, views["out"], hidden), {"places": places}
        for slot in trained:
            if hidden and slot == "down.weight":
                _add_parameter_gradients(work, slot, views["out"], {"b": hidden})
            else:
                inputs = {"b": work.as_matrix(x), "sources": work.views["sources"]}
                _add_parameter_gradients(work, slot, gradients[slot], inputs)
        if "input" not in needs:
            return
        for index, (slot, dz) in enumerate(gradients.items()):
            terms["rows"] = self._input_gradient(work, dz, slot)
            if index == len(gradients) - 1:
                _combine(work, terms, work.result("out", x.dtype, x.shape))
            else:
                part = work.temporary("part of the gradient", sum_type(x.dtype), views["dy"].shape)
                _combine(work, terms, part)
                terms["residual"] = part

    def _input_gradient(self, work: Pass, dz: View, slot: str) -> View:
        """Adds the GEMM for the input gradient of this weight.

        A choice that the user gave, FP8 and batch invariance apply only to the forward pass.
        """
        weight = work.given[slot]
        result = work.temporary(f"before {slot}", dz.dtype, (dz.shape[0], weight.shape[2]))
        views = {"a": dz, "b": weight, "offsets": work.views["ends"], "out": result}
        precision = Precision.DEFAULT if self.request.precision is Precision.FP8 else self.request.precision
        request = Request.parse(None, None, precision, None)
        work.multiply(views, request, self.tune if isinstance(self.tune, str) else "auto")
        return result

    def _preactivation_gradients(self, work: Pass, rows_grad: View, hidden: View | None) -> dict[str, View]:
        """Returns the gradients of the pre-activations, by the slot of the weight that each belongs to.

        `hidden` receives the down projection's input again.
        """
        dy, saved = self._input_gradient(work, rows_grad, "down.weight"), work.views["preactivation"]
        activation, both, again = self.request.activation, _slot_of_both(work), {"out": hidden} if hidden else {}
        slots = [slot for slot in ("weight", both, "gate.weight", "up.weight") if slot and slot in work.given]
        if slots == ["up.weight"] and not activation:
            if hidden:
                work.add(elementwise({"source": saved, "out": hidden}))
            return {"up.weight": dy}
        dz = {slot: work.temporary(f"after {slot}", dy.dtype, saved.shape) for slot in slots}
        if "weight" in dz:
            work.add(Gate({"gate": saved, "dy": dy, "gate_grad": dz["weight"], **again}, activation, True, self.clamps))
        elif both or "gate.weight" in dz:
            if both:
                halves = *_halves_of(saved, both), *_halves_of(dz[both], both)
            else:
                halves = work.views["gates"], saved, dz["gate.weight"], dz["up.weight"]
            views = dict(zip(("gate", "up", "gate_grad", "up_grad"), halves))
            work.add(Gate(views | {"dy": dy, **again}, activation, clamps=self.clamps))
        else:
            views = {"source": dy, "saved": saved, "out": dz["up.weight"]} | ({"activated": hidden} if hidden else {})
            work.add(Gradient(views, activation))
        return dz
