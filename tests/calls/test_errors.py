import numpy as np
import pytest

import pycublaslt as lt
from tests.support.oracle import poisoned, random
from tests.support.processes import python

REFUSED = [
    ({"b": random((5, 6))}, ValueError, r"\(4, 8\).*\(5, 6\)"),
    ({"b": random((6, 8))}, ValueError, r"pass b\.T"),
    ({"b": random((8, 6), "fp16")}, TypeError, "a is fp32 but b is fp16"),
    ({"b": np.zeros((8, 6), np.int64)}, TypeError, "^b: .*int64"),
    ({"b": [[1.0]]}, TypeError, r"^b\[0\]: got list"),
    ({"b": None}, TypeError, "^b: got None"),
    ({"a": random(())}, ValueError, "a is a scalar"),
    ({"a": random((2, 4, 8)), "b": random((3, 8, 6))}, ValueError, "batch axes"),
    ({"a": random((5, 8))}, ValueError, r"out has shape \(4, 6\), but a @ b has \(5, 6\)"),
    ({"bias": random((4,))}, ValueError, r"bias has shape \(4,\).*\(6,\)"),
    ({"bias": np.zeros(6, np.int32)}, TypeError, "bias is int32"),
    ({"c": random((6, 4))}, ValueError, "^c has shape"),
    ({"residual": random((2, 4, 6))}, ValueError, "^residual has shape"),
    ({"beta": 0.5}, ValueError, "no c"),
    ({"alpha": "2"}, TypeError, "^alpha"),
    ({"alpha": 1j}, TypeError, "^alpha"),
    ({"alpha": 1e39}, ValueError, "finite in fp32"),
    ({"alpha": float("nan")}, ValueError, "finite"),
    ({"activation": "tanh"}, ValueError, "gelu_erf"),
    ({"activation": ["relu"]}, ValueError, "^activation"),
    ({"out_dtype": "fp16"}, TypeError, "out is fp32, but the result is fp16"),
    ({"out_dtype": "fp7"}, TypeError, "^out_dtype"),
    ({"precision": "fast"}, ValueError, "^precision.*tf32"),
    ({"precision": 3}, ValueError, "^precision"),
    (
        {"a": random((4, 8), "fp64"), "b": random((8, 6), "fp64"), "out_dtype": "fp32", "precision": "tf32"},
        ValueError,
        "double",
    ),
    ({"tune": "fastest"}, ValueError, "^tune.*exhaustive"),
    ({"tune": {"route": "cublaslt"}}, ValueError, "not a choice"),
    ({"tune": {"route": "magic", "pad": False, "fused": [], "settings": {}}}, ValueError, "no route 'magic'"),
    ({"tune": "cached"}, LookupError, "measure"),
    ({"workspace_limit": -1}, ValueError, "^workspace_limit"),
    ({"workspace_limit": 1.5}, TypeError, "^workspace_limit"),
    ({"a_scale": random((4,))}, ValueError, r"a_scale has shape \(4,\).*\(4, 1\)"),
    ({"b_scale": random((1, 6), "fp16")}, TypeError, "b_scale is fp16; it must be fp32"),
    ({"amax_out": random((2,))}, ValueError, "^amax_out"),
    ({"stream": "main"}, (TypeError, ValueError), "^stream"),
    ({"a": lt.Spec((4, 8), "fp32", device="cpu")}, (TypeError, ValueError), "Spec|cpu"),
]


@pytest.mark.parametrize(("changes", "kind", "message"), REFUSED)
def test_a_refused_call_explains_itself_and_writes_nothing(backend, changes, kind, message):
    placed = backend.put_all({"a": random((4, 8)), "b": random((8, 6)), "out": random((4, 6)), **changes})
    with pytest.raises(lt.Error, match=message) as caught:
        lt.matmul(**placed)
    assert isinstance(caught.value, kind)
    backend.assert_unchanged(placed["out"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a": random((5, 8))}, r"a has shape \(5, 8\), but the plan is for \(4, 8\)"),
        ({"bias": random((6,), "bf16")}, "bias is bf16, but the plan is for fp32"),
        ({"bias": None}, "bias is missing"),
        ({"c": random((4, 6))}, "c was given"),
        ({"beta": 1.0}, "no c"),
        ({"out": np.broadcast_to(poisoned((6,)), (4, 6))}, "^out.*(broadcast|read-only)"),
        ({"scratch": np.zeros(64, np.uint8)[::2]}, "^scratch"),
    ],
)
@pytest.mark.parametrize("method", ["execute", "bind"])
def test_arrays_that_do_not_fit_the_plan(backend, changes, message, method):
    placed = backend.put_all({"a": random((4, 8)), "b": random((8, 6)), "bias": random((6,)), "out": random((4, 6))})
    with pytest.raises(lt.Error, match=message):
        getattr(lt.plan_matmul(**placed), method)(**placed | backend.put_all(changes))
    backend.assert_unchanged(placed["out"])


