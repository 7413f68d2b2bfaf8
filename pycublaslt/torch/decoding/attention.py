"""Attention for one new token of each sequence over a static KV cache: its formula, and the launch of its kernel."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.compiler import Specialization
from ...runtime.devices import Device
from ...runtime.kernel_arguments import Arguments, of_type
from ...runtime.launch import Grid
from ...steps.norm import NormOptions
from ...views import ceil_div
from . import launching
from .launching import FLOATS, type_name
from .step import DecodeStep

_STRIDED = {"query": "queries", "key": "new_keys", "value": "new_values", "gate": "gates"}
ARGUMENTS = Arguments(
    (
        *(*_STRIDED.values(), "query_gain", "key_gain", "cosines", "sines", "sinks"),
        *("mask", "first_visible", "position", "keys", "values", "out", *launching.WORKSPACE),
    ),
    of_type("double", *(f"{owner}_norm.{name}" for owner in ("query", "key") for name in NormOptions._fields))
    | of_type("i64", *(f"{owner}_strides.{axis}" for owner in _STRIDED for axis in ("sequence", "head")))
    | of_type("i64", "angle_stride", "mask_stride", "first_stride", "capacity")
    | of_type("float", "scale", "soft_cap"),
)
_SPLITS = (8, 4, 2, 1)
_RING_BYTES = 128  # for each column of a head, in each warp: two tiles of 16 keys and values
_MOST_SHARED_BYTES = 180 << 10  # the rest lets the neighbouring GEMMs start beside this kernel


class Rotation(NamedTuple):
    """A rotary embedding of a head's first `columns`, in pairs that are `interleaved` or lie half of those apart.

    Its tables of cosines and sines have an entry for each column, or with `per_pair` for each pair.
    """

    columns: int = 0
    interleaved: bool = False
    per_pair: bool = False

    def applied(self, heads: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
        """Rotates heads [sequences, heads, width] by tables [sequences, entries]."""
        columns, half = torch.arange(self.columns, device=heads.device), self.columns // 2
        partners = columns ^ 1 if self.interleaved else (columns + half) % self.columns
        entries = columns if not self.per_pair else columns // 2 if self.interleaved else columns % half
        crossed = heads[..., partners] * (columns - partners).sign() * sines[:, None, entries]
        return torch.cat([heads[..., columns] * cosines[:, None, entries] + crossed, heads[..., self.columns :]], -1)


class Formula(NamedTuple):
    scale: float
    soft_cap: float = 0.0  # 0 for none
    rotation: Rotation = Rotation()
    norms: tuple[NormOptions, ...] = ()  # of the queries and of the keys


class Operands(NamedTuple):
    """The tensors of one call. Without `new_keys`, the new token's key and value are in the cache already."""

    queries: Tensor  # [sequences, heads, width]
    keys: Tensor  # the cache [sequences, KV heads, capacity, width]
    values: Tensor
    mask: Tensor  # [sequences or 1, 1, 1, capacity]: true where a key is visible, or a number to add to its score
    new_keys: Tensor | None = None  # [sequences, KV heads, width]
    new_values: Tensor | None = None
    gates: Tensor | None = None  # like the queries. Their sigmoid multiplies the result
    query_gain: Tensor | None = None
    key_gain: Tensor | None = None
    cosines: Tensor | None = None  # [sequences or 1, entries]
    sines: Tensor | None = None
    sinks: Tensor | None = None  # for each head, the score of a further key that has no value


def rms_normed(x: Tensor, gain: Tensor, norm: NormOptions) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + norm.eps).rsqrt() * (norm.offset + gain.to(x.dtype))


