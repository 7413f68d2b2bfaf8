"""Uses the stage of mix.py on every route, and prints their names. Takes the device and the stage that follows it."""

import sys

import numpy as np
import pytest

import pycublaslt as lt
from pycublaslt.planning.keys import key_for
from tests.support.backends import Cuda, Host
from tests.support.oracle import random
from tests.support.weights import INT4, one_of_each, random_weight

backend, place = Cuda() if sys.argv[1] == "cuda" else Host(), sys.argv[2]
N, routes = 272, set()


def expected(x, weight, bias, mix, residual):
    x, weight, bias, mix, residual = (each.astype(np.float64) for each in (x, weight, bias, mix, residual))
    if place == "scale":
        return np.maximum(x * mix @ weight.T + bias, 0) + residual
    if place == "activation":
        return np.maximum((x @ weight.T + bias) * mix, 0) + residual
    return (np.maximum(x @ weight.T + bias, 0) * mix).reshape(*residual.shape, 2).sum(axis=-1) + residual


def check(x, weight, values, tune):
    bias, mix = random((N,), "bf16"), random((x.shape[-1] if place == "scale" else N,), seed=1)
    residual = random((*x.shape[:-1], N // 2 if place == "residual" else N), "bf16")
    arrays = backend.put_all({"a": x, "b": weight.T, "bias": bias, "residual": residual, "mix": mix})
    plan = lt.plan_matmul(**arrays, activation="relu", tune=tune)
    assert "mix" in plan.describe() and "rejected" not in plan.describe()
    assert "mix" in key_for(plan._problem)["operands"]
    # Each of a few roundings to BF16 costs at most 2^-9 of the terms' sizes.
    bound = 2**-6 * expected(*map(abs, (x, values, bias, mix, residual)))
    for choice in [plan.choice, *one_of_each(plan.candidates())]:
        result = backend.get(lt.matmul(**arrays, activation="relu", tune=choice))
        wrong = ~(abs(result - expected(x, values, bias, mix, residual)) <= bound)
        assert not wrong.any(), (choice, wrong.sum(), np.argwhere(wrong)[[0, -1]], result[wrong][:4])
        routes.add(choice["route"])
    with pytest.raises(lt.ArgumentError, match="^mix has shape"):
        lt.matmul(**arrays | {"mix": backend.put(random((3,)))})
    with pytest.raises(lt.ArgumentTypeError, match="^mix is int8"):
        lt.matmul(**arrays | {"mix": backend.put(mix.astype(np.int8))})


dense = random((N, 64), "bf16", scale=0.1)
check(random((2, 9, 64), "bf16")[:, :8], backend.put(dense), dense, "measure")
check(random((5, 0), "bf16"), backend.put(dense[:, :0]), dense[:, :0], "heuristic")
check(random((20, 64), "bf16"), *random_weight(backend, INT4, N, 64), "heuristic")
print(*sorted(routes), sep="\n")
