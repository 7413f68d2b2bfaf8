"""Typed properties over cuBLASLt's Get and Set calls. The library checks no values, so they are checked here."""

import ctypes
import enum
import numbers
import operator
from collections.abc import Callable
from typing import Any, ClassVar, Generic, Self, TypeVar, overload

from .. import dtypes
from ..calls.operands import pointer_of
from ..errors import ArgumentError, ArgumentTypeError
from .enums import MEMBERS_SINCE, ClusterShape, DataType, Stages, Tile
from .library import call, require_version

Value = TypeVar("Value")


class Attributed:
    """An object of the library whose attributes are the `Attribute`s in its class body."""

    _prefix: ClassVar[str]  # of its functions' names
    _kept: dict[str, object]  # arrays and descriptors that the library holds the addresses of

    @property
    def address(self) -> int:
        """The C handle."""
        raise NotImplementedError

    @classmethod
    def attributes(cls) -> dict[str, "Attribute[Any]"]:
        members = (item for owner in reversed(cls.__mro__) for item in vars(owner).items())
        return {name: value for name, value in members if isinstance(value, Attribute)}

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_") and not hasattr(type(self), name):
            raise ArgumentTypeError(f"{type(self).__name__} has no attribute {name!r}: {', '.join(self.attributes())}")
        super().__setattr__(name, value)

    def _set_all(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            setattr(self, name, value)

    def set_raw(self, attribute: int, value: bytes) -> None:
        """Sets an attribute by its number, unchecked: for those of a library newer than these tables."""
        call(f"{self._prefix}SetAttribute", self.address, attribute, value, len(value))

    def get_raw(self, attribute: int) -> bytes:
        """Returns an attribute's bytes, at the width that the library reports."""
        size = ctypes.c_size_t()
        call(f"{self._prefix}GetAttribute", self.address, attribute, None, 0, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        if size.value:
            call(f"{self._prefix}GetAttribute", self.address, attribute, buffer, size.value, ctypes.byref(size))
        return buffer.raw


def integer(name: str, value: Any, ctype: Any) -> int:
    """Returns the value if the C type can hold it, and otherwise raises, since ctypes would wrap it around."""
    try:
        number = operator.index(value)
    except TypeError:
        raise ArgumentTypeError(f"{name}: got {value!r}; pass an integer") from None
    if ctype(number).value != number:
        sign = "a signed" if ctype(-1).value < 0 else "an unsigned"
        raise ArgumentError(f"{name}: {number} does not fit {sign} integer of {8 * ctypes.sizeof(ctype)} bits")
    return number


def member(name: str, value: Any, kind: Any) -> Any:
    """Returns a member of one of the enumerations, from itself or its number.

    A data type may be anything `lt.dtype` takes.
    """
    if kind is DataType and not isinstance(value, numbers.Integral):
        return DataType(dtypes.dtype(value, name).cuda_data_type)
    if isinstance(value, enum.Enum) and not isinstance(value, kind):
        raise ArgumentTypeError(f"{name}: got {value!r}; pass a {kind.__name__}")
    try:
        return kind(integer(name, value, ctypes.c_uint64))
    except ValueError:
        raise ArgumentError(f"{name}: {value!r} is not a {kind.__name__}") from None


class Attribute(Generic[Value]):
    """Describes an attribute by its number in the header, its C and Python types, and the first version that has it."""

    def __init__(
        self, number: int, ctype: Any, kind: Callable[[Any], Value], *, since: int = 0, read_only: bool = False
    ) -> None:
        self.number, self.ctype, self.kind, self.since, self.read_only = number, ctype, kind, since, read_only

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def _require_version(self) -> None:
        # Older libraries use some of these numbers privately, so a call that succeeds proves nothing.
        require_version(self.name, self.since)

    @overload
    def __get__(self, instance: None, owner: type) -> Self: ...
    @overload
    def __get__(self, instance: Attributed, owner: type) -> Value: ...
    def __get__(self, instance: Attributed | None, owner: type) -> Any:
        if instance is None:
            return self
        self._require_version()
        return self._load(instance)

    def __set__(self, instance: Attributed, value: Any) -> None:
        if self.read_only:
            raise ArgumentTypeError(f"{self.name} is read-only")
        self._require_version()
        instance.set_raw(self.number, bytes(self.ctype(self._encode(value))))
        instance._kept[self.name] = value

    def _load(self, instance: Attributed) -> Any:
        stored, size = self.ctype(), ctypes.c_size_t()
        arguments = (ctypes.byref(stored), ctypes.sizeof(stored), ctypes.byref(size))
        call(f"{instance._prefix}GetAttribute", instance.address, self.number, *arguments)
        try:
            return self.kind(stored.value)
        except ValueError:  # "unset", or a value newer than pycublaslt's enumeration
            return None if stored.value == -1 else stored.value

    def _encode(self, value: Any) -> int | float:
        if self.ctype is ctypes.c_float:
            if not isinstance(value, numbers.Real):
                raise ArgumentTypeError(f"{self.name}: got {value!r}; pass a number")
            return float(value)
        # Each release of the library adds shapes, and itself refuses those that it does not know.
        is_shape_id = type(value) is int and self.kind in (Tile, Stages, ClusterShape)
        if isinstance(self.kind, enum.EnumType) and not is_shape_id:
            value = member(self.name, value, self.kind)
            require_version(f"{self.name}: {value.name}", MEMBERS_SINCE.get(self.kind, {}).get(value, 0))
        return integer(self.name, value, self.ctype)


class OptionalType(Attribute[DataType | None]):
    """A data type that is None until it is set."""

    def __init__(self, number: int) -> None:
        super().__init__(number, ctypes.c_int32, DataType)

    def _encode(self, value: Any) -> int | float:
        return -1 if value is None else super()._encode(value)


class Pointer(Attribute[int]):
    """Set from an array or a descriptor, which is then kept alive, or from an address; read as an address."""

    def __init__(self, number: int, *, since: int = 0) -> None:
        super().__init__(number, ctypes.c_uint64, int, since=since)

    def _encode(self, value: Any) -> int:
        return value.address if isinstance(value, Attributed) else pointer_of(self.name, value)


class IdList(Attribute[tuple[int, ...]]):
    def __init__(self, number: int) -> None:
        super().__init__(number, ctypes.c_uint32, tuple, read_only=True)

    def _load(self, instance: Attributed) -> tuple[int, ...]:
        return tuple(memoryview(instance.get_raw(self.number)).cast("I"))
