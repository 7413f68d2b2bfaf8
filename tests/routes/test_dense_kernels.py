"""Dense weights on the decode and prefill kernels."""

import numpy as np
import pytest

import pycublaslt as lt
from pycublaslt.planning.candidates import accepting
from pycublaslt.problem.request import Request, make_problem
from pycublaslt.routes.prefill.route import Prefill
from pycublaslt.routes.prefill.tilings import Tiling
from pycublaslt.views import View
from tests.layers.test_backward import Derivative, term_error
from tests.layers.test_layers import parameters
from tests.routes.test_described_gpus import BF16, GPUS
from tests.support.gates_and_norms import Subject, gains
from tests.support.oracle import NAMES, Expected, poisoned, random
from tests.support.weights import tiled

pytestmark = pytest.mark.needs("has_wgmma")  # elsewhere a dense weight is left to cuBLASLt


def check(gpu, x, b, choices, **keywords):
    arrays, expected = gpu.put_all({"a": x, "b": b, **keywords}), Expected(x, b, **keywords)
    found = choices(lt.plan_matmul(**arrays).candidates())
    assert found
    for choice in found:
        out = gpu.put(poisoned(expected.value.shape, NAMES[expected.dtype]))
        expected.check(gpu.get(lt.matmul(**arrays, out=out, tune=choice)))
        gpu.assert_guards_intact(out)


def on_route(route, most=3):
    return lambda found: [choice for choice in found if choice["route"] == route][:most]


def amid_nans(n, k, dtype):
    """With longer rows, so that a read past K would show."""
    wider = poisoned((n, k + 24), dtype)
    wider[:, :k] = random((n, k), dtype, 3, scale=k**-0.5)
    return wider[:, :k]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("rows", [1, 5, 27])
def test_the_decode_kernel(gpu, small_dense, rows, dtype):
    for n, k in ((101, 4304), (4100, 200), (3, 8)):
        x, b, epilogue = random((rows, k), dtype), amid_nans(n, k, dtype).T, {"bias": random((n,), "fp32", 1)}
        check(gpu, x, b, on_route("decode"), residual=random((rows, n), dtype, 2), activation="silu", **epilogue)
        check(gpu, x, b, on_route("decode", 1), out_dtype="fp32", alpha=0.5)


@pytest.mark.gpu
@pytest.mark.parametrize("k_first", [False, True])
@pytest.mark.parametrize(
    ("tiling", "dtype"),
    [
        ((1, 32, 1), "fp16"),
        ((2, 64, 2), "bf16"),
        ((3, 128, 1), "bf16"),
        ((2, 256, 1), "fp16"),
        ((2, 128, 1, 2), "bf16"),
    ],
)
def test_the_prefill_kernel(gpu, small_dense, tiling, dtype, k_first):
    for m, n, k in ((300, 328, 200), (41, 136, 840)) + (() if k_first else ((70, 101, 264),)):
        b = amid_nans(k, n, dtype) if k_first else amid_nans(n, k, dtype).T
        epilogue = {"bias": random((n,), dtype, 1), "residual": random((m, n), dtype, 2), "activation": "gelu_erf"}
        check(gpu, random((m, k), dtype), b, tiled(*tiling), **epilogue)


@pytest.mark.gpu
@pytest.mark.parametrize("tiling", [(3, 128, 1), (2, 192, 1), (2, 128, 1, 2), (1, 256, 1, 2)])
def test_blocks_that_store_one_tile_while_they_multiply_the_next(gpu, small_dense, tiling):
    m, n, k = 4001, 2056, 72
    b, residual = random((n, k), "bf16", 1).T, random((m, n), "bf16", 2)
    check(gpu, random((m, k), "bf16"), b, tiled(*tiling), residual=residual)


@pytest.fixture(params=["by the heuristic", "in ping-pong"])
def tiling(request, plan_as, monkeypatch):
    if request.param == "in ping-pong":
        plan_as(multiprocessors=2)  # so that both teams get several tiles
        monkeypatch.setattr(Prefill, "ranking", lambda self, core: [Tiling(2, 128, teams=2)])


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "n"), [(1, 264), (9, 101), (200, 264), (200, 101)])
def test_a_gate_is_applied_by_the_second_product(gpu, small_dense, tiling, rows, n):
    subject, x = Subject(gpu, n, 328, biases=("bf16", "fp32"), gain=gains(328)), random((rows, 328), "bf16")
    (plan,) = subject.check(x)
    assert plan.route == ("decode" if rows < 17 else "prefill") and "gate" in plan.choice["fused"]


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 7])
def test_a_norm_is_applied_by_the_decode_kernel(gpu, small_dense, rows):
    (plan,) = Subject(gpu, 264, 1000, gated=False, gain=gains(1000)).check(random((rows, 1000), "bf16"))
    assert plan.route == "decode" and "norm" in plan.choice["fused"]


