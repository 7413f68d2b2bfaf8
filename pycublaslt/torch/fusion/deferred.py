"""Results that wait, so that their user can take the work into its own kernel. Any other use computes them."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map

from . import operations
from .operations import Recipe

ADDITIONS = (torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__)


def computed(item: Any) -> Any:
    return item.value() if isinstance(item, Deferred) else item


def is_idle_dropout(func: Any, kwargs: Mapping[str, Any]) -> bool:
    return func is F.dropout and not kwargs.get("training", True)


def _on_value(name: str) -> Callable[..., Any]:
    def method(self: "Deferred", *args: Any) -> Any:
        return getattr(self.value(), name)(*map(computed, args))

    return method


class Deferred:
    """A fused call that has not run yet. `parameters` are its tensors but for `x` and the residual."""

    def __init__(self, recipe: Recipe, x: Tensor, parameters: dict[str, Tensor], features: int) -> None:
        self.recipe, self.x, self.parameters, self.features = recipe, x, parameters, features
        self._value: Tensor | None = None

    def is_pending(self) -> bool:
        """Once its value exists, that may have been written to."""
        return self._value is None

    def value(self) -> Tensor:
        if self._value is None:
            self._value = operations.run(self.recipe, {"x": self.x, **self.parameters})
        return self._value

    def __add__(self, other: Any) -> Tensor:
        other = computed(other)
        is_residual = type(other) is Tensor and (other.dtype, other.device) == (self.x.dtype, self.x.device)
        if is_residual and self.is_pending() and self.recipe.options and other.shape == self.shape:
            return operations.run(self.recipe, {"x": self.x, "residual": other, **self.parameters})
        return self.value() + other

    __radd__ = __add__
    __sub__, __rsub__, __neg__ = _on_value("__sub__"), _on_value("__rsub__"), _on_value("__neg__")
    __mul__, __rmul__, __truediv__ = _on_value("__mul__"), _on_value("__rmul__"), _on_value("__truediv__")
    __matmul__, __getitem__, __setitem__ = _on_value("__matmul__"), _on_value("__getitem__"), _on_value("__setitem__")

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.x.shape[:-1], self.features))

    @property
    def dtype(self) -> torch.dtype:
        return self.x.dtype

    @property
    def device(self) -> torch.device:
        return self.x.device

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.value(), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in ADDITIONS and len(args) == 2 and not kwargs:
            return args[1].__add__(args[0]) if isinstance(args[1], Deferred) else args[0].__add__(args[1])
        if is_idle_dropout(func, kwargs):
            return args[0]
        args, kwargs = tree_map(computed, (args, kwargs))
        return func(*args, **kwargs)
