"""Runs a program on the caller's arrays: results, overlap, device, stream and scratch."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Mapping

import numpy as np

from ..arguments import check_distinct_elements
from ..dtypes import DType
from ..errors import ArgumentError, CudaError
from ..formats import memory_of
from ..runtime import cuda, scratch, streams
from ..runtime.devices import Device, refuse_foreign_context, using
from ..runtime.programs import SCRATCH, SCRATCH_ALIGNMENT, Program, Run
from ..runtime.streams import StreamLike
from ..views import View, round_up
from . import overlap, torch_state
from .frameworks import FRAMEWORKS, framework_of
from .operands import Array, Operand, refuse_specs


class Call:
    """A program, with all that can be settled once for arrays of one signature.

    The first of `operands` decides the kind of the results and the stream. `writes` are the roles that the program
    writes, and `results` the dense arrays to allocate for those that the caller did not give. A graph that
    captures the call holds those. `on_capture` hears of each such graph, with the call's arrays. A call
    `in_torch_operator` leaves it to torch to hold the results and to look out for tracers.
    """

    was_seen = False  # for its user to set: a shortcut pays only for a call that comes again

    def __init__(
        self,
        program: Program,
        device: Device,
        operands: Mapping[str, Operand],
        writes: Collection[str],
        results: Collection[View] = (),
        in_place: Collection[tuple[str, str]] = (),
        in_torch_operator: bool = False,
        on_capture: Callable[[scratch.Capture, Mapping[str, Array]], None] | None = None,
    ) -> None:
        written = [role for role in (*writes, SCRATCH) if role in operands]
        _check_operands(operands, written, program.scratch_bytes)
        self.program, self.device, self.ordinal = program, device, device.ordinal
        self.overlaps = overlap.Overlaps(
            {role: memory_of(item.view) for role, item in operands.items()}, written, in_place
        )
        self._suspects = self.overlaps.suspects
        self.written_tensors = [role for role in written if operands[role].kind == "torch"]
        self.takes_only_tensors = all(operand.kind == "torch" for operand in operands.values())
        has_torch = any(operand.kind == "torch" for operand in operands.values())
        self._tell_torch = torch_state.reporter(self.written_tensors) if has_torch and not in_torch_operator else None
        framework = framework_of(next(iter(operands.values())).kind, device.ordinal)
        self._allocator = framework.allocator
        self.allocators = [(v.slot, framework.allocator(v.shape, v.dtype, device.ordinal)) for v in results]
        self._in_torch_operator, self._on_capture, self._on_stream = in_torch_operator, on_capture, framework.on_stream
        self._given_scratch = operands[SCRATCH].array.extent[1] if SCRATCH in operands else None
        self.arena_bytes = program.scratch_bytes if self._given_scratch is None else 0
        self.launch = program.load(device)
        self._minds_capture = bool(results or on_capture)
        if device.is_host:
            return
        # A quantized weight has no stream.
        kinds = {operand.kind for operand in operands.values() if isinstance(operand.view, View)}
        self.current_stream = framework.stream_getter(device.ordinal)
        self._other_streams = [FRAMEWORKS[kind].stream_getter(device.ordinal) for kind in kinds - {"foreign"}]
        self._foreign = [role for role, operand in operands.items() if operand.kind == "foreign" and "foreign" in kinds]
        self.one_framework = len(kinds) <= 1 and not self._foreign
        self.current_device, self.is_capturing = cuda.runtime().getDevice, cuda.runtime().streamIsCapturing
        self.is_only_gpu = cuda.runtime().getDeviceCount() == 1

    @torch_state.hidden_from_compiler
    def run(
        self,
        held: dict[str, Array],
        pointers: dict[str, int],
        stream: StreamLike = None,
        alpha: float = 1.0,
        beta: float = 0.0,
        eager: Run | None = None,
    ) -> None:
        """Adds the results to `held`. `eager` stands in for the program unless the stream is capturing."""
        for low, high, written, other in self._suspects:
            if low < pointers[written] - pointers[other] < high:
                self.overlaps.check(pointers)
                break
        if self._tell_torch:
            self._tell_torch(held)
        try:
            if self.ordinal < 0:
                return self._run_on_host(held, pointers, stream, alpha, beta)
            if not self.is_only_gpu and self.current_device() != self.ordinal:
                with using(self.device):
                    return self.run(held, pointers, stream, alpha, beta, eager)
            own = self.current_stream()
            target = own if stream is None else streams.handle_of(stream)
            in_order = target == own and self.one_framework
            minds_capture = self._minds_capture or self.arena_bytes > 0 or not in_order or eager is not None
            capturing = minds_capture and self.is_capturing(target)
            if capturing:
                eager = None
                self._enter_graph(held, pointers, target)
            else:
                if target == own:
                    for role, allocate in self.allocators:
                        held[role], pointers[role] = allocate()
                else:
                    self.allocate(held, pointers, target)
                if streams.in_flight:
                    streams.release_finished()
            settle = None if in_order else self._order_streams(held, own, target, capturing, joined=stream is None)
            if self.arena_bytes:
                arena = scratch.arena_for(self.device, target, capturing)
                with arena.lock:
                    pointers[SCRATCH] = arena.reserve(self.arena_bytes)
                    (eager or self.launch)(pointers, target, alpha, beta)
            elif self._given_scratch is None:
                (eager or self.launch)(pointers, target, alpha, beta)
            else:
                (eager or self.launch)(self.with_aligned_scratch(pointers), target, alpha, beta)
            if settle:
                settle()
        except Exception as error:
            raise self.explained(error) from error.__cause__

    def explained(self, error: Exception) -> Exception:
        """Returns the `lt.Error` for a failure on the warm path, which has no time to look for its
        causes beforehand.
        """
        ours = cuda.translate(error)
        if isinstance(ours, CudaError) and not self.device.is_host:
            with contextlib.suppress(CudaError):
                refuse_foreign_context(self.device)
        return ours

    def allocate(self, held: dict[str, Array], pointers: dict[str, int], stream: int | None) -> None:
        """Makes the results in a stream's pool, so that once freed they are reused only after that stream's work."""
        as_it_is = stream is None or not self.allocators
        with contextlib.nullcontext() if as_it_is else self._on_stream(self.ordinal, stream or 0):
            for role, allocate in self.allocators:
                held[role], pointers[role] = allocate()

    def _copy(self) -> "Call":
        twin = object.__new__(Call)  # `copy.copy` takes five times as long
        twin.__dict__ = self.__dict__.copy()
        return twin

    def resized(self, program: Program, results: Iterable[tuple[str, tuple[int, ...], DType]]) -> "Call":
        """Returns this call for arrays that differ only in size. `results` gives each result's slot, shape and dtype.

        If the caller gives any array that is written, `check_overlaps_of` must follow.
        """
        twin = self._copy()
        twin.program, twin.launch, twin.arena_bytes = program, program.load(self.device), program.scratch_bytes
        twin.allocators = [(slot, self._allocator(shape, dtype, self.ordinal)) for slot, shape, dtype in results]
        return twin

    def check_overlaps_of(self, views: Mapping[str, View]) -> None:
        """Makes the check for overlapping arrays use these views for their roles."""
        self.overlaps = self.overlaps.with_views(views)
        self._suspects = self.overlaps.suspects

    def guarded(self) -> "Call":
        """Returns the same call for tensors of which a guard has shown that no tracer watches them."""
        twin = self._copy()
        twin._tell_torch = torch_state.marker(self.written_tensors) if self._tell_torch else None
        return twin

    def settled(self) -> "Call":
        """Returns the same call for arrays that are already checked and allocated, whose owner reports to torch."""
        twin = self._copy()
        twin._suspects, twin.allocators, twin._tell_torch = [], [], None
        return twin

    def check_stream(self, stream: StreamLike) -> None:
        if stream is not None:
            if self.device.is_host:
                raise ArgumentError("stream: CPU arrays are computed at once, on no stream; leave it out")
            streams.handle_of(stream)

    def with_aligned_scratch(self, pointers: dict[str, int]) -> dict[str, int]:
        if self._given_scratch is None or not self.program.scratch_bytes:
            return pointers
        start = round_up(pointers[SCRATCH], SCRATCH_ALIGNMENT)
        if start + self.program.scratch_bytes > pointers[SCRATCH] + self._given_scratch:
            raise ArgumentError(
                f"scratch is not aligned to {SCRATCH_ALIGNMENT} bytes, and too small once it is; "
                f"align it, or pass {self.program.scratch_bytes + SCRATCH_ALIGNMENT} bytes"
            )
        return pointers | {SCRATCH: start}

    def _run_on_host(
        self, held: dict[str, Array], pointers: dict[str, int], stream: StreamLike, alpha: float, beta: float
    ) -> None:
        self.check_stream(stream)
        self.allocate(held, pointers, None)
        if self.arena_bytes:
            memory = np.empty(self.arena_bytes, np.uint8)
            pointers[SCRATCH] = memory.ctypes.data
        self.launch(self.with_aligned_scratch(pointers), 0, alpha, beta)

    def _enter_graph(self, held: dict[str, Array], pointers: dict[str, int], stream: int) -> None:
        if self._on_capture:
            self._on_capture(scratch.capture_on(stream), held)
        for role, allocate in self.allocators:
            with cuda.relaxed_capture():
                held[role], pointers[role] = allocate()
            if not self._in_torch_operator:
                scratch.capture_on(stream).arrays.append(held[role])

    def _order_streams(
        self, held: dict[str, Array], own: int, target: int, capturing: bool, joined: bool
    ) -> Callable[[], None]:
        """Makes `target` wait for the arrays' own streams, and returns what must follow the launches."""
        producers = [own, *(current() for current in self._other_streams)]
        producers += [held[role].stream for role in self._foreign if held[role].stream is not None]
        peers = streams.peers_of(target, capturing, producers)
        for peer in peers:
            streams.order(peer, target)

        def settle() -> None:
            if joined:  # the caller named no stream, and will go on in each framework as if nothing had moved
                for peer in peers:
                    streams.order(target, peer)
            if not capturing and (peers or self._foreign):
                streams.hold(target, list(held.values()))

        return settle


def _check_operands(operands: Mapping[str, Operand], written: Collection[str], scratch_bytes: int) -> None:
    refuse_specs(operands)
    for role in written:
        if not operands[role].writable:
            raise ArgumentError(
                f"{role} is read-only, a conjugate, a lazily negated view, or a DLPack export that is a copy or "
                "unversioned; pass an array that can be written"
            )
        check_distinct_elements(operands[role].array)
    if SCRATCH in operands:
        view = operands[SCRATCH].array
        if not view.is_dense or view.extent[1] < scratch_bytes:
            raise ArgumentError(
                f"scratch: got {view.size * view.dtype.itemsize} bytes with strides {view.strides}; "
                f"these arrays need {scratch_bytes} contiguous bytes"
            )
