"""Modules and operators for PyTorch. docs/pytorch.md is their manual."""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError("pycublaslt.torch needs PyTorch; install pycublaslt[torch]", name="torch")

from .conversion import convert
from .linear import Linear
from .parallel import ColumnParallelLinear, RowParallelLinear
from .pretrained import fill, from_pretrained, save_model

__all__ = ["ColumnParallelLinear", "Linear", "RowParallelLinear", "convert", "fill", "from_pretrained", "save_model"]
