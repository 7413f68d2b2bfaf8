"""Compiles the sources in `kernels/` with NVRTC, and keeps the cubins on disk. Needs no GPU."""

import functools
import hashlib
import logging
import re
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import CudaError, UnavailableError
from . import cuda, store
from .architectures import Capability, architecture_of
from .kernel_arguments import Arguments

_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package once installed, and beside it in a checkout.
SOURCE_DIR = _PACKAGE / "kernels" if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent / "kernels"
_start_lock = threading.Lock()
_CHECKSUM_BYTES = 32
_LARGEST_CUBIN = 64 << 20
_ASSERTION_MACROS = "common/arguments.cuh"

_log = logging.getLogger(__name__)
_unstored: dict[Path, bytes] = {}  # cubins that the cache folder could not take, by where they belong


class Specialization(NamedTuple):
    """The kernel `name` in `name.cu`, with the struct that it takes and values for its named constants."""

    name: str
    arguments: Arguments
    settings: tuple[tuple[str, int | str], ...]

    @classmethod
    def of(cls, name: str, arguments: Arguments, **settings: int | str) -> "Specialization":
        macros = [(key.upper(), value if isinstance(value, str) else int(value)) for key, value in settings.items()]
        return cls(name, arguments, tuple(macros))


def architecture(capability: Capability) -> str:
    return "sm_{}{}".format(*capability) + "a" * architecture_of(capability).has_wgmma


@functools.cache
def _sources(file_name: str) -> dict[str, bytes]:
    """Returns a file, then every header in kernels/ that it reaches."""
    found = {file_name: (SOURCE_DIR / file_name).read_bytes()}
    headers = [name.decode() for name in re.findall(rb'^#include "(.+)"', found[file_name], re.MULTILINE)]
    if b"#include HEADER_NAMED" in found[file_name]:  # a setting picks one of the files that are named after this one
        variants = SOURCE_DIR.glob(file_name.replace(".cuh", "_*.cuh"))
        headers += sorted(path.relative_to(SOURCE_DIR).as_posix() for path in variants)
    for header in headers:
        found |= _sources(header)
    return found


def _kernel_sources(name: str) -> dict[str, bytes]:
    (path,) = SOURCE_DIR.glob(f"*/{name}.cu")
    return _sources(path.relative_to(SOURCE_DIR).as_posix()) | _sources(_ASSERTION_MACROS)


@functools.cache
def source_hash(name: str) -> str:
    return hashlib.sha256(repr(_kernel_sources(name)).encode()).hexdigest()


@functools.cache
def _include_dir() -> str:
    folder = cuda.pathfinder().find_nvidia_header_directory("cudart")
    if folder is None:
        raise UnavailableError(f"the CUDA runtime's headers were not found; {cuda.INSTALL_HINT}")
    return folder


@functools.cache
def toolchain() -> tuple[object, ...]:
    """Returns the versions of the compiler and of NVIDIA's headers."""
    with open(Path(_include_dir(), "cuda_runtime_api.h"), "rb") as header:
        headers = re.search(rb"define CUDART_VERSION +(\d+)", header.read(1 << 15))
    return *cuda.check(cuda.nvrtc().nvrtcVersion()), int(headers[1]) if headers else None


@functools.cache
def _started_nvrtc() -> Any:
    """Returns NVRTC after a first compilation.

    That opens another library, which can fail if two threads do so at once.
    """
    nvrtc = cuda.nvrtc()
    program = cuda.check(nvrtc.nvrtcCreateProgram(b"", b"empty.cu", 0, [], []))
    nvrtc.nvrtcCompileProgram(program, 0, [])
    nvrtc.nvrtcDestroyProgram(program)
    return nvrtc


def _options(kernel: Specialization, arch: str) -> list[str]:
    return [f"-arch={arch}", "-std=c++17", "-default-device", *(f"-D{name}={value}" for name, value in kernel.settings)]


def _check_architecture(arch: str) -> None:
    nvrtc = cuda.nvrtc()
    known = cuda.check(nvrtc.nvrtcGetSupportedArchs())
    if (number := int(re.sub(r"\D", "", arch))) not in known:
        version = "{}.{}".format(*cuda.check(nvrtc.nvrtcVersion()))
        remedy = "upgrade the NVRTC package" if number > min(known) else "install pycublaslt[cu12]"
        raise UnavailableError(f"NVRTC {version} cannot compile for this GPU, {arch}; {remedy}")


def compile_cubin(kernel: Specialization, arch: str, *extra_options: str) -> tuple[bytes, str]:
    """Returns the cubin and the compiler's log."""
    with _start_lock:
        nvrtc = _started_nvrtc()
    (file_name, source), *headers = _kernel_sources(kernel.name).items()
    source += f'\n#include "{_ASSERTION_MACROS}"\n{kernel.arguments.assertions}\n'.encode()
    names, texts = [name.encode() for name, _ in headers], [text for _, text in headers]
    program = cuda.check(nvrtc.nvrtcCreateProgram(source, file_name.encode(), len(headers), texts, names))
    try:
        options = [option.encode() for option in (*_options(kernel, arch), f"-I{_include_dir()}", *extra_options)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytes(cuda.check(nvrtc.nvrtcGetProgramLogSize(program)) + 1)
        cuda.check(nvrtc.nvrtcGetProgramLog(program, log))
        text = log.rstrip(b"\0").decode(errors="replace")
        if int(status):
            _check_architecture(arch)
            raise CudaError(f"{file_name} did not compile with {' '.join(_options(kernel, arch))}:\n{text}")
        cubin = bytes(cuda.check(nvrtc.nvrtcGetCUBINSize(program)))
        cuda.check(nvrtc.nvrtcGetCUBIN(program, cubin))
        return cubin, text
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Cubin(NamedTuple):
    content: bytes
    path: Path | None  # None if the cache folder could not take it


def cached_cubin(kernel: Specialization, arch: str) -> Cubin:
    """Returns a kernel's cubin from the cache folder if it is intact there, and otherwise compiles it."""
    inputs = source_hash(kernel.name), kernel.arguments.assertions, _options(kernel, arch), toolchain()
    key = hashlib.sha256(repr(inputs).encode()).hexdigest()
    name = f"kernels/{kernel.name}-{key[:32]}.cubin"
    path = store.cache_dir() / name

    def sealed(cubin: bytes) -> bytes:
        # The loader ignores what follows the ELF image. The key is included, so another kernel's file fails too.
        return cubin + hashlib.sha256(key.encode() + cubin).digest()

    content = store.read(name, _LARGEST_CUBIN)
    if content == sealed(content[:-_CHECKSUM_BYTES]):
        _log.debug("cache hit for the %s kernel: %s", kernel.name, path)
        return Cubin(content, path)
    if path not in _unstored:
        _log.debug("cache miss for the %s kernel: %s", kernel.name, path)
        start = time.perf_counter()
        content = sealed(compile_cubin(kernel, arch)[0])
        seconds = time.perf_counter() - start
        _log.info("compiled the %s kernel for %s in %.2f s: %s", kernel.name, arch, seconds, dict(kernel.settings))
        if store.publish(name, content):
            return Cubin(content, path)
        _unstored[path] = content
    return Cubin(_unstored[path], None)
