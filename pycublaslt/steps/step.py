"""What the small kernels share: how they are described, and how they see a matrix."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

from ..runtime.devices import Device
from ..runtime.kernel_arguments import Arguments, of_type
from ..runtime.programs import Program
from ..views import View, alignment_of, ceil_div

RUN = 8  # as in vector.cuh


class Step(Protocol):
    """The work of one auxiliary kernel, as plain data. `str` describes it."""

    @property
    def views(self) -> Mapping[str, View]:
        """The arrays that it reads and writes, by its kernel's names for them."""

    def program(self, device: Device) -> Program: ...


def program_of(steps: Iterable[Step], device: Device) -> Program:
    return Program.chain(step.program(device) for step in steps)


def is_vectorizable(view: View) -> bool:
    """Whether the kernels can move whole runs of its rows at once."""
    size = view.dtype.itemsize
    aligned = alignment_of(view.alignment, *view.steps[:-1]) >= alignment_of(RUN * size)
    return aligned and view.strides[-1] == size


def is_vectorized(view: View) -> bool:
    """Whether its rows consist of such runs alone."""
    return is_vectorizable(view) and view.shape[-1] % RUN == 0


def is_bytewise(views: Iterable[View]) -> bool:
    return any(alignment_of(view.alignment, *view.steps) < view.dtype.itemsize for view in views)


def runs_down(view: View) -> bool:
    """Whether its elements lie closer along a column than along a row."""
    row, column = map(abs, view.steps[-2:])
    return 0 < row < column


def lane_bits_for(columns: int) -> int:
    """Returns the fewest threads, as a power of two up to a warp, whose runs span a row."""
    return min(5, max(0, ceil_div(columns, RUN) - 1).bit_length())


def type_settings(roles: Iterable[str], views: Mapping[str, View]) -> dict[str, str]:
    return {f"{role}_t": views[role].dtype.kernel_name if role in views else "Absent" for role in roles}


def member(array: str, role: str) -> str:
    """Returns a role's element of one of the arrays in a kernel's struct, such as "base[SOURCE]"."""
    return f"{array}[{role.upper()}]"


def base_pointers(views: Mapping[str, View]) -> dict[str, View]:
    return {member("base", role): view for role, view in views.items()}


def matrix_members(name: str) -> dict[str, str]:
    """Returns the declaration of a `Matrix` of runs.cuh."""
    fields = "batch", "row", "column", "vectorizable", "rows", "columns"
    return of_type("i64", *(f"{name}.{field}" for field in fields))


def matrix_values(name: str, view: View | None) -> dict[str, int]:
    """Returns the kernel arguments that describe a view with at most one batch axis."""
    if view is None:
        return dict.fromkeys(matrix_members(name), 0)
    batch, row, column = (0, *view.steps)[-3:]
    return dict(zip(matrix_members(name), (batch, row, column, is_vectorizable(view), *view.shape[-2:])))


def arguments_with_matrices(roles: Sequence[str], *integers: str) -> Arguments:
    """Declares the arguments of a kernel that takes `base[ROLES]`, some 64-bit integers, and `matrix[ROLES]`."""
    constants = of_type("i64", *integers)
    for role in roles:
        constants |= matrix_members(member("matrix", role))
    return Arguments([member("base", role) for role in roles], constants)


def values_of_matrices(roles: Iterable[str], views: Mapping[str, View]) -> dict[str, int]:
    values: dict[str, int] = {}
    for role in roles:
        values |= matrix_values(member("matrix", role), views.get(role))
    return values
