"""Notices changes to the Python objects that a model's forward pass reads, between the steps of one `generate` call."""

import functools
import gc
import inspect
import itertools
import operator
from collections.abc import Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn


def classes_of(modules: Sequence[nn.Module]) -> set[type]:
    """Returns the modules' classes and their bases, except for those that every module has."""
    return {base for kind in set(map(type, modules)) for base in kind.__mro__} - {nn.Module, object}


def methods_of(classes: set[type]) -> list[FunctionType]:
    return [member for kind in classes for member in vars(kind).values() if isinstance(member, FunctionType)]


@functools.lru_cache(4096)
def _named_globals(method: FunctionType, code: CodeType) -> list[tuple[dict[str, Any], str]]:
    """Returns the globals that a method names, each with its namespace. `code` only keeps the cache up to date."""
    inner = inspect.unwrap(method)
    # The globals of torch and pycublaslt include caches, which change without changing any result.
    if not isinstance(inner, FunctionType) or str(inner.__module__).startswith(("torch.", "pycublaslt.")):
        return []
    return [(inner.__globals__, name) for name in inner.__code__.co_names if name in inner.__globals__]


class ModelState:
    """A snapshot of the modules' attributes, their classes' members, and the globals that their methods name.

    It also holds the items or attributes of those objects, and the versions of the CPU tensors among the attributes.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._tables: list[Any] = [*map(vars, modules), *(module._buffers for module in modules)]
        self._copies = [table.copy() for table in self._tables]
        self._classes = classes_of(modules)
        named = (_named_globals(method, method.__code__) for method in methods_of(self._classes))
        self._globals = [each for pairs in named for each in pairs]
        self._objects = self._read()
        attributes = itertools.chain.from_iterable(map(dict.values, self._tables))
        tensors = [each for each in attributes if type(each) is Tensor]
        self._cpu_tensors = [tensor for tensor in tensors if tensor.is_cpu and not tensor.is_inference()]
        self._versions = [tensor._version for tensor in self._cpu_tensors]

    def _read(self) -> list[object]:
        members = [member for kind in self._classes for member in vars(kind).values()]
        named = [namespace.get(name) for namespace, name in self._globals]
        attributes = list(itertools.chain.from_iterable(map(dict.values, self._tables)))
        attributes += [each for each in named if not isinstance(each, FunctionType | ModuleType | type)]
        # The garbage collector lists what any kind of object refers to, and much faster than a loop in Python could.
        inner = gc.get_referents(*attributes)
        tables = {id(each): each for each in filter(dict.__instancecheck__, inner)}  # many modules share one config
        return members + named + attributes + inner + gc.get_referents(*tables.values())

    def has_changed(self) -> bool:
        objects = self._read()
        if len(objects) != len(self._objects) or not all(map(operator.is_, objects, self._objects)):
            return True
        return self._versions != [tensor._version for tensor in self._cpu_tensors]

    def restore(self) -> None:
        """Undoes assignments to the modules' attributes, such as a tensor whose kernel was recorded but never ran."""
        for table, copy in zip(self._tables, self._copies):
            table.update(copy)
            for name in table.keys() - copy.keys():
                del table[name]
