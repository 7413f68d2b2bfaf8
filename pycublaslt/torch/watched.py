"""The entries of a quantized weight's `state_dict`: copies with real memory, into which torch's loaders may write."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..calls.torch_private import disable_subclasses, is_alias_of, tree_leaves, tree_map

# Hears of each write afterwards, and whether it only copied in values of the same dtype.
OnWrite: TypeAlias = Callable[[bool], None]

_COPIES = {"copy_", "_foreach_copy_", "__setitem__", "broadcast", "scatter", "recv", "irecv"}


class Watched(Tensor):
    """A tensor that reports writes to itself and to its views. Its copies and pickles are plain tensors."""

    _on_write: OnWrite

    @classmethod
    def of(cls, tensor: Tensor, on_write: OnWrite) -> "Watched":
        """Wraps a tensor. That needs a version counter, so it must not have been made in inference mode."""
        with torch.inference_mode(False):
            watched = tensor.as_subclass(cls)
        watched._on_write = on_write
        return watched

    def plain(self) -> Tensor:
        with disable_subclasses():
            return self.detach()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.plain().clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.plain())

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        watched = [each for each in tensors if isinstance(each, Watched) and hasattr(each, "_on_write")]
        with disable_subclasses():
            result, written = _run(func, args, kwargs or {}, watched)
            copied = getattr(func, "__name__", "") in _COPIES
            for each in written:
                same_kind = {other.is_floating_point() for other in tensors} == {each.is_floating_point()}
                each._on_write(copied and (same_kind or func.__name__ == "_foreach_copy_"))
            return tree_map(lambda item: _watched_if_view(item, watched), result) if holds_tensors(result) else result


def _run(func: Any, args: Any, kwargs: Any, watched: list[Watched]) -> tuple[Any, list[Watched]]:
    """Returns the result, and the tensors that were written."""
    if not (getattr(func, "__module__", None) or "").startswith("torch.distributed"):
        versions = [each._version for each in watched]
        result = func(*args, **kwargs)
        return result, [each for each, version in zip(watched, versions) if each._version != version]
    before = [each.clone() for each in watched]  # collectives move no version counter
    result = func(*args, **kwargs)
    if hasattr(result, "wait"):
        result.wait()
    return result, [each for each, old in zip(watched, before) if not torch.equal(each, old)]


def holds_tensors(result: Any) -> bool:
    first = result[0] if type(result) in (list, tuple) and result else result
    return isinstance(first, Tensor)


def _watched_if_view(item: Any, watched: list[Watched]) -> Any:
    if type(item) is Tensor and not item.is_inference():
        for each in watched:
            if is_alias_of(item, each):
                return Watched.of(item, each._on_write)
    return item
