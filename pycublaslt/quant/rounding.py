"""Chooses each group's scale, and rounds to its codes, on the CPU. quantize_weight.cu does the same, bit for bit."""

from typing import NamedTuple

import numpy as np

from ..dtypes import DType
from ..policies import Code, QuantPolicy
from ..steps.host import Values

# An error is counted in whole parts of the plain scale, so that its sum does not depend on the order.
_PARTS, _MOST_PARTS = np.float32(256), np.float32(8192)
_FEWEST_ROWS, _WIDEST_EMPHASIS = 32, 8
HOST_SLICE = 1 << 17  # elements at a time, so that the temporaries stay in the cache


class Search(NamedTuple):
    """Trial i fits a group's range to `first_steps + i * more_steps` steps. More than the codes have will clip.

    A calibrated search sums squared errors, and may turn a lookup table's scale negative.
    """

    trials: int
    first_steps: float
    more_steps: float
    is_calibrated: bool = False


NO_SEARCH = Search(0, 0, 0)


def search_for(policy: QuantPolicy, is_calibrated: bool = False) -> Search:
    """A calibrated search tries to clip more, since other columns make up for that."""
    if policy._code.bits > 4:
        return NO_SEARCH
    if policy._code.table:
        return Search(16, 0.9, 0.025, True) if is_calibrated else Search(16, 57 / 64, 1 / 64)
    if policy._code.float_type:
        return Search(16, 3.5, 0.25, is_calibrated)
    if policy.zero_points:
        return Search(16, 14.25, 0.25, is_calibrated)
    return Search(16, 7.2, 0.2, True) if is_calibrated else Search(16, 7.125, 0.125)


def emphasis_of(squares: Values, rows: int) -> Values:
    """Returns the weight that each column's errors get in the search for scales.

    `squares` [matrices, K] has each column's sum of squares over a sample of so many rows. A trained layer has small
    weights where its inputs are large, so an error counts in proportion to its column.
    """
    sizes = np.sqrt(squares / rows)
    typical = np.median(sizes, axis=1, keepdims=True)
    emphasis = _PARTS / np.clip(sizes / typical, 1 / _WIDEST_EMPHASIS, _WIDEST_EMPHASIS)
    return np.where((rows >= _FEWEST_ROWS) & (typical > 0) & (typical < np.inf), emphasis, _PARTS).astype(np.float32)


def _rounded_scales(exact: Values, scale_type: DType) -> Values:
    """Rounds scales to nearest, or upwards where a subnormal scale would be so coarse that it clipped the group."""
    scales = exact.astype(scale_type.numpy)
    clips = scales.astype(np.float32) < exact * np.float32(1 - 2**-7)
    return (scales.view(f"u{scales.itemsize}") + clips).view(scales.dtype).astype(np.float32)


def nearest_codes(code: Code, steps: Values, zeros: Values) -> Values:
    """Returns the codes: floats of the code's own dtype, or whole numbers."""
    if code.table:
        values = np.array(sorted(code.table), np.float32)
        return np.array(code.ascending, np.uint8)[np.searchsorted((values[:-1] + values[1:]) / 2, steps)]
    if code.float_type:
        return np.clip(steps, -code.largest, code.largest).astype(code.float_type)
    return np.clip(np.rint(steps) + zeros, 0, np.float32((1 << code.bits) - 1))


def as_bytes(code: Code, nearest: Values) -> Values:
    return nearest.view(np.uint8) if code.float_type else nearest.astype(np.uint8)


def values_of(code: Code, nearest: Values) -> Values:
    return np.array(code.table, np.float32)[nearest] if code.table else nearest.astype(np.float32, copy=False)


