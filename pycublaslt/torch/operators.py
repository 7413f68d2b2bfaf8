"""The custom operators under `pycublaslt::`, and the eager call around them."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..calls.operands import read
from ..errors import ArgumentError, UnsupportedError
from ..formats import Format
from ..layers.linear import Linear
from ..layers.operations import LinearOperation
from ..planning.planner import parse_tune
from ..problem.request import Request
from . import weight_bytes
from .options import Options, format_in

_GRADIENTS = {"input": "out", "weight": "weight_grad", "bias": "bias_grad"}  # with their slots
_PLAIN = (Tensor, torch.nn.Parameter, type(None))


@functools.lru_cache(4096)
def _operation_for(options: str) -> tuple[LinearOperation, Format | None]:
    settings = Options.from_text(options)
    request = Request.parse(settings.activation, None, settings.precision, settings.workspace_limit)
    return LinearOperation.of(request, parse_tune(settings.tune), False, True), settings.weight_format


def layer_for(weight: Tensor, bias: Tensor | None, options: str) -> Linear:
    """The `lt.Linear` that these arguments of an operator stand for."""
    settings = Options.from_text(options)
    operand = weight_bytes.as_weight(weight, settings.weight_format) if settings.weight_format else weight
    return Linear(operand, bias, **settings.keywords)


def _run_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, options: str, keep: bool, out_dtype: torch.dtype | None
) -> dict[str, Tensor]:
    """The arrays by slot: "out" and, with `keep` and an activation, "preactivation"."""
    operation, weight_format = _operation_for(options)
    operand = weight_bytes.as_weight(weight, weight_format) if weight_format else weight
    held, pointers, signature = read(("x", "weight", "bias"), (x, operand, bias))
    operation.forward_call(signature, out_dtype, keep).run(held, pointers)
    return held


@torch.library.custom_op("pycublaslt::linear", mutates_args=())
def forward_op(
    x: Tensor, weight: Tensor, bias: Tensor | None, options: str, keep: bool, out_dtype: torch.dtype | None
) -> tuple[Tensor, Tensor]:
    """The result and, with `keep` and an activation, the pre-activation; otherwise an empty tensor."""
    with torch.no_grad():
        results = _run_forward(x, weight, bias, options, keep, out_dtype)
    return results["out"], results["preactivation"] if "preactivation" in results else x.new_empty(0)


@forward_op.register_fake
def _forward_fake(
    x: Tensor, weight: Tensor, bias: Tensor | None, options: str, keep: bool, out_dtype: torch.dtype | None
) -> tuple[Tensor, Tensor]:
    settings = Options.from_text(options)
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
    """Those of the gradients of x, the weight and the bias that `needs` marks."""
    names = tuple(name for name, needed in zip(_GRADIENTS, needs) if needed)
    operation, weight_format = _operation_for(options)
    if weight_format and "weight" in names:
        raise ArgumentError("needs: a quantized weight is frozen, so it has no gradient")
    with torch.no_grad():
        if not operation.request.activation:
            preactivation = None
        elif preactivation is None:
            preactivation = _run_forward(x, weight, bias, options, True, dy.dtype)["preactivation"]
        operand = weight_bytes.as_weight(weight, weight_format) if weight_format else weight
        roles = "dy", "x", "preactivation", "weight", "bias"
        held, pointers, signature = read(roles, (dy, x, preactivation, operand, bias))
        operation.backward_call(signature, names, ()).run(held, pointers, None, 1.0, 1.0)
    return [held[_GRADIENTS[name]] for name in names]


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
    # torch's own layer saves only what its gradients read, so it can take tensors that were made in inference mode.
    x, weight, bias = (each.clone() if each is not None and each.is_inference() else each for each in (x, weight, bias))
    ctx.save_for_backward(x, weight, bias, output[1] if keep else None)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dy: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    needs = list(ctx.needs_input_grad[:3])
    grads = iter(() if dy is None else backward_op(dy, *ctx.saved_tensors, ctx.options, needs))
    return *(next(grads, None) if needed else None for needed in needs), None, None, None


forward_op.register_autograd(_differentiate, setup_context=_save_for_backward)


@torch.library.custom_op("pycublaslt::dequantize", mutates_args=())
def dequantize_op(weight: Tensor, options: str, dtype: torch.dtype) -> Tensor:
    """A quantized weight's values [N, K]."""
    return weight_bytes.as_weight(weight, format_in(options)).dequantize().to(dtype)


@dequantize_op.register_fake
def _dequantize_fake(weight: Tensor, options: str, dtype: torch.dtype) -> Tensor:
    weight_format = format_in(options)
    return weight.new_empty((weight_format.n, weight_format.k), dtype=dtype)


def is_unobserved(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether nothing in torch would notice a call that bypasses its dispatcher, which costs as much as the call."""
    return (
        not torch.compiler.is_compiling()
        and type(x) in _PLAIN
        and type(weight) in _PLAIN
        and type(bias) in _PLAIN
        and not x.is_meta
        and not torch._C._len_torch_dispatch_stack()
        and not (torch._C._len_torch_function_stack() and torch._ops._len_torch_dispatch_stack_pre_dispatch())
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._is_tracing()
        and not (
            torch.is_grad_enabled()
            and (x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad))
        )
    )


def autocast(tensor: Tensor | None) -> Tensor | None:
    """As autocast converts the arguments of torch's own linear layer."""
    if tensor is None or not tensor.is_floating_point() or tensor.dtype is torch.float64 or tensor.is_meta:
        return tensor
    kind = tensor.device.type
    return tensor.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else tensor


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, options: str, out_dtype: torch.dtype | None = None
) -> Tensor:
    if forward_ad._current_level >= 0:  # a custom operator would drop the tangents without a word
        raise UnsupportedError("forward-mode differentiation is not supported; use backward, or torch.nn.Linear")
    if torch._C._is_any_autocast_enabled():
        x, weight, bias = autocast(x), autocast(weight), autocast(bias)
    if is_unobserved(x, weight, bias):
        return _run_forward(x, weight, bias, options, False, out_dtype)["out"]
    keep = torch.is_grad_enabled() and not torch.jit.is_tracing()  # which checks its trace again without gradients
    try:
        return forward_op(x, weight, bias, options, keep, out_dtype)[0]
    except RuntimeError as error:
        if "functorch transforms" not in str(error):
            raise
        raise UnsupportedError("torch.func cannot differentiate this module; use torch.autograd.grad") from None
