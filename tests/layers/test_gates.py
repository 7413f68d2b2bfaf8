"""Gated layers, alone and in an MLP."""

import gc
import pickle
import weakref

import numpy as np
import pytest

import pycublaslt as lt
from pycublaslt.runtime.devices import get_device
from tests.layers.test_backward import close, eps, term_error
from tests.routes.test_described_gpus import partial_sums
from tests.support import oracle
from tests.support.gates_and_norms import STEEPEST, Subject, extreme_rows, gains
from tests.support.oracle import random
from tests.support.weights import FP8, INT4, expected_on, one_of_each, random_weight, tiled

POLICIES = [INT4, FP8, lt.PerGroupFp4(16), lt.QuantPolicy("int8", 64, True), lt.PerGroupInt4(32, symmetric=False)]


@pytest.mark.parametrize("activation", oracle.ACTIVATIONS)
@pytest.mark.parametrize("dtype", ["fp64", "fp32", "bf16", "fp16"])
def test_dense_weights(backend, dtype, activation):
    subject = Subject(backend, 35, 72, None, dtype, activation=activation, biases=(dtype, dtype))
    for shape in ((72,), (2, 33, 72), (0, 72)):
        subject.check(random(shape, dtype), residual=random((*shape[:-1], 35), dtype, 1))


@pytest.mark.parametrize("rows", [1, 13, 200])
@pytest.mark.parametrize(("policy", "activation"), list(zip(POLICIES, oracle.ACTIVATIONS[::-1])), ids=str)
def test_every_code_and_activation_on_every_route(backend, policy, activation, rows):
    dtype = "fp16" if policy is FP8 else "bf16"
    biases = {"silu": (None, None), "gelu": (None, "fp32"), "relu": (dtype, None)}.get(activation, (dtype, dtype))
    subject = Subject(backend, 200, 328, policy, dtype, activation=activation, biases=biases)
    subject.check(random((rows, 328), dtype), one_of_each)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 7, 32])
def test_every_tiling_of_the_decode_kernel_with_a_norm_and_a_gate(gpu, rows):
    subject = Subject(gpu, 2056, 1024, INT4, biases=("bf16", "bf16"), gain=gains(1024))
    plans = subject.check(random((rows, 1024), "bf16"), lambda found: [c for c in found if c["route"] == "decode"])
    assert len(plans) > 2


@pytest.mark.gpu
@pytest.mark.parametrize("tiling", [(2, 32, 2), (2, 128, 1), (3, 64, 1)])
@pytest.mark.parametrize("out_dtype", ["bf16", "fp32"])
def test_tilings_of_the_prefill_kernel(gpu, tiling, out_dtype):
    subject = Subject(gpu, 328, 1024, INT4, biases=("bf16", "bf16"))
    subject.check(random((171, 1024), "bf16"), tiled(*tiling), out_dtype=out_dtype)


@pytest.mark.parametrize("policy", [None, INT4, FP8])
@pytest.mark.asks_for_fp8
def test_with_a_norm_and_fp8_activations(backend, eager_fp8, policy):
    subject = Subject(backend, 136, 400, policy, gain=gains(400), precision="fp8")
    subject.check(random((300, 400), "bf16"), one_of_each)


@pytest.mark.parametrize(
    ("n", "weight_options"),
    [
        (101, ({}, {})),
        (64, ({"reordered": True}, {"reordered": True})),
        (64, ({"global_scale": 0.5}, {"global_scale": 3.0})),
        (64, ({"global_scale": 0.5}, {"global_scale": 0.5})),
        (64, ({"scale_type": "fp32"}, {})),
    ],
)
def test_weights_that_differ_in_what_one_kernel_needs(backend, n, weight_options):
    subject = Subject(backend, n, 256, INT4, gain=gains(256), weight_options=weight_options)
    for rows in (3, 140):
        subject.check(random((rows, 256), "bf16"), residual=random((rows, n), "bf16", 1))


@pytest.mark.parametrize("policy", [None, INT4])
def test_extreme_rows(backend, policy):
    Subject(backend, 64, 512, policy, gain=gains(512)).check(extreme_rows(512, "bf16"))


@pytest.mark.parametrize("rows", [2, 200])
@pytest.mark.parametrize("quantized", [False, True])
def test_a_gate_may_exceed_fp16_where_the_result_does_not(backend, quantized, rows):
    gate, up, x = (
        np.full(shape, value, "f2") for shape, value in (((64, 128), 7), ((64, 128), 7 / 2**14), ((rows, 128), 128))
    )
    weights = [backend.put(each) for each in (gate, up / 64)]
    gate, up = (lt.quantize(each, FP8) for each in weights) if quantized else weights
    y = backend.get(lt.Gated(lt.Linear(gate, activation="relu"), lt.Linear(up))(backend.put(x)))
    np.testing.assert_allclose(y, 128 * 128 * 7 * 7 / 64, rtol=0.07 if quantized else 1e-3)


