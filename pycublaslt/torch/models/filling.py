"""Loads a checkpoint into a torch model, without the dense form of any quantized weight."""

import contextlib
import copy
import functools
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...checkpoints.loading import CheckpointIndex
from ...checkpoints.shards import machine_limits
from ...errors import CheckpointError, Error
from ...planning.matmul import TuneLike
from ...precision import PrecisionLike
from ...progress import progress
from ...quant.transfers import to_framework
from ...quant.weight import QuantizedWeight
from ...runtime import cuda
from ...runtime.devices import Device, parse_device
from ...steps.host import Values
from .. import weight_bytes
from ..cuts import Cut, is_distributed, is_same, laid_out_as
from ..layer_types import check_model, is_linear, is_quantized, is_stored_transposed, weight_of
from ..linear import Linear
from ..names import inside
from ..spec import LayerSpec
from ..transformers_private import initialise, is_transformers_model, kept_names
from ..weight import QuantizedParameter
from . import tree
from .experts import check_spec
from .installing import finish, install
from .key_map import KeyMap
from .sharding import WHOLE, Sharding


class ScaledActivation(nn.Module):
    """An activation whose result is divided by `scales`, by which AWQ has multiplied the next layer's columns."""

    def __init__(self, act: nn.Module, scales: Tensor) -> None:
        super().__init__()
        self.act, self.scales = act, nn.Parameter(scales)

    def forward(self, x: Tensor) -> Tensor:
        y = self.act(x)
        return (y / self.scales).to(y.dtype)


@contextlib.contextmanager
def as_our_errors(folder: Path, action: str) -> Iterator[None]:
    """Turns any failure of torch or transformers, which have no common class, into a `CheckpointError`."""
    try:
        with machine_limits(folder, "loading"), cuda.translated():
            yield
    except (Error, Warning):
        raise
    except Exception as error:
        raise CheckpointError(f"{folder}: {action} ({type(error).__name__}: {error})") from error


def _shape_of(layer: nn.Module) -> tuple[int, ...]:
    """Returns a layer's N and K. One that the plug-in has just converted may still have a Conv1D's weight."""
    return (layer.out_features, layer.in_features) if isinstance(layer, Linear) else weight_of(layer).shape


