"""Which of a model's modules are linear layers, and how each keeps its weight."""

import inspect
import sys
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import nn

from ..errors import ArgumentError, ArgumentTypeError
from .annotations import DuckModule
from .experts.gates import layout_of
from .linear import Linear
from .module import QuantizedModule
from .structure.interpreter import Interpreter, Place

# What a subclass may define, and the operations that its forward may use, and still be replaced by `Linear`.
_REPLACEABLE = {"__init__", "forward", "reset_parameters", "extra_repr", "__repr__"}
_LINEAR_OPERATIONS = {"linear", "matmul", "add", "t", "T"}


def _adds_members(module: nn.Module) -> bool:
    own_classes = [kind for kind in type(module).__mro__ if kind not in nn.Linear.__mro__]
    members = {name for kind in own_classes for name, value in vars(kind).items() if hasattr(value, "__get__")}
    parts = {*module._parameters, *module._buffers, *module._modules}
    takes_more = len(inspect.signature(type(module).forward).parameters) != 2
    return bool(members - _REPLACEABLE or parts - {"weight", "bias"} or takes_more)


def twin_of(module: nn.Module, **changes: Any) -> nn.Module:
    """Returns a shallow copy of a module, with these attributes replaced."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), **changes)
    return twin


def _computes_linear(module: nn.Module) -> bool:
    """Whether a subclass's forward pass is a linear layer's, and depends on no setting that converting would drop."""
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (
        torch.randn(shape, dtype=torch.float64, device="cpu", generator=generator) for shape in ((2, 3, 5), (7, 5), 7)
    )
    bias = None if module.bias is None else bias
    interpreter = Interpreter({"": module}, _LINEAR_OPERATIONS, {"weight": weight, "bias": bias})
    y = interpreter.result_of(type(module).forward, Place(""), x)
    if interpreter.reads.of_modes or any(name != "bias" for _, name, _ in interpreter.reads.of_modules):
        return False
    is_alike = isinstance(y, torch.Tensor) and y.shape == (2, 3, 7)
    return is_alike and torch.allclose(y, F.linear(x, weight, bias), rtol=1e-12, atol=1e-12)


def _conv1d() -> Any:
    return getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", ())


def is_transposed(module: nn.Module) -> bool:
    """Whether it is a Conv1D of transformers, whose weight is [K, N]."""
    return type(module) is _conv1d()


def is_stored_transposed(module: nn.Module) -> bool:
    """Whether its `state_dict` has a dense weight as [K, N], as that of a Conv1D has even once it is converted."""
    return module._was_conv1d if isinstance(module, Linear) else is_transposed(module)


def is_linear(module: nn.Module) -> bool:
    """Whether pycublaslt's module can take its place."""
    if type(module) is nn.Linear or isinstance(module, Linear) or is_transposed(module):
        return True
    if not isinstance(module, nn.Linear) or type(module) is nn.modules.linear.NonDynamicallyQuantizableLinear:
        return False  # the latter belongs to MultiheadAttention, which never calls it
    return not _adds_members(module) and _computes_linear(module)


def why_not_linear(name: str, module: nn.Module) -> str | None:
    """Returns why `convert` cannot take a module that a user may expect it to, or None for any other module."""
    if isinstance(module, nn.MultiheadAttention) or type(module) is nn.modules.linear.NonDynamicallyQuantizableLinear:
        return "part of a MultiheadAttention"
    if isinstance(module, (nn.Linear, _conv1d())):
        return "a subclass that does more than a linear layer"
    matrices = [each for each in module.parameters(recurse=False) if each.dim() > 1]
    words = f"{name} {type(module).__name__}".lower()
    if not matrices or holds_codes(module) or "expert" not in words or words.endswith("norm"):
        return None
    return "stacked experts" if layout_of(module) else "stacked experts of an unsupported kind"


def is_quantized(module: nn.Module) -> TypeGuard[Linear]:
    return isinstance(module, Linear) and module.is_quantized


def holds_codes(module: nn.Module) -> TypeGuard[QuantizedModule]:
    return isinstance(module, QuantizedModule) and module.is_quantized


def weight_of(module: DuckModule) -> Any:
    """Returns a layer's weight as [N, K], detached from autograd."""
    return module.weight.detach().t() if is_transposed(module) else module.weight.detach()


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"model: got {type(model).__name__}; pass a torch.nn.Module")


def linear_layers(model: nn.Module) -> dict[str, DuckModule]:
    """Returns a model's linear layers by name. A shared one comes under each of its names."""
    check_model(model)
    return {name: module for name, module in model.named_modules(remove_duplicate=False) if is_linear(module)}


def check_convertible(name: str, module: nn.Module) -> None:
    computed = "weight" not in module._parameters
    if computed or "forward" in vars(module):
        cause = "computes its weight in a hook" if computed else "has had its forward replaced, as by offloading"
        raise ArgumentError(f"model: the layer {name!r} {cause}; undo that, or pass it in skip=")
