"""What a gated layer does, and the GEMMs and small kernels that it adds to a pass.

Its halves are either paired, as alternate runs of one quantized weight's rows, or separate, with a GEMM each.
"""

import functools
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from ...dtypes import DType
from ...planning.planner import Tune
from ...steps.gate import IDENTITY, Gate
from ...steps.norm import Norm, NormOptions
from ...views import View
from . import gated_fp8
from .base import Operation
from .linear import LinearOperation
from .norm import AfterNorm
from .passes import Pass
from .projection import Projection, saved_type


@dataclass(frozen=True, eq=False)
class GatedOperation(Operation):
    """The slots of its halves' parameters start with "gate." and "up.". "gain" and a paired "weight" are its own."""

    gate: LinearOperation
    up: LinearOperation
    norm: NormOptions | None
    tune: Tune

    @staticmethod
    @functools.cache
    def of(gate: LinearOperation, up: LinearOperation, norm: NormOptions | None) -> "GatedOperation":
        # A given choice is for the GEMM that applies the gate.
        return GatedOperation(gate if isinstance(gate.tune, str) else gate.retuned("auto"), up, norm, up.tune)

    def retuned(self, tune: Tune) -> "GatedOperation":
        return self.of(self.gate.retuned(tune), self.up.retuned(tune), self.norm)

    def projection(self, work: Pass, prefix: str = "") -> "Paired | Separate":
        activation = self.gate.request.activation
        if f"{prefix}weight" in work.given:
            return Paired(self.up.projection(work, prefix), activation, self.norm)
        gate, up = self.gate.projection(work, f"{prefix}gate."), self.up.projection(work, f"{prefix}up.")
        return Separate(gate._replace(request=up.request), up, activation, self.norm, prefix)

    def without_norm(self) -> "GatedOperation":
        return self.of(self.gate, self.up, None)

    def forward(self, work: Pass, out_dtype: DType | None, train: bool) -> None:
        if train and self.norm:
            return AfterNorm(self.without_norm(), self.norm).forward(work, out_dtype, train)
        layer, x = self.projection(work), work.views["x"]
        out = work.result("out", out_dtype or x.dtype, layer.out_shape(x))
        layer.forward(x, out, work.views.get("residual"), train)

    def backward(self, work: Pass, needs: Collection[str]) -> None:
        if self.norm:
            return AfterNorm(self.without_norm(), self.norm).backward(work, needs)
        layer, x = self.projection(work), work.views["x"]
        dy = work.output_gradient(layer.out_shape(x))
        if needs:
            layer.backward(work.as_matrix(dy), x, needs)


class Paired(NamedTuple):
    both: Projection
    activation: str | None
    norm: NormOptions | None

    def out_shape(self, x: View) -> tuple[int, ...]:
        *leading, columns = self.both.out_shape(x)
        return (*leading, columns // 2)

    def _biases(self) -> dict[str, View]:
        return {f"{half}_bias": bias for half in ("gate", "up") if (bias := self.both.view(f"{half}.bias"))}

    def forward(self, x: View, out: View, residual: View | None, train: bool) -> None:
        both, views = self.both, {"out": out, "residual": residual, **self._biases()}
        if train:
            views["preactivation"] = both.work.result(
                f"{both.prefix}preactivation", saved_type(x, out), both.out_shape(x)
            )
        both.multiply(x, views, norm=self.norm, paired_gate_activation=self.activation or IDENTITY)

    def backward(self, dy: View, x: View, needs: Collection[str], hidden: View | None = None) -> None:
        """Adds the backward pass.

        `dy` is a matrix, and `hidden` is a matrix in which to recompute the forward result.
        """
        both, work = self.both, self.both.work
        saved = work.views[f"{both.prefix}preactivation"].flattened(1)
        views = {"gate": saved, **{role: bias.broadcast_to(dy.shape) for role, bias in self._biases().items()}}
        if hidden:
            views["out"] = hidden
        if "input" in needs:
            views |= {"dy": dy, "gate_grad": work.temporary(f"{both.prefix}dz", both.gradient_type(x), saved.shape)}
        work.add(Gate(views, self.activation, paired=True))
        if "input" in needs:
            both.input_gradient(views["gate_grad"], x, {"out": work.result("out", x.dtype, x.shape)})


class Separate(NamedTuple):
    gate: Projection  # without its activation
    up: Projection
    activation: str | None
    norm: NormOptions | None
    prefix: str

    def out_shape(self, x: View) -> tuple[int, ...]:
        return self.up.out_shape(x)

    def _normed(self, x: View, options: NormOptions) -> View:
        """Adds the norm once for both GEMMs, and returns its result."""
        work = self.up.work
        normed = work.temporary(f"{self.prefix}normed x", x.dtype, x.shape)
        work.add(Norm.of(work.as_matrix(x), work.views[f"{self.prefix}gain"], normed.flattened(1), options))
        return normed

    def forward(self, x: View, out: View, residual: View | None, train: bool) -> None:
        work, views = self.up.work, {"out": out, "residual": residual}
        self.up.resolved(x)  # checks x's type, while an error can still name it
        if self.norm:
            x = self._normed(x, self.norm)
        if train:
            views["gate"], views["preactivation"] = (
                work.result(f"{half.prefix}preactivation", saved_type(x, out), out.shape)
                for half in (self.gate, self.up)
            )
        else:
            # A gate may overflow FP16 where the result does not, and must not cost a wider result its digits.
            dtype = x.dtype if x.dtype.bits > 16 or x.dtype is out.dtype is DType.BF16 else DType.FP32
            views["gate"] = work.temporary(f"{self.prefix}gates", dtype, out.shape)
        self.gate.multiply(x, {"out": views["gate"]})
        self.up.multiply(x, views, gate_activation=self.activation or IDENTITY)

    @property
    def halves(self) -> dict[str, Projection]:
        return {"gate": self.gate, "up": self.up}

    def _saved(self) -> dict[str, View]:
        return {name: half.work.views[f"{half.prefix}preactivation"].flattened(1) for name, half in self.halves.items()}

    def quantizes_gradients(self, dy: View, x: View) -> bool:
        return gated_fp8.suits(self.halves.values(), x, [*self._saved().values(), dy])

    def backward_in_fp8(
        self, dy: View, x: View, needs: Collection[str], down: tuple[Projection, View] | None = None
    ) -> None:
        gated_fp8.backward(self.halves, self.activation, self._saved() | {"dy": dy}, x, needs, down)

    def backward(self, dy: View, x: View, needs: Collection[str], hidden: View | None = None) -> None:
        """Adds the backward pass, like `Paired.backward`. `needs` may also name the two halves."""
        if not hidden and self.quantizes_gradients(dy, x):
            self.backward_in_fp8(dy, x, needs)
            return
        work, halves, views = self.up.work, self.halves, self._saved()
        if hidden:
            views["out"] = hidden
        if needs:
            views["dy"] = dy
            for name, half in halves.items():
                views[f"{name}_grad"] = work.temporary(f"{half.prefix}dz", half.gradient_type(x), dy.shape)
        work.add(Gate(views, self.activation))
        if "input" in needs:
            dx = work.result("out", x.dtype, x.shape)
            self.gate.input_gradient(views["gate_grad"], x, {"out": dx})
            self.up.input_gradient(views["up_grad"], x, {"out": dx, "c": dx})
        for name, half in halves.items():
            if name in needs:
                half.weight_gradient(views[f"{name}_grad"], x)
        for name, half in halves.items():  # afterwards, so that in FP8 both GEMMs find x quantized once
            if name in needs and half.view("bias"):
                half.bias_gradient({"source": views[f"{name}_grad"]})
