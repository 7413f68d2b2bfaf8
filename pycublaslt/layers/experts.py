"""The experts of a MoE layer."""

import copy
import math
import numbers
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Self

from .. import stored
from ..arguments import check_type, count
from ..calls.bound import BoundCall
from ..calls.operands import Array, common_device, describe, read
from ..dtypes import DType, DTypeLike
from ..errors import ArgumentError, ArgumentTypeError
from ..formats import AnyView
from ..planning.matmul import TuneLike
from ..planning.plan import Plan, views_of
from ..planning.planner import parse_tune
from ..precision import PrecisionLike
from ..problem.request import Request, grouped_precision
from ..quant.pairing import paired_stacks
from ..quant.weight import Stack
from ..runtime.streams import StreamLike
from ..steps.gate import CLAMP_MODES, Clamps
from ..views import View
from .base import BaseLayer
from .calls import forward_call
from .operations.experts import ExpertsOperation
from .state import Grads, Saved
from .warming import WarmupSpec, warm

_USUAL_TOP_K = 8
_PROJECTIONS = ("gate", "up", "down")
_HALVES = ("gate.weight", "up.weight")


@dataclass(frozen=True)
class ClampedSwiglu:
    """A SwiGLU gate with bounded factors. The defaults are gpt-oss's.

    With `swish(g) = g * sigmoid(alpha * g)` and `cap(v, c) = c * tanh(v / c)`, the `mode` chooses its formula:

        "input"   swish(min(gate, limit)) * (clip(up, -up_limit, up_limit) + up_offset)
        "output"  min(swish(gate), limit) * (clip(up, -up_limit, up_limit) + up_offset)
        "soft"    cap(gate, limit) * sigmoid(alpha * gate) * (cap(up, up_limit) + up_offset)

    `up_limit` defaults to `limit`.
    """

    limit: float = 7.0
    alpha: float = 1.702
    _: KW_ONLY
    up_offset: float = 1.0
    mode: str = "input"
    up_limit: float | None = None

    def __post_init__(self) -> None:
        for name in ("limit", "alpha", *["up_limit"] * (self.up_limit is not None)):
            value = getattr(self, name)
            if not isinstance(value, numbers.Real) or not DType.FP32.tiny <= float(value) <= DType.FP32.max:
                raise ArgumentError(f"{name}: got {value!r}; pass a positive number that is finite in fp32")
        if not isinstance(self.up_offset, numbers.Real) or not abs(float(self.up_offset)) <= DType.FP32.max:
            raise ArgumentError(f"up_offset: got {self.up_offset!r}; pass a number that is finite in fp32")
        if self.mode not in CLAMP_MODES:
            raise ArgumentError(f"mode: got {self.mode!r}; use one of {CLAMP_MODES}")

    def _clamps(self) -> Clamps:
        up_limit = None if self.up_limit is None or self.up_limit == self.limit else float(self.up_limit)
        return Clamps(float(self.limit), float(self.alpha), float(self.up_offset), self.mode, up_limit)


def _check_parameters(views: Mapping[str, AnyView]) -> None:
    down = views["down.weight"].shape
    if len(down) != 3 or not math.prod(down):
        raise ArgumentError(f"down has shape {down}; it must be [E, H, I], and not empty")
    experts, width, inner = down
    shapes = {"gate.weight": (experts, inner, width), "gate_bias": (experts, inner), "down_bias": (experts, width)}
    shapes |= {"up.weight": shapes["gate.weight"], "up_bias": shapes["gate_bias"], "down.weight": down}
    for slot, view in views.items():
        check_type(name := slot.removesuffix(".weight"), view.dtype)
        if view.shape != shapes[slot]:
            raise ArgumentError(f"{name} has shape {view.shape}; with down {down} it must have {shapes[slot]}")


def with_halves_paired(parameters: Mapping[str, Array]) -> dict[str, Array]:
    """Returns the parameters with the gate and up stacks interleaved into one "weight", if they allow it."""
    gate, up = map(parameters.get, _HALVES)
    if isinstance(gate, Stack) and isinstance(up, Stack) and (both := paired_stacks(gate, up)):
        return {"weight": both} | {slot: each for slot, each in parameters.items() if slot not in _HALVES}
    return dict(parameters)


