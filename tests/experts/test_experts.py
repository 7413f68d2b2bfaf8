"""`Experts`, with each pitfall that users have reported of such kernels."""

import pickle

import numpy as np
import pytest

import pycublaslt as lt
from pycublaslt.runtime import compiler
from pycublaslt.runtime.launch import kernel_launches
from tests.support.backends import Host
from tests.support.experts import Mixture, assert_close, random_stack, routing
from tests.support.oracle import TYPES, poisoned, random
from tests.support.weights import FP8, INT4

COUNT, WIDTH, INNER = 11, 200, 72
KINDS = {
    "dense": {"policy": None},
    "dense, fp16, biases": {"policy": None, "dtype": "fp16", "biases": True, "activation": "gelu"},
    "dense, fp32, clamped": {"policy": None, "dtype": "fp32", "biases": True, "activation": lt.ClampedSwiglu(1, 1.5)},
    "dense, fp64, no gate": {"policy": None, "dtype": "fp64", "gated": False, "activation": "relu"},
    "int4": {"policy": INT4},
    "int4, act-order": {"policy": lt.PerGroupInt4(32, symmetric=False), "order_seed": 1, "activation": "gelu_erf"},
    "int4, fp32, clamped": {"policy": INT4, "dtype": "fp32", "biases": True, "activation": lt.ClampedSwiglu(0.75)},
    "int4, fp32, clamped output": {
        "policy": INT4,
        "dtype": "fp32",
        "activation": lt.ClampedSwiglu(0.5, 1, up_offset=0, mode="output"),
    },
    "int4, soft caps": {
        "policy": INT4,
        "activation": lt.ClampedSwiglu(1, 1.5, up_offset=-0.5, mode="soft", up_limit=2),
    },
    "dense, fp64, soft caps": {"policy": None, "dtype": "fp64", "activation": lt.ClampedSwiglu(0.5, mode="soft")},
    "int4, squared ReLU": {"policy": INT4, "gated": False, "activation": "relu2"},
    "fp8, no gate or activation": {"policy": FP8, "gated": False, "activation": None},
    "int8, halves apart": {"policy": lt.PerChannelInt8(), "inner": 35, "activation": None},
}


def mixture(backend, policy=INT4, **options):
    return Mixture(backend, policy, **{"count": COUNT, "width": WIDTH, "inner": INNER} | options)


def inputs(tokens, top_k=3, dtype="bf16"):
    return random((tokens, WIDTH), dtype), *routing(tokens, top_k, COUNT)


@pytest.mark.parametrize("kind", KINDS)
def test_both_passes(backend, kind):
    experts = mixture(backend, **KINDS[kind])
    experts.check(*inputs(1, dtype=experts.dtype))
    x, ids, weights = inputs(70, 5, experts.dtype)
    experts.check(x, ids, weights)
    ids[3], ids[5, 1], dy = -1, COUNT, random(x.shape, experts.dtype, 9)
    weights = weights.astype(np.promote_types(np.float32, x.dtype))
    y, saved = experts.layer.forward_train(*map(backend.put, (x, ids, weights)))
    assert_close(backend.get(y), experts.exact(x, ids, weights), x.dtype)
    dx, dw = experts.exact(x, ids, weights, dy)
    grads = experts.layer.backward(backend.put(dy), saved)
    assert (grads.input.dtype, grads.weights.dtype) == (x.dtype, weights.dtype)
    assert_close(backend.get(grads.input), dx, x.dtype)
    assert_close(backend.get(grads.weights).ravel(), dw.ravel(), x.dtype)
    assert not backend.get(grads.weights)[3].any()


@pytest.mark.parametrize(("need", "other"), [("input", "weights"), ("weights", "input")])
def test_one_gradient_alone_is_the_same(backend, need, other):
    layer, dy = mixture(backend).layer, backend.put(random((9, WIDTH), "bf16", 9))
    _, saved = layer.forward_train(*map(backend.put, inputs(9)))
    alone, both = layer.backward(dy, saved, needs=[need]), layer.backward(dy, saved)
    assert getattr(alone, other) is None
    assert np.array_equal(backend.get(getattr(alone, need)), backend.get(getattr(both, need)))


def test_ids_that_name_no_expert_are_skipped_with_their_weights(backend):
    x, ids, weights = inputs(6)
    ids = ids.astype(np.int64)
    ids[0], ids[1, :2], ids[2, 1], ids[3, 0] = (-1, COUNT, -(2**63)), (2**32, 2**32 + 1), 2**31, -(2**32) + 2
    weights[(ids < 0) | (ids >= COUNT)] = np.nan
    assert not mixture(backend).check(x, ids, weights)[0].any()


