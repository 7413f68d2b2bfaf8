"""The prefill kernel's route: many rows, on Hopper."""

from ...dtypes import DType
from ...errors import UnsupportedError
from ...formats import CHUNK, STRIP
from ...lowering.needs import Needs
from ...problem.problem import Problem
from ...problem.rows import row_class
from ...runtime.compiler import Specialization
from ...runtime.kernel_arguments import Arguments, of_type
from ...runtime.launch import Grid, KernelLaunch, kernel_launches
from ...runtime.programs import BumpAllocator, Program
from ...runtime.tensor_maps import TensorMap
from ...steps.activations import ACTIVATIONS
from ...steps.gradient import Gradient
from ...views import FULL_ALIGNMENT, View, alignment_of, ceil_div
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
    is_gated,
    result_shaped,
)
from ..many_rows import FEWEST_ROWS, PrefillRoute
from ..own_kernels import activation_type, weight_pointers
from .tilings import Arithmetic, Tiling, arithmetic_of, schedule, schedules, why_scales_do_not_fit

_MOST_ROWS_OF_BARE_FP8 = 512
ARGUMENTS = Arguments(
    ("x_scales", "codes", "scales", "zeros", "factors", "units", "column_sums", *EPILOGUE_POINTERS),
    of_type("u32", "m", "n", "chunks")
    | of_type("u32", "row_tiles", "column_tiles", "fewest_strips", "wide_tiles", "padding")
    | EPILOGUE_STEPS,
    maps=("x", "x_tail", "codes", "side", "out", "second"),
)


def specialization(
    arithmetic: Arithmetic, tiling: Tiling, epilogue: Epilogue, activation: str | None, staged: bool
) -> Specialization:
    activations, weight_format = arithmetic.activations, arithmetic.weight_format
    return Specialization.of(
        "prefill",
        ARGUMENTS,
        **weight_format.kernel_settings(),
        **tiling._asdict(),
        **tiling.ring(arithmetic)._asdict(),
        **epilogue.settings(),
        k_first=arithmetic.k_first,
        fp16=activations is not DType.BF16,
        fp8=activations.is_fp8,
        promote=arithmetic.promote,
        activation=ACTIVATIONS.index(activation),
        staged=staged,
        stored_rows=tiling.stored_rows(arithmetic),
    )


def _beats_the_library(problem: Problem) -> bool:
    """Whether the kernel should beat cuBLASLt on a dense weight, because cuBLASLt would need another pass over the
    result.
    """
    side = problem.gate or problem.saved
    if side:
        return side.dtype is problem.out.dtype and side.dtype.bits == 16
    return problem.activation in ("silu", "gelu_erf", "relu2")


def _can_be_staged(view: View) -> bool:
    """Whether an array can be stored by TMA, which writes 16 bytes at a time."""
    return view.dtype.bits == 16 and alignment_of(view.alignment, view.steps[-2], 2 * view.shape[-1]) == FULL_ALIGNMENT


def _maps(core: Problem, arithmetic: Arithmetic, tiling: Tiling) -> dict[str, TensorMap]:
    maps = {"x": TensorMap.of(core.a, tiling.tile_m), "x_tail": TensorMap.of(core.a, (core.m - 1) % tiling.tile_m + 1)}
    if isinstance(core.b, View):
        maps["codes"] = TensorMap.of(core.b if arithmetic.k_first else core.b.T, STRIP, reads_ahead=True)
    elif arithmetic.bits == 8:
        codes = core.weight.format.code_rows(core.b.slot)
        maps["codes"] = TensorMap.of(codes, STRIP, tiling.ring(arithmetic).stage_k, reads_ahead=True)
    results = result_shaped(core)
    if all(map(_can_be_staged, results.values())):
        strip_bytes = STRIP if is_gated(core) else 2 * STRIP
        for name, view in results.items():
            rows = tiling.tile_m // tiling.split if name == "side" else tiling.stored_rows(arithmetic)
            maps[name] = TensorMap.of(view, rows, strip_bytes)
    return maps


