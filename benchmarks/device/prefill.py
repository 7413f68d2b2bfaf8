"""Quantized layers from 64 to 4096 rows against Humming and torch BF16, through `Linear`."""

import itertools
from statistics import geometric_mean

import torch
import torch.nn.functional as F

import pycublaslt as lt

from .. import humming_peer
from ..measure import LAYER_SHAPES, check, cold_copies, cold_quantized, device_times, normal
from ..report import Report

ROW_COUNTS = (64, 256, 1024, 4096)
INT4, FP8 = lt.PerGroupInt4(128), lt.PerChannelFp8()
# Each with its policy, its precision, and Humming's counterpart.
MODES = {
    "W4A16": (INT4, None, "W4A16"),
    "W8A16": (FP8, None, "W8A16"),
    "W4A8": (INT4, "fp8", "W4A8"),
    "W4A8, fast": (INT4, lt.AMPConfig("fp8", fast_accumulation=True), "W4A8"),
    "W8A8": (FP8, "fp8", None),
}
GOALS = {
    ("W4A16", "Humming"): {64: 1.43, 256: 1.22},
    ("W4A16", "torch BF16"): {1024: 1.04, 4096: 1.0},
    ("W8A16", "Humming"): {64: 1.15, 256: 1.15, 1024: 1.05, 4096: 1.05},
    ("W8A8", "torch BF16"): {1024: 1.35, 4096: 1.4},
    ("W4A8", "Humming"): {1024: 1.0, 4096: 1.0},
    ("W4A8, fast", "Humming"): {1024: 1.2, 4096: 1.2},
}


def measure(dense, weights, peers, x):
    """A row of the table for each mode."""
    expected = F.linear(x, dense[0])
    out, bias, residual = torch.empty_like(expected), normal(len(dense[0])), torch.randn_like(expected)
    contestants = {"torch BF16": (lambda weight: F.linear(x, weight), dense)}
    for (name, layers), pdl in itertools.product(peers.items(), (False, True)):
        contestants[name, pdl] = humming_peer.caller(layers, x, pdl), layers
        check(contestants[name, pdl][0](layers[0]), expected, 0.2)  # 4 bits lose about 0.11
    exact = {policy: x @ copies[0].dequantize().to(x.dtype).T for policy, copies in weights.items()}
    for name, (policy, precision, _) in MODES.items():
        for who, tune in (("tuned", "measure"), ("rule", "heuristic")):
            layers = [lt.Linear(weight, precision=precision, tune=tune) for weight in weights[policy]]
            check(layers[0](x), exact[policy], 0.05 if precision else 0.01)
            contestants[name, who] = lambda layer: layer(x, out=out), layers
    fused = [lt.Linear(weight, bias, activation="silu", tune="heuristic") for weight in weights[INT4]]
    check(fused[0](x, residual=residual), F.silu(exact[INT4] + bias) + residual)
    contestants["epilogue"] = lambda layer: layer(x, residual=residual, out=out), fused
    times = device_times(contestants, len(x))
    return [
        {
            "": name,
            "M": len(x),
            "N, K": tuple(dense[0].shape),
            "tuned": times[name, "tuned"],
            "rule": times[name, "rule"],
        }
        | ({"Humming": min(times[peer, False], times[peer, True])} if peer else {})
        | {"torch BF16": times["torch BF16"]}
        | ({"rule, with epilogue": times["epilogue"]} if name == "W4A16" else {})
        for name, (_, _, peer) in MODES.items()
    ]


def compiled_peers(dense):
    peers = {
        shape: {name: humming_peer.cold_layers(name, dense[shape]) for name in humming_peer.CONFIGS} for shape in dense
    }
    inputs = {(m, k): normal(m, k) for m in ROW_COUNTS for _, k in dense}
    torch.cuda.synchronize()
    humming_peer.compile_all(
        [(layers, inputs[m, k]) for n, k in dense for layers in peers[n, k].values() for m in ROW_COUNTS]
    )
    torch.cuda.synchronize()
    return peers


def run():
    report = Report("Quantized layers at many rows, device microseconds")
    dense = {shape: normal(*shape, scale=0.02) for shape in LAYER_SHAPES}
    for shape, peers in compiled_peers(dense).items():
        weights = {policy: cold_quantized(dense[shape], policy) for policy in (INT4, FP8)}
        for m in ROW_COUNTS:
            report.rows += measure(cold_copies(dense[shape]), weights, peers, normal(m, shape[1]))
    report.rows.sort(key=lambda row: (list(MODES).index(row[""]), row["M"]))
    for (name, peer), goals in GOALS.items():
        for m, goal in goals.items():
            ratio = geometric_mean(row[peer] / row["tuned"] for row in report.rows if (row[""], row["M"]) == (name, m))
            report.target(f"{name}, M = {m}: over {peer}", ratio, at_least=goal)
    return report
