"""AMPConfig, FP8 and INT8."""

import numpy as np
import pytest

import pycublaslt as lt
from pycublaslt.binding import ComputeType
from tests.support import oracle
from tests.support.oracle import TYPES, Expected, check_matmul, poisoned, random

E4, E5 = "fp8_e4m3", "fp8_e5m2"


@pytest.mark.parametrize(
    ("precision", "capability", "compute", "cublas", "answers"),
    [
        ("default", (9, 0), "fp32", "32F", (False, False, False)),
        ("fp32", (9, 0), "fp32", "32F", (False, False, False)),
        ("TF32", 8.0, "fp32", "32F_FAST_TF32", (True, False, False)),
        ("fp16", "90", "fp16", "32F_FAST_16F", (True, True, True)),
        ("bf16", 9, "bf16", "32F_FAST_16BF", (True, True, False)),
        ("fp8", 8.9, E4, "32F", (True, True, False)),
        ("auto", 12.0, "bf16", "32F_FAST_16BF", (True, True, False)),
        ("auto", (7, 5), "fp16", "32F_FAST_16F", (True, True, True)),
        ("auto", 61, "fp32", "32F", (False, False, False)),
    ],
)
def test_the_queries(precision, capability, compute, cublas, answers):
    amp = lt.AMPConfig(precision)
    assert amp.compute_type("fp32", capability) is lt.dtype(compute)
    assert amp.cublas_compute_type(np.float32, capability) is ComputeType[f"COMPUTE_{cublas}"]
    queries = amp.use_tensor_cores, amp.use_reduced_precision, amp.use_loss_scaling
    assert tuple(query(capability=capability) for query in queries) == answers


def test_auto_narrows_float32_only_and_a_missing_precision_is_an_error():
    amp = lt.AMPConfig()
    assert amp == lt.AMPConfig(lt.Precision.AUTO)
    assert [str(amp.compute_type(name)) for name in ("fp64", "fp32", "fp16", "int8")] == [
        "fp64",
        "bf16",
        "fp16",
        "int8",
    ]
    assert amp.cublas_compute_type("int8") is ComputeType.COMPUTE_32I
    for precision, capability in (("fp8", 8.6), ("bf16", 7.5), ("tf32", 7.0)):
        with pytest.raises(lt.UnsupportedError, match="needs compute capability"):
            lt.AMPConfig(precision).compute_type("fp32", capability)
    with pytest.raises(lt.ArgumentError, match="^capability"):
        amp.use_tensor_cores("Hopper")


@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16", "bf16", "fp8"])
@pytest.mark.asks_for_fp8
def test_describe_shows_the_precision(backend, precision):
    spec = lt.Spec((64, 64), "fp32", device=backend.device)
    assert f"products in {precision}" in lt.plan_matmul(spec, spec, precision=lt.AMPConfig(precision)).describe()


