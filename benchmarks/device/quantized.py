"""Quantized layers at 1 and 16 rows against Humming, through `Linear`."""

import itertools
from statistics import geometric_mean

import cupy
import torch
import torch.nn.functional as F

import pycublaslt as lt

from .. import humming_peer
from ..measure import LAYER_SHAPES, check, cold_copies, cold_quantized, device_times, normal
from ..report import Report

POLICIES = {"W4A16": lt.PerGroupInt4(128), "W8A16": lt.PerChannelFp8()}
GOALS = {("W4A16", 1): (1.5, 1.3), ("W4A16", 16): (1.3, 1.2), ("W8A16", 1): (1.37, None), ("W8A16", 16): (1.22, None)}
# Stands for the norm or activation between two layers: it writes the next call's x.
COPY = """extern "C" __global__ void copy(const uint4* from, uint4* to, int count) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) to[i] = from[i];
}"""


def after_a_copy(call, x):
    kernel, source, count = cupy.RawKernel(COPY, "copy"), x.clone(), x.numel() // 8
    arguments = cupy.uint64(source.data_ptr()), cupy.uint64(x.data_ptr()), cupy.int32(count)
    return lambda item, keep=source: (kernel((-(-count // 256),), (256,), arguments), call(item))


def measure(name, dense, peers, x):
    weights, expected = cold_quantized(dense, POLICIES[name]), F.linear(x, dense)
    out, bias, residual = torch.empty_like(expected), normal(len(dense)), torch.randn_like(expected)

    def layers(*arguments, **options):
        return [lt.Linear(weight, *arguments, **options) for weight in weights]

    contestants = {
        "tuned": (lambda layer: layer(x, out=out), layers(tune="measure")),
        "rule": (lambda layer: layer(x, out=out), layers(tune="heuristic")),
        "Humming": (humming_peer.caller(peers, x, False), peers),
        "Humming PDL": (humming_peer.caller(peers, x, True), peers),
    }
    exact = x.double() @ weights[0].dequantize().double().T
    for who, (call, items) in contestants.items():
        check(call(items[0]), *((expected, 0.2) if "Humming" in who else (exact,)))  # 4 bits lose about 0.11
    for who in ("tuned", "Humming", "Humming PDL"):
        contestants[f"{who} + copy"] = after_a_copy(contestants[who][0], x), contestants[who][1]
    choice = contestants["tuned"][1][0].plan(len(x)).choice | {"fused": ["bias", "activation", "residual"]}
    fused = layers(bias, activation="silu", tune=choice)
    check(fused[0](x, residual=residual), F.silu(exact + bias) + residual)
    contestants["epilogue"] = lambda layer: layer(x, residual=residual, out=out), fused
    contestants["torch BF16"] = lambda weight: F.linear(x, weight), cold_copies(dense)
    times = device_times(contestants, len(x))
    for suffix in ("", " + copy"):
        times[f"Humming{suffix}"] = min(times[f"Humming{suffix}"], times.pop(f"Humming PDL{suffix}"))
    return {"": name, "M, N, K": (len(x), *dense.shape), **times}


def run():
    report = Report("Quantized layers, device microseconds")
    dense = {shape: normal(*shape, scale=0.02) for shape in LAYER_SHAPES}
    peers = {(name, shape): humming_peer.cold_layers(name, dense[shape]) for name in POLICIES for shape in dense}
    inputs = {(m, shape): normal(m, shape[1]) for m in (1, 16) for shape in dense}
    torch.cuda.synchronize()
    humming_peer.compile_all(
        [(peers[name, shape], x) for name, ((_, shape), x) in itertools.product(POLICIES, inputs.items())]
    )
    torch.cuda.synchronize()
    for (name, m), (goal, goal_after_copy) in GOALS.items():
        rows = [measure(name, dense[shape], peers[name, shape], inputs[m, shape]) for shape in dense]
        report.rows += rows

        def ratio(top, bottom, rows=rows):
            return geometric_mean(row[top] / row[bottom] for row in rows)

        title = f"{name}, M = {m}"
        report.target(f"{title}: over Humming", ratio("Humming", "tuned"), at_least=goal)
        if goal_after_copy:
            report.target(
                f"{title}: least over Humming", min(row["Humming"] / row["tuned"] for row in rows), at_least=1
            )
            report.target(f"{title}: after a kernel", ratio("Humming + copy", "tuned + copy"), at_least=goal_after_copy)
        report.target(f"{title}: epilogue over bare", ratio("epilogue", "tuned"), at_most=1.05)
        report.target(f"{title}: rule over tuned", ratio("rule", "tuned"), at_most=1.05)
    return report
