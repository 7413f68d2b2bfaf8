"""Checks a caller's arguments, and turns them into a `Problem`."""

import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .. import dtypes
from ..arguments import check_distinct_elements, check_type, count
from ..dtypes import FP8_TYPES, WIDE_FLOATS, DType, DTypeLike
from ..errors import ArgumentError, ArgumentTypeError, UnsupportedError
from ..formats import AnyView, WeightView
from ..policies import QuantPolicy
from ..precision import AMPConfig, Precision, capability_of, resolve
from ..runtime.devices import Device
from ..steps.activations import ACTIVATIONS
from ..steps.gate import Clamps
from ..steps.norm import NormOptions
from ..views import View
from . import microscaling
from .declarations import Kind
from .groups import grouped_views
from .problem import Operands, Problem
from .shapes import Shapes, with_fewest_batch_axes
from .table import OPTIONS, ROLES, columns_per_result, stages_asked_by

DEFAULT_WORKSPACE_LIMIT = 32 << 20
_GEMM_FLOATS = WIDE_FLOATS + FP8_TYPES
_LONGEST_INTEGER_SUM = (1 << 17) - 1  # 2^17 products of -128 and -128 overflow INT32


class Request(NamedTuple):
    """The options of a GEMM that are not arrays."""

    activation: str | None
    out_dtype: DType | None
    precision: Precision
    workspace_limit: int
    fast_accumulation: bool = False
    # For layers:
    mixed_types: bool = False  # a and b may differ, because the precision converts them
    a_is_gradient: bool = False
    adds_to_bias_grad: bool = False
    rows_axis: str = "m"
    norm: NormOptions | None = None
    gate_activation: str | None = None
    paired_gate_activation: str | None = None
    batch_invariant: bool = False
    clamps: Clamps | None = None
    final_offsets: bool = False

    @classmethod
    def parse(cls, activation: Any, out_dtype: DTypeLike, precision: Any, workspace_limit: Any) -> "Request":
        name = activation.lower() if isinstance(activation, str) else activation
        if not isinstance(name, str | None) or name not in ACTIVATIONS:
            raise ArgumentError(f"activation: got {activation!r}; use one of {ACTIVATIONS}")
        limit = DEFAULT_WORKSPACE_LIMIT if workspace_limit is None else count("workspace_limit", workspace_limit)
        element = None if out_dtype is None else dtypes.dtype(out_dtype, "out_dtype")
        if precision is None:
            return cls(name, element, Precision.DEFAULT, limit)
        amp = precision if isinstance(precision, AMPConfig) else AMPConfig(precision)
        return cls(name, element, amp.precision, limit, amp.fast_accumulation, batch_invariant=amp.batch_invariant)

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> "Request":
        """Reads what `stored.settings_of` wrote."""
        amp = AMPConfig(
            settings["precision"], settings["fast_accumulation"], batch_invariant=settings["batch_invariant"]
        )
        return cls.parse(settings["activation"], None, amp, settings["workspace_limit"])

    @property
    def amp(self) -> AMPConfig:
        return AMPConfig(self.precision, self.fast_accumulation, batch_invariant=self.batch_invariant)


def coefficient(name: str, value: Any, problem: Problem) -> Any:
    """Checks alpha or beta. It is a float, or for a complex product it may be complex."""
    if type(value) is not float:
        if problem.a.dtype.is_complex and isinstance(value, complex | np.complexfloating):
            return complex(coefficient(name, value.real, problem), coefficient(name, value.imag, problem))
        scalar = isinstance(value, numbers.Real) or (isinstance(value, np.generic) and value.dtype == DType.BF16.numpy)
        if not scalar:
            number = "a number" if problem.a.dtype.is_complex else "a real number"
            raise ArgumentTypeError(f"{name}: got {type(value).__name__}; pass {number}, or an array of one element")
        value = math.inf if isinstance(value, int) and abs(value) > DType.FP64.max else float(value)
    real = DType.FP64 if problem.a.dtype.max == DType.FP64.max else DType.FP32
    if not abs(value) <= real.max:
        raise ArgumentError(f"{name}: got {value}; it must be finite in {real}")
    if problem.out.dtype is DType.INT32 and value not in ((1,) if name == "alpha" else (0, 1)):
        raise ArgumentError(f"{name}: got {value}, but an int32 result is exact and unscaled; pass a float out_dtype")
    if name == "beta" and value and problem.c is None:
        raise ArgumentError(f"beta: got {value}, but there is no c for it to scale; pass c, or leave beta out")
    return value


