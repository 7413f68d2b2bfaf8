"""Layers' forward passes, building, and their checks."""

import gc
import weakref

import numpy as np
import pytest

import pycublaslt as lt
from pycublaslt.runtime import launch
from tests.support import oracle
from tests.support.oracle import Expected, poisoned, random


def parameters(n=40, k=72, dtype="bf16", seed=0):
    return random((n, k), dtype, seed, scale=k**-0.5), random((n,), dtype, seed)


@pytest.mark.parametrize("activation", oracle.ACTIVATIONS)
def test_linear_takes_any_rows(backend, activation):
    w, bias = parameters()
    layer = lt.Linear(backend.put(w), backend.put(bias), activation=activation)
    for shape in ((72,), (0, 72), (1, 72), (2, 0, 72), (131, 72), (2, 3, 5, 72)):
        x, residual = random(shape, "bf16"), random((*shape[:-1], 40), "bf16")
        Expected(x, w.T, bias=bias, activation=activation).check(backend.get(layer(backend.put(x))))
        total = backend.put(residual)
        assert layer(backend.put(x), residual=total, out=total) is total
        Expected(x, w.T, bias=bias, activation=activation, residual=residual).check(backend.get(total))
        backend.assert_guards_intact(total)


def test_the_other_ways_to_call_a_layer(backend):
    (w, bias), x = parameters(), random((3, 9, 80), "bf16")[:, :7, :72]
    expected = Expected(x, w.T, bias=bias.astype(np.float32), activation="gelu", out_dtype="fp32")
    placed, weight, wide_bias = backend.put(x), backend.put(w), backend.put(bias.astype(np.float32))
    expected.check(backend.get(lt.linear(placed, weight, wide_bias, activation="gelu", out_dtype="fp32")))
    expected.check(backend.get(lt.Linear(weight, wide_bias, activation="gelu").bind(placed, out_dtype="fp32")()))
    expected.check(backend.get(lt.MatmulBiasGelu(backend.put(w.T.copy()), wide_bias)(placed, out_dtype="fp32")))
    plan, flat = lt.Linear(weight).plan(21, "bf16"), x.reshape(21, 72)
    Expected(flat, w.T).check(backend.get(plan.execute(backend.put(flat), weight.T)))


@pytest.mark.parametrize("precision", ["bf16", "auto", "tf32", "fp8"])
@pytest.mark.asks_for_fp8
def test_float32_parameters_under_a_narrowing_precision(backend, precision):
    (w, bias), x = parameters(dtype="fp32"), random((20, 72), "bf16")
    result = lt.Linear(backend.put(w), backend.put(bias), precision=precision)(backend.put(x))
    Expected(x.astype(np.float32), w.T, bias=bias, precision=precision, out_dtype="bf16").check(backend.get(result))


def test_an_update_in_place_takes_effect_at_once(backend):
    (w, _), (new, _), x = parameters(), parameters(seed=1), random((5, 72), "bf16")
    layer = lt.Linear(backend.put(w))
    step = layer.bind(backend.put(x))
    step()
    lt.cast(backend.put(new), "bf16", out=layer.weight)
    for result in (step(), layer(backend.put(x))):
        Expected(x, new.T).check(backend.get(result))
    with pytest.raises(AttributeError):
        layer.weight = backend.put(w)


def test_an_mlp_is_its_two_layers(backend):
    up = lt.Linear(*map(backend.put, parameters(96, 72)), activation="silu")
    down = lt.Linear(*map(backend.put, parameters(72, 96)))
    mlp, x = lt.MLP(up, down), backend.put(random((2, 33, 72), "bf16"))
    expected = backend.get(down(up(x), residual=x)).tobytes()
    assert backend.get(mlp(x, residual=x)).tobytes() == backend.get(mlp.bind(x, residual=x)()).tobytes() == expected
    assert [plan.route for plan in mlp.build(16).plan(7)] == [backend.route] * 2


def test_what_a_layer_reports_and_shares(backend, cache_dir):
    first, second = (lt.Linear(*map(backend.put, parameters(seed=seed)), name="query") for seed in range(2))
    assert (first.name, first.dtype, first.is_built, first.state_bytes) == ("query", lt.DType.BF16, False, 0)
    assert first.device.startswith(backend.device)
    assert first.plan(20) is second.plan(20)
    assert first.build(rows=[1, 32], tune="measure") is first and first.is_built
    first.build(rows=[64], tune="measure")
    sources = [second.plan(rows).source for rows in (1, 16, 20, 32, 50, 65)]
    assert sources == ["cache", "heuristic", "cache", "cache", "cache", "heuristic"]
    assert first.build(rows=[1], tune="heuristic").plan(1).source == "heuristic"


