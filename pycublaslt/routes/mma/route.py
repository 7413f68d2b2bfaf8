"""The backend of the `mma.sync` prefill kernel: many rows, on GPUs without wgmma."""

from ...dtypes import DType
from ...errors import UnsupportedError
from ...formats import AnyFormat, DenseFormat
from ...lowering.needs import Needs
from ...problem.problem import Problem
from ...problem.rows import row_class
from ...runtime.compiler import Specialization
from ...runtime.devices import Device
from ...runtime.kernel_arguments import Arguments, divisor_members, divisor_values, of_type
from ...runtime.launch import Grid, KernelLaunch, kernel_launches
from ...runtime.programs import BumpAllocator, Program
from ...steps.activations import ACTIVATIONS
from ...views import View, ceil_div
from ..base import Settings
from ..epilogue import (
    EPILOGUE_POINTERS,
    EPILOGUE_STEPS,
    Epilogue,
    can_be_staged,
    can_fuse,
    epilogue_activation,
    epilogue_pointers,
    epilogue_steps,
    has_further_results,
)
from ..many_rows import FEWEST_ROWS, PrefillRoute
from ..own_kernels import activation_type, format_of, weight_pointers
from ..prefill.tilings import Arithmetic, why_scales_do_not_fit
from ..stream_k import PARTIAL_POINTERS, SHARING, partial_sums
from .tilings import Tile, Tiling, microseconds, ranking

_BAND_ROWS = 1024
# Up to 32 rows the decode kernel is faster, unless a weight of 4 bits has this many elements for each SM.
_MOST_DECODE_ROWS, _MOST_DECODE_ELEMENTS = 32, 300_000
# Dequantizing for cuBLASLt moves this many bytes for each element, beside its code, and takes two launches. cuBLASLt is
# taken to reach this share of the tensor cores' peak.
_DEQUANTIZED_BYTES, _LAUNCHES_MICROSECONDS, _LIBRARY_SHARE = 4, 8, 0.85
ARGUMENTS = Arguments(
    ("x", "codes", "scales", "zeros", "factors", *PARTIAL_POINTERS, *EPILOGUE_POINTERS),
    of_type("u32", "m", "n", "k", "x_row_bytes", "weight_row_bytes", "full_band_tiles")
    | divisor_members("band_tiles", "band_height", "last_band_height")
    | SHARING
    | EPILOGUE_STEPS,
)


def specialization(
    weight_format: AnyFormat,
    activations: DType,
    tile: Tile,
    device: Device,
    epilogue: Epilogue,
    activation: str | None,
    staged: bool,
) -> Specialization:
    return Specialization.of(
        "mma_prefill",
        ARGUMENTS,
        **tile.kernel_settings(weight_format, device),
        **epilogue.settings(),
        row_step=tile.tile_m,
        k_first=isinstance(weight_format, DenseFormat) and weight_format.k_first,
        fp16=activations is DType.FP16,
        activation=ACTIVATIONS.index(activation),
        staged=staged,
        scattered=False,
    )


def _bands(core: Problem, tile: Tile) -> dict[str, int]:
    """Returns the arguments by which the kernel numbers its tiles."""
    height, column_tiles = ceil_div(_BAND_ROWS, tile.tile_m), ceil_div(core.n, tile.columns)
    full_bands, last_height = divmod(ceil_div(core.m, tile.tile_m), height)
    return {
        "full_band_tiles": full_bands * height * column_tiles,
        **divisor_values("band_tiles", height * column_tiles),
        **divisor_values("band_height", height),
        **divisor_values("last_band_height", last_height or height),
    }


def _dequantizing_pays(problem: Problem) -> bool:
    """Whether cuBLASLt's lead at these rows repays making a dense copy of the weight."""
    device, weight_format, rows = problem.device, format_of(problem), row_class(problem.m)
    seconds_each = 2 * rows / (_LIBRARY_SHARE * device.flops(device.architecture.gemm_rate))
    seconds_each += (_DEQUANTIZED_BYTES + weight_format.bits / 8) / device.bandwidth
    own = microseconds(ranking(rows, weight_format, device, True)[0], rows, weight_format, device)
    return _LAUNCHES_MICROSECONDS + 1e6 * problem.n * problem.k * seconds_each < own


