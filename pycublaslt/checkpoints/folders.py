"""Finds a checkpoint's folder, its config, and the reader for its format."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import ArgumentError, ArgumentTypeError, CheckpointError, UnavailableError
from . import own
from .awq import Awq
from .compressed_tensors import CompressedTensors
from .fp8 import Fp8
from .gptq import Gptq
from .reader import Reader
from .settings import Settings, read_json

READERS: dict[str, type[Reader]] = {
    "gptq": Gptq,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    own.METHOD: own.Own,
}
SETTINGS_KEYS = ("quantization_config", "compression_config")
COMPANIONS = (
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "spiece.model",
    "chat_template.*",
    "generation_config.json",
    "preprocessor_config.json",
)


def as_path(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise ArgumentTypeError(f"{name}: got {type(value).__name__}; pass a folder's path")
    if not os.fspath(value) or "\0" in os.fsdecode(value):
        raise ArgumentError(f"{name}: got {value!r}; pass a folder's path")
    return Path(os.path.expanduser(os.fsdecode(value)))


def locate(source: Any, revision: str | None) -> Path:
    """A folder, or else text of the form of a model's name on the Hugging Face hub."""
    path = as_path("source", source)
    if os.path.isdir(path):
        if revision is not None:
            raise ArgumentError(f"revision: {path} is a folder, which has none; leave it out")
        return path
    if os.path.lexists(path) or not isinstance(source, str) or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source):
        raise CheckpointError(f"{path}: there is no such folder; pass the one that holds the safetensors files")
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise UnavailableError(
            f"{source} is no folder, and names on the hub need pycublaslt[hub]; install it"
        ) from None
    try:
        wanted, unwanted = ["*.json", "*.safetensors", *COMPANIONS], ["*/*", "consolidated*"]
        return Path(snapshot_download(source, revision=revision, allow_patterns=wanted, ignore_patterns=unwanted))
    except Exception as error:  # its failures have no common class
        raise CheckpointError(f"{source}: there is no such folder, and the hub did not give it ({error})") from error


def list_files(folder: Path) -> dict[str, Path]:
    """By name in lower case. Of two that differ in case alone, the lower wins."""
    try:
        return {path.name.lower(): path for path in sorted(folder.iterdir())}
    except OSError as error:
        raise CheckpointError(f"{folder}: it cannot be read ({error.strerror})") from None


def read_config(folder: Path, files: dict[str, Path]) -> Settings:
    path = files.get("config.json")
    return Settings(path, read_json(path)) if path else Settings(folder / "config.json", {})


def without_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """The model's own part of a config."""
    return {
        key: without_settings(value) if key == "text_config" and isinstance(value, Mapping) else value
        for key, value in config.items()
        if str(key).lower() not in SETTINGS_KEYS
    }


def reader_for(config: Settings, files: dict[str, Path]) -> Reader | None:
    """None for a dense checkpoint."""
    places = (each.section(key) for key in SETTINGS_KEYS for each in (config, config.section("text_config")))
    side_files = (files[name] for name in ("quantize_config.json", "quant_config.json") if name in files)
    settings = next((each for each in places if each.data), None)
    settings = settings or next((Settings(path, read_json(path)) for path in side_files), None)
    if settings is None:
        return None
    if settings.has("quant_method", "method"):
        return READERS[settings.one_of(tuple(READERS), "quant_method", "method")](settings)
    if settings.has("config_groups"):
        return CompressedTensors(settings)
    if settings.has("desc_act", "sym", "checkpoint_format"):
        return Gptq(settings)
    if settings.has("w_bit", "q_group_size", "version", "zero_point"):
        return Awq(settings)
    return Gptq(settings) if settings.has("bits", "wbits") else settings.refuse("quant_method is missing")
