"""Experts and grouped GEMMs with FP8 activations, and with batch invariance."""

import functools
import pickle

import numpy as np
import pytest

import pycublaslt as lt
from tests.experts.test_grouped import check_groups
from tests.fuzz.experts import assert_only_rounded, squared_errors
from tests.support.experts import Mixture, assert_close, random_stack, routing
from tests.support.oracle import TYPES, poisoned, random
from tests.support.weights import FP8, INT4

INVARIANT, INVARIANT_FP8 = (lt.AMPConfig(name, batch_invariant=True) for name in ("default", "fp8"))


def in_e4m3(x):
    """Returns the values that rows have once each is quantized by its largest magnitude."""
    x = x.astype(np.float32)
    scales = np.maximum(abs(x).max(axis=1, keepdims=True) / np.float32(448), np.float32(2**-126))
    return (x * (1 / scales)).astype(TYPES["fp8_e4m3"]).astype(np.float32) * scales


@pytest.mark.needs("has_wgmma")
@pytest.mark.parametrize(
    ("policy", "dtype", "k", "options", "formed"),
    [
        (FP8, "bf16", 640, {}, "fp8"),
        (FP8, "fp32", 203, {}, "fp8"),
        (INT4, "bf16", 1096, {}, "fp8"),
        (lt.PerGroupInt4(128, symmetric=False), "fp16", 256, {"scale_type": "fp16"}, "fp8"),
        (lt.PerGroupInt4(32), "bf16", 200, {}, "to fp8"),
        (lt.PerGroupFp4(16), "bf16", 192, {"scale_type": "fp8_e4m3", "global_scale": 0.01}, "to fp8"),
    ],
    ids=str,
)
def test_a_grouped_gemm_in_fp8(backend, policy, dtype, k, options, formed):
    ends = np.cumsum([*range(0, 200, 15), 700, 1])
    stack, values = random_stack(backend, policy, len(ends), 328, k, dtype, **options)
    a = (random((ends[-1] + 9, k)) * np.exp2(np.arange(ends[-1] + 9) % 7 - 3)[:, None]).astype(TYPES[dtype])
    bias = random((len(ends), 328), "fp32", 1)
    arrays = backend.put_all({"a": a, "b": stack.mT, "offsets": ends, "bias": bias, "precision": "fp8"})
    choices = [choice for choice in lt.plan_matmul(**arrays).candidates() if "wide" not in choice]
    assert choices
    for choice in choices:
        lt.matmul(**arrays, out=(out := backend.put(poisoned((len(a), 328), dtype))), tune=choice)
        check_groups(backend.get(out), in_e4m3(a), values.mT, ends, bias, formed=formed, out_dtype=dtype)
        backend.assert_guards_intact(out)


def check_in_fp8(experts, x, ids, weights, copies=1):
    """Three factors are rounded to E4M3, each with a standard deviation of 2.7%, which the norm must show."""
    found = experts.backend.get(
        experts.layer(*(experts.backend.put(np.tile(each, (copies, 1))) for each in (x, ids, weights)))
    )
    exact, squares = (
        np.tile(each, (copies, 1))
        for each in (experts.exact(x, ids, weights), squared_errors(experts, x, ids, weights, x)[0])
    )
    assert_only_rounded(squares, found, exact, TYPES["fp8_e4m3"])
    assert 0.02 < np.linalg.norm(found.astype(np.float64) - exact) / np.linalg.norm(exact) < 0.06
    return found


@pytest.mark.needs("has_wgmma")
@pytest.mark.parametrize("policy", [FP8, INT4], ids=str)
def test_experts_take_fp8_activations_for_many_tokens_and_keep_16_bits_for_few(backend, policy):
    experts = Mixture(backend, policy, 4, 2560, 1024, precision="fp8")
    x, (ids, weights) = random((32, 2560), "bf16"), routing(32, 4, 4)
    ids[5] = -1
    assert not any("wide" in plan.choice for plan in experts.layer.plan(1024, top_k=4))
    assert not check_in_fp8(experts, x, ids, weights, copies=32)[5].any()
    for tokens in (1, 20):
        experts.check(x[:tokens], ids[:tokens], weights[:tokens])


@pytest.mark.needs("has_wgmma")
def test_the_backward_pass_keeps_16_bits(backend):
    experts = Mixture(backend, FP8, 4, 200, 72, gated=False, activation=None, precision=INVARIANT_FP8)
    arrays, dy = (random((40, 200), "bf16"), *routing(40, 2, 4)), random((40, 200), "bf16", 1)
    grads = experts.layer.backward(backend.put(dy), experts.layer.forward_train(*map(backend.put, arrays))[1])
    assert_close(backend.get(grads.input), experts.exact(*arrays, dy)[0], dy.dtype)


@pytest.mark.needs("has_wgmma")
def test_tuning_verifies_candidates_in_fp8(backend, cache_dir):
    experts = Mixture(backend, INT4, 4, 256, 128, biases=True, precision="fp8")
    for plan in experts.layer.build(rows=[128], top_k=2, tune="measure").plan(128):
        assert plan.source == "cache" and "rejected" not in plan.describe()


@pytest.mark.parametrize(
    ("policy", "precision"),
    [
        (None, INVARIANT),
        (INT4, INVARIANT),
        (lt.PerChannelInt8(), INVARIANT),
        pytest.param(FP8, INVARIANT_FP8, marks=pytest.mark.needs("has_wgmma")),
        pytest.param(INT4, INVARIANT_FP8, marks=pytest.mark.needs("has_wgmma")),
    ],
    ids=str,
)
def test_a_tokens_bits_do_not_depend_on_its_batch(backend, policy, precision):
    experts = Mixture(backend, policy, 6, 776, 264, biases=True, precision=precision)
    arrays = random((400, 776), "bf16"), *routing(400, 3, 6)
    whole = check_in_fp8(experts, *arrays) if precision is INVARIANT_FP8 else experts.check(*arrays)
    layer = experts.layer
    if backend.device == "cpu" and policy is None:
        layer = pickle.loads(pickle.dumps(layer))
    for rows in (np.s_[7:8], np.s_[3:5], np.s_[20:9:-1], np.s_[100:170], np.s_[::-1]):
        found = layer(*(backend.put(each[rows].copy()) for each in arrays))
        assert backend.get(found).tobytes() == whole[rows].tobytes()


@pytest.mark.gpu
def test_no_tiling_changes_a_batch_invariant_grouped_gemm(gpu):
    stack, _ = random_stack(gpu, INT4, 3, 200, 1416)
    arrays = gpu.put_all({"a": random((300, 1416), "bf16"), "b": stack.mT, "offsets": np.array([7, 90, 300])})
    multiply = functools.partial(lt.matmul, **arrays, precision=INVARIANT)
    choices = lt.plan_matmul(**arrays, precision=INVARIANT).candidates()
    assert len(choices) > 2 and len({gpu.get(multiply(tune=choice)).tobytes() for choice in choices}) == 1
