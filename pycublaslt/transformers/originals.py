"""Gives calibration the dense weights of a model that was quantized while it loaded, a block at a time."""

import functools
from collections.abc import Callable, Sequence

import torch
from safetensors import safe_open
from torch import Tensor, nn

from ..errors import CheckpointError
from ..torch.transformers_private import match_names

_COMPARED = 1024  # values, by which a weight that is read again is known to be the one that was loaded


def _some_values(weight: Tensor) -> Tensor:
    return weight.take(torch.arange(0, weight.numel(), max(1, weight.numel() // _COMPARED), device=weight.device)).cpu()


class Originals:
    """Reads weights from the checkpoint again. Those that no safetensors file holds by themselves stay on the CPU."""

    def __init__(self, model: nn.Module, files: Sequence[str]) -> None:
        self._model = model
        self._files: dict[str, str] = {}  # by the names of their tensors
        for file in (file for file in files if file.endswith(".safetensors")):
            with safe_open(file, "pt") as tensors:
                self._files |= dict.fromkeys(tensors.keys(), file)
        parameters = dict(model.named_parameters(remove_duplicate=False))
        self._renamed, self._conversions = match_names(model, self._files, parameters)
        self._readers: dict[str, Callable[[], Tensor]] = {}

    def note(self, name: str, weight: Tensor) -> None:
        """Takes a weight as transformers has loaded it."""
        if name in self._renamed or name in self._conversions:
            self._readers[name] = functools.partial(self._read_again, name, weight.device, _some_values(weight))
        else:
            self._readers[name] = functools.partial(weight.detach().cpu().to, weight.device)

    def read(self, name: str) -> Tensor:
        return self._readers[name]()

    def _read_again(self, name: str, device: torch.device, values: Tensor) -> Tensor:
        def stored(source: str) -> Tensor:
            with safe_open(self._files[source], "pt") as tensors:
                return tensors.get_tensor(source).to(device, values.dtype)

        if name in self._renamed:
            weight = stored(self._renamed[name])
        else:
            weight = self._conversions[name].run(self._model, name, stored)[name]
        if not torch.equal(_some_values(weight), values):
            raise CheckpointError(f"{name} has changed in the checkpoint since it was loaded; load the model again")
        return weight
