"""Runs torch's operators on tensors whose values are only a copy, such as a dequantized weight and its views."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..calls.torch_private import no_torch_function, on_memory_of, tree_leaves, tree_map


class CopiedValues(Tensor):
    """A tensor without memory of its own. Operators get `_dense()`, and `_write` hears when they have changed that."""

    __torch_function__ = no_torch_function

    def _dense(self) -> Tensor:
        raise NotImplementedError

    def _write(self, values: Tensor) -> None:
        raise NotImplementedError

    def _writer(self, values: Tensor) -> Any:
        """Returns any function that a view of `values`, a result of `_dense`, calls after it has been written."""
        raise NotImplementedError

    def _shortcut(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs an operator that needs no copy of the values, or returns NotImplemented."""
        return NotImplemented

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        given = {id(each): each for each in tree_leaves((args, kwargs)) if isinstance(each, CopiedValues)}
        with torch.no_grad():  # autograd has already recorded the operator
            if (result := next(iter(given.values()))._shortcut(func, args, kwargs)) is NotImplemented:
                result = func.decompose(*args, **kwargs)  # in inference mode, composite operators arrive whole
            return _on_values(func, args, kwargs, given) if result is NotImplemented else result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._dense().clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._dense().clone()

    def tolist(self) -> list[Any]:
        return self._dense().tolist()

    def numpy(self, *, force: bool = False) -> np.ndarray:
        array = self._dense().numpy(force=force)
        array.flags.writeable = False
        return array


class DenseView(CopiedValues):
    """A view of a quantized weight's dequantized values, such as one row. A write to it reaches the weight."""

    _tensor: Tensor
    _on_write: Any

    @classmethod
    def of(cls, tensor: Tensor, on_write: Any) -> "DenseView":
        view = on_memory_of(cls, tensor)  # `scatter` reads its inputs' memory without a dispatch
        view._tensor, view._on_write = tensor, on_write
        return view

    def data_ptr(self) -> int:
        """Hides the memory from kernels, since what they wrote there would not reach the weight."""
        return 0

    def _dense(self) -> Tensor:
        return self._tensor

    def _write(self, values: Tensor) -> None:
        self._on_write()

    def _writer(self, values: Tensor) -> Any:
        return self._on_write

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._tensor)


def _on_values(func: Any, args: Any, kwargs: dict[str, Any], given: dict[int, CopiedValues]) -> Any:
    values = {key: each._dense() for key, each in given.items()}
    dense_args, dense_kwargs = tree_map(lambda item: values.get(id(item), item), (args, kwargs))
    result = func(*dense_args, **dense_kwargs)
    if func.is_view and id(args[0]) in given and type(dense_args[0]) is Tensor:  # a tracer's tensors are never written
        on_write = args[0]._writer(dense_args[0])
        return tree_map(functools.partial(DenseView.of, on_write=on_write), result) if on_write else result
    written = tree_leaves(args) if func.namespace == "c10d" else []  # collectives do not declare what they write
    if written and hasattr(work := tree_leaves(result)[-1], "wait"):
        work.wait()
    named = dict(zip((each.name for each in func._schema.arguments), args)) | kwargs
    for argument in func._schema.arguments:
        if argument.alias_info and argument.alias_info.is_write:
            written += tree_leaves(named.get(argument.name))
    for key in given.keys() & set(map(id, written)):
        given[key]._write(values[key])
    originals = {id(values[key]): each for key, each in given.items()}
    return tree_map(lambda item: originals.get(id(item), item), result)
