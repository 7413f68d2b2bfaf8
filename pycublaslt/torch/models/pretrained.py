"""Makes the transformers model that a checkpoint describes."""

import copy
import functools
import inspect
import json
import os
import tempfile
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...checkpoints import folders
from ...checkpoints.formats.reader import WIDE
from ...checkpoints.loading import CheckpointIndex
from ...checkpoints.settings import Settings, read_json
from ...checkpoints.shards import TYPES
from ...errors import ArgumentError, ArgumentTypeError, UnavailableError, UnsupportedError
from ...runtime.cuda import gpu_available
from ...runtime.devices import Device, parse_device
from ..annotations import DuckModule
from ..spec import LayerSpec
from ..transformers_private import constructor_of, generation_config_from_model, sibling_architecture
from .filling import as_our_errors, fill_from

_LAYER_KEYWORDS = ("precision", "tune", "workspace_limit")
_HUB_KEYWORDS = ("token", "cache_dir", "force_download", "local_files_only", "subfolder")
_BUILDING_KEYWORDS = ("attn_implementation", "experts_implementation")
# Keywords of transformers that can have only one value here.
_SETTLED = {"trust_remote_code": False, "use_safetensors": True, "weights_only": True, "low_cpu_mem_usage": True}
_AUTOMATIC_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")


def _take(options: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    given = {name: options.pop(name) for name in names if name in options}
    return {name: value for name, value in given.items() if value is not None}


def _mapped_device(device: Any, device_map: Any) -> Device:
    if device_map is None:
        return parse_device(device)
    if device_map in _AUTOMATIC_MAPS:
        if torch.cuda.device_count() > 1:
            warnings.warn(f"device_map={device_map!r} puts the whole model on one GPU here", stacklevel=3)
        return parse_device(device if gpu_available() else "cpu")
    places = list(device_map.values()) if isinstance(device_map, dict) else [device_map]
    targets = {parse_device(f"cuda:{each}" if isinstance(each, int) else each) for each in places if each != "disk"}
    if len(targets) != 1 or "disk" in places:
        raise UnsupportedError("device_map: a model is loaded onto one device, without offloading; name only that one")
    if str(device) != "cuda" and {parse_device(device)} != targets:
        raise ArgumentError(f"device is {device}, but device_map is {device_map!r}; pass one of them")
    return targets.pop()


def _chosen_dtype(dtype: Any, config: Any, contents: CheckpointIndex) -> torch.dtype:
    if dtype in (None, "auto"):
        # Without one in the config, it is that of the first dense tensor by name, as in transformers.
        stored = contents.others | {n: contents.stored[f"{n}.weight".lstrip(".")] for n in _dense_layers(contents)}
        first = min((each for each in stored.values() if each.dtype in WIDE), key=_file_order, default=None)
        dtype = config.dtype or (TYPES[first.dtype].name if first else torch.float32)
    chosen = getattr(torch, dtype.removeprefix("torch."), None) if isinstance(dtype, str) else dtype
    if chosen not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        raise ArgumentError(f'dtype: got {dtype!r}; pass a float dtype such as torch.bfloat16, its name, or "auto"')
    return chosen


def _dense_layers(contents: CheckpointIndex) -> list[str]:
    return list(filter(contents.is_dense, contents.layers))


def _file_order(stored: Any) -> tuple[str, str]:
    return stored.path.name, stored.name


def _without_weights(make: Callable[[], nn.Module]) -> nn.Module:
    """Parameters go to the meta device as they are registered, before they are initialised. Buffers stay real."""
    thread = threading.get_ident()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> Any:
        if parameter is None or parameter.is_meta or threading.get_ident() != thread:
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        return make()


def _write_config(settings: Settings, folder: Path) -> None:
    """Writes a copy for transformers to read, without the quantization settings, which would start its own loaders."""
    import transformers

    if (model_type := settings.get(str, "model_type")) not in transformers.CONFIG_MAPPING:
        settings.refuse(f"transformers does not know the model_type {model_type!r}; make the model, and use fill")
    (folder / "config.json").write_text(
        json.dumps(folders.without_settings(settings.data) | {"model_type": model_type})
    )


def _architecture(settings: Settings, config: Any) -> Any:
    """Returns the model class that the config names.

    If transformers reads the config as that of another type of model, it returns that type's class for the same task.
    """
    import transformers

    name = str(next(iter(settings.get(list, "architectures", default=[])), "AutoModel"))
    if not hasattr(kind := getattr(transformers, name, None), "from_pretrained"):
        settings.refuse(f"transformers has no model {name!r}; pass model_class")
    if not isinstance(config, getattr(kind, "config_class", None) or object):
        return getattr(transformers, sibling_architecture(name, config.model_type) or name)
    return kind


def _make_model(
    settings: Settings, folder: Path, kind: Any, dtype_for: Callable[[Any], torch.dtype], options: dict[str, Any]
) -> DuckModule:
    import transformers

    building, config = _take(options, _BUILDING_KEYWORDS), copy.deepcopy(options.pop("config", None))
    if config is None:
        kind = kind or _architecture(settings, transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False))
        if config_class := getattr(kind, "config_class", None):
            config, options = config_class.from_pretrained(folder, return_unused_kwargs=True, **options)
        else:
            reading = {"return_unused_kwargs": True, "trust_remote_code": False}
            config, options = transformers.AutoConfig.from_pretrained(folder, **reading, **options)
    elif not isinstance(config, transformers.PreTrainedConfig):
        raise ArgumentTypeError(f"config: got {type(config).__name__}; pass a config of transformers")
    kind = kind or _architecture(settings, config)
    options.pop("name_or_path", None)
    unknown = options.keys() - inspect.signature(kind.__init__).parameters.keys()
    if unknown and not hasattr(kind, "from_config"):
        raise ArgumentTypeError(f"{min(unknown)} is not supported: it is not a setting of this model or its config")
    make = constructor_of(kind)
    return _without_weights(lambda: make(config, dtype=dtype_for(config), **building, **options))


