"""The files of a save that is under way. They have names of their own until it is committed."""

import contextlib
import fcntl
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ..errors import ArgumentError, ArgumentTypeError, CheckpointError
from ..layers.linear import Linear
from ..quant.transfers import to_host
from ..quant.weight import QuantizedWeight
from ..steps.host import Values
from . import companions
from .loading import CheckpointIndex
from .shards import TYPES, write_shard

_SHARD_BYTES = 1 << 29  # a shard is held in memory while it fills


def layer_arrays(name: str, layer: Linear, store: Callable[[QuantizedWeight], dict[str, Values]]) -> dict[str, Values]:
    """Returns a layer's arrays by their full names. `store` gives those of a quantized weight."""
    if not isinstance(layer, Linear):
        raise ArgumentTypeError(f"layers[{name!r}] is a {type(layer).__name__}; pass each lt.Linear in it by itself")
    if layer.norm:
        raise ArgumentError(
            f"layers[{name!r}] has a norm, which a checkpoint's layer cannot hold; save lt.Linear(layer.weight, "
            "layer.bias), and put layer.norm.gain in tensors"
        )
    if isinstance(layer.weight, QuantizedWeight):
        arrays = store(layer.weight.T if layer._stored_k_first else layer.weight)
    else:
        weight = to_host(name, layer.weight)
        arrays = {"weight": weight.T if layer._stored_k_first else weight}
    arrays |= {} if layer.bias is None else {"bias": to_host(name, layer.bias)}
    return {f"{name}.{part}" if name else part: array for part, array in arrays.items()}


class Draft:
    """The files of one save."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.prefix = folder, f"pycublaslt-{uuid.uuid4().hex[:12]}"
        self.shards: list[str] = []
        self.shard_of: dict[str, str] = {}  # by the name of each tensor in a closed one
        self.total_bytes, self.is_committed = 0, False
        self._arrays: dict[str, Values] = {}
        self._bytes = 0
        self._companions: dict[str, Path] = {}

    @contextlib.contextmanager
    def new_file(self, suffix: str) -> Iterator[BinaryIO]:
        with open(self.folder / f"{self.prefix}-{suffix}", "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())

    def add(self, arrays: Mapping[str, Values]) -> None:
        for name, array in arrays.items():
            if array.dtype not in TYPES.values() or name == "__metadata__":
                raise ArgumentTypeError(f"{name!r} of type {array.dtype} cannot be stored in safetensors")
            if self._bytes + array.nbytes > _SHARD_BYTES:
                self.close_shard()
            self._arrays[name], self._bytes = np.asarray(array, order="C"), self._bytes + array.nbytes

    def close_shard(self) -> None:
        if self._arrays:
            with self.new_file(f"{len(self.shards) + 1:05}.safetensors") as file:
                write_shard(file, self._arrays)
            self.shards.append(Path(file.name).name)
            self.shard_of |= dict.fromkeys(self._arrays, self.shards[-1])
            self.total_bytes += self._bytes
        self._arrays, self._bytes = {}, 0

    def add_companion(self, name: str, content: companions.Content) -> None:
        if (self.folder / name).is_dir():
            raise CheckpointError(f"{self.folder / name}: it is a folder, where a file is to go; move it away")
        with self.new_file(f"{len(self._companions)}.draft") as file:
            if isinstance(content, bytes):
                file.write(content)
            else:
                with open(content, "rb") as source:
                    shutil.copyfileobj(source, file)
        self._companions[name] = Path(file.name)

    def commit(self, config: Mapping[str, Any]) -> None:
        """Writes the config, which completes the save, after checking that the draft opens as a checkpoint."""
        with self.new_file("config.json") as file:
            file.write(json.dumps(config, indent=1).encode() + b"\n")
        try:
            CheckpointIndex(self.folder, config=Path(file.name))
        except CheckpointError as error:
            raise ArgumentError(f"nothing was saved, since it would not open again: {error}") from None
        for name in self._companions:
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        Path(file.name).replace(self.folder / "config.json")
        self.is_committed = True
        for name, path in self._companions.items():
            path.replace(self.folder / name)


@contextlib.contextmanager
def exclusively(folder: Path) -> Iterator[int]:
    """Locks a folder, since two saves at once would remove each other's shards.

    A failure removes the folders that were made for it.
    """
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptor
    except BaseException:
        with contextlib.suppress(OSError):
            for path in made:
                path.rmdir()
        raise
    finally:
        os.close(descriptor)
