"""Loads CuPy and cuda-python on first use, and turns their failures into `lt.Error`."""

import contextlib
import functools
import importlib
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from ..errors import CudaError, Error, OutOfMemoryError, UnavailableError

INSTALL_HINT = (
    "install pycublaslt with the extra that matches the driver, pycublaslt[cu12] or pycublaslt[cu13] "
    "(nvidia-smi shows its CUDA version)"
)
_OUT_OF_MEMORY, _NOT_INITIALIZED = 2, 3  # the same codes in the driver and the runtime
_TORCH_OOM = ("DefaultCPUAllocator", "CUDA error: out of memory")  # in errors that have no class of their own
_FORKED = (
    "CUDA cannot be used in a process that was forked after its parent had used it; start workers with "
    'multiprocessing.get_context("spawn"), or pass CPU arrays'
)


def _load(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UnavailableError(f"{module} cannot be imported ({error}); {INSTALL_HINT}") from error


@functools.cache
def cupy() -> Any:
    return _load("cupy")


@functools.cache
def runtime() -> Any:
    """Returns CuPy's wrapper of the CUDA runtime, whose calls are the cheapest to make from Python."""
    return cupy().cuda.runtime


@functools.cache
def pathfinder() -> Any:
    return _load("cuda.pathfinder")


def library_path(name: str) -> str:
    """Loads one of NVIDIA's libraries, or finds the copy that the process already has."""
    finder = pathfinder()
    try:
        return finder.load_nvidia_dynamic_lib(name).abs_path
    except finder.DynamicLibNotFoundError as error:
        raise UnavailableError(f"the {name} library was not found; {INSTALL_HINT}") from error


@functools.cache
def nvrtc() -> Any:
    library_path("nvrtc")
    return _load("cuda.bindings.nvrtc")


@functools.cache
def driver() -> Any:
    module = _load("cuda.bindings.driver")
    try:
        check(module.cuInit(0))
    except UnavailableError:
        raise
    except (RuntimeError, OSError) as error:
        raise UnavailableError(
            f"no NVIDIA driver with a GPU was found ({error}); install one and {INSTALL_HINT}, "
            "or pass CPU arrays, which need neither"
        ) from error
    return module


os.register_at_fork(after_in_child=driver.cache_clear)


def release_with(owner: object, release: Callable[..., object], *arguments: object) -> "weakref.finalize[Any, Any]":
    """Frees a resource when its owner goes, but not at exit, when CUDA may be gone, nor in a forked child."""
    process = os.getpid()
    finalizer = weakref.finalize(owner, lambda: os.getpid() == process and release(*arguments))
    finalizer.atexit = False
    return finalizer


@functools.cache
def _also(other: type[Exception]) -> type[OutOfMemoryError]:
    members = {"__module__": OutOfMemoryError.__module__, "__reduce__": lambda self: (OutOfMemoryError, self.args)}
    return type("OutOfMemoryError", (OutOfMemoryError, other), members)


def out_of_memory(text: str) -> OutOfMemoryError:
    """Makes an out-of-memory error.

    If torch is in use it is torch's error too, so that code which retries catches it.
    """
    torchs = getattr(sys.modules.get("torch"), "OutOfMemoryError", None)
    return (_also(torchs) if torchs else OutOfMemoryError)(text)


def _failure(status: int, text: str) -> Error:
    if status == _NOT_INITIALIZED:
        return UnavailableError(f"{text}: {_FORKED}")
    return out_of_memory(text) if status == _OUT_OF_MEMORY else CudaError(text)


def gpu_available() -> bool:
    """Whether a GPU, its driver and the packages that drive it are all present."""
    try:
        driver()
        cupy()
    except UnavailableError:
        return False
    return True


def check(result: tuple[Any, ...]) -> Any:
    """Unpacks what a cuda-python call returned, raising on a failure."""
    status, *values = result
    if int(status):
        code = int(status)
        if not status.name.startswith("CUDA_"):  # NVRTC numbers its failures in its own way
            code = _OUT_OF_MEMORY if "OUT_OF_MEMORY" in status.name else 0
        raise _failure(code, f"CUDA reported {status.name}")
    return values[0] if len(values) == 1 else values


def translate(error: Exception) -> Exception:
    """Returns the `lt.Error` for an exception from CuPy or torch. Any other exception is returned as it is."""
    if isinstance(error, Error):
        return error
    name = type(error).__name__
    from_cuda = name in ("CUDARuntimeError", "CUDADriverError")
    if isinstance(error, MemoryError) or name == "OutOfMemoryError" or any(map(str(error).__contains__, _TORCH_OOM)):
        return out_of_memory(f"out of memory: {error}")
    if from_cuda:
        return _failure(getattr(error, "status", 0), str(error))
    return error


@contextlib.contextmanager
def translated() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise translate(error) from error.__cause__


@contextlib.contextmanager
def relaxed_capture() -> Iterator[None]:
    """Lets this thread allocate, load and query without spoiling a graph capture, its own or another's."""
    cu = driver()
    previous = check(cu.cuThreadExchangeStreamCaptureMode(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    try:
        yield
    finally:
        cu.cuThreadExchangeStreamCaptureMode(previous)
