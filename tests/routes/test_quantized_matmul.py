"""Products with a quantized weight, on every route."""

import json

import numpy as np
import pytest

import pycublaslt as lt
from pycublaslt.planning import cache
from tests.support import oracle
from tests.support.oracle import poisoned, random
from tests.support.weights import FP8, INT4, TABLES, check, expected_on, one_of_each, random_weight

# Each code, group size, scale type and activation type, with zero points or without.
FORMATS = [
    (INT4, "bf16", "bf16"),
    (INT4, "fp16", "fp16"),
    (lt.PerGroupInt4(32, symmetric=False), "fp16", "bf16"),
    (lt.PerGroupInt4(64, symmetric=False), "fp32", "fp16"),
    (lt.PerGroupInt4(None, symmetric=False), "fp32", "bf16"),
    (FP8, "fp32", "bf16"),
    (FP8, "bf16", "fp16"),
    (lt.QuantPolicy("fp8_e4m3", 128), "fp32", "bf16"),
    (lt.PerChannelInt8(), "fp32", "bf16"),
    (lt.PerChannelInt8(), "fp16", "fp16"),
    (lt.QuantPolicy("int8", 32, zero_points=True), "bf16", "bf16"),
    (lt.QuantPolicy("int8", None, zero_points=True), "fp32", "fp16"),
    (lt.QuantPolicy("int8", 16), "fp32", "bf16"),
    (lt.PerGroupFp4(16), "fp8_e4m3", "bf16"),
    (lt.PerGroupFp4(32), "bf16", "fp16"),
    (lt.PerGroupNf4(), "fp32", "bf16"),
    (lt.PerGroupNf4(None), "fp32", "fp16"),
    (lt.QuantPolicy("bnb_fp4", 128), "fp32", "fp16"),
]


@pytest.mark.parametrize("rows", [1, 13, 45])
@pytest.mark.parametrize(("policy", "scale_type", "dtype"), FORMATS, ids=str)
def test_every_format_on_every_route(backend, policy, scale_type, dtype, rows):
    """Sizes that fit no tile, fewer chunks than warps, and activations far from zero mean."""
    options = {"scale_type": scale_type, "global_scale": 2.0**-6 if scale_type == "fp8_e4m3" else None}
    for n, k, mean in ((101, 4304, 30), (200, 67, 0), (1, 1, 1)):
        weight, values = random_weight(backend, policy, n, k, **options)
        routes = check(backend, weight, values, random((rows, k), dtype, mean=mean), one_of_each)
        if backend.device == "cuda":
            assert set(routes) == {*backend.decodes, "cublaslt", *[backend.prefill] * (rows > 16)}
        else:
            assert routes == ["reference"]


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("code", TABLES)
def test_each_value_of_a_table_is_the_nearest_in_16_bits_unless_the_precision_forbids_it(backend, code, dtype):
    codes = (np.arange(64)[:, None] + np.arange(64) * 3).astype(np.uint8) % 16
    weight = lt.QuantizedWeight.from_codes(lt.QuantPolicy(code, 64), *map(backend.put, (codes, np.ones((64, 1), "f4"))))
    x, exact = backend.put(np.eye(64, dtype=oracle.TYPES[dtype])), TABLES[code][codes].T
    for choice in one_of_each(lt.plan_matmul(x, weight.T).candidates()):
        assert np.array_equal(backend.get(lt.matmul(x, weight.T, tune=choice)), exact.astype(oracle.TYPES[dtype]))
    assert np.array_equal(backend.get(lt.matmul(x[:8], weight.T, out_dtype="fp32", precision="fp32")), exact[:8])


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "n"), [(1, 4096), (2, 330), (7, 6144), (16, 4096), (16, 12_345), (32, 5000)])
@pytest.mark.parametrize("policy", [lt.PerGroupInt4(64, symmetric=False), FP8], ids=str)
def test_every_tiling_with_the_whole_epilogue(gpu, policy, rows, n):
    weight, values = random_weight(gpu, policy, n, 1160)
    extras = {"bias": random((n,), "bf16"), "residual": random((rows, n), "bf16"), "activation": "silu", "alpha": 0.5}
    x = random((rows, 1160), "bf16")
    expected, arrays = expected_on("decode", x, values.T, **extras), gpu.put_all({"a": x, "b": weight.T, **extras})
    for choice in lt.plan_matmul(**arrays).candidates():
        if choice["route"] == "decode":
            out = gpu.put(poisoned((rows, n), "bf16"))
            expected.check(gpu.get(lt.matmul(**arrays, out=out, tune=choice)))
            gpu.assert_guards_intact(out)


