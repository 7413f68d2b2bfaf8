"""The drop-in module."""

import copy
import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from .. import dtypes, stored
from ..calls.frameworks import torch_dtype
from ..dtypes import DTypeLike
from ..errors import ArgumentError, ArgumentTypeError, Error, UnsupportedError
from ..formats import Format
from ..planning.matmul import TuneLike
from ..precision import PrecisionLike
from ..quant import plain
from ..quant.weight import QuantizedWeight
from ..runtime.devices import check_device_name
from . import direct, joined, operators, state, weight_bytes
from .packed_buffer import Holding, hold, move, unguarded
from .spec import LayerSpec, parse_spec
from .weight import view_of

# While pickling, by the id of a buffer `packed` and a part: the empty tensor that stands for it, so that ties survive.
_stand_ins: weakref.WeakValueDictionary[tuple[int, joined.Part | None], Tensor] = weakref.WeakValueDictionary()
_upright: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()  # unpickled weights, by their ids
# The private attributes that a pickle holds, with their keys there.
_PICKLED = {
    "_was_conv1d": "was_conv1d",
    "_weight_dtype": "weight_dtype",
    "_answers_in_weight_dtype": "answers_in_weight_dtype",
    "_why_dense": "why_dense",
}


def transpose_in_place(weight: Tensor) -> None:
    """Makes a parameter its own transpose, on the same memory, so that whatever refers to it still does."""
    gradient, weight.grad = weight.grad, None
    weight.data = weight.data.t()
    weight.grad = None if gradient is None else gradient.t()


def as_parameter(name: str, tensor: Any) -> nn.Parameter:
    if not isinstance(tensor, Tensor):
        raise ArgumentTypeError(f"{name}: got {type(tensor).__name__}; pass a torch tensor")
    return tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor.detach(), tensor.is_floating_point())


def _jagged_like(x: Any, values: Tensor) -> Tensor:
    """Returns the jagged tensor that has these values, and the sequences of `x`."""
    jagged_dim = next(
        dim for dim, size in enumerate(x.shape) if isinstance(size, torch.SymInt) and size.node.is_nested_int()
    )
    return torch.nested.nested_tensor_from_jagged(values, x.offsets(), x.lengths(), jagged_dim)


