"""Guards for GPUs and library versions that are not at hand. They are plain data, checked on described devices."""

import ctypes
import functools
import re
import tomllib

import numpy as np
import pytest

import pycublaslt as lt
from pycublaslt import binding
from pycublaslt.binding import ClusterShape
from pycublaslt.calls.operands import describe, read
from pycublaslt.functions import loss_scaler
from pycublaslt.lowering.bridges import bridges
from pycublaslt.planning.candidates import lowered_slices, ways
from pycublaslt.planning.keys import key_for
from pycublaslt.problem.request import Request, make_problem
from pycublaslt.routes import ROUTES
from pycublaslt.routes.cublaslt import algorithms, known_faults
from pycublaslt.routes.cublaslt.known_faults import Platform
from pycublaslt.routes.reference import Reference
from pycublaslt.runtime import compiler, launch, memory
from pycublaslt.runtime.devices import HOST, Device, get_device
from pycublaslt.steps.step import program_of
from tests.support.backends import Host
from tests.support.oracle import Expected, check_matmul, random
from tests.support.processes import ROOT, python

A100, H100 = Device(0, "NVIDIA A100", (8, 0)), Device(0, "NVIDIA H100 80GB HBM3", (9, 0))
B200, THOR = Device(0, "NVIDIA B200", (10, 0)), Device(0, "NVIDIA Thor", (11, 0))
RTX_4090 = Device(0, "NVIDIA GeForce RTX 4090", (8, 9), 128, shared_bytes=99 << 10)
RTX_5090 = Device(0, "NVIDIA GeForce RTX 5090", (12, 0))
SPARK = Device(0, "NVIDIA GB10", (12, 1))


@pytest.mark.parametrize(
    ("platform", "cluster", "refused"),
    [
        (Platform(B200, 120804), "1x1x1", True),
        (Platform(THOR, 130201), "2x1x1", True),
        (Platform(B200, 120805), "1x1x1", False),
        (Platform(B200, 120901), "1x1x1", True),
        (Platform(B200, 120903), "1x1x1", False),
        (Platform(B200, 130002), "1x1x1", True),
        (Platform(B200, 130101), "1x1x1", False),
        (Platform(B200, 130202), "1x1x1", False),
        (Platform(B200, 130300), "1x1x1", False),
        (Platform(RTX_5090, 130100), "1x1x1", False),
        (Platform(H100, 130100), "4x1x1", False),
        (Platform(H100, 130100, is_shared=True), "2x1x1", False),
        (Platform(H100, 130100, is_shared=True), "2x2x1", True),
        (Platform(H100, 120804, is_shared=True), "4x2x1", True),
    ],
)
def test_where_algorithm_66_is_skipped(platform, cluster, refused):
    config = {"id": 66, "cluster_shape_id": ClusterShape[f"SHAPE_{cluster}"]}
    assert bool(algorithms.platform_fault(config, platform)) == refused
    assert not algorithms.platform_fault(config | {"id": 21}, platform)


def problem_on(device, a, b, precision=None, **others):
    """The problem of these arrays or specs, as if they were on a described GPU."""
    arrays = {"a": a, "b": b, **others}
    views = {role: operand.view for role, operand in describe(read(arrays, arrays.values())[2]).items()}
    return make_problem(views, device, Request.parse(None, None, precision, None))[0]


@pytest.mark.parametrize(
    ("device", "version", "dtype", "precision", "route", "factors"),
    [
        (A100, 120903, "int8", None, "int8 as fp16", "int8"),
        (A100, 130001, "int8", None, "int8 as fp16", "int8"),
        (H100, 130002, "int8", None, "cublaslt", "int8"),
        (RTX_4090, 120900, "fp8_e4m3", None, "cublaslt", "bf16"),
        (RTX_5090, 130201, "fp16", "fp8", "cublaslt", "fp16"),
        (RTX_5090, 130300, "fp8_e4m3", None, "cublaslt", "fp8_e4m3"),
        (RTX_5090, 130201, "bf16", None, "cublaslt", "bf16"),
        (SPARK, 130201, "bf16", None, "cublaslt", "fp32"),
        (SPARK, 130201, "fp32", "fp16", "cublaslt", "fp32"),
        (SPARK, 130300, "bf16", None, "cublaslt", "bf16"),
    ],
)
def test_no_faulty_kernel_is_among_the_ways_to_run(device, version, dtype, precision, route, factors, monkeypatch):
    monkeypatch.setattr(binding, "version", lambda: version)
    a = np.zeros((64, 64), lt.dtype(dtype).numpy)
    found = list(ways(problem_on(device, a, a.T, precision)))
    assert {(way.route, str(lowered.core.a.dtype), str(lowered.core.b.dtype)) for way, lowered in found} == {
        (route, factors, factors)
    }


