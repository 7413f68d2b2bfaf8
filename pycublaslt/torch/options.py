"""A module's settings, which an operator takes as text, since its arguments must be plain."""

import functools
import json
from typing import Any, NamedTuple

from .. import dtypes
from ..errors import ArgumentError
from ..formats import Format, Ranges
from ..planning.matmul import TuneLike
from ..planning.planner import Tune, parse_tune
from ..policies import QuantPolicy
from ..precision import AMPConfig, PrecisionLike
from ..problem.request import Request


def as_json(tune: Tune) -> TuneLike:
    return tune if isinstance(tune, str) else tune.to_json()


def format_to_json(weight_format: Format) -> list[Any]:
    traits = weight_format.has_global_scale, weight_format.reordered, weight_format.ranges
    return [
        list(vars(weight_format.policy).values()),
        weight_format.n,
        weight_format.k,
        str(weight_format.scale_type),
        *traits,
    ]


def format_from_json(data: list[Any]) -> Format:
    policy, n, k, scale_type, has_global_scale, reordered, ranges = data
    return Format.of(QuantPolicy(*policy), n, k, dtypes.dtype(scale_type), has_global_scale, reordered, Ranges(*ranges))


class Options(NamedTuple):
    activation: str | None
    precision: AMPConfig
    tune: TuneLike
    workspace_limit: int
    weight_format: Format | None = None  # of a quantized weight

    @classmethod
    def checked(
        cls,
        activation: str | None = None,
        precision: PrecisionLike = None,
        tune: TuneLike = "auto",
        workspace_limit: int | None = None,
    ) -> "Options":
        request, mode = Request.parse(activation, None, precision, workspace_limit), parse_tune(tune)
        return cls(request.activation, request.amp, as_json(mode), request.workspace_limit)

    @property
    def keywords(self) -> dict[str, Any]:
        """For either kind of `Linear`."""
        return dict(zip(self._fields[:-1], self))

    def to_text(self) -> str:
        activation, amp, tune, limit, weight_format = self
        precision = [amp.precision.value, amp.fast_accumulation, *[True] * amp.batch_invariant]
        return json.dumps(
            [activation, precision, tune, limit, format_to_json(weight_format) if weight_format else None]
        )

    @staticmethod
    @functools.lru_cache(4096)
    def from_text(text: str) -> "Options":
        try:
            activation, precision, tune, limit, weight_format = json.loads(text)
            amp = AMPConfig(*precision[:2], batch_invariant=precision[2:] == [True])
            options = Options.checked(activation, amp, tune, limit)
            return options._replace(weight_format=format_from_json(weight_format) if weight_format else None)
        except (ValueError, TypeError) as error:
            raise ArgumentError(f"options: {text[:80]!r} is not a module's `options` ({error})") from None


def format_in(text: str) -> Format:
    if (weight_format := Options.from_text(text).weight_format) is None:
        raise ArgumentError("options: these are a dense module's; pass a quantized module's `options`")
    return weight_format


def has_activation(text: str) -> bool:
    """Whether these options name an activation. Unlike parsing them, torch's compiler can trace this."""
    return not text.startswith("[null")
