"""A planned product, which runs on any arrays that fit it."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..calls import torch_state
from ..calls.bound import BoundCall
from ..calls.call import Call
from ..calls.operands import Array, Operand, Reading, Signature, describe, read
from ..calls.shortcuts import Shortcut, with_shortcut
from ..errors import ArgumentError, ArgumentTypeError
from ..formats import AnyView, WeightView
from ..problem.problem import Problem
from ..problem.request import Request, coefficient, make_problem
from ..problem.table import ROLES
from ..quant import captures
from ..runtime.devices import Device, device_name, using
from ..runtime.programs import SCRATCH
from ..runtime.store import Memo
from ..runtime.streams import StreamLike
from ..views import View
from .candidates import candidates
from .lists import LISTS, NO_LISTS, Lists, spread
from .planner import Tune, can_run, decide, decide_like
from .report import report

# The arrays that the public functions name, in the order in which they hand them to `read`.
KEYWORDS = ("a", "b", "out", "bias", "c", "residual", "a_scale", "b_scale", "out_scale", "amax_out", SCRATCH)


def is_array(coefficient: object) -> bool:
    """Whether alpha or beta is given as an array."""
    if coefficient is None or isinstance(coefficient, float | np.generic):
        return False
    return not isinstance(coefficient, numbers.Number | str)


def read_call(
    arrays: tuple[Array | None, ...], alpha: Any, beta: Any, further: Mapping[str, Array | None]
) -> tuple[Reading, Any, Any]:
    """Reads the arrays of `KEYWORDS`, and those of any further role that the table has.

    It also returns alpha and beta as the launches take them: one that is an array is read too, and leaves 1.
    """
    a, b, out, *_ = arrays
    has_lists = isinstance(a, LISTS) or isinstance(b, LISTS) or isinstance(out, LISTS)
    if not (further or has_lists or is_array(alpha) or is_array(beta)):
        return read(KEYWORDS, arrays), alpha, beta
    for name in further:
        if name not in ROLES or not ROLES[name].public:
            raise ArgumentTypeError(f"{name} is an unexpected keyword argument; help() on this function lists them")
    named = {**dict(zip(KEYWORDS, arrays)), **further}
    if is_array(alpha):
        named["alpha"], alpha = alpha, 1.0
    if is_array(beta):
        named["beta"], beta = beta, 1.0
    named = spread(named) if has_lists else named
    return read(named, named.values()), alpha, beta


def views_of(operands: Mapping[str, Operand]) -> dict[str, AnyView]:
    """Returns the problem's views, without those of any lists."""
    return {role: operand.view for role, operand in operands.items() if role != SCRATCH and "[" not in role}


