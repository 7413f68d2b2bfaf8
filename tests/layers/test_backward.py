"""Gradients against float64, element by element."""

import ml_dtypes
import numpy as np
import pytest

import pycublaslt as lt
from pycublaslt.planning import candidates, planner
from tests.layers.test_layers import parameters
from tests.support import oracle
from tests.support.oracle import LIMITS, Expected, poisoned, random


def eps(dtype):
    return float(ml_dtypes.finfo(dtype).eps)


def close(actual, exact, magnitude, relative):
    """`magnitude` is the sum of the terms' sizes, and `relative` what each term may be off by."""
    assert actual.shape == exact.shape
    bound = eps(actual.dtype) * abs(exact) + relative * magnitude + float(ml_dtypes.finfo(actual.dtype).smallest_normal)
    error = abs(actual.astype(np.float64) - exact)
    assert (error <= bound).all()
    if exact.size >= 64:  # the terms' errors do not conspire
        assert np.linalg.norm(error) <= 2 * (relative + eps(actual.dtype)) * np.linalg.norm(exact)


class Derivative:
    """Of one layer at the pre-activation that its forward pass saved, which is checked by itself."""

    def __init__(self, x, w, z, activation, dy, dy_size=None):
        self.x, self.w = x.astype(np.float64).reshape(-1, w.shape[1]), w.astype(np.float64)
        dy = dy.astype(np.float64).reshape(len(self.x), len(w))
        self.dz = dy * (oracle.slope(activation, z.astype(np.float64)).reshape(dy.shape) if activation else 1)
        self.size = 1.2 * (abs(dy) if dy_size is None else dy_size)  # no slope is larger
        self.dx, self.dx_size = self.dz @ self.w, self.size @ abs(self.w)

    def check(self, get, grads, relative, earlier=(0, 0), transposed=False):
        if grads.input is not None:
            close(get(grads.input).reshape(self.dx.shape), self.dx, self.dx_size, relative)
        if grads.weight is not None:
            actual = get(grads.weight).T if transposed else get(grads.weight)
            close(actual, self.dz.T @ self.x + earlier[0], self.size.T @ abs(self.x) + abs(earlier[0]), relative)
        if grads.bias is not None:
            close(get(grads.bias), self.dz.sum(0) + earlier[1], self.size.sum(0) + abs(earlier[1]), relative)


def term_error(dtype, precision=None):
    """The products' own, and a rounding of the pre-activation's gradient. The oracle's slope is good to 1e-12."""
    products = "to fp8, gradient" if precision == "fp8" else oracle.products(oracle.TYPES[dtype], precision)
    return max(LIMITS[products][0] + eps(oracle.TYPES[dtype]), 1e-12)


def run_linear(backend, shape, n, dtype, activation, precision=None, **options):
    (w, bias), x = parameters(n, shape[-1], dtype), random(shape, dtype, 1)
    dy = random((*shape[:-1], n), dtype, 2)
    layer = lt.Linear(backend.put(w), backend.put(bias), activation=activation, precision=precision)
    y, saved = layer.forward_train(backend.put(x))
    expected = Expected(x, w.T, bias=bias, activation=activation, precision=precision)
    expected.check(backend.get(y))
    z = backend.get(saved.arrays["preactivation"]) if activation else None
    if activation:
        Expected(x, w.T, bias=bias, precision=precision).check(z)
    return layer.backward(backend.put(dy), saved, **options), Derivative(x, w, z, activation, dy)


SHAPES = [((256, 64), 128), ((1, 40), 24), ((33, 1), 24), ((33, 40), 1), ((1, 1), 1), ((3, 67, 35), 131), ((40,), 24)]


@pytest.mark.parametrize("activation", oracle.ACTIVATIONS)
@pytest.mark.parametrize("dtype", ["fp64", "fp32", "bf16", "fp16"])
def test_every_activation_and_shape(backend, dtype, activation):
    for shape, n in SHAPES:
        grads, derivative = run_linear(backend, shape, n, dtype, activation)
        assert (grads.input.shape, grads.weight.dtype, grads.bias.dtype) == (shape, *[oracle.TYPES[dtype]] * 2)
        derivative.check(backend.get, grads, term_error(dtype))


