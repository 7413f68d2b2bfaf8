"""What is to be computed: a frozen description with no pointers in it."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ..dtypes import DType
from ..precision import CONVERTED, Precision, sum_type
from ..runtime.devices import Device
from ..views import View

ACTIVATIONS = (None, "relu", "gelu", "gelu_erf", "silu")  # numbered in this order in the kernels
SCALE_BLOCK = 128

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
    "preactivation": "mn",  # receives the activation's argument
    "saved": "mn",  # such an argument: the product is multiplied by the activation's slope there
    "activated": "mn",  # receives the activation of `saved`
    "bias_grad": "-n",  # receives the sum of out's rows
}
WRITTEN = ("out", "amax_out", "preactivation", "activated", "bias_grad")

# What happens to the product, in order, and the fields of a problem that ask for it.
STAGES = {
    "scale": ("a_scale", "b_scale"),
    "c": ("c",),
    "bias": ("bias",),
    "save": ("preactivation",),
    "activation": ("activation", "saved"),
    "residual": ("residual",),
    "gradients": ("bias_grad", "activated"),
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
    preactivation: View | None = None
    saved: View | None = None
    activated: View | None = None
    bias_grad: View | None = None
    fast_accumulation: bool = False
    adds_to_bias_grad: bool = False
    gradient: str | None = None  # "a" or "b", if FP8 must give that factor the wider range of E5M2
    rows_axis: str = "m"  # which size is the caller's row count: "k" in a weight's gradient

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
    def rows(self) -> int:
        return self.k if self.rows_axis == "k" else self.m

    @property
    def flops(self) -> int:
        return 2 * self.out.size * self.k

    @property
    def views(self) -> dict[str, View]:
        return {role: view for role in AXES if (view := getattr(self, role)) is not None}

    @property
    def stages(self) -> tuple[str, ...]:
        # Quantizing makes scales, and alpha cannot be applied to integer sums.
        scaled = self.precision is Precision.FP8 or (self.sum_type is DType.INT32 and self.out.dtype.is_float)
        return tuple(
            stage
            for stage, fields in STAGES.items()
            if any(getattr(self, field) for field in fields) or (scaled and stage == "scale")
        )

    @property
    def factor_types(self) -> tuple[DType, DType]:
        """The types of a and b when they are multiplied."""
        converted = DType.FP32 if self.precision is Precision.FP32 else CONVERTED.get(self.precision)
        a = converted or self.a.dtype
        b = converted or (a if self.b.packed else self.b.dtype)
        return DType.FP8_E5M2 if self.gradient == "a" else a, DType.FP8_E5M2 if self.gradient == "b" else b

    @property
    def may_narrow(self) -> bool:
        """Whether this is a quantized weight's product with FP8 activations, which `kept_wide` may stand in for."""
        return self.precision is Precision.FP8 and bool(self.b.packed)

    def kept_wide(self) -> "Problem":
        """With 16-bit activations in place of FP8 ones."""
        precision = Precision.DEFAULT if self.a.dtype.bits == 16 else Precision.BF16
        return self._replace(precision=precision, fast_accumulation=False, gradient=None)

    @property
    def sum_type(self) -> DType:
        return sum_type(self.a.dtype)

    @property
    def scale_kind(self) -> str | None:
        """The finer of the two scales: "one", "vector" or "block"."""
        a_scale, b_scale = self.a_scale, self.b_scale
        if self.precision is Precision.FP8:
            return "vector"
        if (a_scale and a_scale.shape[-1] > 1) or (b_scale and b_scale.shape[-2:] != (1, self.n)):
            return "block"
        if any(any(scale.steps) for scale in (a_scale, b_scale) if scale):
            return "vector"
        return "one" if a_scale or b_scale else None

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
            adds = self.adds_to_bias_grad or (axis == "m" and start > 0 and self.bias_grad is not None)
            yield self.with_views(parts)._replace(adds_to_bias_grad=adds)

    def __str__(self) -> str:
        batch = f"{math.prod(self.batch)} x " if self.batch else ""
        products = (
            "tf32" if self.precision is Precision.TF32 else " x ".join(map(str, dict.fromkeys(self.factor_types)))
        )
        names = {
            "scale": f"{self.scale_kind or 'no'} scale",
            "activation": f"{self.activation}{' slope' * bool(self.saved)}",
        }
        extras = [names.get(stage, stage) for stage in self.stages]
        weight = self.b.packed.policy if self.b.packed else self.b.dtype
        sums = "the tensor cores' own width" if self.fast_accumulation else self.sum_type
        return (
            f"{batch}(M, N, K) = ({self.m}, {self.n}, {self.k}), {self.a.dtype} @ {weight} -> {self.out.dtype}, "
            f"products in {products}, sums in {sums}{''.join(f', {extra}' for extra in extras)}"
        )
