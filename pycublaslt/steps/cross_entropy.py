"""The cross entropy of rows of logits, and its derivative in their place."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..runtime.compiler import Specialization
from ..runtime.devices import Device
from ..runtime.kernel_arguments import Arguments, of_type
from ..runtime.launch import Grid, KernelLaunch
from ..runtime.programs import Program
from ..views import View
from . import host
from .host import Values
from .norm import threads_for_row
from .step import arguments_with_matrices, base_pointers, type_settings, values_of_matrices

ROLES = ("logits", "targets", "factors", "losses")  # as in cross_entropy.cu
_MATRICES = arguments_with_matrices(ROLES, "classes", "ignored")
ARGUMENTS = Arguments(_MATRICES.pointers, of_type("double", "scale", "cap", "gain") | _MATRICES.constants)


class LossOptions(NamedTuple):
    """A logit z counts as `scale * z` or, with a `cap`, as `cap * tanh(scale * z / cap)`."""

    ignored: int
    scale: float = 1.0
    cap: float = 0.0


class CrossEntropy(NamedTuple):
    """`views` are aligned "logits", of which the first `classes` columns count, and the columns "targets" and "losses".

    With a `gain`, the logits become the losses' derivatives, times it and any "factors" of the rows.
    """

    views: Mapping[str, View]
    options: LossOptions
    classes: int
    gain: float = 0.0

    def __str__(self) -> str:
        return "cross entropy kernel"

    def program(self, device: Device) -> Program:
        rows, columns = self.views["logits"].shape
        if not rows:
            return Program()
        if device.is_host:
            return host.program(self.views, ("losses", "logits") if self.gain else ("losses",), self._compute)
        kernel = Specialization.of(
            "cross_entropy",
            ARGUMENTS,
            **type_settings(["logits"], self.views),
            real=self.views["losses"].dtype.kernel_name,
            capped=bool(self.options.cap),
            gradients=bool(self.gain),
            vectorized=True,
            bytewise=False,
        )
        constants = self.options._asdict() | {"gain": self.gain, "classes": self.classes}
        constants |= values_of_matrices(ROLES, self.views)
        return KernelLaunch(
            kernel, Grid(rows, threads_for_row(columns)), base_pointers(self.views), constants
        ).program()

    def _compute(self, arrays: dict[str, Values], alpha: float, beta: float) -> dict[str, Values]:
        (ignored, scale, cap), targets = self.options, host.integers(arrays["targets"])[:, None]
        scores = scale * host.widened(arrays["logits"][:, : self.classes])
        scores = cap * np.tanh(scores / cap) if cap else scores
        slopes = scale * (1 - (scores / cap) ** 2) if cap else scale
        shifted, is_target = scores - scores.max(axis=1, keepdims=True), np.arange(self.classes) == targets
        logs = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
        known = np.where(is_target.any(axis=1, keepdims=True), 1, np.nan)
        gradients = (np.exp(logs) - is_target) * slopes * known * self.gain * arrays.get("factors", 1)
        return {
            "losses": np.where(targets == ignored, 0, -known * logs.sum(axis=1, keepdims=True, where=is_target)),
            "logits": host.extended(np.where(targets == ignored, 0, gradients), arrays["logits"].shape),
        }
