"""Two linear layers, whose backward pass shares work."""

from collections.abc import Collection, Mapping
from typing import Any

from ..calls.operands import Array, common_device
from ..dtypes import DTypeLike
from ..errors import ArgumentError, ArgumentTypeError
from ..planning.plan import Plan
from .base import Layer
from .linear import Linear
from .operations import MlpOperation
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
        self._adopt(MlpOperation.of(up._operation, down._operation, self._keeps_hidden))

    @property
    def up(self) -> Linear:
        """The first layer."""
        return self._halves["up"]

    @property
    def down(self) -> Linear:
        """The second layer."""
        return self._halves["down"]

    def _adopt(self, operation: MlpOperation) -> None:
        self._operation, self._tunes = operation, (operation.up.tune, operation.down.tune)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        up, down = (half._operation.retuned(tune) for half, tune in zip(self._halves.values(), self._tunes))
        self._adopt(MlpOperation.of(up, down, self._keeps_hidden))

    def plan(
        self, rows: int, dtype: DTypeLike = None, *, residual: bool = False, out_dtype: DTypeLike = None
    ) -> tuple[Plan, Plan]:
        """The two plans that a call on a contiguous `x` of that many rows would use."""
        up, down = self._plans(rows, dtype, residual, out_dtype)
        return up, down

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
