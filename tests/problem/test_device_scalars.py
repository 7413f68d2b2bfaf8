"""alpha and beta as arrays, a bias for each GEMM, amax_out, dot products, and `x @ weight.T`."""

import numpy as np
import pytest

import pycublaslt as lt
from tests.support.oracle import NAMES, TYPES, Expected, check_matmul, poisoned, random


def check_every_way(backend, a, b, as_lists=(), **keywords):
    """Checks the first candidate of each backend and lowering, and returns the default plan."""
    given, expected = {"a": a, "b": b, **keywords}, Expected(a, b, **keywords)
    arrays = backend.put_all(given) | {name: [backend.put(each) for each in given[name]] for name in as_lists}
    plan = lt.plan_matmul(**arrays, tune="heuristic")
    for choice in {(each["route"], each["pad"], *each["fused"]): each for each in plan.candidates()[::-1]}.values():
        out = backend.put(poisoned(expected.value.shape, NAMES[expected.dtype]))
        expected.check(backend.get(lt.matmul(**arrays, out=out, tune=choice)))
        backend.assert_guards_intact(out)
    return plan


@pytest.mark.parametrize("on_device", [["alpha"], ["beta"], ["alpha", "beta"]])
@pytest.mark.parametrize(
    ("dtype", "scalar"), [("fp16", "fp32"), ("fp32", "fp64"), ("fp64", "fp64"), ("complex64",) * 2]
)
def test_coefficients_on_the_device(backend, dtype, scalar, on_device):
    numbers = {"alpha": 1 / 3 - 2j, "beta": 0.5j} if "complex" in dtype else {"alpha": 1 / 3, "beta": -1 / 7}
    numbers |= {name: np.array(numbers[name], TYPES[scalar]) for name in on_device}
    a, b, c = (random(shape, dtype) for shape in ((2, 40, 72), (2, 72, 24), (2, 40, 24)))
    plan = check_every_way(backend, a, b, c=c, **numbers)
    assert "finish" not in plan.describe() and "copy" not in plan.describe().partition("scratch")[0]


@pytest.mark.parametrize("dtype", ["bf16", "fp64", "complex128"])
def test_a_beta_of_zero_on_the_device_does_not_read_c(backend, dtype):
    zero = np.zeros(1, TYPES[dtype])
    check_every_way(backend, random((40, 72), dtype), random((72, 24), dtype), c=poisoned((40, 24), dtype), beta=zero)


def test_a_conjugated_coefficient(backend):
    a, b, alpha = random((9, 20), "complex64"), random((20, 7), "complex64"), np.array(1 + 2j, "F")
    arrays = backend.put_all({"a": a, "b": b}) | {"alpha": lt.conjugated(backend.put(alpha))}
    for choice in lt.plan_matmul(**arrays).candidates():
        Expected(a, b, alpha=1 - 2j).check(backend.get(lt.matmul(**arrays, tune=choice)))


@pytest.mark.asks_for_fp8
@pytest.mark.parametrize(("rows", "precision"), [(3, None), (150, None), (150, "fp8")])
def test_alpha_with_a_quantized_weight(backend, eager_fp8, rows, precision):
    weight = lt.quantize(backend.put(random((136, 256), "bf16")), lt.PerChannelFp8())
    arrays = {"a": backend.put(random((rows, 256), "bf16")), "b": weight.T, "precision": precision}
    plain, scaled = (backend.get(lt.matmul(**arrays, alpha=each)) for each in (1.0, backend.put(np.float32([-4]))))
    np.testing.assert_array_equal(scaled.astype("f4"), -4 * plain.astype("f4"))


def test_a_plan_takes_numbers_and_arrays_in_turn(backend):
    a, b = random((8, 16)), random((16, 4))
    x, w, three = backend.put(a), backend.put(b), backend.put(np.float32([3]))
    by_number, by_array = (lt.plan_matmul(x, w, alpha=each, tune="measure") for each in (2.0, three))
    for result, alpha in (
        (by_number.execute(x, w, alpha=three), 3),
        (by_number.execute(x, w), 2),
        (by_array.execute(x, w, alpha=5), 5),
        (by_array.bind(x, w, alpha=three)(), 3),
    ):
        Expected(a, b, alpha=alpha).check(backend.get(result))
    for call in (by_array.execute, by_array.bind):
        with pytest.raises(lt.ArgumentError, match="alpha is missing"):
            call(x, w)


