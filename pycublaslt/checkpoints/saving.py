"""Saves a checkpoint. Shards get new names, and replacing config.json, which lists them, is the moment of change."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..calls.operands import Array
from ..errors import ArgumentError, ArgumentTypeError, CheckpointError
from ..layers.linear import Linear
from ..progress import progress
from ..quant import plain
from ..quant.transfers import to_host
from . import companions, exporting, folders
from .draft import Draft, exclusively, layer_arrays
from .formats import own
from .formats.compressed_tensors import CompressedTensors
from .loading import CheckpointIndex
from .shards import OUR_FILE, machine_limits

_LAYER_PARTS = {own.METHOD: ("weight", "bias", *plain.NAMES), exporting.METHOD: ("bias", *CompressedTensors.parts)}
FORMATS = tuple(_LAYER_PARTS)


class _Existing:
    """Describes what a folder holds before a save. Files that a killed save left behind are not counted."""

    def __init__(self, folder: Path) -> None:
        files = {name: path for name, path in folders.list_files(folder).items() if not OUR_FILE.fullmatch(name)}
        config = folders.read_config(folder, files)
        settings = config.section(folders.SETTINGS_KEYS[0])
        if files and settings.get(str, "quant_method", default="") != own.METHOD:
            raise CheckpointError(
                f"{folder}: it is neither empty nor a checkpoint saved by pycublaslt; choose another folder"
            )
        self.folder, self.config = folder, folders.without_settings(config.data)
        reader = own.Own(settings) if files else None  # which refuses a later release's
        if reader and reader.shards is None:
            raise CheckpointError(f"{folder}: save_pretrained wrote it; use that again, or choose another folder")
        self.files = reader.files if reader else {}

    def refuse_to_drop(self, argument: str) -> None:
        """Raises if the save would drop the existing `tensors` or `config`, for which the caller has passed nothing."""
        names = list(self.config)
        if argument == "tensors":
            try:
                names = list(CheckpointIndex(self.folder).others)
            except CheckpointError:  # empty, or damaged
                names = []
        if names:
            raise CheckpointError(
                f"{self.folder}: this save would drop the checkpoint's {argument}, such as {names[0]}; pass "
                f"{argument}=load_checkpoint(folder).{argument} to keep them, or {argument}={{}} to drop them"
            )


def _remove_unlisted(draft: Draft) -> None:
    """Removes the files that the config in place does not list. If that is not the draft's, only the draft's own go."""
    config = folders.read_config(draft.folder, folders.list_files(draft.folder))
    listed = config.section(folders.SETTINGS_KEYS[0]).get(list, "shards", default=[])
    for path in draft.folder.iterdir():
        is_removable = draft.is_committed or path.name.startswith(draft.prefix)
        if is_removable and OUR_FILE.fullmatch(path.name) and path.name not in listed:
            path.unlink()


def _check_arguments(layers: Any, tensors: Any, config: Any, format: Any) -> None:
    if format not in FORMATS:
        raise ArgumentError(f"format: got {format!r}; use {' or '.join(map(repr, FORMATS))}")
    for argument, mapping in (("layers", layers), ("tensors", tensors), ("config", config)):
        if not isinstance(mapping, Mapping) or not all(isinstance(key, str) and key.isprintable() for key in mapping):
            raise ArgumentTypeError(f"{argument}: got {type(mapping).__name__}; pass a mapping whose keys are names")
    for name in tensors:
        if (owner := name.rpartition("."))[0] in layers and owner[2] in _LAYER_PARTS[format]:
            raise ArgumentError(f"tensors: {name} would be read back as a part of the layer {owner[0]}; rename it")
    try:
        json.dumps(folders.without_settings(config))
    except (TypeError, ValueError, RecursionError) as error:
        raise ArgumentTypeError(f"config cannot be written as JSON ({error})") from None


def _write_arrays(draft: Draft, layers: Mapping[str, Linear], tensors: Mapping[str, Array]) -> dict[str, Any]:
    """Returns the settings that list them."""
    listing = {}
    for name, layer in progress(layers.items(), "saving", "layers"):
        draft.add(layer_arrays(name, layer, plain.to_arrays))
        listing[name] = {"activation": layer.activation}
    for name, array in tensors.items():
        draft.add({name: to_host(name, array)})
    draft.close_shard()
    return {"quant_method": own.METHOD, "format_version": own.VERSION, "shards": draft.shards, "layers": listing}


def _save_own(
    folder: Path,
    layers: Mapping[str, Linear],
    tensors: Mapping[str, Array] | None,
    config: dict[str, Any] | None,
    files: Mapping[str, companions.Content],
    files_are_all: bool,
    notes: Mapping[str, Any],
) -> None:
    with exclusively(folder) as descriptor:
        existing = _Existing(folder)
        for argument in (name for name, given in (("tensors", tensors), ("config", config)) if given is None):
            existing.refuse_to_drop(argument)
        if files_are_all:
            changes = companions.replacing(folder, files, existing.files, existing.config == (config or {}))
        else:
            changes = companions.overwriting(files, existing.files)
        draft = Draft(folder)
        try:
            settings = _write_arrays(draft, layers, tensors or {})
            settings |= {key: value for key, value in {**notes, "files": changes.record}.items() if value}
            for name, content in changes.written.items():
                draft.add_companion(name, content)
            draft.commit({**(config or {}), folders.SETTINGS_KEYS[0]: settings})
            for path in changes.removed:
                path.unlink()
            os.fsync(descriptor)
        finally:
            _remove_unlisted(draft)


def save(
    folder: Path,
    layers: Mapping[str, Linear],
    tensors: Mapping[str, Array] | None,
    config: Mapping[str, Any] | None,
    *,
    format: str = own.METHOD,
    files: Mapping[str, companions.Content] | None = None,
    files_are_all: bool = False,
    notes: Mapping[str, Any] | None = None,
    inspect: exporting.Inspector,
) -> None:
    """Writes a checkpoint. `files` go beside the weights, and with `files_are_all` no other model's files may stay.

    `notes` are added to the quantization settings.
    """
    _check_arguments(layers, {} if tensors is None else tensors, {} if config is None else config, format)
    model = json.loads(json.dumps(folders.without_settings(config or {})))
    try:
        with machine_limits(folder, "saving to"):
            if format == exporting.METHOD:
                exporting.export(folder, layers, tensors or {}, model, files or {}, notes or {}, inspect)
            else:
                _save_own(
                    folder, layers, tensors, None if config is None else model, files or {}, files_are_all, notes or {}
                )
    except OSError as error:
        raise CheckpointError(f"{folder}: it cannot be written ({error})") from None
