"""The cases of NumPy's tests of `matmul`, and of torch's samples for `matmul`, `addmm` and `linear`.

Their data are small integers here, so every result is exact. docs/migrating.md lists the deliberate differences.
"""

import itertools

import numpy as np
import pytest

import pycublaslt as lt
from tests.support.oracle import TYPES, Expected, check_matmul, random

FLOATS = ["fp64", "fp32", "fp16", "bf16"]
every_type = pytest.mark.parametrize("dtype", [*FLOATS, "int8", "fp8_e4m3"])
RESULTS = {"int8": "int32", "fp8_e4m3": "bf16"}


def integers(shape, dtype="fp64", seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).integers(-2, 3, shape)).astype(TYPES[dtype])


def assert_as_numpy(backend, a, b, dtype, out=None):
    given = {} if out is None else {"out": backend.put(out)}
    result = lt.matmul(backend.put(a), backend.put(b), **given)
    found, exact = backend.get(result), np.matmul(a.astype("i8"), b.astype("i8"))
    assert (found.shape, found.dtype) == (exact.shape, TYPES[RESULTS.get(dtype, dtype)])
    assert np.array_equal(found.astype("f8"), exact)
    if given:
        assert result is given["out"]
        backend.assert_guards_intact(result)


def shapes(text):
    """ "2x3 3, 4 4" is ((2, 3), (3,)) and ((4,), (4,)); "-" is a scalar."""
    return [
        [tuple(int(size) for size in each.split("x") if size != "-") for each in case.split()]
        for case in text.split(",")
    ]


NUMPY_SHAPES = shapes(
    "1x1 2x1x1, 2x1x1 1x1, 2x1x1 2x1x1, 2 2, 1x1 1, 1 1x1, 1x1 1x1, 1 1x2, 2x1 1, 2 2x1, 2x1 1x2, 2 2x2, 2 2x2x2,"
    "2x2 2, 2x2x2 2, 2x2 2x2, 2x2x2 2x2, 2x2 2x2x2, 2x2x2 2x2x2, 0x1x1 0x1x1, 3x0 0x3, 2x0 0, 100000x10 10x10,"
    "10000x10x10 1x10x10, 3x3 3x1, 1x3 3x3, 3x3x3 1x3x1, 3x3x3 1x3x3, 3x3x3 3x3x1,"
    "1x3x3 3x3x3, 3x1x3 3x3x3, 1x1x3 3x3x3"
)
TORCH_SHAPES = shapes(
    "20 20, 5x10 10, 10 10x5, 5x10 10x5, 5x0 0x10, 5x5x10 10, 5x5x10 10x5, 5x5x0 0x5, 10 5x10x5, 5x10 5x10x5,"
    "0x0 5x0x0, 5x5x10x10 5x5x10x5, 5x5x10x10 10, 10 5x5x10x5, 5x5x5 1x5x5"
)


@every_type
@pytest.mark.parametrize("cases", [NUMPY_SHAPES, TORCH_SHAPES], ids=["numpy", "torch"])
@pytest.mark.asks_for_fp8
def test_shapes_values_and_types(backend, dtype, cases):
    for a, b in cases:
        assert_as_numpy(backend, integers(a, dtype), integers(b, dtype, 1), dtype)


@pytest.mark.parametrize(
    ("a", "b"), shapes("1 2, 2x1 2, 2 1x2, 1x2 3x1, 1 -, - 1, 1x1 -, - 1x1, - -, 2x2x1 3x1x2"), ids=str
)
def test_shapes_that_numpy_refuses(backend, a, b):
    with pytest.raises(ValueError, match="shape|scalar"):
        lt.matmul(backend.put(integers(a)), backend.put(integers(b)))


@pytest.mark.parametrize("dtype", ["fp64", "bf16"])
def test_numpys_views(backend, dtype):
    """Every pair of its views that can be multiplied, which includes the pairs that it lists."""
    matrices = [
        integers((5, 3), dtype),
        integers((3, 7), dtype),
        integers((5, 6), dtype)[:, ::2],
        integers((3, 0), dtype),
    ]
    vectors = [
        view for size in (3, 5) for view in (integers((2 * size,), dtype)[:size], integers((2 * size,), dtype)[::2])
    ]
    views = [*matrices, *(matrix.T for matrix in matrices), matrices[0].T.copy(), matrices[1].T.copy(), *vectors]
    for a, b in itertools.product(views, views):
        if a.shape[-1] == b.shape[0]:
            assert_as_numpy(backend, a, b, dtype)