def make_problem(
    views: Mapping[str, AnyView], device: Device, request: Request, listed: tuple[str, ...] = ()
) -> tuple[Problem, View]:
    """Returns the problem, and its result as the caller sees it. The views of the `listed` roles stand for lists."""
    arrays = {role: view for role, view in views.items() if isinstance(view, View)}
    out_dtype, paired = _check_types(views, request), microscaling.paired_roles(views)
    arrays |= {role: microscaling.with_k(arrays[role], role, 2) for role in paired}
    a, b = arrays["a"], arrays.get("b", views["b"])
    options = {name: value for name in OPTIONS if (value := getattr(request, name))}
    if "offsets" in views or "ids" in views:
        if listed:
            raise UnsupportedError(f"{listed[0]}: a grouped GEMM takes no list; stack its arrays")
        return _grouped_problem(views, device, request, out_dtype, options)
    if isinstance(b, WeightView) and b.stack_step:
        raise ArgumentError("b is a stack of quantized weights; index it, or use grouped_matmul")
    shapes = Shapes.of(a, b, columns_per_result(stage.name for stage in stages_asked_by([*views, *options])))
    out = arrays.setdefault("out", View.dense("out", out_dtype, shapes.for_caller("o")))
    if out.shape != shapes.for_caller("o"):
        raise ArgumentError(
            f"out has shape {out.shape}, but a @ b has {shapes.for_caller('o')}; pass an array of that shape"
        )
    check_distinct_elements(out)

    for role in listed:
        if arrays[role].shape[:1] != shapes.batch:
            raise ArgumentError(
                f"{role} is a list of {arrays[role].shape[0]}, but the batch has shape {shapes.batch}; "
                "a list is never broadcast, so give it one matrix for each GEMM"
            )

    matrices = {role: shapes.as_matrices(ROLES[role], view) for role, view in arrays.items()}
    matrices = matrices if listed else with_fewest_batch_axes(matrices)
    matrices |= {role: microscaling.with_k(matrices[role], role, 0.5) for role in paired}
    matrices = {role: view._replace(strides=view.steps) for role, view in matrices.items()}
    (*batch, m, _), n, k = matrices["a"].shape, shapes.sizes["n"], shapes.sizes["k"]
    if microscaling.is_microscaled(views):
        precision = microscaling.widening_precision(request.precision, device)
    else:
        precision = resolve_for(request.precision, a, b, device)
    problem = Problem(
        device,
        precision,
        request.workspace_limit,
        m=m,
        n=n,
        k=k,
        out_n=shapes.sizes["o"],
        a=matrices.pop("a"),
        b=b.broadcast_to((*batch, k, n)) if isinstance(b, WeightView) else matrices.pop("b"),
        out=matrices.pop("out"),
        operands=Operands(matrices),
        fast_accumulation=request.fast_accumulation,
        adds_to_bias_grad=request.adds_to_bias_grad,
        gradient="a" if request.a_is_gradient and precision is Precision.FP8 else None,
        rows_axis=request.rows_axis,
        batch_invariant=request.batch_invariant,
        listed=listed,
        **options,
    )
    _check_arithmetic(problem)
    return problem, out


def _grouped_problem(
    views: Mapping[str, AnyView], device: Device, request: Request, out_dtype: DType, options: dict[str, Any]
) -> tuple[Problem, View]:
    arrays, b = grouped_views(views, out_dtype, "paired_gate_activation" in options), views["b"]
    a, out = arrays.pop("a"), arrays.pop("out")
    precision = grouped_precision(request, a, b, device)
    (groups, k, n), m, out_n = b.shape, arrays.get("sources", a).shape[0], out.shape[1]
    n *= 1 + ("up_b" in arrays)
    fields = {
        name: getattr(request, name) for name in ("clamps", "final_offsets", "fast_accumulation", "batch_invariant")
    }
    problem = Problem(
        device, precision, 0, m, n, k, out_n, a, b, out, Operands(arrays), groups=groups, **fields, **options
    )
    _check_arithmetic(problem)
    return problem, out


def grouped_precision(request: Request, a: View, b: AnyView, device: Device) -> Precision:
    """Raises for any precision that would convert a factor, except FP8 activations for quantized weights.

    A wide one forbids rounding a quantized weight's scaled codes.
    """
    resolved = resolve_for(request.precision, a, b, device)
    if resolved is Precision.FP8 and isinstance(b, WeightView):
        return resolved
    is_exact = resolved is Precision.DEFAULT or (resolved in (Precision.FP32, Precision.TF32) and a.dtype.bits == 16)
    if not is_exact or request.fast_accumulation:
        raise UnsupportedError(
            "precision: grouped GEMMs are formed in their operands' own dtype, or with FP8 activations if the weights "
            "are quantized; cast or quantize the arrays, or leave precision out"
        )
    return resolved if isinstance(b, WeightView) else Precision.DEFAULT


def check_precision_suits(asked: Precision, policy: QuantPolicy) -> None:
    if asked is Precision.FP8 and not policy._code.takes_fp8:
        raise UnsupportedError(
            f'precision: "fp8" would round {policy.code} codes to E4M3; leave it out, or use lt.PerChannelFp8()'
        )


def resolve_for(asked: Precision, a: View, b: AnyView, device: Device) -> Precision:
    if not isinstance(b, WeightView):
        return resolve(asked, a.dtype, b.dtype, capability_of(device))
    check_precision_suits(asked, b.format.policy)
    resolved = resolve(asked, a.dtype, a.dtype, capability_of(device))
    # These two forbid rounding the weight to the activations' 16 bits.
    return asked if asked in (Precision.FP32, Precision.TF32) and a.dtype.bits == 16 else resolved


