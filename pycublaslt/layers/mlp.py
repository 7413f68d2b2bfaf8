"""Two linear layers, whose backward pass shares work."""

from collections.abc import Collection, Mapping

from ..calls.operands import Array, common_device
from ..dtypes import DType, DTypeLike
from ..errors import ArgumentError, ArgumentTypeError
from ..planning.plan import Plan
from ..planning.planner import Tune
from ..problem.request import count
from ..steps.finish import Finish
from ..views import View
from .base import Layer
from .linear import Linear
from .passes import Pass, Projection
from .state import Grads


class MLP(Layer):
    """`down(up(x)) + residual`.

    Training keeps `x` and the pre-activations, and forms the hidden activation again in `backward`. `keep_hidden`
    keeps that too, which is a little faster.
    """

    def __init__(self, up: Linear, down: Linear, *, keep_hidden: bool = False, name: str | None = None) -> None:
        self._halves = {"up": up, "down": down}
        for role, half in self._halves.items():
            if not isinstance(half, Linear):
                raise ArgumentTypeError(f"{role}: got {type(half).__name__}; pass a Linear")
        if up.out_features != down.in_features:
            raise ArgumentError(
                f"up gives {up.out_features} features but down takes {down.in_features}; they must match"
            )
        super().__init__(
            name, {f"{role}.{p}": getattr(half, p) for role, half in self._halves.items() for p in ("weight", "bias")}
        )
        common_device(self._operands())
        self.in_features, self.out_features = up.in_features, down.out_features
        # Without an activation, the hidden array is itself the pre-activation.
        self._keeps_hidden = bool(keep_hidden) or up.activation is None
        self._retune(None)

    @property
    def up(self) -> Linear:
        return self._halves["up"]

    @property
    def down(self) -> Linear:
        return self._halves["down"]

    def _retune(self, tune: Tune | None) -> None:
        self._tunes = tune or self.up._tune, tune or self.down._tune
        self._tune = "auto" if {"auto", "cached"} & set(self._tunes) else self._tunes[0]
        self._settings = repr((self.up._settings, self.down._settings, self._tunes, self._keeps_hidden))

    def plan(
        self, rows: int, dtype: DTypeLike = None, *, residual: bool = False, out_dtype: DTypeLike = None
    ) -> tuple[Plan, Plan]:
        """The two plans that a call on a contiguous `x` of that many rows would use."""
        up, down = self._passes(self._operands(), count("rows", rows), dtype, residual, out_dtype)[0].plans
        return up, down

    def _projections(self, work: Pass) -> list[Projection]:
        halves = zip(self._halves.items(), self._tunes)
        return [half._projection(work, f"{role}.")._replace(tune=tune) for (role, half), tune in halves]

    def _forward(self, work: Pass, out_dtype: DType | None, train: bool) -> None:
        (up, down), x = self._projections(work), work.views["x"]
        place = work.result if train and self._keeps_hidden else work.temporary
        hidden = place("hidden", x.dtype, up.out_shape(x))
        out = work.result("out", out_dtype or x.dtype, down.out_shape(hidden))
        up.forward(x, hidden, None, train)
        down.forward(hidden, out, work.views.get("residual"), train)

    def _backward(self, work: Pass, needs: Collection[str]) -> None:
        (up, down), x = self._projections(work), work.views["x"]
        hidden = View.dense("hidden", x.dtype, up.out_shape(x))
        dy = work.output_gradient(down.out_shape(hidden))
        dz_down = down.preactivation_gradient(dy, hidden, "down" in needs and self.down.bias is not None, bool(needs))
        saved, hidden = up.view("preactivation"), hidden.flattened(1)
        saved = saved and saved.flattened(1)
        activated = (
            work.temporary("hidden", x.dtype, hidden.shape) if "down" in needs and not self._keeps_hidden else None
        )

        if "input" in needs or "up" in needs:
            dz_up = work.temporary("up.dz", up.gradient_type(x), hidden.shape)
            total, accumulate = (
                up.parameter_gradient("bias") if "up" in needs and self.up.bias is not None else (None, False)
            )
            views = {"out": dz_up, "saved": saved, "activated": activated, "bias_grad": total}
            down.input_gradient(dz_down, hidden, views, activation=self.up.activation, adds_to_bias_grad=accumulate)
        elif activated and saved:
            work.add(Finish({"source": saved, "out": activated}, self.up.activation))
        if "down" in needs:
            down.weight_gradient(dz_down, hidden)
        if "input" in needs:
            up.input_gradient(dz_up, x, {"out": work.result("out", x.dtype, x.shape)})
        if "up" in needs:
            up.weight_gradient(dz_up, x)

    def _gradient_names(self) -> tuple[str, ...]:
        return "input", *(role for role, half in self._halves.items() if not half._is_quantized)

    def _buffers(self, grads: Grads, needs: Collection[str]) -> dict[str, Array]:
        parts = {role: getattr(grads, role) or Grads() for role in self._halves}
        if grads.weight is not None or grads.bias is not None or not all(isinstance(p, Grads) for p in parts.values()):
            raise ArgumentError("accumulate_into: an MLP takes lt.Grads(up=lt.Grads(...), down=lt.Grads(...))")
        buffers: dict[str, Array] = {}
        for role, half in self._halves.items():
            buffers |= half._buffers(parts[role], half._gradient_names() if role in needs else (), f"{role}.")
        return buffers

    def _grads(self, arrays: Mapping[str, Array]) -> Grads:
        up, down = (
            half._grads(arrays, f"{role}.") if f"{role}.weight_grad" in arrays else None
            for role, half in self._halves.items()
        )
        return Grads(arrays.get("out"), up=up, down=down)
