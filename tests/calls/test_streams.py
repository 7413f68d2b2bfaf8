"""Streams, threads, graphs and scratch."""

import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pycublaslt as lt
from tests.calls.test_operands import OnlyDLPack, OnlyInterface
from tests.support.oracle import Expected, poisoned, random

pytestmark = pytest.mark.gpu
MIB = 1 << 20


class Work:
    """A product with a copy before it, a fused bias, and a finish kernel, so that it depends on its scratch."""

    def __init__(self, gpu, seed=0, rows=200):
        self.arrays = {
            "a": random((rows, 1024), "bf16", seed)[:, ::2],
            "b": random((512, 264), "bf16", seed, scale=0.05),
            "bias": random((264,), "bf16", seed),
            "residual": random((rows, 264), "bf16", seed),
        }
        self.gpu, self.expected = gpu, Expected(**self.arrays, activation="silu")
        self.placed = gpu.put_all(self.arrays | {"out": poisoned((rows, 264), "bf16")})

    def plan(self, **options):
        return lt.plan_matmul(**self.placed, activation="silu", **options)

    def check(self):
        """Also poisons the output for the next run."""
        out = self.placed["out"]
        self.expected.check(self.gpu.get(out))
        out.data.memset(0xFF, out.nbytes)
        self.gpu.synchronize()


def captured_bytes():
    gc.collect()
    time.sleep(0.05)  # CUDA reports a graph's end from a thread of its own
    return lt.scratch_usage().captured_bytes


def test_one_plan_on_two_streams(gpu):
    works, streams = [Work(gpu, seed) for seed in range(2)], [gpu.stream(), gpu.stream()]
    plan = works[0].plan()
    for round_number in range(20):
        for work, stream in zip(works, streams):
            with stream:
                plan.execute(**work.placed)
                if not round_number:
                    gpu.stall(stream, 20)
    for work in works:
        work.check()


@pytest.mark.parametrize("own_streams", [True, False])
def test_one_plan_from_eight_threads(gpu, own_streams):
    works = [Work(gpu, seed) for seed in range(8)]
    plan = works[0].plan()
    inputs = [{name: array for name, array in work.placed.items() if name != "out"} for work in works]
    alone = [gpu.get(plan.execute(**arrays)).tobytes() for arrays in inputs]

    def run(arrays):
        with gpu.stream() if own_streams else gpu.cupy.cuda.Stream.null:
            step = plan.bind(**arrays)
            return [plan.execute(**arrays) for _ in range(40)] + [step() for _ in range(40)][-1:]

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(run, inputs))
    for bits, outputs in zip(alone, results):
        assert all(gpu.get(output).tobytes() == bits for output in outputs)


def test_a_graph_outlives_its_thread_its_plan_and_the_eager_scratch(gpu):
    work = Work(gpu)
    with ThreadPoolExecutor(1) as pool:
        graph, _ = pool.submit(gpu.capture, lambda: lt.matmul(**work.placed, activation="silu")).result()
    lt.clear_memory_cache()
    lt.release_scratch()
    gc.collect()
    larger = Work(gpu, 1, rows=3000)
    larger.plan().execute(**larger.placed)
    for _ in range(2):
        graph.launch()
        work.check()


def test_graphs_of_one_stream_share_no_scratch_and_give_it_back(gpu):
    before, stream = captured_bytes(), gpu.stream()
    works = [Work(gpu, seed) for seed in range(2)]
    plan = works[0].plan()
    graphs = [gpu.capture(lambda w=w: [plan.execute(**w.placed) for _ in range(200)], stream)[0] for w in works]
    assert 2 * plan.scratch_bytes <= captured_bytes() - before <= 2 * (plan.scratch_bytes + 2 * MIB)
    streams = [gpu.stream(), gpu.stream()]
    for graph, side in zip(graphs, streams):
        graph.launch(side)
    for work in works:
        work.check()
    del graphs, graph
    assert captured_bytes() == before


