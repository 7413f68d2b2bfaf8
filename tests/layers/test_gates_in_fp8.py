"""A dense gated layer's backward pass in FP8, whose gate kernel quantizes what it forms."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import pycublaslt as lt
from pycublaslt.runtime.launch import kernel_launches
from tests.support import oracle
from tests.support.gates_and_norms import Subject, poison_scratch
from tests.support.oracle import random

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


def in_fp8(values, code, doubt=0):
    """Each row as FP8 holds it, and how far off each element may be: one near a tie can round either way."""
    scales = np.maximum(abs(values).max(1, keepdims=True) / float(ml_dtypes.finfo(code).max), 2.0**-126)
    limit = float(ml_dtypes.finfo(code).max)
    low, middle, high = (
        np.clip(values / scales * (1 + sign * (doubt + 2.0**-20)), -limit, limit).astype(code).astype("f8") * scales
        for sign in (-1, 0, 1)
    )
    return middle, abs(high - low) + doubt * abs(middle)


def check_product(actual, *terms, earlier=0):
    """Of the sum of `gradient @ value.T` over `terms`, whose factors come from `in_fp8`."""
    exact = earlier + sum(a @ b.T for (a, _), (b, _) in terms)
    slack = sum(da @ abs(b.T) + abs(a) @ db.T + da @ db.T + 2**-8 * abs(a) @ abs(b.T) for (a, da), (b, db) in terms)
    bound = slack + 2 * float(ml_dtypes.finfo(actual.dtype).eps) * (abs(exact) + abs(earlier)) + 2.0**-24
    assert (abs(actual.astype("f8").reshape(exact.shape) - exact) <= bound).all()


def formed(backend, saved, prefix, activation, dy):
    """The two gradients and the result, from what the forward pass saved, in its type."""
    gate, up = (backend.get(saved.arrays[f"{prefix}{half}.preactivation"]) for half in ("gate", "up"))
    dtype, (gate, up) = gate.dtype, (each.astype("f8").reshape(dy.shape) for each in (gate, up))
    activated = oracle.activate(activation, gate)
    results = dy * up * oracle.slope(activation, gate), dy * activated, activated * up
    return [each.astype(dtype).astype("f8") for each in results]


def uneven(shape, dtype, seed):
    """Rows and columns of very different sizes, so that a scale in the wrong place shows."""
    rows, columns = (2.0 ** np.random.default_rng(seed).integers(-3, 3, size) for size in ((*shape[:-1], 1), shape[-1]))
    return (random(shape, "fp64", seed) * rows * columns / 2).astype(oracle.TYPES[dtype])


def forward_and_backward(backend, layer, x, dy, **options):
    saved = layer.forward_train(backend.put(x))[1]
    if backend.device == "cuda":
        poison_scratch()
    return saved, layer.backward(backend.put(dy), saved, **options)


@pytest.mark.parametrize(
    ("leading", "n", "k", "dtype", "activation", "needs"),
    [
        ((256,), 256, 64, "bf16", "silu", None),
        ((3, 67), 144, 40, "fp16", "gelu", None),
        ((1,), 16, 19, "bf16", None, None),
        ((129,), 400, 32, "bf16", "relu", ["input"]),
        ((300,), 48, 32, "bf16", "gelu_erf", ["up"]),
    ],
)
@pytest.mark.asks_for_fp8
def test_gradients_of_a_gate(backend, leading, n, k, dtype, activation, needs):
    subject = Subject(backend, n, k, None, dtype, activation=activation, precision="fp8")
    x, dy = uneven((*leading, k), dtype, 1), uneven((*leading, n), dtype, 2)
    saved, grads = forward_and_backward(backend, subject.layer(), x, dy, needs=needs)
    *dz, _ = formed(backend, saved, "", activation, dy.astype("f8").reshape(-1, n))
    doubt, x_columns = float(ml_dtypes.finfo(x.dtype).eps), in_fp8(x.astype("f8").reshape(-1, k).T, E4M3)
    assert [name for name, value in vars(grads).items() if value is not None] == (needs or ["input", "up", "gate"])
    if grads.input is not None:
        terms = [(in_fp8(a, E5M2, doubt), in_fp8(w.astype("f8").T, E4M3)) for a, w in zip(dz, subject.values)]
        check_product(backend.get(grads.input), *terms)
    for half, gradient in zip((grads.gate, grads.up), dz):
        if half:
            check_product(backend.get(half.weight), (in_fp8(gradient.T, E5M2, doubt), x_columns))


def test_the_bound_sees_one_wrong_scale():
    a, b = in_fp8(random((8, 200), "fp64"), E5M2, 2**-7), in_fp8(random((8, 200), "fp64", 1), E4M3)
    product = (a[0] @ b[0].T).astype("f4")
    check_product(product, (a, b))
    product[3] *= 2
    with pytest.raises(AssertionError):
        check_product(product, (a, b))


@pytest.mark.parametrize("down_precision", ["fp8", None])
@pytest.mark.parametrize("keep_hidden", [False, True])
@pytest.mark.asks_for_fp8
def test_an_mlp_accumulates_the_gradients_of_its_layers(backend, keep_hidden, down_precision):
    subject, weight = Subject(backend, 144, 48, precision="fp8"), random((48, 144), "bf16", scale=0.1)
    gated, down = subject.layer(), lt.Linear(backend.put(weight), precision=down_precision)
    mlp, x, dy = (
        lt.MLP(gated, down, keep_hidden=keep_hidden),
        uneven((150, 48), "bf16", 1),
        uneven((150, 48), "bf16", 2),
    )
    saved, once = forward_and_backward(backend, mlp, x, dy)
    hidden, gated_saved = gated.forward_train(backend.put(x))
    last = down.backward(backend.put(dy), down.forward_train(hidden)[1])
    first = gated.backward(last.input, gated_saved)
    for found, expected in ((once.input, first.input), (once.up.gate.weight, first.gate.weight)):
        assert np.array_equal(backend.get(found), backend.get(expected))
    if down_precision:
        earlier, values = (
            backend.get(once.down.weight).astype("f8"),
            formed(backend, saved, "up.", "silu", np.ones((150, 144))),
        )
        twice = mlp.backward(backend.put(dy), saved, accumulate_into=once)
        term = in_fp8(dy.astype("f8").T, E5M2), in_fp8(values[2].T, E4M3, 2**-7)
        check_product(backend.get(twice.down.weight), term, earlier=earlier)


@pytest.mark.asks_for_fp8
def test_a_nan_spoils_its_own_row_of_the_inputs_gradient(backend):
    layer, x, dy = (
        Subject(backend, 144, 48, precision="fp8").layer(),
        random((40, 48), "bf16"),
        random((40, 144), "bf16"),
    )
    dy[7, 130] = np.nan
    grads = forward_and_backward(backend, layer, x, dy)[1]
    for array, spoiled in ((grads.input, 7), (grads.up.weight, 130)):
        assert np.flatnonzero(np.isnan(backend.get(array).astype("f4")).any(1)).tolist() == [spoiled]


@pytest.mark.asks_for_fp8
def test_row_counts_of_one_bucket_share_their_tuned_choices(backend):
    subject = Subject(backend, 32, 32, precision="fp8")
    subject.layer().build(rows=[256], tune="measure", train=True)
    grads = forward_and_backward(
        backend, subject.layer("cached"), random((150, 32), "bf16"), random((150, 32), "bf16")
    )[1]
    assert np.isfinite(backend.get(grads.up.weight).astype("f4")).all()


@pytest.mark.gpu
@pytest.mark.parametrize("biases", [(None, None), ("bf16", "bf16")])
@pytest.mark.asks_for_fp8
def test_a_step_quantizes_x_once_each_way(gpu, biases):
    layer = Subject(gpu, 256, 128, biases=biases, precision="fp8").layer()
    passes = list(layer._passes(layer._operation, 64, "bf16", False, None, train=True))
    launches = [kernel_launches(work.program(each.unloaded for each in work.decisions())) for work in passes]
    for of_pass in launches:
        sources = [next(iter(each.pointers.values())).slot for each in of_pass if "quantize" in each.kernel.name]
        assert sources.count("x") == 1 and len(sources) > 2
    assert any(each.kernel.name == "quantize_gate" for each in itertools.chain(*launches)) == (biases[0] is None)