def attend_with_torch(formula: Formula, given: Operands, position: int) -> Tensor:
    """Does what the kernel does, on the CPU."""
    wide = torch.promote_types(given.queries.dtype, torch.float32)

    def prepared(heads: Tensor, gain: Tensor | None, index: int) -> Tensor:
        heads = heads.to(wide) if gain is None else rms_normed(heads.to(wide), gain, formula.norms[index])
        if given.cosines is None or given.sines is None:
            return heads
        return formula.rotation.applied(heads, given.cosines, given.sines)

    if given.new_keys is not None and given.new_values is not None:
        given.keys[:, :, position] = prepared(given.new_keys, given.key_gain, 1)
        given.values[:, :, position] = given.new_values
    keys, values = (each[:, :, : position + 1].to(wide) for each in (given.keys, given.values))
    scores = prepared(given.queries, given.query_gain, 0).unflatten(1, (keys.shape[1], -1)) @ keys.mT * formula.scale
    if formula.soft_cap:
        scores = (scores / formula.soft_cap).tanh() * formula.soft_cap
    mask = given.mask[..., : position + 1]
    scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype is torch.bool else scores + mask
    if given.sinks is not None:
        scores = torch.cat([scores, given.sinks.view(keys.shape[1], -1, 1).expand_as(scores[..., :1])], -1)
    result = (scores.softmax(-1)[..., : position + 1] @ values).flatten(1, 2)
    return (result if given.gates is None else result * given.gates.sigmoid()).to(given.queries.dtype)


def takes_cache(keys: Tensor) -> bool:
    """Whether `attend` takes a KV cache of this dtype, device and head width."""
    has_width = keys.shape[-1] % 16 == 0 and keys.shape[-1] <= 256
    return not keys.is_cuda or (has_width and keys.is_contiguous() and launching.has_tensor_cores_for(keys))


def can_attend(given: Operands) -> bool:
    """Whether `attend` takes these operands."""
    queries, keys, mask = given.queries, given.keys, given.mask
    sequences, groups, capacity, width = keys.shape
    if keys.shape != given.values.shape or queries.shape[::2] != (sequences, width) or queries.shape[1] % groups:
        return False
    if mask.shape not in ((1, 1, 1, capacity), (sequences, 1, 1, capacity)) or mask.dtype not in (torch.bool, *FLOATS):
        return False
    alike = keys, given.values, given.new_keys, given.new_values, given.gates, given.query_gain, given.key_gain
    if any(each is not None and each.dtype != queries.dtype for each in alike):
        return False
    if any(each is not None and (each.device != queries.device or each.stride(-1) != 1) for each in given):
        return False
    sizes = (given.query_gain, width), (given.key_gain, width), (given.sinks, queries.shape[1])
    if any(each is not None and each.shape != (size,) for each, size in sizes):
        return False
    has_types = all(each is None or each.dtype in FLOATS for each in (given.cosines, given.sinks))
    return has_types and takes_cache(keys) and given.values.is_contiguous()


class Sizes(NamedTuple):
    kv_heads: int
    group: int  # query heads for each of those
    width: int

    @property
    def passes(self) -> int:
        """The number of teams that share a KV head, since one takes at most eight queries."""
        return ceil_div(self.group, 8)

    @property
    def part_bytes(self) -> int:
        return ceil_div(self.group, self.passes) * self.width * 8

    def ring_bytes(self, warps: int) -> int:
        return warps * _RING_BYTES * (self.width + (8 if self.width % 64 else 0))

    def warps_on(self, device: Device) -> int:
        room = min(device.shared_bytes, _MOST_SHARED_BYTES) - self.part_bytes - 24 * (self.width + 64)
        return next(warps for warps in (8, 4, 2) if self.ring_bytes(warps) <= room)

    def split_for(self, sequences: int, device: Device) -> int:
        """Returns the number of blocks in a team. Two remain where whole teams would leave a last wave half empty."""
        teams = sequences * self.kv_heads * self.passes
        fitting = [split for split in _SPLITS if teams * split <= device.multiprocessors]
        return fitting[0] if fitting else 2 if teams <= 2 * device.multiprocessors else 1


