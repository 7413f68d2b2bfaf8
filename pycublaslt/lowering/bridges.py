"""Derives the copies, padding, casts and finish that bring a problem to a core. Plain data: it needs no GPU."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ..dtypes import DType
from ..policies import is_upright
from ..precision import Precision
from ..problem.problem import Problem
from ..runtime.programs import SCRATCH
from ..steps.finish import Finish
from ..steps.gradient import Gradient
from ..steps.step import Step, runs_down
from ..views import FULL_ALIGNMENT, View, round_up
from .needs import Needs
from .prologue import Preparation, is_small_and_shared, lines_of, usable


class Bridge(NamedTuple):
    pad: bool  # copy whatever is not fully aligned, which the fast kernels refuse
    fused: tuple[str, ...]  # the first stages, which the core takes; the finish steps take the rest


class Lowered(NamedTuple):
    """The core's operands each have one batch axis, and lines that `lines_of` can describe."""

    prepare: tuple[Step, ...]
    core: Problem
    finish: tuple[Step, ...]
    scratch_bytes: int


def finish_steps(problem: Problem, rest: tuple[str, ...], source: View | None, scratch_start: int) -> tuple[Step, ...]:
    """Applies the remaining stages to what the core left in `source`; None stands for zeros."""
    left, out = problem.only(rest), problem.out
    views = {role: view for role, view in left.views.items() if role not in ("a", "b")}
    given = {"source": source} if source else {}
    if not (problem.saved or problem.bias_grad):
        broadcast = {role: view.broadcast_to(out.shape) for role, view in views.items()}
        return (Finish(given | broadcast, left.activation, alpha_power=int(problem.sum_type is DType.INT32)),)

    steps: list[Step] = []
    scales = {role: views.pop(role).broadcast_to(out.shape) for role in ("a_scale", "b_scale") if role in views}
    if scales or source is None:
        source = source or out
        steps.append(Finish(given | scales | {"out": source}))
    derive = "activation" in rest
    if problem.saved and problem.activated:
        views["saved"] = problem.saved
    if source == out and not derive:
        del views["out"]
    if views:
        steps.append(
            Gradient({"source": source, **views}, problem.activation, derive, problem.adds_to_bias_grad, scratch_start)
        )
    return tuple(steps)


def _transposed(problem: Problem) -> Problem:
    """out.T = b.T @ a.T, for a problem in which nothing tells rows from columns."""
    flipped = {role: view.T for role, view in problem.views.items()}
    gradient = {"a": "b", "b": "a", None: None}[problem.gradient]
    return problem.with_views(flipped | {"a": flipped["b"], "b": flipped["a"]})._replace(gradient=gradient)


def _lies_by_rows(view: View) -> bool:
    if view.packed:
        return is_upright(view)
    return lines.are_rows if (lines := lines_of(view)) else not runs_down(view)


