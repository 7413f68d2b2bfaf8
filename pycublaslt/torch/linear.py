"""The drop-in module."""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..dtypes import DTypeLike
from ..errors import ArgumentError, ArgumentTypeError, Error
from ..planning.matmul import TuneLike
from ..precision import PrecisionLike
from ..quant import plain
from ..quant.transfers import to_framework, to_host
from ..quant.weight import QuantizedWeight
from ..runtime.devices import HOST, parse_device
from . import operators, packed
from .operators import Options, as_json


def as_parameter(name: str, tensor: Any) -> nn.Parameter:
    if not isinstance(tensor, Tensor):
        raise ArgumentTypeError(f"{name}: got {type(tensor).__name__}; pass a torch tensor")
    return tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor.detach(), tensor.is_floating_point())


def _plain_tensors(weight: QuantizedWeight) -> dict[str, Tensor]:
    return {name: to_framework(array, "torch", HOST) for name, array in plain.to_arrays(weight).items()}


def _from_plain_tensors(tensors: Mapping[str, Tensor], device: torch.device) -> QuantizedWeight:
    arrays = {name: to_host(name, tensor) for name, tensor in tensors.items()}
    return plain.from_arrays(arrays, parse_device(device), "torch")


class Linear(nn.Module):
    """`activation(x @ weight.T + bias)`, with the arguments of `torch.nn.Linear` and the options of `lt.Linear`.

    `weight` is a parameter or a `QuantizedWeight`. The latter's bytes are also the buffer `packed`.
    """

    weight: Any
    options: str  # what the operators take
    transposed = False  # a dense weight is [K, N], as in transformers' Conv1D

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = None,
        precision: PrecisionLike = None,
        tune: TuneLike = "auto",
        workspace_limit: int | None = None,
    ) -> None:
        super().__init__()
        self.options = Options.checked(activation, precision, tune, workspace_limit).to_text()
        initialised = nn.Linear(in_features, out_features, bias, device, dtype)
        self.in_features, self.out_features, self.weight = in_features, out_features, initialised.weight
        self.register_parameter("bias", initialised.bias)

    @classmethod
    def from_weight(cls, weight: Tensor | QuantizedWeight, bias: Tensor | None = None, **options: Any) -> Self:
        """Shares a dense `weight` [N, K] and the bias, and copies a quantized weight."""
        weight = weight if isinstance(weight, QuantizedWeight) else as_parameter("weight", weight)
        if len(weight.shape) != 2:
            raise ArgumentError(f"weight has shape {tuple(weight.shape)}; it must be a matrix")
        if bias is not None and (bias := as_parameter("bias", bias)).shape != weight.shape[:1]:
            raise ArgumentError(f"bias has shape {tuple(bias.shape)}; this weight needs ({weight.shape[0]},)")
        module = cls(weight.shape[1], weight.shape[0], False, "meta", None, **options)
        module.weight, module.bias = weight, bias
        return module

    @property
    def activation(self) -> str | None:
        return Options.from_text(self.options).activation

    @property
    def is_quantized(self) -> bool:
        return "packed" in self._buffers

    def forward(self, input: Tensor, *, out_dtype: torch.dtype | None = None) -> Tensor:
        return operators.linear(input, self._operand(), self.bias, self.options, out_dtype)

    def _operand(self) -> Tensor:
        if "packed" in self._buffers:
            return self._buffers["packed"]
        return self.weight.t() if self.transposed else self.weight

    def build(
        self, max_rows: int | None = None, dtype: DTypeLike = None, *, rows: Iterable[int] | None = None, **options: Any
    ) -> Self:
        """Plans, compiles and optionally tunes ahead of the calls, as `lt.Linear.build` does."""
        with torch.no_grad():
            layer = operators.layer_for(self._operand(), self.bias, self.options)
            layer.build(max_rows, dtype, rows=rows, **options)
        self.options = Options.from_text(self.options)._replace(tune=as_json(layer._tune)).to_text()
        return self

    def reset_parameters(self) -> None:
        if not self.is_quantized:
            with torch.no_grad():
                bound = max(self.in_features, 1) ** -0.5
                for parameter in self.parameters(recurse=False):
                    parameter.uniform_(-bound, bound)

    def extra_repr(self) -> str:
        details = [f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"]
        details += [f"activation={self.activation}"] if self.activation else []
        return ", ".join(details + ([f"weight={self.weight.policy}"] if self.is_quantized else []))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and isinstance(value, QuantizedWeight):  # copied, since `load_state_dict` writes in place
            self._adopt(QuantizedWeight.concat([value]))
        elif name == "weight" and self.is_quantized:
            parameter = as_parameter("weight", value)
            del self.weight, self.packed
            self.options = Options.from_text(self.options)._replace(layout=None).to_text()
            self.weight = parameter
        else:
            super().__setattr__(name, value)

    def _adopt(self, weight: QuantizedWeight) -> None:
        """Makes a weight that nobody else holds the module's."""
        if weight.shape != (self.out_features, self.in_features):
            raise ArgumentError(f"weight has shape {weight.shape}; it must have {self.out_features, self.in_features}")
        weight._kind = "torch"
        self._parameters.pop("weight", None)
        self.register_buffer("packed", packed.as_tensor(weight), persistent=False)
        object.__setattr__(self, "weight", weight)
        self.options = Options.from_text(self.options)._replace(layout=weight._layout).to_text()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Serves `to`, `cuda`, `half` and the like, of which a quantized weight follows only the device."""
        if not self.is_quantized:
            return super()._apply(fn, recurse)
        moved = self.weight.to(fn(self.packed.new_empty(0)).device)
        held, self._buffers["packed"] = self.packed, None
        try:
            super()._apply(fn, recurse)
        finally:
            self._buffers["packed"] = held
        if moved is not self.weight:
            self._adopt(moved)
        return self

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        if self.is_quantized:
            destination.update({prefix + name: tensor for name, tensor in _plain_tensors(self.weight).items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Tensor],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        if tensors := {name: state_dict.pop(prefix + name) for name in plain.NAMES if prefix + name in state_dict}:
            device = self._operand().device
            try:
                self._load(_from_plain_tensors(tensors, torch.device("cpu") if device.type == "meta" else device))
            except Error as error:
                error_msgs.append(f"{prefix}weight: {error}")
        elif self.is_quantized and prefix + "weight" in state_dict:  # an error even where unknown keys are allowed
            error_msgs.append(f"{prefix}weight is dense, but the module is quantized; load it before converting")
        elif self.is_quantized:
            missing_keys += [prefix + name for name in plain.REQUIRED]
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _load(self, weight: QuantizedWeight) -> None:
        """In place where the format allows, so that captured graphs see it."""
        if not self.is_quantized or weight._layout is not self.weight._layout:
            return self._adopt(weight)
        self.packed.copy_(packed.as_tensor(weight))
        self.weight._global_scale = weight._global_scale
        if self.packed.is_cuda:  # a weight is complete before any kernel reads it
            torch.cuda.current_stream(self.packed.device).synchronize()

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if self.is_quantized:  # an empty tensor carries the device, so that `map_location` applies
            state["weight"], state["_buffers"] = _plain_tensors(self.weight), copy.copy(self._buffers)
            state["_buffers"]["packed"] = self.packed.new_empty(0)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.is_quantized:
            self._adopt(_from_plain_tensors(self.weight, self.packed.device))