@pytest.mark.gpu
def test_a_graph_reads_the_coefficients_at_each_replay(gpu):
    a, b, c = (random(shape, "fp64") for shape in ((40, 72), (72, 24), (40, 24)))
    arrays = gpu.put_all({"a": a, "b": b, "c": c, "alpha": np.zeros(1), "beta": np.zeros(1)})
    graph, out = gpu.capture(lt.plan_matmul(**arrays).bind(**arrays))
    for alpha, beta in ((1 / 3, 0.0), (-2.0, 1 / 7)):
        arrays["alpha"].set(np.array([alpha])), arrays["beta"].set(np.array([beta]))
        graph.launch()
        Expected(a, b, c=c, alpha=alpha, beta=beta).check(gpu.get(out))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"alpha": np.ones(2, "f4")}, "alpha has shape"),
        ({"alpha": np.ones(1, "i4")}, "alpha is int32"),
        ({"alpha": np.ones(1, "F")}, "alpha is complex64"),
        ({"alpha": [2.0]}, "alpha: got list"),
        ({"beta": np.ones(1, "f4")}, "no c"),
        ({"bias": np.ones((4, 6), "f4")}, "bias has shape"),
        ({"bias": np.ones((3, 4, 6), "f4")}, "bias has shape"),
        ({"bias": np.ones((2, 1, 6), "f4")}, r"\(3, 1, 6\)"),
    ],
)
def test_bad_arguments_write_nothing(backend, keywords, message):
    arrays = backend.put_all({"a": random((3, 4, 8)), "b": random((8, 6)), "out": random((3, 4, 6)), **keywords})
    with pytest.raises(lt.Error, match=message):
        lt.matmul(**arrays)
    backend.assert_unchanged(arrays["out"])


def test_alpha_may_not_lie_in_the_result(backend):
    out = backend.put(random((4, 6)))
    with pytest.raises(lt.ArgumentError, match="overlaps alpha"):
        lt.matmul(backend.put(random((4, 8))), backend.put(random((8, 6))), alpha=out[1, :1], out=out)


@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
@pytest.mark.parametrize(
    "shapes",
    [
        ((3, 40, 72), (3, 72, 64), (3, 1, 64)),
        ((3, 1, 72), (72, 64), (3, 1, 64)),  # the batch could be merged into the rows, but for the bias
        ((2, 3, 5, 72), (72, 19), (2, 1, 1, 19)),
    ],
)
def test_a_bias_for_each_gemm(backend, shapes, activation):
    a, b, bias = (random(shape, "bf16") for shape in shapes)
    plan = check_every_way(backend, a, b, bias=bias, activation=activation)
    assert activation or shapes[0][1] != 40 or "finish" not in plan.describe()


@pytest.mark.asks_for_fp8
@pytest.mark.parametrize("place", [(0, 0), (130, 7), (259, 135)])
def test_amax_of_a_wide_result_only_reads_it(backend, place):
    a, w = random((260, 64), "fp8_e4m3"), random((136, 64), "fp8_e4m3")
    a[place[0]], w[place[1]] = 8, -8
    amax = backend.put(np.float32([1e9]))
    arrays = {"a": backend.put(a), "b": backend.put(w).T, "amax_out": amax}
    Expected(a, w.T).check(backend.get(lt.matmul(**arrays)))
    assert backend.get(amax) == 4096
    assert backend.device == "cpu" or "amax kernel" in lt.plan_matmul(**arrays).describe()


@pytest.mark.parametrize("dtype", ["fp32", "fp64"])
@pytest.mark.parametrize(("size", "step"), [(1024, 1), (4097, 3), (5_000_003, 1)])
def test_a_dot_product(backend, dtype, size, step):
    a, b = random((size * step,), dtype, mean=0.1)[::step], random((size,), dtype, 1, mean=0.1)
    check_matmul(backend, a, b, alpha=-0.75)
    assert lt.plan_matmul(backend.put(a), backend.put(b)).route in ("dot", "reference")


def test_the_operator_on_a_quantized_weight(backend):
    x, weight = random((5, 128), "fp16"), lt.quantize(backend.put(random((24, 128), "fp16")), lt.PerChannelInt8())
    values = backend.get(weight.dequantize()).T
    Expected(x, values, formed="weight to fp16").check(backend.get(backend.put(x) @ weight.T))
    with pytest.raises(lt.ArgumentError, match=r"pass b\.T"):
        backend.put(x) @ weight


def test_the_operator_on_a_tensor(torch):
    weight, x = lt.quantize(torch.randn(24, 128), lt.PerChannelInt8()), torch.randn(5, 128)
    torch.testing.assert_close(x @ weight.T, x @ weight.dequantize().T)
