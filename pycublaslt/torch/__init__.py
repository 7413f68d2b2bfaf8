"""Modules and operators for PyTorch. docs/pytorch.md is their manual."""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError("pycublaslt.torch needs PyTorch; install pycublaslt[torch]", name="torch")

import torch

if torch.__version__ < (2, 11):  # type: ignore[operator]
    raise ImportError(
        f"pycublaslt.torch needs PyTorch 2.11 or later, and this is {torch.__version__}; "
        "pycublaslt's README has the command for each CUDA version",
        name="torch",
    )

from . import flops
from .fusion.fusing import fuse
from .linear import Linear
from .loss import linear_cross_entropy
from .models import peft_support
from .models.adapters import merge_lora
from .models.conversion import convert
from .models.filling import fill
from .models.pretrained import from_pretrained
from .models.saving import save_model
from .models.summary import summary
from .models.warming import warm_up
from .parallel import ColumnParallelLinear, RowParallelLinear

flops.register()
peft_support.register()

__all__ = [
    "ColumnParallelLinear",
    "Linear",
    "RowParallelLinear",
    "convert",
    "fill",
    "from_pretrained",
    "fuse",
    "linear_cross_entropy",
    "merge_lora",
    "save_model",
    "summary",
    "warm_up",
]
