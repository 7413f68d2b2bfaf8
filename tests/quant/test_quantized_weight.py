"""Policies, quantizing, and the weight as data."""

import copy
import gc
import pickle

import numpy as np
import pytest

import pycublaslt as lt
from tests.calls.test_operands import VIEWS
from tests.support.backends import Host
from tests.support.oracle import TYPES, random
from tests.support.weights import random_codes, random_weight, values_of

PRESETS = [
    lt.PerChannelFp8(),
    lt.PerChannelInt8(),
    lt.PerGroupInt4(128),
    lt.PerGroupInt4(32, symmetric=False),
    lt.PerGroupInt4(None, symmetric=False),
    lt.PerGroupFp4(16),
    lt.PerGroupNf4(),
    lt.QuantPolicy("bnb_fp4", 32),
    lt.QuantPolicy("int8", 64, zero_points=True),
    lt.QuantPolicy("fp8_e4m3", 128),
]
every_policy = pytest.mark.parametrize("policy", PRESETS, ids=str)


def plain(backend, weight):
    return {
        name: backend.get(part) if hasattr(part, "shape") else part for name, part in weight.unpack()._asdict().items()
    }


def assert_same_parts(actual, expected):
    for name, part in expected.items():
        if isinstance(part, np.ndarray):
            assert (actual[name].dtype, actual[name].shape) == (part.dtype, part.shape), name
            assert actual[name].tobytes() == part.tobytes(), name
        else:
            assert actual[name] == part, name


def test_presets_are_general_policies():
    assert lt.PerGroupInt4(64, symmetric=False) == lt.QuantPolicy("INT4", 64, True) != lt.PerGroupInt4(64)
    assert len({lt.PerChannelFp8(), lt.QuantPolicy("fp8_e4m3"), lt.PerChannelInt8(), lt.PerGroupFp4(32)}) == 3
    weight = random((4, 4))
    assert lt.quantize(weight, lt.NoWeightQuant()) is weight


@every_policy
def test_codes_come_back_and_dequantize_exactly(backend, policy):
    for shape, options in (((70, 300), {}), ((1, 1), {}), ((130, 129), {"reordered": True, "global_scale": 0.25})):
        parts = random_codes(policy, *shape, **options)
        weight = lt.QuantizedWeight.from_codes(policy, **backend.put_all(parts))
        assert (weight.shape, weight.T.shape, weight.policy) == (shape, shape[::-1], policy)
        assert_same_parts(plain(backend, weight), parts)
        assert_same_parts(plain(backend, lt.QuantizedWeight.from_codes(*weight.unpack())), parts)
        assert np.array_equal(backend.get(weight.dequantize()), exact := values_of(policy, **parts).astype(np.float32))
        assert np.array_equal(weight.T.to("cpu").dequantize(), exact.T)


@every_policy
@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
def test_quantizing_takes_the_nearest_code(backend, policy, dtype):
    w = (random((70, 300)) * np.exp(2 * random((70, 1))) / 50).astype(TYPES[dtype])
    w[3], w[4, :128], w[5], w[6] = 0, 0, abs(w[5]), np.sign(w[6]) * 10 * 2.0**-24
    parts = plain(backend, lt.quantize(backend.put(w), policy, scaling="absmax"))
    scales, exact = parts["scales"], w.astype(np.float64)
    assert scales.dtype == TYPES["fp32" if not policy.group_size else "fp16" if dtype == "fp16" else "bf16"]
    width = policy.group_size or 300
    above, below = (np.maximum.reduceat(np.maximum(sign * exact, 0), range(0, 300, width), axis=1) for sign in (1, -1))
    steps = {"int4": (7, 15), "int8": (127, 255), "fp8_e4m3": (448,), "fp4_e2m1": (6,)}.get(policy.code, (1,))[
        policy.zero_points
    ]
    reach = above + below if policy.zero_points else np.maximum(above, below)
    np.testing.assert_allclose(scales.astype(np.float64), reach / steps, rtol=2**-8, atol=2**-24)
    error, count = abs(values_of(**parts) - exact), 256 if "8" in policy.code else 16
    for code in range(count):
        if policy.code != "fp8_e4m3" or code & 0x7F != 0x7F:
            other = values_of(**parts | {"codes": np.full(w.shape, code)})
            assert (error <= abs(other - exact) + 2**-22 * abs(exact)).all()
    assert not values_of(**parts)[3].any()
    assert_same_parts(parts, plain(Host(), lt.quantize(w, policy, scaling="absmax")))


