"""FP8 three ways: quantized on the fly, and ahead of time with row scales or with block scales."""

from common import layer_data, report, to_device

import pycublaslt as lt

*arrays, reference = layer_data()
x, weight, bias = (to_device(array, "bf16") for array in arrays)
report("fp8, on the fly", lt.Linear(weight, bias, precision="fp8").bind(x), reference, limit=5e-2)

for name, (a, a_scale), (w, w_scale) in (
    ("row scales", lt.quantize_rows(x), lt.quantize_rows(weight)),
    ("block scales", lt.quantize_blocks(x), lt.quantize_blocks(weight, block=(128, 128))),
):
    operands = {"a": a, "b": w.T, "a_scale": a_scale, "b_scale": w_scale.T, "bias": bias}
    report(f"fp8, {name}", lt.plan_matmul(**operands).bind(**operands), reference, limit=5e-2)
