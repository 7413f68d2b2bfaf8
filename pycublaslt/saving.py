"""`save_checkpoint`, which asks transformers how it would load an export, if the config names one of its models."""

import importlib.util
import os
from collections.abc import Collection, Mapping
from typing import Any

from .calls.operands import Array
from .checkpoints import exporting, folders
from .checkpoints.formats import own
from .checkpoints.loading import around_number
from .checkpoints.saving import save
from .errors import ArgumentError, UnavailableError
from .layers.linear import Linear
from .quant.weight import QuantizedWeight, Stack


def has_transformers() -> bool:
    return all(map(importlib.util.find_spec, ("torch", "transformers")))


def ask_transformers(
    config: Mapping[str, Any], layers: Mapping[str, bool], others: Collection[str]
) -> exporting.Loading:
    """Returns how transformers would load an export, as `exporting.Inspector` describes."""
    settings = exporting.settings_of(config)
    if not (settings.has("model_type") and settings.has("architectures")):
        return exporting.Loading()
    if not has_transformers():
        raise UnavailableError(
            f"a {exporting.METHOD} checkpoint must name each layer as transformers does, or transformers leaves it "
            "random; install pycublaslt[transformers], so that the names can be looked up"
        )
    from .torch.models.stock_loading import loading_of

    return loading_of(config, layers, others)


def _with_stacks_apart(layers: Any) -> Any:
    """Splits each 3-D weight into layers.

    It does so only in a dict, since another mapping may load its layers lazily.
    """
    if not isinstance(layers, dict):
        return layers
    apart = {name: layer for name, layer in layers.items() if not isinstance(layer, Stack)}
    for pattern in (name for name in layers if name not in apart):
        before, after = around_number("layers", pattern)
        for index, weight in enumerate(layers[pattern]):
            if apart.setdefault(name := f"{before}{index}{after}", layer := Linear(weight)) is not layer:
                raise ArgumentError(f"layers: it names {name} twice; rename one")
    return apart


def save_checkpoint(
    layers: Mapping[str, Linear | QuantizedWeight],
    folder: str | os.PathLike[str],
    *,
    tensors: Mapping[str, Array] | None = None,
    config: Mapping[str, Any] | None = None,
    format: str = own.METHOD,
) -> None:
    """Writes the layers, the other tensors and the model's config. The last two default to a loaded checkpoint's own.

    The folder must be new, empty, or a pycublaslt checkpoint, which stays whole until the new one is. To replace
    one that has other tensors or a config, say what is to become of them.

    In a dict, a stack of quantized weights under a name such as "experts.{}.up" becomes a layer for each number.

    `format="compressed-tensors"` writes what transformers and other engines read, into a new or empty folder.
    """
    save(
        folders.as_path("folder", folder),
        _with_stacks_apart(layers),
        getattr(layers, "tensors", None) if tensors is None else tensors,
        getattr(layers, "config", None) if config is None else config,
        format=format,
        inspect=ask_transformers,
        notes=getattr(layers, "_notes", None),
    )
