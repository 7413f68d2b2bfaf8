"""Memory over many calls and shapes, as the driver and the operating system count it."""

import gc
import os
from pathlib import Path

import torch

import pycublaslt as lt

from ..measure import normal
from ..report import Report

MIB = 1 << 20


def used_mib():
    torch.cuda.synchronize()
    gc.collect()
    free, total = torch.cuda.mem_get_info()
    resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
    return (total - free) / MIB, resident_pages * os.sysconf("SC_PAGE_SIZE") / MIB


def run():
    lt.release_scratch()
    x, weight, block = normal(200, 8192), normal(1024, 8192), normal(200 * 1024)
    sizes = [(m, n) for m in range(1, 201, 4) for n in range(64, 1024, 48)]
    calls = [(x[:m], weight[:n].T, block[: m * n].view(m, n)) for m, n in sizes]
    assert len(calls) == 1000
    layer, few = lt.Linear(lt.quantize(weight[:256, :256], lt.PerGroupInt4()), activation="silu"), x[:3, :256]
    steps = [layer.bind(x[:m, :256]) for m in (1, 16, 40)]
    report = Report("Memory, MiB")
    for round_number in range(1, 202):
        for a, b, out in calls:  # five calls each: a one-shot product, a layer that allocates, and three bound ones
            lt.matmul(a, b, out=out)
            layer(few)
            for step in steps:
                step()
        if round_number in (1, 201):
            gpu, host = used_mib()
            scratch = lt.scratch_usage().eager_bytes / MIB
            report.rows.append({"calls": round_number * 5000, "GPU": gpu, "host": host, "scratch": scratch})
    first, last = report.rows
    report.target("scratch for 1,000 shapes", last["scratch"], at_most=32)
    report.target("GPU growth over a million calls", last["GPU"] - first["GPU"], at_most=0)
    report.target("host growth over a million calls", last["host"] - first["host"], at_most=1)

    a, b, out = max(calls[::10], key=lambda call: lt.plan_matmul(*call[:2]).scratch_bytes)
    plan, graph, before = lt.plan_matmul(a, b), torch.cuda.CUDAGraph(), lt.scratch_usage().captured_bytes
    with torch.cuda.graph(graph):
        for _ in range(200):
            plan.execute(a, b, out=out)
    held = (lt.scratch_usage().captured_bytes - before) / MIB
    report.target("scratch of a graph of 200 calls", held, at_most=round(plan.scratch_bytes / MIB + 2, 1))
    return report
