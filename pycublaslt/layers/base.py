"""The methods that all layers share. A subclass says what its passes consist of."""

import sys
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Self

from .. import dtypes
from ..calls.bound import BoundCall
from ..calls.call import Call
from ..calls.frameworks import framework_of
from ..calls.operands import Array, Operand, Signature, common_device, describe, read
from ..dtypes import DType, DTypeLike
from ..errors import ArgumentError, ArgumentTypeError
from ..planning.cache import bucket_rows, bucket_tops
from ..planning.candidates import prepare_for_similar
from ..planning.matmul import TuneLike
from ..planning.plan import views_of
from ..planning.planner import Tune, memos, parse_tune
from ..problem.request import count
from ..quant import captures
from ..runtime import scratch
from ..runtime.devices import using
from ..runtime.store import Memo
from ..runtime.streams import StreamLike
from ..views import View
from .passes import Pass
from .state import Grads, Saved

# Calls hold no arrays, so equal layers share them.
_calls: Memo[tuple[Hashable, ...], Call] = Memo(8192)
memos.append(_calls)


class Layer:
    name: str
    in_features: int
    out_features: int
    _tune: Tune
    _settings: Hashable  # all that decides a pass, apart from its arrays and `_tune`
    _in_torch_operator = False  # as in `Call`

    def __init__(self, name: str | None, parameters: Mapping[str, Array | None]) -> None:
        if not isinstance(name, str | None):
            raise ArgumentTypeError(f"name: got {name!r}; pass a string")
        self.name = type(self).__name__ if name is None else name
        present = {slot: array for slot, array in parameters.items() if array is not None}
        self._parameters, self._roles = tuple(present.values()), ("x", "out", "residual", *present)
        self._state_bytes, self._is_built = 0, False

    def _forward(self, work: Pass, out_dtype: DType | None, train: bool) -> None:
        raise NotImplementedError

    def _backward(self, work: Pass, needs: Collection[str]) -> None:
        raise NotImplementedError

    def _gradient_names(self) -> tuple[str, ...]:
        raise NotImplementedError

    def _buffers(self, grads: Grads, needs: Collection[str]) -> dict[str, Array]:
        """The arrays to accumulate into, by slot."""
        raise NotImplementedError

    def _grads(self, arrays: Mapping[str, Array]) -> Grads:
        raise NotImplementedError

    def _operands(self) -> dict[str, Operand]:
        return describe(read(self._roles[3:], self._parameters)[2])

    @property
    def dtype(self) -> DType:
        """The weight's type; for a quantized one, FP16 if its scales are, else BF16."""
        return next(iter(self._operands().values())).view.dtype

    @property
    def device(self) -> str:
        return str(common_device(self._operands()))

    @property
    def is_built(self) -> bool:
        return self._is_built

    @property
    def state_bytes(self) -> int:
        """The most scratch that a built pass may use. A stream's layers share it; a layer itself owns no memory."""
        return self._state_bytes

    def __call__(
        self,
        x: Array,
        *,
        out: Array | None = None,
        out_dtype: DTypeLike = None,
        residual: Array | None = None,
        stream: StreamLike = None,
    ) -> Array:
        """The layer on `x` [..., K], plus `residual`. `out` may be `residual`."""
        held, pointers, signature = read(self._roles, (x, out, residual, *self._parameters))
        self._forward_call(signature, out_dtype, False).run(held, pointers, stream)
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
        return BoundCall(self._forward_call(reading[2], out_dtype, False), reading, out, stream)

    def forward_train(
        self,
        x: Array,
        *,
        out: Array | None = None,
        out_dtype: DTypeLike = None,
        residual: Array | None = None,
        stream: StreamLike = None,
    ) -> tuple[Array, Saved]:
        """The result, and what `backward` needs. Leave `x` and the weights unchanged until then."""
        held, pointers, signature = read(self._roles, (x, out, residual, *self._parameters))
        call = self._forward_call(signature, out_dtype, True)
        call.run(held, pointers, stream)
        kept = {"x": x} | {slot: held[slot] for slot, _ in call.allocators if slot != "out"}
        return held["out"] if out is None else out, Saved(self, kept)

    def backward(
        self,
        dy: Array,
        saved: Saved,
        *,
        needs: Iterable[str] | None = None,
        accumulate_into: Grads | None = None,
        out: Array | None = None,
        stream: StreamLike = None,
    ) -> Grads:
        """The gradients named in `needs`, by default all. `out` receives the input's.

        The parameters' buffers in `accumulate_into`, of their own type or float32, are added to and returned.
        """
        if not isinstance(saved, Saved) or saved.layer is not self:
            raise ArgumentError(
                f"saved does not come from this layer, {self.name}; pass what its forward_train returned"
            )
        wanted = self._check_needs(needs)
        if not isinstance(accumulate_into, Grads | None):
            raise ArgumentTypeError(f"accumulate_into: got {type(accumulate_into).__name__}; pass lt.Grads")
        if out is not None and "input" not in wanted:
            raise ArgumentError('out receives the input\'s gradient, which needs leaves out; add "input" to it')
        if dy is None:
            raise ArgumentTypeError("dy: got None; pass an array")
        given = self._buffers(accumulate_into or Grads(), wanted) | ({} if out is None else {"out": out})
        arrays = {"dy": dy, **saved.arrays, **dict(zip(self._roles[3:], self._parameters)), **given}
        held, pointers, signature = read(arrays, arrays.values())
        key = self._tune, self._settings, wanted, signature
        call = _calls.get(key) or self._admit(key, signature, given, lambda work: self._backward(work, wanted))
        call.run(held, pointers, stream, 1.0, 1.0)
        return self._grads(held | given)

    def _check_needs(self, needs: Iterable[str] | None) -> tuple[str, ...]:
        names = self._gradient_names()
        if needs is None:
            return names
        asked = [needs] if isinstance(needs, str) or not isinstance(needs, Iterable) else list(needs)
        for name in asked:
            if name not in names:
                frozen = ", as a quantized weight is frozen" * any(
                    o.view.packed is not None for o in self._operands().values()
                )
                raise ArgumentError(f"needs: {self.name} has no gradient {name!r}{frozen}; choose among {names}")
        return tuple(name for name in names if name in asked)

    def _forward_call(self, signature: Signature, out_dtype: DTypeLike, train: bool) -> Call:
        element = None if out_dtype is None else dtypes.dtype(out_dtype, "out_dtype")
        key = self._tune, self._settings, element, train, signature
        if call := _calls.get(key):
            return call
        if signature[0][0] != "x":
            raise ArgumentTypeError("x: got None; pass an array")
        return self._admit(key, signature, ["out"], lambda work: self._forward(work, element, train))

    def _admit(
        self, key: tuple[Hashable, ...], signature: Signature, writes: Collection[str], assemble: Callable[[Pass], None]
    ) -> Call:
        operands = describe(signature)
        work = Pass(common_device(operands), views_of(operands))
        with using(work.device):
            assemble(work)
        dense = [role for role, operand in operands.items() if role == "weight" and operand.kind == "torch"]
        in_place, on_capture = [("out", "residual")], captures.recorder_for([p._problem for p in work.plans], dense)
        call = Call(
            work.program(), work.device, operands, writes, work.results, in_place, self._in_torch_operator, on_capture
        )
        return _calls.keep(key, call)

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
        """Plans every bucket up to `max_rows`, or just `rows`, for an `x` of `dtype`, by default the weight's.

        Afterwards no such call on the current stream compiles, waits or grows scratch. Builds add up.
        `train` plans the backward pass too, and `accumulate` its form that adds into buffers of that type.
        """
        if (max_rows is None) == (rows is None):
            raise ArgumentError("max_rows, rows: give exactly one, as in build(max_rows=4096) or build(rows=[1, 16])")
        if not isinstance(rows, Iterable | None):
            raise ArgumentTypeError(f"rows: got {rows!r}; pass a list of row counts")
        operands = self._operands()
        device, kinds = common_device(operands), {operand.kind for operand in operands.values()}
        quantized = "packed" in kinds
        counts = (
            bucket_tops(count("max_rows", max_rows), quantized)
            if rows is None
            else [count("rows", item) for item in rows]
        )
        mode = None if tune is None else parse_tune(tune)
        if rows is None:  # small and odd counts may take other kernels and copies than the buckets' tops
            counts += [size for size in (2, 3, counts[-1] - 1) if 0 < size < counts[-1]]
        if accumulate is not None and not train:
            raise ArgumentError("accumulate concerns the backward pass; pass train=True too")
        passes = [
            (work, bucket_rows(size, quantized) if rows is None else range(0))
            for size in counts
            for work in self._passes(operands, size, dtype, residual, out_dtype, train, mode, accumulate)
        ]
        if mode is not None:
            self._retune("auto" if mode in ("measure", "exhaustive") else mode)
        for work, others in passes:
            with using(work.device):
                alike = [prepare_for_similar(plan._problem, plan._decision.choice, others) for plan in work.plans]
            self._state_bytes = max(self._state_bytes, work.program(max(alike, default=0)).scratch_bytes)
        if not device.is_host:
            if quantized and "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
                kinds.add("torch")  # a quantized weight does not tell whose arrays will come
            for stream in {framework_of(kind, device.ordinal).stream_getter(device.ordinal)() for kind in kinds}:
                scratch.reserve(device, stream, self._state_bytes)
        self._is_built = True
        return self

    def _retune(self, tune: Tune) -> None:
        self._tune = tune

    def _passes(
        self,
        operands: Mapping[str, Operand],
        rows: int,
        dtype: DTypeLike,
        residual: bool,
        out_dtype: DTypeLike,
        train: bool = False,
        tune: Tune | None = None,
        accumulate: DTypeLike = None,
    ) -> list[Pass]:
        """For contiguous arrays: inference, and with `train` also both passes of training."""
        device, parameters = common_device(operands), views_of(operands)
        element = self.dtype if dtype is None else dtypes.dtype(dtype)
        result = element if out_dtype is None else dtypes.dtype(out_dtype, "out_dtype")
        k, n = self.in_features, self.out_features
        inputs = parameters | {"x": View.dense("x", element, (rows, k))}
        addend = {"residual": View.dense("residual", result, (rows, n))} if residual else {}
        passes = []
        with using(device):
            for training in (False, True)[: 1 + bool(train)]:
                passes.append(Pass(device, inputs | addend, tune))
                self._forward(passes[-1], result, training)
            if train:
                kept = {view.slot: view for view in passes[-1].results if view.slot != "out"}
                if accumulate is not None:
                    buffers = (
                        View.dense(f"{slot}_grad", dtypes.dtype(accumulate, "accumulate"), view.shape)
                        for slot, view in parameters.items()
                    )
                    kept |= {view.slot: view for view in buffers}
                passes.append(Pass(device, inputs | kept | {"dy": View.dense("dy", result, (rows, n))}, tune))
                self._backward(passes[-1], self._gradient_names())
        return passes
