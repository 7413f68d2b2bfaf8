"""The backend for the dot product of two long vectors, on which cuBLASLt reaches half of the memory's bandwidth."""

import math

from ..dtypes import DType
from ..lowering.needs import Needs
from ..precision import Precision
from ..problem.problem import Problem
from ..runtime.compiler import Specialization
from ..runtime.launch import Grid, KernelLaunch
from ..runtime.programs import BumpAllocator, Program
from ..steps.step import RUN, arguments_with_matrices, base_pointers, is_bytewise, type_settings, values_of_matrices
from ..views import View, ceil_div
from .base import Route, Settings

ROLES, _THREADS, _RUNS = ("a", "b", "out"), 256, 2  # as in dot.cu
ARGUMENTS = arguments_with_matrices(ROLES)
_SHORTEST, _LONGEST, _BLOCKS_PER_SM = 1024, 1 << 31, 8


def _launch(views: dict[str, View], blocks: int) -> KernelLaunch:
    settings = {"real": views["a"].dtype.kernel_name, **type_settings(["b"], views)}
    kernel = Specialization.of(
        "dot", ARGUMENTS, **settings, takes_alpha=blocks == 1, bytewise=is_bytewise(views.values())
    )
    return KernelLaunch(kernel, Grid(blocks, _THREADS), base_pointers(views), values_of_matrices(ROLES, views))


class Dot(Route):
    name = "dot"
    accepts = f"the product of two GPU vectors of float32 or float64, from {_SHORTEST} elements"
    compiles = True

    def declines(self, problem: Problem) -> str | None:
        is_one_sum = (math.prod(problem.batch), problem.m, problem.n, problem.rows_axis) == (1, 1, 1, "m")
        if problem.device.is_host or not is_one_sum or not _SHORTEST <= problem.k <= _LONGEST:
            return "it takes only two long vectors on a GPU"
        is_wide = problem.a.dtype in (DType.FP32, DType.FP64) and problem.precision is Precision.DEFAULT
        if not is_wide or problem.b.dtype is not problem.a.dtype or problem.is_quantized:
            return "it multiplies only in float32 and float64"
        return None

    def needs(self, problem: Problem) -> Needs:
        return Needs(result_types=(problem.a.dtype,), fuses=())

    def build(self, core: Problem, settings: Settings, scratch_start: int) -> Program:
        self.refuse_settings(settings)
        assert isinstance(core.b, View)
        factors, scratch = {"a": core.a, "b": core.b.T}, BumpAllocator(scratch_start)
        blocks = min(ceil_div(core.k, _THREADS * _RUNS * RUN), _BLOCKS_PER_SM * core.device.multiprocessors)
        if blocks == 1:
            return _launch(factors | {"out": core.out}, 1).program(scratch_start)
        sums = scratch.take(core.a.dtype, (1, blocks))
        return Program(
            (_launch(factors | {"out": sums}, blocks), _launch({"a": sums, "out": core.out}, 1)), scratch.size
        )

    def explain(self, settings: Settings) -> str:
        return "dot kernel"
