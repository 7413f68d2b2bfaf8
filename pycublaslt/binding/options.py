"""The library's process-wide queries and settings."""

import ctypes

from .attributes import integer, member
from .enums import LibraryProperty
from .library import call, function


def get_property(which: LibraryProperty) -> int:
    value = ctypes.c_int()
    call("GetProperty", member("which", which, LibraryProperty), ctypes.byref(value))
    return value.value


def heuristics_cache_capacity() -> int:
    capacity = ctypes.c_size_t()
    call("HeuristicsCacheGetCapacity", ctypes.byref(capacity))
    return capacity.value


def set_heuristics_cache_capacity(capacity: int) -> None:
    """Sets the number of entries in cuBLASLt's own cache of heuristic results, which it may round up. 0 turns
    it off.
    """
    call("HeuristicsCacheSetCapacity", integer("capacity", capacity, ctypes.c_size_t))


def disable_cpu_instructions(mask: int) -> int:
    """Keeps the library's host code from some instruction sets: 1 is AVX-512. Returns the mask that was set before.

    The header declares it, but the wheels for x86-64 do not export it. With those, set the environment variable
    CUBLASLT_DISABLE_CPU_INSTRUCTIONS_MASK.
    """
    return function("DisableCpuInstructionsSetMask")(integer("mask", mask, ctypes.c_uint))
