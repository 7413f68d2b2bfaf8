"""Runs any operation's passes on real tensors, straight from Python. The operators do so behind the dispatcher.

A call is a function that parses its spec, the spec, and its tensors with their roles, which start with "x".
"""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..calls.call import Call
from ..calls.operands import Reading, read
from ..calls.shortcuts import with_shortcut
from ..calls.torch_private import has_own_memory, is_watched
from ..errors import ArgumentError
from ..layers.calls import backward_call, forward_call
from ..layers.experts import Experts
from ..layers.layer import Layer
from ..layers.operations.experts import ExpertsOperation
from ..layers.operations.gated import GatedOperation
from ..layers.operations.linear import LinearOperation
from ..planning.planner import recent_calls
from ..runtime.architectures import architecture_of
from . import weight_bytes
from .spec import Computation

PLAIN_CLASSES = (Tensor, torch.nn.Parameter)

Parser: TypeAlias = Callable[[Any, bool], Computation]  # takes a spec, and whether torch would use TF32
Roles: TypeAlias = tuple[str, ...]
Found: TypeAlias = tuple[Call, dict[str, Any], dict[str, int]]  # a call, with its arrays and their addresses


@functools.cache
def _has_tf32(device: torch.device) -> bool:
    return architecture_of(torch.cuda.get_device_capability(device)).has_mma


def uses_tf32(dtype: torch.dtype, beside: Tensor) -> bool:
    """Whether torch's own GEMMs would use TF32 for this dtype, on this tensor's device."""
    is_allowed = dtype is torch.float32 and beside.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return is_allowed and _has_tf32(beside.device)


def is_unobserved(tensors: Sequence[Tensor]) -> bool:
    """Whether a call may bypass the dispatcher, since only autograd and the compiler would notice."""
    return not is_watched() and all(type(tensor) in PLAIN_CLASSES and has_own_memory(tensor) for tensor in tensors)


def _operands(computation: Computation, roles: Sequence[str], tensors: Sequence[Tensor]) -> list[Any]:
    """Returns the tensors, with a `QuantizedWeight` in place of the packed bytes of each."""
    return [
        weight_bytes.as_weight(tensor, packed, computation.count) if packed else tensor
        for packed, tensor in zip(map(computation.formats.get, roles), tensors, strict=True)
    ]


def find(spec: Hashable, roles: Roles, tensors: Sequence[Tensor], variant: Hashable) -> Found | None:
    """Looks for a shortcut to the call for these tensors. A shortcut only fits tensors that nothing is watching."""
    x = tensors[0]
    tf32 = x.dtype is torch.float32 and uses_tf32(torch.float32, x)
    for shortcut in recent_calls.get((spec, roles, variant, tf32, x.numel(), tensors[-1].numel()), ()):
        if pointers := shortcut.pointers(tensors):
            held: dict[str, Any] = dict(zip(roles, tensors))
            for role, declared, count, planned in shortcut.note:  # the packed bytes also say what their scales allow
                held[role] = weight = weight_bytes.as_weight(held[role], declared, count)
                if weight._format is not planned:
                    break
            else:
                return shortcut.call, held, pointers
    return None


def _prepare(
    parse: Parser,
    spec: Hashable,
    roles: Roles,
    tensors: Sequence[Tensor],
    variant: Hashable,
    plan: Callable[[Computation, Reading], Call],
) -> Found:
    """Plans a call, and keeps a shortcut to it if it is made for the second time."""
    tf32 = uses_tf32(tensors[0].dtype, tensors[0])
    computation = parse(spec, tf32)
    held, pointers, _ = reading = read(roles, _operands(computation, roles, tensors))
    call = plan(computation, reading)
    if call.was_seen and is_unobserved(tensors):
        note = [
            (role, each, computation.count, held[role]._format) for role, each in computation.formats.items() if each
        ]
        key = spec, roles, variant, tf32, tensors[0].numel(), tensors[-1].numel()
        recent_calls.keep(key, with_shortcut(recent_calls.get(key, ()), call, reading, tensors, note))
    call.was_seen = True
    return call, held, pointers


def forward(
    parse: Parser,
    spec: Hashable,
    roles: Roles,
    tensors: Sequence[Tensor],
    keep: bool = False,
    out_dtype: torch.dtype | None = None,
) -> dict[str, Any]:
    """Runs a forward pass, and returns its arrays by slot: "out" and, with `keep`, what the backward pass needs."""

    def plan(computation: Computation, reading: Reading) -> Call:
        operation = computation.operation
        has_nothing_to_keep = isinstance(operation, LinearOperation) and not operation.request.activation
        return forward_call(operation, reading[2], out_dtype, keep and not has_nothing_to_keep, in_torch_operator=True)

    variant = keep, out_dtype
    call, held, pointers = find(spec, roles, tensors, variant) or _prepare(parse, spec, roles, tensors, variant, plan)
    call.run(held, pointers, None, 1.0, 1.0)  # a GEMM of the pass may add to an earlier one's result
    return held


def backward(
    parse: Parser,
    spec: Hashable,
    roles: Roles,
    tensors: Sequence[Tensor],
    dy: Tensor,
    needs: tuple[bool, ...],
    unless_observed: bool = False,
) -> list[Tensor | None]:
    """Returns the gradient of each tensor that `needs` marks, and None for the others.

    The tensors are those of the forward pass, followed by what it kept. With `unless_observed`, it does nothing and
    returns an empty list if the call must go through the dispatcher.
    """

    def plan(computation: Computation, reading: Reading) -> Call:
        wanted = [role for role, needed in zip(roles, needs) if needed]
        if frozen := [role for role in wanted if computation.formats.get(role)]:
            raise ArgumentError(f"needs: {frozen[0]} is frozen, so it has no gradient")
        names = tuple({"x": "input", "gain": "norm"}.get(role, role) for role in wanted)
        return backward_call(computation.operation, reading[2], names, (), in_torch_operator=True)

    arguments = spec, ("x", "dy", *roles[1:]), (tensors[0], dy, *tensors[1:]), needs
    if not (found := find(*arguments)) and unless_observed and not is_unobserved(arguments[2]):
        return []
    call, held, pointers = found or _prepare(parse, *arguments, plan)
    call.run(held, pointers, None, 1.0, 1.0)
    return [held["out" if role == "x" else f"{role}_grad"] if needed else None for role, needed in zip(roles, needs)]


def features_of(computation: Computation, parameters: Mapping[str, Tensor]) -> tuple[int, int]:
    """Returns the numbers of output and input features of a norm, a GEMM or a gated GEMM."""
    if not computation.formats:
        return len(parameters["gain"]), len(parameters["gain"])
    slot, packed = list(computation.formats.items())[-1]
    n, k = (packed.n, packed.k) if packed else parameters[slot].shape
    holds_both_halves = isinstance(computation.operation, GatedOperation) and slot == "weight"
    return n // 2 if holds_both_halves else n, k


def layer_of(computation: Computation, parameters: Mapping[str, Tensor]) -> Any:
    """Returns the layer of the core that a call stands for, to warm it up."""
    operands = dict(zip(parameters, _operands(computation, list(parameters), list(parameters.values()))))
    if isinstance(computation.operation, ExpertsOperation):
        return Experts._of(computation.operation, operands)
    layer = Layer(None, operands)
    layer._operation = computation.operation
    layer.out_features, layer.in_features = features_of(computation, parameters)
    return layer
