"""Evaluates a module's forward pass from its syntax tree, on small CPU tensors.

Only straight-line arithmetic is understood. A branch on a shape or on a value, an assignment to an attribute, and a
call of anything but the allowed operations are not. So a function that it can evaluate has no side effects, and does
the same for every input of one dtype. Everything else that it reads is recorded, so that it can be guarded.
"""

import ast
import builtins
import functools
import inspect
import math
import operator
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..hooks import has_hooks
from ..names import inside
from .reads import Reads
from .syntax import syntax_of

CASTS = {"dtype", "to", "float", "type_as", "contiguous"}
ELEMENTWISE = {"add", "mul", "pow", "square", "sqrt", "rsqrt", "tanh", "erf", "sigmoid", "silu", "gelu", "relu"}
REARRANGING = {"view", "reshape", "expand", "flatten", "unsqueeze", "transpose", "permute", "chunk", "split"}
REARRANGING |= {"cat", "stack", "repeat_interleave"}
SELECTING = {"softmax", "max", "sum", "topk", "gather", "scatter", "scatter_", "masked_fill", "zeros_like"}
_OTHERS = {"type", "bool", "mean", "rms_norm", "clamp", "linear", "matmul", "bmm", "t"}
# By identity, since a function that has been put in the place of one of these may do anything.
_FUNCTION_NAMES = {
    id(getattr(library, name)): name
    for library in (torch, F, Tensor, math)
    for name in (*CASTS, *ELEMENTWISE, *REARRANGING, *SELECTING, *_OTHERS)
    if callable(getattr(library, name, None))
}
_DROPOUT = F.dropout
_PLAIN = (bool, int, float, str, type(None), torch.dtype)
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: operator.pow,
    ast.MatMult: operator.matmul,
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.In: lambda item, items: item in items,
}


class NotUnderstoodError(Exception):
    """The code does something that the interpreter cannot vouch for."""


_FAILURES = NotUnderstoodError, ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError


@dataclass(frozen=True)
class Place:
    """Stands for the module with this path."""

    path: str


@dataclass
class Frame:
    function: FunctionType
    variables: dict[str, Any]


def is_plain(value: Any) -> bool:
    return type(value) in _PLAIN or (type(value) is tuple and all(map(is_plain, value)))


def checked(value: Any, is_allowed: bool) -> Any:
    if not is_allowed:
        raise NotUnderstoodError
    return value


def _operand(value: Any) -> Any:
    return checked(value, type(value) is Tensor or is_plain(value))


def _plain(value: Any) -> Any:
    return checked(value, is_plain(value))


