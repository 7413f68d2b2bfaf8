"""The one path by which any operator is called, or bypassed while nothing is watching."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..calls.torch_private import in_forward_ad
from ..errors import UnsupportedError
from . import direct
from .direct import PLAIN_CLASSES, Roles

_NOT_KEPT = ("out", "residual")
_requires_grad = operator.attrgetter("requires_grad")


def save(ctx: Any, *tensors: Tensor | None) -> None:
    # torch's own layer saves only what its gradients read, so it accepts tensors that were made in inference mode.
    ctx.save_for_backward(*[each.clone() if each is not None and each.is_inference() else each for each in tensors])
    ctx.set_materialize_grads(False)


def gradients_like(tensors: Sequence[Tensor | None], needs: Sequence[bool]) -> list[Tensor]:
    return [like.new_empty(like.shape) for like, needed in zip(tensors, needs) if needed and like is not None]


def spread(gradients: Iterable[Tensor], needs: Sequence[bool]) -> list[Tensor | None]:
    """Puts None among an operator's results for each gradient that was not needed."""
    remaining = iter(gradients)
    return [next(remaining) if needed else None for needed in needs]


class Operator(NamedTuple):
    """Connects one kind of spec with its custom operators, which serve tracers, modes and the compiler."""

    parse: direct.Parser
    dispatch: Callable[[Any, Roles, Sequence[Tensor], torch.dtype | None], Tensor]
    gradients: Callable[..., list[Tensor | None]] | None = None  # without it, autograd also takes `dispatch`


class _Eager(torch.autograd.Function):
    """An operator and its derivative without the dispatcher, which costs several times as much as the call.

    A residual must follow x among the tensors.
    """

    @staticmethod
    def forward(ctx: Any, details: tuple[Any, ...], *tensors: Tensor) -> Tensor:
        ctx.operator, ctx.spec, roles, out_dtype, found = details
        if found:
            call, held, pointers = found
            call.run(held, pointers, None, 1.0, 1.0)
        else:
            held = direct.forward(ctx.operator.parse, ctx.spec, roles, tensors, True, out_dtype)
        ctx.adds_residual = "residual" in roles
        if len(held) > len(roles) + 1 or ctx.adds_residual:
            kept = {slot: each for slot, each in (held | dict(zip(roles, tensors))).items() if slot not in _NOT_KEPT}
            roles, tensors = tuple(kept), tuple(kept.values())
        ctx.roles = roles
        save(ctx, *tensors)
        return held["out"]

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors, needs = ctx.saved_tensors, ctx.needs_input_grad[1:]
        if dy is None:
            return (None,) * (len(needs) + 1)
        of_residual = [dy if needs[1] else None] if ctx.adds_residual else []
        needs = (needs[0], *needs[2:]) if ctx.adds_residual else needs
        gradients = None
        # A second derivative must reach the operator, which says that it has none.
        if not (torch.is_grad_enabled() or torch.compiler.is_compiling()):
            gradients = direct.backward(ctx.operator.parse, ctx.spec, ctx.roles, tensors, dy, needs, True)
        dx, *others = gradients or ctx.operator.gradients(ctx.spec, dict(zip(ctx.roles, tensors)), dy, needs)
        return None, dx, *of_residual, *others


# Function.apply only adds the handling of torch.func's transforms, which never come this way.
_apply_eagerly = super(torch.autograd.Function, _Eager).apply


def run(
    kind: Operator, spec: Any, roles: Roles, tensors: Sequence[Tensor], out_dtype: torch.dtype | None = None
) -> Tensor:
    if in_forward_ad():
        raise UnsupportedError("forward-mode differentiation is not supported; use backward, or torch.nn.Linear")
    if not torch.compiler.is_compiling() and type(tensors[0]) in PLAIN_CLASSES and type(tensors[-1]) in PLAIN_CLASSES:
        records = torch.is_grad_enabled() and any(map(_requires_grad, tensors))
        found = direct.find(spec, roles, tensors, (records, out_dtype))
        if found and not records:
            call, held, pointers = found
            call.run(held, pointers, None, 1.0, 1.0)
            return held["out"]
        if found or direct.is_unobserved(tensors):
            if not records:
                return direct.forward(kind.parse, spec, roles, tensors, False, out_dtype)["out"]
            if kind.gradients:
                return _apply_eagerly((kind, spec, roles, out_dtype, found), *tensors)
    try:
        return kind.dispatch(spec, roles, tensors, out_dtype)
    except RuntimeError as error:
        if "functorch transforms" not in str(error):
            raise
        raise UnsupportedError("torch.func cannot differentiate this module; use torch.autograd.grad") from None
