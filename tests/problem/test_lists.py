"""Batches whose matrices each have an address of their own."""

import numpy as np
import pytest

import pycublaslt as lt
from pycublaslt import binding
from pycublaslt.runtime.devices import get_device
from tests.problem.test_device_scalars import check_every_way
from tests.support.oracle import Expected, poisoned, random


def apart(backend, stacked):
    return [backend.put(each) for each in stacked]


def joined(backend, arrays):
    for each in arrays:
        backend.assert_guards_intact(each)
    return np.stack([backend.get(each) for each in arrays])


def is_native(backend):
    if backend.device == "cpu" or binding.version() < 120900:
        return False
    return not (
        get_device(0).capability in ((12, 0), (12, 1)) and 130100 <= binding.version() <= 130600
    )  # fault 6040940


@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize(("count", "dtype"), [(1, "fp32"), (3, "fp64"), (300, "fp16")])
def test_lists_through_a_tuned_plan(backend, count, dtype, activation):
    a, w = random((count, 24, 40), dtype), random((count, 16, 40), dtype)
    x, b, out = apart(backend, a), apart(backend, w.mT), apart(backend, poisoned((count, 24, 16), dtype))
    plan = lt.plan_matmul(x, b, out=out, activation=activation, tune="measure")
    assert (plan.route == "cublaslt pointer arrays") == (is_native(backend) and not activation)
    assert ("stack the list a" in plan.describe()) == (plan.route != "cublaslt pointer arrays")
    assert plan.bind(x, b, out=out)() is out
    Expected(a, w.mT, activation=activation).check(joined(backend, out))
    # The same plan takes other arrays, a stacked one, and no out.
    Expected(a[::-1], w.mT, activation=activation).check(backend.get(plan.execute(x[::-1], tuple(b))))
    Expected(a, w.mT, activation=activation).check(backend.get(plan.execute(backend.put(a), b)))


@pytest.mark.parametrize("dtype", ["bf16", "complex64"])
def test_accumulating_into_a_list_with_one_shared_factor(backend, dtype):
    a, b, c = random((20, 8, 24), dtype), random((24, 16), dtype), random((20, 8, 16), dtype)
    out = apart(backend, c)
    lt.matmul(apart(backend, a), backend.put(b), c=out, beta=0.5, out=out)
    Expected(a, b, c=c, beta=0.5).check(joined(backend, out))


@pytest.mark.parametrize("way", ["pointer arrays", "copied lists", "broadcast"])
def test_complex_coefficients(backend, way):
    """A bias makes the plan stack the lists."""
    dtype = "complex128"
    a, b = random((2, 1, 8, 24) if way == "broadcast" else (3, 8, 24), dtype), random((3, 24, 16), dtype)
    keywords = {"c": random((a @ b).shape, dtype), "alpha": 0.5 - 2j, "beta": 3j}
    keywords |= {"bias": random((16,), dtype)} if way == "copied lists" else {}
    plan = check_every_way(backend, a, b, () if way == "broadcast" else ("a", "b", "c"), **keywords)
    routes = {each["route"] for each in plan.candidates()}
    assert ("cublaslt pointer arrays" in routes) == (is_native(backend) and way != "copied lists")


def test_conjugates_specs_and_empty_matrices(backend):
    a, b = random((3, 8, 24), "complex128"), random((3, 24, 16), "complex128")
    conjugates = [lt.conjugated(each) for each in apart(backend, a)]
    Expected(a.conj(), b).check(backend.get(lt.matmul(conjugates, apart(backend, b))))
    plan = lt.plan_matmul(*([lt.Spec(each.shape[1:], "D", device=backend.device)] * 3 for each in (a, b)))
    Expected(a, b).check(backend.get(plan.execute(apart(backend, a), apart(backend, b))))
    Expected(a[..., :0], b[:, :0]).check(backend.get(lt.matmul(apart(backend, a[..., :0]), apart(backend, b[:, :0]))))


@pytest.mark.gpu
@pytest.mark.parametrize("activation", [None, "relu"])
def test_a_graph_keeps_its_own_addresses(gpu, activation):
    a, b = random((2, 5, 16, 32), "fp16"), random((32, 8), "fp16")
    lists, w = [apart(gpu, each) for each in a], gpu.put(b)
    plan = lt.plan_matmul(lists[0], w, activation=activation)
    plan.execute(lists[0], w)
    graph, out = gpu.capture(lambda: plan.execute(lists[0], w))
    plan.execute(lists[1], w)
    graph.launch()
    Expected(a[0], b, activation=activation).check(gpu.get(out))


def test_tensors_are_watched(torch):
    a, out = [torch.ones(2, 3) for _ in range(20)], [torch.zeros(2, 2) for _ in range(20)]
    step = lt.plan_matmul(a, torch.ones(3, 2)).bind(a, torch.ones(3, 2), out=out)
    step()
    assert all(each._version == 1 and each.eq(3).all() for each in out)
    a[7].resize_(5, 3)
    with pytest.raises(lt.ArgumentError, match=r"a\[7\] has changed"):
        step()


@pytest.mark.parametrize("count", [3, 40])
def test_bad_lists_write_nothing(backend, count):
    a, b, out = (apart(backend, random((count, 8, 8), seed=seed)) for seed in range(3))
    last = {"shape": random((8, 9)), "dtype": random((8, 8), "fp16"), "strides": random((8, 8)).T}
    cases = [({"a": [*a[:-1], backend.put(each)]}, f"has {name}") for name, each in last.items()]
    cases += [
        ({"a": a[:-1]}, "different lengths"),
        ({"b": b[:1]}, "different lengths"),
        ({"a": []}, "empty list"),
        ({"a": [None] * count}, "holds None"),
        ({"a": [each[0] for each in a]}, "must be matrices"),
        ({"a": [[1.0]] * count}, r"a\[0\]: got list"),
        ({"a": a[:1], "b": backend.put(random((count, 8, 8))), "out": None}, "never broadcast"),
        ({"out": [*out[:-1], out[0]]}, r"out\[\d+\] overlaps out"),
        ({"out": [*out[:-1], a[0]]}, r"overlaps a\[0\]"),
        ({"c": [*out[1:], out[0]]}, r"overlaps c\["),
        ({"c": out[0]}, "overlaps c in"),
        ({"bias": a}, "bias: got list"),
        ({"b": [lt.quantize(b[0], lt.PerChannelInt8()).T] * count}, r"b\[0\] is a QuantizedWeight"),
    ]
    for change, message in cases:
        with pytest.raises(lt.Error, match=message):
            lt.matmul(**{"a": a, "b": b, "out": out, **change})
    backend.assert_unchanged(*a, *out)


def test_a_batch_that_broadcasts_on_one_axis_is_not_copied(backend):
    plan = check_every_way(backend, random((4, 8, 16, 128), "fp16"), random((1, 8, 128, 136), "fp16"))
    assert (plan.route == "cublaslt pointer arrays") == is_native(backend)
