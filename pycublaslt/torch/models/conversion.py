"""Turns a model's linear layers into ours, in place."""

import collections
import contextlib
import gc
import warnings
import weakref
from collections.abc import Iterable, Iterator

import torch
from torch import nn

from ...arguments import check_type
from ...checkpoints.selection import routers, skipped
from ...dtypes import dtype
from ...errors import ArgumentError, OutOfMemoryError
from ...planning.matmul import TuneLike
from ...policies import NoWeightQuant, QuantPolicy
from ...precision import PrecisionLike
from ...problem.request import check_precision_suits
from ...quant.assembly import check_shape
from ...quant.quantizer import check_policy, check_scaling, quantize
from ...quant.weight import QuantizedWeight
from ...runtime import cuda
from .. import weight_bytes
from ..experts.layout import layout_of
from ..experts.module import QuantizedExperts
from ..kinds import (
    check_convertible,
    holds_codes,
    is_quantized,
    is_stored_transposed,
    is_transposed,
    linear_layers,
    weight_of,
    why_not_linear,
)
from ..linear import Linear, transpose_in_place
from ..names import by_cause
from ..options import Options
from . import experts
from .transformers_rules import kept_in_float32, prepare_saving

_FUSED_PATHS = {nn.TransformerEncoderLayer: "activation_relu_or_gelu", nn.TransformerEncoder: "use_nested_tensor"}


def make_ours(module: nn.Module, options: Options) -> None:
    """Changes a layer's class, which keeps its parameters, hooks and mode, and every reference to it.

    The caller must transpose or replace the weight of a Conv1D, which may be shared or not loaded yet.
    """
    if isinstance(module, Linear):
        former = Options.from_text(module.options)
        options = options._replace(activation=former.activation, weight_format=former.weight_format)
    else:
        module.out_features, module.in_features = weight_of(module).shape
        module._was_conv1d, module.__class__ = is_transposed(module), Linear
    module.options = options.to_text()


def make_all_ours(modules: Iterable[nn.Module], options: Options) -> None:
    """Converts layers that have their weights. Those of Conv1D layers become [N, K], on the same memory."""
    modules = list(modules)
    weights = {id(module.weight): module.weight for module in filter(is_transposed, modules)}
    for module in modules:
        make_ours(module, options)
    for weight in weights.values():
        transpose_in_place(weight)


def assign_dense(layer: nn.Module, values: torch.Tensor) -> None:
    """Gives a layer the values [N, K] as a new parameter, so that whatever was tied to the old one keeps its values."""
    values = values.t().contiguous().t() if is_stored_transposed(layer) else values.contiguous()
    layer.weight = nn.Parameter(values.t() if is_transposed(layer) else values, layer.weight.requires_grad)


def dequantize(model: nn.Module, dtype: torch.dtype | None = None) -> bool:
    """Makes every quantized weight dense, by default in its own dtype. Returns whether there was any."""
    modules = list(filter(holds_codes, model.modules()))
    for module in modules:
        if isinstance(module, QuantizedExperts):
            module.make_dense(dtype)
        else:
            assign_dense(module, module.weight.dequantize().to(dtype or module.weight.dtype))
    return bool(modules)


def suit_to_model(model: nn.Module) -> None:
    """Adapts a model to those of its layers that are ours, and them to it."""
    for module in model.modules():
        # In evaluation, torch's own encoders read their linear layers' weights instead of calling them.
        for kind, switch in _FUSED_PATHS.items():
            if isinstance(module, kind) and any(isinstance(inner, Linear) for inner in module.modules()):
                setattr(module, switch, False)
        # PEFT has noted which way the weight of an adapted Conv1D lay.
        if isinstance(module._modules.get("base_layer"), Linear) and vars(module).get("fan_in_fan_out"):
            module.fan_in_fan_out = False
    # The model would cast such a layer's input to float32, but only if the weight were a tensor.
    for module in kept_in_float32(model):
        if is_quantized(module) and module.weight.dtype is torch.float32:
            module._answers_in_weight_dtype = True
    prepare_saving()


