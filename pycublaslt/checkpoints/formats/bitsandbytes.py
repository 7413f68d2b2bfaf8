"""bitsandbytes' 4-bit layers: NF4 and FP4, with or without double quantization.

Codes and scales run through the flattened matrix, so a block may cross from one row into the next.
"""

import functools
import json
import math
import re
from collections.abc import Iterator, Mapping

import numpy as np

from ...policies import CODES, GROUP_SIZES
from ...quant.fields import Fields
from ...steps.host import Values
from ...views import ceil_div
from ..settings import Settings
from ..shards import TYPES, Stored
from . import stacks
from .reader import FLOATS, Quantized, Reader, StoredLayer

_CODES = {"nf4": "nf4", "fp4": "bnb_fp4"}
_STATES = {f"weight.quant_state.bitsandbytes__{kind}": kind for kind in _CODES}
_DTYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
_HIGH_HALF_FIRST = Fields(4, order=(1, 0))
# The tensors whose names continue the weight's own.
BESIDE_WEIGHT = (*(f"weight.{name}" for name in ("absmax", "quant_map", "nested_absmax", "nested_quant_map")), *_STATES)
STACK_STATE = re.compile(r"(.+)\.((?:gate_up|gate|up|down)_proj)\.quant_state\.bitsandbytes__(?:nf4|fp4)")


def _state(layer: StoredLayer) -> tuple[str, Settings]:
    """Returns the kind of code, and the layer's own settings, which are JSON in a tensor of bytes."""
    part = layer.only(*_STATES)
    content = layer.array(part, ("U8",), (None,)).tobytes()
    try:
        document = json.loads(content)
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict):
        layer.refuse("does not hold a JSON object", part)
    return _STATES[part], Settings(layer.tensors[part].path, document, f"{layer.name}.{part}: ")


def _positive(state: Settings, name: str) -> int:
    if not 0 < (value := state.get(int, name)) < 1 << 32:
        state.refuse(f"{name} is {value}, which is not a size")
    return value


