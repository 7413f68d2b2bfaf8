"""FP8 products on the layer shapes, against torch."""

from statistics import geometric_mean

import torch
import torch.nn.functional as F

import pycublaslt as lt

from ..measure import LAYER_SHAPES, check, cold_copies, device_times, normal
from ..report import Report


def measure(m, n, k):
    x, weight = normal(m, k), normal(n, k)
    (a, a_rows), (w, w_rows), expected = lt.quantize_rows(x), lt.quantize_rows(weight), F.linear(x, weight)
    codes, contestants, one = [copy.T for copy in cold_copies(w)], {}, torch.ones((), device="cuda")
    out = normal(m, n)  # under capture, torch too writes each result over the last
    for kind, a_scale, b_scale in (("one", one, one), ("rows", a_rows, w_rows.T)):
        scales = {"a_scale": a_scale, "b_scale": b_scale}
        plan = lt.plan_matmul(a, w.T, **scales, tune="measure")
        ours = contestants[f"{kind}: ours"] = (
            lambda b, plan=plan, scales=scales: plan.execute(a, b, **scales, out=out),
            codes,
        )
        theirs = lambda b, scales=scales: torch._scaled_mm(a, b, *scales.values(), out_dtype=torch.bfloat16)  # noqa: E731
        contestants[f"{kind}: torch"] = theirs, codes
        check(ours[0](w.T), theirs(w.T))
    if m == 4096:
        weights = cold_copies(weight)
        layers = [lt.Linear(copy, precision="fp8", tune="measure") for copy in weights]
        check(layers[0](x), expected, limit=0.05)
        contestants["Linear"] = lambda layer: layer(x, out=out), layers
        contestants["torch BF16"] = lambda copy: F.linear(x, copy), weights
    return {"M, N, K": (m, n, k), **device_times(contestants, m)}


def run():
    report = Report("FP8 with one scale and with row scales, device microseconds")
    for m in (1024, 4096):
        rows = [measure(m, n, k) for n, k in LAYER_SHAPES]
        report.rows += rows
        for kind in ("one", "rows"):
            ratio = geometric_mean(row[f"{kind}: torch"] / row[f"{kind}: ours"] for row in rows)
            report.target(f"over _scaled_mm, M = {m}, {kind}", ratio, at_least=1)
    ratio = geometric_mean(row["torch BF16"] / row["Linear"] for row in rows)
    report.target('precision="fp8" over torch BF16, M = 4096', ratio, at_least=1.2)
    return report
