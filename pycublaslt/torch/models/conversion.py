"""Turns a model's linear layers into `Linear`, in place."""

import collections
import contextlib
import gc
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from ...arguments import check_type
from ...dtypes import dtype
from ...errors import ArgumentError, OutOfMemoryError
from ...planning.matmul import TuneLike
from ...policies import NoWeightQuant, QuantPolicy
from ...precision import PrecisionLike
from ...problem.request import check_precision_suits
from ...quant.assembly import check_shape
from ...quant.quantizer import DEFAULT_SCALING, check_policy, check_scaling
from ...runtime import cuda
from .. import weight_bytes
from ..annotations import DuckModule
from ..calibration import samples
from ..layer_types import holds_codes, is_quantized
from ..spec import LayerSpec
from . import tree
from .calibrating import Target, calibrate
from .experts import check_spec
from .installing import convert_layers, finish, install, quantized
from .selection import Selection, heads_of


def check_quantizable(name: str, weight: torch.Tensor, part: str = "weight") -> None:
    """Raises unless a tensor can be quantized. Any `part` other than "weight" is a 3-D weight of experts."""
    name = f"{name}.{part}"
    if weight.device.type not in ("cpu", "cuda") or type(weight.data) is not torch.Tensor:
        raise ArgumentError(f"model: {name} is on {weight.device}, or is not a plain tensor; load it, or use fill")
    check_shape(name, tuple(weight.shape if part == "weight" else weight.shape[1:]))
    check_type(name, dtype(weight.dtype, name))
    with cuda.translated():
        extremes = torch.stack(weight_bytes.where_there_is_room(weight.detach()).aminmax()).cpu()
    if not extremes.float().isfinite().all():
        raise ArgumentError(f"model: {name} is not finite, so it cannot be quantized; pass it in skip=")


@contextlib.contextmanager
def _dense_on_host(modules: list[DuckModule]) -> Iterator[None]:
    """Lets go of their dense weight's GPU memory. After a failure they have it back."""
    dense = modules[0].weight
    parked = nn.Parameter(dense.detach().cpu(), dense.requires_grad)
    original, storage, device = weakref.ref(dense), weakref.ref(dense.untyped_storage()), dense.device
    geometry = dense.storage_offset(), dense.shape, dense.stride()
    del dense
    for module in modules:
        module.weight = parked
    gc.collect()  # a failed attempt's frames may still refer to it
    try:
        yield
    except BaseException:
        if (dense := original()) is None:
            kept = storage()  # by a view, as in a state_dict
            values = parked.to(device) if kept is None else parked.new_empty(0, device=device).set_(kept, *geometry)
            dense = nn.Parameter(values.detach(), parked.requires_grad)
        for module in (module for module in modules if not module.is_quantized):
            module.weight = dense
        raise


def _quantize(modules: list[DuckModule], policy: QuantPolicy, scaling: str) -> None:
    def give(weight: Any) -> None:
        for module in modules:
            install(module, {"weight": weight}, module.spec)

    device = modules[0].weight.device
    try:
        return give(quantized(modules[0].weight, policy, scaling))
    except OutOfMemoryError:
        if device.type == "cpu":
            raise
    with _dense_on_host(modules):  # the CPU gives the same bits, and the result takes the dense weight's place
        give(quantized(modules[0].weight, policy, scaling).to(device))


def _quantize_all(groups: list[list[nn.Module]], policy: QuantPolicy, scaling: str) -> None:
    """Quantizes one weight at a time, so that each dense one is freed before the next is packed.

    A group shares its weight.
    """
    for done, modules in enumerate(groups):
        try:
            with cuda.translated():
                _quantize(modules, policy, scaling)
        except OutOfMemoryError as error:
            raise cuda.out_of_memory(
                f"out of memory after {done} of {len(groups)} weights. Every layer works; free some memory, or any "
                f"other references to the dense weights, and call convert again for the rest ({error})"
            ) from None


def check_policies(spec: LayerSpec, **policies: object) -> None:
    """Raises unless each argument is None or a policy that can run with the options' precision."""
    for name, policy in policies.items():
        if policy is not None:
            check_policy(policy, name)
        if isinstance(policy, QuantPolicy):
            check_precision_suits(spec.precision.precision, policy)


def heads_to_quantize(model: DuckModule, policy: QuantPolicy) -> list[nn.Module]:
    """Returns the output heads that are still dense, and raises if one of them cannot take the policy."""
    heads = heads_of(model, must_exist=True)
    for head in heads:
        if not is_quantized(head):
            check_quantizable("head", head.weight)
        elif head.weight.policy != policy._stored:
            raise ArgumentError(f"head: the output head is already quantized to {head.weight.policy}; leave out head")
    return [head for head in heads if not is_quantized(head)]


