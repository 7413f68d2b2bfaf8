"""The `mma.sync` prefill kernels. On Hopper, the planner is told that there is no wgmma."""

import itertools

import numpy as np
import pytest

import pycublaslt as lt
from pycublaslt.routes.stream_k import MOST_SPLIT, Sharing
from pycublaslt.runtime.kernel_arguments import divisor_values
from tests.experts import test_grouped as grouped
from tests.layers.test_invariance import INVARIANT, bits
from tests.routes import test_dense_kernels as dense
from tests.routes.test_quantized_matmul import FORMATS
from tests.support.experts import Mixture, random_stack, routing
from tests.support.gates_and_norms import Subject
from tests.support.oracle import poisoned, random
from tests.support.weights import FP8, INT4, check, expected_on, random_weight

FIELDS = ("slabs", "warps", "tile_m", "resident", "split")
ASYMMETRIC = lt.PerGroupInt4(32, symmetric=False)


@pytest.fixture
def without_wgmma(gpu, plan_as):
    """With few SMs, so that small products take several waves."""
    plan_as(multiprocessors=7, **{"capability": (8, 0)} if gpu.architecture.has_wgmma else {})


def tiled(*tiling):
    def choices(found):
        choice = next(each for each in found if each["route"].endswith("mma prefill"))
        return [choice | {"settings": dict(zip(FIELDS, tiling))}]

    return choices


def test_the_segments_cover_every_stage_once_and_an_owner_awaits_only_earlier_blocks():
    """Follows gemm/stream_k.cuh."""
    for tiles, stages, room, split in itertools.product(
        (1, 5, 48, 131, 132, 300), (1, 7, 64), (7, 132), (1, 3, MOST_SPLIT)
    ):
        sharing = Sharing.of(tiles, stages, room, split)
        starts = [place * sharing.shared_tiles * stages // sharing.sharers for place in range(sharing.sharers + 1)]
        assert (
            sharing.whole_tiles * stages + starts[-1] == tiles * stages
            and sharing.sharers <= sharing.blocks(room) <= room
        )
        if sharing.shared_tiles:
            places = np.repeat(range(sharing.sharers), np.diff(starts)).reshape(-1, stages)
            assert min(np.diff(starts)) > 0 and max(places[:, -1] - places[:, 0]) <= 32


def test_a_prepared_divisor_is_exact():
    values = [1, 2, 3, 7, 132, 2**31 - 1, *np.random.default_rng(0).integers(1, 2**31, 200).tolist()]
    for value in values:
        last = (2**32 - 1) // value * value
        for dividend in (0, value - 1, value, last - 1, last, 2**32 - 1):
            assert 2 * dividend * divisor_values("d", value)["d.inverse"] >> 64 == dividend // value


@pytest.mark.gpu
@pytest.mark.parametrize(("policy", "scale_type", "dtype"), FORMATS, ids=str)
def test_every_format(gpu, without_wgmma, policy, scale_type, dtype):
    options = {"scale_type": scale_type, "global_scale": 2.0**-6 if scale_type == "fp8_e4m3" else None}
    for m, n, k, reordered in ((150, 328, 1100, False), (17, 8, 7, False), (70, 72, 333, True)):
        weight, values = random_weight(gpu, policy, n, k, reordered=reordered, **options)
        check(gpu, weight, values, random((m, k), dtype, mean=3), tiled(2, 4, 64, 1, 3))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("policy", "tile"),
    [
        *((INT4, tile) for tile in [(2, 8, 128, 1), (2, 8, 96, 1), (4, 8, 64, 1), (1, 4, 48, 2), (4, 4, 32, 2)]),
        *((FP8, tile) for tile in [(2, 8, 128, 1), (2, 4, 48, 2)]),
        *((ASYMMETRIC, tile) for tile in [(1, 8, 96, 1), (2, 4, 128, 1)]),
    ],
    ids=str,
)
def test_tilings_with_the_whole_epilogue(gpu, without_wgmma, policy, tile):
    """Ragged in every size. N = 701 is stored directly, and the last case has two bands."""
    for m, n, k, splits in ((17, 72, 520, (1, 16)), (301, 701, 2440, (2,)), (1101, 1096, 392, (1, 5))):
        weight, values = random_weight(gpu, policy, n, k)
        extras = {"bias": random((n,), "fp16"), "residual": random((m, n), "bf16"), "activation": "silu", "alpha": 0.5}
        for split in splits:
            check(gpu, weight, values, random((m, k), "bf16"), tiled(*tile, split), **extras)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tiling", "out_dtype"), [((1, 4, 48, 1, 2), None), ((2, 8, 128, 1, 4), None), ((2, 4, 64, 2, 1), "fp32")]
)
def test_the_gate_is_fused(gpu, without_wgmma, tiling, out_dtype):
    subject = Subject(gpu, 264, 328, INT4, biases=("bf16", "fp32"))
    (plan,) = subject.check(random((171, 328), "bf16"), pick=tiled(*tiling), out_dtype=out_dtype)
    assert plan.route == "mma prefill" and "paired_gate" in plan.choice["fused"]


