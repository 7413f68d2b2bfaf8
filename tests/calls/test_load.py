"""Eight threads on eight streams, with graphs and evictions between them, give one thread's bits."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import pycublaslt as lt
from tests.support.oracle import random
from tests.support.weights import FP8, INT4

WIDTH, ROW_COUNTS, THREADS, ROUNDS = 256, (1, 9, 70), 8, 40


def mixed_work(backend):
    """Functions of x, which all threads share."""

    def weight(seed, policy=None):
        dense = backend.put(random((WIDTH, WIDTH), "bf16", seed, scale=0.06))
        return lt.quantize(dense, policy) if policy else dense

    bias = backend.put(random((WIDTH,), "bf16"))
    mlp = lt.MLP(lt.Linear(weight(0), bias, activation="gelu"), lt.Linear(weight(1)))
    return [
        lt.Linear(weight(2), bias, activation="silu"),
        lt.Linear(weight(3), precision="fp8" if backend.device == "cpu" or backend.architecture.has_fp8 else None),
        lt.Linear(weight(4, INT4), bias, activation="relu"),
        lt.Linear(weight(5, FP8)),
        mlp,
        lambda x: mlp.backward(x, mlp.forward_train(x)[1]).up.weight,
    ]


def on_the_host(backend, function, x, way):
    return (function.bind(x)() if way % 2 and hasattr(function, "bind") else function(x)).tobytes()


def on_a_stream(backend, function, x, way):
    stream = backend.cupy.cuda.get_current_stream()
    if way % 3 == 0:
        stream.begin_capture(backend.cupy.cuda.runtime.streamCaptureModeThreadLocal)
        result, graph = function(x), stream.end_capture()
        lt.clear_memory_cache()
        graph.launch(stream)
    else:
        result = function.bind(x)() if way % 3 == 1 and hasattr(function, "bind") else function(x)
    content = np.empty(result.nbytes, np.uint8)
    result.data.copy_to_host_async(content.ctypes.data, content.size, stream)
    stream.synchronize()
    return content.tobytes()


def test_threads_give_the_single_threaded_bits(backend):
    inputs = [backend.put(random((rows, WIDTH), "bf16")) for rows in ROW_COUNTS]
    jobs = [(function, x) for function in mixed_work(backend) for x in inputs]
    alone, barrier = [backend.get(function(x)).tobytes() for function, x in jobs], threading.Barrier(THREADS)
    run = on_a_stream if backend.device == "cuda" else on_the_host

    def work(seed):
        generator, differing = np.random.default_rng(seed), []
        if backend.device == "cuda":
            streams[seed].use()
        barrier.wait(60)
        for way in range(seed, seed + ROUNDS):
            if run(backend, *jobs[job := generator.integers(len(jobs))], way) != alone[job]:
                differing.append((seed, job, way))
            if generator.random() < 0.1:
                lt.clear_memory_cache()
                lt.release_scratch()
        return differing

    streams = [backend.stream() for _ in range(THREADS)] if backend.device == "cuda" else []
    with ThreadPoolExecutor(THREADS) as pool:
        assert list(pool.map(work, range(THREADS))) == [[]] * THREADS
