"""Refuses outputs that share memory with each other, with an input, or with themselves."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from ..errors import ArgumentError
from .views import View

_MOST_WORK = 100_000  # for NumPy's exact solver; beyond it, arrays count as overlapping


def check_distinct_elements(view: View) -> None:
    reach = view.dtype.itemsize
    for stride, size in sorted((abs(stride), size) for stride, size in zip(view.strides, view.shape) if size > 1):
        if stride < reach and view.size:
            raise ArgumentError(
                f"{view.slot}: with shape {view.shape} and strides {view.strides}, its elements may share memory; "
                "pass an array that is not broadcast"
            )
        reach += stride * (size - 1)


class Hazard(NamedTuple):
    """Two arrays whose extents meet if `low < written's address - other's address < high`."""

    low: int
    high: int
    written_role: str
    other_role: str
    written: View
    other: View
    may_coincide: bool

    def check(self, distance: int) -> None:
        """The exact test, for extents that meet."""
        written, other = self.written, self.other
        alike = (written.dtype, written.shape, written.steps) == (other.dtype, other.shape, other.steps)
        if self.may_coincide and alike and distance == 0:
            return
        origin = 1 << 50
        try:
            shared = np.shares_memory(written.at(origin + distance), other.at(origin), max_work=_MOST_WORK)  # type: ignore[arg-type,unused-ignore]
        except np.exceptions.TooHardError:
            shared = True
        if shared:
            remedy = "pass the very same array or a separate one" if self.may_coincide else "pass a separate array"
            raise ArgumentError(f"{written.slot} overlaps {other.slot} in memory; {remedy}")


def hazards(views: Mapping[str, View], writes: Collection[str], in_place: Collection[tuple[str, str]]) -> list[Hazard]:
    """`in_place` lists the (written, read) roles that may be one and the same array."""
    found = []
    for role in writes:
        for other_role, other in views.items():
            counted = other_role in writes and other_role <= role
            if not counted and views[role].size and other.size:
                (start, end), (other_start, other_end) = views[role].extent, other.extent
                allowed = (role, other_role) in in_place
                found.append(
                    Hazard(other_start - end, other_end - start, role, other_role, views[role], other, allowed)
                )
    return found