def empty_model(config: Settings) -> DuckModule:
    """Returns the model that a config describes, with its parameters on the meta device."""
    with as_our_errors(config.path, "transformers cannot make its model"), tempfile.TemporaryDirectory() as name:
        _write_config(config, folder := Path(name))
        return _make_model(config, folder, None, lambda _: torch.float32, {})


def _generation_config(folder: Path) -> Any:
    from transformers import GenerationConfig

    if (folder / "generation_config.json").exists():
        return GenerationConfig.from_pretrained(folder)
    return generation_config_from_model(folder)


def from_pretrained(
    source: str | os.PathLike[str],
    device: str | torch.device = "cuda",
    *,
    dtype: torch.dtype | str | None = None,
    model_class: Any = None,
    revision: str | None = None,
    **options: Any,
) -> nn.Module:
    """Makes the transformers model that a checkpoint's config describes, fills it, and sets it to evaluation.

    `dtype` defaults to the config's, and `model_class` to its architecture; an Auto class works too. `options` are
    those of `fill` and of transformers' own `from_pretrained`, such as `attn_implementation`, `device_map` and `token`.
    """
    try:
        import transformers  # noqa: F401
    except ImportError:
        raise UnavailableError(
            "from_pretrained needs transformers; install it, or make the model and use fill"
        ) from None
    if model_class is not None and not hasattr(model_class, "from_pretrained"):
        raise ArgumentTypeError(f"model_class: got {model_class!r}; pass a model class of transformers")
    for name, value in _take(options, tuple(_SETTLED)).items():
        if value != _SETTLED[name]:
            raise UnsupportedError(f"{name}={value!r} is not supported; make the model yourself, and use fill")
    spec = LayerSpec.checked(**_take(options, _LAYER_KEYWORDS))
    target, older_dtype = _mapped_device(device, options.pop("device_map", None)), options.pop("torch_dtype", None)
    generation_config = options.pop("generation_config", None)
    contents = CheckpointIndex(folders.locate(source, revision, **_take(options, _HUB_KEYWORDS)))
    with as_our_errors(contents.folder, "transformers cannot make its model"), tempfile.TemporaryDirectory() as name:
        _write_config(contents.config, folder := Path(name))
        if path := folders.list_files(contents.folder).get("generation_config.json"):
            (folder / "generation_config.json").write_text(json.dumps(read_json(path)))
        dtype_for = functools.partial(_chosen_dtype, dtype or older_dtype, contents=contents)
        model = _make_model(contents.config, folder, model_class, dtype_for, options)
        model.name_or_path = model.config.name_or_path = os.fspath(source)
        if model.can_generate():
            model.generation_config = copy.deepcopy(generation_config) or _generation_config(folder)
    fill_from(model, contents, target, spec)
    return model.eval()
