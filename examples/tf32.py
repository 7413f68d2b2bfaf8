"""Float32 arrays, multiplied as TF32 on tensor cores."""

from common import layer_data, report, to_device

import pycublaslt as lt

x, weight, bias, reference = layer_data()
layer = lt.Linear(to_device(weight, "fp32"), to_device(bias, "fp32"), precision="tf32")
report("tf32", layer.bind(to_device(x, "fp32")), reference, limit=1e-3)
