"""Two layers in a row, as in a transformer's feed-forward block."""

from typing import Any

from .. import stored
from ..calls.operands import common_device
from ..dtypes import DTypeLike
from ..errors import ArgumentError, ArgumentTypeError
from ..planning.plan import Plan
from ..planning.planner import parse_tune
from .composite import Composite
from .gated import Gated
from .linear import Linear
from .operations.mlp import MlpOperation


class MLP(Composite):
    """Computes `down(up(x)) + residual`, where `up` is a `Linear` or a `Gated`. Outside training, `out` may be `x`.

    Training keeps `x` and the pre-activations, and forms the hidden activation again in `backward`. `keep_hidden`
    keeps that too, which is a little faster.

    Example:
        mlp = lt.MLP(lt.Gated(gate, up, norm=norm), down)
        mlp(h, residual=h, out=h)
    """

    _operation: MlpOperation
    _half_names = "up", "down"
    _halves: dict[str, Any]

    def __init__(self, up: Linear | Gated, down: Linear, *, keep_hidden: bool = False, name: str | None = None) -> None:
        if not isinstance(up, Linear | Gated):
            raise ArgumentTypeError(f"up: got {type(up).__name__}; pass a Linear or a Gated")
        if not isinstance(down, Linear):
            raise ArgumentTypeError(f"down: got {type(down).__name__}; pass a Linear")
        if up.out_features != down.in_features:
            raise ArgumentError(
                f"up gives {up.out_features} features but down takes {down.in_features}; they must match"
            )
        super().__init__(name, up._slots("up.") | down._slots("down."))
        common_device(self._operands())
        self._halves = {"up": up, "down": down}
        self.in_features, self.out_features = up.in_features, down.out_features
        # Without an activation or a gate, the hidden array is itself the pre-activation.
        keeps_hidden = bool(keep_hidden) or (isinstance(up, Linear) and up.activation is None)
        self._operation = MlpOperation.of(up._operation, down._operation, keeps_hidden)

    @property
    def up(self) -> Linear | Gated:
        """The first layer."""
        return self._halves["up"]

    @property
    def down(self) -> Linear:
        """The second layer."""
        return self._halves["down"]

    def __getstate__(self) -> stored.State:
        tunes = [stored.tune_to_json(half.tune) for half in (self._operation.up, self._operation.down)]
        return self._pickled(tunes=tunes, keeps_hidden=self._operation.keeps_hidden)

    def __setstate__(self, state: stored.State) -> None:
        state = self._unpickle(state, stored.upgrade_mlp)
        halves = zip(self._halves.values(), map(parse_tune, state["tunes"]))
        up, down = (half._operation.retuned(tune) for half, tune in halves)
        self._operation = MlpOperation.of(up, down, state["keeps_hidden"])

    def plan(
        self, rows: int, dtype: DTypeLike = None, *, residual: bool = False, out_dtype: DTypeLike = None
    ) -> tuple[Plan, Plan]:
        """Returns the halves' plans that a call on a contiguous `x` of that many rows would use."""
        *_, up, down = self._plans(rows, dtype, residual, out_dtype)
        return up, down
