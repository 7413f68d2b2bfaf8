"""Work that is ready to launch, lacking only addresses and a stream."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

from ..dtypes import DType
from ..views import View, round_up

SCRATCH = "scratch"  # the slot of temporary arrays
SCRATCH_ALIGNMENT = 256  # cuBLASLt's demand of its workspace

# Takes the slots' addresses, a stream, alpha and beta.
Launch: TypeAlias = Callable[[dict[str, int], int, float, float], None]


class Program(NamedTuple):
    launches: tuple[Launch, ...] = ()
    scratch_bytes: int = 0

    @classmethod
    def chain(cls, programs: Iterable["Program"]) -> "Program":
        """One after another, in the same scratch."""
        parts = list(programs)
        launches = tuple(launch for part in parts for launch in part.launches)
        return cls(launches, max((part.scratch_bytes for part in parts), default=0))

    def needing(self, scratch_bytes: int) -> "Program":
        """With at least this much scratch."""
        return self._replace(scratch_bytes=max(self.scratch_bytes, scratch_bytes))

    def with_temporaries(self, views: Iterable[View]) -> "Program":
        """Gives each view's slot room in the scratch, beyond what the launches use for themselves."""
        layout = ScratchLayout(round_up(self.scratch_bytes, SCRATCH_ALIGNMENT))
        offsets = [(view.slot, layout.take(view.dtype, view.shape).offset) for view in views]
        if not offsets:
            return self

        def place(pointers: dict[str, int], stream: int, alpha: float, beta: float) -> None:
            for slot, offset in offsets:
                pointers[slot] = pointers.get(SCRATCH, 0) + offset

        return Program((place, *self.launches), layout.size)

    def run(self, pointers: dict[str, int], stream: int, alpha: float, beta: float) -> None:
        for launch in self.launches:
            launch(pointers, stream, alpha, beta)


class ScratchLayout:
    """Places temporary arrays one after another."""

    def __init__(self, start: int = 0) -> None:
        self.size = start

    def take(self, dtype: DType, shape: tuple[int, ...]) -> View:
        view = View.dense(SCRATCH, dtype, shape)._replace(offset=self.size)
        self.size = round_up(view.extent[1], SCRATCH_ALIGNMENT)
        return view
