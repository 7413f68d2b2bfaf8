"""The gradients of norms and of experts' weights in the layers without autograd, against torch's in float64."""

import numpy as np
import pytest

import pycublaslt as lt
from tests.support.oracle import random

torch = pytest.importorskip("torch")
from tests.support.tensors import ACTIVATE, assert_close, normal  # noqa: E402

LIMITS = {torch.float64: 1e-11, torch.float32: 2e-5, torch.bfloat16: 0.03, torch.float16: 0.004}


def wide(*tensors):
    return [each.detach().double().cpu().requires_grad_() for each in tensors]


def normed(x, gain, offset):
    return x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * (gain + offset)


@pytest.mark.parametrize(
    ("rows", "width", "dtype"),
    [
        ((2, 5), 64, torch.bfloat16),
        ((3,), 37, torch.float32),
        ((1200,), 136, torch.float16),
        ((150,), 8200, torch.float32),
        ((4,), 24, torch.float64),
        ((0,), 64, torch.bfloat16),
    ],
)
def test_a_linear_layer_trains_through_its_norm(device, rows, width, dtype):
    shapes = (*rows, width), (16, width), (width,), (*rows, 16)
    x, weight, gain, dy = (normal(*shape, device=device, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes))
    weight /= width**0.5  # or the rounding of a large pre-activation would decide the slope
    layer = lt.Linear(weight, activation="silu", norm=lt.RMSNorm(gain, 1e-5, offset=1))
    y, saved = layer.forward_train(x)
    exact = wide(x, weight, gain)
    expected = ACTIVATE["silu"](normed(exact[0], exact[2], 1) @ exact[1].T)
    gradients = torch.autograd.grad(expected, exact, dy.double().cpu())
    found, total = (
        layer.backward(dy, saved),
        torch.ones(width, device=device, dtype=torch.promote_types(dtype, torch.float32)),
    )
    alone = layer.backward(dy, saved, needs=["norm"], accumulate_into=lt.Grads(norm=total))
    assert alone.norm is total and alone.input is None and alone.weight is None
    if not x.numel():
        assert not found.norm.any() and (total == 1).all()
        return
    for result, reference in zip(
        (y, found.input, found.weight, found.norm, total - 1), (expected, *gradients, gradients[2])
    ):
        assert_close(result, reference, LIMITS[dtype])


@pytest.mark.parametrize("size", [1e-25, 1e25])
def test_the_norms_gradient_survives_rows_whose_squares_leave_float32(device, size):
    x, weight, dy = (normal(8, 8, device=device, dtype=torch.float32, seed=seed) for seed in range(3))
    layer = lt.Linear(weight, norm=lt.RMSNorm(torch.ones(8, device=device), eps=0))
    (exact,) = wide(x * size)
    y = exact * exact.square().mean(-1, keepdim=True).rsqrt() @ weight.double().cpu().T
    assert_close(
        layer.backward(dy, layer.forward_train(x * size)[1]).input,
        *torch.autograd.grad(y, exact, dy.double().cpu()),
        2e-5,
    )


@pytest.mark.parametrize("policy", [None, lt.PerGroupInt4(32)], ids=str)
def test_a_gated_mlp_trains_through_its_norm(device, policy):
    x, dy, gain = normal(40, 64, device=device), normal(40, 64, device=device, seed=1), normal(64, device=device)
    weights = [
        normal(*shape, device=device, seed=seed) / 8 for seed, shape in enumerate(((128, 64), (128, 64), (64, 128)))
    ]
    weights = [lt.quantize(each, policy) for each in weights] if policy else weights
    gated = lt.Gated(lt.Linear(weights[0], activation="silu"), lt.Linear(weights[1]), norm=lt.RMSNorm(gain, 1e-5))
    mlp = lt.MLP(gated, lt.Linear(weights[2])).build(rows=[40], train=True)
    exact = wide(x, gain, *(each.dequantize() if policy else each for each in weights))
    rows = normed(*exact[:2], 0)
    hidden = ACTIVATE["silu"](rows @ exact[2].T) * (rows @ exact[3].T)
    found = mlp.backward(dy, mlp.forward_train(x)[1])
    results = [found.input, found.norm] + (
        [] if policy else [found.up.gate.weight, found.up.up.weight, found.down.weight]
    )
    for result, reference in zip(results, torch.autograd.grad(hidden @ exact[4].T, exact, dy.double().cpu(), True)):
        assert_close(result, reference, 0.05)
    ones = torch.ones(40, 128, device=device, dtype=x.dtype)
    assert_close(
        gated.backward(ones, gated.forward_train(x)[1]).norm, torch.autograd.grad(hidden.sum(), exact[1])[0], 0.05
    )
    with pytest.raises(lt.UnsupportedError, match="down has a norm"):
        lt.MLP(gated, lt.Linear(weights[2], norm=lt.RMSNorm(ones[0]))).forward_train(x)


