"""How everything is timed. docs/benchmarks.md states the method."""

import statistics
import time

import cupy
import torch

import pycublaslt as lt

COLD_BYTES = 200e6
ROUNDS = 5
LAYER_SHAPES = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (8192, 28672)]  # N, K


def normal(*shape, dtype=torch.bfloat16, scale=1.0):
    return (torch.randn(shape, device="cuda") * scale).to(dtype)


def as_cupy(tensor):
    return cupy.from_dlpack(tensor)


def cold_copies(weight):
    return [weight, *(weight.clone() for _ in range(int(COLD_BYTES // weight.nbytes)))]


def cold_quantized(dense, policy):
    weight = lt.quantize(dense, policy)
    return [weight, *(lt.QuantizedWeight.concat([weight]) for _ in range(int(COLD_BYTES // weight.nbytes)))]


def check(result, expected, limit=1e-2):
    error = float((result.double() - expected.double()).norm() / expected.double().norm())
    if not error < limit:
        raise AssertionError(f"a contestant's result is wrong: relative error {error:.3g}")


def device_times(contestants, rows):
    """Microseconds a call. Each contestant is a function and the list of weights that it rotates over.

    They take turns, so that a drift in clocks or temperature touches all alike.
    """
    timers = {name: device_timer(call, weights, rows) for name, (call, weights) in contestants.items()}
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in timers}


def sweep_l2():
    """Loads that evict first would leave what the contestant before has cached of the same weights, and gain by it."""
    torch.empty(int(COLD_BYTES) // 8, dtype=torch.float32, device="cuda").sum()


def device_timer(call, weights, rows):
    call(weights[0])
    graph, calls = torch.cuda.CUDAGraph(), max(24 if rows <= 256 else 4, len(weights))
    torch.cuda.synchronize()
    graph.capture_begin()
    for index in range(calls):
        call(weights[index % len(weights)])
    graph.capture_end()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def milliseconds():
        for event in (start, end):  # the first replay is not timed
            graph.replay()
            event.record()
        end.synchronize()
        return start.elapsed_time(end)

    rest = 8e-3 * milliseconds()  # four times its work, or the power limit that the one before reached slows it

    def timer():
        sweep_l2()
        time.sleep(rest)
        return milliseconds() * 1e3 / calls

    return timer


def host_times(contestants, calls=300):
    """Microseconds of wall clock a call, without waiting for the GPU. Each contestant takes the call's number."""
    times = {name: [] for name in contestants}
    for _ in range(10):
        for name, call in contestants.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for index in range(calls):
                call(index)
            times[name].append((time.perf_counter() - start) / calls * 1e6)
    return {name: statistics.median(values[1:]) for name, values in times.items()}
