"""The custom operators of a MoE."""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...calls.operands import read
from ...calls.torch_private import in_forward_ad, is_any_autocast_enabled
from ...errors import UnsupportedError
from ...formats import Format
from ...layers.calls import backward_call, forward_call
from ...layers.experts import Experts
from ...layers.operations.experts import ExpertsOperation
from ...planning.matmul import TuneLike
from ...planning.planner import parse_tune
from ...problem.request import Request
from ...steps.gate import Clamps
from ..direct import is_unobserved
from ..operators import autocast
from ..saved import save_for_backward, saved_tensors
from ..spec import format_from_json, format_to_json
from ..weight_bytes import as_weight


class ExpertsSpec(NamedTuple):
    """Everything about a call of experts except its tensors. The operator takes it as text."""

    operation: ExpertsOperation
    experts: int
    formats: Mapping[str, Format | None]  # for the slot of each tensor, in their order; None for a dense one

    @staticmethod
    def text(
        activation: str | None, clamps: Clamps | None, tune: TuneLike, count: int, formats: Mapping[str, Format | None]
    ) -> str:
        described = {slot: each and format_to_json(each) for slot, each in formats.items()}
        return json.dumps([activation, clamps, tune, count, described])

    @staticmethod
    @functools.lru_cache(1024)
    def of(text: str) -> "ExpertsSpec":
        activation, clamps, tune, count, described = json.loads(text)
        request = Request.parse(activation, None, None, None)
        operation = ExpertsOperation.of(request, clamps and Clamps(*clamps), parse_tune(tune))
        return ExpertsSpec(
            operation, count, {slot: each and format_from_json(each) for slot, each in described.items()}
        )


def layer_of(parameters: Sequence[Tensor], text: str) -> Experts:
    operation, count, formats = ExpertsSpec.of(text)
    slots = zip(formats.items(), parameters, strict=True)
    return Experts._of(operation, {s: as_weight(each, kept, count) if kept else each for (s, kept), each in slots})


def _forward(layer: Experts, x: Tensor, ids: Tensor, weights: Tensor, train: bool) -> dict[str, Any]:
    """Runs the forward pass, and returns all of the call's arrays by slot."""
    held, pointers, signature = read(layer._roles, (x, None, None, ids, weights, *layer._parameters))
    forward_call(layer._operation, signature, None, train, in_torch_operator=True).run(held, pointers)
    return held


@torch.library.custom_op("pycublaslt::experts", mutates_args=())
def forward_op(x: Tensor, ids: Tensor, weights: Tensor, parameters: Sequence[Tensor], recipe: str) -> Tensor:
    with torch.no_grad():
        return _forward(layer_of(parameters, recipe), x, ids, weights, False)["out"]


@forward_op.register_fake
def _forward_fake(x: Tensor, ids: Tensor, weights: Tensor, parameters: Sequence[Tensor], recipe: str) -> Tensor:
    return x.new_empty(x.shape)


@torch.library.custom_op("pycublaslt::experts_backward", mutates_args=())
def backward_op(
    dy: Tensor, x: Tensor, ids: Tensor, weights: Tensor, parameters: Sequence[Tensor], recipe: str
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of x and the routing weights.

    It repeats the forward pass, whose rows are k times x's size.
    """
    with torch.no_grad():
        layer = layer_of(parameters, recipe)
        saved = _forward(layer, x, ids, weights, True)
        del saved["out"]
        held, pointers, signature = read(("dy", *saved), (dy, *saved.values()))
        backward_call(layer._operation, signature, ("input", "weights"), (), True).run(held, pointers)
    return held["out"], held["weights_grad"]


@backward_op.register_fake
def _backward_fake(
    dy: Tensor, x: Tensor, ids: Tensor, weights: Tensor, parameters: Sequence[Tensor], recipe: str
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), weights.new_empty(weights.shape)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, parameters, ctx.recipe = inputs
    save_for_backward(ctx, *tensors, *parameters)


def _differentiate(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
    x, ids, weights, *parameters = saved_tensors(ctx)
    dx, weights_grad = backward_op(dy, x, ids, weights, parameters, ctx.recipe)
    return dx, None, weights_grad, [None] * len(parameters), None


forward_op.register_autograd(_differentiate, setup_context=_save_for_backward)


def experts(x: Tensor, ids: Tensor, weights: Tensor, parameters: list[Tensor], recipe: str) -> Tensor:
    if in_forward_ad():
        raise UnsupportedError("forward-mode differentiation is not supported; use backward")
    if torch.is_grad_enabled() and any(each.requires_grad for each in parameters):
        raise UnsupportedError(
            "pycublaslt's experts give no gradient for their own parameters; freeze those with "
            "requires_grad_(False), use torch.no_grad(), or train with another experts_implementation"
        )
    if is_any_autocast_enabled():
        return forward_op(autocast(x), ids, weights, [*map(autocast, parameters)], recipe).to(x.dtype)
    needs_grad = torch.is_grad_enabled() and (x.requires_grad or weights.requires_grad)
    if torch.compiler.is_compiling() or needs_grad or not is_unobserved(x, ids, weights, *parameters):
        return forward_op(x, ids, weights, parameters, recipe)
    return _forward(layer_of(parameters, recipe), x, ids, weights, False)["out"]
