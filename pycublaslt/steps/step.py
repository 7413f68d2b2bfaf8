"""What the small kernels share: how they are described, and how they see a matrix."""

from collections.abc import Iterable, Mapping
from typing import Protocol

from ..runtime.devices import Device
from ..runtime.programs import Program
from ..views import View, alignment_of, ceil_div

RUN = 8  # as in runs.cuh


class Step(Protocol):
    """One small kernel's work, as plain data. `str` describes it."""

    @property
    def views(self) -> Mapping[str, View]: ...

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
    """The fewest threads, as a power of two up to a warp, whose runs span a row."""
    return min(5, max(0, ceil_div(columns, RUN) - 1).bit_length())


def type_settings(roles: Iterable[str], views: Mapping[str, View]) -> dict[str, str]:
    return {f"{role}_t": views[role].dtype.kernel_name if role in views else "Absent" for role in roles}


def matrix_constants(views: Iterable[View | None]) -> list[int]:
    """The struct `Matrix` of runs.cuh for each view, which has at most one batch axis."""
    constants: list[int] = []
    for view in views:
        constants += [*(0, *view.steps)[-3:], is_vectorizable(view), *view.shape[-2:]] if view else [0] * 6
    return constants
