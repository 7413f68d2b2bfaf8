"""What all layers share. A layer is an operation joined to its parameters."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from .. import dtypes, stored
from ..arguments import count
from ..calls.operands import Array, Operand, common_device, describe, read
from ..calls.torch_state import version_of
from ..dtypes import DType, DTypeLike
from ..errors import ArgumentError, ArgumentTypeError
from ..planning.plan import Plan, views_of
from ..runtime.streams import StreamLike
from ..views import View
from .calls import backward_call
from .operations.base import Operation
from .operations.passes import Pass
from .state import Grads, Saved

# The private attributes of any kind of layer that a pickle holds, with their keys there.
_PICKLED = {
    "_state_bytes": "state_bytes",
    "_is_built": "is_built",
    "_is_quantized": "is_quantized",
    "_norm": "norm",
    "_halves": "halves",
    "_inner": "inner",
    "_top_k": "top_k",
}


class BaseLayer:
    _call_roles: tuple[str, ...] = ("x", "out", "residual")  # of the arrays that a call gives
    name: str
    in_features: int
    out_features: int
    _operation: Operation
    _is_quantized: bool  # of a layer that can be a half

    def __init__(self, name: str | None, parameters: Mapping[str, Array | None]) -> None:
        if not isinstance(name, str | None):
            raise ArgumentTypeError(f"name: got {name!r}; pass a string")
        self.name = type(self).__name__ if name is None else name
        self._set_parameters({slot: array for slot, array in parameters.items() if array is not None})
        self._state_bytes, self._is_built = 0, False

    def _set_parameters(self, slots: Mapping[str, Array]) -> None:
        self._parameters, self._roles = tuple(slots.values()), (*self._call_roles, *slots)

    def _pickled(self, **fields: Any) -> stored.State:
        """Returns the state for a pickle. `fields` must describe the layer's operation."""
        derived = "_operation", "_parameters", "_roles"
        attributes = {name: value for name, value in vars(self).items() if name not in derived}
        return stored.pickled(attributes, _PICKLED, parameters=self._slots(), **fields)

    def _unpickle(self, state: stored.State, upgrade: Callable[[stored.State], stored.State]) -> stored.State:
        """Restores everything but the operation, and returns the state in the current format."""
        state = stored.current(state, upgrade)
        vars(self).update(stored.attributes_in(state, _PICKLED))
        self._set_parameters(state["parameters"])
        return state

    def _gradient_names(self) -> tuple[str, ...]:
        raise NotImplementedError

    def _buffers(self, grads: Grads, needs: Collection[str], prefix: str = "") -> dict[str, Array]:
        """Returns the arrays to accumulate into, by slot."""
        raise NotImplementedError

    def _grads(self, arrays: Mapping[str, Array], prefix: str = "") -> Grads:
        raise NotImplementedError

    def _slots(self, prefix: str = "") -> dict[str, Array]:
        """Returns the layer's parameters by slot."""
        return {prefix + slot: array for slot, array in zip(self._roles[len(self._call_roles) :], self._parameters)}

    def _saved(self, arrays: Mapping[str, Array]) -> Saved:
        """Returns what `backward` needs, with the versions by which it notices a write to a torch tensor."""
        saved = Saved(self, arrays)
        for slot, array in (*arrays.items(), *self._slots().items()):
            if (version := version_of(array)) is not None:
                saved._versions[slot] = version
        return saved

    def _operands(self) -> dict[str, Operand]:
        return describe(read(self._roles[len(self._call_roles) :], self._parameters)[2])

    def _has_quantized_weight(self) -> bool:
        return any(operand.kind == "quantized" for operand in self._operands().values())

    @property
    def dtype(self) -> DType:
        """The weight's dtype; for a quantized one, FP16 if its scales are, else BF16."""
        return next(iter(self._operands().values())).view.dtype

    @property
    def device(self) -> str:
        """The device of the parameters: "cpu" or "cuda:N"."""
        return str(common_device(self._operands()))

    @property
    def is_built(self) -> bool:
        """Whether `build` has run. Calls work without it."""
        return self._is_built

    @property
    def state_bytes(self) -> int:
        """The most scratch that a built pass may use. A stream's layers share it; a layer itself owns no memory."""
        return self._state_bytes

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
        """Computes the gradients that `needs` names, by default all. `out` receives the input's.

        The parameters' buffers in `accumulate_into`, of their own dtype or float32, are added to and returned.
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
        arrays = {"dy": dy, **saved.arrays, **self._slots(), **given}
        for slot, version in saved._versions.items():
            if version_of(arrays[slot]) != version:
                raise ArgumentError(
                    f"{slot} was written after forward_train, so the gradients would be wrong; call backward before "
                    "changing it, or give forward_train a copy"
                )
        held, pointers, signature = read(arrays, arrays.values())
        backward_call(self._operation, signature, wanted, given).run(held, pointers, stream, 1.0, 1.0)
        return self._grads(held | given)

    def _check_needs(self, needs: Iterable[str] | None) -> tuple[str, ...]:
        names = self._gradient_names()
        if needs is None:
            return names
        asked = [needs] if isinstance(needs, str) or not isinstance(needs, Iterable) else list(needs)
        for name in asked:
            if name not in names:
                frozen = ", as a quantized weight is frozen" if self._has_quantized_weight() else ""
                raise ArgumentError(f"needs: {self.name} has no gradient {name!r}{frozen}; choose among {names}")
        return tuple(name for name in names if name in asked)

    def _plans(self, rows: int, dtype: DTypeLike, residual: bool, out_dtype: DTypeLike) -> list[Plan]:
        (work,) = self._passes(self._operation, count("rows", rows), dtype, residual, out_dtype)
        return [product.plan() for product in work.products]

    def _other_inputs(self, rows: int) -> dict[str, View]:
        """Returns the inputs other than `x` of a call with this many rows."""
        return {}

    def _passes(
        self,
        operation: Operation,
        rows: int,
        dtype: DTypeLike,
        residual: bool,
        out_dtype: DTypeLike,
        train: bool = False,
        accumulate: DTypeLike = None,
    ) -> list[Pass]:
        """Returns the passes for contiguous arrays: inference and, with `train`, the forward and backward passes of
        training.
        """
        operands = self._operands()
        device, parameters = common_device(operands), views_of(operands)
        element = next(iter(parameters.values())).dtype if dtype is None else dtypes.dtype(dtype)
        result = element if out_dtype is None else dtypes.dtype(out_dtype, "out_dtype")
        k, n = self.in_features, self.out_features
        inputs = parameters | {"x": View.dense("x", element, (rows, k))} | self._other_inputs(rows)
        addend = {"residual": View.dense("residual", result, (rows, n))} if residual else {}
        inference = Pass(device, inputs | addend)
        operation.forward(inference, result, False)
        if not train:
            return [inference]

        forward = Pass(device, inputs | addend)
        operation.forward(forward, result, True)
        kept = {view.slot: view for view in forward.results if view.slot != "out"}
        if accumulate is not None:
            for slot, view in parameters.items():
                kept[f"{slot}_grad"] = View.dense(f"{slot}_grad", dtypes.dtype(accumulate, "accumulate"), view.shape)
        backward = Pass(device, inputs | kept | {"dy": View.dense("dy", result, (rows, n))})
        operation.backward(backward, self._gradient_names())
        return [inference, forward, backward]
