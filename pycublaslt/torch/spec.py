"""Describes what a call computes. A custom operator's arguments must be plain, so the specs have forms as text."""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from .. import dtypes, stored
from ..errors import ArgumentError
from ..formats import Format, ScaleLimits
from ..layers.operations.adapters import Adapters
from ..layers.operations.base import Operation
from ..layers.operations.experts import ExpertsOperation
from ..layers.operations.gated import GatedOperation
from ..layers.operations.linear import LinearOperation
from ..layers.operations.loss import LossOperation
from ..layers.operations.mlp import MlpOperation
from ..layers.operations.norm import NormOperation
from ..layers.operations.training import GateOperation, TrainingOperation
from ..planning.matmul import TuneLike
from ..planning.planner import parse_tune
from ..policies import QuantPolicy
from ..precision import AMPConfig, Precision, PrecisionLike
from ..problem.request import Request
from ..steps.cross_entropy import LossOptions
from ..steps.gate import Clamps
from ..steps.norm import NormOptions


def format_to_json(weight_format: Format) -> list[Any]:
    return [
        list(vars(weight_format.policy).values()),
        weight_format.n,
        weight_format.k,
        str(weight_format.scale_type),
        weight_format.has_global_scale,
        weight_format.reordered,
        weight_format.ranges,
    ]


def format_from_json(data: list[Any]) -> Format:
    policy, n, k, scale_type, has_global_scale, reordered, ranges = data
    return Format.of(
        QuantPolicy(*policy), n, k, dtypes.dtype(scale_type), has_global_scale, reordered, ScaleLimits(*ranges)
    )


@functools.lru_cache(4096)
def parse_format(text: str) -> Format:
    return format_from_json(json.loads(text))


def precision_from(name: str = "default", fast_accumulation: bool = False, batch_invariant: bool = False) -> AMPConfig:
    """Reads `LayerSpec.precision_fields`. Stored options and pickles may lack any of them."""
    return AMPConfig(name, fast_accumulation, batch_invariant=batch_invariant)


@dataclass(frozen=True)
class LayerSpec:
    """The settings of a linear layer. `text` is an operator's `options` for a dense weight."""

    activation: str | None
    precision: AMPConfig
    tune: TuneLike = field(hash=False)
    workspace_limit: int
    text: str = field(init=False, repr=False)
    _options: dict[str, str] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        text = json.dumps([self.activation, self.precision_fields, self.tune, self.workspace_limit, None])
        vars(self).update(text=text, _options={})

    @property
    def precision_fields(self) -> tuple[str, bool, bool]:
        return self.precision.precision.value, self.precision.fast_accumulation, self.precision.batch_invariant

    def options_for(self, weight_format: str) -> str:
        """Returns an operator's `options` for a weight whose format has this JSON. Reused text is quick to look up."""
        if not torch.compiler.is_compiling() and (known := self._options.get(weight_format)):
            return known
        options = f"{self.text[: -len('null]')]}{weight_format}]"
        return options if torch.compiler.is_compiling() else self._options.setdefault(weight_format, options)

    @classmethod
    def checked(
        cls,
        activation: str | None = None,
        precision: PrecisionLike = None,
        tune: TuneLike = "auto",
        workspace_limit: int | None = None,
    ) -> "LayerSpec":
        """Validates the user's arguments, and fills in their defaults."""
        request, mode = Request.parse(activation, None, precision, workspace_limit), parse_tune(tune)
        return cls(request.activation, request.amp, stored.tune_to_json(mode), request.workspace_limit)

    @property
    def keywords(self) -> dict[str, Any]:
        """The keyword arguments that give these settings to `lt.Linear` or to the torch module."""
        return {name: getattr(self, name) for name in ("activation", "precision", "tune", "workspace_limit")}

    def describe_precision(self) -> str:
        """Returns the precision in words, or an empty string for the default."""
        amp = self.precision
        parts = {
            amp.precision.value: amp.precision is not Precision.DEFAULT,
            "fast accumulation": amp.fast_accumulation,
            "batch-invariant": amp.batch_invariant,
        }
        return " + ".join(text for text, applies in parts.items() if applies)


@functools.lru_cache(4096)
def parse_options(text: str) -> tuple[LayerSpec, Format | None]:
    """Returns the settings that an operator's `options` hold, and the weight's format if it is quantized."""
    try:
        activation, precision, tune, limit, weight_format = json.loads(text)
        spec = LayerSpec.checked(activation, precision_from(*precision), tune, limit)
        return spec, weight_format and format_from_json(weight_format)
    except (ValueError, TypeError) as error:
        raise ArgumentError(f"options: {text[:80]!r} does not describe a layer ({error})") from None


class Computation(NamedTuple):
    """A layer's operation, with the formats of its weights by slot. `count` is the number of weights in a stack."""

    operation: Operation
    formats: Mapping[str, Format | None]
    count: int = 0  # type: ignore[assignment]


