"""CUDA graphs of pycublaslt's own, for bound calls, timing and decoding."""

import contextlib
import functools
import threading
from collections.abc import Callable

from . import cuda
from .devices import Device, in_primary_context, using

_capture_lock = threading.Lock()


@functools.cache
def _capture_stream(device: Device) -> int:
    runtime = cuda.runtime()
    return runtime.streamCreateWithFlags(runtime.streamNonBlocking)


def _destroy(device: Device, handle: int) -> None:
    with in_primary_context(device):
        cuda.runtime().graphExecDestroy(handle)  # deferred by CUDA while a launch is in flight


class Graph:
    """A CUDA graph of what `work` launches on the stream that it is given. `handle` can be launched on any stream."""

    def __init__(self, device: Device, work: Callable[[int], None], stream: int | None = None) -> None:
        """Captures the work. `stream` is an idle stream of the caller's; by default, captures take turns on a shared
        one.
        """
        runtime = cuda.runtime()
        with using(device), _capture_lock if stream is None else contextlib.nullcontext():
            stream = _capture_stream(device) if stream is None else stream
            try:
                runtime.streamBeginCapture(stream, runtime.streamCaptureModeRelaxed)
                work(stream)
            finally:  # also after Ctrl-C, since an open capture would fail every later wait for the device
                graph = runtime.streamEndCapture(stream)
                drop_graph = cuda.release_with(self, runtime.graphDestroy, graph)
            self.handle: int = runtime.graphInstantiate(graph)
            drop_graph()
        cuda.release_with(self, _destroy, device, self.handle)
