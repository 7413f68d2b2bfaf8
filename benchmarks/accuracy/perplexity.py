"""A language model's perplexity by policy, and its KL divergence from the dense model. Needs no GPU.

Run it as: python -m benchmarks.accuracy.perplexity
"""

import argparse
import copy
import math
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import pycublaslt as lt
import pycublaslt.torch as ltt
from pycublaslt.torch.calibration.samples import sampled

from ..report import Report
from .text import POLICIES, TEXT

WINDOW, DEFAULT_MODEL = 1024, "HuggingFaceTB/SmolLM2-135M-Instruct"
OTHER_TEXT = " ".join(topics["execmodel"].split())  # from Python's manual
CHOICES = {title: policy for title, policy in POLICIES.items() if policy} | {"NF4, groups of 128": lt.PerGroupNf4(128)}
# For the default model, with calibration.
KL_GOALS = {
    "INT4, groups of 128": 0.105,
    "INT4, groups of 128, zero points": 0.095,
    "NF4, groups of 128": 0.08,
    "INT4, groups of 32, zero points": 0.06,
}


def windows_of(tokens):
    return [window[None] for window in tokens.split(WINDOW) if len(window) > 1]


@torch.no_grad()
def predictions(model, tokens):
    """Returns the log-probabilities of each token's successors."""
    return torch.cat([model(window).logits[0, :-1].log_softmax(1) for window in windows_of(tokens)])


def perplexity(predicted, tokens):
    successors = torch.cat([window[0, 1:] for window in windows_of(tokens)])
    return math.exp(torch.nn.functional.nll_loss(predicted, successors))


def divergence(predicted, exact):
    return float(torch.nn.functional.kl_div(predicted, exact, reduction="batchmean", log_target=True))


def quantized_twin(dense, policy, **options):
    """Returns a model with the quantized values in torch's own layers, which are far quicker on a CPU than ours."""
    twin = copy.deepcopy(dense)
    for name, layer in ltt.convert(copy.deepcopy(dense), policy, **options).named_modules():
        if isinstance(layer, ltt.Linear) and layer.is_quantized:
            own, values = twin.get_submodule(name), layer.weight.dequantize()
            own.weight.data = values if isinstance(own, torch.nn.Linear) else values.T
    return twin


def measure(report, dense, texts, exact, title, ways):
    """Adds a row for each way to quantize, and returns the rows by its name."""
    rows = {}
    for way, options in ways.items():
        twin = quantized_twin(dense, CHOICES[title], **options)
        predicted = [predictions(twin, tokens) for tokens in texts]
        row = rows[way] = {"weights": title, "way": way, "perplexity": perplexity(predicted[0], texts[0])}
        row["KL"], row["KL on other text"] = map(divergence, predicted, exact)
        report.rows.append(row)
        print(row, flush=True)
    return rows


def add_targets(report, title, rows, original, is_default_model):
    policy, perplexities = CHOICES[title], {way: row["perplexity"] for way, row in rows.items()}
    if "best" not in rows:
        return report.target(f"{title} over dense", perplexities["absmax"] / original, at_most=1.02)
    report.target(f"{title}: best over absmax", perplexities["best"] / perplexities["absmax"], at_most=1.005)
    if policy.code == "int4" and not policy.zero_points:
        closed = (perplexities["absmax"] - perplexities["best"]) / (perplexities["absmax"] - original)
        report.target(f"{title}: share of the gap that best closes", closed, at_least=0.3)
    for column in ("KL", "KL on other text"):
        report.target(f"{title}: {column}, over best's", rows["calibrated"][column] / rows["best"][column], at_most=0.6)
    if is_default_model and title in KL_GOALS:
        report.target(f"{title}: calibrated KL", rows["calibrated"]["KL"], at_most=KL_GOALS[title])
    if is_default_model and policy == lt.PerGroupInt4(128):
        report.target(f"{title}: calibrated perplexity", perplexities["calibrated"], at_most=21)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--weights", action="append", choices=CHOICES, help="repeatable; default: all")
    parser.add_argument("--sample-quantized", action="store_true", help="sample as the plug-in does on a GPU")
    options = parser.parse_args()
    dense = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    texts = [tokenizer(text, return_tensors="pt").input_ids[0] for text in (TEXT, OTHER_TEXT)]
    exact = [predictions(dense, tokens) for tokens in texts]
    report = Report(f"{options.model} on {len(texts[0])} tokens, and {len(texts[1])} of other text")
    report.rows.append({"weights": "dense", "perplexity": (original := perplexity(exact[0], texts[0]))})
    own_text = None if options.sample_quantized else sampled(dense)  # what calibration="self" would sample each time
    for title in options.weights or CHOICES:
        ways = {"absmax": {"scaling": "absmax"}}
        if CHOICES[title]._code.bits == 4:
            sample = own_text or sampled(quantized_twin(dense, CHOICES[title]))
            ways |= {"best": {}, "calibrated": {"calibration": sample}}
        add_targets(
            report, title, measure(report, dense, texts, exact, title, ways), original, options.model == DEFAULT_MODEL
        )
    print(report)


if __name__ == "__main__":
    main()
