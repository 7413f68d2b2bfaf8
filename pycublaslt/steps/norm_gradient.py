"""The RMS norm's backward pass."""

from collections.abc import Mapping
from typing import NamedTuple

from ..dtypes import DType
from ..runtime.compiler import Specialization
from ..runtime.devices import Device
from ..runtime.kernel_arguments import Arguments
from ..runtime.launch import Grid, KernelLaunch
from ..runtime.programs import BumpAllocator, Program
from ..views import View, round_up
from . import host
from .gradient import Gradient
from .host import Values
from .norm import NORM_CONSTANTS, NormOptions, root_mean_square, threads_for_row
from .step import (
    RUN,
    arguments_with_matrices,
    base_pointers,
    is_bytewise,
    is_vectorized,
    type_settings,
    values_of_matrices,
)

ROLES = ("source", "gain", "dy", "out", "sums")  # as in norm_gradient.cu
_MATRICES = arguments_with_matrices(ROLES)
ARGUMENTS = Arguments(_MATRICES.pointers, NORM_CONSTANTS | _MATRICES.constants)
_RESIDENT_THREADS = 512  # on an SM, as the kernel's registers allow


class NormGradient(NamedTuple):
    """`views` are the matrices "source", "gain" and "dy", with "out" for the source's gradient, and the single row of
    "gain_grad". Either of the last two may be left out.
    """

    views: Mapping[str, View]
    options: NormOptions
    accumulate: bool = False  # into "gain_grad"

    def __str__(self) -> str:
        return "norm gradient kernel"

    def program(self, device: Device) -> Program:
        if device.is_host:
            return host.program(self.views, ("out", "gain_grad"), self._compute)
        views, scratch = dict(self.views), BumpAllocator()
        (rows, columns), total = views["source"].shape, views.pop("gain_grad", None)
        if not columns:
            return Program()
        real = DType.FP64 if views["source"].dtype is DType.FP64 else DType.FP32
        threads = threads_for_row(columns)
        blocks = min(rows, device.multiprocessors * (_RESIDENT_THREADS // threads))
        summing = Program()
        if total:
            views["sums"] = scratch.take(real, (blocks, round_up(columns, RUN))).narrow(1, 0, columns)
            summed = {"source": views["sums"], "bias_grad": total}
            summing = Gradient(summed, accumulate=self.accumulate, scratch_start=scratch.size).program(device)
        if not rows:
            return summing.needing(1)  # it still takes the address of the empty sums
        kernel = Specialization.of(
            "norm_gradient",
            ARGUMENTS,
            **type_settings(ROLES, views),
            real=real.kernel_name,
            vectorized=all(map(is_vectorized, views.values())),
            bytewise=is_bytewise(views.values()),
        )
        constants = self.options.constants() | values_of_matrices(ROLES, views)
        launch = KernelLaunch(kernel, Grid(blocks, threads), base_pointers(views), constants)
        return Program.chain([launch.program(scratch.size), summing])

    def _compute(self, arrays: dict[str, Values], alpha: float, beta: float) -> dict[str, Values]:
        x, gain, dy = (host.widened(arrays[role]) for role in ROLES[:3])
        root, scaled = root_mean_square(x, self.options.eps), (self.options.offset + gain) * dy
        unit, earlier = x / root, host.widened(arrays["gain_grad"]) if self.accumulate else 0
        mean = (unit * scaled).sum(axis=1, keepdims=True) / max(1, x.shape[1])
        return {"out": (scaled - unit * mean) / root, "gain_grad": earlier + (unit * dy).sum(axis=0)}
