"""What a norm does by itself."""

import functools
from dataclasses import dataclass

from ...arguments import check_type
from ...dtypes import DType
from ...errors import ArgumentError
from ...planning.planner import Tune
from ...steps.norm import Norm, NormOptions, check_gain
from .base import Operation
from .passes import Pass


@dataclass(frozen=True, eq=False)
class NormOperation(Operation):
    """The work of an RMS norm alone. Its slots are "x", "gain" and "out"."""

    options: NormOptions
    tune: Tune = "heuristic"  # it has no product to tune

    @staticmethod
    @functools.cache
    def of(options: NormOptions) -> "NormOperation":
        return NormOperation(options)

    def retuned(self, tune: Tune) -> "NormOperation":
        return self

    def forward(self, work: Pass, out_dtype: DType | None, train: bool) -> None:
        x, gain = work.views["x"], work.views["gain"]
        check_type("x", x.dtype)
        if not x.shape:
            raise ArgumentError("x is a scalar; a norm needs at least one axis")
        check_gain(gain, x.shape[-1])
        out = work.result("out", x.dtype, x.shape)
        if (rows := out.merge_leading(1)) is None:
            raise ArgumentError("out has unevenly spaced rows; pass a contiguous array")
        work.add(Norm.of(work.as_matrix(x), gain, rows, self.options))
