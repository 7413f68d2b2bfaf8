"""`pycublaslt check`: compares every kernel family on this GPU with the CPU's reference."""

import argparse
import math
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..errors import ArgumentError
from ..progress import progress
from ..runtime.cuda import translate
from ..runtime.devices import parse_device, using
from ..saving import has_transformers
from . import info
from .check_cases import Case, array_cases


def _excess(found: Any, expected: Any, tolerance: float) -> float:
    """Returns the largest error of any element, in units of the error that it may have."""
    if found.shape != expected.shape:
        return math.inf
    found, expected = (np.asarray(each).astype(np.complex128) for each in (found, expected))
    error, bound = abs(found - expected), tolerance * (abs(expected) + np.sqrt(np.mean(abs(expected) ** 2)))
    with np.errstate(divide="ignore", invalid="ignore"):
        return float(np.nan_to_num(np.where(error == 0, 0, error / bound), nan=np.inf, posinf=np.inf).max())


def outcome(case: Case, device: str) -> dict[str, Any]:
    row = {"family": case.family, "case": case.name}
    try:
        pairs = zip(case.run(device), case.run("cpu"), strict=True)
        excess = max(_excess(*pair, case.tolerance) for pair in pairs)
    except Exception as failure:  # whatever goes wrong belongs in the report
        error = translate(failure)
        return row | {"error_over_bound": None, "result": f"{type(error).__name__}: {' '.join(str(error).split())}"}
    return row | {
        "error_over_bound": excess if math.isfinite(excess) else None,
        "result": "ok" if excess <= 1 else "MISMATCH",
    }


def cases(device: str) -> Iterator[Case]:
    yield from array_cases(device)
    if has_transformers():
        from .check_torch import torch_cases

        yield from torch_cases(device)


def report(options: argparse.Namespace) -> dict[str, Any]:
    start, gpu = time.monotonic(), parse_device(options.device)
    if gpu.is_host:
        raise ArgumentError('device: the CPU is the reference; pass a GPU, such as "cuda:0"')
    with using(gpu):
        rows = [outcome(case, str(gpu)) for case in progress(list(cases(str(gpu))), "checking", "cases")]
    machine = info.report(options)
    return {
        "gpus": [each for each in machine["gpus"] if each["device"] == str(gpu)],
        "parts": [{name: part[name] for name in ("part", "version")} for part in machine["parts"] if part["version"]],
        "cases": rows,
        "pycublaslt": machine["pycublaslt"],
        "python": machine["python"],
        "left_out": "nothing"
        if has_transformers()
        else "the kernels of a decode step and of the loss, which need torch and transformers",
        "seconds": time.monotonic() - start,
        "failures": sum(row["result"] != "ok" for row in rows),
    }
