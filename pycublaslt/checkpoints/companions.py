"""The files beside a model's weights, such as its tokenizer, and what a save does with those that it meets."""

import fnmatch
import hashlib
import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple, TypeAlias

from ..errors import CheckpointError
from .shards import OUR_FILE

Content: TypeAlias = Path | bytes

OTHER_WEIGHTS = tuple(
    f"*.{suffix}"
    for suffix in ("bin", "pt", "pth", "ckpt", "h5", "msgpack", "onnx", "onnx_data", "gguf", "ot", "tflite", "mlmodel")
)
_WEIGHTS = (*OTHER_WEIGHTS, "*.safetensors", "*.index.json")
# Files that change what a model does, so that another model's must not stay beside it.
INFLUENTIAL = (
    *("tokenizer*", "*tokens*.json", "vocab*", "merges.txt", "*.model", "*.spm", "*.tiktoken", "tekken.json"),
    *("*chat_template*", "*_config.json", "normalizer.json"),
)


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name.lower(), pattern) for pattern in patterns)


def is_weights(name: str) -> bool:
    return _matches(name, _WEIGHTS)


def files_in(folder: Path, but: Path | None = None) -> dict[str, Path]:
    """Lists a folder's files at any depth, by relative name.

    It leaves out the config, pycublaslt's shards, hidden folders and the folder `but`.
    """
    found: dict[str, Path] = {}
    for parent, children, names in os.walk(folder):
        paths = [Path(parent, name) for name in sorted(names) if not OUR_FILE.fullmatch(name)]
        found |= {path.relative_to(folder).as_posix(): path for path in paths if path.is_file()}
        children[:] = [name for name in children if name[0] != "." and Path(parent, name).resolve() != but]
    return {name: path for name, path in found.items() if name.lower() != "config.json"}


def digest(content: Content) -> str:
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    with open(content, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Changes(NamedTuple):
    written: Mapping[str, Content]
    removed: list[Path]
    record: dict[str, str]  # for the new config: the digest of each file as it was copied


def overwriting(files: Mapping[str, Content], record: Mapping[str, str]) -> Changes:
    """Writes these files, and leaves all others."""
    return Changes(files, [], {**record, **{name: digest(content) for name, content in files.items()}})


def replacing(folder: Path, files: Mapping[str, Content], record: Mapping[str, str], same_config: bool) -> Changes:
    """Makes `files` the folder's companions. It replaces or removes only copies that `record` shows untouched."""
    present, new = files_in(folder), {name: digest(content) for name, content in files.items()}
    same_model = same_config and new == record
    written, removed = dict(files), []
    for name, path in present.items():
        if name not in new and name not in record and not _matches(name, INFLUENTIAL):
            continue
        found = digest(path)
        if found == new.get(name):
            del written[name]
        elif found == record.get(name):
            removed += [path] if name not in new else []
        elif not same_model:
            raise CheckpointError(
                f"{path}: it was edited or added after the last save, or belongs to another model; "
                "move it away, or choose another folder"
            )
        elif name in written:
            del written[name]
            warnings.warn(f"{path} was edited after it was copied, so it stays as it is", stacklevel=2)
    return Changes(written, removed, new)
