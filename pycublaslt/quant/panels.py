"""The serial part of calibrated rounding: a panel of columns, each of which makes up for the errors after it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..calls.operands import Array
from ..dtypes import DType
from ..formats import policy_settings
from ..policies import QuantPolicy
from ..runtime.compiler import Specialization
from ..runtime.devices import Device
from ..runtime.kernel_arguments import Arguments, of_type
from ..runtime.launch import Grid, load_on_addresses
from ..views import ceil_div
from .rounding import as_bytes, divisors, nearest_codes, values_of

PANEL = 128
_THREADS = 128


class Rows(NamedTuple):
    """Some rows of a weight while they are rounded, in dense arrays of one library. See round_columns.cu."""

    errors: Array
    misses: Array
    feedback: Array
    order: Array
    scales: Array
    zeros: Array
    codes: Array


ARGUMENTS = Arguments(("aims", *Rows._fields), of_type("i64", "n", "k", "groups", "start", "panels"))


def round_on_host(policy: QuantPolicy, rows: Rows, panel: slice, aims: Array | None) -> None:
    """Writes the panel's codes, and turns its weights into their errors.

    Without `aims`, each weight gets its nearest code, and `panel` may be wider than `PANEL`.
    """
    code, places = policy._code, rows.order[panel]
    groups = places // (policy.group_size or len(rows.order))
    # Here a column is a row, so that it is contiguous.
    scales, zeros, errors = rows.scales.T[groups], rows.zeros.T[groups], rows.errors[:, panel].T.copy()
    codes, misses = np.empty(errors.shape, np.uint8), np.empty_like(errors)

    def settle(columns: int | slice, targets: Array) -> None:
        nearest = nearest_codes(code, np.nan_to_num(targets / divisors(scales[columns])), zeros[columns])
        codes[columns] = as_bytes(code, nearest)
        values = (values_of(code, nearest) - zeros[columns]) * scales[columns]
        misses[columns] = targets - values
        errors[columns] -= values

    if aims is None:
        settle(slice(None), errors)
    else:
        shares = rows.feedback[panel, panel].T.copy()
        for column in reversed(range(len(places))):
            settle(column, aims[:, column] + shares[column, column + 1 :] @ errors[column + 1 :])
    rows.errors[:, panel], rows.misses[:, panel], rows.codes[:, places] = errors.T, misses.T, codes.T


def round_on_gpu(
    policy: QuantPolicy,
    rows: Rows,
    panel: slice,
    aims: Array | None,
    device: Device,
    address: Callable[[Array], int],
    stream: int,
) -> None:
    pointers = dict(zip(Rows._fields, map(address, rows)), aims=0 if aims is None else address(aims))
    (n, k), panels = rows.errors.shape, ceil_div(panel.stop - panel.start, PANEL)
    kernel = Specialization.of("round_columns", ARGUMENTS, **policy_settings(policy, DType.FP32))
    grid = Grid(ceil_div(32 * n * panels, _THREADS), _THREADS, dependent=False)
    constants = {"n": n, "k": k, "groups": policy.groups(k), "start": panel.start, "panels": panels}
    load_on_addresses(kernel, grid, tuple(constants.items()), device)(pointers, stream, 1.0, 0.0)
