"""The programs of our own kernels are plain data, so they are checked here for GPUs that this machine need not have."""

import itertools

import numpy as np
import pytest

import pycublaslt as lt
from pycublaslt.formats import Format, ScaleLimits
from pycublaslt.layers.operations.passes import Pass
from pycublaslt.planning.candidates import build, by_rule, ways
from pycublaslt.planning.planner import Decision
from pycublaslt.planning.resizing import Resizer
from pycublaslt.problem.request import Request, make_problem
from pycublaslt.problem.rows import row_class
from pycublaslt.routes import ROUTES
from pycublaslt.runtime.devices import Device
from pycublaslt.views import View

GPUS = [
    Device(0, "H100", (9, 0), 132, 50 << 20, 227 << 10),
    Device(0, "A100", (8, 0), 108, 40 << 20, 163 << 10),
    Device(0, "RTX 4090", (8, 9), 128, 72 << 20, 99 << 10),
    Device(0, "B200", (10, 0), 148, 126 << 20, 227 << 10),
    Device(0, "RTX 5090", (12, 0), 170, 96 << 20, 99 << 10),
    Device(0, "RTX 3060", (8, 6), 28, 3 << 20, 99 << 10),
    Device(0, "L4", (8, 9), 58, 48 << 20, 99 << 10),
    Device(0, "GB10", (12, 1), 48, 24 << 20, 99 << 10),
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
    assert given["n"] == problem.n and launch.grid.cluster == settings["SPLIT"]
    assert launch.pointers["pointers.bias"].slot == "bias"
    if launch.kernel.name == "decode":
        block_columns = 16 * settings["SLABS"] * settings["WARPS_N"]
        assert blocks // settings["SPLIT"] == -(-problem.n // block_columns)
        assert launch.grid.threads == 32 * settings["WARPS_N"] * settings["TEAMS"]
        assert given["m"] <= settings["MAX_ROWS"] and problem.k <= given["k"] < problem.k + 8
        assert given["x_row_bytes"] % 16 == 0 and settings["PORTABLE"] >= (problem.device.capability < (9, 0))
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
            cores = [launch for launch in program.launches if launch.kernel.name == route]
            assert sum(rows_covered(launch, problem) for launch in cores) == m
            if n % 8 == 0 and n != 4096 and precision is None:
                assert (len(program.launches), program.scratch_bytes) == (len(cores), 0)
        assert ("decode" in routes, "prefill" in routes) == (m <= 128, m > 16 and device.model == "H100")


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
            assert kernels[-1] <= {route, "rms_norm"} and program.scratch_bytes <= 2 * m * k + 256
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
    for m in [*range(2, 129), *(range(129, 5000, 29) if hopper else ())]:
        exact, largest = (
            problem_on(device, policy, rows, n, k, precision if hopper else None) for rows in (m, row_class(m))
        )
        if largest not in resizers:
            choice = by_rule(largest)
            resizers[largest] = Resizer(Decision(largest, choice, "heuristic", None, build(largest, choice)), "auto")
        if m < largest.m:
            assert as_sent(resizers[largest].program(m)) == as_sent(build(exact, by_rule(exact))), m
