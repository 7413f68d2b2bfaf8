"""What a fused block of a torch model does in training, where its weights may be wider than its activations."""

from collections.abc import Collection
from dataclasses import dataclass

from ...dtypes import DType
from ...formats import AnyView, WeightView
from ...functions.casts import elementwise
from ...planning.planner import Tune
from ...precision import Precision
from ...steps.gate import Gate
from ...steps.norm import NormOptions
from ...views import View
from .adapters import Adapted, Adapters
from .base import Operation, Passes
from .gated import GatedOperation
from .linear import LinearOperation
from .mlp import MlpOperation
from .norm import AfterNorm
from .passes import Pass

# Quantizing the activations and their gradients costs in proportion to N + K, and FP8 saves in proportion to N * K.
# On an H100 it pays from about this ratio.
_LEAST_SIZE_FOR_FP8 = 900


def _converting(operation: LinearOperation, weight: AnyView, dtype: DType) -> LinearOperation:
    """Gives a GEMM the precision in which it trains. It converts a float32 weight itself, and keeps no copy."""
    request, (n, k) = operation.request, weight.shape
    is_too_small = request.precision is Precision.FP8 and n * k < _LEAST_SIZE_FOR_FP8 * (n + k)
    is_master = request.precision is Precision.DEFAULT and weight.dtype is not dtype
    if isinstance(weight, WeightView) or not (is_too_small or is_master):
        return operation
    precision = Precision.FP16 if dtype is DType.FP16 else Precision.BF16
    return operation.of(request._replace(precision=precision, fast_accumulation=False), operation.tune, False)


def _parts_of(work: Pass) -> list[View]:
    return [view for slot, view in work.views.items() if slot[0].isdigit() and slot.endswith("weight")]


def _rows_for(parts: list[View], joint: View) -> list[View]:
    starts = [sum(part.shape[0] for part in parts[:index]) for index in range(len(parts))]
    return [joint.narrow(0, start, part.shape[0]) for start, part in zip(starts, parts)]


@dataclass(frozen=True, eq=False)
class TrainingOperation(Operation):
    """A linear layer or a gated MLP after an optional norm, whose GEMMs take their activations in `dtype`.

    Dense layers that share their input are "0.weight", "1.weight" and so on, and run as one. The result has the
    residual's dtype if there is one. `backward` takes "input", "norm" and the other parameters' slots as its needs.
    """

    inner: LinearOperation | MlpOperation
    norm: NormOptions | None
    dtype: DType
    tune: Tune
    adapters: Adapters | None = None  # of a linear layer

    has_classes = False

    def _prepared(self, work: Pass) -> tuple[Passes, Pass]:
        if parts := _parts_of(work):
            joint = work.temporary("weight", self.dtype, (sum(part.shape[0] for part in parts), parts[0].shape[1]))
            for part, rows in zip(parts, _rows_for(parts, joint)):
                work.add(elementwise({"source": part, "out": rows}))
            work = work.seeing({"weight": joint})
        inner, given = self.inner, work.given
        passes: Passes
        if isinstance(inner, LinearOperation):
            linear = _converting(inner, given["weight"], self.dtype)
            passes = Adapted(linear, self.adapters) if self.adapters else linear
        else:
            assert isinstance(inner.up, GatedOperation)
            first = given.get("up.weight") or given["up.up.weight"]
            gate, up = (_converting(half, first, self.dtype) for half in (inner.up.gate, inner.up.up))
            down = _converting(inner.down, given["down.weight"], self.dtype)
            passes = MlpOperation.of(GatedOperation.of(gate, up, None), down, False)
        return AfterNorm(passes, self.norm, dtype=self.dtype) if self.norm else passes, work

    def forward(self, work: Pass, out_dtype: DType | None, train: bool) -> None:
        operation, work = self._prepared(work)
        operation.forward(work, work.views["residual"].dtype if "residual" in work.views else None, train)

    def backward(self, work: Pass, needs: Collection[str]) -> None:
        operation, inner = self._prepared(work)
        names = {"weight" if slot[0].isdigit() else slot.split(".")[0] for slot in needs}
        parts = _parts_of(work) if "weight" in names else []
        if parts:
            dtype = DType.FP32 if any(part.dtype is DType.FP32 for part in parts) else self.dtype
            inner.views["weight_grad"] = work.temporary("weight_grad", dtype, inner.views["weight"].shape)
        operation.backward(inner, names)
        for part, rows in zip(parts, _rows_for(parts, inner.views["weight_grad"]) if parts else ()):
            if part.slot in needs:
                work.add(elementwise({"source": rows, "out": work.gradient_of(part.slot)[0]}))


@dataclass(frozen=True, eq=False)
class GateOperation(Operation):
    """The gate alone, for an MLP whose layers have adapters. x has both its inputs, as halves or as alternate runs."""

    activation: str
    paired: bool
    tune: Tune = "heuristic"  # it has no product to tune

    has_classes = False

    def _inputs(self, both: View, gate: str, up: str) -> dict[str, View]:
        half = both.shape[1] // 2
        return {gate: both} if self.paired else {gate: both.narrow(1, 0, half), up: both.narrow(1, half, half)}

    def forward(self, work: Pass, out_dtype: DType | None, train: bool) -> None:
        x = work.views["x"]
        out = work.result("out", x.dtype, (*x.shape[:-1], x.shape[-1] // 2)).flattened(1)
        work.add(Gate(self._inputs(work.as_matrix(x), "gate", "up") | {"out": out}, self.activation, self.paired))

    def backward(self, work: Pass, needs: Collection[str]) -> None:
        x = work.views["x"]
        views = self._inputs(work.as_matrix(x), "gate", "up") | {"dy": work.as_matrix(work.views["dy"])}
        views |= self._inputs(work.result("out", x.dtype, x.shape).flattened(1), "gate_grad", "up_grad")
        work.add(Gate(views, self.activation, self.paired))
