"""An interpreter that also evaluates code which reshapes and selects, as attention and routers do.

Such code reads shapes and dtypes. It gets those that vary between calls as `Opaque` values, which it can pass to an
operation but cannot branch on or compute with. So it still does the same for every batch, length and dtype.
"""

import ast
import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .interpreter import CASTS, REARRANGING, SELECTING, Frame, Interpreter, Place, checked, is_plain

# A probe must have these sizes on the axes that vary. Any multiple of one of them counts as such an axis.
BATCH, LENGTH = 11, 13
_OPERATIONS = {*CASTS, *REARRANGING, *SELECTING, "type", "bool", "add", "mul", "tanh", "sigmoid", "linear", "matmul"}
_TAKING_SIZES = ("view", "reshape", "expand")
_IN_PLACE = {ast.Add: operator.iadd, ast.Sub: operator.isub, ast.Mult: operator.imul, ast.Div: operator.itruediv}


@dataclass(frozen=True, eq=False)
class Opaque:
    """A value that the code may only pass on. Without one, no operation accepts it."""

    value: Any = None


@dataclass(frozen=True, eq=False)
class StandIn:
    """A function that the code may call, and that is run as it is."""

    function: Callable[..., Any]


def _size(size: int) -> int | Opaque:
    return size if size % BATCH and size % LENGTH else Opaque(size)


def _argument(value: Any, may_be_size: bool) -> Any:
    if isinstance(value, Opaque):
        is_allowed = isinstance(value.value, torch.dtype | torch.device) or (may_be_size and type(value.value) is int)
        return checked(value.value, is_allowed)
    if type(value) is tuple:
        return tuple(_argument(each, may_be_size) for each in value)
    return checked(value, type(value) is Tensor or is_plain(value))


class ShapeInterpreter(Interpreter):
    def __init__(self, modules: Mapping[str, nn.Module], stand_ins: Mapping[str, Any]) -> None:
        super().__init__(modules, _OPERATIONS, stand_ins)
        self.result_dtypes: dict[str, torch.dtype] = {}  # by operation, that of its first result

    def attribute(self, owner: Any, name: str) -> Any:
        if type(owner) is Tensor and name in ("shape", "size"):
            shape = tuple(map(_size, owner.shape))
            return shape if name == "shape" else StandIn(lambda dim=None: shape if dim is None else shape[dim])
        if type(owner) is Tensor and name in ("dtype", "device"):
            return Opaque(getattr(owner, name))
        if type(owner).__module__ == "torch.return_types":
            return getattr(owner, checked(name, name in ("values", "indices")))
        return super().attribute(checked(owner, not isinstance(owner, Opaque)), name)

    def _item(self, container: Any, key: Any) -> Any:
        if type(container) is Tensor:
            return container[checked(key, _suits_every_size(container, key if type(key) is tuple else (key,)))]
        if isinstance(container, tuple):
            return container[checked(key, type(key) in (int, slice))]
        return super()._item(container, key)

    def _call(self, callee: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
        if isinstance(callee, StandIn):
            return callee.function(*args, **keywords)
        if callee is getattr and not keywords:
            return self._attribute_or_default(*args)
        if callee is float:
            return float(*checked(args, is_plain(tuple(args))))
        return super()._call(callee, args, keywords)

    def _attribute_or_default(self, owner: Any, name: str, *default: Any) -> Any:
        is_module = isinstance(owner, Place)
        if not default or hasattr(self._modules[owner.path] if is_module else owner, name):
            return self.attribute(owner, name)
        checked(None, not isinstance(owner, Tensor | Opaque))
        if is_module:
            self.reads.add(self.reads.of_modules, owner.path, name)
        else:
            self.reads.add(self.reads.of_objects, owner, name)
        return default[0]

    def _operate(self, name: str, function: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
        plain = functools.partial(_argument, may_be_size=name in _TAKING_SIZES)
        result = function(*map(plain, args), **{keyword: plain(value) for keyword, value in keywords.items()})
        if type(result) is Tensor:
            self.result_dtypes.setdefault(name, result.dtype)
        return result

    def _run_other(self, statement: ast.stmt, frame: Frame) -> None:
        match statement:
            case ast.Expr(value):
                self._evaluate(value, frame)
            case ast.AugAssign(ast.Name(name), sign, value):
                operands = (_argument(each, False) for each in (frame.variables[name], self._evaluate(value, frame)))
                frame.variables[name] = _IN_PLACE[type(sign)](*operands)
            case _:
                super()._run_other(statement, frame)

    def _spread(self, nodes: list[ast.expr], frame: Frame) -> list[Any]:
        items: list[Any] = []
        for node in nodes:
            value = self._evaluate(node.value if isinstance(node, ast.Starred) else node, frame)
            items += checked(value, type(value) is tuple) if isinstance(node, ast.Starred) else [value]
        return items

    def _value_of(self, node: ast.expr, frame: Frame) -> Any:
        match node:
            case ast.Tuple(items) | ast.List(items):
                return tuple(self._spread(items, frame))
            case ast.Call(callee, args, keywords):
                function, positional = self._evaluate(callee, frame), self._spread(args, frame)
                named: dict[str, Any] = {}
                for keyword in keywords:
                    value = self._evaluate(keyword.value, frame)
                    named.update({keyword.arg: value} if keyword.arg else checked(value, type(value) is dict))
                return self._call(function, positional, named)
            case ast.UnaryOp(ast.Invert(), operand):
                return ~_argument(self._evaluate(operand, frame), False)
            case ast.BinOp(left, ast.Mult(), right):
                factors = self._evaluate(left, frame), self._evaluate(right, frame)
                is_size = any(isinstance(each, Opaque) for each in factors) and Tensor not in map(type, factors)
                product = operator.mul(*_argument(factors, is_size))
                return Opaque(product) if is_size else product
        return super()._value_of(node, frame)


def _suits_every_size(tensor: Tensor, key: tuple[Any, ...]) -> bool:
    """Whether an index only adds axes, or slices a last axis whose size is fixed."""
    if len(key) == 2 and key[0] is ... and type(key[1]) is slice:
        return type(_size(tensor.shape[-1])) is int
    return all(each is None or each is ... or (type(each) is slice and each == slice(None)) for each in key)
