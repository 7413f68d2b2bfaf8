"""A planned product, which runs on any arrays that fit it."""

from collections.abc import Mapping
from typing import Any

from ..calls import torch_state
from ..calls.bound import BoundCall
from ..calls.call import Call
from ..calls.operands import Array, Operand, Reading, Signature, describe, read
from ..calls.shortcuts import Shortcut, with_shortcut
from ..errors import ArgumentError, ArgumentTypeError
from ..formats import AnyView, WeightView
from ..problem.request import Request, coefficient, make_problem
from ..problem.table import MAY_BE_OUT, ROLES, WRITTEN
from ..quant import captures
from ..runtime.devices import Device, device_name, using
from ..runtime.programs import SCRATCH
from ..runtime.store import Memo
from ..runtime.streams import StreamLike
from .candidates import candidates
from .planner import Tune, decide, decide_like
from .report import report

# The arrays that the public functions name, in the order in which they hand them to `read`.
KEYWORDS = ("a", "b", "out", "bias", "c", "residual", "a_scale", "b_scale", "out_scale", "amax_out", SCRATCH)
IN_PLACE = tuple(("out", role) for role in MAY_BE_OUT)


def read_with(arrays: tuple[Array | None, ...], further: Mapping[str, Array | None]) -> Reading:
    """Reads the arrays of `KEYWORDS`, and those of any further role that the table has."""
    for name in further:
        if name not in ROLES or not ROLES[name].public:
            raise ArgumentTypeError(f"{name} is an unexpected keyword argument; help() on this function lists them")
    return read((*KEYWORDS, *further), (*arrays, *further.values()))


def views_of(operands: Mapping[str, Operand]) -> dict[str, AnyView]:
    return {role: operand.view for role, operand in operands.items() if role != SCRATCH}