def test_host_arrays_that_cannot_be_used():
    a, frozen = random((4, 4)), random((4, 4))
    frozen.flags.writeable = False
    with pytest.raises(lt.ArgumentError, match="out is read-only"):
        lt.matmul(a, a, out=frozen)
    with pytest.raises(lt.ArgumentTypeError, match="mask"):
        lt.matmul(np.ma.masked_less(a, 0), a)
    with pytest.raises(lt.ArgumentTypeError, match="byte order"):
        lt.matmul(a.astype(">f4"), a.astype(">f4"))


@pytest.mark.parametrize(
    "arguments", [((-1, 2), "fp32"), ((2.5,), "fp32"), (3, "fp32"), ((2, 2), "fp32", (4,)), ((2,), "fp32", None, "gpu")]
)
def test_bad_specs(arguments):
    with pytest.raises(lt.Error, match="^(shape|strides|device): "):
        lt.Spec(*arguments)


@pytest.mark.gpu
def test_devices_are_never_mixed(gpu):
    a = random((4, 4))
    with pytest.raises(lt.ArgumentError, match="b is on cpu but a is on cuda:0"):
        lt.matmul(gpu.put(a), a)
    with pytest.raises(lt.ArgumentError, match="the plan is for cpu"):
        lt.plan_matmul(a, a).execute(gpu.put(a), gpu.put(a))
    with pytest.raises(lt.ArgumentError, match="cuda:99 does not exist"):
        lt.plan_matmul(*[lt.Spec((4, 4), "fp32", device="cuda:99")] * 2)


@pytest.mark.gpu
def test_exhausted_memory_is_a_memory_error_and_leaves_the_library_usable(gpu):
    tall, wide = (gpu.put(np.broadcast_to(np.float32(1), shape)) for shape in ((1 << 20, 1), (1, 1 << 20)))
    for attempt in (lambda: lt.matmul(tall, wide), lambda: lt.plan_matmul(tall, wide, tune="measure")):
        with pytest.raises(lt.OutOfMemoryError) as caught:
            attempt()
        assert isinstance(caught.value, MemoryError)
    assert gpu.get(lt.matmul(wide, tall)) == 1 << 20


def test_importing_and_host_work_load_no_gpu_package():
    code = """
import sys, numpy, pycublaslt as lt, pycublaslt.binding
lt.matmul(numpy.eye(2), numpy.eye(2))
loaded = [name for name in ("cupy", "torch", "cuda.bindings") if name in sys.modules]
print(loaded, "libcublas" in open("/proc/self/maps").read())"""
    assert python("-c", code) == "[] False\n"


@pytest.mark.parametrize(
    ("setup", "attempt", "environment"),
    [
        ("sys.modules['cuda'] = None", "lt.plan_matmul(spec, spec)", {}),
        ("sys.modules['cuda'] = None", "binding.version()", {}),
        ("", "lt.plan_matmul(spec, spec)", {"CUDA_VISIBLE_DEVICES": ""}),
        ("", "binding.Handle()", {"CUDA_VISIBLE_DEVICES": ""}),
        ("", "binding.version()", {"PYCUBLASLT_LIBRARY": "no-such-library.so"}),
    ],
)
def test_what_is_missing_names_the_extra_to_install(setup, attempt, environment):
    code = f"""
import sys
{setup}
import pycublaslt as lt
from pycublaslt import binding
spec = lt.Spec((4, 4), "fp32")
try:
    {attempt}
except lt.UnavailableError as error:
    print(error)"""
    assert "pycublaslt[cu12] or pycublaslt[cu13]" in python("-c", code, **environment)