@pytest.mark.parametrize("policy", [INT4, FP8], ids=str)
def test_any_row_count_through_a_layer(backend, policy):
    weight, values = random_weight(backend, policy, 136, 392)
    bias = random((136,), "fp16")
    layer = lt.Linear(weight, backend.put(bias), activation="gelu")
    for shape in ((392,), (0, 392), (2, 392), (2, 4, 392), (17, 392), (33, 392), (128, 392), (129, 392), (3, 100, 392)):
        x = random(shape, "bf16")
        route = layer.plan(x.size // 392).route
        expected_on(route, x, values.T, bias=bias, activation="gelu").check(backend.get(layer(backend.put(x))))


@pytest.mark.parametrize(
    "keywords",
    [
        *({"activation": name, "bias": random((72,), "fp32")} for name in oracle.ACTIVATIONS),
        {"out_dtype": "fp32", "residual": random((21, 72))},
        {"out_dtype": "fp16", "bias": random((72,), "fp64")},
        {"c": random((21, 72), "bf16"), "beta": -2.0, "bias": random((72,), "bf16")},
        {"residual": random((72, 21), "bf16").T, "activation": "relu"},
        {"a_scale": random((21, 1)), "b_scale": random((1, 72))},
        {"precision": "fp32", "out_dtype": "fp32"},
    ],
)
def test_epilogues_and_layouts(backend, keywords):
    weight, values = random_weight(backend, INT4, 72, 256)
    check(backend, weight, values, random((21, 256), "bf16"), one_of_each, **keywords)
    check(backend, weight, values, random((3, 22, 515), "bf16")[:, :21, 1:513:2], **keywords)


@pytest.mark.parametrize(("dtype", "precision"), [("fp32", None), ("fp32", "bf16"), ("fp32", "tf32"), ("fp64", None)])
def test_wide_activations(backend, dtype, precision):
    weight, values = random_weight(backend, INT4, 72, 300)
    check(backend, weight, values, random((5, 300), dtype), one_of_each, precision=precision)


@pytest.mark.parametrize("policy", [lt.PerGroupInt4(32, symmetric=False), FP8], ids=str)
def test_reordered_columns(backend, policy):
    weight, values = random_weight(backend, policy, 70, 333, reordered=True)
    for rows in (1, 40):
        check(backend, weight, values, random((rows, 333), "bf16"), one_of_each)


@pytest.mark.parametrize("policy", [INT4, FP8], ids=str)
@pytest.mark.parametrize(("dtype", "scale"), [("bf16", 1e-30), ("bf16", 1e30), ("fp16", 1e-7), ("fp16", 1e7)])
def test_very_small_and_very_large_scales(backend, policy, dtype, scale):
    weight, values = random_weight(backend, policy, 64, 256, scale_type="fp32", scale=scale)
    check(backend, weight, values, random((4, 256), dtype), one_of_each, out_dtype="fp32")


@pytest.mark.parametrize(("n", "k"), [(40, 20_000), (50_257, 128)])
def test_many_groups_and_many_rows(backend, n, k):
    weight, values = random_weight(backend, INT4, n, k)
    check(backend, weight, values, random((3, k), "bf16"), one_of_each)


def test_a_nan_spoils_its_own_row_only(backend):
    weight, _ = random_weight(backend, INT4, 64, 200)
    x = random((9, 256), "bf16")
    x[:, 200:], x[4, 7] = np.nan, np.nan  # those past K are not part of x
    result = backend.get(lt.Linear(weight)(backend.put(x)[:, :200])).astype(np.float32)
    assert np.array_equal(np.isnan(result), np.outer(np.arange(9) == 4, np.ones(64, bool)))


@pytest.mark.parametrize("reordered", [False, True])
@pytest.mark.parametrize("policy", [INT4, FP8], ids=str)
def test_slices_and_the_gradient_of_a_frozen_layer(backend, monkeypatch, cache_dir, policy, reordered):
    monkeypatch.setattr("pycublaslt.routes.cublaslt.route._DEQUANTIZED_BYTES", 200_000)
    weight, values = random_weight(backend, policy, 523, 389, reordered=reordered)
    layer, x = lt.Linear(weight, backend.put(np.zeros(523, np.float32))), random((150, 389), "bf16")
    y, saved = layer.forward_train(backend.put(x))
    expected_on(backend.route, x, values.T).check(backend.get(y))
    check(backend, weight, values, x, one_of_each)
    grads = layer.backward(y, saved)
    expected_on(backend.route, backend.get(y), values).check(backend.get(grads.input))
    assert grads.weight is None and grads.bias.shape == (523,)
    last = lt.plan_matmul(backend.put(x), weight.T).candidates()[-1]
    assert ("slices" in lt.plan_matmul(backend.put(x), weight.T, tune=last).describe()) == (backend.device == "cuda")
    with pytest.raises(lt.ArgumentError, match="frozen"):
        layer.backward(y, saved, needs=["input", "weight"])


def test_a_last_slice_that_cannot_fuse_what_the_first_does(backend, monkeypatch):
    monkeypatch.setattr("pycublaslt.routes.cublaslt.route._DEQUANTIZED_BYTES", 200_000)
    weight, values = random_weight(backend, INT4, 523, 389)
    x, residual = random((150, 389), "bf16"), random((150, 528), "bf16")[:, :523]
    arrays = backend.put_all(
        {"a": x, "b": weight.T, "residual": residual, "out": poisoned((150, 528), "bf16")[:, :523]}
    )
    for choice in (each for each in lt.plan_matmul(**arrays).candidates() if each["route"] == backend.route):
        expected_on(backend.route, x, values.T, residual=residual).check(backend.get(lt.matmul(**arrays, tune=choice)))
    backend.assert_guards_intact(arrays["out"])


def test_a_frozen_mlp(backend):
    (up, w_up), (down, w_down) = random_weight(backend, INT4, 256, 128), random_weight(backend, FP8, 64, 256)
    mlp, x = lt.MLP(lt.Linear(up, activation="gelu"), lt.Linear(down)), random((9, 128), "bf16")
    y, saved = mlp.forward_train(backend.put(x))
    z = x.astype(np.float64) @ w_up.T
    dx = (backend.get(y).astype(np.float64) @ w_down * oracle.slope("gelu", z)) @ w_up
    for actual, exact in ((y, oracle.activate("gelu", z) @ w_down.T), (mlp.backward(y, saved).input, dx)):
        assert abs(backend.get(actual).astype(np.float64) - exact).max() < 2**-6 * abs(exact).max()


@pytest.mark.parametrize(("policy", "transposed"), [(INT4, True), (FP8, True), (INT4, False)], ids=str)
def test_tuning(backend, cache_dir, policy, transposed):
    weight, values = random_weight(backend, policy, 512, 512, reordered=policy is FP8)
    b, x = weight.T if transposed else weight, random((16, 512), "bf16")
    plan = lt.plan_matmul(backend.put(x), b, tune="measure")
    assert plan.source == "measured" and "rejected" not in plan.describe()
    expected_on(plan.route, x, values.T if transposed else values).check(backend.get(plan.execute(backend.put(x), b)))
    assert [lt.plan_matmul(backend.put(x[:rows]), b).source for rows in (9, 8)] == ["cache", "heuristic"]
    assert lt.plan_matmul(backend.put(x), random_weight(backend, lt.PerGroupFp4(), 512, 512)[0].T).source == "heuristic"


@pytest.mark.gpu
def test_a_choice_outlives_its_kernels_source_and_bad_settings_never_run(gpu, cache_dir):
    arrays = gpu.put(random((1, 256), "bf16")), random_weight(gpu, INT4, 64, 256)[0].T
    choice = lt.plan_matmul(*arrays, tune="measure").choice
    for change in ({"other": 0}, {"teams": 64}, {"depth": 0}, {"split": 3}, {"slabs": "1; #error"}):
        with pytest.raises(lt.UnsupportedError):
            lt.plan_matmul(*arrays, tune=choice | {"settings": choice["settings"] | change})
    (path,) = cache_dir.glob("plans/*.json")
    document = json.loads(path.read_text())
    del document["checksum"]
    document["choice"]["settings"]["source"] = "0" * 16  # as release 0.1 stored it
    path.write_text(json.dumps(document | {"checksum": cache._digest(document)}))
    lt.clear_memory_cache()
    plan = lt.plan_matmul(*arrays)
    assert (plan.source, plan.choice) == ("cache", choice)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 16])
