"""A whole block of experts, sorting and summing included, untuned, against one made of torch's `_grouped_mm`."""

from statistics import geometric_mean

import torch
import torch.nn.functional as F

import pycublaslt as lt

from ..measure import check, device_times, normal
from ..report import Report

# E, k, H and I.
MODELS = {
    "Qwen3-30B-A3B": (128, 8, 2048, 768),
    "Mixtral 8x7B": (8, 2, 4096, 14336),
    "gpt-oss-20b": (32, 4, 2880, 2880),
    "An eighth of DeepSeek-V3": (256, 8, 7168, 256),
}
GOALS = {1: 1.45, 16: 1.2, 256: 1.1, 4096: 1.03}  # by tokens, for BF16 over torch
POLICIES = {"BF16": (lt.NoWeightQuant(), 0.02), "W8": (lt.PerChannelFp8(), 0.1), "W4": (lt.PerGroupInt4(128), 0.3)}


def routings(count, top_k, tokens):
    """One for each call. Single tokens take the experts in turn, so that L2 is cold."""
    if tokens == 1:
        return list((torch.arange(32 * top_k, device="cuda") % count).view(32, 1, top_k))
    return list(torch.rand((4, tokens, count), device="cuda").topk(top_k).indices)


def torch_block(x, ids, weights, gate_up, down):
    experts, order = ids.flatten().sort(stable=True)
    ends = torch.searchsorted(experts, torch.arange(len(down), device="cuda"), right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // ids.shape[1]], gate_up.mT, ends).chunk(2, dim=1)
    rows = torch._grouped_mm(F.silu(gate) * up, down.mT, ends)
    return (rows[order.argsort()].view(*ids.shape, -1) * weights[..., None]).sum(dim=1)


def measure(layers, dense, top_k, tokens):
    x, weights = normal(tokens, dense[0].shape[2]), normal(tokens, top_k).softmax(dim=1)
    each_call, out = routings(len(dense[0]), top_k, tokens), torch.empty_like(x)
    calls = {"torch": lambda ids: torch_block(x, ids, weights, *dense)}
    for name, layer in layers.items():
        calls[name] = lambda ids, layer=layer: layer(x, ids, weights, out=out)
        check(calls[name](each_call[0]), calls["torch"](each_call[0]), POLICIES[name][1])
    # Any count above 256 makes the graph no longer than the list.
    return device_times({name: (call, each_call) for name, call in calls.items()}, 257)


def run():
    report = Report("A block of experts, device microseconds")
    for model, (count, top_k, width, inner) in MODELS.items():
        dense = normal(count, 2 * inner, width, scale=width**-0.5), normal(count, width, inner, scale=inner**-0.5)
        stacks = *dense[0].chunk(2, dim=1), dense[1]
        layers = {name: lt.Experts(*(lt.quantize(w, policy) for w in stacks)) for name, (policy, _) in POLICIES.items()}
        lt.warm_up([layer._choosing(top_k) for layer in layers.values()], dtype="bf16", rows=GOALS)
        report.rows += [{"model": model, "tokens": each, **measure(layers, dense, top_k, each)} for each in GOALS]
    for tokens, goal in GOALS.items():
        ratios = (row["torch"] / row["BF16"] for row in report.rows if row["tokens"] == tokens)
        report.target(f"{tokens} tokens: BF16 over torch", geometric_mean(ratios), at_least=goal)
    return report
