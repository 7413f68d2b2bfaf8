"""W4A16 at 256 rows against Humming, on the layers of six other models, from 1B to 32B."""

from statistics import geometric_mean

import torch
import torch.nn.functional as F

import pycublaslt as lt

from .. import humming_peer
from ..measure import check, cold_quantized, device_times, normal
from ..report import Report

ROWS, GOAL = 256, 1.22
# The widths of the hidden state, of all query heads, of all key heads, and of the MLP.
MODELS = {
    "Llama 3.2 1B": (2048, 2048, 512, 8192),
    "Llama 3.2 3B": (3072, 3072, 1024, 8192),
    "Qwen2.5 7B": (3584, 3584, 512, 18944),
    "Gemma 2 9B": (3584, 4096, 2048, 14336),
    "Qwen3 14B": (5120, 5120, 1024, 17408),
    "Qwen3 32B": (5120, 8192, 1024, 25600),
}


def layer_shapes(hidden, queries, keys, inner):
    """N and K of qkv, output, gate and up, and down."""
    return [(queries + 2 * keys, hidden), (hidden, queries), (2 * inner, hidden), (hidden, inner)]


def measure(dense, peers, x):
    weights, expected = cold_quantized(dense, lt.PerGroupInt4(128)), F.linear(x, dense)
    out, exact = torch.empty_like(expected), x @ weights[0].dequantize().to(x.dtype).T
    contestants = {
        name: (lambda layer: layer(x, out=out), [lt.Linear(weight, tune=tune) for weight in weights])
        for name, tune in (("tuned", "measure"), ("rule", "heuristic"))
    }
    contestants |= {name: (humming_peer.caller(peers, x, "PDL" in name), peers) for name in ("Humming", "Humming PDL")}
    for name, (call, items) in contestants.items():
        check(call(items[0]), *((expected, 0.2) if "Humming" in name else (exact,)))  # 4 bits lose about 0.11
    times = device_times(contestants, ROWS)
    times["Humming"] = min(times["Humming"], times.pop("Humming PDL"))
    return times


def run():
    report = Report(f"W4A16 at {ROWS} rows on other models' layers, device microseconds")
    layers = [(model, shape) for model, widths in MODELS.items() for shape in layer_shapes(*widths)]
    dense = [normal(*shape, scale=0.02) for _, shape in layers]
    cases = [(humming_peer.cold_layers("W4A16", weight), normal(ROWS, weight.shape[1])) for weight in dense]
    torch.cuda.synchronize()
    humming_peer.compile_all(cases)
    torch.cuda.synchronize()
    for (model, shape), weight, case in zip(layers, dense, cases):
        report.rows.append({"": model, "N, K": shape, **measure(weight, *case)})
    report.target("over Humming", geometric_mean(row["Humming"] / row["tuned"] for row in report.rows), at_least=GOAL)
    report.target("rule over tuned", geometric_mean(row["rule"] / row["tuned"] for row in report.rows), at_most=1.05)
    return report
