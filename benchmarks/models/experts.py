"""A whole block of experts, sorting and summing included, untuned, against torch's and Humming's."""

import os
from concurrent.futures import ThreadPoolExecutor
from statistics import geometric_mean

import torch

import pycublaslt as lt

from ..measure import check, device_times, normal
from ..report import Report
from .experts_peers import humming_blocks, humming_layer, torch_block

# E, k, H, I, and the 4-bit code.
MODELS = {
    "Qwen3-30B-A3B": (128, 8, 2048, 768, "INT4"),
    "Mixtral 8x7B": (8, 2, 4096, 14336, "INT4"),
    "gpt-oss-20b": (32, 4, 2880, 2880, "MXFP4"),
    "An eighth of DeepSeek-V3": (256, 8, 7168, 256, "INT4"),
}
POLICIES = {"FP8": lt.PerChannelFp8(), "INT4": lt.PerGroupInt4(128), "MXFP4": lt.PerGroupFp4(32)}
IN_FP8 = {"W8A8": "W8", "W4A8": "W4"}  # with `precision="fp8"`, which matters only for the most tokens
PEERS = {"BF16": "torch", "W8": "Humming W8", "W4": "Humming W4"}
ERRORS = {"BF16": 0.02, "W8": 0.1, "W4": 0.35}  # relative to torch's block, so they include the quantizing
ERRORS |= {name: ERRORS[wide] for name, wide in IN_FP8.items()}
TOKENS = (1, 16, 256, 4096)
GOALS = {"BF16": (1.45, 1.2, 1.1, 1.03), "W8": (1.18, 1.02, 1.08, 1.15), "W4": (1.38, 1.1, 1.15, 1.18)}


def inputs(count, top_k, width, tokens, routing):
    """x, ids and weights for each call. Single tokens take the experts in turn, so that L2 is cold.

    With skewed routing, an expert is drawn in proportion to one over its rank, and each call ranks them anew.
    """
    calls = 32 if tokens == 1 else 8 if tokens <= 256 else 4
    if tokens == 1:
        ids = (torch.arange(calls * top_k, device="cuda") % count).view(calls, 1, top_k)
    else:
        ranks = torch.rand((calls, 1, count), device="cuda").argsort() + 1
        draws = torch.empty((calls, tokens, count), device="cuda").exponential_()
        ids = (draws * ranks if routing == "skewed" else draws).topk(top_k, largest=False).indices
    return list(zip(normal(calls, tokens, width), ids.int(), normal(calls, tokens, top_k).float().softmax(dim=2)))


def measure(blocks, each_call):
    """`blocks` has a list of them for each column, of which the fastest counts."""
    calls = {(column, index): block for column, each in blocks.items() for index, block in enumerate(each)}
    expected = blocks["torch"][0](*each_call[0])
    blocks[PEERS["W4"]][0](*each_call[0])  # loads Humming's launcher, once, before the threads
    torch.cuda.synchronize()  # they have another stream
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # Humming compiles at its first call
        results = dict(zip(calls, pool.map(lambda block: block(*each_call[0]), calls.values())))
    torch.cuda.synchronize()
    for (column, _), result in results.items():
        check(result, expected, ERRORS.get(column.removeprefix("Humming "), 0.02))
    # Any count above 256 makes the graph no longer than the list.
    times = device_times({key: (lambda given, f=block: f(*given), each_call) for key, block in calls.items()}, 257)
    return {column: min(time for key, time in times.items() if key[0] == column) for column in blocks}


def model_rows(count, top_k, width, inner, four_bits):
    dense = normal(count, 2 * inner, width, scale=width**-0.5), normal(count, width, inner, scale=inner**-0.5)
    stacks, codes = (*dense[0].chunk(2, dim=1), dense[1]), {"W8": "FP8", "W4": four_bits}
    weights = {name: [lt.quantize(w, POLICIES[code]) for w in stacks] for name, code in codes.items()}
    ours = {name: lt.Experts(*each) for name, each in (weights | {"BF16": stacks}).items()}
    ours |= {name: lt.Experts(*weights[wide], precision="fp8") for name, wide in IN_FP8.items()}
    lt.warm_up([layer._choosing(top_k) for layer in ours.values()], dtype="bf16", rows=TOKENS)
    humming = {PEERS[name]: [humming_layer(stack, code) for stack in dense] for name, code in codes.items()}
    for routing, tokens in [*(("even", each) for each in TOKENS), *(("skewed", each) for each in TOKENS[1:])]:
        blocks = {name: [layer] for name, layer in ours.items()} | {"torch": [torch_block(dense)]}
        blocks |= {name: list(humming_blocks(layers, count, tokens, top_k)) for name, layers in humming.items()}
        yield {"routing": routing, "tokens": tokens, **measure(blocks, inputs(count, top_k, width, tokens, routing))}


def run():
    report = Report("A block of experts, device microseconds")
    for model, sizes in MODELS.items():
        report.rows += [{"model": model, **row} for row in model_rows(*sizes)]
    even = [row for row in report.rows if row["routing"] == "even"]
    for name, peer in PEERS.items():
        for tokens, goal in zip(TOKENS, GOALS[name]):
            ratios = (row[peer] / row[name] for row in even if row["tokens"] == tokens)
            report.target(f"{tokens} tokens: {name} over {peer}", geometric_mean(ratios), at_least=goal)
    worst = max(row["W4"] / row[PEERS["W4"]] for row in report.rows)
    report.target("W4's worst time, as a multiple of Humming's", worst, at_most=1.02)
    worst = max(row["W8"] / row[PEERS["W8"]] for row in even)
    report.target("W8's worst time with uniform routing, as a multiple of Humming's", worst, at_most=1.03)
    for name, wide in IN_FP8.items():
        ratios = (row[wide] / row[name] for row in even if row["tokens"] == TOKENS[-1])
        report.target(f"{TOKENS[-1]} tokens: {name} over {wide}", geometric_mean(ratios), at_least=1.2)
    return report
