"""RMS norms, alone and in front of a product."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import pycublaslt as lt
from tests.support.gates_and_norms import Subject, extreme_rows, gains, normed
from tests.support.oracle import poisoned, random
from tests.support.weights import FP8, INT4, one_of_each


def check_alone(backend, x, gain, *options, misalign=0):
    out = backend.put(np.full_like(x, np.nan, order="C"), misalign)
    assert lt.RMSNorm(backend.put(gain, misalign), *options)(backend.put(x, misalign), out=out) is out
    expected, doubt = normed(x, gain, *options)
    error = abs(backend.get(out).astype(np.float64) - expected.astype(np.float64))
    assert (error <= doubt + float(ml_dtypes.finfo(x.dtype).smallest_normal)).all()
    backend.assert_guards_intact(out)


@pytest.mark.parametrize("dtype", ["fp64", "fp32", "bf16", "fp16"])
def test_the_norm_alone_is_rounded_once(backend, dtype):
    for shape in ((1,), (5, 37), (2, 3, 4096), (2, 20_000)):
        check_alone(backend, random(shape, dtype), gains(shape[-1], dtype))
    check_alone(backend, random((3, 64), dtype, scale=0.01), gains(64, "fp32"), 1e-3, 1.0)
    check_alone(backend, random((64, 6), dtype).T, gains(128, dtype)[::2], misalign=1)


@pytest.mark.parametrize("dtype", ["fp64", "fp32", "bf16", "fp16"])
def test_rows_of_zeros_and_of_extreme_values(backend, dtype):
    x = extreme_rows(512, dtype)
    check_alone(backend, x, gains(512, dtype))
    check_alone(backend, x[1:], gains(512, dtype), 0.0)


def test_nan_and_infinity_stay_in_their_rows(backend):
    x = random((3, 256), "bf16")
    x[0, 5], x[1, 7] = np.nan, np.inf
    subject = Subject(backend, 64, 256, INT4, gated=False, activation=None, gain=gains(256))
    for layer in (subject.norm, subject.layer()):
        assert np.isnan(backend.get(layer(backend.put(x))).astype("f4")).any(axis=1).tolist() == [True, True, False]


@pytest.mark.parametrize("dtype", ["fp64", "fp32", "bf16", "fp16"])
def test_before_a_dense_weight(backend, dtype):
    subject = Subject(backend, 40, 72, None, dtype, gated=False, biases=[dtype], gain=gains(72, dtype), offset=1.0)
    for shape in ((72,), (33, 72), (2, 5, 72), (0, 72)):
        subject.check(random(shape, dtype), residual=random((*shape[:-1], 40), dtype, 1))


@pytest.mark.parametrize("rows", [1, 5, 16, 29, 70, 300])
@pytest.mark.parametrize(("policy", "dtype", "k"), [(INT4, "bf16", 1024), (FP8, "fp16", 328)])
def test_before_a_quantized_weight_on_every_route(backend, policy, dtype, k, rows):
    subject = Subject(backend, 264, k, policy, dtype, gated=False, biases=[dtype], gain=gains(k, dtype), eps=0.5)
    subject.check(random((rows, k), dtype), one_of_each, residual=random((rows, 264), dtype, 1))


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_extreme_rows_before_a_quantized_weight(backend, dtype):
    """In FP16, x * gain overflows where the normed value does not."""
    subject = Subject(backend, 64, 512, INT4, dtype, gated=False, activation=None, gain=gains(512, dtype) * 4)
    rows = extreme_rows(512, dtype)
    for x in (*rows, rows, np.tile(rows, (20, 1))):
        subject.check(x)


@pytest.mark.parametrize("k", [8, 203, 14336])
def test_short_ragged_and_long_rows(backend, k):
    subject = Subject(backend, 48, k, INT4, gated=False, gain=gains(k, "fp32"))
    for rows in (1, 2):
        subject.check(random((rows, k), "bf16"))


@pytest.mark.parametrize("policy", [None, INT4, FP8])
@pytest.mark.asks_for_fp8
def test_with_fp8_activations(backend, eager_fp8, policy):
    subject = Subject(backend, 136, 400, policy, gated=False, gain=gains(400), precision="fp8")
    subject.check(random((300, 400), "bf16", scale=50), one_of_each)


@pytest.mark.parametrize("rows", [1, 200])
def test_a_gain_updated_in_place_takes_effect(backend, rows):
    subject, x = (
        Subject(backend, 64, 512, INT4, gated=False, activation=None, gain=gains(512)),
        random((rows, 512), "bf16"),
    )
    call = subject.layer().bind(backend.put(x))
    before = backend.get(call())
    subject.norm.gain[...] = backend.put(subject.gain * 2)
    assert np.array_equal(backend.get(call()), before * 2) and before.any()


def test_the_function_and_a_pickle_agree_with_the_layer(backend):
    subject, x = (
        Subject(backend, 40, 64, gated=False, activation=None, gain=gains(64), eps=0.3),
        random((3, 64), "bf16"),
    )
    layer, placed = subject.layer(), backend.put(x)
    expected = subject.expected(x, [{"route": backend.route}])
    expected.check(backend.get(lt.linear(placed, subject.weights[0], norm=subject.norm)))
    expected.check(backend.get(pickle.loads(pickle.dumps(layer))(placed)))
    assert layer.norm is subject.norm and (layer.norm.eps, layer.norm.offset) == (0.3, 0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "precision", "kernels"), [(1, None, 1), (8, None, 1), (256, None, 2), (256, "fp8", 2)]
)
def test_a_norm_costs_one_kernel_at_most(gpu, eager_fp8, rows, precision, kernels):
    layer = Subject(gpu, 264, 1024, INT4, gated=False, gain=gains(1024), precision=precision).layer()
    if precision and not gpu.architecture.has_wgmma:
        pytest.skip("needs a GPU that has wgmma")
    x = gpu.put(random((rows, 1024), "bf16"))
    out = layer(x)
    assert gpu.kernel_count(lambda: layer(x, out=out)) == kernels


def test_bad_norms_get_clear_errors(backend):
    gain, weight, x = (backend.put(random(shape)) for shape in ((16,), (8, 16), (2, 16)))
    for eps in (-1e-6, np.inf, np.nan, 1e300):
        with pytest.raises(lt.ArgumentError, match="eps: got .* finite in fp32, and not negative"):
            lt.RMSNorm(gain, eps)
    with pytest.raises(lt.ArgumentError, match="offset: got nan"):
        lt.RMSNorm(gain, offset=np.nan)
    with pytest.raises(lt.ArgumentTypeError, match="pass a number"):
        lt.RMSNorm(gain, "1e-5")
    with pytest.raises(lt.ArgumentError, match="must be a vector"):
        lt.RMSNorm(weight)
    with pytest.raises(lt.ArgumentTypeError, match="pass lt.RMSNorm"):
        lt.Linear(weight, norm=gain)
    short = lt.RMSNorm(backend.put(random((15,))))
    for use in (lambda: short(x), lambda: lt.Linear(weight, norm=short), lambda: lt.linear(x, weight, norm=short)):
        with pytest.raises(lt.ArgumentError, match=r"gain has shape \(15,\); rows of 16 features"):
            use()
    with pytest.raises(lt.ArgumentError, match="out"):
        lt.RMSNorm(gain)(x, out=backend.put(poisoned((3, 16))))
