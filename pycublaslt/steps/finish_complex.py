"""The finish kernel's form for complex arrays: copies, conjugation, padding, and the terms of a complex GEMM."""

import functools
from collections.abc import Mapping

from ..runtime.compiler import Specialization
from ..runtime.devices import Device
from ..runtime.kernel_arguments import Arguments, of_type
from ..runtime.launch import Grid, KernelLaunch
from ..runtime.programs import Program
from ..views import View, ceil_div
from . import epilogue, host
from .step import base_pointers, is_bytewise, member, runs_down

ROLES = ("source", "alpha", "c", "beta", "bias", "residual", "out")  # as in finish_complex.cu
_THREADS = 256


def _members(role: str, axes: int) -> list[str]:
    fields = *(f"steps[{axis}]" for axis in range(axes)), "conjugated"
    return [f"{member('layouts', role)}.{field}" for field in fields]


@functools.cache
def arguments(axes: int) -> Arguments:
    names = [*(f"sizes[{axis}]" for axis in range(axes)), "elements", "source_rows", "source_columns"]
    names += [name for role in ROLES for name in _members(role, axes)]
    return Arguments([member("base", role) for role in ROLES], of_type("i64", *names))


def _compute(arrays: dict[str, host.Values], alpha: float, beta: float) -> dict[str, host.Values]:
    out = arrays["out"]
    value = host.extended(arrays.get("source", out[..., :0]), out.shape)
    terms = epilogue.Terms(arrays, out.dtype, beta=beta)
    value = epilogue.add_c(epilogue.apply_alpha(value, terms), terms)
    return {"out": value + arrays.get("bias", 0) + arrays.get("residual", 0)}


def program(views: Mapping[str, View], device: Device) -> Program:
    """Returns the program of a `Finish` whose views are complex."""
    if device.is_host:
        return host.program(views, ["out"], _compute)
    if runs_down(views["out"]):
        views = {role: view.T for role, view in views.items()}
    out, axes = views["out"], len(views["out"].shape)
    rows, columns = views.get("source", out).shape[-2:]
    constants = {f"sizes[{axis}]": size for axis, size in enumerate(out.shape)}
    constants |= {"elements": out.size, "source_rows": rows, "source_columns": columns}
    for role in ROLES:
        values = (*views[role].steps, views[role].conjugated) if role in views else (0,) * (axes + 1)
        constants.update(zip(_members(role, axes), values, strict=True))
    kernel = Specialization.of(
        "finish_complex",
        arguments(axes),
        element_t=out.dtype.kernel_name,
        axes=axes,
        bytewise=is_bytewise(views.values()),
    )
    grid = Grid(ceil_div(out.size, _THREADS), _THREADS)
    return KernelLaunch(kernel, grid, base_pointers(views), constants, number="beta").program()