class _Groups:
    """The values of some rows as [rows, groups, columns], and the choice of each group's scale."""

    def __init__(self, values: Values, policy: QuantPolicy, scale_type: DType) -> None:
        self.values, self.policy, self.scale_type = values, policy, scale_type
        self.top = np.float32((1 << policy._code.bits) - 1)
        self.above, self.below = (np.abs(each(values, axis=2, keepdims=True, initial=0)) for each in (np.max, np.min))
        self.fixed_zeros = np.full_like(self.below, policy._code.zero or 0)

    def _scales(self, steps: np.float32) -> Values:
        above, below = self.above, self.below
        exact = above / steps + below / steps if self.policy.zero_points else np.maximum(above, below) / steps
        return _rounded_scales(exact, self.scale_type)

    def plain(self) -> tuple[Values, Values]:
        """Scales and zero points that clip nothing."""
        if not self.policy.zero_points:
            return self._scales(np.float32(self.policy._code.largest)), self.fixed_zeros
        scales = self._scales(self.top)
        return scales, np.minimum(np.rint(self.below / divisors(scales)), self.top)

    def trial(self, search: Search, index: int) -> tuple[Values, Values]:
        scales, code = self._scales(np.float32(search.first_steps + index * search.more_steps)), self.policy._code
        if self.policy.zero_points:  # which put the middle of the range at that of the codes
            return scales, np.clip(np.rint((self.below / scales - self.above / scales + self.top) / 2), 0, self.top)
        # Integers reach one step further below zero, so the scale's sign turns the group's extreme that way.
        is_turned = (self.above > self.below) & (code.zero is not None)
        if code.table and search.is_calibrated:  # NF4 has one value more above zero
            is_turned = self.below > self.above
        return np.where(is_turned, -scales, scales), self.fixed_zeros

    def cost(self, scales: Values, zeros: Values, plain_scales: Values, emphasis: Values, search: Search) -> Values:
        """Returns the sum of the errors' cubes or, in a calibrated search, of their squares.

        Squares favour clipping the large values, which harms a model unless other columns make up for it.
        """
        steps, code = self.values / scales, self.policy._code
        errors = np.abs(steps - (values_of(code, nearest_codes(code, steps, zeros)) - zeros))
        errors = errors * (np.abs(scales) / plain_scales) * emphasis
        if search.is_calibrated:
            return (errors * errors).sum(axis=2, keepdims=True)
        parts = np.rint(np.minimum(errors, _MOST_PARTS)).astype(np.int64)
        return (parts * parts * parts).sum(axis=2, keepdims=True)

    def searched(self, search: Search, emphasis: Values) -> tuple[Values, Values]:
        scales, zeros = plain_scales, _ = self.plain()
        if not search.trials:
            return scales, zeros
        least = self.cost(scales, zeros, plain_scales, emphasis, search)
        for index in range(search.trials):
            tried, tried_zeros = self.trial(search, index)
            cost = self.cost(tried, tried_zeros, plain_scales, emphasis, search)
            wins = (cost < least) & (tried != 0) & (plain_scales != 0) & np.isfinite(tried) & np.isfinite(plain_scales)
            scales, zeros, least = (
                np.where(wins, *each) for each in ((tried, scales), (tried_zeros, zeros), (cost, least))
            )
        return scales, zeros


def divisors(scales: Values) -> Values:
    return np.where(scales == 0, np.float32(1), scales)


def _grouped(rows: Values, policy: QuantPolicy) -> Values:
    """Returns the values in groups, padded with zeros."""
    n, k = rows.shape
    values = np.zeros((n, policy.groups(k), min(policy.group_size or k, k)), np.float32)
    values.reshape(n, -1)[:, :k] = rows
    return values


def quantize_rows(
    rows: Values, policy: QuantPolicy, scale_type: DType, search: Search, emphasis: Values
) -> tuple[Values, Values, Values]:
    """Returns the codes, scales and zero points of these rows."""
    code, (n, k), values = policy._code, rows.shape, _grouped(rows, policy)
    scales, zeros = _Groups(values, policy, scale_type).searched(search, _grouped(emphasis[None], policy))
    codes = nearest_codes(code, values / divisors(scales), zeros)
    return (
        as_bytes(code, codes).reshape(n, -1)[:, :k],
        scales[..., 0].astype(scale_type.numpy),
        zeros[..., 0].astype(np.uint8),
    )
