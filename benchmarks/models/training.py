"""Whole training steps of transformers models with fused AdamW, converted and fused, against stock torch."""

import collections
import gc
import importlib.util
import re
import statistics
import time
from pydoc_data.topics import topics

import peft
import torch
import transformers

import pycublaslt as lt
import pycublaslt.torch as ltt
import pycublaslt.transformers

from ..measure import check, normal
from ..report import Report

FIELDS = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
SIZES = {  # those fields, the vocabulary, and the batch's shape
    "1.2B": ((2048, 8192, 16, 32, 8), 128256, (4, 2048)),
    "125M": ((768, 2048, 12, 12, 4), 32000, (8, 1024)),
    "1B, LoRA": ((2048, 8192, 16, 32, 8), 128256, (1, 2048)),
    "4 layers": ((2048, 8192, 4, 32, 8), 16384, (4, 1024)),
}
PREPARE = {
    "stock": lambda model: model,
    "BF16": lambda model: ltt.fuse(ltt.convert(model)),
    "FP8": lambda model: ltt.fuse(ltt.convert(model, precision="fp8")),
    "NF4": lambda model: ltt.fuse(ltt.convert(model, lt.PerGroupNf4(64))),
    "Liger": lambda model: with_liger(model),
}
# A size, a contestant, whether the blocks are compiled, the least speed-up, and the most memory as a share of stock's.
CASES = [("1.2B", "BF16", False, 1.25, 0.65), ("1.2B", "FP8", False, 1.45, 0.6), ("1.2B", "Liger", False, None, None)]
CASES += [("125M", "BF16", False, 1.1, None), ("125M", "FP8", False, 1.05, None), ("125M", "Liger", False, None, None)]
CASES += [("1B, LoRA", "NF4", False, 1.1, None), ("1.2B", "FP8", True, 1.18, None)]


def with_liger(model):
    """Liger also patches the module that defines the model, which `measure` undoes."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama(model=model)
    return model


def words():
    """The topics of Python's manual, with the words numbered by their frequency."""
    found = re.findall(r"\w+|\S", " ".join(topics.values()))
    numbers = {word: number for number, (word, _) in enumerate(collections.Counter(found).most_common())}
    return torch.tensor([numbers[word] for word in found], device="cuda")


def trainer(size, contestant, compiled=False, nudge=0):
    """Returns a function that takes one step, and returns its loss. `nudge` scales the weights by as many ppm."""
    (fields, vocabulary, (batch, length)), is_lora = SIZES[size], "LoRA" in size
    config = transformers.LlamaConfig(
        **dict(zip(FIELDS, fields)), vocab_size=vocabulary, tie_word_embeddings=True, use_cache=False
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16 if is_lora else torch.float32
        )
    for weight in model.parameters():
        weight.detach().mul_(1 + nudge * 2**-20)
    model = PREPARE[contestant](model).train()
    if compiled:
        torch.compiler.reset()
        for block in model.model.layers:
            block.compile(dynamic=False)
        if contestant == "stock":
            model.loss_function = torch.compile(model.loss_function, dynamic=False)
    if is_lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    optimizer = torch.optim.AdamW(
        [each for each in model.parameters() if each.requires_grad], betas=(0.9, 0.95), fused=True
    )
    text, generator = words(), torch.Generator("cuda").manual_seed(1)

    def step(rate=3e-5):
        starts = torch.randint(len(text) - length, (batch, 1), generator=generator, device="cuda")
        tokens, optimizer.param_groups[0]["lr"] = text[starts + torch.arange(length, device="cuda")], rate
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step(), optimizer.zero_grad()
        return loss.detach()

    return step


def milliseconds(step, rounds=3, steps=3):
    times = []
    for _ in range(rounds + 1):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            step()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e3 / steps)
    return statistics.median(times[1:])