class Loader:
    """The model changes only in `commit`, once everything has been read."""

    def __init__(self, key_map: KeyMap, device_of: Callable[[str], Device], sharding: Sharding = WHOLE) -> None:
        """Prepares to load. `device_of` gives the device for each of the model's tensors, by its name."""
        self.key_map, self.contents, self.slots = key_map, key_map.contents, key_map.slots
        self.device_of, self.sharding = device_of, sharding
        self._column_orders: dict[str, Values | None] = {}
        self.values: dict[str, Tensor] = {}  # by the model's names
        self.experts: dict[str, dict[str, QuantizedParameter]] = {}  # by their module's name
        self.made_dense: list[str] = []
        # By the id of one of the model's tensors, what was read for it. Tied tensors stay tied if their values agree.
        self._dense_for: dict[int, Tensor] = {}
        self._packed_for: dict[int, QuantizedParameter] = {}
        narrow_types = torch.float16, torch.bfloat16
        self._kept = {dtype: kept_names(key_map.model, dtype, self.slots) for dtype in narrow_types}

    def _dtype_for(self, name: str) -> torch.dtype:
        dtype = getattr(*self.slots[name]).dtype
        return torch.float32 if name in self._kept.get(dtype, ()) else dtype

    def _dense(self, device: Device, source: str, transposed: bool = False) -> Tensor:
        """Reads a tensor as dense values. `transposed` asks for a linear layer's weight as [K, N]."""
        if source in self.key_map.quantized:
            self.made_dense.append(self.key_map.quantized[source])
            values = self.contents.weight(self.key_map.quantized[source], device, "torch").dequantize()
            return values.t().contiguous() if transposed else values
        array = self.contents.stored[source].array()
        # pycublaslt's own format has N first in every layer, where a published one has whatever the model has.
        owner, _, part = source.rpartition(".")
        flipped = transposed and part == "weight" and owner in self.contents.activations
        return to_framework(array.T if flipped else array, "torch", device)

    def _read(self, name: str, source: str) -> None:
        device = self.device_of(name)
        if name not in self.slots:
            self.values[name] = self._dense(device, source)
            return
        module, part = self.slots[name]
        if source not in self.key_map.quantized or part != "weight" or not is_linear(module):
            return self._keep(name, source, self._dense(device, source, is_stored_transposed(module)))
        cut = self.sharding.cuts.get(module)
        codes = self.contents.codes(layer := self.key_map.quantized[source], in_part=cut is not None)
        self._check_shape(name, source, codes.shape, _shape_of(module))
        self._column_orders[name] = copy.copy(codes.parameters.column_order)
        with weight_bytes.in_torch_memory(), self.contents.naming(layer):
            weight = QuantizedWeight._from_host(cut.own_codes(codes) if cut else codes, device, "torch")
        parameter = QuantizedParameter.taking([weight], self._dtype_for(name))
        twin = self._packed_for.setdefault(id(module.weight), parameter)
        self.values[name] = twin if twin is parameter or torch.equal(twin._packed, parameter._packed) else parameter

    def _check_shape(self, name: str, source: str, found: Any, needed: Any) -> None:
        if tuple(found) != tuple(needed):
            self.key_map.refuse(f"{source} has shape {tuple(found)}, but the model's {name} has {tuple(needed)}")

    def _keep(self, name: str, source: str, value: Tensor) -> None:
        module, part = self.slots[name]
        original = getattr(module, part)
        is_turned = part == "weight" and isinstance(module, Linear) and module._was_conv1d
        self._check_shape(name, source, value.shape, original.shape[::-1] if is_turned else original.shape)
        value = value.to(self._dtype_for(name)).contiguous()
        value = value.t() if is_turned else value
        value = laid_out_as(self.sharding.tensors.get(name), name, value)
        value = nn.Parameter(value, original.requires_grad) if part in module._parameters else value
        twin = self._dense_for.setdefault(id(original), value)
        self.values[name] = twin if twin is value or is_same(twin, value) else value

    def read(self) -> None:
        key_map = self.key_map
        for name, source in progress(key_map.sources.items(), "loading", "tensors"):
            self._read(name, source)
        for name, stored in progress(key_map.experts.items(), "loading", "modules of experts"):
            device, dtype = self.device_of(down := inside(name, "down_proj")), self._dtype_for(down)
            module = key_map.modules[name]
            self.experts[name] = stored.read(self.contents, module, device, dtype, self.sharding.cuts.get(module))
        for target, conversion in key_map.conversions.items():
            read = functools.partial(self._dense, self.device_of(target))
            for name, value in conversion.run(key_map.model, target, read).items():
                if name in self.slots:
                    self._keep(name, conversion.sources[0][0], value)
        key_map.check_complete(self.values)
        for name in self.slots.keys() - self.values.keys():
            original = getattr(*self.slots[name])
            if id(original) in self._dense_for:
                self.values[name] = self._dense_for[id(original)]
                if Cut.of(name, self.values[name]) != Cut.of(name, self.sharding.tensors.get(name)):
                    key_map.refuse(f"{name} is tied to a weight that tp_plan splits in another way")
            elif id(original) in self._packed_for:
                key_map.refuse(f"{name} is tied to a weight that is stored only quantized")
            elif name not in key_map.expert_slots and is_distributed(self.sharding.tensors.get(name)):
                key_map.refuse(f"it lacks {name}, and a tensor that is split over ranks cannot be initialised")

    def warn(self) -> None:
        if self.made_dense:
            warnings.warn(
                f"{', '.join(self.made_dense)}: stored quantized, but dense in the model, since they are not plain "
                "linear layers there, or are split or joined on loading",
                stacklevel=4,
            )
        if left := self.key_map.left_as_made:
            warnings.warn(
                f"the checkpoint lacks {', '.join(left)}, which keep the values that the model starts with",
                stacklevel=4,
            )

    def commit(self, spec: LayerSpec) -> None:
        key_map, model = self.key_map, self.key_map.model
        for name, value in self.values.items():
            if name in key_map.extras:
                module, key, _ = key_map.extras[name]
                module.load_state_dict({key: value}, strict=False)
            elif name in key_map.scaled:
                parent, _, part = key_map.scaled[name].rpartition(".")
                activation = key_map.modules[key_map.scaled[name]]
                setattr(key_map.modules[parent], part, ScaledActivation(activation, value))
            elif isinstance(value, QuantizedParameter):
                self.sharding.adopt(name.rpartition(".")[0], self.slots[name][0], self._column_orders[name])
                install(self.slots[name][0], {"weight": value}, spec)
            else:
                setattr(*self.slots[name], value)
        for name, weights in self.experts.items():
            self.sharding.adopt(name, key_map.modules[name])
            install(key_map.modules[name], weights, spec, key_map.experts[name].layout)
        self._initialise_the_rest()
        finish(model)
        for module in filter(is_linear, key_map.modules.values()):
            if not is_quantized(module):
                module._why_dense = "stored dense"

    def _initialise_the_rest(self) -> None:
        filled = self.values.keys() | self.key_map.expert_slots.keys()
        left = {name: slot for name, slot in self.slots.items() if name not in filled and getattr(*slot).is_meta}
        for name, (module, part) in left.items():
            old = getattr(module, part)
            empty = torch.zeros_like(old, device=str(self.device_of(name)))
            setattr(module, part, nn.Parameter(empty, old.requires_grad) if part in module._parameters else empty)
        if left and is_transformers_model(self.key_map.model):
            initialise(self.key_map.model, left.values())


def fill_from(model: nn.Module, contents: CheckpointIndex, device: Device, spec: LayerSpec) -> None:
    with as_our_errors(contents.folder, "it cannot be loaded into this model"):
        loader = Loader(KeyMap(tree.unwrapped(model), contents), lambda _: device)
        if loader.key_map.experts:
            check_spec(spec)
        loader.read()
        loader.warn()
        loader.commit(spec)
        loader.key_map.model.to(str(device))


def fill(
    model: nn.Module,
    source: str | os.PathLike[str],
    device: str | torch.device = "cuda",
    *,
    revision: str | None = None,
    precision: PrecisionLike = None,
    tune: TuneLike = "auto",
    workspace_limit: int | None = None,
) -> nn.Module:
    """Loads a checkpoint into a model, whose parameters may be on the meta device, and returns the model.

    Layers that are stored quantized become `Linear`s with the given `precision`, `tune` and `workspace_limit`. All
    else keeps its class and dtype, except for what a transformers model keeps in float32.
    """
    spec, target = LayerSpec.checked(None, precision, tune, workspace_limit), parse_device(device)
    check_model(model)
    fill_from(model, CheckpointIndex(source, revision), target, spec)
    return model
