"""Checks codes and scales, and packs them into a weight's buffer."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import dtypes
from ..calls.operands import Array
from ..dtypes import DType
from ..errors import ArgumentError, ArgumentTypeError
from ..formats import STRIP, Format, ScaleLimits
from ..policies import SCALE_TYPES, SIZE_LIMIT, QuantPolicy
from ..runtime.compiler import Specialization
from ..runtime.devices import Device
from ..runtime.kernel_arguments import Arguments, of_type
from ..runtime.launch import Grid, KernelLaunch
from ..steps.host import Values
from ..views import View, ceil_div, round_up
from . import packing, transfers
from .fields import ONE_A_BYTE, Fields
from .packing import Parameters
from .ranges import largest_value, ranges_of
from .transfers import OWN, Buffer, Source

_THREADS = 256
_NO_PLACE = (1 << 64) - 1
_SLICE_BYTES = 8 << 20
PACK_ARGUMENTS = Arguments(
    ("codes", "column_order", "packed", "first_invalid"),
    of_type("i64", "n", "k", "fields.row_step", "fields.column_step", "fields.row_shift", "fields.column_shift")
    | {"fields.bits": "i64", "fields.order": "u64", "fields.flip": "i64"},
)
UNPACK_ARGUMENTS = Arguments(("packed", "codes"), of_type("i64", "n", "k", "per_byte"))


class PlainWeight(NamedTuple):
    """A weight before packing: its scales, and its codes, which are one in a byte."""

    parameters: Parameters
    holder: Source | Buffer
    codes: View

    def rows(self, start: int, count: int) -> "PlainWeight":
        parameters = self.parameters.with_records(lambda records: records[start : start + count])
        return PlainWeight(parameters, self.holder, self.codes.narrow(0, start, count))


def check_shape(name: str, shape: tuple[int, ...]) -> tuple[int, int]:
    if len(shape) != 2 or not all(0 < size < SIZE_LIMIT for size in shape):
        raise ArgumentError(f"{name} has shape {shape}; it must be one matrix [N, K], with sizes from 1 to 2**24 - 1")
    return shape[0], shape[1]


def _first(name: str, wrong: Values, values: Values, rule: str) -> None:
    if wrong.any():
        place = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
        raise ArgumentError(f"{name}{list(place)} is {values[place]}; {rule}")


def _fetch(name: str, array: Array, device: Device) -> Values:
    source = Source(name, array)
    if source.device != device:
        raise ArgumentError(f"{name} is on {source.device} but codes is on {device}; put them on one device")
    return source.fetch()


def _small_integers(name: str, array: Array, limit: int) -> Values:
    """Returns an array of small integers on the CPU. Unlike other arguments, it may have any integer dtype."""
    try:
        values = array if isinstance(array, np.ndarray) else Source(name, array).fetch()
    except ArgumentTypeError:
        values = np.asarray(array.tolist() if hasattr(array, "tolist") else array)
    if values.dtype.kind not in "iu":
        raise ArgumentTypeError(f"{name} is {values.dtype}; it must hold integers from 0 to {limit - 1}")
    # Up to NumPy 2.2.1, comparing strided bytes with 256 crashes.
    _first(
        name,
        (values < 0) | (values > min(limit - 1, np.iinfo(values.dtype).max)),
        values,
        f"it must be from 0 to {limit - 1}",
    )
    return values


def codes_source(policy: QuantPolicy, codes: Array) -> Source:
    """Returns the codes as bytes, on their own device."""
    if not isinstance(policy, QuantPolicy):
        raise ArgumentTypeError(f"policy: got {policy!r}; pass a QuantPolicy, such as lt.PerGroupInt4()")
    if isinstance(codes, np.ndarray) and codes.dtype.kind in "iu" and codes.itemsize > 1:
        codes = _small_integers("codes", codes, 1 << policy._code.bits).astype(np.uint8)
    source = Source("codes", codes)
    dtype, zero = source.view.dtype, policy._code.zero
    if dtype is not DType.UINT8 and dtype.numpy.type is not policy._code.float_type:
        remedy = f"uint8, adding {zero} to signed values" if zero else "their bits as uint8"
        raise ArgumentTypeError(f"codes is {dtype}; pass {remedy}")
    return source


def checked_parameters(
    policy: QuantPolicy, size: tuple[int, ...], device: Device, given: tuple[Array, Array, Array, Any]
) -> Parameters:
    """Validates scales, zero points, a column order and a global scale, and returns them for `policy._stored`.

    `device` is where the scales are expected.
    """
    (n, k), (scales, zero_points, column_order, global_scale) = check_shape("codes", size), given
    shape = (n, policy.groups(k))

    def by_group(name: str, values: Values) -> Values:
        if values.shape != shape and (policy.group_size or values.shape != (n,)):
            raise ArgumentError(f"{name} has shape {values.shape}; for {policy} and codes {n, k} it must be {shape}")
        return values.reshape(shape)

    scales = by_group("scales", _fetch("scales", scales, device))
    if dtypes.dtype(scales.dtype) not in SCALE_TYPES:
        raise ArgumentTypeError(f"scales is {scales.dtype}; it must be {' or '.join(map(str, SCALE_TYPES))}")
    if (zero_points is not None) != policy.zero_points:
        raise ArgumentError(
            f"zero_points: {policy} {'needs them' if policy.zero_points else 'has none'}; change one or the other"
        )
    if policy.zero_points:
        zero_points = _small_integers("zero_points", zero_points, 1 << policy._code.bits)
        zero_points = by_group("zero_points", zero_points).astype(np.uint8)
    if column_order is not None:
        column_order = _small_integers("column_order", column_order, k).astype(np.int32)
        if column_order.shape != (k,) or len(np.unique(column_order)) != k:
            raise ArgumentError(f"column_order must name each of the {k} columns once, as an argsort of g_idx does")
    if global_scale is not None:
        if getattr(global_scale, "shape", None) in ((), (1,)):
            global_scale = global_scale.item()
        if (
            not isinstance(global_scale, numbers.Real)
            or not DType.FP32.tiny <= abs(float(global_scale)) <= DType.FP32.max
        ):
            raise ArgumentError(
                f"global_scale: got {global_scale!r}; it must be one number, finite and not zero in fp32"
            )
        global_scale = float(np.float32(float(global_scale)))
    return Parameters(scales, zero_points, column_order, global_scale).as_stored(policy, k)


@np.errstate(invalid="ignore")  # widening a signalling NaN would warn before the error
def format_for(policy: QuantPolicy, shape: tuple[int, ...], parameters: Parameters) -> Format:
    scales, _, column_order, global_scale = parameters
    sizes, reach = np.abs(scales.astype(np.float32)), abs(global_scale or 1) * largest_value(policy)
    if not float(sizes.max()) * reach <= DType.FP32.max:
        too_large = ~(sizes.astype(np.float64) * reach <= DType.FP32.max)
        _first("scales", too_large, scales, "the weight's values must be finite in fp32")
    traits = global_scale is not None, column_order is not None, ranges_of(policy, scales, global_scale)
    return Format.of(policy._stored, *check_shape("codes", shape), dtypes.dtype(scales.dtype), *traits)


def buffer_with(weight_format: Format, device: Device, parameters: Parameters) -> Buffer:
    """Returns a weight's buffer, complete except for its codes."""
    buffer = Buffer(device, weight_format.nbytes, "a quantized weight", lasting=True)
    for name, values in packing.pack_parameters(weight_format, parameters).items():
        buffer.write(weight_format.sections[name].offset, values)
    return buffer