@every_policy
@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
def test_the_best_scaling_lowers_the_error_and_raises_it_in_no_group(backend, policy, dtype):
    w = (random((70, 300)) * np.exp(random((70, 1))) * np.exp(random((300,)) / 2) / 50).astype(TYPES[dtype])
    w[3], w[4, :128], w[5], w[6], w[7, 0] = 0, 0, abs(w[5]), np.sign(w[6]) * 10 * 2.0**-24, 6e4
    best, usual = (plain(backend, lt.quantize(backend.put(w), policy, scaling=each)) for each in ("best", "absmax"))
    starts, exact = range(0, 300, policy.group_size or 300), w.astype(np.float64)
    sizes = np.sqrt((exact**2).mean(axis=0))
    errors = [abs(values_of(**parts) - exact) / np.clip(sizes / np.median(sizes), 1 / 8, 8) for parts in (best, usual)]
    costs = [np.add.reduceat(each**3, starts, axis=1) for each in errors]
    assert (costs[0] <= 1.1 * costs[1]).all() and not values_of(**best)[3].any()  # it counts errors in whole parts
    if "8" not in policy.code:
        assert np.median(costs[0][8:] / costs[1][8:]) < 0.95
    else:
        assert_same_parts(best, usual)
    assert_same_parts(best, plain(Host(), lt.quantize(w, policy, scaling="best")))


def test_the_best_scaling_of_a_tall_or_strided_weight_is_the_hosts(backend):
    w, policy = random((40, 700), "bf16").T, lt.PerGroupInt4(32)
    for rows in (w, w[:3]):
        expected = plain(Host(), lt.quantize(np.ascontiguousarray(rows), policy, scaling="best"))
        assert_same_parts(plain(backend, lt.quantize(backend.put(rows), policy, scaling="best")), expected)


def test_a_bad_scaling_is_refused(backend):
    w = random((4, 32))
    for policy, scaling in ((lt.PerGroupInt4(), "mse"), (lt.PerGroupInt4(), None), (lt.NoWeightQuant(), "absmax")):
        with pytest.raises(lt.ArgumentError, match="^scaling"):
            lt.quantize(w, policy, scaling=scaling)
    w[2, 5] = np.inf
    with pytest.raises(lt.ArgumentError, match=r"weight\[2, 5\] is inf"):
        lt.quantize(backend.put(w), lt.PerGroupInt4(), scaling="best")


@pytest.mark.parametrize("view", VIEWS)
def test_strided_weights_and_codes(backend, view):
    w, policy = VIEWS[view](random((20, 200), "bf16")), lt.PerGroupInt4(64)
    parts = plain(backend, lt.quantize(backend.put(np.ascontiguousarray(w)), policy))
    assert_same_parts(plain(backend, lt.quantize(backend.put(w, misalign=2), policy)), parts)
    parts |= {name: VIEWS[view](parts[name]) for name in ("codes", "scales")}
    assert_same_parts(plain(backend, lt.QuantizedWeight.from_codes(**backend.put_all(parts))), parts)


def test_torch_in_torch_out(backend, torch):
    policy = lt.PerGroupInt4(32, symmetric=False)
    _, codes, scales, zero_points, *_ = lt.quantize(torch.randn(8, 64).bfloat16().to(backend.device), policy).unpack()
    order = torch.randperm(64, device=backend.device)
    weight = lt.QuantizedWeight.from_codes(policy, codes, scales, zero_points.long(), order, torch.tensor([2.0]))
    stored = (codes.float() - zero_points.repeat_interleave(32, 1)) * scales.float().repeat_interleave(32, 1) * 2
    assert torch.equal(weight.dequantize()[:, order], stored)


