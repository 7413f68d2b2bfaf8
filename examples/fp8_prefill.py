"""FP8 prefill: one quantized layer serves a prompt with FP8 activations, and single tokens with 16-bit ones."""

import numpy as np
from common import ON_GPU, report, to_device

import pycublaslt as lt

m, n, k = (1024, 6144, 4096) if ON_GPU else (512, 6144, 2048)
generator = np.random.default_rng(0)
x, weight = generator.standard_normal((m, k), np.float32), generator.standard_normal((n, k), np.float32) / k**0.5

for policy in (lt.PerGroupInt4(128), lt.PerChannelFp8()):
    quantized = lt.quantize(to_device(weight, "bf16"), policy)
    values = quantized.to("cpu").dequantize()  # so that the errors below are the activations' alone
    reference = x.astype(np.float64) @ values.T
    for precision, rows, limit in ((None, m, 5e-3), ("fp8", m, 4e-2), ("fp8", 1, 5e-3)):
        layer = lt.Linear(quantized, precision=precision)
        name = f"{policy}, precision={precision}, {rows} rows on {layer.plan(rows).route}"
        report(name, layer.bind(to_device(x[:rows], "bf16")), reference[:rows], limit)
