"""The calls of a layer that takes one input, and `warm_up`."""

from collections.abc import Iterable
from typing import Self

from ..calls.bound import BoundCall
from ..calls.operands import Array, read
from ..dtypes import DTypeLike
from ..errors import ArgumentTypeError
from ..planning.matmul import TuneLike
from ..runtime.streams import StreamLike
from .base import BaseLayer
from .calls import forward_call
from .state import Saved
from .warming import WarmupSpec, warm


class Layer(BaseLayer):
    """A layer whose only input is `x`."""

    def _gain_slot(self) -> str | None:
        """Returns the slot of the weight of the norm that is applied to `x`, if there is one."""
        return next((slot for slot in ("gain", "up.gain") if slot in self._roles), None)

    def _norm_names(self) -> tuple[str, ...]:
        return ("norm",) if self._gain_slot() else ()

    def __call__(
        self,
        x: Array,
        *,
        out: Array | None = None,
        out_dtype: DTypeLike = None,
        residual: Array | None = None,
        stream: StreamLike = None,
    ) -> Array:
        """Runs the layer on `x` [..., K]. Returns `out`, or a new array of `x`'s kind, without waiting for the GPU.

        Args:
            out, out_dtype: Where the result goes, and its dtype, by default `x`'s.
            residual: Added after the activation. `out` may be this array.
            stream: A CuPy, torch or cuda-python stream, or its handle. By default the current one of `x`'s library.
        """
        held, pointers, signature = read(self._roles, (x, out, residual, *self._parameters))
        forward_call(self._operation, signature, out_dtype, False).run(held, pointers, stream)
        return held["out"] if out is None else out

    def bind(
        self,
        x: Array,
        *,
        out: Array | None = None,
        out_dtype: DTypeLike = None,
        residual: Array | None = None,
        stream: StreamLike = None,
    ) -> BoundCall:
        """Checks the arguments once, and returns the cheapest way to run them again. Nothing runs yet."""
        reading = read(self._roles, (x, out, residual, *self._parameters))
        return BoundCall(forward_call(self._operation, reading[2], out_dtype, False), reading, out, stream)

    def forward_train(
        self,
        x: Array,
        *,
        out: Array | None = None,
        out_dtype: DTypeLike = None,
        residual: Array | None = None,
        stream: StreamLike = None,
    ) -> tuple[Array, Saved]:
        """Returns the result, and what `backward` needs. Leave `x` and the weights unchanged until then."""
        held, pointers, signature = read(self._roles, (x, out, residual, *self._parameters))
        call = forward_call(self._operation, signature, out_dtype, True)
        call.run(held, pointers, stream)
        kept = {"x": x} | {slot: held[slot] for slot, _ in call.allocators if slot != "out"}
        return held["out"] if out is None else out, self._saved(kept)

    def build(
        self,
        max_rows: int | None = None,
        dtype: DTypeLike = None,
        *,
        rows: Iterable[int] | None = None,
        tune: TuneLike | None = None,
        residual: bool = False,
        out_dtype: DTypeLike = None,
        train: bool = False,
        accumulate: DTypeLike = None,
    ) -> Self:
        """Compiles and plans ahead of the calls: `warm_up` for this layer alone, with the same arguments."""
        warm([(self, WarmupSpec.checked(max_rows, dtype, rows, tune, residual, out_dtype, train, accumulate))])
        return self


def warm_up(
    layers: Iterable[BaseLayer],
    max_rows: int | None = None,
    dtype: DTypeLike = None,
    *,
    rows: Iterable[int] | None = None,
    tune: TuneLike | None = None,
    residual: bool = False,
    out_dtype: DTypeLike = None,
    train: bool = False,
    accumulate: DTypeLike = None,
) -> None:
    """Compiles every kernel that the layers need, on all cores, and plans their calls.

    Afterwards no such call on the current stream compiles, waits for the GPU or grows scratch. Warm-ups add up.

    Args:
        layers: `Linear`s, `Gated`s, `MLP`s and `Experts`. Equal ones cost nothing more.
        max_rows, rows: Every row count up to the former, or just those of the latter.
        dtype, out_dtype: Of `x` and of the result. They default to the weight's.
        tune: In place of the layers' own. "measure" and "exhaustive" tune now, and leave them with "auto".
        residual: Whether the calls will pass one.
        train: For `forward_train` and `backward` too.
        accumulate: The type of the buffers that `backward` will add into.
    """
    warmup = WarmupSpec.checked(max_rows, dtype, rows, tune, residual, out_dtype, train, accumulate)
    given = list(layers) if isinstance(layers, Iterable) else [None]
    if not all(isinstance(layer, BaseLayer) for layer in given):
        raise ArgumentTypeError(
            "layers: pass a list of layers such as lt.Linear; for a model, use pycublaslt.torch.warm_up"
        )
    warm([(layer, warmup) for layer in given])
