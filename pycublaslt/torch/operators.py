"""The custom operators under `pycublaslt::`, and the eager call around them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..errors import UnsupportedError
from ..layers.linear import Linear
from ..layers.state import Saved
from ..policies import Format
from ..runtime.store import Memo
from . import weight_bytes
from .options import Options, layout_in

_GRADIENTS = ("input", "weight", "bias")
_PLAIN = (Tensor, torch.nn.Parameter, type(None))


class _Layer(Linear):
    _in_torch_operator = True

    def having(self, parameters: tuple[Any, ...]) -> "_Layer":
        """With other parameters of the same shapes, at a tenth of the constructor's cost."""
        twin = object.__new__(_Layer)
        twin.__dict__ = self.__dict__ | {"_parameters": parameters}
        return twin


_blanks: Memo[tuple[Any, ...], tuple[_Layer, Format | None]] = Memo(4096)


def layer_for(weight: Tensor, bias: Tensor | None, options: str) -> Linear:
    key = options, weight.shape, bias is None or bias.shape
    if (found := _blanks.get(key)) is None:
        settings = Options.from_text(options)
        operand = weight_bytes.as_weight(weight, settings.layout) if settings.layout else weight
        layer = _Layer(operand, bias, **settings.keywords, name="Linear")
        found = _blanks.keep(key, (layer.having(()), settings.layout))
    blank, layout = found
    operand = weight_bytes.as_weight(weight, layout) if layout else weight
    return blank.having((operand,) if bias is None else (operand, bias))


@torch.library.custom_op("pycublaslt::linear", mutates_args=())
def forward_op(
    x: Tensor, weight: Tensor, bias: Tensor | None, options: str, keep: bool, out_dtype: torch.dtype | None
) -> tuple[Tensor, Tensor]:
    """The result and, with `keep` and an activation, the pre-activation; otherwise an empty tensor."""
    with torch.no_grad():
        layer = layer_for(weight, bias, options)
        if keep and layer.activation:
            y, saved = layer.forward_train(x, out_dtype=out_dtype)
            return y, saved.arrays["preactivation"]
        return layer(x, out_dtype=out_dtype), x.new_empty(0)


@forward_op.register_fake
def _forward_fake(
    x: Tensor, weight: Tensor, bias: Tensor | None, options: str, keep: bool, out_dtype: torch.dtype | None
) -> tuple[Tensor, Tensor]:
    settings = Options.from_text(options)
    n, k = (settings.layout.n, settings.layout.k) if settings.layout else weight.shape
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
    names = [name for name, needed in zip(_GRADIENTS, needs) if needed]
    with torch.no_grad():
        layer = layer_for(weight, bias, options)
        if layer.activation and preactivation is None:
            saved = layer.forward_train(x, out_dtype=dy.dtype)[1]
        else:
            saved = Saved(layer, {"x": x} | ({"preactivation": preactivation} if layer.activation else {}))
        grads = layer.backward(dy, saved, needs=names)
    return [getattr(grads, name) for name in names]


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
    return weight_bytes.as_weight(weight, layout_in(options)).dequantize().to(dtype)


@dequantize_op.register_fake
def _dequantize_fake(weight: Tensor, options: str, dtype: torch.dtype) -> Tensor:
    layout = layout_in(options)
    return weight.new_empty((layout.n, layout.k), dtype=dtype)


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
        return layer_for(weight, bias, options)(x, out_dtype=out_dtype)
    keep = torch.is_grad_enabled() and not torch.jit.is_tracing()  # which checks its trace again without gradients
    try:
        return forward_op(x, weight, bias, options, keep, out_dtype)[0]
    except RuntimeError as error:
        if "functorch transforms" not in str(error):
            raise
        raise UnsupportedError("torch.func cannot differentiate this module; use torch.autograd.grad") from None
