"""Untuned INT4 layers and experts without wgmma, against Humming and torch BF16.

A Hopper GPU runs both libraries' code for sm_80, without dependent launch. torch still uses wgmma there.
"""

from statistics import geometric_mean

import torch
import torch.nn.functional as F

import pycublaslt as lt
from tests.support.emulation import emulate

from .. import humming_peer
from ..measure import LAYER_SHAPES, check, cold_copies, cold_quantized, device_times, normal
from ..report import Report

INT4, SHAPES = lt.PerGroupInt4(128), LAYER_SHAPES[:4]
GOALS = {16: 1.0, 32: 1.0, 64: 1.1, 128: 1.08, 256: 1.05, 1024: 1.05, 4096: 1.05}  # over Humming
FORCED_FROM = 1024  # rows. There the heuristic may take cuBLASLt, which a Hopper GPU runs on wgmma
MIXTURES, TOKENS = [(128, 8, 2048, 768), (8, 2, 4096, 14336)], 4096  # experts, of those for each token, and two widths


def layer_row(dense, weights, peers, x):
    expected, tune = F.linear(x, dense[0]), "heuristic"
    if len(x) >= FORCED_FROM:
        tune = next(each for each in lt.Linear(weights[0]).plan(len(x)).candidates() if each["route"] == "mma prefill")
    layers, peer, out = (
        [lt.Linear(each, tune=tune) for each in weights],
        humming_peer.caller(peers, x, False),
        expected.clone(),
    )
    check(layers[0](x), x @ weights[0].dequantize().to(x.dtype).T)
    check(peer(peers[0]), expected, 0.2)  # 4 bits lose about 0.11
    contestants = {"pycublaslt": (lambda layer: layer(x, out=out), layers), "Humming": (peer, peers)}
    times = device_times(contestants | {"torch BF16": (lambda weight: F.linear(x, weight), dense)}, len(x))
    return {"M": len(x), "N, K": tuple(dense[0].shape), "backend": layers[0].plan(len(x)).route, **times}


def experts_row(count, top_k, hidden, inner):
    """torch's time is for its two grouped GEMMs and the gate, without the sorting and the sum that ours includes."""
    both, down = normal(count, 2 * inner, hidden, scale=0.02), normal(count, hidden, inner, scale=0.02)
    stacks = (lt.quantize(each.contiguous(), INT4) for each in (*both.chunk(2, 1), down))
    layer, x = lt.Experts(*stacks, activation="silu", tune="heuristic"), normal(TOKENS, hidden)
    shares, ids = torch.rand(TOKENS, count, device="cuda").topk(top_k)
    order, offsets = ids.flatten().argsort(), torch.bincount(ids.flatten(), minlength=count).cumsum(0).int()
    rows = x[order // top_k]

    def with_torch(_):
        gate, up = torch._grouped_mm(rows, both.mT, offsets).chunk(2, -1)
        return torch._grouped_mm(F.silu(gate) * up, down.mT, offsets)

    expected = (with_torch(None)[order.argsort()].view(TOKENS, top_k, -1) * shares[..., None]).sum(1)
    check(layer(x, ids, shares), expected, 0.3)  # three weights of 4 bits lose about 0.19
    times = device_times(
        {"pycublaslt": (lambda _: layer(x, ids, shares), [None]), "torch BF16": (with_torch, [None])}, TOKENS
    )
    return {"M": TOKENS, "N, K": f"{count} experts", **times}


def run():
    if torch.cuda.get_device_capability() == (9, 0):
        emulate(80)
        humming_peer.act_as_on_an_a100()
    report = Report("Without wgmma, untuned, device microseconds")
    dense = {shape: normal(*shape, scale=0.02) for shape in SHAPES}
    peers = {shape: humming_peer.cold_layers("W4A16", dense[shape]) for shape in SHAPES}
    cases = [(peers[n, k], normal(m, k)) for n, k in SHAPES for m in GOALS]
    torch.cuda.synchronize()
    humming_peer.compile_all(cases, pdls=[False])
    torch.cuda.synchronize()
    for shape in SHAPES:
        copies = cold_copies(dense[shape]), cold_quantized(dense[shape], INT4), peers[shape]
        report.rows += [layer_row(*copies, normal(m, shape[1])) for m in GOALS]
    report.rows.sort(key=lambda row: row["M"])
    for m, goal in GOALS.items():
        ratio = geometric_mean(row["Humming"] / row["pycublaslt"] for row in report.rows if row["M"] == m)
        report.target(f"M = {m}: over Humming", ratio, at_least=goal)
    report.rows += (mixtures := [experts_row(*sizes) for sizes in MIXTURES])
    ratio = geometric_mean(row["torch BF16"] / row["pycublaslt"] for row in mixtures)
    report.target(f"Experts at {TOKENS} tokens: over torch BF16", ratio, at_least=0.72)
    return report
