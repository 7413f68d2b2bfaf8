"""cuBLASLt's logger, which is one for the whole process."""

import ctypes
import os
from collections.abc import Callable
from typing import IO, Any

from ..errors import ArgumentError, ArgumentTypeError
from .attributes import integer
from .library import call

__all__ = ["force_disable", "open_file", "set_callback", "set_file", "set_level", "set_mask"]

_Callback = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_char_p)
_UNBUFFERED = 2  # _IONBF
_callbacks: list[object] = []  # never freed: another thread may still be inside a replaced one


def set_callback(callback: Callable[[int, str, str], object] | None) -> None:
    """Calls `callback(level, function_name, message)` for each message; None stops that."""
    if callback is None:
        return call("LoggerSetCallback", None)
    if not callable(callback):
        raise ArgumentTypeError(f"callback: got {callback!r}; pass a function of (level, function_name, message)")

    def relay(level: int, function_name: bytes, message: bytes) -> None:
        callback(level, function_name.decode(errors="replace"), message.decode(errors="replace"))

    _callbacks.append(_Callback(relay))
    call("LoggerSetCallback", _callbacks[-1])


def open_file(path: str | os.PathLike[str]) -> None:
    """Sends the log to a file, in place of standard output."""
    call("LoggerOpenFile", os.fsencode(path))


def set_file(file: IO[Any]) -> None:
    """Sends the log to a file that is open for writing, such as `sys.stderr`. The caller may close it afterwards."""
    try:
        descriptor = os.dup(file.fileno())
    except (AttributeError, OSError, ValueError):
        raise ArgumentTypeError(f"file: got {file!r}; pass an open file of the operating system") from None
    libc = ctypes.CDLL(None)
    libc.fdopen.restype = ctypes.c_void_p
    stream = ctypes.c_void_p(libc.fdopen(descriptor, b"w"))  # never closed: another thread may be logging
    if not stream:
        os.close(descriptor)
        raise ArgumentError(f"file: {file!r} is not open for writing")
    libc.setvbuf(stream, None, _UNBUFFERED, ctypes.c_size_t(0))
    call("LoggerSetFile", stream)


def set_level(level: int) -> None:
    """Sets the log level: 0 is off, 1 errors, 2 trace, 3 hints, 4 information, and 5 every call."""
    if not 0 <= integer("level", level, ctypes.c_int) <= 5:
        raise ArgumentError(f"level: got {level}; use 0 (off) to 5 (every call)")
    call("LoggerSetLevel", level)


def set_mask(mask: int) -> None:
    """Selects levels one by one: level n is bit n - 1."""
    call("LoggerSetMask", integer("mask", mask, ctypes.c_int))


def force_disable() -> None:
    """Turns logging off for the rest of the process."""
    call("LoggerForceDisable")
