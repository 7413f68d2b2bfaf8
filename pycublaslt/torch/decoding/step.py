"""The state that a decoder's layers share during one forward pass over a static KV cache."""

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor


class DecodeStep:
    """One forward pass for one new token of each sequence. `position` is that token's index in `cache`, on the device.

    The cache must have the method `layer_at` of the plug-in's `StepCache`.
    """

    def __init__(self, cache: Any, position: Tensor) -> None:
        self.cache, self.position = cache, position
        self._derived: dict[tuple[int, str], tuple[Tensor, Tensor]] = {}  # holding a mask keeps its id unique
        self._counters: dict[int, Tensor] = {}

    def first_visible(self, mask: Tensor) -> tuple[Tensor, bool]:
        """Returns the index of the first visible key in each row of a mask, and whether it was computed just now."""
        if is_new := (key := (id(mask), "first")) not in self._derived:
            visible = mask if mask.dtype is torch.bool else mask > torch.finfo(mask.dtype).min
            self._derived[key] = mask, visible.view(torch.uint8).argmax(-1).flatten()
        return self._derived[key][1], is_new

    def additive(self, mask: Tensor, dtype: torch.dtype) -> Tensor:
        """Converts a boolean mask into the numbers that attention adds, once, where torch would in every layer."""
        if (key := (id(mask), str(dtype))) not in self._derived:
            self._derived[key] = mask, torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -torch.inf)
        return self._derived[key][1]

    def counters(self, count: int) -> Tensor:
        """Returns zeros, which each kernel that counts with them leaves as zeros."""
        if count not in self._counters:
            self._counters[count] = torch.zeros(count, dtype=torch.int32, device=self.position.device)
        return self._counters[count]


current_step: ContextVar[DecodeStep | None] = ContextVar("current_step", default=None)


def running_step() -> DecodeStep | None:
    """Returns the current step, unless `torch.compile` is tracing, which cannot follow pycublaslt's launches."""
    return None if torch.compiler.is_compiling() else current_step.get()
