"""The cheapest way from torch tensors to their call: one guard, in place of reading each tensor's facts."""

import math
import sys
from collections.abc import Sequence
from typing import Any

from ..runtime.streams import StreamLike
from ..views import FULL_ALIGNMENT
from . import torch_state
from .call import Call
from .operands import Reading

_MOST_ALTERNATIVES = 4


class Shortcut:
    """A call, for aligned tensors that are like those that it was made with. `roles` are theirs, in order."""

    __slots__ = ("_address_of", "_dispatch_modes", "_function_modes", "call", "guard", "note", "roles")

    def __init__(self, call: Call, roles: Sequence[str], tensors: Sequence[Any], note: Any) -> None:
        private = torch_state.private()
        self.call, self.roles, self.guard = call.guarded(), roles, private.guard_for(tensors)
        self.note = note  # whatever else its owner must compare
        self._address_of = sys.modules["torch"].Tensor.data_ptr
        self._dispatch_modes, self._function_modes = private.dispatch_mode_count, private.function_mode_count

    def pointers(self, tensors: Sequence[Any]) -> dict[str, int] | None:
        """Returns the tensors' addresses by role, or None if this shortcut does not fit the tensors."""
        if self._dispatch_modes() or (self._function_modes() and torch_state.private().is_watched()):
            return None
        if self.guard(*tensors):
            addresses = [*map(self._address_of, tensors)]
            if math.gcd(FULL_ALIGNMENT, *addresses) == FULL_ALIGNMENT and all(addresses):
                return dict(zip(self.roles, addresses))
        return None

    def ran_on(self, a: Any, b: Any, out: Any, stream: StreamLike, alpha: float, beta: float) -> bool:
        """Runs a plain GEMM's call if the shortcut fits its three tensors.

        It asks what `pointers` asks, but builds no sequences, which would take as long as the questions.
        """
        if self._dispatch_modes() or (self._function_modes() and torch_state.private().is_watched()):
            return False
        if not self.guard(a, b, out) or self.note():
            return False
        at_a, at_b, at_out = self._address_of(a), self._address_of(b), self._address_of(out)
        if (at_a | at_b | at_out) % FULL_ALIGNMENT or not (at_a and at_b and at_out):
            return False
        self.call.run({"a": a, "b": b, "out": out}, {"a": at_a, "b": at_b, "out": at_out}, stream, alpha, beta)
        return True


def with_shortcut(
    known: tuple[Shortcut, ...], call: Call, reading: Reading, tensors: Sequence[Any], note: Any = None
) -> tuple[Shortcut, ...]:
    """Returns the known shortcuts, with a new one for these tensors if they allow it. The oldest may be dropped."""
    _, pointers, signature = reading
    if torch_state.private().is_watched() or any(tensor.is_neg() for tensor in tensors):
        return known
    roles = [role for role, *_ in signature]
    if not all(pointers[role] and pointers[role] % FULL_ALIGNMENT == 0 for role in roles):
        return known
    return Shortcut(call, roles, tensors, note), *known[: _MOST_ALTERNATIVES - 1]
