"""The RMS norm, as a kernel of its own."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..arguments import check_type
from ..dtypes import DType
from ..errors import ArgumentError
from ..formats import AnyView
from ..runtime.compiler import Specialization
from ..runtime.devices import Device
from ..runtime.kernel_arguments import Arguments, of_type
from ..runtime.launch import Grid, KernelLaunch
from ..runtime.programs import Program
from ..views import View, ceil_div, round_up
from . import host
from .epilogue import Terms
from .host import Values
from .step import (
    RUN,
    arguments_with_matrices,
    base_pointers,
    is_bytewise,
    is_vectorized,
    type_settings,
    values_of_matrices,
)

# As in rms_norm.cu.
ROLES = ("source", "gain", "out", "scales")
_MATRICES = arguments_with_matrices(ROLES)
NORM_CONSTANTS = of_type("double", "norm.eps", "norm.offset")
ARGUMENTS = Arguments(_MATRICES.pointers, NORM_CONSTANTS | _MATRICES.constants)
_RUNS, _MOST_THREADS = 2, 512


def threads_for_row(columns: int) -> int:
    """Returns the size of a block that takes a row, as in block_rows.cuh."""
    return min(_MOST_THREADS, round_up(ceil_div(columns, _RUNS * RUN), 32))


class NormOptions(NamedTuple):
    eps: float
    offset: float

    def constants(self) -> dict[str, float]:
        return dict(zip(NORM_CONSTANTS, self))


def root_mean_square(x: Values, eps: float) -> Values:
    # Scaled by a power of two, or the squares of float64 rows could overflow or vanish.
    _, exponent = np.frexp(np.abs(x).max(axis=-1, keepdims=True, initial=eps**0.5))
    mean_square = (np.ldexp(x, -exponent) ** 2).sum(axis=-1, keepdims=True) / max(1, x.shape[-1])
    return np.ldexp(np.sqrt(mean_square + np.ldexp(eps, -2 * exponent)), exponent)


def normalize(x: Values, terms: Terms) -> Values:
    eps, offset = terms.options["norm"]
    return x / root_mean_square(x, eps) * (offset + terms["gain"])


def check_gain(gain: AnyView, features: int) -> None:
    check_type("gain", gain.dtype)
    if gain.shape != (features,):
        raise ArgumentError(f"gain has shape {gain.shape}; rows of {features} features need ({features},)")


class Norm(NamedTuple):
    """The RMS norm kernel. `views` are "source", "gain" and "out", with at most one batch axis.

    With "scales", each normed row is quantized too: "out" then takes FP8 codes, and may be wider than "source".
    """

    views: Mapping[str, View]
    options: NormOptions
    interleaved: bool = False  # these two as in `Quantize`
    releases: bool = False

    @classmethod
    def of(cls, source: View, gain: View, out: View, options: NormOptions) -> "Norm":
        """Makes the norm from one matrix into another."""
        return cls({"source": source, "gain": gain.broadcast_to(source.shape), "out": out}, options)

    def __str__(self) -> str:
        return f"norm kernel, quantizing to {self.views['out'].dtype}" if "scales" in self.views else "norm kernel"

    def with_rows(self, rows: int) -> "Norm":
        return self._replace(views={role: view.narrow(-2, 0, rows) for role, view in self.views.items()})

    def program(self, device: Device) -> Program:
        source, out = self.views["source"], self.views["out"]
        if not out.size:
            return Program()
        if device.is_host:  # where nothing is quantized
            return host.program(self.views, ("out",), self._compute)
        kernel = Specialization.of(
            "rms_norm",
            ARGUMENTS,
            **type_settings(ROLES[:3], self.views),
            real="double" if source.dtype is DType.FP64 else "float",
            largest_code=int(out.dtype.max) if "scales" in self.views else 0,
            vectorized=all(is_vectorized(self.views[role]) for role in ROLES[:3]),
            bytewise=is_bytewise(self.views.values()),
            interleaved=self.interleaved,
            releases=self.releases,
        )
        constants = self.options.constants() | values_of_matrices(ROLES, self.views)
        grid = Grid(out.size // out.shape[-1], threads_for_row(out.shape[-1]))
        return KernelLaunch(kernel, grid, base_pointers(self.views), constants).program()

    def _compute(self, arrays: dict[str, Values], alpha: float, beta: float) -> dict[str, Values]:
        terms = Terms(arrays, np.float64, norm=self.options)
        return {"out": normalize(terms["source"], terms)}
