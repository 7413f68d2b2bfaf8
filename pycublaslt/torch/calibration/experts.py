"""Fits each of a module's experts to the tokens that were routed to it."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...quant.weight import QuantizedWeight
from ..annotations import DuckModule
from ..experts.calling import apply_gate
from ..experts.layout import Layout
from ..experts.module import stack_parameters
from ..weight import QuantizedParameter
from .fitting import Statistics, row_factors
from .samples import BATCH_TOKENS


class Routed(NamedTuple):
    """The inputs of a module of experts. The choices are those of the quantized stream."""

    x: Tensor
    z: Tensor
    ids: Tensor
    factors: Tensor  # for each choice, its token's factor times the router's weight


def _tokens_of(expert: int, inputs: Routed) -> list[tuple[Tensor, ...]]:
    """Returns the tokens' rows and their factors, in batches."""
    rows, slots = ((inputs.ids == expert) & (inputs.factors != 0)).nonzero().T
    parts = rows.split(BATCH_TOKENS), inputs.factors[rows, slots, None].split(BATCH_TOKENS)
    return list(zip(*parts)) if len(rows) else []


def fitted_experts(
    module: DuckModule,
    layout: Layout,
    dense: Mapping[str, Tensor],
    batches: Iterable[Routed],
    quantize: Callable[..., QuantizedWeight],
) -> dict[str, QuantizedParameter]:
    """Returns the module's quantized weights by name. `quantize` takes a matrix, and its `hessian`."""
    inputs = Routed(*map(torch.cat, zip(*batches)))
    slots = layout.by_slot({**dense, **{name: getattr(module, name) for name in layout.bias_names}})
    firsts, dtype = layout.projections[:-1], dense["down_proj"].dtype

    def fitted(expert: int) -> list[QuantizedWeight]:
        tokens, weights = _tokens_of(expert, inputs), [slots[f"{name}.weight"][expert] for name in firsts]
        biases = [slots[f"{name}_bias"][expert] if layout.has_bias else None for name in firsts]
        statistics = Statistics(weights)
        for rows, factors in tokens:
            statistics.add(inputs.x[rows], inputs.z[rows], factors)
        moved, hessian = statistics.finished()
        results = [quantize(each, hessian=hessian) for each in moved]

        rounded = [each.dequantize().to(dtype) for each in results]
        statistics = Statistics([slots["down.weight"][expert]])
        for rows, factors in tokens:
            x, z = (
                apply_gate(
                    module,
                    layout,
                    layout.joined([F.linear(stream[rows].to(dtype), *each) for each in zip(own, biases)]),
                )
                for stream, own in ((inputs.x, weights), (inputs.z, rounded))
            )
            statistics.add(x, z, factors * row_factors(x))
        moved, hessian = statistics.finished()
        return [*results, quantize(moved[0], hessian=hessian)]

    by_projection = zip(*map(fitted, range(len(dense["down_proj"]))))
    return stack_parameters(layout, dict(zip(layout.projections, map(QuantizedWeight.stack, by_projection))), dtype)
