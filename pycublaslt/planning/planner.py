"""Decides what runs a problem: a given choice, the cache, the tuner or the rule."""

import contextlib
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

# Tables of what was planned earlier, each keyed by a tuple that starts with `tune`.
memos: list[store.Memo[Any, Any]] = []


class Decision(NamedTuple):
    choice: Candidate
    program: Program
    source: str
    entry: cache.Entry | None = None


def parse_tune(tune: Any) -> Tune:
    if isinstance(tune, Mapping):
        return Candidate.from_json(tune)
    if isinstance(tune, str) and tune.lower() in TUNE_MODES:
        return tune.lower()
    raise ArgumentError(f"tune: got {tune!r}; use one of {TUNE_MODES}, or one of plan.candidates()")


def _by_rule(problem: Problem) -> Decision:
    """The rule's choice or, where this GPU or library refuses it only when it is built, the next."""
    choice = by_rule(problem)
    try:
        return Decision(choice, build(problem, choice), "heuristic")
    except UnsupportedError:
        for other in (each for each in candidates(problem) if each != choice):
            with contextlib.suppress(UnsupportedError):
                return Decision(other, build(problem, other), "heuristic")
        raise


def decide(problem: Problem, tune: Tune) -> Decision:
    with using(problem.device):
        if isinstance(tune, Candidate):
            try:
                return Decision(tune, build(problem, tune), "given")
            except UnsupportedError as error:
                raise UnsupportedError(
                    f"tune: the given choice cannot run {problem}: {error}; pass one of this plan's candidates()"
                ) from None
        entry = None if tune == "heuristic" else cache.load(problem)
        if entry and (tune != "exhaustive" or entry.effort == "exhaustive"):
            try:
                choice = entry.choice if entry.rows == problem.rows else adapted(problem, entry.choice)
                if choice != entry.choice:
                    return Decision(choice, build(problem, choice), "heuristic")
                return Decision(choice, build(problem, choice), "cache", entry)
            except UnsupportedError as error:
                # If it still serves the rest of its bucket, it is not replaced.
                if entry.rows != problem.rows and not isinstance(error, MalformedSettingsError):
                    tune = "heuristic"
        if tune == "cached":
            raise CacheMissError(
                f'tune="cached", but {store.cache_dir()} has no choice for {problem} on {problem.device.model}; '
                'plan it once with tune="measure"'
            )
        if tune in ("auto", "heuristic"):
            return _by_rule(problem)
        entry = tuner.tune(problem, tune)
        cache.save(problem, entry)
        for memo in memos:
            memo.forget(lambda key: key[0] in ("auto", "cached"))
        return Decision(entry.choice, build(problem, entry.choice), "measured", entry)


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
    for memo in memos:
        memo.forget()