def check_quantizable(name: str, weight: torch.Tensor, part: str = "weight") -> None:
    """Another `part` is a stack of weights."""
    name = f"{name}.{part}"
    if weight.device.type not in ("cpu", "cuda") or type(weight.data) is not torch.Tensor:
        raise ArgumentError(f"model: {name} is on {weight.device}, or is no plain tensor; load it, or use fill")
    check_shape(name, tuple(weight.shape if part == "weight" else weight.shape[1:]))
    check_type(name, dtype(weight.dtype, name))
    with cuda.translated():
        extremes = torch.stack(weight_bytes.where_there_is_room(weight.detach()).aminmax()).cpu()
    if not extremes.float().isfinite().all():
        raise ArgumentError(f"model: {name} is not finite, so it cannot be quantized; name it in skip")


def _give(modules: list[nn.Module], weight: QuantizedWeight) -> None:
    tensor = weight_bytes.as_tensor(weight)
    for module in modules:
        module._hold(tensor, weight._format)


@contextlib.contextmanager
def _dense_on_host(modules: list[nn.Module]) -> Iterator[None]:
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


def _quantize(modules: list[nn.Module], policy: QuantPolicy, scaling: str) -> None:
    device = modules[0].weight.device
    try:
        with weight_bytes.in_torch_memory():
            return _give(modules, quantize(weight_of(modules[0]), policy, scaling=scaling))
    except OutOfMemoryError:
        if device.type == "cpu" or modules[0].is_quantized:
            raise
    with _dense_on_host(modules):  # the host gives the same bits, and the result takes the dense weight's place
        on_host = quantize(weight_of(modules[0]), policy, scaling=scaling)
        with weight_bytes.in_torch_memory():
            _give(modules, on_host.to(str(device)))


def _quantize_all(groups: list[list[nn.Module]], policy: QuantPolicy, scaling: str) -> None:
    """One weight at a time, so that each dense one is freed before the next is packed. A group shares its weight."""
    for done, modules in enumerate(groups):
        try:
            with cuda.translated():
                _quantize(modules, policy, scaling)
        except OutOfMemoryError as error:
            raise cuda.out_of_memory(
                f"out of memory after {done} of {len(groups)} weights. Every layer works; free some memory, or any "
                f"other references to the dense weights, and call convert again for the rest ({error})"
            ) from None


