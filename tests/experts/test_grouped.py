"""Grouped products."""

import numpy as np
import pytest

import pycublaslt as lt
from pycublaslt.planning.candidates import build, candidates
from pycublaslt.planning.keys import key_for
from pycublaslt.problem.request import Request, make_problem
from pycublaslt.problem.rows import bucket_tops
from pycublaslt.routes.grouped.launching import most_row_tiles
from pycublaslt.views import View
from tests.routes.test_described_gpus import BF16, GPUS
from tests.support.experts import formed_on, random_stack
from tests.support.kernel_variants import weight_of
from tests.support.oracle import NAMES, Expected, poisoned, random
from tests.support.weights import FP8, INT4

ENDS = np.array([0, 1, 1, 42, 51, 51, 67], np.int32)  # of 70 rows


def check_groups(found, a, values, ends, bias=None, **keywords):
    """`values` are [G, K, N]."""
    for group, (start, end) in enumerate(zip([0, *ends], ends)):
        own = {} if bias is None else {"bias": bias[group]}
        Expected(a[start:end], values[group], **own, **keywords).check(found[start:end])
    assert not found[ends[-1] :].astype(np.float64).any()


def check(backend, a, b, values, offsets, choices=lambda found: found[:1], ends=None, misalign=0, **keywords):
    arrays = {"a": backend.put(a, misalign), "b": b, **backend.put_all({"offsets": offsets, **keywords})}
    blank = poisoned((len(a), values.shape[2]), keywords.get("out_dtype") or NAMES[a.dtype])
    found = choices(lt.plan_matmul(**arrays, out=backend.put(blank, misalign)).candidates())
    for choice in found:
        lt.grouped_matmul(**arrays, out=(out := backend.put(blank, misalign)), tune=choice)
        formed = formed_on(choice["route"], b, NAMES[a.dtype])
        check_groups(backend.get(out), a, values, offsets if ends is None else ends, formed=formed, **keywords)
        backend.assert_guards_intact(out)
    return {choice["route"] for choice in found}


def first_of_each_route(found):
    return [*{choice["route"]: choice for choice in reversed(found)}.values()]


def routes_on(backend, *names):
    if backend.device != "cuda":
        return {"grouped reference"}
    return {f"grouped {backend.prefill if name == 'prefill' else name}" for name in names}


@pytest.mark.parametrize(
    ("policy", "dtype", "k", "options"),
    [
        (None, "bf16", 328, {}),
        (None, "fp16", 1096, {}),
        (INT4, "bf16", 1100, {}),
        (lt.PerGroupInt4(32, symmetric=False), "fp16", 200, {"order_seed": 1, "scale_type": "fp16"}),
        (lt.PerGroupFp4(16), "bf16", 192, {"scale_type": "fp8_e4m3", "global_scale": 0.01}),
        (lt.PerGroupNf4(), "bf16", 320, {"scale_type": "fp32"}),
        (FP8, "fp16", 640, {}),
        (lt.QuantPolicy("int8", None, True), "bf16", 136, {}),
    ],
    ids=str,
)
def test_every_format_on_every_kernel(backend, policy, dtype, k, options):
    stack, values = random_stack(backend, policy, 7, 101, k, dtype, **options)
    epilogue = {"bias": random((7, 101), "fp32", 1), "activation": "silu"}
    b = stack.mT if policy else stack.swapaxes(1, 2)
    routes = check(backend, random((70, k), dtype), b, values.mT, ENDS, first_of_each_route, **epilogue)
    assert routes == routes_on(backend, "prefill", "decode", "general")


@pytest.mark.parametrize(
    ("policy", "dtype", "options"),
    [
        (None, "bf16", {}),
        (INT4, "bf16", {}),
        (lt.PerGroupInt4(32, symmetric=False), "fp16", {"order_seed": 1, "scale_type": "fp16"}),
        (lt.PerGroupFp4(16), "bf16", {"scale_type": "fp8_e4m3", "global_scale": 0.01}),
        (lt.PerGroupNf4(), "fp16", {"scale_type": "fp32"}),
        (FP8, "bf16", {}),
        (lt.QuantPolicy("int8", 64, True), "bf16", {}),
    ],
    ids=str,
)
def test_the_sum_may_run_along_the_weights_rows(backend, policy, dtype, options):
    stack, values = random_stack(backend, policy, 7, 203, 328, dtype, **options)
    routes = check(backend, random((70, 203), dtype), stack, values, ENDS, first_of_each_route)
    assert routes == routes_on(backend, "prefill", "general")