@pytest.mark.gpu
@pytest.mark.parametrize("keep_hidden", [False, True])
@pytest.mark.parametrize(("rows", "dtype", "activation"), [(333, "bf16", "silu"), (40, "fp16", "gelu_erf")])
def test_training_fuses_the_saved_value_the_slope_and_the_bias_sum(
    gpu, small_dense, tiling, rows, dtype, activation, keep_hidden
):
    (w_up, b_up), (w_down, b_down) = parameters(328, 520, dtype), parameters(264, 328, dtype)
    x, dy, earlier = random((rows, 520), dtype, 1), random((rows, 264), dtype, 2), random((328,), "fp32", 5)
    up = lt.Linear(gpu.put(w_up), gpu.put(b_up), activation=activation)
    mlp = lt.MLP(up, lt.Linear(gpu.put(w_down), gpu.put(b_down)), keep_hidden=keep_hidden)
    _, forward, backward = mlp._passes(mlp._operation, rows, dtype, False, None, train=True)
    fused = [(plan.route, plan.choice["fused"]) for plan in (work.products[0].plan() for work in (forward, backward))]
    assert fused == [("prefill", ["bias", "save", "activation"]), ("prefill", ["activation", "gradients"])]

    _, saved = mlp.forward_train(gpu.put(x))
    z = gpu.get(saved.arrays["up.preactivation"])
    Expected(x, w_up.T, bias=b_up).check(z)
    if keep_hidden:
        Expected(x, w_up.T, bias=b_up, activation=activation).check(hidden := gpu.get(saved.arrays["hidden"]))
    else:
        hidden = Expected(z, np.eye(328, dtype=z.dtype), activation=activation).value
    grads = mlp.backward(gpu.put(dy), saved, accumulate_into=lt.Grads(up=lt.Grads(bias=gpu.put(earlier))))
    second = Derivative(hidden, w_down, None, None, dy)
    second.check(gpu.get, grads.down, term_error(dtype))
    first = Derivative(x, w_up, z, activation, second.dx, second.dx_size)
    first.check(gpu.get, lt.Grads(grads.input, grads.up.weight, grads.up.bias), term_error(dtype), (0, earlier))


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "route"), [(1, "decode"), (16, "decode"), (64, "prefill")])
def test_a_weight_that_the_launch_just_before_wrote(gpu, small_dense, rows, route):
    """Its writer is ours, so it lets the reader start early, and is slow, with few blocks and a long sum."""
    factors = [gpu.put(random((256, 16384), "bf16", seed, scale=0.1)) for seed in range(3)]
    x, weight = random((rows, 256), "bf16"), gpu.put(poisoned((256, 256), "bf16"))
    placed, outs = gpu.put(x), [gpu.put(poisoned((rows, 256), "bf16")) for _ in range(2)]
    (writing,) = tiled(2, 128, 1)(lt.plan_matmul(factors[0], factors[2].T).candidates())
    (reading,) = on_route(route, 1)(lt.plan_matmul(placed, weight.T).candidates())

    def work():
        for factor, out in zip(factors, outs):
            lt.matmul(factor, factors[2].T, out=weight, tune=writing)
            lt.matmul(placed, weight.T, out=out, tune=reading)

    work()
    gpu.capture(work)[0].launch()
    for factor, out in zip(factors, outs):
        Expected(x, gpu.get(lt.matmul(factor, factors[2].T, tune=writing)).T).check(gpu.get(out))


def first_route(device=GPUS[0], m=1, n=4096, k=4096, dtype=BF16, activation=None, weight=lambda view: view.T):
    views = {"a": View.dense("a", dtype, (m, k)), "b": weight(View.dense("b", dtype, (n, k)))}
    return accepting(make_problem(views, device, Request.parse(activation, None, None, None))[0])[0].route.name


def test_the_rule_leaves_to_cublaslt_what_our_kernels_cannot_read_or_would_not_win():
    assert (first_route(), first_route(m=16), first_route(m=4096, activation="silu")) == ("decode", "decode", "prefill")
    left = [
        *(first_route(device) for device in GPUS[1:]),
        first_route(m=4096),
        first_route(n=64, k=64),
        first_route(k=4097),
        first_route(dtype=lt.DType.FP32),
        first_route(weight=lambda view: view),
        first_route(weight=lambda view: view._replace(offset=2).T),
        first_route(weight=lambda view: view._replace(strides=(16384, 4)).T),
    ]
    assert set(left) == {"cublaslt"}
