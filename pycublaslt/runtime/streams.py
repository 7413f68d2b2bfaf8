"""Stream handles, ordering between streams, and keeping arrays alive until a stream is done with them."""

import threading
from collections.abc import Iterable
from typing import Any, TypeAlias

from ..errors import ArgumentError, ArgumentTypeError
from . import cuda

StreamLike: TypeAlias = Any

LEGACY_STREAM = 1  # the default stream, in DLPack and the CUDA array interface; its handle is also 0

in_flight: dict[int, list[tuple[int, object]]] = {}  # by stream, oldest first: an event and what it keeps alive
_in_flight_lock = threading.RLock()


def handle_of(stream: StreamLike) -> int:
    if hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    elif hasattr(stream, "cuda_stream"):  # torch before it had the protocol
        handle = stream.cuda_stream
    elif isinstance(stream, bool) or not (hasattr(stream, "__index__") or hasattr(stream, "getPtr")):
        raise ArgumentTypeError(f"stream: got {stream!r}; pass a CuPy, torch or cuda-python stream, or its handle")
    else:
        handle = int(stream)
    if not 0 <= handle < 1 << 64:
        raise ArgumentError(f"stream: {handle} is not a stream's handle")
    return 0 if handle == LEGACY_STREAM else int(handle)


def _record(stream: int) -> int:
    runtime = cuda.runtime()
    event = runtime.eventCreateWithFlags(runtime.eventDisableTiming)
    runtime.eventRecord(event, stream)
    return event


def order(first: int, then: int) -> None:
    """Makes later work on `then` wait for what `first` holds now, without blocking the CPU."""
    runtime = cuda.runtime()
    event = _record(first)
    runtime.streamWaitEvent(then, event)
    runtime.eventDestroy(event)


def blocking_stream_captures() -> bool:
    """Whether any stream that waits for the default one is capturing. Asking the default stream spoils nothing."""
    cu = cuda.driver()
    return cu.cuStreamIsCapturing(LEGACY_STREAM)[0] == cu.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT


def peers_of(stream: int, capturing: bool, producers: Iterable[int]) -> list[int]:
    """Returns those of the arrays' own streams that the work on `stream` can and must be ordered with."""
    peers = []
    for producer in set(producers) - {stream}:
        # The default stream never captures, and asking it during a capture is itself an error.
        producer_captures = bool(producer and cuda.runtime().streamIsCapturing(producer))
        if producer_captures and not capturing:
            raise ArgumentError(
                "stream: an operand's current stream is capturing a graph, but the call would run outside it; "
                "pass the capturing stream as stream="
            )
        if producer_captures == capturing:
            peers.append(producer)
    return peers


def hold(stream: int, arrays: object) -> None:
    """Keeps the arrays' memory from being reused until the stream's present work is done."""
    with _in_flight_lock:
        in_flight.setdefault(stream, []).append((_record(stream), arrays))


def release_finished() -> None:
    runtime = cuda.runtime()
    with _in_flight_lock, cuda.relaxed_capture():
        for stream, queue in list(in_flight.items()):
            while queue and runtime.eventQuery(queue[0][0]) == 0:
                runtime.eventDestroy(queue.pop(0)[0])
            if not queue:
                in_flight.pop(stream, None)
