"""Host time of the torch module in a plain loop, beside `nn.Linear`, on layers of 256 x 256 in BF16."""

import copy

import torch
from torch import nn

import pycublaslt as lt
import pycublaslt.torch as ltt

from ..measure import check, host_times, normal
from ..report import Report

SIZE, ROWS, DEPTH = 256, 16, 8


def layer():
    return nn.Linear(SIZE, SIZE, device="cuda", dtype=torch.bfloat16)


def inference(report):
    theirs, inputs = layer(), [normal(ROWS, SIZE) for _ in range(300)]
    modules = {
        "nn.Linear": theirs,
        "INT4": ltt.convert(copy.deepcopy(theirs), lt.PerGroupInt4()),
        "dense": ltt.convert(copy.deepcopy(theirs)),
    }
    with torch.no_grad():
        times = host_times({name: lambda i, module=module: module(inputs[i]) for name, module in modules.items()})
        for module in modules.values():
            check(module(inputs[0]), theirs(inputs[0]), 0.2)  # 4 bits lose about 0.11
    report.rows += [{"call": f"forward, {name}", "time": time} for name, time in times.items()]
    for name, goal in (("INT4", 1.05), ("dense", 0.85)):
        report.target(f"the {name} module, speed-up over nn.Linear", times["nn.Linear"] / times[name], at_least=goal)


def execution(report):
    arrays = [(normal(ROWS, SIZE), normal(SIZE, SIZE).T, normal(ROWS, SIZE)) for _ in range(300)]
    functions = {"torch.mm(out=)": torch.mm, "plan.execute(out=)": lt.plan_matmul(*arrays[0][:2]).execute}
    times = host_times(
        {name: lambda i, f=f: f(arrays[i][0], arrays[i][1], out=arrays[i][2]) for name, f in functions.items()}
    )
    check(arrays[7][2], arrays[7][0].double() @ arrays[7][1].double())
    report.rows += [{"call": name, "time": time} for name, time in times.items()]
    report.target(
        "execute, speed-up over torch.mm", times["torch.mm(out=)"] / times["plan.execute(out=)"], at_least=0.8
    )


def training(report):
    theirs, x, dy = nn.Sequential(*(layer() for _ in range(DEPTH))), normal(64, SIZE), normal(64, SIZE)
    models = {
        "nn.Linear": theirs,
        "dense": ltt.convert(copy.deepcopy(theirs)),
        "fp8": ltt.convert(copy.deepcopy(theirs), precision="fp8"),
    }

    def step(model):
        parameters = list(model.parameters())

        def run(_):
            for parameter in parameters:
                parameter.grad = None
            model(x).backward(dy)

        return run

    times = host_times({name: step(model) for name, model in models.items()}, calls=30)
    for name, goal, limit in (("dense", 1.25, 0.03), ("fp8", 1.6, 0.3)):
        check(models[name][0].weight.grad, theirs[0].weight.grad, limit)
        report.target(f"a {name} training step over nn.Linear's", times[name] / times["nn.Linear"], at_most=goal)
    report.rows += [{"call": f"forward and backward, {DEPTH} layers, {name}", "time": t} for name, t in times.items()]


def run():
    report = Report("Eager calls, host microseconds")
    for part in (inference, execution, training):
        part(report)
    return report
