"""A layer at many row counts, and warming it for them."""

import gc
import os
import signal
import threading
import time
import tracemalloc

import numpy as np
import pytest

import pycublaslt as lt
from pycublaslt.functions.loss_scaler import ARGUMENTS
from pycublaslt.planning import planner
from pycublaslt.problem.rows import class_tops, row_bucket, row_class
from pycublaslt.runtime import compiler, launch
from pycublaslt.runtime.launch import Grid, KernelLaunch
from tests.routes.test_described_gpus import GPUS
from tests.support.oracle import Expected, poisoned, random
from tests.support.weights import FP8, INT4, expected_on, random_weight

N, K = 136, 256
KINDS = {
    "dense": (None, {}),
    "dense with a finish kernel": (None, {"activation": "silu"}),
    "4 bits": (INT4, {"activation": "gelu"}),
    "8 bits": (FP8, {}),
}


def made(backend, kind, **options):
    policy, settings = KINDS[kind]
    if policy:
        weight, values = random_weight(backend, policy, N, K)
    else:
        weight = backend.put(values := random((N, K), "bf16", scale=0.1))
    bias = random((N,), "bf16")

    def expected(x, **keywords):
        keywords |= {"bias": bias, **settings}
        return expected_on("prefill", x, values.T, **keywords) if policy else Expected(x, values.T, **keywords)

    return lt.Linear(weight, backend.put(bias), **settings, **options), expected


def test_classes_tile_the_row_counts_and_lie_within_buckets():
    tops = class_tops(10_000)
    assert [row_class(rows) for rows in range(1, tops[-1] + 1)] == list(np.repeat(tops, np.diff([0, *tops])))
    for low, top in zip([0, *tops], tops):
        assert all(row_bucket(low + 1, quantized) == row_bucket(top, quantized) for quantized in (False, True))
        assert top - low <= max(16, low / 16)


@pytest.mark.parametrize("kind", KINDS)
def test_every_count_of_a_class_is_right_and_has_the_bits_of_its_own_plan(backend, cache_dir, kind):
    layer, expected = made(backend, kind)
    for rows in (3, 1, 8, 2, 9, 15, 47, 33, 48, 529, 513, 543, 1153, 1215):
        x, residual = random((rows, K), "bf16"), random((rows, N), "bf16")
        placed, addend, out = map(backend.put, (x, residual, poisoned((rows, N), "bf16")))
        expected(x, residual=residual).check(result := backend.get(layer(placed, residual=addend, out=out)))
        backend.assert_guards_intact(out)
        plan = layer.plan(rows, "bf16", residual=True)
        assert np.array_equal(
            result, backend.get(plan.execute(placed, layer.weight.T, bias=layer.bias, residual=addend))
        )


@pytest.mark.parametrize("kind", ["dense", "4 bits"])
def test_rows_may_be_spread_over_axes_and_spaced_in_any_way(backend, kind):
    layer, expected = made(backend, kind)
    block = random((6, 8, K + 8), "bf16")
    evenly = [block[:5, :, :K], block[:1, :7, :K], block[:, 2, :K], block[0, 0, :K], block[0, 6::-1, :K]]
    for x in [*evenly, block[:, :7, :K], np.broadcast_to(block[0, 0, :K], (5, K)), block[0, :, :K].T.copy().T]:
        expected(x).check(backend.get(layer(backend.put(x))))


def test_an_mlp_and_its_saved_arrays_follow_the_rows(backend):
    weights = random((N, K), "bf16", scale=0.1), random((K, N), "bf16", scale=0.1)
    mlp = lt.MLP(
        lt.Linear(backend.put(weights[0]), activation="gelu"), lt.Linear(backend.put(weights[1])), keep_hidden=True
    )
    for shape in ((48, K), (5, 7, K), (33, K)):
        y, saved = mlp.forward_train(placed := backend.put(x := random(shape, "bf16")))
        Expected(x, weights[0].T).check(backend.get(saved.arrays["up.preactivation"]))
        Expected(backend.get(saved.arrays["hidden"]), weights[1].T).check(backend.get(y))
        assert np.allclose(backend.get(mlp(placed)).astype("f4"), backend.get(y).astype("f4"), atol=2**-5)


def test_a_new_count_in_a_known_class_keeps_every_check(backend):
    layer, _ = made(backend, "4 bits")
    block = backend.put(random((200 * K,), "bf16"))

    def at(start, rows, columns):
        return block[start : start + rows * columns].reshape(rows, columns)

    layer(at(0, 48, K), out=backend.put(poisoned((48, N), "bf16")))
    with pytest.raises(lt.ArgumentError, match="out overlaps x"):
        layer(at(0, 40, K), out=at(40 * K - 8, 40, N))
    with pytest.raises(lt.ArgumentError, match=r"out has shape \(41, 136\); it must have \(40, 136\)"):
        layer(at(0, 40, K), out=at(60 * K, 41, N))
    with pytest.raises(lt.ArgumentError, match=r"x has shape \(40, 128\)"):
        layer(at(0, 40, 128))
    backend.assert_unchanged(block)
    layer(at(0, 40, K), out=at(40 * K, 40, N))  # right behind x, where the class's largest x would still be


