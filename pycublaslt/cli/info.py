"""`pycublaslt info`."""

import argparse
import importlib.metadata
import platform
from collections.abc import Callable
from typing import Any

from .. import __version__, binding
from ..binding.library import version_text
from ..errors import Error, UnavailableError
from ..runtime import compiler, cuda
from ..runtime.devices import get_device
from ..runtime.store import cache_dir


def _cuda_text(version: int) -> str:
    return f"CUDA {version // 1000}.{version % 1000 // 10}"


def _driver() -> str:
    return _cuda_text(cuda.check(cuda.driver().cuDriverGetVersion()))


def _cupy() -> str:
    with cuda.translated():
        runtime = cuda.cupy().cuda.get_local_runtime_version()
    if cuda.gpu_available() and runtime // 1000 > cuda.check(cuda.driver().cuDriverGetVersion()) // 1000:
        raise UnavailableError(f"it is built for CUDA {runtime // 1000}, which the driver lacks; {cuda.INSTALL_HINT}")
    return f"{cuda.cupy().__version__}, {_cuda_text(runtime)}"


def _package(name: str, remedy: str) -> Callable[[], str]:
    def version() -> str:
        try:
            return importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            raise UnavailableError(remedy) from None

    return version


_FOR_A_GPU = {
    "driver": _driver,
    "CuPy": _cupy,
    "cuBLASLt": lambda: version_text(binding.version()),
    "NVRTC": lambda: "{}.{}".format(*compiler.toolchain()),
}
_OPTIONAL = {
    "torch": _package("torch", "for pycublaslt.torch, install pycublaslt[torch]"),
    "transformers": _package("transformers", "for from_pretrained, install transformers"),
    "huggingface_hub": _package("huggingface_hub", "for models by name, install pycublaslt[hub]"),
}


def _probe(name: str, version: Callable[[], str]) -> dict[str, Any]:
    try:
        return {"part": name, "version": version(), "problem": None}
    except (Error, OSError, RuntimeError) as error:  # a broken installation fails in many ways
        return {"part": name, "version": None, "problem": " ".join(str(error).split())}


def report(options: argparse.Namespace) -> dict[str, Any]:
    parts = {name: _probe(name, version) for name, version in (_FOR_A_GPU | _OPTIONAL).items()}
    count = cuda.check(cuda.driver().cuDeviceGetCount()) if parts["driver"]["version"] else 0
    gpus = [
        {
            "device": str(gpu),
            "model": gpu.model,
            "capability": "{}.{}".format(*gpu.capability),
            "multiprocessors": gpu.multiprocessors,
        }
        for gpu in map(get_device, range(count))
    ]
    return {
        "gpus": gpus,
        "parts": list(parts.values()),
        "pycublaslt": __version__,
        "python": platform.python_version(),
        "cache": str(cache_dir()),
        "gpu_ready": bool(gpus) and all(parts[name]["version"] for name in _FOR_A_GPU),
    }
