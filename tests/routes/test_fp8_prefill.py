"""Quantized weights with FP8 activations."""

import numpy as np
import pytest

import pycublaslt as lt
from tests.support.oracle import TYPES, Expected, poisoned, random
from tests.support.weights import (
    FP8,
    INT4,
    check,
    expected_on,
    one_of_each,
    random_codes,
    random_weight,
    tiled,
    values_of,
)

FAST = lt.AMPConfig("fp8", fast_accumulation=True)
FORMATS = [
    (INT4, "bf16"),
    (lt.PerGroupInt4(128, symmetric=False), "fp16"),
    (lt.PerGroupInt4(32, symmetric=False), "fp32"),
    (lt.PerGroupInt4(None), "fp32"),
    (lt.PerGroupFp4(128), "bf16"),
    (lt.PerGroupFp4(16), "fp8_e4m3"),
    (FP8, "fp32"),
    (lt.QuantPolicy("fp8_e4m3", 128), "fp32"),
    (lt.QuantPolicy("fp8_e4m3", 64), "bf16"),
]


def narrowed(found):
    return one_of_each([choice for choice in found if "wide" not in choice])


def lossless(backend, policy, scale_type, m, n, k, positive=False):
    """A weight and an x that E4M3 holds exactly, so that only the sums can be wrong."""
    parts = random_codes(policy, n, k, scale_type, global_scale=2.0**-6 if scale_type == "fp8_e4m3" else None)
    scales = parts["scales"].astype(np.float64)
    parts["scales"] = ((1 if positive else np.sign(scales)) * 2 ** np.rint(np.log2(abs(scales)))).astype(
        TYPES[scale_type]
    )
    if positive:
        parts["codes"] = parts["codes"] % 4 + 12 if policy.code == "int4" else parts["codes"] % 8 + 0x70
    x = random((m, k), "fp8_e4m3", mean=150 * positive, scale=50).astype(np.float32)
    x[:, 0] = 448
    x = (x * 2.0 ** (np.arange(m)[:, None] % 7 - 10)).astype(TYPES["bf16"])
    return lt.QuantizedWeight.from_codes(policy, **backend.put_all(parts)), values_of(policy, **parts), x


@pytest.mark.parametrize(("policy", "scale_type"), FORMATS, ids=str)
@pytest.mark.asks_for_fp8
def test_every_format_on_every_route(backend, policy, scale_type):
    expected_routes = {backend.route, *["prefill"] * (backend.device == "cuda" and backend.architecture.has_wgmma)}
    for m, n, k in ((37, 104, 1100), (37, 1, 7)):
        weight, values, x = lossless(backend, policy, scale_type, m, n, k)
        routes = check(backend, weight, values, x, narrowed, precision="fp8", formed="fp8", out_dtype="bf16")
        assert set(routes) == expected_routes
    weight, values = random_weight(backend, policy, 104, 1100, scale_type=scale_type, global_scale=0.37)
    check(backend, weight, values, random((37, 1100), "bf16"), narrowed, precision="fp8")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("policy", "precision", "tiling"),
    [
        (INT4, "fp8", (3, 128, 1)),
        (INT4, "fp8", (2, 192, 1)),
        (INT4, "fp8", (2, 80, 2)),
        (INT4, FAST, (2, 256, 1)),
        (INT4, FAST, (3, 128, 2)),
        (FP8, "fp8", (3, 128, 1)),
        (FP8, FAST, (4, 96, 1)),
    ],
    ids=str,
)
@pytest.mark.asks_for_fp8
def test_tilings_with_the_whole_epilogue(gpu, policy, precision, tiling):
    for m, n, k in ((301, 701, 2440), (1101, 4168, 392)):
        weight, values, x = lossless(gpu, policy, "bf16", m, n, k)
        extras = {"bias": random((n,), "fp32"), "residual": random((m, n), "bf16"), "activation": "gelu", "alpha": 0.5}
        check(gpu, weight, values, x, tiled(*tiling), precision=precision, formed="fp8", out_dtype="bf16", **extras)


@pytest.mark.gpu
@pytest.mark.parametrize("policy", [INT4, lt.PerGroupInt4(64), FP8], ids=str)
@pytest.mark.asks_for_fp8
def test_long_sums_far_from_zero_are_promoted_unless_the_user_opts_out(gpu, policy):
    weight, values, x = lossless(gpu, policy, "bf16", 40, 64, 28_672, positive=True)
    check(gpu, weight, values, x, narrowed, precision="fp8", formed="fp8", out_dtype="fp32")
    arrays = {"a": gpu.put(x), "b": weight.T, "precision": FAST, "out_dtype": "fp32"}
    (choice,) = tiled(1, 32, 1)(lt.plan_matmul(**arrays).candidates())
    assert (gpu.get(lt.matmul(**arrays, tune=choice)) < 0.98 * x.astype(np.float64) @ values.T).all()


