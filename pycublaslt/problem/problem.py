"""What is to be computed: a frozen description with no pointers in it."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ..dtypes import MICRO_BLOCKS, DType
from ..formats import AnyView, WeightView
from ..precision import CONVERTED, Precision, sum_type
from ..runtime.devices import Device
from ..steps.gate import Clamps
from ..steps.norm import NormOptions
from ..views import View
from .table import OPTIONS, ROLES, STAGE_NAMED, STAGES, columns_per_result, stages_asked_by

SCALE_BLOCK = 128


class Operands(dict[str, View]):
    """The stages' operands, by role. It is never changed, so it can be hashed."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


class _Fields(NamedTuple):
    device: Device
    precision: Precision  # resolved
    workspace_limit: int
    m: int
    n: int
    k: int
    out_n: int  # the result's columns, which a stage may make fewer than the GEMM's
    a: View
    b: AnyView
    out: View
    operands: Operands = Operands()
    activation: str | None = None
    fast_accumulation: bool = False
    adds_to_bias_grad: bool = False
    gradient: str | None = None  # "a" or "b", if FP8 must give that factor the wider range of E5M2
    rows_axis: str = "m"  # which size is the caller's row count: "k" in a weight's gradient
    norm: NormOptions | None = None
    gate_activation: str | None = None  # these two may be "identity"
    paired_gate_activation: str | None = None
    batch_invariant: bool = False
    groups: int = 0  # if any, `b` has a matrix for each, a bias has a row for each, and nothing has batch axes
    clamps: Clamps | None = None  # of a grouped GEMM's gate
    final_offsets: bool = False  # groups.py explains it
    listed: tuple[str, ...] = ()  # the roles whose matrices each have an address of their own


class _Operand:
    """Makes `problem.bias` short for `problem.operands.get("bias")`."""

    def __set_name__(self, owner: type, role: str) -> None:
        self._role = role

    def __get__(self, problem: _Fields, owner: type) -> View | None:
        return problem.operands.get(self._role)


@functools.cache
def _stage_names(asked_by: tuple[str, ...], before_product: bool) -> tuple[str, ...]:
    return tuple(stage.name for stage in stages_asked_by(asked_by) if stage.before_product == before_product)


