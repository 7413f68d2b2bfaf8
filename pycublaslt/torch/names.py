"""The dotted names of a model's modules."""

import collections
import re
from collections.abc import Mapping

_MOST_LISTED = 8


def inside(parent: str, name: str) -> str:
    return f"{parent}.{name}" if parent else name


def without_numbers(name: str) -> str:
    """Replaces the block numbers in a layer's name with "*", which gives a pattern for `skip`."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def by_cause(causes: Mapping[str, str]) -> str:
    """Formats names for a warning, grouped by their causes."""
    names = collections.defaultdict(list)
    for name, cause in causes.items():
        names[cause].append(name or "the model itself")
    for cause, listed in names.items():
        if len(listed) > _MOST_LISTED:
            names[cause] = list(dict.fromkeys(map(without_numbers, listed)))
    return "; ".join(f"{', '.join(listed)} ({cause})" for cause, listed in names.items())
