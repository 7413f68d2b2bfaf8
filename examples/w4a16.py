"""W4A16: 4-bit weights with a scale for each group of columns, and a few rows of BF16."""

from common import layer_data, report, to_device

import pycublaslt as lt

x, weight, bias, reference = layer_data()
for policy in (lt.PerGroupInt4(128), lt.PerGroupInt4(32, symmetric=False), lt.PerGroupFp4(32)):
    quantized = lt.quantize(to_device(weight, "bf16"), policy)
    layer = lt.Linear(quantized, to_device(bias, "bf16"))
    name = f"{policy}, {8 * quantized.nbytes / weight.size:.2f} bits a weight"
    report(name, layer.bind(to_device(x[:8], "bf16")), reference[:8], limit=0.1)