class MmaPrefill(PrefillRoute[Tiling]):
    name = "mma prefill"
    accepts = (
        f"{FEWEST_ROWS} rows or more of FP16 or BF16 with a quantized weight, and batch-invariant GEMMs, on GPUs "
        "without wgmma; fuses bias, activation or its derivative, and a gate or a residual"
    )
    uses_wgmma = False
    tiling_type, fields = Tiling, Tiling._fields

    def declines(self, problem: Problem) -> str | None:
        if reason := super().declines(problem):
            return reason
        if activation_type(problem).is_fp8:
            return "it takes 16-bit activations only"
        if not problem.is_quantized:
            return None if problem.batch_invariant else "it takes a dense weight only for batch invariance"
        return why_scales_do_not_fit(Arithmetic(format_of(problem), activation_type(problem)), problem.precision)

    def reservation(self, problem: Problem) -> str | None:
        if reason := super().reservation(problem):
            return reason
        is_large = problem.n * problem.k > _MOST_DECODE_ELEMENTS * problem.device.multiprocessors
        if problem.m <= _MOST_DECODE_ROWS and not (is_large and format_of(problem).bits == 4):
            return f"the decode kernel is faster up to {_MOST_DECODE_ROWS} rows"
        return "at this many rows, dequantizing for cuBLASLt is faster" if _dequantizing_pays(problem) else None

    def needs(self, problem: Problem) -> Needs:
        return super().needs(problem)._replace(turns_weight=True)

    def can_fuse(self, core: Problem) -> bool:
        return can_fuse(core) and not has_further_results(core)

    def ranking(self, core: Problem) -> list[Tiling]:
        return ranking(row_class(core.m), format_of(core), core.device, not core.batch_invariant)

    def microseconds(self, core: Problem, tiling: Tiling) -> float | None:
        fits = tiling.fits(format_of(core), core.device, not core.batch_invariant)
        return microseconds(tiling, row_class(core.m), format_of(core), core.device) if fits else None

    def build(self, core: Problem, settings: Settings, scratch_start: int) -> Program:
        tiling, weight_format, device = self.tiling_of(settings), format_of(core), core.device
        if not self.can_fuse(core) or not tiling.fits(weight_format, device, not core.batch_invariant):
            raise UnsupportedError(
                "the mma.sync prefill kernel's settings do not fit these stages, this weight or this GPU"
            )
        tile, sharing, scratch = (
            tiling.tile,
            tiling.sharing(core.m, weight_format, device),
            BumpAllocator(scratch_start),
        )
        pointers = (
            weight_pointers(core, "codes", "scales", "zeros", "factors") | {"x": core.a} | epilogue_pointers(core)
        )
        if tiling.split > 1:  # Fewer rows of the same class may have more sharers, and must need no more workspace.
            pointers |= partial_sums(scratch, tiling.room(device), tile.warps, tile.tile_m * tile.columns)
        constants = {"m": core.m, "n": core.n, "k": core.k, "x_row_bytes": core.a.steps[-2]}
        constants["weight_row_bytes"] = max(core.b.steps[-2:]) if isinstance(core.b, View) else 0
        constants |= _bands(core, tile) | sharing.constants() | epilogue_steps(core)
        epilogue, activation = Epilogue.of(core), epilogue_activation(core)
        kernel = specialization(weight_format, core.a.dtype, tile, device, epilogue, activation, can_be_staged(core))
        grid = Grid(sharing.blocks(tiling.room(device)), 32 * tile.warps, 1, tile.launch_bytes(weight_format, device))
        return KernelLaunch(kernel, grid, pointers, constants).program(scratch.size)

    def with_rows(self, core: Problem, settings: Settings, program: Program, rows: int) -> Program:
        if ceil_div(rows, settings["tile_m"]) != ceil_div(core.m, settings["tile_m"]):
            return super().with_rows(core, settings, program, rows)
        (launch,) = kernel_launches(program)
        return launch._replace(constants={**launch.constants, "m": rows}).program(program.scratch_bytes)

    def explain(self, settings: Settings) -> str:
        return f"mma.sync prefill kernel, {self.tiling_of(settings).tile}, split {settings['split']}"
