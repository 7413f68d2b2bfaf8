"""The programs of our own kernels are plain data, so they are checked here for GPUs that this machine need not have."""

import itertools

import numpy as np
import pytest

import pycublaslt as lt
from pycublaslt.formats import Format, ScaleLimits
from pycublaslt.layers.operations.passes import Pass
from pycublaslt.planning.candidates import accepting, build, by_rule, ways
from pycublaslt.planning.planner import Decision
from pycublaslt.planning.resizing import Resizer
from pycublaslt.problem.request import Request, make_problem
from pycublaslt.problem.rows import row_class
from pycublaslt.routes import ROUTES
from pycublaslt.runtime.devices import Device
from pycublaslt.views import View


def described(model, capability, multiprocessors, shared_kib, gigahertz, gigabytes_per_second):
    rates = {"clock_hz": gigahertz * 1e9, "bandwidth": gigabytes_per_second * 1e9}
    return Device(0, model, capability, multiprocessors, shared_bytes=shared_kib << 10, **rates)


GPUS = [
    described("H100", (9, 0), 132, 227, 1.98, 3350),
    described("A100", (8, 0), 108, 163, 1.41, 2039),
    described("GeForce RTX 4090", (8, 9), 128, 99, 2.52, 1008),
    described("B200", (10, 0), 148, 227, 1.96, 7700),
    described("GeForce RTX 5090", (12, 0), 170, 99, 2.41, 1792),
    described("GeForce RTX 3060", (8, 6), 28, 99, 1.78, 360),
    described("L4", (8, 9), 58, 99, 2.04, 300),
    described("GB10", (12, 1), 48, 99, 2.42, 273),
]
POLICIES = [lt.PerGroupInt4(128), lt.PerGroupInt4(32, False), lt.PerChannelFp8(), lt.QuantPolicy("int8", 16, True)]
SHAPES = [(6144, 4096), (4096, 14336), (128_256, 4096), (101, 203)]
ROW_COUNTS = (1, 7, 16, 32, 100, 1000, 4096)
BF16 = lt.DType.BF16


def problem_on(device, policy, m, n, k, precision=None, reordered=False):
    weight = Format.of(lt.QuantPolicy(*vars(policy).values()), n, k, BF16, False, reordered, ScaleLimits())
    shapes = {"a": (m, k), "bias": (n,), "residual": (m, n)}
    views = {role: View.dense(role, BF16, shape) for role, shape in shapes.items()} | {"b": weight.view("b").T}
    return make_problem(views, device, Request.parse("silu", None, precision, None))[0]


def own_programs(problem):
    """Every offer of the most fused way to each of our kernels."""
    seen = {("cublaslt", False), ("cublaslt", True)}  # its offers come from the GPU's library
    for way, lowered in ways(problem):
        if (way.route, way.wide) not in seen:
            seen.add((way.route, way.wide))
            for settings in ROUTES[way.route].offers(lowered.core):
                yield way.route, build(problem, way.having(settings))


def partial_sums(route, device):
    """The most bytes that stream-K takes, as the manual gives them."""
    return (route == "mma prefill") * device.multiprocessors * (129 << 10)


def check_launch(launch, problem, scratch_bytes):
    device, grid, declared = problem.device, launch.grid, launch.kernel.arguments
    assert 0 < grid.blocks < 2**31 and grid.blocks % grid.cluster == 0
    assert 0 < grid.threads <= 1024 and grid.threads % 32 == 0
    assert dict(launch.kernel.settings).get("SHARED_BYTES", 0) <= grid.shared_bytes <= device.shared_bytes
    assert grid.cluster <= (8 if device.capability >= (9, 0) else 1)
    declared.pack_constants(launch.constants)  # raises unless each is named once, and fits its type
    assert launch.pointers.keys() <= set(declared.pointers) and launch.maps.keys() <= set(declared.maps)
    sizes = {role: view.extent[1] for role, view in problem.views.items() if role != "b"}
    sizes |= {"b": problem.weight.format.nbytes, "scratch": scratch_bytes}
    for view in filter(None, launch.pointers.values()):
        assert view.extent[0] >= 0 and view.extent[1] <= sizes[view.slot], view
    for each in launch.maps.values():
        assert each.offset + (each.rows - 1) * each.pitch + each.columns * each.itemsize <= sizes[each.slot]
        assert each.offset % 16 == each.pitch % 16 == 0 and 0 < each.box_rows <= 256