@pytest.mark.parametrize("dtype", ["fp64", "fp32"])
def test_every_order_of_both_operands_and_out(backend, dtype):
    def layouts(shape):
        for order, step in itertools.product("CF", (1, 2)):
            yield np.array(integers((shape[0] * step, shape[1] * step), dtype), order=order)[::step, ::step]

    for a, b, out in itertools.product(layouts((5, 3)), layouts((3, 7)), layouts((5, 7))):
        assert_as_numpy(backend, a, b, dtype, out)


def test_strided_outputs(backend):
    a, b, vector, cube = integers((5, 2)), integers((2, 2)), integers((2,)), np.ones((5, 2, 2))
    for case in (
        (a, b, cube[..., 0]),
        (a, vector, cube[:, 0, 0]),
        (vector, a.T, cube[:, 0, 0]),
        (a, b, np.ones((10, 2))[::2]),
        (b.T, a.T, np.ones((5, 2)).T),
    ):
        assert_as_numpy(backend, *case[:2], "fp64", case[2])
    empty = backend.put(np.ones((0, 1, 1)))
    with pytest.raises(ValueError, match="out has shape"):
        lt.matmul(empty, empty, out=backend.put(np.ones((1, 1, 1))))


@pytest.mark.parametrize("dtype", FLOATS)
def test_torchs_samples_of_addmm(backend, dtype):
    for c, a, b in shapes("2x3 2x2 2x3, 3x3 3x3 3x3, 1 2x2 2x3, - 2x2 2x3, 5x10 5x0 0x10, 10 5x0 0x10"):
        for alpha, beta in ((0.6, 0.2), (1, 1)):
            check_matmul(backend, random(a, dtype), random(b, dtype, 1), c=random(c, dtype, 2), alpha=alpha, beta=beta)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("has_bias", [True, False])
def test_torchs_samples_of_linear_and_their_gradients(backend, dtype, has_bias):
    cases = [(batch, k, n) for batch in ((), (0,), (8,), (2, 3)) for k, n in ((3, 4), (8, 8))] + [((2, 1, 2, 1), 2, 4)]
    for batch, k, n in cases:
        x, weight, bias, dy = (integers(shape, dtype) for shape in ((*batch, k), (n, k), (n,), (*batch, n)))
        layer = lt.Linear(backend.put(weight), backend.put(bias) if has_bias else None)
        y, saved = layer.forward_train(backend.put(x))
        Expected(x, weight.T, bias=bias if has_bias else None).check(backend.get(y))
        grads, rows = layer.backward(backend.put(dy), saved), dy.reshape(-1, n).astype("i8")
        assert np.array_equal(backend.get(grads.input), dy.astype("i8") @ weight.astype("i8"))
        assert np.array_equal(backend.get(grads.weight), rows.T @ x.reshape(-1, k).astype("i8"))
        assert np.array_equal(backend.get(grads.bias), rows.sum(0)) if has_bias else grads.bias is None


SQUARE = np.ones((2, 2))
DIFFERENCES = {
    **{f"{name} operands": lambda name=name: lt.matmul(*[SQUARE.astype(name)] * 2) for name in "?hilBHILgGO"},
    "no promotion": lambda: lt.matmul(SQUARE, SQUARE.astype("f4")),
    "no lists": lambda: lt.matmul([[1.0]], [[1.0]]),
    "out is a keyword": lambda: lt.matmul(SQUARE, SQUARE, SQUARE.copy()),
    "no axes": lambda: lt.matmul(SQUARE, SQUARE, axes=[(0, 1)] * 3),
    "out is not cast": lambda: lt.matmul(SQUARE, SQUARE, out=SQUARE.astype("f4")),
    "no complex alpha": lambda: lt.matmul(SQUARE, SQUARE, alpha=2 + 3j),
    "out is not an operand": lambda: lt.matmul(a := SQUARE.copy(), SQUARE, out=a),
    "a bias is a vector": lambda: lt.linear(SQUARE, SQUARE, SQUARE),
    "a weight is a matrix": lambda: lt.linear(SQUARE, SQUARE[0]),
    "integers are not scaled": lambda: lt.matmul(*[SQUARE.astype("i1")] * 2, alpha=2),
}


@pytest.mark.parametrize("name", DIFFERENCES)
def test_a_deliberate_difference_raises(name):
    with pytest.raises((TypeError, ValueError)) as caught:
        DIFFERENCES[name]()
    assert isinstance(caught.value, lt.Error) or name in ("out is a keyword", "no axes")
