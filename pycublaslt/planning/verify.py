"""Checks a candidate's output before the tuner trusts its time."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..precision import Precision
from ..problem import AXES, WRITTEN, Problem
from ..routes.reference import evaluate
from ..runtime.programs import Program
from .bench import POISON, Bench

_SAMPLES = 48  # rows and columns; two matrices of a batch


def _sample(size: int, count: int) -> NDArray[np.intp]:
    """Both ends, and positions between them at every offset within a tile."""
    between = np.random.default_rng(0).integers(size, size=count - 2)
    return np.arange(size) if size <= count else np.unique([0, size - 1, *between])


def _tolerance(problem: Problem) -> float:
    """For an element, as a share of its own size plus a typical one."""
    products = 2**-8 if problem.precision is Precision.TF32 else 32 * problem.sum_type.eps * math.sqrt(problem.k + 64)
    return 2 * problem.out.dtype.eps + products


class Verifier:
    """Every element must have been written, and a grid of them must match float64."""

    def __init__(self, bench: Bench) -> None:
        self._bench, problem = bench, bench.problem
        self._positions = {"m": _sample(problem.m, _SAMPLES), "n": _sample(problem.n, _SAMPLES)}
        inputs = {role: self._part(role, bench.array(role)) for role in problem.views if role not in WRITTEN}
        self._expected = evaluate(problem, inputs, 1.0, bench.beta)["out"]
        typical = 1 + np.sqrt(np.mean(self._expected**2))
        self._bound = _tolerance(problem) * (np.abs(self._expected) + typical)

    def _part(self, role: str, array: NDArray[Any]) -> NDArray[Any]:
        batch = [_sample(size, 2) for size in array.shape[:-2]]
        matrix = [self._positions.get(axis, np.arange(size)) for axis, size in zip(AXES[role], array.shape[-2:])]
        return array[np.ix_(*batch, *matrix)]

    def fault(self, program: Program) -> str | None:
        self._bench.run_on_poison(program)
        out = self._bench.array("out")
        poison = int.from_bytes([POISON] * out.itemsize)
        if self._bench.problem.out.dtype.is_float and out.view(f"u{out.itemsize}").max() == poison:
            return "it left elements unwritten"
        wrong = ~(np.abs(self._part("out", out).astype(np.float64) - self._expected) <= self._bound)
        return f"{wrong.sum()} of {wrong.size} checked elements were wrong" if wrong.any() else None
