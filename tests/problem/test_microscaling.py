"""MXFP8, MXFP4 and NVFP4 operands."""

import numpy as np
import pytest

import pycublaslt as lt
from pycublaslt import binding
from pycublaslt.lowering.bridges import LoweringOptions, lower
from pycublaslt.planning import planner
from pycublaslt.planning.candidates import accepting, build
from pycublaslt.problem.request import Request, make_problem
from pycublaslt.routes import ROUTES
from pycublaslt.routes.cublaslt.gemm import gemm_for
from pycublaslt.runtime.devices import Device, get_device
from pycublaslt.steps.microscaling import TileScales, tiled_bytes
from pycublaslt.views import View
from tests.support.backends import Host
from tests.support.microscaled import E8M0, FORMATS, FP4_VALUES, random_operand, values_of
from tests.support.oracle import Expected, check_matmul, random

NAMES = ("mxfp8", "mxfp4", "nvfp4")


def operands(a_format, b_format, m=70, n=40, k=208, batch=()):
    generator = np.random.default_rng(0)
    (a, a_scale), (w, w_scale) = (
        random_operand(generator, a_format, (*batch, m, k)),
        random_operand(generator, b_format, (n, k)),
    )
    return {"a": a, "b": w.T, "a_scale": a_scale, "b_scale": w_scale.T}


@pytest.mark.parametrize("formats", [*zip(FORMATS, FORMATS), ("mxfp8", "mxfp4")], ids=" by ".join)
@pytest.mark.parametrize(
    ("sizes", "tune"), [((70, 40, 208), "measure"), ((1, 3, 2), "auto"), ((5, 19, 86, (2,)), "auto")]
)
def test_products(backend, formats, sizes, tune):
    check_matmul(backend, **operands(*formats, *sizes), bias=random(sizes[1:2], "bf16"), tune=tune)


def test_extreme_scales_and_nan(backend):
    arrays = operands("mxfp4", "mxfp4", k=64)
    arrays["a_scale"][:], arrays["b_scale"][:] = 2.0**-120, 2.0**120
    check_matmul(backend, **arrays, out_dtype="fp32")
    arrays["a_scale"][3, 1] = np.nan
    assert (np.isnan(backend.get(lt.matmul(**backend.put_all(arrays)))) == (np.arange(70) == 3)[:, None]).all()


@pytest.mark.parametrize("name", ["nvfp4", "nvfp4, a byte each"])
def test_an_e4m3_scale_keeps_its_sign(backend, name):
    arrays = operands(name, name, k=86)
    for scales in (arrays["a_scale"][::2], arrays["b_scale"][1::3]):
        scales[:] = -scales
    check_matmul(backend, **arrays, out_dtype="fp32")


@pytest.mark.gpu
def test_a_gpu_without_bf16_widens_to_float32(gpu, plan_as):
    plan_as(capability=(7, 5))
    check_matmul(gpu, **operands("nvfp4", "nvfp4"), out_dtype="fp16")


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("shape", "dtype", "turned"), [((67, 86), "fp32", False), ((2, 9, 256), "bf16", True), ((32,), "fp16", False)]
)
def test_a_quantizer_rounds_to_nearest_under_the_least_scale_that_fits(backend, name, shape, dtype, turned):
    x = random(shape, dtype) * (2.0 ** np.arange(-4, 4).repeat(32)[: shape[-1]]).astype(random((1,), dtype).dtype)
    x = x.T.copy().T if turned else x
    x[..., :16] = 0
    results = [backend.get(each) for each in lt.quantize_blocks(backend.put(x), name)]
    np.testing.assert_array_equal(values_of(*results[:2]), values_of(*lt.quantize_blocks(x, name)[:2]))
    (codes, scales, *whole), (code_type, scale_type, block), wide = results, FORMATS[name], x.astype("f8")
    assert (codes.dtype, scales.dtype, len(whole)) == (code_type, scale_type, name == "nvfp4")
    every = np.arange(127, dtype="u1").view(code_type).astype("f8") if name == "mxfp8" else FP4_VALUES[:8]
    steps = np.repeat(scales.astype("f8") * (whole[0] if whole else 1), block, -1)[..., : shape[-1]]
    least_error = abs(abs(wide)[..., None] - steps[..., None] * every).min(-1)
    assert (
        abs(values_of(codes, scales) * (whole[0].astype("f8") if whole else 1) - wide)
        <= least_error + 2**-21 * abs(wide)
    ).all()
    wanted = np.maximum.reduceat(abs(wide), np.arange(0, shape[-1], block), -1) / every.max()
    if whole:
        np.testing.assert_allclose(whole[0], abs(wide).max() / 6 / 448, rtol=2**-22)
        np.testing.assert_allclose(scales.astype("f8"), wanted / whole[0], rtol=2**-4, atol=2**-10)
    else:
        assert (scales.astype("f8") == 2 ** np.ceil(np.log2(np.maximum(wanted, 2.0**-126)))).all()


