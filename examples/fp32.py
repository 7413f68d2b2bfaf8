"""True float32: no tensor cores narrow it behind your back."""

from common import layer_data, report, to_device

import pycublaslt as lt

x, weight, bias, reference = layer_data()
layer = lt.Linear(to_device(weight, "fp32"), to_device(bias, "fp32"))
report("fp32", layer.bind(to_device(x, "fp32")), reference, limit=2e-6)