def test_a_quantized_layer_keeps_16_bit_activations_where_fp8_is_faulty(monkeypatch):
    weight, x = lt.quantize(random((4096, 512), "bf16"), lt.PerChannelFp8()), random((4096, 512), "bf16")
    for version, has_fp8 in ((130201, False), (130300, True)):
        monkeypatch.setattr(binding, "version", lambda version=version: version)
        cores = [lowered.core for _, lowered in ways(problem_on(RTX_4090, x, weight.T, "fp8"))]
        assert cores and any(core.a.dtype.is_fp8 for core in cores) == has_fp8


@pytest.mark.parametrize(("version", "guarded"), [(130501, False), (130600, True), (130601, False)])
@pytest.mark.parametrize("sizes", [(1, 3_200_000, 8), (3_200_000, 1, 8), (1, 8, 3_200_000)], ids=str)
def test_where_a_long_vector_never_meets_beta(version, guarded, sizes, monkeypatch):
    monkeypatch.setattr(binding, "version", lambda: version)
    (m, n, k), spec = sizes, functools.partial(lt.Spec, dtype="fp32", device="cpu")
    problem = problem_on(RTX_5090, spec((m, k)), spec((n, k)).T, c=spec((m, n)))
    cores = [each.core for way, _ in ways(problem) for each in lowered_slices(problem, way)]
    assert any(core.c and max(core.m, core.n, core.k) > 3_145_680 for core in cores) != guarded


def test_which_versions_spoil_a_capture():
    versions = [
        version
        for version in (130500, 130501, 130600, 130601)
        if known_faults.CAPTURE.concerns(Platform(A100, version))
    ]
    assert versions == [130501, 130600]


def test_the_manual_lists_every_fault():
    faults = [each for each in vars(known_faults).values() if isinstance(each, known_faults.Fault)]
    assert faults and all(fault.number in (ROOT / "docs/architecture.md").read_text() for fault in faults)