class Plan:
    """A GEMM whose kernels are chosen and loaded. `plan_matmul` makes it.

    `execute` runs it on any arrays of the planned shapes, types and device, and `bind` fixes them for the cheapest
    call. `describe` tells what runs, and why. It holds no operands, and may be shared by threads and streams.
    """

    def __init__(
        self,
        views: Mapping[str, AnyView],
        device: Device,
        request: Request,
        tune: Tune,
        alpha: complex | None = None,
        beta: complex | None = None,
    ) -> None:
        self._problem, out = make_problem(views, device, request)
        self._views, self._request, self._tune = {**views, "out": out}, request, tune
        self._alpha = 1.0 if alpha is None else coefficient("alpha", alpha, self._problem)
        self._beta = float("c" in views) if beta is None else coefficient("beta", beta, self._problem)
        self._decision = decide(self._problem, tune)
        self._calls: Memo[Signature, Call] = Memo(256)
        self._shortcuts: dict[tuple[type, ...], tuple[Shortcut, ...]] = {}  # by the classes of `execute`'s arrays

    @property
    def route(self) -> str:
        """The kind of kernel that multiplies: one of `registered_routes()`."""
        return self._decision.choice.route

    @property
    def source(self) -> str:
        """The origin of the plan's choice: "heuristic", "measured", "cache" or "given"."""
        return self._decision.source

    @property
    def scratch_bytes(self) -> int:
        """The size of cuBLASLt's workspace and all temporary copies, for arrays that are laid out like the planned
        ones.
        """
        return self._decision.program.scratch_bytes

    @property
    def choice(self) -> dict[str, Any]:
        """The backend and kernel config that the plan runs, as plain JSON data that `tune=` accepts."""
        return self._decision.choice.to_json()

    def candidates(self) -> list[dict[str, Any]]:
        """Returns every choice that could run this problem, with the default heuristic's first."""
        with using(self._problem.device):
            found = dict.fromkeys([*candidates(self._problem), self._decision.choice])
        return [candidate.to_json() for candidate in found]

    def describe(self) -> str:
        """Returns a readable report of the kernels, the workspace, the measured time, and why other candidates lost."""
        return report(self._decision)

    def __repr__(self) -> str:
        return f"<Plan {self._problem}; {self.route}, {self.source}>"

    def execute(
        self,
        a: Array,
        b: Array,
        *,
        c: Array | None = None,
        alpha: complex | None = None,
        beta: complex | None = None,
        bias: Array | None = None,
        residual: Array | None = None,
        a_scale: Array | None = None,
        b_scale: Array | None = None,
        out_scale: Array | None = None,
        amax_out: Array | None = None,
        out: Array | None = None,
        scratch: Array | None = None,
        stream: StreamLike = None,
        **operands: Array | None,
    ) -> Array:
        """Runs the plan without waiting for the GPU, and returns `out` or a new array.

        Pass the operands that it was planned with. Any strides work, by a copy where they must.

        Args:
            alpha, beta: By default the planned values.
            scratch: A contiguous array of `scratch_bytes` or more, in place of the stream's own scratch.
            stream: A CuPy, torch or cuda-python stream, or its handle. By default the current one of `a`'s library.
        """
        arrays = (a, b, out, bias, c, residual, a_scale, b_scale, out_scale, amax_out, scratch)
        alpha = self._alpha if alpha is None else coefficient("alpha", alpha, self._problem)
        beta = self._beta if beta is None else coefficient("beta", beta, self._problem)
        if self._shortcuts and not operands:
            tensors = [array for array in arrays if array is not None]
            for shortcut in self._shortcuts.get(tuple(map(type, arrays)), ()):
                if (pointers := shortcut.pointers(tensors)) and not shortcut.note():
                    held = dict(zip(shortcut.roles, tensors))
                    shortcut.call.run(held, pointers, stream, alpha, beta)
                    return held["out"]
        held, pointers, signature = reading = read_with(arrays, operands) if operands else read(KEYWORDS, arrays)
        call = self._calls.get(signature) or self._admit(signature)
        call.run(held, pointers, stream, alpha, beta)
        if call.takes_only_tensors and not operands:
            kinds, tensors = tuple(map(type, arrays)), [array for array in arrays if array is not None]
            known, differentiates = self._shortcuts.get(kinds, ()), torch_state.differentiation_probe(tensors)
            self._shortcuts[kinds] = with_shortcut(known, call, reading, tensors, differentiates)
        return held["out"] if out is None else out

    def bind(
        self,
        a: Array,
        b: Array,
        *,
        c: Array | None = None,
        alpha: complex | None = None,
        beta: complex | None = None,
        bias: Array | None = None,
        residual: Array | None = None,
        a_scale: Array | None = None,
        b_scale: Array | None = None,
        out_scale: Array | None = None,
        amax_out: Array | None = None,
        out: Array | None = None,
        scratch: Array | None = None,
        stream: StreamLike = None,
        **operands: Array | None,
    ) -> BoundCall:
        """Checks the arguments once, and returns the cheapest way to run them again. Nothing runs yet."""
        reading = read_with((a, b, out, bias, c, residual, a_scale, b_scale, out_scale, amax_out, scratch), operands)
        call = self._calls.get(reading[2]) or self._admit(reading[2])
        return BoundCall(call, reading, out, stream, *self._coefficients(alpha, beta))

    def _coefficients(self, alpha: complex | None, beta: complex | None) -> tuple[float, float]:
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
        decision = self._decision if problem == self._problem else decide_like(problem, self._tune)
        results, on_capture = [] if "out" in views else [out], captures.recorder_for([problem])
        return Call(decision.program, problem.device, operands, WRITTEN, results, IN_PLACE, on_capture=on_capture)

    def _check_fit(self, operands: Mapping[str, Operand]) -> None:
        device = self._problem.device
        if missing := self._views.keys() - operands.keys() - {"out"}:
            raise ArgumentError(
                f"{min(missing)} is missing, but the plan was made with it; pass it, or make another plan"
            )
        for role, (view, _, ordinal, _) in operands.items():
            planned = view if role == SCRATCH else self._views.get(role)
            if planned is None:
                raise ArgumentError(f"{role} was given, but the plan was made without it; make a plan that has it")
            if ordinal != device.ordinal:
                raise ArgumentError(f"{role} is on {device_name(ordinal)}, but the plan is for {device}; move it there")
            stored, expected = (v.format.policy if isinstance(v, WeightView) else v.dtype for v in (view, planned))
            if stored != expected:
                raise ArgumentTypeError(f"{role} is {stored}, but the plan is for {expected}; cast it, or plan again")
            if view.shape != planned.shape:
                raise ArgumentError(f"{role} has shape {view.shape}, but the plan is for {planned.shape}; plan again")
