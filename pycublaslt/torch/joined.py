"""Layers whose quantized weights `fuse` has joined. Each holds the one joint weight, and knows its part of it."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..quant.weight import QuantizedWeight
from ..steps.gate import PAIRED_RUN
from ..steps.host import Values
from . import operators


class Part(NamedTuple):
    """The rows of a joint weight that are one layer's."""

    sizes: tuple[int, ...]  # of all its layers, in order
    position: int
    paired: bool  # the upper and lower half of the rows are stored in alternate runs, as a gated layer's

    def rows(self) -> Values:
        stored = np.arange(sum(self.sizes))
        in_order = stored.reshape(-1, 2, PAIRED_RUN).swapaxes(0, 1).ravel() if self.paired else stored
        return in_order[sum(self.sizes[: self.position]) :][: self.sizes[self.position]]

    def split(self, joint: Tensor) -> Sequence[Tensor]:
        """Returns every layer's columns of a GEMM with the joint weight."""
        if not self.paired:
            return joint.split(list(self.sizes), -1)
        halves = joint.unflatten(-1, (-1, 2, PAIRED_RUN)).transpose(-2, -3)
        return [half.flatten(-2) for half in halves.unbind(-3)] if len(self.sizes) > 1 else [halves.flatten(-3)]

    def copied_from(self, joint: QuantizedWeight) -> QuantizedWeight:
        (codes, parameters), rows = joint._on_host(), self.rows()
        return joint._like(joint.policy, codes[rows], parameters.with_records(lambda records: records[rows]))

    def replaced_in(self, joint: QuantizedWeight, weight: QuantizedWeight) -> QuantizedWeight | None:
        """Returns a copy of the joint weight with this part's new values, or None if it cannot hold them."""
        if joint._shared_traits() != weight._shared_traits():
            return None

        def patched(whole: Values, part: Values) -> Values:
            whole = whole.copy()
            whole[self.rows()] = part
            return whole

        (codes, old), (new_codes, new) = joint._on_host(), weight._on_host()
        parameters = old._replace(scales=patched(old.scales, new.scales))
        if old.zero_points is not None and new.zero_points is not None:
            parameters = parameters._replace(zero_points=patched(old.zero_points, new.zero_points))
        return joint._like(joint.policy, patched(codes, new_codes), parameters)


# By what a GEMM depends on: its x, which keeps that id from being reused, and a part that is yet to be asked for.
_waiting: ContextVar[dict[tuple[object, ...], tuple[Tensor, Tensor]] | None] = ContextVar("waiting", default=None)


@contextlib.contextmanager
def sharing_products() -> Iterator[None]:
    """Makes concatenated layers that are called on the same tensor compute their shared GEMM only once."""
    token = _waiting.set({})
    try:
        yield
    finally:
        _waiting.reset(token)


def _columns(x: Tensor, packed: Tensor, options: str, part: Part, out_dtype: torch.dtype | None) -> Tensor:
    waiting = None if torch.compiler.is_compiling() else _waiting.get()
    if waiting is None or not isinstance(x, Tensor) or x.is_inference():  # which has no version to tell of a write
        return part.split(operators.linear(x, packed, None, options, out_dtype))[part.position]
    modes = torch.is_grad_enabled(), torch.is_autocast_enabled(x.device.type)
    key = id(x), x._version, id(packed), options, out_dtype, modes
    if (*key, part.position) not in waiting:
        parts = part.split(operators.linear(x, packed, None, options, out_dtype))
        waiting.update({(*key, position): (x, columns) for position, columns in enumerate(parts)})
    return waiting.pop((*key, part.position))[1]


def linear(
    x: Tensor, packed: Tensor, bias: Tensor | None, options: str, part: Part, out_dtype: torch.dtype | None = None
) -> Tensor:
    """Runs one of the concatenated layers alone. Its result has its own memory, as any layer's has."""
    y = _columns(x, packed, options, part, out_dtype)
    return y.clone(memory_format=torch.contiguous_format) if bias is None else (y + bias).to(y.dtype)
