"""The custom operators under `pycublaslt::`, and the eager call around them."""

from collections.abc import Sequence
from typing import Any, overload

import torch
from torch import Tensor

from ..calls.torch_private import in_forward_ad, is_any_autocast_enabled
from ..errors import UnsupportedError
from . import direct, weight_bytes
from .direct import PLAIN_CLASSES
from .saved import save_for_backward, saved_tensors
from .spec import parse_spec


@torch.library.custom_op("pycublaslt::linear", mutates_args=())
def forward_op(
    x: Tensor, weight: Tensor, bias: Tensor | None, options: str, keep: bool, out_dtype: torch.dtype | None
) -> tuple[Tensor, Tensor]:
    """Returns the result and, with `keep` and an activation, the pre-activation; otherwise an empty tensor."""
    with torch.no_grad():
        found = direct.find_forward(x, weight, bias, options, keep, out_dtype)
        results = direct.forward(x, weight, bias, options, keep, out_dtype, found)
    return results["out"], results["preactivation"] if "preactivation" in results else x.new_empty(0)


@forward_op.register_fake
def _forward_fake(
    x: Tensor, weight: Tensor, bias: Tensor | None, options: str, keep: bool, out_dtype: torch.dtype | None
) -> tuple[Tensor, Tensor]:
    settings = parse_spec(options)
    n, k = (settings.weight_format.n, settings.weight_format.k) if settings.weight_format else weight.shape
    torch._check(x.shape[-1] == k, lambda: f"x has shape {tuple(x.shape)}, but the weight takes {k} features")
    y = x.new_empty((*x.shape[:-1], n), dtype=out_dtype)
    if not (keep and settings.activation):
        return y, x.new_empty(0)
    return y, torch.empty_like(y, dtype=y.dtype if y.itemsize > 1 else x.dtype)


@torch.library.custom_op("pycublaslt::linear_backward", mutates_args=())
def backward_op(
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    preactivation: Tensor | None,
    options: str,
    needs: Sequence[bool],
) -> list[Tensor]:
    """Returns the gradients of x, the weight and the bias, leaving out those that `needs` does not mark."""
    with torch.no_grad():
        saved, wanted = (x, weight, bias, preactivation), tuple(needs)
        gradients = direct.backward(dy, saved, options, wanted, direct.find_backward(dy, saved, options, wanted))
    return [gradient for gradient in gradients if gradient is not None]


@backward_op.register_fake
def _backward_fake(
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    preactivation: Tensor | None,
    options: str,
    needs: Sequence[bool],
) -> list[Tensor]:
    return [like.new_empty(like.shape) for like, needed in zip((x, weight, bias), needs) if needed and like is not None]


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, bias, ctx.options, keep, _ = inputs
    save_for_backward(ctx, x, weight, bias, output[1] if keep else None)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _gradients_by_operator(ctx: Any, dy: Tensor | None, saved: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    needs = list(ctx.needs_input_grad[:3])
    grads = iter(() if dy is None else backward_op(dy, *saved, ctx.options, needs))
    return tuple(next(grads, None) if needed else None for needed in needs)


def _differentiate(ctx: Any, dy: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    return *_gradients_by_operator(ctx, dy, saved_tensors(ctx)), None, None, None


forward_op.register_autograd(_differentiate, setup_context=_save_for_backward)


@torch.library.custom_op("pycublaslt::dequantize", mutates_args=())
def dequantize_op(weight: Tensor, options: str, dtype: torch.dtype) -> Tensor:
    """Returns a quantized weight's values [N, K]."""
    return weight_bytes.as_weight(weight, parse_spec(options).quantized_format).dequantize().to(dtype)


@dequantize_op.register_fake
def _dequantize_fake(weight: Tensor, options: str, dtype: torch.dtype) -> Tensor:
    weight_format = parse_spec(options).quantized_format
    return weight.new_empty((weight_format.n, weight_format.k), dtype=dtype)


class EagerLinear(torch.autograd.Function):
    """The operator and its derivative, without the dispatcher, which costs several times as much as the call."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, details: tuple[Any, ...]) -> Tensor:
        ctx.options, out_dtype, found = details
        results = direct.forward(x, weight, bias, ctx.options, True, out_dtype, found)
        save_for_backward(ctx, x, weight, bias, results.get("preactivation"))
        ctx.set_materialize_grads(False)
        return results["out"]

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, needs = saved_tensors(ctx), ctx.needs_input_grad[:3]
        # A second derivative must reach the operator, which says that it has none.
        if dy is not None and not (torch.is_grad_enabled() or torch.compiler.is_compiling()):
            found = direct.find_backward(dy, saved, ctx.options, needs)
            if found or direct.is_unobserved(dy, *saved):
                return *direct.backward(dy, saved, ctx.options, needs, found), None
        return *_gradients_by_operator(ctx, dy, saved), None


# Function.apply only adds the handling of torch.func's transforms, which never come this way.
_apply_eagerly = super(torch.autograd.Function, EagerLinear).apply


@overload
def autocast(tensor: Tensor) -> Tensor: ...
@overload
def autocast(tensor: None) -> None: ...
def autocast(tensor: Tensor | None) -> Tensor | None:
    """Casts a tensor as autocast does for the arguments of torch's own linear layer."""
    if tensor is None or not tensor.is_floating_point() or tensor.dtype is torch.float64 or tensor.is_meta:
        return tensor
    kind = tensor.device.type
    return tensor.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else tensor


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, options: str, out_dtype: torch.dtype | None = None
) -> Tensor:
    if in_forward_ad():
        raise UnsupportedError("forward-mode differentiation is not supported; use backward, or torch.nn.Linear")
    if is_any_autocast_enabled():
        x, weight, bias = autocast(x), autocast(weight), autocast(bias)
    if not torch.compiler.is_compiling() and type(x) in PLAIN_CLASSES and type(weight) in PLAIN_CLASSES:
        records = torch.is_grad_enabled() and (
            x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
        )
        found = direct.find_forward(x, weight, bias, options, records, out_dtype)
        if found or direct.is_unobserved(x, weight, bias):
            if records:
                return _apply_eagerly(x, weight, bias, (options, out_dtype, found))
            return direct.forward(x, weight, bias, options, False, out_dtype, found)["out"]
    # torch.jit.trace checks its trace by running it again without gradients.
    keep = torch.is_grad_enabled() and not torch.jit.is_tracing()  # type: ignore[attr-defined]
    try:
        return forward_op(x, weight, bias, options, keep, out_dtype)[0]
    except RuntimeError as error:
        if "functorch transforms" not in str(error):
            raise
        raise UnsupportedError("torch.func cannot differentiate this module; use torch.autograd.grad") from None
