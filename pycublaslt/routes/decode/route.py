"""The decode kernel's route: a quantized weight and a few rows."""

import math
import struct
from collections.abc import Iterator

from ...dtypes import DType
from ...errors import UnsupportedError
from ...lowering.needs import Needs
from ...policies import Format
from ...problem.problem import Problem
from ...runtime.compiler import Specialization
from ...runtime.launch import Grid, kernel_program
from ...runtime.programs import Program
from ..base import Settings
from ..own_kernels import PackedRoute, activation_type, epilogue_options, fuses, result_type
from .tilings import ROW_CLASSES, Tiling, nearby, tilings

_MOST_ROWS = 128  # beyond four passes over the weight, dequantizing it once is faster


def specialization(layout: Format, activations: DType, result: DType, tiling: Tiling) -> Specialization:
    types: dict[str, int | str] = {"fp16": activations is DType.FP16, "result_t": result.kernel_name}
    settings = layout.kernel_settings() | tiling._asdict() | types
    return Specialization.of("decode", **settings, shared_bytes=tiling.shared_bytes(layout))


class Decode(PackedRoute[Tiling]):
    name = "decode"
    accepts = f"a quantized weight and up to {_MOST_ROWS} rows of FP16 or BF16; fuses bias, activation and residual"
    tiling_type, fields = Tiling, Tiling._fields

    def declines(self, problem: Problem) -> str | None:
        if reason := super().declines(problem):
            return reason
        if activation_type(problem).is_fp8:
            return "it takes 16-bit activations only"
        if not 0 < math.prod(problem.batch) * problem.m <= _MOST_ROWS:
            return f"it takes 1 to {_MOST_ROWS} rows"
        return "it needs compute capability 8.0" if problem.device.capability < (8, 0) else None

    def needs(self, problem: Problem) -> Needs:
        return super().needs(problem)._replace(largest_rows=ROW_CLASSES[-1])

    def offers(self, core: Problem) -> Iterator[Settings]:
        if fuses(core):
            yield from map(self.settings_of, tilings(core.m, core.b.packed, core.device))

    def neighbours(self, core: Problem, settings: Settings) -> Iterator[Settings]:
        found = nearby(self.tiling_of(settings))
        return (self.settings_of(tiling) for tiling in found if tiling.fits(core.b.packed, core.device))

    def build(self, core: Problem, settings: Settings, scratch_start: int) -> Program:
        tiling, layout, device = self.tiling_of(settings), core.b.packed, core.device
        if not fuses(core) or core.m > tiling.max_rows or not tiling.fits(layout, device):
            raise UnsupportedError("the decode kernel's settings do not fit these rows, stages, weight or GPU")
        blocks, shared_bytes = tiling.blocks(core.n), tiling.shared_bytes(layout)
        if not tiling.portable and device.multiprocessors // 2 < blocks <= device.multiprocessors:
            # Under dependent launch, a grid meant as one block a multiprocessor lands two to one wherever two fit.
            shared_bytes = max(shared_bytes, device.shared_bytes // 2 + 2048)
        grid = Grid(blocks, 32 * tiling.warps, tiling.split, shared_bytes, dependent=not tiling.portable)
        sections = [layout.section(name, core.b.slot) for name in ("codes", "scales", "zeros", "factors")]
        constants = struct.pack("@4I20s4x", core.m, core.n, core.k, core.a.steps[-2], epilogue_options(core))
        arrays = [core.a, *sections, core.bias, core.residual, core.out]
        kernel = specialization(layout, core.a.dtype, result_type(core), tiling)
        return kernel_program(device, kernel, grid, arrays, constants).needing(scratch_start)

    def explain(self, settings: Settings) -> str:
        fields = ", ".join(f"{field} {settings[field]}" for field in self.fields if field != "portable")
        return f"{'portable ' * settings['portable']}decode kernel, {fields}"
