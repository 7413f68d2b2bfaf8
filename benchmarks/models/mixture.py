"""A transformers model of Qwen3-30B-A3B's shapes: INT4 but for the head and the routers, against stock BF16."""

import gc

import torch
import transformers

import pycublaslt as lt
import pycublaslt.torch as ltt
from pycublaslt.transformers import graph_decode, release_graph

from ..report import Report
from .generate import PROMPT, arrivals, rate, speed

SHAPES = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
SHAPES |= {"num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
CONFIG = transformers.Qwen3MoeConfig(**SHAPES, vocab_size=151936, norm_topk_prob=True, eos_token_id=None)


def figures(model):
    arrivals(model, PROMPT, 12)
    times = arrivals(model, PROMPT, 12)
    found = {"First token: ms": 1e3 * times[0], "Plain generate: tokens a second": rate(times)}
    found["graph_decode: tokens a second"] = speed(model, 64, custom_generate=graph_decode)[0]
    release_graph(model)
    gc.collect()
    return found | {"GB allocated": torch.cuda.memory_allocated() / 1e9}


def run():
    report = Report(f"Qwen3-30B-A3B's shapes through generate, after a prompt of {PROMPT} tokens")
    torch.cuda.empty_cache()
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16).eval()
    stock = figures(model)
    ltt.fuse(ltt.convert(model, lt.PerGroupInt4(128), skip="lm_head"))  # in place, since both would not fit
    ours = figures(model)
    report.rows += [{"": name, "ours": ours[name], "BF16": stock[name]} for name in ours]
    report.target("GB in INT4", ours["GB allocated"], at_most=18)
    return report
