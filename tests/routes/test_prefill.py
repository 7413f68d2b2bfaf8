"""Quantized weights at many rows: the prefill kernel, and the choice among the routes."""

import numpy as np
import pytest

import pycublaslt as lt
from tests.support.oracle import TYPES, poisoned, random
from tests.support.weights import FP8, INT4, check, expected_on, one_of_each, random_weight, tiled

pytestmark = pytest.mark.gpu
ASYMMETRIC = lt.PerGroupInt4(64, symmetric=False)


@pytest.mark.parametrize(
    ("policy", "tiling"),
    [
        *((INT4, tiling) for tiling in [(1, 32, 4), (2, 48, 2), (3, 80, 1), (4, 128, 1), (4, 128, 2), (3, 192, 1)]),
        *((FP8, tiling) for tiling in [(1, 64, 2), (4, 128, 1), (2, 96, 4), (2, 160, 1)]),
        *((ASYMMETRIC, tiling) for tiling in [(4, 112, 2), (2, 256, 1)]),
    ],
    ids=str,
)
def test_tilings_with_the_whole_epilogue(gpu, policy, tiling):
    """Ragged in every size. N = 701 is stored directly, and the last case has several waves and two bands."""
    for m, n, k in ((17, 72, 520), (301, 701, 2440), (1101, 4168, 392)):
        weight, values = random_weight(gpu, policy, n, k)
        extras = {"bias": random((n,), "fp16"), "residual": random((m, n), "bf16"), "activation": "silu", "alpha": 0.5}
        check(gpu, weight, values, random((m, k), "bf16"), tiled(*tiling), **extras)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("policy", [FP8, lt.PerGroupInt4(None, symmetric=False)], ids=str)
def test_row_scales_round_nothing(gpu, policy, dtype):
    weight, values = random_weight(gpu, policy, 136, 40, scale_type="fp32")
    routes = check(gpu, weight, values, random((70, 40), dtype), tiled(1, 32, 1), precision="fp32", out_dtype="fp32")
    assert routes == ["prefill"]


def test_a_precision_that_forbids_rounding_the_weight_is_kept(gpu):
    weight, values = random_weight(gpu, INT4, 136, 300)
    routes = check(gpu, weight, values, random((200, 300), "bf16"), one_of_each, precision="fp32", out_dtype="fp32")
    assert routes == ["cublaslt"]


@pytest.mark.parametrize("shift", [2, 8, 16])
def test_any_address_of_x_out_and_the_residual(gpu, shift):
    weight, values = random_weight(gpu, INT4, 200, 256)
    x, residual = random((70, 264), "bf16")[:, :256], random((70, 208), "bf16")[:, :200]
    expected, layer = expected_on("prefill", x, values.T, residual=residual), lt.Linear(weight)
    for x_shift, out_shift in ((shift, 0), (0, shift)):
        in_place = gpu.put(residual, out_shift)
        expected.check(gpu.get(layer(gpu.put(x, x_shift), residual=in_place, out=in_place)))
        gpu.assert_guards_intact(in_place)


def test_an_fp16_result_may_pass_its_range_before_the_residual(gpu):
    codes = np.full((64, 128), 12, np.uint8)
    weight = lt.QuantizedWeight.from_codes(INT4, gpu.put(codes), gpu.put(np.ones((64, 1), np.float16)))
    x, residual = np.full((40, 128), 160, np.float16), np.full((40, 64), -60_000, np.float16)
    assert (gpu.get(lt.Linear(weight)(gpu.put(x), residual=gpu.put(residual))) == 21_920).all()


def test_small_activations_keep_their_digits(gpu):
    weight, values = random_weight(gpu, INT4, 64, 256)
    check(gpu, weight, values, random((40, 256), "bf16", scale=1e-30), tiled(1, 32, 1), out_dtype="fp32")


@pytest.mark.parametrize("policy", [INT4, FP8], ids=str)
@pytest.mark.parametrize(
    ("scale", "dtype", "routes"),
    [(1e-30, "bf16", 0), (1e-17, "bf16", 1), (100, "bf16", 1), (1e30, "bf16", 0), (1e7, "fp16", 0)],
)
def test_the_range_of_scales(gpu, policy, scale, dtype, routes):
    weight, values = random_weight(gpu, policy, 64, 256, scale=scale)
    ran = check(gpu, weight, values, random((130, 256), dtype), one_of_each, out_dtype="fp32")
    assert ran.count(gpu.prefill) == routes


@pytest.mark.parametrize("precision", [None, "fp8"])
@pytest.mark.asks_for_fp8
def test_zero_rows_outliers_and_a_nan(gpu, eager_fp8, precision):
    weight, values = random_weight(gpu, INT4, 72, 200)
    x = random((300, 256), "bf16")
    x[:, 200:], x[3, :200], x[5, 17], x[299, 7] = np.nan, 0, 3e4, np.nan  # those past K are not part of x
    result = gpu.get(lt.Linear(weight, precision=precision)(gpu.put(x)[:, :200]))
    assert np.isnan(result[299].astype(np.float32)).all() and not result[3].astype(np.float32).any()
    expected_on("prefill", x[:299, :200], values.T, precision=precision).check(result[:299])


