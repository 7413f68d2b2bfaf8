"""What a new process meets with Llama 3 8B's four layer shapes: the warm-up, and each row count's first call."""

import gc
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time

import torch
from torch import nn

import pycublaslt as lt
import pycublaslt.torch as ltt

from ..measure import LAYER_SHAPES, check, normal
from ..report import Report
from .memory import used_mib

MAX_ROWS, MANY_COUNTS = 4096, 20_000


def layers(shapes):
    return nn.ModuleList(nn.Linear(k, n, bias=False, device="cuda", dtype=torch.bfloat16) for n, k in shapes)


def first_calls(model, counts):
    """The host's microseconds for each layer at each count, in a random order."""
    inputs, times = [normal(max(counts), layer.in_features) for layer in model], []
    for layer, x in zip(model, inputs):  # so that torch's allocator has the memory
        torch.empty(len(x), layer.out_features, device="cuda", dtype=x.dtype)
    for rows in random.Random(0).sample(counts, len(counts)):
        for layer, x in zip(model, inputs):
            part, start = x[:rows], time.perf_counter()
            layer(part)
            times.append((time.perf_counter() - start) * 1e6)
        torch.cuda.synchronize()
    return times


@torch.no_grad()
def in_a_new_process(with_calls):
    model = layers(LAYER_SHAPES[:4])
    torch.cuda.synchronize()
    start = time.perf_counter()
    ltt.warm_up(ltt.convert(model, lt.PerGroupInt4()), max_rows=MAX_ROWS)
    results = {"seconds": time.perf_counter() - start, "kernels": len(list(lt.cache_dir().glob("kernels/*")))}
    if with_calls:
        gc.collect()  # or the first full collection after the imports falls on one of the calls
        results["quantized"] = first_calls(model, range(1, MAX_ROWS + 1, 2))
        gc.disable()
        results["without the collector"] = first_calls(model, range(2, MAX_ROWS + 1, 2))
        results["kernels after"] = len(list(lt.cache_dir().glob("kernels/*")))
        x = normal(777, model[0].in_features)
        check(model[0](x), x.float() @ model[0].weight.dequantize().T)
    print(json.dumps(results))


def warming(report):
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"PYCUBLASLT_CACHE_DIR": folder, "CUDA_CACHE_DISABLE": "1"}  # NVRTC's own too
        cold, warm = (
            json.loads(subprocess.check_output([sys.executable, "-m", __name__, *options], env=environment))
            for options in ([], ["calls"])
        )
    report.rows.append({"cores": len(os.sched_getaffinity(0)), "kernels": cold["kernels"]})
    report.target("converting and warming with an empty cache, s", cold["seconds"], at_most=15)
    report.target("the same with the cache filled, s", warm["seconds"], at_most=2)
    report.target("kernels compiled afterwards", warm["kernels after"] - cold["kernels"], at_most=0)
    report.target("a count's first call, INT4: median, us", statistics.median(warm["quantized"]), at_most=100)
    report.target("the slowest of them, us", max(warm["quantized"]), at_most=1000)
    for name in ("quantized", "without the collector"):
        report.rows.append({"calls": f"{len(warm[name])}, {name}", "slowest": [*map(round, sorted(warm[name])[-5:])]})


def dense(report):
    model, counts = layers(LAYER_SHAPES[:4]), range(1, MAX_ROWS + 1, 14)
    # Other counts, since both ask one library, which remembers.
    theirs = statistics.median(first_calls(model, range(8, MAX_ROWS + 1, 14)))
    ours = statistics.median(first_calls(ltt.warm_up(ltt.convert(model), max_rows=MAX_ROWS), counts))
    report.rows.append({"a count's first call of nn.Linear: median, us": theirs})
    report.target("a count's first call, dense: median, us", ours, at_most=500)


def many_counts(report):
    model = ltt.warm_up(ltt.convert(layers([(256, 256), (512, 256)]), lt.PerGroupInt4()), max_rows=MANY_COUNTS)
    times, memory = [], []
    for quarter in range(4):
        times.append(statistics.mean(first_calls(model, range(quarter + 1, MANY_COUNTS + 1, 4))))
        memory.append(used_mib()[1])
        report.rows.append({"counts seen": (quarter + 1) * MANY_COUNTS // 4, "us": times[-1], "host MiB": memory[-1]})
    report.target("20,000 counts: the last quarter's time over the first's", times[-1] / times[0], at_most=1.1)
    report.target("20,000 counts: host memory's growth after the first quarter, MiB", memory[-1] - memory[0], at_most=2)


@torch.no_grad()
def run():
    report = Report("Warming, and new row counts")
    for part in (warming, dense, many_counts):
        part(report)
    return report


if __name__ == "__main__":
    in_a_new_process(with_calls=sys.argv[1:] == ["calls"])
