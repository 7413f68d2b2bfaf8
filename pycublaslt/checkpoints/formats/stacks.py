"""Gives each expert its own layers, where a checkpoint's quantized tensors hold all the experts of a module."""

import re
from collections.abc import Collection, Mapping
from typing import NoReturn, TypeAlias

import numpy as np

from ...errors import CheckpointError
from ..settings import Settings
from ..shards import Stored

Parts: TypeAlias = dict[str, Stored]

# Granite's two names, which it keeps beside the router, and those of all other models.
_GRANITE = {"input_linear": "gate_up_proj", "output_linear": "down_proj"}
_PROJECTIONS = "|".join(("gate_up_proj", "gate_proj", "up_proj", "down_proj", *_GRANITE))
_TENSOR = re.compile(rf"(.+)\.({_PROJECTIONS})(?:[._](\w+))?")
_CODES = ("weight", "weight_packed", "qweight")
_CODES_IN_A_WORD = {"F8_E4M3": (1,), "I8": (1, 2), "U8": (2,), "I32": (4, 8)}
_INNER_SIZES = ("moe_intermediate_size", "expert_intermediate_size", "intermediate_size")


def _refuse(stored: Stored, cause: str) -> NoReturn:
    raise CheckpointError(f"{stored.path}: {stored.name} {cause}")


def _codes_of(parts: Parts) -> Stored | None:
    found = (parts[name] for name in _CODES if name in parts)
    return next((each for each in found if len(each.shape) == 3 and each.dtype in _CODES_IN_A_WORD), None)


def _stacks(stored: Mapping[str, Stored], known: Collection[str]) -> dict[str, dict[str, Parts]]:
    """Returns the stacks' tensors, by module, by projection, and by the names that a layer's parts have."""
    found: dict[tuple[str, str], Parts] = {}
    for match in filter(None, map(_TENSOR.fullmatch, stored)):
        module, projection, suffix = match.groups("weight")
        if part := next((each for each in (f"weight_{suffix}", suffix) if each in known), None):
            key = (f"{module}.experts", _GRANITE[projection]) if projection in _GRANITE else (module, projection)
            if (first := found.setdefault(key, {}).setdefault(part, stored[match[0]])).name != match[0]:
                _refuse(first, f"has the same role as {match[0]}, which is ambiguous")
    modules: dict[str, dict[str, Parts]] = {}
    for (module, projection), parts in found.items():
        if _codes_of(parts):
            modules.setdefault(module, {})[projection] = parts
    return modules


def is_k_first(codes: Mapping[str, Stored], config: Settings) -> bool:
    """Whether a module's stacks are [E, K, N].

    The down projection has the up projection's sizes in the other order. If the gate doubles one of those, or codes are
    packed along K, only one orientation fits. Otherwise the config's sizes must tell.
    """
    down, up = codes.get("down_proj"), codes.get("gate_up_proj") or codes.get("up_proj")
    if not down or not up:
        _refuse(next(iter(codes.values())), "is a quantized stack, but its module's other projections are not")
    if down.name.endswith("qweight"):  # GPTQ and AWQ define their own axes
        return False

    def fits(step: int) -> bool:
        (outputs, width_words), (width, inner_words) = up.shape[1:][::step], down.shape[1:][::step]
        inner = outputs / 2 if "gate_up_proj" in codes else outputs
        return any((width, inner) == (width_words * each, inner_words * each) for each in _CODES_IN_A_WORD[up.dtype])

    steps = list(filter(fits, (1, -1)))
    if len(steps) == 2:
        text = config.section("text_config") if config.has("text_config") else config
        width = text.get(int, "moe_latent_size", default=None) or text.get(int, "hidden_size", default=None)
        sizes = [(width, text.get(int, name, default=None)) for name in _INNER_SIZES]
        steps = [step for step in steps if down.shape[1:][::step] in sizes]
    if len(steps) != 1:
        _refuse(
            down,
            f"has shape {down.shape} beside {up.shape}, and neither these nor {config.path.name} tell whether the "
            "experts are [E, N, K] or [E, K, N]; use a checkpoint with a layer for each expert",
        )
    return steps == [-1]


def _of_expert(stack: Stored, index: int, count: int, k_first: bool) -> Stored:
    if stack.shape in ((), (1,)):  # all experts share it
        return stack
    if stack.shape[0] != count:
        _refuse(stack, f"has shape {stack.shape}, but there are {count} experts")
    one = stack.at(index)
    if not k_first or len(one.shape) != 2:
        return one
    return one.derived(one.dtype, one.shape[::-1], lambda: np.ascontiguousarray(one.array().T))


def layers_in(stored: Mapping[str, Stored], known: Collection[str], config: Settings) -> dict[str, Parts]:
    """Returns the tensors of each projection of each expert, with N before K. `known` are the format's parts.

    A fused gate and up projection stays one layer, since only the model's code says which rows are the gate's.
    """
    layers = {}
    for module, projections in _stacks(stored, known).items():
        codes = {name: found for name, parts in projections.items() if (found := _codes_of(parts))}
        k_first = is_k_first(codes, config)
        if not (down := codes["down_proj"]).nbytes:
            _refuse(down, f"has shape {down.shape}, which holds no expert")
        for projection, parts in projections.items():
            for index in range(count := down.shape[0]):
                one = {part: _of_expert(stack, index, count, k_first) for part, stack in parts.items()}
                layers[f"{module}.{index}.{projection}"] = one
    return layers
