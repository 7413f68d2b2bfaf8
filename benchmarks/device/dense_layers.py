"""Dense BF16 layers by the default rule against torch: at few rows, and with batch invariance."""

from statistics import geometric_mean

import torch
import torch.nn.functional as F

import pycublaslt as lt
import pycublaslt.torch as ltt

from ..measure import LAYER_SHAPES, check, cold_copies, device_times, host_times, normal
from ..report import Report

INVARIANT = lt.AMPConfig("default", batch_invariant=True)
FEW_ROWS, INVARIANT_ROWS = (1, 16), (1, 64, 4096)


def measure(rows, weights):
    x = normal(rows, weights[0].shape[1])
    out, contestants = normal(rows, len(weights[0])), {"torch": (lambda weight: F.linear(x, weight), weights)}
    for name, precision in (("ours", None), ("invariant", INVARIANT)):
        layers = [lt.Linear(weight, precision=precision, tune="heuristic") for weight in weights]
        check(layers[0](x), F.linear(x, weights[0]))
        contestants[name] = lambda layer: layer(x, out=out), layers
    return {"M": rows, "N, K": tuple(weights[0].shape), **device_times(contestants, rows)}


def host_time(rows):
    """On the smallest layer, whose kernels do not fall behind the host."""
    x, stock = normal(rows, 4096), torch.nn.Linear(4096, 4096, False, "cuda", torch.bfloat16)
    ours = ltt.Linear.from_weight(stock.weight)
    with torch.no_grad():
        return host_times({"torch": lambda _: stock(x), "ours": lambda _: ours(x)})


def run():
    report = Report("Dense BF16 layers, untuned, microseconds")
    for shape in LAYER_SHAPES:
        weights = cold_copies(normal(*shape, scale=0.02))
        report.rows += [measure(rows, weights) for rows in sorted({*FEW_ROWS, *INVARIANT_ROWS})]

    def mean(rows, upper, lower):
        return geometric_mean(row[upper] / row[lower] for row in report.rows if row["M"] == rows)

    for rows in INVARIANT_ROWS:
        report.target(f"M = {rows}: invariant, time over torch's", mean(rows, "invariant", "torch"), at_most=1.2)
    for rows in FEW_ROWS:
        report.target(f"M = {rows}: over torch", mean(rows, "torch", "ours"), at_least=1.12)
        report.rows.append(times := {"M": f"{rows}, host time", **host_time(rows)})
        report.target(f"M = {rows}: the module's host time over torch's", times["ours"] / times["torch"], at_most=1)
    return report
