"""The module that takes the place of a model's stacked experts once they are quantized."""

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ... import stored
from ...errors import ArgumentError, Error, UnsupportedError
from ...formats import Format
from ...layers.experts import with_halves_paired
from ...planning.matmul import TuneLike
from ...quant import pairing, plain
from ...quant.captures import NO_GUARANTEES
from ...quant.weight import QuantizedWeight, Stack
from ...steps.gate import Clamps
from .. import state, weight_bytes
from ..annotations import DuckModule
from ..packed_buffer import Holding, hold, unguarded
from ..structure.reads import Reads
from ..watched import Watched
from . import operators
from .layout import Layout, current_layout, gate_has_changed
from .operators import ExpertsSpec

# The private attributes that a pickle holds, with their keys there.
_PICKLED = {
    "_tune": "tune",
    "_shapes": "shapes",
    "_dense_class": "dense_class",
    "_dense_shapes": "dense_shapes",
    "_dense_dtype": "dense_dtype",
    "_trained": "trained",
}


class Packed(NamedTuple):
    """A stack in torch's memory."""

    tensor: Tensor
    format: Format
    global_scales: tuple[float | None, ...]


def pack(stacks: Mapping[str, QuantizedWeight]) -> dict[str, Packed]:
    """Copies a stack for each projection into torch's memory, keyed by the slots of `lt.Experts`."""
    packed = {}
    for slot, stack in with_halves_paired({f"{name}.weight": each for name, each in stacks.items()}).items():
        with weight_bytes.in_torch_memory():
            tensor = weight_bytes.as_tensor(stack._copied_to(stack._buffer.device))
        packed[slot] = Packed(tensor, stack._format, tuple(stack._global_scales))
    return packed


def _buffer_name(slot: str) -> str:
    return f"packed_{slot.removesuffix('.weight')}"


def _refuse_write(*_: object) -> None:
    raise UnsupportedError("the state_dict of quantized experts is a copy; change a clone, and use load_state_dict")


