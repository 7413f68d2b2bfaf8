"""A transformer's MLP as two tuned plans."""

from common import gelu, report, to_device

import pycublaslt as lt

ERROR_LIMITS = {"fp32": 2e-6, "fp16": 2e-3, "bf16": 1e-2}


def run_mlp(arrays, dtype):
    """`arrays` are x [M, K], then the weight [K, N] and the bias of each layer. Returns the plans."""
    x, w_up, b_up, w_down, b_down = (to_device(array, dtype) for array in arrays)

    up = lt.plan_matmul(x, w_up, bias=b_up, activation="gelu", tune="measure")
    first = up.bind(x, w_up, bias=b_up)
    down = lt.plan_matmul(first.out, w_down, bias=b_down, tune="measure")
    second = down.bind(first.out, w_down, bias=b_down)

    def forward():
        first()
        return second()

    x, w_up, b_up, w_down, b_down = (array.astype("float64") for array in arrays)
    report(dtype, forward, gelu(x @ w_up + b_up) @ w_down + b_down, ERROR_LIMITS[dtype])
    return {"up": up, "down": down}
