"""Work as plain data, which is loaded onto a device in a later step, and then lacks only addresses and a stream."""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple, Protocol, TypeAlias

from ..dtypes import DType
from ..views import View, round_up
from .devices import Device

SCRATCH = "scratch"  # the slot of temporary arrays
SCRATCH_ALIGNMENT = 256  # cuBLASLt's demand of its workspace

# Takes the slots' addresses, a stream, alpha and beta.
Run: TypeAlias = Callable[[dict[str, int], int, float, float], None]


class Launch(Protocol):
    """A kernel launch, or something that acts like one."""

    def load(self, device: Device) -> Run:
        """Compiles and loads what it needs. Raises `UnsupportedError` if the device turns out to have no room."""


class Ready(NamedTuple):
    """A launch that has nothing to load: work on the CPU, or what is loaded already."""

    run: Run
    origin: Launch | None = None  # that it was loaded from

    def load(self, device: Device) -> Run:
        return self.run


class Program(NamedTuple):
    launches: tuple[Launch, ...] = ()
    scratch_bytes: int = 0

    @classmethod
    def chain(cls, programs: Iterable["Program"]) -> "Program":
        """Returns a program that runs these one after another, in the same workspace."""
        launches: list[Launch] = []
        scratch_bytes = 0
        for program in programs:
            launches += program.launches
            scratch_bytes = max(scratch_bytes, program.scratch_bytes)
        return cls(tuple(launches), scratch_bytes)

    def needing(self, scratch_bytes: int) -> "Program":
        """Returns the program with at least this much workspace."""
        return Program(self.launches, max(self.scratch_bytes, scratch_bytes))

    def with_temporaries(self, views: Collection[View]) -> "Program":
        """Gives each view's slot room in the scratch, beyond what the launches use for themselves."""
        if not views:
            return self
        scratch = BumpAllocator(round_up(self.scratch_bytes, SCRATCH_ALIGNMENT))
        offsets = [(view.slot, scratch.take(view.dtype, view.shape).offset) for view in views]

        def place(pointers: dict[str, int], stream: int, alpha: float, beta: float) -> None:
            for slot, offset in offsets:
                pointers[slot] = pointers.get(SCRATCH, 0) + offset

        return Program((Ready(place), *self.launches), scratch.size)

    def loaded(self, device: Device) -> "Program":
        """Returns the same work, which now costs nothing to load."""
        return Program(tuple([Ready(launch.load(device), launch) for launch in self.launches]), self.scratch_bytes)

    def load(self, device: Device) -> Run:
        runs = [launch.load(device) for launch in self.launches]
        if len(runs) == 1:
            return runs[0]

        def run_all(pointers: dict[str, int], stream: int, alpha: float, beta: float) -> None:
            for run in runs:
                run(pointers, stream, alpha, beta)

        return run_all


def origins(program: Program) -> list[Launch | None]:
    """Returns the launches as they were before loading. None stands for one that never had another form."""
    return [launch.origin if isinstance(launch, Ready) else launch for launch in program.launches]


class BumpAllocator:
    """Places temporary arrays one after another."""

    def __init__(self, start: int = 0) -> None:
        self.size = start

    def take(self, dtype: DType, shape: tuple[int, ...]) -> View:
        view = View.dense(SCRATCH, dtype, shape)._replace(offset=self.size)
        self.size = round_up(view.extent[1], SCRATCH_ALIGNMENT)
        return view
