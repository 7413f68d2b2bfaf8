"""A planned product, which runs on any arrays that fit it."""

from collections.abc import Mapping
from typing import Any

from ..calls.bound import BoundCall
from ..calls.call import Call
from ..calls.operands import Array, Operand, Signature, describe, read
from ..errors import ArgumentError, ArgumentTypeError
from ..problem.problem import WRITTEN, Problem
from ..problem.request import Request, coefficient, make_problem
from ..quant import captures
from ..runtime.devices import Device, device_name, using
from ..runtime.programs import SCRATCH, Program
from ..runtime.store import Memo
from ..runtime.streams import StreamLike
from ..views import View
from .candidates import accepting, candidates, lowered_slices, options
from .planner import Tune, decide, decide_like

ROLES = ("a", "b", "out", "bias", "c", "residual", "a_scale", "b_scale", "out_scale", "amax_out", SCRATCH)
_IN_PLACE = (("out", "c"), ("out", "residual"))


def views_of(operands: Mapping[str, Operand]) -> dict[str, View]:
    return {role: operand.view for role, operand in operands.items() if role != SCRATCH}


class Plan:
    """Made by `plan_matmul`. It holds no operands, and may be shared by threads and streams."""

    def __init__(
        self,
        views: Mapping[str, View],
        device: Device,
        request: Request,
        tune: Tune,
        alpha: float | None = None,
        beta: float | None = None,
    ) -> None:
        self._problem, out = make_problem(views, device, request)
        self._views, self._request, self._tune = {**views, "out": out}, request, tune
        self._alpha = 1.0 if alpha is None else coefficient("alpha", alpha, self._problem)
        self._beta = float("c" in views) if beta is None else coefficient("beta", beta, self._problem)
        self._decision = decide(self._problem, tune)
        self._programs: Memo[Problem, Program] = Memo(64)  # for other strides and alignments
        self._calls: Memo[Signature, Call] = Memo(256)

    @property
    def route(self) -> str:
        return self._decision.choice.route

    @property
    def source(self) -> str:
        """Where the choice came from: "heuristic", "measured", "cache" or "given"."""
        return self._decision.source

    @property
    def scratch_bytes(self) -> int:
        """cuBLASLt's workspace and all copies, for arrays laid out as the planned ones."""
        return self._decision.program.scratch_bytes

    @property
    def choice(self) -> dict[str, Any]:
        """What the plan runs, as JSON-able data that `tune=` accepts."""
        return self._decision.choice.to_json()

    def candidates(self) -> list[dict[str, Any]]:
        """All that could run, the default rule's choice first."""
        with using(self._problem.device):
            found = dict.fromkeys([*candidates(self._problem), self._decision.choice])
        return [candidate.to_json() for candidate in found]

    def describe(self) -> str:
        """A report for people: the steps, the scratch, the time, and why others lost."""
        problem, (choice, _, source, entry) = self._problem, self._decision
        first, *later = lowered_slices(problem, choice)
        steps = [*map(str, first.prepare), str(choice), *map(str, first.finish)]
        rows = {
            "problem": [str(choice.arithmetic(problem))],
            "device": [f"{problem.device} ({problem.device.model})"],
            "route": [self.route],
            "steps": steps + [f"repeated over {len(later) + 1} slices"] * bool(later),
            "scratch": [f"{self.scratch_bytes:,} bytes"],
            "source": [source],
            "time": [
                f"{entry.microseconds:.1f} us at {entry.rows} rows, of {entry.timed} timed" if entry else "not timed"
            ],
            "lost": list(entry.losers) if entry else [],
            "rule": [
                f"{each}: {each.reservation or ('a later' if i else 'its first') + ' choice'}"
                for i, each in enumerate(accepting(problem))
            ],
            "declined": [f"{each}: {each.refusal}" for each in options(problem) if each.refusal],
        }
        return "\n".join(
            f"{'' if i else title:9}{line}" for title, lines in rows.items() for i, line in enumerate(lines)
        )

    def __repr__(self) -> str:
        return f"<Plan {self._problem}; {self.route}, {self.source}>"

    def execute(
        self,
        a: Array,
        b: Array,
        *,
        c: Array | None = None,
        alpha: float | None = None,
        beta: float | None = None,
        bias: Array | None = None,
        residual: Array | None = None,
        a_scale: Array | None = None,
        b_scale: Array | None = None,
        out_scale: Array | None = None,
        amax_out: Array | None = None,
        out: Array | None = None,
        scratch: Array | None = None,
        stream: StreamLike = None,
    ) -> Array:
        """Runs the plan, and returns `out` or a new array. `alpha` and `beta` default to the planned values."""
        held, pointers, signature = read(
            ROLES, (a, b, out, bias, c, residual, a_scale, b_scale, out_scale, amax_out, scratch)
        )
        call = self._calls.get(signature) or self._admit(signature)
        call.run(
            held,
            pointers,
            stream,
            self._alpha if alpha is None else coefficient("alpha", alpha, self._problem),
            self._beta if beta is None else coefficient("beta", beta, self._problem),
        )
        return held["out"] if out is None else out

    def bind(
        self,
        a: Array,
        b: Array,
        *,
        c: Array | None = None,
        alpha: float | None = None,
        beta: float | None = None,
        bias: Array | None = None,
        residual: Array | None = None,
        a_scale: Array | None = None,
        b_scale: Array | None = None,
        out_scale: Array | None = None,
        amax_out: Array | None = None,
        out: Array | None = None,
        scratch: Array | None = None,
        stream: StreamLike = None,
    ) -> BoundCall:
        """Checks the arguments once, and returns the cheapest way to run them again. Nothing runs yet."""
        reading = read(ROLES, (a, b, out, bias, c, residual, a_scale, b_scale, out_scale, amax_out, scratch))
        call = self._calls.get(reading[2]) or self._admit(reading[2])
        return BoundCall(call, reading, out, stream, *self._coefficients(alpha, beta))

    def _coefficients(self, alpha: float | None, beta: float | None) -> tuple[float, float]:
        return (
            self._alpha if alpha is None else coefficient("alpha", alpha, self._problem),
            self._beta if beta is None else coefficient("beta", beta, self._problem),
        )

    def _admit(self, signature: Signature) -> Call:
        return self._calls.keep(signature, self._call_for(describe(signature)))

    def _call_for(self, operands: Mapping[str, Operand]) -> Call:
        views = views_of(operands)
        self._check_fit(operands)
        problem, out = make_problem(views, self._problem.device, self._request)
        program = self._decision.program if problem == self._problem else self._programs.get(problem)
        if program is None:
            program = self._programs.keep(problem, decide_like(problem, self._tune).program)
        results, on_capture = [] if "out" in views else [out], captures.recorder_for([problem])
        return Call(program, problem.device, operands, WRITTEN, results, _IN_PLACE, on_capture=on_capture)

    def _check_fit(self, operands: Mapping[str, Operand]) -> None:
        device = self._problem.device
        for role in self._views.keys() - operands.keys() - {"out"}:
            raise ArgumentError(f"{role} is missing, but the plan was made with it; pass it, or make another plan")
        for role, (view, _, ordinal, _) in operands.items():
            planned = view if role == SCRATCH else self._views.get(role)
            if planned is None:
                raise ArgumentError(f"{role} was given, but the plan was made without it; make a plan that has it")
            if ordinal != device.ordinal:
                raise ArgumentError(f"{role} is on {device_name(ordinal)}, but the plan is for {device}; move it there")
            stored, expected = (each.packed.policy if each.packed else each.dtype for each in (view, planned))
            if stored != expected:
                raise ArgumentTypeError(f"{role} is {stored}, but the plan is for {expected}; cast it, or plan again")
            if view.shape != planned.shape:
                raise ArgumentError(f"{role} has shape {view.shape}, but the plan is for {planned.shape}; plan again")
