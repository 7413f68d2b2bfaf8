"""From the decision for a class of row counts to the program for one count, without planning again."""

import contextlib
import logging

from ..errors import UnsupportedError
from ..lowering.bridges import lower
from ..problem.problem import Problem
from ..routes import ROUTES
from ..runtime.devices import using
from ..runtime.programs import Program
from .candidates import build, lowered_slices
from .planner import Decision, Tune, decide

_log = logging.getLogger(__name__)


class Resizer:
    """Derives the programs of a row class from `decision`, which is for its largest count.

    A smaller count gets what `decide` would give it.
    """

    def __init__(self, decision: Decision, tune: Tune) -> None:
        self._decision, self._tune = decision, tune
        problem, choice = decision.problem, decision.choice
        self._route, self._settings = ROUTES[choice.route], dict(choice.settings)
        first, *later = lowered_slices(problem, choice)
        self._core = None if later or first.prepare or first.finish else first.core  # if it is all that runs
        # A library's own rule tells every row count apart, and so does the question whether padding pays.
        self._asks_library = decision.source == "heuristic" and not self._route.compiles
        if self._asks_library and not problem.device.is_host:
            variant = choice.arithmetic(problem)
            if lower(variant, self._route.needs(variant), choice.bridge._replace(pad=True)) != first:
                self._core = None

    def program(self, rows: int) -> Program:
        decision, route, core = self._decision, self._route, self._core
        if rows == decision.problem.m:
            return decision.program
        if route.compiles:
            if core is not None:
                return route.with_rows(core, self._settings, decision.unloaded, rows)
            return build(decision.problem.part("m", 0, rows), decision.choice)
        if core is not None:
            with using(core.device), contextlib.suppress(UnsupportedError):
                return self._from_library(core.part("m", 0, rows))
        return decide(decision.problem.part("m", 0, rows), self._tune).program

    def _from_library(self, core: Problem) -> Program:
        settings = next(self._route.offers(core), None) if self._asks_library else self._settings
        if settings is None:
            raise UnsupportedError("it has no algorithm for these rows")
        if settings != self._settings:
            _log.info("%s on %s: %s (heuristic)", core, core.device, self._route.explain(settings))
        return self._route.build(core, settings, 0)
