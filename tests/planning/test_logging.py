"""What the logger "pycublaslt" tells."""

import re

import pytest

import pycublaslt as lt
from pycublaslt.functions import loss_scaler
from pycublaslt.runtime import compiler
from tests.support.oracle import random
from tests.support.processes import python


@pytest.fixture
def told(caplog, cache_dir):
    caplog.set_level("DEBUG", "pycublaslt")

    def by(work):
        caplog.clear()
        work()
        return "\n".join(caplog.messages)

    return by


def test_each_decision_is_told_with_its_source_and_a_warm_call_tells_nothing(backend, told):
    x, weight = backend.put(random((8, 72), "bf16")), backend.put(random((40, 72), "bf16"))
    layer = lt.Linear(weight)
    assert re.search(r"(?s)cache miss for .*\(8, 40, 72\).* on c\w+.*\(heuristic\)", told(lambda: layer(x)))
    assert told(lambda: layer(x)) == ""
    assert told(lambda: lt.Linear(weight, tune="measure")(x)).endswith("(measured)")
    assert re.search(r"(?s)cache hit for .*\(cache\)", told(lambda: layer(x)))
    choice = layer.plan(8).choice
    assert told(lambda: lt.Linear(weight, tune=choice)(x)).endswith("(given)")


def test_a_compilation_is_told_with_its_time(told):
    pytest.importorskip("cuda.bindings.nvrtc", reason="needs the cu12 or cu13 extra")
    kernel = compiler.Specialization.of("loss_scale", loss_scaler.ARGUMENTS, update=1)
    first, second = (told(lambda: compiler.cached_cubin(kernel, "sm_80")) for _ in range(2))
    assert re.match(r"cache miss .*\ncompiled the loss_scale kernel for sm_80 in \d+\.\d\d s", first)
    assert re.fullmatch("cache hit for the loss_scale kernel.*", second)


def test_nothing_is_printed_unless_it_is_asked_for():
    code = "import sys; sys.stderr = sys.stdout; import numpy, pycublaslt as lt; lt.matmul(*numpy.ones((2, 4, 4)))"
    assert python("-c", code) == ""