def _linear_operation(options: str, tf32: bool) -> tuple[LinearOperation, Format | None]:
    """`tf32` says that torch would use TF32, which a layer follows unless it has a precision or a tuned choice."""
    spec, weight_format = parse_options(options)
    follows_torch = tf32 and spec.precision == AMPConfig(Precision.DEFAULT) and isinstance(spec.tune, str)
    precision = Precision.TF32 if follows_torch else spec.precision
    request = Request.parse(spec.activation, None, precision, spec.workspace_limit)
    return LinearOperation.of(request, parse_tune(spec.tune), False), weight_format


@functools.lru_cache(4096)
def linear_computation(options: str, tf32: bool) -> Computation:
    operation, weight_format = _linear_operation(options, tf32)
    return Computation(operation, {"weight": weight_format})


class FusedSpec(NamedTuple):
    """Describes a norm, a GEMM after an optional norm, or a gated GEMM. The operator takes each field."""

    options: str = ""  # of the module with the weight, or with up's. Without any, the call is a norm alone
    gate_options: str = ""  # where the gate has a weight of its own
    gate_activation: str = ""
    normed: bool = False
    eps: float = 0.0
    offset: float = 0.0


@functools.lru_cache(4096)
def fused_computation(spec: FusedSpec, tf32: bool) -> Computation:
    norm = NormOptions(spec.eps, spec.offset) if spec.normed else None
    if norm and not spec.options:
        return Computation(NormOperation.of(norm), {})
    up, up_format = _linear_operation(spec.options, tf32)
    if not spec.gate_activation:
        return Computation(LinearOperation.of(up.request._replace(norm=norm), up.tune, False), {"weight": up_format})
    gate, gate_format = _linear_operation(spec.gate_options or spec.options, tf32)
    gate = LinearOperation.of(gate.request._replace(activation=spec.gate_activation), gate.tune, False)
    formats = {"gate.weight": gate_format, "up.weight": up_format} if spec.gate_options else {"weight": up_format}
    return Computation(GatedOperation.of(gate, up, norm), formats)


def experts_options(spec: LayerSpec, clamps: Clamps | None, count: int, formats: Mapping[str, Format | None]) -> str:
    """Returns the text that describes a call of experts. `formats` has the slot of each tensor, in their order."""
    described = {slot: each and format_to_json(each) for slot, each in formats.items()}
    return json.dumps(
        [spec.activation, clamps and clamps.stored(), spec.tune, count, described, *spec.precision_fields]
    )


@functools.lru_cache(1024)
def experts_computation(options: str, tf32: bool = False) -> Computation:
    """Parses the result of `experts_options`. Experts never use TF32."""
    activation, clamps, tune, count, described, *precision = json.loads(options)
    request = Request.parse(activation, None, precision_from(*precision), None)
    operation = ExpertsOperation.of(request, clamps and Clamps(*clamps), parse_tune(tune))
    return Computation(operation, {slot: each and format_from_json(each) for slot, each in described.items()}, count)


class TrainingSpec(NamedTuple):
    """Describes a fused call that has a backward pass: a call of `FusedSpec`, a whole gated MLP, or a gate alone."""

    call: FusedSpec
    down_options: str = ""
    dtype: str = ""  # in which its GEMMs take their activations
    paired: bool = False  # the joined layers' outputs, or a gate's inputs, are alternate runs
    adapters: str = ""  # as JSON: the joined layers' sizes, and their adapters' factors


@functools.lru_cache(4096)
def training_computation(spec: TrainingSpec, tf32: bool) -> Computation:
    call, tf32 = spec.call, tf32 and spec.dtype == "torch.float32"
    if not call.options:
        return (
            fused_computation(call, tf32)
            if call.normed
            else Computation(GateOperation(call.gate_activation, spec.paired), {})
        )
    inner: Any
    inner, formats, _ = fused_computation(call._replace(normed=False), tf32)
    if spec.down_options:
        down, down_format = _linear_operation(spec.down_options, tf32)
        inner = MlpOperation.of(inner, down, False)
        formats = {f"up.{slot}": each for slot, each in formats.items()} | {"down.weight": down_format}
    norm = NormOptions(call.eps, call.offset) if call.normed else None
    sizes, factors = json.loads(spec.adapters or "[[], []]")
    adapters = Adapters(tuple(sizes), tuple(factors), spec.paired) if sizes else None
    return Computation(TrainingOperation(inner, norm, dtypes.dtype(spec.dtype), inner.tune, adapters), formats)


class LossSpec(NamedTuple):
    """Describes an output head with its loss. `needs` names, with spaces, the tensors whose gradients it gives."""

    options: str
    ignored: int
    scale: float
    cap: float
    needs: str


@functools.lru_cache(256)
def loss_computation(spec: LossSpec, tf32: bool) -> Computation:
    head, weight_format = _linear_operation(spec.options, tf32)
    # FP8 would leave nothing of the small probabilities, and no choice for one GEMM suits all three.
    precision = Precision.DEFAULT if head.request.precision is Precision.FP8 else head.request.precision
    request = Request.parse(None, None, precision, head.request.workspace_limit)
    options, tune = LossOptions(spec.ignored, spec.scale, spec.cap), head.tune if isinstance(head.tune, str) else "auto"
    return Computation(LossOperation(request, options, tuple(spec.needs.split()), tune), {"weight": weight_format})
