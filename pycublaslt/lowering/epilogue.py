"""The steps after a GEMM kernel, which apply the stages that it did not fuse."""

import itertools
from collections.abc import Mapping

from ..dtypes import DType
from ..problem.problem import Problem
from ..problem.table import STAGE_NAMED, columns_per_result
from ..steps.amax import Amax
from ..steps.finish import Finish
from ..steps.gradient import Gradient
from ..steps.step import Step
from ..views import View
from .prologue import Preparation


def finish_steps(problem: Problem, stages: tuple[str, ...], source: View | None, work: Preparation) -> tuple[Step, ...]:
    """Returns the kernels that turn the GEMM's output in `source` into the result.

    None stands for zeros, and `work` provides workspace.
    """
    # Neighbours that share the finish kernel form one group, and each stage with a kernel of its own another.
    groups = [tuple(group) for _, group in itertools.groupby(stages, lambda name: STAGE_NAMED[name].step)]
    if not groups or (source is None and STAGE_NAMED[stages[0]].step):
        groups.insert(0, ())
    if stages and STAGE_NAMED[stages[-1]].step and problem.out.merge_leading(2) is None:
        groups.append(())  # only the finish kernel takes several batch axes

    first, columns = len(work.steps), problem.out_n * columns_per_result(stages)
    for index, group in enumerate(groups):
        columns //= columns_per_result(group)
        if index == len(groups) - 1:
            target = problem.out
        else:
            dtype = DType.FP64 if problem.sum_type is DType.FP64 else DType.FP32
            target = work.scratch.take(dtype, (*problem.batch, problem.m, columns))
        if source and group and STAGE_NAMED[group[0]].step:
            work.apply(group[0], problem, source, target)
        elif problem.saved or "bias_grad" in problem.operands:
            work.steps += _gradient_steps(problem, group, source, target, work.scratch.size)
        else:
            takes_alpha = problem.sum_type is DType.INT32 and index == 0  # the GEMM kernel could not apply it
            activation = problem.activation if "activation" in group else None
            operands = problem.operands_of(group)
            if operands.keys() == {"amax_out"} and not activation and source == target and target.is_dense:
                work.steps.append(Amax({"source": target, **operands}))
            else:
                work.steps.append(_finish(operands, source, target, activation, takes_alpha))
        source = target
    return tuple(work.steps[first:])


def _finish(
    operands: Mapping[str, View], source: View | None, out: View, activation: str | None, takes_alpha: bool
) -> Finish:
    views = {role: view.broadcast_to(out.shape) for role, view in {"out": out, **operands}.items()}
    if source:
        views["source"] = source
    return Finish(views, activation, alpha_power=int(takes_alpha))


def _gradient_steps(
    problem: Problem, stages: tuple[str, ...], source: View | None, out: View, scratch_start: int
) -> list[Step]:
    steps: list[Step] = []
    scales = problem.operands_of(name for name in stages if name == "scale")
    if scales or source is None:
        steps.append(_finish(scales, source, source or out, None, False))
    source = source or out
    views, derive = problem.operands_of(name for name in stages if name != "scale"), "activation" in stages
    if problem.saved and "activated" in views:
        views["saved"] = problem.saved
    if source != out or derive:
        views["out"] = out
    if views:
        views["source"] = source
        steps.append(Gradient(views, problem.activation, derive, problem.adds_to_bias_grad, scratch_start))
    return steps
