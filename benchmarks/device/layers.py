"""Dense layers, forward and backward, against torch."""

import statistics
import time

import torch
import torch.nn.functional as F

import pycublaslt as lt

from ..measure import as_cupy, check, cold_copies, device_times, host_times, normal
from ..report import Report

ROWS, WIDTH, HIDDEN = 8192, 768, 3072


def linear_gelu(report):
    x, weight, bias = normal(ROWS, WIDTH), normal(HIDDEN, WIDTH, scale=0.04), normal(HIDDEN)
    weights = cold_copies(weight)
    layers = [lt.Linear(w, bias, activation="gelu").build(rows=[ROWS], tune="exhaustive") for w in weights]
    contestants = {
        "ours": (lambda layer: layer(x), layers),
        "linear, gelu": (lambda w: F.gelu(F.linear(x, w, bias), approximate="tanh"), weights),
        "_addmm_activation": (lambda w: torch._addmm_activation(bias, x, w.T, use_gelu=True), weights),
    }
    for call, items in contestants.values():
        check(call(items[0]), F.gelu(F.linear(x.double(), weight.double(), bias.double()), approximate="tanh"))
    times = device_times(contestants, ROWS)
    report.rows += [{"work": "Linear + bias + GELU", "by": name, "time": time} for name, time in times.items()]
    report.target("Linear + GELU over linear, gelu", times["linear, gelu"] / times["ours"], at_least=1.5)
    report.target("Linear + GELU over _addmm_activation", times["_addmm_activation"] / times["ours"], at_least=1)


def torch_mlp(x, w_up, b_up, w_down, b_down):
    return F.linear(F.gelu(F.linear(x, w_up, b_up), approximate="tanh"), w_down, b_down)


def mlp_step(report):
    x, dy = normal(ROWS, WIDTH), normal(ROWS, WIDTH)
    shapes = ((HIDDEN, WIDTH), (HIDDEN,), (WIDTH, HIDDEN), (WIDTH,))
    sets = [[normal(*shape, scale=0.03) for shape in shapes] for _ in range(4)]  # activations alone sweep L2

    def by_torch(function, dtype=torch.bfloat16):
        def step(parameters):
            leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in (x, *parameters)]
            return torch.autograd.grad(function(*leaves), leaves, dy.to(dtype))

        return step, sets

    def by_us(tune, keep_hidden):
        def step(mlp):
            grads = mlp.backward(dy, mlp.forward_train(x)[1])
            return grads.input, grads.up.weight, grads.up.bias, grads.down.weight, grads.down.bias

        halves = [(lt.Linear(*arrays[:2], activation="gelu"), lt.Linear(*arrays[2:])) for arrays in sets]
        return step, [lt.MLP(*two, keep_hidden=keep_hidden).build(rows=[ROWS], tune=tune, train=True) for two in halves]

    contestants = {
        "ours": by_us("exhaustive", False),
        "ours, keep_hidden": by_us("exhaustive", True),
        "ours, untuned": by_us("heuristic", False),
        "eager torch": by_torch(torch_mlp),
        "torch.compile": by_torch(torch.compile(torch_mlp)),
    }
    expected = by_torch(torch_mlp, torch.float64)[0](sets[0])
    for call, items in contestants.values():
        for result, exact in zip(call(items[0]), expected, strict=True):
            check(result, exact)
    times = device_times(contestants, ROWS)
    report.rows += [{"work": "MLP, forward and backward", "by": name, "time": time} for name, time in times.items()]
    for name in ("ours", "ours, keep_hidden"):
        report.target(f"MLP over eager torch, {name}", times["eager torch"] / times[name], at_least=1.25)


def host_time(report):
    tensors = x, weight, bias = normal(64, 64), normal(64, 64), normal(64)
    calls = {"F.linear": lambda i: F.linear(x, weight, bias)}
    for kind, (rows, *parameters) in (("CuPy", map(as_cupy, tensors)), ("torch", tensors)):
        layer = lt.Linear(*parameters)
        calls[f"layer(x), {kind}"] = lambda i, layer=layer, rows=rows: layer(rows)
        calls[f"bound, {kind}"] = lambda i, step=layer.bind(rows): step()  # noqa: B008
    times = host_times(calls)
    for name in list(calls)[1:]:
        report.target(f"{name} over F.linear", times[name] / times["F.linear"], at_most=0.3 if "bound" in name else 1.3)

    layer, tall, firsts = lt.Linear(weight, bias).build(max_rows=4096), normal(4096, 64), []
    for rows in range(130, 4000, 101):
        part, start = tall[:rows], time.perf_counter()
        layer(part)
        firsts.append((time.perf_counter() - start) * 1e6)
    times["a new row count after build"] = statistics.median(firsts)
    report.rows += [{"work": "host time", "by": name, "time": time} for name, time in times.items()]


def run():
    report = Report("Layers in BF16, microseconds")
    linear_gelu(report)
    mlp_step(report)
    host_time(report)
    return report