@pytest.mark.parametrize("policy", PRESETS[:4], ids=str)
@pytest.mark.parametrize("rows", [(128, 64, 7), (5, 70, 64)])
def test_concat_is_exact(backend, policy, rows):
    parts = [random_codes(policy, n, 200, global_scale=0.5) | {"column_order": np.arange(200)[::-1]} for n in rows]
    weights = [lt.QuantizedWeight.from_codes(policy, **backend.put_all(part)) for part in parts]
    joined = lt.QuantizedWeight.concat(weights)
    assert joined.device == weights[0].device
    assert np.array_equal(backend.get(joined.dequantize()), np.vstack([values_of(policy, **part) for part in parts]))


def test_a_weight_holds_its_codes_and_scales_and_little_else():
    for policy, bytes_each in ((lt.PerGroupInt4(), 0.5 + 2 / 128), (lt.PerChannelFp8(), 1 + 4 / 4096)):
        weight = lt.quantize(np.zeros((128, 4096), np.float16), policy)
        assert 1 <= weight.nbytes / (128 * 4096 * bytes_each) <= 1.002
    assert copy.deepcopy(weight) is weight
    with pytest.raises(lt.Error, match="save_checkpoint"):
        pickle.dumps(weight)


@pytest.mark.gpu
def test_a_weight_is_complete_when_made_and_outlives_the_work_on_it(gpu):
    w, policy, stream = random((256, 512), "bf16"), lt.PerGroupInt4(), gpu.stream()
    source, late = gpu.put(w), gpu.put(np.zeros_like(w))
    lt.quantize(source, policy)
    with stream:
        gpu.stall(stream, 100)
        gpu.copy(late, source, stream)
        weight = lt.quantize(late, policy)
        assert stream.done
        weight.dequantize()
        gpu.stall(stream, 200)
        values = weight.dequantize()
    del weight
    gc.collect()
    assert stream.done
    assert np.array_equal(gpu.get(values), lt.quantize(w, policy).dequantize())
    with pytest.raises(lt.UnsupportedError, match="captured"):
        gpu.capture(lambda: lt.quantize(source, policy))


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


INT4, FP8 = lt.PerGroupInt4(32, symmetric=False), lt.PerChannelFp8()
PARTS = random_codes(INT4, 6, 70) | {"policy": INT4}
FP8_PARTS = random_codes(FP8, 6, 70, "fp32") | {"policy": FP8}


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (PARTS | {"codes": changed(PARTS["codes"], (4, 69), 16)}, r"codes\[4, 69\] is above 15"),
        (FP8_PARTS | {"codes": changed(FP8_PARTS["codes"], (2, 3), 0xFF)}, r"codes\[2, 3\] is a NaN"),
        (PARTS | {"codes": PARTS["codes"].astype(np.int8)}, "adding 8"),
        (PARTS | {"codes": PARTS["codes"][None]}, "one matrix"),
        (PARTS | {"scales": PARTS["scales"][:, :2]}, r"scales has shape \(6, 2\).*\(6, 3\)"),
        (PARTS | {"scales": changed(PARTS["scales"], (5, 1), np.nan)}, r"scales\[5, 1\] is nan"),
        (FP8_PARTS | {"scales": changed(FP8_PARTS["scales"], 2, 1e37)}, r"scales\[2, 0\].*finite"),
        (PARTS | {"scales": PARTS["scales"].astype(np.float64)}, "^scales is float64"),
        (PARTS | {"zero_points": None}, "needs them"),
        (FP8_PARTS | {"zero_points": PARTS["zero_points"]}, "has none"),
        (PARTS | {"zero_points": changed(PARTS["zero_points"], (1, 2), 16)}, r"zero_points\[1, 2\] is 16"),
        (PARTS | {"zero_points": PARTS["zero_points"].astype(np.float32)}, "integers"),
        (PARTS | {"column_order": np.arange(70, dtype=np.int32) // 32}, "each of the 70 columns once"),
        (PARTS | {"global_scale": float("inf")}, "^global_scale"),
        (PARTS | {"policy": "int4"}, "^policy"),
    ],
)
def test_bad_codes_and_scales(backend, parts, message):
    with pytest.raises(lt.Error, match=message):
        lt.QuantizedWeight.from_codes(**backend.put_all(parts))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("policy", [INT4, FP8], ids=str)
