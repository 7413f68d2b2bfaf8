"""What the walk through a block's code knows of the values in its variables."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

# All that an expression may evaluate to: sites, views, sums and tuples as below, modules as `Place`s, the three
# markers, and for any other value an object that stands for it alone.
Values: TypeAlias = frozenset[object]

OMITTED: Values = frozenset({"an argument that the caller left out"})
FALSE: Values = frozenset({"a flag that is false while a block runs fused"})
EVALUATING: Values = frozenset({"a module's `training`, which the walk may take to be false"})


def unknown() -> Values:
    return frozenset({object()})


class Use(enum.Enum):
    """Says what happens to a result, other than being passed to a norm, a layer or an MLP."""

    ADDITION = enum.auto()
    RESHAPE = enum.auto()
    REARRANGEMENT = enum.auto()  # a transpose or a split, after which no code can count on contiguous memory
    OTHER = enum.auto()


@dataclass(eq=False)
class Site:
    """A place in the code that calls the norm, the layer or the MLP with this path. It also stands for the result."""

    path: str
    inputs: Values
    follows: frozenset["Site"]  # the sites that have surely run, with nothing since that could write to a tensor
    uses: list["Use | Site"] = field(default_factory=list)
    # The uses that may come after a write to the site's input: as the result's first use, and after another one.
    late_first_uses: list["Use | Site"] = field(default_factory=list)
    late_uses: list["Use | Site"] = field(default_factory=list)
    uses_of_views: list["Use | Site"] = field(default_factory=list)


class Reshaped(NamedTuple):
    site: Site


class Sum:
    """The result of one addition."""


class Items(NamedTuple):
    """A tuple."""

    items: tuple[Values, ...]


@dataclass
class ModuleCall:
    """A call of the module with this path, whose forward pass has been rewritten as the function with this index."""

    path: str
    function: int
    sites: range  # the indices of those inside it
    returns: Values
    drops_second_result: bool = False  # it returns a pair, whose second item no code reads


@dataclass
class State:
    """Holds what is known at one point of the code, whichever branches have led there."""

    variables: dict[str, Values]
    fresh: frozenset[Site] = frozenset()  # they have surely run, with nothing since that could write to a tensor
    stale: frozenset[Site] = frozenset()  # they may have run before such a write
    used: frozenset[Site] = frozenset()  # their results have surely been used

    def copy(self) -> "State":
        return State(dict(self.variables), self.fresh, self.stale, self.used)

    @staticmethod
    def merged(states: Iterable["State"]) -> "State":
        first, *others = states
        merged = first.copy()
        for state in others:
            merged.fresh, merged.used = merged.fresh & state.fresh, merged.used & state.used
            merged.stale |= state.stale
            for name, values in state.variables.items():
                merged.variables[name] = merged.variables.get(name, frozenset()) | values
        return merged

    def use(self, values: Values, use: Use | Site) -> None:
        for value in values:
            if isinstance(value, Items):
                for item in value.items:
                    self.use(item, Use.OTHER)
            elif isinstance(value, Reshaped):
                value.site.uses_of_views.append(use)
            elif isinstance(value, Site):
                value.uses.append(use)
                if value in self.stale:
                    (value.late_uses if value in self.used else value.late_first_uses).append(use)
                if len(values) == 1:
                    self.used |= {value}

    def item(self, values: Values, index: int, length: int | None = None) -> Values:
        """Returns one item of what may be a tuple, of which the code may have said that it has `length` items."""
        found: Values = frozenset()
        for value in values:
            if isinstance(value, Items) and 0 <= index < len(value.items) and length in (None, len(value.items)):
                found |= value.items[index]
            else:
                self.use(frozenset({value}) | unknown(), Use.OTHER)
                found |= unknown()
        return found
