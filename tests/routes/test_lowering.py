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
from tests.support.problems import complex_problem, put_conjugated, random_problem


def values(view, pointers):
    array = view.at(pointers[view.slot])
    wide = array.astype(np.complex128 if view.dtype.is_complex else np.float64)
    return wide.conj() if view.conjugated else wide


def apply(views, pointers, product, activation, beta):
    alpha, beta = (
        values(views[role], pointers) if role in views else number for role, number in (("alpha", 1), ("beta", beta))
    )
    assert not any(views[role].conjugated for role in views.keys() & {"c", "residual"})  # which cuBLASLt cannot read
    terms = {role: values(views[role], pointers) if role in views else 0 for role in ("c", "bias", "residual")}
    result = oracle.activate(activation, alpha * product + beta * terms["c"] + terms["bias"]) + terms["residual"]
    views["out"].at(pointers[views["out"].slot])[...] = result


def run_steps(steps, pointers, beta):
    program_of(steps, HOST).load(HOST)(pointers, 0, 1.0, beta)


@pytest.mark.parametrize("seed", range(200))
def test_every_bridge_keeps_the_result(seed):
    keywords, misalignments = (random_problem if seed < 150 else complex_problem)(seed)
    host, expected = Host(), oracle.Expected(**{name: value for name, value in keywords.items() if name != "out"})
    arrays = {name: host.put(keywords[name], shift) for name, shift in misalignments.items()}
    for index, name in enumerate(sorted(arrays.keys() - {"out"}) if seed >= 150 else ()):
        if seed >> index & 1:
            arrays[name] = put_conjugated(host, keywords[name], misalignments[name])
    _, pointers, signature = read(arrays, arrays.values())
    request = Request.parse(keywords.get("activation"), keywords["out_dtype"], keywords.get("precision"), None)
    problem, _ = make_problem({role: item.view for role, item in describe(signature).items()}, HOST, request)
    if not problem.flops:
        return
    alpha, beta = (1 if name in arrays else keywords.get(name, 0) for name in ("alpha", "beta"))  # as numbers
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
            assert all(lines_of(view.T).are_rows for view in (core.a, core.b) if view.conjugated)
            for view in (core.a, core.b.T, core.out) if bridge.pad else ():
                assert (pointers[view.slot] + view.offset) % 16 == lines_of(view).pitch * view.dtype.itemsize % 16 == 0
            run_steps(prepare, pointers, 0)
            a, b = (values(view, pointers) for view in (core.a, core.b))
            apply(core.views, pointers, alpha * a @ b, core.activation, beta)
            run_steps(finish, pointers, beta)
            host.assert_guards_intact(scratch)
        expected.check(arrays["out"])
        host.assert_guards_intact(arrays["out"])
