"""The safetensors files of a checkpoint.

They are read and not mapped, since a mapped file that shrinks kills its reader. `reading_in_part` is the exception.
"""

import contextlib
import errno
import json
import mmap
import os
import re
import resource
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, NamedTuple

import ml_dtypes
import numpy as np

from ..errors import CheckpointError, OutOfMemoryError
from ..steps.host import Values
from .settings import Settings, read_json

OUR_FILE = re.compile(r"pycublaslt-[0-9a-f]{12}-(\d+\.safetensors|config\.json|\d+\.draft)")
_PIECE_BYTES, _READING_THREADS = 4 << 20, 8
TYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    "C64": np.dtype(np.complex64),
    **{f"F{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    **{f"{kind}{8 * size}": np.dtype(f"{kind.lower()}{size}") for kind in "IU" for size in (1, 2, 4, 8)},
}
_maps = ContextVar("maps", default=False)


@contextlib.contextmanager
def machine_limits(path: Path, action: str) -> Iterator[None]:
    """Blames the machine, and not the file, where it is at fault. Other failures pass as they are."""
    try:
        yield
    except (MemoryError, OSError) as error:
        number, text = getattr(error, "errno", None), str(error)  # safetensors gives a number only in its text
        if isinstance(error, OutOfMemoryError):
            raise
        if isinstance(error, MemoryError) or number == errno.ENOMEM or os.strerror(errno.ENOMEM) in text:
            raise OutOfMemoryError(f"out of CPU memory while {action} {path}") from None
        if number in (errno.EMFILE, errno.ENFILE):
            raise CheckpointError(f"too many files are open for {action} {path}; raise `ulimit -n`") from None
        raise


def _identity(descriptor: int) -> tuple[int, ...]:
    status = os.fstat(descriptor)
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


class Shard:
    """A safetensors file.

    While file descriptors are plentiful it stays open, so it can still be read after a later save has deleted it.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._descriptor = path, None
        descriptor = os.open(path, os.O_RDONLY)
        self._identity = _identity(descriptor)
        if descriptor < resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2:  # the lowest free number is given out
            self._descriptor = descriptor
            weakref.finalize(self, os.close, descriptor)
        else:
            os.close(descriptor)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[int]:
        if self._descriptor is not None:
            yield self._descriptor
        else:
            with open(self.path, "rb", buffering=0) as file:
                yield file.fileno()

    def read(self, start: int, size: int) -> Values:
        try:
            with machine_limits(self.path, "reading"), self._opened() as descriptor:
                if _maps.get() and size and _identity(descriptor) == self._identity:
                    return _mapped(descriptor, start, size)
                content = np.empty(size, np.uint8)
                unchanged = _fill(descriptor, start, content) == size and _identity(descriptor) == self._identity
        except OSError as error:
            raise CheckpointError(f"{self.path}: it can no longer be read ({error.strerror})") from None
        if not unchanged:
            raise CheckpointError(f"{self.path}: it was truncated or changed after it was opened; load it again")
        return content


@contextlib.contextmanager
def reading_in_part(applies: bool) -> Iterator[None]:
    """Maps tensors into memory for a while, so that only the parts which are used get read.

    The caller must copy what it keeps, since a mapping does not survive a change to its file.
    """
    token = _maps.set(applies)
    try:
        yield
    finally:
        _maps.reset(token)


def _mapped(descriptor: int, start: int, size: int) -> Values:
    slack = start % mmap.ALLOCATIONGRANULARITY
    pages = mmap.mmap(descriptor, slack + size, access=mmap.ACCESS_COPY, offset=start - slack)
    return np.frombuffer(pages, np.uint8, size, slack)


def _fill(descriptor: int, start: int, content: Values) -> int:
    """Returns how many bytes were read. One thread alone would be slower than the copy to the GPU."""

    def piece(offset: int) -> int:
        return os.preadv(descriptor, [content[offset : offset + _PIECE_BYTES].data], start + offset)

    offsets = range(0, len(content), _PIECE_BYTES)
    if len(offsets) > 1:
        with contextlib.suppress(RuntimeError), ThreadPoolExecutor(_READING_THREADS) as pool:  # no room for a thread
            return sum(pool.map(piece, offsets))
    return sum(map(piece, offsets))


class Stored(NamedTuple):
    """Locates one tensor in its file."""

    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]
    shard: Shard
    start: int
    nbytes: int
    derive: Callable[[], Values] | None = None

    def derived(self, dtype: str, shape: tuple[int, ...], derive: Callable[[], Values]) -> "Stored":
        """Returns a tensor that takes this one's place, and whose values are computed whenever it is read."""
        return self._replace(dtype=dtype, shape=shape, derive=derive)

    def at(self, index: int) -> "Stored":
        """Returns the slice at this index of the first axis."""
        size = self.nbytes // self.shape[0]
        return self._replace(shape=self.shape[1:], start=self.start + index * size, nbytes=size)

    def array(self) -> Values:
        if self.derive:
            return self.derive()
        if self.dtype not in TYPES:
            raise CheckpointError(f"{self.path}: {self.name} has the type {self.dtype}, which is not supported")
        content = self.shard.read(self.start, self.nbytes)
        try:
            return content.view(TYPES[self.dtype]).reshape(self.shape)
        except ValueError as error:
            raise CheckpointError(f"{self.path}: {self.name} cannot be an array ({error})") from None


