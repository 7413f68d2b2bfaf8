"""Tunes many problems, with the kernels of all their candidates compiled at once."""

from collections.abc import Iterable

from ..problem.problem import Problem
from ..progress import progress
from ..runtime.devices import Device, using
from ..runtime.launch import compile_in_parallel
from ..runtime.programs import Program
from .candidates import candidates, programs_to_compile
from .keys import key_for
from .planner import MEASURING, Decision, Tune, decide, usable_entry


def tune_all(wanted: Iterable[tuple[Problem, Tune]]) -> dict[Problem, Decision]:
    """Measures those that ask for it and are not in the cache. Of a bucket's, that is the first."""
    missing: dict[str, tuple[Problem, Tune]] = {}
    for problem, tune in wanted:
        if tune in MEASURING and not usable_entry(problem, tune):
            missing.setdefault(repr(key_for(problem)), (problem, tune))
    if not missing:
        return {}
    programs: list[tuple[Program, Device]] = []
    for problem, _ in missing.values():
        with using(problem.device):
            programs += programs_to_compile(problem, candidates(problem))
    compile_in_parallel(programs)
    with progress(missing.values(), "tuning", "products") as each:
        return {problem: decide(problem, tune) for problem, tune in each}
