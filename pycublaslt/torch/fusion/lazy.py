"""A result that waits, so that the call which uses it can take the work into its own kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import operators
from ..spec import FusedSpec


class LazyResult:
    """A fused call that has not run yet. `parameters` are its tensors except for `x` and the residual.

    It lives only in the variables of rewritten code, and only where the walk through that code has shown that every
    use goes through the `Run` or asks for its shape, and that nothing can write to `x` before it is read.
    """

    def __init__(self, recipe: FusedSpec, x: Tensor, parameters: dict[str, Tensor], features: int) -> None:
        self.recipe, self.x, self.parameters = recipe, x, parameters
        self.shape = x.shape[:-1] + (features,)  # noqa: RUF005
        self.dtype, self.device, self.ndim = x.dtype, x.device, x.ndim
        self.columns: dict[str, Tensor] = {}  # of a norm: the joined layers' results for it, by their paths
        self._value: Tensor | None = None

    def is_pending(self) -> bool:
        """Whether the result is still uncomputed. Once its value exists, the model's code may have written to it."""
        return self._value is None

    def is_pending_norm(self) -> bool:
        return self.is_pending() and self.recipe.normed and not self.recipe.options

    def value(self) -> Tensor:
        if self._value is None:
            self._value = self.plus(None)
        return self._value

    def takes_as_residual(self, other: Any) -> bool:
        is_alike = type(other) is Tensor and (other.shape, other.dtype, other.device) == (
            self.shape,
            self.dtype,
            self.device,
        )
        return is_alike and self.is_pending() and not self.is_pending_norm()

    def plus(self, residual: Tensor | None) -> Tensor:
        inputs = {"x": self.x} if residual is None else {"x": self.x, "residual": residual}
        return operators.fused(self.recipe, {**inputs, **self.parameters})

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim


class LazySum(LazyResult):
    """A waiting call of a function that takes a residual or None, and whose result is like `x`."""

    def __init__(self, function: Callable[[Tensor | None], Tensor], x: Tensor) -> None:
        super().__init__(FusedSpec(), x, {}, x.shape[-1])
        self._function = function

    def plus(self, residual: Tensor | None) -> Tensor:
        return self._function(residual)


def computed(item: Any) -> Any:
    return item.value() if isinstance(item, LazyResult) else item