def _open_shard(path: Path) -> dict[str, Stored]:
    from safetensors import SafetensorError, safe_open

    try:
        if not path.is_file():
            raise CheckpointError(f"{path}: this shard is missing; fetch the checkpoint again")
        with machine_limits(path, "opening"):
            shard = Shard(path)
            with safe_open(path, "numpy"):  # it checks the header against the file, but its arrays lack FP8
                start = 8 + int.from_bytes(shard.read(0, 8).tobytes(), "little")
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path}: it is truncated, damaged or unreadable ({error}); fetch it again") from None
    header, tensors = json.loads(shard.read(8, start - 8).tobytes()), {}
    header.pop("__metadata__", None)
    for name, entry in header.items():
        first, end = entry["data_offsets"]
        tensors[name] = Stored(path, name, entry["dtype"], tuple(entry["shape"]), shard, start + first, end - first)
    return tensors


def write_shard(file: BinaryIO, arrays: Mapping[str, Values]) -> None:
    """Writes contiguous arrays as a safetensors file, without copying them.

    The safetensors library would copy them all, and abort the process if memory ran out.
    """
    type_names = {dtype: name for name, dtype in TYPES.items()}
    ordered = sorted(arrays.items(), key=lambda item: -item[1].itemsize)  # which keeps each one aligned
    header, end = {}, 0
    for name, array in ordered:
        header[name] = {
            "dtype": type_names[array.dtype],
            "shape": array.shape,
            "data_offsets": [end, end + array.nbytes],
        }
        end += array.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for _, array in ordered:
        file.write(array.reshape(-1).view(np.uint8).data)


def _shard_path(listing: Settings, name: Any) -> Path:
    """Returns a shard's path.

    Only its name must stay inside the folder, since the hub's cache consists of links that lead out of it.
    """
    if not isinstance(name, str) or not name.isprintable() or name.startswith("/") or ".." in PurePosixPath(name).parts:
        listing.refuse(f"the shard name {repr(name)[:80]} leaves the checkpoint's folder, or is not a file name")
    return listing.path.parent / name


def open_listed(listing: Settings, names: Iterable[Any]) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for name in names:
        shard = _open_shard(_shard_path(listing, name))
        if repeated := shard.keys() & tensors.keys():
            twin = min(repeated)
            listing.refuse(f"{twin} is in two shards, {tensors[twin].path.name} and {name}")
        tensors |= shard
    return tensors


def _open_indexed(path: Path) -> dict[str, Stored]:
    index, tensors = Settings(path, read_json(path)), {}
    shards: dict[Path, dict[str, Stored]] = {}
    for name, file_name in index.get(dict, "weight_map").items():
        if (shard := _shard_path(index, file_name)) not in shards:
            shards[shard] = _open_shard(shard)
        if name not in shards[shard]:
            raise CheckpointError(f"{shard}: {name} is missing, although {path.name} places it here")
        tensors[name] = shards[shard][name]
    unlisted: dict[str, Stored] = {}  # transformers reads each shard whole, whatever the index says of it
    for name, stored in (item for shard in shards.values() for item in shard.items() if item[0] not in tensors):
        if unlisted.setdefault(name, stored) is not stored:
            index.refuse(f"it omits {name}, which is in two shards, {unlisted[name].path.name} and {stored.path.name}")
    return tensors | unlisted


def open_published(folder: Path, files: dict[str, Path], base_name: str) -> dict[str, Stored]:
    """Opens the shards of a checkpoint that another library wrote. `files` is the result of `list_files`."""
    named = [f"{base}.safetensors{suffix}" for base in ("model", base_name) for suffix in ("", ".index.json")]
    others = [name for name in files if name.endswith(".safetensors.index.json")]
    others = others or [name for name in files if name.endswith(".safetensors")]
    found = [name for name in named if name in files][:1] or others
    if not found:
        pickled = any(name.endswith((".bin", ".pt", ".pth", ".ckpt")) for name in files)
        remark = "; pickled weights are never loaded, so convert them to safetensors" if pickled else ""
        raise CheckpointError(f"{folder}: it has no safetensors file{remark}")
    if OUR_FILE.fullmatch(found[0]):
        raise CheckpointError(f"{folder}: the config.json that lists {found[0]} is missing; save the checkpoint again")
    if len(found) > 1 or re.search(r"-\d+-of-0*([2-9]|[1-9]\d+)\.safetensors$", found[0]):
        raise CheckpointError(
            f"{folder}: model.safetensors.index.json is missing, so {found[0]} is not all of the model"
        )
    return (_open_indexed if found[0].endswith(".json") else _open_shard)(files[found[0]])
