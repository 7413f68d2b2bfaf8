"""Quantizes a dense weight to the nearest codes. The CPU and quantize_weight.cu give the same bits."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn, overload

import numpy as np

from ..arguments import check_type
from ..calls.operands import Array
from ..dtypes import DType
from ..errors import ArgumentError, ArgumentTypeError
from ..formats import policy_settings
from ..policies import NoWeightQuant, QuantPolicy
from ..runtime import cuda
from ..runtime.compiler import Specialization
from ..runtime.devices import Device, using
from ..runtime.kernel_arguments import Arguments, of_type
from ..runtime.launch import Grid, KernelLaunch
from ..runtime.programs import BumpAllocator, Program, Ready
from ..steps.host import Values
from ..steps.step import is_bytewise
from ..views import View, ceil_div
from .assembly import PlainWeight, assemble, check_shape, format_for
from .calibrated import calibrated, check_hessian, factored
from .libraries import library_for
from .packing import Parameters
from .pairing import interleaved
from .rounding import HOST_SLICE, NO_SEARCH, Search, emphasis_of, quantize_rows, search_for
from .transfers import OWN, Buffer, Source
from .weight import QuantizedWeight, Stack, stacked

_GEOMETRY = of_type("i64", "matrix_step", "row_step", "column_step", "matrices", "n", "k")
ARGUMENTS = Arguments(
    ("source", "codes", "scales", "zeros", "emphasis"),
    of_type("double", "first_steps", "more_steps") | _GEOMETRY | of_type("i64", "groups"),
)
SQUARES_ARGUMENTS = Arguments(("source", "squares"), _GEOMETRY)
SCALINGS = ("best", "absmax")
DEFAULT_SCALING = SCALINGS[0]
_THREADS = 256
_SAMPLED_ROWS = 256
_BATCH_ELEMENTS = 1 << 25  # of a stack that are rounded together, since a small matrix's time is all launches and waits


def _geometry(weights: View) -> dict[str, float]:
    return dict(zip(_GEOMETRY, (*weights.strides, *weights.shape)))


def _program(device: Device, weights: View, policy: QuantPolicy, search: Search, outputs: list[View]) -> Program:
    """Returns the program that quantizes a batch of weights.

    `outputs` are the codes, the scales, the zero points, and the columns' emphasis, which a search reads.
    """
    scale_type, (count, n, k) = outputs[1].dtype, weights.shape
    if not device.is_host:
        settings = policy_settings(policy, scale_type) | {"source_t": weights.dtype.kernel_name}
        settings |= {"trials": search.trials, "calibrated": search.is_calibrated}
        kernel = Specialization.of("quantize_weight", ARGUMENTS, **settings, bytewise=is_bytewise([weights]))
        grid = Grid(ceil_div(outputs[1].size * min(32, policy.group_size or 32), _THREADS), _THREADS)
        constants = _geometry(weights) | {"groups": policy.groups(k)}
        constants |= {"first_steps": search.first_steps, "more_steps": search.more_steps}
        return KernelLaunch(kernel, grid, dict(zip(ARGUMENTS.pointers, (weights, *outputs))), constants).program()

    def launch(pointers: dict[str, int], stream: int, alpha: float, beta: float) -> None:
        values, *targets, emphasis = (view.at(pointers[view.slot]) for view in (weights, *outputs))
        step = ceil_div(HOST_SLICE, k)
        with np.errstate(all="ignore"):
            for index, start in itertools.product(range(count), range(0, n, step)):
                results = quantize_rows(
                    values[index, start : start + step], policy, scale_type, search, emphasis[index]
                )
                for target, result in zip(targets, results):
                    target[index, start : start + step] = result

    return Program((Ready(launch),))


def _emphasis(source: Source, weights: View) -> Values:
    """Tells the columns' emphasis in each of a batch of weights from a sample of its rows."""
    (count, n, k), (matrix_step, row_step, column_step) = weights.shape, weights.strides
    every = ceil_div(n, _SAMPLED_ROWS)
    strides = matrix_step, every * row_step, column_step
    sample = weights._replace(shape=(count, ceil_div(n, every), k), strides=strides)
    if source.device.is_host:
        squares = np.stack([np.square(each.astype(np.float64, order="C")).sum(axis=0) for each in source.fetch(sample)])
        return emphasis_of(squares, sample.shape[1])
    settings: dict[str, int | str] = {"source_t": weights.dtype.kernel_name, "bytewise": is_bytewise([weights])}
    kernel = Specialization.of("column_squares", SQUARES_ARGUMENTS, **settings)
    sums = View.dense(OWN, DType.FP64, (count, k))
    grid, buffer = Grid(ceil_div(sums.size, _THREADS), _THREADS), Buffer(source.device, sums.extent[1], "column sums")
    launch = KernelLaunch(kernel, grid, {"source": sample, "squares": sums}, _geometry(sample))
    source.run(launch.program(), {OWN: buffer})
    return emphasis_of(buffer.read(sums), sample.shape[1])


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
    if len(source.view.shape) != 3 or not (count := source.view.shape[0]):
        return _quantize_matrix(source, hessian, policy, scaling)
    if not hessian:
        return quantized_stack([source], policy, scaling)
    parts = ((source.matrix(index), hessian.matrix(index)) for index in range(count))
    return stacked((_quantize_matrix(*part, policy, scaling) for part in parts), count)


