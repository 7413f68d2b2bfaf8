"""BF16 arrays, with float32 sums."""

from common import layer_data, report, to_device

import pycublaslt as lt

x, weight, bias, reference = layer_data()
layer = lt.Linear(to_device(weight, "bf16"), to_device(bias, "bf16"))
report("bf16", layer.bind(to_device(x, "bf16")), reference, limit=5e-3)