class Problem(_Fields):
    """out = a @ b, with the stages of table.py that its operands and options ask for."""

    __slots__ = ()

    # Those that some core fuses.
    gain = _Operand()
    a_scale = _Operand()
    b_scale = _Operand()
    alpha = _Operand()
    c = _Operand()
    beta = _Operand()
    bias = _Operand()
    preactivation = _Operand()
    saved = _Operand()
    gate = _Operand()
    gate_bias = _Operand()
    up_bias = _Operand()
    residual = _Operand()
    activated = _Operand()
    bias_grad = _Operand()
    out_scale = _Operand()
    amax_out = _Operand()

    @property
    def batch(self) -> tuple[int, ...]:
        return self.a.shape[:-2]

    @property
    def sizes(self) -> dict[str, int]:
        """The problem's sizes, by the letters that name a role's axes."""
        return {"m": self.m, "n": self.n, "k": self.k, "o": self.out_n}

    @property
    def rows(self) -> int:
        return self.k if self.rows_axis == "k" else self.m

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.batch) * self.m * self.n * self.k

    @property
    def views(self) -> dict[str, AnyView]:
        return {"a": self.a, "b": self.b, "out": self.out, **self.operands}

    @property
    def is_quantized(self) -> bool:
        return isinstance(self.b, WeightView)

    @property
    def weight(self) -> WeightView:
        """The operand `b`, where it is known to be quantized."""
        assert isinstance(self.b, WeightView)
        return self.b

    @property
    def sums_along_weights_k(self) -> bool:
        """Whether the GEMM reduces along the quantized weight's K, as a forward pass does.

        A backward pass reduces along its N.
        """
        return self.weight.transposed or self.n == self.k == 1

    @property
    def options(self) -> dict[str, Any]:
        """The stages' options that are set, by field."""
        return {name: value for name in OPTIONS if (value := getattr(self, name))}

    @property
    def stages_before(self) -> tuple[str, ...]:
        """The prologue ops, which apply to `a`."""
        return _stage_names((*self.operands, *self.options), True)

    @property
    def stages(self) -> tuple[str, ...]:
        """The epilogue ops, which apply to the GEMM's result."""
        asked_by = [*self.operands, *self.options]
        if self.is_microscaled:  # those scales are a part of the factors
            asked_by = [name for name in asked_by if name not in ("a_scale", "b_scale")]
        # Quantizing makes scales, and alpha cannot be applied to integer sums.
        if self.precision is Precision.FP8 or (self.a.dtype.is_integer and self.out.dtype.is_float):
            asked_by.append("a_scale")
        return _stage_names(tuple(asked_by), False)

    @property
    def factor_types(self) -> tuple[DType, DType]:
        """The types of a and b when they are multiplied."""
        if self.a.dtype.is_complex:
            return self.a.dtype, self.a.dtype
        converted = DType.FP32 if self.precision is Precision.FP32 else CONVERTED.get(self.precision)
        a = converted or self.a.dtype
        b = converted or (a if self.is_quantized else self.b.dtype)
        return DType.FP8_E5M2 if self.gradient == "a" else a, DType.FP8_E5M2 if self.gradient == "b" else b

    @property
    def has_fp8_activations(self) -> bool:
        """Whether a quantized weight's `a` goes to FP8. `kept_wide` may then stand in for this problem."""
        return self.precision is Precision.FP8 and self.is_quantized

    def kept_wide(self) -> "Problem":
        """Returns the problem with 16-bit activations in place of FP8 ones."""
        precision = Precision.DEFAULT if self.a.dtype.bits == 16 else Precision.BF16
        return self._replace(precision=precision, fast_accumulation=False, gradient=None)

    @property
    def sum_type(self) -> DType:
        return sum_type(self.a.dtype)

    @property
    def is_microscaled(self) -> bool:
        """Whether the factors are in the formats of microscaling.py."""
        return self.a_scale is not None and self.a_scale.dtype in MICRO_BLOCKS

    @property
    def scale_kind(self) -> str | None:
        """The finer of the two scales: "one", "vector", "block" or "micro"."""
        a_scale, b_scale = self.a_scale, self.b_scale
        if self.precision is Precision.FP8:
            return "vector"
        if a_scale is None and b_scale is None:
            return None
        if self.is_microscaled:
            return "micro"
        if (a_scale and a_scale.shape[-1] > 1) or (b_scale and b_scale.shape[-2:] != (1, self.n)):
            return "block"
        return "vector" if any(any(scale.steps) for scale in (a_scale, b_scale) if scale) else "one"

    def with_views(self, views: Mapping[str, Any], **fields: Any) -> "Problem":
        """Returns the problem with these views and other fields in place of its own."""
        operands = Operands(self.operands)
        for role, view in views.items():
            if role in ("a", "b", "out"):
                fields[role] = view
            else:
                operands[role] = view
        return self._replace(operands=operands, **fields)

    def operands_of(self, stages: Iterable[str]) -> dict[str, View]:
        roles = [role.name for name in stages for role in STAGE_NAMED[name].roles]
        return {role: self.operands[role] for role in roles if role in self.operands}

    def only(self, stages: tuple[str, ...]) -> "Problem":
        """Returns the problem with only these stages."""
        unset: dict[str, Any] = {stage.option: None for stage in STAGES if stage.option and stage.name not in stages}
        return self._replace(operands=Operands(self.operands_of(stages)), **unset)

    def part(self, axis: int | str, start: int, length: int) -> "Problem":
        """Returns the part of the problem that has at most `length` positions along a batch axis, "m" or "n"."""
        if isinstance(axis, int):
            return self.with_views({role: view.narrow(axis, start, length) for role, view in self.views.items()})
        length = min(length, self.sizes[axis] - start)
        fields: dict[str, Any] = {axis: length}
        spans = {axis: (start, length)}
        if axis == "n":
            ratio = columns_per_result(self.stages)
            fields["out_n"], spans["o"] = length // ratio, (start // ratio, length // ratio)
        elif start and "bias_grad" in self.operands:
            fields["adds_to_bias_grad"] = True
        views = self.views
        for role in views:
            for position, letter in zip((-2, -1), ROLES[role].axes):
                if letter in spans:
                    views[role] = views[role].narrow(position, *spans[letter])
        return self.with_views(views, **fields)

    def slices(self, axis: int | str, step: int) -> Iterator["Problem"]:
        length = self.batch[axis] if isinstance(axis, int) else self.sizes[axis]
        return (self.part(axis, start, step) for start in range(0, length, step))

    def __str__(self) -> str:
        batch = f"{math.prod(self.batch)} x " if self.batch else ""
        weight = self.weight.format.policy if self.is_quantized else self.b.dtype
        products = " x ".join(map(str, dict.fromkeys(self.factor_types)))
        parts = [
            f"{batch}(M, N, K) = ({self.m}, {self.n}, {self.k})",
            f"{self.a.dtype} @ {weight} -> {self.out.dtype}",
            "products in tf32" if self.precision is Precision.TF32 else f"products in {products}",
            "sums in the tensor cores' own width" if self.fast_accumulation else f"sums in {self.sum_type}",
        ]
        traits = {
            "batch-invariant": self.batch_invariant,
            f"in {self.groups} groups": self.groups,
            "clamped": self.clamps,
            "microscaled": self.is_microscaled,
            "from lists": self.listed,
        }
        parts += [text for text, applies in traits.items() if applies]
        names = {
            "scale": f"{self.scale_kind or 'no'} scale",
            "activation": f"{self.activation} derivative" if self.saved else str(self.activation),
            "gate": f"{self.gate_activation} gate",
            "paired_gate": f"{self.paired_gate_activation} gate",
        }
        return ", ".join(parts + [names.get(stage, stage) for stage in self.stages_before + self.stages])
