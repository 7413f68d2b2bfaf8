"""Keeps importable the module paths that pickles from earlier releases name."""

import sys

from . import functions
from .calls import operands
from .functions import loss_scaler
from .lowering import bridges
from .problem import request

_FORMER_PATHS = {
    "ops": functions,
    "ops.loss_scaler": loss_scaler,
    "request": request,
    "routes.bridge": bridges,
    "runtime.operands": operands,
}

sys.modules.update({f"{__package__}.{path}": module for path, module in _FORMER_PATHS.items()})
