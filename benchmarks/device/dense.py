"""Device time of BF16 `x @ w.T`, against torch."""

from statistics import geometric_mean

import torch

import pycublaslt as lt

from ..measure import check, cold_copies, device_times, normal
from ..report import Report

SHAPES = [
    *((1, 4096, 4096), (16, 4096, 4096), (16, 4096, 14336), (64, 6144, 4096), (128, 4096, 14336), (200, 4096, 4096)),
    *((512, 4096, 14336), (1024, 1024, 1024), (8192, 3072, 768), (8192, 768, 3072), (768, 768, 16384)),
    (4096, 4096, 4096),
]
GPT2_HEAD = (4096, 50257, 768)
UNALIGNED = [GPT2_HEAD, (1000, 1001, 1003)]


def measure(m, n, k):
    x, weight, out = normal(m, k), normal(n, k), normal(m, n)
    weights, expected = [copy.T for copy in cold_copies(weight)], x.double() @ weight.double().T
    calls = {"torch": lambda w: torch.mm(x, w, out=out)}
    for tune in ("heuristic", "measure", "exhaustive"):
        plan = lt.plan_matmul(x, weights[0], tune=tune)
        calls[tune] = lambda w, plan=plan: plan.execute(x, w, out=out)
    for call in calls.values():
        out.fill_(torch.nan)
        check(call(weights[0]), expected)
    times = device_times({name: (call, weights) for name, call in calls.items()}, m)
    return {"M, N, K": (m, n, k), **times, "speed-up": times["torch"] / times["exhaustive"]}


def run():
    report = Report("Dense BF16, device microseconds")
    rows = {shape: measure(*shape) for shape in SHAPES + UNALIGNED}
    report.rows += rows.values()
    for tune in ("measure", "exhaustive"):
        ratios = [rows[shape]["torch"] / rows[shape][tune] for shape in SHAPES]
        report.target(
            f"12 shapes over torch, {tune}", geometric_mean(ratios), at_least=1.09 if tune == "exhaustive" else 1.04
        )
        report.target(f"slowest shape's time over torch's, {tune}", 1 / min(ratios), at_most=1.05)
    report.target("GPT-2's head over torch", rows[GPT2_HEAD]["speed-up"], at_least=3)
    return report