class Variant(NamedTuple):
    """The settings of the kernel that do not depend on the device or on the batch."""

    sizes: Sizes
    rotation: Rotation
    dtype: torch.dtype
    mask_dtype: torch.dtype
    angle_dtype: torch.dtype
    sink_dtype: torch.dtype | None
    appends: bool
    norms: bool
    capped: bool
    gated: bool

    def kernel(self, warps: int, split: int, clusters: bool) -> Specialization:
        types = {
            "element_t": self.dtype,
            "mask_t": self.mask_dtype,
            "angle_t": self.angle_dtype,
            "sink_t": self.sink_dtype,
        }
        return Specialization.of(
            "attend",
            ARGUMENTS,
            **{name: type_name(dtype) for name, dtype in types.items()},
            **self.sizes._asdict(),
            **dict(zip(("rotated", "interleaved", "per_pair"), self.rotation)),
            **{name: getattr(self, name) for name in ("appends", "norms", "capped", "gated")},
            fp16=self.dtype is torch.float16,
            warps=warps,
            split=split,
            clusters=clusters,
        )


@functools.cache
def _prepare(variant: Variant, device: Device) -> int:
    """Compiles the kernels for every batch size side by side, and returns their number of warps."""
    warps = variant.sizes.warps_on(device)
    kernels = [variant.kernel(warps, split, launching.has_clusters(device)) for split in _SPLITS]
    launching.compile_together(kernels, device)
    return warps


def _row_stride(tensor: Tensor | None) -> int:
    return 0 if tensor is None or len(tensor) == 1 else tensor.stride(0)


def attend(formula: Formula, given: Operands, step: DecodeStep) -> Tensor:
    """Returns the result [sequences, heads, width], and writes the new keys and values to the cache."""
    queries = given.queries
    if not queries.is_cuda:
        return attend_with_torch(formula, given, int(step.position))
    (sequences, kv_heads, capacity, width), device = given.keys.shape, launching.device_of(queries)
    sizes = Sizes(kv_heads, queries.shape[1] // kv_heads, width)
    variant = Variant(
        sizes,
        formula.rotation,
        queries.dtype,
        given.mask.dtype,
        angle_dtype=queries.dtype if given.cosines is None else given.cosines.dtype,
        sink_dtype=None if given.sinks is None else given.sinks.dtype,
        appends=given.new_keys is not None,
        norms=bool(formula.norms),
        capped=bool(formula.soft_cap),
        gated=given.gates is not None,
    )
    warps, split = _prepare(variant, device), sizes.split_for(sequences, device)
    first_visible, is_new = step.first_visible(given.mask)
    constants = {"capacity": capacity, "scale": formula.scale, "soft_cap": formula.soft_cap}
    constants |= {"angle_stride": _row_stride(given.cosines), "mask_stride": _row_stride(given.mask)}
    constants["first_stride"] = _row_stride(first_visible)
    for owner, norm in zip(("query", "key"), formula.norms or 2 * [NormOptions(0, 0)]):
        constants[f"{owner}_norm.eps"], constants[f"{owner}_norm.offset"] = norm
    for owner, name in _STRIDED.items():
        strides = (0, 0) if (heads := getattr(given, name)) is None else heads.stride()[:2]
        constants[f"{owner}_strides.sequence"], constants[f"{owner}_strides.head"] = strides
    out = queries.new_empty(queries.shape)
    tensors = given._asdict() | {"first_visible": first_visible, "position": step.position, "out": out}
    # The kernel reads the mask before it waits, so the first one to use a mask must not start early.
    grid = Grid(sequences * kv_heads * sizes.passes * split, 32 * warps, split, sizes.ring_bytes(warps), not is_new)
    kernel_for = functools.partial(variant.kernel, warps, split)
    launching.launch_teams(kernel_for, grid, sizes.part_bytes, step, tensors, constants)
    return out
