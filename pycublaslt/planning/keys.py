"""A problem's key in the cache. Stored keys must keep matching, so a field at its default is left out."""

import os
from typing import Any

from .. import binding
from ..formats import AnyView, Format
from ..policies import SIZE_LIMIT
from ..problem.problem import Problem
from ..problem.rows import row_bucket
from ..problem.table import ROLES
from ..views import FULL_ALIGNMENT, View

# These change what cuBLASLt computes.
_ENVIRONMENT = (
    "NVIDIA_TF32_OVERRIDE",
    "CUBLAS_EMULATE_SINGLE_PRECISION",
    "CUBLAS_EMULATE_DOUBLE_PRECISION",
    "CUBLAS_EMULATION_STRATEGY",
    "CUBLAS_FIXEDPOINT_EMULATION_MANTISSA_BIT_COUNT",
    "CUBLAS_EMULATION_SPECIAL_VALUES_SUPPORT_MASK",
)
# The fields that every key spells in a way of its own. Any other, present or future, enters under its name.
_SPELLED_OUT = {
    "device",
    "precision",
    "workspace_limit",
    "activation",
    "m",
    "n",
    "k",
    "out_n",
    "a",
    "b",
    "out",
    "operands",
}
_LEFT_OUT = {"adds_to_bias_grad"}  # it changes only the last step's store, so both ways share a choice


def _operand_entry(view: AnyView, axes: str, sizes: dict[str, int]) -> list[Any]:
    """Returns an operand's dtype, alignment and strides, and any size along `axes` that the problem's sizes do not
    imply.
    """
    if isinstance(view, View):
        other_sizes = [size for size, axis in zip(view.shape[-2:], axes) if size != sizes.get(axis, 1)]
        entry = [str(view.dtype), view.alignment, *view.strides, *other_sizes]
        return [*entry, "conjugated"] if view.conjugated else entry
    # Format 1 spells a quantized weight's orientation as strides: 1 along K, and SIZE_LIMIT along N.
    strides = (1, SIZE_LIMIT) if view.transposed else (SIZE_LIMIT, 1)
    steps = [stride if size > 1 else 0 for stride, size in zip(strides, view.shape[-2:])]
    return [str(view.dtype), FULL_ALIGNMENT, *(0 for _ in view.batch), *steps]


def _weight_entries(weight_format: Format) -> dict[str, Any]:
    ranges = weight_format.ranges
    traits = str(weight_format.scale_type), weight_format.has_global_scale, weight_format.reordered, ranges.fits_fp16
    entries = {"weight": [*vars(weight_format.policy).values(), *traits]}
    if not (ranges.usual and ranges.even_rows):
        entries["unusual_scales"] = [ranges.usual, ranges.even_rows]
    return entries


def key_for(problem: Problem) -> dict[str, Any]:
    device, sizes = problem.device, problem.sizes
    bucketed = sizes | {problem.rows_axis: row_bucket(problem.rows, problem.is_quantized)}
    # A grouped GEMM's other sizes are its groups and its tokens, and token counts share a bucket.
    axes = {role: "" if problem.groups else ROLES[role].axes for role in problem.views}
    key: dict[str, Any] = {
        "device": [device.model, *device.capability, device.multiprocessors],
        "sizes": [*problem.batch, bucketed["m"], bucketed["n"], bucketed["k"]],
        "precision": problem.precision.value,
        "activation": problem.activation,
        "workspace_limit": problem.workspace_limit,
        "operands": {role: _operand_entry(view, axes[role], sizes) for role, view in problem.views.items()},
    }
    for field, value in zip(problem._fields, problem):
        if field not in _SPELLED_OUT and field not in _LEFT_OUT and value != problem._field_defaults[field]:
            key[field] = list(value) if isinstance(value, tuple) else value  # as JSON gives it back
    if problem.clamps:
        key["clamps"] = list(problem.clamps.stored())
    if problem.is_quantized:
        key |= _weight_entries(problem.weight.format)
    if not device.is_host:
        key["cublaslt"] = binding.version()
        key["environment"] = {name: os.environ[name] for name in _ENVIRONMENT if name in os.environ}
    return key
