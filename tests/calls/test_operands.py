"""Any stride and alignment, and arrays of any framework."""

import gc
import importlib.util
import re
import weakref

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import pycublaslt as lt
from tests.support.oracle import Expected, check_matmul, poisoned, random
from tests.support.processes import python


def operands(dtype="bf16"):
    shapes = {"a": (40, 64), "b": (64, 48), "c": (40, 48), "bias": (48,), "residual": (40, 48)}
    return {name: random(shape, dtype, seed) for seed, (name, shape) in enumerate(shapes.items())}


@pytest.mark.parametrize("misalign", [1, 2, 4, 8])
@pytest.mark.parametrize("role", ["a", "b", "c", "bias", "residual", "out"])
def test_a_plan_for_aligned_arrays_takes_a_slice(backend, role, misalign):
    arrays = operands()
    expected = Expected(**arrays, activation="relu")
    arrays["out"] = poisoned((40, 48), "bf16")
    placed = backend.put_all(arrays)
    plan = lt.plan_matmul(**placed, activation="relu")
    given = lt.plan_matmul(**placed, activation="relu", tune=plan.choice)
    for subject in (plan, given):
        placed[role] = backend.put(arrays[role], misalign)
        expected.check(backend.get(subject.execute(**placed)))
        backend.assert_guards_intact(placed["out"])


@pytest.mark.parametrize("misalign", [0, 4, 8])
@pytest.mark.parametrize("role", ["a", "b", "residual", "out"])
def test_rows_that_are_less_aligned_than_the_first(backend, role, misalign):
    shapes = {"a": (72, 24), "b": (24, 64), "bias": (64,), "residual": (72, 64)}
    arrays = {name: random(shape, "bf16", seed) for seed, (name, shape) in enumerate(shapes.items())}
    expected = Expected(**arrays)
    arrays["out"] = poisoned((72, 64), "bf16")
    for gap in (1, 2, 4):
        laid = arrays | {role: np.pad(arrays[role], [(0, 0), (0, gap)])[:, :-gap]}
        placed = {name: backend.put(laid[name], misalign * (name in ("residual", "out"))) for name in laid}
        for choice in lt.plan_matmul(**placed).candidates():
            out = backend.put(laid["out"], misalign)
            expected.check(backend.get(lt.matmul(**placed | {"out": out}, tune=choice)))
            backend.assert_guards_intact(out)


VIEWS = {
    "every second row": lambda x: np.repeat(x, 2, axis=0)[::2],
    "every second column": lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
    "rows reversed": lambda x: x[::-1],
    "columns reversed": lambda x: x[..., ::-1],
    "one row for all": lambda x: np.broadcast_to(x[:1], x.shape),
    "one column for all": lambda x: np.broadcast_to(x[..., :1], x.shape),
    "column-major": np.asfortranarray,
}


@pytest.mark.parametrize("view", VIEWS)
def test_strided_views(backend, view):
    for role in ("a", "b", "c", "bias", "residual"):
        arrays = operands()
        check_matmul(backend, **arrays | {role: VIEWS[view](arrays[role])})
    if "for all" not in view:
        check_matmul(backend, **operands(), out=VIEWS[view](poisoned((40, 48), "bf16")))


def test_odd_strides_on_axes_of_length_one(backend):
    row, column = random((1, 64), "fp16"), random((64, 1), "fp16")
    row, column = as_strided(row, strides=(6, 2)), as_strided(column, strides=(2, -14))
    check_matmul(backend, row, column, bias=random((1,), "fp16"))
    check_matmul(backend, column, row, bias=random((64,), "fp16"))


@pytest.mark.parametrize("activation", [None, "gelu", "silu"])
@pytest.mark.parametrize("role", ["c", "residual"])
@pytest.mark.parametrize("both", [False, True])
def test_out_may_be_c_or_residual(backend, role, activation, both):
    arrays = {name: value for name, value in operands().items() if both or name in ("a", "b", "bias", role)}
    expected, placed = Expected(**arrays, activation=activation), backend.put_all(arrays)
    for choice in lt.plan_matmul(**placed, activation=activation).candidates():
        placed[role] = backend.put(arrays[role])
        expected.check(backend.get(lt.matmul(**placed, out=placed[role], activation=activation, tune=choice)))


def test_other_overlaps_are_refused_and_interleaving_is_not(backend):
    content = random((32, 64))
    block = backend.put(content)
    left, right, other = block[:, :32], block[:, 32:], backend.put(random((32, 32)))
    plan = lt.plan_matmul(left, other, c=other)
    for refused in (
        lambda: lt.matmul(left, other, out=left),
        lambda: lt.matmul(other, left, out=block[:, 8:40]),
        lambda: plan.execute(other, other, c=left, out=left.T),
        lambda: plan.bind(other, other, c=left, out=block[:, 1:33]),
        lambda: lt.matmul(other, other, bias=left[3], out=left),
    ):
        with pytest.raises(lt.ArgumentError, match="out overlaps"):
            refused()
    backend.assert_unchanged(block)
    Expected(content[:, :32], backend.get(other)).check(backend.get(lt.matmul(left, other, out=right)))


