"""The module that takes the place of a model's stacked experts once they are quantized."""

import contextlib
import functools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ... import stored
from ...arguments import check_type
from ...errors import ArgumentError, UnsupportedError
from ...layers.experts import with_halves_paired
from ...planning.matmul import TuneLike
from ...policies import QuantPolicy
from ...precision import AMPConfig, Precision
from ...quant import pairing
from ...quant.quantizer import quantized_stack
from ...quant.transfers import Source
from ...quant.weight import QuantizedWeight
from ...steps.gate import Clamps
from .. import operators, state, weight_bytes
from ..annotations import DuckModule
from ..joined import Part
from ..module import QuantizedModule
from ..spec import LayerSpec, experts_options, precision_from
from ..structure.reads import Reads
from ..weight import QuantizedParameter
from .adapted import Adapter, adapted
from .calling import batched_routing, with_post_norm
from .gates import current_layout, gate_has_changed, gate_has_hooks
from .layout import Layout

# The private attributes that a pickle holds, with their keys there.
_PICKLED = {
    "_tune": "tune",
    "_shapes": "shapes",
    "_dense_class": "dense_class",
    "_trained": "trained",
    "_precision": "precision",
}
# Those that apply to experts, which otherwise run in their input's dtype.
PRECISIONS = (Precision.DEFAULT, Precision.FP32, Precision.FP8)


def parameter_taking(
    layout: Layout, name: str, stacks: Sequence[QuantizedWeight], dtype: torch.dtype
) -> QuantizedParameter:
    """Makes one of a module's weights from stacks that were just made `in_torch_memory`.

    One stack may hold both the gate and the up projection.
    """
    has_halves = len(layout.projections_of(name)) == 2
    part = Part((stacks[0].shape[1],), 0, paired=True) if has_halves and len(stacks) == 1 else None
    is_interleaved = has_halves and not layout.is_concatenated
    return QuantizedParameter.taking(
        stacks, dtype, part=part, is_transposed=layout.is_transposed, is_interleaved=is_interleaved
    )


def quantized_parameter(
    layout: Layout, name: str, dense: Tensor, policy: QuantPolicy, scaling: str
) -> QuantizedParameter:
    """Quantizes the module's weight that has this name."""
    sources = [Source("weight", view) for view in layout.by_projection(name, dense.detach()).values()]
    check_type("weight", sources[0].view.dtype)
    groups = [sources] if pairing.can_pair(sources[0].view.shape[1]) else [[source] for source in sources]
    with weight_bytes.in_torch_memory():
        stacks = [quantized_stack(group, policy, scaling) for group in groups]
    return parameter_taking(layout, name, stacks, dense.dtype)


def stack_parameters(
    layout: Layout, stacks: Mapping[str, QuantizedWeight], dtype: torch.dtype
) -> dict[str, QuantizedParameter]:
    """Copies a stack for each projection into both of a module's weights, and returns those by name."""

    def parameter(name: str) -> QuantizedParameter:
        given = {f"{each}.weight": stacks[each] for each in layout.projections_of(name)}
        with weight_bytes.in_torch_memory():
            slots = with_halves_paired(given)
            own = [each._copied_to(each._buffer.device) if slot in given else each for slot, each in slots.items()]
        return parameter_taking(layout, name, own, dtype)

    return {name: parameter(name) for name in layout.weight_names}


