"""Tells the dense layers that are stored as [K, N], as transformers' Conv1D keeps them. No file says so itself."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from .formats.reader import StoredLayer

_MODEL_TYPES = {"gpt2", "openai-gpt", "imagegpt", "decision_transformer"}
_NAMES = ("c_attn", "q_attn", "c_proj", "c_fc")


def _model_types(config: Mapping[str, Any]) -> Iterator[str]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _model_types(value)
        elif key.lower() == "model_type":
            yield str(value).lower()


def _has_conv1d(config: Mapping[str, Any]) -> bool:
    return bool(_MODEL_TYPES.intersection(_model_types(config)))


def is_conv1d(name: str, config: Mapping[str, Any]) -> bool:
    """Whether the config alone shows that the model has Conv1D layers."""
    return name.endswith(_NAMES) and _has_conv1d(config)


def _by_bias(layer: StoredLayer) -> bool | None:
    """Whether the bias's length shows that the weight is [K, N]. Returns None if it cannot tell."""
    shape, bias = layer.tensors["weight"].shape, layer.tensors.get("bias")
    if bias is None or len(shape) != 2 or shape[0] == shape[1]:
        return None
    return bias.shape == shape[1:]


def _stack_of(name: str) -> str:
    """Returns the name up to its block's number: "decoder.h" for decoder.h.3.attn.c_proj."""
    return re.split(r"(?:^|\.)\d+\.", name)[0]


def stored_k_first(dense: Mapping[str, StoredLayer], config: Mapping[str, Any]) -> set[str]:
    """Returns the layers whose weight is stored as [K, N].

    A layer's bias decides that if it can, then the same layer in other blocks, and then the config.
    """
    told = {name: verdict for name, layer in dense.items() if (verdict := _by_bias(layer)) is not None}
    by_stack = {_stack_of(name): verdict for name, verdict in told.items() if name.endswith(_NAMES)}
    by_config = _has_conv1d(config)
    return {
        name for name in dense if told.get(name, name.endswith(_NAMES) and by_stack.get(_stack_of(name), by_config))
    }
