"""The ways to run a problem, as plain data, and the programs that they stand for."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from .. import stored
from ..errors import ArgumentError, UnsupportedError
from ..lowering import fp8_activations
from ..lowering.bridges import Lowered, LoweringOptions, bridges, lower, slices, slices_for
from ..problem.problem import Problem
from ..routes import ROUTES
from ..routes.base import Route
from ..runtime.devices import Device
from ..runtime.launch import compile_in_parallel, zeroing_program
from ..runtime.programs import Program
from ..steps.step import Step, program_of


class Candidate(NamedTuple):
    route: str
    bridge: LoweringOptions
    settings: tuple[tuple[str, int | str], ...]
    wide: bool = False  # it keeps 16-bit activations, where FP8 ones are allowed

    def having(self, settings: Any) -> "Candidate":
        return self._replace(settings=tuple(sorted(settings.items())))

    def arithmetic(self, problem: Problem) -> Problem:
        """Returns the problem as this candidate computes it."""
        variant = problem.kept_wide() if self.wide and problem.has_fp8_activations else problem
        return ROUTES[self.route].arithmetic(variant)

    @classmethod
    def from_json(cls, data: Any) -> "Candidate":
        match data:
            case {"route": str(route), "pad": bool(pad), "fused": [*fused], "settings": dict(settings), **others}:
                names_are_text = all(isinstance(name, str) for name in (*fused, *settings))
                values_are_plain = all(type(value) in (int, str) for value in settings.values())
                if names_are_text and values_are_plain and others in ({}, {"wide": True}):
                    stages = {name: stage for stage, name in stored.STAGE_NAMES.items()}
                    bridge = LoweringOptions(pad, tuple(stages.get(name, name) for name in fused))
                    return cls(route, bridge, (), bool(others)).having(stored.upgrade_kernel_settings(settings))
        raise ArgumentError(f"tune: {data!r} is not a choice; pass plan.choice or one of plan.candidates()")

    def to_json(self) -> dict[str, Any]:
        fused = [stored.STAGE_NAMES.get(stage, stage) for stage in self.bridge.fused]
        choice = {"route": self.route, "pad": self.bridge.pad, "fused": fused, "settings": dict(self.settings)}
        return choice | {"wide": True} if self.wide else choice

    def __str__(self) -> str:
        parts = [ROUTES[self.route].explain(dict(self.settings))]
        if self.bridge.fused:
            parts.append(f"fusing {' + '.join(self.bridge.fused)}")
        if self.bridge.pad:
            parts.append("padded")
        if self.wide:
            parts.append("keeping 16-bit activations")
        return ", ".join(parts)


class Option(NamedTuple):
    """A route with one arithmetic, and what speaks against it."""

    route: Route
    problem: Problem
    wide: bool

    @property
    def refusal(self) -> str | None:
        if self.route.is_grouped != bool(self.problem.groups):
            return "it is for grouped GEMMs" if self.route.is_grouped else "it takes no grouped GEMM"
        if self.problem.listed and not self.route.takes_lists:
            return "it takes no list"
        if self.problem.batch_invariant and (self.wide or not self.route.can_be_invariant):
            return "its bits depend on the number of rows"
        return fp8_activations.declines(self.problem) or self.route.declines(self.problem)

    @property
    def reservation(self) -> str | None:
        return fp8_activations.reservation(self.problem) or self.route.reservation(self.problem)

    def __str__(self) -> str:
        return f"{self.route.name} in FP8" if self.problem.has_fp8_activations else self.route.name


def options(problem: Problem) -> list[Option]:
    arithmetics = [(problem, False), (problem.kept_wide(), True)] if problem.has_fp8_activations else [(problem, False)]
    routes = [route for route in ROUTES.values() if route.is_grouped == bool(problem.groups)]
    return [Option(route, route.arithmetic(variant), wide) for variant, wide in arithmetics for route in routes]


def accepting(problem: Problem) -> list[Option]:
    """Returns the options that accept the problem, in the order of the default heuristic."""
    return sorted((each for each in options(problem) if not each.refusal), key=lambda each: bool(each.reservation))


def ways(problem: Problem) -> Iterator[tuple[Candidate, Lowered]]:
    """Yields each accepting backend with each of its lowerings, without kernel settings, lowered for the
    first slice.
    """
    for route, variant, wide in accepting(problem):
        needs = route.needs(variant)
        for bridge, lowered in bridges(next(slices(variant, needs)), needs):
            way = Candidate(route.name, bridge, (), wide)
            yield way, next(lowered_slices(problem, way)) if needs and needs.largest_copied_columns else lowered


def candidates(problem: Problem) -> Iterator[Candidate]:
    """Yields the ways to run a problem, starting with the default heuristic's choice."""
    offered: set[tuple[str, bool, bool]] = set()
    for way, lowered in ways(problem):
        # pycublaslt's own kernels lose nothing by fusing an epilogue, and each of their settings costs a compilation.
        kind = way.route, way.wide, bool(lowered.core.stages_before)
        if ROUTES[way.route].compiles and kind in offered:
            continue
        for settings in ROUTES[way.route].offers(lowered.core):
            offered.add(kind)
            yield way.having(settings)


