"""The largest magnitude in a contiguous array, by one pass that only reads it."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..runtime.compiler import Specialization
from ..runtime.devices import Device
from ..runtime.launch import Grid, KernelLaunch
from ..runtime.programs import Program
from ..views import View, ceil_div
from . import host
from .step import RUN, arguments_with_matrices, base_pointers, is_bytewise, type_settings, values_of_matrices

# As in amax.cu.
ROLES, _THREADS, _RUNS = ("source", "amax_out"), 256, 4
ARGUMENTS = arguments_with_matrices(ROLES)


def _compute(arrays: dict[str, host.Values], *_: float) -> dict[str, host.Values]:
    return {"amax_out": np.maximum(arrays["amax_out"], abs(arrays["source"].astype(np.float32)).max())}


class Amax(NamedTuple):
    """Its "source" is dense, and its "amax_out" only ever grows."""

    views: Mapping[str, View]

    def __str__(self) -> str:
        return "amax kernel"

    def program(self, device: Device) -> Program:
        source, target = (self.views[role] for role in ROLES)
        if not source.size:
            return Program()
        views = {
            "source": source._replace(shape=(1, source.size), strides=(0, source.dtype.itemsize)),
            "amax_out": target._replace(shape=(1, 1), strides=(0, 0)),
        }
        if device.is_host:
            return host.program(views, ["amax_out"], _compute)
        kernel = Specialization.of(
            "amax", ARGUMENTS, **type_settings(["source"], views), bytewise=is_bytewise([source])
        )
        grid = Grid(ceil_div(source.size, _THREADS * _RUNS * RUN), _THREADS)
        return KernelLaunch(kernel, grid, base_pointers(views), values_of_matrices(ROLES, views)).program()