def test_an_mps_limit_is_noticed(monkeypatch):
    monkeypatch.setattr(binding, "version", lambda: 130100)
    monkeypatch.delenv("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", raising=False)
    assert not Platform.of(H100).is_shared and Platform.of(H100._replace(under_mps=True)).is_shared
    monkeypatch.setenv("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "50")
    assert Platform.of(H100).is_shared


@pytest.mark.parametrize(
    ("device", "version", "expanded"),
    [
        (RTX_5090, 130100, True),
        (SPARK, 130600, True),
        (SPARK, 130601, False),
        (RTX_5090, 130002, False),
        (B200, 130100, False),
    ],
)
def test_where_a_small_shared_input_is_expanded(device, version, expanded, monkeypatch):
    monkeypatch.setattr(binding, "version", lambda: version)
    a, b = random((24, 32), "bf16"), random((5, 32, 16), "bf16")
    arrays = Host().put_all({"a": a, "b": b, "out": np.zeros((5, 24, 16), a.dtype)})
    _, pointers, signature = read(arrays, arrays.values())
    views = {role: operand.view for role, operand in describe(signature).items()}
    problem, _ = make_problem(views, device, Request.parse(None, None, None, None))
    for _, (prepare, core, _, scratch_bytes) in bridges(problem, ROUTES["cublaslt"].needs(problem)):
        scratch = Host().put(np.zeros(scratch_bytes + 1, np.uint8))
        program_of(prepare, HOST).load(HOST)(slots := pointers | {"scratch": scratch.ctypes.data}, 0, 1.0, 0.0)
        assert bool(core.a.strides[0]) == expanded and (core.a.at(slots[core.a.slot]) == a).all()


def test_matrices_of_a_batch_that_overlap_are_expanded_too(monkeypatch):
    monkeypatch.setattr(binding, "version", lambda: 130100)
    windows = np.lib.stride_tricks.sliding_window_view(random((28, 32), "bf16"), (24, 32))[:, 0]
    cores = [lowered.core for _, lowered in ways(problem_on(RTX_5090, windows, random((5, 32, 16), "bf16")))]
    assert cores and all(core.a.strides[0] >= 24 * 32 * 2 for core in cores)


def test_the_default_plan_moves_on_from_a_choice_that_cannot_be_built(cache_dir, monkeypatch):
    class Refusing(Reference):
        name = "refusing"

        def build(self, *_):
            raise lt.UnsupportedError("no such tile")

    monkeypatch.setattr("pycublaslt.planning.candidates.ROUTES", {"refusing": Refusing(), **ROUTES})
    plan = lt.plan_matmul(a := random((5, 8)), b := random((8, 3)))
    assert [each["route"] for each in plan.candidates()][:2] == ["refusing", plan.route]
    Expected(a, b).check(plan.execute(a, b))


def test_the_newest_tiles_and_later_ones_can_be_set():
    pytest.importorskip("cuda.pathfinder", reason="needs the cu12 or cu13 extra")
    assert (binding.Tile.TILE_4x1, binding.Tile.TILE_256x1) == (635, 645)
    assert binding.Algo.attributes()["tile_id"]._encode(700) == 700


@pytest.mark.parametrize(
    "name", ["CUBLAS_FIXEDPOINT_EMULATION_MANTISSA_BIT_COUNT", "CUBLAS_EMULATION_SPECIAL_VALUES_SUPPORT_MASK"]
)
def test_a_variable_that_changes_the_arithmetic_is_in_the_key(name, monkeypatch):
    monkeypatch.setattr(binding, "version", lambda: 130100)
    problem = lt.plan_matmul(random((5, 8)), random((8, 3)))._problem._replace(device=H100)
    before = key_for(problem)
    monkeypatch.setenv(name, "1")
    assert key_for(problem) != before


def test_an_nvrtc_that_does_not_know_the_gpu_says_to_upgrade():
    pytest.importorskip("cuda.bindings", reason="needs the cu12 or cu13 extra")
    with pytest.raises(lt.UnavailableError, match="sm_990.*upgrade"):
        compiler.compile_cubin(compiler.Specialization.of("loss_scale", loss_scaler.ARGUMENTS), "sm_990")


def test_the_oldest_libraries_that_ci_tests_are_the_oldest_that_install():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    floors = dict(
        re.findall(r"([\w-]+)>=([\d.]+)", " ".join(project["dependencies"] + project["optional-dependencies"]["cu12"]))
    )
    pins = dict(re.findall(r"([\w-]+)==([\d.]+)", (ROOT / ".ci/oldest.txt").read_text()))
    assert pins.keys() >= {"numpy", "safetensors", *(name for name in floors if name.startswith("nvidia"))}
    assert all(f"{pin}.".startswith(f"{floors[name]}.") for name, pin in pins.items())


@pytest.mark.gpu
@pytest.mark.parametrize("fault", ["TENSOR_MEMORY", "WIDE_CLUSTERS", "SHARED_INPUT"])
def test_results_are_right_with_a_guard_in_force(gpu, fault, cache_dir, monkeypatch):
    monkeypatch.setattr(known_faults, fault, known_faults.Fault("0", "it is pretended"))
    for shapes in (((2048, 512), (512, 2048)), ((24, 64), (70, 64, 40)), ((3, 64, 64), (64, 64))):
        a, b = (random(shape, "bf16") for shape in shapes)
        plan = lt.plan_matmul(x := gpu.put(a), w := gpu.put(b))
        Expected(a, b).check(gpu.get(plan.execute(x, w)))
        platform = Platform.of(get_device(0))
        offered = [each["settings"] for each in plan.candidates() if each["route"] == "cublaslt"]
        assert offered and not any(algorithms.platform_fault(each, platform) for each in offered)
    lt.clear_memory_cache()


@pytest.fixture
def pretend(cache_dir, monkeypatch):
    """Makes a fault concern the GPU at hand."""
    yield lambda fault: monkeypatch.setattr(known_faults, fault, known_faults.Fault("0", "it is pretended"))
    lt.clear_memory_cache()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shapes",
    [
        ((5, 7), (7, 3)),
        ((33, 1024), (1024, 40)),
        ((3, 20, 2500), (2500, 24)),
        ((4100, 64), (64, 8)),
        ((4, 131071), (131071, 8)),
    ],
    ids=str,
)
def test_int8_is_exact_without_the_librarys_int8_kernels(gpu, shapes, pretend):
    pretend("INT8")
    generator = np.random.default_rng(0)
    a, b = (generator.integers(-128, 128, shape, dtype=np.int8) for shape in shapes)
    a[..., 0, :], b[:, 0] = -128, -128  # the largest sum that there is
    a[..., 1, :], b[:, 1] = generator.integers(120, 128, a.shape[-1]), 127  # and large sums that are odd
    exact = a.astype(np.int64) @ b.astype(np.int64)
    plan = lt.plan_matmul(x := gpu.put(a), w := gpu.put(b), tune="measure")
    assert plan.route == "int8 as fp16" and np.array_equal(gpu.get(plan.execute(x, w)), exact)
    assert np.array_equal(gpu.get(lt.matmul(x, w, c=gpu.put(np.full(exact.shape, -3, np.int32)))), exact - 3)
    check_matmul(gpu, a, b, alpha=0.25, bias=random(b.shape[1:]), a_scale=np.full(1, 0.5, "f4"), out_dtype="fp32")


