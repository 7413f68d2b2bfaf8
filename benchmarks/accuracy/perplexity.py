"""A language model's perplexity by policy, on the reference route. Needs no GPU.

Run it as: python -m benchmarks.accuracy.perplexity
"""

import argparse
import math

import torch
from transformers import AutoTokenizer

import pycublaslt.torch as ltt

from ..report import Report
from .text import POLICIES, TEXT

WINDOW = 1024


@torch.no_grad()
def perplexity(model, tokens):
    windows = [window[None] for window in tokens.split(WINDOW) if len(window) > 1]
    total = sum(float(model(window, labels=window).loss) * (window.numel() - 1) for window in windows)
    return math.exp(total / sum(window.numel() - 1 for window in windows))


def converted_perplexity(name, policy, scaling, tokens):
    model = ltt.from_pretrained(name, "cpu", dtype=torch.float32)
    return perplexity(ltt.convert(model, policy, scaling=scaling) if policy else ltt.convert(model), tokens)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args().model
    tokens = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids[0]
    report = Report(f"Perplexity of {name} on {len(tokens)} tokens")
    original = perplexity(ltt.from_pretrained(name, "cpu", dtype=torch.float32), tokens)
    report.rows.append({"weights": "torch's own layers", "absmax": f"{original:.3f}"})
    for title, policy in POLICIES.items():
        found = {
            each: converted_perplexity(name, policy, each, tokens) for each in ("absmax", "best")[: 1 + bool(policy)]
        }
        report.rows.append({"weights": title, **{scaling: f"{value:.3f}" for scaling, value in found.items()}})
        if title in ("INT8", "FP8"):
            report.target(f"{title} over dense", found["absmax"] / original, at_most=1.02)
        if policy:
            report.target(f"{title}: best over absmax", found["best"] / found["absmax"], at_most=1.005)
        if policy and policy.code == "int4" and not policy.zero_points:
            closed = (found["absmax"] - found["best"]) / (found["absmax"] - original)
            report.target(f"{title}: share of the gap that best closes", closed, at_least=0.3)
    print(report)


if __name__ == "__main__":
    main()
