"""What `module.weight` is in a quantized module: a `QuantizedWeight` that also answers what models ask of a tensor."""

import math
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from ..calls import operands
from ..calls.torch_private import dispatch_mode_count, has_transforms, is_jit_tracing, storage_id, tree_leaves, tree_map
from ..errors import UnsupportedError
from ..policies import QuantPolicy
from ..quant import transfers
from ..quant.weight import QuantizedWeight
from ..runtime.devices import parse_device
from . import joined, operators, state, weight_bytes
from .joined import Part
from .spec import parse_spec
from .watched import Watched

_PRODUCTS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)
# Methods of a tensor that only read it, and that the dequantized values answer.
_READING = {
    *("abs", "amax", "amin", "clamp", "isfinite", "isnan", "max", "mean", "min", "norm", "pow", "std", "sum", "var"),
    *("bfloat16", "clone", "double", "float", "half", "type", "type_as", "add", "div", "mul", "sub", "tolist"),
    *("chunk", "expand", "flatten", "index_select", "permute", "repeat", "reshape", "split", "squeeze", "transpose"),
    *("unflatten", "unsqueeze", "view"),
}


def _refuse_write(*_: object) -> NoReturn:
    raise UnsupportedError(
        "a quantized weight cannot be changed in place; assign another, as in "
        "module.weight = lt.quantize(values, module.weight.policy), or use load_state_dict. To merge an adapter into "
        "it, use pycublaslt.torch.merge_lora"
    )


def _on_values(name: str) -> Callable[..., Any]:
    def method(self: "ModuleWeight", *args: Any, **kwargs: Any) -> Any:
        return getattr(self._values(), name)(*args, **kwargs)

    return method


class DeviceName(str):
    """A `QuantizedWeight`'s device is text, and a tensor's is a `torch.device`. This serves as either."""

    @property
    def type(self) -> str:
        return torch.device(self).type

    @property
    def index(self) -> int | None:  # type: ignore[override]
        return torch.device(self).index

    def __eq__(self, other: object) -> bool:
        return str(self) == str(other) if isinstance(other, str | torch.device) else NotImplemented

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


