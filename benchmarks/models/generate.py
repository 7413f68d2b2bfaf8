"""transformers models through plain `generate`: INT4 with a BF16 head from the plug-in, against stock BF16."""

import copy
import gc
import statistics
import time

import torch
import transformers

import pycublaslt as lt
from pycublaslt.transformers import PycublasltConfig

from ..report import Report

PROMPT, NEW_LENGTHS = 1000, (37, 150, 333, 610, 980, 1500, 2200, 3100)
SAMPLING = {"do_sample": True, "temperature": 0.7, "top_k": 50, "top_p": 0.9}
COMMON = {"max_position_embeddings": 32768, "eos_token_id": 2, "pad_token_id": 0}
QWEN = COMMON | {"hidden_size": 2048, "head_dim": 128, "vocab_size": 151936}
LLAMA = transformers.LlamaConfig(
    **COMMON, hidden_size=4096, intermediate_size=14336, num_hidden_layers=32, num_key_value_heads=8, vocab_size=128256
)
MIXTURE = transformers.Qwen3MoeConfig(
    **QWEN, num_hidden_layers=48, num_key_value_heads=4, moe_intermediate_size=768, num_experts=128, norm_topk_prob=True
)
SMALL = transformers.Qwen3Config(
    **QWEN, num_hidden_layers=28, num_attention_heads=16, num_key_value_heads=8, intermediate_size=6144
)
HYBRID = transformers.Qwen3_5TextConfig(**COMMON, num_hidden_layers=16)


def dense_model(config):
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def quantized(kind, config, weights, **options):
    options = {"quantization_config": PycublasltConfig(lt.PerGroupInt4(128), **options), "dtype": torch.bfloat16}
    return kind.from_pretrained(None, config=copy.deepcopy(config), state_dict=weights, device_map="cuda", **options)


def call(model, length, new_tokens, batch=1, **options):
    """Returns the seconds that one call takes. It is repeated if a sequence happens to end early."""
    while True:
        prompt = torch.randint(3, 1000, (batch, length), device=model.device)
        mask = torch.ones_like(prompt)
        torch.cuda.synchronize()
        start = time.perf_counter()
        tokens = model.generate(prompt, attention_mask=mask, max_new_tokens=new_tokens, **options).cpu()
        if tokens.shape[1] == length + new_tokens:
            return time.perf_counter() - start


def rate(model, length=PROMPT, batch=1, more=200, **options):
    """Returns the tokens a second that a long answer adds to a short one, as the median of three pairs."""
    call(model, length, 4 if more > 20 else 4 + more, batch, **options)  # stock attention plans for each new length
    pairs = [[call(model, length, 4 + extra, batch, **options) for extra in (0, more)] for _ in range(3)]
    return batch * more / statistics.median(long - short for short, long in pairs)


class Watcher(transformers.StoppingCriteria):
    """A callback of the user's own, which makes each step check the model for changes."""

    def __call__(self, tokens, scores):
        return tokens[:, -1] < 0


def add(report, name, ours, stock=None, **goal):
    report.rows.append({"": name, "ours": ours, **({"BF16": stock} if stock else {})})
    if goal:
        report.target(name, ours, **goal)


def first_token_ms(model, shift):
    """Each model gets its own lengths, so that neither finds attention's plans made by the other."""
    call(model, PROMPT, 1)
    return 1e3 * statistics.median(call(model, PROMPT - shift - 2 * each, 1) for each in range(5))


def llama(report):
    stock = dense_model(LLAMA)
    ours = quantized(type(stock), LLAMA, stock.state_dict())
    calls = [call(ours, length, 100) for length in NEW_LENGTHS]
    add(report, "Llama 3 8B, whole calls at new lengths: tokens a second", 100 * len(calls) / sum(calls), at_least=400)
    add(report, "Llama 3 8B: tokens a second", rate(ours), rate(stock, more=12), at_least=500)
    add(report, "Llama 3 8B, sampling: tokens a second", rate(ours, **SAMPLING), at_least=470)
    add(report, "Llama 3 8B, batch 32: tokens a second", rate(ours, batch=32, more=100), at_least=7500)
    add(report, "Llama 3 8B, context 16,000: tokens a second", rate(ours, 16000, more=100), at_least=365)
    add(report, "Llama 3 8B, a custom callback: tokens a second", rate(ours, more=60, stopping_criteria=[Watcher()]))
    add(
        report,
        "Llama 3 8B, first token at a new length: ms",
        first_token_ms(ours, 1),
        first_token_ms(stock, 2),
        at_most=32,
    )
    prompt, short, longer = (statistics.median(call(ours, 16, tokens) for _ in range(5)) for tokens in (1, 5, 45))
    add(report, "Llama 3 8B, recording in each call: ms", 1e3 * (short - prompt - (longer - short) / 10), at_most=20)
    ours = quantized(type(stock), LLAMA, stock.state_dict(), head=lt.PerChannelInt8())
    add(report, "Llama 3 8B, INT8 head: tokens a second", rate(ours), at_least=550)


def rates(config):
    """Returns our rate and stock BF16's."""
    stock = dense_model(config)
    stock_rate = rate(stock, more=8)
    return rate(quantized(type(stock), config, stock.state_dict())), stock_rate


def small(report):
    add(report, "Qwen3-1.7B: tokens a second", *rates(SMALL), at_least=1100)


def hybrid(report):
    ours, stock = rates(HYBRID)
    add(report, "Qwen3.5, 16 layers: tokens a second", ours, stock)
    report.target("Qwen3.5, 16 layers, over BF16", ours / stock, at_least=6)


def deepened(model, copy_layer, depth=MIXTURE.num_hidden_layers):
    """Repeats a model's layers until it has `depth` of them."""
    few = list(model.model.layers)
    model.model.layers = torch.nn.ModuleList(copy_layer(few[index % len(few)]) for index in range(depth))
    model.config.num_hidden_layers = depth
    for index, layer in enumerate(model.model.layers):
        layer.self_attn.layer_idx = index
    return model.eval()


def mixture(report):
    """Quantizing all layers takes long, so four are copied. The stock model's copies share their weights, to fit."""
    config = type(MIXTURE)(**MIXTURE.to_dict() | {"num_hidden_layers": 4})
    stock = dense_model(config)
    ours = quantized(type(stock), config, stock.state_dict())
    deepened(ours, lambda layer: copy.deepcopy(layer, {id(ours.config): ours.config}))
    deepened(
        stock, lambda layer: copy.deepcopy(layer, {id(each): each for each in (stock.config, *layer.parameters())})
    )
    add(report, "Qwen3-30B-A3B: tokens a second", rate(ours), rate(stock, more=8), at_least=640)


def run():
    report = Report(f"Plain generate on these models' shapes, after a prompt of {PROMPT} tokens")
    for measure in (llama, mixture, small, hybrid):
        measure(report)
        gc.collect()
        torch.cuda.empty_cache()
    return report