def test_nothing_to_multiply(backend):
    extras = {"c": random((5, 7)), "beta": 2.0, "bias": random((7,)), "activation": "gelu"}
    check_matmul(backend, random((5, 0)), random((0, 7)), out=poisoned((5, 7)), tune="measure", **extras)
    check_matmul(backend, random((5, 0)), random((0, 7)), out=poisoned((5, 7)))
    for a_shape, b_shape in (((0, 4), (4, 7)), ((5, 4), (4, 0)), ((0, 5, 4), (0, 4, 7)), ((2, 0, 4), (4, 7))):
        check_matmul(backend, random(a_shape), random(b_shape), bias=random(b_shape[-1:]), tune="measure")


@pytest.mark.gpu
def test_an_empty_result_launches_nothing(gpu):
    a, b = gpu.put(random((0, 4))), gpu.put(random((4, 7)))
    assert gpu.kernel_count(lambda: lt.matmul(a, b, activation="silu")) == 0


@pytest.mark.parametrize("shape", [(40, 48), (48,)])
def test_beta_zero_ignores_nan(backend, shape):
    a, b = random((40, 64), "bf16"), random((64, 48), "bf16")
    check_matmul(backend, a, b, c=poisoned(shape, "bf16"), beta=0, out=poisoned((40, 48), "bf16"))


