"""What a layer asks of its operation."""

from collections.abc import Collection
from typing import Protocol

from ...dtypes import DType
from ...planning.planner import Tune
from .passes import Pass


class Passes(Protocol):
    """An operation, or something that adds to one's passes."""

    def forward(self, work: Pass, out_dtype: DType | None, train: bool) -> None: ...

    def backward(self, work: Pass, needs: Collection[str]) -> None: ...


class Operation:
    """A stateless description of a layer's work. Each subclass says what its passes consist of."""

    tune: Tune  # "auto" if any of its GEMMs follows the cache
    has_classes = True  # a forward pass is planned once for a class of row counts, and then resized

    def forward(self, work: Pass, out_dtype: DType | None, train: bool) -> None:
        raise NotImplementedError

    def backward(self, work: Pass, needs: Collection[str]) -> None:
        raise NotImplementedError

    def retuned(self, tune: Tune) -> "Operation":
        raise NotImplementedError
