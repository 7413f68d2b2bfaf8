"""FP16 arrays, with float32 sums."""

from common import layer_data, report, to_device

import pycublaslt as lt

x, weight, bias, reference = layer_data()
layer = lt.Linear(to_device(weight, "fp16"), to_device(bias, "fp16"))
report("fp16", layer.bind(to_device(x, "fp16")), reference, limit=1e-3)
