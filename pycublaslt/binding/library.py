"""Finds and loads libcublasLt, and declares its functions."""

import contextlib
import ctypes
import functools
import os
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from ..errors import CublasLtError, OutOfMemoryError, UnavailableError, UnsupportedError
from ..runtime import cuda
from .enums import Status

MINIMUM_VERSION = 120804  # earlier ones give wrong results with a bias when M or N is 1

_SET = (c_void_p, c_int, c_void_p, c_size_t)
_GET = (*_SET, c_void_p)
_CREATE = {
    "MatmulDesc": (c_int, c_int),
    "MatrixLayout": (c_int, c_uint64, c_uint64, c_int64),
    "MatmulPreference": (),
    "MatrixTransformDesc": (c_int,),
    "EmulationDesc": (),
}
# Argument types, by name without the prefix.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "Create": (c_void_p,),
    "Destroy": (c_void_p,),
    "GetVersion": (),
    "GetCudartVersion": (),
    "GetProperty": (c_int, c_void_p),
    "GetStatusName": (c_int,),
    "GetStatusString": (c_int,),
    "HeuristicsCacheGetCapacity": (c_void_p,),
    "HeuristicsCacheSetCapacity": (c_size_t,),
    "DisableCpuInstructionsSetMask": (c_uint,),
    "GroupedMatrixLayoutCreate": (c_void_p, c_int, c_int, *[c_void_p] * 3),
    "Matmul": (*[c_void_p] * 14, c_size_t, c_void_p),
    "MatrixTransform": (c_void_p,) * 11,
    "MatmulAlgoGetHeuristic": (*[c_void_p] * 7, c_int, c_void_p, c_void_p),
    "MatmulAlgoGetHeuristicForStream": (*[c_void_p] * 7, c_int, *[c_void_p] * 3),
    "MatmulAlgoGetIds": (c_void_p, *[c_int] * 7, c_void_p, c_void_p),
    "MatmulAlgoInit": (c_void_p, *[c_int] * 7, c_void_p),
    "MatmulAlgoCheck": (c_void_p,) * 8,
    "MatmulAlgoCheckForStream": (c_void_p,) * 9,
    "MatmulAlgoCapGetAttribute": _GET,
    "MatmulAlgoConfigGetAttribute": _GET,
    "MatmulAlgoConfigSetAttribute": _SET,
    "LoggerSetCallback": (c_void_p,),
    "LoggerSetFile": (c_void_p,),
    "LoggerOpenFile": (c_char_p,),
    "LoggerSetLevel": (c_int,),
    "LoggerSetMask": (c_int,),
    "LoggerForceDisable": (),
    **{f"{kind}Create": (c_void_p, *arguments) for kind, arguments in _CREATE.items()},
    **{f"{kind}Destroy": (c_void_p,) for kind in _CREATE},
    **{f"{kind}SetAttribute": _SET for kind in _CREATE},
    **{f"{kind}GetAttribute": _GET for kind in _CREATE},
}
_RESULTS: dict[str, Any] = {  # all others return a status
    "GetVersion": c_size_t,
    "GetCudartVersion": c_size_t,
    "GetStatusName": c_char_p,
    "GetStatusString": c_char_p,
    "DisableCpuInstructionsSetMask": c_uint,
}
# The first version that has each function that the oldest lacks.
FUNCTIONS_SINCE = {name: 130100 for name in SIGNATURES if name.startswith("EmulationDesc")} | {
    "GroupedMatrixLayoutCreate": 130200,
    "MatmulAlgoCheckForStream": 130501,
    "MatmulAlgoGetHeuristicForStream": 130501,
}


def version_text(number: int) -> str:
    return f"{number // 10000}.{number // 100 % 100}.{number % 100}"


@functools.cache
def library() -> ctypes.CDLL:
    with contextlib.suppress(UnavailableError):
        cuda.library_path("nvrtc")  # cuBLASLt may open it by its bare name, which finds no wheel
    path = os.environ.get("PYCUBLASLT_LIBRARY") or cuda.library_path("cublasLt")
    try:
        loaded = ctypes.CDLL(path)
        found = loaded.cublasLtGetVersion()
    except (OSError, AttributeError) as error:
        raise UnavailableError(f"{path} cannot be loaded as cuBLASLt ({error}); {cuda.INSTALL_HINT}") from error
    if found < MINIMUM_VERSION:
        raise UnavailableError(
            f"{path} is cuBLASLt {version_text(found)}, and {version_text(MINIMUM_VERSION)} or later is needed; "
            f"{cuda.INSTALL_HINT}, or name another file in PYCUBLASLT_LIBRARY"
        )
    return loaded


def require_version(feature: str, since: int) -> None:
    if since and version() < since:
        raise UnsupportedError(
            f"{feature} needs cuBLASLt {version_text(since)}, but {version_text(version())} is loaded; upgrade it"
        )


@functools.cache
def function(name: str) -> Any:
    require_version(f"cublasLt{name}", FUNCTIONS_SINCE.get(name, 0))
    try:
        found = library()[f"cublasLt{name}"]
    except AttributeError:
        raise UnsupportedError(f"cuBLASLt {version_text(version())} does not export cublasLt{name}") from None
    found.argtypes, found.restype = SIGNATURES[name], _RESULTS.get(name, c_int)
    return found


def failure(name: str, status: int) -> Exception:
    text = f"cublasLt{name} failed with {status_name(status)}: {status_string(status)}"
    return OutOfMemoryError(text) if status == Status.ALLOC_FAILED else CublasLtError(text, status)


def call(name: str, *arguments: Any) -> None:
    if status := function(name)(*arguments):
        raise failure(name, status)


def version() -> int:
    """Returns cuBLASLt's version, as major * 10000 + minor * 100 + patch."""
    return function("GetVersion")()


def cudart_version() -> int:
    return function("GetCudartVersion")()


def status_name(status: int) -> str:
    return function("GetStatusName")(status).decode()


def status_string(status: int) -> str:
    return function("GetStatusString")(status).decode()