@pytest.mark.parametrize(("dtype", "precision"), [("fp32", "tf32"), ("fp32", "bf16"), ("fp32", "fp8"), ("bf16", "fp8")])
@pytest.mark.asks_for_fp8
def test_narrowing_precisions(backend, dtype, precision):
    for shape, n in SHAPES:
        grads, derivative = run_linear(backend, shape, n, dtype, "gelu", precision)
        derivative.check(backend.get, grads, term_error(dtype, precision))


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
def test_gradients_from_a_misaligned_array(backend, dtype):
    """Its kernels then store every result byte by byte."""
    (w, bias), x, dy = parameters(24, 40, dtype), random((33, 40), dtype, 1), random((33, 24), dtype, 2)
    layer = lt.Linear(backend.put(w), backend.put(bias))
    grads = layer.backward(backend.put(dy, misalign=1), layer.forward_train(backend.put(x))[1])
    Derivative(x, w, None, None, dy).check(backend.get, grads, term_error(dtype))


def test_no_rows_give_zero_gradients(backend):
    grads, _ = run_linear(backend, (0, 40), 24, "bf16", "gelu")
    assert grads.input.shape == (0, 40)
    assert not (backend.get(grads.weight).any() or backend.get(grads.bias).any())


@pytest.mark.parametrize("buffer_type", ["fp32", "bf16"])
def test_accumulation_and_needs(backend, buffer_type):
    earlier = random((131, 40), buffer_type, 5), random((131,), buffer_type, 5)
    buffers = lt.Grads(backend.put(poisoned((300, 40), "bf16")), *map(backend.put, earlier))
    grads, derivative = run_linear(backend, (300, 40), 131, "bf16", "silu", accumulate_into=buffers)
    assert grads.weight is buffers.weight and grads.bias is buffers.bias and grads.input is not buffers.input
    derivative.check(backend.get, grads, term_error("bf16"), [array.astype(np.float64) for array in earlier])
    backend.assert_guards_intact(buffers.weight)
    backend.assert_guards_intact(buffers.bias)
    for name in ("input", "weight", "bias"):
        grads, derivative = run_linear(backend, (300, 40), 131, "bf16", "silu", needs=[name])
        assert [key for key, value in vars(grads).items() if value is not None] == [name]
        derivative.check(backend.get, grads, term_error("bf16"))


@pytest.mark.parametrize("precision", [None, "fp8"])
@pytest.mark.asks_for_fp8
def test_matmul_bias_gelu_with_strided_arrays_and_a_wide_result(backend, precision):
    (w, bias), x, dy = parameters(), random((3, 9, 80), "bf16")[:, :7, :72], random((7, 3, 40)).swapaxes(0, 1)
    layer = lt.MatmulBiasGelu(backend.put(w.T.copy()), backend.put(bias), precision=precision)
    placed, out = backend.put(x), backend.put(poisoned((3, 8, 72), "bf16")[:, 1:])
    _, saved = layer.forward_train(placed, out_dtype="fp32")
    assert list(saved.arrays) == ["x", "preactivation"] and saved.arrays["x"] is placed
    grads = layer.backward(backend.put(dy), saved, out=out)
    assert grads.input is out and grads.weight.shape == (72, 40)
    derivative = Derivative(x, w, backend.get(saved.arrays["preactivation"]), "gelu", dy)
    derivative.check(backend.get, grads, term_error("bf16", precision), transposed=True)
    backend.assert_guards_intact(out)


def check_mlp(backend, rows, sizes, dtype, activations, precision=None, keep_hidden=False, needs=None):
    k, hidden, n = sizes
    (w_up, b_up), (w_down, b_down) = parameters(hidden, k, dtype), parameters(n, hidden, dtype, 1)
    up = lt.Linear(backend.put(w_up), backend.put(b_up), activation=activations[0], precision=precision)
    down = lt.Linear(backend.put(w_down), backend.put(b_down), activation=activations[1], precision=precision)
    mlp, x, dy = lt.MLP(up, down, keep_hidden=keep_hidden), random((*rows, k), dtype, 2), random((*rows, n), dtype, 3)
    _, saved = mlp.forward_train(backend.put(x))
    kept = {name: backend.get(array) for name, array in saved.arrays.items()}
    z = kept.get("up.preactivation", kept.get("hidden"))
    Expected(x, w_up.T, bias=b_up, precision=precision).check(z)
    h = kept["hidden"] if "hidden" in kept else oracle.activate(activations[0], z.astype(np.float64))
    second = Derivative(h, w_down, kept.get("down.preactivation"), activations[1], dy)
    first = Derivative(x, w_up, z, activations[0], second.dx, second.dx_size)
    grads, relative = mlp.backward(backend.put(dy), saved, needs=needs), term_error(dtype, precision)
    second.check(backend.get, grads.down or lt.Grads(), 2 * relative)
    first.check(backend.get, grads.up or lt.Grads(), 2 * relative)
    first.check(backend.get, lt.Grads(input=grads.input), 2 * relative)
    return saved, grads


