"""The decode kernel's route: a quantized weight and a few rows."""

import math
import struct
from collections.abc import Iterator

from ..dtypes import DType
from ..errors import UnsupportedError
from ..policies import Format, is_upright
from ..precision import Precision
from ..problem import ACTIVATIONS, Problem
from ..runtime.compiler import Specialization, source_hash
from ..runtime.kernels import Grid, kernel_program
from ..runtime.programs import Program
from ..runtime.views import View
from .base import LapsedChoiceError, Needs, Route, Settings
from .tilings import ROW_CLASSES, Tiling, nearby, tilings

_MOST_ROWS = 128  # beyond four passes over the weight, dequantizing it once is faster
_BIAS_TYPES = (DType.FP32, DType.FP16, DType.BF16)  # numbered in this order in epilogue.cuh


def _precision(problem: Problem) -> Precision:
    """Its products of 16-bit activations are exact, which serves for the wider precisions too."""
    return problem.precision if problem.precision in (Precision.FP16, Precision.BF16) else Precision.DEFAULT


def _settings(tiling: Tiling) -> Settings:
    return {**tiling._asdict(), "source": source_hash("decode")[:16]}


def _tiling(settings: Settings) -> Tiling:
    values = [settings.get(field) for field in Tiling._fields]
    if len(settings) != len(values) + 1 or not all(type(value) is int for value in values):
        raise LapsedChoiceError(f"the settings of the decode kernel are {', '.join(Tiling._fields)} and source")
    return Tiling(*values)  # type: ignore[arg-type]


def _fuses(core: Problem) -> bool:
    return (
        set(core.stages) <= {"bias", "activation", "residual"}
        and not core.saved
        and not (core.residual and core.out.dtype is DType.FP32)
    )


def _pitch(view: View | None) -> int:
    return view.steps[-2] // view.dtype.itemsize if view else 0


def specialization(layout: Format, activations: DType, tiling: Tiling) -> Specialization:
    settings = layout.kernel_settings() | tiling._asdict()
    return Specialization.of(
        "decode", **settings, fp16=activations is DType.FP16, shared_bytes=tiling.shared_bytes(layout)
    )


class Decode(Route):
    name = "decode"
    accepts = f"a quantized weight and up to {_MOST_ROWS} rows of FP16 or BF16; fuses bias, activation and residual"
    compiles = True

    def declines(self, problem: Problem) -> str | None:
        if problem.device.is_host:
            return "the arrays are on the host"
        if not problem.b.packed:
            return "the weight is not quantized"
        if not is_upright(problem.b.T):
            return "the sum runs along the weight's N"
        if problem._replace(precision=_precision(problem)).factor_types[0].bits != 16:
            return "the activations are wider than 16 bits"
        if not 0 < math.prod(problem.batch) * problem.m <= _MOST_ROWS:
            return f"it takes 1 to {_MOST_ROWS} rows"
        return "it needs compute capability 8.0" if problem.device.capability < (8, 0) else None

    def needs(self, problem: Problem) -> Needs:
        precision = _precision(problem)
        return Needs(
            result_types=(DType.FP32, problem._replace(precision=precision).factor_types[0]),
            precision=precision,
            k_last=True,
            reads_packed=True,
            free_bias_types=_BIAS_TYPES,
            largest_batch=1,
            largest_rows=ROW_CLASSES[-1],
        )

    def offers(self, core: Problem) -> Iterator[Settings]:
        if _fuses(core):
            yield from map(_settings, tilings(core.m, core.b.packed, core.device))

    def neighbours(self, core: Problem, settings: Settings) -> Iterator[Settings]:
        return (_settings(tiling) for tiling in nearby(_tiling(settings)) if tiling.fits(core.b.packed, core.device))

    def build(self, core: Problem, settings: Settings, scratch_start: int) -> Program:
        tiling, layout, device = _tiling(settings), core.b.packed, core.device
        if settings != _settings(tiling):
            raise LapsedChoiceError("it was made for another version of the decode kernel")
        if not _fuses(core) or core.m > tiling.max_rows or not tiling.fits(layout, device):
            raise UnsupportedError("the decode kernel's settings do not fit these rows, stages, weight or GPU")
        blocks, shared_bytes = tiling.blocks(core.n), tiling.shared_bytes(layout)
        if not tiling.portable and device.multiprocessors // 2 < blocks <= device.multiprocessors:
            # Under dependent launch, a grid meant as one block a multiprocessor lands two to one wherever two fit.
            shared_bytes = max(shared_bytes, device.shared_bytes // 2 + 2048)
        grid = Grid(blocks, 32 * tiling.warps, tiling.split, shared_bytes, dependent=not tiling.portable)
        sections = [layout.section(name, core.b.slot) for name in ("codes", "scales", "zeros", "factors")]
        constants = struct.pack(
            "@9I4x",
            *(core.m, core.n, core.k, core.a.steps[-2], _pitch(core.out), _pitch(core.residual)),
            _BIAS_TYPES.index(core.bias.dtype) if core.bias else 0,
            ACTIVATIONS.index(core.activation),
            core.out.dtype is DType.FP32,
        )
        arrays = [core.a, *sections, core.bias, core.residual, core.out]
        launch = kernel_program(device, specialization(layout, core.a.dtype, tiling), grid, arrays, constants)
        return launch._replace(scratch_bytes=scratch_start)

    def explain(self, settings: Settings) -> str:
        tiling = _tiling(settings)
        fields = ", ".join(f"{field} {value}" for field, value in tiling._asdict().items() if field != "portable")
        return f"{'portable ' * tiling.portable}decode kernel, {fields}"
