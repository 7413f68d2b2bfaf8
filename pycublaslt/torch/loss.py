"""`linear_cross_entropy`: an output head and its loss, without all the logits at once."""

import numbers
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import dtypes
from ..errors import ArgumentError, ArgumentTypeError, UnsupportedError
from ..layers.operations.loss import gradient_gain
from ..steps.step import RUN
from ..views import round_up
from . import direct, operators
from .packing import PLAIN_SPEC
from .running import spread
from .spec import LossSpec, loss_computation, parse_options
from .weight import QuantizedParameter, operand_of

_TRAINED = ("x", "weight", "bias")
_REDUCTIONS = ("mean", "sum", "none")


@torch.library.custom_op("pycublaslt::cross_entropy", mutates_args=())
def cross_entropy_op(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    factors: Tensor | None,
    options: str,
    ignored: int,
    scale: float,
    cap: float,
    needs: str,
) -> list[Tensor]:
    """Returns each row's loss and then the gradients, as `LossOperation` describes them."""
    given = {"x": x, "targets": targets, "factors": factors, "bias": bias, "weight": weight}
    tensors = {role: tensor for role, tensor in given.items() if tensor is not None}
    with torch.no_grad():
        spec = LossSpec(options, ignored, scale, cap, needs)
        held = direct.forward(loss_computation, spec, tuple(tensors), list(tensors.values()))
    return [held["out"], *(held[f"{role}_grad"] for role in needs.split())]


@cross_entropy_op.register_fake
def _cross_entropy_fake(x: Tensor, weight: Tensor, *others: Any) -> list[Tensor]:
    packed, real = parse_options(others[3])[1], torch.promote_types(x.dtype, torch.float32)
    classes = packed.n if packed else round_up(weight.shape[0], RUN)
    shapes = {"out": x.shape[:1], "x": x.shape, "weight": (classes, x.shape[1]), "bias": (classes,)}
    return [x.new_empty(shapes[role], dtype=real) for role in ("out", *others[-1].split())]


class Head(NamedTuple):
    """An output head's operands for one call. `values` are those of the first three as the GEMM takes them."""

    x: Tensor
    weight: Tensor | None  # None if it is quantized
    bias: Tensor | None
    values: tuple[Tensor, Tensor, Tensor | None]
    options: str


def refuse_second_derivative() -> None:
    """Raises in a backward pass with `create_graph`, which would take a head's gradients for constants.

    torch's `once_differentiable` does not raise where the incoming gradient is a constant, as that of a loss is.
    """
    if torch.is_grad_enabled():
        raise UnsupportedError(
            "create_graph: a head that is fused with its loss has no second derivative; use torch's own linear "
            "layers and cross_entropy"
        )