def quantized_stack(sources: Sequence[Source], policy: QuantPolicy, scaling: str) -> Stack:
    """Quantizes one array [E, N, K], or those of a gate and an up projection straight into their interleaved form."""
    (count, *shape), search = sources[0].view.shape, _search(policy, scaling)
    n, k = check_shape("weight", tuple(shape))
    step, rows = max(1, _BATCH_ELEMENTS // (n * k)), n * len(sources)

    def batch(indices: range) -> Iterator[QuantizedWeight]:
        halves = (_nearest(source, policy, search, indices=indices) for source in sources)
        plain = interleaved(halves, (len(indices) * n, k), sources[0].device) if len(sources) > 1 else next(halves)
        for index in range(len(indices)):
            yield _packed(plain.rows(index * rows, rows), policy, sources[0].kind, checks=False)

    batches = (batch(range(count)[start:][:step]) for start in range(0, count, step))
    return stacked(itertools.chain.from_iterable(batches), count)


def _search(policy: QuantPolicy, scaling: str) -> Search:
    return search_for(policy) if scaling == "best" else NO_SEARCH


def _nearest(
    source: Source, policy: QuantPolicy, search: Search, emphasis: Values | None = None, indices: range | None = None
) -> PlainWeight:
    """Chooses the scales, and rounds. By default the columns' `emphasis` is told from the weight.

    With `indices`, it takes those matrices of a stack, and the result has the rows of one after another.
    """
    weights = source.view.narrow(0, indices.start, len(indices)) if indices else source.view.flattened(2)
    (count, n, k), allocator = weights.shape, BumpAllocator()
    scale_type, groups = DType.FP16 if weights.dtype is DType.FP16 else DType.BF16, (count, n, policy.groups(k))
    records = (scale_type if policy.group_size else DType.FP32, groups), (DType.UINT8, groups)
    parts = (DType.UINT8, weights.shape), *records, (DType.FP32, (count, k))
    outputs = [allocator.take(*part)._replace(slot=OWN) for part in parts]
    codes, scales, zeros = (each.flattened(1) for each in outputs[:3])
    plain = Buffer(source.device, allocator.size, "plain codes")
    if search.trials:
        with np.errstate(all="ignore"):
            plain.write(outputs[3].offset, _emphasis(source, weights) if emphasis is None else emphasis)
    source.run(_program(source.device, weights, policy, search, outputs), {OWN: plain})
    parameters = Parameters(plain.read(scales), plain.read(zeros) if policy.zero_points else None)
    if not (finite := np.isfinite(parameters.scales.astype(np.float32))).all():
        index, row = divmod(int(finite.all(axis=1).argmin()), n)
        _refuse(source.matrix(indices[index]) if indices else source, row)
    return PlainWeight(parameters, plain, codes)


def _calibrate(source: Source, hessian: Source, policy: QuantPolicy, plain: PlainWeight, searches: bool) -> PlainWeight:
    library, searched = library_for(source), plain.parameters
    with using(source.device), library.in_full_precision(), np.errstate(all="ignore"):
        if (statistics := factored(library, hessian)) is None:
            return plain
        if searches:
            searched = _nearest(source, policy, search_for(policy, is_calibrated=True), statistics.emphasis).parameters
        codes, parameters = calibrated(library, source, statistics, policy, searched, plain.parameters)
    return PlainWeight(parameters, holder := Source("codes", codes), holder.view)


def _quantize_matrix(source: Source, hessian: Source | None, policy: QuantPolicy, scaling: str) -> QuantizedWeight:
    check_shape("weight", source.view.shape)
    rounded = _nearest(source, policy, search := _search(policy, scaling))
    if hessian:
        rounded = _calibrate(source, hessian, policy, rounded, bool(search.trials))
    return _packed(rounded, policy, source.kind, bool(hessian))


def _packed(plain: PlainWeight, policy: QuantPolicy, kind: str, checks: bool) -> QuantizedWeight:
    """Packs a weight. The nearest codes to finite values need no `checks`."""
    parameters = plain.parameters.as_stored(policy, plain.codes.shape[1])
    weight_format = format_for(policy, plain.codes.shape, parameters)
    buffer = assemble(weight_format, parameters, plain.holder, plain.codes, checks)
    return QuantizedWeight(weight_format, buffer, None, kind)
