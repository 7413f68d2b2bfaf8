"""CUDA graphs of our own, for bound calls and for timing."""

import functools
import threading
import weakref
from collections.abc import Callable

from . import cuda
from .devices import Device, using

_capture_lock = threading.Lock()


@functools.cache
def _capture_stream(device: Device) -> int:
    runtime = cuda.runtime()
    return runtime.streamCreateWithFlags(runtime.streamNonBlocking)


def _destroy(device: Device, handle: int) -> None:
    with using(device):
        cuda.runtime().graphExecDestroy(handle)  # deferred by CUDA while a launch is in flight


class Graph:
    """What `work` launches on the stream that it is given. `handle` can be launched on any stream."""

    def __init__(self, device: Device, work: Callable[[int], None]) -> None:
        runtime = cuda.runtime()
        with using(device), _capture_lock:
            stream = _capture_stream(device)
            runtime.streamBeginCapture(stream, runtime.streamCaptureModeRelaxed)
            graph = None
            try:
                try:
                    work(stream)
                finally:
                    graph = runtime.streamEndCapture(stream)
                self.handle: int = runtime.graphInstantiate(graph)
            finally:
                if graph is not None:
                    runtime.graphDestroy(graph)
        weakref.finalize(self, _destroy, device, self.handle).atexit = False
