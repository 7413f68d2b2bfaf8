"""The plug-in for transformers, which importing this registers. docs/transformers.md is its manual."""

import importlib.util

if importlib.util.find_spec("transformers") is None:
    raise ModuleNotFoundError(
        "pycublaslt.transformers needs transformers; install pycublaslt[transformers]", name="transformers"
    )

import transformers
from packaging.version import Version

if not (5, 17) <= Version(transformers.__version__).release < (6,):
    raise ImportError(
        f"pycublaslt.transformers needs transformers 5.17 or a later 5.x, and this is {transformers.__version__}; "
        "install pycublaslt[transformers], which brings one",
        name="transformers",
    )

from . import registration
from .config import PycublasltConfig
from .decoding import graph_decode, release_graph

registration.register()

__all__ = ["PycublasltConfig", "graph_decode", "release_graph"]