@pytest.mark.gpu
@pytest.mark.parametrize("fault", ["FP8_ON_GEFORCE", "HALVES_ON_SPARK", "LONG_VECTOR"])
@pytest.mark.needs("has_fp8")
def test_results_are_right_with_wider_operands_or_in_slices(gpu, fault, pretend, monkeypatch):
    pretend(fault)
    monkeypatch.setattr("pycublaslt.routes.cublaslt.route._LONGEST_SAFE_VECTOR", 128)
    scales = {"a_scale": abs(random((200, 1))), "b_scale": np.full(1, 0.5, "f4")}
    for tune in ("heuristic", "measure"):
        check_matmul(gpu, random((200, 96), "fp8_e4m3"), random((48, 96), "fp8_e4m3").T, **scales, tune=tune)
        a, b = random((200, 160), "bf16"), random((160, 144), "bf16")
        check_matmul(gpu, a, b, c=random((200, 144), "bf16"), beta=0.5, activation="gelu", tune=tune)
        check_matmul(gpu, a, b, bias=random((144,), "bf16"), precision="fp8", tune=tune)
    layer = lt.Linear(gpu.put(w := random((144, 160), "bf16")), precision="fp8")
    _, saved = layer.forward_train(gpu.put(a))
    grads = layer.backward(gpu.put(dy := random((200, 144), "bf16")), saved)
    Expected(dy, w, formed="to fp8, gradient").check(gpu.get(grads.input))
    weight = lt.quantize(gpu.put(w), lt.PerGroupInt4(32))
    found = lt.matmul(gpu.put(dy), weight)
    Expected(dy, gpu.get(weight.dequantize()), formed="weight to bf16").check(gpu.get(found))


@pytest.mark.gpu
def test_planning_under_a_capture_that_it_would_spoil_is_refused(gpu, cache_dir, monkeypatch):
    monkeypatch.setattr(known_faults, "CAPTURE", known_faults.Fault("0", "it is pretended"))
    x = gpu.put(a := random((40, 40), "bf16"))
    with pytest.raises(lt.UnsupportedError, match="plan first"):
        gpu.capture(lambda: lt.matmul(x, x), gpu.cupy.cuda.Stream())
    gpu.capture(lambda: lt.matmul(x, x))
    graph, y = gpu.capture(lambda: lt.matmul(x, x), gpu.cupy.cuda.Stream())
    graph.launch()
    Expected(a, a).check(gpu.get(y))


@pytest.mark.gpu
@pytest.mark.needs("has_clusters")
def test_a_gpu_with_no_room_for_clusters_gets_other_tilings(gpu, cache_dir, monkeypatch):
    weight = lt.quantize(gpu.put(random((256, 8192), "bf16", scale=0.02)), lt.PerGroupInt4(128))
    asked = []
    monkeypatch.setattr(launch, "_clusters_at_once", lambda *arguments: asked.append(arguments) or 0)
    for rows in (1, 200, 16):  # without wgmma, only the last asks for a cluster
        x, values = random((rows, 8192), "bf16"), gpu.get(weight.dequantize())
        Expected(x, values.T, formed="weight to bf16").check(gpu.get(lt.matmul(gpu.put(x), weight.T)))
    monkeypatch.undo()
    kernel, device, threads, cluster, shared_bytes = asked[0]
    assert launch._clusters_at_once(kernel, device, threads, cluster, shared_bytes) > 0
    assert launch._clusters_at_once(kernel, device, threads, 64, shared_bytes) == 0
    lt.clear_memory_cache()


@pytest.mark.gpu
def test_a_gpu_without_pools_gets_plain_memory(gpu):
    def pool_of(has_pools):
        block, pool = memory.DeviceMemory(get_device(0)._replace(has_pools=has_pools), 64, "", True), ctypes.c_void_p()
        ctypes.CDLL("libcuda.so.1").cuPointerGetAttribute(ctypes.byref(pool), 17, ctypes.c_uint64(block.address))
        return pool.value

    assert pool_of(True) and not pool_of(False)


OWN_CONTEXT = """
import ctypes, cupy, pycublaslt as lt
cuda, own, current = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
x = cupy.ones((32, 32), "f2")
lt.matmul(x, x)
assert cuda.cuCtxCreate_v2(ctypes.byref(own), 0, 0) == 0
try:
    lt.matmul(x[:8], x)
except lt.UnsupportedError as error:
    print(error)
cuda.cuCtxPopCurrent_v2(ctypes.byref(current))
assert current.value == own.value and (lt.matmul(x[:8], x).get() == 32).all()
"""


@pytest.mark.gpu
def test_a_context_of_the_callers_own_is_refused_and_kept():
    assert "primary context" in python("-c", OWN_CONTEXT)
