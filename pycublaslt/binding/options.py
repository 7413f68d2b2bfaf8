"""The library's process-wide queries and settings."""

import ctypes

from .attributes import integer, member
from .enums import LibraryProperty
from .library import call


def get_property(which: LibraryProperty) -> int:
    value = ctypes.c_int()
    call("GetProperty", member("which", which, LibraryProperty), ctypes.byref(value))
    return value.value


def heuristics_cache_capacity() -> int:
    capacity = ctypes.c_size_t()
    call("HeuristicsCacheGetCapacity", ctypes.byref(capacity))
    return capacity.value


def set_heuristics_cache_capacity(capacity: int) -> None:
    """The entries in cuBLASLt's own cache of heuristic results, which it may round up; 0 turns it off."""
    call("HeuristicsCacheSetCapacity", integer("capacity", capacity, ctypes.c_size_t))
