"""Keeps the host out of a recorded step: inputs that advance on the device, and positions that the host knows."""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..calls.torch_private import disable_subclasses
from ..torch import transformers_private as private
from ..torch.annotations import DuckModule
from .static_cache import StepCache

_ONE_FOR_EACH_TOKEN = ("position_ids", "token_type_ids", "mm_token_type_ids")
_ON_THE_HOST = {"add": operator.add, "gt": operator.gt, "lt": operator.lt}


class DeviceInputs:
    """The keyword arguments of `generate`'s loop, at fixed addresses, so that a graph can make its own inputs."""

    def __init__(self, model: DuckModule, kwargs: dict[str, Any], cache: StepCache) -> None:
        """`kwargs` are those for the next step."""
        self._model, self._cache, self.kwargs = model, cache, dict(kwargs)
        mask = kwargs["attention_mask"]
        self.kwargs["attention_mask"] = F.pad(mask.bool(), (0, cache.capacity - mask.shape[1]))
        for name in _ONE_FOR_EACH_TOKEN:
            if kwargs.get(name) is not None:
                self.kwargs[name] = kwargs[name][..., -1:].clone(memory_format=torch.contiguous_format)

    @staticmethod
    def serve(model: DuckModule, kwargs: dict[str, Any], length: int) -> bool:
        """Whether a graph can hold the code that makes a model's inputs. The mask of eager attention cannot be held."""
        is_eager = private.attention_name(model.config.get_text_config(decoder=True)) == "eager"
        if is_eager or hasattr(model, "create_masks_for_generate") or not private.has_stock_inputs(model):
            return False
        tensors = [kwargs[name] for name in ("attention_mask", *_ONE_FOR_EACH_TOKEN) if kwargs.get(name) is not None]
        return tensors[0].shape[1] == length and all(each.device == model.device for each in tensors)

    def for_model(self, input_ids: Tensor) -> dict[str, Any]:
        self.kwargs["attention_mask"].index_fill_(1, self._cache.past.view(1), True)
        return self._model.prepare_inputs_for_generation(input_ids, next_sequence_length=1, **self.kwargs)

    def advance(self) -> None:
        self._cache.past.add_(1)
        if self.kwargs.get("position_ids") is not None:
            self.kwargs["position_ids"].add_(1)


class HostPositions:
    """Answers a model's tests of its largest position from the host, since a graph cannot wait for the GPU's answer.

    In transformers 5.17, longrope makes such a test in every step. A graph is valid while the answers stay the same.
    """

    def __init__(self, largest: int) -> None:
        self.largest = largest
        self._answers: list[tuple[Callable[[int], Any], bool]] = []

    def watched(self, position_ids: Tensor) -> Tensor:
        """Returns the positions for a new recording."""
        self._answers.clear()
        return _Watched.of(position_ids, self, None)

    def answer(self, test: Callable[[int], Any]) -> bool:
        self._answers.append((test, bool(test(self.largest))))
        return self._answers[-1][1]

    def answers_hold(self) -> bool:
        return all(bool(test(self.largest)) == answer for test, answer in self._answers)


class _Watched(Tensor):
    """The position ids or, with a `formula`, a scalar that this computes from the largest of them."""

    host: HostPositions
    formula: Callable[[int], Any] | None

    @classmethod
    def of(cls, tensor: Tensor, host: HostPositions, formula: Callable[[int], Any] | None) -> Tensor:
        watched = tensor.as_subclass(cls)
        watched.host, watched.formula = host, formula
        return watched

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first, name = args[0] if args and not kwargs else None, getattr(func, "__name__", "").strip("_")
        formula = first.formula if isinstance(first, cls) else None
        if formula and func is Tensor.__bool__:
            return args[0].host.answer(formula)
        with disable_subclasses():
            result = func(*args, **kwargs or {})
        if isinstance(first, cls) and not formula and name == "max" and len(args) == 1:
            return cls.of(result, first.host, int)
        if formula and name in _ON_THE_HOST and type(number := args[1]) is int:
            return cls.of(result, args[0].host, lambda largest: _ON_THE_HOST[name](formula(largest), number))
        return result
