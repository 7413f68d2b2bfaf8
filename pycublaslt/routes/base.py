"""What a GEMM kernel tells the engine about itself."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from ..errors import UnsupportedError
from ..lowering.needs import Needs
from ..problem.problem import Problem
from ..runtime.programs import Program

Settings: TypeAlias = Mapping[str, Any]  # JSON-able


class MalformedSettingsError(UnsupportedError):
    """The settings are not those of the backend, so they serve no problem at all."""


class Route:
    """A core. It never calls the planner, and sees a problem only after the bridging steps."""

    name: str
    accepts: str
    is_grouped = False  # it takes grouped GEMMs, and no others
    takes_lists = False  # it reads matrices that each have an address of their own
    is_unproven = False  # it has never run on its hardware, so each plan's result is checked before it is used
    can_be_invariant = False  # it can sum each row in one order, whatever the others
    compiles = False  # each of its settings is a kernel of its own, and its rule picks one for a whole class of rows

    def arithmetic(self, problem: Problem) -> Problem:
        """Returns the problem in the precision in which this route computes it, which is never a narrower one."""
        return problem

    def declines(self, problem: Problem) -> str | None:
        """Returns why no lowering can bring this problem to the backend's GEMM kernel, or None if one can."""
        raise NotImplementedError

    def reservation(self, problem: Problem) -> str | None:
        """Returns why the default heuristic should try the other backends first, or None."""
        return None

    def needs(self, problem: Problem) -> Needs | None:
        """Returns what the GEMM kernel requires of its operands, or None if it takes any problem as it is."""
        return None

    def offers(self, core: Problem) -> Iterator[Settings]:
        """Settings that can run it, the likeliest to be fastest first; none if it cannot fuse these stages."""
        yield {}

    def neighbours(self, core: Problem, settings: Settings) -> Iterator[Settings]:
        """Returns further valid settings near these, for an exhaustive search."""
        yield from ()

    def adapt(self, core: Problem, settings: Settings) -> Settings:
        """Settings that were tuned at another row count, unless the default heuristic's are clearly better at
        this one.
        """
        return settings

    def build(self, core: Problem, settings: Settings, scratch_start: int) -> Program:
        """Raises `UnsupportedError` for settings that are malformed or cannot run it."""
        raise NotImplementedError

    def with_rows(self, core: Problem, settings: Settings, program: Program, rows: int) -> Program:
        """Derives the program for fewer rows of the same class, from what `build` gave for a GEMM without auxiliary
        kernels.
        """
        return self.build(core.part("m", 0, rows), settings, 0)

    def most_workspace(self, core: Problem) -> int:
        """Returns an upper bound on the workspace over all settings."""
        return 0

    def explain(self, settings: Settings) -> str:
        return self.name

    def refuse_settings(self, settings: Settings) -> None:
        if settings:
            raise UnsupportedError(f"the {self.name} route has no settings")
