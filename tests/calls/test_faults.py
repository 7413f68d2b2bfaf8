"""Interruptions, forks and a hostile cache folder leave the library usable. stress.py has what needs a whole GPU."""

import inspect
import sys

import numpy as np
import pytest

import pycublaslt as lt
from tests.support.oracle import Expected, random
from tests.support.processes import ROOT, python

PACKAGE = str(ROOT / "pycublaslt")


def interrupted_at(moment, work):
    """Raises KeyboardInterrupt on entering the package's `moment`-th function. Returns how many were entered."""
    entered = 0

    def trace(frame, event, argument):
        nonlocal entered
        if frame.f_code.co_filename.startswith(PACKAGE) and not _in_finalizer(frame):
            entered += 1
            if entered == moment:
                raise KeyboardInterrupt

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(None)
    return entered


def _in_finalizer(frame):
    """Python itself swallows an interruption there, and in a generator that it is closing."""
    if frame.f_code.co_flags & inspect.CO_GENERATOR:
        return True
    while frame and not frame.f_code.co_filename.endswith("weakref.py"):
        frame = frame.f_back
    return bool(frame)


def test_ctrl_c_anywhere_in_tuning(backend, cache_dir):
    a, b = random((24, 264), "bf16"), random((264, 72), "bf16")
    arrays = backend.put_all({"a": a, "b": b})

    def tune():
        lt.clear_memory_cache()
        for path in cache_dir.glob("plans/*"):
            path.unlink()
        return lt.plan_matmul(**arrays, tune="measure")

    tune()
    total, stopped = interrupted_at(0, tune), 0
    for moment in np.linspace(1, total * 0.97, 60, dtype=int):
        try:
            interrupted_at(moment, tune)
        except KeyboardInterrupt:
            stopped += 1
        assert not list(cache_dir.glob("plans/.*"))
        Expected(a, b).check(backend.get(lt.plan_matmul(**arrays).bind(**arrays)()))
    assert stopped >= 55 and tune().source == "measured"


FORKING = """
import gc, multiprocessing, cupy, numpy, pycublaslt as lt
x = cupy.asarray(numpy.ones((4, 128), "f2"))
out, weights = cupy.empty((4, 4), "f2"), [lt.quantize(x, lt.PerChannelFp8())]
plan = lt.plan_matmul(x, b := x.T)
step, layer = plan.bind(x, b, out=out), lt.Linear(weights[0])
attempts = [step, lambda: plan.execute(x, b, out=out), lambda: layer(x, out=out), lambda: lt.matmul(b, x)]
attempts += [lambda: lt.quantize(numpy.ones((4, 8), "f2"), lt.PerChannelFp8()).to("cuda")]
for attempt in attempts:
    attempt()

def child():
    global layer
    for attempt in attempts:
        try:
            attempt()
        except lt.UnavailableError as error:
            print("spawn" in str(error), end=" ")
    layer = weights.clear(), gc.collect()
    print(lt.gpu_available(), lt.matmul(numpy.ones(3), numpy.ones(3)), flush=True)

process = multiprocessing.get_context("fork").Process(target=child)
process.start()
process.join(60)
process.kill()
assert process.exitcode == 0
print(layer(x).get()[0, 0])
"""


@pytest.mark.gpu
def test_a_forked_child_gets_a_clear_error_and_the_parent_goes_on():
    assert python("-c", FORKING) == "True " * 5 + "False 3.0\n128.0\n"


FULL_DISK = """
import pathlib, sys, warnings, numpy, pycublaslt as lt
x = numpy.ones((3, 40), "f2")
x = __import__("cupy").asarray(x) if sys.argv[1] == "cuda" else x
write = pathlib.Path.write_bytes
pathlib.Path.write_bytes = lambda path, content: write(path.symlink_to("/dev/full") or path, content)
with warnings.catch_warnings(record=True) as caught:
    y = lt.matmul(x, x.T, activation="silu", tune="measure")
print(y.tolist()[0][0], sum("cannot write" in str(each.message) for each in caught))
"""


def test_a_full_disk_costs_one_warning_and_leaves_no_file(backend, cache_dir):
    assert python("-c", FULL_DISK, backend.device) == "40.0 1\n"
    assert not list(cache_dir.glob("*/*"))


@pytest.mark.gpu
def test_truncated_and_edited_kernels_never_run(cache_dir):
    code = 'import cupy, pycublaslt as lt; print(lt.cast(cupy.asarray([3.0, 5.0]), "fp16", 2).tolist())'
    assert python("-c", code) == "[1.5, 2.5]\n"
    (path,) = cache_dir.glob("kernels/*")
    intact = path.read_bytes()
    for damaged in (intact[: len(intact) // 2], intact[:-4000] + bytes(2000) + intact[-2000:]):
        path.write_bytes(damaged)
        assert (python("-c", code), path.read_bytes()) == ("[1.5, 2.5]\n", intact)
