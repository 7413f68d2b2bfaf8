"""Stacks of quantized weights."""

import numpy as np
import pytest

import pycublaslt as lt
from pycublaslt.quant import quantizer
from pycublaslt.quant.transfers import Source
from tests.support.oracle import TYPES, random
from tests.support.weights import FP8, INT4, check, random_weight


@pytest.mark.parametrize(
    "policy", [INT4, lt.PerGroupInt4(32, symmetric=False), lt.PerGroupFp4(32), FP8, lt.PerChannelInt8()], ids=str
)
def test_a_stack_has_the_bits_of_its_weights_quantized_singly(backend, policy):
    dense = random((3, 203, 35), "bf16").mT
    stack = lt.quantize(backend.put(dense), policy, scaling="best")
    assert isinstance(stack, lt.QuantizedWeight) and (stack.shape, stack.policy, len(stack)) == (dense.shape, policy, 3)
    singly = [lt.quantize(matrix, policy, scaling="best") for matrix in dense]
    expected = np.stack([each.dequantize() for each in singly])
    assert np.array_equal(backend.get(stack.dequantize()), expected)
    assert np.array_equal(backend.get(stack.mT.dequantize()), expected.mT)
    assert np.array_equal(stack.to("cpu")[-1].unpack().codes, singly[2].unpack().codes)
    assert stack.nbytes <= 3 * (singly[0].nbytes + 256)


@pytest.mark.parametrize("policy", [INT4, lt.PerGroupInt4(256, symmetric=False), FP8], ids=str)
def test_halves_are_quantized_straight_into_their_interleaved_form(backend, policy, monkeypatch):
    monkeypatch.setattr(quantizer, "_BATCH_ELEMENTS", 2 * 264 * 300)  # so that the last batch is short
    halves = [random((5, 264, 300), "bf16", seed) * (np.arange(300) % 7 + 1).astype(TYPES["bf16"]) for seed in range(2)]
    both = quantizer.quantized_stack([Source("weight", backend.put(half)) for half in halves], policy, "best")
    found = backend.get(both.dequantize()).reshape(5, -1, 2, 8, 300)
    for index, half in enumerate(halves):
        singly = [lt.quantize(matrix, policy).dequantize() for matrix in half]
        assert np.array_equal(found[:, :, index].reshape(half.shape), singly)
    halves[1][3, 17, 9] = np.nan
    with pytest.raises(lt.ArgumentError, match=r"weight\[3, 17, 9\] is nan"):
        lt.quantize(backend.put(halves[1]), policy)


def test_each_weight_keeps_its_zero_points_order_and_global_scale_and_outlives_the_stack(backend):
    kinds = [(False, {}), (True, {"reordered": True}), (True, {"global_scale": 0.25})]
    made = [random_weight(backend, lt.PerGroupInt4(32, symmetric), 70, 136, **each) for symmetric, each in kinds]
    stack, values = lt.QuantizedWeight.stack(weight for weight, _ in made), np.stack([each for _, each in made])
    assert np.array_equal(backend.get(stack.dequantize()), values)
    weights, transposed = list(stack), stack.mT[1]
    del stack
    assert transposed.shape == (136, 70)
    for weight, exact in zip(weights, values, strict=True):
        check(backend, weight, exact, random((3, 136), "bf16"))


def test_a_stack_is_saved_as_a_layer_for_each_weight(backend, tmp_path):
    stack = lt.quantize(backend.put(random((12, 8, 64))), lt.PerGroupInt4(32))
    lt.save_checkpoint({"experts.{}.up": stack, "head": lt.Linear(stack[0])}, tmp_path)
    checkpoint = lt.load_checkpoint(tmp_path, backend.device)
    assert list(checkpoint) == [*(f"experts.{e}.up" for e in range(12)), "head"]
    assert np.array_equal(backend.get(checkpoint.stack("experts.{}.up").dequantize()), backend.get(stack.dequantize()))


def test_a_stack_is_not_saved_or_loaded_in_part(tmp_path):
    stack = lt.quantize(random((2, 8, 64)), FP8)
    with pytest.raises(lt.ArgumentError, match="where its weights' numbers go"):
        lt.save_checkpoint({"experts": stack}, tmp_path)
    with pytest.raises(lt.ArgumentError, match=r"e\.1 twice"):
        lt.save_checkpoint({"e.{}": stack, "e.1": lt.Linear(stack[0])}, tmp_path)
    lt.save_checkpoint(
        {"e.0": lt.Linear(stack[0]), "e.2": lt.Linear(stack[1]), "d.0": lt.Linear(random((2, 2)))}, tmp_path
    )
    for pattern, message in (
        ("e.{}", r"lacks e\.1"),
        ("f.{}", r"lacks f\.0"),
        ("d.{}", "is dense"),
        ("e", "numbers go"),
    ):
        with pytest.raises(lt.Error, match=message):
            lt.load_checkpoint(tmp_path, "cpu").stack(pattern)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda s: s[2], "2 weights"),
        (lambda s: s[0:1], "one integer"),
        (lambda s: s.T, "use mT"),
        (lambda s: s.unpack(), "index it first"),
        (lambda s: s.narrow(0, 0, 1), "index it first"),
        (lambda s: lt.QuantizedWeight.concat([s, s]), "index it first"),
        (lambda s: lt.QuantizedWeight.stack([s, s]), "index it first"),
        (lambda s: lt.QuantizedWeight.stack([]), "list of quantized weights"),
        (lambda s: lt.QuantizedWeight.stack([s[0], s[1].narrow(0, 0, 4)]), "0 and 1 differ in their shape"),
        (lambda s: lt.QuantizedWeight.stack([s[0], lt.quantize(random((8, 16)), FP8)]), "differ in their policy"),
        (lambda s: lt.Linear(s), "must be a matrix"),
        (lambda s: lt.matmul(random((2, 3, 16)), s.mT), "use grouped_matmul"),
        (lambda s: lt.quantize(np.zeros((0, 8, 16), "f4"), INT4), "has shape"),
        (lambda s: lt.quantize(np.where(np.arange(24) == 17, np.inf, 1).reshape(2, 3, 4), INT4), r"\[1, 1, 1\] is inf"),
    ],
)
def test_refusals(attempt, message):
    with pytest.raises(lt.Error, match=message):
        attempt(lt.quantize(random((2, 8, 16)), INT4))


def test_a_stack_allows_only_what_all_its_weights_scales_do(backend):
    weights = [random_weight(backend, INT4, 64, 128, scale=scale) for scale in (1, 1e9)]
    stack = lt.QuantizedWeight.stack([weight for weight, _ in weights])
    check(backend, stack[1], weights[1][1], random((200, 128), "bf16"))
