"""The gated layer."""

from .. import stored
from ..calls.operands import common_device
from ..dtypes import DTypeLike
from ..errors import ArgumentError, ArgumentTypeError
from ..planning.plan import Plan
from ..planning.planner import parse_tune
from ..problem.request import Request
from ..quant import pairing
from ..steps.norm import check_gain
from .composite import Composite
from .linear import Linear
from .norm import RMSNorm, options_of
from .operations.gated import GatedOperation
from .operations.linear import LinearOperation


def _shared_traits(half: Linear) -> dict[str, object]:
    request = half._operation.request
    return {
        "shape": (half.out_features, half.in_features),
        "format": half.weight.policy if half._is_quantized else half.dtype,
        "device": half.device,
        "precision": request.precision.value + (" with fast accumulation" if request.fast_accumulation else ""),
        "batch invariance": request.batch_invariant,
        "workspace_limit": request.workspace_limit,
        "tune": half._operation.tune,
    }


def _check_halves(gate: Linear, up: Linear) -> None:
    for name, half in (("gate", gate), ("up", up)):
        if not isinstance(half, Linear):
            raise ArgumentTypeError(f"{name}: got {type(half).__name__}; pass a Linear")
        if half.norm:
            raise ArgumentError(f"{name} has a norm; give it to the Gated instead, which applies it once for both")
    if up.activation:
        raise ArgumentError(f"up has the activation {up.activation!r}, but only the gate may; pass the gate first")
    of_gate, of_up = _shared_traits(gate), _shared_traits(up)
    for trait in of_gate:
        if of_gate[trait] != of_up[trait]:
            raise ArgumentError(
                f"gate and up differ in their {trait}: {of_gate[trait]} and {of_up[trait]}; they must share it"
            )


class Gated(Composite):
    """Computes `gate(norm(x)) * up(norm(x)) + residual`, as in SwiGLU and GeGLU. It has a `Linear`'s methods.

    Quantized weights are copied into one where they allow it, and one kernel then does both GEMMs and the gate.
    Drop the originals to keep a single copy. Dense weights, the biases and the gain stay the caller's own.

    Args:
        gate, up: `Linear`s of one shape, format, device, precision and `tune`. Only the gate may have an activation.
        norm: An `RMSNorm` for `x`, if any.
        name: For messages.

    Example:
        gated = lt.Gated(lt.Linear(w_gate, activation="silu"), lt.Linear(w_up))
        y = gated(x)
    """

    _operation: GatedOperation
    _half_names = "gate", "up"
    _halves: dict[str, Linear]

    def __init__(self, gate: Linear, up: Linear, *, norm: RMSNorm | None = None, name: str | None = None) -> None:
        _check_halves(gate, up)
        options, self._norm, self._is_quantized = options_of(norm), norm, gate._is_quantized
        self.in_features, self.out_features = gate.in_features, gate.out_features
        parameters = gate._slots("gate.") | up._slots("up.") | {"gain": norm.gain if norm else None}
        super().__init__(name, parameters)
        common_device(operands := self._operands())
        if norm:
            check_gain(operands["gain"].view, self.in_features)

        self._halves = {"gate": gate, "up": up}
        upright = self._is_quantized and not (gate._stored_k_first or up._stored_k_first)
        if upright and (both := pairing.paired(gate.weight, up.weight)):
            del parameters["gate.weight"], parameters["up.weight"]
            super().__init__(name, {"weight": both} | parameters)
            self._halves = {}
        self._operation = GatedOperation.of(gate._operation, up._operation, options)

    def __getstate__(self) -> stored.State:
        halves = self._operation.gate, self._operation.up
        settings = [stored.settings_of(half.request, half.tune) | {"k_first": half.stored_k_first} for half in halves]
        return self._pickled(settings=settings)

    def __setstate__(self, state: stored.State) -> None:
        gate, up = (
            LinearOperation.of(Request.from_settings(half), parse_tune(half["tune"]), half["k_first"])
            for half in self._unpickle(state, stored.upgrade_gated)["settings"]
        )
        self._operation = GatedOperation.of(gate, up, options_of(self._norm))

    def _half(self, name: str, operation: LinearOperation) -> Linear:
        if self._halves:
            return self._halves[name]
        slots = self._slots()
        half = Linear(pairing.half_of(slots["weight"], self._half_names.index(name)), slots.get(f"{name}.bias"))
        half._operation = operation.retuned(self._operation.gate.tune)
        return half

    @property
    def gate(self) -> Linear:
        """The half with the activation. Where the weights were copied into one, this copies its weight out again."""
        return self._half("gate", self._operation.gate)

    @property
    def up(self) -> Linear:
        """The other half, in the same way."""
        return self._half("up", self._operation.up)

    @property
    def activation(self) -> str | None:
        """The name of the gate's, if any."""
        return self._operation.gate.request.activation

    @property
    def norm(self) -> RMSNorm | None:
        """The norm that is applied to `x` first, if any."""
        return self._norm

    def __repr__(self) -> str:
        return f"<{self.name}: {self.in_features} -> {self.out_features}, {self.activation or 'plain'} gate>"

    def plan(self, rows: int, dtype: DTypeLike = None, *, residual: bool = False, out_dtype: DTypeLike = None) -> Plan:
        """Returns the plan of the GEMM that applies the gate, for a contiguous `x` of that many rows.

        It is there to be read, and for its choices. To run it, call the layer.
        """
        return self._plans(rows, dtype, residual, out_dtype)[-1]
