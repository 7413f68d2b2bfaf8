"""Llama 3 8B's MLP in INT4, with its norm, gate and residual, against its two bare products."""

import torch
import torch.nn.functional as F

import pycublaslt as lt

from ..measure import check, device_times, normal
from ..report import Report

HIDDEN, INNER, EPS = 4096, 14336, 1e-5
COPIES = 3  # of 91 MB, so that no weight stays in L2
GOALS = {1: 1.06, 16: 1.08, 256: 1.06, 4096: 1.05}


def quantized(n, k):
    return lt.quantize(normal(n, k, scale=0.02), lt.PerGroupInt4(128))


def measure(rows, gain, weights, fused, bare):
    x, hidden = normal(rows, HIDDEN), normal(rows, INNER)
    out, both = torch.empty_like(x), x.new_empty(rows, 2 * INNER)

    def with_torch(layers):
        gate, up = layers[0](F.rms_norm(x, (HIDDEN,), gain, EPS), out=both).chunk(2, -1)
        return layers[1](F.silu(gate) * up, residual=x, out=out)

    contestants = {
        "lt.MLP": (lambda mlp: mlp(x, residual=x, out=out), fused),
        "bare products": (lambda layers: (layers[0](x, out=both), layers[1](hidden, out=out)), bare),
        "with torch's norm and gate": (with_torch, bare),
    }
    gate, up, down = (weight.dequantize().float().T for weight in weights)
    normed = F.rms_norm(x.float(), (HIDDEN,), gain.float(), EPS)
    expected = x + (F.silu(normed @ gate) * (normed @ up)) @ down
    check(contestants["lt.MLP"][0](fused[0]), expected)
    check(with_torch(bare[0]), expected)
    return {"M": rows, **device_times(contestants, rows)}


def run():
    report, gain = Report("Llama 3 8B's MLP in INT4, device microseconds"), 1 + normal(HIDDEN, scale=0.1)
    weights = [(quantized(INNER, HIDDEN), quantized(INNER, HIDDEN), quantized(HIDDEN, INNER)) for _ in range(COPIES)]
    fused, bare = [], []
    for gate, up, down in weights:
        halves = lt.Linear(gate, activation="silu", tune="measure"), lt.Linear(up, tune="measure")
        fused.append(lt.MLP(lt.Gated(*halves, norm=lt.RMSNorm(gain, EPS)), lt.Linear(down, tune="measure")))
        bare.append((lt.Linear(lt.QuantizedWeight.concat([gate, up]), tune="measure"), fused[-1].down))
    for rows, goal in GOALS.items():
        report.rows.append(row := measure(rows, gain, weights[0], fused, bare))
        report.target(f"M = {rows}: over the bare products", row["lt.MLP"] / row["bare products"], at_most=goal)
    return report
