"""The NumPy route of grouped GEMMs: float64 throughout, rounded once."""

from collections.abc import Callable, Mapping

import numpy as np

from ...dtypes import DType
from ...formats import AnyView, WeightView, memory_of
from ...precision import Precision
from ...problem.problem import Problem
from ...quant.packing import HostWeight
from ...runtime.programs import Program
from ...steps import host
from ...steps.activations import activate
from ...steps.gate import gating, in_turns, unpaired
from ...steps.host import Values
from ..base import Route, Settings
from ..epilogue import epilogue_activation, is_gated
from ..reference import factor, row_by_row


def matrix_of(view: AnyView, arrays: Mapping[str, Values], group: int, columns: Values) -> Values:
    """Returns some columns of a group's matrix [K, N]. For quantized weights, the array "b" is their buffer."""
    b = arrays["b"]
    if "up_b" in arrays:
        return in_turns(b[group], arrays["up_b"][group])[:, columns]
    if not isinstance(view, WeightView):
        return b[group][:, columns]
    weight = HostWeight(view.format, b[view.starts[group] :])
    return weight.values(columns).T if view.transposed else weight.values()[:, columns]


def _groups_of(arrays: Mapping[str, Values], rows: Values, count: int) -> Values:
    """Returns the group of each row. The value `count` stands for no group."""
    if "ids" in arrays:
        ids = host.integers(arrays["ids"])[rows]
        return np.where((ids >= 0) & (ids < count), ids, count)
    return np.searchsorted(np.maximum.accumulate(host.integers(arrays["offsets"])), rows, side="right")


def evaluate_groups(
    problem: Problem, arrays: Mapping[str, Values], matrix: Callable[[int], Values], rows: Values, n: int, alpha: float
) -> dict[str, Values]:
    """Computes these rows of the result, like `reference.evaluate`. `matrix` gives `n` columns for a group.

    The biases, a residual and a gate have just those columns, and the gate just these rows.
    """
    rows = np.arange(problem.m) if "shares" in arrays else rows
    groups = _groups_of(arrays, rows, problem.groups)
    sources = arrays["sources"][rows, 0] if "sources" in arrays else rows
    product = np.zeros((len(rows), n))
    z, activation = product.copy(), epilogue_activation(problem)
    in_fp8 = problem.has_fp8_activations
    arithmetic = (DType.FP8_E4M3, Precision.FP8) if in_fp8 else (problem.a.dtype, Precision.DEFAULT)
    multiply = row_by_row if problem.batch_invariant else np.matmul
    for group in np.unique(groups[groups < problem.groups]):
        own = groups == group
        a = factor(arrays["a"][sources[own]], None, *arithmetic)
        z[own] = product[own] = alpha * multiply(a, matrix(group).astype(np.float64))
        if "bias" in arrays:
            z[own] += arrays["bias"][group].astype(np.float64)
        elif is_gated(problem):
            absent = np.zeros(z.shape[1] // 2)
            halves = (arrays[role][group] if role in arrays else absent for role in ("gate_bias", "up_bias"))
            z[own] += in_turns(*(half.astype(np.float64) for half in halves))
    if is_gated(problem) or "gate" in arrays:
        gate, up = unpaired(z) if is_gated(problem) else (arrays["gate"].astype(np.float64), z)
        out = np.multiply(*gating(activation, problem.clamps, gate, up))
    else:
        out = activate(activation, z)
    has_group = groups < problem.groups
    if "shares" in arrays:
        out = arrays["shares"][:, has_group].astype(np.float64) @ out[has_group]
        return {"product": product, "out": out + arrays["residual"].astype(np.float64) if "residual" in arrays else out}
    return {"product": product, "preactivation": z, "out": np.where(has_group[:, None], out, 0)}


class GroupedReference(Route):
    name = "grouped reference"
    accepts = "grouped GEMMs of CPU arrays"
    is_grouped = can_be_invariant = True

    def declines(self, problem: Problem) -> str | None:
        return None if problem.device.is_host else "GPU arrays never fall back to the CPU"

    def build(self, core: Problem, settings: Settings, scratch_start: int) -> Program:
        self.refuse_settings(settings)

        def compute(arrays: dict[str, Values], alpha: float, beta: float) -> dict[str, Values]:
            def matrix(group: int) -> Values:
                return matrix_of(core.b, arrays, group, np.arange(core.n))

            return evaluate_groups(core, arrays, matrix, np.arange(core.m), core.n, alpha)

        return host.program({role: memory_of(v) for role, v in core.views.items()}, ("preactivation", "out"), compute)

    def explain(self, settings: Settings) -> str:
        return "NumPy in float64"
