"""The launch that the grouped kernels have in common. grouped/groups.cuh explains it."""

from collections.abc import Mapping

from ...dtypes import WIDE_FLOATS
from ...errors import UnsupportedError
from ...formats import WeightView
from ...lowering.prologue import usable
from ...policies import SIZE_LIMIT
from ...problem.problem import Operands, Problem
from ...runtime.compiler import Specialization
from ...runtime.kernel_arguments import Arguments, of_type
from ...runtime.launch import Grid, KernelLaunch
from ...runtime.programs import BumpAllocator, Program
from ...steps.gate import gating_settings
from ...steps.step import RUN, arguments_with_matrices, base_pointers, is_bytewise, values_of_matrices
from ...views import View, round_up
from ..epilogue import (
    EPILOGUE_POINTERS,
    EPILOGUE_STEPS,
    Epilogue,
    epilogue_activation,
    epilogue_pointers,
    epilogue_steps,
    epilogue_views,
)
from ..own_kernels import why_table_is_left

_INPUT_ROLES = ("offsets", "sources", "ids", "shares", "a_scale")
_SECTIONS = tuple(f"sections + {index}" for index in range(5))
_ROLES = ("x", "weight", "up_weight", *_INPUT_ROLES, "places", *_SECTIONS)
_INTEGERS = ("m", "n", "k", "groups", "weight_step", "row_tiles", "column_tiles", "shares_type")
_MATRICES = arguments_with_matrices(_ROLES)
ARGUMENTS = Arguments(
    (*_MATRICES.pointers, *EPILOGUE_POINTERS), of_type("i64", *_INTEGERS) | EPILOGUE_STEPS | _MATRICES.constants
)
WITH_MAPS = Arguments(ARGUMENTS.pointers, ARGUMENTS.constants, maps=("weight", "up_weight"))
_GATHER_THREADS = 256  # as in gather_rows.cu
_MOST_BLOCKS = (1 << 31) - 1


def _inputs(problem: Problem) -> dict[str, View]:
    return {"x": problem.a} | {role: view for role, view in problem.operands.items() if role in _INPUT_ROLES}


def has_unaligned_elements(problem: Problem) -> bool:
    return is_bytewise([*_inputs(problem).values(), *epilogue_views(problem).values()])


def most_row_tiles(problem: Problem, tile_rows: int) -> int:
    """Returns the most row tiles that any offsets can need.

    Each group, and the rows past the last, may end in a partial one.
    """
    return min(problem.m, (problem.m + (problem.groups + 1) * (tile_rows - 1)) // tile_rows)


def _weight_pointers(problem: Problem, column_section: str) -> dict[str, View]:
    if not isinstance(weight := problem.b, WeightView):
        up = problem.operands.get("up_b")
        return {"weight": weight.T} | ({"up_weight": up.T} if up else {})
    names = dict(zip(("weight", *_SECTIONS), ("codes", "scales", "zeros", "factors", "units", column_section)))
    sections = {role: weight.section(name) for role, name in names.items()}
    return {role: view.broadcast_to((1, view.size)) for role, view in sections.items() if view}


def launch_of(
    name: str,
    problem: Problem,
    tiles: tuple[int, int],
    threads: int,
    settings: Mapping[str, int | str],
    shared_bytes: int = 0,
    column_section: str = "order",
    arguments: Arguments = ARGUMENTS,
) -> KernelLaunch:
    """Returns a grouped kernel's launch.

    `tiles` counts the tiles along M and N, and `settings` are the kernel's own.
    """
    if (blocks := tiles[0] * tiles[1]) > _MOST_BLOCKS:
        raise UnsupportedError("it would have more blocks than a grid holds")
    views, b = _inputs(problem) | _weight_pointers(problem, column_section), problem.b
    epilogue = Epilogue.of(problem)
    kernel = Specialization.of(
        name,
        arguments,
        **epilogue._replace(bytewise=epilogue.bytewise or is_bytewise(views.values())).settings(),
        **gating_settings(epilogue_activation(problem), problem.clamps),
        two_weights="up_b" in problem.operands,
        final_offsets=problem.final_offsets,
        **settings,
    )
    constants = {"m": problem.m, "n": problem.n, "k": problem.k, "row_tiles": tiles[0], "column_tiles": tiles[1]}
    constants |= {"weight_step": b.stack_step if isinstance(b, WeightView) else b.steps[0], "groups": problem.groups}
    constants["shares_type"] = WIDE_FLOATS.index(views["shares"].dtype) if "shares" in views else 0
    grid = Grid(blocks, threads, shared_bytes=shared_bytes)
    constants |= values_of_matrices(_ROLES, views) | epilogue_steps(problem)
    return KernelLaunch(kernel, grid, {**base_pointers(views), **epilogue_pointers(problem)}, constants)


def is_in_place(matrices: View) -> bool:
    """Whether the tensor cores' kernels can copy their rows."""
    rows, columns = matrices.shape[-2:]
    return columns % RUN == 0 and usable(matrices, (rows, columns), matrices.dtype, aligned=True)


def why_not_tensor_cores(problem: Problem, takes_fp8: bool = False) -> str | None:
    """Returns why a grouped tensor-core kernel cannot run the problem, or None."""
    if problem.device.is_host:
        return "the arrays are on the CPU"
    if not problem.device.architecture.has_mma:
        return "it needs compute capability 8.0"
    if problem.has_fp8_activations and not takes_fp8:
        return "it takes no FP8 activations"
    if problem.a.dtype.bits != 16 and not problem.has_fp8_activations:
        return "the activations are wider than 16 bits"
    if not problem.flops or max(problem.n, problem.k) >= SIZE_LIMIT:
        return "the product is empty, or the weights are too large"
    if problem.is_quantized:
        return why_table_is_left(problem)
    return None if problem.b.dtype is problem.a.dtype else "the weights are not of a's type"


def with_rows_ready(
    problem: Problem, scratch_start: int, reordered: bool, scaled: bool = False
) -> tuple[Program, Problem]:
    """Returns any copy of `a` that the tensor-core kernels need, and the problem that remains. gather_rows.cu has the
    flags.
    """
    if is_in_place(problem.a) and not (reordered or scaled):
        return Program(scratch_bytes=scratch_start), problem
    scratch = BumpAllocator(scratch_start)
    rows = scratch.take(problem.a.dtype, (problem.m, round_up(problem.k, RUN)))
    indices = Operands({role: view for role, view in problem.operands.items() if role in ("offsets", "sources")})
    copying = problem.only(())._replace(out=rows, operands=indices)
    own = {"reordered": reordered, "scaled": scaled}
    copy = launch_of("gather_rows", copying, (problem.m, 1), _GATHER_THREADS, own)
    operands = Operands({role: view for role, view in problem.operands.items() if role != "sources"})
    return copy.program(scratch.size), problem._replace(a=rows, k=rows.shape[1], operands=operands)
