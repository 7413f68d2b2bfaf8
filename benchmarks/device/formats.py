"""The other quantized formats, the default rule on other models, and what a quantized weight costs to make."""

import os
import tempfile
import time
from statistics import geometric_mean

import torch

import pycublaslt as lt
from pycublaslt.runtime import compiler, launch

from ..measure import LAYER_SHAPES, check, cold_quantized, device_times, normal
from ..report import Report

BF16, FP16 = torch.bfloat16, torch.float16
# Each with the format that it should stay within 10% of, if any.
FORMATS = {
    "INT4": (lt.PerGroupInt4(128), BF16, None),
    "zero points": (lt.PerGroupInt4(128, symmetric=False), BF16, "INT4"),
    "FP4": (lt.PerGroupFp4(128), BF16, "INT4"),
    "INT4, FP16": (lt.PerGroupInt4(128), FP16, "INT4"),
    "groups of 64": (lt.PerGroupInt4(64), BF16, None),
    "groups of 32": (lt.PerGroupInt4(32), BF16, None),
    "FP8": (lt.PerChannelFp8(), BF16, None),
    "INT8": (lt.PerChannelInt8(), BF16, "FP8"),
    "FP8, FP16": (lt.PerChannelFp8(), FP16, "FP8"),
}
# N and K of their joined QKV, output, up and down projections.
MODELS = {
    "Mistral NeMo 12B": [(6144, 5120), (5120, 4096), (28672, 5120), (5120, 14336)],
    "Gemma 2 9B": [(8192, 3584), (3584, 4096), (28672, 3584), (3584, 14336)],
    "StarCoder2 7B": [(5632, 4608), (4608, 4608), (18432, 4608), (4608, 18432)],
    "Phi-3 mini": [(9216, 3072), (3072, 3072), (16384, 3072), (3072, 8192)],
}


def contestant(weights, x, tune):
    layers, out = [lt.Linear(weight, tune=tune) for weight in weights], x.new_empty(len(x), weights[0].shape[0])
    check(layers[0](x), x.float() @ weights[0].dequantize().T)
    return lambda layer: layer(x, out=out), layers


def other_formats(report):
    times = {1: [], 16: []}
    for n, k in LAYER_SHAPES:
        dense = normal(n, k, scale=0.02)
        weights = {name: cold_quantized(dense.to(dtype), policy) for name, (policy, dtype, _) in FORMATS.items()}
        for m in times:
            inputs = {name: normal(m, k, dtype=dtype) for name, (_, dtype, _) in FORMATS.items()}
            times[m].append(
                device_times({name: contestant(weights[name], inputs[name], "heuristic") for name in FORMATS}, m)
            )
    for m, rows in times.items():
        means = {name: geometric_mean(row[name] for row in rows) for name in FORMATS}
        report.rows.append({"M": m, **means})
        for name, (_, _, base) in FORMATS.items():
            if base:
                report.target(f"{name} over {base}, M = {m}", means[name] / means[base], at_most=1.1)


def other_models(report):
    for model, shapes in MODELS.items():
        weights = [cold_quantized(normal(n, k, scale=0.02), lt.PerGroupInt4(128)) for n, k in shapes]
        for m in (1, 16):
            pairs = [(copies, normal(m, copies[0].shape[1])) for copies in weights]
            times = [
                device_times({tune: contestant(*pair, tune) for tune in ("heuristic", "measure")}, m) for pair in pairs
            ]
            ratio = geometric_mean(row["heuristic"] / row["measure"] for row in times)
            report.target(f"rule over tuned, {model}, M = {m}", ratio, at_most=1.05)


def costs(report):
    dense, policy = normal(*LAYER_SHAPES[-1], scale=0.02), lt.PerGroupInt4(128)
    for _ in range(2):
        torch.cuda.synchronize()
        start = time.perf_counter()
        weight = lt.quantize(dense, policy)
    report.target("quantizing 8192 x 28672, ms", (time.perf_counter() - start) * 1e3, at_most=50)

    small = [normal(*shape) for shape in LAYER_SHAPES[:4]]
    torch.cuda.synchronize()
    free = torch.cuda.mem_get_info()[0]
    weights = [lt.quantize(matrix, policy) for _ in range(32) for matrix in small]
    torch.cuda.synchronize()
    plain = 32 * sum(matrix.numel() for matrix in small) * (0.5 + 2 / 128)
    report.target(
        "GPU memory of 128 weights over codes and scales", (free - torch.cuda.mem_get_info()[0]) / plain, at_most=1.02
    )
    del weights

    lt.Linear(weight)(normal(16, dense.shape[1]))
    kernel = next(kernel for kernel, _ in reversed(launch._loaded) if kernel.name == "decode")
    kernel = kernel._replace(settings=(*kernel.settings, ("UNSEEN", time.time_ns())))  # NVRTC has a cache too
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PYCUBLASLT_CACHE_DIR"], previous = folder, os.environ["PYCUBLASLT_CACHE_DIR"]
        for name, limit in (("compiling a decode kernel, s", 3), ("then reading it from disk, s", 0.1)):
            start = time.perf_counter()
            compiler.cached_cubin(kernel, compiler.architecture(torch.cuda.get_device_capability()))
            report.target(name, time.perf_counter() - start, at_most=limit)
        os.environ["PYCUBLASLT_CACHE_DIR"] = previous


def run():
    report = Report("Quantized formats by the default rule, geometric means of device microseconds")
    costs(report)
    other_formats(report)
    other_models(report)
    return report
