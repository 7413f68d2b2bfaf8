"""The drop-in module."""

import weakref
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from .. import dtypes, stored
from ..calls.frameworks import torch_dtype
from ..calls.torch_private import shard_of
from ..dtypes import DTypeLike
from ..errors import ArgumentError, ArgumentTypeError, UnsupportedError
from ..layers import linear as core
from ..planning.matmul import TuneLike
from ..precision import PrecisionLike
from ..quant import plain
from ..quant.weight import QuantizedWeight
from . import direct, dtensors, joined, operators, state, weight_bytes
from .cuts import is_distributed
from .joined import Part
from .module import QuantizedModule
from .spec import LayerSpec, linear_computation, parse_options
from .weight import QuantizedParameter, operand_of

_upright: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()  # unpickled weights, by their ids
# The private attributes that a pickle holds, with their keys there.
_PICKLED = {
    "_was_conv1d": "was_conv1d",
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


class Linear(QuantizedModule, nn.Linear):
    """Computes `activation(x @ weight.T + bias)`.

    It takes the arguments of `torch.nn.Linear` and the options of `lt.Linear`. Its `weight` is a dense parameter, or a
    frozen one that is also a `QuantizedWeight`.
    """

    weight: Any
    bias: Any
    spec: LayerSpec
    _was_conv1d = False  # its state_dict has a dense weight as [K, N], as that of transformers' Conv1D does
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
        module.bias = bias
        if isinstance(weight, QuantizedWeight):
            module._adopt_copy(weight)
        else:
            module.weight = weight
        return module

    @property
    def activation(self) -> str | None:
        """The name of the activation, if any."""
        return self.spec.activation

    def forward(self, input: Tensor, *, out_dtype: torch.dtype | None = None) -> Tensor:
        """Runs the layer on `input` [..., K]. The result has the input's dtype, or `out_dtype`."""
        if type(input) is not Tensor and isinstance(input, Tensor):
            if input.layout is torch.jagged:
                return _jagged_like(input, Linear.forward(self, input.values(), out_dtype=out_dtype))
            if is_distributed(input):
                return dtensors.linear(self.spec, input, self.weight, self.bias, out_dtype)
        try:
            weight, bias = self._parameters["weight"], self._parameters["bias"]
        except KeyError:  # as in a pruned layer, or a replica
            weight, bias = self.weight, self.bias
        if type(weight) is not QuantizedParameter:
            return operators.linear(input, weight, bias, self.spec.text, out_dtype)
        if self._answers_in_weight_dtype and out_dtype is None and not torch.is_autocast_enabled(input.device.type):
            out_dtype = torch.promote_types(input.dtype, weight.dtype)
        packed, options, part = operand_of(weight, self.spec)
        if part:
            return joined.linear(input, packed, bias, options, part, out_dtype)
        return operators.linear(input, packed, bias, options, out_dtype)

    def _parameter(self, name: str) -> Any:
        """Returns the attribute, without the microsecond that a module's `__getattr__` takes.

        Where transformers has split the layer, it returns this rank's part.
        """
        found = self._parameters[name] if name in self._parameters else getattr(self, name)
        return shard_of(found) if "forward" in self.__dict__ and is_distributed(found) else found

    def _operand(self) -> tuple[Tensor, str, Part | None]:
        """Returns the operator's weight and options, and the part of that weight which is this layer's."""
        weight = self._parameter("weight")
        return operand_of(weight, self.spec) if type(weight) is QuantizedParameter else (weight, self.spec.text, None)

    def _core_layer(self, dtype: torch.dtype) -> Any:
        """Returns the layer of the core that runs this module's calls on inputs of a dtype."""
        weight, options, part = self._operand()
        computation = linear_computation(options, direct.uses_tf32(dtype, weight))
        packed = computation.formats["weight"]
        operand = weight_bytes.as_weight(weight, packed) if packed else operators.autocast(weight)
        layer = core.Linear(operand, None if part else operators.autocast(self.bias), **self.spec.keywords)
        layer._operation = computation.operation  # type: ignore[assignment]
        return layer

    def build(
        self, max_rows: int | None = None, dtype: DTypeLike = None, *, rows: Iterable[int] | None = None, **options: Any
    ) -> Self:
        """Plans, compiles and optionally tunes ahead of the calls, as `lt.Linear.build` does."""
        with torch.no_grad():
            layer = self._core_layer(self.weight.dtype if dtype is None else torch_dtype(dtypes.dtype(dtype)))
            self._tune_as(layer.build(max_rows, dtype, rows=rows, **options))
        return self

    def _tune_as(self, layer: Any) -> None:
        self.spec = replace(self.spec, tune=stored.tune_to_json(layer._operation.tune))

    def extra_repr(self) -> str:
        details = [f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"]
        details += [f"activation={self.activation}"] if self.activation else []
        details += [f"weight={self.weight.policy}"] if self.is_quantized else []
        details += [f"precision={precision}"] if (precision := self.spec.describe_precision()) else []
        return ", ".join(details)

    def __getattr__(self, name: str) -> Any:
        # torch's tools follow the keys of a `state_dict` as attributes.
        if name in plain.NAMES and self.is_quantized and name in (entries := dict(self._entries())):
            return entries[name]
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in plain.NAMES and isinstance(value, Tensor) and self.is_quantized:
            raise UnsupportedError(
                f"{name} is a part of a quantized weight, and cannot be replaced alone; use load_state_dict or, in a "
                "functional call, the model's named_parameters"
            )
        if name == "weight" and (isinstance(value, QuantizedWeight) or self.is_quantized):
            value = value if isinstance(value, QuantizedWeight) else as_parameter("weight", value)
            self._check_shape(value)
            if not isinstance(value, nn.Parameter):
                return self._adopt_copy(value)
        super().__setattr__(name, value)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Keeps a quantized weight quantized when `parallelize_module` distributes it."""
        if name == "weight" and is_distributed(param) and self.is_quantized:
            dtensors.keep_quantized(self.weight, param)
        super().register_parameter(name, param)

    def _check_shape(self, weight: Any) -> None:
        shape = tuple(self.weight.shape) if self._cut else (self.out_features, self.in_features)
        if tuple(weight.shape) != shape:
            raise ArgumentError(f"weight has shape {tuple(weight.shape)}; it must have {shape}")

    def _adopt_copy(self, weight: QuantizedWeight) -> None:
        with weight_bytes.in_torch_memory():  # a copy, since `load_state_dict` writes in place
            self._adopt(QuantizedWeight.concat([weight]), getattr(weight, "dtype", None))

    def _adopt(self, weight: QuantizedWeight, dtype: torch.dtype | None) -> None:
        """Takes a weight that was just made `in_torch_memory`. By default it has the dtype of the old one."""
        tensors = [each for each in map(self._parameters.get, ("weight", "bias")) if each is not None]
        known = [each.dtype for each in tensors if each.is_floating_point()]
        dtype = dtype or (known[0] if known else torch_dtype(weight._format.view("weight").dtype))
        self.install({"weight": QuantizedParameter.taking([weight], dtype)})

    def weight_names(self) -> tuple[str, ...]:
        return ("weight",)

    def layer_names(self) -> list[str]:
        return [""]

    def weight_named(self, layer: str) -> QuantizedWeight:
        return self.weight._settled()

    def make_dense(self, dtype: torch.dtype | None = None) -> None:
        super().make_dense(dtype)
        if self._was_conv1d:  # so that its `state_dict` entry is contiguous
            self.weight.data = self.weight.data.t().contiguous().t()

    def _load_layers(self, weights: Mapping[str, QuantizedWeight], dtype: torch.dtype | None = None) -> None:
        self._check_shape(weight := weights[""])
        if self.is_quantized and self.weight._load([weight]):
            return
        if self.is_quantized:
            self.weight._check_no_graph_reads()
        elif "weight" in self._parameters:
            weight_bytes.check_no_graph_breaks(self.weight, None, None)
        self._adopt(weight, dtype)

    def _write_entry(self, key: str, entry: Tensor, copied: bool) -> None:
        if not (copied or entry.is_floating_point()):
            raise UnsupportedError(
                f"{key} of a quantized weight holds codes, on which arithmetic means nothing, so the module is "
                "unchanged; average the dense models before converting them, or change a clone"
            )
        entries = {self._key("", part): each for part, each in state.plain_tensors(self.weight).items()}
        self._load_entries(entries | {key: entry}, self.weight.device)

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._was_conv1d and "weight" in self._parameters and not self.is_quantized:
            destination[prefix + "weight"] = destination[prefix + "weight"].t()

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *others: Any) -> None:
        if self._was_conv1d and getattr(state_dict.get(prefix + "weight"), "ndim", 0) == 2:
            state_dict[prefix + "weight"] = state_dict[prefix + "weight"].t()
        super()._load_from_state_dict(state_dict, prefix, *others)

    def __prepare_scriptable__(self) -> NoReturn:
        raise UnsupportedError("torch.jit.script cannot compile this module; use torch.export or torch.jit.trace")

    def __getstate__(self) -> stored.State:
        attributes = super().__getstate__()
        return stored.pickled(attributes, _PICKLED, spec=attributes.pop("spec").text)

    def __setstate__(self, fields: stored.State) -> None:
        fields = stored.current(fields, stored.upgrade_torch_linear)
        super().__setstate__(stored.attributes_in(fields, _PICKLED))
        self.spec = parse_options(fields["spec"])[0]
        dense = self._parameters.get("weight")
        if fields.get("weight_is_k_first") and dense is not None and _upright.get(id(dense)) is not dense:
            transpose_in_place(_upright.setdefault(id(dense), dense))  # once, even if several modules share it
        if "former_codes" in fields:
            codes, checksum, marker, dtype = fields["former_codes"]
            state.check_unpickled(codes, checksum)
            self._load_entries(codes, marker.device, dtype)
            weight = vars(marker).setdefault("tied_weight", self._parameters.pop("weight"))
            self._parameters = {"weight": weight, **self._parameters}
