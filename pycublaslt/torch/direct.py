"""Runs a module's passes on real tensors, straight from Python. The operators do so too, behind the dispatcher."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..calls.call import Call
from ..calls.operands import Reading, read
from ..calls.shortcuts import with_shortcut
from ..calls.torch_private import has_own_memory, is_watched
from ..errors import ArgumentError
from ..formats import Format
from ..layers.calls import backward_call, forward_call
from ..layers.linear import Linear
from ..layers.operations.linear import LinearOperation
from ..planning.planner import parse_tune, recent_calls
from ..precision import LEAST_CAPABILITY, AMPConfig, Precision
from ..problem.request import Request
from . import weight_bytes
from .spec import parse_spec

PLAIN_CLASSES = (Tensor, torch.nn.Parameter)

Found: TypeAlias = tuple[Call, dict[str, Any], dict[str, int]]  # a call, with its arrays and their addresses
SavedTensors: TypeAlias = Sequence[Any]  # x, the weight, the bias or None, the pre-activation or None


@functools.lru_cache(4096)
def operation_for(options: str) -> tuple[LinearOperation, Format | None]:
    settings = parse_spec(options)
    request = Request.parse(settings.activation, None, settings.precision, settings.workspace_limit)
    return LinearOperation.of(request, parse_tune(settings.tune), False), settings.weight_format


@functools.lru_cache(4096)
def _with_tf32(options: str, device: torch.device) -> str:
    settings = parse_spec(options)
    is_free = settings.precision == AMPConfig(Precision.DEFAULT) and isinstance(settings.tune, str)
    if not is_free or torch.cuda.get_device_capability(device) < LEAST_CAPABILITY[Precision.TF32]:
        return options
    return replace(settings, precision=AMPConfig(Precision.TF32)).text


def options_for(options: str, dtype: torch.dtype, beside: Tensor) -> str:
    """Returns the options with TF32 where they name no precision, and torch would use it for this dtype and device."""
    if dtype is torch.float32 and beside.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32":
        return _with_tf32(options, beside.device)
    return options


def operand(weight: Tensor, weight_format: Format | None) -> Any:
    return weight_bytes.as_weight(weight, weight_format) if weight_format else weight


def layer_for(weight: Tensor, bias: Tensor | None, options: str) -> Linear:
    """Returns the `lt.Linear` that these arguments of an operator stand for."""
    settings = parse_spec(options)
    return Linear(operand(weight, settings.weight_format), bias, **settings.keywords)


def is_unobserved(*tensors: Tensor | None) -> bool:
    """Whether nothing in torch, except for autograd and its compiler, would notice a call that bypasses
    the dispatcher.
    """
    return not is_watched() and all(
        type(tensor) in PLAIN_CLASSES and has_own_memory(tensor) for tensor in tensors if tensor is not None
    )


def find(key: tuple[Any, ...], tensors: Sequence[Tensor]) -> Found | None:
    """Looks for a shortcut to the call for these tensors.

    A shortcut only ever fits tensors that nothing is watching.
    """
    for shortcut in recent_calls.get(key, ()):
        if pointers := shortcut.pointers(tensors):
            held: dict[str, Any] = dict(zip(shortcut.roles, tensors))
            for role, in_options, planned in shortcut.note:  # a quantized weight's bytes also say what its scales allow
                held[role] = weight = weight_bytes.as_weight(held[role], in_options)
                if weight._format is not planned:
                    break
            else:
                return shortcut.call, held, pointers
    return None


def remember(
    key: tuple[Any, ...], call: Call, reading: Reading, tensors: Sequence[Tensor], formats: Mapping[str, Format | None]
) -> None:
    """Keeps a shortcut to a call that is made for the second time. `formats` has the spec's weight formats, by role."""
    if call.was_seen and is_unobserved(*tensors):
        note = [(role, each, reading[0][role]._format) for role, each in formats.items() if each]
        recent_calls.keep(key, with_shortcut(recent_calls.get(key, ()), call, reading, tensors, note))
    call.was_seen = True


def find_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, options: str, keep: bool, out_dtype: torch.dtype | None
) -> Found | None:
    if x.dtype is torch.float32:
        options = options_for(options, x.dtype, x)
    key = options, x.numel(), weight.numel(), bias is None, keep, out_dtype
    return find(key, (x, weight) if bias is None else (x, weight, bias))


def forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    options: str,
    keep: bool,
    out_dtype: torch.dtype | None,
    found: Found | None = None,
) -> dict[str, Tensor]:
    """Returns the arrays by slot: "out" and, with `keep` and an activation, "preactivation"."""
    if found is None:
        options = options_for(options, x.dtype, x)
        operation, weight_format = operation_for(options)
        held, pointers, signature = reading = read(("x", "weight", "bias"), (x, operand(weight, weight_format), bias))
        call = forward_call(operation, signature, out_dtype, keep and bool(operation.request.activation), True)
        key = options, x.numel(), weight.numel(), bias is None, keep, out_dtype
        remember(key, call, reading, (x, weight) if bias is None else (x, weight, bias), {"weight": weight_format})
    else:
        call, held, pointers = found
    call.run(held, pointers)
    return held


def _backward_key(dy: Tensor, saved: SavedTensors, options: str, needs: tuple[bool, ...]) -> tuple[Any, ...]:
    return options, dy.numel(), saved[1].numel(), saved[2] is None, saved[3] is None, needs


def find_backward(dy: Tensor, saved: SavedTensors, options: str, needs: tuple[bool, ...]) -> Found | None:
    options = options_for(options, saved[0].dtype, dy)
    return find(_backward_key(dy, saved, options, needs), [each for each in (dy, *saved) if each is not None])


def backward(
    dy: Tensor, saved: SavedTensors, options: str, needs: tuple[bool, ...], found: Found | None = None
) -> tuple[Tensor | None, ...]:
    """Returns the gradients of x, the weight and the bias, or None where `needs` says so."""
    call, held, pointers = found or _prepare_backward(dy, saved, options_for(options, saved[0].dtype, dy), needs)
    call.run(held, pointers, None, 1.0, 1.0)
    return held.get("out"), held.get("weight_grad"), held.get("bias_grad")


def _prepare_backward(dy: Tensor, saved: SavedTensors, options: str, needs: tuple[bool, ...]) -> Found:
    (x, weight, bias, preactivation), (operation, weight_format) = saved, operation_for(options)
    names = tuple(name for name, needed in zip(("input", "weight", "bias"), needs) if needed)
    if (weight_format and "weight" in names) or (bias is None and "bias" in names):
        raise ArgumentError("needs: a quantized weight is frozen, and an absent bias has no gradient either")
    if not operation.request.activation:
        preactivation = None
    elif preactivation is None:
        preactivation = forward(x, weight, bias, options, True, dy.dtype)["preactivation"]
    roles = "dy", "x", "weight", "bias", "preactivation"
    held, pointers, signature = reading = read(roles, (dy, x, operand(weight, weight_format), bias, preactivation))
    call = backward_call(operation, signature, names, (), True)
    if preactivation is saved[3]:
        tensors = [each for each in (dy, *saved) if each is not None]
        remember(_backward_key(dy, saved, options, needs), call, reading, tensors, {"weight": weight_format})
    return call, held, pointers