def _problem_for(
    views: Mapping[str, AnyView], lists: Lists, device: Device, request: Request, tune: Tune
) -> tuple[Problem, View, Lists]:
    """Returns the problem, its result as the caller sees it, and the lists that are copied to or from its arrays."""
    problem, out = make_problem({**views, **lists.views}, device, request, tuple(lists.views))
    with using(device):
        if not lists.views or can_run(problem, tune):
            return problem, out, NO_LISTS
    return *make_problem({**views, **lists.stacks}, device, request), lists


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
        lists: Lists = NO_LISTS,
    ) -> None:
        self._problem, out, self._copied = _problem_for(views, lists, device, request, tune)
        self._views, self._request, self._tune = {**views, **lists.views, "out": out}, request, tune
        self._alpha = 1.0 if alpha is None else coefficient("alpha", alpha, self._problem)
        self._beta = float("c" in self._views) if beta is None else coefficient("beta", beta, self._problem)
        self._planned_arrays = views.keys() & {"alpha", "beta"}  # these have no planned value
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
        return self._copied.around(self._decision.program, self._problem.device).scratch_bytes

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
        return report(self._decision, self._copied.views, self.scratch_bytes)

    def __repr__(self) -> str:
        return f"<Plan {self._problem}; {self.route}, {self.source}>"

    def execute(
        self,
        a: Array,
        b: Array,
        *,
        c: Array | None = None,
        alpha: complex | Array | None = None,
        beta: complex | Array | None = None,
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
            alpha, beta: Numbers or arrays of one element. By default, the planned numbers.
            scratch: A contiguous array of `scratch_bytes` or more, in place of the stream's own scratch.
            stream: A CuPy, torch or cuda-python stream, or its handle. By default the current one of `a`'s library.
        """
        arrays: tuple[Array | None, ...] = a, b, out
        if not (bias is c is residual is a_scale is b_scale is out_scale is amax_out is scratch is None):
            arrays += bias, c, residual, a_scale, b_scale, out_scale, amax_out, scratch
        if alpha is beta is None and not self._planned_arrays:
            alpha, beta = self._alpha, self._beta
        elif is_array(alpha) or is_array(beta):
            return self._execute_any(arrays, alpha, beta, stream, operands)
        else:
            alpha, beta = self._coefficients(alpha, beta)
        if self._shortcuts and not operands:
            if len(arrays) == 3 and out is not None:
                for shortcut in self._shortcuts.get((type(a), type(b), type(out)), ()):
                    if shortcut.ran_on(a, b, out, stream, alpha, beta):
                        return out
            elif known := self._shortcuts.get(tuple(map(type, arrays))):
                tensors = [array for array in arrays if array is not None]
                for shortcut in known:
                    if (pointers := shortcut.pointers(tensors)) and not shortcut.note():
                        held = dict(zip(shortcut.roles, tensors))
                        shortcut.call.run(held, pointers, stream, alpha, beta)
                        return held["out"]
        try:
            reading = None if operands else read(KEYWORDS, arrays)
        except ArgumentTypeError:  # perhaps for a list. Looking for one beforehand would slow down every call
            reading = None
        if reading is None:
            return self._execute_any(arrays, alpha, beta, stream, operands)
        held, pointers, signature = reading
        call = self._calls.get(signature) or self._admit(signature)
        call.run(held, pointers, stream, alpha, beta)
        if call.takes_only_tensors:
            kinds, tensors = tuple(map(type, arrays)), [array for array in arrays if array is not None]
            known, differentiates = self._shortcuts.get(kinds, ()), torch_state.differentiation_probe(tensors)
            self._shortcuts[kinds] = with_shortcut(known, call, reading, tensors, differentiates)
        return held["out"] if out is None else out

    def _execute_any(
        self, arrays: tuple[Array | None, ...], alpha: Any, beta: Any, stream: StreamLike, further: Mapping[str, Any]
    ) -> Array:
        (held, pointers, signature), alpha, beta = read_call(arrays, alpha, beta, further)
        call = self._calls.get(signature) or self._admit(signature)
        call.run(held, pointers, stream, *self._coefficients(alpha, beta))
        return held["out"] if arrays[2] is None else arrays[2]

    def bind(
        self,
        a: Array,
        b: Array,
        *,
        c: Array | None = None,
        alpha: complex | Array | None = None,
        beta: complex | Array | None = None,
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
        arrays = (a, b, out, bias, c, residual, a_scale, b_scale, out_scale, amax_out, scratch)
        reading, alpha, beta = read_call(arrays, alpha, beta, operands)
        call = self._calls.get(reading[2]) or self._admit(reading[2])
        return BoundCall(call, reading, out, stream, *self._coefficients(alpha, beta))

    def _coefficients(self, alpha: complex | None, beta: complex | None) -> tuple[float, float]:
        for name in self._planned_arrays:
            if (alpha if name == "alpha" else beta) is None:
                raise ArgumentError(
                    f"{name} is missing, but the plan was made with an array for it; pass one, or a number"
                )
        return (
            self._alpha if alpha is None else coefficient("alpha", alpha, self._problem),
            self._beta if beta is None else coefficient("beta", beta, self._problem),
        )

    def _admit(self, signature: Signature) -> Call:
        return self._calls.keep(signature, self._call_for(describe(signature)))

    def _call_for(self, operands: Mapping[str, Operand]) -> Call:
        views, lists, device = views_of(operands), Lists.among(operands), self._problem.device
        for role, operand in operands.items():
            if operand.ordinal != device.ordinal:
                where = device_name(operand.ordinal)
                raise ArgumentError(f"{role} is on {where}, but the plan is for {device}; move it there")
        self._check_fit({**views, **lists.views})
        problem, out, copied = _problem_for(views, lists, device, self._request, self._tune)
        decision = self._decision if problem == self._problem else decide_like(problem, self._tune)
        program, results = copied.around(decision.program, device), [] if "out" in {*views, *lists.views} else [out]
        on_capture = captures.recorder_for([problem])
        return Call(program, device, operands, lists.written, results, lists.in_place, on_capture=on_capture)

    def _check_fit(self, views: Mapping[str, AnyView]) -> None:
        free = {"alpha", "beta"}  # each may be a number in one call, and an array in the next
        if missing := self._views.keys() - views.keys() - free - {"out"}:
            raise ArgumentError(
                f"{min(missing)} is missing, but the plan was made with it; pass it, or make another plan"
            )
        for role, view in views.items():
            planned = view if role in free else self._views.get(role)
            if planned is None:
                raise ArgumentError(f"{role} was given, but the plan was made without it; make a plan that has it")
            stored, expected = (v.format.policy if isinstance(v, WeightView) else v.dtype for v in (view, planned))
            if stored != expected:
                raise ArgumentTypeError(f"{role} is {stored}, but the plan is for {expected}; cast it, or plan again")
            if view.shape != planned.shape:
                raise ArgumentError(f"{role} has shape {view.shape}, but the plan is for {planned.shape}; plan again")
