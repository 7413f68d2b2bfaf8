"""Host time of a call, and of finding a tuned plan in a new process."""

import importlib.util
import json
import subprocess
import sys

import torch

import pycublaslt as lt

from ..measure import as_cupy, check, host_times, normal
from ..report import Report

# Loading ends with cuBLASLt's tables of BF16 algorithms, which it reads at the first question about one.
SECOND_PROCESS = """
import json, time, cupy, cuda.bindings.nvrtc, pycublaslt as lt
from pycublaslt import binding
cupy.empty(1)
handle, types = binding.Handle(), (binding.ComputeType.COMPUTE_32F, "fp32", *["bf16"] * 4)
start = time.perf_counter()
for algo_id in handle.algo_ids(*types):
    handle.algo_init(*types, algo_id)
results = [(time.perf_counter() - start) * 1e3]
for m, n, k in {shapes}:
    start = time.perf_counter()
    plan = lt.plan_matmul(lt.Spec((m, k), "bf16"), lt.Spec((n, k), "bf16").T, tune="measure")
    results.append((plan.source, (time.perf_counter() - start) * 1e3))
print(json.dumps(results))
"""


def nvmath_calls(arrays):
    if importlib.util.find_spec("nvmath") is None:
        return {}
    from nvmath.linalg.advanced import Matmul

    matmul = Matmul(*arrays[:2])
    matmul.plan()
    return {"nvmath execute": lambda i: matmul.execute()}


def run():
    tensors = [(normal(64, 64), normal(64, 64).T, normal(64, 64)) for _ in range(300)]
    arrays = [tuple(map(as_cupy, three)) for three in tensors]
    plan = lt.plan_matmul(*arrays[0][:2])
    steps = [plan.bind(a, b, out=out) for a, b, out in (arrays[0], tensors[0])]

    def changing(function, operands):
        def call(index):
            a, b, out = operands[index]
            function(a, b, out=out)

        return call

    times = host_times(
        {
            "torch.mm(out=)": changing(torch.mm, tensors),
            **nvmath_calls(tensors[0]),
            "execute(out=), CuPy": changing(plan.execute, arrays),
            "execute(out=), torch": changing(plan.execute, tensors),
            "matmul(out=), CuPy": changing(lt.matmul, arrays),
            "bound, CuPy": lambda i: steps[0](),
            "bound, torch": lambda i: steps[1](),
        }
    )
    torch.cuda.synchronize()
    check(tensors[7][2], tensors[7][0].double() @ tensors[7][1].double())
    report = Report("Host microseconds", [{"call": name, "time": time} for name, time in times.items()])
    for kind in ("CuPy", "torch"):
        execute = times[f"execute(out=), {kind}"]
        report.target(f"bound over torch.mm, {kind}", times[f"bound, {kind}"] / times["torch.mm(out=)"], at_most=0.3)
        report.target(f"execute over torch.mm, {kind}", execute / times["torch.mm(out=)"], at_most=1.25)
        if "nvmath execute" in times:
            report.target(f"execute over nvmath, {kind}", execute / times["nvmath execute"], at_most=0.65)

    shapes = [(16, 4096, 4096), (1024, 1024, 1024), (1000, 1001, 1003)]
    for _ in range(2):  # the first process tunes whatever is missing
        output = subprocess.check_output([sys.executable, "-c", SECOND_PROCESS.format(shapes=shapes)])
    loading, *plans = json.loads(output)
    report.rows.append({"call": "cuBLASLt loading its BF16 algorithms, once a process", "time": loading * 1e3})
    for order, shape, (source, milliseconds) in zip(("first", "second", "third"), shapes, plans):
        assert source == "cache"
        report.target(f"a new process's {order} plan, {shape}, ms", milliseconds, at_most=5)
    return report
