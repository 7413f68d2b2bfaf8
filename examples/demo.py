"""Plans, tunes and runs an MLP of GPT-2's size on seeded weights. A second run finds its plans in the cache."""

import argparse

import numpy as np
from common import announce_device
from mlp import run_mlp, run_quantized_mlp

import pycublaslt as lt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rows", type=int, default=1024, help="tokens")
rows = parser.parse_args().rows

announce_device()
normal = np.random.default_rng(0).normal
weights = [normal(0, 0.02, shape) for shape in ((768, 3072), 3072, (3072, 768), 768)]
x = normal(0, 1, (rows, 768))
plans = run_mlp([x, *weights], "bf16")
plans["one token's quantized up"] = run_quantized_mlp([x[:1], *weights], lt.PerGroupInt4(128))
for name, plan in plans.items():
    print(f"\n{name} projection\n{plan.describe()}")
print(f"\nTuned choices are kept in {lt.cache_dir()}")
