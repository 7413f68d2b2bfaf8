"""The formula: types, shapes and epilogues."""

import json

import numpy as np
import pytest

import pycublaslt as lt
from tests.support import oracle
from tests.support.oracle import Expected, check_matmul, poisoned, random

FLOATS = ["fp64", "fp32", "fp16", "bf16"]


@pytest.mark.parametrize("out_dtype", FLOATS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_every_pair_of_types(backend, dtype, out_dtype):
    a, b = random((3, 40, 72), dtype), random((3, 72, 56), dtype, scale=0.1)
    check_matmul(backend, a, b, out_dtype=out_dtype)
    extras = {"c": random((3, 40, 56), out_dtype), "bias": random((56,), out_dtype), "activation": "gelu"}
    check_matmul(backend, a, b, out_dtype=out_dtype, alpha=1.5, beta=-0.5, **extras)


@pytest.mark.parametrize("precision", ["default", "fp32", "tf32", "fp16", "bf16", "auto"])
def test_a_precision_changes_the_products_and_nothing_else_does(backend, precision):
    a, b = random((128, 256)), random((256, 128))
    result = backend.get(check_matmul(backend, a, b, precision=precision))
    exact = a.astype(np.float64) @ b
    error = np.linalg.norm(result - exact) / np.linalg.norm(exact)
    low, high = {"tf32": (1e-4, 1e-3), "fp16": (1e-4, 1e-3), "bf16": (1e-3, 5e-3), "auto": (1e-3, 5e-3)}.get(
        precision, (0, 1e-6)
    )
    assert low < error < high


@pytest.mark.parametrize(
    ("dtype", "precision"), [("fp16", "bf16"), ("bf16", "fp16"), ("bf16", "tf32"), ("fp64", "auto")]
)
def test_precisions_on_other_operands(backend, dtype, precision):
    check_matmul(backend, random((32, 64), dtype), random((64, 24), dtype), precision=precision)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((16,), (16,)),
        ((16,), (16, 8)),
        ((8, 16), (16,)),
        ((16,), (3, 16, 8)),
        ((2, 3, 8, 16), (16,)),
        ((2, 5, 16), (16, 8)),
        ((5, 16), (3, 16, 8)),
        ((2, 1, 5, 16), (1, 3, 16, 8)),
        ((1, 1, 5, 16), (16, 8)),
        ((1, 16), (16, 8)),
        ((8, 16), (16, 1)),
        ((8, 1), (1, 8)),
        ((1, 1), (1, 1)),
    ],
)
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_shapes_follow_numpy(backend, a_shape, b_shape, dtype):
    a, b = random(a_shape, dtype), random(b_shape, dtype, seed=1)
    check_matmul(backend, a, b)
    shape = (np.zeros(a_shape) @ np.zeros(b_shape)).shape
    bias = random(b_shape[-1:], dtype, seed=2) if len(b_shape) > 1 else None
    check_matmul(backend, a, b, c=random(shape, dtype, seed=3), bias=bias, out=poisoned(shape, dtype))