class Experts(BaseLayer):
    """The experts of a MoE layer.

    With `e = ids[t, j]`, it computes `y[t] = sum over j of weights[t, j] * down[e](activation(gate[e](x[t])) *
    up[e](x[t]))`.

    The ids are read on the device, so a captured graph replays with other ones. An id outside [0, E) is skipped.
    Quantized gate and up weights are copied into one where they allow it; drop the originals to keep a single copy.

    Args:
        gate, up: [E, I, H], each a dense array or a stack of quantized weights. Without a gate, pass None for it; the
            activation then applies to the up projection.
        down: [E, H, I].
        activation: A name, as in `plan_matmul`, or a `ClampedSwiglu`.
        gate_bias, up_bias, down_bias: [E, I], [E, I] and [E, H], of any float dtype.
        precision: "fp8" allows FP8 activations with quantized weights, and an `AMPConfig` can ask for batch
            invariance. One that would downcast the arrays in any other way raises.
        tune: As in `plan_matmul`.
        name: For messages.

    Example:
        experts = lt.Experts(*(lt.quantize(w, lt.PerGroupInt4()) for w in (gate, up, down)))
        y = experts(x, ids, weights)
    """

    _call_roles = ("x", "out", "residual", "ids", "weights")
    _operation: ExpertsOperation

    def __init__(
        self,
        gate: Array | None,
        up: Array,
        down: Array,
        *,
        activation: str | ClampedSwiglu | None = "silu",
        gate_bias: Array | None = None,
        up_bias: Array | None = None,
        down_bias: Array | None = None,
        precision: PrecisionLike = None,
        tune: TuneLike = "auto",
        name: str | None = None,
    ) -> None:
        if up is None or down is None:
            raise ArgumentTypeError("up, down: got None; only the gate may be left out")
        clamps = activation._clamps() if isinstance(activation, ClampedSwiglu) else None
        if gate is None and (gate_bias is not None or clamps):
            raise ArgumentError("gate is None, but gate_bias and ClampedSwiglu need one; pass it, or leave them out")
        request = Request.parse("silu" if clamps else activation, None, precision, None)
        parameters = {"down.weight": down, "gate.weight": gate, "up.weight": up}
        parameters |= {"gate_bias": gate_bias, "up_bias": up_bias, "down_bias": down_bias}
        operands = describe(read(parameters, parameters.values())[2])
        device, views = common_device(operands), views_of(operands)
        _check_parameters(views)
        for weight in (view for slot, view in views.items() if slot.endswith("weight")):
            grouped_precision(request, View.dense("x", weight.dtype, ()), weight, device)
        self._hold(name, with_halves_paired(parameters), views["down.weight"].shape)
        self._operation = ExpertsOperation.of(request, clamps, parse_tune(tune))

    @classmethod
    def _of(cls, operation: ExpertsOperation, parameters: Mapping[str, Array]) -> Self:
        """Makes a layer from parameters by slot, with the weights first. Their shapes are checked when it is called."""
        layer = object.__new__(cls)
        layer._hold(None, parameters, parameters["down.weight"].shape)
        layer._operation = operation
        return layer

    def _hold(self, name: str | None, parameters: Mapping[str, Array | None], down_shape: Sequence[int]) -> None:
        super().__init__(name, parameters)
        self.count, self.in_features, self._inner = down_shape
        self.out_features, self._top_k = self.in_features, min(_USUAL_TOP_K, self.count)

    def __getstate__(self) -> stored.State:
        operation = self._operation
        clamps = operation.clamps and operation.clamps.stored()
        return self._pickled(settings=stored.settings_of(operation.request, operation.tune), clamps=clamps)

    def __setstate__(self, state: stored.State) -> None:
        state = self._unpickle(state, stored.upgrade_experts)
        settings, clamps = state["settings"], state["clamps"] and Clamps(*state["clamps"])
        self._operation = ExpertsOperation.of(Request.from_settings(settings), clamps, parse_tune(settings["tune"]))

    def __repr__(self) -> str:
        return f"<{self.name}: {self.count} of {self.in_features} -> {self._inner} -> {self.out_features}>"

    def __call__(
        self,
        x: Array,
        ids: Array,
        weights: Array,
        *,
        out: Array | None = None,
        out_dtype: DTypeLike = None,
        residual: Array | None = None,
        stream: StreamLike = None,
    ) -> Array:
        """Runs the layer on `x` [..., H], with `ids` (int32 or int64) and `weights` [..., k].

        The rest is as in `Linear`.
        """
        held, pointers, signature = read(self._roles, (x, out, residual, ids, weights, *self._parameters))
        forward_call(self._operation, signature, out_dtype, False).run(held, pointers, stream)
        return held["out"] if out is None else out

    def bind(
        self,
        x: Array,
        ids: Array,
        weights: Array,
        *,
        out: Array | None = None,
        out_dtype: DTypeLike = None,
        residual: Array | None = None,
        stream: StreamLike = None,
    ) -> BoundCall:
        """Checks the arguments once, and returns the cheapest way to run them again. Nothing runs yet."""
        reading = read(self._roles, (x, out, residual, ids, weights, *self._parameters))
        return BoundCall(forward_call(self._operation, reading[2], out_dtype, False), reading, out, stream)

    def forward_train(
        self,
        x: Array,
        ids: Array,
        weights: Array,
        *,
        out: Array | None = None,
        out_dtype: DTypeLike = None,
        residual: Array | None = None,
        stream: StreamLike = None,
    ) -> tuple[Array, Saved]:
        """Returns the result, and what `backward` needs. Quantized experts are frozen."""
        held, pointers, signature = read(self._roles, (x, out, residual, ids, weights, *self._parameters))
        call = forward_call(self._operation, signature, out_dtype, True)
        call.run(held, pointers, stream)
        kept = {"x": x, "weights": weights} | {slot: held[slot] for slot, _ in call.allocators if slot != "out"}
        return held["out"] if out is None else out, self._saved(kept)

    def _gradient_names(self) -> tuple[str, ...]:
        dense = {slot for slot, operand in self._operands().items() if operand.kind != "quantized"}
        return "input", "weights", *(name for name in _PROJECTIONS if f"{name}.weight" in dense)

    def _buffers(self, grads: Grads, needs: Collection[str], prefix: str = "") -> dict[str, Array]:
        buffers: dict[str, Array] = {}
        for name, part in vars(grads).items():
            if part is None or name == "input":
                continue
            if name not in _PROJECTIONS or name not in needs or not isinstance(part, Grads):
                raise ArgumentError(f"accumulate_into has {name}; it takes lt.Grads for each dense projection in needs")
            for slot, buffer in ((f"{name}.weight", part.weight), (f"{name}_bias", part.bias)):
                if buffer is not None and slot not in self._roles:
                    raise ArgumentError(f"accumulate_into has a bias for {name}, which has none; leave it out")
                buffers |= {} if buffer is None else {f"{slot}_grad": buffer}
        return buffers

    def _grads(self, arrays: Mapping[str, Array], prefix: str = "") -> Grads:
        projections = {
            name: Grads(None, arrays[f"{name}.weight_grad"], arrays.get(f"{name}_bias_grad"))
            for name in _PROJECTIONS
            if f"{name}.weight_grad" in arrays
        }
        return Grads(arrays.get("out"), weights=arrays.get("weights_grad"), **projections)

    def _other_inputs(self, rows: int) -> dict[str, View]:
        shapes = {"ids": (DType.INT32, (rows, self._top_k, 1)), "weights": (DType.FP32, (rows, self._top_k))}
        return {slot: View.dense(slot, *described) for slot, described in shapes.items()}

    def _choosing(self, top_k: int | None) -> Self:
        """Returns a copy of the layer that plans for this many experts per token."""
        twin = copy.copy(self)
        twin._top_k = self._top_k if top_k is None else count("top_k", top_k)
        return twin

    def plan(self, rows: int, dtype: DTypeLike = None, *, top_k: int | None = None) -> list[Plan]:
        """Returns the plans of the grouped GEMMs for this many tokens, for inspection. `top_k` is as in `build`."""
        return self._choosing(top_k)._plans(rows, dtype, False, None)

    def build(
        self,
        max_rows: int | None = None,
        dtype: DTypeLike = None,
        *,
        top_k: int | None = None,
        rows: Iterable[int] | None = None,
        tune: TuneLike | None = None,
        residual: bool = False,
        out_dtype: DTypeLike = None,
        train: bool = False,
    ) -> Self:
        """Compiles ahead of the calls, with the arguments of `warm_up`. Its rows are tokens.

        `top_k` is the number of ids for each token. It defaults to the last one given, or else to 8 or E if less.
        """
        warmup = WarmupSpec.checked(max_rows, dtype, rows, tune, residual, out_dtype, train, None)
        self._top_k = self._choosing(top_k)._top_k
        warm([(self, warmup)])
        return self