def test_ties_go_to_the_even_code(backend):
    x = np.float32([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, -5])
    found = values_of(*map(backend.get, lt.quantize_blocks(backend.put(x), "fp4_e2m1")))
    assert found.tolist() == [6, 0, 1, 1, 2, 2, 4, -4]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("value", [np.nan, np.inf, 0])
def test_values_that_are_not_finite_reach_the_result(backend, name, value):
    x = np.zeros((4, 64), "f4")
    x[2, 40] = value
    a, scales, *whole = lt.quantize_blocks(backend.put(x), name)
    y = backend.get(lt.matmul(a, a.T, a_scale=scales, b_scale=scales.T, alpha=whole[0] if whole else 1)).astype("f4")
    assert np.isnan(y[2]).all() if value else not y.any()
    assert whole or y[0, 0] == 0


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_torchs_own_dtypes(torch, device):
    x = torch.randn(40, 128, generator=torch.Generator().manual_seed(0)).to(device)
    a, scales = lt.quantize_blocks(x, "mxfp4")
    assert (a.dtype, a.shape, scales.dtype) == (torch.float4_e2m1fn_x2, (40, 64), torch.float8_e8m0fnu)
    codes, exponents = (each.view(torch.uint8).cpu().numpy() for each in (a, scales))
    plan = lt.plan_matmul(a, a.T, a_scale=scales, b_scale=scales.T, out_dtype="f4")
    expected = Expected(codes, codes.T, a_scale=exponents.view(E8M0), b_scale=exponents.view(E8M0).T, out_dtype="fp32")
    for _ in range(2):
        expected.check(plan.execute(a, a.T, a_scale=scales, b_scale=scales.T).cpu().numpy())


def test_bad_operands_write_nothing(backend):
    good, out = operands("mxfp4", "mxfp4"), backend.put(random((70, 40), "bf16"))
    nv, fp8 = operands("nvfp4", "nvfp4"), operands("mxfp8", "mxfp8")
    for change, message in [
        ({"a_scale": good["a_scale"][:, :-1]}, r"must be \(70, 7\)"),
        ({"a_scale": good["a_scale"][:1, :1]}, r"must be \(70, 7\)"),
        ({"b_scale": good["b_scale"].T}, r"must be \(7, 40\)"),
        ({"b_scale": nv["b_scale"].view(E8M0)}, r"must be \(7, 40\)"),
        ({"b_scale": good["b_scale"].view("u1")}, "b_scale is uint8"),
        ({"b_scale": good["b_scale"].astype("f4")}, "b_scale is fp32"),
        ({"a_scale": None}, "a_scale is missing"),
        ({"a_scale": None, "b_scale": None}, "FP4 needs"),
        ({"a": fp8["a"], "a_scale": nv["a_scale"]}, "a is fp8_e4m3"),
        ({"a": random((70, 208), "bf16")}, "a is bf16"),
        ({"precision": "fp16"}, "cannot hold"),
        ({"out_dtype": "e8m0", "out": None}, "out_dtype"),
    ]:
        with pytest.raises(lt.Error, match=message):
            lt.matmul(**{"out": out, **backend.put_all(good | change)})
    backend.assert_unchanged(out)


def test_bad_arguments_of_the_quantizers():
    x = random((4, 64))
    for call, message in [
        (lambda: lt.quantize_blocks(x[:, 1:], "mxfp4"), "pairs"),
        (lambda: lt.quantize_blocks(x, "nvfp4", block=(1, 32)), r"use \(1, 16\)"),
        (lambda: lt.quantize_blocks(x, "int8", block=(1, 32)), "block"),
        (lambda: lt.quantize_blocks(x, "e8m0"), "codes are"),
        (lambda: lt.quantize_rows(x, "fp4_e2m1"), "codes are"),
        (lambda: lt.cast(x, "fp4_e2m1"), "quantize_blocks"),
    ]:
        with pytest.raises(lt.Error, match=message):
            call()


def on_blackwell(name, **sizes):
    arrays = operands(name, name, **{"m": 200, "n": 96, "k": 160} | sizes)
    views = {role: View(role, lt.dtype(each.dtype), each.shape, each.strides) for role, each in arrays.items()}
    return make_problem(views, Device(0, "B200", (10, 0), 148), Request.parse(None, None, None, None))[0]


