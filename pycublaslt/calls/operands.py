"""Reads the caller's arrays. This runs on every call, so it only gathers what the array already knows."""

import operator
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .. import dtypes
from ..errors import ArgumentError, ArgumentTypeError, UnsupportedError
from ..formats import AnyView
from ..runtime import cuda
from ..runtime.devices import Device, check_device_name, device_name, get_device, parse_device
from ..views import View, alignment_of, dense_strides
from . import exchange, torch_state

Array: TypeAlias = Any
# Role, kind, shape, strides, element dtype, device ordinal, the address's low bits, and whether it may be written.
# Each is left as its framework gives it.
ArrayInfo: TypeAlias = tuple[str, str, Any, Any, Any, int, int, bool]
Signature: TypeAlias = tuple[ArrayInfo, ...]
Reading: TypeAlias = tuple[dict[str, Array], dict[str, int], Signature]
_OneReading: TypeAlias = tuple[Array, int, ArrayInfo]  # what to keep alive, its address, its facts


def _integers(name: str, values: Any) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise ArgumentTypeError(f"{name}: got {values!r}; give a sequence of integers") from None


@dataclass(frozen=True, init=False)
class Spec:
    """Stands for an aligned array in planning. `strides` are in bytes, and row-major by default."""

    shape: tuple[int, ...]
    dtype: dtypes.DType
    strides: tuple[int, ...]
    device: str

    def __init__(
        self, shape: Iterable[int], dtype: dtypes.DTypeLike, strides: Iterable[int] | None = None, device: str = "cuda"
    ) -> None:
        sizes, element = _integers("shape", shape), dtypes.dtype(dtype)
        steps = dense_strides(sizes, element.itemsize) if strides is None else _integers("strides", strides)
        if any(size < 0 for size in sizes):
            raise ArgumentError(f"shape: got {sizes}; sizes cannot be negative")
        if len(steps) != len(sizes):
            raise ArgumentError(f"strides: got {steps} for shape {sizes}; give one for each axis, in bytes")
        vars(self).update(shape=sizes, dtype=element, strides=steps, device=check_device_name(device))

    @property
    def T(self) -> "Spec":
        """The same array with its axes reversed, as in NumPy."""
        return Spec(self.shape[::-1], self.dtype, self.strides[::-1], self.device)


@dataclass(frozen=True)
class _Conjugate:
    """Holds an array, or in an array's facts its element dtype."""

    of: Any


def conjugated(array: Array) -> Array:
    """Returns the complex conjugate of an array or a `Spec`, as an operand of `matmul` or a plan. Nothing is copied.

    torch's own `conj()` and `mH` do as much.

    Example:
        gram = lt.matmul(lt.conjugated(x.T), x)
    """
    if READERS[type(array)] is _read_torch:
        return array.conj()
    return array.of if isinstance(array, _Conjugate) else _Conjugate(array)


def _read_conjugate(role: str, conjugate: _Conjugate) -> _OneReading:
    if conjugate.of is None:
        raise ArgumentTypeError(f"{role}: got the conjugate of None; pass an array")
    held, pointers, ((_, kind, shape, strides, element, ordinal, low_bits, _),) = read([role], [conjugate.of])
    if kind != "quantized" and dtypes.dtype(element, role).is_complex:
        element = _Conjugate(element)
    return held[role], pointers[role], (role, kind, shape, strides, element, ordinal, low_bits, False)


def _read_numpy(role: str, array: Array) -> _OneReading:
    pointer, writable = array.ctypes.data, array.flags.writeable
    return array, pointer, (role, "numpy", array.shape, array.strides, array.dtype, -1, pointer & 15, writable)