@pytest.mark.parametrize("rows", [1, 16, 256])
@pytest.mark.parametrize("policy", [None, INT4])
def test_half_a_decoder_block_in_place(backend, policy, rows):
    subject, x = Subject(backend, 384, 256, policy, gain=gains(256)), random((rows, 256), "bf16")
    weight, values = random_weight(backend, INT4, 256, 384, seed=5)
    mlp, stream = lt.MLP(subject.layer(), lt.Linear(weight)), backend.put(x)
    subject.check(x)
    hidden = backend.get(mlp.up(backend.put(x)))
    assert mlp(stream, residual=stream, out=stream) is stream
    expected_on(mlp.plan(rows, residual=True)[1].route, hidden, values.T, residual=x).check(backend.get(stream))
    backend.assert_guards_intact(stream)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "kernels"), [(1, 2), (8, 2), (1024, 3)])
def test_an_mlp_takes_two_launches_and_no_array_of_both_halves(gpu, rows, kernels):
    gated = Subject(gpu, 4096, 512, INT4, gain=gains(512)).layer()
    mlp = lt.MLP(gated, lt.Linear(random_weight(gpu, INT4, 512, 4096)[0])).build(rows=[rows], residual=True)
    x = gpu.put(random((rows, 512), "bf16"))
    assert gpu.kernel_count(lambda: mlp(x, residual=x, out=x)) == kernels
    assert mlp.state_bytes <= 2 * rows * (4096 + 512) + 1024 + partial_sums(gated.plan(rows).route, get_device(0))


def test_one_copy_of_the_weights_remains_and_gives_the_halves_back(backend):
    subject = Subject(backend, 72, 256, POLICIES[-1], biases=("bf16", None))
    gated, originals = subject.layer(), [weakref.ref(weight) for weight in subject.weights]
    codes = [weight.to("cpu").unpack().codes for weight in subject.weights]
    subject.weights.clear()
    gc.collect()
    assert [original() for original in originals] == [None, None]
    for half, expected in zip((gated.gate, gated.up), codes):
        assert np.array_equal(half.weight.to("cpu").unpack().codes, expected)
    assert (gated.gate.activation, gated.up.activation, gated.up.bias) == ("silu", None, None)
    assert gated.gate.bias is subject.placed_biases[0]


def test_a_pickle_gives_the_same_results(backend):
    gated, x = (
        Subject(backend, 64, 128, gain=gains(128), eps=0.3).layer(),
        backend.put(random((3, 128), "bf16")),
    )
    assert np.array_equal(backend.get(pickle.loads(pickle.dumps(gated))(x)), backend.get(gated(x)))


class GateDerivative:
    """At the exact pre-activations. Those that a layer saves are rounded, by `relative` of their terms' sizes."""

    def __init__(self, subject, x, dy, dy_size=None):
        self.x, dy, self.weights = x.astype("f8"), dy.astype("f8"), [each.astype("f8") for each in subject.values]
        halves = [(w, 0 if bias is None else bias.astype("f8")) for w, bias in zip(self.weights, subject.biases)]
        gate, up = (self.x @ w.T + bias for w, bias in halves)
        gate_size, up_size = (abs(self.x) @ abs(w.T) + abs(bias) for w, bias in halves)
        activated, dy_size = oracle.activate(subject.activation, gate), abs(dy) if dy_size is None else dy_size
        self.hidden, self.hidden_size = activated * up, STEEPEST * (gate_size * abs(up) + abs(gate) * up_size)
        self.dz = dy * up * oracle.slope(subject.activation, gate), dy * activated
        # No activation's second derivative exceeds 1, but for ReLU's.
        self.sizes = dy_size * (STEEPEST * up_size + abs(up) * gate_size), dy_size * STEEPEST * gate_size

    def check(self, get, dx, grads, relative):
        exact = sum(dz @ w for dz, w in zip(self.dz, self.weights))
        close(get(dx), exact, sum(size @ abs(w) for size, w in zip(self.sizes, self.weights)), relative)
        for name, dz, size in zip(("gate", "up"), self.dz, self.sizes) if grads else ():
            close(get(getattr(grads, name).weight), dz.T @ self.x, size.T @ abs(self.x), relative)
            close(get(getattr(grads, name).bias), dz.sum(0), size.sum(0), relative)


