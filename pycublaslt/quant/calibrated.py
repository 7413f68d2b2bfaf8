"""Rounds a weight so that its layer's outputs change least, given the Hessian of its inputs, as GPTQ does.

With H = L Lᵀ, a row's loss is |(w - q) L|². Since L is triangular, the columns can be rounded from the last to the
first, each making up for the errors of those after it, and no inverse is needed. The columns with the largest inputs
are rounded first. Groups keep their places, so the result is an ordinary weight of its policy.
"""

from typing import NamedTuple

import numpy as np

from ..arguments import check_type
from ..dtypes import DType
from ..errors import ArgumentError
from ..policies import QuantPolicy
from ..steps.host import Values
from ..views import ceil_div
from .rounding import HOST_SLICE, Groups, Search, as_bytes, divisors, grouped, nearest_codes, values_of
from .transfers import Source

# Damping keeps the rounding from fitting the sample too closely. These shares of each diagonal element, and of their
# mean, are added to the diagonal.
_OWN_DAMPING, _MEAN_DAMPING = 0.1, 0.01
_BLOCK = 32  # columns whose earlier errors arrive in one GEMM


class Rounded(NamedTuple):
    """A weight's codes [N, K], with its scales and zero points [N, groups]."""

    codes: Values
    scales: Values
    zeros: Values

    def values(self, policy: QuantPolicy) -> Values:
        code, groups = policy._code, _group_of_each_column(policy, self.codes.shape[1])
        steps = values_of(code, self.codes.view(code.float_type) if code.float_type else self.codes)
        zeros = self.zeros[:, groups] if policy.zero_points else np.float32(code.zero or 0)
        return (steps - zeros) * self.scales.astype(np.float32)[:, groups]


def _group_of_each_column(policy: QuantPolicy, k: int) -> Values:
    return np.arange(k) // (policy.group_size or k)


def check_hessian(hessian: Source, weight_shape: tuple[int, ...]) -> None:
    check_type("hessian", hessian.view.dtype)
    if hessian.view.shape != (needed := (*weight_shape[:-2], *2 * weight_shape[-1:])):
        raise ArgumentError(
            f"hessian has shape {hessian.view.shape}, but a weight of {weight_shape} needs {needed}; "
            "pass x.T @ x for the layer's inputs x"
        )


def _normalized(hessian: Source) -> Values:
    """Returns the Hessian on the CPU, made symmetric, and with a largest magnitude of 1 unless it is all zeros."""
    with np.errstate(invalid="ignore"):  # a signalling NaN
        values = hessian.fetch().astype(np.float64)
    if not np.isfinite(values).all():
        raise ArgumentError("hessian is not finite; check the layer's inputs, and compute x.T @ x in float32")
    values /= np.abs(values).max() or 1
    return (values + values.T) / 2


def _factored(hessian: Values) -> tuple[Values, Values]:
    """Returns the columns by the size of their inputs, and the damped Hessian's Cholesky factor in that order."""
    order = np.argsort(diagonal := hessian.diagonal(), kind="stable")
    damped = hessian + np.diag(_OWN_DAMPING * diagonal + _MEAN_DAMPING * diagonal.mean())
    try:
        return order, np.linalg.cholesky(damped[np.ix_(order, order)])
    except np.linalg.LinAlgError:
        raise ArgumentError("hessian is not positive semidefinite; pass x.T @ x for the layer's inputs x") from None


class _WeightedGroups(Groups):
    def cost(self, scales: Values, zeros: Values, plain_scales: Values, emphasis: Values) -> Values:
        """Returns the sum of the errors' squares, each times its column's emphasis."""
        errors = self.errors(scales, zeros)
        return (errors * errors * emphasis).sum(axis=2, keepdims=True) * np.square(scales / plain_scales)


def _scales_and_zeros(
    weight: Values, importance: Values, policy: QuantPolicy, scale_type: DType, search: Search
) -> Values:
    emphasis, step = grouped(importance[None] / importance.mean(), policy), ceil_div(HOST_SLICE, len(importance))
    parts = [
        _WeightedGroups(grouped(weight[start : start + step], policy), policy, scale_type).searched(search, emphasis)
        for start in range(0, len(weight), step)
    ]
    return np.concatenate(parts, axis=1)[..., 0]


def _codes(weight: Values, order: Values, factor: Values, scales: Values, zeros: Values, policy: QuantPolicy) -> Values:
    """Rounds the columns in turn. Here they are rows, in `order`, so that each is contiguous."""
    code, groups = policy._code, _group_of_each_column(policy, len(order))[order]
    feedback = np.ascontiguousarray((factor / factor.diagonal()).T, np.float32)
    scales, zeros, codes = scales.T.copy(), zeros.T.copy(), np.empty(weight.T.shape, np.uint8)
    errors = np.ascontiguousarray(weight.T[order])  # a column holds its weights until it is rounded
    for stop in range(len(order), 0, -_BLOCK):
        start = max(stop - _BLOCK, 0)
        aims = errors[start:stop] + feedback[start:stop, stop:] @ errors[stop:]
        for column in reversed(range(start, stop)):
            scale, zero = scales[groups[column]], zeros[groups[column]]
            aim = aims[column - start] + feedback[column, column + 1 : stop] @ errors[column + 1 : stop]
            nearest = nearest_codes(code, np.nan_to_num(aim / divisors(scale)), zero)
            codes[order[column]] = as_bytes(code, nearest)
            errors[column] -= (values_of(code, nearest) - zero) * scale
    return codes.T


def calibrated(
    weight: Values, hessian: Source, uncalibrated: Rounded, policy: QuantPolicy, scale_type: DType, search: Search
) -> Rounded:
    """Rounds a weight on the CPU. A row whose loss under the Hessian would not fall stays `uncalibrated`."""
    if not (statistics := _normalized(hessian)).any():
        return uncalibrated
    order, factor = _factored(statistics)
    importance = np.square(factor.diagonal())[np.argsort(order)]  # an error's cost once others have made up for it
    with np.errstate(all="ignore"):
        weight = weight.astype(np.float32)
        scales, zeros = _scales_and_zeros(weight, importance, policy, scale_type, search)
        codes = _codes(weight, order, factor, scales, zeros, policy)
        fitted = Rounded(codes, scales.astype(scale_type.numpy), zeros.astype(np.uint8))
        errors = (weight.astype(np.float64) - each.values(policy) for each in (fitted, uncalibrated))
        new_loss, old_loss = ((each @ statistics * each).sum(axis=1, keepdims=True) for each in errors)
    return Rounded(*(np.where(new_loss < old_loss, new, old) for new, old in zip(fitted, uncalibrated)))
