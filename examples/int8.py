"""INT8: exact integer sums, then row and column scales and a bias to a float result."""

import numpy as np
from common import layer_data, report, to_device, to_host

import pycublaslt as lt

*arrays, reference = layer_data()
x, weight, bias = (to_device(array, "fp32") for array in arrays)
(a, a_scale), (w, w_scale) = lt.quantize_rows(x, "int8"), lt.quantize_rows(weight, "int8")
report("int8 to int32", lt.plan_matmul(a, w.T).bind(a, w.T), np.matmul(to_host(a), to_host(w).T), limit=0)

operands = {"a": a, "b": w.T, "a_scale": a_scale, "b_scale": w_scale.T, "bias": bias}
report("int8 to fp16", lt.plan_matmul(**operands, out_dtype="fp16").bind(**operands), reference, limit=2e-2)
