"""A gate's gradients, and its result again, quantized as they are formed."""

from collections.abc import Mapping
from typing import NamedTuple

from .. import dtypes
from ..dtypes import DType
from ..runtime.compiler import Specialization
from ..runtime.devices import Device
from ..runtime.launch import Grid, KernelLaunch, zeroing_program
from ..runtime.programs import BumpAllocator, Program
from ..views import View, ceil_div
from . import host
from .activations import ACTIVATIONS
from .gate import Gate
from .host import Values
from .quantize import Codes
from .step import arguments_with_matrices, base_pointers, values_of_matrices

# As in quantize_gate.cu. A part is one of the gate kernel's results, and whether it is transposed.
Part = tuple[str, bool]
PARTS = (("gate_grad", False), ("up_grad", False), ("gate_grad", True), ("up_grad", True), ("out", True))
ROLES = ("gate", "up", "dy", "largest", *(f"{kind} + {i}" for kind in ("codes", "scales") for i in range(len(PARTS))))
ARGUMENTS = arguments_with_matrices(ROLES, "tiles_across")
_THREADS, _TILE = 256, 128


class QuantizeGate(NamedTuple):
    """The kernel that applies a gate's derivative and quantizes the results.

    `inputs` are "gate", "up" and "dy", which are vectorized matrices of one 16-bit dtype.
    """

    inputs: Mapping[str, View]
    parts: Mapping[Part, Codes]
    activation: str | None

    def __str__(self) -> str:
        return f"gate kernel: the gradients of {self.activation or 'a product'}, into FP8"

    @property
    def views(self) -> dict[str, View]:
        views = dict(self.inputs)
        for part, (codes, scales) in self.parts.items():
            views |= {f"codes + {PARTS.index(part)}": codes, f"scales + {PARTS.index(part)}": scales}
        return views

    def program(self, device: Device) -> Program:
        if device.is_host:
            return host.program(self.views, ROLES[4:], self._compute)
        dy, scratch = self.inputs["dy"], BumpAllocator()
        views = self.views | {"largest": scratch.take(DType.INT32, (len(PARTS), max(dy.shape)))}
        down, across = (ceil_div(size, _TILE) for size in dy.shape)
        constants = {"tiles_across": across} | values_of_matrices(ROLES, views)

        def launch(measures: bool) -> Program:
            shared_bytes = 4 * len(PARTS) * _TILE + (0 if measures else 3 * _TILE**2)
            grid = Grid(down * across, _THREADS, shared_bytes=shared_bytes)
            kernel = specialization(dy.dtype, self.activation, measures)
            return KernelLaunch(kernel, grid, base_pointers(views), constants).program(scratch.size)

        return Program.chain([zeroing_program(device, views["largest"]), launch(True), launch(False)])

    def _compute(self, arrays: dict[str, Values], alpha: float, beta: float) -> dict[str, Values]:
        values, results = Gate(self.inputs, self.activation).compute(arrays, alpha, beta), {}
        for name, transposed in self.parts:
            index, rounded = PARTS.index((name, transposed)), values[name].astype(arrays["dy"].dtype)
            codes = arrays[f"codes + {index}"]
            source = host.extended(rounded.T if transposed else rounded, codes.shape)
            quantized = host.quantize(source, dtypes.dtype(codes.dtype), (1, codes.shape[1]))
            results[f"codes + {index}"], results[f"scales + {index}"] = quantized
        return results


def specialization(dtype: DType, activation: str | None, measures: bool) -> Specialization:
    return Specialization.of(
        "quantize_gate",
        ARGUMENTS,
        source_t=dtype.kernel_name,
        codes_t=DType.FP8_E5M2.kernel_name,
        largest_code=int(DType.FP8_E5M2.max),
        activation=ACTIVATIONS.index(activation),
        measures=measures,
        vectorized=True,
        bytewise=False,
    )
