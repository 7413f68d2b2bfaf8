"""Joins a gate's weight and an up projection's into one, whose rows are theirs in alternate runs."""

import numpy as np

from ..dtypes import DType
from ..policies import SIZE_LIMIT
from ..steps.finish import Finish
from ..steps.gate import PAIRED_RUN, in_turns
from ..steps.host import Values
from ..views import View
from . import assembly
from .packing import unpack_parameters
from .transfers import OWN, Buffer
from .weight import QuantizedWeight, Stack, stacked


def _rows_in_turns(first: Values, second: Values) -> Values:
    return np.ascontiguousarray(in_turns(first.T, second.T).T)


def paired(gate: QuantizedWeight, up: QuantizedWeight) -> QuantizedWeight | None:
    """Interleaves two weights of one shape, policy and device.

    Returns None if no single weight can hold exactly their values.
    """
    halves, (n, k) = (gate._settled(), up._settled()), gate.shape
    if n % PAIRED_RUN or 2 * n >= SIZE_LIMIT or any(half._view.transposed for half in halves):
        return None
    if halves[0]._shared_traits() != halves[1]._shared_traits():
        return None
    first, second = (unpack_parameters(half._format, half._buffer.read, half._global_scale) for half in halves)
    parameters = first._replace(scales=_rows_in_turns(first.scales, second.scales))
    if first.zero_points is not None and second.zero_points is not None:
        parameters = parameters._replace(zero_points=_rows_in_turns(first.zero_points, second.zero_points))
    codes = View.dense(OWN, DType.UINT8, (2 * n, k))
    holder = Buffer(halves[0]._buffer.device, codes.size, "plain codes")
    for index, half in enumerate(halves):
        _copy_codes(half, holder, index)
    weight_format = assembly.format_for(gate.policy, codes.shape, parameters)
    buffer = assembly.assemble(weight_format, parameters, holder, codes)
    return QuantizedWeight(weight_format, buffer, parameters.global_scale, halves[0]._kind)


def paired_stacks(gate: Stack, up: Stack) -> Stack | None:
    """Interleaves two stacks weight by weight, like `paired`."""
    if gate._format.n % PAIRED_RUN or 2 * gate._format.n >= SIZE_LIMIT or gate._view.transposed or up._view.transposed:
        return None
    if any(first._shared_traits() != second._shared_traits() for first, second in zip(gate, up)):
        return None
    return stacked(filter(None, map(paired, gate, up)), len(gate))


def _copy_codes(half: QuantizedWeight, holder: Buffer, index: int) -> None:
    """Copies one half's codes into every second run of the holder's rows, without leaving the device."""
    (n, k), device = half.shape, holder.device
    runs = View.dense("half", DType.UINT8, (n // PAIRED_RUN, PAIRED_RUN * k))
    target = View.dense(OWN, DType.UINT8, (n // PAIRED_RUN, 2 * PAIRED_RUN * k)).narrow(
        1, index * PAIRED_RUN * k, PAIRED_RUN * k
    )
    if device.is_host:
        holder.fetch(target)[...] = assembly.plain_codes(half._format, half._buffer, 1).reshape(runs.shape)
    else:
        plain = assembly.plain_codes_on_gpu(half._format, half._buffer, 1)
        holder.run(Finish({"source": runs, "out": target}).program(device), {"half": plain})


def half_of(both: QuantizedWeight, index: int) -> QuantizedWeight:
    """Returns a copy of the gate's weight, for 0, or of the up projection's."""
    codes, parameters = both._on_host()
    rows = np.arange(len(codes)) // PAIRED_RUN % 2 == index
    return both._like(both.policy, codes[rows], parameters.with_records(lambda records: records[rows]))
