"""How close a converted sentence encoder stays to the original. EMBEDDING_MODEL may name a folder that holds it."""

import copy
import os

import torch
from transformers import AutoModel, AutoTokenizer

import pycublaslt.torch as ltt

from ..report import Report
from .text import POLICIES, TEXT

GOALS = {"dense": 0.9999, "INT8": 0.995, "FP8": 0.995}


@torch.no_grad()
def embed(model, batch):
    """The mean over the tokens, as the model was trained for."""
    mask = batch["attention_mask"][..., None]
    return torch.nn.functional.normalize((model(**batch)[0].double() * mask).sum(1) / mask.sum(1))


def run(device="cuda"):
    name = os.environ.get("EMBEDDING_MODEL", "sentence-transformers/all-MiniLM-L6-v2")
    original, paragraphs = AutoModel.from_pretrained(name, dtype=torch.float16).to(device), TEXT.split("\n\n")
    tokenize = AutoTokenizer.from_pretrained(name)
    batch = tokenize(paragraphs, padding=True, truncation=True, max_length=128, return_tensors="pt").to(device)
    expected = embed(copy.deepcopy(original).float(), batch)
    report = Report(f"Cosine of {len(paragraphs)} FP16 embeddings to the original model's in float32")
    for title, policy in POLICIES.items():
        cosines = (embed(ltt.convert(copy.deepcopy(original), policy), batch) * expected).sum(1)
        report.rows.append({"weights": title, "least": f"{cosines.min():.6f}", "mean": f"{cosines.mean():.6f}"})
        if title in GOALS:
            report.target(f"least cosine, {title}", float(cosines.min()), at_least=GOALS[title])
    return report