@pytest.mark.parametrize(("name", "data_type", "mode", "tiles"), [("mxfp8", 28, 2, 2), ("nvfp4", 33, 1, 3)])
def test_the_descriptors_for_blackwell_are_those_of_nvidias_manual(name, data_type, mode, tiles):
    pytest.importorskip("cuda.pathfinder", reason="needs the cu12 or cu13 extra")
    native, widened = accepting(on_blackwell(name))
    assert (native.route.name, widened.route.name) == ("cublaslt microscaled", "cublaslt")
    lowered = lower(native.problem, native.route.needs(native.problem), LoweringOptions(False, ()))
    assert [step.views["out"].size for step in lowered.prepare] == [2 * tiles * 512, tiles * 512] and not lowered.finish
    gemm = gemm_for(lowered.core)
    shapes = [(each.type, each.rows, each.cols, each.ld) for each in gemm.layouts]
    assert shapes == [(data_type, 160, 96, 160), (data_type, 160, 200, 160), *2 * [(14, 96, 200, 96)]]
    desc = gemm.query_desc
    assert (desc.transa, desc.transb, desc.a_scale_mode, desc.b_scale_mode) == (binding.Operation.T, 0, mode, mode)
    assert gemm.pointer_attributes["a_scale_pointer"].offset == lowered.prepare[1].views["out"].offset


@pytest.mark.parametrize(
    ("name", "k"), [("mxfp4", 160), ("mxfp8 in e5m2", 160), ("nvfp4, a byte each", 160), ("nvfp4", 48)]
)
def test_blackwell_widens_what_cublaslt_lacks(name, k):
    pytest.importorskip("cuda.pathfinder", reason="needs the cu12 or cu13 extra")
    assert [each.route.name for each in accepting(on_blackwell(name, k=k))] == ["cublaslt"]


def tiled(scales):
    padded = np.pad(scales, [(0, -size % tile) for size, tile in zip(scales.shape, (128, 4))])
    return padded.reshape(len(padded) // 128, 4, 32, -1, 4).transpose(0, 3, 2, 1, 4).ravel()


def tiled_on(gpu, scales, dtype):
    source = View("source", dtype, scales.shape, scales.strides)
    arrays = gpu.put_all({"source": scales, "out": np.full(tiled_bytes(source), 255, "u1")})
    step, device = (
        TileScales({"source": source, "out": View.dense("out", source.dtype, (1, arrays["out"].size))}),
        get_device(0),
    )
    step.program(device).load(device)({role: each.data.ptr for role, each in arrays.items()}, 0, 1.0, 0.0)
    gpu.assert_guards_intact(arrays["out"])
    return gpu.get(arrays["out"])


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 1), (128, 4), (300, 13)])
def test_the_scales_are_tiled_as_nvidias_manual_says(gpu, shape):
    scales = np.random.default_rng(0).integers(1, 255, shape[::-1], dtype="u1").T
    np.testing.assert_array_equal(tiled_on(gpu, scales, lt.DType.E8M0), tiled(scales))


@pytest.mark.gpu
def test_a_negative_scale_reaches_cublaslt_as_nan_and_not_as_its_magnitude(gpu):
    every, expected = np.arange(256, dtype="u1"), np.uint8([*range(128), 0, *127 * [0x7F]])
    found = tiled_on(gpu, every.reshape(64, 4), lt.DType.FP8_E4M3)
    np.testing.assert_array_equal(found, tiled(expected.reshape(64, 4)))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["mxfp8", "nvfp4"])
def test_a_gpu_that_is_taken_for_blackwell_gets_the_right_result(gpu, plan_as, name):
    plan_as(capability=(10, 0))
    check_matmul(gpu, **operands(name, name, 200, 96, 160))


@pytest.mark.parametrize("is_wrong", [False, True])
def test_an_unproven_backend_is_checked_once_and_left_if_it_is_wrong(backend, monkeypatch, caplog, cache_dir, is_wrong):
    arrays, built = operands("nvfp4", "nvfp4"), []

    def first_is_wrong(problem, choice):
        built.append(choice)
        shifted = problem.a_scale._replace(strides=(0, *problem.a_scale.strides[1:]))
        return build(problem.with_views({"a_scale": shifted}) if is_wrong and choice == built[0] else problem, choice)

    monkeypatch.setattr(ROUTES[backend.route], "is_unproven", True, raising=False)
    monkeypatch.setattr(planner, "build", first_is_wrong)
    monkeypatch.setattr(planner.tuner, "build", first_is_wrong)
    if is_wrong and isinstance(backend, Host):  # which has no other candidate
        with pytest.raises(lt.UnsupportedError, match="failed its check"):
            lt.matmul(**arrays)
        return
    for _ in range(2):
        check_matmul(backend, **arrays)
    lt.clear_memory_cache()
    assert len(built) == 2 * (1 + is_wrong) and ("is not used" in caplog.text) == is_wrong
