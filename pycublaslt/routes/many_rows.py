"""What the backends of the two prefill kernels share. Each has a cost model that ranks its tilings."""

import math
from collections.abc import Iterator

from ..problem.problem import Problem
from .base import Settings
from .own_kernels import OwnKernelRoute, TilingT

FEWEST_ROWS = 17
_OFFERS, _NEIGHBOURS = 6, 12  # each costs a compilation
_STALE = 1.1  # how much slower than the heuristic's a tuned tiling must look, at another row count, to be dropped


class PrefillRoute(OwnKernelRoute[TilingT]):
    can_be_invariant = True
    uses_wgmma: bool

    def can_fuse(self, core: Problem) -> bool:
        raise NotImplementedError

    def ranking(self, core: Problem) -> list[TilingT]:
        """Returns the tilings for the problem's row class, the fastest by the estimate first."""
        raise NotImplementedError

    def microseconds(self, core: Problem, tiling: TilingT) -> float | None:
        """Estimates the time at the problem's row class, or returns None for a tiling that does not fit."""
        raise NotImplementedError

    def declines(self, problem: Problem) -> str | None:
        if reason := super().declines(problem) or why_other_kernel_runs(self.uses_wgmma, problem):
            return reason
        if (problem.m < FEWEST_ROWS and not problem.batch_invariant) or not problem.flops:
            return f"it takes {FEWEST_ROWS} rows or more"
        return None

    def reservation(self, problem: Problem) -> str | None:
        if math.prod(problem.batch) > 8 and problem.m < 256:
            return "it would read the weight again for each of many small matrices"
        return None

    def offers(self, core: Problem) -> Iterator[Settings]:
        if self.can_fuse(core):
            yield from map(self.settings_of, self.ranking(core)[:_OFFERS])

    def neighbours(self, core: Problem, settings: Settings) -> Iterator[Settings]:
        return map(self.settings_of, self.ranking(core)[_OFFERS : _OFFERS + _NEIGHBOURS])

    def adapt(self, core: Problem, settings: Settings) -> Settings:
        best = self.ranking(core)[0]
        tuned, fresh = self.microseconds(core, self.tiling_of(settings)), self.microseconds(core, best)
        return self.settings_of(best) if tuned and fresh and tuned > _STALE * fresh else settings


def why_other_kernel_runs(uses_wgmma: bool, problem: Problem) -> str | None:
    """A GPU runs only one of the two kinds of prefill kernel, so that batch invariance has one order of summation."""
    if problem.device.architecture.has_wgmma == uses_wgmma:
        return None
    return "it needs compute capability 9.0" if uses_wgmma else "this GPU has wgmma"
