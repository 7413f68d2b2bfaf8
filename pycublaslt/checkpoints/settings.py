"""A checkpoint's JSON files, read as people really save them."""

import json
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from ..errors import CheckpointError

_LARGEST_FILE = 64 << 20
_DEEPEST_NESTING = 64
_MOST_REPEATS, _MOST_SECONDS = 10_000, 1  # for a pattern of layers' names
_KINDS = {int: "an integer", float: "a fraction", bool: "true or false", str: "text", list: "a list", dict: "an object"}


def _nests_too_deep(document: Any) -> bool:
    level = [document]
    for _ in range(_DEEPEST_NESTING):
        inside = (value for each in level for value in (each.values() if isinstance(each, dict) else each))
        level = [value for value in inside if isinstance(value, dict | list)]
    return bool(level)


def read_json(path: Path) -> dict[str, Any]:
    try:
        if not path.is_file():
            raise CheckpointError(f"{path}: it is not a file, or is a link to a missing one")
        if path.stat().st_size > _LARGEST_FILE:
            raise CheckpointError(f"{path}: it is larger than {_LARGEST_FILE >> 20} MB, which no config is")
        content = path.read_bytes()
    except OSError as error:
        raise CheckpointError(f"{path}: it cannot be read ({error.strerror})") from None
    try:
        document = json.loads(content)
        too_deep = isinstance(document, dict) and _nests_too_deep(document)
    except RecursionError:
        too_deep = True
    except ValueError as error:
        raise CheckpointError(f"{path}: it is not valid JSON ({error})") from None
    if too_deep:
        raise CheckpointError(f"{path}: it is nested deeper than {_DEEPEST_NESTING} levels, which no config is")
    if not isinstance(document, dict):
        raise CheckpointError(f"{path}: it must hold a JSON object")
    return document


class Settings:
    """A JSON object from a config file. Keys and words are compared in lower case, and null counts as absent."""

    def __init__(self, path: Path, data: dict[str, Any], place: str = "") -> None:
        """Wraps parsed JSON. `place` starts each error message, where the path alone does not say enough."""
        self.path, self.data, self._place = path, data, place
        self._values: dict[str, list[Any]] = {}
        for key, value in data.items():
            self._values.setdefault(key.lower(), []).extend([] if value is None else [value])

    def refuse(self, cause: str) -> NoReturn:
        raise CheckpointError(f"{self.path}: {self._place}{cause}")

    def has(self, *names: str) -> bool:
        return any(self._values.get(name) for name in names)

    def get(self, kind: type, *names: str, default: Any = ...) -> Any:
        """Returns the value under any of these names for one setting. Without a default, it must be there."""
        found = [value for name in names for value in self._values.get(name, ())]
        if wrong := [value for value in found if type(value) is not kind]:
            self.refuse(f"{names[0]} is {repr(wrong[0])[:80]}; it must be {_KINDS[kind]}")
        found = [value.lower() for value in found] if kind is str else found
        if any(value != found[0] for value in found):
            self.refuse(f"{' and '.join(names)} has different values; keep one")
        if not found and default is ...:
            self.refuse(f"{names[0]} is missing")
        return found[0] if found else default

    def one_of(self, allowed: tuple[Any, ...], *names: str, default: Any = ...) -> Any:
        value = self.get(type(allowed[0]), *names, default=default)
        if value not in allowed:
            self.refuse(
                f"{names[0]} is {value!r}, which is not supported; it must be {' or '.join(map(repr, allowed))}"
            )
        return value

    def group_size(self, *names: str, default: Any = ...) -> int | None:
        """Reads a group size, and returns None for one scale per row."""
        size = self.get(int, *names, default=default)
        if size != -1 and size < 1:
            self.refuse(f"{names[0]} is {size}; it must be positive, or -1 for whole rows")
        return None if size == -1 else size

    def block(self, name: str) -> tuple[int, int]:
        texts = [value for value in self._values.get(name, ()) if isinstance(value, str)]
        if texts and (spelled := re.fullmatch(r"([1-9][0-9]{0,8})x([1-9][0-9]{0,8})", texts[0].lower())):
            return int(spelled[1]), int(spelled[2])
        sizes = self.get(list, name)
        if len(sizes) != 2 or not all(type(size) is int and size > 0 for size in sizes):
            self.refuse(f"{name} is {repr(sizes)[:80]}; it must be two positive integers")
        return sizes[0], sizes[1]

    def refuse_extras(self) -> None:
        """Raises for GPTQModel's settings that add parts to a layer of any format."""
        for name in ("adapter", "rotation"):
            if self.has(name):
                self.refuse(f"{name} is set, so the layers need more than their weights, which is not supported")

    def overridden(self, other: "Settings") -> "Settings":
        kept = {key: value for key, value in self.data.items() if not other.has(key.lower())}
        return Settings(self.path, kept | {key: value for key, value in other.data.items() if value is not None})

    def section(self, *names: str) -> "Settings":
        """Returns a nested object, which is empty if it is absent."""
        return Settings(self.path, self.get(dict, *names, default={}))

    def sections(self) -> dict[str, "Settings"]:
        """Returns the members of an object whose keys are names, which keep their case."""
        for key, value in self.data.items():
            if not isinstance(value, dict | None):
                self.refuse(f"{key!r} is {repr(value)[:80]}; it must be an object")
        return {key: Settings(self.path, value or {}) for key, value in self.data.items()}

    def matcher(self, pattern: str, anywhere: bool = False) -> Callable[[str], bool]:
        """Whether a name starts with a regular expression, or has it `anywhere`."""
        import regex  # unlike `re`, it can be stopped

        def refuse(cause: str) -> NoReturn:
            self.refuse(f"the pattern {pattern[:80]!r} {cause}")

        if math.prod(int(count[:9]) + 1 for count in re.findall(r"[{,]\s*(\d+)", pattern)) > _MOST_REPEATS:
            refuse("repeats too much")  # the library would write each repetition out
        try:
            compiled = regex.compile(pattern)
        except Exception as error:  # its failures have no common class
            refuse(f"is not a regular expression ({error})")

        def matches(name: str) -> bool:
            try:
                return bool((compiled.search if anywhere else compiled.match)(name, timeout=_MOST_SECONDS))
            except (TimeoutError, MemoryError):
                refuse(f"takes too long to match {name[:80]!r}")

        return matches
