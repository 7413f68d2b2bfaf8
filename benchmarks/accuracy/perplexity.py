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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args().model
    tokens = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids[0]
    report = Report(f"Perplexity of {name} on {len(tokens)} tokens")
    original = perplexity(ltt.from_pretrained(name, "cpu", dtype=torch.float32), tokens)
    report.rows.append({"weights": "torch's own layers", "perplexity": f"{original:.3f}"})
    for title, policy in POLICIES.items():
        found = perplexity(ltt.convert(ltt.from_pretrained(name, "cpu", dtype=torch.float32), policy), tokens)
        report.rows.append({"weights": title, "perplexity": f"{found:.3f}", "over torch's": found / original})
        if title in ("INT8", "FP8"):
            report.target(f"{title} over dense", found / original, at_most=1.02)
    print(report)


if __name__ == "__main__":
    main()
