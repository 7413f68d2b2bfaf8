"""A call with its arrays fixed, which replays a graph of its own in place of launching."""

import threading

from ..errors import ArgumentError
from . import cuda, scratch
from .calls import Call
from .devices import using
from .graphs import Graph
from .operands import Array, Signature
from .programs import SCRATCH
from .store import Memo
from .streams import StreamLike


class BoundCall:
    """Call it to run: on `stream`, else on the stream given to `bind`, else on the current one.

    It holds its arrays, and returns `out`.
    """

    def __init__(
        self,
        call: Call,
        reading: tuple[dict[str, Array], dict[str, int], Signature],
        out: Array | None,
        stream: StreamLike = None,
        alpha: float = 1.0,
        beta: float = 0.0,
    ) -> None:
        held, pointers, signature = reading
        for role, kind, *_, plain in signature:
            if kind == "torch" and not plain:
                raise ArgumentError(
                    f"{role} is a lazily negated view, which cannot be bound; pass {role}.resolve_neg()"
                )
        call.check_stream(stream)
        call.check_addresses(pointers)
        call.with_aligned_scratch(pointers)
        with using(call.device):
            for role, allocate in call.allocators:
                held[role], pointers[role] = allocate()
        self.out = held["out"] if out is None else out
        # A tensor can be given other memory in place, so its storage is held too.
        self._storages = [array.untyped_storage() for array in held.values() if hasattr(array, "untyped_storage")]
        self._call, self._held, self._pointers, self._alpha, self._beta = call.settled(), held, pointers, alpha, beta
        # By the address of the scratch, which stays its stream's: a bound call owns none.
        self._graphs: Memo[int, Graph] = Memo(16)
        self._lock = threading.Lock()
        self._stream = stream
        self._replays = not call.device.is_host and bool(call.program.launches)
        self._direct = self._replays and call.one_framework and SCRATCH not in pointers and stream is None
        if self._replays:
            self._launch_graph = cuda.runtime().graphLaunch

    def __call__(self, stream: StreamLike = None) -> Array:
        call = self._call
        if self._direct and stream is None:
            try:
                if call.current_device() == call.ordinal and not call.is_capturing(target := call.current_stream()):
                    if call.arena_bytes:
                        arena = scratch.arena_for(call.device, target, False)
                        with arena.lock:
                            self._replay(arena.reserve(call.arena_bytes), target)
                    else:
                        self._replay(0, target)
                    return self.out
            except Exception as error:
                raise cuda.translate(error) from error.__cause__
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
