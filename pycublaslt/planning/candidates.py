"""The ways to run a problem, as plain data, and the programs that they stand for."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ..errors import ArgumentError, UnsupportedError
from ..ops.steps import program_of
from ..problem import Problem
from ..routes import ROUTES
from ..routes.base import Route
from ..routes.bridge import Bridge, Lowered, bridges, lower, slices
from ..runtime.kernels import zeroing_program
from ..runtime.programs import Program


class Candidate(NamedTuple):
    route: str
    bridge: Bridge
    settings: tuple[tuple[str, int | str], ...]

    @classmethod
    def of(cls, route: str, bridge: Bridge, settings: Any) -> "Candidate":
        return cls(route, bridge, tuple(sorted(settings.items())))

    @classmethod
    def from_json(cls, data: Any) -> "Candidate":
        match data:
            case {"route": str(route), "pad": bool(pad), "fused": [*fused], "settings": dict(settings), **others}:
                names_are_text = all(isinstance(name, str) for name in (*fused, *settings))
                if names_are_text and not others and all(type(value) in (int, str) for value in settings.values()):
                    return cls.of(route, Bridge(pad, tuple(fused)), settings)
        raise ArgumentError(f"tune: {data!r} is not a choice; pass plan.choice or one of plan.candidates()")

    def to_json(self) -> dict[str, Any]:
        pad, fused = self.bridge
        return {"route": self.route, "pad": pad, "fused": list(fused), "settings": dict(self.settings)}

    def __str__(self) -> str:
        fused = f", fusing {' + '.join(self.bridge.fused)}" if self.bridge.fused else ""
        return ROUTES[self.route].explain(dict(self.settings)) + fused + (", padded" if self.bridge.pad else "")


def refusals(problem: Problem) -> dict[str, str]:
    return {name: reason for name, route in ROUTES.items() if (reason := route.declines(problem))}


def ways(problem: Problem) -> Iterator[tuple[Route, Bridge, Lowered]]:
    """Each route that accepts the problem, with each of its bridges, lowered for the first slice."""
    for route in ROUTES.values():
        if route.declines(problem) is None:
            needs = route.needs(problem)
            for bridge, lowered in bridges(next(slices(problem, needs)), needs):
                yield route, bridge, lowered


def candidates(problem: Problem) -> Iterator[Candidate]:
    """The first is the default rule's choice."""
    offered: set[str] = set()
    for route, bridge, lowered in ways(problem):
        # Our own kernels lose nothing by fusing, and each of their settings costs a compilation.
        if route.compiles and route.name in offered:
            continue
        for settings in route.offers(lowered.core):
            offered.add(route.name)
            yield Candidate.of(route.name, bridge, settings)


def by_rule(problem: Problem) -> Candidate:
    if found := next(candidates(problem), None):
        return found
    reasons = refusals(problem)
    listed = "; ".join(f"{name}: {reasons.get(name, 'it has no algorithm for it')}" for name in ROUTES)
    raise UnsupportedError(f"nothing can run {problem} on {problem.device.model}. {listed}")


def lowered_slices(problem: Problem, candidate: Candidate) -> Iterator[Lowered]:
    route = ROUTES.get(candidate.route)
    if route is None:
        raise UnsupportedError(f"there is no route {candidate.route!r}")
    if reason := route.declines(problem):
        raise UnsupportedError(f"the {route.name} route declines: {reason}")
    needs = route.needs(problem)
    for index, part in enumerate(slices(problem, needs)):
        lowered = lower(part, needs, candidate.bridge)
        if lowered is None and index:  # a ragged last slice may not fuse what the first does
            lowered = lower(part, needs, candidate.bridge._replace(fused=()))
        if lowered is None:
            raise UnsupportedError("its padding or its fused stages do not apply to these arrays")
        yield lowered


def neighbours(problem: Problem, candidate: Candidate) -> Iterator[Candidate]:
    core = next(lowered_slices(problem, candidate)).core
    for settings in ROUTES[candidate.route].neighbours(core, dict(candidate.settings)):
        yield Candidate.of(candidate.route, candidate.bridge, settings)


def build(problem: Problem, candidate: Candidate) -> Program:
    """Checks the candidate against the problem, and raises `UnsupportedError` if it does not fit."""
    device, parts = problem.device, []
    if problem.amax_out and not device.is_host:
        parts.append(zeroing_program(device, problem.amax_out))
    for index, lowered in enumerate(lowered_slices(problem, candidate)):
        route = ROUTES[candidate.route]
        try:
            core = route.build(lowered.core, dict(candidate.settings), lowered.scratch_bytes)
        except UnsupportedError:
            # The settings were chosen for the first slice, and a shorter one may need others.
            if not index or (settings := next(route.offers(lowered.core), None)) is None:
                raise
            core = route.build(lowered.core, settings, lowered.scratch_bytes)
        parts += [program_of(lowered.prepare, device), core, program_of(lowered.finish, device)]
    return Program.chain(parts)


def prepare_for_similar(problem: Problem, chosen: Candidate) -> int:
    """Loads the kernels that another row count might need, and returns the most scratch that it would take."""
    most = 0
    for route, bridge, lowered in ways(problem):
        if route.name != chosen.route:
            continue
        steps = program_of(lowered.prepare + lowered.finish, problem.device)
        if len(bridge.fused) >= len(chosen.bridge.fused):
            most = max(most, steps.scratch_bytes, lowered.scratch_bytes + route.most_workspace(lowered.core))
    return most
