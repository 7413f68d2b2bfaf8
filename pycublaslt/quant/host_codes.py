"""A quantized weight on the CPU before it is packed, where parts of it can be taken exactly."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..policies import QuantPolicy
from ..runtime.devices import HOST
from ..steps.host import Values
from . import assembly
from .fields import ONE_A_BYTE, Fields
from .packing import Parameters


class HostCodes(NamedTuple):
    """The codes are in words, as a file may have them."""

    policy: QuantPolicy
    shape: tuple[int, int]
    words: Values
    fields: Fields
    parameters: Parameters

    @classmethod
    def checked(
        cls, policy: QuantPolicy, shape: tuple[int, int], words: Values, fields: Fields, given: Parameters
    ) -> "HostCodes":
        return cls(policy._stored, shape, words, fields, assembly.checked_parameters(policy, shape, HOST, given))

    def _one_a_byte(self) -> Values:
        return self.fields.unpack(self.words, self.shape[self.fields.axis])

    def _taken(self, axis: int, indices: Values) -> tuple[Values, Fields]:
        """Returns the codes at these positions along an axis. They stay in their words if they fill whole ones."""
        each = 8 * self.words.itemsize // self.fields.bits if axis == self.fields.axis else 1
        firsts = indices[::each] // each
        if np.array_equal((firsts[:, None] * each + np.arange(each)).ravel(), indices):
            return _take(self.words, axis, firsts), self.fields
        return _take(self._one_a_byte(), axis, indices), ONE_A_BYTE._replace(unsorted=self.fields.unsorted)

    def rows(self, indices: Values) -> "HostCodes":
        parameters = self.parameters.with_records(lambda records: records[indices])
        return HostCodes(self.policy, (len(indices), self.shape[1]), *self._taken(0, indices), parameters)

    def columns(self, part: range, unit: int) -> tuple["HostCodes", Values | None]:
        """Returns some columns in the order of the groups and, with a column order, the columns that they stand for.

        The part starts at a multiple of `unit`, and the groups shrink until they divide that.
        """
        policy, order = self.policy, self.parameters.column_order
        parameters, positions = self.parameters._replace(column_order=None), np.array(part)
        if old := policy.group_size:
            policy = QuantPolicy(policy.code, new := math.gcd(old, unit), policy.zero_points)
            parameters = parameters.regrouped(old, part[::new])
        columns = None if order is None else order[positions]
        words, fields = self._taken(1, columns if columns is not None and self.fields.unsorted else positions)
        return HostCodes(policy, (self.shape[0], len(part)), words, fields, parameters), columns


def _take(words: Values, axis: int, indices: Values) -> Values:
    """Keeps the memory order, since turning a large matrix is slow."""
    is_turned = words.flags.f_contiguous and not words.flags.c_contiguous
    return words.T.take(indices, 1 - axis).T if is_turned else words.take(indices, axis)


def joined(parts: Sequence[HostCodes], axis: int, order: Values | None = None) -> HostCodes:
    """Joins the results of `rows` or of `columns` again. `order` has what each row or column stands for."""
    first, codes = parts[0], np.concatenate([part._one_a_byte() for part in parts], axis)
    parameters = first.parameters
    if not axis or first.policy.group_size:
        scales, zeros = zip(*(part.parameters[:2] for part in parts))
        zero_points = np.concatenate(zeros, axis) if first.policy.zero_points else None
        parameters = parameters._replace(scales=np.concatenate(scales, axis), zero_points=zero_points)
    if axis:
        parameters = parameters._replace(column_order=order)
    whole = HostCodes(first.policy, (len(codes), codes.shape[1]), codes, ONE_A_BYTE, parameters)
    return whole if axis or order is None else whole.rows(np.argsort(order))
