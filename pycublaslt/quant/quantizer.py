"""Quantizes a dense weight to the nearest codes. The CPU and quantize_weight.cu give the same bits."""

from typing import Any, NamedTuple, NoReturn, overload

import numpy as np

from ..arguments import check_type
from ..calls.operands import Array
from ..dtypes import DType
from ..errors import ArgumentError, ArgumentTypeError
from ..formats import policy_settings
from ..policies import NoWeightQuant, QuantPolicy
from ..runtime import cuda
from ..runtime.compiler import Specialization
from ..runtime.devices import using
from ..runtime.kernel_arguments import Arguments, of_type
from ..runtime.launch import Grid, KernelLaunch
from ..runtime.programs import BumpAllocator, Program, Ready
from ..steps.host import Values
from ..steps.step import is_bytewise
from ..views import View, ceil_div
from .assembly import assemble, check_shape, format_for
from .calibrated import calibrated, check_hessian, factored
from .libraries import library_for
from .packing import Parameters
from .rounding import HOST_SLICE, NO_SEARCH, Search, emphasis_of, quantize_rows, search_for
from .transfers import OWN, Buffer, Source
from .weight import QuantizedWeight, stacked

ARGUMENTS = Arguments(
    ("source", "codes", "scales", "zeros", "emphasis"),
    of_type("double", "first_steps", "more_steps") | of_type("i64", "row_step", "column_step", "n", "k", "groups"),
)
SCALINGS = ("best", "absmax")
DEFAULT_SCALING = SCALINGS[0]
_THREADS = 256
_SAMPLED_ROWS = 256


def _program(source: Source, policy: QuantPolicy, search: Search, outputs: list[View]) -> Program:
    """Returns the program that quantizes.

    `outputs` are the codes, the scales, the zero points, and the columns' emphasis, which a search reads.
    """
    weight, scale_type = source.view, outputs[1].dtype
    n, k = weight.shape
    if not source.device.is_host:
        settings = policy_settings(policy, scale_type) | {"source_t": weight.dtype.kernel_name}
        settings |= {"trials": search.trials, "calibrated": search.is_calibrated}
        kernel = Specialization.of("quantize_weight", ARGUMENTS, **settings, bytewise=is_bytewise([weight]))
        grid = Grid(ceil_div(outputs[1].size * min(32, policy.group_size or 32), _THREADS), _THREADS)
        (row_step, column_step), (codes, scales, zeros, emphasis) = weight.strides, outputs
        pointers = {"source": weight, "codes": codes, "scales": scales, "zeros": zeros, "emphasis": emphasis}
        constants: dict[str, float] = {
            "row_step": row_step,
            "column_step": column_step,
            "n": n,
            "k": k,
            "groups": policy.groups(k),
        }
        constants |= {"first_steps": search.first_steps, "more_steps": search.more_steps}
        return KernelLaunch(kernel, grid, pointers, constants).program()

    def launch(pointers: dict[str, int], stream: int, alpha: float, beta: float) -> None:
        values, *targets, emphasis = (view.at(pointers[view.slot]) for view in (weight, *outputs))
        step = ceil_div(HOST_SLICE, k)
        with np.errstate(all="ignore"):
            for start in range(0, n, step):
                results = quantize_rows(values[start : start + step], policy, scale_type, search, emphasis)
                for target, result in zip(targets, results):
                    target[start : start + step] = result

    return Program((Ready(launch),))


def _sampled_rows(source: Source) -> Values:
    (n, k), (row_step, column_step) = source.view.shape, source.view.strides
    every = ceil_div(n, _SAMPLED_ROWS)
    return source.fetch(source.view._replace(shape=(ceil_div(n, every), k), strides=(every * row_step, column_step)))


def _refuse(source: Source, row: int) -> NoReturn:
    with np.errstate(invalid="ignore"):  # a signalling NaN
        values = source.fetch(source.view.narrow(0, row, 1))[0].astype(np.float64)
    column = int((~(np.abs(values) <= DType.FP32.max)).argmax())
    place = [*source.index, row, column]
    raise ArgumentError(f"weight{place} is {values[column]}; a weight must be finite in fp32 to be quantized")


def check_policy(policy: object, name: str = "policy") -> None:
    if not isinstance(policy, QuantPolicy | NoWeightQuant):
        raise ArgumentTypeError(
            f"{name}: got {policy!r}; pass a policy, such as lt.PerGroupInt4() or lt.PerChannelFp8()"
        )


def check_scaling(scaling: object, policy: object) -> None:
    if not isinstance(scaling, str) or scaling not in SCALINGS:
        raise ArgumentError(f"scaling: got {scaling!r}; use {' or '.join(map(repr, SCALINGS))}")
    if scaling != DEFAULT_SCALING and not isinstance(policy, QuantPolicy):
        raise ArgumentError("scaling says how to quantize; give a policy too, such as lt.PerGroupInt4()")


