"""W4A16 from 1 to 8192 rows by the default rule: against the tuned choice, and against its neighbours."""

import itertools
import os
import tempfile
from statistics import geometric_mean
from unittest import mock

import pycublaslt as lt

from ..measure import LAYER_SHAPES, check, cold_quantized, device_times, normal
from ..report import Report

# Each edge, where a route, a kernel or a count of tiles or waves changes, comes with one row more.
EDGES = (1, 2, 8, 16, 32, 64, 128, 256, 512, 1024, 4096)
ROW_COUNTS = sorted({*EDGES, *(rows + 1 for rows in EDGES), 99, 333, 777, 1999, 8192})


def measure(weights, values, m):
    x, out = normal(m, values.shape[1]), values.new_empty(m, len(values))
    with tempfile.TemporaryDirectory() as folder:  # so that this very row count is tuned, not its bucket
        os.symlink(lt.cache_dir() / "kernels", os.path.join(folder, "kernels"))
        with mock.patch.dict(os.environ, PYCUBLASLT_CACHE_DIR=folder):
            plans = {"rule": lt.plan_matmul(x, weights[0], tune="heuristic")}
            plans["tuned"] = lt.plan_matmul(x, weights[0], tune="measure")
    if plans["tuned"].choice == plans["rule"].choice:
        del plans["tuned"]
    for plan in plans.values():
        check(plan.execute(x, weights[0]), x @ values.T)
    times = device_times(
        {name: (lambda w, plan=plan: plan.execute(x, w, out=out), weights) for name, plan in plans.items()}, m
    )
    return {"tuned": times["rule"], "scratch": plans["rule"].scratch_bytes} | times


def run():
    report, by_shape = Report("W4A16 by row count, geometric means of device microseconds"), []
    for shape in LAYER_SHAPES:
        dense = normal(*shape, scale=0.02)
        weights = [weight.T for weight in cold_quantized(dense, lt.PerGroupInt4(128))]
        values = weights[0].T.dequantize().to(dense.dtype)
        by_shape.append({m: measure(weights, values, m) for m in ROW_COUNTS})
    means = {
        m: {who: geometric_mean(each[m][who] for each in by_shape) for who in ("rule", "tuned")} for m in ROW_COUNTS
    }
    report.rows += [{"M": m, **times} for m, times in means.items()]
    for title, tables in (("", [means]), (", on any one shape", by_shape)):
        loss = max(times["rule"] / times["tuned"] for table in tables for times in table.values())
        over_more = max(t[a]["rule"] / t[b]["rule"] for t in tables for a, b in itertools.combinations(ROW_COUNTS, 2))
        over_fewer = max(t[m + 1]["rule"] / t[m]["rule"] for t in tables for m in EDGES)
        report.target(f"worst of rule over tuned{title}", loss, at_most=1.1)
        report.target(f"worst over a larger row count{title}", over_more, at_most=1.15)
        report.target(f"worst over one row fewer{title}", over_fewer, at_most=1.5)
    report.target(
        "most scratch, MiB", max(times["scratch"] for each in by_shape for times in each.values()) / 2**20, at_most=64
    )
    return report
