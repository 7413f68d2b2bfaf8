"""`pycublaslt run`: runs another package's command with the transformers plug-in imported."""

import argparse
import importlib
import importlib.metadata
import sys
from collections.abc import Callable
from typing import Any

from ..errors import ArgumentError


def prepare(options: argparse.Namespace) -> Callable[[], Any]:
    """Imports the plug-in, and returns the tool's main function, with `sys.argv` set for it."""
    scripts = importlib.metadata.entry_points(group="console_scripts", name=options.tool)
    if not scripts:
        raise ArgumentError(
            f"tool: no package in this Python environment has a command {options.tool!r}; "
            "pass the name of a console script, such as transformers or lm_eval"
        )
    importlib.import_module("..transformers", __package__)
    sys.argv = [options.tool, *options.arguments]
    return next(iter(scripts)).load()
