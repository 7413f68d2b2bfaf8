"""What is to be computed: a frozen description with no pointers in it."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from .dtypes import DType
from .precision import NARROWED, Precision
from .runtime.devices import Device
from .runtime.views import View

ACTIVATIONS = (None, "relu", "gelu", "gelu_erf", "silu")  # numbered in this order in the kernels

# What each operand's last two axes run along. All have the batch axes before them; "-" is an axis of its own.
AXES = {
    "a": "mk",
    "b": "kn",
    "out": "mn",
    "a_scale": "m-",
    "b_scale": "-n",
    "c": "mn",
    "bias": "mn",
    "residual": "mn",
    "out_scale": "--",
    "amax_out": "--",
}
WRITTEN = ("out", "amax_out")

# What happens to the product, in order, and the fields of a problem that ask for it.
STAGES = {
    "scale": ("a_scale", "b_scale"),
    "c": ("c",),
    "bias": ("bias",),
    "activation": ("activation",),
    "residual": ("residual",),
    "narrow": ("out_scale", "amax_out"),
}


class Problem(NamedTuple):
    """out = (activation(alpha * (a_scale * a) @ (b_scale * b) + beta * c + bias) + residual) / out_scale"""

    device: Device
    precision: Precision  # resolved
    workspace_limit: int
    a: View
    b: View
    out: View
    activation: str | None = None
    a_scale: View | None = None
    b_scale: View | None = None
    c: View | None = None
    bias: View | None = None
    residual: View | None = None
    out_scale: View | None = None
    amax_out: View | None = None

    @property
    def batch(self) -> tuple[int, ...]:
        return self.out.shape[:-2]

    @property
    def m(self) -> int:
        return self.out.shape[-2]

    @property
    def n(self) -> int:
        return self.out.shape[-1]

    @property
    def k(self) -> int:
        return self.a.shape[-1]

    @property
    def flops(self) -> int:
        return 2 * self.out.size * self.k

    @property
    def views(self) -> dict[str, View]:
        return {role: view for role in AXES if (view := getattr(self, role)) is not None}

    @property
    def stages(self) -> tuple[str, ...]:
        return tuple(stage for stage, fields in STAGES.items() if any(getattr(self, field) for field in fields))

    @property
    def factor_types(self) -> tuple[DType, DType]:
        """The types of a and b when they are multiplied."""
        narrowed = NARROWED.get(self.precision)
        return narrowed or self.a.dtype, narrowed or self.b.dtype

    @property
    def sum_type(self) -> DType:
        return DType.FP64 if self.a.dtype is DType.FP64 else DType.FP32

    def with_views(self, views: dict[str, View]) -> "Problem":
        return self._replace(**views)  # type: ignore[arg-type]

    def only(self, stages: tuple[str, ...]) -> "Problem":
        """With the other stages left out."""
        absent = {field: None for stage, fields in STAGES.items() if stage not in stages for field in fields}
        return self._replace(**absent)  # type: ignore[arg-type]

    def slices(self, axis: int | str, step: int) -> Iterator["Problem"]:
        """Parts of at most `step` along a batch axis, "m" or "n"."""
        length = self.batch[axis] if isinstance(axis, int) else getattr(self, axis)
        for start in range(0, length, step):
            parts = {}
            for role, view in self.views.items():
                if isinstance(axis, int):
                    parts[role] = view.narrow(axis, start, step)
                elif axis in AXES[role]:
                    parts[role] = view.narrow(AXES[role].index(axis) - 2, start, step)
            yield self.with_views(parts)

    def __str__(self) -> str:
        batch = f"{math.prod(self.batch)} x " if self.batch else ""
        products = (
            "tf32" if self.precision is Precision.TF32 else " x ".join(map(str, dict.fromkeys(self.factor_types)))
        )
        extras = [self.activation or "" if stage == "activation" else stage for stage in self.stages]
        return (
            f"{batch}(M, N, K) = ({self.m}, {self.n}, {self.k}), {self.a.dtype} @ {self.b.dtype} -> {self.out.dtype}, "
            f"products in {products}, sums in {self.sum_type}{''.join(f', {extra}' for extra in extras)}"
        )