@pytest.mark.parametrize(("rows", "precision"), [(50, None), (300, None), (1100, None), (300, "fp8")])
@pytest.mark.asks_for_fp8
def test_a_chain_of_dependent_launches_on_two_streams_gives_the_same_bits(gpu, eager_fp8, rows, precision):
    """Each layer reads what the one before wrote, and overwrites what that one read."""
    weights = [random_weight(gpu, INT4, 2048, 2048, scale=0.1, seed=seed)[0] for seed in range(2)]
    layers = [lt.Linear(weight, activation="silu", precision=precision) for weight in weights]
    start = gpu.put(random((rows, 2048), "bf16"))
    pairs = [[gpu.put(poisoned((rows, 2048), "bf16")) for _ in range(2)] for _ in range(2)]

    def chain(buffers, after_each=lambda: None):
        lt.cast(start, "bf16", out=buffers[0])
        for step in range(8):
            layers[step % 3 % 2](buffers[step % 2], residual=buffers[step % 2], out=buffers[1 - step % 2])
            after_each()

    chain(pairs[0], gpu.synchronize)
    alone = gpu.get(pairs[0][0])
    assert np.isfinite(alone.astype(np.float32)).all() and layers[0].plan(rows).route == (
        gpu.prefill if gpu.architecture.has_wgmma or not precision else "cublaslt"
    )
    graph, streams = gpu.capture(lambda: chain(pairs[0]))[0], (gpu.stream(), gpu.stream())
    for _ in range(25):
        graph.launch(streams[0])
        with streams[1]:
            chain(pairs[1])
        assert all(gpu.get(pair[0]).tobytes() == alone.tobytes() for pair in pairs)


@pytest.mark.needs("has_wgmma")
def test_the_rule_by_rows_and_its_reasons(gpu):
    weight, _ = random_weight(gpu, INT4, 8192, 1024)
    plans = {rows: lt.Linear(weight, precision="fp8").plan(rows) for rows in (8, 64, 1024)}
    assert [(plan.route, "wide" in plan.choice) for plan in plans.values()] == [
        ("decode", True),
        ("prefill", True),
        ("prefill", False),
    ]
    assert "FP8 gains nothing" in plans[8].describe() and "costs more than FP8 saves" in plans[64].describe()


@pytest.mark.parametrize("precision", [None, "fp8"])
@pytest.mark.needs("has_wgmma")
def test_tuning_serves_the_bucket_where_its_tiles_fit(gpu, cache_dir, precision):
    weight, values = random_weight(gpu, INT4, 8192, 1024)
    x = random((512, 1024), "bf16")
    plan = lt.plan_matmul(gpu.put(x), weight.T, tune="measure", precision=precision)
    assert plan.source == "measured" and "rejected" not in plan.describe()
    expected_on(plan.route, x, values.T, precision=precision).check(gpu.get(plan.execute(gpu.put(x), weight.T)))
    sources = [lt.plan_matmul(gpu.put(x[:rows]), weight.T, precision=precision).source for rows in (511, 257)]
    assert sources == ["cache", "heuristic"]


@pytest.mark.parametrize(
    "settings", [{"warpgroups": 5}, {"tile_m": 40}, {"split": 4}, {"tile_m": 256, "warpgroups": 3}]
)
@pytest.mark.needs("has_wgmma")
def test_bad_settings_never_run(gpu, settings):
    arrays = gpu.put(random((64, 256), "bf16")), random_weight(gpu, INT4, 64, 256)[0].T
    choice = lt.plan_matmul(*arrays).choice
    with pytest.raises(lt.UnsupportedError, match="do not fit"):
        lt.plan_matmul(*arrays, tune=choice | {"settings": choice["settings"] | settings})


@pytest.mark.parametrize("precision", [None, "fp8"])
@pytest.mark.parametrize("policy", [INT4, FP8], ids=str)
@pytest.mark.asks_for_fp8
def test_scratch_is_bounded_whatever_the_weight(gpu, policy, precision):
    m, n, k = 4096, 50_257, 2048
    weight = lt.quantize(gpu.cupy.zeros((n, k), TYPES["fp16"]), policy)
    arrays = {"a": lt.Spec((m, k), "fp16"), "b": weight.T, "residual": lt.Spec((m, n), "fp16"), "activation": "silu"}
    found = lt.plan_matmul(**arrays, precision=precision).candidates()
    for choice in {(each["route"], each["pad"], *each["fused"], "wide" in each): each for each in found[::-1]}.values():
        scratch = lt.plan_matmul(**arrays, precision=precision, tune=choice).scratch_bytes
        assert scratch <= (64 << 20) * (choice["route"] != "prefill") + m * (k + 4) * bool(precision)
