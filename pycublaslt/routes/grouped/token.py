"""The grouped backend for one token's slots, which need no sorting."""

from collections.abc import Iterator
from typing import NamedTuple

from ...errors import UnsupportedError
from ...formats import CHUNK
from ...problem.problem import Problem
from ...runtime.programs import Program
from ...views import ceil_div
from ..base import Settings
from ..decode.tilings import Tiling
from ..own_kernels import TiledRoute, format_of
from .decode import streaming_launch, why_not_streamed
from .launching import is_in_place

_MOST_SLOTS = 16


class TokenTiling(NamedTuple):
    slabs: int
    teams: int  # for each slot
    depth: int

    def for_kernel(self, problem: Problem) -> Tiling:
        teams = self.teams * _summed_slots(problem)
        return Tiling(1, self.slabs, 1, teams, depth=self.depth, min_blocks=max(1, 32 // max(teams, 2)), portable=1)

    def fits(self, problem: Problem) -> bool:
        return self.slabs <= 2 and self.for_kernel(problem).fits(format_of(problem), problem.device)


def _summed_slots(problem: Problem) -> int:
    return problem.m if "shares" in problem.operands else 1


def _tilings(problem: Problem) -> Iterator[TokenTiling]:
    """Yields tilings, with the heuristic's first."""
    chunks, slots = ceil_div(problem.k, CHUNK), _summed_slots(problem)
    if slots > 1:  # each team gets 8 chunks or more
        teams = max(1, min(1 << (chunks // 8).bit_length() >> 1, _MOST_SLOTS // slots))
    else:
        teams = min(chunks, 2 if chunks <= 16 and format_of(problem).bits == 4 else 8)
    depth = 1 if chunks <= 2 * teams else 3 if slots > 1 or format_of(problem).bits == 4 else 2
    yield from (TokenTiling(1, teams, each) for each in (depth, 2, 1))
    yield from (TokenTiling(2, teams, 2), TokenTiling(1, 2 * teams, 2), TokenTiling(1, ceil_div(teams, 2), 3))


class TokenDecode(TiledRoute[TokenTiling]):
    name = "token decode"
    accepts = f"the GEMMs of a layer of experts for one token, with up to {_MOST_SLOTS} ids"
    is_grouped = True
    tiling_type, fields = TokenTiling, TokenTiling._fields

    def declines(self, problem: Problem) -> str | None:
        if "ids" not in problem.operands or problem.m > _MOST_SLOTS:
            return f"it takes one token's ids, and at most {_MOST_SLOTS}"
        if reason := why_not_streamed(problem):
            return reason
        if (problem.is_quantized and problem.weight.format.reordered) or not is_in_place(problem.a.narrow(0, 0, 1)):
            return "the row would have to be copied"
        return None

    def offers(self, core: Problem) -> Iterator[Settings]:
        return (self.settings_of(tiling) for tiling in dict.fromkeys(_tilings(core)) if tiling.fits(core))

    def build(self, core: Problem, settings: Settings, scratch_start: int) -> Program:
        if not (tiling := self.tiling_of(settings)).fits(core):
            raise UnsupportedError("the token kernel's settings do not fit these weights or this GPU")
        own = {"products": _summed_slots(core), "sums_slots": "shares" in core.operands}
        launch = streaming_launch("token_decode", core, tiling.for_kernel(core), core.out.shape[0], **own)
        return launch.program(scratch_start)

    def explain(self, settings: Settings) -> str:
        return "token kernel, slabs {slabs}, teams {teams}, depth {depth}".format_map(settings)
