"""Small random models of many transformers families, and inputs for them."""

import copy

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

import pycublaslt as lt

WIDTHS = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
WORDS = {"vocab_size": 96, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TEXT = WIDTHS | WORDS
GROUPED = TEXT | {"num_key_value_heads": 1}
HEADS = GROUPED | {"head_dim": 32}
GPT = WORDS | {"n_embd": 64, "n_layer": 2, "n_head": 2}
PICTURE = WIDTHS | {"image_size": 8, "patch_size": 4}
STATES = WORDS | {"hidden_size": 64, "num_hidden_layers": 2, "state_size": 8}
HALVES = WORDS | {"d_model": 64, "decoder_start_token_id": 1}
for half in ("encoder", "decoder"):
    HALVES |= {f"{half}_layers": 2, f"{half}_attention_heads": 2, f"{half}_ffn_dim": 128}
T5 = WORDS | {"d_model": 64, "d_kv": 32, "d_ff": 128, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
IMAGE = 95  # the token that stands for a patch


def _noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


TOKENS = torch.arange(3, 17).reshape(2, 7)
FROM_TEXT = {"input_ids": TOKENS}
FROM_PIXELS = {"pixel_values": _noise(2, 3, 8, 8)}
TO_TEXT = {"decoder_input_ids": TOKENS[:, :5] + 9}
MIXED = {"input_ids": torch.tensor([[3, *[IMAGE] * 4, 4, 5]] * 2), **FROM_PIXELS}

DECODERS = {
    "LlamaForCausalLM": GROUPED,
    "MistralForCausalLM": GROUPED,
    "Qwen2ForCausalLM": GROUPED,
    "Qwen3ForCausalLM": HEADS,
    "Gemma2ForCausalLM": HEADS,
    "GemmaForCausalLM": HEADS,
    "Gemma3ForCausalLM": HEADS,
    "GraniteForCausalLM": GROUPED | {"residual_multiplier": 0.25},
    "Glm4ForCausalLM": HEADS,
    "SmolLM3ForCausalLM": GROUPED,
    "StableLmForCausalLM": GROUPED,
    "PhiForCausalLM": TEXT,
    "Phi3ForCausalLM": TEXT,
    "Olmo2ForCausalLM": GROUPED,
    "CohereForCausalLM": GROUPED,
    "Starcoder2ForCausalLM": GROUPED,
    "GPT2LMHeadModel": GPT,
    "GPTBigCodeForCausalLM": GPT,
    "GPTJForCausalLM": GPT | {"rotary_dim": 16},
    "GPTNeoXForCausalLM": TEXT,
    "FalconForCausalLM": WORDS | {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2},
    "BloomForCausalLM": WORDS | {"hidden_size": 64, "n_layer": 2, "n_head": 2},
    "OPTForCausalLM": TEXT | {"ffn_dim": 128, "word_embed_proj_dim": 32},
    "MambaForCausalLM": STATES | {"time_step_rank": 32},
    "FalconMambaForCausalLM": STATES | {"time_step_rank": 32},
    "Mamba2ForCausalLM": STATES | {"num_heads": 8, "head_dim": 16, "n_groups": 1, "chunk_size": 8},
}
ENCODERS = {
    "BertForMaskedLM": TEXT,
    "RobertaForSequenceClassification": TEXT | {"num_labels": 8},
    "AlbertModel": TEXT | {"embedding_size": 32},
    "DistilBertModel": WORDS | {"dim": 64, "hidden_dim": 128, "n_layers": 2, "n_heads": 2},
    "ModernBertModel": TEXT | {"cls_token_id": 1, "sep_token_id": 2},
}
QWEN_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}}
QWEN_VISION = {"depth": 2, "hidden_size": 64, "intermediate_size": 128, "num_heads": 2, "out_hidden_size": 64}