def _block_scales(layer: StoredLayer, state: Settings, blocks: int) -> Values:
    if not state.has("nested_blocksize") and "weight.nested_absmax" not in layer.tensors:
        return layer.array("weight.absmax", FLOATS, (blocks,))
    size = _positive(state, "nested_blocksize")
    table = layer.array("weight.nested_quant_map", FLOATS, (256,)).astype(np.float32)
    factors = layer.array("weight.nested_absmax", FLOATS, (ceil_div(blocks, size),)).astype(np.float32)
    codes = layer.array("weight.absmax", ("U8",), (blocks,))
    with np.errstate(all="ignore"):  # a result that is not finite is refused later
        return table[codes] * factors[np.arange(blocks) // size] + np.float32(state.get(float, "nested_offset"))


def _flat(layer: StoredLayer, kind: str, state: Settings) -> tuple[str, Values, Values]:
    """Returns the name of the layer's code, its bytes, and the scale of each block."""
    state.one_of((kind,), "quant_type")
    table = layer.array("weight.quant_map", FLOATS, (16,))
    if not np.array_equal(table, np.array(CODES[_CODES[kind]].table).astype(table.dtype)):
        layer.refuse(f"is not the table of {kind}, and no other is supported", "weight.quant_map")
    n, k = state.block("shape")
    # `bnb_4bit_quant_storage` gives the same bytes a float's type.
    words = layer.array("weight", ("U8", "I8", *FLOATS), (None, 1), (1, None), (None,)).reshape(-1).view(np.uint8)
    if len(words) != ceil_div(n * k, 2):
        layer.refuse(f"has {2 * len(words)} codes, but its quant_state gives the shape {n, k}", "weight")
    return _CODES[kind], words, _block_scales(layer, state, ceil_div(n * k, _positive(state, "blocksize")))


def _stack_shape(stack: StoredLayer) -> tuple[int, ...]:
    shape = (state := _state(stack)[1]).get(list, "shape")
    if len(shape) != 3 or not all(type(size) is int and size > 0 for size in shape):
        state.refuse(f"shape is {repr(shape)[:80]}; a stack of experts has three positive sizes")
    return tuple(shape)


def _experts_in(stack: StoredLayer) -> Iterator[dict[str, Stored]]:
    """Yields each expert's tensors, as if it had been quantized alone."""
    (count, n, k), (_, state), tensors = _stack_shape(stack), _state(stack), dict(stack.tensors)
    blocks, rest = divmod(n * k, block := _positive(state, "blocksize"))
    if rest or math.gcd(block, k) % GROUP_SIZES[0]:
        stack.refuse(f"its blocks of {block} do not divide experts of {n, k} into groups; use a dense checkpoint")
    for part in ("weight", "weight.absmax"):
        if part not in tensors or not tensors[part].nbytes or math.prod(tensors[part].shape) % count:
            stack.refuse(f"is missing, or cannot be divided among {count} experts", part)
        tensors[part] = tensors[part]._replace(shape=(count, math.prod(tensors[part].shape) // count))
    is_nested = state.has("nested_blocksize")
    size = _positive(state, "nested_blocksize") if is_nested else 1
    document = json.loads(stack.array(state_part := stack.only(*_STATES), ("U8",), (None,)).tobytes())
    text = np.frombuffer(
        json.dumps(document | {"shape": [n, k]} | ({"nested_blocksize": 1} if is_nested else {})).encode(), np.uint8
    )
    tensors[state_part] = tensors[state_part].derived("U8", text.shape, text.copy)

    def factors(index: int) -> Values:  # an expert may begin anywhere in a nested block, so each block gets its own
        nested = stack.array("weight.nested_absmax", FLOATS, (ceil_div(count * blocks, size),))
        return nested[np.arange(index * blocks, (index + 1) * blocks) // size]

    for index in range(count):
        own = tensors | {part: tensors[part].at(index) for part in ("weight", "weight.absmax")}
        if nested := own.get("weight.nested_absmax"):
            own["weight.nested_absmax"] = nested.derived(nested.dtype, (blocks,), functools.partial(factors, index))
        yield own


class BitsAndBytes(Reader):
    parts = ("weight", *BESIDE_WEIGHT)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if any(settings.get(bool, name, default=False) for name in ("load_in_8bit", "_load_in_8bit")):
            settings.refuse("load_in_8bit is set, and LLM.int8() layers are not supported; use a 4-bit checkpoint")

    def layers_in_stacks(self, modules: Mapping[str, Mapping[str, Stored]], config: Settings) -> dict[str, StoredLayer]:
        """Reads what `replace_parameter_4bit` saves, where the parameter's name takes the place of "weight"."""
        stored = {each.name: each for tensors in modules.values() for each in tensors.values()}
        found: dict[str, dict[str, StoredLayer]] = {}
        for match in filter(None, map(STACK_STATE.fullmatch, stored)):
            name = f"{match[1]}.{match[2]}"
            names = {part: part.replace("weight", name, 1) for part in self.parts}
            parts = {part: stored[each] for part, each in names.items() if each in stored}
            found.setdefault(match[1], {})[match[2]] = StoredLayer(name, parts)
        layers = {}
        for module, own in found.items():
            unpacked = {
                name: stack.tensors[stack.only(*_STATES)]._replace(dtype="F8_E4M3", shape=_stack_shape(stack))
                for name, stack in own.items()
            }
            if stacks.is_k_first(unpacked, config):
                own["down_proj"].refuse(
                    "it is [E, K, N], so its blocks run across output channels; use a dense checkpoint"
                )
            for projection, stack in own.items():
                for index, parts in enumerate(_experts_in(stack)):
                    name = f"{module}.{index}.{projection}"
                    layers[name] = StoredLayer(name, parts)
        return layers

    def dense_weight(self, layer: StoredLayer) -> Stored | None:
        """Returns the values that bitsandbytes multiplies by, if its blocks cut the rows into pieces below a group."""
        if not layer.tensors.keys() & _STATES.keys() or "weight" not in layer.tensors:
            return None
        kind, state = _state(layer)
        (n, k), block = state.block("shape"), _positive(state, "blocksize")
        if math.gcd(block, k) % GROUP_SIZES[0] == 0:
            return None
        dtype = _DTYPES[state.one_of(tuple(_DTYPES), "dtype")]

        def values() -> Values:
            code, words, scales = _flat(layer, kind, state)
            codes = _HIGH_HALF_FIRST.unpack(words[None], n * k)[0]
            with np.errstate(all="ignore"):
                exact = np.array(CODES[code].table, np.float32)[codes] * scales[np.arange(n * k) // block]
                rounded = exact.astype(TYPES[dtype]).reshape(n, k)
            if not np.isfinite(rounded).all():
                layer.refuse("is not finite", "weight")
            return rounded

        return layer.tensors["weight"].derived(dtype, (n, k), values)

    def read(self, layer: StoredLayer) -> Quantized:
        kind, state = _state(layer)
        code, words, scales = _flat(layer, kind, state)
        (n, k), block = state.block("shape"), _positive(state, "blocksize")
        group = math.gcd(block, k)
        scales = scales if group == block else scales[np.arange(0, n * k, group) // block]
        return Quantized(code, (n, k), words.reshape(n, -1), _HIGH_HALF_FIRST, group, scales.reshape(n, -1))