def rows_covered(launch, problem):
    """Checks that a core's grid spans the weight."""
    settings, given, blocks = dict(launch.kernel.settings), launch.constants, launch.grid.blocks
    assert given["n"] == problem.n and launch.grid.cluster == settings.get("SPLIT", 1)
    assert launch.pointers["pointers.of[3]"].slot == "bias"
    if launch.kernel.name == "decode":
        block_columns = 16 * settings["SLABS"] * settings["WARPS_N"]
        assert blocks // settings["SPLIT"] == -(-problem.n // block_columns)
        assert launch.grid.threads == 32 * settings["WARPS_N"] * settings["TEAMS"]
        assert given["m"] <= settings["MAX_ROWS"] and problem.k <= given["k"] < problem.k + 8
        assert given["x_row_bytes"] % 16 == 0 and settings["PORTABLE"] >= (problem.device.capability < (9, 0))
    elif launch.kernel.name == "mma_prefill":
        stages, tile_n = -(-problem.k // 64), 16 * settings["SLABS"] * settings["WARPS"]
        tiles = -(-problem.m // settings["TILE_M"]) * -(-problem.n // tile_n)
        assert given["sharing.whole_tiles"] * stages + given["sharing.shared_stages"] == tiles * stages
        assert given["sharing.sharers.value"] <= blocks <= settings["RESIDENT"] * problem.device.multiprocessors
        assert launch.grid.threads == 32 * settings["WARPS"] and settings["SHARED_BYTES"] <= 99 << 10
    else:
        assert given["column_tiles"] * given["fewest_strips"] + given["wide_tiles"] == -(-problem.n // 64)
        assert given["fewest_strips"] + bool(given["wide_tiles"]) <= settings["WARPGROUPS"]
        assert given["row_tiles"] == -(-problem.m // settings["TILE_M"]) and given["chunks"] == -(-problem.k // 128)
        tiles = given["row_tiles"] * given["column_tiles"]
        assert blocks == (tiles * settings["SPLIT"] if settings["SPLIT"] > 1 else min(tiles, 132))
    return given["m"]


@pytest.mark.parametrize("policy", POLICIES, ids=str)
@pytest.mark.parametrize("device", GPUS, ids=lambda device: device.model)
def test_every_offer_fits_the_gpu_and_covers_the_product(device, policy):
    precisions = [None, "fp8"] if device.capability >= (8, 9) and policy.code != "int8" else [None]
    for (n, k), m, precision in itertools.product(SHAPES, ROW_COUNTS, precisions):
        problem, routes = problem_on(device, policy, m, n, k, precision, reordered=n == 4096), set()
        for route, program in own_programs(problem):
            routes.add(route)
            for launch in program.launches:
                check_launch(launch, problem, program.scratch_bytes)
            cores = [launch for launch in program.launches if launch.kernel.name == route.replace(" ", "_")]
            assert sum(rows_covered(launch, problem) for launch in cores) == m
            if n % 8 == 0 and n != 4096 and precision is None:
                assert len(program.launches) == len(cores) and program.scratch_bytes <= partial_sums(route, device)
        assert routes == {
            *["decode"] * (m <= 128),
            *["prefill" if device.model == "H100" else "mma prefill"] * (m > 16),
        }


def gated_problem_on(device, policy, m, n, k):
    """Of a `Gated` with a norm, whose weights are paired."""
    half = lt.Linear(lt.quantize(np.ones((8, 128), "f2"), policy), activation="silu")
    operation = lt.Gated(half, lt.Linear(half.weight), norm=lt.RMSNorm(np.ones(128, "f2")))._operation
    weight = Format.of(lt.QuantPolicy(*vars(policy).values()), 2 * n, k, BF16, False, False, ScaleLimits())
    views = {
        "x": View.dense("x", BF16, (m, k)),
        "gain": View.dense("gain", BF16, (k,)),
        "weight": weight.view("weight"),
    }
    operation.forward(work := Pass(device, views), None, False)
    return work.products[0].problem


@pytest.mark.parametrize("policy", POLICIES, ids=str)
@pytest.mark.parametrize("device", GPUS, ids=lambda device: device.model)
def test_a_gate_is_always_fused_and_a_norm_at_one_row(device, policy):
    for (n, k), m in itertools.product([(1536, 576), (8192, 2048), (8192, 16384), (28672, 8192)], ROW_COUNTS):
        problem, kernels = gated_problem_on(device, policy, m, n, k), []
        for route, program in own_programs(problem):
            kernels.append({launch.kernel.name for launch in program.launches})
            assert kernels[-1] <= {route.replace(" ", "_"), "rms_norm"}
            assert program.scratch_bytes <= 2 * m * k + 256 + partial_sums(route, device)
            for launch in program.launches:
                assert launch.grid.threads <= 1024 and launch.grid.shared_bytes <= device.shared_bytes
        if m == 1 and (n != 8192 or device.multiprocessors > 100):  # with few SMs, one block each is too wide
            assert kernels[0] == ({"decode"} if n < 28672 else {"decode", "rms_norm"})


def as_sent(program):
    """All that reaches the GPU."""
    return program.scratch_bytes, [
        (*launch[:2], {name: (v.slot, v.offset) for name, v in launch.pointers.items() if v}, *launch[3:])
        for launch in program.launches
    ]


@pytest.mark.parametrize("device", GPUS[:2], ids=lambda device: device.model)
@pytest.mark.parametrize(
    ("policy", "n", "k", "precision"),
    [
        (POLICIES[0], 6144, 4096, None),
        (POLICIES[2], 4096, 14336, None),
        (POLICIES[1], 101, 203, None),
        (POLICIES[0], 4096, 4096, "fp8"),
    ],
)
def test_a_program_resized_from_its_class_is_the_one_planned_for_its_rows(device, policy, n, k, precision):
    hopper, resizers = device.model == "H100", {}
    for m in [*range(2, 129), *range(129, 5000 if hopper else 1500, 29)]:
        exact, largest = (
            problem_on(device, policy, rows, n, k, precision if hopper else None) for rows in (m, row_class(m))
        )
        if largest not in resizers:
            choice = by_rule(largest)
            resizers[largest] = Resizer(Decision(largest, choice, "heuristic", None, build(largest, choice)), "auto")
        if m < largest.m:
            assert as_sent(resizers[largest].program(m)) == as_sent(build(exact, by_rule(exact))), m


@pytest.mark.parametrize(("index", "teraflops"), [(1, 312), (2, 165), (4, 210), (5, 25.5), (6, 121)])
def test_the_table_gives_the_published_peak(index, teraflops):
    assert GPUS[index].flops(GPUS[index].architecture.gemm_rate) / 1e12 == pytest.approx(teraflops, 0.01)


def test_the_heuristic_follows_the_devices_own_figures():
    def first(device, m, precision=None):
        return str(accepting(problem_on(device, POLICIES[0], m, 6144, 4096, precision))[0])

    a100, rtx, b200 = GPUS[1:4]
    assert [first(a100, m) for m in (16, 32, 33, 1024, 16384)] == [*["decode"] * 2, *["mma prefill"] * 2, "cublaslt"]
    assert first(rtx, 16384) == first(b200, 64) == first(a100._replace(bandwidth=2e11), 16384) == "mma prefill"
    assert first(b200, 512) == "cublaslt" and first(GPUS[5], 32) == "mma prefill"
    assert [first(GPUS[6], m, "fp8") for m in (256, 2048)] == ["mma prefill", "cublaslt in FP8"]


def test_fp8_on_a_gpu_without_it_is_refused_by_name():
    with pytest.raises(lt.UnsupportedError, match="fp8 needs compute capability 8.9, but this GPU has 8.0"):
        problem_on(GPUS[1], POLICIES[0], 256, 6144, 4096, "fp8")
