"""Prepares all of a model's layers for their calls, together."""

from collections.abc import Hashable, Iterable

import torch
from torch import nn

from ... import dtypes, stored
from ...calls.frameworks import torch_dtype
from ...calls.torch_private import is_any_autocast_enabled
from ...dtypes import DType, DTypeLike
from ...errors import ArgumentError
from ...layers.experts import Experts
from ...layers.layer import Layer
from ...layers.warming import WarmupSpec, warm
from ...planning.matmul import TuneLike
from .. import direct, operators
from ..cuts import with_local_parameters
from ..experts.module import QuantizedExperts
from ..fusion.blocks import fused_calls, fused_mixtures
from ..layer_types import check_model
from ..linear import Linear
from ..parallel import RowParallelLinear
from ..spec import experts_computation, fused_computation


def _types(module: Linear, dtype: DTypeLike, sums_widely: bool) -> tuple[DType, DType]:
    """Returns the dtypes of a layer's input and of its result."""
    own = module.weight.dtype
    element = own if dtype is None else torch_dtype(dtypes.dtype(dtype))
    if cast := operators.autocast_dtype(element, module.weight.device):
        element = result = cast
    else:
        result = torch.promote_types(element, own) if module._answers_in_weight_dtype else element
    return dtypes.dtype(element), dtypes.dtype(torch.promote_types(element, torch.float32) if sums_widely else result)


def _warmup_of_experts(model: nn.Module, module: QuantizedExperts, warmup: WarmupSpec) -> tuple[Experts, WarmupSpec]:
    device_type, element = module.down_proj.device.type, warmup.dtype or getattr(model, "dtype", None)
    if torch.is_autocast_enabled(device_type):
        element = torch.get_autocast_dtype(device_type)
    tensors, options = module.operands()
    layer = direct.layer_of(
        experts_computation(options), {slot: operators.autocast(each) for slot, each in tensors.items()}
    )
    top_k = getattr(getattr(module, "config", None), "num_experts_per_tok", None)
    if module._layout.is_batched or module._layout.has_post_norm:  # these pass each of a token's rows as a token
        each, top_k = layer.count if module._layout.is_batched else top_k or layer._top_k, 1
        most = None if warmup.max_rows is None else each * warmup.max_rows
        warmup = warmup._replace(max_rows=most, rows=tuple(each * rows for rows in warmup.rows))
    return layer._choosing(top_k), warmup._replace(dtype=element and dtypes.dtype(element))


def warm_up(
    model: nn.Module,
    max_rows: int | None = None,
    dtype: DTypeLike = None,
    *,
    rows: Iterable[int] | None = None,
    tune: TuneLike | None = None,
    train: bool = False,
) -> nn.Module:
    """Compiles every kernel that a converted model's layers need, on all cores, and plans their calls.

    Afterwards no such call on the current stream compiles, waits for the GPU or grows scratch. Returns the model.
    If it will run under autocast, call this under it too.

    Args:
        max_rows, rows: Every row count up to the former, or just those of the latter. A layer's rows are the tokens
            of the whole batch.
        dtype: Of the layers' inputs, by default each one's weight's.
        tune: In place of the layers' own. "measure" and "exhaustive" tune now, and leave them with "auto".
        train: For the backward pass too.
    """
    check_model(model)
    warmup = WarmupSpec.checked(max_rows, dtype, rows, tune, False, None, train, None)
    modules = [module for module in model.modules() if isinstance(module, Linear)]
    mixtures = [module for module in model.modules() if isinstance(module, QuantizedExperts)]
    if not modules and not mixtures:
        raise ArgumentError("model has no converted layers; call convert or from_pretrained first")
    summing_widely = {each.local for each in model.modules() if isinstance(each, RowParallelLinear) and each.wide_sums}
    kinds: dict[Hashable, Layer] = {}  # one layer stands for its equals, since under autocast each has a copy
    wanted: list[tuple[Layer, WarmupSpec]] = []

    def want(layer: Layer, types: tuple[DType, DType], **changes: bool) -> Layer:
        layer = kinds.setdefault((layer._operation, *layer._operands().values()), layer)
        wanted.append((layer, warmup._replace(dtype=types[0], out_dtype=types[1], **changes)))  # type: ignore[arg-type]
        return layer

    warmed: dict[Linear, Layer] = {}
    with torch.no_grad(), with_local_parameters(model):
        for call in () if is_any_autocast_enabled() else fused_calls(model):
            types = _types(call.layers[0], dtype, False) if call.layers else _types(modules[0], dtype, False)
            tf32 = direct.uses_tf32(torch_dtype(types[0]), next(iter(call.parameters.values())))
            layer = direct.layer_of(fused_computation(call.recipe, tf32), call.parameters)
            layer = want(layer, types, residual=call.takes_residual, train=False)
            warmed |= dict.fromkeys(call.layers, layer)
        for module in (module for module in modules if train or module not in warmed):
            types = _types(module, dtype, module in summing_widely)
            warmed[module] = want(module._core_layer(torch_dtype(types[0])), types)
        built = [_warmup_of_experts(model, module, warmup) for module in mixtures]
        with_residual = fused_mixtures(model)
        adding = [
            (layer, spec._replace(residual=True))
            for each, (layer, spec) in zip(mixtures, built)
            if each in with_residual
        ]
        warm([*wanted, *built, *adding])
    for mixture, (experts, _) in zip(mixtures, built):
        mixture.retune(stored.tune_to_json(experts._operation.tune))
    for module, layer in warmed.items():
        module._tune_as(layer)
    return model