def test_a_weight_that_is_not_finite_is_refused_by_place(backend, policy, value):
    with pytest.raises(lt.ArgumentError, match=rf"weight\[7, 133\] is {value}"):
        lt.quantize(backend.put(changed(random((9, 200), "bf16"), (7, 133), value)), policy)


def test_other_refusals(backend):
    weight, _ = random_weight(backend, INT4, 8, 64)
    x, concat = backend.put(random((2, 64), "bf16")), lt.QuantizedWeight.concat
    for attempt, message in (
        (lambda: lt.PerGroupInt4(48), "^group_size"),
        (lambda: lt.PerGroupInt4(16), "^group_size"),
        (lambda: lt.QuantPolicy("int3"), "^code"),
        (lambda: lt.QuantPolicy("fp4_e2m1", 16, True), "^zero_points"),
        (lambda: lt.quantize(backend.put(random((2, 2, 4, 4))), FP8), "one matrix"),
        (lambda: lt.quantize(weight, FP8), "quantized already"),
        (lambda: lt.quantize(x, "int4"), "^policy"),
        (lambda: concat([]), "^weights"),
        (lambda: concat([weight, random_weight(backend, FP8, 8, 64)[0]]), "policy"),
        (lambda: concat([weight, random_weight(backend, INT4, 8, 64, scale_type="fp16")[0]]), "scales' type"),
        (lambda: concat([weight, random_weight(backend, INT4, 8, 64, reordered=True)[0]]), "column_order"),
        (lambda: concat([weight, random_weight(backend, INT4, 8, 64, global_scale=2)[0]]), "global_scale"),
        (lambda: weight.T.unpack(), "transpose"),
        (lambda: lt.cast(weight, "fp16"), "^x is a QuantizedWeight"),
        (lambda: lt.matmul(weight, x.T), "^a is a QuantizedWeight"),
        (lambda: lt.matmul(x, weight), r"pass b\.T"),
        (lambda: lt.matmul(lt.cast(x, "int8"), weight.T), "^a is int8"),
        (lambda: lt.plan_matmul(x, weight.T).execute(x, backend.put(random((64, 8), "bf16"))), "plan is for int4"),
    ):
        with pytest.raises(lt.Error, match=message):
            attempt()


@every_policy
def test_narrowing_keeps_the_values(backend, policy):
    weight, values = random_weight(backend, policy, 70, 301, scale_type="fp16")
    for axis, start, length in ((0, 3, 66), (0, 69, 1), (1, 0, 100), (1, 128, 173), (1, 48, 200)):
        part = np.take(values, range(start, start + length), axis)
        assert np.array_equal(backend.get(weight.narrow(axis, start, length).dequantize()), part.astype(np.float32))
    for arguments in ((2, 0, 1), (0, 70, 1), (0, 0, 0), (1, 0, 302), *[(1, 8, 16)] * bool(policy.group_size)):
        with pytest.raises(lt.ArgumentError):
            weight.narrow(*arguments)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("dtype", "bits"), [("fp32", 0x7F800001), ("bf16", 0x7F81), ("fp16", 0x7C01)])
def test_a_signalling_nan_is_refused_without_a_warning(dtype, bits):
    weight, scales = (np.ones(shape, lt.dtype(dtype).numpy) for shape in ((4, 8), (4, 1)))
    for array in (weight, scales):
        array.view(f"u{array.itemsize}")[2, 0] = bits
    with pytest.raises(lt.ArgumentError, match=r"\[2, 0\] is nan"):
        lt.quantize(weight, lt.PerChannelInt8())
    with pytest.raises(lt.ArgumentError, match=r"\[2, 0\] is nan"):
        lt.QuantizedWeight.from_codes(lt.PerChannelInt8(), np.ones((4, 8), np.uint8), scales)