@pytest.mark.parametrize("activation", oracle.ACTIVATIONS)
@pytest.mark.parametrize(("dtype", "precision"), [("bf16", None), ("fp32", None), ("bf16", "fp8")])
@pytest.mark.asks_for_fp8
def test_mlp(backend, dtype, precision, activation):
    for rows, sizes in (((2, 100), (64, 256, 64)), ((37,), (19, 35, 11)), ((1,), (8, 16, 1)), ((5,), (1, 1, 3))):
        saved, _ = check_mlp(backend, rows, sizes, dtype, (activation, None), precision)
        assert list(saved.arrays) == ["x", "up.preactivation" if activation else "hidden"]


@pytest.mark.parametrize("keep_hidden", [False, True])
@pytest.mark.parametrize("needs", [None, ["input"], ["up"], ["down"]])
def test_mlp_needs(backend, needs, keep_hidden):
    saved, grads = check_mlp(backend, (70,), (24, 64, 16), "fp16", ("gelu", "relu"), None, keep_hidden, needs)
    assert ("hidden" in saved.arrays) == keep_hidden
    assert [name for name, value in vars(grads).items() if value is not None] == (needs or ["input", "up", "down"])


@pytest.mark.gpu
@pytest.mark.parametrize("fused_stages", [0, 1, 2, 3])
@pytest.mark.parametrize(("rows", "sizes"), [((300,), (64, 256, 64)), ((37,), (19, 35, 11))])
def test_fused_and_unfused_candidates_have_the_same_derivative(gpu, monkeypatch, cache_dir, fused_stages, rows, sizes):
    used = set()

    def at_most_so_fused(problem):
        allowed = (c for c in candidates.candidates(problem) if len(c.bridge.fused) <= fused_stages)
        choice = max(allowed, key=lambda candidate: len(candidate.bridge.fused))
        used.add((problem.saved is not None, choice.bridge.fused))
        return choice

    monkeypatch.setattr(planner, "by_rule", at_most_so_fused)
    check_mlp(gpu, rows, sizes, "bf16", ("gelu", None))
    lt.clear_memory_cache()
    if sizes[1] % 8 == 0:
        assert (True, ("activation",)[:fused_stages]) in used
        assert (False, ("bias", "save", "activation")[:fused_stages]) in used


def test_the_bias_gradient_adds_up_over_slices_of_rows(backend, monkeypatch, cache_dir):
    from pycublaslt.routes.cublaslt.route import CublasLt

    needs = CublasLt.needs
    monkeypatch.setattr(CublasLt, "needs", lambda self, problem: needs(self, problem)._replace(largest_rows=64))
    check_mlp(backend, (200,), (24, 64, 16), "fp32", ("silu", None))
    lt.clear_memory_cache()


def test_build_can_plan_the_accumulating_pass(backend, cache_dir):
    arrays = [backend.put(array) for array in parameters()]
    lt.Linear(*arrays).build(rows=[32], tune="measure", train=True, accumulate="fp32")
    layer, buffers = lt.Linear(*arrays, tune="cached"), lt.Grads(None, *map(backend.put, parameters(dtype="fp32")))
    y, saved = layer.forward_train(backend.put(random((20, 72), "bf16")))
    assert layer.backward(y, saved, accumulate_into=buffers).weight is buffers.weight
    with pytest.raises(lt.CacheMissError):
        layer.backward(y, saved)


def test_a_tuned_mlp_accumulates_and_repeats_its_bits(backend, cache_dir):
    up = lt.Linear(*map(backend.put, parameters(256, 64)), activation="gelu")
    mlp = lt.MLP(up, lt.Linear(*map(backend.put, parameters(64, 256)))).build(rows=[1024], tune="measure", train=True)
    x, dy = (backend.put(random((1000, 64), "bf16", seed)) for seed in range(2))
    _, saved = mlp.forward_train(x)
    first, second = (mlp.backward(dy, saved) for _ in range(2))
    assert {decision.source for decision in planner._decisions.values()} == {"cache"}
    assert not any("rejected" in line for decision in planner._decisions.values() for line in decision.entry.losers)

    def arrays(grads):
        return [backend.get(array) for half in (grads.up, grads.down) for array in (half.weight, half.bias)]

    once = arrays(first)
    assert [array.tobytes() for array in once] == [array.tobytes() for array in arrays(second)]
    assert mlp.backward(dy, saved, accumulate_into=first).up.bias is first.up.bias
    for twice, single in zip(arrays(first), once):
        np.testing.assert_allclose(twice.astype(np.float64), 2 * single.astype(np.float64), rtol=2**-6, atol=1e-3)


