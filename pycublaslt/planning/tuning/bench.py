"""Where the tuner runs candidates: on data of its own, laid out as the problem's, with a cold L2."""

import contextlib
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...dtypes import DType
from ...formats import WeightView, memory_of
from ...problem.declarations import Kind
from ...problem.problem import Problem
from ...problem.table import ROLES, WRITTEN
from ...quant.packing import sample_sections
from ...runtime import cuda
from ...runtime.graphs import Graph
from ...runtime.memory import DeviceMemory
from ...runtime.programs import SCRATCH, SCRATCH_ALIGNMENT, Program
from ...views import View, ceil_div, item_slot, round_up

POISON = 0xFF  # a NaN in every float dtype
_PATTERN_LENGTH = 262_139  # a prime, so that no row or tile repeats another
_MOST_CALLS = 24


def _random_bytes(role: str, view: View, problem: Problem) -> NDArray[np.uint8]:
    """Returns a pattern to repeat through an operand, of a size that keeps the result near 1."""
    low, high = view.extent
    generator = np.random.default_rng(list(role.encode()))
    length = min(_PATTERN_LENGTH, ceil_div(high - low, view.dtype.itemsize) + 1)
    if view.dtype is DType.FP4_E2M1:
        return generator.integers(256, size=length, dtype=np.uint8)
    values: NDArray[Any] = generator.standard_normal(length)
    if view.dtype.is_complex:
        values = values * np.exp(2j * np.pi * generator.random(length))
    if ROLES[role].kind is Kind.SCALE:
        values = 1 + np.tanh(values) / 2
    elif role in ("alpha", "beta"):
        values = 1.5 + values / (4 + 4 * abs(values))
    elif view.dtype.is_integer:
        values = np.rint(2 * values)
    elif role in ("a", "b", "up_b"):
        values /= max(problem.k, 1) ** 0.25
    return values.astype(view.dtype.numpy).view(np.uint8)


def _even_routing(role: str, view: View, problem: Problem, seed: int = 0) -> NDArray[np.uint8]:
    """Returns the bytes of the offsets, the ids or the sources, where each row has chosen a group at random."""
    generator, (low, high) = np.random.default_rng(seed), view.extent
    content = np.zeros(high - low, np.uint8)
    low_words = np.ndarray(view.shape[:1], np.int32, content, view.offset - low, view.strides[:1])
    if role == "offsets":
        low_words[:] = np.bincount(
            generator.integers(problem.groups, size=problem.m), minlength=problem.groups
        ).cumsum()
    elif role == "ids":
        low_words[:] = (seed * problem.m + np.arange(problem.m)) % problem.groups
    else:
        low_words[:] = generator.integers(problem.a.shape[0], size=problem.m)
    return content


class Bench:
    """Holds one buffer for each operand. This class keeps them on the CPU, and `DeviceBench` on a GPU."""

    def __init__(self, problem: Problem) -> None:
        # A slot for each role, so that roles which share one in the caller's problem get separate arrays here.
        self.problem = problem.with_views({role: view._replace(slot=role) for role, view in problem.views.items()})
        self.beta = 1.0 if problem.c else 0.0
        self.pointers: dict[str, int] = {}
        self.spans: dict[str, tuple[int, int]] = {}  # each buffer's address and size
        self.owned = contextlib.ExitStack()

    def __enter__(self) -> "Bench":
        with contextlib.ExitStack() as undo:
            undo.push(self.owned)
            self.prepare()
            undo.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self.owned.close()

    def prepare(self) -> None:
        for role, operand in self.problem.views.items():
            view = memory_of(operand)
            low, high = view.extent
            lead = round_up(-low, SCRATCH_ALIGNMENT) + (view.base_alignment if view.base_alignment < 16 else 0)
            size = round_up(lead + high, SCRATCH_ALIGNMENT)
            address = self.allocate(size)
            self.pointers[role], self.spans[role] = address + lead, (address, size)
            for index in range(view.shape[0] if role in self.problem.listed else 0):
                self.pointers[item_slot(role, index)] = self.pointers[role] + index * view.strides[0]
            if isinstance(operand, WeightView):
                for name, pattern in sample_sections(operand.format, _PATTERN_LENGTH).items():
                    start, end = operand.format.sections[name].extent
                    for first in operand.starts:
                        self.fill(address + first + start, end - start, pattern.view(np.uint8))
            elif ROLES[role].kind is Kind.INDEX and view.size:
                self.fill(address + lead + low, high - low, _even_routing(role, view, self.problem))
            elif role not in WRITTEN and view.size:
                self.fill(address + lead + low, high - low, _random_bytes(role, view, self.problem))

    def allocate(self, size: int) -> int:
        buffer = np.zeros(size + SCRATCH_ALIGNMENT, np.uint8)
        self.owned.callback(lambda: buffer)
        return round_up(buffer.ctypes.data, SCRATCH_ALIGNMENT)

    def fill(self, address: int, size: int, pattern: NDArray[np.uint8]) -> None:
        self.fetch(address, size)[:] = np.resize(pattern, size)

    def fetch(self, address: int, size: int) -> NDArray[np.uint8]:
        return View.dense("", DType.UINT8, (size,)).at(address)

    def array(self, role: str) -> NDArray[Any]:
        """Returns an operand's present content, on the CPU."""
        view, (address, size) = self.problem.views[role], self.spans[role]
        if isinstance(view, WeightView):
            return self.fetch(address, size)
        if not view.size:
            return np.empty(view.shape, view.dtype.numpy)
        offset = self.pointers[role] - address + view.offset
        array = np.ndarray(view.shape, view.dtype.numpy, self.fetch(address, size), offset, view.strides)
        return array.conj() if view.conjugated else array

    def run_on_poison(self, program: Program) -> None:
        for role in WRITTEN:
            if role in self.spans:
                self.fill(*self.spans[role], np.full(4096, POISON, np.uint8))
        self.run(program)

    def run(self, program: Program) -> None:
        program.load(self.problem.device)(self.pointers, 0, 1.0, self.beta)

    def timer(self, program: Program) -> Callable[[], float]:
        """Returns a function that times one burst, and returns microseconds for each call."""

        def burst() -> float:
            start = time.perf_counter()
            self.run(program)
            return (time.perf_counter() - start) * 1e6

        return burst


