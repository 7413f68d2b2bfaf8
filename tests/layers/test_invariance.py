"""With `batch_invariant`, a row's bits depend only on that row and the parameters."""

import pickle

import numpy as np
import pytest

import pycublaslt as lt
from pycublaslt.planning.candidates import by_rule
from pycublaslt.problem.request import Request, make_problem
from pycublaslt.views import View
from tests.routes.test_described_gpus import BF16, GPUS
from tests.support.gates_and_norms import gains
from tests.support.oracle import Expected, poisoned, random

INT4, INVARIANT = lt.PerGroupInt4(32), lt.AMPConfig("default", batch_invariant=True)
K, N = 1096, 264
# Of the rows of one array, as first and count: every position in a tile comes up.
PARTS = [(0, 1), (4095, 1), (3, 2), (5, 9), (1, 16), (7, 17), (30, 33), (11, 100), (129, 257), (1000, 1025)]


def layer_of(backend, kind, policy, dtype, precision, tune="auto"):
    def linear(n, k, seed, **options):
        weight = backend.put(random((n, k), dtype, seed, scale=k**-0.5))
        weight = lt.quantize(weight, policy) if policy else weight
        return lt.Linear(weight, backend.put(random((n,), dtype, seed + 1)), precision=precision, tune=tune, **options)

    norm = lt.RMSNorm(backend.put(gains(K)))
    if kind == "Linear":
        return linear(N, K, 1, activation="gelu", norm=norm)
    gated = lt.Gated(linear(N, K, 1, activation="silu"), linear(N, K, 3), norm=norm)
    return gated if kind == "Gated" else lt.MLP(gated, linear(N, N, 5))


def bits(backend, array):
    return backend.get(array).view(np.uint16)


@pytest.mark.parametrize(
    ("kind", "policy", "dtype", "precision"),
    [
        ("Linear", None, "bf16", "default"),
        ("Gated", None, "fp16", "default"),
        ("MLP", None, "bf16", "default"),
        ("Linear", lt.PerChannelInt8(), "fp16", "default"),
        ("MLP", INT4, "bf16", "default"),
        pytest.param("Gated", lt.PerGroupInt4(128), "bf16", "fp8", marks=pytest.mark.needs("has_wgmma")),
    ],
    ids=str,
)
def test_a_row_is_the_same_in_every_batch_position_and_layout(backend, kind, policy, dtype, precision):
    layer = layer_of(backend, kind, policy, dtype, lt.AMPConfig(precision, batch_invariant=True))
    x, residual = random((4096, K), dtype, 7), random((4096, N), dtype, 8)
    whole = bits(backend, layer(backend.put(x), residual=backend.put(residual)))
    for first, count in PARTS:
        rows = slice(first, first + count)
        found = layer(backend.put(x[rows]), residual=backend.put(residual[rows]))
        assert np.array_equal(bits(backend, found), whole[rows]), (first, count)
    for lay, misalign in ((lambda a: a, 2), (np.asfortranarray, 0), (lambda a: np.repeat(a, 2, -1)[..., ::2], 0)):
        arrays = (backend.put(lay(each[:40]), misalign) for each in (x, residual, poisoned((40, N), dtype)))
        found = layer(**dict(zip(("x", "residual", "out"), arrays)))
        assert np.array_equal(bits(backend, found), whole[:40])
    uneven = (backend.put(each[:60].reshape(3, 20, -1)[:, :5]) for each in (x, residual))
    found = layer(**dict(zip(("x", "residual"), uneven)))
    assert np.array_equal(bits(backend, found), whole[:60].reshape(3, 20, -1)[:, :5])


@pytest.mark.parametrize("weight", ["aligned", "unaligned", "K first"])
def test_every_candidate_and_a_tuned_cache_give_the_same_right_bits(backend, weight):
    x, w = random((70, K), "bf16"), random((N, K), "bf16", 1, scale=0.03)
    a, b = backend.put(x), backend.put(w.T.copy() if weight == "K first" else w.T, 2 * (weight == "unaligned"))
    lt.plan_matmul(a, b, tune="measure")  # which may choose a split of K
    Expected(x, w.T).check(first := backend.get(lt.matmul(a, b, precision=INVARIANT)))
    for tune in ("measure", "auto", *lt.plan_matmul(a, b, precision=INVARIANT).candidates()):
        assert np.array_equal(bits(backend, lt.matmul(a, b, precision=INVARIANT, tune=tune)), first.view(np.uint16))
    assert np.array_equal(bits(backend, lt.matmul(a[3], b, precision=INVARIANT)), first.view(np.uint16)[3])


@pytest.mark.gpu
def test_a_choice_that_would_change_the_bits_is_refused(gpu):
    arrays = gpu.put_all({"a": random((70, K), "bf16"), "b": random((N, K), "bf16").T, "bias": random((N,), "bf16")})
    choice = lt.plan_matmul(**arrays, precision=INVARIANT).choice
    split = choice | {"settings": choice["settings"] | {"tile_m": 32, "split": 2}}
    for other in (lt.plan_matmul(**arrays).choice, split, choice | {"fused": []}):
        with pytest.raises(lt.UnsupportedError, match="the given choice cannot run"):
            lt.matmul(**arrays, precision=INVARIANT, tune=other)


@pytest.mark.parametrize(
    ("device", "dtype", "precision"),
    [
        (GPUS[1]._replace(capability=(7, 5)), lt.DType.FP16, "default"),
        (GPUS[0], lt.DType.FP32, "tf32"),
        (GPUS[0], BF16, "fp8"),
    ],
)
def test_what_cannot_be_invariant_raises(device, dtype, precision):
    views = {role: View.dense(role, dtype, (64, 64)) for role in "ab"}
    request = Request.parse(None, None, lt.AMPConfig(precision, batch_invariant=True), None)
    with pytest.raises(lt.UnsupportedError, match="Batch invariance needs compute capability 8.0"):
        by_rule(make_problem(views, device, request)[0])


def test_the_flag_is_checked_and_kept():
    with pytest.raises(lt.ArgumentTypeError, match="batch_invariant"):
        lt.AMPConfig(batch_invariant="yes")
    assert lt.AMPConfig("default") != INVARIANT and pickle.loads(pickle.dumps(INVARIANT)) == INVARIANT
    weight = random((8, 8))
    with pytest.raises(lt.ArgumentError, match="differ in their batch invariance"):
        lt.Gated(lt.Linear(weight, precision=INVARIANT), lt.Linear(weight))


def test_the_torch_module_in_inference_and_in_training(backend, torch):
    import pycublaslt.torch as ltt

    module = ltt.Linear(K, N, device=backend.device, dtype=torch.bfloat16, precision=INVARIANT)
    x = torch.randn(300, K).to(backend.device, torch.bfloat16)
    (whole := pickle.loads(pickle.dumps(module))(x)).sum().backward()
    with torch.no_grad():
        assert all(torch.equal(module(x[first:][:count]), whole[first:][:count]) for first, count in PARTS[2:7])