class _Loss(torch.autograd.Function):
    """A sum's gradients are computed with it, while each chunk's logits are at hand, and are only scaled later."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, details: tuple[Any, ...]) -> Tensor:
        values, targets, spec, ctx.is_summed = details
        ctx.spec, ctx.gain = spec, gradient_gain(dtypes.dtype(values[0].dtype))
        ctx.like = [
            (each.shape, each.dtype) for role, each in zip(_TRAINED, (x, weight, bias)) if role in spec.needs.split()
        ]
        losses, *gradients = cross_entropy_op(*values, targets, None, *spec[:4], spec.needs if ctx.is_summed else "")
        ctx.save_for_backward(*(gradients if ctx.is_summed else (*values, targets)))
        return losses.sum() if ctx.is_summed else losses

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        gradients, factor = ctx.saved_tensors, dy
        if not ctx.is_summed:  # each row has its own factor, and none may exceed 1
            factor = torch.cat([dy.abs(), dy.new_full((1,), torch.finfo(dy.dtype).tiny)]).max()
            _, *gradients = cross_entropy_op(*gradients, dy / factor, *ctx.spec)
        factor = factor / ctx.gain
        scaled = [(each[: shape[0]] * factor).to(dtype) for each, (shape, dtype) in zip(gradients, ctx.like)]
        return *spread(scaled, [role in ctx.spec.needs.split() for role in _TRAINED]), None


def loss_of(head: Head, targets: Tensor, ignored: int, reduction: str, scale: float, cap: float) -> Tensor:
    """Computes the loss for `targets`, which have the shape of x without its last axis."""
    (x, weight, bias, values, options), flat = head, targets.reshape(-1)
    needs = [
        role for role, each in zip(_TRAINED, head) if torch.is_grad_enabled() and getattr(each, "requires_grad", False)
    ]
    rows, spec = (len(flat), x.shape[-1]), LossSpec(options, ignored, scale, cap, " ".join(needs))
    loss = _Loss.apply(
        x.reshape(rows), weight, bias, ((values[0].reshape(rows), *values[1:]), flat, spec, reduction != "none")
    )
    if reduction != "mean":
        return loss.view(targets.shape) if reduction == "none" else loss
    count = (flat != ignored).sum()  # without any target, torch gives NaN, and gradients of zero
    return loss / count.clamp(min=1) + torch.where(count > 0, 0, torch.nan).to(loss.dtype)


def _check(x: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None) -> None:
    for name, each in (("x", x), ("weight", weight), ("targets", targets), ("bias", x if bias is None else bias)):
        if not isinstance(each, Tensor):
            raise ArgumentTypeError(f"{name}: got {type(each).__name__}; pass a torch tensor")
    if weight.dim() != 2 or not weight.shape[0] or x.shape[-1:] != weight.shape[1:] or targets.shape != x.shape[:-1]:
        raise ArgumentError(
            f"x has shape {tuple(x.shape)}, weight {tuple(weight.shape)} and targets {tuple(targets.shape)}; "
            "they must be [..., K], [classes, K] and [...]"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ArgumentError(f"bias has shape {tuple(bias.shape)}; this weight needs ({weight.shape[0]},)")


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    softcap: float | None = None,
) -> Tensor:
    """Returns `F.cross_entropy(F.linear(x, weight, bias).float(), targets)`, without ever holding all the logits.

    It follows autocast. A target that is neither a class nor `ignore_index` makes the loss and its gradients NaN.

    Args:
        x, weight, targets, bias: [..., K], [classes, K], integers [...], and [classes]. The weight may be a module's
            quantized one.
        reduction: "mean", "sum" or "none". The last computes the logits a second time in the backward pass.
        softcap: A logit z then counts as `softcap * tanh(z / softcap)`.

    Example:
        loss = ltt.linear_cross_entropy(hidden[:, :-1], model.lm_head.weight, tokens[:, 1:])
    """
    _check(x, weight, targets, bias)
    if reduction not in _REDUCTIONS:
        raise ArgumentError(f"reduction: got {reduction!r}; use one of {_REDUCTIONS}")
    if not isinstance(ignore_index, numbers.Integral) or not -(2**63) <= int(ignore_index) < 2**63:
        raise ArgumentTypeError(f"ignore_index: got {ignore_index!r}; pass an integer of 64 bits")
    if softcap is not None and not (isinstance(softcap, numbers.Real) and 1e-30 < float(softcap) < 1e30):
        raise ArgumentError(f"softcap: got {softcap!r}; pass a positive number, or None")
    is_packed = type(weight) is QuantizedParameter and not weight._packing.part
    operand, options, _ = operand_of(weight, PLAIN_SPEC) if is_packed else (weight, PLAIN_SPEC.text, None)
    operand = operand.clone() if type(operand) is QuantizedParameter else operand
    values: Any = tuple(None if each is None else operators.autocast(each.detach()) for each in (x, operand, bias))
    if not x.is_floating_point() or (values[1].is_floating_point() and values[1].dtype != values[0].dtype):
        raise ArgumentTypeError(f"x is {x.dtype} and weight is {weight.dtype}; cast them to one float dtype")
    head = Head(x, None if is_packed else weight, bias, values, options)
    return loss_of(head, targets, int(ignore_index), reduction, 1.0, float(softcap or 0))