@pytest.mark.parametrize("batch", [(70_001,), (3, 30_000)])
def test_a_batch_beyond_a_grid(backend, batch):
    a, b = random((*batch, 2, 8), "fp16"), random((*batch, 8, 3), "fp16")
    check_matmul(backend, a, b, bias=random((3,), "fp16"), activation="silu")


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "n", "k"), [(66_000, 33_001, 8), (66_000, 8, 33_001), (2**31 + 64, 1, 1)])
def test_more_than_two_billion_elements(gpu, torch, m, n, k):
    """Small integers, so that every element is exact and can be compared on the GPU."""
    generator = torch.Generator("cuda").manual_seed(0)
    a, b, bias = (
        torch.randint(-1, 2, shape, generator=generator, device="cuda", dtype=torch.float16)
        for shape in ((m, k), (k, n), (n,))
    )
    result = lt.matmul(a, b + 2 * (k == 1), bias=bias, activation="relu")
    step = -(-m // 32)
    for start in range(0, m, step):
        exact = (a[start : start + step].double() @ (b + 2 * (k == 1)).double() + bias).relu()
        assert torch.equal(result[start : start + step].double(), exact)
    del a, result, exact
    torch.cuda.empty_cache()
    lt.release_scratch()


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OldDLPack:
    def __init__(self, array):
        self.array, self.__dlpack_device__ = array, array.__dlpack_device__

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


class OnlyInterface:
    def __init__(self, array, **changes):
        self.array, self.dtype = array, array.dtype
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | changes


@pytest.mark.parametrize("wrap", [OnlyDLPack, OldDLPack])
def test_dlpack_producers(backend, wrap):
    a, w, out = random((24, 40), "fp16"), random((16, 40), "fp16"), backend.put(poisoned((24, 16), "fp16"))
    x, b, target = wrap(backend.put(a)), wrap(backend.put(w.T)), wrap(out)
    Expected(a, w.T).check(backend.get(lt.matmul(x, b)))
    if wrap is OldDLPack:  # an unversioned export cannot say that it is immutable
        with pytest.raises(lt.ArgumentError, match="unversioned"):
            lt.matmul(x, b, out=target)
        return
    assert lt.matmul(x, b, out=target) is target
    Expected(a, w.T).check(backend.get(out))


def test_dlpack_tensors_are_released_and_their_read_only_flag_is_read():
    a = random((4, 4))
    alive, frozen = weakref.ref(a), np.zeros((4, 4), np.float32)
    frozen.flags.writeable = False
    with pytest.raises(lt.ArgumentError, match="read-only"):
        lt.matmul(a, a, out=OnlyDLPack(frozen))
    lt.matmul(OnlyDLPack(a), a)
    del a
    gc.collect()
    assert alive() is None


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_the_cuda_array_interface(gpu, dtype):
    a, b, out = random((24, 40), dtype), random((16, 40), dtype).T, gpu.put(poisoned((24, 16), dtype))
    x, w = OnlyInterface(gpu.put(a)), OnlyInterface(gpu.put(b))
    Expected(a, b).check(gpu.get(lt.matmul(x, w)))
    with pytest.raises(lt.ArgumentError, match="read-only"):
        lt.matmul(x, w, out=OnlyInterface(out, data=(out.data.ptr, True)))


def test_torch_tensors(backend, torch):
    a, w, bias = random((24, 40), "bf16"), random((16, 40), "bf16"), random((16,), "bf16")
    x, weight = (torch.tensor(v.astype(np.float32)).bfloat16().to(backend.device) for v in (a, w))

    def values(tensor):
        assert isinstance(tensor, torch.Tensor)
        return tensor.float().cpu().numpy().astype(a.dtype)

    Expected(a, w.T, bias=bias).check(values(lt.matmul(x, weight.T, bias=backend.put(bias))))
    Expected(a, w.T).check(backend.get(lt.matmul(OnlyDLPack(x), weight.T)))
    Expected(-a, w.T).check(values(lt.matmul(x._neg_view(), weight.T)))
    out = x.new_zeros(24, 16)
    with pytest.raises(lt.ArgumentError, match="negated"):
        lt.matmul(x, weight.T, out=out._neg_view())
    with pytest.raises(lt.ArgumentError, match="resolve_neg"):
        lt.plan_matmul(x, weight.T).bind(x._neg_view(), weight.T)
    parameter = torch.nn.Parameter(weight)
    with pytest.raises(lt.ArgumentError, match="pycublaslt.torch"):
        lt.matmul(x, parameter.T, out=out)
    for odd in (x.to_sparse(), x.to("meta")):
        with pytest.raises(lt.Error, match="^a is"):
            lt.matmul(odd, weight.T)
    assert not out.any()
    with torch.no_grad():
        Expected(a, w.T).check(values(lt.matmul(x, parameter.T)))


def test_a_plan_holds_no_operands_and_a_bound_call_does():
    a, b = random((4, 4)), random((4, 4), seed=1)
    alive, plan = weakref.ref(a), lt.plan_matmul(a, b)
    plan.execute(a, b)
    step = plan.bind(a, b)
    del a
    Expected(alive(), b).check(step())
    del step
    assert alive() is None


class CopyingDLPack:
    """A producer that cannot share its memory."""

    def __init__(self, array):
        self.array, self.__dlpack_device__ = array, array.__dlpack_device__

    def __dlpack__(self, stream=None, max_version=None, copy=None):
        if copy is False:
            raise BufferError("only a copy can be exported")
        return self.array.copy().__dlpack__(stream=stream, max_version=max_version)


def test_an_exported_copy_is_read_but_neither_written_nor_bound(backend):
    x = backend.put(a := random((16, 16), "fp16"))
    Expected(a, a).check(backend.get(lt.matmul(CopyingDLPack(x), x)))
    with pytest.raises(lt.ArgumentError, match="out is read-only.* a copy"):
        lt.matmul(x, x, out=CopyingDLPack(backend.put(a)))
    with pytest.raises(lt.ArgumentError, match="only a copy"):
        lt.Linear(x).bind(CopyingDLPack(x))


JAX = """
import cupy, jax.numpy as jnp, pycublaslt as lt
x, out, stream = jnp.ones((32, 32), "float16"), jnp.zeros((32, 32), "float16"), cupy.cuda.Stream(non_blocking=True)
assert x.device.platform == "gpu" and (lt.matmul(x, x).get() == 32).all()
with stream:
    stream.begin_capture()
    y = lt.matmul(x, x)
    stream.end_capture().launch()
    assert (y.get() == 32).all()
try:
    lt.matmul(x, x, out=out)
except lt.ArgumentError as error:
    print(error, out.any())
"""


@pytest.mark.gpu
@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
def test_jax_arrays_are_read_under_capture_and_never_written():
    assert re.search("read-only.*False", python("-c", JAX, XLA_PYTHON_CLIENT_PREALLOCATE="false"))


JAX_TRACER = """
import jax, pycublaslt as lt
try:
    jax.jit(lambda a: lt.matmul(a, a))(jax.numpy.ones((8, 8)))
except lt.UnsupportedError as error:
    print(error)
"""
MANAGED = """
import numpy as np, pycublaslt as lt
from numba import cuda
m = cuda.managed_array((256, 256), "f4")
m[:] = np.arange(256) % 5
exact = np.array(m, "f8")
for a, expected in ((m, exact @ exact), (m[:64], exact[:64] @ exact)):
    plan = lt.plan_matmul(a, m)
    assert plan.route == "cublaslt" and (plan.execute(a, m).get() == expected).all()
print("on the GPU")
"""


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("package", "program", "said"),
    [("jax", JAX_TRACER, "outside jax.jit"), ("numba", MANAGED, "on the GPU")],
    ids=["JAX tracer", "Numba managed"],
)
def test_arrays_that_are_not_what_they_seem(package, program, said, monkeypatch):
    if not importlib.util.find_spec(package):
        pytest.skip(f"needs {package}")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    assert said in python("-c", program)
