"""Tells transformers of us. Three of its functions are wrapped, and behave as before unless given an object of ours."""

import functools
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
    """transformers refuses any config but a quantized checkpoint's own kind."""
    merge = AutoHfQuantizer.merge_quantization_configs

    def merged(cls: type, stored: Any, given: Any) -> Any:
        return given._for_checkpoint(stored) if isinstance(given, PycublasltConfig) else merge(stored, given)

    AutoHfQuantizer.merge_quantization_configs = classmethod(merged)


def _pass_streamers_on() -> None:
    """`generate` keeps the streamer, the tokenizer and the assistant from a custom loop, without a word."""
    extract = GenerationMixin._extract_generation_mode_kwargs

    @functools.wraps(extract)
    def extracted(model: Any, custom_generate: Any, *others: Any) -> Any:
        return extract(model, None if custom_generate is graph_decode else custom_generate, *others)

    GenerationMixin._extract_generation_mode_kwargs = extracted


def register() -> None:
    register_quantization_config(METHOD)(PycublasltConfig)
    register_quantizer(METHOD)(Quantizer)
    attention.register()
    ALL_EXPERTS_FUNCTIONS.register(METHOD, dense_experts.forward)
    _let_our_config_win()
    _pass_streamers_on()