class DeviceBench(Bench):
    """Works on a stream of its own, so that it neither waits for the caller's work nor disturbs a capture."""

    def prepare(self) -> None:
        runtime = self._runtime = cuda.runtime()
        self._stream = runtime.streamCreateWithFlags(runtime.streamNonBlocking)
        self.owned.callback(runtime.streamDestroy, self._stream)
        self._events = runtime.eventCreate(), runtime.eventCreate()
        for event in self._events:
            self.owned.callback(runtime.eventDestroy, event)
        self._scratch_bytes = 0
        super().prepare()

        # As in a model, each call has another weight. Where those fit L2 together, a burst starts by flushing it.
        problem, (address, size) = self.problem, self.spans["b"]
        traffic = sum(size for _, size in self.spans.values())
        if problem.m < problem.groups:
            traffic = traffic * problem.m // problem.groups
        estimate = 3 + max(problem.flops / 5e8, traffic / 2.5e6)
        self._calls = min(_MOST_CALLS, max(3, math.ceil(400 / estimate)))
        cold_bytes = 4 * problem.device.l2_bytes
        copies = min(self._calls, ceil_div(cold_bytes, max(size, 1)))
        self._weight_shifts = [0]
        for _ in range(copies - 1):
            twin = self.allocate(size)
            runtime.memcpyAsync(twin, address, size, runtime.memcpyDeviceToDevice, self._stream)
            self._weight_shifts.append(twin - address)
        self._flush_bytes = 0 if 2 * copies * size >= cold_bytes else cold_bytes // 2
        self._flush = self.allocate(self._flush_bytes)
        self._routings = [self._routing(call) for call in range(self._calls)]

    def _routing(self, seed: int) -> dict[str, int]:
        """Pointers to offsets or ids of a call's own, or few rows would find their groups' weights in L2."""
        pointers = {}
        for role in self.problem.operands.keys() & {"offsets", "ids"}:
            view = self.problem.operands[role]
            content = _even_routing(role, view, self.problem, seed)
            self.fill(address := self.allocate(content.size), content.size, content)
            pointers[role] = address - view.extent[0]
        return pointers

    def allocate(self, size: int) -> int:
        return self.owned.enter_context(DeviceMemory(self.problem.device, size, "data to tune on")).address

    def fill(self, address: int, size: int, pattern: NDArray[np.uint8]) -> None:
        runtime, done = self._runtime, min(size, pattern.size)
        runtime.memcpyAsync(address, pattern.ctypes.data, done, runtime.memcpyHostToDevice, self._stream)
        while done < size:
            step = min(done, size - done)
            runtime.memcpyAsync(address + done, address, step, runtime.memcpyDeviceToDevice, self._stream)
            done += step
        runtime.streamSynchronize(self._stream)

    def fetch(self, address: int, size: int) -> NDArray[np.uint8]:
        content = np.empty(size, np.uint8)
        self._runtime.memcpyAsync(content.ctypes.data, address, size, self._runtime.memcpyDeviceToHost, self._stream)
        self._runtime.streamSynchronize(self._stream)
        return content

    def _pointers_for(self, program: Program) -> dict[str, int]:
        if program.scratch_bytes > self._scratch_bytes:  # older blocks stay, for the graphs that use them
            self._scratch_bytes = program.scratch_bytes + min(self.problem.workspace_limit, 64 << 20)
            self.pointers[SCRATCH] = self.allocate(self._scratch_bytes)
        return dict(self.pointers)

    def run_on_poison(self, program: Program) -> None:
        if program.scratch_bytes:  # where another candidate has left the right values
            self._runtime.memsetAsync(self._pointers_for(program)[SCRATCH], POISON, program.scratch_bytes, self._stream)
        super().run_on_poison(program)

    def run(self, program: Program) -> None:
        program.load(self.problem.device)(self._pointers_for(program), self._stream, 1.0, self.beta)

    def timer(self, program: Program) -> Callable[[], float]:
        runtime, stream, (start, end) = self._runtime, self._stream, self._events
        pointers, slot = self._pointers_for(program), self.problem.b.slot
        run = program.load(self.problem.device)

        def calls(capturing_stream: int) -> None:
            for call in range(self._calls):
                weight = pointers[slot] + self._weight_shifts[call % len(self._weight_shifts)]
                run(pointers | self._routings[call] | {slot: weight}, capturing_stream, 1.0, self.beta)

        graph = Graph(self.problem.device, calls)

        def burst() -> float:
            runtime.graphLaunch(graph.handle, stream)  # warms up, and hides the next launch's latency
            if self._flush_bytes:
                runtime.memsetAsync(self._flush, 0, self._flush_bytes, stream)
            runtime.eventRecord(start, stream)
            runtime.graphLaunch(graph.handle, stream)
            runtime.eventRecord(end, stream)
            runtime.eventSynchronize(end)
            milliseconds = runtime.eventElapsedTime(start, end)
            time.sleep(min(milliseconds, 5) * 2e-3)  # or the power limit slows whichever candidate comes next
            return milliseconds * 1e3 / self._calls

        return burst


def bench_for(problem: Problem) -> Bench:
    return (Bench if problem.device.is_host else DeviceBench)(problem)
