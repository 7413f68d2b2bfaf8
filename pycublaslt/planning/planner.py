"""Decides what runs a problem: a given choice, the cache, the tuner or the rule."""

import contextlib
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from ..errors import ArgumentError, CacheMissError, UnsupportedError
from ..problem.problem import Problem
from ..routes.base import MalformedSettingsError
from ..runtime import store
from ..runtime.devices import using
from ..runtime.programs import Program
from . import cache
from .candidates import Candidate, adapted, build, by_rule, candidates
from .tuning import tuner

Tune: TypeAlias = str | Candidate
TUNE_MODES = ("auto", "heuristic", "cached", "measure", "exhaustive")


class Decision(NamedTuple):
    problem: Problem
    choice: Candidate
    program: Program  # loaded
    source: str  # "given", "cache", "measured" or "heuristic"
    entry: cache.Entry | None = None


_log = logging.getLogger(__name__)

# The one table of decisions, for plans, layers and torch alike. Its key has all that a decision rests on: the problem,
# and a given choice, the cache's entry or, for the rule, None. So nothing in it ever goes out of date.
_decisions: store.Memo[tuple[Problem, Candidate | cache.Entry | None], Decision] = store.Memo(4096)

# The warm path of `matmul` and of the layers, from a signature of arrays straight to its call. Each key starts with
# `tune`. Those that follow the cache are dropped whenever something has been tuned.
warm_calls: store.Memo[tuple[Any, ...], Any] = store.Memo(8192)


def parse_tune(tune: Any) -> Tune:
    if isinstance(tune, Mapping):
        return Candidate.from_json(tune)
    if isinstance(tune, str) and tune.lower() in TUNE_MODES:
        return tune.lower()
    raise ArgumentError(f"tune: got {tune!r}; use one of {TUNE_MODES}, or one of plan.candidates()")


def _loaded(problem: Problem, choice: Candidate, source: str, entry: cache.Entry | None = None) -> Decision:
    return Decision(problem, choice, build(problem, choice).loaded(problem.device), source, entry)


def _by_rule(problem: Problem) -> Decision:
    """The rule's choice or, where this GPU or library refuses it only when it is built or loaded, the next."""
    choice = by_rule(problem)
    try:
        return _loaded(problem, choice, "heuristic")
    except UnsupportedError:
        for other in (each for each in candidates(problem) if each != choice):
            with contextlib.suppress(UnsupportedError):
                return _loaded(problem, other, "heuristic")
        raise


def _from_entry(problem: Problem, entry: cache.Entry) -> Decision:
    choice = entry.choice if entry.rows == problem.rows else adapted(problem, entry.choice)
    if choice != entry.choice:
        return _loaded(problem, choice, "heuristic")
    return _loaded(problem, choice, "cache", entry)


def _announced(decision: Decision) -> Decision:
    _log.info("%s on %s: %s (%s)", decision.problem, decision.problem.device, decision.choice, decision.source)
    return decision


def _resting_on(problem: Problem, basis: Candidate | cache.Entry | None) -> Decision:
    if (decision := _decisions.get((problem, basis))) is not None:
        return decision
    if isinstance(basis, Candidate):
        decision = _loaded(problem, basis, "given")
    elif basis is not None:
        decision = _from_entry(problem, basis)
    else:
        decision = _by_rule(problem)
    return _decisions.keep((problem, basis), _announced(decision))


def _measured(problem: Problem, effort: str) -> Decision:
    entry = tuner.tune(problem, effort)
    cache.save(problem, entry)
    warm_calls.forget(lambda key: key[0] in ("auto", "cached"))
    return _announced(_loaded(problem, entry.choice, "measured", entry))


def decide(problem: Problem, tune: Tune) -> Decision:
    with using(problem.device):
        if isinstance(tune, Candidate):
            try:
                return _resting_on(problem, tune)
            except UnsupportedError as error:
                raise UnsupportedError(
                    f"tune: the given choice cannot run {problem}: {error}; pass one of this plan's candidates()"
                ) from None
        entry = None if tune == "heuristic" else cache.load(problem)
        if entry and (tune != "exhaustive" or entry.effort == "exhaustive"):
            try:
                return _resting_on(problem, entry)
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
        return _resting_on(problem, None) if tune in ("auto", "heuristic") else _measured(problem, tune)


def decide_like(problem: Problem, tune: Tune) -> Decision:
    """For arrays laid out otherwise than those that were planned with `tune`. It never times anything."""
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
