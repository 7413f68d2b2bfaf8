"""What passes between a forward pass, a backward pass and the optimiser."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..calls.operands import Array


@dataclass(frozen=True)
class Grads:
    """A backward pass's results; None where one was not asked for. A layer of several parts fills theirs."""

    input: Array | None = None
    weight: Array | None = None
    bias: Array | None = None
    up: "Grads | None" = None
    down: "Grads | None" = None
    gate: "Grads | None" = None
    weights: Array | None = None  # the routing weights of `Experts`
    norm: Array | None = None  # the weight of the layer's norm


@dataclass(frozen=True, eq=False)
class Saved:
    """Holds what `forward_train` keeps for `backward`: the caller's own `x`, and the other `arrays` by name."""

    layer: object
    arrays: Mapping[str, Array]
    _versions: dict[str, int] = field(default_factory=dict, init=False, repr=False)  # of those, and of the parameters
