"""The one path from a source of weights into a model, for `convert`, `fill`, the plug-in and `merge_lora`.

A source gives a `QuantizedParameter` for each weight, by quantizing dense values or from a checkpoint. `install` makes
the module pycublaslt's and hands it those, and `finish` adapts the model to its new layers.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from ...policies import QuantPolicy
from ...quant.quantizer import quantize
from ...runtime import cuda
from .. import weight_bytes
from ..annotations import DuckModule
from ..experts.layout import Layout
from ..experts.module import QuantizedExperts, quantized_parameter
from ..layer_types import holds_codes, is_quantized, is_transposed, weight_of
from ..linear import Linear, transpose_in_place
from ..spec import LayerSpec
from ..transformers_private import is_transformers_model, kept_in_float32, prepare_saving
from ..weight import QuantizedParameter

_FUSED_PATHS: dict[type[nn.Module], str] = {
    nn.TransformerEncoderLayer: "activation_relu_or_gelu",
    nn.TransformerEncoder: "use_nested_tensor",
}


def quantized(
    dense: Tensor,
    policy: QuantPolicy,
    scaling: str,
    layout: Layout | None = None,
    name: str = "weight",
    hessian: Tensor | None = None,
) -> QuantizedParameter:
    """Quantizes a linear layer's weight [N, K] or, with a `layout`, the 3-D weight of experts that has this name.

    `hessian` is that of a linear layer's inputs.
    """
    with cuda.translated():
        if layout:
            return quantized_parameter(layout, name, dense, policy, scaling)
        with weight_bytes.in_torch_memory():
            return QuantizedParameter.taking(
                [quantize(dense.detach(), policy, scaling=scaling, hessian=hessian)], dense.dtype
            )


def convert_module(module: DuckModule, spec: LayerSpec, layout: Layout | None = None) -> None:
    """Changes the class of a linear layer, or of experts with this layout, and gives it the settings.

    That keeps its parameters, hooks and mode, and every reference to it. The caller must transpose or replace the
    weight of a Conv1D, which may be shared or not loaded yet.
    """
    if layout:
        QuantizedExperts.take_over(module, layout, spec)
    elif isinstance(module, Linear):
        module.spec = replace(spec, activation=module.spec.activation)
    else:
        module.out_features, module.in_features = weight_of(module).shape
        module._was_conv1d, module.spec, module.__class__ = is_transposed(module), spec, Linear


def install(
    module: DuckModule, weights: Mapping[str, QuantizedParameter], spec: LayerSpec, layout: Layout | None = None
) -> None:
    """Converts a module, and puts quantized weights in place of its own, by name."""
    convert_module(module, spec, layout)
    module.install(weights)


def convert_layers(modules: Iterable[nn.Module], spec: LayerSpec) -> None:
    """Converts layers that have their weights. Those of Conv1D layers become [N, K], on the same memory."""
    modules = list(modules)
    conv1ds = list(filter(is_transposed, modules))
    for module in modules:
        convert_module(module, spec)
    transpose_weights(conv1ds)


def transpose_weights(modules: Iterable[DuckModule]) -> None:
    """Turns the dense weights of former Conv1D layers into [N, K], in place. A shared weight is turned once."""
    for weight in {id(module.weight): module.weight for module in modules}.values():
        transpose_in_place(weight)


def dequantize(model: nn.Module, dtype: torch.dtype | None = None) -> bool:
    """Makes every quantized weight dense, by default in its own dtype. Returns whether there was any."""
    modules = list(filter(holds_codes, model.modules()))
    for module in modules:
        module.check_can_become_dense()
    for module in modules:
        module.make_dense(dtype)
    _mark_for_peft(model)
    return bool(modules)


def _mark_for_peft(model: DuckModule) -> None:
    """Makes `prepare_model_for_kbit_training` turn checkpointing on, and keep the 16 bits that the fast kernels need.

    It does so only for a fixed list of quantization methods. Of their marks, this is the one that nothing else reads.
    """
    for inner in filter(is_transformers_model, model.modules()):
        inner.hqq_quantized = any(map(holds_codes, inner.modules()))


def finish(model: DuckModule) -> None:
    """Adapts a model to those of its layers that are converted, and them to it."""
    for module in model.modules():
        # In evaluation, torch's own encoders read their linear layers' weights instead of calling them.
        for kind, switch in _FUSED_PATHS.items():
            if isinstance(module, kind) and any(isinstance(inner, Linear) for inner in module.modules()):
                setattr(module, switch, False)
        # PEFT has noted which way the weight of an adapted Conv1D lay.
        if isinstance(module._modules.get("base_layer"), Linear) and vars(module).get("fan_in_fan_out"):
            module.fan_in_fan_out = False
    # Such a layer must answer in float32 even where the model passes it 16 bits.
    for module in kept_in_float32(model):
        if is_quantized(module) and module.weight.dtype is torch.float32:
            module._answers_in_weight_dtype = True
    _mark_for_peft(model)
    prepare_saving()