# By the model's class: its config's settings, and its inputs.
FAMILIES = {name: (settings, FROM_TEXT) for name, settings in (DECODERS | ENCODERS).items()} | {
    "ViTForImageClassification": (PICTURE | {"num_labels": 8}, FROM_PIXELS),
    "Dinov2Model": (PICTURE, FROM_PIXELS),
    "T5ForConditionalGeneration": (T5, FROM_TEXT | TO_TEXT),
    "BartForConditionalGeneration": (HALVES, FROM_TEXT | TO_TEXT),
    "MarianMTModel": (HALVES | {"decoder_vocab_size": 96}, FROM_TEXT | TO_TEXT),
    "WhisperForConditionalGeneration": (
        HALVES | {"num_mel_bins": 8, "max_source_positions": 6, "begin_suppress_tokens": None},
        {"input_features": _noise(2, 8, 12), **TO_TEXT},
    ),
    "VisionEncoderDecoderModel": (
        {
            "encoder": PICTURE | {"model_type": "vit"},
            "decoder": GPT | {"model_type": "gpt2", "add_cross_attention": True},
        },
        FROM_PIXELS | TO_TEXT,
    ),
    "CLIPModel": ({"text_config": TEXT, "vision_config": PICTURE, "projection_dim": 32}, FROM_TEXT | FROM_PIXELS),
    "LlavaForConditionalGeneration": (
        {
            "text_config": GROUPED | {"model_type": "llama"},
            "vision_config": PICTURE | {"model_type": "clip_vision_model"},
            "image_token_index": IMAGE,
        },
        MIXED,
    ),
    "Gemma3ForConditionalGeneration": (
        {
            "text_config": HEADS,
            "vision_config": PICTURE | {"vision_use_head": False},
            "image_token_index": IMAGE,
            "mm_tokens_per_image": 4,
        },
        MIXED,
    ),
    "Mistral3ForConditionalGeneration": (
        {
            "text_config": HEADS | {"model_type": "mistral"},
            "vision_config": PICTURE | {"model_type": "pixtral", "head_dim": 32},
            "image_token_index": IMAGE,
            "spatial_merge_size": 1,
        },
        MIXED | {"image_sizes": torch.tensor([[8, 8]] * 2)},
    ),
    "Qwen2_5_VLForConditionalGeneration": (
        {
            "text_config": GROUPED | QWEN_ROPE,
            "vision_config": QWEN_VISION | {"patch_size": 4, "window_size": 16, "fullatt_block_indexes": [1]},
            "image_token_id": IMAGE,
        },
        MIXED | {"pixel_values": _noise(32, 96), "image_grid_thw": torch.tensor([[1, 4, 4]] * 2)},
    ),
}


def made(family, **changes):
    torch.manual_seed(0)
    kind = getattr(transformers, family)
    model = kind(kind.config_class(**copy.deepcopy(FAMILIES[family][0]) | changes)).eval()
    for parameter in model.parameters():  # or the biases would be zeros
        parameter.data += torch.randn_like(parameter) / 20 * parameter.requires_grad
    return model


def result(model, family):
    """Its logits, or what it has in their place."""
    inputs = {
        name: value.to(model.device, model.dtype if value.is_floating_point() else None)
        for name, value in FAMILIES[family][1].items()
    }
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=False):  # whose convolutions round to TF32
        return model(**inputs)[0]


def linear_layers(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D)}


def quantized_in(model):
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module._parameters.get("weight"), lt.QuantizedWeight)
    }


def with_values(original, values):
    """The original model in float64, with these weights [N, K]."""
    twin = copy.deepcopy(original).cpu().double()
    for name, weight in values.items():
        module, weight = twin.get_submodule(name), torch.as_tensor(weight).double().cpu()
        module.weight = nn.Parameter(weight if isinstance(module, nn.Linear) else weight.T)
    return twin


def twin_of(original, converted):
    return with_values(original, {name: each.weight.dequantize() for name, each in quantized_in(converted).items()})
