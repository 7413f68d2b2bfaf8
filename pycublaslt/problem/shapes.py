"""From the shapes that the caller gives, by NumPy's rules, to matrices that all have the same batch axes."""

from typing import NamedTuple

import numpy as np

from ..arguments import broadcast, broadcasts
from ..dtypes import MICRO_BLOCKS
from ..errors import ArgumentError
from ..formats import AnyView
from ..views import View, ceil_div
from .declarations import Form, Role
from .problem import SCALE_BLOCK
from .table import ROLES


class Shapes(NamedTuple):
    """The sizes that a and b state. Every other operand is checked against them."""

    batch: tuple[int, ...]
    sizes: dict[str, int]  # by the letters of a role's axes
    a_is_vector: bool  # the caller's shapes then lack the rows
    b_is_vector: bool  # and here the columns
    allows_block_scales: bool

    @classmethod
    def of(cls, a: View, b: AnyView, columns_per_result: int) -> "Shapes":
        for view in (a, b):
            if not view.shape:
                raise ArgumentError(f"{view.slot} is a scalar; a product needs at least one axis, and alpha scales it")
        m, k = (1, *a.shape)[-2:]
        depth, n = (*b.shape, 1) if len(b.shape) == 1 else b.shape[-2:]
        both = f"a has shape {a.shape} and b has {b.shape}"
        if k != depth:
            hint = "; for a weight stored as [N, K], pass b.T" if k == n else ""
            raise ArgumentError(f"{both}: a's {k} columns need as many rows in b{hint}")
        if n % columns_per_result:
            raise ArgumentError(f"b has {n} columns; each result takes {columns_per_result}, so pass a multiple")
        try:
            batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) if len(b.shape) > 2 else a.shape[:-2]
        except ValueError:
            raise ArgumentError(f"{both}: their batch axes do not broadcast") from None
        sizes = {"m": m, "n": n, "k": k, "o": n // columns_per_result, "-": 1}
        return cls(batch, sizes, len(a.shape) == 1, len(b.shape) == 1, a.dtype.is_fp8)

    def for_caller(self, columns_axis: str) -> tuple[int, ...]:
        """Returns the shape of the GEMM's output ("n") or of the result ("o")."""
        rows = () if self.a_is_vector else (self.sizes["m"],)
        columns = () if self.b_is_vector else (self.sizes[columns_axis],)
        return (*self.batch, *rows, *columns)

    def as_matrices(self, role: Role, view: View) -> View:
        """Checks an operand's shape, and gives it the batch axes and its role's two."""
        shape = (*self.batch, self.sizes[role.axes[0]], self.sizes[role.axes[1]])
        if role.name == "b" and self.b_is_vector:
            view = view.broadcast_to((1, *view.shape)).T
        if role.name in ("a", "b"):
            return view.broadcast_to(shape)
        if role.form is Form.MATRIX:
            return self._with_both_axes(broadcast(view, self.for_caller(role.axes[1]), "the result's"))
        if role.form is Form.SCALES:
            return self._scales(role, view)
        if role.form is Form.VECTOR:
            has_batch = role.name == "bias" and view.shape[-2:] == (1, shape[-1]) and broadcasts(view.shape, shape)
            if view.shape != shape[-1:] and not has_batch:
                each = f", or {(*self.batch, 1, shape[-1])} for each GEMM" if role.name == "bias" and self.batch else ""
                raise ArgumentError(
                    f"{role.name} has shape {view.shape}; it needs one value for each column, {shape[-1:]}{each}"
                )
            return view.broadcast_to(shape)
        if view.size != 1 or (role.written and view.alignment < view.dtype.itemsize):
            raise ArgumentError(f"{role.name} has shape {view.shape}; it must be one aligned {view.dtype} value")
        return view._replace(shape=(), strides=()).broadcast_to(shape)

    def _with_both_axes(self, view: View) -> View:
        shape, strides = view.shape, view.strides
        if self.b_is_vector:
            shape, strides = (*shape, 1), (*strides, 0)
        if self.a_is_vector:
            shape, strides = (*shape[:-1], 1, shape[-1]), (*strides[:-1], 0, strides[-1])
        return view._replace(shape=shape, strides=strides)

    def _scales(self, role: Role, view: View) -> View:
        is_micro = view.dtype in MICRO_BLOCKS
        m, n, blocks = (
            self.sizes["m"],
            self.sizes["n"],
            ceil_div(self.sizes["k"], MICRO_BLOCKS.get(view.dtype, SCALE_BLOCK)),
        )
        if role.axes[0] == "m":
            allowed = [(m, 1), (m, blocks)]
        else:
            allowed = [(1, n), (blocks, n), (blocks, ceil_div(n, SCALE_BLOCK))]
        allowed = allowed[1:2] if is_micro else allowed if self.allows_block_scales else allowed[:1]
        if view.size == 1 and not is_micro:
            return view._replace(shape=(), strides=()).broadcast_to((*self.batch, *allowed[0]))
        if view.shape[-2:] not in allowed or not broadcasts(view.shape[:-2], self.batch):
            listed = " or ".join(map(str, dict.fromkeys(allowed)))
            raise ArgumentError(
                f"{view.slot} has shape {view.shape}; it must be {'' if is_micro else 'one value, or '}{listed}"
            )
        return view.broadcast_to((*self.batch, *view.shape[-2:]))


def with_fewest_batch_axes(views: dict[str, View]) -> dict[str, View]:
    """Merges batch axes with each other, and into the rows where one b serves them all."""
    for axis in reversed(range(len(views["out"].shape) - 2)):
        into_rows = axis == len(views["out"].shape) - 3
        merged = {}
        for role, view in views.items():
            if into_rows and ROLES[role].axes[0] != "m":
                shape, strides = view.shape, view.strides
                rest = view._replace(shape=(*shape[:axis], *shape[-2:]), strides=(*strides[:axis], *strides[-2:]))
                joined = None if view.steps[axis] else rest
            elif into_rows and ROLES[role].form is Form.VECTOR and view.steps[axis]:
                joined = None  # a bias is the same for all rows
            else:
                joined = view.merge_axes(axis, axis + 2)
            if joined is None:
                break
            merged[role] = joined
        else:
            views = merged
    return views