def quantize_heads(heads: list[nn.Module], policy: QuantPolicy, scaling: str, spec: LayerSpec) -> None:
    """Gives each head a quantized weight of its own, so an embedding that was tied to it keeps its values."""
    convert_layers(heads, spec)
    _quantize_all([[head] for head in heads if not is_quantized(head)], policy, scaling)


def _groups_to_quantize(selection: Selection, policy: QuantPolicy) -> list[list[nn.Module]]:
    """Returns the dense layers that the policy applies to, grouped by the weight that they share."""
    groups: dict[int, list[nn.Module]] = collections.defaultdict(list)
    for module in selection.quantized:
        if not is_quantized(module):
            check_quantizable(selection.layers[module], module.weight)
            groups[id(module.weight)].append(module)
        elif module.weight.policy != policy._stored:
            selection.unsupported[selection.layers[module]] = f"quantized already, to {module.weight.policy}"
    return list(groups.values())


def _quantize_experts(selection: Selection, policy: QuantPolicy, scaling: str, spec: LayerSpec) -> None:
    for module, (_, layout) in selection.experts.items():
        if not holds_codes(module):
            names = layout.weight_names
            weights = {name: quantized(getattr(module, name), policy, scaling, layout, name) for name in names}
            install(module, weights, spec, layout)


def head_targets(heads: list[nn.Module], policy: QuantPolicy | NoWeightQuant | None) -> dict[nn.Module, Target]:
    return dict.fromkeys(heads, Target("the output head", policy)) if isinstance(policy, QuantPolicy) else {}


def _targets(
    selection: Selection, groups: list[list[nn.Module]], policy: QuantPolicy | NoWeightQuant | None
) -> dict[nn.Module, Target]:
    """Returns what is to be calibrated. A weight that layers share is not, since it has no one input."""
    if not isinstance(policy, QuantPolicy):
        return {}
    layers = {group[0]: Target(selection.layers[group[0]], policy) for group in groups if len(group) == 1}
    return layers | {module: Target(name, policy, layout) for module, (name, layout) in selection.experts.items()}


def convert(
    model: nn.Module,
    policy: QuantPolicy | NoWeightQuant | None = None,
    *,
    skip: str | Iterable[str] = (),
    head: QuantPolicy | NoWeightQuant | None = None,
    scaling: str = DEFAULT_SCALING,
    calibration: samples.CalibrationLike = None,
    precision: PrecisionLike = None,
    tune: TuneLike = "auto",
    workspace_limit: int | None = None,
) -> nn.Module:
    """Turns each `nn.Linear` and `Conv1D` of a model into a `pycublaslt.torch.Linear`, in place, and returns the model.

    A warning names every layer that stays as it is against the request.

    Args:
        policy: A policy such as `lt.PerGroupInt4()` quantizes the layers' weights and a MoE's experts. Routers, tied
            weights, LoRA adapters and the output head of a transformers model stay dense.
            Without a policy, all weights do.
        skip: The names of layers to leave unchanged, or patterns such as "*_proj".
        head: A policy for the output head of a transformers model. An embedding that is tied to it stays dense.
        scaling: How the scales are chosen, as in `lt.quantize`.
        calibration: Sample inputs, to which each quantized weight is fitted. "self" lets a causal language model sample
            its own text. Otherwise pass token ids [sequences, length], or an iterable of batches: each is a tensor, a
            tuple of the model's arguments, or a mapping of its keywords.
        precision, tune, workspace_limit: The settings of each layer, as in `lt.plan_matmul`.
    """
    spec = LayerSpec.checked(None, precision, tune, workspace_limit)
    check_policies(spec, policy=policy, head=head)
    check_scaling(scaling, policy if isinstance(policy, QuantPolicy) else head)
    calibration = samples.checked(calibration, policy, head)
    selection = Selection(model, skip, isinstance(policy, QuantPolicy))
    groups = _groups_to_quantize(selection, policy) if isinstance(policy, QuantPolicy) else []
    heads = heads_to_quantize(model, head) if isinstance(head, QuantPolicy) else []
    selection.check_not_skipped(heads)
    for module, (name, layout) in selection.experts.items():
        check_spec(spec)
        for part in layout.weight_names:
            check_quantizable(name, getattr(module, part), part)
    samples.check_suits(calibration, tree.unwrapped(model))

    selection.report("convert")
    try:
        if calibration:
            targets = _targets(selection, groups, policy) | head_targets(heads, head)
            calibrate(model, calibration, targets, scaling, spec)
        convert_layers(selection.layers, spec)
        if isinstance(policy, QuantPolicy):
            _quantize_all([group for group in groups if not is_quantized(group[0])], policy, scaling)
            _quantize_experts(selection, policy, scaling, spec)
        if isinstance(head, QuantPolicy):
            quantize_heads(heads, head, scaling, spec)
    finally:
        finish(model)
    return model
