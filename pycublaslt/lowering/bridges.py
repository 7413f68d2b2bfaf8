"""Derives the copies, padding, casts and finish that bring a problem to a GEMM kernel. Plain data: it needs no GPU."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ..dtypes import DType
from ..formats import AnyView, WeightView, with_one_batch_axis
from ..precision import Precision
from ..problem.declarations import Form
from ..problem.problem import Problem
from ..problem.table import MAY_BE_OUT, ROLES, STAGE_NAMED, columns_per_result
from ..runtime.programs import SCRATCH
from ..steps.norm import Norm
from ..steps.step import Step, runs_down
from ..views import FULL_ALIGNMENT, View, round_up
from .epilogue import finish_steps
from .needs import Needs
from .prologue import Preparation, is_small_and_shared, lines_of, usable


class LoweringOptions(NamedTuple):
    pad: bool  # copy whatever is conjugated or not fully aligned, which the fast kernels refuse
    fused: tuple[str, ...]  # the stages next to the GEMM, which the GEMM kernel takes; small kernels take the rest


class Lowered(NamedTuple):
    """The GEMM kernel's operands each have one batch axis, and lines that `lines_of` can describe."""

    prepare: tuple[Step, ...]
    core: Problem
    finish: tuple[Step, ...]
    scratch_bytes: int


def _can_be_transposed(problem: Problem, bridge: LoweringOptions) -> bool:
    """Whether nothing in it tells rows from columns."""
    if problem.a.dtype.is_complex:  # its finish kernel reads a bias as any other matrix
        return "bias" not in bridge.fused
    return (
        not problem.is_quantized
        and all(ROLES[role].form in (Form.MATRIX, Form.SINGLE) for role in problem.operands)
        and not any(STAGE_NAMED[name].step for name in problem.stages_before + problem.stages)
    )


def _conjugate_needs_copy(factor: AnyView) -> bool:
    """Whether a conjugated operand must be copied.

    cuBLASLt conjugates only one that it also transposes, which is a column-major one.
    """
    return isinstance(factor, View) and factor.conjugated and not ((lines := lines_of(factor.T)) and lines.are_rows)


def _gains_by_transposing(problem: Problem, bridge: LoweringOptions) -> bool:
    """Whether the transposed problem needs fewer copies.

    Reading a conjugate in place counts for more than writing the result in place.
    """
    copies, copies_then = (
        sum(map(_conjugate_needs_copy, factors)) for factors in ((problem.a, problem.b), (problem.a.T, problem.b.T))
    )
    return runs_down(problem.out) if bridge.pad or copies == copies_then else copies_then < copies


def _transposed(problem: Problem) -> Problem:
    """Returns the same problem as out.T = b.T @ a.T."""
    flipped = {role: view.T for role, view in problem.views.items()}
    flipped["a"], flipped["b"] = flipped["b"], flipped["a"]
    gradient = {"a": "b", "b": "a", None: None}[problem.gradient]
    return problem.with_views(flipped, m=problem.n, n=problem.m, out_n=problem.m, gradient=gradient)


def _lies_by_rows(view: AnyView) -> bool:
    if isinstance(view, WeightView):
        return not view.transposed
    return lines.are_rows if (lines := lines_of(view)) else not runs_down(view)


