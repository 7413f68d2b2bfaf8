"""One fused call on tensors: a norm, a GEMM, or a gated GEMM. It is the operator `pycublaslt::fused` too."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...calls.operands import read
from ...formats import Format
from ...layers.calls import forward_call
from ...layers.layer import Layer
from ...layers.operations.base import Operation
from ...layers.operations.gated import GatedOperation
from ...layers.operations.linear import LinearOperation
from ...layers.operations.norm import NormOperation
from ...steps.norm import NormOptions
from .. import direct
from ..spec import parse_spec


class FusedSpec(NamedTuple):
    """Describes a fused call, whose tensors are named by the slots of a layer's operation.

    The operator takes each field.
    """

    options: str = ""  # of the module with the weight, or with up's. Without any, the call is a norm alone
    gate_options: str = ""  # where the gate has a weight of its own
    gate_activation: str = ""
    normed: bool = False
    eps: float = 0.0
    offset: float = 0.0


@functools.lru_cache(4096)
def _operation_for(recipe: FusedSpec) -> tuple[Operation, dict[str, Format | None]]:
    """Returns the operation that a fused call runs, and the formats of its weights by role."""
    norm = NormOptions(recipe.eps, recipe.offset) if recipe.normed else None
    if norm and not recipe.options:
        return NormOperation.of(norm), {}
    up, up_format = direct.operation_for(recipe.options)
    if not recipe.gate_activation:
        return LinearOperation.of(up.request._replace(norm=norm), up.tune, False), {"weight": up_format}
    gate, gate_format = direct.operation_for(recipe.gate_options or recipe.options)
    gate = LinearOperation.of(gate.request._replace(activation=recipe.gate_activation), gate.tune, False)
    formats = {"gate.weight": gate_format, "up.weight": up_format} if recipe.gate_options else {"weight": up_format}
    return GatedOperation.of(gate, up, norm), formats


def _operands(recipe: FusedSpec, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    formats = _operation_for(recipe)[1]
    return {role: direct.operand(tensor, formats.get(role)) for role, tensor in tensors.items()}


def recipe_for(recipe: FusedSpec, dtype: torch.dtype, beside: Tensor) -> FusedSpec:
    """Returns the recipe with the options that its layers take for this dtype and device."""
    options, gate_options = (each and direct.options_for(each, dtype, beside) for each in recipe[:2])
    return recipe._replace(options=options, gate_options=gate_options)


def _run_directly(recipe: FusedSpec, tensors: Mapping[str, Tensor]) -> Tensor:
    values = [*tensors.values()]
    if values[0].dtype is torch.float32:
        recipe = recipe_for(recipe, torch.float32, values[0])
    key = recipe, values[0].numel(), values[-1].numel(), *tensors
    if found := direct.find(key, values):
        call, held, pointers = found
    else:
        operation, formats = _operation_for(recipe)
        held, pointers, signature = reading = read(tensors, _operands(recipe, tensors).values())
        call = forward_call(operation, signature, None, False, True)
        direct.remember(key, call, reading, values, formats)
    call.run(held, pointers)
    return held["out"]


@torch.library.custom_op("pycublaslt::fused", mutates_args=())
def fused_op(
    tensors: list[Tensor],
    roles: str,
    options: str,
    gate_options: str,
    gate_activation: str,
    normed: bool,
    eps: float,
    offset: float,
) -> Tensor:
    """Runs a fused call, which has no derivative. `roles` names the tensors, separated by spaces."""
    with torch.no_grad():
        recipe = FusedSpec(options, gate_options, gate_activation, normed, eps, offset)
        return _run_directly(recipe, dict(zip(roles.split(), tensors)))


@fused_op.register_fake
def _fused_fake(tensors: list[Tensor], roles: str, *fields: Any) -> Tensor:
    given = dict(zip(roles.split(), tensors))
    return given["x"].new_empty((*given["x"].shape[:-1], _features(FusedSpec(*fields), given)[0]))


def _features(recipe: FusedSpec, tensors: Mapping[str, Tensor]) -> tuple[int, int]:
    """Returns the number of features of the result and of x."""
    if not recipe.options:
        return len(tensors["gain"]), len(tensors["gain"])
    packed = parse_spec(recipe.options).weight_format
    n, k = (packed.n, packed.k) if packed else tensors["up.weight" if recipe.gate_options else "weight"].shape
    return n // 2 if recipe.gate_activation and not recipe.gate_options else n, k


def run(recipe: FusedSpec, tensors: Mapping[str, Tensor]) -> Tensor:
    """Runs a fused call. `tensors` start with "x" and any "residual", and end with a weight if there is one."""
    if torch.compiler.is_compiling():
        return fused_op(list(tensors.values()), " ".join(tensors), *recipe)
    return _run_directly(recipe, tensors)


class FusedLayer(Layer):
    """A fused call's parameters as a layer, for warming up."""

    def __init__(self, recipe: FusedSpec, parameters: Mapping[str, Tensor]) -> None:
        super().__init__(None, _operands(recipe, parameters))
        self._operation = _operation_for(recipe)[0]
        self.out_features, self.in_features = _features(recipe, parameters)
