"""Refuses outputs that share memory with each other, with an input, or with themselves."""

import math
from collections.abc import Collection, Mapping

import numpy as np

from ..errors import ArgumentError
from ..views import View

_MOST_WORK = 100_000  # for NumPy's exact solver; beyond it, arrays count as overlapping
_MOST_PAIRED_WRITES = 16  # with more, sorting the arrays by address is quicker than trying every pair


def _check_pair(written: View, other: View, distance: int, may_coincide: bool) -> None:
    """Tests exactly whether two arrays overlap, once their extents meet.

    `distance` is from the other's address to the written one's.
    """
    alike = (written.dtype, written.shape, written.steps) == (other.dtype, other.shape, other.steps)
    if may_coincide and alike and distance == 0:
        return
    origin = 1 << 50
    try:
        shared = np.shares_memory(written.at(origin + distance), other.at(origin), max_work=_MOST_WORK)  # type: ignore[arg-type,unused-ignore]
    except np.exceptions.TooHardError:
        shared = True
    if shared:
        remedy = "pass the very same array or a separate one" if may_coincide else "pass a separate array"
        raise ArgumentError(f"{written.slot} overlaps {other.slot} in memory; {remedy}")


class Overlaps:
    """Checks the addresses of one signature's arrays. `in_place` lists the (written, read) roles that may coincide.

    `suspects` has rows (low, high, written, other). No check is needed unless, in one of them,
    `low < written's address - other's address < high`.
    """

    def __init__(
        self, views: Mapping[str, View], writes: Collection[str], in_place: Collection[tuple[str, str]]
    ) -> None:
        self._views, self._in_place = views, in_place
        self._extents = {role: view.extent for role, view in views.items() if view.size}
        self._writes = self._extents.keys() & writes
        self._sorts = len(self._writes) > _MOST_PAIRED_WRITES
        self.suspects: list[tuple[float, float, str, str]] = []
        if self._sorts:
            self.suspects.append((-math.inf, math.inf, min(self._writes), min(self._writes)))
            return
        for role in sorted(self._writes):
            start, end = self._extents[role]
            for other, (other_start, other_end) in self._extents.items():
                if other not in self._writes or other > role:
                    self.suspects.append((other_start - end, other_end - start, role, other))

    def with_views(self, views: Mapping[str, View]) -> "Overlaps":
        return Overlaps({**self._views, **views}, self._writes, self._in_place)

    def check(self, pointers: Mapping[str, int]) -> None:
        if self._sorts:
            meeting = self._meeting_in_order(pointers)
        else:
            meeting = [(a, b) for low, high, a, b in self.suspects if low < pointers[a] - pointers[b] < high]
        for written, other in meeting:
            distance = pointers[written] - pointers[other]
            _check_pair(self._views[written], self._views[other], distance, (written, other) in self._in_place)

    def _meeting_in_order(self, pointers: Mapping[str, int]) -> list[tuple[str, str]]:
        """Returns the (written, other) pairs whose extents meet, by one sweep through memory."""
        spans = [(pointers[role] + start, pointers[role] + end, role) for role, (start, end) in self._extents.items()]
        meeting: list[tuple[str, str]] = []
        reaching: list[tuple[int, str]] = []
        for start, end, role in sorted(spans):
            reaching = [(other_end, other) for other_end, other in reaching if other_end > start]
            for _, other in reaching:
                if other in self._writes:
                    meeting.append((other, role))
                elif role in self._writes:
                    meeting.append((role, other))
            reaching.append((end, role))
        return meeting
