"""Finds a checkpoint's folder, its config, and the reader for its format."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import ArgumentError, ArgumentTypeError, CheckpointError, UnavailableError
from . import companions
from .formats import modelopt, own
from .formats.auto_round import AutoRound
from .formats.awq import Awq
from .formats.bitsandbytes import BitsAndBytes
from .formats.compressed_tensors import CompressedTensors
from .formats.fp8 import FbgemmFp8, Fp8, Mxfp8
from .formats.gptq import Gptq
from .formats.mxfp4 import Mxfp4
from .formats.quark import Quark
from .formats.reader import Reader
from .settings import Settings, read_json

READERS: dict[str, type[Reader]] = {
    "gptq": Gptq,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "mxfp8": Mxfp8,
    "mxfp4": Mxfp4,
    "fbgemm_fp8": FbgemmFp8,
    "bitsandbytes": BitsAndBytes,
    "auto-round": AutoRound,
    "quark": Quark,
    **dict.fromkeys(("modelopt", "modelopt_fp8", "modelopt_fp4"), modelopt.ModelOpt),
    own.METHOD: own.Own,
}
SETTINGS_KEYS = ("quantization_config", "compression_config")
SIDE_FILES = ("quantize_config.json", "quant_config.json", "quantization_config.json", "hf_quant_config.json")


def as_path(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise ArgumentTypeError(f"{name}: got {type(value).__name__}; pass a folder's path")
    if not os.fspath(value) or "\0" in os.fsdecode(value):
        raise ArgumentError(f"{name}: got {value!r}; pass a folder's path")
    return Path(os.path.expanduser(os.fsdecode(value)))


def locate(source: Any, revision: str | None, whole: bool = False, subfolder: str = "", **hub: Any) -> Path:
    """Returns the folder of a checkpoint. A name on the Hugging Face hub is downloaded, with the options in `hub`.

    `whole` fetches every file but weights in other formats.
    """
    path = as_path("source", source)
    if os.path.isdir(path):
        if revision is not None:
            raise ArgumentError(f"revision: {path} is a folder, which has none; leave it out")
        return path / subfolder
    if os.path.lexists(path) or not isinstance(source, str) or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source):
        raise CheckpointError(f"{path}: there is no such folder; pass the one that holds the safetensors files")
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise UnavailableError(
            f"{source} is not a folder, and names on the hub need pycublaslt[hub]; install it"
        ) from None
    inside = f"{Path(subfolder).as_posix()}/" if subfolder else ""
    wanted, unwanted = ["*.json", "*.safetensors", *companions.INFLUENTIAL], ["*/*", "consolidated*"]
    if whole:
        wanted, unwanted = ["*"], ["*/*.safetensors", "consolidated*", *companions.OTHER_WEIGHTS]
    hub |= {"allow_patterns": [inside + each for each in wanted], "ignore_patterns": [inside + e for e in unwanted]}
    try:
        return Path(snapshot_download(source, revision=revision, **hub), subfolder)
    except Exception as error:  # its failures have no common class
        raise CheckpointError(f"{source}: there is no such folder, and the hub did not give it ({error})") from error


def list_files(folder: Path) -> dict[str, Path]:
    """Returns a folder's files by their names in lower case.

    If two differ only in case, the lower-case one is taken.
    """
    try:
        return {path.name.lower(): path for path in sorted(folder.iterdir())}
    except OSError as error:
        raise CheckpointError(f"{folder}: it cannot be read ({error.strerror})") from None


def read_config(folder: Path, files: dict[str, Path]) -> Settings:
    path = files.get("config.json")
    return Settings(path, read_json(path)) if path else Settings(folder / "config.json", {})


def without_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the model's own part of a config."""
    return {
        key: without_settings(value) if key == "text_config" and isinstance(value, Mapping) else value
        for key, value in config.items()
        if str(key).lower() not in SETTINGS_KEYS
    }


def _reader_class(settings: Settings) -> type[Reader] | None:
    if settings.has("quant_method", "method"):
        return READERS[settings.one_of(tuple(READERS), "quant_method", "method")]
    if modelopt.own_part(settings).has("quant_algo"):
        return modelopt.ModelOpt
    if settings.has("load_in_4bit", "load_in_8bit"):
        return BitsAndBytes
    if settings.has("config_groups"):
        return CompressedTensors
    if settings.has("desc_act", "sym", "checkpoint_format"):
        return Gptq
    if settings.has("w_bit", "q_group_size", "version", "zero_point"):
        return Awq
    return Gptq if settings.has("bits", "wbits") else None


def reader_for(config: Settings, files: dict[str, Path]) -> Reader | None:
    """Returns the reader for a checkpoint's quantization format, or None for a dense checkpoint."""
    places = (each.section(key) for key in SETTINGS_KEYS for each in (config, config.section("text_config")))
    if settings := next((each for each in places if each.data), None):
        # DeepSeek-V4 has this one setting beside the others, and not among them.
        outside = {key: value for key, value in config.data.items() if key.lower() == "expert_dtype"}
        settings = Settings(settings.path, outside).overridden(settings) if outside else settings
        return (_reader_class(settings) or settings.refuse("quant_method is missing"))(settings)
    for path in (files[name] for name in SIDE_FILES if name in files):
        # Other programs, such as ONNX's quantizer, leave files of these names too.
        if kind := _reader_class(settings := Settings(path, read_json(path))):
            return kind(settings)
    return None
