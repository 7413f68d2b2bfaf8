"""The settings of a linear module. A custom operator's arguments must be plain, so it takes them as text."""

import functools
import json
from dataclasses import dataclass, field
from typing import Any

from .. import dtypes, stored
from ..errors import ArgumentError
from ..formats import Format, ScaleLimits
from ..planning.matmul import TuneLike
from ..planning.planner import parse_tune
from ..policies import QuantPolicy
from ..precision import AMPConfig, Precision, PrecisionLike
from ..problem.request import Request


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


@dataclass(frozen=True)
class LayerSpec:
    """Everything about a linear module except its tensors. Pickles and exported programs store `text`."""

    activation: str | None
    precision: AMPConfig
    tune: TuneLike = field(hash=False)
    workspace_limit: int
    weight_format: Format | None = None  # None for a dense weight
    text: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        precision = [self.precision.precision.value, self.precision.fast_accumulation, self.precision.batch_invariant]
        weight_format = format_to_json(self.weight_format) if self.weight_format else None
        text = json.dumps([self.activation, precision, self.tune, self.workspace_limit, weight_format])
        object.__setattr__(self, "text", text)

    @classmethod
    def checked(
        cls,
        activation: str | None = None,
        precision: PrecisionLike = None,
        tune: TuneLike = "auto",
        workspace_limit: int | None = None,
        weight_format: Format | None = None,
    ) -> "LayerSpec":
        """Validates the user's arguments, and fills in their defaults."""
        request, mode = Request.parse(activation, None, precision, workspace_limit), parse_tune(tune)
        return cls(request.activation, request.amp, stored.tune_to_json(mode), request.workspace_limit, weight_format)

    @property
    def keywords(self) -> dict[str, Any]:
        """The keyword arguments that give these settings to `lt.Linear` or to the torch module."""
        return {name: getattr(self, name) for name in ("activation", "precision", "tune", "workspace_limit")}

    @property
    def quantized_format(self) -> Format:
        if self.weight_format is None:
            raise ArgumentError("options: this is the spec of a dense module; pass a quantized module's `spec.text`")
        return self.weight_format

    def describe_precision(self) -> str:
        """Returns the precision in words, or an empty string for the default."""
        amp = self.precision
        parts = {
            amp.precision.value: amp.precision is not Precision.DEFAULT,
            "fast accumulation": amp.fast_accumulation,
            "batch-invariant": amp.batch_invariant,
        }
        return " + ".join(text for text, applies in parts.items() if applies)

    def __reduce__(self) -> tuple[Any, ...]:
        return parse_spec, (self.text,)  # formats are compared by identity, so a copy must not make a new one


@functools.lru_cache(4096)
def parse_spec(text: str) -> LayerSpec:
    try:
        activation, (precision, fast_accumulation, *invariant), tune, limit, weight_format = json.loads(text)
        amp = AMPConfig(precision, fast_accumulation, batch_invariant=any(invariant))
        return LayerSpec.checked(
            activation, amp, tune, limit, format_from_json(weight_format) if weight_format else None
        )
    except (ValueError, TypeError) as error:
        raise ArgumentError(f"options: {text[:80]!r} is not a module's `spec.text` ({error})") from None
