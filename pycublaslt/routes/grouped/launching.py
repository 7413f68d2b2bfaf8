"""The launch that the grouped kernels have in common. grouped/groups.cuh explains it."""

from collections.abc import Mapping

from ...dtypes import DType
from ...errors import UnsupportedError
from ...formats import WeightView
from ...problem.problem import Problem
from ...runtime.compiler import Specialization
from ...runtime.launch import Grid, KernelLaunch
from ...steps.gate import gating_settings
from ...steps.step import arguments_with_matrices, base_pointers, is_bytewise, type_settings, values_of_matrices
from ...views import View
from ..own_kernels import epilogue_activation, is_gated

_EPILOGUE_ROLES = ("bias", "up_bias", "gate", "preactivation", "out")
_SECTIONS = tuple(f"sections + {index}" for index in range(4))
_ROLES = ("x", "weight", "offsets", "sources", *_EPILOGUE_ROLES, *_SECTIONS)
ARGUMENTS = arguments_with_matrices(_ROLES, "m", "n", "k", "weight_step", "row_tiles", "column_tiles")
_MOST_BLOCKS = (1 << 31) - 1


def arrays_of(problem: Problem) -> dict[str, View]:
    """All but the weight, by the kernels' names."""
    operands = {"bias" if role == "gate_bias" else role: view for role, view in problem.operands.items()}
    return {"x": problem.a, "out": problem.out, **operands}


def most_row_tiles(problem: Problem, tile_rows: int) -> int:
    """Whatever the offsets. Each group, and what lies past the last, may end in a partial one."""
    return min(problem.m, (problem.m + (problem.groups + 1) * (tile_rows - 1)) // tile_rows)


def _weight_pointers(problem: Problem, column_section: str) -> dict[str, View]:
    if not isinstance(weight := problem.b, WeightView):
        return {"weight": weight.T}
    names = dict(zip(("weight", *_SECTIONS), ("codes", "scales", "zeros", "factors", column_section)))
    sections = {role: weight.section(name) for role, name in names.items()}
    return {role: view.broadcast_to((1, view.size)) for role, view in sections.items() if view}


def launch_of(
    name: str,
    problem: Problem,
    arrays: Mapping[str, View],
    tiles: tuple[int, int],
    threads: int,
    settings: Mapping[str, int | str],
    shared_bytes: int = 0,
    column_section: str = "order",
) -> KernelLaunch:
    """`tiles` are along the rows and along the columns, and `settings` the kernel's own."""
    if (blocks := tiles[0] * tiles[1]) > _MOST_BLOCKS:
        raise UnsupportedError("it would have more blocks than a grid holds")
    views, b = {**arrays, **_weight_pointers(problem, column_section)}, problem.b
    kernel = Specialization.of(
        name,
        ARGUMENTS,
        **type_settings(_EPILOGUE_ROLES, views),
        **gating_settings(epilogue_activation(problem), problem.clamps),
        real="double" if problem.sum_type is DType.FP64 else "float",
        paired=is_gated(problem),
        bytewise=is_bytewise(views.values()),
        **settings,
    )
    constants = {"m": problem.m, "n": problem.n, "k": problem.k, "row_tiles": tiles[0], "column_tiles": tiles[1]}
    constants |= {"weight_step": b.stack_step if isinstance(b, WeightView) else b.steps[0]}
    grid = Grid(blocks, threads, shared_bytes=shared_bytes)
    return KernelLaunch(kernel, grid, base_pointers(views), constants | values_of_matrices(_ROLES, views))
