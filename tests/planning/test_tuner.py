import io
import sys

import numpy as np
import pytest

import pycublaslt as lt
from pycublaslt.planning.tuning import tuner
from pycublaslt.routes import ROUTES
from pycublaslt.routes.cublaslt.algorithms import known_fault
from pycublaslt.routes.reference import Reference
from pycublaslt.runtime.programs import Program
from tests.support.oracle import Expected, random


def test_tuning_in_place_leaves_the_callers_arrays_alone(backend, cache_dir):
    arrays = {"a": random((65, 130), "bf16")[:, ::-1], "b": random((130, 77), "bf16"), "c": random((65, 77), "bf16")}
    placed = backend.put_all(arrays)
    plan = lt.plan_matmul(**placed, out=placed["c"], beta=1.0, tune="measure")
    backend.assert_unchanged(*placed.values())
    assert "rejected" not in plan.describe()
    Expected(**arrays).check(backend.get(plan.execute(**placed, out=placed["c"])))


@pytest.mark.parametrize(
    ("dtype", "precision"), [("fp64", None), ("fp32", None), ("fp32", "tf32"), ("fp32", "fp16"), ("fp16", None)]
)
def test_right_candidates_pass_the_tuners_check(backend, cache_dir, dtype, precision):
    a, b, bias = (lt.Spec(shape, dtype, device=backend.device) for shape in ((3, 50, 4100), (3, 4100, 36), (36,)))
    plan = lt.plan_matmul(a, b, bias=bias, activation="gelu", precision=precision, tune="measure")
    assert plan.source == "measured"
    assert "rejected" not in plan.describe()


class Careless(Reference):
    """Wins any race, by leaving out part of the work."""

    name = "careless"

    def __init__(self, shortcut):
        self.shortcut = shortcut

    def build(self, core, settings, scratch_start):
        return self.shortcut(core, super().build)


@pytest.mark.parametrize(
    ("shortcut", "reason"),
    [
        (lambda core, build: Program(), "unwritten"),
        (lambda core, build: build(core._replace(a=core.a.narrow(1, 0, 1), b=core.b.narrow(0, 0, 1)), {}, 0), "wrong"),
    ],
)
def test_a_fast_and_wrong_candidate_loses(cache_dir, monkeypatch, shortcut, reason):
    monkeypatch.setitem(ROUTES, "careless", Careless(shortcut))
    plan = lt.plan_matmul(random((64, 8192)), random((8192, 64)), tune="measure")
    assert plan.route == "reference"
    assert reason in plan.describe()


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_on_a_terminal_only(cache_dir, monkeypatch, terminal):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr("pycublaslt.progress.DELAY_SECONDS", 0)
    lt.plan_matmul(random((4, 5)), random((5, 6)), tune="measure")
    assert ("tuning (4, 6, 5)" in screen.getvalue()) == terminal


def test_the_guards_against_known_faults():
    def fault(k, pitch=1024, **config):
        return known_fault({"id": 66, "splitk_num": 1, "reduction_scheme": 2} | config, k, pitch)

    assert "splits" in fault(1032, splitk_num=16)
    assert "2 GiB" in fault(1024, pitch=1 << 31)
    assert "partial sums" in fault(1024, id=21, splitk_num=4, reduction_scheme=4)
    assert "partial sums" in fault(1024, id=21, splitk_num=4, reduction_scheme=1)
    assert not (fault(1024, splitk_num=16) or fault(1032) or fault(1032, id=21, splitk_num=16))


