"""Registers the plug-in with transformers. The functions that it wraps behave as before for every other caller."""

import contextlib
import functools
import inspect
from typing import Any

from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.quantizers import AutoHfQuantizer, register_quantization_config, register_quantizer

from ..checkpoints.formats.own import METHOD
from ..torch.module import QuantizedModule
from ..torch.transformers_private import wrap_generation
from . import attention, dense_experts
from .config import PycublasltConfig
from .decoding import by_default, graph_decode
from .quantizer import Quantizer


def _let_our_config_win() -> None:
    """Lets a `PycublasltConfig` load another method's checkpoint, where transformers demands that method's config."""
    merge = AutoHfQuantizer.merge_quantization_configs

    @functools.wraps(merge.__func__)
    def merged(cls: type, quantization_config: Any, quantization_config_from_args: Any) -> Any:
        if isinstance(quantization_config_from_args, PycublasltConfig):
            return quantization_config_from_args._for_checkpoint(quantization_config)
        return merge.__func__(cls, quantization_config, quantization_config_from_args)

    AutoHfQuantizer.merge_quantization_configs = classmethod(merged)


def _is_graph_decode(loop: Any) -> bool:
    """Whether a decoding loop is `graph_decode`, also inside partials and decorators."""
    loop = inspect.unwrap(loop)
    return _is_graph_decode(loop.func) if isinstance(loop, functools.partial) else loop is graph_decode


def _passing_streamers_on(extract: Any) -> Any:
    """Passes `graph_decode` the streamer, tokenizer and assistant, which `generate` withholds from a custom loop."""

    def extracted(model: Any, custom_generate: Any, *others: Any, **keywords: Any) -> Any:
        return extract(model, None if _is_graph_decode(custom_generate) else custom_generate, *others, **keywords)

    return extracted


def _with_our_attention(generate: Any) -> Any:
    """Lets a model that has pycublaslt's layers generate with pycublaslt's choice of attention kernels."""

    def generated(model: Any, *args: Any, **keywords: Any) -> Any:
        is_converted = any(isinstance(module, QuantizedModule) for module in model.modules())
        with attention.selected(model) if is_converted else contextlib.nullcontext():
            return generate(model, *args, **keywords)

    return generated


def _is_from_plugin(model: Any) -> bool:
    return isinstance(getattr(model, "hf_quantizer", None), Quantizer)


def register() -> None:
    register_quantization_config(METHOD)(PycublasltConfig)
    register_quantizer(METHOD)(Quantizer)
    attention.register()
    ALL_EXPERTS_FUNCTIONS.register(METHOD, dense_experts.forward)
    _let_our_config_win()
    wrap_generation("loop arguments", _passing_streamers_on)
    wrap_generation("loop", functools.partial(by_default, is_ours=_is_from_plugin))
    wrap_generation("generate", _with_our_attention)
