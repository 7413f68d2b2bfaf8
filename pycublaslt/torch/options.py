"""A module's settings, which an operator takes as text, since its arguments must be plain."""

import functools
import json
from typing import Any, NamedTuple

from .. import dtypes
from ..errors import ArgumentError
from ..planning.matmul import TuneLike
from ..planning.planner import Tune, parse_tune
from ..policies import Format, QuantPolicy, Ranges
from ..precision import AMPConfig, PrecisionLike
from ..problem.request import Request


def as_json(tune: Tune) -> TuneLike:
    return tune if isinstance(tune, str) else tune.to_json()


def format_to_json(layout: Format) -> list[Any]:
    traits = layout.has_global_scale, layout.reordered, layout.ranges
    return [list(vars(layout.policy).values()), layout.n, layout.k, str(layout.scale_type), *traits]


def format_from_json(data: list[Any]) -> Format:
    policy, n, k, scale_type, has_global_scale, reordered, ranges = data
    return Format.of(QuantPolicy(*policy), n, k, dtypes.dtype(scale_type), has_global_scale, reordered, Ranges(*ranges))


class Options(NamedTuple):
    activation: str | None
    precision: AMPConfig
    tune: TuneLike
    workspace_limit: int
    layout: Format | None = None  # of a quantized weight

    @classmethod
    def checked(
        cls,
        activation: str | None = None,
        precision: PrecisionLike = None,
        tune: TuneLike = "auto",
        workspace_limit: int | None = None,
    ) -> "Options":
        request, mode = Request.parse(activation, None, precision, workspace_limit), parse_tune(tune)
        amp = AMPConfig(request.precision, request.fast_accumulation)
        return cls(request.activation, amp, as_json(mode), request.workspace_limit)

    @property
    def keywords(self) -> dict[str, Any]:
        """For either kind of `Linear`."""
        return dict(zip(self._fields[:-1], self))

    def to_text(self) -> str:
        activation, amp, tune, limit, layout = self
        precision = amp.precision.value, amp.fast_accumulation
        return json.dumps([activation, precision, tune, limit, layout and format_to_json(layout)])

    @staticmethod
    @functools.lru_cache(4096)
    def from_text(text: str) -> "Options":
        try:
            activation, precision, tune, limit, layout = json.loads(text)
            options = Options.checked(activation, AMPConfig(*precision), tune, limit)
            return options._replace(layout=layout and format_from_json(layout))
        except (ValueError, TypeError) as error:
            raise ArgumentError(f"options: {text[:80]!r} is not a module's `options` ({error})") from None


def layout_in(text: str) -> Format:
    if (layout := Options.from_text(text).layout) is None:
        raise ArgumentError("options: these are a dense module's; pass a quantized module's `options`")
    return layout
