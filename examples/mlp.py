"""A transformer's MLP as two tuned plans, and on quantized weights."""

from common import gelu, report, to_device, to_host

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


def run_quantized_mlp(arrays, policy):
    """The error is against the quantized weights' own values. Returns the first layer's plan."""
    x, w_up, b_up, w_down, b_down = (to_device(array, "bf16") for array in arrays)
    up = lt.Linear(lt.quantize(w_up.T, policy), b_up, activation="gelu", tune="measure")
    down = lt.Linear(lt.quantize(w_down.T, policy), b_down, tune="measure")
    hidden = gelu(arrays[0] @ to_host(up.weight.dequantize()).T + arrays[2])
    reference = hidden @ to_host(down.weight.dequantize()).T + arrays[4]
    report(f"one token, {policy}", lt.MLP(up, down).bind(x), reference, ERROR_LIMITS["bf16"])
    return up.plan(len(x))
