"""The small kernels' bandwidth on 100 MB of input, counting bytes read and written once."""

import torch

import pycublaslt as lt

from ..measure import check, cold_copies, device_times, normal
from ..report import Report

ROWS, COLUMNS = 12288, 4096


def run():
    x, scale = normal(ROWS, COLUMNS), torch.full((), 0.01, device="cuda")
    inputs, twin = cold_copies(x), torch.empty_like(x)
    layer = lt.Linear(normal(COLUMNS, 16), normal(COLUMNS), activation="gelu")
    _, saved = layer.forward_train(normal(ROWS, 16))
    codes, scales = lt.quantize_rows(x)
    check(codes.float() * scales, x, limit=0.04)
    # Each with the bytes that it moves, as a multiple of the input's.
    work = {
        "device copy": (twin.copy_, 2),
        "cast to FP16": (lambda v: lt.cast(v, "fp16"), 2),
        "cast to FP8, scaled": (lambda v: lt.cast(v, "fp8_e4m3", scale), 1.5),
        "quantize rows": (lt.quantize_rows, 1.5),
        "quantize rows of 24,576": (lambda v: lt.quantize_rows(v.view(-1, 24576)), 1.5),
        "quantize blocks of 1 x 128": (lt.quantize_blocks, 1.5),
        "quantize blocks of 128 x 128": (lambda v: lt.quantize_blocks(v, block=(128, 128)), 1.5),
        "quantize columns, transposing": (lambda v: lt.quantize_rows(v.T), 1.5),
        "GELU's gradient and the bias sum": (gradient_kernel(saved.arrays["preactivation"], twin), 3),
    }
    times = device_times({name: (call, inputs) for name, (call, _) in work.items()}, ROWS)
    rates = {name: work[name][1] * x.nbytes / time / 1e6 for name, time in times.items()}
    report = Report("Small kernels", [{"kernel": name, "us": times[name], "TB/s": rates[name]} for name in work])
    for name in list(work)[1:]:
        report.target(f"{name} over a copy", rates[name] / rates["device copy"], at_least=0.8)
    return report


def gradient_kernel(z, dz):
    """By itself; a layer's backward pass runs it only beside products."""
    from pycublaslt.calls.call import Call
    from pycublaslt.functions.casts import run_op
    from pycublaslt.planning.plan import views_of
    from pycublaslt.steps.gradient import Gradient

    def prepare(operands, device):
        return Call(Gradient(views_of(operands), "gelu").program(device), device, operands, ["out", "bias_grad"])

    total = normal(1, COLUMNS)
    return lambda dy: run_op("gradient", {"source": dy, "saved": z, "out": dz, "bias_grad": total}, prepare, None)