def measure(*case):
    """Returns a step's time, the peak memory with pycublaslt's workspace, and the first loss."""
    gc.collect(), lt.release_scratch(), torch.cuda.empty_cache()
    llama = vars(transformers.models.llama.modeling_llama)
    unpatched, step = dict(llama), trainer(*case)
    first = float(step())
    torch.cuda.reset_peak_memory_stats()
    taken = milliseconds(step)
    llama.update(unpatched)
    return taken, (torch.cuda.max_memory_allocated() + lt.scratch_usage().eager_bytes) / 1e9, first


def steps(report, cases=CASES):
    stock = {}
    for size, contestant, compiled, least, most in cases:
        if contestant == "Liger" and not importlib.util.find_spec("liger_kernel"):
            continue
        if (size, compiled) not in stock:
            stock[size, compiled] = measure(size, "stock", compiled)
        (taken, peak, loss), (theirs, their_peak, their_loss) = (
            measure(size, contestant, compiled),
            stock[size, compiled],
        )
        check(torch.tensor(loss), torch.tensor(their_loss), 0.03)
        name = f"{size}, {contestant}{', compiled' if compiled else ''}"
        report.rows.append({"": name, "ms": taken, "stock ms": theirs, "GB": peak, "stock GB": their_peak})
        if least:
            report.target(f"{name}: speed-up", theirs / taken, at_least=least)
        if most:
            report.target(f"{name}: share of memory", peak / their_peak, at_most=most)


def curve(contestant, nudge):
    """The loss over 200 steps, as means of 20."""
    step = trainer("4 layers", contestant, nudge=nudge)
    return torch.stack([step(1e-4 * min(1, (index + 1) / 40)) for index in range(200)]).view(-1, 20).mean(1)


def largest_gap(losses, others):
    return 100 * float((losses / others - 1).abs().max())


def curves(report, count=5):
    """Training magnifies differences in rounding, so even stock's runs stray from each other. Hence the means."""
    runs = {name: torch.stack([curve(name, nudge) for nudge in range(count)]) for name in ("stock", "BF16", "FP8")}
    for name, losses in runs.items():
        row = {"": f"200 steps, {name}", "mean losses": [round(each, 4) for each in losses.mean(0).tolist()]}
        report.rows.append(row | {"% between any run and any of stock's": largest_gap(losses[:, None], runs["stock"])})
    for name, most in (("BF16", 0.5), ("FP8", 2)):
        gap = largest_gap(runs[name].mean(0), runs["stock"].mean(0))
        report.target(f"{name}: the largest gap in the mean loss, %", gap, at_most=most)


def experts_passes():
    """Returns, for transformers' implementation on `torch._grouped_mm` and for ours, both passes of one layer."""
    config = transformers.Qwen3MoeConfig(hidden_size=2048, moe_intermediate_size=768, num_experts=128)
    with torch.device("cuda"):
        layer = transformers.models.qwen3_moe.modeling_qwen3_moe.Qwen3MoeExperts(config).bfloat16()
    for weight in layer.parameters():
        weight.data.normal_(0, 0.02)
    shares, ids = torch.rand(8192, 128, device="cuda").topk(8)
    x, dy, shares = normal(8192, 2048).requires_grad_(), normal(8192, 2048), shares.bfloat16().requires_grad_()

    def passes(name):
        config._experts_implementation = name
        return torch.autograd.grad(layer(x, ids, shares), (x, shares, *layer.parameters()), dy)

    return lambda: passes("grouped_mm"), lambda: passes(pycublaslt.transformers.registration.METHOD)


def experts(report):
    theirs, ours = experts_passes()
    for found, expected in zip(ours(), theirs()):
        check(found, expected, 0.02)
    row = {"ms": milliseconds(ours, steps=5), "stock ms": milliseconds(theirs, steps=5)}
    report.rows.append({"": "Qwen3-30B-A3B's experts, both passes", **row})
    report.target("Experts: speed-up", row["stock ms"] / row["ms"], at_least=1.15)


def run():
    report = Report("Training steps")
    for part in (steps, experts, curves):
        part(report)
    return report