def _read_torch(role: str, tensor: Array) -> _OneReading:
    if tensor.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise ArgumentError(
            f"{role} requires a gradient, which this call would not record; pass {role}.detach() or use "
            "torch.no_grad(). For autograd, use pycublaslt.torch.Linear"
        )
    if not (tensor.is_cuda or tensor.is_cpu):
        raise ArgumentError(f"{role} is on {tensor.device}; move it to the CPU or to an NVIDIA GPU")
    plain = not tensor.is_neg()
    if not plain:
        tensor = tensor.resolve_neg()
    try:
        pointer = tensor.data_ptr()
        if not pointer and tensor.numel():
            raise RuntimeError("it has no memory of its own")
        element = _Conjugate(tensor.dtype) if tensor.is_conj() else tensor.dtype
        facts = (role, "torch", tensor.shape, tensor.stride(), element, tensor.get_device(), pointer & 15, plain)
    except RuntimeError as error:
        raise ArgumentTypeError(
            f"{role} is not a plain strided tensor ({error}); make it dense first or, if torch is tracing or "
            f"transforming it, {torch_state.USE_THE_MODULE}"
        ) from None
    return tensor, pointer, facts


def _read_spec(role: str, spec: Spec) -> _OneReading:
    return spec, 0, (role, "spec", spec.shape, spec.strides, spec.dtype, parse_device(spec.device).ordinal, 0, True)


def _read_foreign(role: str, array: Array) -> _OneReading:
    with cuda.translated():
        if hasattr(array, "__dlpack__") and not isinstance(array, np.ndarray):
            found = exchange.from_dlpack(role, array)
        elif hasattr(array, "__cuda_array_interface__") or isinstance(array, np.ndarray):
            found = exchange.from_cuda_array_interface(role, array)
        else:
            raise ArgumentTypeError(
                f"{role}: got {type(array).__name__}; pass a CuPy, torch or NumPy array, "
                "or an object with __dlpack__ or __cuda_array_interface__"
            )
    pointer = found.pointer
    facts = (role, "foreign", found.shape, found.strides, found.dtype, found.ordinal, pointer & 15, found.writable)
    return found, pointer, facts


def _refuse_mask(role: str, array: Array) -> _OneReading:
    raise ArgumentTypeError(f"{role} has a mask, which a matrix product would ignore; pass {role}.filled(0)")


def _refuse_proxy(role: str, proxy: Array) -> _OneReading:
    raise UnsupportedError(f"torch.fx would not see this call; {torch_state.USE_THE_MODULE}")


def _refuse_jax_tracer(role: str, tracer: Array) -> _OneReading:
    raise UnsupportedError(
        f"{role} is a JAX tracer, which has no memory to read; call pycublaslt outside jax.jit, jax.grad and jax.vmap"
    )


class _Readers(dict[type, Callable[[str, Array], _OneReading] | None]):
    _KNOWN = (
        ("numpy.ma", "MaskedArray", _refuse_mask),
        ("numpy", "ndarray", _read_numpy),
        ("cupy", "ndarray", None),  # the commonest, which `read` handles without a call
        ("torch", "Tensor", _read_torch),
        ("torch.fx", "Proxy", _refuse_proxy),
        ("jax.core", "Tracer", _refuse_jax_tracer),
    )

    def __missing__(self, kind: type) -> Callable[[str, Array], _OneReading] | None:
        if issubclass(kind, np.ndarray) and hasattr(kind, "__cuda_array_interface__"):
            return _read_foreign  # Numba's managed and mapped arrays are NumPy arrays in memory that a GPU reads
        # A framework that was never imported cannot have made the array.
        for module, name, reader in self._KNOWN:
            if issubclass(kind, getattr(sys.modules.get(module), name, ())):
                return self.setdefault(kind, reader)
        return _read_foreign


READERS = _Readers({Spec: _read_spec, np.ndarray: _read_numpy, _Conjugate: _read_conjugate})


@torch_state.hidden_from_compiler
def read(roles: Iterable[str], arrays: Iterable[Array | None]) -> Reading:
    """Reads the arrays that are not None.

    Returns what keeps each alive, its address, and a hashable description of all.
    """
    held, pointers, signature = {}, {}, []
    for role, array in zip(roles, arrays):
        if array is None:
            continue
        if reader := READERS[type(array)]:
            held[role], pointers[role], facts = reader(role, array)
        else:
            held[role], data = array, array.data
            pointers[role] = pointer = data.ptr
            facts = (role, "cupy", array.shape, array.strides, array.dtype, data.device_id, pointer & 15, True)
        signature.append(facts)
    return held, pointers, tuple(signature)