@pytest.mark.parametrize(
    ("policy", "top_k", "weights_type"), [(None, 1, "fp64"), (INT4, 7, "bf16"), (FP8, 16, "fp16"), (INT4, 17, "fp32")]
)
def test_one_token_needs_no_sorting(backend, policy, top_k, weights_type):
    experts = mixture(backend, policy, count=20, width=1160, inner=392, biases=True)
    x, (ids, weights) = random((1, 1160), "bf16"), routing(1, top_k, 20)
    ids, weights = ids.astype(np.int64).repeat(2, 1)[:, ::2], weights.astype(TYPES[weights_type])
    experts.check(x, ids, weights)
    if backend.device == "cuda":
        unsorted = {plan.choice["route"] == "token decode" for plan in experts.layer.plan(1, top_k=top_k)}
        assert unsorted == {top_k <= 16}
    ids[0, -1], weights[0, -1], h = 2**32, np.nan, backend.put(x)
    experts.layer(h, backend.put(ids), backend.put(weights), residual=h, out=h)
    assert_close(backend.get(h), experts.exact(x, ids, weights) + x, x.dtype)
    backend.assert_guards_intact(h)


@pytest.mark.parametrize("tokens", [1, 2, 400])
def test_every_pair_may_go_to_one_expert_and_an_id_twice_counts_twice(backend, tokens):
    x, ids, weights = inputs(tokens)
    mixture(backend).check(x, np.full_like(ids, COUNT - 1), weights)


def test_nan_in_a_row_in_scratch_or_in_an_idle_expert_changes_no_other_row(backend):
    experts, (x, ids, weights) = mixture(backend, None), inputs(40)
    ids[ids == 4] = -1
    clean, arrays = experts.check(x, ids, weights), {}
    for name in ("gate", "up", "down"):
        values = experts.values[name].astype(x.dtype)
        values[4] = np.nan
        arrays[name] = backend.put(values)
    layer = lt.Experts(**arrays)
    layer(*map(backend.put, (poisoned(x.shape, "bf16"), np.abs(ids), weights)))
    x[7], ids[7] = np.nan, 0
    found = backend.get(layer(*map(backend.put, (x, ids, weights))))
    assert np.isnan(found[7]).all() and np.array_equal(np.delete(found, 7, 0), np.delete(clean, 7, 0))


@pytest.mark.parametrize("shape", [(0, 3), (4, 0)])
def test_no_tokens_and_no_slots(backend, shape):
    experts, arrays = mixture(backend), inputs(*shape)
    experts.check(*arrays)
    y, saved = experts.layer.forward_train(*map(backend.put, arrays))
    grads = experts.layer.backward(y, saved)
    assert grads.weights.shape == shape and not backend.get(grads.input).any()


def test_many_pairs_sort_stably_so_bits_repeat(backend):
    experts = mixture(backend, count=70, width=64, inner=16)
    arrays = random((1501, 64), "bf16"), *routing(1501, 7, 70)
    first = experts.check(*arrays)
    _, saved = experts.layer.forward_train(*map(backend.put, arrays))
    assert np.array_equal(backend.get(saved.arrays["places"]).ravel(), arrays[1].argsort(None, "stable").argsort())
    assert np.array_equal(first, experts.check(*arrays))


@pytest.mark.parametrize(
    ("policy", "count", "tokens", "top_k"),
    [(INT4, 8, 16, 2), (INT4, 70, 37, 6), (FP8, 256, 32, 8), (None, 257, 3, 11), (INT4, 512, 64, 4), (INT4, 513, 5, 2)],
    ids=str,
)
def test_the_first_gemm_sorts_a_few_pairs_itself(backend, policy, count, tokens, top_k):
    experts, x = mixture(backend, policy, count=count, width=648, inner=40), random((tokens, 648), "bf16")
    ids, weights = routing(tokens, top_k, count)
    ids = ids.astype(np.int64)
    ids[1:, 0], ids[::3, 1], ids[0, 0], ids[1, 1] = count - 1, -1, count, 2**32  # several tiles, and skipped pairs
    experts.check(x, ids, weights)
    y, saved = experts.layer.forward_train(*map(backend.put, (x, ids, weights)))
    assert_close(backend.get(y), experts.exact(x, ids, weights), x.dtype)
    is_known = (ids >= 0) & (ids < count)
    places = np.where(is_known, ids, count).argsort(None, "stable").argsort().reshape(ids.shape)
    assert np.array_equal(backend.get(saved.arrays["places"]), np.where(is_known, places, -1))
    assert np.array_equal(backend.get(saved.arrays["ends"])[:, 0], np.bincount(ids[is_known], minlength=count).cumsum())
    if backend.device == "cuda":
        (work,) = experts.layer._choosing(top_k)._passes(experts.layer._operation, tokens, "bf16", False, None)
        launches = kernel_launches(work.program(each.unloaded for each in work.decisions(load=False)))
        assert ("sort_pairs" in {each.kernel.name for each in launches}) == (count > 512)


