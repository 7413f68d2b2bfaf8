"""The small kernels between tokens and their experts' rows, which are sorted by expert.

A pair is a token and one of its `top_k` slots. "places" [tokens, top_k] has each pair's sorted row, or else -1.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..dtypes import WIDE_FLOATS, DType
from ..runtime.compiler import Specialization
from ..runtime.devices import Device
from ..runtime.kernel_arguments import Arguments, of_type
from ..runtime.launch import Grid, KernelLaunch, zeroing_program
from ..runtime.programs import Program
from ..views import View, ceil_div, round_up
from . import host
from .host import Values
from .step import (
    RUN,
    arguments_with_matrices,
    base_pointers,
    is_bytewise,
    is_vectorized,
    type_settings,
    values_of_matrices,
)

SORT_ARGUMENTS = Arguments(
    ("ids", "offsets", "sources", "places"), of_type("i64", "pairs", "top_k", "token_step", "slot_step", "words")
)
ROLES = ("rows", "places", "weights", "residual", "dy", "out", "weights_grad")  # as in routing/pairs.cuh
ARGUMENTS = arguments_with_matrices(ROLES, "tokens", "top_k", "columns", "weights_type")
_THREADS, _MOST_SORTING_THREADS = 128, 1024


class SortPairs(NamedTuple):
    """The kernel that sorts "ids" [tokens, top_k, words] by expert, into "places" and a grouped GEMM's dense "offsets"
    and "sources".
    """

    views: Mapping[str, View]

    def __str__(self) -> str:
        return "sort the pairs by expert"

    def program(self, device: Device) -> Program:
        ids, offsets = self.views["ids"], self.views["offsets"]
        if device.is_host:
            return host.program(self.views, ("offsets", "sources", "places"), self._compute)
        (tokens, top_k, words), (token_step, slot_step, _) = ids.shape, ids.steps
        if not (pairs := tokens * top_k):
            return zeroing_program(device, offsets)
        constants = {"pairs": pairs, "top_k": top_k, "token_step": token_step, "slot_step": slot_step, "words": words}
        grid = Grid(offsets.size, min(round_up(pairs, 32), _MOST_SORTING_THREADS))
        return KernelLaunch(Specialization.of("sort_pairs", SORT_ARGUMENTS), grid, self.views, constants).program()

    @staticmethod
    def _compute(arrays: dict[str, Values], alpha: float, beta: float) -> dict[str, Values]:
        ids, count = host.integers(arrays["ids"]), len(arrays["offsets"])
        is_known = (ids >= 0) & (ids < count)
        order = np.argsort(np.where(is_known, ids, count), axis=None, kind="stable")
        return {
            "offsets": np.bincount(ids[is_known], minlength=count).cumsum()[:, None],
            "sources": order[:, None] // max(ids.shape[1], 1),
            "places": np.where(is_known, np.argsort(order).reshape(ids.shape), -1),
        }


def _launch(name: str, views: Mapping[str, View], columns: int, threads: int, **settings: int) -> Program:
    if not threads:
        return Program()
    kernel = Specialization.of(
        name,
        ARGUMENTS,
        **type_settings(("rows", "residual", "dy", "out"), views),
        real="double" if any(views[role].dtype is DType.FP64 for role in {"rows", "dy"} & views.keys()) else "float",
        bytewise=is_bytewise(views.values()),
        **settings,
    )
    (tokens, top_k), weights = views["places"].shape, views.get("weights")
    constants = {"tokens": tokens, "top_k": top_k, "columns": columns} | values_of_matrices(ROLES, views)
    constants["weights_type"] = WIDE_FLOATS.index(weights.dtype) if weights else 0
    return KernelLaunch(kernel, Grid(ceil_div(threads, _THREADS), _THREADS), base_pointers(views), constants).program()


class Combine(NamedTuple):
    """Adds each token's "rows" into "out", with any routing "weights" and "residual"."""

    views: Mapping[str, View]

    def __str__(self) -> str:
        return "add up each token's rows"

    def program(self, device: Device) -> Program:
        if device.is_host:
            return host.program(self.views, ("out",), self._compute)
        tokens, columns = self.views["out"].shape
        vectorized = all(is_vectorized(self.views[role]) for role in self.views.keys() & {"rows", "residual", "out"})
        together = 8 if vectorized and self.views["places"].shape[1] > 4 else 4
        threads = tokens * ceil_div(columns, RUN)
        return _launch("combine_rows", self.views, columns, threads, vectorized=vectorized, together=together)

    @staticmethod
    def _compute(arrays: dict[str, Values], alpha: float, beta: float) -> dict[str, Values]:
        total = np.zeros(arrays["out"].shape)
        for slot, places in enumerate(arrays["places"].T):
            kept = places >= 0
            weights = arrays["weights"][kept, slot, None].astype(np.float64) if "weights" in arrays else 1
            total[kept] += weights * arrays["rows"][places[kept]].astype(np.float64)
        return {"out": total + arrays["residual"].astype(np.float64) if "residual" in arrays else total}


class Spread(NamedTuple):
    """The kernel that spreads "dy" over the experts' rows by "weights", into "out".

    With "rows" it also gives "weights_grad".
    """

    views: Mapping[str, View]

    def __str__(self) -> str:
        return "spread each token's gradient over its rows"

    def program(self, device: Device) -> Program:
        if device.is_host:
            return host.program(self.views, ("out", "weights_grad"), self._compute)
        return _launch("spread_rows", self.views, self.views["dy"].shape[1], 32 * self.views["places"].size)

    @staticmethod
    def _compute(arrays: dict[str, Values], alpha: float, beta: float) -> dict[str, Values]:
        kept = arrays["places"] >= 0
        places, dy = arrays["places"][kept], arrays["dy"][kept.nonzero()[0]].astype(np.float64)
        results = {"out": np.zeros((kept.size, dy.shape[1])), "weights_grad": np.zeros(kept.shape)}
        results["out"][places] = arrays["weights"][kept][:, None].astype(np.float64) * dy
        if "rows" in arrays:
            results["weights_grad"][kept] = (dy * arrays["rows"][places].astype(np.float64)).sum(axis=1)
        return results