class ModuleWeight(QuantizedWeight):
    """A view of a module's buffer `packed`, so it follows what is loaded in place.

    `F.linear` and `@` run on the packed codes. Other functions that only read it get its values in `dtype`.
    """

    requires_grad, grad, grad_fn, is_leaf, ndim = False, None, None, True, 2
    is_meta = is_sparse = is_nested = False
    _kind = "torch"
    _is_hf_initialized = True  # so that transformers does not try to initialise it again

    def __init__(
        self, tensor: Tensor, options: str, shape: tuple[int, int], dtype: torch.dtype, flipped: bool, part: Part | None
    ) -> None:
        """Views a module's bytes. `options` have no activation, and `shape` is [N, K] even if the view is `flipped`."""
        self._tensor, self._options, self._shape, self._dtype, self._flipped = tensor, options, shape, dtype, flipped
        self._part = part
        self._copy: tuple[int, QuantizedWeight] | None = None  # of a part, with the version of the tensor then

    def _now(self, read: Callable[..., QuantizedWeight] = weight_bytes.as_weight) -> QuantizedWeight:
        weight = read(self._tensor, parse_spec(self._options).quantized_format)
        if self._part:
            weight = self._copy_of_part(self._part, weight)
        return weight.T if self._flipped else weight

    def _copy_of_part(self, part: Part, joint: QuantizedWeight) -> QuantizedWeight:
        version = -1 if self._tensor.is_inference() else self._tensor._version
        if self._copy is None or self._copy[0] != version or version < 0:
            weight = part.copied_from(joint)
            if self._copy:  # at the old address, which a bound call or a graph may hold
                transfers.copy_buffer(self._copy[1]._buffer, weight._buffer)
                weight._buffer = self._copy[1]._buffer
            self._copy = version, weight
        return self._copy[1]

    def _settled(self) -> QuantizedWeight:
        return self._now(weight_bytes.checked_weight)

    def _probes(self) -> list[Callable[[], object]]:
        return [self._tensor.data_ptr, lambda: self._now()._format]

    # All that the methods of a `QuantizedWeight` read.
    _format = property(lambda self: self._now()._format)
    _buffer = property(lambda self: self._now()._buffer)
    _view = property(lambda self: self._now()._view)
    _version = property(lambda self: self._tensor._version)
    _global_scale = property(lambda self: self._settled()._global_scale)

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._shape[::-1] if self._flipped else self._shape)

    @property
    def policy(self) -> QuantPolicy:
        return parse_spec(self._options).quantized_format.policy

    @property
    def dtype(self) -> torch.dtype:
        """The float dtype that the dense weight would have."""
        return self._dtype

    @property
    def device(self) -> Any:
        return self._tensor.device if torch.compiler.is_compiling() else DeviceName(self._tensor.device)

    @property
    def is_cuda(self) -> bool:
        return self._tensor.is_cuda

    @property
    def T(self) -> "ModuleWeight":
        return ModuleWeight(self._tensor, self._options, self._shape, self._dtype, not self._flipped, self._part)

    mT = T

    def t(self) -> "ModuleWeight":
        return self.T

    @property
    def data(self) -> "ModuleWeight":
        return self

    def detach(self) -> "ModuleWeight":
        return self

    contiguous = detach

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return 2

    def numel(self) -> int:
        return self._shape[0] * self._shape[1]

    def is_floating_point(self) -> bool:
        return True

    def requires_grad_(self, requires_grad: bool = True) -> "ModuleWeight":
        if requires_grad:
            raise UnsupportedError("a quantized weight is frozen; train an adapter beside it, or assign a dense weight")
        return self

    def to(self, device: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Returns a `QuantizedWeight` if given only a device.

        Given a dtype, it returns the dense values, as `Tensor.to` would.
        """
        if isinstance(device, str | torch.device) and not args and not kwargs:
            return self if parse_device(device) == parse_device(self._tensor.device) else super().to(str(device))
        return self._values().to(*([] if device is None else [device]), *args, **kwargs)

    def mul_(self, factor: Any) -> "ModuleWeight":
        """Multiplies the weight by a power of two, which the scales take exactly.

        RWKV rescales its weights in this way.
        """
        if not isinstance(factor, int | float) or math.frexp(factor)[0] != 0.5:
            _refuse_write()
        parts = state.plain_tensors(self.T if self._flipped else self)
        name = "global_scale" if "global_scale" in parts else "scales"
        exact = parts[name].double() * factor
        parts[name] = exact.to(parts[name].dtype)
        if not torch.equal(parts[name].double(), exact):
            raise UnsupportedError(
                f"this quantized weight's {parts[name].dtype} scales cannot hold {factor} times theirs"
            )
        weight = state.from_plain_tensors(parts, self._tensor.device)
        if not joined.overwrite(self._tensor, parse_spec(self._options).quantized_format, self._part, weight):
            _refuse_write()  # it shares its global scale with the layers that it is joined to
        return self

    def div_(self, divisor: Any) -> "ModuleWeight":
        return self.mul_(1 / divisor if isinstance(divisor, int | float) and divisor else None)

    def _dequantized(self) -> Tensor:
        values = operators.dequantize_op(self._tensor, self._options, self._dtype)
        return self._part.split(values.t())[self._part.position].t().contiguous() if self._part else values

    def _values(self) -> Tensor:
        if torch.compiler.is_compiling():
            values = self._dequantized()
        else:
            with torch.inference_mode(False):
                values = Watched.of(self._dequantized(), _refuse_write)
        return values.t() if self._flipped else values

    def _linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self._flipped or not isinstance(x, Tensor):  # the sum runs along N, which no kernel does on packed codes
            return F.linear(x, self._values(), bias)
        if self._part:
            return joined.linear(x, self._tensor, bias, self._options, self._part)
        return operators.linear(x, self._tensor, bias, self._options)

    def __matmul__(self, other: Any) -> Tensor:
        return self._linear(other) if other.dim() == 1 else self._linear(other.mT).mT

    def __rmatmul__(self, other: Any) -> Tensor:
        return self.T._linear(other)

    matmul = __matmul__
    __getitem__, __neg__, __pow__ = _on_values("__getitem__"), _on_values("__neg__"), _on_values("__pow__")
    __add__, __sub__, __mul__ = _on_values("__add__"), _on_values("__sub__"), _on_values("__mul__")
    __radd__, __rsub__, __rmul__ = _on_values("__radd__"), _on_values("__rsub__"), _on_values("__rmul__")
    __truediv__ = _on_values("__truediv__")
    __setitem__ = __iadd__ = __isub__ = __imul__ = __itruediv__ = _refuse_write

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.linear:
            given = {**dict(zip(("input", "weight", "bias"), args)), **kwargs}
            if isinstance(given["weight"], cls):
                return given["weight"]._linear(given["input"], given.get("bias"))
        if func in _PRODUCTS and len(args) == 2 and not kwargs:
            return args[0].__matmul__(args[1]) if isinstance(args[0], cls) else args[1].__rmatmul__(args[0])
        if not any(isinstance(item, cls) for item in tree_leaves((args, kwargs))):
            raise UnsupportedError(f"{func.__name__} cannot take a quantized weight; pass its dequantize()")
        args, kwargs = tree_map(lambda item: item._values() if isinstance(item, cls) else item, (args, kwargs))
        return func(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in _READING:
            return getattr(self._values(), name)
        if name.endswith("_") and not name.startswith("_") and hasattr(Tensor, name):
            return _refuse_write
        raise AttributeError(f"a quantized weight has no attribute {name!r}; its dequantize() is a tensor")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":
            self.requires_grad_(value)
        elif name.startswith("_") or (name == "grad" and value is None):
            object.__setattr__(self, name, value)
        else:
            _refuse_write()

    def __deepcopy__(self, memo: object) -> "ModuleWeight":
        return ModuleWeight(self._tensor.clone(), self._options, self._shape, self._dtype, self._flipped, self._part)


def _read(role: str, weight: ModuleWeight) -> Any:
    return weight, *operands.READERS[QuantizedWeight](role, weight._now())[1:]  # type: ignore[misc]


operands.READERS[ModuleWeight] = _read
_views: weakref.WeakValueDictionary[tuple[Any, ...], ModuleWeight] = weakref.WeakValueDictionary()


def view_of(
    tensor: Tensor, options: str, shape: tuple[int, int], dtype: torch.dtype, part: Part | None
) -> ModuleWeight:
    """Returns the view of a module's bytes, which like a parameter is one object for one memory.

    It keeps that memory if the module moves.
    """
    if torch.compiler.is_compiling() or type(tensor) is not Tensor or has_transforms():
        return ModuleWeight(tensor, options, shape, dtype, False, part)
    if dispatch_mode_count() or is_jit_tracing():  # a tracer must see the buffer itself
        return ModuleWeight(tensor, options, shape, dtype, False, part)
    key = storage_id(tensor), tensor.storage_offset(), options, dtype, part
    if (view := _views.get(key)) is None:
        view = _views[key] = ModuleWeight(tensor.detach(), options, shape, dtype, False, part)
    return view