@pytest.mark.gpu
def test_every_split_that_is_accepted_is_exact(gpu):
    """cuBLASLt 12.6.3 to 13.7 drops part of K for some splits. Sums of ones show a single lost term."""
    accepted = refused = 0
    a, w = (gpu.put(np.ones((64, 4400), np.float16)) for _ in range(2))
    for k in (520, 776, 1032, 1096, 2056, 2120, 3080, 4104, 4360):
        arrays = {"a": a[:, :k], "b": w[:, :k].T, "out_dtype": "fp32"}
        choice = lt.plan_matmul(**arrays).choice
        for split in (2, 3, 4, 5, 6, 7, 8, 12, 16, 32):
            settings = choice["settings"] | {"splitk_num": split, "reduction_scheme": 2}
            try:
                result = lt.matmul(**arrays, tune=choice | {"settings": settings})
            except lt.UnsupportedError:
                refused += 1
                continue
            accepted += 1
            assert (gpu.get(result) == k).all(), (k, split)
    assert accepted and refused


@pytest.mark.gpu
@pytest.mark.parametrize("k", [8192, 8191])
def test_partial_sums_stay_float32_on_every_candidate(gpu, k):
    """Each half of K sums to about 65,000 in size, where FP16 steps by 32 or overflows, and the halves cancel."""
    a = np.full((16, k), 4, np.float16)
    b = np.where(np.arange(k) < 4096, 4, -4).astype(np.float16)[:, None].repeat(24, axis=1)
    b[5] += np.float16(0.25)
    exact, placed = a.astype(np.float64) @ b, (gpu.put(a), gpu.put(b))
    choices = lt.plan_matmul(*placed).candidates()
    assert any(choice["settings"]["splitk_num"] > 1 for choice in choices)
    for choice in choices:
        assert np.array_equal(gpu.get(lt.matmul(*placed, tune=choice)), exact)
        narrow = choice["settings"] | {"splitk_num": 2, "reduction_scheme": 4}
        with pytest.raises(lt.UnsupportedError):
            lt.plan_matmul(*placed, tune=choice | {"settings": narrow})


@pytest.mark.gpu
def test_rows_two_gibibytes_apart(gpu):
    pitch, a, w = (1 << 31) + 256, random((2, 64), "bf16"), random((64, 64), "bf16")
    block = gpu.cupy.empty(pitch + 128, np.uint8)
    x = gpu.cupy.ndarray((2, 64), a.dtype, block.data, (pitch, 2))
    for row in range(2):
        gpu.copy(x[row], gpu.put(a[row]), gpu.cupy.cuda.get_current_stream())
    for choice in lt.plan_matmul(x, gpu.put(w.T)).candidates():
        Expected(a, w.T).check(gpu.get(lt.matmul(x, gpu.put(w.T), tune=choice)))


@pytest.mark.gpu
def test_padding_is_offered_for_speed_and_the_workspace_limit_binds(gpu, cache_dir):
    large = lt.plan_matmul(lt.Spec((2048, 1024), "bf16"), lt.Spec((4097, 1024), "bf16").T)
    small = lt.plan_matmul(lt.Spec((3, 5), "bf16"), lt.Spec((5, 7), "bf16"))
    assert (large.choice["pad"], small.choice["pad"]) == (True, False)
    assert {choice["pad"] for choice in small.candidates()} == {False, True}
    specs = lt.Spec((128, 14336), "bf16"), lt.Spec((1024, 14336), "bf16").T
    assert lt.plan_matmul(*specs).scratch_bytes > 0
    assert lt.plan_matmul(*specs, workspace_limit=0, tune="measure").scratch_bytes == 0


@pytest.mark.gpu
@pytest.mark.parametrize("n", [240, 1024], ids=["cuBLASLt alone", "with kernels to compile"])
def test_the_winner_of_an_exhaustive_search_is_right(gpu, cache_dir, monkeypatch, n):
    monkeypatch.setattr(tuner, "SEARCH_SECONDS", 0.5)
    a, b = random((16, 2056), "bf16"), random((n, 2056), "bf16").T
    placed = gpu.put(a), gpu.put(b)
    plan = lt.plan_matmul(*placed, tune="exhaustive")
    assert int(plan.describe().split(" timed")[0].split()[-1]) > len(plan.candidates())
    assert plan.choice in plan.candidates()
    Expected(a, b).check(gpu.get(plan.execute(*placed)))
