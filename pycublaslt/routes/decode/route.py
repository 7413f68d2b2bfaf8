"""The decode kernel's route: a few rows."""

import math
from collections.abc import Iterator

from ...dtypes import DType
from ...errors import UnsupportedError
from ...formats import AnyFormat, DenseFormat
from ...lowering.needs import Needs
from ...problem.problem import Problem
from ...problem.rows import row_class
from ...runtime.compiler import Specialization
from ...runtime.kernel_arguments import Arguments, of_type
from ...runtime.launch import Grid, KernelLaunch, kernel_launches
from ...runtime.programs import Program
from ...steps.activations import ACTIVATIONS
from ...steps.norm import NORM_CONSTANTS, NormOptions
from ...views import View
from ..base import Settings
from ..epilogue import (
    EPILOGUE_POINTERS,
    EPILOGUE_STEPS,
    Epilogue,
    can_fuse,
    epilogue_activation,
    epilogue_pointers,
    epilogue_steps,
    has_further_results,
)
from ..own_kernels import OwnKernelRoute, activation_type, format_of, weight_pointers
from .tilings import ROW_CLASSES, Tiling, is_one_wave, nearby, tilings

_MOST_ROWS = 128  # beyond four passes over the weight, dequantizing it once is faster
_MOST_NORMED = 1 << 14  # elements of x. Every block repeats a fused norm, so with more a kernel of its own is faster.
ARGUMENTS = Arguments(
    ("x", "gain", "codes", "scales", "zeros", "factors", *EPILOGUE_POINTERS),
    NORM_CONSTANTS
    | of_type("u32", "m", "n", "k", "x_row_bytes")
    | of_type("u32", "activation", "weight_row_bytes")
    | EPILOGUE_STEPS,
)


def specialization(
    weight_format: AnyFormat, activations: DType, tiling: Tiling, gain: DType | None, epilogue: Epilogue
) -> Specialization:
    return Specialization.of(
        "decode",
        ARGUMENTS,
        **weight_format.kernel_settings(),
        **tiling._asdict(),
        fp16=activations is DType.FP16,
        gain_t=gain.kernel_name if gain else "Absent",
        **epilogue.settings(),
        shared_bytes=tiling.fixed_shared_bytes(weight_format, normed=gain is not None),
    )


def _can_fuse(core: Problem) -> bool:
    return can_fuse(core) and not has_further_results(core)


class Decode(OwnKernelRoute[Tiling]):
    name = "decode"
    accepts = (
        f"up to {_MOST_ROWS} rows of FP16 or BF16 with a quantized weight, or {ROW_CLASSES[-1]} with a dense one; "
        "fuses bias, activation, a gate or a residual, and at the fewest rows a norm"
    )
    tiling_type, fields = Tiling, Tiling._fields

    def declines(self, problem: Problem) -> str | None:
        if reason := super().declines(problem):
            return reason
        if activation_type(problem).is_fp8:
            return "it takes 16-bit activations only"
        weight_format, most = format_of(problem), _MOST_ROWS if problem.is_quantized else ROW_CLASSES[-1]
        if not 0 < math.prod(problem.batch) * problem.m <= most:
            return f"it takes 1 to {most} rows"
        if isinstance(weight_format, DenseFormat) and weight_format.k_first:
            return "the dense weight is not contiguous along K"
        if not (problem.is_quantized or problem.device.architecture.has_wgmma):
            return "it takes a dense weight only on compute capability 9.0"
        return None

    def needs(self, problem: Problem) -> Needs:
        needs = super().needs(problem)._replace(largest_rows=ROW_CLASSES[-1])
        few = problem.m <= ROW_CLASSES[-1] and row_class(problem.m) * problem.k <= _MOST_NORMED
        takes_norm = few and is_one_wave(format_of(problem), problem.device)
        return needs._replace(fuses=("norm", *needs.fuses)) if takes_norm else needs

    def offers(self, core: Problem) -> Iterator[Settings]:
        if _can_fuse(core):
            yield from map(self.settings_of, tilings(core.m, format_of(core), core.device, bool(core.norm)))

    def neighbours(self, core: Problem, settings: Settings) -> Iterator[Settings]:
        found = nearby(self.tiling_of(settings))
        return (self.settings_of(each) for each in found if each.fits(format_of(core), core.device, bool(core.norm)))

    def build(self, core: Problem, settings: Settings, scratch_start: int) -> Program:
        tiling, weight_format, device = self.tiling_of(settings), format_of(core), core.device
        if not _can_fuse(core) or core.m > tiling.max_rows or not tiling.fits(weight_format, device, bool(core.norm)):
            raise UnsupportedError("the decode kernel's settings do not fit these rows, stages, weight or GPU")
        blocks, shared_bytes = tiling.blocks(core.n), tiling.shared_bytes(weight_format, bool(core.norm))
        if not tiling.portable and device.multiprocessors // 2 < blocks <= device.multiprocessors:
            # Under dependent launch, a grid meant as one block an SM lands two to one wherever two fit.
            shared_bytes = max(shared_bytes, device.shared_bytes // 2 + 2048)
        grid = Grid(blocks, 32 * tiling.warps, tiling.split, shared_bytes, dependent=not tiling.portable)
        pointers = weight_pointers(core, "codes", "scales", "zeros", "factors")
        pointers |= {"x": core.a, "gain": core.gain, **epilogue_pointers(core)}
        constants: dict[str, float] = {"m": core.m, "n": core.n, "k": core.k, "x_row_bytes": core.a.steps[-2]}
        constants |= {
            "activation": ACTIVATIONS.index(epilogue_activation(core)),
            "weight_row_bytes": core.b.steps[-1] if isinstance(core.b, View) else 0,
            **epilogue_steps(core),
        }
        constants |= (core.norm or NormOptions(0, 0)).constants()
        gain = core.gain.dtype if core.gain else None
        kernel = specialization(weight_format, core.a.dtype, tiling, gain, Epilogue.of(core))
        return KernelLaunch(kernel, grid, pointers, constants).program(scratch_start)

    def with_rows(self, core: Problem, settings: Settings, program: Program, rows: int) -> Program:
        (launch,) = kernel_launches(program)
        return KernelLaunch(launch.kernel, launch.grid, launch.pointers, {**launch.constants, "m": rows}).program()

    def explain(self, settings: Settings) -> str:
        fields = ", ".join(f"{field} {settings[field]}" for field in self.fields if field != "portable")
        return f"portable decode kernel, {fields}" if settings["portable"] else f"decode kernel, {fields}"