def by_rule(problem: Problem) -> Candidate:
    if found := next(candidates(problem), None):
        return found
    listed = "; ".join(f"{each}: {each.refusal or 'it has no algorithm for it'}" for each in options(problem))
    needed = "compute capability 8.0 and 16-bit activations, or on Hopper a quantized weight with FP8 ones"
    remedy = f". Batch invariance needs {needed}" if problem.batch_invariant else ""
    raise UnsupportedError(f"nothing can run {problem} on {problem.device.model}. {listed}{remedy}")


def lowered_slices(problem: Problem, candidate: Candidate) -> Iterator[Lowered]:
    if candidate.route not in ROUTES:
        raise UnsupportedError(f"there is no route {candidate.route!r}")
    option = Option(ROUTES[candidate.route], candidate.arithmetic(problem), candidate.wide)
    if option.refusal:
        raise UnsupportedError(f"the route {option} declines: {option.refusal}")
    needs = option.route.needs(option.problem)
    for index, part in enumerate(slices_for(option.problem, needs, candidate.bridge)):
        lowered = lower(part, needs, candidate.bridge)
        if lowered is None and index:  # a ragged last slice may not fuse what the first does
            lowered = lower(part, needs, candidate.bridge._replace(fused=()))
        if lowered is None:
            raise UnsupportedError("its padding or its fused stages do not apply to these arrays")
        yield lowered


def neighbours(problem: Problem, candidate: Candidate) -> Iterator[Candidate]:
    core = next(lowered_slices(problem, candidate)).core
    return map(candidate.having, ROUTES[candidate.route].neighbours(core, dict(candidate.settings)))


def adapted(problem: Problem, candidate: Candidate) -> Candidate:
    """Adapts a candidate that was tuned at another row count of the problem's bucket."""
    core = next(lowered_slices(problem, candidate)).core
    return candidate.having(ROUTES[candidate.route].adapt(core, dict(candidate.settings)))


def build(problem: Problem, candidate: Candidate) -> Program:
    """Returns a candidate's program without compiling or loading it. Raises `UnsupportedError` if it does not fit."""
    device, parts = problem.device, []
    if problem.batch_invariant and candidate.bridge.fused != by_rule(problem).bridge.fused:
        raise UnsupportedError("it fuses other stages than the one way that is batch-invariant")
    if problem.amax_out and not device.is_host:
        parts.append(zeroing_program(device, problem.amax_out))
    done: tuple[Step, ...] = ()
    for index, lowered in enumerate(lowered_slices(problem, candidate)):
        route = ROUTES[candidate.route]
        try:
            core = route.build(lowered.core, dict(candidate.settings), lowered.scratch_bytes)
        except UnsupportedError:
            # The settings were chosen for the first slice, and a shorter one may need others.
            if not index or (settings := next(route.offers(lowered.core), None)) is None:
                raise
            core = route.build(lowered.core, settings, lowered.scratch_bytes)
        # Slices along N begin by preparing the same x, which is still in scratch.
        fresh = itertools.dropwhile(done.__contains__, lowered.prepare)
        parts += [program_of(fresh, device), core, program_of(lowered.finish, device)]
        done = lowered.prepare
    return Program.chain(parts)


def programs_to_compile(problem: Problem, wanted: Iterable[Candidate]) -> Iterator[tuple[Program, Device]]:
    """Yields the programs of the candidates that need compiling.

    One that does not fit is left for its `build` to report.
    """
    for candidate in dict.fromkeys(wanted):
        if ROUTES[candidate.route].compiles:
            with contextlib.suppress(UnsupportedError):
                yield build(problem, candidate), problem.device


def compile_all(problem: Problem, wanted: Iterable[Candidate]) -> None:
    compile_in_parallel(programs_to_compile(problem, wanted))


def fallback_steps(problem: Problem, chosen: Candidate) -> Program:
    """Returns the auxiliary kernels and the largest workspace that other row counts of the bucket may need around
    cuBLASLt.
    """
    if ROUTES[chosen.route].compiles:
        return Program()
    parts, most = [], 0
    for way, lowered in ways(problem):
        if (way.route, way.wide) == (chosen.route, chosen.wide):
            parts.append(program_of(lowered.prepare + lowered.finish, problem.device))
            if len(way.bridge.fused) >= len(chosen.bridge.fused):
                workspace = ROUTES[way.route].most_workspace(lowered.core)
                most = max(most, parts[-1].scratch_bytes, lowered.scratch_bytes + workspace)
    return Program(Program.chain(parts).launches, most)
