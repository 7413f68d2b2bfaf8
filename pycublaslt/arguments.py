"""Checks of single arguments, whose errors name the argument and the remedy."""

import numbers
from typing import Any

from .dtypes import WIDE_FLOATS, DType
from .errors import ArgumentError, ArgumentTypeError
from .views import View


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ArgumentTypeError(f"{name}: got {value!r}; pass True or False")
    return value


def count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ArgumentTypeError(f"{name}: got {value!r}; pass an integer")
    if not 0 <= int(value) < 1 << 63:
        raise ArgumentError(f"{name}: got {value}; it must be from 0 to 2**63 - 1")
    return int(value)


def check_type(name: str, found: DType, allowed: tuple[DType, ...] = WIDE_FLOATS) -> None:
    if found not in allowed:
        raise ArgumentTypeError(f"{name} is {found}; it must be {' or '.join(map(str, allowed))}")


def broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    return len(shape) <= len(to) and all(size in (1, wanted) for size, wanted in zip(shape[::-1], to[::-1]))


def broadcast(view: View, shape: tuple[int, ...], whose: str) -> View:
    if not broadcasts(view.shape, shape):
        raise ArgumentError(f"{view.slot} has shape {view.shape}, which does not broadcast to {whose}, {shape}")
    return view.broadcast_to(shape)


def check_distinct_elements(view: View) -> None:
    reach = view.dtype.itemsize
    for stride, size in sorted((abs(stride), size) for stride, size in zip(view.strides, view.shape) if size > 1):
        if stride < reach and view.size:
            raise ArgumentError(
                f"{view.slot}: with shape {view.shape} and strides {view.strides}, its elements may share memory; "
                "pass an array that is not broadcast"
            )
        reach += stride * (size - 1)
