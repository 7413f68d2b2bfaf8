"""What the CUDA graphs that read a weight take for granted about its scales."""

import time
import weakref
from collections.abc import Callable, Iterable, Mapping

from ..calls.operands import Array
from ..dtypes import DType
from ..formats import ScaleLimits
from ..problem.problem import Problem
from ..runtime import scratch
from ..runtime.scratch import Capture

Recorder = Callable[[Capture, Mapping[str, Array]], None]

NO_GUARANTEES = ScaleLimits(False, False, False)
_PAUSES = (0, 0.001, 0.01, 0.1)  # seconds: CUDA reports a graph's end from another thread, a little later

# By a quantized weight's buffer, or a dense tensor's storage.
_assumed: weakref.WeakKeyDictionary[object, weakref.WeakKeyDictionary[Capture, set[ScaleLimits]]]
_assumed = weakref.WeakKeyDictionary()


def _assumed_by(problem: Problem) -> ScaleLimits:
    ranges = problem.weight.format.ranges
    in_fp16 = DType.FP16 in (problem.a.dtype, *problem.factor_types)
    return ScaleLimits(ranges.fits_fp16 and in_fp16, ranges.usual, ranges.even_rows and problem.has_fp8_activations)


def recorder(assumptions: list[tuple[str, ScaleLimits]]) -> Recorder:
    """Returns a call's `on_capture`, from the roles of its weights and what it assumes of each."""

    def record(capture: Capture, held: Mapping[str, Array]) -> None:
        for role, ranges in assumptions:
            weight = held[role]
            memory = weight._buffer if hasattr(weight, "_buffer") else weight.untyped_storage()
            _assumed.setdefault(memory, weakref.WeakKeyDictionary()).setdefault(capture, set()).add(ranges)

    return record


def recorder_for(problems: Iterable[Problem], dense_tensors: Iterable[str] = ()) -> Recorder | None:
    assumptions = [(problem.b.slot, _assumed_by(problem)) for problem in problems if problem.is_quantized]
    assumptions += [(role, NO_GUARANTEES) for role in dense_tensors]
    return recorder(assumptions) if assumptions else None


def would_break(memory: object, ranges: ScaleLimits | None) -> bool:
    """Whether a graph exists that would go wrong on new scales with these ranges; None: on the weight's removal."""

    def breaks(assumed: ScaleLimits) -> bool:
        return ranges is None or any(needed and not held for needed, held in zip(assumed, ranges))

    for pause in _PAUSES:
        time.sleep(pause)
        scratch.drop_dead_captures()
        if not any(breaks(each) for assumed in list(_assumed.get(memory, {}).values()) for each in assumed):
            return False
    return True