class QuantizedExperts(nn.Module):
    """The quantized form of a transformers experts module, which keeps that module's attributes, hooks and biases.

    Its state is a layer for each projection of each expert, such as "3.gate_proj".
    """

    _layout: Layout
    _tune: TuneLike
    _shapes: dict[str, tuple[int, ...]]  # of each projection's stack
    _global_scales: dict[str, tuple[float | None, ...]]  # by the slot of each packed stack
    _recipe: str
    _gate_reads: Reads | None
    _dense_class: type[DuckModule]
    _dense_shapes: dict[str, torch.Size]  # of the weights that it had, by name
    _dense_dtype: torch.dtype
    _trained: set[str]  # the parameters that required a gradient
    _parameters: dict[str, Any]
    _buffers: dict[str, Any]

    @classmethod
    def take_over(cls, module: DuckModule, layout: Layout, tune: TuneLike) -> None:
        """Changes the module's class, unless that is done. It cannot be called until `hold`."""
        if isinstance(module, cls):
            return
        module._layout, module._shapes = layout, layout.shapes_in(module)
        module._tune = tune if isinstance(tune, str) else "auto"  # a given choice is for the linear layers
        module._dense_class, module.__class__ = type(module), cls
        module._dense_shapes = {name: getattr(module, name).shape for name in layout.weight_names}
        module._dense_dtype = module.down_proj.dtype
        module._trained = {name for name, parameter in module.named_parameters() if parameter.requires_grad}

    def hold(self, packed: Mapping[str, Packed]) -> None:
        """Installs quantized weights in place of the dense ones."""
        for name in self._layout.weight_names:
            self._parameters.pop(name, None)
        for slot, each in packed.items():
            self.register_buffer(_buffer_name(slot), each.tensor, persistent=False)
        self.requires_grad_(False)
        self._global_scales = {slot: each.global_scales for slot, each in packed.items()}
        # The ranges are among the bytes, so layers of one shape share a recipe.
        formats = {slot: each.format.with_ranges(NO_GUARANTEES) for slot, each in packed.items()}
        self._describe(formats | dict.fromkeys(self._biases()))
        self._gate_reads = Reads()
        with contextlib.suppress(UnsupportedError):  # a pickle keeps its gate even where that has no source code
            self._follow_gate()
        self._guard_buffers()

    def _packed(self, slot: str) -> Tensor:
        return unguarded(self._buffers[_buffer_name(slot)])

    def _guard_buffers(self) -> None:
        for slot, scales in self._global_scales.items():
            if kept := ExpertsSpec.of(self._recipe).formats[slot]:
                hold(self, _buffer_name(slot), self._packed(slot), Holding(kept, len(scales)))

    def _describe(self, formats: Mapping[str, Format | None]) -> None:
        count = self._shapes["down"][0]
        self._recipe = ExpertsSpec.text(self._layout.activation, self._layout.clamps, self._tune, count, formats)

    @torch.compiler.disable
    def _follow_gate(self) -> None:
        """Takes up the module's activation and the constants of its clamp as they now are."""
        width = self._shapes["up"][1] * (len(self._shapes) - 1)
        self._layout = current_layout(self, self._dense_class, self._layout, width)
        self._describe(ExpertsSpec.of(self._recipe).formats)

    def retune(self, tune: TuneLike) -> None:
        self._tune = tune
        self._describe(ExpertsSpec.of(self._recipe).formats)

    def _biases(self) -> dict[str, Tensor]:
        return self._layout.by_slot({name: getattr(self, name) for name in self._layout.bias_names})

    def operands(self) -> list[Tensor]:
        """Returns the tensors that the operator takes, in the order of its spec."""
        return [*(self._packed(slot) for slot in self._global_scales), *self._biases().values()]

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if gate_has_changed(self):
            self._follow_gate()
        return operators.experts(hidden_states, top_k_index, top_k_weights, self.operands(), self._recipe)

    def stacks(self) -> dict[str, Stack]:
        """Returns the quantized stacks by slot. They are valid for as long as the module holds them."""
        formats = ExpertsSpec.of(self._recipe).formats
        return {
            slot: Stack(found._format, found._buffer, scales, "torch")
            for slot, scales in self._global_scales.items()
            if (kept := formats[slot])
            for found in [weight_bytes.as_weight(self._packed(slot), kept, len(scales))]
        }

    def layer_names(self) -> list[str]:
        return [f"{index}.{name}_proj" for index in range(self._shapes["down"][0]) for name in self._shapes]

    def weight_named(self, layer: str) -> QuantizedWeight:
        index, projection = layer.removesuffix("_proj").split(".")
        if stack := self.stacks().get(f"{projection}.weight"):
            return stack[int(index)]
        return pairing.half_of(self.stacks()["weight"][int(index)], ("gate", "up").index(projection))

    def make_dense(self, dtype: torch.dtype | None = None) -> None:
        """Turns back into the module that it was, with the values of its codes."""
        device, weights = self.operands()[0].device, {}
        for name, shape in self._dense_shapes.items():
            weights[name] = torch.empty(shape, dtype=dtype or self._dense_dtype, device=device)
            for projection, stack in self._layout.by_projection(name, weights[name]).items():
                for index, matrix in enumerate(stack):
                    matrix.copy_(self.weight_named(f"{index}.{projection}_proj").dequantize())
        for slot in self._global_scales:
            delattr(self, _buffer_name(slot))
        self._parameters = {name: nn.Parameter(each) for name, each in weights.items()} | self._parameters
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(name in self._trained)
        self.__class__, self._gate_reads = self._dense_class, None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        self._dense_dtype = fn(torch.empty(0, dtype=self._dense_dtype, device="cpu")).dtype
        super()._apply(fn, recurse)
        if self._buffers:
            self._guard_buffers()
        return self

    def extra_repr(self) -> str:
        (count, width, inner), down = self._shapes["down"], self.stacks()["down.weight"] if self._buffers else None
        return f"{count} of {width} -> {inner} -> {width}, weights={down and down.policy}"

    def _plain_tensors(self) -> Iterator[tuple[str, Tensor]]:
        for layer in self.layer_names() if self._buffers else ():
            yield from (
                (f"{layer}.{part}", each) for part, each in state.plain_tensors(self.weight_named(layer)).items()
            )

    def _packed_from(self, tensors: Mapping[str, Tensor], device: torch.device) -> dict[str, Packed]:
        weights: dict[str, list[QuantizedWeight]] = {name: [] for name in self._shapes}
        for layer in self.layer_names():
            parts = {part: tensors[f"{layer}.{part}"] for part in plain.NAMES if f"{layer}.{part}" in tensors}
            projection = layer.removesuffix("_proj").partition(".")[2]
            try:
                weights[projection].append(weight := state.from_plain_tensors(parts, device))
                if weight.shape != self._shapes[projection][1:]:
                    raise ArgumentError(f"it has shape {weight.shape}, and must have {self._shapes[projection][1:]}")
            except Error as error:
                raise state.refusal(f"the expert's layer {layer}: {error}", error) from None
        return pack({name: QuantizedWeight.stack(each) for name, each in weights.items()})

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: Watched.of(each, _refuse_write) for name, each in self._plain_tensors()})
        if self._buffers:
            destination.update({prefix + name: state.guard(self._dense_dtype) for name in self._dense_shapes})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, metadata: Any, strict: bool, missing: list[str], *others: Any
    ) -> None:
        for name in (*self._dense_shapes, *(f"{layer}.weight" for layer in self.layer_names())):
            if state.is_guard(state_dict.get(prefix + name)):
                del state_dict[prefix + name]
        if prefix + "down_proj" in state_dict:  # as from a release whose `convert` left experts dense
            for name, shape in self._dense_shapes.items():
                if getattr(state_dict.get(prefix + name), "shape", None) != shape:
                    raise state.refusal(f"{prefix}{name} is missing beside dense experts, or is not {tuple(shape)}")
            warnings.warn("the state_dict has dense experts, so the model's become dense; convert again", stacklevel=2)
            self.make_dense()
            return self._load_from_state_dict(state_dict, prefix, metadata, strict, missing, *others)
        names = [f"{layer}.{part}" for layer in self.layer_names() for part in plain.NAMES]
        tensors = {name: state_dict.pop(prefix + name) for name in names if prefix + name in state_dict}
        if tensors:
            self._load(self._packed_from(tensors, self.operands()[0].device))
        else:
            missing += [f"{prefix}{layer}.{part}" for layer in self.layer_names() for part in plain.REQUIRED]
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing, *others)

    def _load(self, packed: Mapping[str, Packed]) -> None:
        """Overwrites the weights in place, so that captured graphs see the new values."""
        formats = {slot: each for slot, each in ExpertsSpec.of(self._recipe).formats.items() if each}
        if {slot: each.format.with_ranges(NO_GUARANTEES) for slot, each in packed.items()} != formats:
            raise state.refusal("the stored experts have another format than the module's; convert with their policy")
        for slot, (_, new, scales) in packed.items():
            weight_bytes.check_no_graph_breaks(self._packed(slot), new, new.ranges, len(scales))
        for slot, each in packed.items():
            with torch.inference_mode((target := self._packed(slot)).is_inference()):
                target.copy_(each.tensor)
            weight_bytes.checked_weight(target, formats[slot], len(each.global_scales))
        self._global_scales = {slot: each.global_scales for slot, each in packed.items()}

    def __deepcopy__(self, memo: dict[int, Any]) -> "QuantizedExperts":
        memo[id(self)] = twin = object.__new__(type(self))
        nn.Module.__setstate__(twin, copy.deepcopy(super().__getstate__(), memo))
        twin._guard_buffers()
        return twin

    def __getstate__(self) -> stored.State:
        """Returns the state with plain codes, since the packed layout is private.

        An empty tensor carries the device.
        """
        attributes, codes = super().__getstate__() | {"_buffers": {}}, dict(self._plain_tensors())
        for derived in ("_recipe", "_gate_reads", "_global_scales", "_layout"):
            del attributes[derived]
        layout = self._layout._asdict() | {"clamps": self._layout.clamps and tuple(self._layout.clamps)}
        fields = {"codes": codes, "checksum": state.checksum(codes), "device_marker": self.operands()[0].new_empty(0)}
        return stored.pickled(attributes, _PICKLED, layout=layout, **fields)

    def __setstate__(self, fields: stored.State) -> None:
        fields = stored.current(fields, stored.upgrade_torch_experts)
        super().__setstate__(stored.attributes_in(fields, _PICKLED))
        clamps = fields["layout"]["clamps"]
        self._layout = Layout(**fields["layout"] | {"clamps": clamps and Clamps(*clamps)})
        state.check_unpickled(fields["codes"], fields["checksum"])
        self.hold(self._packed_from(fields["codes"], fields["device_marker"].device))