class Prefill(PrefillRoute[Tiling]):
    name = "prefill"
    accepts = (
        f"{FEWEST_ROWS} rows or more of FP16, BF16 or, with a quantized weight, FP8, on compute capability 9.0; fuses "
        "bias, activation or its derivative, a saved pre-activation, and a gate or a residual"
    )
    uses_wgmma = True
    tiling_type, fields = Tiling, Tiling._fields

    def settings_of(self, tiling: Tiling) -> Settings:
        return {name: value for name, value in tiling._asdict().items() if (name, value) != ("teams", 1)}

    def tiling_of(self, settings: Settings) -> Tiling:
        return super().tiling_of({"teams": 1, **settings})

    def declines(self, problem: Problem) -> str | None:
        if reason := super().declines(problem):
            return reason
        return why_scales_do_not_fit(arithmetic_of(problem), problem.precision) if problem.is_quantized else None

    def reservation(self, problem: Problem) -> str | None:
        if not problem.is_quantized:
            return None if _beats_the_library(problem) else "cuBLASLt is as fast with a dense weight"
        bare = problem.stages == ("scale",) and _can_be_staged(problem.out)
        if (
            problem.has_fp8_activations
            and problem.weight.format.is_plain_fp8
            and bare
            and problem.m > _MOST_ROWS_OF_BARE_FP8
        ):
            return f"with no epilogue, cuBLASLt is faster above {_MOST_ROWS_OF_BARE_FP8} rows"
        return super().reservation(problem)

    def needs(self, problem: Problem) -> Needs:
        scale_kinds = ("vector",) if activation_type(problem).is_fp8 else ()
        return super().needs(problem)._replace(scale_kinds=scale_kinds, turns_weight=True)

    def can_fuse(self, core: Problem) -> bool:
        """Whether the epilogue can fuse the stages.

        Further results must be staged, which depends on the layout, so a batch-invariant GEMM leaves them to auxiliary
        kernels.
        """
        if not has_further_results(core):
            return can_fuse(core)
        is_backward = bool(core.activated or core.bias_grad)
        is_staged = all(map(_can_be_staged, result_shaped(core).values()))
        return (
            can_fuse(core) and is_staged and not (core.gate or core.batch_invariant) and is_backward == bool(core.saved)
        )

    def ranking(self, core: Problem) -> list[Tiling]:
        return [each.tiling for each in schedules(arithmetic_of(core), row_class(core.m), core.device)]

    def microseconds(self, core: Problem, tiling: Tiling) -> float | None:
        arithmetic = arithmetic_of(core)
        return (
            schedule(tiling, arithmetic, row_class(core.m), core.device).microseconds
            if tiling.fits(arithmetic)
            else None
        )

    def build(self, core: Problem, settings: Settings, scratch_start: int) -> Program:
        tiling, arithmetic = self.tiling_of(settings), arithmetic_of(core)
        if not self.can_fuse(core) or not tiling.fits(arithmetic):
            raise UnsupportedError("the prefill kernel's settings do not fit these stages or this weight")
        tiles, maps = schedule(tiling, arithmetic, core.m, core.device), _maps(core, arithmetic, tiling)
        pointers = weight_pointers(core, "codes", "scales", "zeros", "factors", "units")
        pointers |= {"x_scales": core.a_scale, **epilogue_pointers(core)}
        fewest_strips, wide_tiles = divmod(ceil_div(core.n, STRIP), tiles.column_tiles)
        constants = {
            "m": core.m,
            "n": core.n,
            "chunks": ceil_div(arithmetic.weight_format.k, CHUNK),
            **epilogue_steps(core),
            "row_tiles": tiles.row_tiles,
            "column_tiles": tiles.column_tiles,
            "fewest_strips": fewest_strips,
            "wide_tiles": wide_tiles,
            "padding": 0,
        }
        # A block takes a whole SM's shared memory, or dependent launch would place two on one.
        grid = Grid(tiles.blocks, 128 * (tiling.teams * tiling.warpgroups + 1), tiling.split, core.device.shared_bytes)
        kernel = specialization(arithmetic, tiling, Epilogue.of(core), epilogue_activation(core), "out" in maps)
        if not core.bias_grad:
            return KernelLaunch(kernel, grid, pointers, constants, maps).program(scratch_start)
        scratch = BumpAllocator(scratch_start)
        pointers["column_sums"] = sums = scratch.take(DType.FP32, (tiles.row_tiles * tiling.split, core.n))
        views = {"source": sums, "bias_grad": core.bias_grad.flattened(1)}
        total = Gradient(views, accumulate=core.adds_to_bias_grad, scratch_start=scratch.size).program(core.device)
        return Program.chain([KernelLaunch(kernel, grid, pointers, constants, maps).program(scratch.size), total])

    def with_rows(self, core: Problem, settings: Settings, program: Program, rows: int) -> Program:
        (launch,), tile_m = kernel_launches(program), settings["tile_m"]
        if ceil_div(rows, tile_m) != launch.constants["row_tiles"]:
            return super().with_rows(core, settings, program, rows)
        maps = {name: each if name == "codes" else each.with_rows(rows) for name, each in launch.maps.items()}
        maps["x_tail"] = launch.maps["x_tail"].with_rows(rows, box_rows=(rows - 1) % tile_m + 1)
        return KernelLaunch(
            launch.kernel, launch.grid, launch.pointers, {**launch.constants, "m": rows}, maps
        ).program()

    def explain(self, settings: Settings) -> str:
        text = "prefill kernel, tile {tile_m} rows x {warpgroups} strips, split {split}".format_map(settings)
        return f"{text}, ping-pong" if self.tiling_of(settings).teams > 1 else text
