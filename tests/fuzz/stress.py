"""Runs out of GPU memory in planning, tuning and execution. It fills the GPU, so nothing else may be using it."""

import contextlib
import os
import sys
import tempfile

import pycublaslt as lt
from tests.support.backends import Cuda
from tests.support.oracle import Expected, random
from tests.support.weights import INT4, expected_on

MIB = 1 << 20


@contextlib.contextmanager
def leaving(gpu, spare):
    """All of the GPU's memory but about `spare` bytes."""
    runtime = gpu.cupy.cuda.runtime
    lt.release_scratch()
    gpu.cupy.get_default_memory_pool().free_all_blocks()
    reserve, blocks, size = runtime.malloc(spare), [], runtime.memGetInfo()[0] - 256 * MIB
    while size >= MIB:
        try:
            blocks.append(runtime.malloc(size))
        except runtime.CUDARuntimeError:
            size //= 2
        size = min(size, 256 * MIB)
    runtime.free(reserve)
    try:
        yield
    finally:
        for block in blocks:
            runtime.free(block)


def steps(gpu, index):
    """Each gives a result and what it should be. Every index has kernels and plans that are not loaded yet."""
    dtype, activation = ("bf16", "fp16")[index % 2], ("silu", "gelu_erf")[index // 2 % 2]
    a, w = random((600 + index, 1001), dtype), random((1203, 1001), dtype, scale=0.03)
    x, weight, expected = gpu.put(a), gpu.put(w), Expected(a, w.T, activation=activation)
    quantized = lt.quantize(w, INT4)
    few, few_expected = gpu.put(a[:3]), expected_on("decode", a[:3], quantized.dequantize().T)
    return {
        "planning and execution": (
            lambda: lt.plan_matmul(x, weight.T, activation=activation).execute(x, weight.T),
            expected,
        ),
        "tuning": (lambda: lt.matmul(x, weight.T, activation=activation, tune="measure"), expected),
        "a bound layer": (lambda: lt.Linear(weight, activation=activation).bind(x)(), expected),
        "quantizing": (lambda: lt.Linear(lt.quantize(weight, INT4))(few), few_expected),
    }


def main():
    gpu, refused, misnamed = Cuda(), set(), 0
    for index, spare in enumerate((0, 2, 6, 16, 64)):
        work, outcomes = steps(gpu, index), {}
        with leaving(gpu, spare * MIB):
            for name, (step, expected) in work.items():
                try:
                    expected.check(gpu.get(step()))
                    outcomes[name] = "right"
                except lt.OutOfMemoryError:
                    outcomes[name] = "out of memory"
                    refused.add(name)
                except lt.Error as error:
                    outcomes[name], misnamed = repr(error), misnamed + 1
        print(f"{spare} MiB free: {outcomes}", flush=True)
        for step, expected in work.values():
            expected.check(gpu.get(step()))
    return f"memory never ran out in {work.keys() - refused}" if work.keys() - refused else bool(misnamed)


if __name__ == "__main__":
    if not lt.gpu_available():
        sys.exit("Running out of GPU memory needs an NVIDIA GPU, and none was found.")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PYCUBLASLT_CACHE_DIR"] = folder
        sys.exit(main())
