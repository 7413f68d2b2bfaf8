"""Device time of NF4 layers, against torch's BF16 and, where it is installed, bitsandbytes."""

import importlib.util
from statistics import geometric_mean

import torch

import pycublaslt as lt

from ..measure import LAYER_SHAPES, check, cold_copies, cold_quantized, device_times, normal
from ..report import Report
from .formats import contestant

TARGETS = {1: 2.5, 16: 2.5, 4096: 0.95}


def bitsandbytes_layer(dense):
    """A function of x that gives the contestant."""
    import bitsandbytes as bnb

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.default_stream()):  # its quantizer knows no other
        codes, state = bnb.functional.quantize_4bit(dense, quant_type="nf4", compress_statistics=True)
    torch.cuda.synchronize()
    copies = cold_copies(codes)

    def for_input(x):
        def call(codes):
            return bnb.matmul_4bit(x, codes.t(), state)

        check(call(codes), x.float() @ bnb.functional.dequantize_4bit(codes, state).float().T)
        return call, copies

    return for_input


def run():
    report = Report("NF4 in groups of 64, device microseconds")
    for n, k in LAYER_SHAPES:
        dense = normal(n, k, scale=0.02)
        ours, torchs = cold_quantized(dense, lt.PerGroupNf4(64)), cold_copies(dense)
        peer = importlib.util.find_spec("bitsandbytes") and bitsandbytes_layer(dense)
        for m in TARGETS:
            x = normal(m, k)
            contestants = {"torch BF16": (lambda weight, x=x: x @ weight.T, torchs)}
            contestants |= {"rule": contestant(ours, x, "heuristic"), "tuned": contestant(ours, x, "measure")}
            contestants |= {"bitsandbytes": peer(x)} if peer else {}
            report.rows.append({"M": m, "N, K": (n, k), **device_times(contestants, m)})
    for m, least in TARGETS.items():
        rows = [row for row in report.rows if row["M"] == m]
        for name in rows[0].keys() & {"torch BF16", "bitsandbytes"}:
            ratio = geometric_mean(row[name] / row["tuned"] for row in rows)
            report.target(f"over {name}, M = {m}", ratio, at_least=least if name == "torch BF16" else 1)
    return report
