"""Registers the plug-in with transformers. The functions that it wraps behave as before for every other caller."""

import functools
import inspect
from typing import Any

from transformers import GenerationMixin
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.quantizers import AutoHfQuantizer, register_quantization_config, register_quantizer

from ..checkpoints.formats.own import METHOD
from . import attention, dense_experts
from .config import PycublasltConfig
from .decoding import graph_decode
from .quantizer import Quantizer


def _let_our_config_win() -> None:
    """Lets a `PycublasltConfig` load another method's checkpoint, for which transformers accepts only that method's
    config.
    """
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


def _pass_streamers_on() -> None:
    """Passes `graph_decode` the streamer, the tokenizer and the assistant, which `generate` withholds from a custom
    loop.
    """
    extract = GenerationMixin._extract_generation_mode_kwargs

    @functools.wraps(extract)
    def extracted(model: Any, custom_generate: Any, *others: Any, **keywords: Any) -> Any:
        return extract(model, None if _is_graph_decode(custom_generate) else custom_generate, *others, **keywords)

    GenerationMixin._extract_generation_mode_kwargs = extracted


def register() -> None:
    register_quantization_config(METHOD)(PycublasltConfig)
    register_quantizer(METHOD)(Quantizer)
    attention.register()
    ALL_EXPERTS_FUNCTIONS.register(METHOD, dense_experts.forward)
    _let_our_config_win()
    _pass_streamers_on()
