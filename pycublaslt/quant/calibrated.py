"""Rounds a weight so that its layer's outputs change least, given the Hessian of its inputs, as GPTQ does.

With H = L Lᵀ, a row's loss is |(w - q) L|². Since L is triangular, the columns can be rounded from the last to the
first, each making up for the errors of those after it, and no inverse is needed. The columns with the largest inputs
are rounded first. Groups keep their places, so the result is an ordinary weight of its policy.
"""

import functools
import math
from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from ..arguments import check_type
from ..calls.operands import Array
from ..dtypes import DType
from ..errors import ArgumentError
from ..policies import QuantPolicy
from ..steps.host import Values
from ..views import ceil_div
from .libraries import Library
from .packing import Parameters
from .panels import PANEL, Rows
from .transfers import Source, to_host

# Damping keeps the rounding from fitting the sample too closely. These shares of each diagonal element, and of their
# mean, are added to the diagonal.
_OWN_DAMPING, _MEAN_DAMPING = 0.1, 0.01
_SLICE = 1 << 24  # elements of the weight that are rounded at a time
_NOISE = 1e-4  # of float32 in a row's damped loss


class Factored(NamedTuple):
    """A Hessian, prepared for rounding. All but `emphasis` are in `order`."""

    order: Array  # the columns, by the size of their inputs
    added: Array  # the damping on its diagonal
    pivots: Array  # the diagonal of its Cholesky factor
    feedback: Array  # that factor, with each column divided by its pivot
    emphasis: Values  # the pivots, in the weight's own order: what an error costs once others have made up for it


def damping(diagonal: Array) -> Array:
    """Returns what is added to a Hessian's diagonal."""
    return _OWN_DAMPING * diagonal + _MEAN_DAMPING * diagonal.mean()


def check_hessian(hessian: Source, weight_shape: tuple[int, ...]) -> None:
    check_type("hessian", hessian.view.dtype)
    if hessian.view.shape != (needed := (*weight_shape[:-2], *2 * weight_shape[-1:])):
        raise ArgumentError(
            f"hessian has shape {hessian.view.shape}, but a weight of {weight_shape} needs {needed}; "
            "pass x.T @ x for the layer's inputs x"
        )


def factored(library: Library, source: Source) -> Factored | None:
    """Returns None for a Hessian of zeros, which says nothing about the inputs."""
    hessian = library.copy_of(source, DType.FP64 if source.view.dtype is DType.FP64 else DType.FP32)
    if not math.isfinite(largest := max(float(hessian.max()), -float(hessian.min()))):
        raise ArgumentError("hessian is not finite; check the layer's inputs, and compute x.T @ x in float32")
    if not largest:
        return None
    for _ in range(2):  # in two steps, since torch multiplies by a reciprocal, which could be infinite or subnormal
        hessian /= math.sqrt(largest)
    hessian = library.as_float32(hessian)
    sizes = to_host("hessian", hessian.diagonal())
    places = np.argsort(sizes, kind="stable").astype(np.int32)
    order, sizes, diagonal = library.put(places), sizes[places], (library.put(np.arange(len(places))),) * 2
    hessian = library.columns(hessian, order)  # each step frees the matrix before it, which may be gigabytes
    hessian = hessian[order]
    hessian = hessian + hessian.T
    hessian /= 2
    hessian[diagonal] = library.put(sizes + damping(sizes))
    if (factor := library.cholesky(hessian)) is None:
        raise ArgumentError("hessian is not positive semidefinite; pass x.T @ x for the layer's inputs x")
    pivots = factor[diagonal]
    factor /= pivots
    return Factored(order, library.put(damping(sizes)), pivots, factor, to_host("hessian", pivots)[np.argsort(places)])


def _unrounded(library: Library, weight: Array, hessian: Factored, policy: QuantPolicy, parameters: Parameters) -> Rows:
    scales, given = parameters.scales.astype(np.float32), parameters.zero_points
    zeros = np.full_like(scales, policy._code.zero or 0) if given is None else given.astype(np.float32)
    errors, misses = library.columns(weight, hessian.order), library.empty(weight.shape, DType.FP32)
    codes = library.empty(weight.shape, DType.UINT8)
    return Rows(errors, misses, hessian.feedback, hessian.order, library.put(scales), library.put(zeros), codes)


def _round_in_turn(library: Library, policy: QuantPolicy, rows: Rows) -> None:
    for start in reversed(range(0, len(rows.order), PANEL)):
        panel, later = slice(start, start + PANEL), slice(start + PANEL, None)
        aims = rows.errors[:, later] @ rows.feedback[later, panel]
        aims += rows.errors[:, panel]
        library.round_panel(policy, rows, panel, aims)


def _improves(hessian: Factored, new: Rows, old: Rows) -> Array:
    """Returns whether each row's loss is lower without the damping too. `misses` are the errors times the feedback."""
    new_loss, old_loss = (
        ((each * hessian.pivots) ** 2).sum(axis=1) for each in (new.misses, old.errors @ old.feedback)
    )
    new_added, old_added = ((each.errors**2 * hessian.added).sum(axis=1) for each in (new, old))
    return (new_loss - new_added < (1 - _NOISE) * old_loss - old_added)[:, None]


def _combined(function: Callable[..., Any], *parameters: Parameters) -> Parameters:
    """Applies a function to the scales, and to any zero points."""
    zeros = None if parameters[0].zero_points is None else function(*(each.zero_points for each in parameters))
    return Parameters(function(*(each.scales for each in parameters)), zeros)


def calibrated(
    library: Library, source: Source, hessian: Factored, policy: QuantPolicy, searched: Parameters, plain: Parameters
) -> tuple[Array, Parameters]:
    """Returns the codes for the `searched` scales, and those scales.

    A row whose loss under the Hessian would not fall keeps its `plain` scales, and its nearest codes.
    """
    n, k = source.view.shape
    codes, is_better = library.empty((n, k), DType.UINT8), np.empty((n, 1), bool)
    step = ceil_div(n, ceil_div(n * k, _SLICE))
    for start in range(0, n, step):
        rows = slice(start, start + step)
        weight = library.copy_of(source, DType.FP32, source.view.narrow(0, start, min(step, n - start)))
        new, old = (
            _unrounded(library, weight, hessian, policy, _combined(itemgetter(rows), each))
            for each in (searched, plain)
        )
        _round_in_turn(library, policy, new)
        library.round_panel(policy, old, slice(0, k), None)
        gains = _improves(hessian, new, old)
        codes[rows], is_better[rows] = library.functions.where(gains, new.codes, old.codes), to_host("weight", gains)
    return codes, _combined(functools.partial(np.where, is_better), searched, plain)
