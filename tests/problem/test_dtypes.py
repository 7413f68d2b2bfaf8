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
    assert (found.numpy, found.is_float, found.is_complex) == (scalar, "f" in name, "complex" in name)


def test_torch_types(torch):
    for found in lt.DType:
        assert lt.dtype(getattr(torch, found.numpy.name)) is found


@pytest.mark.parametrize("value", [None, "fp4", np.clongdouble, np.int64, bool, np.dtype(">f4"), 3, [], np.floating])
def test_other_types_raise(value):
    with pytest.raises(lt.ArgumentTypeError, match="bf16"):
        lt.dtype(value)
