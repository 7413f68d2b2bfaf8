"""`load_checkpoint`, and the lazy mappings that it returns."""

import contextlib
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from ..calls.operands import Array
from ..dtypes import DType
from ..errors import ArgumentError, ArgumentTypeError, CheckpointError
from ..layers.linear import Linear
from ..planning.matmul import TuneLike
from ..planning.planner import parse_tune
from ..precision import PrecisionLike
from ..problem.request import Request
from ..quant.host_codes import HostCodes
from ..quant.transfers import to_framework
from ..quant.weight import QuantizedWeight
from ..runtime.devices import Device, parse_device
from ..steps.host import Values
from . import folders, shards
from .formats.bitsandbytes import BESIDE_WEIGHT, STACK_STATE
from .formats.own import Own
from .formats.reader import WIDE, Reader, StoredLayer, is_table
from .orientation import stored_k_first
from .shards import Stored

Value = TypeVar("Value")

_DENSE_TYPES = (*WIDE, "F8_E4M3", "F8_E5M2", "I8")  # the narrow ones count as dense only in pycublaslt's own format
_CODES = ("qweight", "weight_packed", *BESIDE_WEIGHT)  # tensors that only a quantized layer has
_SCALES = ("weight_scale", "weight_scale_inv")
_OF_STACKS = ("_proj_blocks", "_proj_packed", "_proj_scale_inv", "_proj_weight_scale")
_BESIDE_CODES = ("qzeros", "g_idx", "weight_shape", *_SCALES)


class MissingNameError(CheckpointError, KeyError):
    __str__ = Exception.__str__  # a KeyError's would quote the message