@pytest.mark.parametrize("tune", ["auto", "measure"])
def test_first_use_during_a_capture(gpu, cache_dir, tune):
    a, b = random((37, 99), "fp16"), random((99, 41), "fp16")[::-1]
    placed, options = (gpu.put(a), gpu.put(b)), {"activation": "gelu_erf", "out_dtype": "bf16"}
    graph, result = gpu.capture(lambda: lt.matmul(*placed, **options, tune=tune))
    alive = weakref.ref(result)
    del result
    graph.launch()
    Expected(a, b, **options).check(gpu.get(alive()))
    del graph
    captured_bytes()
    assert alive() is None


def test_a_refused_call_leaves_the_capture_usable(gpu, cache_dir):
    work = Work(gpu)

    def attempt():
        with pytest.raises(lt.CacheMissError):
            work.plan(tune="cached")
        work.plan().bind(**work.placed)()

    gpu.capture(attempt)[0].launch()
    work.check()


def test_every_launch_is_on_the_callers_stream(gpu):
    """Work that strayed from the capturing stream would run at once, and be missing from the graph."""
    work, amax = Work(gpu), gpu.put(np.float32([1e9]))
    graph, _ = gpu.capture(lambda: lt.matmul(**work.placed, activation="silu", amax_out=amax))
    gpu.assert_unchanged(work.placed["out"], amax)
    graph.launch()
    np.testing.assert_allclose(gpu.get(amax), abs(work.expected.value).max(), rtol=2**-6)
    work.check()


def test_under_torchs_capture_and_on_its_stream(gpu, torch):
    a, b = random((40, 101)), random((101, 24))
    x, w, stream = torch.zeros(40, 101, device="cuda"), torch.tensor(b).cuda(), torch.cuda.Stream()
    source, graph = torch.tensor(a).cuda(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = lt.matmul(x, w, activation="silu", precision="bf16")
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)
        x.copy_(source)
        graph.replay()
        eager = lt.matmul(x, w, activation="silu", precision="bf16")
        for result in (captured, eager):
            Expected(a, b, activation="silu", precision="bf16").check(result.cpu().numpy())


@pytest.mark.parametrize("kind", ["cupy", "bound", "dlpack", "interface", "torch beside cupy"])
def test_an_input_still_being_written_on_its_producers_stream(gpu, request, kind):
    a, b = random((64, 64)), random((64, 64), seed=1)
    x, source, w, out = gpu.put(np.zeros_like(a)), gpu.put(a), gpu.put(b), gpu.put(poisoned((64, 64)))
    plan, producer, consumer = lt.plan_matmul(x, w), gpu.stream(), gpu.stream()
    step = plan.bind(x, w, out=out)
    step()
    if kind in ("dlpack", "torch beside cupy"):
        torch = request.getfixturevalue("torch")
        tensor, torch_stream = torch.from_dlpack(x), torch.cuda.ExternalStream(producer.ptr)
    gpu.synchronize()
    gpu.stall(producer, 300)
    gpu.copy(x, source, producer)
    if kind in ("cupy", "bound"):
        with producer:
            step(stream=consumer) if kind == "bound" else plan.execute(x, w, out=out, stream=consumer.ptr)
    elif kind == "interface":
        with consumer:
            plan.execute(OnlyInterface(x, stream=producer.ptr), w, out=out)
    else:
        with consumer, torch.cuda.stream(torch_stream):
            plan.execute(OnlyDLPack(tensor) if kind == "dlpack" else tensor, w, out=out)
    assert not producer.done, "the host was blocked"
    Expected(a, b).check(gpu.get(out))


def test_an_array_freed_after_a_call_on_another_stream(gpu):
    a, b, side = random((64, 64)), random((64, 64), seed=1), gpu.stream()
    w, out = gpu.put(b), gpu.put(poisoned((64, 64)))
    x = gpu.cupy.asarray(a)
    plan, alive = lt.plan_matmul(x, w), weakref.ref(x)
    plan.execute(x, w, out=out, stream=side)
    gpu.stall(side, 200)
    plan.execute(x, w, out=out, stream=side)
    del x
    gpu.cupy.zeros((64, 64), np.float32)  # would take the freed block
    assert alive() is not None
    Expected(a, b).check(gpu.get(out))
    plan.execute(w, w, out=out)
    assert alive() is None


