"""The attributes, globals and functions that some code was seen to read, and the check that they are unchanged."""

import functools
from collections.abc import Mapping
from types import MethodType
from typing import Any

_BY_VALUE = (bool, int, float, str, tuple)


class _Missing:
    """Stands for an attribute or an item that does not exist."""


def _differs(found: Any, value: Any) -> bool:
    if type(value) in _BY_VALUE:
        return type(found) is not type(value) or found != value
    if isinstance(value, functools.partial) and isinstance(found, functools.partial):  # torch's compiler needs this
        return found.func is not value.func or (found.args, found.keywords) != (value.args, value.keywords)
    return (found.__func__ if isinstance(found, MethodType) else found) is not value


class Reads:
    """Records what interpreted code has read, as an owner, a key and the value found. A method's value is its function.

    A module is named by its path, so that the reads also serve a replica of the module.
    """

    def __init__(self) -> None:
        self.of_modules: list[tuple[str, str, Any]] = []
        self.of_objects: list[tuple[Any, str, Any]] = []
        self.of_dicts: list[tuple[dict[Any, Any], Any, Any]] = []
        self.of_modes: list[tuple[None, str, bool]] = []  # not empty if a module's `training` was taken to be false

    def add(self, table: list[Any], owner: Any, key: Any, value: Any = _Missing) -> None:
        """Adds a read to one of the lists, unless it is there already."""
        if not any(
            key == known and (owner is other or (table is self.of_modules and owner == other))
            for other, known, _ in table
        ):
            table.append((owner, key, value))

    def assume_evaluation(self) -> None:
        self.add(self.of_modes, None, "training", False)

    def update(self, other: "Reads") -> None:
        for name, table in vars(other).items():
            for read in table:
                self.add(getattr(self, name), *read)

    def first_change(self, modules: Mapping[str, Any]) -> str | None:
        """Returns the name of something that no longer has the value that was read, or None."""
        for path, name, value in self.of_modules:
            found = getattr(modules.get(path), name, _Missing)
            if found is not value and _differs(found, value):
                return f"{path}.{name}" if path else name
        for owner, name, value in self.of_objects:
            found = getattr(owner, name, _Missing)
            if found is not value and _differs(found, value):
                return name
        for table, key, value in self.of_dicts:
            found = table.get(key, _Missing)
            if found is not value and _differs(found, value):
                return str(key)
        return None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Reads":
        """Refers to the copies of whatever has been copied with the modules, and to the same functions and globals."""
        twin = Reads()
        for name, table in vars(self).items():
            setattr(twin, name, [tuple(memo.get(id(part), part) for part in read) for read in table])
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickles as None, since another process must establish the structure for itself."""
        return {}.get, (None,)
