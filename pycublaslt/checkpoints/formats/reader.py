"""The base of every format's reader: it checks a layer's tensors, and turns them into pycublaslt's codes."""

import math
import re
from collections.abc import Collection, Mapping
from typing import NamedTuple, NoReturn

import numpy as np

from ...dtypes import DType
from ...errors import CheckpointError
from ...policies import CODES, GROUP_SIZES, QuantPolicy
from ...quant.fields import Fields
from ...quant.host_codes import HostCodes
from ...quant.packing import Parameters
from ...steps.host import Values
from ...views import ceil_div
from ..settings import Settings
from ..shards import Stored
from . import stacks

FLOATS = ("F32", "F16", "BF16")
WIDE = (*FLOATS, "F64")
EXPONENTS = ("U8", "F8_E8M0")  # a byte b stands for 2^(b - 127)
_TABLE = re.compile(
    r"emb(?!\w*(proj|hidden_mapping))|^(wte|wpe|shared|relative_attention_bias|(tokens|positions)_embed)$"
)


def is_table(name: str) -> bool:
    """Whether a matrix is an embedding table. A file does not say, so this goes by the name."""
    return bool(_TABLE.search(name.rpartition(".")[2].lower()))


class StoredLayer(NamedTuple):
    """The stored tensors of one layer, keyed by the last part of their names."""

    name: str
    tensors: Mapping[str, Stored]

    def refuse(self, cause: str, part: str = "") -> NoReturn:
        stored = self.tensors.get(part) or next(iter(self.tensors.values()))
        raise CheckpointError(f"{stored.path}: {self.name}{'.' + part if part else ':'} {cause}")

    def only(self, *parts: str) -> str:
        """Returns the one of these parts that the layer has.

        If it has none, `array` will report the first as missing.
        """
        part, *others = [name for name in parts if name in self.tensors] or parts[:1]
        if others:
            self.refuse(f"it has both {part} and {others[0]}, which is ambiguous")
        return part

    def array(self, part: str, types: tuple[str, ...], *shapes: tuple[int | None, ...]) -> Values:
        """Reads one tensor, and checks its dtype and shape. None in a shape stands for any size except 0."""
        if part not in self.tensors:
            self.refuse("is missing", part)
        dtype, shape = self.tensors[part].dtype, self.tensors[part].shape
        if dtype not in types:
            self.refuse(f"has the type {dtype}, but the config asks for {' or '.join(types)}", part)
        if 0 in shape or not any(
            len(each) == len(shape) and all(size in (None, found) for size, found in zip(each, shape))
            for each in shapes
        ):
            wanted = str(shapes[0]).replace("None", "any")
            self.refuse(f"has shape {shape}, but the config and the layer's other tensors ask for {wanted}", part)
        return self.tensors[part].array()

    def by_block(self, part: str, types: tuple[str, ...], shape: tuple[int, int], block: tuple[int, int]) -> Values:
        """Returns a tensor with a value for each block of the weight, spread to [N, groups]."""
        blocks = ceil_div(shape[0], block[0]), ceil_div(shape[1], block[1])
        shapes: list[tuple[int, ...]] = [blocks]
        if blocks[1] == 1:
            shapes.append(blocks[:1])
        if blocks == (1, 1):
            shapes.append(())
        values = self.array(part, types, *shapes).reshape(blocks)
        return values if block[0] == 1 else values[np.arange(shape[0]) // min(block[0], shape[0])]


def groups_of(k: int, group_size: int | None) -> int:
    return ceil_div(k, group_size or k)


def as_floats(scales: Values) -> Values:
    """Converts E8M0 exponents to BF16, which holds every power of two that they can name."""
    if scales.itemsize > 1 or scales.dtype == DType.FP8_E4M3.numpy:
        return scales
    powers = np.append(np.ldexp(1.0, np.arange(-127, 128)), np.nan).astype(DType.BF16.numpy)
    return powers[scales.view(np.uint8)]


class Quantized(NamedTuple):
    """A quantized weight as a file describes it.

    With g = `group_index[k]`, its values are `weight[n, k] = (code[n, k] - zeros[n, g]) * scales[n, g] * global_scale`.
    """

    code: str
    shape: tuple[int, int]
    words: Values  # with N before K
    fields: Fields
    group_size: int | None
    scales: Values
    zeros: Values | None = None
    group_index: Values | None = None  # k // group_size by default
    global_scale: float | None = None

    def codes(self, layer: StoredLayer) -> HostCodes:
        """Returns a weight with exactly these values, in the simplest policy that holds them."""
        k, order = self.shape[1], None
        given = min(self.group_size or k, k)
        if self.group_index is not None:
            order = np.argsort(self.group_index, kind="stable")
            if not np.array_equal(self.group_index[order], np.arange(k) // given):
                layer.refuse(f"its g_idx does not put {given} columns in each group, as the config says")
            order = None if np.array_equal(order, np.arange(k)) else order
        fixed_zero = self.zeros is None or (self.zeros == CODES[self.code].zero).all()
        parameters = Parameters(as_floats(self.scales), None if fixed_zero else self.zeros, order, self.global_scale)
        size = None if given == k else math.gcd(given, GROUP_SIZES[-1])
        if size and size not in GROUP_SIZES:
            layer.refuse(f"groups of {given} columns are not supported; they must be a multiple of {GROUP_SIZES[0]}")
        if size and size != given:
            parameters = parameters.regrouped(given, range(0, k, size))
        policy, fields = QuantPolicy(self.code, size, not fixed_zero), self.fields._replace(unsorted=True)
        return HostCodes.checked(policy, self.shape, self.words, fields, parameters)


class Overrides:
    """GPTQModel's `dynamic`: settings for the layers whose names match a pattern, of which the first counts."""

    def __init__(self, settings: Settings) -> None:
        self._none = Settings(settings.path, {})
        self._by_pattern = [
            (settings.matcher(pattern.removeprefix("+:").removeprefix("-:")), overrides)
            for pattern, overrides in settings.section("dynamic").sections().items()
        ]

    def of(self, layer: str) -> Settings:
        return next((overrides for matches, overrides in self._by_pattern if matches(layer)), self._none)


class Reader:
    """Reads one checkpoint format. The constructor checks the settings that apply to all layers."""

    parts: tuple[str, ...]  # the tensors that make up a weight

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.modules: Collection[str] = ()  # the names of all that have tensors in the checkpoint
        self.classes: dict[str, list[str]] = {}  # where a model is at hand: the names of each layer's class and bases

    def rounds_on_load(self, tensors: Mapping[str, Stored]) -> bool:
        """Whether a layer that is stored as plain floats stands for their quantized values."""
        return False

    def layers_in_stacks(self, modules: Mapping[str, Mapping[str, Stored]], config: Settings) -> dict[str, StoredLayer]:
        """Returns a layer for each projection of each expert, where tensors hold all of a module's experts."""
        stored = {each.name: each for tensors in modules.values() for each in tensors.values()}
        return {name: StoredLayer(name, parts) for name, parts in stacks.layers_in(stored, self.parts, config).items()}

    def dense_weight(self, layer: StoredLayer) -> Stored | None:
        """Returns the dense weight that stands for a quantized layer, if no policy can hold that layer's values."""
        return None

    def read(self, layer: StoredLayer) -> Quantized:
        raise NotImplementedError

    def codes(self, layer: StoredLayer) -> HostCodes:
        return self.read(layer).codes(layer)
