"""Checks a candidate's output before the tuner trusts its time."""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...dtypes import DType
from ...formats import WeightView
from ...precision import Precision
from ...problem.declarations import Form
from ...problem.problem import SCALE_BLOCK, Problem
from ...problem.table import ROLES, WRITTEN, columns_per_result, result_run
from ...quant.packing import HostWeight
from ...routes.grouped.reference import evaluate_groups, matrix_of
from ...routes.reference import evaluate
from ...runtime.programs import Program
from ...steps.host import saturated, widened
from .bench import POISON, Bench

_SAMPLES = 48  # rows and columns; two matrices of a batch


def _sample(size: int, count: int) -> NDArray[np.intp]:
    """Returns sample positions: both ends, and positions between them at every offset within a tile."""
    between = np.random.default_rng(0).integers(size, size=count - 2)
    return np.arange(size) if size <= count else np.unique([0, size - 1, *between])


def _tolerance(problem: Problem) -> float:
    """Returns the allowed error of an element, as a fraction of its own magnitude plus a typical one."""
    if problem.out.dtype is DType.INT32:
        return 0
    products = 32 * (problem.sum_type.eps or DType.FP32.eps) * math.sqrt(problem.k + 64)
    if problem.precision is Precision.TF32 or problem.factor_types[0].is_fp8:
        products = 2**-8
    if problem.fast_accumulation:
        products *= 1 + math.sqrt(problem.k) / 8
    if problem.stages_before:  # their results are rounded to a's type, which may fall either way
        products += 2 * problem.a.dtype.eps
    if problem.has_fp8_activations:
        if problem.weight.format.policy.group_size:
            products += DType.FP8_E4M3.eps / 2
    elif problem.is_quantized:
        products += 2 * problem.factor_types[1].eps + 2**-10
    return 2 * problem.out.dtype.eps + products


def _holds_poison(array: NDArray[Any]) -> bool:
    return array.view(f"u{array.itemsize}").max() == int.from_bytes([POISON] * array.itemsize)


class Verifier:
    """Every element must have been written, and a grid of them must match float64."""

    def __init__(self, bench: Bench) -> None:
        self._bench, problem = bench, bench.problem
        run = result_run(problem.stages)
        runs = _sample(problem.out_n // run, _SAMPLES // run)
        results, columns = (
            (runs[:, None] * size + np.arange(size)).ravel() for size in (run, run * columns_per_result(problem.stages))
        )
        self._positions = {"m": _sample(problem.out.shape[-2], _SAMPLES), "n": columns, "o": results}
        self._inputs = {role: self._input(role, bench.array(role)) for role in problem.views if role not in WRITTEN}

    def _input(self, role: str, array: NDArray[Any]) -> NDArray[Any]:
        return self._part(role, array)

    def _exact(self, problem: Problem) -> dict[str, NDArray[Any]]:
        return evaluate(problem, self._inputs, 1.0, self._bench.beta)

    def _part(self, role: str, array: NDArray[Any]) -> NDArray[Any]:
        if isinstance(view := self._bench.problem.views[role], WeightView):
            weight, positions = HostWeight(view.format, array), self._positions["n"]
            return weight.values(positions).T if view.transposed else weight.values()[:, positions]
        indices = [_sample(size, 2) for size in array.shape[:-2]]
        for axis, size in zip(ROLES[role].axes, array.shape[-2:]):
            positions = self._positions.get(axis, np.arange(size))
            indices.append(positions if positions[-1:].sum() < max(size, 1) else positions // SCALE_BLOCK)
        return array[np.ix_(*indices)]

    def fault(self, program: Program, problem: Problem) -> str | None:
        """Checks a program's result, and returns what is wrong with it.

        `problem` is the bench's, with the program's arithmetic.
        """
        exact = self._exact(problem)
        typical = 1 + np.sqrt(np.mean(np.abs(exact["product"]) ** 2))
        if problem.gate_activation or problem.paired_gate_activation:  # one factor's error is multiplied by the other
            typical **= 2
        self._bench.run_on_poison(program)
        for role in (role for role in WRITTEN if role in problem.views and ROLES[role].form is Form.MATRIX):
            array, dtype = self._bench.array(role), problem.views[role].dtype
            if not dtype.is_integer and _holds_poison(array.real):
                return "it left elements unwritten"
            expected = saturated(exact[role], dtype)
            bound = _tolerance(problem) * (np.abs(expected) + typical)
            wrong = ~(np.abs(widened(self._part(role, array)) - expected) <= bound)
            if wrong.any():
                return f"{wrong.sum()} of {wrong.size} checked elements were wrong"
        return None


class GroupedVerifier(Verifier):
    def _input(self, role: str, array: NDArray[Any]) -> NDArray[Any]:
        if role.endswith("bias") or role == "residual":
            return array[:, self._positions["o"]]
        return self._part(role, array) if role == "gate" else array

    def _exact(self, problem: Problem) -> dict[str, NDArray[Any]]:
        columns = self._positions["n"]
        matrix = functools.partial(matrix_of, problem.b, self._inputs, columns=columns)
        with np.errstate(all="ignore"):
            return evaluate_groups(problem, self._inputs, matrix, self._positions["m"], len(columns), 1.0)


def verifier_for(bench: Bench) -> Verifier:
    return (GroupedVerifier if bench.problem.groups else Verifier)(bench)
