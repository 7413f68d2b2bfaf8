"""Exact INT8 GEMMs for the versions of cuBLASLt whose own INT8 kernels can give wrong results."""

from typing import NamedTuple

from ...dtypes import DType
from ...errors import UnsupportedError
from ...lowering.needs import Needs
from ...lowering.prologue import Preparation
from ...problem.problem import Problem
from ...runtime.devices import Device
from ...runtime.programs import Launch, Program, Run
from ...steps.finish import Finish
from ...steps.step import program_of
from ...views import ceil_div, round_up
from ..base import Route, Settings
from . import known_faults
from .known_faults import Platform
from .route import CublasLt

# FP16 holds every INT8 value. A sum of this many products is at most 2^24, so float32 holds it exactly too.
_SLICE_K = 1024
_SLICE_ROWS = 4096  # which bounds the workspace for the FP16 copy of `a` and for the float32 sums


class _WithoutAlpha(NamedTuple):
    """A GEMM that ignores the call's alpha, which the finish kernel applies to integer sums."""

    gemm: Launch

    def load(self, device: Device) -> Run:
        run = self.gemm.load(device)
        return lambda pointers, stream, alpha, beta: run(pointers, stream, 1.0, 0.0)


class Int8AsFp16(Route):
    name = "int8 as fp16"
    accepts = "INT8 GPU arrays, where cuBLASLt's own INT8 kernels can be wrong; multiplies them exactly in FP16"
    _library = CublasLt()

    def declines(self, problem: Problem) -> str | None:
        if problem.device.is_host or problem.a.dtype is not DType.INT8 or not problem.flops:
            return "it takes only INT8 GEMMs on a GPU"
        return None if known_faults.INT8.concerns(Platform.of(problem.device)) else "cuBLASLt's INT8 kernels are right"

    def needs(self, problem: Problem) -> Needs:
        return Needs(result_types=(DType.INT32,), fuses=(), k_last=True, largest_rows=_SLICE_ROWS)

    def build(self, core: Problem, settings: Settings, scratch_start: int) -> Program:
        """Multiplies one slice of K at a time, and adds up the slices' sums as integers."""
        self.refuse_settings(settings)
        count = ceil_div(core.k, _SLICE_K)
        depth = round_up(ceil_div(core.k, count), 8)
        work = Preparation()
        work.scratch.size = scratch_start
        a = work.copy(core.a, (core.m, count * depth), DType.FP16)
        b = work.copy(core.b.T, (core.n, count * depth), DType.FP16)  # type: ignore[arg-type]
        sums = work.scratch.take(DType.FP32, core.out.shape)
        parts = [program_of(work.steps, core.device)]
        for start in range(0, count * depth, depth):
            factors = {"a": a.narrow(-1, start, depth), "b": b.narrow(-1, start, depth).T}
            part = core.with_views(factors | {"out": sums}, k=depth)
            algorithm = next(self._library.offers(part), None)
            if algorithm is None:
                raise UnsupportedError(f"cuBLASLt has no algorithm for {part}")
            gemm = self._library.build(part, algorithm, work.scratch.size)
            parts.append(Program(tuple(map(_WithoutAlpha, gemm.launches)), gemm.scratch_bytes))
            earlier = {"residual": core.out} if start else {}
            parts.append(Finish({"source": sums, **earlier, "out": core.out}).program(core.device))
        return Program.chain(parts)

    def most_workspace(self, core: Problem) -> int:
        return self.build(core, {}, 0).scratch_bytes + core.workspace_limit

    def explain(self, settings: Settings) -> str:
        return f"cuBLASLt in FP16, over slices of K up to {_SLICE_K} whose sums are added as integers"