class Lazy(Mapping[str, Value]):
    """A mapping that loads a value at every lookup, and keeps none alive."""

    def __init__(self, names: Collection[str], load: Callable[[str], Value], owner: str) -> None:
        self._names, self._load, self._owner = names, load, owner

    def __getitem__(self, name: str) -> Value:
        if name not in self._names:
            raise MissingNameError(f"{self._owner} {name!r}; iterate over the mapping to see its names")
        return self._load(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _natural(name: str) -> list[str]:
    """Returns a sort key by which layer 10 follows layer 9."""
    return [piece.zfill(20) if piece.isdigit() else piece for piece in name.split(".")]


def _module_and_part(name: str) -> tuple[str, str]:
    module, _, part = name.rpartition(".weight.")
    if f"weight.{part}" in BESIDE_WEIGHT and module:
        return module, f"weight.{part}"
    module, _, part = name.rpartition(".")
    return module, part


def is_quantized_tensor(name: str) -> bool:
    """Whether a tensor's name marks it as quantized, in any supported format. "codes" is pycublaslt's."""
    module, part = _module_and_part(name)
    is_of_stack = part.endswith(_OF_STACKS) or STACK_STATE.fullmatch(name) is not None
    return bool(module) and (part in (*_CODES, *_SCALES, "codes") or is_of_stack)


def around_number(argument: str, pattern: object) -> list[str]:
    """Returns the two ends of the names of a stack's layers."""
    if not isinstance(pattern, str) or pattern.count("{}") != 1:
        raise ArgumentError(
            f"{argument}: a stack's name needs one \"{{}}\", where its weights' numbers go; got {pattern!r}"
        )
    return pattern.split("{}")


def _cast(values: Values, dtype: DType | None) -> Values:
    return values if dtype is None else values.astype(dtype.numpy, copy=False)


class CheckpointIndex:
    """A checkpoint's tensors, sorted into linear layers and the rest. Nothing is read but the headers."""

    def __init__(self, source: Any, revision: str | None = None, config: Path | None = None) -> None:
        """Reads the headers. If `config` is given, it is read in place of the folder's config.json."""
        self.folder = folders.locate(source, revision)
        files = folders.list_files(self.folder) | ({"config.json": config} if config else {})
        self.config = folders.read_config(self.folder, files)
        reader = folders.reader_for(self.config, files)
        if isinstance(reader, Own) and reader.shards is not None:
            self.stored = shards.open_listed(reader.settings, reader.shards)
        else:
            base_name = reader.settings.get(str, "model_file_base_name", default="") if reader else ""
            self.stored = shards.open_published(self.folder, files, base_name)
        self.reader = reader = reader or Own.of_state_dict(self.config, self.stored)
        self.activations = reader.activations if isinstance(reader, Own) else {}

        modules: dict[str, dict[str, Stored]] = {name: {} for name in self.activations}
        for name, stored in list(self.stored.items()):
            module, part = _module_and_part(name)
            if isinstance(reader, Own) and module in self.activations and reader.is_guard(part, stored):
                del self.stored[name]
            else:
                modules.setdefault(module, {})[part] = stored
        layers: dict[str, StoredLayer] = {}
        if reader and not isinstance(reader, Own):
            reader.modules = modules.keys()
            self._put_in_dense_weights(reader, modules)
            layers = reader.layers_in_stacks(modules, self.config)
        stacked = {stored.name for layer in layers.values() for stored in layer.tensors.values()}
        for name, tensors in modules.items():
            layer = self._layer(name, {part: each for part, each in tensors.items() if each.name not in stacked})
            if layer and layers.setdefault(name, layer) is not layer:
                layer.refuse("it is stored both as a layer and in a stack")
        self.layers = {name: layers[name] for name in sorted(layers, key=_natural)}
        taken = {stored.name for layer in self.layers.values() for stored in layer.tensors.values()}
        self.others = {name: self.stored[name] for name in sorted(self.stored.keys() - taken, key=_natural)}
        dense = {name: layer for name, layer in self.layers.items() if self.is_dense(name)}
        self._k_first = set() if isinstance(reader, Own) else stored_k_first(dense, self.config.data)

    @property
    def has_published_names(self) -> bool:
        """Whether its tensors are named and laid out as transformers stores them, and not as a model holds them."""
        return not isinstance(self.reader, Own) or self.reader.is_published

    @property
    def notes(self) -> dict[str, Any]:
        """The settings that a saved copy of this checkpoint must keep."""
        tied = self.reader.tied if isinstance(self.reader, Own) else {}
        return {"published_names": self.has_published_names, "tied": tied}

    def _put_in_dense_weights(self, reader: Reader, modules: Mapping[str, dict[str, Stored]]) -> None:
        """Replaces the tensors of each quantized layer that can only be loaded as dense values."""
        for name, tensors in modules.items():
            if weight := reader.dense_weight(StoredLayer(name, dict(tensors))):
                for part in tensors.keys() & reader.parts:
                    del self.stored[tensors.pop(part).name]
                tensors["weight"] = self.stored[weight.name] = weight

    def _own_layer(self, reader: Own, name: str, tensors: dict[str, Stored]) -> StoredLayer | None:
        if name not in self.activations:
            return None
        if not tensors.keys() & {"weight", *reader.parts}:
            reader.settings.refuse(f"the layer {name} is in none of the shards")
        parts = ("weight",) if "weight" in tensors else reader.parts
        return StoredLayer(name, {part: tensors[part] for part in (*parts, "bias") if part in tensors})

    def _layer(self, name: str, tensors: dict[str, Stored]) -> StoredLayer | None:
        reader = self.reader
        if isinstance(reader, Own):
            return self._own_layer(reader, name, tensors)
        dense = self._holds_dense(tensors)
        if dense and (len(tensors["weight"].shape) != 2 or is_table(name)):
            return None
        if not dense and not tensors.keys() & {"weight", *_CODES, *_BESIDE_CODES}:
            return None
        parts = ("weight",) if dense else reader.parts if reader else ()
        layer = StoredLayer(name, {part: tensors[part] for part in (*parts, "bias") if part in tensors})
        if not dense and (not layer.tensors.keys() & {"weight", *_CODES} or (tensors.keys() & _CODES) - set(parts)):
            cause = "is for another format, or its codes are missing" if reader else "has no quantization_config"
            StoredLayer(name, tensors).refuse(f"it is quantized, but {self.config.path.name} {cause}")
        if dense and "weight_scale_inv" in tensors:
            layer.refuse("is not FP8, yet has a scale", "weight")
        return layer

    def _holds_dense(self, tensors: Mapping[str, Stored]) -> bool:
        if "weight" not in tensors or isinstance(self.reader, Own):
            return "weight" in tensors
        quantized = tensors.keys() & _CODES or (self.reader and self.reader.rounds_on_load(tensors))
        return tensors["weight"].dtype in WIDE and not quantized

    def is_dense(self, name: str) -> bool:
        return self._holds_dense(self.layers[name].tensors)

    def weight(self, name: str, device: Device, kind: str, dtype: DType | None = None) -> Array:
        """Returns a layer's weight [N, K].

        A dense one is an array of the framework `kind`, cast to any `dtype` given.
        """
        layer = self.layers[name]
        if self.is_dense(name):
            weight = to_framework(_cast(layer.array("weight", _DENSE_TYPES, (None, None)), dtype), kind, device)
            return weight.T if self.is_k_first(name) else weight
        codes = self.codes(name)
        with self.naming(name):
            return QuantizedWeight._from_host(codes, device, kind)

    def codes(self, name: str, in_part: bool = False) -> HostCodes:
        """Reads a quantized layer's weight, and leaves it on the CPU. With `in_part`, only what is used gets read."""
        assert self.reader
        with self.naming(name), shards.reading_in_part(in_part):
            return self.reader.codes(self.layers[name])

    @contextlib.contextmanager
    def naming(self, name: str) -> Iterator[None]:
        """Turns an error about a layer's values into one that names the layer and its file."""
        try:
            yield
        except (ArgumentError, ArgumentTypeError) as error:
            self.layers[name].refuse(str(error))

    def is_k_first(self, name: str) -> bool:
        """Whether a dense layer's weight is stored as [K, N]."""
        return name in self._k_first

    def parameters(self, name: str, device: Device, dtype: DType | None = None) -> tuple[Array, Array | None]:
        """Returns a layer's weight and bias, for `Linear`."""
        layer, weight = self.layers[name], self.weight(name, device, "foreign", dtype)
        if "bias" not in layer.tensors:
            return weight, None
        return weight, to_framework(_cast(layer.array("bias", WIDE, (weight.shape[0],)), dtype), "foreign", device)

    def linear(self, name: str, weight: Array, bias: Array | None, options: dict[str, Any]) -> Linear:
        """Makes a layer with the activation that it was saved with, unless the options name one."""
        options = options | {"activation": options.get("activation") or self.activations.get(name), "name": name}
        return Linear(weight, bias, **options)


class Checkpoint(Lazy[Linear]):
    """Made by `load_checkpoint`: a mapping from names to layers, with all else in `tensors`, `config` and `folder`."""

    def __init__(self, contents: CheckpointIndex, device: Device, options: dict[str, Any]) -> None:
        def layer(name: str) -> Linear:
            with shards.machine_limits(contents.folder, "loading"):
                return contents.linear(name, *contents.parameters(name, device), options)

        def tensor(name: str) -> Array:
            return to_framework(contents.others[name].array(), "foreign", device)

        super().__init__(contents.layers, layer, f"{contents.folder}: there is no layer")
        self.tensors: Mapping[str, Array] = Lazy(
            contents.others, tensor, f"{contents.folder}: there is no other tensor"
        )
        self.config, self.folder = contents.config.data, contents.folder
        self._notes = contents.notes

    def stack(self, pattern: str) -> QuantizedWeight:
        """Returns the quantized weights of several layers as one stack. In `pattern`, "{}" stands for 0, 1, 2, ..."""
        before, after = around_number("pattern", pattern)
        found = (re.fullmatch(rf"{re.escape(before)}(\d+){re.escape(after)}", name) for name in self)
        weights = []
        for index in range(max(1, sum(map(bool, found)))):
            if (name := f"{before}{index}{after}") not in self:
                raise CheckpointError(f"{self.folder}: it lacks {name}")
            if not isinstance(weight := self[name].weight, QuantizedWeight):
                raise CheckpointError(f"{self.folder}: {name} is dense; stack such weights with your array library")
            weights.append(weight)
        return QuantizedWeight.stack(weights)

    def __repr__(self) -> str:
        return f"<Checkpoint {self.folder}: {len(self)} layers, {len(self.tensors)} other tensors>"


def load_checkpoint(
    source: str | os.PathLike[str],
    device: str = "cuda",
    *,
    revision: str | None = None,
    activation: str | None = None,
    precision: PrecisionLike = None,
    tune: TuneLike = "auto",
    workspace_limit: int | None = None,
) -> Checkpoint:
    """Opens a quantized or dense checkpoint, published or pycublaslt's own, as `Linear`s by name.

    Args:
        source: A folder of safetensors files, or a model's name on the Hugging Face hub.
        device: Where the layers go: "cuda", "cuda:N" or "cpu".
        revision: Of a model on the hub.
        activation, precision, tune, workspace_limit: Each layer's, as in `Linear`.
    """
    Request.parse(activation, None, precision, workspace_limit)
    parse_tune(tune)
    options = {"activation": activation, "precision": precision, "tune": tune, "workspace_limit": workspace_limit}
    target = parse_device(device)
    return Checkpoint(CheckpointIndex(source, revision), target, options)
