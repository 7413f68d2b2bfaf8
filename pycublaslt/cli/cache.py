"""`pycublaslt cache`."""

import argparse
import re
from pathlib import Path
from typing import Any

from ..planning import cache
from ..runtime.store import DRAFT_NAME, cache_dir

# The folder may be one that holds other things too, so only pycublaslt's own names count.
KINDS = {"plans": r"[0-9a-f]{32}\.json", "kernels": r"\w+-[0-9a-f]{32}\.cubin"}


def _files(kind: str, pattern: str) -> list[Path]:
    return sorted(path for path in (cache_dir() / kind).glob("*") if re.fullmatch(pattern, path.name))


def _row(key: dict[str, Any], entry: cache.Entry) -> dict[str, Any]:
    match key:
        case {"device": [model, *_], "sizes": [*sizes], "operands": {"a": [dtype, *_]} as operands}:
            stages = [role for role in operands if role not in ("a", "b", "out")] + [key.get("activation")]
            weight = key.get("weight")
            return {
                "device": model,
                "M_N_K": " x ".join(map(str, sizes)),
                "type": dtype,
                "weight": weight[0] if isinstance(weight, list) and weight else "dense",
                "with": ", ".join(str(stage) for stage in stages if stage),
                "route": entry.choice.route,
                "microseconds": entry.microseconds,
            }
    return {}


def listing(options: argparse.Namespace) -> dict[str, Any]:
    plans, kernels = (_files(*kind) for kind in KINDS.items())
    rows = [row for path in plans if (found := cache.stored(f"plans/{path.name}")) and (row := _row(*found))]
    return {
        "plans": sorted(rows, key=lambda row: [part.zfill(20) for part in row["M_N_K"].split()[::-1]]),
        "folder": str(cache_dir()),
        "tuned_choices": len(rows),
        "damaged_or_newer": len(plans) - len(rows),
        "kernels": len(kernels),
        "bytes": sum(path.stat().st_size for path in plans + kernels),
    }


def clear(options: argparse.Namespace) -> dict[str, Any]:
    report: dict[str, Any] = {"folder": str(cache_dir())}
    for kind in [options.only] if options.only else KINDS:
        files = _files(kind, KINDS[kind])
        for path in files + _files(kind, DRAFT_NAME):
            path.unlink(missing_ok=True)
        report[f"{kind}_deleted"] = len(files)
    return report
