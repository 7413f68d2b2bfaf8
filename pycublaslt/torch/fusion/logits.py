"""Logits that are computed when they are first read."""

from typing import Any

import torch
from torch import Tensor

from ...calls.torch_private import wrapper_tensor
from ...errors import UnsupportedError
from ...views import dense_strides
from .. import operators
from ..dense_view import CopiedValues
from ..loss import Head, refuse_second_derivative
from ..running import spread

aten = torch.ops.aten
Steps = tuple[tuple[Any, tuple[Any, ...], dict[str, Any]], ...]  # operators, with their arguments after the first
# FSDP and DeepSpeed hook all of a model's outputs, only to hear that the backward pass begins. The loss tells them.
_WRAPPING_PACKAGES = ("torch.", "deepspeed.")


class LazyLogits(CopiedValues):
    """A head's result, after the casts, factors and soft cap that models apply to it. Any other use computes it."""

    _head: Head
    _steps: Steps
    _computed: list[Tensor]  # empty until they are computed, and shared with its aliases
    _is_alias = False
    is_bypassed = False  # a loss has been computed from the head's operands, so its gradient skips this tensor

    @classmethod
    def _of(cls, head: Head, steps: Steps, shape: tuple[int, ...], dtype: torch.dtype) -> "LazyLogits":
        logits = wrapper_tensor(cls, shape, dense_strides(shape, 1), dtype, head.x.device)
        logits._head, logits._steps, logits._computed = head, steps, []
        return logits

    @staticmethod
    def of_head(head: Head, classes: int) -> Tensor:
        return _Deferred.apply(head.x, head.weight, head.bias, (head, classes))

    def form(self) -> tuple[Head, float, float] | None:
        """Returns the head with the scale and the cap of `LossOptions`, if the logits still follow from those."""
        factors = [1.0]  # before and after each tanh
        for func, arguments, _ in self._steps:
            if func is aten.tanh.default:
                factors.append(1.0)
            elif arguments:
                factors[-1] *= arguments[0] if func is aten.mul.Tensor else 1 / arguments[0]
        if self._computed or self._is_alias or not self.requires_grad or len(factors) > 2 or min(factors) <= 0:
            return None
        return (self._head, factors[0], 0.0) if len(factors) == 1 else (self._head, factors[0] * factors[1], factors[1])

    def _dense(self) -> Tensor:
        if not self._computed:
            with torch.inference_mode(False), torch.no_grad(), torch.autocast(self.device.type, enabled=False):
                values = operators.linear(*self._head.values, self._head.options)
                for func, arguments, keywords in self._steps:
                    values = func(values, *arguments, **keywords)
            self._computed.append(values)
        return self._computed[0]

    def _write(self, values: Tensor) -> None:
        """Does nothing, since the values that were written are the ones that it keeps."""

    def _writer(self, values: Tensor) -> None:
        return None

    def _shortcut(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._computed or args[0] is not self:
            return NotImplemented
        if func is aten.detach.default:
            twin = self._of(self._head, self._steps, tuple(self.shape), self.dtype)
            twin._computed, twin._is_alias = self._computed, True
            return twin
        is_widening = func is aten._to_copy.default and kwargs == {"dtype": torch.float32}
        is_factor = func in (aten.mul.Tensor, aten.div.Tensor) and type(args[1]) in (int, float) and args[1]
        if not (is_widening or is_factor or func is aten.tanh.default):
            return NotImplemented
        result = self._of(
            self._head, (*self._steps, (func, args[1:], kwargs)), tuple(self.shape), kwargs.get("dtype", self.dtype)
        )
        result._is_alias = self._is_alias
        return result

    def _check_gradient_arrives(self) -> None:
        if self.is_bypassed:
            raise UnsupportedError(
                "the loss is fused with the head, so its gradient does not pass through these logits; to keep them "
                "apart, set model.loss_function = model.loss_function before the forward pass"
            )

    def register_hook(self, hook: Any) -> Any:
        if not str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith(_WRAPPING_PACKAGES):
            self._check_gradient_arrives()
        return super().register_hook(hook)

    def retain_grad(self) -> None:
        self._check_gradient_arrives()
        super().retain_grad()

    def data_ptr(self) -> int:
        return self._dense().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._dense().untyped_storage()

    def __dlpack__(self, **options: Any) -> Any:
        return self._dense().__dlpack__(**options)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._dense())


class _Deferred(torch.autograd.Function):
    """Gives the logits a linear layer's gradients, for a caller that makes another loss from them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, details: tuple[Head, int]) -> Tensor:
        ctx.head, classes = details
        ctx.set_materialize_grads(False)
        return LazyLogits._of(ctx.head, (), (*x.shape[:-1], classes), ctx.head.values[0].dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        if dy is None:
            return (None,) * 4
        refuse_second_derivative()
        needs = ctx.needs_input_grad[:3]
        return *spread(operators.linear_backward_op(dy, *ctx.head.values, None, ctx.head.options, needs), needs), None
