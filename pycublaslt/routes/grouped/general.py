"""The grouped backend that takes any dtypes and layouts."""

from ...formats import DenseFormat, WeightView
from ...problem.problem import Problem
from ...runtime.programs import Program
from ...steps.step import runs_down
from ...views import ceil_div
from ..base import Route, Settings
from .launching import launch_of, most_row_tiles

_THREADS, _TILE_M, _TILE_N = 256, 32, 64  # as in grouped_general.cu


class GroupedGeneral(Route):
    name = "grouped general"
    accepts = "grouped GEMMs of any float dtypes and layouts, on any GPU, without tensor cores"
    is_grouped = compiles = True

    def declines(self, problem: Problem) -> str | None:
        if "ids" in problem.operands:
            return "it needs sorted rows"
        if problem.has_fp8_activations:
            return "it takes no FP8 activations"
        return "the arrays are on the CPU" if problem.device.is_host else None

    def reservation(self, problem: Problem) -> str | None:
        return "it does not use tensor cores"

    def build(self, core: Problem, settings: Settings, scratch_start: int) -> Program:
        self.refuse_settings(settings)
        if not core.out.size:
            return Program()
        if isinstance(b := core.b, WeightView):
            own = b.format.kernel_settings() | {"reordered": b.format.reordered, "sums_along_rows": b.transposed}
        else:
            own = DenseFormat(core.n, core.k).kernel_settings()
            own |= {"weight_t": b.dtype.kernel_name, "sums_along_rows": runs_down(b)}
        tiles, own["x_t"] = (most_row_tiles(core, _TILE_M), ceil_div(core.n, _TILE_N)), core.a.dtype.kernel_name
        launch = launch_of("grouped_general", core, tiles, _THREADS, own, column_section="stored_at")
        return launch.program()

    def explain(self, settings: Settings) -> str:
        return "general grouped kernel"