@pytest.mark.parametrize("weights_type", ["bf16", "fp16", "fp64"])
def test_any_leading_axes_strides_and_type_of_routing_weights(backend, weights_type):
    experts, (x, ids, weights) = mixture(backend), inputs(24, 6)
    arrays = (each.reshape(4, 6, -1)[:, :5] for each in (x, ids.astype(np.int64), weights.astype(TYPES[weights_type])))
    x, ids, weights = (each[..., ::2] if each.shape[-1] == 6 else each for each in arrays)
    exact, out = experts.exact(x, ids, weights), backend.put(poisoned((5, 4, WIDTH)).swapaxes(0, 1))
    experts.layer(*map(backend.put, (x, ids, weights)), residual=backend.put(x[0, 0]), out=out, out_dtype="fp32")
    assert_close(backend.get(out), exact + x[0, 0].astype(np.float64), x.dtype)
    backend.assert_guards_intact(out)
    one = experts.layer(*(backend.put(each[1, 2]) for each in (x, ids, weights)))
    assert_close(backend.get(one), exact[1, 2], x.dtype)


def test_a_bound_call_in_place_follows_its_ids(backend):
    experts, (x, ids, weights) = mixture(backend), inputs(5)
    h, placed_ids = backend.put(x), backend.put(ids)
    step = experts.layer.bind(h, placed_ids, backend.put(weights), residual=h, out=h)
    for shift in range(2):
        before, placed_ids[...] = backend.get(h), backend.put(ids + shift)
        assert_close(backend.get(step()), experts.exact(before, ids + shift, weights) + before, x.dtype)


@pytest.mark.gpu
def test_a_graph_replays_with_other_ids(gpu):
    experts, (x, ids, weights) = mixture(gpu), inputs(20)
    arrays, stream = [gpu.put(each) for each in (x, ids, weights)], gpu.stream()
    experts.layer(*arrays)
    graph, y = gpu.capture(lambda: experts.layer(*arrays))
    for others in (ids[::-1].copy(), np.zeros_like(ids), ids - 5):
        gpu.copy(arrays[1], gpu.put(others), stream)
        graph.launch(stream)
        assert_close(gpu.get(y), experts.exact(x, others, weights), x.dtype)


def test_gpt_oss_ends_in_half_a_chunk_and_clamps(backend):
    experts = mixture(
        backend, lt.PerGroupFp4(32), count=3, width=320, inner=192, activation=lt.ClampedSwiglu(), biases=True
    )
    x = random((9, 320), "bf16", scale=5)
    assert (abs(x.astype(np.float64) @ experts.values["up"][0].T) > 7).any()
    experts.check(x, *routing(9, 2, 3))


def test_a_row_may_overflow_fp16_where_the_weighted_sum_does_not(backend):
    up, down = np.eye(8, dtype="f2")[None] * 300, np.eye(8, dtype="f2")[None] * 300
    layer = lt.Experts(None, backend.put(up), backend.put(down), activation=None)
    y = layer(*map(backend.put, (np.ones((1, 8), "f2"), np.zeros((1, 1), "i4"), np.full((1, 1), 1 / 16, "f4"))))
    assert (backend.get(y) == np.float16(90_000 / 16)).all()


