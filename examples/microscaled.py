"""MXFP8, MXFP4 and NVFP4: both operands are quantized, with an 8-bit scale for every 32 or 16 values."""

from common import layer_data, report, to_device

import pycublaslt as lt

*arrays, reference = layer_data()
x, weight, bias = (to_device(array, "bf16") for array in arrays)

for name, limit in (("mxfp8", 4e-2), ("mxfp4", 0.15)):
    (a, a_scale), (w, w_scale) = lt.quantize_blocks(x, name), lt.quantize_blocks(weight, name)
    operands = {"a": a, "b": w.T, "a_scale": a_scale, "b_scale": w_scale.T, "bias": bias}
    report(name, lt.plan_matmul(**operands).bind(**operands), reference, limit)

# NVFP4 also has one scale for each whole operand. Their product stays on the device, as alpha.
(a, a_scale, a_whole), (w, w_scale, w_whole) = lt.quantize_blocks(x, "nvfp4"), lt.quantize_blocks(weight, "nvfp4")
operands = {"a": a, "b": w.T, "a_scale": a_scale, "b_scale": w_scale.T, "bias": bias, "alpha": a_whole * w_whole}
report("nvfp4", lt.plan_matmul(**operands).bind(**operands), reference, limit=0.12)