def _pack_rows(
    weight_format: Format,
    parameters: Parameters,
    buffer: Buffer,
    rows: range,
    holder: Source | Buffer,
    words: View,
    fields: Fields,
    checks: bool = True,
) -> None:
    """Packs the codes of `rows` from `words` into the buffer. The rows start at a whole strip."""
    policy, device, codes = weight_format.policy, buffer.device, weight_format.sections["codes"]
    row_bytes = codes.size // weight_format.padded_shape[0]
    target = codes._replace(slot="weight").narrow(0, rows.start * row_bytes, round_up(len(rows), STRIP) * row_bytes)
    if device.is_host:
        values = fields.unpack(holder.fetch(words), (len(rows), weight_format.k)[fields.axis])
        values = values[:, parameters.column_order] if fields.unsorted and weight_format.reordered else values
        invalid = ~policy._code.are_valid(values)
        place = int(invalid.argmax()) if invalid.any() else _NO_PLACE
        buffer.write(target.offset, packing.pack_codes(weight_format, values))
    else:
        launch = KernelLaunch(
            Specialization.of("pack_codes", PACK_ARGUMENTS, **weight_format.kernel_settings()),
            Grid(target.size // 4 // _THREADS, _THREADS),
            {
                "codes": words,
                "column_order": weight_format.view("weight").section("order") if fields.unsorted else None,
                "packed": target,
                "first_invalid": View.dense("place", DType.UINT8, (8,)) if checks else None,
            },
            {"n": len(rows), "k": weight_format.k, **fields.constants(words)},
        )
        if not checks:
            return holder.run(launch.program(), {"weight": buffer})
        report = Buffer(device, 8, "a report")
        report.write(0, np.array(_NO_PLACE, np.uint64))
        holder.run(launch.program(), {"weight": buffer, "place": report})
        place = int(report.read().view(np.uint64)[0])
    if place != _NO_PLACE:
        fault = (
            "a NaN; a weight must be finite"
            if policy._code.bits == 8
            else "above 15; pass one 4-bit code for each element"
        )
        raise ArgumentError(f"codes[{rows.start + place // weight_format.k}, {place % weight_format.k}] is {fault}")


def assemble(
    weight_format: Format, parameters: Parameters, holder: Source | Buffer, codes: View, checks: bool = True
) -> Buffer:
    """Returns a weight's buffer, on the device of the `holder` of its codes, which are one in a byte.

    Without `checks`, they must be known to be valid.
    """
    buffer = buffer_with(weight_format, holder.device, parameters)
    _pack_rows(weight_format, parameters, buffer, range(weight_format.n), holder, codes, ONE_A_BYTE, checks)
    return buffer


def assemble_from_host(
    weight_format: Format, parameters: Parameters, words: Values, fields: Fields, device: Device
) -> Buffer:
    """Assembles a weight's buffer from CPU words, which go to the device a slice at a time and are repacked there."""
    rows_in_word = 1 if fields.axis else 8 * words.itemsize // fields.bits
    step = STRIP * max(1, _SLICE_BYTES * rows_in_word // (STRIP * words[0].nbytes))
    buffer, holder = (
        buffer_with(weight_format, device, parameters),
        Buffer(device, words[: step // rows_in_word].nbytes, "stored codes"),
    )
    for start in range(0, weight_format.n, step):
        part, transposed = words[start // rows_in_word :][: step // rows_in_word], words.flags.f_contiguous
        holder.write(0, lines := part.T if transposed else part)
        view = View.dense(OWN, DType.INT32 if words.itemsize == 4 else DType.UINT8, lines.shape)
        _pack_rows(
            weight_format,
            parameters,
            buffer,
            range(weight_format.n)[start:][:step],
            holder,
            view.T if transposed else view,
            fields,
        )
    return buffer


def _plain_view(weight_format: Format, per_byte: int) -> View:
    return View.dense("codes", DType.UINT8, (weight_format.n, ceil_div(weight_format.k, per_byte)))


def plain_codes(weight_format: Format, buffer: Buffer, per_byte: int) -> Values:
    """Returns the unpacked codes on the CPU. With two codes in a byte, the even column is the low half."""
    if not buffer.device.is_host:
        return plain_codes_on_gpu(weight_format, buffer, per_byte).read(_plain_view(weight_format, per_byte))
    codes = packing.HostWeight(weight_format, buffer.read()).codes()[: weight_format.n]
    if per_byte == 1:
        return codes
    codes = np.pad(codes, ((0, 0), (0, weight_format.k % 2)))
    return codes[:, ::2] | codes[:, 1::2] << 4


def unpacked(weight_format: Format, buffer: Buffer, global_scale: float | None) -> PlainWeight:
    """Unpacks a weight, and leaves its codes on its device."""
    parameters = packing.unpack_parameters(weight_format, buffer.read, global_scale)
    if buffer.device.is_host:
        return PlainWeight(parameters, holder := Source("codes", plain_codes(weight_format, buffer, 1)), holder.view)
    return PlainWeight(parameters, plain_codes_on_gpu(weight_format, buffer, 1), _plain_view(weight_format, 1))


def plain_codes_on_gpu(weight_format: Format, buffer: Buffer, per_byte: int) -> Buffer:
    plain = _plain_view(weight_format, per_byte)
    launch = KernelLaunch(
        Specialization.of("unpack_codes", UNPACK_ARGUMENTS, **weight_format.kernel_settings()),
        Grid(ceil_div(plain.size, _THREADS), _THREADS),
        {"packed": weight_format.view(OWN).section("codes"), "codes": plain},
        {"n": weight_format.n, "k": weight_format.k, "per_byte": per_byte},
    )
    target = Buffer(buffer.device, plain.size, "plain codes")
    buffer.run(launch.program(), {"codes": target})
    return target


def join_strips(parts: Sequence[tuple[Format, Buffer]]) -> tuple[Format, Buffer]:
    """Concatenates weights section by section. All except the last must end at a whole strip."""
    first, device = parts[0][0], parts[0][1].device
    n, k = check_shape("the joined weight", (sum(weight_format.n for weight_format, _ in parts), first.k))
    ranges = ScaleLimits(*map(all, zip(*(weight_format.ranges for weight_format, _ in parts))))
    joined = Format.of(first.policy, n, k, first.scale_type, first.has_global_scale, first.reordered, ranges)
    buffer = Buffer(device, joined.nbytes, "a quantized weight", lasting=True)
    for name, section in joined.sections.items():
        offset = section.offset
        for weight_format, part in parts[:1] if name in ("order", "stored_at") else parts:
            start, end = weight_format.sections[name].extent
            transfers.copy(device, buffer.address + offset, part.address + start, end - start)
            offset += end - start
    return joined, buffer