def test_a_warm_call_neither_waits_nor_allocates(gpu):
    work, stream, pool = Work(gpu), gpu.stream(), gpu.cupy.get_default_memory_pool()
    plan = work.plan()
    with stream:
        step = plan.bind(**work.placed)
        step()
        gpu.synchronize()
        plan.execute(**work.placed)  # also lets go of what earlier calls held for other streams
        gc.collect()
        held = lt.scratch_usage(), pool.total_bytes(), pool.used_bytes()
        gpu.stall(stream, 300)
        plan.execute(**work.placed)
        step()
        assert not stream.done
        assert held == (lt.scratch_usage(), pool.total_bytes(), pool.used_bytes())
    work.check()


def test_bound_calls_follow_the_scratch_and_own_none(gpu):
    lt.release_scratch()
    work, larger, before = Work(gpu), Work(gpu, 1, rows=3000), captured_bytes()
    plan = work.plan()
    steps = [plan.bind(**work.placed) for _ in range(1000)]
    for step in steps:
        step()
    assert lt.scratch_usage() == (-(-plan.scratch_bytes // (2 * MIB)) * 2 * MIB, before)
    work.check()
    larger.plan().execute(**larger.placed)
    steps[0]()
    work.check()
    with gpu.stream():
        steps[0]()
    work.check()
    side = gpu.stream()
    gpu.stall(side, 200)
    plan.bind(**work.placed, stream=side)(stream=side)
    work.check()


def test_scratch_is_shared_by_the_plans_of_a_stream(gpu):
    lt.release_scratch()
    a, w = gpu.put(random((64, 8192), "bf16")), gpu.put(random((512, 8192), "bf16"))
    pairs = [(a[:m], w[:n].T) for m in (1, 16, 64) for n in (64, 250, 512)]
    plans = [lt.plan_matmul(*pair) for pair in pairs]
    for plan, pair in zip(plans, pairs):
        plan.execute(*pair)
    largest = max(plan.scratch_bytes for plan in plans)
    assert 0 < largest <= lt.scratch_usage().eager_bytes < largest + 2 * MIB


def test_the_callers_own_scratch(gpu):
    lt.release_scratch()
    work, before = Work(gpu), captured_bytes()
    plan = work.plan()
    buffer = gpu.put(np.zeros(plan.scratch_bytes, np.uint8))
    plan.execute(**work.placed, scratch=buffer)
    work.check()
    plan.bind(**work.placed, scratch=buffer)()
    work.check()
    graph, _ = gpu.capture(lambda: plan.execute(**work.placed, scratch=buffer))
    graph.launch()
    work.check()
    gpu.assert_guards_intact(buffer)
    plan.execute(**work.placed, scratch=gpu.put(np.zeros(plan.scratch_bytes + 256, np.uint8), misalign=16))
    work.check()
    assert lt.scratch_usage() == (0, before)
    for bad in (buffer[:-1], gpu.put(np.zeros(plan.scratch_bytes, np.uint8), misalign=16)):
        with pytest.raises(lt.ArgumentError, match="^scratch"):
            plan.execute(**work.placed, scratch=bad)


@pytest.mark.gpu
@pytest.mark.parametrize("named", [False, True], ids=["current stream", "named stream"])
def test_a_bound_call_without_scratch_is_captured(gpu, named):
    a, b = random((256, 256), "fp64"), random((256, 256), "fp64", seed=1)
    x, w, out, stream = gpu.put(a), gpu.put(b), gpu.put(np.zeros_like(a)), gpu.stream()
    plan = lt.plan_matmul(x, w, workspace_limit=0)
    step = plan.bind(x, w, out=out, stream=stream if named else None)
    graph, _ = gpu.capture(step, stream)
    assert not plan.scratch_bytes and not gpu.get(out).any()
    graph.launch()
    Expected(a, b).check(gpu.get(out))
