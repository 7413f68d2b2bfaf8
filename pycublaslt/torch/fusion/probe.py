"""Watches one call of a block, to learn which of its layers share an input, and what uses each result."""

import collections
import contextlib
from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from .deferred import ADDITIONS, is_idle_dropout

ADDITION, OTHER_USE = "+", "?"  # users of a tensor that are no modules
_ONLY_DESCRIBING = (Tensor.size, Tensor.shape.__get__, Tensor.dtype.__get__, Tensor.device.__get__)


class Probe(TorchFunctionMode):
    """`units` are the names of the modules that a fused call could replace. What happens inside them is not watched."""

    def __init__(self, block: nn.Module, units: Collection[str]) -> None:
        super().__init__()
        self._block, self._units = block, units
        self.calls: dict[str, list[tuple[Any, Any]]] = collections.defaultdict(list)  # a unit's inputs and results
        self._users: dict[int, list[str]] = collections.defaultdict(list)
        self._seen: list[Tensor] = []  # so that no id comes twice
        self._active = [""]  # the modules that have been called and have not returned
        self._strays: set[str] = set()  # those called by another than their parent, which no stand-in would reach

    def users(self, tensor: Tensor) -> list[str]:
        return self._users[id(tensor)]

    def reaches(self, name: str) -> bool:
        return not any(f"{name}.".startswith(f"{stray}.") for stray in self._strays)

    def use(self, arguments: Any, user: str) -> None:
        if not any(name in self._units for name in self._active):
            for tensor in (each for each in tree_leaves(arguments) if isinstance(each, Tensor)):
                self._seen.append(tensor)
                self._users[id(tensor)].append(user)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _ONLY_DESCRIBING and not is_idle_dropout(func, kwargs):
            adds = func in ADDITIONS and not kwargs and all(isinstance(each, Tensor) for each in args)
            self.use((args, kwargs), ADDITION if adds else OTHER_USE)
        return func(*args, **kwargs)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name, module in self._block.named_modules():
                if name:
                    self._follow(name, module, stack)
            with self:
                yield

    def _follow(self, name: str, module: nn.Module, stack: contextlib.ExitStack) -> None:
        def enter(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            is_plain = name not in self._units or (len(args) == 1 and type(args[0]) is Tensor and not kwargs)
            if self._active[-1] != name.rpartition(".")[0] or not is_plain:
                self._strays.add(name)
            if name in self._units:
                self.use((args, kwargs), name if self.reaches(name) else OTHER_USE)
            self._active.append(name)

        def leave(_: nn.Module, args: tuple[Any, ...], result: Any) -> None:
            self._active.pop()
            if name in self._units and self.reaches(name):
                self.calls[name].append((args[0], result))

        stack.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
        stack.enter_context(module.register_forward_hook(leave))