class QuantizedExperts(QuantizedModule):
    """The quantized form of a transformers experts module, which keeps that module's attributes, hooks and biases.

    Its state is a layer for each projection of each expert, such as "3.gate_proj".
    """

    down_proj: Any
    _layout: Layout
    _tune: TuneLike
    _precision: tuple[Any, ...] = ()  # as `precision_from` takes it
    _shapes: dict[str, tuple[int, ...]]  # of each projection's stack
    _specs: tuple[LayerSpec, LayerSpec]  # of one projection, quantized and dense
    _options: str
    _dense_options: str
    _gate_reads: Reads | None
    _dense_class: type[DuckModule]
    _trained: set[str]  # the parameters that required a gradient

    @classmethod
    def take_over(cls, module: DuckModule, layout: Layout, spec: LayerSpec) -> None:
        """Changes the module's class, unless that is done. It cannot be called until `install`."""
        if isinstance(module, cls):
            return
        module._layout, module._shapes = layout, layout.shapes_in(module)
        module._tune = spec.tune if isinstance(spec.tune, str) else "auto"  # a given choice is for the linear layers
        is_known = spec.precision.precision in PRECISIONS
        module._precision = spec.precision_fields if is_known else ("default", False, spec.precision.batch_invariant)
        module._dense_class, module.__class__ = type(module), cls
        module._trained = {
            name for name, parameter in module.named_parameters(recurse=False) if parameter.requires_grad
        }

    def install(self, weights: Mapping[str, QuantizedParameter]) -> None:
        super().install(weights)
        for bias in self._layout.bias_names:
            getattr(self, bias).requires_grad_(False)
        self._start()

    def _start(self) -> None:
        self._gate_reads = Reads()
        self.retune(self._tune)
        with contextlib.suppress(UnsupportedError):  # a pickle keeps its gate even where that has no source code
            self._follow_gate()

    def _slots(self, name: str) -> tuple[str, ...]:
        """Returns the slots of `lt.Experts` that the packed tensors of one weight fill."""
        if getattr(self, name)._packing.part:
            return ("weight",)
        return tuple(f"{projection}.weight" for projection in self._layout.projections_of(name))

    def retune(self, tune: TuneLike) -> None:
        layout, self._tune, amp = self._layout, tune, precision_from(*self._precision)
        dense_amp = AMPConfig("default", batch_invariant=amp.batch_invariant)
        self._specs = LayerSpec.checked(None, amp, tune), LayerSpec.checked(None, dense_amp, tune)
        formats = {
            slot: weight._packing.format(index)
            for name, weight in self.quantized_weights().items()
            for index, slot in enumerate(self._slots(name))
        }
        spec, dense_spec = (replace(each, activation=layout.activation) for each in self._specs)
        count = self._shapes["down"][0]
        self._options = experts_options(spec, layout.clamps, count, formats | dict.fromkeys(layout.bias_slots))
        self._dense_options = experts_options(dense_spec, layout.clamps, count, dict.fromkeys(layout.dense_slots()))

    @torch.compiler.disable
    def _follow_gate(self) -> None:
        """Takes up the module's activation and the constants of its clamp as they now are."""
        self._layout = current_layout(self, self._dense_class, self._layout, self._shapes["down"])
        self.retune(self._tune)

    def _biases(self) -> dict[str, Tensor]:
        return self._layout.by_slot({name: getattr(self, name) for name in self._layout.bias_names})

    def operands(self) -> tuple[dict[str, Tensor], str]:
        """Returns the tensors that the operator takes, by slot, and its options."""
        weights = {name: getattr(self, name) for name in self._layout.weight_names}
        if all(type(each) is QuantizedParameter for each in weights.values()):
            packed = {slot: each for name in weights for slot, each in zip(self._slots(name), weights[name]._tensors)}
            return packed | self._biases(), self._options
        return self._layout.dense_operands(self), self._dense_options  # FSDP2 has replaced them

    def grouped_operands(self, name: str) -> list[tuple[Tensor, str]]:
        """Returns each stack of one weight, with its options for a grouped GEMM of its own."""
        if type(weight := getattr(self, name)) is not QuantizedParameter:
            return [(view, self._specs[1].text) for view in self._layout.by_projection(name, weight).values()]
        return [
            (each, self._specs[0].options_for(text)) for each, text in zip(weight._tensors, weight._packing.formats)
        ]

    def forward(
        self,
        hidden_states: Tensor,
        top_k_index: Any = None,
        top_k_weights: Any = None,
        *,
        adapters: Sequence[Adapter] = (),
    ) -> Tensor:
        # `adapted` applies the gate in torch, with the module's own activation.
        routed = functools.partial(adapted, self, adapters) if adapters or gate_has_hooks(self) else self._routed
        if gate_has_changed(self):
            self._follow_gate()
        if self._layout.is_batched:
            rows = hidden_states.reshape(-1, hidden_states.shape[-1])
            return routed(rows, *batched_routing(rows, self._shapes["down"][0]))
        if self._layout.has_post_norm:
            return with_post_norm(self, routed, hidden_states, top_k_index, top_k_weights)
        return routed(hidden_states, top_k_index, top_k_weights)

    def added_to(self, residual: Tensor | None, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Returns the forward pass's result plus a residual, which the last kernel adds if it can."""
        if self._layout.has_post_norm:
            return self.forward(x, ids, weights) if residual is None else residual + self.forward(x, ids, weights)
        if gate_has_changed(self):
            self._follow_gate()
        return self._routed(x, ids, weights, residual)

    def _routed(self, x: Tensor, ids: Tensor, weights: Tensor, residual: Tensor | None = None) -> Tensor:
        return operators.experts(x, ids, weights, *self.operands(), residual)

    def weight_names(self) -> tuple[str, ...]:
        return self._layout.weight_names

    def layer_names(self) -> list[str]:
        return [f"{index}.{name}_proj" for index in range(self._shapes["down"][0]) for name in self._shapes]

    def weight_named(self, layer: str) -> QuantizedWeight:
        index, projection = layer.removesuffix("_proj").split(".")
        name = self._layout.weight_names[projection == "down"]
        stacks, position = getattr(self, name)._stored(), self._layout.projections_of(name).index(projection)
        if self._slots(name) == ("weight",):
            return pairing.half_of(stacks[0][int(index)], position)
        return stacks[position][int(index)]

    def make_dense(self, dtype: torch.dtype | None = None) -> None:
        """Turns back into the module that it was, with the values of its codes."""
        super().make_dense(dtype)
        for name, parameter in self.named_parameters(recurse=False):
            parameter.requires_grad_(name in self._trained)
        self.__class__, self._gate_reads = self._dense_class, None

    def extra_repr(self) -> str:
        count, width, inner = self._shapes["down"]
        text = f"{count} of {width} -> {inner} -> {width}, weights={getattr(self.down_proj, 'policy', None)}"
        precision = LayerSpec.checked(None, precision_from(*self._precision)).describe_precision()
        return f"{text}, precision={precision}" if precision else text

    def _load_layers(self, weights: Mapping[str, QuantizedWeight], dtype: torch.dtype | None = None) -> None:
        stacks = {}
        for projection, (count, *shape) in self._shapes.items():
            layers = [weights[f"{index}.{projection}_proj"] for index in range(count)]
            if wrong := [each.shape for each in layers if each.shape != tuple(shape)]:
                raise ArgumentError(f"an expert's {projection}_proj has shape {wrong[0]}, and must have {tuple(shape)}")
            stacks[projection] = QuantizedWeight.stack(layers)
        new = stack_parameters(self._layout, stacks, dtype or self.down_proj.dtype)
        if not (old := self.quantized_weights()):
            return self.install(new)
        if any(old[name]._packing.formats != new[name]._packing.formats for name in new):
            raise ArgumentError("the stored experts have another format than the module's; convert with their policy")
        for name in new:
            old[name]._check_graphs_take(new[name]._stored())
        for name in new:
            old[name].copy_(new[name])

    def _meet_dense_state(self, state_dict: Mapping[str, Any], prefix: str) -> None:
        """Becomes dense, so that a `state_dict` which was saved before experts could be quantized still loads."""
        for name, weight in self.quantized_weights().items():
            if getattr(state_dict.get(prefix + name), "shape", None) != weight.shape:
                raise state.refusal(f"{prefix}{name} is missing beside dense experts, or is not {tuple(weight.shape)}")
        warnings.warn("the state_dict has dense experts, so the model's become dense; convert again", stacklevel=3)
        self.make_dense()

    def _write_entry(self, key: str, entry: Tensor, copied: bool) -> None:
        raise UnsupportedError("the state_dict of quantized experts is a copy; change a clone, and use load_state_dict")

    def __getstate__(self) -> stored.State:
        derived = "_specs", "_options", "_dense_options", "_gate_reads", "_layout"
        attributes = {name: value for name, value in super().__getstate__().items() if name not in derived}
        layout = self._layout._asdict() | {"clamps": self._layout.clamps and self._layout.clamps.stored()}
        return stored.pickled(attributes, _PICKLED, layout=layout)

    def __setstate__(self, fields: stored.State) -> None:
        fields = stored.current(fields, stored.upgrade_torch_experts)
        super().__setstate__(stored.attributes_in(fields, _PICKLED))
        clamps = fields["layout"]["clamps"]
        self._layout = Layout(**fields["layout"] | {"clamps": clamps and Clamps(*clamps)})
        if "former_codes" in fields:
            codes, checksum, marker, dtype = fields["former_codes"]
            state.check_unpickled(codes, checksum)
            self._load_entries(codes, marker.device, dtype)
        self._start()
