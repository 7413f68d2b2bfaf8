"""The parameter that holds a module's quantized weight."""

import copy
import functools
import math
import warnings
from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor, nn

from .. import stored
from ..calls import operands
from ..calls.torch_private import become, wrapper_tensor
from ..errors import ArgumentTypeError, UnsupportedError
from ..policies import QuantPolicy
from ..quant import transfers
from ..quant.weight import QuantizedWeight, Unpacked
from ..runtime.devices import check_device_name
from ..runtime.streams import StreamLike
from ..views import dense_strides
from . import joined, operators, state, weight_bytes
from .dense_view import CopiedValues, DenseView
from .joined import Part
from .packing import PLAIN_SPEC, Packing, PickledBytes
from .spec import LayerSpec
from .transformers_private import mark_initialized

aten = torch.ops.aten
_INNER_NAMES = ("_packed", "_packed_up")


class QuantizedParameter(CopiedValues, QuantizedWeight):  # type: ignore[misc]
    """A frozen parameter with the dense weight's shape and dtype, whose memory is only the packed bytes.

    GEMMs with a 2-D weight run on the quantized kernels, and other operators read its dequantized values. A write that
    the codes cannot hold turns it into an ordinary dense parameter.
    """

    _packed: Tensor
    _packed_up: Tensor  # only where the `Packing` has two formats
    _packing: Packing
    _owner: "QuantizedParameter | None" = None  # the parameter of which this is an alias, such as its `data`
    _copy: tuple[int, QuantizedWeight] | None = None  # of a part, with the version of the bytes then
    _kind = "torch"

    def __new__(cls, data: "QuantizedParameter", requires_grad: bool = False) -> "QuantizedParameter":
        """Takes the arguments of `nn.Parameter`, since accelerate remakes a parameter that it moves in this way."""
        if not isinstance(data, cls):
            raise ArgumentTypeError("a quantized parameter cannot hold dense values; assign the module an nn.Parameter")
        return cls.of(data._tensors, data._packing, data.dtype).requires_grad_(requires_grad)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Does nothing, since `__new__` returns a finished tensor."""

    @classmethod
    def of(cls, tensors: Sequence[Tensor], packing: Packing, dtype: torch.dtype) -> "QuantizedParameter":
        """Makes a parameter on the memory of packed tensors."""
        part, formats = packing.part, [packing.format(index) for index in range(len(tensors))]
        rows = part.sizes[part.position] if part else sum(each.n for each in formats)
        shape = [packing.experts, rows, formats[0].k] if packing.experts else [rows, formats[0].k]
        if packing.is_transposed:
            shape[-2:] = shape[:-3:-1]
        strides = (1, shape[0]) if packing.is_transposed and not packing.experts else dense_strides(tuple(shape), 1)
        parameter = wrapper_tensor(cls, shape, strides, dtype, tensors[0].device)
        vars(parameter).update(zip(_INNER_NAMES, tensors), _packing=packing, _is_param=True)
        return parameter

    @classmethod
    def taking(cls, weights: Sequence[QuantizedWeight], dtype: torch.dtype, **packing: Any) -> "QuantizedParameter":
        """Makes a parameter from weights that were just made `in_torch_memory`, and takes over their memory."""
        parameter = cls.of([weight_bytes.as_tensor(each) for each in weights], Packing.of(weights, **packing), dtype)
        parameter._check_ahead()
        return parameter

    @property
    def _tensors(self) -> list[Tensor]:
        return [getattr(self, name) for name in _INNER_NAMES[: len(self._packing.formats)]]

    def _stored(self) -> list[Any]:
        """Returns the whole weights or stacks that the packed tensors hold."""
        return [self._packing.stored(tensor, index) for index, tensor in enumerate(self._tensors)]

    def _check_ahead(self) -> None:
        """Checks new bytes on a GPU now, since no call can do so during a graph's capture."""
        if type(self._packed) is Tensor and self._packed.is_cuda:
            self._stored()

    def _alias(self, transposed: bool = False) -> "QuantizedParameter":
        packing = self._packing._replace(is_transposed=self._packing.is_transposed != transposed)
        with torch.inference_mode(False):  # the alias keeps this memory if the module moves
            alias = self.of([each.detach() for each in self._tensors], packing, self.dtype)
        alias._owner, alias._is_param = self if self._owner is None else self._owner, False
        return alias

    def _dense(self, dtype: torch.dtype | None = None) -> Tensor:
        with torch.inference_mode(False):
            return self._packing.values(self._tensors, dtype or self.dtype)

    # What a `QuantizedWeight` has.

    def _matrix(self, whole: QuantizedWeight) -> QuantizedWeight:
        if self._packing.experts:
            raise UnsupportedError("the weight of a model's experts is not a plain stack; use its dequantize()")
        weight = self._packing.part.copied_from(whole) if self._packing.part else whole
        return weight.T if self._packing.is_transposed else weight

    def _settled(self) -> QuantizedWeight:
        return self._matrix(self._stored()[0])

    def _now(self) -> QuantizedWeight:
        """Returns the weight as the operand of a call. A part is copied, and the copy keeps its address."""
        whole = self._packing.stored(self._packed, 0)
        if not self._packing.part:
            return self._matrix(whole)
        version = -1 if self._packed.is_inference() else self._packed._version
        if self._copy is None or self._copy[0] != version or version < 0:
            weight = self._matrix(whole)
            if self._copy:  # a bound call or a graph may hold the address
                transfers.copy_buffer(self._copy[1]._buffer, weight._buffer)
                weight._buffer = self._copy[1]._buffer
            self._copy = version, weight
        return self._copy[1]

    def _probes(self) -> list[Callable[[], object]]:
        return [lambda: isinstance(self, QuantizedParameter) and (self._packed.data_ptr(), self._now()._format)]

    _format = property(lambda self: self._now()._format)
    _buffer = property(lambda self: self._now()._buffer)
    _view = property(lambda self: self._now()._view)
    _global_scale = property(lambda self: self._settled()._global_scale)

    @property
    def policy(self) -> QuantPolicy:
        return self._packing.format().policy

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The memory that it takes, scales included. Concatenated layers each count their share."""
        formats = [self._packing.format(index) for index in range(len(self._packing.formats))]
        elements = sum(each.n * each.k for each in formats)
        return sum(each.nbytes for each in formats) * self.numel() // elements

    def element_size(self) -> Any:
        """Returns the mean bytes of an element, so that `get_memory_footprint` and the like are right."""
        return self.nbytes / self.numel()

    def dequantize(self, *, stream: StreamLike = None) -> Tensor:
        return self._dense(torch.float32) if stream is None else self._now().dequantize(stream=stream)

    def narrow(self, axis: int, start: int, length: int) -> QuantizedWeight:  # type: ignore[override]
        return self._settled().narrow(axis, start, length)

    def unpack(self) -> Unpacked:
        return self._settled().unpack()

    # Changes.

    def _load(self, weights: Sequence[QuantizedWeight]) -> bool:
        """Overwrites the bytes with weights that were just made `in_torch_memory`, unless their formats differ."""
        wholes: list[Any] = list(weights)
        if self._packing.part and not self._packing.experts:
            with weight_bytes.in_torch_memory():
                wholes = [self._packing.part.replaced_in(self._stored()[0], weights[0])]
        formats = [self._packing.format(index) for index in range(len(self._packing.formats))]
        if len(wholes) != len(formats) or not all(
            new and old.with_ranges(new._format.ranges) is new._format for old, new in zip(formats, wholes)
        ):
            return False
        self._check_graphs_take(wholes)
        for tensor, new in zip(self._tensors, wholes):
            weight_bytes.overwrite(tensor, new, self._packing.experts)
        for each in self._with_owner():
            each._packing = each._packing._replace(global_scales=Packing.of(wholes).global_scales)
        return True

    def _with_owner(self) -> list["QuantizedParameter"]:
        """Returns the tensors that a write to this one must change."""
        owner = self._owner
        if owner is None or owner is self:
            return [self]
        if not isinstance(owner, QuantizedParameter) or owner._packed.data_ptr() != self._packed.data_ptr():
            raise UnsupportedError("this alias of a quantized weight is out of date; write to the weight itself")
        return [self, owner]

    def _check_graphs_take(self, weights: Sequence[QuantizedWeight]) -> None:
        for tensor, new in zip(self._tensors, weights):
            weight_bytes.check_no_graph_breaks(tensor, new._format, new._format.ranges, self._packing.experts)

    def _check_no_graph_reads(self) -> None:
        for index, tensor in enumerate(self._tensors):
            weight_bytes.check_no_graph_breaks(tensor, self._packing.format(index), None, self._packing.experts)

    def _become_dense(self, values: Tensor) -> None:
        if self._packing.experts:
            raise UnsupportedError(
                "quantized experts cannot be changed in place; use load_state_dict, or the model's dequantize()"
            )
        self._check_no_graph_reads()
        transposed = self._packing.is_transposed
        for each in self._with_owner():
            with torch.inference_mode(False):
                dense = (values if each._packing.is_transposed == transposed else values.t()).detach()
                become(each, nn.Parameter(dense, requires_grad=False) if isinstance(each, nn.Parameter) else dense)

    def _write(self, values: Tensor) -> None:
        """Takes the result of an in-place operator. Unchanged values, as after DDP's broadcast, stay quantized."""
        if not torch.equal(values, self._dense()):
            self._become_dense(values)

    def _writer(self, values: Tensor) -> Callable[[], None]:
        return functools.partial(_written_through_view, self, self._packed._version, values)

    def _copy_from(self, other: Any) -> bool:
        """Copies another quantized weight exactly, if that is possible."""
        if not isinstance(other, QuantizedParameter) or other.shape != self.shape:
            return False
        if other is self:
            return True
        mine, theirs = self._packing, other._packing
        if mine[2:] != theirs[2:] if mine.experts else mine.is_transposed != theirs.is_transposed:
            return False
        sources = other._stored() if mine.experts else [other._upright_weight()]
        with weight_bytes.in_torch_memory():
            copies = [each._copied_to(self._stored()[0]._buffer.device) for each in sources]
        return self._load(copies)

    def _upright_weight(self) -> QuantizedWeight:
        return self._settled().T if self._packing.is_transposed else self._settled()

    def _rescale(self, factor: Any) -> bool:
        """Multiplies the scales by a power of two, if they take it exactly. RWKV rescales its weights in this way."""
        if not isinstance(factor, int | float) or math.frexp(factor)[0] != 0.5 or self._packing.experts:
            return False
        parts = state.plain_tensors(self._upright_weight())
        name = "global_scale" if "global_scale" in parts else "scales"
        exact = parts[name].double() * factor
        parts[name] = exact.to(parts[name].dtype)
        return torch.equal(parts[name].double(), exact) and self._load([state.from_plain_tensors(parts, self.device)])

    def _repack(self, tensors: Sequence[Tensor], packing: Packing) -> None:
        """Takes other bytes that hold the same values."""
        vars(self).update(zip(_INNER_NAMES, tensors), _packing=packing, _copy=None)
        self._check_ahead()

    def _move(self, device: torch.device, dtype: torch.dtype) -> None:
        """Changes the device and the dtype in place, so that ties and concatenated weights remain."""
        with torch.inference_mode(False):
            for tensor in self._tensors:
                if tensor.device != device:
                    tensor.data, self._copy = tensor.to(device), None
            Tensor.data.__set__(self, self.of(self._tensors, self._packing, dtype))  # type: ignore[attr-defined]
        self._check_ahead()

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if self._owner is not None:  # as for any alias, this leaves the parameter alone
            become(self, values.detach())
        elif isinstance(values, QuantizedParameter):
            become(self, QuantizedParameter(values))
        else:
            self._become_dense(values._dense() if isinstance(values, DenseView) else values)

    def requires_grad_(self, mode: bool = True) -> "QuantizedParameter":
        if mode:
            warnings.warn(
                "a quantized weight stays frozen; train an adapter beside it, or assign it a dense weight", stacklevel=2
            )
        return self

    requires_grad = property(lambda self: False, requires_grad_)  # type: ignore[arg-type]

    # torch's protocols.

    def _linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        packed, options, part = operand_of(self, PLAIN_SPEC)
        return joined.linear(x, packed, bias, options, part) if part else operators.linear(x, packed, bias, options)

    def _shortcut(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return _on_codes(func, args, kwargs)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return list(_INNER_NAMES[: len(self._packing.formats)]), (self._packing, self.dtype)

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], details: Any, size: Any, strides: Any) -> "QuantizedParameter":
        return QuantizedParameter.of([tensors[name] for name in _INNER_NAMES if name in tensors], *details)

    def __deepcopy__(self, memo: Any) -> "QuantizedParameter":
        with torch.inference_mode(False):
            twin = self.of(copy.deepcopy(self._tensors, memo), self._packing, self.dtype)
        twin._check_ahead()
        return memo.setdefault(id(self), twin)

    def __copy__(self) -> "QuantizedParameter":
        return QuantizedParameter(self)

    def _reduced(self, tensors: Sequence[Any]) -> tuple[Any, ...]:
        packing = self._packing._asdict() | {"part": self._packing.part and tuple(self._packing.part)}
        return unpickle, (stored.pickled({}, {}, tensors=tensors, packing=packing, dtype=self.dtype),)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return self._reduced([PickledBytes.of(each, self._packing, index) for index, each in enumerate(self._tensors)])

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<QuantizedWeight {tuple(self.shape)}, {self.policy}, {self.dtype}, on {self.device}>"


