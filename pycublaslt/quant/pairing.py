"""Joins a gate's weight and an up projection's into one, whose rows are theirs in alternate runs."""

from collections.abc import Iterable

import numpy as np

from ..dtypes import DType
from ..policies import SIZE_LIMIT
from ..runtime.devices import Device
from ..steps.finish import Finish
from ..steps.gate import PAIRED_RUN, in_turns
from ..steps.host import Values
from ..views import View
from . import assembly
from .assembly import PlainWeight
from .packing import Parameters
from .transfers import OWN, Buffer
from .weight import QuantizedWeight, Stack, stacked


def _rows_in_turns(first: Values, second: Values) -> Values:
    return np.ascontiguousarray(in_turns(first.T, second.T).T)


def can_pair(rows: int) -> bool:
    return rows % PAIRED_RUN == 0 and 2 * rows < SIZE_LIMIT


def interleaved(halves: Iterable[PlainWeight], shape: tuple[int, ...], device: Device) -> PlainWeight:
    """Interleaves two halves of this shape, without leaving the device. Each is copied as it arrives."""
    (n, k), parameters = shape, list[Parameters]()
    codes, run = View.dense(OWN, DType.UINT8, (2 * n, k)), PAIRED_RUN * k
    holder, runs = Buffer(device, codes.size, "plain codes"), View.dense(OWN, DType.UINT8, (n // PAIRED_RUN, 2 * run))
    for half in halves:
        target = runs.narrow(1, len(parameters) * run, run)
        if isinstance(half.holder, Buffer) and not device.is_host:
            source = View.dense("half", DType.UINT8, target.shape)._replace(offset=half.codes.offset)
            holder.run(Finish({"source": source, "out": target}).program(device), {"half": half.holder})
        else:
            holder.fetch(target)[...] = half.holder.fetch(half.codes).reshape(target.shape)
        parameters.append(half.parameters)
        del half  # before the next is made
    first, second = parameters
    both = first._replace(scales=_rows_in_turns(first.scales, second.scales))
    if first.zero_points is not None and second.zero_points is not None:
        both = both._replace(zero_points=_rows_in_turns(first.zero_points, second.zero_points))
    return PlainWeight(both, holder, codes)


def paired(gate: QuantizedWeight, up: QuantizedWeight) -> QuantizedWeight | None:
    """Interleaves two weights of one shape, policy and device.

    Returns None if no single weight can hold exactly their values.
    """
    halves = gate._settled(), up._settled()
    if not can_pair(gate.shape[0]) or any(half._view.transposed for half in halves):
        return None
    if halves[0]._shared_traits() != halves[1]._shared_traits():
        return None
    plain_halves = (assembly.unpacked(half._format, half._buffer, half._global_scale) for half in halves)
    parameters, holder, codes = interleaved(plain_halves, gate.shape, halves[0]._buffer.device)
    weight_format = assembly.format_for(gate.policy, codes.shape, parameters)
    buffer = assembly.assemble(weight_format, parameters, holder, codes)
    return QuantizedWeight(weight_format, buffer, parameters.global_scale, halves[0]._kind)


def paired_stacks(gate: Stack, up: Stack) -> Stack | None:
    """Interleaves two stacks weight by weight, like `paired`."""
    if not can_pair(gate._format.n) or gate._view.transposed or up._view.transposed:
        return None
    if any(first._shared_traits() != second._shared_traits() for first, second in zip(gate, up)):
        return None
    return stacked(filter(None, map(paired, gate, up)), len(gate))


def half_of(both: QuantizedWeight, index: int) -> QuantizedWeight:
    """Returns a copy of the gate's weight, for 0, or of the up projection's."""
    codes, parameters = both._on_host()
    rows = np.arange(len(codes)) // PAIRED_RUN % 2 == index
    return both._like(both.policy, codes[rows], parameters.with_records(lambda records: records[rows]))
