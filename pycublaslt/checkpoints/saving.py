"""`save_checkpoint`. Shards get new names, and replacing config.json, which lists them, is the moment of change."""

import contextlib
import fcntl
import json
import os
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import ArgumentError, ArgumentTypeError, CheckpointError
from ..layers.linear import Linear
from ..ops.host import Values
from ..progress import progress
from ..quant import plain
from ..quant.transfers import to_host
from ..quant.weight import QuantizedWeight
from ..runtime.operands import Array
from . import folders, own
from .shards import OUR_FILE, TYPES

_SHARD_BYTES = 1 << 29  # a shard is held in memory while it fills
_LAYER_PARTS = {"weight", "bias", *plain.NAMES}


def _check_replaceable(folder: Path) -> None:
    """Files that a killed save left behind count for nothing."""
    files = {name: path for name, path in folders.list_files(folder).items() if not OUR_FILE.fullmatch(name)}
    settings = folders.read_config(folder, files).section(folders.SETTINGS_KEYS[0])
    if files and settings.get(str, "quant_method", default="") != own.METHOD:
        raise CheckpointError(
            f"{folder}: it is neither empty nor a checkpoint saved by pycublaslt; choose another folder"
        )
    if files:
        own.Own(settings)  # refuses a later release's


def _layer_arrays(name: str, layer: Linear) -> dict[str, Values]:
    if not isinstance(layer, Linear):
        raise ArgumentTypeError(f"layers[{name!r}] is a {type(layer).__name__}; pass an lt.Linear, or an MLP's two")
    if isinstance(layer.weight, QuantizedWeight):
        arrays = plain.to_arrays(layer.weight.T if layer._stored_k_first else layer.weight)
    else:
        weight = to_host(name, layer.weight)
        arrays = {"weight": weight.T if layer._stored_k_first else weight}
    arrays |= {} if layer.bias is None else {"bias": to_host(name, layer.bias)}
    return {f"{name}.{part}" if name else part: array for part, array in arrays.items()}


class _Draft:
    """The files of one save."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.prefix = folder, f"pycublaslt-{uuid.uuid4().hex[:12]}"
        self.shards: list[str] = []
        self._arrays: dict[str, Values] = {}
        self._bytes = 0

    def write(self, suffix: str, content: bytes) -> Path:
        path = self.folder / f"{self.prefix}-{suffix}"
        with open(path, "xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        return path

    def add(self, arrays: Mapping[str, Values]) -> None:
        for name, array in arrays.items():
            if array.dtype not in TYPES.values() or name == "__metadata__":
                raise ArgumentTypeError(f"{name!r} of type {array.dtype} cannot be stored in safetensors")
            if self._bytes + array.nbytes > _SHARD_BYTES:
                self.close_shard()
            self._arrays[name], self._bytes = np.asarray(array, order="C"), self._bytes + array.nbytes

    def close_shard(self) -> None:
        from safetensors.numpy import save

        if self._arrays:
            self.shards.append(self.write(f"{len(self.shards) + 1:05}.safetensors", save(self._arrays)).name)
        self._arrays, self._bytes = {}, 0


@contextlib.contextmanager
def _exclusively(folder: Path) -> Iterator[int]:
    """Two saves at once would remove each other's shards."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptor
    finally:
        os.close(descriptor)


def _remove_unlisted(folder: Path) -> None:
    """Goes by the config that is in place, so it is right however the save ended."""
    config = folders.read_config(folder, folders.list_files(folder))
    listed = config.section(folders.SETTINGS_KEYS[0]).get(list, "shards", default=[])
    for path in folder.iterdir():
        if OUR_FILE.fullmatch(path.name) and path.name not in listed:
            path.unlink()


def save_checkpoint(
    layers: Mapping[str, Linear],
    folder: str | os.PathLike[str],
    *,
    tensors: Mapping[str, Array] | None = None,
    config: Mapping[str, Any] | None = None,
) -> None:
    """Writes the layers, the other tensors and the model's config. The last two default to a loaded checkpoint's own.

    The folder must be new, empty, or a checkpoint of ours, which stays whole until the new one is.
    """
    path = folders.as_path("folder", folder)
    others = getattr(layers, "tensors", {}) if tensors is None else tensors
    model = getattr(layers, "config", {}) if config is None else config
    for argument, mapping in (("layers", layers), ("tensors", others), ("config", model)):
        if not isinstance(mapping, Mapping) or not all(isinstance(key, str) and key.isprintable() for key in mapping):
            raise ArgumentTypeError(f"{argument}: got {type(mapping).__name__}; pass a mapping whose keys are names")
    for name in others:
        if (owner := name.rpartition("."))[0] in layers and owner[2] in _LAYER_PARTS:
            raise ArgumentError(f"tensors: {name} would be read back as a part of the layer {owner[0]}; rename it")
    try:
        json.dumps(model := folders.without_settings(model))
    except (TypeError, ValueError, RecursionError) as error:
        raise ArgumentTypeError(f"config cannot be written as JSON ({error})") from None

    try:
        with _exclusively(path) as descriptor:
            _check_replaceable(path)
            draft, listing = _Draft(path), {}
            try:
                for name, layer in progress(layers.items(), "saving", "layers"):
                    draft.add(_layer_arrays(name, layer))
                    listing[name] = {"activation": layer.activation}
                for name, array in others.items():
                    draft.add({name: to_host(name, array)})
                draft.close_shard()
                settings = {
                    "quant_method": own.METHOD,
                    "format_version": own.VERSION,
                    "shards": draft.shards,
                    "layers": listing,
                }
                text = json.dumps({**model, folders.SETTINGS_KEYS[0]: settings}, indent=1) + "\n"
                draft.write("config.json", text.encode()).replace(path / "config.json")
                os.fsync(descriptor)
            finally:
                _remove_unlisted(path)
    except OSError as error:
        raise CheckpointError(f"{path}: it cannot be written ({error})") from None
