"""The bridging steps are plain data, so their index arithmetic is checked here in NumPy, with no GPU."""

import numpy as np
import pytest

from pycublaslt.calls.operands import describe, read
from pycublaslt.lowering.bridges import bridges, lower, slices
from pycublaslt.lowering.prologue import lines_of
from pycublaslt.problem.request import Request, make_problem
from pycublaslt.routes import ROUTES
from pycublaslt.runtime.devices import HOST
from pycublaslt.steps.step import program_of
from tests.support import oracle
from tests.support.backends import Host
from tests.support.problems import random_problem


def apply(views, pointers, product, activation, beta):
    arrays = {role: view.at(pointers[view.slot]) for role, view in views.items()}
    terms = {role: arrays[role].astype(np.float64) if role in arrays else 0 for role in ("c", "bias", "residual")}
    arrays["out"][...] = oracle.activate(activation, product + beta * terms["c"] + terms["bias"]) + terms["residual"]


def run_steps(steps, pointers, beta):
    program_of(steps, HOST).load(HOST)(pointers, 0, 1.0, beta)


@pytest.mark.parametrize("seed", range(150))
def test_every_bridge_keeps_the_result(seed):
    keywords, misalignments = random_problem(seed)
    host, expected = Host(), oracle.Expected(**{name: value for name, value in keywords.items() if name != "out"})
    arrays = {name: host.put(keywords[name], shift) for name, shift in misalignments.items()}
    _, pointers, signature = read(arrays, arrays.values())
    request = Request.parse(keywords["activation"], keywords["out_dtype"], keywords.get("precision"), None)
    problem, _ = make_problem({role: item.view for role, item in describe(signature).items()}, HOST, request)
    needs = ROUTES["cublaslt"].needs(problem)
    if seed % 3 == 0:
        needs = needs._replace(largest_batch=2, largest_rows=64, largest_columns=64)
    ways = list(bridges(next(slices(problem, needs)), needs))
    assert ways
    for bridge, _ in ways:
        parts = [lower(part, needs, bridge) for part in slices(problem, needs)]
        if None in parts:
            assert bridge.fused  # the unfused bridge always applies
            continue
        arrays["out"][...] = np.nan
        for prepare, core, finish, scratch_bytes in parts:
            scratch = host.put(np.full(scratch_bytes + 1, 0xFF, np.uint8)[:scratch_bytes])
            pointers["scratch"] = scratch.ctypes.data
            assert core.batch[0] <= needs.largest_batch and core.out.dtype in needs.result_types
            assert lines_of(core.a) and lines_of(core.b) and lines_of(core.out).are_rows
            for view in (core.a, core.b.T, core.out) if bridge.pad else ():
                assert (pointers[view.slot] + view.offset) % 16 == lines_of(view).pitch * view.dtype.itemsize % 16 == 0
            run_steps(prepare, pointers, 0)
            a, b = (view.at(pointers[view.slot]).astype(np.float64) for view in (core.a, core.b))
            apply(core.views, pointers, keywords["alpha"] * a @ b, core.activation, keywords.get("beta", 0))
            run_steps(finish, pointers, keywords.get("beta", 0))
            host.assert_guards_intact(scratch)
        expected.check(arrays["out"])
        host.assert_guards_intact(arrays["out"])