def scales(kind, m, n, k):
    blocks = -(-k // 128)
    shapes = {
        "none": (None, None),
        "one": ((), (1,)),
        "rows": ((m, 1), (1, n)),
        "rows of a only": ((m, 1), None),
        "one and columns": ((1, 1), (1, n)),
        "vector blocks": ((m, blocks), (blocks, n)),
        "square blocks": ((m, blocks), (blocks, -(-n // 128))),
        "rows and square blocks": ((m, 1), (blocks, -(-n // 128))),
        "blocks of b only": (None, (blocks, n)),
    }[kind]
    made = {name: shape for name, shape in zip(("a_scale", "b_scale"), shapes) if shape is not None}
    return {name: np.asarray(np.exp(random(shape, seed=len(made) + len(shape))) / 8) for name, shape in made.items()}


def check_candidates(backend, a, b, misalign=0, **keywords):
    expected = Expected(a, b, **keywords)
    arrays = {name: backend.put(v, misalign * ("scale" in name)) for name, v in {"a": a, "b": b, **keywords}.items()}
    for choice in lt.plan_matmul(**arrays).candidates():
        expected.check(backend.get(lt.matmul(**arrays, tune=choice)))


KINDS = ["none", "one", "rows", "rows of a only", "one and columns"]
BLOCK_KINDS = ["vector blocks", "square blocks", "rows and square blocks", "blocks of b only"]


@pytest.mark.parametrize("kind", KINDS + BLOCK_KINDS)
@pytest.mark.parametrize(("m", "n", "k"), [(64, 256, 128), (32, 384, 384), (128, 256, 640), (17, 131, 259), (1, 1, 1)])
@pytest.mark.asks_for_fp8
def test_fp8_with_every_kind_of_scale(backend, kind, m, n, k):
    a, w = random((m, k), E4), random((n, k), E4, 1)
    check_candidates(backend, a, w.T, **scales(kind, m, n, k))
    extras = {"bias": random((n,), "bf16"), "activation": "gelu", "alpha": 0.5}
    check_candidates(backend, np.asfortranarray(a), w.T.copy(), misalign=4, **scales(kind, m, n, k), **extras)


@pytest.mark.parametrize("out_dtype", ["bf16", "fp16", "fp32"])
@pytest.mark.parametrize("types", [(E4, E4), (E4, E5), (E5, E4), (E5, E5)])
@pytest.mark.asks_for_fp8
def test_fp8_pairs(backend, types, out_dtype):
    a, b = random((48, 96), types[0]), random((40, 96), types[1], 1).T
    extras = {"bias": random((40,), "fp32"), "c": random((48, 40), out_dtype), "beta": -1.0}
    check_candidates(backend, a, b, **scales("one", 48, 40, 96), **extras, out_dtype=out_dtype)


@pytest.mark.parametrize("kind", ["one", "rows", "square blocks"])
@pytest.mark.asks_for_fp8
def test_fp8_in_batches(backend, kind):
    a, b = random((3, 20, 160), E4), random((3, 144, 160), E4, 1).swapaxes(1, 2)
    check_candidates(backend, a, b, **scales(kind, 20, 144, 160))
    check_candidates(backend, a, b[0], **scales(kind, 20, 144, 160))


@pytest.mark.parametrize(("dtype", "kind"), [(E4, "one"), (E4, "rows"), ("bf16", "none")])
@pytest.mark.parametrize(("out_dtype", "n"), [(E4, 64), (E4, 37), (E5, 64)])
@pytest.mark.asks_for_fp8
def test_fp8_output_divides_by_its_scale_and_saturates(backend, dtype, kind, out_dtype, n):
    a, b = random((32, 64), dtype), random((n, 64), dtype, 1).T
    keywords = scales(kind, 32, n, 64) | {"bias": random((n,), "bf16"), "out_dtype": out_dtype}
    largest = abs(Expected(a, b, **keywords).value).max()
    keywords["out_scale"] = np.float32([largest / lt.dtype(out_dtype).max / 2])
    expected, arrays = Expected(a, b, **keywords), backend.put_all({"a": a, "b": b, **keywords})
    for choice in lt.plan_matmul(**arrays, amax_out=backend.put(np.float32([0]))).candidates():
        amax = backend.put(np.float32([1e9]))
        expected.check(backend.get(lt.matmul(**arrays, amax_out=amax, tune=choice)))
        np.testing.assert_allclose(backend.get(amax), largest, rtol=2**-8)


@pytest.mark.parametrize("kind", ["one", "rows", "square blocks"])
@pytest.mark.asks_for_fp8
def test_long_fp8_sums_far_from_zero_mean_are_promoted(backend, kind):
    a, b = random((16, 28672), E4, mean=3), random((128, 28672), E4, 1, mean=3).T
    check_candidates(backend, a, b, **scales(kind, 16, 128, 28672), out_dtype="fp32")


@pytest.mark.gpu
@pytest.mark.asks_for_fp8
def test_fast_accumulation_takes_effect(gpu, cache_dir):
    a, b = random((128, 8192), E4, mean=3), random((128, 8192), E4, 1, mean=3).T
    placed, fast = (gpu.put(a), gpu.put(b)), lt.AMPConfig(fast_accumulation=True)
    plan = lt.plan_matmul(*placed, precision=fast, out_dtype="fp32", tune="measure")
    exact = a.astype(np.float64) @ b.astype(np.float64)
    assert 2**-8 < np.linalg.norm(gpu.get(plan.execute(*placed)) - exact) / np.linalg.norm(exact) < 0.5
    assert "own width" in plan.describe()
    assert lt.plan_matmul(*placed, out_dtype="fp32").source == "heuristic"


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
@pytest.mark.parametrize("shapes", [((64, 256), (256, 96)), ((17, 259), (259, 131)), ((2, 3, 9, 40), (3, 40, 24))])
@pytest.mark.asks_for_fp8
def test_fp8_precision_quantizes_on_the_fly(backend, dtype, shapes):
    a, b = random(shapes[0], dtype), random(shapes[1], dtype, 1)
    a[..., 1, :], a[..., 2, :], b[..., 3] = 0, a[..., 2, :] * 1e4, b[..., 3] / 1e4
    for left, right in ((a, b), (np.asfortranarray(a), np.asfortranarray(b))):
        check_candidates(backend, left, right, precision="fp8", bias=random(shapes[1][-1:], dtype), activation="relu")
    result = backend.get(lt.matmul(backend.put(a), backend.put(b), precision="fp8")).astype(np.float64)
    exact = a.astype(np.float64) @ b.astype(np.float64)
    assert not result[..., 1, :].any()
    assert np.linalg.norm(result - exact) > 0.01 * np.linalg.norm(exact)


def integers(*shape):
    return np.random.default_rng(shape).integers(-128, 128, shape, dtype=np.int8)


@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
@pytest.mark.parametrize(
    "shapes",
    [
        ((17, 16), (16, 16)),
        ((1, 1), (1, 1)),
        ((33, 4099), (4099, 35)),
        ((5, 130, 256), (5, 256, 136)),
        ((70_000, 16), (16, 8)),
    ],
)
def test_int8_is_exact(backend, shapes, orders):
    a, b = integers(*shapes[0]).copy(orders[0]), integers(*shapes[1]).copy(orders[1])
    a[..., 0, :], b[..., 0] = -128, -128
    exact, placed = a.astype(np.float64) @ b.astype(np.float64), (backend.put(a), backend.put(b))
    for choice in lt.plan_matmul(*placed).candidates():
        result = backend.get(lt.matmul(*placed, tune=choice))
        assert result.dtype == np.int32 and np.array_equal(result, exact)


def test_int8_adds_to_int32(backend):
    a, b, c = integers(9, 20), integers(20, 7), np.full((9, 7), 2**30 + 1, np.int32)
    total = backend.put(c)
    lt.matmul(backend.put(a), backend.put(b), c=total, out=total)
    assert np.array_equal(backend.get(total), a.astype(np.int64) @ b + c)


@pytest.mark.parametrize("out_dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("kind", ["none", "one", "rows"])
def test_int8_with_scales_to_a_float(backend, kind, out_dtype):
    extras = {"alpha": 0.01, "out": poisoned((33, 40), out_dtype), "out_dtype": out_dtype}
    check_matmul(backend, integers(33, 100), integers(100, 40), **scales(kind, 33, 40, 100), **extras)
    extras |= {"bias": random((40,)), "activation": "silu"}
    check_matmul(backend, integers(33, 100), integers(100, 40), **scales(kind, 33, 40, 100), **extras)


@pytest.mark.parametrize(
    "keywords",
    [
        {"a": integers(40, 300), "b": integers(300, 200)},
        {"a": integers(40, 300), "b": integers(300, 200), "out_dtype": "bf16", **scales("rows", 40, 200, 300)},
        {"a": random((70, 300), E4), "b": random((300, 200), E5), **scales("square blocks", 70, 200, 300)},
        {"a": random((64, 256), E4), "b": random((256, 64), E4), "out_dtype": E4, "out_scale": np.float32([1])},
        {"a": random((70, 300), "bf16"), "b": random((300, 200), "bf16"), "precision": "fp8"},
    ],
)
@pytest.mark.asks_for_fp8
def test_narrow_types_can_be_tuned(backend, cache_dir, keywords):
    plan = lt.plan_matmul(**backend.put_all(keywords), tune="measure")
    assert plan.source == "measured" and "rejected" not in plan.describe()


FP8_PAIR = {"a": random((4, 256), E4), "b": random((256, 6), E4)}
INT8_PAIR = {"a": integers(4, 8), "b": integers(8, 6)}
WIDE_PAIR = {"a": random((4, 256)), "b": random((256, 6))}


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        (FP8_PAIR | {"a_scale": random((4, 3))}, r"a_scale has shape \(4, 3\).*\(4, 1\) or \(4, 2\)"),
        (FP8_PAIR | {"b_scale": random((6, 1))}, r"b_scale has shape \(6, 1\)"),
        (FP8_PAIR | {"a_scale": random((4, 2)), "precision": "bf16"}, "block scales need FP8"),
        (
            FP8_PAIR | {"a_scale": random((4, 2)), "precision": lt.AMPConfig(fast_accumulation=True)},
            "fast_accumulation",
        ),
        (FP8_PAIR | {"b": random((256, 6), "bf16")}, "must match"),
        (WIDE_PAIR | {"a_scale": random((4, 2))}, r"a_scale has shape \(4, 2\)"),
        pytest.param(
            WIDE_PAIR | {"a_scale": random((4, 1)), "precision": "fp8"},
            "its own scales",
            marks=pytest.mark.needs("has_fp8"),
        ),
        (WIDE_PAIR | {"precision": lt.AMPConfig("bf16", fast_accumulation=True)}, "fast_accumulation"),
        (WIDE_PAIR | {"out_dtype": "int32"}, "^out_dtype"),
        (INT8_PAIR | {"alpha": 2}, "float out_dtype"),
        (INT8_PAIR | {"bias": random((6,))}, "float out_dtype"),
        (INT8_PAIR | {"activation": "relu"}, "float out_dtype"),
        (INT8_PAIR | {"precision": "bf16"}, "exactly"),
        (INT8_PAIR | {"out_dtype": "int8"}, "^out_dtype"),
        ({"a": np.zeros((1, 1 << 17), np.int8), "b": np.zeros((1 << 17, 1), np.int8)}, "overflow"),
        ({"a": np.zeros((2, 2), np.uint8), "b": np.zeros((2, 2), np.uint8)}, "or int8"),
    ],
)
def test_refusals(backend, keywords, message):
    with pytest.raises(lt.Error, match=message):
        lt.matmul(**backend.put_all(keywords))


def test_the_oracle_notices_a_wrong_element():
    a, b = random((16, 64), "bf16"), random((64, 16), "bf16")
    expected = oracle.Expected(a, b)
    result = expected.value.astype(a.dtype)
    result[3, 3] += 0.05 * abs(expected.value).max()
    with pytest.raises(AssertionError, match="1 of 256"):
        expected.check(result)


def held_by_fp8(shape, seed):
    """Rows that E4M3 holds exactly once their largest value, 448 times a power of two, has set their scale."""
    values = random(shape, "fp8_e4m3", seed, scale=50).astype(np.float32)
    values[:, seed] = 448
    return (values * 2.0 ** (np.arange(shape[0])[:, None] % 5 - 10)).astype(TYPES["bf16"])


@pytest.mark.asks_for_fp8
def test_fp8_products_of_values_that_it_holds_meet_the_tight_bound(backend):
    x, weight = held_by_fp8((64, 1024), 0), held_by_fp8((256, 1024), 1)
    arrays, expected = (backend.put(x), backend.put(weight).T), Expected(x, weight.T, formed="fp8", out_dtype="bf16")
    for choice in lt.plan_matmul(*arrays, precision="fp8").candidates():
        expected.check(result := backend.get(lt.matmul(*arrays, precision="fp8", tune=choice)))

    # A fault that hides in the bound for rounded operands.
    result[0, np.argsort(abs(expected.value[0]))[128:160]] = 0
    Expected(x, weight.T, precision="fp8").check(result)
    with pytest.raises(AssertionError, match="elements are wrong"):
        expected.check(result)
