"""The backend for products with nothing to multiply."""

from ..lowering.epilogue import finish_steps
from ..lowering.prologue import Preparation
from ..problem.problem import Problem
from ..runtime.programs import Program
from ..steps.step import program_of
from .base import Route, Settings


class Empty(Route):
    name = "empty"
    can_be_invariant = True
    accepts = "GPU arrays with K = 0, or with an empty result"

    def declines(self, problem: Problem) -> str | None:
        if problem.device.is_host:
            return "the arrays are on the CPU"
        return "there is a product to form" if problem.flops else None

    def build(self, core: Problem, settings: Settings, scratch_start: int) -> Program:
        self.refuse_settings(settings)
        stages = tuple(stage for stage in core.stages if stage != "scale")
        work = Preparation()
        return program_of(finish_steps(core, stages, None, work), core.device).needing(work.scratch.size)

    def explain(self, settings: Settings) -> str:
        return "the epilogue alone"