@pytest.mark.parametrize("activation", oracle.ACTIVATIONS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_every_candidate_computes_the_published_formula(backend, dtype, activation):
    """Fused or not, alpha scales only the product, and the bias runs along N of a square result."""
    a, b = random((64, 64), dtype), random((64, 64), dtype, seed=1, scale=0.2).T
    arrays = {"bias": random((64,), dtype), "c": random((64, 64), dtype, 2), "residual": random((64, 64), dtype, 3)}
    options = {"alpha": -1.5, "beta": 0.5, "activation": activation}
    expected, placed = Expected(a, b, **arrays, **options), backend.put_all({"a": a, "b": b, **arrays})
    for choice in lt.plan_matmul(**placed, **options).candidates():
        plan = lt.plan_matmul(**placed, **options, tune=json.loads(json.dumps(choice)))
        assert (plan.source, plan.choice, plan.route) == ("given", choice, backend.route)
        expected.check(backend.get(plan.execute(**placed)))


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("extra", ["bias", "c", "residual"])
def test_either_output_order(backend, order, extra):
    addend = random((32,) if extra == "bias" else (32, 32), "bf16", 2).copy(order)
    out = poisoned((32, 32), "bf16").copy(order)
    check_matmul(backend, random((32, 32), "bf16"), random((32, 32), "bf16", 1), out=out, **{extra: addend})


@pytest.mark.parametrize(("a_shape", "b_shape"), [((), ()), ((24, 1), (1, 40)), ((1,), (1, 40)), ((2, 24, 1), (1, 1))])
def test_scales_and_amax(backend, a_shape, b_shape):
    a, b = random((2, 24, 32), "bf16"), random((32, 40), "bf16")
    scales = {"a_scale": random(a_shape, mean=3), "b_scale": random(b_shape, seed=1), "out_scale": np.float32([4])}
    placed, amax = backend.put_all({"a": a, "b": b, **scales}), backend.put(np.float32([1e9]))
    expected = Expected(a, b, out_dtype="fp32", **scales)
    expected.check(backend.get(lt.matmul(**placed, amax_out=amax, out_dtype="fp32")))
    np.testing.assert_allclose(backend.get(amax), abs(expected.unscaled).max(), rtol=1e-6)


def test_alpha_and_beta_default_to_the_planned_values(backend):
    a, b, c = random((8, 8)), random((8, 8), seed=1), random((8, 8), seed=2)
    placed = backend.put_all({"a": a, "b": b, "c": c})
    plan = lt.plan_matmul(**placed, alpha=2, beta=3)
    Expected(a, b, c=c, alpha=2, beta=3).check(backend.get(plan.execute(**placed)))
    Expected(a, b, c=c, alpha=-1, beta=3).check(backend.get(plan.execute(**placed, alpha=np.float32(-1))))
    Expected(a, b, c=c, alpha=2, beta=0.5).check(backend.get(plan.bind(**placed, beta=0.5)()))
    Expected(a, b, c=c).check(backend.get(lt.matmul(**placed)))


@pytest.mark.parametrize("activation", oracle.ACTIVATIONS)
def test_a_nan_spoils_its_own_row_only(backend, activation):
    a = random((16, 24), "bf16")
    a[3, 5] = np.nan
    result = backend.get(lt.matmul(backend.put(a), backend.put(random((24, 16), "bf16")), activation=activation))
    assert np.array_equal(np.isnan(result.astype(np.float32)), np.outer(np.arange(16) == 3, np.ones(16, bool)))


def test_fp16_may_overflow_before_the_epilogue_is_done(backend):
    a, b = np.full((8, 8), 100, np.float16), np.full((8, 8), 100, np.float16)
    placed = backend.put_all({"a": a, "b": b, "bias": np.full(8, -60000, np.float16)})
    for choice in lt.plan_matmul(**placed, activation="silu").candidates():
        assert (backend.get(lt.matmul(**placed, activation="silu", tune=choice)) == 20000).all()


def test_plans_from_specs(backend):
    a, w = random((20, 48), "fp16"), random((32, 48), "fp16")
    specs = lt.Spec((20, 48), "fp16", device=backend.device), lt.Spec((32, 48), np.float16, device=backend.device).T
    plan = lt.plan_matmul(*specs)
    Expected(a, w.T).check(backend.get(plan.execute(backend.put(a), backend.put(w.T))))
    assert all(word in plan.describe() for word in (backend.route, "(20, 32, 48)", "heuristic", "declined"))
    assert backend.route in lt.registered_routes()


def test_a_bound_call_follows_its_arrays_and_repeats_its_bits(backend):
    a, b = random((24, 1001), "bf16"), random((1001, 33), "bf16")
    x, w = backend.put(a), backend.put(b)
    plan = lt.plan_matmul(x, w, activation="silu")
    step = plan.bind(x, w)
    first = backend.get(step())
    Expected(a, b, activation="silu").check(first)
    assert step() is step.out
    assert backend.get(step()).tobytes() == first.tobytes() == backend.get(plan.execute(x, w)).tobytes()
    lt.matmul(backend.put(random((24, 8), "bf16")), backend.put(random((8, 1001), "bf16")), out=x)
    Expected(backend.get(x), b, activation="silu").check(backend.get(step()))


@pytest.mark.parametrize("bias_type", ["fp32", "bf16"])
def test_a_bias_beyond_the_results_range_is_added_whole(backend, bias_type):
    a, b = np.full((16, 16), 64, np.float16), np.full((16, 16), -60, np.float16)
    arrays = backend.put_all({"a": a, "b": b, "bias": np.full(16, 69_632, oracle.TYPES[bias_type])})
    for choice in lt.plan_matmul(**arrays).candidates():
        assert (backend.get(lt.matmul(**arrays, tune=choice)) == 8192).all()