@pytest.mark.parametrize("policy", [INT4, FP8], ids=str)
@pytest.mark.parametrize("dtype", ["fp16", "fp32"])
@pytest.mark.asks_for_fp8
def test_other_activation_types_layouts_and_reordered_columns(backend, policy, dtype):
    for reordered, x in ((True, random((2, 40, 333), dtype)[:, :39]), (False, random((333, 40), dtype).T)):
        weight, values = random_weight(backend, policy, 70, 333, reordered=reordered)
        check(backend, weight, values, x, narrowed, precision="fp8", bias=random((70,), dtype), activation="relu")


@pytest.mark.asks_for_fp8
def test_rows_of_any_size_and_rows_of_zeros_each_keep_their_digits(backend):
    parts = random_codes(lt.PerGroupInt4(64), 64, 256, "fp32")
    parts["scales"] *= np.float32(2) ** -(np.arange(64, dtype=np.float32)[:, None] ** 0.9)
    parts["scales"][5], parts["scales"][6, 1:] = 0, 0
    weight = lt.QuantizedWeight.from_codes(lt.PerGroupInt4(64), **backend.put_all(parts))
    values = values_of(lt.PerGroupInt4(64), **parts)
    assert check(backend, weight, values, random((40, 256), "bf16"), narrowed, precision="fp8")


@pytest.mark.gpu
@pytest.mark.needs("has_wgmma")
def test_a_row_with_very_uneven_scales_is_never_rounded_to_fp8(gpu):
    parts = random_codes(INT4, 64, 256)
    parts["scales"][3, 1] *= 1e-5
    weight, values = lt.QuantizedWeight.from_codes(INT4, **gpu.put_all(parts)), values_of(INT4, **parts)
    x = random((300, 256), "bf16")
    x[:, :128] = 0
    assert check(gpu, weight, values, x, narrowed, precision="fp8") == ["prefill"]  # which scales the sums
    plan = lt.plan_matmul(gpu.put(x), weight.T, precision=FAST)
    assert all("wide" in choice for choice in plan.candidates()) and "differ too much" in plan.describe()


@pytest.mark.parametrize("policy", [INT4, FP8], ids=str)
@pytest.mark.asks_for_fp8
def test_activations_are_narrowed_only_with_leave_and_many_rows(backend, eager_fp8, policy):
    weight, values = random_weight(backend, policy, 72, 256)
    x = random((300, 256), "bf16")
    allowed = lt.Linear(weight, precision="fp8")
    expected_on("prefill", x[:20], values.T).check(backend.get(allowed(backend.put(x[:20]))))
    check(backend, weight, values, x, one_of_each)
    with pytest.raises(AssertionError):
        expected_on("prefill", x, values.T).check(backend.get(allowed(backend.put(x))))
    for choice in narrowed(allowed.plan(300).candidates()):
        if backend.device == "cuda":
            with pytest.raises(lt.UnsupportedError):
                lt.matmul(backend.put(x), weight.T, tune=choice)


@pytest.mark.asks_for_fp8
def test_the_backward_pass_keeps_16_bits(backend, eager_fp8):
    weight, values = random_weight(backend, INT4, 72, 256)
    layer, x, dy = lt.Linear(weight, precision=FAST), random((300, 256), "bf16"), random((300, 72), "bf16")
    y, saved = layer.forward_train(backend.put(x), out=backend.put(poisoned((300, 72), "bf16")))
    Expected(x, values.T, precision="fp8").check(backend.get(y))
    expected_on(backend.route, dy, values).check(backend.get(layer.backward(backend.put(dy), saved).input))


@pytest.mark.needs("has_fp8")
def test_what_could_never_be_narrowed_is_refused(backend):
    x = backend.put(random((300, 128), "bf16"))
    with pytest.raises(lt.UnsupportedError, match="int8"):
        lt.Linear(random_weight(backend, lt.PerChannelInt8(), 128, 128)[0], precision="fp8")(x)
    with pytest.raises(lt.UnsupportedError, match="pass b.T"):
        lt.matmul(x, random_weight(backend, INT4, 128, 128)[0], precision="fp8")
