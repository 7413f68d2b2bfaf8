"""What the examples share: where to run, how to time, and how to judge a result."""

import statistics
import sys
import time

import numpy as np

import pycublaslt as lt

ON_GPU = lt.gpu_available()
if ON_GPU:
    import cupy


def announce_device():
    if ON_GPU:
        print("Running on", cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode())
    else:
        print("No GPU was found, so this runs on the NumPy reference route.")


def to_device(array, dtype=None):
    converted = np.ascontiguousarray(array if dtype is None else array.astype(lt.dtype(dtype).numpy))
    return cupy.asarray(converted.view(np.uint8)).view(converted.dtype) if ON_GPU else converted


def to_host(array):
    return (array.get() if ON_GPU else array).astype(np.float64)


def microseconds(work):
    """The median wall-clock time of a call, launch included."""
    calls, times = (50 if ON_GPU else 1), []
    for _ in range(5 if ON_GPU else 1):
        start = time.perf_counter()
        for _ in range(calls):
            work()
        if ON_GPU:
            cupy.cuda.get_current_stream().synchronize()
        times.append((time.perf_counter() - start) / calls * 1e6)
    return statistics.median(times)


def gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def report(name, work, reference, limit):
    """Prints the error and the time of `work`, and ends the program if the error is above `limit`."""
    error = np.linalg.norm(to_host(work()) - reference) / np.linalg.norm(reference)
    print(f"{name}: relative error {error:.1e} against float64, {microseconds(work):,.1f} us")
    if not error <= limit:
        sys.exit(f"{name}: the error is above {limit:.0e}")


def layer_data():
    """Seeded x, weight and bias, and the float64 result of the layer. Smaller without a GPU."""
    m, n, k = (2048, 2048, 2048) if ON_GPU else (64, 256, 512)
    normal = np.random.default_rng(0).normal
    x, weight, bias = normal(0, 1, (m, k)), normal(0, k**-0.5, (n, k)), normal(0, 1, n)
    return x, weight, bias, x @ weight.T + bias
