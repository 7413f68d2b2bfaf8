"""Turns a model's linear layers into ours, in place."""

import collections
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ..dtypes import dtype
from ..errors import ArgumentError, ArgumentTypeError
from ..planning.matmul import TuneLike
from ..policies import NoWeightQuant, QuantPolicy
from ..precision import PrecisionLike
from ..quant.assembly import check_shape
from ..quant.quantizer import check_policy, quantize
from ..request import check_precision_suits, check_type
from ..selection import skipped
from .linear import Linear
from .operators import Options

_FUSED_PATHS = {nn.TransformerEncoderLayer: "activation_relu_or_gelu", nn.TransformerEncoder: "use_nested_tensor"}


def is_transposed(module: nn.Module) -> bool:
    """Whether a dense weight of it is [K, N]."""
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
    return module.transposed if type(module) is Linear else type(module) is conv1d


def is_linear(module: nn.Module) -> bool:
    """Subclasses do not count, since they may compute anything."""
    return type(module) in (nn.Linear, Linear) or is_transposed(module)


def is_quantized(module: nn.Module) -> bool:
    return type(module) is Linear and module.is_quantized


def weight_of(module: nn.Module) -> Any:
    """[N, K], without a gradient."""
    if is_quantized(module):
        return module.weight
    return module.weight.detach().t() if is_transposed(module) else module.weight.detach()


def linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    """A shared one comes under each of its names."""
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"model: got {type(model).__name__}; pass a torch.nn.Module")
    return {name: module for name, module in model.named_modules(remove_duplicate=False) if is_linear(module)}


def check_convertible(name: str, module: nn.Module) -> None:
    computed = "weight" not in module._parameters and not is_quantized(module)
    if computed or "forward" in vars(module):
        cause = "computes its weight in a hook" if computed else "has had its forward replaced, as by offloading"
        raise ArgumentError(f"model: the layer {name!r} {cause}; undo that, or name it in skip")


def make_ours(module: nn.Module, options: Options) -> None:
    """By changing its class, which keeps its parameters, hooks and mode, and every reference to it."""
    if type(module) is Linear:
        former = Options.from_text(module.options)
        options = options._replace(activation=former.activation, layout=former.layout)
    else:
        module.out_features, module.in_features = weight_of(module).shape
        module.transposed, module.__class__ = is_transposed(module), Linear
    module.options = options.to_text()


def leave_fused_paths(model: nn.Module) -> None:
    """In evaluation, torch's own encoders read their linear layers' weights instead of calling them."""
    for module in model.modules():
        for kind, switch in _FUSED_PATHS.items():
            if isinstance(module, kind) and any(type(inner) is Linear for inner in module.modules()):
                setattr(module, switch, False)


def _check_quantizable(name: str, weight: torch.Tensor) -> None:
    if weight.device.type not in ("cpu", "cuda") or type(weight.data) is not torch.Tensor:
        raise ArgumentError(f"model: {name}.weight is on {weight.device}, or is no plain tensor; load it, or use fill")
    check_shape(f"{name}.weight", tuple(weight.shape))
    check_type(f"{name}.weight", dtype(weight.dtype, f"{name}.weight"))
    if not torch.stack(weight.detach().aminmax()).float().isfinite().all():
        raise ArgumentError(f"model: {name}.weight is not finite, so it cannot be quantized; name it in skip")


def convert(
    model: nn.Module,
    policy: QuantPolicy | NoWeightQuant | None = None,
    *,
    skip: str | Iterable[str] = (),
    precision: PrecisionLike = None,
    tune: TuneLike = "auto",
    workspace_limit: int | None = None,
) -> nn.Module:
    """Converts each `nn.Linear` and `Conv1D` that `skip` does not name, and returns the model.

    With a policy, their weights are quantized, but for those tied to a module that is not converted.
    """
    options, layers = Options.checked(None, precision, tune, workspace_limit), linear_layers(model)
    check_policy(NoWeightQuant() if policy is None else policy)
    left = {layers[name] for name in skipped(layers, skip)}
    chosen = {module: name for name, module in layers.items() if module not in left}
    if not layers:
        raise ArgumentError("model has no nn.Linear or Conv1D to convert; subclasses of them are left as they are")
    for module, name in chosen.items():
        check_convertible(name, module)

    sharing: dict[tuple[int, bool], list[nn.Module]] = collections.defaultdict(list)
    if isinstance(policy, QuantPolicy):
        check_precision_suits(options.precision.precision, policy)
        tied = {id(p) for module in model.modules() if module not in chosen for p in module.parameters(recurse=False)}
        for module, name in chosen.items():
            if "weight" in module._parameters and id(module.weight) not in tied:
                _check_quantizable(name, module.weight)
                sharing[id(module.weight), is_transposed(module)].append(module)

    for module in chosen:
        make_ours(module, options)
    leave_fused_paths(model)
    for modules in sharing.values():  # one at a time, so that each dense weight is freed before the next is packed
        weight = quantize(weight_of(modules[0]), policy)  # type: ignore[arg-type]
        for module in modules:
            module._adopt(weight)
    return model