@overload
def quantize(
    weight: Array, policy: QuantPolicy, *, scaling: str = DEFAULT_SCALING, hessian: Array | None = None
) -> QuantizedWeight: ...
@overload
def quantize(weight: Array, policy: NoWeightQuant, *, scaling: str = DEFAULT_SCALING) -> Array: ...
def quantize(weight: Array, policy: Any, *, scaling: str = DEFAULT_SCALING, hessian: Array | None = None) -> Any:
    """Rounds a weight to the nearest codes, on its own device, and waits for that.

    Args:
        weight: [N, K], of a float dtype, with finite values. [E, N, K] gives a stack, as of experts.
        policy: Such as `PerGroupInt4(128)` or `PerChannelFp8()`. `NoWeightQuant()` returns the weight as it is.
        scaling: "best" searches for each group's scale with the least error. "absmax" maps the group's largest
            magnitude to the largest code, which is quicker. 8-bit policies always do that, since they gain nothing.
        hessian: `x.T @ x` for a sample x of the layer's inputs, as [K, K], or [E, K, K] for a stack. The codes and
            scales are then chosen to change the layer's outputs for such inputs least.
    """
    with cuda.translated():
        return _quantize(weight, policy, scaling, None if hessian is None else Source("hessian", hessian))


def _quantize(weight: Array, policy: Any, scaling: str, hessian: Source | None) -> Any:
    check_policy(policy)
    check_scaling(scaling, policy)
    source = Source("weight", weight)
    check_type("weight", source.view.dtype)
    if isinstance(policy, NoWeightQuant):
        if hessian:
            raise ArgumentError("hessian says how to quantize; give a policy too, such as lt.PerGroupInt4()")
        return weight
    if hessian:
        check_hessian(hessian, source.view.shape)
    if len(source.view.shape) == 3 and (count := source.view.shape[0]):
        parts = ((source.matrix(index), hessian and hessian.matrix(index)) for index in range(count))
        return stacked((_quantize_matrix(*part, policy, scaling) for part in parts), count)
    return _quantize_matrix(source, hessian, policy, scaling)


class _Rounded(NamedTuple):
    """A weight's scales, and its codes, which are one in a byte."""

    parameters: Parameters
    holder: Source | Buffer
    codes: View


def _nearest(source: Source, policy: QuantPolicy, search: Search, emphasis: Values | None = None) -> _Rounded:
    """Chooses the scales, and rounds. By default the columns' `emphasis` is told from the weight."""
    n, k = source.view.shape
    scale_type = DType.FP16 if source.view.dtype is DType.FP16 else DType.BF16
    groups, allocator = (n, policy.groups(k)), BumpAllocator()
    parts = (DType.UINT8, (n, k)), (scale_type if policy.group_size else DType.FP32, groups), (DType.UINT8, groups)
    outputs = [allocator.take(*part)._replace(slot=OWN) for part in (*parts, (DType.FP32, (k,)))]
    plain = Buffer(source.device, allocator.size, "plain codes")
    if search.trials:
        with np.errstate(all="ignore"):
            plain.write(outputs[3].offset, emphasis_of(_sampled_rows(source)) if emphasis is None else emphasis)
    source.run(_program(source, policy, search, outputs), {OWN: plain})
    parameters = Parameters(plain.read(outputs[1]), plain.read(outputs[2]) if policy.zero_points else None)
    if not (finite := np.isfinite(parameters.scales.astype(np.float32))).all():
        _refuse(source, int(finite.all(axis=1).argmin()))
    return _Rounded(parameters, plain, outputs[0])


def _calibrate(source: Source, hessian: Source, policy: QuantPolicy, plain: _Rounded, searches: bool) -> _Rounded:
    library, searched = library_for(source), plain.parameters
    with using(source.device), library.in_full_precision(), np.errstate(all="ignore"):
        if (statistics := factored(library, hessian)) is None:
            return plain
        if searches:
            searched = _nearest(source, policy, search_for(policy, is_calibrated=True), statistics.emphasis).parameters
        codes, parameters = calibrated(library, source, statistics, policy, searched, plain.parameters)
    return _Rounded(parameters, holder := Source("codes", codes), holder.view)


def _quantize_matrix(source: Source, hessian: Source | None, policy: QuantPolicy, scaling: str) -> QuantizedWeight:
    n, k = check_shape("weight", source.view.shape)
    search = search_for(policy) if scaling == "best" else NO_SEARCH
    rounded = _nearest(source, policy, search)
    if hessian:
        rounded = _calibrate(source, hessian, policy, rounded, bool(search.trials))
    parameters = rounded.parameters.as_stored(policy, k)
    weight_format = format_for(policy, (n, k), parameters)
    buffer = assemble(weight_format, parameters, rounded.holder, rounded.codes)
    return QuantizedWeight(weight_format, buffer, None, source.kind)
