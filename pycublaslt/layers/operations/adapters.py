"""LoRA adapters on a linear layer, or on several that run as one. All of them together take two small GEMMs."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from ...dtypes import DType
from ...functions.casts import elementwise
from ...precision import Precision, sum_type
from ...problem.request import Request
from ...runtime.devices import Device
from ...runtime.programs import Program, Ready
from ...steps.finish import Finish
from ...steps.gate import PAIRED_RUN
from ...views import View
from .linear import LinearOperation
from .passes import Pass

KEPT = ("lora.a", "lora.b", "lora.low")


class Adapters(NamedTuple):
    """For each of the joined layers, its outputs and its adapter's factor, which is None if it has none.

    The i-th layer's adapter is in the slots "lora.i.a" [rank, K] and "lora.i.b" [outputs, rank].
    """

    sizes: tuple[int, ...]
    factors: tuple[float | None, ...]
    paired: bool  # the two layers' outputs are alternate runs


class _ScaledCopy(NamedTuple):
    views: Mapping[str, View]
    factor: float

    def program(self, device: Device) -> Program:
        run = elementwise(self.views, alpha_power=1).program(device).load(device)
        return Program((Ready(lambda pointers, stream, alpha, beta: run(pointers, stream, self.factor, beta)),))


class Adapted(NamedTuple):
    """Stacks the adapters' first matrices, and puts their second ones on a diagonal."""

    base: LinearOperation
    adapters: Adapters

    def _places(self, work: Pass, a: View, b: View) -> Iterator[tuple[str, View, float]]:
        """Yields each adapter's slots, with their places in the joint matrices and their factors."""
        (sizes, factors, paired), start = self.adapters, 0
        for index, factor in enumerate(factors):
            if factor is not None:
                rank = work.views[f"lora.{index}.a"].shape[0]
                columns = b.narrow(1, start, rank)
                if paired:
                    runs = columns.split_rows((sizes[0] // PAIRED_RUN, 2 * PAIRED_RUN))
                    place = runs.narrow(1, index * PAIRED_RUN, PAIRED_RUN)
                else:
                    place = columns.narrow(0, sum(sizes[:index]), sizes[index])
                yield from ((f"lora.{index}.a", a.narrow(0, start, rank), 1.0), (f"lora.{index}.b", place, factor))
                start += rank

    def _multiply(self, work: Pass, a: View, b: View, out: View, adds: bool = False, rows_axis: str = "m") -> None:
        precision = Precision.TF32 if self.base.request.precision is Precision.TF32 else None
        request = Request.parse(None, None, precision, None)._replace(rows_axis=rows_axis)
        work.multiply({"a": a, "b": b, "c": out if adds else None, "out": out}, request, "auto")

    def forward(self, work: Pass, out_dtype: DType | None, train: bool) -> None:
        self.base.forward(work, out_dtype, train)
        x, out, keep = (
            work.as_matrix(work.views["x"]),
            work.views["out"].flattened(1),
            work.result if train else work.temporary,
        )
        rank = sum(view.shape[0] for slot, view in work.views.items() if slot.endswith(".a"))
        shapes = (rank, x.shape[1]), (out.shape[1], rank), (x.shape[0], rank)
        a, b, low = (keep(slot, x.dtype, shape) for slot, shape in zip(KEPT, shapes))
        if len(self.adapters.sizes) > 1:
            work.add(Finish({"out": b}))
        for slot, place, factor in self._places(work, a, b):
            work.add(_ScaledCopy({"source": work.views[slot].split_rows(place.shape[:-1]), "out": place}, factor))
        self._multiply(work, x, a.T, low)
        self._multiply(work, low, b.T, out, adds=True)

    def backward(self, work: Pass, needs: Collection[str]) -> None:
        x, (a, b, low) = work.as_matrix(work.views["x"]), (work.views[slot] for slot in KEPT)
        if (dy := work.views["dy"]).dtype is not x.dtype:
            work.add(elementwise({"source": dy, "out": (dy := work.temporary("narrow dy", x.dtype, dy.shape))}))
            work = work.seeing({"dy": dy})
        self.base.backward(work, needs)
        dy, low_grad = work.as_matrix(dy), work.temporary("lora.low_grad", low.dtype, low.shape)
        self._multiply(work, dy, b, low_grad)
        if "input" in needs:
            self._multiply(work, low_grad, a, work.views["out"].flattened(1), adds=True)
        if "lora" in needs:
            a_grad, b_grad = (work.temporary(f"{each.slot}_grad", sum_type(x.dtype), each.shape) for each in (a, b))
            self._multiply(work, low_grad.T, x, a_grad, rows_axis="k")
            self._multiply(work, dy.T, low, b_grad, rows_axis="k")
            for slot, place, factor in self._places(work, a_grad, b_grad):
                total = work.gradient_of(slot)[0].split_rows(place.shape[:-1])
                work.add(_ScaledCopy({"source": place, "out": total}, factor))
