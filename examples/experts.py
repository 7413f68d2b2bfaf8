"""A mixture of experts in 4 bits: a router picks two of eight for each token."""

import numpy as np
from common import report, to_device

import pycublaslt as lt

TOKENS, EXPERTS, TOP_K, WIDTH, INNER = 16, 8, 2, 512, 256

normal = np.random.default_rng(0).normal
x, scores = normal(0, 1, (TOKENS, WIDTH)), normal(0, 1, (TOKENS, EXPERTS))
gate, up = normal(0, WIDTH**-0.5, (2, EXPERTS, INNER, WIDTH))
down = normal(0, INNER**-0.5, (EXPERTS, WIDTH, INNER))

ids = np.argsort(-scores)[:, :TOP_K]
weights = np.exp(np.take_along_axis(scores, ids, axis=1))
weights /= weights.sum(axis=1, keepdims=True)

g, u = (np.einsum("tkih,th->tki", each[ids], x) for each in (gate, up))
reference = np.einsum("tk,tkhi,tki->th", weights, down[ids], g / (1 + np.exp(-g)) * u)

experts = lt.Experts(*(lt.quantize(to_device(each, "bf16"), lt.PerGroupInt4(128)) for each in (gate, up, down)))
step = experts.bind(to_device(x, "bf16"), to_device(ids), to_device(weights, "fp32"))
report("experts in INT4", step, reference, limit=0.25)