@pytest.mark.parametrize(("policy", "out_dtype"), [(None, "fp32"), (INT4, "bf16"), (FP8, "bf16")], ids=str)
def test_groups_of_every_width_and_of_many_tiles(backend, policy, out_dtype):
    """There are more tiles than multiprocessors, and more in one group than a band has."""
    ends = np.cumsum([*range(0, 270, 15), 2500, 1, 257])
    stack, values = random_stack(backend, policy, len(ends), 840, 200)
    a, b = random((ends[-1] + 300, 200), "bf16"), stack.mT if policy else stack.swapaxes(1, 2)
    check(backend, a, b, values.mT, ends, lambda found: found[:3], out_dtype=out_dtype)


@pytest.mark.parametrize("policy", [None, INT4], ids=str)
def test_every_tiling(backend, policy):
    stack, values = random_stack(backend, policy, 7, 200, 1416)
    check(backend, random((70, 1416), "bf16"), stack.mT if policy else stack.swapaxes(1, 2), values.mT, ENDS, list)


@pytest.mark.parametrize("dtype", ["fp64", "fp32", "bf16"])
def test_dense_matrices_of_any_type_and_layout(backend, dtype):
    values, a = random((7, 45, 70), dtype), np.asfortranarray(random((70, 45), dtype, 1))
    assert check(backend, a, backend.put(values), values, ENDS, misalign=1) == routes_on(backend, "general")


def test_rows_that_must_be_copied_a_wider_result_and_a_sum_along_n(backend):
    stack, values = random_stack(backend, lt.PerGroupInt4(32), 7, 72, 136, order_seed=2)
    check(backend, random((70, 272), "bf16")[:, ::2], stack.mT, values.mT, ENDS, misalign=2, out_dtype="fp32")
    check(backend, random((70, 72), "fp32"), stack, values, ENDS)


@pytest.mark.parametrize(
    ("offsets", "ends"),
    [
        (np.array([5, 3, -7, 30, 900, 2], np.int32), [5, 5, 5, 30, 40, 40]),
        (np.array([-(2**32) + 4, 9, 2**32 + 10, 11, -(2**63), 2**63 - 1])[::-1], [40] * 6),
        (np.repeat(np.array([-(2**32) + 4, 9, 2**32 + 10, 11, 0, 0]), 3)[::3], [0, 9, 40, 40, 40, 40]),
        (np.zeros(6, np.int64), [0] * 6),
    ],
)
def test_wrong_offsets_are_clamped(backend, offsets, ends):
    stack, values = random_stack(backend, INT4, 6, 24, 128)
    check(backend, random((40, 128), "bf16"), stack.mT, values.mT, offsets, first_of_each_route, ends)


@pytest.mark.parametrize("groups", [1, 31, 32, 33, 300])
def test_many_groups_and_many_tiles(backend, groups):
    stack, values = random_stack(backend, None, groups, 136, 16)
    ends = np.sort(np.random.default_rng(groups).integers(1000, size=groups))
    check(backend, random((1003, 16), "bf16"), stack.swapaxes(1, 2), values.mT, ends, first_of_each_route)


@pytest.mark.parametrize(("m", "k", "n"), [(0, 8, 8), (5, 0, 8), (5, 8, 0), (1, 8, 1)])
def test_the_smallest_sizes(backend, m, k, n):
    values = random((2, k, n), "bf16")
    check(backend, random((m, k), "bf16"), backend.put(values), values, np.array([0, m]), bias=random((2, n)))


def test_tuning_is_kept_and_shared_by_a_bucket(backend, cache_dir):
    stack, values = random_stack(backend, INT4, 7, 136, 256)
    a, bias = random((70, 256), "bf16"), random((7, 136), "bf16", 1)
    arrays = backend.put_all({"b": stack.mT, "offsets": ENDS.astype(np.int64), "bias": bias})
    plan = lt.plan_matmul(backend.put(a), **arrays, tune="measure")
    assert plan.source == "measured" and "rejected" not in plan.describe() and "in 7 groups" in plan.describe()
    lt.clear_memory_cache()
    check_groups(backend.get(lt.grouped_matmul(backend.put(a[:68]), **arrays, tune="cached")), a, values.mT, ENDS, bias)


