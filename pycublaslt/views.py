"""Strided arrays without addresses."""

import math
import types
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .dtypes import DType

FULL_ALIGNMENT = 16  # bytes: no kernel, pycublaslt's or cuBLASLt's, asks more of an operand


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def alignment_of(*offsets: int) -> int:
    """Returns the largest power of two, up to full alignment, that divides all the offsets."""
    return math.gcd(FULL_ALIGNMENT, *offsets)


def item_slot(slot: str, index: int) -> str:
    """Returns the slot of one array in a list."""
    return f"{slot}[{index}]"


def dense_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    strides = []
    for size in reversed(shape):
        strides.append(itemsize)
        itemsize *= max(size, 1)
    return tuple(reversed(strides))


class View(NamedTuple):
    """An array at `offset` bytes from whatever pointer a call supplies for `slot`. Strides are in bytes."""

    slot: str
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    base_alignment: int = FULL_ALIGNMENT
    offset: int = 0
    conjugated: bool = False  # its values are the complex conjugates of what the memory holds

    @classmethod
    def dense(cls, slot: str, dtype: DType, shape: tuple[int, ...]) -> "View":
        return cls(slot, dtype, shape, dense_strides(shape, dtype.itemsize))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def alignment(self) -> int:
        """The alignment of the first element."""
        return alignment_of(self.base_alignment, self.offset)

    @property
    def steps(self) -> tuple[int, ...]:
        """The strides, with 0 for an axis of length 1, whose stride means nothing."""
        return tuple(stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides))

    @property
    def extent(self) -> tuple[int, int]:
        """The first byte and one past the last, from the slot's pointer."""
        if not self.size:
            return self.offset, self.offset
        reach = [(size - 1) * stride for size, stride in zip(self.shape, self.strides)]
        low, high = sum(r for r in reach if r < 0), sum(r for r in reach if r > 0)
        return self.offset + low, self.offset + high + self.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        return not self.size or self.steps == View.dense(self.slot, self.dtype, self.shape).steps

    @property
    def T(self) -> "View":
        """The view with its last two axes swapped."""
        shape, strides = self.shape, self.strides
        return self._replace(shape=(*shape[:-2], shape[-1], shape[-2]), strides=(*strides[:-2], *strides[:-3:-1]))

    def broadcast_to(self, shape: tuple[int, ...]) -> "View":
        return self._replace(shape=shape, strides=(0,) * (len(shape) - len(self.shape)) + self.steps)

    def narrow(self, axis: int, start: int, length: int) -> "View":
        """Returns at most `length` positions of an axis, from `start`."""
        shape = list(self.shape)
        shape[axis] = min(length, shape[axis] - start)
        return self._replace(shape=tuple(shape), offset=self.offset + start * self.strides[axis])

    def merge_axes(self, start: int, stop: int) -> "View | None":
        """Merges axes `start` to `stop - 1` into one. Returns None if no single stride walks them."""
        size, stride = 1, 0
        for length, step in zip(reversed(self.shape[start:stop]), reversed(self.strides[start:stop])):
            if length != 1 and size == 1:
                stride = step
            elif length != 1 and step != size * stride and self.size:
                return None
            size *= length
        return self._replace(
            shape=(*self.shape[:start], size, *self.shape[stop:]),
            strides=(*self.strides[:start], stride, *self.strides[stop:]),
        )

    def merge_leading(self, keep: int) -> "View | None":
        """Merges all axes except the last `keep` into one. Returns None if no single stride walks them."""
        return self.merge_axes(0, len(self.shape) - keep)

    def flattened(self, keep: int) -> "View":
        """Merges the leading axes like `merge_leading`, in a view that is known to allow it."""
        flat = self.merge_leading(keep)
        assert flat is not None
        return flat

    def split_rows(self, sizes: tuple[int, ...]) -> "View":
        """Returns a matrix with its rows spread over axes of these sizes."""
        return self._replace(
            shape=(*sizes, self.shape[1]), strides=(*dense_strides(sizes, self.strides[0]), self.strides[1])
        )

    def at(self, pointer: int) -> NDArray[Any]:
        """Returns the NumPy array that this is when its slot has the given address, but never conjugated.

        No memory is read.
        """
        if not self.size:
            return np.empty(self.shape, self.dtype.numpy)
        interface = {
            "version": 3,
            "data": (pointer + self.offset, False),
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"|V{self.dtype.itemsize}",
        }
        return np.asarray(types.SimpleNamespace(__array_interface__=interface)).view(self.dtype.numpy)
