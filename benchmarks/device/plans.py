"""What plans take beyond one GEMM, each beside its plain form or a peer."""

import cupy
import torch

import pycublaslt as lt
from pycublaslt import binding

from ..measure import as_cupy, check, device_times, normal
from ..report import Report

HALF = torch.float16


def compare(report, work, ours, other, at_most=None, timer=None):
    calls = {"ours": ours, "other": other}
    times = (timer or on_the_gpu)(calls)
    report.rows.append({"work": work, **times})
    if at_most:
        report.target(work, times["ours"] / times["other"], at_most=at_most)


def on_the_gpu(calls):
    return device_times({name: (lambda _, call=call: call(), [None]) for name, call in calls.items()}, 1)


def in_a_plain_loop(calls):
    """For bound calls, and for CuPy's own GEMMs, which cannot be captured."""

    def microseconds(call):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for event in (start, end):  # the first 100 are not timed
            for _ in range(100):
                call()
            event.record()
        end.synchronize()
        return start.elapsed_time(end) * 10

    rounds = [{name: microseconds(call) for name, call in calls.items()} for _ in range(5)]
    return {name: sorted(each[name] for each in rounds)[2] for name in calls}


def bound(a, b, **keywords):
    return lt.plan_matmul(a, b, **keywords).bind(a, b, **keywords)


def epilogues(report):
    a, b, alpha = normal(8192, 256, dtype=HALF), normal(256, 8192, dtype=HALF), torch.full((1,), 0.3, device="cuda")
    check((ours := bound(a, b, alpha=alpha))(), 0.3 * a.float() @ b.float())
    compare(report, "FP16 8192 x 8192 x 256, alpha on the device over a number", ours, bound(a, b, alpha=0.3), 1.15)

    a, w = (normal(rows, 1024).to(torch.float8_e4m3fn) for rows in (8192, 4096))
    scales, amax = {"a_scale": alpha, "b_scale": alpha}, torch.zeros(1, device="cuda")
    for dtype in (torch.bfloat16, torch.float8_e4m3fn):
        out = torch.empty(8192, 4096, dtype=dtype, device="cuda")
        ours, plain = (
            lambda out=out, amax=each: lt.matmul(a, w.T, out=out, out_dtype=out.dtype, amax_out=amax, **scales)
            for each in (amax, None)
        )
        check(ours().float().abs().max(), amax, 0.07)
        compare(report, f"FP8 8192 x 4096 x 1024 to {lt.dtype(dtype)}, with amax_out over without", ours, plain, 1.2)

    a, b, bias = normal(32, 1024, 256), normal(32, 256, 1024), normal(32, 1, 1024)
    check((ours := bound(a, b, bias=bias))(), a.float() @ b.float() + bias)
    compare(
        report,
        "BF16 32 x 1024 x 1024 x 256, a bias for each over a shared one",
        ours,
        bound(a, b, bias=bias[0, 0]),
        1.05,
    )


def batches(report):
    a, b, out = ([as_cupy(normal(64, 64, dtype=HALF)) for _ in range(256)] for _ in range(3))
    tables = [cupy.array([each.data.ptr for each in arrays], "u8") for arrays in (b, a, out)]
    layout = binding.MatrixLayout("fp16", 64, 64, batch_count=256, batch_mode=binding.BatchMode.POINTER_ARRAY)
    handle, desc = binding.Handle(), binding.MatmulDesc(binding.ComputeType.COMPUTE_32F, "fp32")
    algo = handle.heuristics(desc, *[layout] * 4)[0].algo

    def raw():
        factors, results = (tables[0], layout, tables[1], layout), 2 * (tables[2], layout)
        handle.matmul(desc, 1.0, *factors, 0.0, *results, algo, stream=torch.cuda.current_stream())

    ours = bound(a, b, out=out)
    check(torch.from_dlpack(ours()[255]), torch.from_dlpack(a[255]) @ torch.from_dlpack(b[255]))
    work = "256 separate FP16 GEMMs of 64 x 64 x 64, bound, over the binding"
    compare(report, f"{work}, in a plain loop", ours, raw, 1.1, in_a_plain_loop)
    compare(report, f"{work}, in a graph", ours, raw)

    for dtype in (HALF, torch.float32):
        a, b = (normal(*shape, dtype=dtype) for shape in ((8, 1, 512, 256), (1, 16, 256, 512)))
        x, y = as_cupy(a), as_cupy(b)
        check(lt.matmul(a, b), a @ b)
        work = f"{lt.dtype(dtype)} [8, 1, 512, 256] @ [1, 16, 256, 512], over CuPy"
        compare(report, work, lambda x=x, y=y: lt.matmul(x, y), lambda x=x, y=y: x @ y, 1, in_a_plain_loop)


def dot_products(report):
    for power in (14, 20, 24):
        a, b = (normal(1 << power, dtype=torch.float64) for _ in range(2))
        check((ours := bound(a, b))(), a @ b, 1e-10)
        compare(report, f"FP64 dot product of 2^{power}, over torch", ours, lambda a=a, b=b: a @ b, 1)


def microscaled(report):
    x, w = normal(4096, 4096), normal(4096, 4096)
    for name in ("mxfp8", "nvfp4"):
        (a, a_scale, *a_whole), (b, b_scale, *b_whole) = (lt.quantize_blocks(each, name) for each in (x, w))
        ours = bound(a, b.T, a_scale=a_scale, b_scale=b_scale.T, alpha=a_whole[0] * b_whole[0] if a_whole else 1)
        check(ours(), x @ w.T, 0.15)
        compare(report, f"{name} 4096 x 4096 x 4096, over torch BF16", ours, lambda: x @ w.T)
        compare(
            report,
            f"Quantizing 4096 x 4096 to {name}, over a copy",
            lambda name=name: lt.quantize_blocks(x, name),
            x.clone,
        )


def run():
    report = Report("Plans, microseconds")
    for part in (epilogues, batches, dot_products, microscaled):
        part(report)
    return report
