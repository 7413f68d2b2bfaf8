"""Assembles one program from the GEMMs and small kernels of a whole forward or backward pass."""

import copy
import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ...arguments import check_type
from ...dtypes import DType
from ...errors import ArgumentError, ArgumentTypeError
from ...formats import AnyView
from ...functions.casts import elementwise
from ...planning.plan import Plan
from ...planning.planner import Decision, Tune, decide, warm_calls
from ...problem.problem import Problem
from ...problem.request import Request, make_problem
from ...problem.table import IN_PLACE
from ...routes.grouped.decode import sorting_for_itself
from ...runtime.devices import Device
from ...runtime.programs import Program
from ...steps.norm import Norm
from ...steps.quantize import without_repeated_quantizing
from ...steps.routing import SortPairs
from ...steps.step import Step
from ...views import View


class Product(NamedTuple):
    """A GEMM of a pass, for which no kernel has been chosen yet."""

    problem: Problem
    tune: Tune
    views: Mapping[str, AnyView]
    request: Request

    def plan(self) -> Plan:
        """Returns the GEMM's plan, which equal layers share."""
        key = self.tune, self.problem.device, self.request, *self.views.items()
        return warm_calls.get(key) or warm_calls.keep(
            key, Plan(self.views, self.problem.device, self.request, self.tune)
        )


class Pass:
    """Plain data until `decisions` is asked for.

    `given` has the caller's operands by slot. `views` has those that are arrays, and the results that the pass adds.
    """

    def __init__(self, device: Device, views: Mapping[str, AnyView]) -> None:
        self.device, self.given = device, views
        self.views = {slot: view for slot, view in views.items() if isinstance(view, View)}
        self.results: list[View] = []
        self.products: list[Product] = []
        self.temporaries: list[View] = []
        self.in_place = IN_PLACE  # the written and read slots that may be one array
        self._parts: list[Step | None] = []  # None stands for the next product

    def result(self, slot: str, dtype: DType, shape: tuple[int, ...]) -> View:
        """Returns the caller's array for that slot, or a new one."""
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

    def seeing(self, views: Mapping[str, View | None]) -> "Pass":
        """Returns the same pass, for an operation that is to find these arrays in those slots. None empties a slot."""
        twin = copy.copy(self)
        twin.given = {slot: view for slot, view in {**self.given, **views}.items() if view}
        twin.views = {slot: view for slot, view in {**self.views, **views}.items() if view}
        return twin

    def output_gradient(self, shape: tuple[int, ...]) -> View:
        dy = self.views["dy"]
        if dy.shape != shape:
            raise ArgumentError(f"dy has shape {dy.shape}, but the forward pass gave {shape}; pass its gradient")
        check_type("dy", dy.dtype)
        return dy

    def gradient_of(self, slot: str) -> tuple[View, bool]:
        """Returns where a parameter's gradient goes, and whether it is added to what is there."""
        parameter, known = self.views[slot], self.views.get(f"{slot}_grad")
        dtype = DType.FP32 if known and known.dtype is DType.FP32 else parameter.dtype
        return self.result(f"{slot}_grad", dtype, parameter.shape), f"{slot}_grad" in self.given

    def temporary(self, slot: str, dtype: DType, shape: tuple[int, ...]) -> View:
        self.temporaries.append(View.dense(slot, dtype, shape))
        return self.temporaries[-1]

    def as_matrix(self, view: View, inner_axes: int = 1) -> View:
        """Returns the view with its leading axes merged into one, and adds a copy if its strides do not allow that."""
        if view.merge_leading(inner_axes) is None:
            copy = self.temporary(f"dense {view.slot}", view.dtype, view.shape)
            self.add(elementwise({"source": view, "out": copy}))
            view = copy
        return view.flattened(inner_axes)

    def add(self, step: Step) -> None:
        self._parts.append(step)

    def product(self, views: Mapping[str, AnyView | None], request: Request, tune: Tune) -> Product:
        """Describes a GEMM, without adding it to the pass."""
        present = {role: view for role, view in views.items() if view}
        request = request._replace(out_dtype=present["out"].dtype, mixed_types=True)
        return Product(make_problem(present, self.device, request)[0], tune, present, request)

    def add_product(self, product: Product) -> None:
        self.products.append(product)
        self._parts.append(None)

    def multiply(self, views: Mapping[str, AnyView | None], request: Request, tune: Tune) -> None:
        self.add_product(self.product(views, request, tune))

    def decisions(self, load: bool = True) -> list[Decision]:
        return [decide(product.problem, product.tune, load) for product in self.products]

    def program(self, of_products: Iterable[Program], least_scratch: int = 0, rows: int | None = None) -> Program:
        """Assembles the pass from a program for each GEMM.

        With `rows`, those are for fewer rows than the forward pass's own.
        """
        products = iter(of_products)
        if self._parts == [None] and not (self.temporaries or least_scratch):
            return next(products)
        parts: list[Program] = []
        previous = Program()
        for earlier, step in itertools.pairwise([None, *self._parts]):
            if rows is not None and step is not None:
                assert isinstance(step, Norm)  # evenly spaced rows need no other
                step = step.with_rows(rows)
            if step is not None:
                parts.append(step.program(self.device))
                previous = Program()
                continue
            product = next(products)
            if isinstance(earlier, SortPairs) and (both := sorting_for_itself(product, earlier, self.device)):
                parts[-1] = both
            else:
                parts.append(without_repeated_quantizing(product, previous))
            previous = product
        return Program.chain(parts).needing(least_scratch).with_temporaries(self.temporaries)