class Interpreter:
    """Evaluates code of `modules`, which are by path, as it runs in evaluation mode.

    `operations` names the functions, methods and attributes of tensors that the code may use. `stand_ins` gives, by
    path, a tensor for a parameter, or a function to call in place of a module.
    """

    def __init__(
        self,
        modules: Mapping[str, nn.Module],
        operations: Collection[str] = (),
        stand_ins: Mapping[str, Any] | None = None,
    ) -> None:
        self._modules, self._operations, self._stand_ins = modules, operations, stand_ins or {}
        self.reads = Reads()
        self.numbers: set[float] = set()  # every one that the code has written out or read

    def result_of(self, callee: Any, *args: Any) -> Any:
        """Returns the result of a function or a `Place`, or None if it is not understood or does not take `args`."""
        try:
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                return self._call(callee, list(args), {})
        except _FAILURES:
            return None

    def global_named(self, function: FunctionType, name: str) -> Any:
        """Returns the value of a variable that is not local to a function."""
        if name in (free := function.__code__.co_freevars):
            return self.attribute((function.__closure__ or ())[free.index(name)], "cell_contents")
        if name not in function.__globals__:
            self.reads.add(self.reads.of_dicts, function.__globals__, name)
            return self._item(vars(builtins), name)
        return self._item(function.__globals__, name)

    def attribute(self, owner: Any, name: str) -> Any:
        """Returns an attribute. A submodule comes as a `Place`, and a module's method as a partial."""
        if name == "shape" and any(owner is each for each in self._stand_ins.values()):
            return tuple(owner.shape)  # a parameter's, which no input changes
        if type(owner) is Tensor:
            checked(None, name in self._operations)
            return getattr(owner, name) if name in ("dtype", "T") else functools.partial(getattr(Tensor, name), owner)
        if isinstance(owner, Place):
            return self._module_attribute(owner, name)
        checked(None, hasattr(owner, name))
        value = getattr(owner, name)
        self.reads.add(self.reads.of_objects, owner, name, value)
        return checked(value, not isinstance(value, Tensor | nn.Module | MethodType))

    def definition_of(self, function: Any) -> ast.FunctionDef:
        """Returns a function's syntax tree, and records the read of its code, which a reloader replaces in place."""
        if (definition := syntax_of(function)) is None:
            raise NotUnderstoodError
        self.attribute(function, "__code__")
        return definition

    def forward_of(self, place: Place) -> Any:
        """Returns what calling a module calls, provided that nothing stands in between."""
        module = self._modules[place.path]
        checked(None, type(module).__call__ is nn.Module.__call__ and not has_hooks(module))
        return self.attribute(place, "forward")

    def _module_attribute(self, place: Place, name: str) -> Any:
        module, path = self._modules[place.path], inside(place.path, name)
        if name == "training":
            self.reads.assume_evaluation()
            return False
        if isinstance(self._stand_ins.get(path), Tensor):
            return self._stand_ins[path]
        checked(None, not isinstance(getattr(type(module), name, None), property) and hasattr(module, name))
        value = getattr(module, name)
        if isinstance(value, nn.Module):
            return checked(Place(path), self._modules.get(path) is value)
        if isinstance(value, MethodType) and value.__self__ is module:
            self.reads.add(self.reads.of_modules, place.path, name, value.__func__)
            if name not in vars(module):  # torch's compiler guards a method only if it is read from the class
                self.reads.add(self.reads.of_objects, type(module), name, value.__func__)
            return functools.partial(value.__func__, place)
        self.reads.add(self.reads.of_modules, place.path, name, value)
        return checked(value, is_plain(value) or not isinstance(value, Tensor | MethodType | tuple))

    def _item(self, container: Any, key: Any) -> Any:
        if type(container) is Tensor:  # only a slice of the last axis means the same for every shape
            return container[checked(key, type(key) is tuple and [*map(type, key)] == [type(...), slice])]
        if type(container) is dict:
            value = container[_plain(key)]
            self.reads.add(self.reads.of_dicts, container, key, value)
            return checked(value, not isinstance(value, Tensor | nn.Module))
        return checked(container, type(container) is tuple)[_plain(key)]

    def _call(self, callee: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
        if type(callee) is functools.partial:
            return self._call(callee.func, [*callee.args, *args], callee.keywords | keywords)
        if isinstance(callee, Place):
            if callee.path in self._stand_ins:
                return self._stand_ins[callee.path](*args, **keywords)
            return self._call(self.forward_of(callee), args, keywords)
        if callee is _DROPOUT:
            arguments = inspect.signature(callee).bind(*args, **keywords).arguments
            return checked(arguments["input"], arguments.get("training") is False)
        if (name := _FUNCTION_NAMES.get(id(callee), "")) in self._operations:
            return self._operate(name, callee, args, keywords)
        definition = self.definition_of(callee)
        bound = inspect.signature(callee, follow_wrapped=False).bind(*args, **keywords)
        bound.apply_defaults()
        return self._run(definition.body, Frame(callee, dict(bound.arguments)))

    def _operate(self, name: str, function: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
        return function(*map(_operand, args), **{keyword: _operand(value) for keyword, value in keywords.items()})

    def _run(self, statements: list[ast.stmt], frame: Frame) -> Any:
        """Returns the function's result, or None if these statements do not return."""
        for statement in statements:
            match statement:
                case ast.Return(value) if value:
                    result = self._evaluate(value, frame)
                    return checked(result, result is not None)
                case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                    self._assign(target, self._evaluate(value, frame), frame)
                case ast.If(test, body, otherwise):
                    result = self._run(body if _plain(self._evaluate(test, frame)) else otherwise, frame)
                    if result is not None:
                        return result
                case ast.Expr(ast.Constant()) | ast.Pass():
                    pass
                case _:
                    self._run_other(statement, frame)
        return None

    def _run_other(self, statement: ast.stmt, frame: Frame) -> None:
        raise NotUnderstoodError

    def _assign(self, target: ast.expr, value: Any, frame: Frame) -> None:
        match target:
            case ast.Name(name):
                frame.variables[name] = value
            case ast.Tuple(targets) if isinstance(value, tuple):
                for each, item in zip(targets, value, strict=True):
                    self._assign(each, item, frame)
            case _:
                raise NotUnderstoodError

    def _evaluate(self, node: ast.expr, frame: Frame) -> Any:
        value = self._value_of(node, frame)
        if type(value) in (int, float):
            self.numbers.add(value)
        return value

    def _value_of(self, node: ast.expr, frame: Frame) -> Any:
        evaluate = functools.partial(self._evaluate, frame=frame)
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name) if name in frame.function.__code__.co_varnames:
                return frame.variables[name]
            case ast.Name(name):
                return self.global_named(frame.function, name)
            case ast.Attribute(ast.Call(ast.Name("super"), []), name):
                place = next(iter(frame.variables.values()))
                order = type(self._modules[place.path]).__mro__
                later = order[order.index(self.global_named(frame.function, "__class__")) + 1 :]
                owner = next((kind for kind in later if name in vars(kind)), None)
                return functools.partial(self.attribute(owner, name), place)
            case ast.Attribute(owner, name):
                return self.attribute(evaluate(owner), name)
            case ast.Subscript(container, key):
                return self._item(evaluate(container), evaluate(key))
            case ast.Slice():
                return slice(*(part and _plain(evaluate(part)) for part in (node.lower, node.upper, node.step)))
            case ast.Tuple(items) | ast.List(items):
                return tuple(map(evaluate, items))
            case ast.Call(callee, args, keywords) if all(each.arg for each in keywords):
                function, positional = evaluate(callee), [*map(evaluate, args)]
                return self._call(function, positional, {each.arg: evaluate(each.value) for each in keywords})  # type: ignore[misc]
            case ast.BinOp(left, sign, right):
                return _OPERATORS[type(sign)](_operand(evaluate(left)), _operand(evaluate(right)))
            case ast.UnaryOp(ast.Not(), operand):
                return not _plain(evaluate(operand))
            case ast.UnaryOp(sign, operand):
                return _OPERATORS[type(sign)](_operand(evaluate(operand)))
            case ast.Compare(left, [ast.Is() | ast.IsNot() as sign], [ast.Constant(None)]):
                return (evaluate(left) is None) == isinstance(sign, ast.Is)
            case ast.Compare(left, [sign], [right]):
                return _OPERATORS[type(sign)](_plain(evaluate(left)), _plain(evaluate(right)))
            case ast.BoolOp(sign, [*firsts, last]):
                for value in map(_plain, map(evaluate, firsts)):
                    if bool(value) == isinstance(sign, ast.Or):
                        return value
                return evaluate(last)
            case ast.IfExp(test, body, otherwise):
                return evaluate(body if _plain(evaluate(test)) else otherwise)
        raise NotUnderstoodError