class Selection:
    """The layers that a conversion takes, each with its name, and those that it leaves."""

    def __init__(self, model: nn.Module, skip: str | Iterable[str], quantizes: bool) -> None:
        """Stacked experts are taken only to be quantized, and come with their layouts."""
        layers, self._modules = linear_layers(model), dict(model.named_modules(remove_duplicate=False))
        others = {name: module for name, module in self._modules.items() if name not in layers}
        layouts = {name: layout for name, module in others.items() if quantizes and (layout := layout_of(module))}
        causes = {name: why_not_linear(name, module) for name, module in others.items() if name not in layouts}
        self.unchanged = {name: cause for name, cause in causes.items() if cause}
        converted = [name for name, module in others.items() if isinstance(module, QuantizedExperts)]
        self._skipped = {
            self._modules[name] for name in skipped([*self.unchanged, *layouts, *converted, *layers], skip)
        }
        self.chosen = {module: name for name, module in layers.items() if module not in self._skipped}
        left = dict.fromkeys(self._tied_across(model), "a Conv1D that is tied to another kind of module")
        self.unchanged |= {self.chosen.pop(module): cause for module, cause in left.items()}
        self.routers = {layers[name] for name in routers(self._modules) if quantizes and name in layers}
        self.experts = {others[n]: (n, layout) for n, layout in layouts.items() if others[n] not in self._skipped}
        self.unchanged |= dict.fromkeys(converted if quantizes else (), "quantized already")
        if not layers and not layouts:
            found = "".join(f"; {name or 'it'} is {cause}" for name, cause in list(self.unchanged.items())[:1])
            raise ArgumentError(f"model has no nn.Linear or Conv1D to convert{found}")
        for module, name in self.chosen.items():
            check_convertible(name, module)
        for name, _ in (each for module, each in self.experts.items() if "forward" in vars(module)):
            raise ArgumentError(f"model: {name!r} has had its forward replaced, as by offloading; name it in skip")

    def _tied_across(self, model: nn.Module) -> list[nn.Module]:
        """Returns the chosen Conv1D layers whose weight another module needs to stay [K, N]."""
        turned = [module for module in self.chosen if is_transposed(module)]
        others = set(model.modules()) - set(turned)
        kept = {id(each) for module in others for each in module.parameters(recurse=False)} if turned else set()
        return [module for module in turned if id(module.weight) in kept]

    def report(self, actor: str) -> None:
        """Warns of what stays as it is against the request, and keeps the causes for `summary`."""
        unasked = {name: cause for name, cause in self.unchanged.items() if self._modules[name] not in self._skipped}
        if unasked:
            listed = by_cause(unasked)
            warnings.warn(
                f"{actor} leaves these weights as they are: {listed}. Name them in skip to agree", stacklevel=3
            )
        for name, cause in unasked.items():
            self._modules[name]._why_dense = cause
        for module in self._skipped:
            module._why_dense = "named in skip"


def convert(
    model: nn.Module,
    policy: QuantPolicy | NoWeightQuant | None = None,
    *,
    skip: str | Iterable[str] = (),
    scaling: str = "absmax",
    precision: PrecisionLike = None,
    tune: TuneLike = "auto",
    workspace_limit: int | None = None,
) -> nn.Module:
    """Turns each `nn.Linear` and `Conv1D` of a model into our `Linear`, in place, and returns the model.

    A warning names every layer that stays as it is against the request.

    Args:
        policy: Such as `lt.PerGroupInt4()`, to quantize their weights, and stacked experts too. Without one they
            stay dense.
        skip: The names of layers to leave, such as "lm_head".
        scaling: As in `lt.quantize`.
        precision, tune, workspace_limit: Each layer's, as in `lt.plan_matmul`.
    """
    options = Options.checked(None, precision, tune, workspace_limit)
    check_policy(NoWeightQuant() if policy is None else policy)
    check_scaling(scaling, policy)
    selection = Selection(model, skip, isinstance(policy, QuantPolicy))
    chosen, unchanged = selection.chosen, selection.unchanged

    sharing: dict[int, list[nn.Module]] = collections.defaultdict(list)
    if isinstance(policy, QuantPolicy):
        check_precision_suits(options.precision.precision, policy)
        tied = {id(p) for module in model.modules() if module not in chosen for p in module.parameters(recurse=False)}
        for module, name in chosen.items():
            if is_quantized(module):
                if module.weight.policy != policy._stored:
                    unchanged[name] = f"quantized already, to {module.weight.policy}"
            elif module in selection.routers:
                module._why_dense = "a router"
            elif id(module.weight) in tied:
                unchanged[name] = "dense, since tied to a module that is not converted"
            else:
                check_quantizable(name, module.weight)
                sharing[id(module.weight)].append(module)
        for module, (name, layout) in selection.experts.items():
            experts.check_options(options)
            for part in layout.weight_names:
                check_quantizable(name, getattr(module, part), part)

    selection.report("convert")
    make_all_ours(chosen, options)
    try:
        if isinstance(policy, QuantPolicy):
            _quantize_all(list(sharing.values()), policy, scaling)
            for module, (_, layout) in selection.experts.items():
                experts.quantize_in_place(module, layout, policy, scaling, options)
    finally:
        suit_to_model(model)
    return model