def unpickle(fields: stored.State) -> QuantizedParameter:
    """Pickles name this function, so it must stay here."""
    stored.check_version(fields)
    packing = Packing(**fields["packing"])
    parameter = QuantizedParameter.of(
        fields["tensors"], packing._replace(part=packing.part and Part(*packing.part)), fields["dtype"]
    )
    parameter._check_ahead()
    return parameter


def _is_matrix(tensor: Any, transposed: bool) -> bool:
    return isinstance(tensor, QuantizedParameter) and tensor.dim() == 2 and tensor._packing.is_transposed == transposed


def operand_of(weight: QuantizedParameter, spec: LayerSpec) -> tuple[Tensor, str, Part | None]:
    """Returns the operator's weight and options for a linear layer, and the part of that weight which is this one.

    It is not a method, since torch's compiler does not look into the methods of a tensor.
    """
    packing = weight._packing
    if packing.is_transposed:  # the sum would run along N, which no kernel does on packed codes
        return weight._dense(), spec.text, None
    return weight._packed, spec.options_for(packing.formats[0]), packing.part


def _on_codes(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs an operator that needs no dequantized values, or returns NotImplemented."""
    first, last = args[0], args[-1]
    if func is aten.mm.default or (func is aten.addmm.default and first.shape == last.shape[1:] and not kwargs):
        *bias, left, right = args
        if _is_matrix(right, transposed=True) and not isinstance(left, QuantizedParameter):
            return right._alias(transposed=True)._linear(left, *bias)
    if func is aten._foreach_copy_.default:
        for target, source in zip(first, args[1], strict=True):
            target.copy_(source)
        return None
    if not isinstance(first, QuantizedParameter):
        return NotImplemented
    if func is aten.mm.default and _is_matrix(first, transposed=False) and not isinstance(last, QuantizedParameter):
        return first._linear(last.t()).t().contiguous()
    if func in (aten.detach.default, aten.alias.default):
        return first._alias()
    if func is aten.as_strided.default and (*map(tuple, args[1:3]), *args[3:]) == (first.shape, first.stride(), 0):
        return first._alias()  # FSDP2 takes this view of a gathered weight
    if first.dim() == 2 and func in (aten.t.default, aten.transpose.int, aten.permute.default):
        swaps = func is aten.t.default or (args[1][0] if func is aten.permute.default else args[1] - args[2]) % 2 == 1
        return first._alias(transposed=swaps)
    if func is aten._to_copy.default and kwargs.get("dtype") in (None, first.dtype) and kwargs.get("device"):
        check_device_name(kwargs["device"])
        with torch.inference_mode(False):
            moved = first.of(
                [each.to(kwargs["device"], copy=True) for each in first._tensors], first._packing, first.dtype
            )
        moved._check_ahead()
        return moved
    if func is aten._to_copy.default and (kwargs.get("dtype") or first.dtype).is_floating_point:
        return func(first._dense(kwargs.get("dtype")), **kwargs)  # without a detour through the weight's own dtype
    if func is aten.copy_.default and first._copy_from(args[1]):
        return first
    if func.overloadpacket in (aten.mul_, aten.div_) and isinstance(last, int | float) and last and not kwargs:
        return first if first._rescale(last if func.overloadpacket is aten.mul_ else 1 / last) else NotImplemented
    return NotImplemented


def _written_through_view(weight: Tensor, version: int, values: Tensor) -> None:
    if isinstance(weight, QuantizedParameter) and weight._packed._version == version:
        weight._write(values)
    elif isinstance(weight, QuantizedParameter) or weight.data_ptr() != values.data_ptr():
        raise UnsupportedError("this view of a quantized weight is out of date; take a new one, and write to that")


def _read(role: str, weight: QuantizedParameter) -> Any:
    return weight, *operands.READERS[QuantizedWeight](role, weight._now())[1:]  # type: ignore[misc]


operands.READERS[QuantizedParameter] = _read
mark_initialized(QuantizedParameter)
# torch shares the memory of plain tensors with another process, so there the packed bytes go as they are.
ForkingPickler.register(QuantizedParameter, lambda weight: weight._reduced(weight._tensors))
