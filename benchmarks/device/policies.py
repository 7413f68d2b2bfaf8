"""Each policy's size, and its untuned speed-up over torch BF16 on Llama 3's layers."""

from statistics import geometric_mean

import torch.nn.functional as F

from ..accuracy.text import POLICIES
from ..measure import LAYER_SHAPES, cold_copies, cold_quantized, device_times, normal
from ..report import Report
from .formats import contestant

ROWS = (1, 256)


def run():
    report, times, bits = Report("Each policy's speed-up over torch BF16"), {m: [] for m in ROWS}, {}
    for n, k in LAYER_SHAPES:
        dense = normal(n, k, scale=0.02)
        weights = {title: cold_quantized(dense, policy) for title, policy in POLICIES.items() if policy}
        bits = {title: 8 * copies[0].nbytes / dense.numel() for title, copies in weights.items()}
        for m in ROWS:
            x = normal(m, k)
            contestants = {title: contestant(copies, x, "heuristic") for title, copies in weights.items()}
            contestants["torch"] = lambda weight, x=x: F.linear(x, weight), cold_copies(dense)
            times[m].append(device_times(contestants, m))
    for title in bits:
        speeds = {f"M = {m}": geometric_mean(row["torch"] / row[title] for row in times[m]) for m in ROWS}
        report.rows.append(
            {"weights": title, "bits": f"{bits[title]:.2f}", **{m: f"{s:.2f}" for m, s in speeds.items()}}
        )
    return report
