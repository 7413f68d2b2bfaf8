"""The packed layout in NumPy. packed_weight.cuh describes it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..dtypes import DType
from ..formats import STRIP, Format
from ..policies import QuantPolicy
from ..steps.host import Values, extended
from ..views import View, round_up
from .ranges import largest_value, powers_to_fit_fp8

Bytes = NDArray[np.uint8]

# A row is (strip, slab, upper 8, lane / 4), and a column (tile, step, upper 8, lane % 4, pair). Packed, a word's eight
# codes are (pair, upper 8 columns, upper 8 rows).
_NIBBLE_ORDER = (0, 4, 1, 3, 7, 5, 8, 6, 2)
_RECORD_ORDER = (0, 4, 1, 3, 2)


class Parameters(NamedTuple):
    """Holds everything of a weight except its codes, on the CPU."""

    scales: Values  # [N, groups]
    zero_points: Bytes | None = None
    column_order: Values | None = None
    global_scale: float | None = None

    def with_records(self, change: Callable[[Values], Values]) -> "Parameters":
        """Applies the same change to the scales and the zero points."""
        zero_points = None if self.zero_points is None else change(self.zero_points)
        return self._replace(scales=change(self.scales), zero_points=zero_points)

    def regrouped(self, old_size: int, columns: range) -> "Parameters":
        """Returns the parameters for smaller groups, which start at each of `columns` and lie inside the old ones."""
        return self.with_records(lambda records: records[:, np.array(columns) // old_size])

    def as_stored(self, policy: QuantPolicy, k: int) -> "Parameters":
        """Returns the parameters for the group size in which the policy is stored."""
        given, stored = policy.group_size, policy._stored.group_size
        return self.regrouped(given, range(0, k, stored)) if given and stored and given != stored else self


def pack_codes(weight_format: Format, codes: Bytes) -> Bytes:
    """Packs the codes of all the rows, or of some that start at a whole strip."""
    padded = extended(codes, (round_up(len(codes), STRIP), weight_format.padded_shape[1]))
    if weight_format.policy._code.bits == 8:
        return padded.reshape(-1, 2, 8).mT.ravel()
    nibbles = padded.reshape(len(padded) // STRIP, 4, 2, 8, -1, 4, 2, 4, 2).transpose(_NIBBLE_ORDER)
    return (nibbles[..., 0] | nibbles[..., 1] << 4).ravel()


def _pack_records(weight_format: Format, values: Values) -> Values:
    rows, columns = weight_format.padded_shape
    bits = extended(values.view(f"u{values.itemsize}"), (rows, weight_format.policy.groups(columns)))
    return bits.reshape(rows // STRIP, 4, 2, 8, -1).transpose(_RECORD_ORDER).ravel()


def _unpack_records(weight_format: Format, packed: Values) -> Values:
    """Unpacks the scales or zero points of all the rows, or of some whole strips."""
    groups = weight_format.policy.groups(weight_format.padded_shape[1])
    rows = packed.reshape(-1, groups, 4, 8, 2).transpose(np.argsort(_RECORD_ORDER))
    return rows.reshape(-1, groups)[:, : weight_format.policy.groups(weight_format.k)]


def pack_parameters(weight_format: Format, parameters: Parameters) -> dict[str, Values]:
    """Returns every section except the codes."""
    scales, zero_points, order, global_scale = parameters
    rows, columns = weight_format.padded_shape
    sections = {"scales": _pack_records(weight_format, scales)}
    if zero_points is not None:
        sections["zeros"] = _pack_records(weight_format, zero_points)
    if "factors" in weight_format.sections:
        of_rows = (
            np.ones(weight_format.n, np.float32) if weight_format.policy.group_size else scales[:, 0].astype(np.float32)
        )
        sections["factors"] = extended(of_rows * np.float32(1 if global_scale is None else global_scale), (rows,))
    if "units" in weight_format.sections:
        with np.errstate(over="ignore"):  # only for scales so unusual that no kernel reads these
            units = (powers_to_fit_fp8(weight_format.policy, scales) * (global_scale or 1)).astype(np.float32)
        sections["units"] = extended(units, (rows,))
    if order is not None:
        sections["order"] = extended(order, (columns,))
        sections["stored_at"] = extended(np.argsort(order).astype(np.int32), (columns,))
    return sections


def unpack_parameters(weight_format: Format, read: Callable[[View], Values], global_scale: float | None) -> Parameters:
    """Unpacks everything of a weight except its codes. `read` fetches one section."""

    def records(name: str) -> Values:
        return _unpack_records(weight_format, read(weight_format.sections[name]))[: weight_format.n]

    order = read(weight_format.sections["order"])[: weight_format.k] if weight_format.reordered else None
    return Parameters(
        records("scales"), records("zeros") if weight_format.policy.zero_points else None, order, global_scale
    )


class HostWeight(NamedTuple):
    """A weight's buffer on the CPU. `strips` picks some strips of rows, or all."""

    weight_format: Format
    buffer: Bytes

    def section(self, name: str) -> Values:
        view = self.weight_format.sections[name]
        return self.buffer[slice(*view.extent)].view(view.dtype.numpy)

    def _strips(self, name: str, strips: Any) -> Values:
        return self.section(name).reshape(self.weight_format.padded_shape[0] // STRIP, -1)[strips]

    def codes(self, strips: Any = slice(None)) -> Bytes:
        packed, columns = self._strips("codes", strips), self.weight_format.padded_shape[1]
        if self.weight_format.policy._code.bits == 4:
            nibbles = np.stack([packed & 15, packed >> 4], axis=-1).reshape(len(packed), -1, 4, 8, 4, 4, 2, 2, 2)
            packed = nibbles.transpose(np.argsort(_NIBBLE_ORDER))
        else:
            packed = packed.reshape(-1, 8, 2).mT
        return packed.reshape(-1, columns)[:, : self.weight_format.k]

    def values(self, rows: NDArray[np.intp] | None = None) -> Values:
        """Rows of the weight in float32, rounded as in dequantize.cu."""
        weight_format, policy = self.weight_format, self.weight_format.policy
        rows = np.arange(weight_format.n) if rows is None else rows
        strips, positions = np.unique(rows // STRIP, return_inverse=True)
        picked = positions * STRIP + rows % STRIP

        def spread(name: str) -> Values:
            records = _unpack_records(weight_format, self._strips(name, strips))[picked].astype(np.float32)
            return records.repeat(policy.group_size, axis=1)[:, : weight_format.k] if policy.group_size else records

        codes = self.codes(strips)[picked]
        if policy._code.table:
            values = np.array(policy._code.table, np.float32)[codes]
        elif policy._code.float_type:
            values = codes.view(policy._code.float_type).astype(np.float32)
        else:
            values = codes - (spread("zeros") if policy.zero_points else np.float32(policy._code.zero))
        if policy.group_size:
            values *= spread("scales")
        if "factors" in weight_format.sections:
            values *= self.section("factors")[rows, None]
        return values[:, self.section("stored_at")[: weight_format.k]] if weight_format.reordered else values


def sample_sections(weight_format: Format, length: int) -> dict[str, Values]:
    """Returns a pattern to repeat through each section, which makes a random weight whose products are of moderate
    size.
    """
    generator, policy = np.random.default_rng(0), weight_format.policy
    scale = 1 if weight_format.scale_type is DType.FP8_E4M3 else 2 / largest_value(policy) / weight_format.k**0.25
    scales = scale * generator.uniform(0.5, 1.5, 1021)
    noise = generator.integers(256, size=length, dtype=np.uint8)
    identity = np.minimum(np.arange(weight_format.padded_shape[1] * weight_format.reordered), weight_format.k - 1)
    patterns = {
        "codes": noise * policy._code.are_valid(noise >> 8 - policy._code.bits),
        "scales": scales,
        "zeros": noise >> (8 - policy._code.bits),
        "factors": np.ones(1) if policy.group_size else scales,
        "units": powers_to_fit_fp8(policy, scales[None]),
        "order": identity,
        "stored_at": identity,
    }
    return {name: patterns[name].astype(view.dtype.numpy) for name, view in weight_format.sections.items()}
