"""Tuned choices, in memory and as one small JSON file each. docs/plans.md gives the format."""

import bisect
import hashlib
import json
import os
from typing import Any, NamedTuple

from .. import binding
from ..errors import ArgumentError
from ..problem.problem import AXES, Problem
from ..runtime import store
from ..views import round_up
from .candidates import Candidate

FORMAT = 1
_LARGEST_ENTRY = 1 << 16
# These change what cuBLASLt computes.
_ENVIRONMENT = (
    "NVIDIA_TF32_OVERRIDE",
    "CUBLAS_EMULATE_SINGLE_PRECISION",
    "CUBLAS_EMULATE_DOUBLE_PRECISION",
    "CUBLAS_EMULATION_STRATEGY",
    "CUBLAS_FIXEDPOINT_EMULATION_MANTISSA_BIT_COUNT",
    "CUBLAS_EMULATION_SPECIAL_VALUES_SUPPORT_MASK",
)


class Entry(NamedTuple):
    choice: Candidate
    effort: str  # "measure" or "exhaustive"
    rows: int  # at which it was timed
    microseconds: float
    timed: int  # how many candidates
    losers: tuple[str, ...]  # a line for each of the closest, and for any that was wrong


_entries: store.Memo[tuple[object, str], Entry] = store.Memo(4096)


def row_bucket(rows: int, quantized: bool = False) -> int:
    """The largest row count that shares its tuning with this one."""
    if rows <= 1:
        return rows
    if quantized and rows <= 8:  # the decode kernel has faster forms for these than for 16
        return 8
    return round_up(rows, 16) if rows <= 128 else 1 << (rows - 1).bit_length()


def bucket_rows(rows: int, quantized: bool = False) -> range:
    """The row counts of this one's bucket, up to itself."""
    top = row_bucket(rows, quantized)
    return range(bisect.bisect_left(range(rows), top, key=lambda count: row_bucket(count, quantized)), rows + 1)


def bucket_tops(max_rows: int, quantized: bool) -> list[int]:
    tops = [min(1, max_rows)]
    while tops[-1] < max_rows:
        tops.append(min(row_bucket(tops[-1] + 1, quantized), max_rows))
    return tops


def key_for(problem: Problem) -> dict[str, Any]:
    """Stored keys must keep matching, so a new field may only appear for problems that could not be stated before."""
    device, sizes = problem.device, {"m": problem.m, "n": problem.n, "k": problem.k}
    key: dict[str, Any] = {
        "device": [device.model, *device.capability, device.multiprocessors],
        "sizes": [
            *problem.batch,
            *(
                row_bucket(size, bool(problem.b.packed)) if axis == problem.rows_axis else size
                for axis, size in sizes.items()
            ),
        ],
        "precision": problem.precision.value,
        "activation": problem.activation,
        "workspace_limit": problem.workspace_limit,
        "operands": {
            role: [str(view.dtype), view.alignment, *view.strides]
            + [size for size, axis in zip(view.shape[-2:], AXES[role]) if size != sizes.get(axis, 1)]
            for role, view in problem.views.items()
        },
    }
    for field in ("fast_accumulation", "gradient", "rows_axis"):
        if getattr(problem, field) != Problem._field_defaults[field]:
            key[field] = getattr(problem, field)
    if layout := problem.b.packed:
        traits = layout.has_global_scale, layout.reordered, layout.ranges.fits_fp16
        key["weight"] = [*vars(layout.policy).values(), str(layout.scale_type), *traits]
        if not all(layout.ranges[1:]):
            key["unusual_scales"] = list(layout.ranges[1:])
    if not device.is_host:
        key["cublaslt"] = binding.version()
        key["environment"] = {name: os.environ[name] for name in _ENVIRONMENT if name in os.environ}
    return key


def _digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def file_name(key: dict[str, Any]) -> str:
    return f"plans/{_digest(key)[:32]}.json"


def _read(name: str) -> dict[str, Any]:
    try:
        document = json.loads(store.read(name, _LARGEST_ENTRY))
    except (ValueError, RecursionError):
        return {}
    return document if isinstance(document, dict) else {}


def _parse(document: dict[str, Any], key: dict[str, Any]) -> Entry | None:
    checksum = document.pop("checksum", None)
    if document.get("format") != FORMAT or document.get("key") != key or checksum != _digest(document):
        return None
    match document:
        case {
            "effort": str(effort),
            "rows": int(rows),
            "microseconds": float(time),
            "timed": int(timed),
            "losers": [*losers],
        }:
            try:
                choice = Candidate.from_json(document.get("choice"))
            except ArgumentError:
                return None
            return Entry(choice, effort, rows, time, timed, tuple(map(str, losers)))
    return None


def stored(name: str) -> tuple[dict[str, Any], Entry] | None:
    """An intact file's key and entry, whatever it is for."""
    document = _read(name)
    key = document.get("key")
    entry = _parse(document, key) if isinstance(key, dict) and file_name(key) == name else None
    return (document["key"], entry) if entry else None


def load(problem: Problem) -> Entry | None:
    """The caller must still check that the choice fits the problem."""
    key = key_for(problem)
    name = file_name(key)
    place = store.cache_dir(), name
    entry = _entries.get(place) or _parse(_read(name), key)
    return entry and _entries.keep(place, entry)


def save(problem: Problem, entry: Entry) -> None:
    key = key_for(problem)
    name = file_name(key)
    _entries.keep((store.cache_dir(), name), entry)
    present = _read(name).get("format")
    if isinstance(present, int) and present > FORMAT:
        return
    document = {"format": FORMAT, "key": key, **entry._asdict(), "choice": entry.choice.to_json()}
    store.publish(name, json.dumps(document | {"checksum": _digest(document)}, indent=1).encode() + b"\n")


def forget() -> None:
    _entries.forget()