@pytest.mark.parametrize(
    ("k", "n", "dtype", "out_dtype"),
    [
        (136, 520, "bf16", None),
        (8, 8, "fp16", None),
        (128, 256, "bf16", "fp32"),
        (13, 21, "bf16", None),
        (20, 130, "fp32", None),
        (3, 5, "fp64", None),
    ],
)
@pytest.mark.parametrize(
    "offsets", [[0, 1, 33, 33, 400, 690], [64, 10, 900, -5], [0, 0], [7] * 70 + [*range(8, 700, 9)]]
)
def test_groups_along_the_sum(backend, k, n, dtype, out_dtype, offsets):
    x, dy = random((700, k), dtype), random((700, n), dtype, seed=1)
    ends = np.maximum.accumulate(np.clip(offsets, 0, 700))
    x[ends[-1] :], dy[ends[-1] :] = np.nan, np.inf  # these rows are in no group
    out = backend.put(np.full((len(ends), k, n), np.nan, lt.dtype(out_dtype or dtype).numpy))
    given = backend.put(np.array(offsets, np.int64 if k % 8 else np.int32))
    for a in (x.T, np.ascontiguousarray(x.T)):
        lt.grouped_matmul(backend.put(a), backend.put(dy), given, out=out, out_dtype=out_dtype)
        backend.assert_guards_intact(out)
        for found, start, end in zip(backend.get(out), [0, *ends], ends):
            left, right = x[start:end].astype(np.float64).T, dy[start:end].astype(np.float64)
            summing = (1e-15 if dtype == "fp64" else 1e-6) * (abs(left) @ abs(right))
            rounding = lt.dtype(out.dtype).eps * (abs(left @ right) + lt.dtype(out.dtype).tiny)
            assert (abs(found.astype(np.float64) - left @ right) <= summing + rounding).all()


def test_groups_along_the_sum_refuse_what_they_cannot_do():
    x, offsets = random((8, 8)), np.array([8])
    for options in ({"activation": "relu"}, {"bias": x[:1]}, {"tune": "measure"}, {"out": x}, {"out_dtype": "int8"}):
        with pytest.raises(lt.Error):
            lt.grouped_matmul(x, x, offsets, **options)
    with pytest.raises(lt.ArgumentError, match=r"\[K, M\], \[M, N\]"):
        lt.grouped_matmul(x, x[:4], offsets)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("is_gated", "activation"), [(True, "silu"), (False, "gelu"), (False, None)])
def test_dense_experts_give_their_gradients(device, dtype, is_gated, activation):
    shapes = {"gate": (5, 24, 32), "up": (5, 24, 32), "down": (5, 32, 24)}
    names = [name for name in shapes if is_gated or name != "gate"]
    weights = {name: normal(*shapes[name], device=device, dtype=dtype, seed=len(name)) / 5 for name in names}
    biases = {f"{name}_bias": normal(*shapes[name][:2], device=device, dtype=dtype, seed=len(name)) for name in names}
    x, dy, shares = (normal(90, width, device=device, dtype=dtype, seed=seed) for seed, width in enumerate((32, 32, 2)))
    ids = torch.randint(-1, 4, (90, 2), generator=torch.Generator().manual_seed(0))  # the last expert gets no token
    layer = lt.Experts(weights.get("gate"), weights["up"], weights["down"], activation=activation, **biases)
    saved = layer.forward_train(x, ids.to(device), shares)[1]
    exact = dict(zip(["x", *weights, *biases], wide(x, *weights.values(), *biases.values())))

    def project(name, rows):
        return torch.einsum("tsk,tsnk->tsn", rows, exact[name][ids]) + exact[f"{name}_bias"][ids]

    rows = exact["x"][:, None].expand(-1, 2, -1)
    hidden = ACTIVATE[activation](project("gate" if is_gated else "up", rows)) * (
        project("up", rows) if is_gated else 1
    )
    y = (project("down", hidden) * (shares.double().cpu() * (ids >= 0))[..., None]).sum(1)
    y.backward(dy.double().cpu())
    found, limit = layer.backward(dy, saved), 2 * LIMITS[dtype]
    assert_close(found.input, exact["x"].grad, limit)
    for name in names:
        assert_close(getattr(found, name).weight, exact[name].grad, limit)
        assert_close(getattr(found, name).bias, exact[f"{name}_bias"].grad, limit)
    total = torch.ones(shapes["up"], device=device)
    alone = layer.backward(dy, saved, needs=["up"], accumulate_into=lt.Grads(up=lt.Grads(weight=total)))
    assert alone.down is None and alone.input is None
    assert_close(total - 1, exact["up"].grad, limit)
