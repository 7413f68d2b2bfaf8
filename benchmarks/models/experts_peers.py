"""Blocks of experts around torch's grouped product and Humming's. `dense` is [E, 2I, H] and [E, H, I]."""

import itertools
import json
from functools import partial

import torch
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config

from ..humming_peer import FP8, INT4
from .experts_glue import Block

MXFP4 = {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"}
CONFIGS = {"FP8": FP8, "INT4": INT4, "MXFP4": MXFP4}


def torch_block(dense):
    products = [lambda x, order, w=w: torch._grouped_mm(x, w.mT, order.offsets[1:]) for w in dense]
    return Block(products, [1, 1], len(dense[0]))


def humming_layer(stack, code):
    with torch.device("cuda"):  # padded as vLLM has it
        layer = HummingLayer(*stack.shape[1:], dict(CONFIGS[code]), None, 256, 128, len(stack), torch_dtype=stack.dtype)
    schema = layer.weight_schema
    for expert, weight in enumerate(stack):
        for name, tensor in schema.quant_tensor(weight, schema, stack.dtype).items():
            getattr(layer, name).data[expert].copy_(tensor)
    layer.transform()
    return layer


def _humming_product(layer, kind, config, pairs, x, order):
    routing = {"expert_layout": order.offsets}
    if kind == "indexed":
        routing = {"sorted_ids": order.pairs, "expert_ids": order.owners, "num_tokens_padded": order.offsets[-1:]}
    configs = {"compute_config": json.dumps({"gemm_type": kind}), "tuning_config": json.dumps(config)}
    return layer(x, top_k=pairs // len(x), valid_shape_m=pairs, **routing, **configs)


def humming_blocks(layers, experts, tokens, top_k):
    """It gathers the rows or is given a sorted copy, with or without dependent launch."""
    pairs, kinds = tokens * top_k, ["indexed", "grouped_contiguous"] if tokens > 16 else ["indexed"]
    for kind, pdl in itertools.product(kinds, (False, True)):
        configs = [get_heuristics_config(w.humming_config, pairs, gemm_type=kind) | {"use_pdl": pdl} for w in layers]
        products = [partial(_humming_product, w, kind, config, pairs) for w, config in zip(layers, configs)]
        yield Block(products, [config["block_shape"][0] if kind == "indexed" else 1 for config in configs], experts)