@pytest.mark.gpu
def test_a_result_may_replace_its_residual_whatever_the_workspace_holds(gpu, without_wgmma):
    weight, values = random_weight(gpu, INT4, 200, 2048)
    x, residual = random((70, 2048), "bf16"), random((70, 200), "bf16")
    arrays = {"a": gpu.put(x), "b": weight.T, "residual": gpu.put(residual)}
    plan = lt.plan_matmul(**arrays, tune=tiled(2, 4, 96, 1, 4)(lt.plan_matmul(**arrays).candidates())[0])
    for byte in (0, 1, 255):
        scratch = gpu.put(np.full(plan.scratch_bytes, byte, np.uint8))
        for scale in (1, -2):  # so that the sums of the run before would show
            in_place, scaled = gpu.put(residual), (scale * x).astype(x.dtype)
            plan.execute(gpu.put(scaled), weight.T, residual=in_place, out=in_place, scratch=scratch)
            expected_on("prefill", scaled, values.T, residual=residual).check(gpu.get(in_place))
        gpu.assert_guards_intact(scratch)


@pytest.mark.gpu
def test_shared_tiles_give_the_same_bits_in_a_graph_and_beside_another_stream(gpu, plan_as):
    plan_as(**{"capability": (8, 0)} if gpu.architecture.has_wgmma else {})
    weight, start = random_weight(gpu, INT4, 2048, 2048, scale=0.1)[0], gpu.put(random((100, 2048), "bf16"))
    (choice,) = tiled(2, 4, 64, 2, 8)(lt.Linear(weight, activation="silu").plan(100).candidates())
    layer = lt.Linear(weight, activation="silu", tune=choice)
    pairs = [[gpu.put(poisoned((100, 2048), "bf16")) for _ in range(2)] for _ in range(2)]

    def chain(buffers):
        for step in range(6):
            layer(buffers[step % 2] if step else start, out=buffers[1 - step % 2])

    chain(pairs[0])
    alone, streams = gpu.get(pairs[0][0]), (gpu.stream(), gpu.stream())
    assert np.isfinite(alone.astype(np.float32)).all() and alone.astype(np.float32).any()
    graph = gpu.capture(lambda: chain(pairs[0]))[0]
    for _ in range(25):
        graph.launch(streams[0])
        with streams[1]:
            chain(pairs[1])
        assert all(gpu.get(pair[0]).tobytes() == alone.tobytes() for pair in pairs)


@pytest.mark.gpu
@pytest.mark.parametrize("k_first", [False, True])
def test_a_dense_weight_is_batch_invariant_in_every_tile(gpu, without_wgmma, k_first):
    x, b = (
        random((150, 200), "bf16"),
        dense.amid_nans(200, 104, "bf16")[:, :101] if k_first else dense.amid_nans(101, 200, "bf16").T,
    )
    a, placed, results = gpu.put(x), gpu.put(b), set()
    for tile in ((2, 4, 128, 1), (1, 4, 32, 2), (2, 4, 48, 1)):
        dense.check(gpu, x, b, tiled(*tile, 1), precision=INVARIANT)
        (choice,) = tiled(*tile, 1)(lt.plan_matmul(a, placed, precision=INVARIANT).candidates())
        results.add(bits(gpu, lt.matmul(a, placed, precision=INVARIANT, tune=choice))[77].tobytes())
    assert results == {bits(gpu, lt.matmul(a[77], placed, precision=INVARIANT)).tobytes()}


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings", [{"warps": 6}, {"tile_m": 40}, {"split": 0}, {"split": 17}, {"slabs": 4, "tile_m": 128}]
)
def test_bad_settings_never_run(gpu, without_wgmma, settings):
    arrays = gpu.put(random((64, 256), "bf16")), random_weight(gpu, INT4, 64, 256)[0].T
    choice = lt.plan_matmul(*arrays).choice
    with pytest.raises(lt.UnsupportedError, match="do not fit"):
        lt.plan_matmul(*arrays, tune=choice | {"settings": choice["settings"] | settings})


@pytest.mark.gpu
@pytest.mark.parametrize("k_first", [False, True])
@pytest.mark.parametrize(
    ("policy", "tile", "options"),
    [
        (None, (2, 4, 128, 1), {}),
        (INT4, (2, 8, 128, 1), {}),
        (FP8, (4, 4, 32, 1), {}),
        (ASYMMETRIC, (2, 4, 64, 2), {"order_seed": 1}),
    ],
    ids=str,
)
def test_groups_of_every_width(gpu, without_wgmma, policy, tile, options, k_first):
    ends = np.cumsum([*range(0, 140, 15), 1200, 1])
    stack, values = random_stack(gpu, policy, len(ends), 203, 328, **options)
    b, values = (stack, values) if k_first else (stack.mT, values.mT)
    grouped.check(gpu, random((ends[-1] + 30, values.shape[1]), "bf16"), b, values, ends, tiled(*tile))


@pytest.mark.gpu
@pytest.mark.parametrize(("policy", "activation"), [(None, "silu"), (INT4, lt.ClampedSwiglu(50))], ids=str)
def test_experts(gpu, without_wgmma, policy, activation):
    mixture = Mixture(gpu, policy, 5, 328, 136, activation=activation, biases=True)
    mixture.check(random((150, 328), "bf16"), *routing(150, 2, 5))
