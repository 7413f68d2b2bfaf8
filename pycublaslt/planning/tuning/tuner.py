"""Times candidates against each other."""

import logging
import statistics
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from ...errors import CublasLtError, CudaError, OutOfMemoryError, UnsupportedError
from ...problem.problem import Problem
from ...progress import progress
from ..cache import Entry
from ..candidates import Candidate, build, by_rule, candidates, compile_all, neighbours
from .bench import Bench, bench_for
from .verify import verifier_for

SEARCH_SECONDS = 3.0  # what an exhaustive search may spend on timing; compiling comes on top
_FINALISTS = 6
_FINAL_ROUNDS = 7
_LEAST_GAIN = 1.01  # below it the default heuristic's choice stays, so that noise does not change the bits

_log = logging.getLogger(__name__)
_one_at_a_time = threading.Lock()  # threads tuning together would time each other


class _Contest:
    def __init__(self, bench: Bench, progress: Any) -> None:
        self.problem, self.bench, self.progress = bench.problem, bench, progress
        self.times: dict[Candidate, float] = {}
        self.faults: dict[Candidate, str | Exception] = {}

    def ranking(self) -> list[Candidate]:
        return sorted(self.times.keys() - self.faults.keys(), key=self.times.__getitem__)

    def timer(self, candidate: Candidate) -> Callable[[], float]:
        return self.bench.timer(build(self.problem, candidate))

    def screen(self, entrants: Iterable[Candidate], seconds: float = float("inf")) -> float:
        """Times each candidate once, for at most `seconds` after compiling, and returns the seconds that are left."""
        entrants = [c for c in dict.fromkeys(entrants) if c not in self.times and c not in self.faults]
        self.progress.total = self.progress.n + len(entrants)
        compile_all(self.problem, entrants)
        deadline = time.monotonic() + seconds
        for candidate in entrants:
            if time.monotonic() > deadline:
                break
            try:
                self.times[candidate] = self.timer(candidate)()
            except (UnsupportedError, CublasLtError, OutOfMemoryError) as error:
                self.faults[candidate] = error.with_traceback(None)
            self.progress.update()
        return deadline - time.monotonic()

    def search(self) -> None:
        """Looks around the best so far, then around the next best, until the time is spent."""
        seconds, visited = SEARCH_SECONDS, set()
        while seconds > 0:
            centre = next((leader for leader in self.ranking()[:3] if leader not in visited), None)
            if centre is None:
                return
            visited.add(centre)
            seconds = self.screen(neighbours(self.problem, centre), seconds)

    def final(self, favourite: Candidate) -> list[Candidate]:
        """Times the leaders and the heuristic's choice in turns, so that drift affects all alike.

        The winner comes first.
        """
        ranking = self.ranking()
        timers = {c: self.timer(c) for c in ranking if c in ranking[:_FINALISTS] or c == favourite}
        rounds = [[burst() for burst in timers.values()] for _ in range(_FINAL_ROUNDS if len(timers) > 1 else 1)]
        self.times.update(zip(timers, map(statistics.median, zip(*rounds))))
        order = sorted(timers, key=lambda c: self.times[c] / (_LEAST_GAIN if c == favourite else 1))
        return order + [candidate for candidate in ranking if candidate not in timers]


def tune(problem: Problem, effort: str) -> Entry:
    """Returns the fastest candidate whose output is right."""
    entrants = list(candidates(problem)) or [by_rule(problem)]  # which then says why there is none
    with (
        _one_at_a_time,
        bench_for(problem) as bench,
        progress(None, f"tuning ({problem.m}, {problem.n}, {problem.k})", "candidates", len(entrants)) as bar,
    ):
        contest = _Contest(bench, bar)
        contest.screen(entrants)
        if effort == "exhaustive":
            contest.search()
        order, verifier = contest.final(entrants[0]), verifier_for(bench) if problem.out.size else None
        for winner in order:
            if verifier and (fault := verifier.fault(build(bench.problem, winner), winner.arithmetic(problem))):
                contest.faults[winner] = fault
                continue
            losers = [f"{contest.times[c]:.1f} us: {c}" for c in order if c != winner and c not in contest.faults][:5]
            losers += [f"rejected, {fault}: {c}" for c, fault in list(contest.faults.items())[-3:]]
            return Entry(winner, effort, problem.rows, contest.times[winner], len(contest.times), tuple(losers))
    candidate, cause = next(iter(contest.faults.items()))
    kind = OutOfMemoryError if isinstance(cause, OutOfMemoryError) else CudaError
    raise kind(f"no candidate ran {problem} correctly; the first, {candidate}, failed with: {cause}")


def check(problem: Problem, candidate: Candidate) -> None:
    """Runs a candidate once on sample data, and raises `UnsupportedError` unless its output is right."""
    with bench_for(problem) as bench:
        try:
            fault = verifier_for(bench).fault(build(bench.problem, candidate), candidate.arithmetic(problem))
        except CublasLtError as error:
            fault = str(error)
    if fault:
        _log.warning("%s is not used for %s on %s: %s", candidate, problem, problem.device.model, fault)
        raise UnsupportedError(f"it failed its check: {fault}")
