"""A result that waits, so that the call which uses it can take the work into its own kernel."""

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

    def value(self) -> Tensor:
        if self._value is None:
            self._value = operators.fused(self.recipe, {"x": self.x, **self.parameters})
        return self._value

    def takes_as_residual(self, other: Any) -> bool:
        is_alike = type(other) is Tensor and (other.shape, other.dtype, other.device) == (
            self.shape,
            self.dtype,
            self.device,
        )
        return is_alike and self.is_pending() and bool(self.recipe.options)

    def plus(self, residual: Tensor) -> Tensor:
        return operators.fused(self.recipe, {"x": self.x, "residual": residual, **self.parameters})

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim


def computed(item: Any) -> Any:
    return item.value() if isinstance(item, LazyResult) else item
