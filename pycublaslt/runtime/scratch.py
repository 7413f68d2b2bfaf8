"""Who owns scratch: one arena for each stream's eager calls, and one for each stream of each graph capture."""

import ctypes
import threading
from typing import NamedTuple

from ..views import round_up
from . import cuda, streams
from .devices import Device, using
from .memory import DeviceMemory
from .store import Memo

_GRANULE = 2 << 20  # the driver hands out memory in pages of this size
_MOST_STREAMS = 128  # CUDA does not say when a stream is destroyed, so the oldest arena gives way


class Arena:
    """Hold `lock` from `reserve` until the call's last launch."""

    def __init__(self, device: Device, captured: bool) -> None:
        self.lock = threading.Lock()
        self.address = self.size = 0
        self.blocks: list[DeviceMemory] = []
        self._device, self._captured = device, captured

    def reserve(self, size: int) -> int:
        if size > self.size:
            if self._captured:  # earlier nodes point into the older blocks; doubling bounds their sum
                size = max(size, 2 * self.size)
            else:
                self.release()
                drop_dead_captures()
            self.blocks.append(DeviceMemory(self._device, round_up(size, _GRANULE), "scratch"))
            self.address, self.size = self.blocks[-1].address, self.blocks[-1].size
        return self.address

    def release(self) -> None:
        self.address = self.size = 0
        self.blocks.clear()


class Capture:
    """Keeps alive the memory that a caller's graph uses.

    CUDA posts the semaphore once the graph and its copies are gone.
    """

    def __init__(self, graph: object) -> None:
        self.arenas: dict[int, Arena] = {}
        self.arrays: list[object] = []
        cu, self._libc = cuda.driver(), ctypes.CDLL(None)
        self._libc.malloc.restype = ctypes.c_void_p
        self._semaphore = ctypes.c_void_p(self._libc.malloc(64))  # not Python's memory: it may outlive the interpreter
        self._libc.sem_init(self._semaphore, 0, 0)
        # The destructor runs on CUDA's thread and may not call CUDA, so it only posts.
        post = cu.CUhostFn(ctypes.cast(self._libc.sem_post, ctypes.c_void_p).value)
        no_sync = int(cu.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
        move = int(cu.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE)
        with cuda.relaxed_capture():
            token = cuda.check(cu.cuUserObjectCreate(self._semaphore.value, post, 1, no_sync))
            cuda.check(cu.cuGraphRetainUserObject(graph, token, 1, move))

    def ended(self) -> bool:
        """Whether the graph is gone. This is true only once, after which the object must be dropped."""
        if self._libc.sem_trywait(self._semaphore):
            return False
        self._libc.free(self._semaphore)
        return True


_eager: Memo[tuple[int, int], Arena] = Memo(_MOST_STREAMS)
_captures: dict[int, Capture] = {}
_lock = threading.RLock()


def drop_dead_captures() -> None:
    with _lock:
        for key in [key for key, capture in _captures.items() if capture.ended()]:
            del _captures[key]


def capture_on(stream: int) -> Capture:
    _, identity, graph, *_ = cuda.check(cuda.driver().cuStreamGetCaptureInfo(stream))
    with _lock:
        if int(identity) not in _captures:
            drop_dead_captures()
            _captures[int(identity)] = Capture(graph)
        return _captures[int(identity)]


def arena_for(device: Device, stream: int, capturing: bool) -> Arena:
    if capturing:
        return capture_on(stream).arenas.setdefault(stream, Arena(device, captured=True))
    # Unlike a handle, an id is never reused, and differs between the threads' own default streams.
    status, identity = cuda.driver().cuStreamGetId(stream)
    if status:
        cuda.check((status,))
    key = device.ordinal, identity
    if (arena := _eager.get(key)) is None:
        with _lock:
            arena = _eager.get(key) or _eager.keep(key, Arena(device, captured=False))
    return arena


def reserve(device: Device, stream: int, size: int) -> None:
    """Grows a stream's eager scratch ahead of its calls."""
    with using(device):
        if not cuda.runtime().streamIsCapturing(stream):
            arena = arena_for(device, stream, False)
            with arena.lock:
                arena.reserve(size)


class ScratchUsage(NamedTuple):
    eager_bytes: int
    captured_bytes: int


def scratch_usage() -> ScratchUsage:
    """Returns the GPU memory held for eager calls, and for graphs that still exist."""
    with _lock:
        drop_dead_captures()
        captured = [arena for capture in _captures.values() for arena in list(capture.arenas.values())]
        return ScratchUsage(
            sum(arena.size for arena in _eager.values()), sum(b.size for arena in captured for b in arena.blocks)
        )


def release_scratch() -> None:
    """Frees all scratch that no graph needs, after waiting for the work that uses it. Later calls allocate anew."""
    with _lock:
        drop_dead_captures()
        arenas = list(_eager.values())
    for arena in arenas:
        with arena.lock:
            arena.release()
    if streams.in_flight:
        streams.release_finished()