class _Lowering(Preparation):
    """Lowers a problem under one set of options. A method that finds the options inapplicable returns None."""

    def __init__(self, problem: Problem, needs: Needs, bridge: LoweringOptions) -> None:
        super().__init__()
        self.problem, self.needs, self.fused = problem, needs, bridge.fused
        self.rest = tuple(name for name in problem.stages if name not in bridge.fused)
        self.pad = bridge.pad or needs.k_last
        self.pad_result = self.pad and not needs.is_own_kernel

        # Both factors are handled with K last. Each keeps its orientation, and its contiguous axis gets padded.
        self.a, self.b = self._after_early_stages(), problem.b.T
        self.by_rows = [needs.k_last or _lies_by_rows(view) for view in (self.a, self.b)]
        unit = FULL_ALIGNMENT // problem.factor_types[0].itemsize if self.pad else 1
        self.m = round_up(problem.m, needs.row_multiple if self.by_rows[0] else unit)
        self.n = round_up(problem.n, min(unit, 16 if problem.out.dtype.is_fp8 else 8) if self.pad_result else 1)
        self.k = round_up(problem.k, unit if any(self.by_rows) else 1)
        self.columns_per_result = columns_per_result(bridge.fused)
        self.out_n = self.n // self.columns_per_result

    def _after_early_stages(self) -> View:
        a = self.problem.a
        for name in self.problem.stages_before:
            if name not in self.fused:
                source, a = a, self.scratch.take(a.dtype, a.shape)
                self.apply(name, self.problem, source, a)
        return a

    def lowered(self) -> Lowered | None:
        a, b = self._factors()
        problem, fused = self.problem, self.fused
        if fused[-1:] == ("save",):  # the GEMM kernel's result is itself the pre-activation
            assert problem.preactivation
            result, fused = problem.preactivation, fused[:-1]
            if result.dtype not in self.needs.result_types or not self._usable(result, result.dtype):
                return None
        else:
            result = self._result()
        direct, core = result == problem.out, problem.only(fused)
        operands = self._fused_operands(core, result, copies_pay=direct or bool(self.rest))
        if operands is None:
            return None
        views = {role: with_one_batch_axis(view) for role, view in {**operands, "a": a, "b": b, "out": result}.items()}
        for role in ("a", "b", "c", "residual"):
            view = views.get(role)
            if isinstance(view, View) and is_small_and_shared(view, self.needs.least_shared_bytes):
                views[role] = self.expand(view)
        core = core.with_views(
            views,
            m=self.m,
            n=self.n,
            k=self.k,
            out_n=self.out_n,
            precision=problem.precision if problem.precision is Precision.TF32 else Precision.DEFAULT,
            gradient=None,
            workspace_limit=min(problem.workspace_limit, self.needs.largest_workspace),
        )
        if self.needs.is_own_kernel and self.steps and isinstance(self.steps[-1], Norm):
            self.steps[-1] = self.steps[-1]._replace(releases=True)
        prepare = tuple(self.steps)
        if direct and not self.rest:
            return Lowered(prepare, core, (), self.scratch.size)
        product = result._replace(shape=(*problem.batch, problem.m, problem.n // self.columns_per_result))
        return Lowered(prepare, core, finish_steps(problem, self.rest, product, self), self.scratch.size)

    def _usable(self, view: View, dtype: DType) -> bool:
        return not view.conjugated and usable(view, (self.m, self.out_n), dtype, self.pad_result)

    def _factors(self) -> tuple[View, AnyView]:
        (a_type, b_type), b = self.problem.factor_types, self.b
        if isinstance(b, WeightView):
            return self._with_fp8_activations(b) if self.problem.has_fp8_activations else self._with_quantized(b)
        if self.problem.is_microscaled:
            return self._microscaled(b)
        if self.problem.precision is not Precision.FP8:
            return self._factor(self.a, a_type), self._factor(b, b_type, is_b=True).T
        a, a_scale = self.quantize(self.a, (self.m, self.k), a_type)
        b, b_scale = self.quantize(b, (self.n, self.k), b_type)
        self.problem = self.problem.with_views({"a_scale": a_scale, "b_scale": b_scale.T})
        return a, b.T

    def _microscaled(self, b: View) -> tuple[View, View]:
        problem, dtype = self.problem, self.problem.factor_types[0]
        assert problem.a_scale and problem.b_scale
        if "micro" in self.needs.scale_kinds:
            return self.a, b.T
        a = self.widen(self.a, problem.a_scale, problem.k, (self.m, self.k), dtype)
        return a, self.widen(b, problem.b_scale.T, problem.k, (self.n, self.k), dtype).T

    def _with_quantized(self, weight: WeightView) -> tuple[View, AnyView]:
        x_type, weight_type = self.problem.factor_types
        x = self._factor(self.a, x_type)
        if not self.needs.is_own_kernel:
            return x, self.dequantize(weight, (self.n, self.k), weight_type).T
        return self.gather(x, weight) if weight.format.reordered else x, weight.T

    def _with_fp8_activations(self, weight: WeightView) -> tuple[View, AnyView]:
        """Quantizes x to FP8, and returns both operands.

        If the weight is read in place, x takes on the order of its columns.
        """
        x, own_kernel = self.a, self.needs.is_own_kernel
        in_place = own_kernel or weight.format.is_plain_fp8
        if in_place and weight.format.reordered:
            x = self.gather(self._factor(x, self.problem.kept_wide().factor_types[0]), weight)
        x, x_scales = self.quantize(x, (self.m, self.k), DType.FP8_E4M3, interleaved=in_place, releases=own_kernel)
        self.problem = self.problem.with_views({"a_scale": x_scales})
        if own_kernel:
            return x, weight.T
        codes, scales = self.fp8_rows(weight, (self.n, self.k))
        self.problem = self.problem.with_views({"b_scale": scales.T})
        return x, codes.T

    def _factor(self, view: View, dtype: DType, is_b: bool = False) -> View:
        shape = (self.n if is_b else self.m, self.k)
        rows_only = self.needs.k_last and not (is_b and self.needs.turns_weight)
        resolves = view.conjugated and (self.pad or _conjugate_needs_copy(view.T if is_b else view))
        if usable(view, shape, dtype, self.pad, rows_only) and not resolves:
            return view
        return self.copy(view, shape, dtype, self.by_rows[is_b])

    def _result(self) -> View:
        out, types = self.problem.out, self.needs.result_types
        # An unfinished result must not overflow, or saturate, where the finished one would not.
        short_range = out.dtype is DType.FP16 or out.dtype.is_fp8
        dtype = out.dtype if out.dtype in types and not (self.rest and short_range) else types[0]
        # out may be c or residual, so it cannot hold an unfinished result while they are unread.
        if self._usable(out, dtype) and self.problem.operands_of(self.rest).keys().isdisjoint(MAY_BE_OUT):
            return out
        return self.scratch.take(dtype, (*self.problem.batch, self.m, self.out_n))

    def _fused_operands(self, core: Problem, result: View, copies_pay: bool) -> dict[str, View] | None:
        views = self._scales(core) if "scale" in self.fused else {}
        if views is None:
            return None
        if (
            "micro" in self.needs.scale_kinds
            and (a_scale := self.problem.a_scale)
            and (b_scale := self.problem.b_scale)
        ):
            views = {"a_scale": self.tile_scales(a_scale), "b_scale": self.tile_scales(b_scale.T)}
        # What is fused decides where a value is rounded, so for an invariant result it must not depend on a layout.
        may_copy = (self.pad_result and copies_pay) or self.problem.batch_invariant
        for role in ("c", "residual", "saved", "gate", "preactivation", "activated"):
            if (view := core.operands.get(role)) and self._usable(view, result.dtype):
                views[role] = view
            elif view and may_copy and view.dtype is result.dtype and not ROLES[role].written:
                views[role] = self.copy(view, (self.m, self.n), result.dtype)  # no dearer than a finish kernel
            elif view:
                return None
        if core.bias:
            dtype = self.needs.bias_types.get(result.dtype, result.dtype)
            dtype = core.bias.dtype if core.bias.dtype in self.needs.free_bias_types else dtype
            # Rounding it must cost no digit of the result, nor overflow unless the caller asked to narrow to FP16.
            may_overflow = dtype is DType.FP16 and self.problem.precision is not Precision.FP16
            if core.bias.dtype is not dtype and (dtype.eps > self.problem.out.dtype.eps or may_overflow):
                return None
            views["bias"] = self.bias(core.bias, self.n, dtype).broadcast_to(result.shape)
        if core.gain:
            if not self._can_norm_in_core(core.gain):
                return None
            views["gain"] = self.dense(core.gain.narrow(-2, 0, 1), (1, self.k), core.gain.dtype)
        views |= self._gate_biases(core.operands_of(["paired_gate"]))
        if (core.out_scale or core.amax_out) and not result.dtype.is_fp8:
            return None
        if core.out_scale:  # cores multiply by it
            views["out_scale"] = self.ones((1, 1), divisor=core.out_scale)
        as_they_are = ("alpha", "beta", "amax_out", "bias_grad")
        return views | {role: core.operands[role] for role in as_they_are if role in core.operands}

    def _can_norm_in_core(self, gain: View) -> bool:
        """Whether the GEMM kernel can apply the norm, which needs the rows exactly as the caller gave them."""
        problem = self.problem
        unchanged = problem.a.dtype is problem.factor_types[0] and self.k == problem.k
        is_reordered = problem.is_quantized and problem.weight.format.reordered
        return unchanged and not is_reordered and gain.dtype is not DType.FP64

    def _gate_biases(self, biases: Mapping[str, View]) -> dict[str, View]:
        """Returns the gate's two biases in one dtype."""
        types = {bias.dtype for bias in biases.values()}
        dtype = types.pop() if len(types) == 1 and types <= set(self.needs.free_bias_types) else DType.FP32
        return {role: self.dense(bias.narrow(-2, 0, 1), (1, self.out_n), dtype) for role, bias in biases.items()}

    def _scales(self, core: Problem) -> dict[str, View] | None:
        """Returns both scales in one kind, laid out as cuBLASLt reads them: with M or N contiguous, or square blocks by
        N.
        """
        kind = core.scale_kind
        if kind not in self.needs.scale_kinds or (kind != "one" and math.prod(core.batch) > 1):
            return None
        if self.needs.is_own_kernel:
            return {role: view for role, view in core.operands.items() if role == "a_scale"}
        depth = max(core.a_scale.shape[-1] if core.a_scale else 1, core.b_scale.shape[-2] if core.b_scale else 1)
        views = {}
        for role, given, size, length in (
            ("a_scale", core.a_scale.T if core.a_scale else None, core.m, self.m),
            ("b_scale", core.b_scale, core.n, self.n),
        ):
            if kind == "one":
                if given:
                    views[role] = self.dense(given.narrow(-1, 0, 1), (1, 1), DType.FP32)
            elif given is None:
                views[role] = self.ones((depth, length))
            elif given.shape[-1] < size:
                views[role] = self.dense(given.T, (given.shape[-1], round_up(depth, 4)), DType.FP32).T
            else:
                views[role] = self.dense(
                    given.broadcast_to((*given.shape[:-2], depth, given.shape[-1])), (depth, length), DType.FP32
                )
        return {role: view.T if role == "a_scale" else view for role, view in views.items()}


def lower(problem: Problem, needs: Needs | None, bridge: LoweringOptions) -> Lowered | None:
    """Derives the auxiliary kernels around a GEMM kernel. Returns None if the options do not apply to this problem."""
    stages = problem.stages
    if needs is None:
        return Lowered((), problem, (), 0) if bridge == (False, stages) else None
    late = bridge.fused[1:] if bridge.fused[:1] == problem.stages_before[-1:] != () else bridge.fused
    if late != stages[: len(late)] or not set(bridge.fused) <= set(needs.fuses):
        return None
    if problem.scale_kind == "block" and not bridge.fused:
        return None
    problem = problem._replace(precision=needs.precision or problem.precision)
    if not needs.is_own_kernel and _gains_by_transposing(problem, bridge) and _can_be_transposed(problem, bridge):
        problem = _transposed(problem)
    return _Lowering(problem, needs, bridge).lowered()


def slices(problem: Problem, needs: Needs | None) -> Iterator[Problem]:
    """Yields the problem in parts that are within the GEMM kernel's limits."""
    if needs is None:
        yield problem
        return
    if math.prod(problem.batch) > needs.largest_batch:
        axis = next(axis for axis, size in enumerate(problem.batch) if size > 1)
        parts = problem.slices(axis, max(1, needs.largest_batch // math.prod(problem.batch[axis + 1 :])))
    elif problem.m > needs.largest_rows:
        parts = problem.slices("m", needs.largest_rows)
    elif problem.n > needs.largest_columns:
        parts = problem.slices("n", needs.largest_columns)
    else:
        yield problem
        return
    for part in parts:
        yield from slices(part, needs)


def _copies_result(lowered: Lowered | None) -> bool:
    if lowered is None:
        return False
    return any(view.slot == SCRATCH for view in (lowered.core.out, lowered.core.c, lowered.core.residual) if view)


def slices_for(problem: Problem, needs: Needs | None, bridge: LoweringOptions) -> Iterator[Problem]:
    """Yields the problem's slices like `slices`, but narrower ones if these options would need too much workspace."""
    if (
        needs
        and needs.largest_copied_columns
        and any(_copies_result(lower(part, needs, bridge)) for part in slices(problem, needs))
    ):
        needs = needs._replace(largest_columns=needs.largest_copied_columns)
    return slices(problem, needs)


def bridges(problem: Problem, needs: Needs | None) -> Iterator[tuple[LoweringOptions, Lowered]]:
    """Yields every distinct lowering.

    The heuristic's choice comes first: the most fused, and padded if that should pay.
    """
    stages = problem.stages
    counts = list(range(len(stages), -1, -1)) if needs else [len(stages)]
    if needs and "activated" in problem.operands and "gradients" not in needs.fuses:
        # Its kernel reads `saved` anyway, and applies the derivative for less than a GEMM kernel does.
        counts.sort(key=lambda count: "activation" in stages[:count])
    last_early = problem.stages_before[-1:]
    fuses_early = needs and last_early and last_early[0] in needs.fuses
    for early, count in itertools.product([last_early, ()] if fuses_early else [()], counts):
        options = [LoweringOptions(pad, early + stages[:count]) for pad in (False, True)]
        plain, padded = (lower(problem, needs, bridge) for bridge in options)
        ways = [(options[0], plain), (options[1], None if padded == plain else padded)]
        if needs and needs.gains_from_padding and plain and padded and _padding_pays(plain, padded):
            ways.reverse()
        yield from ((bridge, lowered) for bridge, lowered in ways if lowered is not None)


def _padding_pays(plain: Lowered, padded: Lowered) -> bool:
    """Whether padding is quicker.

    On an H100, kernels for aligned operands reach 56% of the tensor cores' peak and the others a sixth of that, and a
    copy reaches 70% of the memory's bandwidth. Other GPUs are taken to be in proportion.
    """
    device = plain.core.device
    peak, bandwidth = device.flops(device.architecture.gemm_rate) / 1e6, 0.7 * device.bandwidth / 1e6

    def microseconds(lowered: Lowered, flops_per_microsecond: float) -> float:
        views = [
            view
            for step in lowered.prepare + lowered.finish
            for role, view in step.views.items()
            if role in ("source", "out")
        ]
        copies = sum(1 + view.size * view.dtype.itemsize / bandwidth for view in views)
        return copies + lowered.core.flops / flops_per_microsecond

    return microseconds(padded, 0.56 * peak) < microseconds(plain, 0.56 * peak / 6)
