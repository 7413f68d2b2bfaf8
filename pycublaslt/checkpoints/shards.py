"""The safetensors files of a checkpoint, mapped into memory."""

import json
import mmap
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from ..errors import CheckpointError
from ..ops.host import Values
from .settings import Settings, read_json

OUR_FILE = re.compile(r"pycublaslt-[0-9a-f]{12}-(\d+\.safetensors|config\.json)")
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


class Stored(NamedTuple):
    """One tensor in its file. The mapping outlives a deletion of the file, as by a later save."""

    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]
    content: memoryview

    def array(self) -> Values:
        """Read-only, and in place."""
        if self.dtype not in TYPES:
            raise CheckpointError(f"{self.path}: {self.name} has the type {self.dtype}, which is not supported")
        try:
            return np.frombuffer(self.content, TYPES[self.dtype]).reshape(self.shape)
        except ValueError as error:
            raise CheckpointError(f"{self.path}: {self.name} cannot be an array ({error})") from None


def _open_shard(path: Path) -> dict[str, Stored]:
    from safetensors import SafetensorError, safe_open

    try:
        if not path.is_file():
            raise CheckpointError(f"{path}: this shard is missing; fetch the checkpoint again")
        with safe_open(path, "numpy"), open(path, "rb") as file:  # the library checks the header against the file
            content = memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path}: it is truncated, damaged or unreadable ({error}); fetch it again") from None
    # Its own arrays would be copies, and lack FP8.
    start = 8 + int.from_bytes(content[:8], "little")
    header, data = json.loads(bytes(content[8:start])), content[start:]
    header.pop("__metadata__", None)
    return {
        name: Stored(path, name, entry["dtype"], tuple(entry["shape"]), data[slice(*entry["data_offsets"])])
        for name, entry in header.items()
    }


def _shard_path(listing: Settings, name: Any) -> Path:
    """Only the name must stay inside the folder: the hub's cache is made of links that lead out of it."""
    if not isinstance(name, str) or not name.isprintable() or name.startswith("/") or ".." in PurePosixPath(name).parts:
        listing.refuse(f"the shard name {repr(name)[:80]} leaves the checkpoint's folder, or is no file name")
    return listing.path.parent / name


def open_listed(listing: Settings, names: Iterable[Any]) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for name in names:
        shard = _open_shard(_shard_path(listing, name))
        for twin in sorted(shard.keys() & tensors.keys()):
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
    return tensors


def open_published(folder: Path, files: dict[str, Path], base_name: str) -> dict[str, Stored]:
    """`files` are the folder's, by their names in lower case."""
    named = [f"{base}.safetensors{suffix}" for base in ("model", base_name) for suffix in ("", ".index.json")]
    others = [name for name in files if name.endswith(".safetensors.index.json")]
    others = others or [name for name in files if name.endswith(".safetensors")]
    found = [name for name in named if name in files][:1] or others
    if not found:
        pickled = any(name.endswith((".bin", ".pt", ".pth", ".ckpt")) for name in files)
        remark = "; pickled weights are never loaded, so convert them to safetensors" * pickled
        raise CheckpointError(f"{folder}: it has no safetensors file{remark}")
    if OUR_FILE.fullmatch(found[0]):
        raise CheckpointError(f"{folder}: the config.json that lists {found[0]} is missing; save the checkpoint again")
    if len(found) > 1 or re.search(r"-\d+-of-0*([2-9]|[1-9]\d+)\.safetensors$", found[0]):
        raise CheckpointError(
            f"{folder}: model.safetensors.index.json is missing, so {found[0]} is not all of the model"
        )
    return (_open_indexed if found[0].endswith(".json") else _open_shard)(files[found[0]])