@pytest.mark.gpu
def test_a_training_step_in_a_graph(gpu):
    layer = lt.Linear(*map(gpu.put, parameters()), activation="gelu")
    x, dy = gpu.put(random((200, 72), "bf16")), gpu.put(random((200, 40), "bf16"))
    graph, captured = gpu.capture(lambda: layer.backward(dy, layer.forward_train(x)[1]))
    graph.launch()
    eager = layer.backward(dy, layer.forward_train(x)[1])
    for name in ("input", "weight", "bias"):
        assert gpu.get(getattr(captured, name)).tobytes() == gpu.get(getattr(eager, name)).tobytes()


def test_refusals(backend):
    w, bias = map(backend.put, parameters())
    layer, x, dy = lt.Linear(w), backend.put(random((5, 72), "bf16")), backend.put(random((5, 40), "bf16"))
    saved, buffer = layer.forward_train(x)[1], backend.put(random((40, 72)))
    for attempt, message in (
        (lambda: lt.Linear(w).backward(dy, saved), "does not come from this layer"),
        (lambda: layer.backward(dy, None), "^saved"),
        (lambda: layer.backward(x, saved, accumulate_into=lt.Grads(weight=buffer)), r"dy has shape \(5, 72\)"),
        (lambda: layer.backward(dy, saved, needs=["bias"]), "no gradient 'bias'"),
        (lambda: layer.backward(dy, saved, needs=["weight"], out=x), "^out receives"),
        (lambda: layer.backward(dy, saved, out=x), "out overlaps x"),
        (lambda: layer.backward(dy, saved, accumulate_into=buffer), "^accumulate_into"),
        (lambda: layer.backward(dy, saved, accumulate_into=lt.Grads(weight=buffer, bias=bias)), "has bias"),
        (lambda: layer.backward(dy, saved, accumulate_into=lt.Grads(weight=buffer.T)), "^weight_grad has shape"),
        (lambda: layer.backward(dy, saved, accumulate_into=lt.Grads(weight=lt.cast(w, "fp16"))), "^weight_grad is"),
    ):
        with pytest.raises(lt.Error, match=message):
            attempt()
    backend.assert_unchanged(x, buffer)


@pytest.mark.parametrize("misalign", [2, 4])
def test_a_saved_array_at_any_address(backend, misalign):
    x, w_up, w_down, dy = (
        oracle.random(shape, "bf16", scale=0.3) for shape in ((40, 64), (128, 64), (64, 128), (40, 64))
    )
    mlp = lt.MLP(lt.Linear(backend.put(w_up), activation="gelu"), lt.Linear(backend.put(w_down)))
    _, saved = mlp.forward_train(backend.put(x))
    moved = {name: backend.put(backend.get(array), misalign) for name, array in saved.arrays.items()}
    z = backend.get(saved.arrays["up.preactivation"]).astype("f8")
    dz = dy.astype("f8") @ w_down.astype("f8") * oracle.slope("gelu", z)
    found = backend.get(mlp.backward(backend.put(dy), lt.Saved(mlp, moved), needs="input").input)
    assert (abs(found - dz @ w_up.astype("f8")) <= 2**-6 * abs(dz) @ abs(w_up.astype("f8"))).all()


@pytest.mark.parametrize("written", ["x", "up.weight", "down.weight"])
def test_a_write_to_a_tensor_before_the_backward_pass_is_refused(torch, written):
    tensors = {"x": torch.ones(3, 8), "up.weight": torch.ones(6, 8), "down.weight": torch.ones(8, 6)}
    mlp = lt.MLP(lt.Linear(tensors["up.weight"], activation="relu"), lt.Linear(tensors["down.weight"]))
    y, saved = mlp.forward_train(tensors["x"])
    assert (mlp.backward(torch.ones_like(y), saved).input == 48).all()
    tensors[written].mul_(2)
    with pytest.raises(lt.ArgumentError, match=f"{written} was written after forward_train"):
        mlp.backward(torch.ones_like(y), saved)
