"""Puts alpha and beta where cuBLASLt's device pointer mode reads them."""

from ...dtypes import DType
from ...problem.problem import Problem
from ...runtime.compiler import Specialization
from ...runtime.kernel_arguments import Arguments, of_type
from ...runtime.launch import Grid, KernelLaunch
from ...steps.step import is_bytewise
from ...views import View

_SIGNS = ("imaginary_sign[0]", "imaginary_sign[1]")
ARGUMENTS = Arguments(("given[0]", "given[1]", "out[0]", "out[1]"), of_type("double", *_SIGNS))


def _part_name(dtype: DType) -> str:
    return dtype.kernel_name.removesuffix("2") if dtype.is_complex else dtype.kernel_name


def coefficients_launch(core: Problem, places: tuple[View, ...]) -> KernelLaunch:
    """Returns the launch before a GEMM whose alpha or beta is an array. `places` receive the two."""
    given = core.alpha, core.beta
    kernel = Specialization.of(
        "coefficients",
        ARGUMENTS,
        **{f"{name}_t": _part_name(v.dtype) if v else "Absent" for name, v in zip(("alpha", "beta"), given)},
        real=_part_name(core.sum_type),
        parts=1 + core.sum_type.is_complex,
        bytewise=is_bytewise(filter(None, given)),
    )
    pointers = dict(zip(ARGUMENTS.pointers, (*given, *places)))
    signs = {name: -1 if view and view.conjugated else 1 for name, view in zip(_SIGNS, given)}
    # The number is the coefficient that is not an array. Without c, beta only decides whether a residual is added.
    return KernelLaunch(
        kernel,
        Grid(1, 1),
        pointers,
        signs,
        number="alpha" if not core.alpha else "beta" if core.c else float(bool(core.residual)),
    )