class Operand(NamedTuple):
    """The parsed form of an array's `ArrayInfo`."""

    view: AnyView
    kind: str
    ordinal: int
    writable: bool

    @property
    def array(self) -> View:
        """The operand's view, for a role that cannot be a quantized weight."""
        assert isinstance(self.view, View)
        return self.view


def _index_view(role: str, kind: str, shape: Any, strides: Any, element: Any, alignment: int) -> View:
    words = {"int32": 1, "int64": 2}.get(name := str(element).removeprefix("torch."))
    if words is None:
        raise ArgumentTypeError(f"{role} is {name}; it must be int32 or int64")
    if kind == "torch":
        torch_state.refuse_tracing()
        strides = [stride * 4 * words for stride in strides]
    view = View(role, dtypes.DType.INT32, (*shape, words), (*strides, 4), alignment)
    if view.size and alignment_of(alignment, *view.steps) < 4:
        raise ArgumentError(f"{role} is not aligned to 4 bytes; pass a copy")
    return view


def describe(signature: Signature) -> dict[str, Operand]:
    operands = {}
    for role, kind, shape, strides, element, ordinal, low_bits, writable in signature:
        if kind == "quantized":
            operands[role] = Operand(element._replace(slot=role), kind, ordinal, writable)
            continue
        if role in dtypes.INDEX_ROLES:
            view = _index_view(role, kind, shape, strides, element, alignment_of(low_bits))
            operands[role] = Operand(view, kind, ordinal, writable)
            continue
        is_conjugate = isinstance(element, _Conjugate)
        dtype = dtypes.dtype(element.of if is_conjugate else element, role)
        if kind == "torch":
            torch_state.refuse_tracing()  # before any planning, since torch.jit.trace gives sizes as tensors
            strides = [stride * dtype.itemsize for stride in strides]
            if dtype is dtypes.DType.FP4_E2M1 and role.partition("[")[0] in ("a", "b"):
                dtype = dtypes.DType.UINT8  # as which other libraries hold such pairs
        view = View(role, dtype, tuple(shape), tuple(strides), alignment_of(low_bits), conjugated=is_conjugate)
        operands[role] = Operand(view, kind, ordinal, writable and not is_conjugate)
    return operands


def refuse_specs(operands: Mapping[str, Operand]) -> None:
    for role, operand in operands.items():
        if operand.kind == "spec":
            raise ArgumentTypeError(f"{role}: a Spec only stands for an array in planning; pass the array itself")


def common_device(operands: Mapping[str, Operand]) -> Device:
    (first, leader), *others = operands.items()
    for role, operand in others:
        if operand.ordinal != leader.ordinal:
            raise ArgumentError(
                f"{role} is on {device_name(operand.ordinal)} but {first} is on {device_name(leader.ordinal)}; "
                "arrays are never moved for you, so put them on one device"
            )
    return get_device(leader.ordinal)


def pointer_of(name: str, value: Array | int | None) -> int:
    """Returns the address of an array, or an address as it is; None is the null pointer."""
    if value is None:
        return 0
    if isinstance(value, int | np.integer):
        if not 0 <= int(value) < 1 << 64:
            raise ArgumentError(f"{name}: {value} is not an address")
        return int(value)
    held, pointers, ((_, kind, _, _, element, *_),) = read([name], [value])
    if (
        kind in ("spec", "quantized")
        or isinstance(element, _Conjugate)
        or (kind == "torch" and held[name] is not value)
    ):
        raise ArgumentTypeError(
            f"{name}: a Spec, a quantized weight, a conjugate or a negated view has no address; pass a plain array"
        )
    if kind == "torch":
        torch_state.refuse_tracing([value])
    return pointers[name]
