import ml_dtypes
import numpy as np
import pytest

import pycublaslt as lt


@pytest.mark.parametrize(
    ("name", "scalar", "code", "bits", "largest", "eps"),
    [
        ("fp64", np.float64, 1, 64, 1.7976931348623157e308, 2**-52),
        ("fp32", np.float32, 0, 32, (2 - 2**-23) * 2**127, 2**-23),
        ("fp16", np.float16, 2, 16, 65504, 2**-10),
        ("bf16", ml_dtypes.bfloat16, 14, 16, (2 - 2**-7) * 2**127, 2**-7),
        ("fp8_e4m3", ml_dtypes.float8_e4m3fn, 28, 8, 448, 2**-3),
        ("fp8_e5m2", ml_dtypes.float8_e5m2, 29, 8, 57344, 2**-2),
        ("fp4_e2m1", ml_dtypes.float4_e2m1fn, 33, 4, 6, 2**-1),
        ("e8m0", ml_dtypes.float8_e8m0fnu, 30, 8, 2.0**127, 1),
        ("int32", np.int32, 10, 32, 2**31 - 1, 0),
        ("int8", np.int8, 3, 8, 127, 0),
        ("uint8", np.uint8, 8, 8, 255, 0),
        ("complex64", np.complex64, 4, 64, (2 - 2**-23) * 2**127, 2**-23),
        ("complex128", np.complex128, 5, 128, 1.7976931348623157e308, 2**-52),
    ],
)
def test_traits(name, scalar, code, bits, largest, eps):
    found = lt.DType[name.upper()]
    for spelling in (name, name.upper(), scalar, np.dtype(scalar), np.dtype(scalar).name, found):
        assert lt.dtype(spelling) is found
    assert (lt.cuda_data_type(name), found.bits, found.max, found.eps) == (code, bits, largest, eps)
    assert (found.numpy, found.is_float, found.is_complex) == (scalar, "f" in name or name == "e8m0", "complex" in name)


def test_torch_types(torch):
    for found in lt.DType:
        assert lt.dtype(getattr(torch, found.numpy.name + "_x2" * (found.bits == 4))) is found


@pytest.mark.parametrize(
    "spelling", ["f2", "<f4", "=f8", "e", "f", "F", "D", "half", "double", "i1", "B", float, np.single]
)
def test_numpys_spellings(spelling):
    assert lt.dtype(spelling).numpy == np.dtype(spelling) == lt.Spec((4, 8), spelling, device="cpu").dtype.numpy


@pytest.mark.parametrize(
    "value",
    [None, "fp4", "i8", ">f2", "f4,f4", "(2,", "", np.clongdouble, np.int64, bool, np.dtype(">f4"), 3, [], object],
)
def test_other_types_raise(value):
    with pytest.raises(lt.ArgumentTypeError, match="bf16"):
        lt.dtype(value)


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["torch", "jax"])
def test_results_pass_to_other_libraries_as_the_manual_says(gpu, library, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    other = pytest.importorskip("torch" if library == "torch" else "jax.numpy")
    values = np.float32([[0.5, -3], [448, 1.25]])
    bf16, fp8 = (lt.cast(gpu.put(values), name) for name in ("bf16", "fp8_e4m3"))
    as_fp8 = other.from_dlpack(fp8.view("u1")).view(other.float8_e4m3fn if library == "torch" else "float8_e4m3fn")
    for passed, dtype in ((other.from_dlpack(bf16), other.bfloat16), (as_fp8, other.float8_e4m3fn)):
        assert passed.dtype == dtype and passed.tolist() == lt.cast(passed, "f4").tolist() == values.tolist()
    if library == "torch":
        back = gpu.cupy.from_dlpack(as_fp8.view(other.uint8)).view(ml_dtypes.float8_e4m3fn)
        assert np.array_equal(gpu.get(back).astype("f4"), values)
