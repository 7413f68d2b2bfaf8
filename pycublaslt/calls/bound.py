"""A call with its arrays fixed, which replays a graph of its own in place of launching."""

import functools
import threading
from collections.abc import Callable

from ..errors import ArgumentError
from ..runtime import cuda, scratch, streams
from ..runtime.devices import using
from ..runtime.graphs import Graph
from ..runtime.programs import SCRATCH
from ..runtime.store import Memo
from ..runtime.streams import StreamLike
from . import torch_state
from .call import Call
from .operands import Array, Reading, Signature

Probe = Callable[[], object]


def _probes(kind: str, array: Array) -> list[Probe]:
    """Returns functions that read whatever can change in an array and would make a bound launch wrong."""
    if kind == "torch":
        return [array.data_ptr, functools.partial(getattr, array, "shape"), array.stride]
    if kind == "numpy":
        return [lambda: (array.ctypes.data, array.shape, array.strides, array.dtype)]
    return array._probes() if kind == "quantized" else []


def _check_bindable(held: dict[str, Array], signature: Signature) -> None:
    for role, kind, *_, plain in signature:
        if kind == "torch" and not plain:
            raise ArgumentError(f"{role} is a lazily negated view, which cannot be bound; pass {role}.resolve_neg()")
        if kind == "foreign" and held[role].copied:
            raise ArgumentError(
                f"{role} exports only a copy by DLPack, which would go stale once bound; pass an array that it shares"
            )


class BoundCall:
    """Call it to run: on `stream`, else on the stream given to `bind`, else on the current one.

    It holds its arrays, and returns `out`. It raises once one of them has been given other memory or another shape.
    """

    def __init__(
        self,
        call: Call,
        reading: Reading,
        out: Array | None,
        stream: StreamLike = None,
        alpha: float = 1.0,
        beta: float = 0.0,
    ) -> None:
        held, pointers, signature = reading
        _check_bindable(held, signature)
        call.check_stream(stream)
        call.overlaps.check(pointers)
        call.with_aligned_scratch(pointers)
        with using(call.device):
            call.allocate(held, pointers, None if stream is None else streams.handle_of(stream))
        self.out = held["out"] if out is None else out
        self._watch(call, held, signature)
        self._call, self._held, self._pointers, self._alpha, self._beta = call.settled(), held, pointers, alpha, beta
        # By the address of the scratch, which stays its stream's: a bound call owns none.
        self._graphs: Memo[int, Graph] = Memo(16)
        self._lock = threading.Lock()
        self._stream = stream
        self._replays = not call.device.is_host and bool(call.program.launches)
        self._direct = self._replays and call.one_framework and SCRATCH not in pointers and stream is None
        if self._replays:
            self._launch_graph = cuda.runtime().graphLaunch

    def _watch(self, call: Call, held: dict[str, Array], signature: Signature) -> None:
        kinds = {role: kind for role, kind, *_ in signature}
        results = [role for role, _ in call.allocators]
        kinds |= dict.fromkeys(results, signature[0][1])
        self._watched = [(role, probe, probe()) for role, kind in kinds.items() for probe in _probes(kind, held[role])]
        self._tensors = tuple(held[role] for role, kind in kinds.items() if kind == "torch")
        self._written = tuple(held[role] for role in call.written_tensors + results if kinds[role] == "torch")
        self._watches_only_tensors = all(kinds[role] == "torch" for role, *_ in self._watched)
        self._surely_unchanged: Callable[[], bool] = lambda: False
        if self._tensors:
            torch_state.refuse_tracing(self._tensors)
            self._increment_version = torch_state.private().increment_versions

    def _look_closer(self) -> None:
        if self._tensors:
            torch_state.refuse_tracing()
        for role, probe, value in self._watched:
            if probe() != value:
                raise ArgumentError(f"{role} has changed its memory, shape or format since it was bound; bind it again")
        if self._watches_only_tensors:
            self._surely_unchanged = torch_state.as_they_are_now(self._tensors)

    @torch_state.hidden_from_compiler
    def __call__(self, stream: StreamLike = None) -> Array:
        if self._watched:
            if not self._surely_unchanged():
                self._look_closer()
            if self._written:
                self._increment_version(self._written)
        call = self._call
        if self._direct and stream is None:
            try:
                if call.is_only_gpu or call.current_device() == call.ordinal:
                    target = call.current_stream()
                    if not call.arena_bytes:
                        if not (target and call.is_capturing(target)):  # the default stream never captures
                            with self._lock:
                                self._launch_graph((self._graphs.get(0) or self._capture(0)).handle, target)
                            return self.out
                    elif not call.is_capturing(target):
                        arena = scratch.arena_for(call.device, target, False)
                        with arena.lock:
                            self._replay(arena.reserve(call.arena_bytes), target)
                        return self.out
            except Exception as error:
                raise call.explained(error) from error.__cause__
        eager = self._replay_as_launch if self._replays else None
        stream = self._stream if stream is None else stream
        call.run(self._held, dict(self._pointers), stream, self._alpha, self._beta, eager)
        return self.out

    def _replay_as_launch(self, pointers: dict[str, int], stream: int, alpha: float, beta: float) -> None:
        self._replay(pointers.get(SCRATCH, 0), stream)

    def _replay(self, scratch_address: int, stream: int) -> None:
        with self._lock:  # CUDA's graph objects are not thread-safe
            graph = self._graphs.get(scratch_address) or self._capture(scratch_address)
            self._launch_graph(graph.handle, stream)

    def _capture(self, scratch_address: int) -> Graph:
        pointers = self._pointers | {SCRATCH: scratch_address}
        graph = Graph(self._call.device, lambda stream: self._call.launch(pointers, stream, self._alpha, self._beta))
        return self._graphs.keep(scratch_address, graph)
