"""Puts alpha and beta where cuBLASLt's device pointer mode reads them."""

from typing import NamedTuple

from ...dtypes import DType
from ...problem.problem import Problem
from ...runtime.compiler import Specialization
from ...runtime.devices import Device
from ...runtime.kernel_arguments import Arguments, of_type
from ...runtime.launch import Grid, KernelLaunch
from ...runtime.programs import Run
from ...steps.step import is_bytewise
from ...views import View

_SIGNS = ("imaginary_sign[0]", "imaginary_sign[1]")
ARGUMENTS = Arguments(("given[0]", "given[1]", "out[0]", "out[1]"), of_type("double", *_SIGNS))


def _part_name(dtype: DType) -> str:
    return dtype.kernel_name.removesuffix("2") if dtype.is_complex else dtype.kernel_name


class Coefficients(NamedTuple):
    """The launch before a GEMM whose alpha or beta is an array. `places` receive the two."""

    core: Problem
    places: tuple[View, ...]

    def load(self, device: Device) -> Run:
        core, given = self.core, (self.core.alpha, self.core.beta)
        kernel = Specialization.of(
            "coefficients",
            ARGUMENTS,
            **{f"{name}_t": _part_name(v.dtype) if v else "Absent" for name, v in zip(("alpha", "beta"), given)},
            real=_part_name(core.sum_type),
            parts=1 + core.sum_type.is_complex,
            bytewise=is_bytewise(filter(None, given)),
        )
        pointers = dict(zip(ARGUMENTS.pointers, (*given, *self.places)))
        signs = {name: -1 if view and view.conjugated else 1 for name, view in zip(_SIGNS, given)}
        run = KernelLaunch(kernel, Grid(1, 1), pointers, signs).load(device)
        has_alpha, has_c, beta_without_c = bool(core.alpha), bool(core.c), float(bool(core.residual))

        def launch(pointers: dict[str, int], stream: int, alpha: float, beta: float) -> None:
            number = alpha if not has_alpha else beta if has_c else beta_without_c  # for the one that is no array
            run(pointers, stream, number.real, number.imag)

        return launch
