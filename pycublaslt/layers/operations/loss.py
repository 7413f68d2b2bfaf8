"""An output head with its cross entropy and their gradients, on a chunk of the rows at a time."""

from dataclasses import dataclass

from ...dtypes import DType
from ...planning.planner import Tune
from ...precision import sum_type
from ...problem.request import Request
from ...steps.cross_entropy import CrossEntropy, LossOptions
from ...steps.finish import Finish
from ...steps.gradient import Gradient
from ...steps.step import RUN
from ...views import View, ceil_div, round_up
from .base import Operation
from .passes import Pass

# Each chunk reads and writes the weight's gradient once, so a smaller one is slower.
_CHUNK_LOGITS, _MOST_CHUNK_ROWS = 1 << 28, 4096


def gradient_gain(dtype: DType) -> float:
    """Returns the factor that the gradients carry. It keeps small probabilities within the range of FP16."""
    return 2.0**14 if dtype is DType.FP16 else 1.0


def _padded(work: Pass, view: View, shape: tuple[int, ...]) -> View:
    """Adds classes of zeros, since a GEMM with an unaligned size would copy each chunk's logits."""
    if view.shape == shape:
        return view
    work.add(Finish({"source": view, "out": (padded := work.temporary(f"padded {view.slot}", view.dtype, shape))}))
    return padded


@dataclass(frozen=True, eq=False)
class LossOperation(Operation):
    """Takes "x" [rows, K], "weight", "targets", and any "bias" and "factors" [rows]. "out" has each row's loss.

    For each slot in `needs` it also gives the gradient of the losses' sum, weighted by the factors and times
    `gradient_gain`. Those of the weight and the bias may have further classes.
    """

    request: Request
    options: LossOptions
    needs: tuple[str, ...]
    tune: Tune

    has_classes = False

    def forward(self, work: Pass, out_dtype: DType | None, train: bool) -> None:
        x, weight, bias = work.views["x"], work.given["weight"], work.views.get("bias")
        (rows, width), classes, real = x.shape, weight.shape[0], sum_type(x.dtype)
        if isinstance(weight, View):
            weight = _padded(work, weight, (round_up(classes, RUN), width))
        columns = weight.shape[0]
        bias = bias and _padded(work, bias.broadcast_to((1, classes)), (1, columns)).flattened(0)
        shapes = {"x": x.shape, "weight": weight.shape, "bias": (columns,)}
        gradients = {slot: work.result(f"{slot}_grad", real, shapes[slot]) for slot in self.needs}
        of_rows = {"losses": work.result("out", real, (rows,)), "factors": work.views.get("factors")}
        of_rows = {role: view.broadcast_to((1, rows)).T for role, view in of_rows.items() if view}

        chunks = ceil_div(rows, max(1, min(_MOST_CHUNK_ROWS, _CHUNK_LOGITS // classes)))
        step = min(rows, round_up(ceil_div(rows, chunks), RUN)) if rows else 1
        room = work.temporary("logits", x.dtype, (step, round_up(classes, RUN)))
        for start in range(0, max(rows, 1), step):
            part = x.narrow(0, start, step)
            views = {
                role: view.narrow(0, start, step)
                for role, view in {"targets": work.views["targets"], **of_rows}.items()
                if view
            }
            views["logits"] = room.narrow(0, 0, part.shape[0])
            logits = views["logits"].narrow(1, 0, columns)
            work.multiply({"a": part, "b": weight.T, "bias": bias, "out": logits}, self.request, self.tune)
            work.add(CrossEntropy(views, self.options, classes, gradient_gain(x.dtype) if gradients else 0))
            if dx := gradients.get("x"):
                work.multiply({"a": logits, "b": weight, "out": dx.narrow(0, start, step)}, self.request, self.tune)
            if total := gradients.get("weight"):
                operands = {"a": logits.T, "b": part, "c": total if start else None, "out": total}
                work.multiply(operands, self.request._replace(rows_axis="k"), self.tune)
            if total := gradients.get("bias"):
                work.add(
                    Gradient({"source": logits, "bias_grad": total.broadcast_to((1, columns))}, accumulate=start > 0)
                )