def test_memory_does_not_grow_with_the_counts_seen(cache_dir, monkeypatch):
    monkeypatch.setattr(planner.recent_calls, "capacity", 16)
    layer, x = lt.Linear(np.ones((1, 1), "f4")), np.ones((4096, 1), "f4")

    def held_after(counts):
        for rows in counts:
            layer(x[:rows])
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        early, late = held_after(range(3073, 4096, 31)), held_after(range(3073, 4096))
    finally:
        tracemalloc.stop()
    assert late - early < 50_000  # a call takes several thousand bytes


def test_after_a_warm_up_no_count_is_planned_or_compiled(backend, cache_dir, caplog):
    layers = [made(backend, kind)[0] for kind in ("4 bits", "4 bits", "8 bits")]
    lt.warm_up(layers, max_rows=150)
    assert all(layer.is_built for layer in layers)
    x, before = backend.put(random((150, K), "bf16")), (len(launch._loaded), lt.scratch_usage())
    caplog.set_level("DEBUG", "pycublaslt")
    for rows in range(1, 151):
        for layer in layers:
            layer(x[:rows])
    assert not caplog.messages and before == (len(launch._loaded), lt.scratch_usage())


def test_a_warm_up_tunes_each_bucket_once_for_all_equal_layers(cache_dir):
    layers = [lt.Linear(random((8, 8), seed=seed)) for seed in range(2)] + [lt.Linear(random((4, 8)))]
    lt.warm_up(layers, 40, tune="measure")
    assert len(list(cache_dir.glob("plans/*"))) == 2 * len([1, 16, 32, 48])
    assert [layer.plan(rows).source for layer in layers for rows in (35, 100)] == ["cache", "heuristic"] * 3


@pytest.mark.parametrize("layers", [lt.Linear(random((4, 4))), [None], {"a": 1}])
def test_a_warm_up_takes_a_list_of_layers(layers):
    with pytest.raises(lt.ArgumentTypeError, match="^layers"):
        lt.warm_up(layers, 8)


def test_ctrl_c_ends_the_compiling_at_once_and_leaves_the_cache_whole(cache_dir, monkeypatch):
    pytest.importorskip("cuda.bindings.nvrtc", reason="needs the cu12 or cu13 extra")
    kernels = [compiler.Specialization.of("loss_scale", ARGUMENTS, update=1, number=index) for index in range(40)]
    programs = [(KernelLaunch(kernel, Grid(1, 1), {}, {}).program(), GPUS[1]) for kernel in kernels]
    compile_cubin, begun, may_finish = compiler.compile_cubin, [], threading.Event()

    def slowly(kernel, arch):
        begun.append(kernel)
        if len(begun) == 2:
            time.sleep(0.1)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        may_finish.wait(60)
        return compile_cubin(kernel, arch)

    monkeypatch.setattr(compiler, "compile_cubin", slowly)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts by ignoring it
    signal.siginterrupt(signal.SIGINT, False)  # as some libraries leave it
    with pytest.raises(KeyboardInterrupt):
        launch.compile_in_parallel(programs)
    assert not list(cache_dir.glob("kernels/*"))  # it did not wait for the two in flight
    may_finish.set()
    for thread in threading.enumerate():
        if thread.name.startswith("pycublaslt-compiler"):
            thread.join()
    launch.compile_in_parallel(programs[:3])
    assert len(begun) == len(list(cache_dir.glob("kernels/*"))) == 3


@pytest.mark.gpu
def test_a_warm_up_needs_no_writable_cache_and_compiles_each_kernel_once(gpu, cache_dir, caplog):
    cache_dir.write_text("a file is in the way")
    caplog.set_level("INFO", "pycublaslt.runtime")
    with pytest.warns(RuntimeWarning, match="cannot write"):
        weight, values = random_weight(gpu, lt.QuantPolicy("fp4_e2m1", 64), 72, 384, scale_type="fp32")
        lt.warm_up([layer := lt.Linear(weight, activation="relu")], rows=[1, 40])
    compiled = [message.partition(" s: ")[2] for message in caplog.messages]
    assert len(compiled) == len(set(compiled)) > 0
    for x in (random((rows, 384), "bf16") for rows in (1, 40)):
        expected_on("prefill", x, values.T, activation="relu").check(gpu.get(layer(gpu.put(x))))