@pytest.mark.parametrize("activation", [None, "gelu", "gelu_erf", "silu"])
@pytest.mark.parametrize(("policy", "dtype"), [(None, "fp64"), (None, "fp32"), (None, "bf16"), (INT4, "fp16")])
def test_gradients(backend, policy, dtype, activation):
    subject = Subject(backend, 72, 40, policy, dtype, activation=activation, biases=(dtype, dtype))
    layer, x, dy = subject.layer(), random((67, 40), dtype), random((67, 72), dtype, 1)
    y, saved = layer.forward_train(backend.put(x))
    derivative, relative = GateDerivative(subject, x, dy), 2 * term_error(dtype)
    close(backend.get(y), derivative.hidden, derivative.hidden_size, relative)
    grads = layer.backward(backend.put(dy), saved)
    derivative.check(backend.get, grads.input, None if policy else grads, relative)
    only = layer.backward(backend.put(dy), saved, needs=["input"])
    assert [name for name, value in vars(only).items() if value is not None] == ["input"]


@pytest.mark.parametrize("keep_hidden", [False, True])
@pytest.mark.parametrize("policy", [None, INT4])
def test_gradients_of_an_mlp(backend, policy, keep_hidden):
    subject, down = (
        Subject(backend, 72, 40, policy, "fp16", biases=("fp16", "fp16")),
        random((40, 72), "fp16", scale=0.1),
    )
    mlp = lt.MLP(subject.layer(), lt.Linear(backend.put(down)), keep_hidden=keep_hidden)
    x, dy = random((67, 40), "fp16"), random((67, 40), "fp16", 1)
    grads = mlp.backward(backend.put(dy), mlp.forward_train(backend.put(x))[1])
    dy, down, relative = dy.astype("f8"), down.astype("f8"), 2 * term_error("fp16") + eps(np.float16)
    derivative = GateDerivative(subject, x, dy @ down, abs(dy) @ abs(down))
    derivative.check(backend.get, grads.input, None if policy else grads.up, relative)
    close(backend.get(grads.down.weight), dy.T @ derivative.hidden, abs(dy.T) @ derivative.hidden_size, relative)


def test_gradients_accumulate(backend):
    subject = Subject(backend, 24, 16, None, "fp64", biases=("fp64", "fp64"))
    layer, x, dy = subject.layer(), backend.put(random((9, 16), "fp64")), backend.put(random((9, 24), "fp64"))
    saved = layer.forward_train(x)[1]
    once, twice = layer.backward(dy, saved), layer.backward(dy, saved, accumulate_into=layer.backward(dy, saved))
    for half, part in ((half, part) for half in ("gate", "up") for part in ("weight", "bias")):
        single, double = (backend.get(getattr(getattr(grads, half), part)) for grads in (once, twice))
        np.testing.assert_allclose(double, 2 * single, atol=1e-12)


def test_halves_that_do_not_match_get_clear_errors(backend):
    def linear(n=16, dtype="bf16", policy=None, **options):
        weight = backend.put(random((n, 128), dtype))
        return lt.Linear(lt.quantize(weight, policy) if policy else weight, **options)

    norm = lt.RMSNorm(backend.put(gains(128)))
    for up, message in (
        (linear(24), r"differ in their shape: \(16, 128\) and \(24, 128\)"),
        (linear(dtype="fp16"), "differ in their format: bf16 and fp16"),
        (linear(policy=INT4), "differ in their format"),
        (linear(precision="fp8"), "differ in their precision"),
        (linear(tune="measure"), "differ in their tune"),
        (linear(activation="silu"), "only the gate may"),
        (linear(norm=norm), "up has a norm; give it to the Gated"),
    ):
        with pytest.raises(lt.ArgumentError, match=message):
            lt.Gated(linear(), up)
    with pytest.raises(lt.ArgumentTypeError, match="up: got .*; pass a Linear"):
        lt.Gated(linear(), linear().weight)
    with pytest.raises(lt.ArgumentError, match=r"gain has shape \(64,\)"):
        lt.Gated(linear(), linear(), norm=lt.RMSNorm(backend.put(gains(64))))
    if backend.device == "cuda":
        with pytest.raises(lt.ArgumentError, match="differ in their device: cuda:0 and cpu"):
            lt.Gated(linear(), lt.Linear(random((16, 128), "bf16")))


def test_the_oracle_tells_the_halves_apart(backend):
    subject, x = Subject(backend, 64, 128, INT4), random((4, 128), "bf16")
    subject.values.reverse()
    with pytest.raises(AssertionError, match="elements are wrong"):
        subject.check(x)
