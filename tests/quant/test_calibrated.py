"""`quantize` with a Hessian lowers a layer's error on its inputs, and gives an ordinary weight."""

import numpy as np
import pytest

import pycublaslt as lt
from pycublaslt.policies import CODES
from tests.support.oracle import random

N, K, INT4 = 24, 200, lt.PerGroupInt4(32)
POLICIES = [lt.QuantPolicy(code, size) for code in CODES for size in (None, 32, 256)]
POLICIES += [lt.QuantPolicy(code, size, True) for code in ("int4", "int8") for size in (None, 64)]


def inputs(tokens, seed):
    """Returns correlated features of different sizes. Every seed draws from the same distribution."""
    mixing = np.random.default_rng(0).normal(size=(K, K)) * np.logspace(0, -2, K)[:, None] * np.logspace(-0.5, 0.5, K)
    return np.random.default_rng(seed).normal(size=(tokens, K)) @ mixing


def hessian_of(x):
    return x.T @ x


def row_errors(backend, weight, quantized, x):
    values = backend.get(quantized.dequantize()).astype("f8")
    return np.square(x @ (weight.astype("f8") - values).T).sum(axis=0)


@pytest.mark.parametrize("policy", POLICIES, ids=str)
def test_it_halves_the_error_on_other_inputs(backend, policy):
    weight, x = random((N, K), "fp32"), inputs(1000, 2)
    plain = lt.quantize(backend.put(weight), policy)
    fitted = lt.quantize(backend.put(weight), policy, hessian=backend.put(hessian_of(inputs(2000, 1)).astype("f4")))
    assert row_errors(backend, weight, fitted, x).sum() < 0.5 * row_errors(backend, weight, plain, x).sum()
    assert (fitted.policy, fitted.nbytes, fitted.device) == (plain.policy, plain.nbytes, plain.device)


def test_the_codes_are_those_of_textbook_gptq(backend):
    """The reference updates the remaining weights with the inverse Hessian after each column, in float64."""
    weight, hessian = random((N, K), "fp32"), hessian_of(inputs(2000, 1))
    parts = lt.quantize(backend.put(weight), INT4, scaling="absmax", hessian=hessian).to("cpu").unpack()
    scales = lt.quantize(weight, INT4, scaling="absmax").unpack().scales
    assert np.array_equal(parts.scales, scales)
    inverse = np.linalg.inv(hessian + np.diag(0.1 * hessian.diagonal() + 0.01 * hessian.diagonal().mean()))
    rest, codes = weight.astype("f8"), np.empty((N, K))
    for column in np.argsort(-hessian.diagonal()):
        scale, along = scales[:, column // 32].astype("f8"), inverse[column] / inverse[column, column]
        codes[:, column] = np.clip(np.rint(rest[:, column] / scale), -8, 7)
        rest -= np.outer(rest[:, column] - codes[:, column] * scale, along)
        inverse -= np.outer(inverse[column], along)
    assert np.array_equal(parts.codes, codes + 8)


@pytest.mark.parametrize("dtype", ["fp16", "bf16", "fp64"])
@pytest.mark.parametrize(
    "x",
    [
        inputs(1, 1),
        inputs(5, 1) * 1e150,
        inputs(500, 1) * np.logspace(-30, 30, K),
        inputs(500, 1) * (np.arange(K) % 3),
        np.eye(K),
    ],
    ids=["one token", "huge", "badly scaled", "dead features", "uncorrelated"],
)
def test_no_row_is_worse_on_the_sample_than_without_it(backend, x, dtype):
    weight = random((N, K), dtype)
    weight[0], weight[1, :40] = 0, 0
    runs = (lt.quantize(backend.put(weight), INT4, hessian=each) for each in (hessian_of(x), None))
    fitted, plain = (row_errors(backend, weight, each, x) for each in runs)
    assert (fitted <= plain).all() and fitted.sum() < plain.sum()


def test_each_weight_of_a_stack_has_its_own_hessian_and_zeros_change_nothing(backend):
    weights, hessians = random((2, N, K), "bf16"), np.stack([hessian_of(inputs(500, 1)), np.zeros((K, K))])
    stack = lt.quantize(backend.put(weights), INT4, hessian=backend.put(hessians))
    alone = lt.quantize(weights[0], INT4, hessian=hessians[0]), lt.quantize(weights[1], INT4)
    assert np.array_equal(backend.get(stack.dequantize()), np.stack([each.dequantize() for each in alone]))


def test_torch_tensors_give_the_same_bits(torch):
    weight, hessian = random((N, K), "fp32"), hessian_of(inputs(500, 1))
    found = lt.quantize(torch.from_numpy(weight.T.copy()).T, INT4, hessian=torch.from_numpy(hessian))
    assert np.array_equal(found.dequantize(), lt.quantize(weight, INT4, hessian=hessian).dequantize())


@pytest.mark.gpu
@pytest.mark.parametrize("policy", POLICIES, ids=str)
def test_a_gpu_gives_nearly_every_row_the_bits_of_the_cpu(torch, policy, monkeypatch):
    """Sums in another order can tip one code, which changes the rest of its row."""
    monkeypatch.setattr("pycublaslt.quant.calibrated._SLICE", 50 * K)
    weight, hessian = random((170, K), "fp16"), hessian_of(inputs(500, 1)).astype("f4")
    expected = lt.quantize(weight, policy, hessian=hessian).dequantize()
    with torch.cuda.stream(torch.cuda.Stream()), torch.autocast("cuda"):
        arrays = torch.from_numpy(weight.T.copy()).cuda().T, torch.from_numpy(hessian).cuda()
        found, again = (lt.quantize(arrays[0], policy, hessian=arrays[1]).dequantize().cpu().numpy() for _ in range(2))
    assert np.array_equal(found, again) and (found == expected).all(axis=1).mean() > 0.9


@pytest.mark.parametrize(
    ("hessian", "policy", "message"),
    [
        (np.eye(N), INT4, r"needs \(200, 200\)"),
        (np.ones(K), INT4, r"needs \(200, 200\)"),
        (np.full((K, K), np.nan), INT4, "not finite"),
        (-np.eye(K), INT4, "not positive semidefinite"),
        (np.eye(K, dtype="i4"), INT4, "hessian"),
        (np.eye(K), lt.NoWeightQuant(), "give a policy"),
    ],
)
def test_a_wrong_hessian_is_refused(backend, hessian, policy, message):
    with pytest.raises(lt.Error, match=message):
        lt.quantize(backend.put(random((N, K), "fp32")), policy, hessian=backend.put(hessian))