class Linear(nn.Linear):
    """Computes `activation(x @ weight.T + bias)`.

    It takes the arguments of `torch.nn.Linear` and the options of `lt.Linear`.

    `weight` is a parameter, or a `QuantizedWeight` that is a view of the buffer `packed`.
    """

    weight: Any
    packed: Tensor
    bias: Any
    _parameters: dict[str, Any]
    _buffers: dict[str, Any]
    spec: LayerSpec
    _weight_spec: LayerSpec  # the spec of a GEMM with the quantized weight alone, outside the module
    _was_conv1d = False  # its state_dict has a dense weight as [K, N], as that of transformers' Conv1D does
    _part: joined.Part | None = None  # with one, `packed` and the options' format are those of a joint weight
    _weight_dtype: Any = None  # what a quantized weight's `dtype` says
    _answers_in_weight_dtype = False  # for a quantized layer that its model keeps in float32 among 16-bit ones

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
        spec = LayerSpec.checked(activation, precision, tune, workspace_limit)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.spec = spec

    @classmethod
    def from_weight(cls, weight: Tensor | QuantizedWeight, bias: Tensor | None = None, **options: Any) -> Self:
        """Shares a dense `weight` [N, K] and the bias, and copies a quantized weight."""
        weight = weight if isinstance(weight, QuantizedWeight) else as_parameter("weight", weight)
        if len(weight.shape) != 2:
            raise ArgumentError(f"weight has shape {tuple(weight.shape)}; it must be a matrix")
        if bias is not None and (bias := as_parameter("bias", bias)).shape != weight.shape[:1]:
            raise ArgumentError(f"bias has shape {tuple(bias.shape)}; this weight needs ({weight.shape[0]},)")
        module = cls(weight.shape[1], weight.shape[0], False, "meta", None, **options)
        module.weight = None  # or its dtype would pass to a quantized weight
        module.bias, module.weight = bias, weight
        return module

    @property
    def activation(self) -> str | None:
        """The name of the activation, if any."""
        return self.spec.activation

    @property
    def is_quantized(self) -> bool:
        """Whether `weight` is a `QuantizedWeight`."""
        return "packed" in self._buffers

    def forward(self, input: Tensor, *, out_dtype: torch.dtype | None = None) -> Tensor:
        """Runs the layer on `input` [..., K]. The result has the input's dtype, or `out_dtype`."""
        if type(input) is not Tensor and isinstance(input, Tensor) and input.layout is torch.jagged:
            return _jagged_like(input, Linear.forward(self, input.values(), out_dtype=out_dtype))
        if self._answers_in_weight_dtype and out_dtype is None and not torch.is_autocast_enabled(input.device.type):
            out_dtype = torch.promote_types(input.dtype, self._weight_dtype)
        if self._part:
            return joined.linear(input, self._operand(), self._parameter("bias"), self.spec.text, self._part, out_dtype)
        return operators.linear(input, self._operand(), self._parameter("bias"), self.spec.text, out_dtype)

    def _parameter(self, name: str) -> Any:
        """Returns the attribute, without the microsecond that a module's `__getattr__` takes."""
        return self._parameters[name] if name in self._parameters else getattr(self, name)

    def _operand(self) -> Tensor:
        if "packed" in self._buffers:
            return unguarded(self._buffers["packed"])
        return self._parameter("weight")

    def build(
        self, max_rows: int | None = None, dtype: DTypeLike = None, *, rows: Iterable[int] | None = None, **options: Any
    ) -> Self:
        """Plans, compiles and optionally tunes ahead of the calls, as `lt.Linear.build` does."""
        with torch.no_grad():
            element = self.weight.dtype if dtype is None else torch_dtype(dtypes.dtype(dtype))
            text = direct.options_for(self.spec.text, element, self._operand())
            layer = direct.layer_for(self._operand(), None if self._part else self.bias, text)
            self._tune_as(layer.build(max_rows, dtype, rows=rows, **options))
        return self

    def _tune_as(self, layer: Any) -> None:
        self.spec = replace(self.spec, tune=stored.tune_to_json(layer._operation.tune))

    def reset_parameters(self) -> None:
        if self.is_quantized:
            raise UnsupportedError("a quantized layer cannot be reset; assign it a dense weight first")
        super().reset_parameters()

    def extra_repr(self) -> str:
        details = [f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"]
        details += [f"activation={self.activation}"] if self.activation else []
        details += [f"weight={self.spec.quantized_format.policy}"] if self.is_quantized else []
        details += [f"precision={precision}"] if (precision := self.spec.describe_precision()) else []
        return ", ".join(details)

    def __getattr__(self, name: str) -> Any:
        if name == "weight" and "packed" in self._buffers:
            shape = self.out_features, self.in_features
            return view_of(self._operand(), self._weight_spec.text, shape, self._weight_dtype, self._part)
        # torch's tools follow the keys of a `state_dict` as attributes.
        if name in plain.NAMES and "packed" in self._buffers and name in (entries := state.state_of(self)):
            return entries[name]
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and isinstance(value, QuantizedWeight):
            if not (self.is_quantized and value is self.weight):
                with weight_bytes.in_torch_memory():  # a copy, since `load_state_dict` writes in place
                    self._adopt(QuantizedWeight.concat([value]))
                self._weight_dtype = getattr(value, "dtype", self._weight_dtype)
        elif name == "weight" and self.is_quantized:
            self._make_dense(as_parameter("weight", value))
        elif name in plain.NAMES and isinstance(value, Tensor) and self.is_quantized:
            raise UnsupportedError(
                f"{name} is a part of a quantized weight, and cannot be replaced alone; use load_state_dict or, in a "
                "functional call, the model's named_parameters and named_buffers"
            )
        else:
            super().__setattr__(name, value)

    def register_parameter(self, name: str, param: Any) -> None:
        if isinstance(param, QuantizedWeight):  # as pruning tries
            raise UnsupportedError("a quantized weight cannot become a parameter; assign the module a dense one first")
        super().register_parameter(name, param)

    def _adopt(self, weight: QuantizedWeight) -> None:
        """Makes the module's a weight that was just made `in_torch_memory`."""
        self._check_shape(weight)
        self._hold(weight_bytes.as_tensor(weight), weight._format)

    def _check_shape(self, weight: QuantizedWeight) -> None:
        if weight.shape != (self.out_features, self.in_features):
            raise ArgumentError(f"weight has shape {weight.shape}; it must have {self.out_features, self.in_features}")

    def _hold(self, tensor: Tensor, weight_format: Format, part: joined.Part | None = None) -> None:
        # Now, since no call can check it during a graph's capture.
        weight_bytes.checked_weight(unguarded(tensor), weight_format)
        dense = self._parameters.pop("weight", None)
        if dense is not None and dense.is_floating_point():
            self._weight_dtype = dense.dtype
        elif self._weight_dtype is None:
            scales_type = torch_dtype(weight_format.view("weight").dtype)
            self._weight_dtype = scales_type if self.bias is None else self.bias.dtype
        hold(self, "packed", tensor, Holding(weight_format, 0, bool(part)))
        self._part = part
        self.spec = replace(self.spec, weight_format=weight_format)
        self._weight_spec = LayerSpec.checked(weight_format=weight_format)

    def _make_dense(self, parameter: nn.Parameter) -> None:
        if parameter.shape != (shape := (self.out_features, self.in_features)):
            raise ArgumentError(f"weight has shape {tuple(parameter.shape)}; it must have {shape}")
        del self.packed
        self._answers_in_weight_dtype, self._part = False, None
        self.spec = replace(self.spec, weight_format=None)
        self._parameters = {"weight": parameter, **self._parameters}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Serves `to`, `cuda`, `half`, `share_memory` and the like, which must not touch the packed bytes' values."""
        if not self.is_quantized:
            return super()._apply(fn, recurse)
        held, operand = self.packed, self._operand()
        sample = fn(torch.empty(1, dtype=self._weight_dtype, device=operand.device))
        check_device_name(sample.device)
        if sample.device != operand.device:
            move(held, sample.device)
        elif sample.is_cpu and sample.is_shared():
            operand.share_memory_()
        self._buffers["packed"] = None
        try:
            super()._apply(fn, recurse)
        finally:
            self._buffers["packed"] = held
        self._weight_dtype = sample.dtype if sample.is_floating_point() else self._weight_dtype
        self._check_ahead()
        return self

    def _check_ahead(self) -> None:
        """Guards a buffer that was copied, and checks its bytes now, since no call can during a graph's capture."""
        if self.is_quantized:
            holding = Holding(self.spec.quantized_format, 0, bool(self._part))
            hold(self, "packed", self._operand(), holding)
            if self._operand().is_cuda:
                weight_bytes.as_weight(self._operand(), holding.format)

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        if self.is_quantized:
            destination.update({prefix + name: tensor for name, tensor in state.state_of(self).items()})
            destination[prefix + "weight"] = state.guard(self._weight_dtype)
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._was_conv1d and "weight" in self._parameters:
            destination[prefix + "weight"] = destination[prefix + "weight"].t()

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
        if state.is_guard(state_dict.get(prefix + "weight")) and prefix + "codes" in state_dict:
            del state_dict[prefix + "weight"]
        if tensors := {name: state_dict.pop(prefix + name) for name in plain.NAMES if prefix + name in state_dict}:
            device = self._operand().device
            if device.type == "meta":  # plain codes are always on the CPU, so only a bias tells where the layer was
                device = state_dict.get(prefix + "bias", next(iter(tensors.values()))).device
            try:
                self._load(state.from_plain_tensors(tensors, device))
            except Error as error:
                raise state.refusal(f"{prefix}weight: {error}", error) from None
        elif self.is_quantized and prefix + "weight" in state_dict:  # an error even where unknown keys are allowed
            raise state.refusal(f"{prefix}weight is dense, but the module is quantized; load it before converting")
        elif self.is_quantized:
            missing_keys += [prefix + name for name in plain.REQUIRED]
        elif self._was_conv1d and getattr(state_dict.get(prefix + "weight"), "ndim", 0) == 2:
            state_dict[prefix + "weight"] = state_dict[prefix + "weight"].t()
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _load(self, weight: QuantizedWeight) -> None:
        """Loads a weight, in place if the format allows, so that captured graphs see the new values."""
        self._check_shape(weight)
        old, weight_format = self._operand(), self.spec.weight_format
        if not (weight_format and joined.overwrite(old, weight_format, self._part, weight)):
            weight_bytes.check_no_graph_breaks(old, weight_format, None)
            self._adopt(weight)

    def __prepare_scriptable__(self) -> NoReturn:
        raise UnsupportedError("torch.jit.script cannot compile this module; use torch.export or torch.jit.trace")

    def _restore(self, attributes: dict[str, Any]) -> Self:
        """Makes a new object the module that has these attributes, which hold the packed bytes as they are."""
        super().__setstate__(attributes)
        self._check_ahead()
        return self

    def __copy__(self) -> Self:
        return object.__new__(type(self))._restore(super().__getstate__())

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo[id(self)] = twin = object.__new__(type(self))
        with torch.inference_mode(False):
            copy.deepcopy(self._buffers.get("packed"), memo)
        return twin._restore(copy.deepcopy(super().__getstate__(), memo))

    def __getstate__(self) -> stored.State:
        """Returns the state with plain codes, since the packed layout is private.

        A concatenated layer stores only its own.
        """
        attributes = super().__getstate__()
        part, spec, codes = attributes.pop("_part", None), attributes.pop("spec"), None
        attributes.pop("_weight_spec", None)
        if self.is_quantized:  # an empty tensor carries the device, so that `map_location` applies
            stand_in = _stand_ins.setdefault((id(self._operand()), part), self._operand().new_empty(0))
            attributes["_buffers"], codes = self._buffers | {"packed": stand_in}, state.plain_tensors(self.weight)
        checksum = codes and state.checksum(codes)
        return stored.pickled(attributes, _PICKLED, spec=spec.text, codes=codes, checksum=checksum)

    def __setstate__(self, fields: stored.State) -> None:
        fields = stored.current(fields, stored.upgrade_torch_linear)
        super().__setstate__(stored.attributes_in(fields, _PICKLED))
        self.spec = parse_spec(fields["spec"])
        dense = self._parameters.get("weight")
        if fields.get("weight_is_k_first") and dense is not None and _upright.get(id(dense)) is not dense:
            transpose_in_place(_upright.setdefault(id(dense), dense))  # once, even if several modules share it
        if fields["codes"] is None:
            return
        state.check_unpickled(fields["codes"], fields["checksum"])
        held = self._operand()
        weight = state.from_plain_tensors(fields["codes"], held.device)
        self._check_shape(weight)
        if held.is_inference():
            held = weight_bytes.as_tensor(weight)
        elif not held.numel():  # otherwise a tied module has filled it
            held.data = weight_bytes.as_tensor(weight)
        self._hold(held, weight._format)


def _reduced_for_a_process(module: Linear) -> tuple[Any, ...]:
    """Pickles a module for another process.

    torch shares plain tensors' memory there, so the packed bytes go as they are.
    """
    attributes = nn.Module.__getstate__(module)
    if module.is_quantized:
        attributes["_buffers"] = {**module._buffers, "packed": module._operand()}
    return object.__new__, (Linear,), attributes, None, None, Linear._restore


ForkingPickler.register(Linear, _reduced_for_a_process)