@pytest.mark.gpu
def test_rows_and_weights_past_two_billion_elements(gpu):
    cupy, (tokens, top_k, width, count) = gpu.cupy, (33_000, 8, 8192, 9)
    experts, (ids, weights) = (
        mixture(gpu, None, count=count, width=width, inner=8, gated=False),
        routing(tokens, top_k, count),
    )
    spaced = cupy.empty((count, (1 << 28) + 8), "u2")[:, : width * 8]
    spaced[...] = experts.arrays["up"].view("u2").reshape(count, -1)
    x = random((8, width), "bf16")
    up = spaced.reshape(count, 8, width).view(x.dtype)
    assert up.strides[0] * (count - 1) > 1 << 32
    tiled = cupy.tile(gpu.put(x).view("u2"), (tokens // 8, 1)).view(x.dtype)
    y = lt.Experts(None, up, experts.arrays["down"])(tiled, gpu.put(ids), gpu.put(weights))
    assert_close(gpu.get(y[-8:]), experts.exact(x, ids[-8:], weights[-8:]), x.dtype)
    lt.release_scratch()


def test_scratch_grows_with_the_pairs_and_not_with_the_experts(backend):
    def scratch(count, tokens):
        return mixture(backend, None, count=count).layer.build(rows=[tokens], top_k=2).state_bytes

    assert scratch(64, 512) - scratch(4, 512) <= 1024
    assert scratch(4, 1024) <= 2 * scratch(4, 512) <= 2048 * 2 * (WIDTH + 2 * INNER + 8)


@pytest.mark.gpu
def test_after_building_no_call_compiles(gpu, monkeypatch):
    experts = mixture(gpu, lt.PerGroupInt4(64), count=6, width=1280, inner=64)
    experts.layer.build(100, top_k=2)
    monkeypatch.delattr(compiler, "cached_cubin")
    for tokens in (1, 4, 7, 13, 30, 100):
        ids, weights = routing(tokens, 2, 6)
        experts.check(random((tokens, 1280), "bf16"), ids.astype(np.int64), weights.astype(TYPES["bf16"]))


@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize("policy", [None, INT4], ids=str)
def test_tuning_takes_every_product_through_the_cache(backend, cache_dir, policy, tokens):
    experts = mixture(backend, policy, biases=True)
    experts.layer.build(rows=[tokens], top_k=3, tune="measure")
    plans = experts.layer.plan(tokens)
    assert len(plans) == 2
    assert all(plan.source == "cache" and "rejected" not in plan.describe() for plan in plans)
    experts.check(*inputs(tokens))


def test_a_dense_layer_pickles_and_follows_its_arrays():
    experts = mixture(Host(), None)
    experts.arrays["down"][...] *= 2
    experts.values["down"] *= 2
    experts.check(*inputs(3), layer=pickle.loads(pickle.dumps(experts.layer)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"up": None}, "only the gate"),
        ({"down": random((3, 16))}, r"^down has shape .*\[E, H, I\]"),
        ({"gate": random((2, 8, 16))}, r"^gate has shape .* must have \(3, 8, 16\)"),
        ({"up": random_stack(Host(), INT4, 3, 16, 8)[0]}, "^up has shape"),
        ({"down_bias": random((16,))}, "^down_bias has shape"),
        ({"up": np.zeros((3, 8, 16), "i1")}, "^up is int8"),
        ({"gate": None, "gate_bias": random((3, 8))}, "^gate is None"),
        ({"gate": None, "activation": lt.ClampedSwiglu()}, "^gate is None"),
        ({"activation": "tanh"}, "^activation"),
        ({"precision": "fp8"}, "^precision"),
        ({"ids": np.zeros((4, 2), "f4")}, "^ids is float32; it must be int32 or int64"),
        ({"ids": None}, "^ids: got None"),
        ({"ids": np.zeros((5, 2), "i4")}, "^ids has shape"),
        ({"weights": random((4, 3))}, "^ids has shape"),
        ({"weights": np.zeros((4, 2), "i4")}, "^weights is int32"),
        ({"x": random((4, 8))}, "^x has shape"),
        ({"x": random((4, 16), "fp16")}, "^x is fp16 but"),
        ({"residual": random((3, 16))}, "^residual has shape"),
    ],
)
def test_refusals(changes, message):
    made = {"gate": random((3, 8, 16)), "up": random((3, 8, 16)), "down": random((3, 16, 8))}
    called = {"x": random((4, 16)), "ids": np.zeros((4, 2), "i4"), "weights": random((4, 2)), "residual": None}
    (called if changes.keys() <= called.keys() else made).update(changes)
    with pytest.raises(lt.Error, match=message):
        lt.Experts(**made)(**called)


@pytest.mark.parametrize("value", [0, -1.0, float("nan"), 1e39, "7"])
def test_a_clamp_is_a_positive_number(value):
    with pytest.raises(lt.ArgumentError, match=r"^limit"):
        lt.ClampedSwiglu(value)


@pytest.mark.parametrize("field", [{"mode": "Soft"}, {"up_limit": 0}, {"up_offset": float("inf")}], ids=str)
def test_a_clamps_other_fields_are_checked(field):
    with pytest.raises(lt.ArgumentError, match=f"^{min(field)}"):
        lt.ClampedSwiglu(**field)