def _check_factor_types(views: Mapping[str, AnyView], request: Request) -> None:
    a, b = views["a"].dtype, views["b"].dtype
    if isinstance(views["b"], WeightView):
        if a not in WIDE_FLOATS:
            raise ArgumentTypeError(f"a is {a}; a quantized weight takes {' or '.join(map(str, WIDE_FLOATS))}")
        return
    if a is not b and not (a.is_fp8 and b.is_fp8) and not request.mixed_types:
        raise ArgumentTypeError(f"a is {a} but b is {b}; their types must match, so cast one of them")
    for dtype in (a, b):
        if dtype not in (*_GEMM_FLOATS, DType.INT8) and not dtype.is_complex:
            raise ArgumentTypeError(
                f"a and b are {dtype}; they must be of a float or complex type, or int8. FP4 needs the a_scale and "
                "b_scale of quantize_blocks"
            )


def _check_types(views: Mapping[str, AnyView], request: Request) -> DType:
    """Returns the result's type."""
    a, b = views["a"].dtype, views["b"].dtype
    if "beta" in views and "c" not in views:
        raise ArgumentError("beta: got an array, but there is no c for it to scale; pass c, or leave beta out")
    if is_microscaled := microscaling.is_microscaled(views):
        microscaling.check_types(views)
    else:
        _check_factor_types(views, request)
    if a.is_complex or b.is_complex:
        return _check_complex(views, request)
    usual = DType.BF16 if a.is_fp8 or is_microscaled else DType.INT32 if a is DType.INT8 else a
    out_dtype = request.out_dtype or usual
    if "out" in views and (given := views["out"].dtype) is not out_dtype:
        raise ArgumentTypeError(
            f"out is {given}, but the result is {out_dtype}; pass out_dtype={str(given)!r} for that"
        )
    if out_dtype is DType.INT32 and a is DType.INT8:
        inexact = sorted(views.keys() - {"a", "b", "c", "out"})
        if request.activation:
            inexact.append("activation")
        if inexact:
            raise ArgumentError(f"{inexact[0]} cannot apply to an int32 result, which is exact; pass a float out_dtype")
    elif out_dtype not in _GEMM_FLOATS:
        raise ArgumentTypeError(
            f"out_dtype is {out_dtype}; it must be a float dtype from FP8 upwards, or int32 for int8 operands"
        )
    allowed = {Kind.VALUE: WIDE_FLOATS if out_dtype.is_float else (DType.INT32,), Kind.SCALE: (DType.FP32,)}
    checked = ("a", "b", "out", "a_scale", "b_scale") if is_microscaled else ("a", "b", "out")
    for role, view in views.items():
        if role not in checked and ROLES[role].kind in allowed:
            check_type(role, view.dtype, allowed[ROLES[role].kind])
    return out_dtype


def _check_complex(views: Mapping[str, AnyView], request: Request) -> DType:
    dtype = views["a"].dtype if views["a"].dtype.is_complex else views["b"].dtype
    extras = sorted(views.keys() - {"a", "b", "c", "alpha", "beta", "bias", "residual", "out"})
    if names := extras + [option for option in OPTIONS if getattr(request, option)]:
        raise ArgumentError(f"{names[0]} cannot apply to a complex GEMM, which takes only c, bias and residual")
    for name, found in {
        "out_dtype": request.out_dtype or dtype,
        **{role: v.dtype for role, v in views.items()},
    }.items():
        if found is not dtype:
            raise ArgumentTypeError(f"{name} is {found}, but all of a {dtype} product must have that dtype; cast it")
    return dtype


def _check_arithmetic(problem: Problem) -> None:
    in_fp8, blocks = problem.factor_types[0].is_fp8, problem.scale_kind == "block"
    if problem.fast_accumulation and (blocks or not in_fp8):
        raise ArgumentError(
            "precision: fast_accumulation applies only to FP8 GEMMs without block scales; leave it out here"
        )
    if blocks and not in_fp8:
        raise UnsupportedError(
            "a_scale, b_scale: block scales need FP8 GEMMs; leave precision out, and keep one operand in E4M3"
        )
    if problem.precision is Precision.FP8 and (problem.a_scale or problem.b_scale):
        raise ArgumentError('a_scale, b_scale: precision="fp8" makes its own scales; pass FP8 operands to use yours')
    if problem.has_fp8_activations and not problem.sums_along_weights_k and not problem.gradient:
        raise UnsupportedError('precision: "fp8" needs the sum to run along the weight\'s K; pass b.T, or leave it out')
    if problem.sum_type is DType.INT32 and problem.k > _LONGEST_INTEGER_SUM:
        raise UnsupportedError(
            f"a has {problem.k} columns, and int32 sums of more than {_LONGEST_INTEGER_SUM} can overflow; split K"
        )