class _Lowering(Preparation):
    """One bridge's work. Each method that may find the bridge inapplicable says so by returning None."""

    def __init__(self, problem: Problem, needs: Needs, bridge: Bridge) -> None:
        super().__init__()
        self.problem, self.needs, self.fused = problem, needs, bridge.fused
        self.rest = problem.stages[len(bridge.fused) :]
        self.pad = bridge.pad or needs.k_last
        self.pad_result = self.pad and not needs.reads_packed

        # Both factors are handled with K last. Each keeps its orientation, and its contiguous axis gets padded.
        self.factors = (problem.a, problem.b.T)
        self.by_rows = [needs.k_last or _lies_by_rows(view) for view in self.factors]
        unit = FULL_ALIGNMENT // problem.factor_types[0].itemsize if self.pad else 1
        self.m = round_up(problem.m, needs.row_multiple if self.by_rows[0] else unit)
        self.n = round_up(problem.n, min(unit, 16 if problem.out.dtype.is_fp8 else 8) if self.pad_result else 1)
        self.k = round_up(problem.k, unit if any(self.by_rows) else 1)

    def lowered(self) -> Lowered | None:
        a, b = self._factors()
        problem, fused = self.problem, self.fused
        if fused[-1:] == ("save",):  # the core's result is itself the pre-activation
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
        views = {role: view.flattened(2) for role, view in (operands | {"a": a, "b": b, "out": result}).items()}
        for role in ("a", "b", "c", "residual"):
            if role in views and is_small_and_shared(views[role], self.needs.least_shared_bytes):
                views[role] = self.expand(views[role])
        core = core.with_views(views)
        core = core._replace(
            precision=problem.precision if problem.precision is Precision.TF32 else Precision.DEFAULT,
            gradient=None,
            workspace_limit=min(problem.workspace_limit, self.needs.largest_workspace),
        )
        finish: tuple[Step, ...] = ()
        if self.rest or not direct:
            finish = finish_steps(problem, self.rest, result._replace(shape=problem.out.shape), self.scratch.size)
        return Lowered(tuple(self.steps), core, finish, self.scratch.size)

    def _usable(self, view: View, dtype: DType) -> bool:
        return usable(view, (self.m, self.n), dtype, self.pad_result)

    def _factors(self) -> tuple[View, View]:
        shapes, types = ((self.m, self.k), (self.n, self.k)), self.problem.factor_types
        if self.problem.may_narrow:
            return self._fp8_factors(*shapes)
        if self.problem.precision is Precision.FP8:
            (a, a_scale), (b, b_scale) = map(self.quantize, self.factors, shapes, types)
            self.problem = self.problem._replace(a_scale=a_scale, b_scale=b_scale.T)
        else:
            a, b = map(self._factor, self.factors, shapes, types, self.by_rows)
        return self.gather(a, b) if b.packed and b.packed.reordered else a, b.T

    def _fp8_factors(self, x_shape: tuple[int, int], weight_shape: tuple[int, int]) -> tuple[View, View]:
        """For a quantized weight. Where its codes are read in place, x takes on the order of their columns."""
        (x, weight), own_kernel = self.factors, self.needs.reads_packed
        in_place = own_kernel or weight.packed.is_plain_fp8
        if in_place and weight.packed.reordered:
            x = self.gather(self._factor(x, x_shape, self.problem.kept_wide().factor_types[0], True), weight)
        a, a_scale = self.quantize(x, x_shape, DType.FP8_E4M3, interleaved=in_place, releases=own_kernel)
        b, b_scale = (weight, None) if own_kernel else self.fp8_rows(weight, weight_shape)
        self.problem = self.problem._replace(a_scale=a_scale, b_scale=b_scale and b_scale.T)
        return a, b.T

    def _factor(self, view: View, shape: tuple[int, int], dtype: DType, by_rows: bool) -> View:
        if view.packed:
            return view if self.needs.reads_packed else self.dequantize(view, shape, dtype)
        if usable(view, shape, dtype, self.pad, self.needs.k_last):
            return view
        return self.copy(view, shape, dtype, by_rows)

    def _result(self) -> View:
        out, types = self.problem.out, self.needs.result_types
        # An unfinished result must not overflow, or saturate, where the finished one would not.
        short_range = out.dtype is DType.FP16 or out.dtype.is_fp8
        dtype = out.dtype if out.dtype in types and not (self.rest and short_range) else types[0]
        # out may be c or residual, so it cannot hold an unfinished result while they are unread.
        if self._usable(out, dtype) and not {"c", "residual"} & set(self.rest):
            return out
        return self.scratch.take(dtype, (*self.problem.batch, self.m, self.n))

    def _fused_operands(self, core: Problem, result: View, copies_pay: bool) -> dict[str, View] | None:
        views = self._scales(core) if "scale" in self.fused else {}
        if views is None:
            return None
        for role in ("c", "residual", "saved", "preactivation"):
            if (view := getattr(core, role)) and self._usable(view, result.dtype):
                views[role] = view
            elif view and self.pad_result and copies_pay and view.dtype is result.dtype and role != "preactivation":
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
            views["bias"] = self.dense(core.bias.narrow(-2, 0, 1), (1, self.n), dtype).broadcast_to(result.shape)
        if core.bias_grad or core.activated or ((core.out_scale or core.amax_out) and not result.dtype.is_fp8):
            return None
        if core.out_scale:  # cores multiply by it
            views["out_scale"] = self.ones((1, 1), divisor=core.out_scale)
        return views | ({"amax_out": core.amax_out} if core.amax_out else {})

    def _scales(self, core: Problem) -> dict[str, View] | None:
        """Both of one kind, and laid out as cuBLASLt reads them: with M or N contiguous, or square blocks by N."""
        kind = core.scale_kind
        if kind not in self.needs.scale_kinds or (kind != "one" and math.prod(core.batch) > 1):
            return None
        if self.needs.reads_packed:
            return {role: view for role, view in core.views.items() if role == "a_scale"}
        depth = max(core.a_scale.shape[-1] if core.a_scale else 1, core.b_scale.shape[-2] if core.b_scale else 1)
        views = {}
        for role, given, size, length in (
            ("a_scale", core.a_scale and core.a_scale.T, core.m, self.m),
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


def lower(problem: Problem, needs: Needs | None, bridge: Bridge) -> Lowered | None:
    """None if the bridge does not apply to this problem."""
    stages = problem.stages
    if needs is None:
        return Lowered((), problem, (), 0) if bridge == (False, stages) else None
    if bridge.fused != stages[: len(bridge.fused)] or (problem.scale_kind == "block" and not bridge.fused):
        return None
    problem = problem._replace(precision=needs.precision or problem.precision)
    one_sided = problem.bias or problem.a_scale or problem.b_scale or problem.bias_grad or problem.b.packed
    if runs_down(problem.out) and not one_sided:
        problem = _transposed(problem)
    return _Lowering(problem, needs, bridge).lowered()


def slices(problem: Problem, needs: Needs | None) -> Iterator[Problem]:
    """The problem in parts that are within the core's limits."""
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
    core = lowered and lowered.core
    return any(view and view.slot == SCRATCH for view in (core.out, core.c, core.residual)) if core else False


def slices_for(problem: Problem, needs: Needs | None, bridge: Bridge) -> Iterator[Problem]:
    """As `slices`, but narrower if this bridge would put too much in scratch."""
    if (
        needs
        and needs.largest_copied_columns
        and any(_copies_result(lower(part, needs, bridge)) for part in slices(problem, needs))
    ):
        needs = needs._replace(largest_columns=needs.largest_copied_columns)
    return slices(problem, needs)


def bridges(problem: Problem, needs: Needs | None) -> Iterator[tuple[Bridge, Lowered]]:
    """Every distinct way to the core, the rule's favourite first: the most fused, and padded if that should pay."""
    stages = problem.stages
    counts = list(range(len(stages), -1, -1)) if needs else [len(stages)]
    if needs and problem.activated:  # its kernel reads `saved` anyway, and applies the slope for less than a core does
        counts.sort(key=lambda count: "activation" in stages[:count])
    for count in counts:
        options = [Bridge(pad, stages[:count]) for pad in (False, True)]
        plain, padded = (lower(problem, needs, bridge) for bridge in options)
        ways = [(options[0], plain), (options[1], None if padded == plain else padded)]
        if needs and needs.gains_from_padding and plain and padded and _padding_pays(plain, padded):
            ways.reverse()
        yield from ((bridge, lowered) for bridge, lowered in ways if lowered is not None)


def _padding_pays(plain: Lowered, padded: Lowered) -> bool:
    """By an H100's rates: its kernels for unaligned operands reach 100 TFLOP/s, and the others six times that."""

    def microseconds(lowered: Lowered, flops_per_microsecond: float) -> float:
        views = [
            view
            for step in lowered.prepare + lowered.finish
            for role, view in step.views.items()
            if role in ("source", "out")
        ]
        copies = sum(1 + view.size * view.dtype.itemsize / 2.3e6 for view in views)
        return copies + lowered.core.flops / flops_per_microsecond

    return microseconds(padded, 6e8) < microseconds(plain, 1e8)