def test_a_chain_of_dependent_launches_gives_the_same_bits_every_time(gpu, rows):
    """Each layer reads what the one before wrote, and overwrites what that one read, as x or as its residual."""
    layers = [
        lt.Linear(random_weight(gpu, INT4, 2048, 2048, scale=0.1, seed=seed)[0], activation="silu") for seed in range(3)
    ]
    start = gpu.put(random((rows, 2048), "bf16"))
    buffers = [gpu.put(poisoned((rows, 2048), "bf16")) for _ in range(2)]

    def chain(after_each=lambda: None):
        lt.cast(start, "bf16", out=buffers[0])
        for step in range(12):
            layers[step % 3](buffers[step % 2], residual=buffers[step % 2], out=buffers[1 - step % 2])
            after_each()

    chain(gpu.synchronize)
    alone = gpu.get(buffers[0])
    assert np.isfinite(alone.astype(np.float32)).all()
    assert gpu.kernel_count(chain) == 13
    graph, _ = gpu.capture(chain)
    for attempt in range(100):
        graph.launch() if attempt % 2 else chain()
        assert gpu.get(buffers[0]).tobytes() == alone.tobytes()


@pytest.mark.gpu
@pytest.mark.parametrize("precision", [None, "fp8"])
@pytest.mark.asks_for_fp8
def test_after_build_no_row_count_compiles_or_grows_scratch(gpu, precision):
    from pycublaslt.runtime import launch

    layer = lt.Linear(random_weight(gpu, INT4, 16_384, 1024)[0], activation="silu", precision=precision)
    layer.build(max_rows=300)
    x, before = gpu.put(random((300, 1024), "bf16")), (len(launch._loaded), lt.scratch_usage().eager_bytes)
    for rows in (*range(1, 70), *range(70, 301, 11)):
        layer(x[:rows])
    assert before == (len(launch._loaded), lt.scratch_usage().eager_bytes)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 16, 70])
def test_the_same_call_a_hundred_times(gpu, rows):
    layer, x = lt.Linear(random_weight(gpu, INT4, 2048, 2048)[0]), gpu.put(random((rows, 2048), "bf16"))
    results = [layer(x) for _ in range(100)]
    assert len({gpu.get(result).tobytes() for result in results}) == 1
