"""Gated MLPs with dense weights: Llama's in inference against torch.compile, and a training step in FP8."""

import statistics
import time

import torch
import torch.nn.functional as F

import pycublaslt as lt

from ..measure import check, device_times, normal
from ..report import Report

EPS = 1e-5
TRAINING_ROWS, FP8_GOALS = 8192, {1024: 1.0, 4096: 1.4}


def weights_of(width):
    inner = width * 7 // 2
    return [normal(*shape, scale=shape[1] ** -0.5) for shape in ((inner, width), (inner, width), (width, inner))]


def our_mlp(weights, norm=None, **options):
    gate, up, down = (lt.Linear(w, activation=act, **options) for w, act in zip(weights, ("silu", None, None)))
    return lt.MLP(lt.Gated(gate, up, norm=norm), down)


def torch_mlp(x, gate, up, down):
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def inference(report):
    x, gain, weights = normal(4096, 4096), 1 + normal(4096, scale=0.1), weights_of(4096)

    def block(x, gain, *weights):
        return x + torch_mlp(F.rms_norm(x, gain.shape, gain, EPS), *weights)

    compiled = torch.compile(block)
    calls = {"torch.compile": lambda _: compiled(x, gain, *weights)}
    for name, tune in (("ours", "heuristic"), ("ours, tuned", "exhaustive")):
        mlp = our_mlp(weights, lt.RMSNorm(gain, EPS), tune=tune)
        calls[name] = lambda _, mlp=mlp: mlp(x, residual=x)
    for call in calls.values():
        check(call(None), block(*(each.float() for each in (x, gain, *weights))))
    times = device_times({name: (call, [None]) for name, call in calls.items()}, len(x))
    report.rows.append({"work": "Llama 3 8B's, with norm and residual, at 4096 rows", **times})
    for name in ("ours", "ours, tuned"):
        report.target(f"{name}: over torch.compile", times["torch.compile"] / times[name], at_least=1.05)


def eager_times(steps):
    """By the wall clock, so the host's time counts where it is the longer."""

    def burst(step):
        torch.cuda.synchronize()
        time.sleep(0.1)
        start = time.perf_counter()
        for _ in range(4):
            step()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / 4 * 1e6

    rounds = [{name: burst(step) for name, step in steps.items()} for _ in range(5)]
    return {name: statistics.median(times[name] for times in rounds) for name in steps}


def training(report, width, goal):
    x, dy, weights = normal(TRAINING_ROWS, width), normal(TRAINING_ROWS, width), weights_of(width)
    leaves = [each.detach().requires_grad_() for each in (x, *weights)]

    def by_us(mlp):
        def step():
            grads = mlp.backward(dy, mlp.forward_train(x)[1])
            return grads.input, grads.up.gate.weight, grads.up.up.weight, grads.down.weight

        return step

    steps = {"torch BF16": lambda: torch.autograd.grad(torch_mlp(*leaves), leaves, dy)}
    steps |= {"ours": by_us(our_mlp(weights)), "ours in FP8": by_us(our_mlp(weights, precision="fp8"))}
    for name, step in steps.items():
        for found, expected in zip(step(), steps["torch BF16"](), strict=True):
            check(found, expected, 0.15 if "FP8" in name else 0.02)
    report.rows.append({"work": f"A training step at width {width}", **(times := eager_times(steps))})
    fastest = min(times["torch BF16"], times["ours"])
    report.target(f"width {width}: FP8 over the faster BF16", fastest / times["ours in FP8"], at_least=goal)


def run():
    report = Report("Dense gated MLPs, microseconds")
    inference(report)
    for width, goal in FP8_GOALS.items():
        training(report, width, goal)
    return report
