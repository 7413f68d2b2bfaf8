"""Operands that are lists of matrices. Each matrix is an array of the call, and a list is one view of the problem."""

from collections.abc import Mapping
from typing import NamedTuple

from ..calls.operands import Array, Operand
from ..errors import ArgumentError, ArgumentTypeError
from ..problem.table import IN_PLACE, MAY_BE_OUT, WRITTEN
from ..runtime.devices import Device
from ..runtime.programs import Program
from ..steps.lists import copy_program, stack_for
from ..views import FULL_ALIGNMENT, View, alignment_of, item_slot, round_up

LISTS = (list, tuple)
_MAY_BE_LISTS = ("a", "b", "out", *MAY_BE_OUT)


def spread(arrays: Mapping[str, Array | None]) -> dict[str, Array | None]:
    """Gives each array of a list a role of its own."""
    found: dict[str, Array | None] = {}
    for role, given in arrays.items():
        if not (isinstance(given, LISTS) and role in _MAY_BE_LISTS):
            found[role] = given
        elif not given or any(each is None for each in given):
            raise ArgumentError(f"{role} is an empty list, or holds None; pass one array for each GEMM")
        else:
            found |= {item_slot(role, index): each for index, each in enumerate(given)}
    return found


def _view_of(role: str, items: list[Operand]) -> View:
    first = items[0].array
    for view in (item.array for item in items):
        if len(view.shape) != 2:
            raise ArgumentError(f"{view.slot} has shape {view.shape}; the arrays of a list must be matrices")
        for name, trait in (
            ("dtype", "dtype"),
            ("shape", "shape"),
            ("strides", "steps"),
            ("conjugation", "conjugated"),
        ):
            if getattr(view, trait) != getattr(first, trait) and (view.size or trait != "steps"):
                raise (ArgumentTypeError if name == "dtype" else ArgumentError)(
                    f"{view.slot} has {name} {getattr(view, trait)}, but {first.slot} has {getattr(first, trait)}; "
                    "the arrays of a list must be alike"
                )
    low, high = first.extent
    return first._replace(
        slot=role,
        shape=(len(items), *first.shape),
        strides=(round_up(high - low, FULL_ALIGNMENT), *first.strides),  # as the tuner lays its own out
        base_alignment=alignment_of(*(item.array.alignment for item in items)),
    )


class Lists(NamedTuple):
    """The views that stand for a call's lists, by role."""

    views: dict[str, View]

    @classmethod
    def among(cls, operands: Mapping[str, Operand]) -> "Lists":
        items: dict[str, list[Operand]] = {}
        for name, operand in operands.items():
            if "[" in name:
                items.setdefault(name.partition("[")[0], []).append(operand)
        if len(set(map(len, items.values()))) > 1:
            lengths = " and ".join(f"{len(each)} in {role}" for role, each in items.items())
            raise ArgumentError(f"the lists have different lengths, {lengths}; pass one array for each GEMM")
        return cls({role: _view_of(role, each) for role, each in items.items()})

    def _slots(self, role: str) -> list[str]:
        return [item_slot(role, index) for index in range(self.views[role].shape[0])] if role in self.views else [role]

    @property
    def written(self) -> list[str]:
        return [slot for role in WRITTEN for slot in self._slots(role)]

    @property
    def in_place(self) -> set[tuple[str, str]]:
        """The pairs of a written and a read array that may be the very same."""
        alike = [roles for roles in IN_PLACE if len({role in self.views for role in roles}) == 1]
        return {pair for roles in alike for pair in zip(*map(self._slots, roles))}

    @property
    def stacks(self) -> dict[str, View]:
        """Dense arrays in place of the lists, for a problem that no backend takes as it is."""
        return {role: stack_for(view) for role, view in self.views.items()}

    def around(self, program: Program, device: Device) -> Program:
        """Returns a program for the lists, from one for their `stacks`, which it keeps in the workspace."""
        copies = {role: copy_program(view, role == "out", device) for role, view in self.views.items()}
        last = copies.pop("out", Program())
        return Program.chain([*copies.values(), program, last]).with_temporaries(self.stacks.values())


NO_LISTS = Lists({})