def test_inference_keeps_nothing():
    layer, x = lt.Linear(*parameters(), activation="gelu"), random((5, 72), "bf16")
    alive = weakref.ref(x), weakref.ref(layer(x))
    del x
    gc.collect()
    assert [reference() for reference in alive] == [None, None]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sizes", "options"),
    [((264, 4096), {"activation": "silu"}), ((1001, 1003), {"activation": "gelu"}), ((256, 512), {"precision": "fp8"})],
)
@pytest.mark.asks_for_fp8
def test_after_build_no_row_count_compiles_waits_or_grows_scratch(gpu, sizes, options):
    (w, bias), stream = parameters(*sizes), gpu.stream()
    layer, x = lt.Linear(gpu.put(w), gpu.put(bias), **options), random((700, sizes[1]), "bf16")
    placed, out = gpu.put(x), gpu.put(poisoned((700, sizes[0]), "bf16"))
    with stream:
        layer.build(max_rows=600, train=True)
        before = len(launch._loaded), lt.scratch_usage().eager_bytes
        assert before[1] >= layer.state_bytes > 0
        for rows in (*range(1, 40), *range(40, 601, 37), 600):
            y, saved = layer.forward_train(placed[:rows], out=out[:rows])
            layer.backward(y, saved)
        gpu.stall(stream, 300)
        for rows in (2, 77, 599):
            layer(placed[:rows], out=out[:rows])
        is_still_busy = not stream.done
        assert before == (len(launch._loaded), lt.scratch_usage().eager_bytes) and is_still_busy
    gpu.synchronize()
    graph, _ = gpu.capture(lambda: layer(placed[:601], out=out[:601]))
    graph.launch()
    Expected(x[:601], w.T, bias=bias, **options).check(gpu.get(out[:601]))
    assert np.isnan(gpu.get(out[601:]).astype(np.float32)).all()


@pytest.mark.gpu
def test_matmul_bias_gelu_is_one_launch(gpu):
    w, bias = parameters(3072, 768)
    layer, x = lt.MatmulBiasGelu(gpu.put(w.T.copy()), gpu.put(bias)), gpu.put(random((4, 256, 768), "bf16"))
    assert gpu.kernel_count(lambda: layer(x)) == gpu.kernel_count(lambda: layer.forward_train(x)) == 1


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda w, b, x: lt.Linear(b), "must be a matrix"),
        (lambda w, b, x: lt.Linear(None), "^weight"),
        (lambda w, b, x: lt.Linear(w, b[:5]), r"bias has shape \(5,\)"),
        (lambda w, b, x: lt.Linear(lt.cast(w, "int8")), "^weight is int8"),
        (lambda w, b, x: lt.Linear(w, activation="swish"), "^activation"),
        (lambda w, b, x: lt.Linear(w)(x[:, :8]), r"x has shape \(5, 8\).*72"),
        (lambda w, b, x: lt.Linear(w)(None), "^x"),
        (lambda w, b, x: lt.Linear(w)(lt.cast(x, "fp16")), "x is fp16 but the weight is bf16"),
        (lambda w, b, x: lt.Linear(lt.cast(w, "fp32"))(x), "precision='bf16'"),
        (lambda w, b, x: lt.Linear(w)(x, out=x), "^out has shape"),
        (lambda w, b, x: lt.Linear(w)(x, out=x[:, :40]), "out overlaps x"),
        (lambda w, b, x: lt.Linear(w)(x, residual=x), "^residual has shape"),
        (lambda w, b, x: lt.Linear(w).build(), "exactly one"),
        (lambda w, b, x: lt.Linear(w).build(rows=16), "^rows"),
        (lambda w, b, x: lt.Linear(w).build(-1), "^max_rows"),
        (lambda w, b, x: lt.MLP(lt.Linear(w), lt.Linear(w)), "up gives 40 features but down takes 72"),
        (lambda w, b, x: lt.MLP(lt.Linear(w), w), "^down"),
    ],
)
def test_refusals(backend, attempt, message):
    arrays = [backend.put(array) for array in (*parameters(), random((5, 72), "bf16"))]
    with pytest.raises(lt.Error, match=message):
        attempt(*arrays)
    backend.assert_unchanged(*arrays)
