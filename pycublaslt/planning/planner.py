"""Decides what runs a problem: a given choice, the cache, the tuner or the rule."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from ..errors import ArgumentError, CacheMissError, UnsupportedError
from ..problem.problem import Problem
from ..problem.rows import row_class
from ..routes import ROUTES
from ..routes.base import MalformedSettingsError
from ..runtime import store
from ..runtime.devices import using
from ..runtime.programs import Program
from . import cache
from .candidates import Candidate, adapted, build, by_rule, candidates
from .tuning import tuner

Tune: TypeAlias = str | Candidate
MEASURING = ("measure", "exhaustive")
TUNE_MODES = ("auto", "heuristic", "cached", *MEASURING)


@dataclass(frozen=True)
class Decision:
    problem: Problem
    choice: Candidate
    source: str  # "given", "cache", "measured" or "heuristic"
    entry: cache.Entry | None
    unloaded: Program

    @functools.cached_property
    def program(self) -> Program:
        return self.unloaded.loaded(self.problem.device)


_log = logging.getLogger(__name__)

# The one table of decisions, for plans, layers and torch alike. Its key has all that a decision rests on: the problem,
# and a given choice, the cache's entry or, for the rule, None. So nothing in it ever goes out of date.
_decisions: store.Memo[tuple[Problem, Candidate | cache.Entry | None], Decision] = store.Memo(2048)

# The warm path of `matmul` and of the layers, from a description of arrays straight to what runs on them. Each key
# starts with `tune`. Those that follow the cache are dropped whenever something has been tuned.
warm_calls: store.Memo[tuple[Any, ...], Any] = store.Memo(16384)

# The same for a layer's exact row counts. They have no end, but a call is quickly made again from its class's.
recent_calls: store.Memo[tuple[Any, ...], Any] = store.Memo(512)


def parse_tune(tune: Any) -> Tune:
    if isinstance(tune, Mapping):
        return Candidate.from_json(tune)
    if isinstance(tune, str) and tune.lower() in TUNE_MODES:
        return tune.lower()
    raise ArgumentError(f"tune: got {tune!r}; use one of {TUNE_MODES}, or one of plan.candidates()")


def _decided(problem: Problem, choice: Candidate, source: str, entry: cache.Entry | None = None) -> Decision:
    decision = Decision(problem, choice, source, entry, build(problem, choice))
    if ROUTES[choice.route].is_unproven:
        tuner.check(problem, choice)
    _log.info("%s on %s: %s (%s)", problem, problem.device, choice, source)
    return decision


def _from_entry(problem: Problem, entry: cache.Entry) -> Decision:
    choice = entry.choice if row_class(entry.rows) == row_class(problem.rows) else adapted(problem, entry.choice)
    if choice != entry.choice:
        return _decided(problem, choice, "heuristic")
    return _decided(problem, choice, "cache", entry)


def _resting_on(problem: Problem, basis: Candidate | cache.Entry | None, load: bool) -> Decision:
    if (decision := _decisions.get((problem, basis))) is None:
        if isinstance(basis, Candidate):
            decision = _decided(problem, basis, "given")
        elif basis is not None:
            decision = _from_entry(problem, basis)
        else:
            decision = _decided(problem, by_rule(problem), "heuristic")
        _decisions.keep((problem, basis), decision)
    return _loaded(decision) if load else decision


def _loaded(decision: Decision) -> Decision:
    _ = decision.program
    return decision


def _by_rule(problem: Problem, load: bool) -> Decision:
    """Returns the default heuristic's choice or, where this GPU or library refuses it only when it is built or loaded,
    the next.
    """
    try:
        return _resting_on(problem, None, load)
    except UnsupportedError:
        for other in itertools.islice(candidates(problem), 1, None):
            with contextlib.suppress(UnsupportedError):
                return _decisions.keep((problem, None), _loaded(_decided(problem, other, "heuristic")))
        raise


def _measured(problem: Problem, effort: str) -> Decision:
    entry = tuner.tune(problem, effort)
    cache.save(problem, entry)
    warm_calls.forget(lambda key: key[0] in ("auto", "cached"))
    recent_calls.forget()
    return _loaded(_decided(problem, entry.choice, "measured", entry))


def usable_entry(problem: Problem, tune: Tune) -> cache.Entry | None:
    """Returns the cache's entry, if `tune` would take it."""
    entry = None if tune == "heuristic" or isinstance(tune, Candidate) else cache.load(problem)
    return entry if entry and (tune != "exhaustive" or entry.effort == "exhaustive") else None


def decide(problem: Problem, tune: Tune, load: bool = True) -> Decision:
    """Chooses how to run a problem.

    Without `load`, the kernels may not be compiled yet, and the GPU may still reject them.
    """
    with using(problem.device):
        if isinstance(tune, Candidate):
            try:
                return _resting_on(problem, tune, load)
            except UnsupportedError as error:
                raise UnsupportedError(
                    f"tune: the given choice cannot run {problem}: {error}; pass one of this plan's candidates()"
                ) from None
        if entry := usable_entry(problem, tune):
            try:
                return _resting_on(problem, entry, load)
            except UnsupportedError as error:
                _log.info("the cache's choice does not serve %s: %s", problem, error)
                # If it still serves the rest of its bucket, it is not replaced.
                if entry.rows != problem.rows and not isinstance(error, MalformedSettingsError):
                    tune = "heuristic"
        if tune == "cached":
            raise CacheMissError(
                f'tune="cached", but {store.cache_dir()} has no choice for {problem} on {problem.device.model}; '
                'plan it once with tune="measure"'
            )
        return _measured(problem, tune) if tune in MEASURING else _by_rule(problem, load)


def can_run(problem: Problem, tune: Tune) -> bool:
    """Whether there is any candidate or, for a given choice, any of its backend."""
    return any(not isinstance(tune, Candidate) or each.route == tune.route for each in candidates(problem))


def decide_like(problem: Problem, tune: Tune) -> Decision:
    """Chooses how to run arrays whose layout differs from the one that was planned with `tune`.

    It never times anything.
    """
    if not isinstance(tune, Candidate):
        return decide(problem, "heuristic" if tune == "heuristic" else "auto")
    try:
        return decide(problem, tune)
    except UnsupportedError:
        return decide(problem, tune._replace(bridge=tune.bridge._replace(pad=True)))


def clear_memory_cache() -> None:
    """Forgets the choices and plans kept in memory. Existing plans, and the folder on disk, are unchanged."""
    cache.forget()
    _decisions.forget()
    warm_calls.forget()
    recent_calls.forget()
