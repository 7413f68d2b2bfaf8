"""Tells torch's `FlopCounterMode` what the custom operators compute, which it would otherwise count as nothing."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from .spec import experts_computation, parse_options

Shape = Sequence[int]


def _linear(x: Shape, *_: object, out_shape: Sequence[Shape], **__: object) -> int:
    return 2 * math.prod(x) * out_shape[0][-1]


def _linear_backward(
    dy: Shape,
    x: Shape,
    weight: Shape,
    bias: object,
    preactivation: object,
    spec: str,
    needs: Sequence[bool],
    **_: object,
) -> int:
    """Counts one GEMM of the forward pass's size for each of the input's and the weight's gradients."""
    return 2 * math.prod(dy) * x[-1] * sum(needs[:2])


def _experts(x: Shape, ids: Shape, weights: Shape, parameters: Sequence[Shape], spec: str, **_: object) -> int:
    formats = experts_computation(spec).formats
    elements = sum(
        packed.n * packed.k if packed else math.prod(shape[1:])
        for (slot, packed), shape in zip(formats.items(), parameters)
        if slot.endswith("weight")
    )
    return 2 * math.prod(ids) * elements


def _experts_backward(
    dy: Shape,
    x: Shape,
    ids: Shape,
    weights: Shape,
    parameters: Sequence[Shape],
    spec: str,
    needs: Sequence[bool],
    **_: object,
) -> int:
    """Counts the forward pass, which it repeats, and as much for the input's and for the weights' gradients."""
    return (2 + any(needs[3:])) * _experts(x, ids, weights, parameters, spec)


def _cross_entropy(x: Shape, weight: Shape, *others: Any, **_: object) -> int:
    packed, needs = parse_options(others[3])[1], others[-1].split()
    return 2 * math.prod(x) * (packed.n if packed else weight[0]) * (1 + ("x" in needs) + ("weight" in needs))


def _grouped(x: Shape, *_: object, out_shape: Shape, **__: object) -> int:
    return 2 * math.prod(x) * out_shape[1]


def register() -> None:
    operators = torch.ops.pycublaslt
    register_flop_formula(operators.linear)(_linear)
    register_flop_formula(operators.linear_backward)(_linear_backward)
    register_flop_formula(operators.experts)(_experts)
    register_flop_formula(operators.experts_backward)(_experts_backward)
    register_flop_formula(operators.grouped)(_grouped)
    register_flop_formula(operators.cross_entropy)(_cross_entropy)
