"""Complex products, with conjugated operands."""

import itertools
import re

import numpy as np
import pytest

import pycublaslt as lt
from tests.support.oracle import Expected, check_matmul, poisoned, random
from tests.support.problems import complex_problem, put_conjugated

TYPES = ["complex64", "complex128"]


@pytest.mark.parametrize("seed", range(24))
def test_random_problems(backend, seed):
    check_matmul(backend, **complex_problem(seed)[0])


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("shape", [(48, 64, 80), (1, 33, 7), (33, 1, 7), (5, 7, 1)])
def test_conjugated_factors_are_read_in_place_in_every_order(backend, dtype, shape):
    m, n, k = shape
    for conjugates, orders in itertools.product(("a", "b", "ab"), itertools.product("CF", repeat=3)):
        arrays = random((m, k), dtype), random((k, n), dtype, 1), poisoned((m, n), dtype)
        arrays = {name: np.array(array, order=order) for name, array, order in zip(("a", "b", "out"), arrays, orders)}
        placed = backend.put_all(arrays) | {name: put_conjugated(backend, arrays[name]) for name in conjugates}
        plan, expected = lt.plan_matmul(**placed, alpha=1 + 2j), Expected(arrays["a"], arrays["b"], alpha=1 + 2j)
        copies = len(re.findall(r"copy [ab]\b", plan.describe()))
        assert copies <= (conjugates == "ab" and orders[0] != orders[1]), (conjugates, orders)
        for choice in {each["pad"]: each for each in reversed(plan.candidates())}.values():
            placed["out"] = backend.put(arrays["out"])
            expected.check(backend.get(lt.matmul(**placed, alpha=1 + 2j, tune=choice)))


@pytest.mark.parametrize("dtype", TYPES)
def test_a_tuned_plan_takes_other_coefficients_and_conjugates(backend, dtype):
    a, b, c = (random(shape, dtype, seed) for seed, shape in enumerate([(3, 40, 72), (3, 72, 24), (3, 40, 24)]))
    placed = backend.put_all({"a": a, "b": b, "c": c})
    plan = lt.plan_matmul(lt.conjugated(placed["a"]), placed["b"], c=placed["c"], tune="measure")
    assert plan.source == "measured" and "wrong" not in plan.describe()
    assert lt.plan_matmul(**placed).source == "heuristic"
    Expected(a, b, c=c, alpha=2j, beta=np.complex64(1 - 1j)).check(
        backend.get(plan.execute(**placed, alpha=2j, beta=np.complex64(1 - 1j)))
    )
    bound = plan.bind(**{name: lt.conjugated(array) for name, array in placed.items()}, beta=-3j)
    Expected(a.conj(), b.conj(), c=c.conj(), beta=-3j).check(backend.get(bound()))
    Expected(a, b).check(backend.get(lt.matmul(lt.conjugated(lt.conjugated(placed["a"])), placed["b"])))


@pytest.mark.parametrize("dtype", TYPES)
def test_elements_need_no_alignment(backend, dtype):
    a, b, bias = random((9, 5), dtype), random((5, 7), dtype), random((7,), dtype)
    out = backend.put(poisoned((9, 7), dtype), 4)
    lt.matmul(put_conjugated(backend, a, 4), backend.put(b, 4), bias=backend.put(bias, 4), out=out)
    Expected(a, b, bias=bias).check(backend.get(out))
    backend.assert_guards_intact(out)


def test_torch_conjugates_lazily(backend, torch):
    a, b = random((16, 16), "complex64"), random((16, 16), "complex64", 1)
    x, y = (torch.from_numpy(each).to(backend.device) for each in (a, b))
    plan = lt.plan_matmul(x, y)
    for _ in range(3):  # a warm call must still tell them apart
        Expected(a, b).check(plan.execute(x, y).cpu().numpy())
        Expected(a.conj(), b).check(plan.execute(x.conj(), y).cpu().numpy())
        Expected(a, b.conj().T).check(plan.execute(x, y.mH).cpu().numpy())
        Expected(a, b.conj()).check(plan.execute(x, lt.conjugated(y)).cpu().numpy())
    with pytest.raises(lt.ArgumentError, match="out is read-only, a conjugate"):
        plan.execute(x, y, out=torch.empty_like(x).conj())


def test_dlpack_and_real_conjugates(backend):
    class Exporter:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    for dtype in (*TYPES, "fp32"):
        a = random((8, 8), dtype)
        Expected(a.conj(), a).check(backend.get(lt.matmul(lt.conjugated(Exporter(backend.put(a))), backend.put(a))))


Z, REAL, ONE = np.ones((16, 16), "F"), np.ones((16, 16), "f4"), np.ones(1, "f4")
MEANINGLESS = {
    "activation": lambda: lt.matmul(Z, Z, activation="relu"),
    "a_scale": lambda: lt.matmul(Z, Z, a_scale=ONE),
    "amax_out": lambda: lt.matmul(Z, Z, amax_out=ONE),
    "precision": lambda: lt.matmul(Z, Z, precision="bf16"),
    "precision: tf32": lambda: lt.matmul(*[Z.astype("D")] * 2, precision="tf32"),
    "out_dtype is fp32": lambda: lt.matmul(Z, Z, out_dtype="fp32"),
    "out_dtype is complex64": lambda: lt.matmul(REAL, REAL, out_dtype="complex64"),
    "b is fp32": lambda: lt.matmul(Z, REAL),
    "c is fp32": lambda: lt.matmul(Z, Z, c=REAL),
    "bias is complex64": lambda: lt.matmul(REAL, REAL, bias=Z[0]),
    "alpha.*finite": lambda: lt.matmul(Z, Z, alpha=complex(1, np.nan)),
    "no c": lambda: lt.matmul(Z, Z, beta=1j),
    "out is read-only": lambda: lt.matmul(Z, Z, out=lt.conjugated(Z.copy())),
    "quantized weight": lambda: lt.matmul(Z, lt.quantize(REAL, lt.PerChannelInt8()).T),
    "offsets": lambda: lt.grouped_matmul(Z, Z[None], np.array([16])),
    "None": lambda: lt.matmul(Z, Z, c=lt.conjugated(None)),
}


@pytest.mark.parametrize("cause", MEANINGLESS)
def test_what_has_no_meaning_raises(cause):
    with pytest.raises((lt.ArgumentError, lt.ArgumentTypeError), match=cause):
        MEANINGLESS[cause]()


ONLY_REAL = [
    lambda: lt.Linear(Z),
    lambda: lt.Linear(REAL)(Z),
    lambda: lt.Linear(REAL, Z[0]),
    lambda: lt.Linear(REAL, precision="bf16")(Z),
    lambda: lt.Linear(REAL)(REAL, residual=Z),
    lambda: lt.linear(Z, Z),
    lambda: lt.RMSNorm(Z[0]),
    lambda: lt.RMSNorm(REAL[0])(Z),
    lambda: lt.Experts(Z[None], Z[None], Z[None]),
    lambda: lt.cast(Z, "fp32"),
    lambda: lt.cast(REAL, "complex64"),
    lambda: lt.quantize(Z, lt.PerChannelInt8()),
    lambda: lt.Linear(REAL)(REAL, out=Z.copy()),
    lambda: lt.quantize_rows(Z),
    lambda: lt.quantize_blocks(Z),
    lambda: lt.LossScaler(device="cpu").unscale([Z.copy()]),
]


@pytest.mark.parametrize("index", range(len(ONLY_REAL)))
def test_all_else_takes_only_real_numbers(index):
    with pytest.raises(lt.ArgumentTypeError, match="complex64"):
        ONLY_REAL[index]()