def test_offsets_from_torch_and_dlpack(backend, torch):
    class Foreign:
        def __init__(self, tensor):
            self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    a, b = random((70, 8)), random((7, 8, 5), seed=1)
    tensors = [torch.from_numpy(each).to(backend.device) for each in (a, b, ENDS.astype(np.int64).repeat(2))]
    for offsets in (tensors[2][::2], Foreign(tensors[2][::2])):
        check_groups(lt.grouped_matmul(*tensors[:2], offsets).cpu().numpy(), a, b, ENDS)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"offsets": None}, "^offsets: got None"),
        ({"offsets": np.zeros(3, "f4")}, "^offsets is float32; it must be int32 or int64"),
        ({"offsets": np.zeros(4, "i4")}, r"^offsets has shape \(4,\)"),
        ({"offsets": np.zeros(13, "u1")[1:].view("i4")}, "not aligned"),
        ({"b": random((3, 5, 8))}, "pass b.mT"),
        ({"b": random((2, 3, 8, 5))}, r"\[G, K, N\]"),
        ({"b": random((3, 8, 5), "fp16")}, "types must match"),
        ({"a": np.zeros((6, 8), "i1"), "b": np.zeros((3, 8, 5), "i1"), "out_dtype": "fp32"}, "^a is int8"),
        ({"bias": random((5,))}, r"^bias has shape .* pass \(3, 5\)"),
        ({"out": random((5, 5))}, "^out has shape"),
        ({"out_dtype": "fp8_e4m3"}, "^out is fp8"),
        ({"residual": random((6, 5))}, "^residual: a grouped GEMM takes only"),
        ({"precision": "bf16"}, "^precision"),
        ({"precision": "fp8"}, "^precision"),
        ({"tune": lt.plan_matmul(random((2, 2)), random((2, 2))).choice}, "takes no grouped GEMM"),
    ],
)
def test_refusals(changes, message):
    arguments = {"a": random((6, 8)), "b": random((3, 8, 5)), "offsets": np.zeros(3, "i4")} | changes
    with pytest.raises(lt.Error, match=message):
        (lt.matmul if changes.keys() & {"residual", "precision"} else lt.grouped_matmul)(**arguments)


def problem_on(device, code, tokens, top_k=8, count=128, precision=None):
    b = weight_of(code, 128, False, 1536, BF16, False)
    views = {"a": View.dense("a", BF16, (tokens, 4096)), "offsets": View.dense("offsets", lt.DType.INT32, (count, 1))}
    views["b"] = (View.dense("b", BF16, (count, 1536, 4096)) if code == "dense" else b.stack_view("b", count)).T
    views["sources"] = View.dense("sources", lt.DType.INT32, (tokens * top_k, 1))
    return make_problem(views, device, Request.parse(None, None, precision, None))[0]


@pytest.mark.parametrize("device", GPUS, ids=lambda device: device.model)
@pytest.mark.parametrize("code", ["int4", "int8", "dense"])
def test_every_described_gpu_has_a_tiling_that_fits(device, code):
    for tokens in (1, 16, 256, 56_000):
        problem = problem_on(device, code, tokens)
        found = list(candidates(problem))
        streams = tokens < (16 if (device.model, code) == ("H100", "int4") else 256)
        first = "decode" if streams else "prefill" if device.model == "H100" else "mma prefill"
        assert (found[0].route, found[-1].route) == (f"grouped {first}", "grouped general")
        for (launch,) in (build(problem, each).launches for each in found):
            assert launch.grid.shared_bytes <= device.shared_bytes


def test_token_counts_share_a_key_and_group_counts_do_not():
    keys = [key_for(problem_on(GPUS[0]._replace(ordinal=-1), "int4", *each)) for each in ((40,), (50,), (40, 8, 64))]
    assert keys[0] == keys[1] != keys[2]


def test_the_grid_has_room_for_any_routing():
    generator = np.random.default_rng(0)
    for m, count, tile in generator.integers(1, [60, 9, 12], size=(300, 3)):
        problem = problem_on(GPUS[0], "int4", int(m), 1, int(count))
        for sizes in generator.multinomial(m, generator.dirichlet(np.ones(count + 1)), 20):
            assert (-(-sizes // tile)).sum() <= most_row_tiles(problem, tile)


@pytest.mark.parametrize(("code", "precision"), [("int4", None), ("int4", "fp8"), ("fp8_e4m3", "fp8"), ("nf4", None)])
@pytest.mark.parametrize(("top_k", "count"), [(1, 16), (2, 8), (6, 64), (8, 128)])
def test_the_heuristic_tells_no_token_counts_apart_that_warming_up_does_not(code, precision, top_k, count):
    device = next(each for each in GPUS if each.model == "H100")

    def choices(counts):
        return {next(candidates(problem_on(device, code, tokens, top_k, count, precision))) for tokens in counts}

    assert choices([*range(2, 300), *range(300, 4096, 37)]) <= choices([2, 3, 5, *bucket_tops(4096, True)])
