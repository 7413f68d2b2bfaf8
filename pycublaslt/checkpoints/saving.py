"""`save_checkpoint`. Shards get new names, and replacing config.json, which lists them, is the moment of change."""

import contextlib
import fcntl
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ..calls.operands import Array
from ..errors import ArgumentError, ArgumentTypeError, CheckpointError
from ..layers.linear import Linear
from ..progress import progress
from ..quant import plain
from ..quant.transfers import to_host
from ..quant.weight import QuantizedWeight
from ..steps.host import Values
from . import companions, folders
from .formats import own
from .loading import Contents
from .shards import OUR_FILE, TYPES, machine_limits, write_shard

_SHARD_BYTES = 1 << 29  # a shard is held in memory while it fills
_LAYER_PARTS = {"weight", "bias", *plain.NAMES}


class _Existing:
    """What a folder holds before a save. Files that a killed save left behind count for nothing."""

    def __init__(self, folder: Path) -> None:
        files = {name: path for name, path in folders.list_files(folder).items() if not OUR_FILE.fullmatch(name)}
        config = folders.read_config(folder, files)
        settings = config.section(folders.SETTINGS_KEYS[0])
        if files and settings.get(str, "quant_method", default="") != own.METHOD:
            raise CheckpointError(
                f"{folder}: it is neither empty nor a checkpoint saved by pycublaslt; choose another folder"
            )
        self.folder, self.config = folder, folders.without_settings(config.data)
        self.files = own.Own(settings).files if files else {}  # which refuses a later release's

    def refuse_to_drop(self, argument: str) -> None:
        """For `tensors` or `config`, where the caller has said nothing of it."""
        names = list(self.config)
        if argument == "tensors":
            try:
                names = list(Contents(self.folder).others)
            except CheckpointError:  # empty, or damaged
                names = []
        if names:
            raise CheckpointError(
                f"{self.folder}: this save would drop the checkpoint's {argument}, such as {names[0]}; pass "
                f"{argument}=load_checkpoint(folder).{argument} to keep them, or {argument}={{}} to drop them"
            )


def _layer_arrays(name: str, layer: Linear) -> dict[str, Values]:
    if not isinstance(layer, Linear):
        raise ArgumentTypeError(f"layers[{name!r}] is a {type(layer).__name__}; pass each lt.Linear in it by itself")
    if layer.norm:
        raise ArgumentError(
            f"layers[{name!r}] has a norm, which a checkpoint's layer cannot hold; save lt.Linear(layer.weight, "
            "layer.bias), and put layer.norm.gain in tensors"
        )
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
        """Only once the draft has been opened as a loader would open it."""
        with self.new_file("config.json") as file:
            file.write(json.dumps(config, indent=1).encode() + b"\n")
        try:
            Contents(self.folder, config=Path(file.name))
        except CheckpointError as error:
            raise ArgumentError(f"nothing was saved, since it would not open again: {error}") from None
        for name in self._companions:
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        Path(file.name).replace(self.folder / "config.json")
        for name, path in self._companions.items():
            path.replace(self.folder / name)


@contextlib.contextmanager
def _exclusively(folder: Path) -> Iterator[int]:
    """Two saves at once would remove each other's shards. A failure removes the folders that were made for it."""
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


def _remove_unlisted(folder: Path) -> None:
    """Goes by the config that is in place, so it is right however the save ended."""
    config = folders.read_config(folder, folders.list_files(folder))
    listed = config.section(folders.SETTINGS_KEYS[0]).get(list, "shards", default=[])
    for path in folder.iterdir():
        if OUR_FILE.fullmatch(path.name) and path.name not in listed:
            path.unlink()


def _check_arguments(layers: Any, tensors: Any, config: Any) -> None:
    for argument, mapping in (("layers", layers), ("tensors", tensors), ("config", config)):
        if not isinstance(mapping, Mapping) or not all(isinstance(key, str) and key.isprintable() for key in mapping):
            raise ArgumentTypeError(f"{argument}: got {type(mapping).__name__}; pass a mapping whose keys are names")
    for name in tensors:
        if (owner := name.rpartition("."))[0] in layers and owner[2] in _LAYER_PARTS:
            raise ArgumentError(f"tensors: {name} would be read back as a part of the layer {owner[0]}; rename it")
    try:
        json.dumps(folders.without_settings(config))
    except (TypeError, ValueError, RecursionError) as error:
        raise ArgumentTypeError(f"config cannot be written as JSON ({error})") from None


def _write_arrays(draft: _Draft, layers: Mapping[str, Linear], tensors: Mapping[str, Array]) -> dict[str, Any]:
    """Returns the settings that list them."""
    listing = {}
    for name, layer in progress(layers.items(), "saving", "layers"):
        draft.add(_layer_arrays(name, layer))
        listing[name] = {"activation": layer.activation}
    for name, array in tensors.items():
        draft.add({name: to_host(name, array)})
    draft.close_shard()
    return {"quant_method": own.METHOD, "format_version": own.VERSION, "shards": draft.shards, "layers": listing}


def save(
    folder: Path,
    layers: Mapping[str, Linear],
    tensors: Mapping[str, Array] | None,
    config: Mapping[str, Any] | None,
    *,
    files: Mapping[str, companions.Content] | None = None,
    files_are_all: bool = False,
    notes: Mapping[str, Any] | None = None,
) -> None:
    """`files` go beside the weights, and with `files_are_all` no other model's may stay. `notes` join the settings."""
    _check_arguments(layers, {} if tensors is None else tensors, {} if config is None else config)
    model = json.loads(json.dumps(folders.without_settings(config or {})))
    try:
        with machine_limits(folder, "saving to"), _exclusively(folder) as descriptor:
            existing = _Existing(folder)
            for argument in (name for name, given in (("tensors", tensors), ("config", config)) if given is None):
                existing.refuse_to_drop(argument)
            if files_are_all:
                changes = companions.replacing(folder, files or {}, existing.files, existing.config == model)
            else:
                changes = companions.overwriting(files or {}, existing.files)
            draft = _Draft(folder)
            try:
                settings = _write_arrays(draft, layers, tensors or {})
                settings |= {key: value for key, value in {**(notes or {}), "files": changes.record}.items() if value}
                for name, content in changes.written.items():
                    draft.add_companion(name, content)
                draft.commit({**model, folders.SETTINGS_KEYS[0]: settings})
                for path in changes.removed:
                    path.unlink()
                os.fsync(descriptor)
            finally:
                _remove_unlisted(folder)
    except OSError as error:
        raise CheckpointError(f"{folder}: it cannot be written ({error})") from None


def save_checkpoint(
    layers: Mapping[str, Linear],
    folder: str | os.PathLike[str],
    *,
    tensors: Mapping[str, Array] | None = None,
    config: Mapping[str, Any] | None = None,
) -> None:
    """Writes the layers, the other tensors and the model's config. The last two default to a loaded checkpoint's own.

    The folder must be new, empty, or a checkpoint of ours, which stays whole until the new one is. To replace one
    that has other tensors or a config, say what is to become of them.
    """
    save(
        folders.as_path("folder", folder),
        layers,
        getattr(layers, "tensors", None) if tensors is None else tensors,
        getattr(layers, "config", None) if config is None else config,
        notes=getattr(layers, "_notes", None),
    )
