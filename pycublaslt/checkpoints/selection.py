"""Picks layers by their dotted names."""

import fnmatch
import re
from collections.abc import Collection, Iterable

from ..errors import ArgumentError, ArgumentTypeError

# One projection of one expert: its module, its number and its own name.
EXPERT_LAYER = re.compile(r"(.+)\.(\d+)\.(gate_up_proj|gate_proj|up_proj|down_proj|w1|w2|w3)")
# The stored scales of activations and of the KV cache, which pycublaslt does not use and does not export.
ACTIVATION_SCALE = re.compile(r"(^|\.|_proj_)(input|output|activation|k|v|kv|q)_(global_)?(scale|zero_point)$")


def _matches(name: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*") or f".{pattern}." in f".{name}."


def patterns_of(skip: str | Iterable[str] | None) -> list[str]:
    patterns = (
        [] if skip is None else list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    )
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise ArgumentTypeError(f"skip: got {pattern!r}; pass names of layers, or patterns such as '*_proj'")
    return patterns


def skipped(names: Collection[str], skip: str | Iterable[str] | None) -> set[str]:
    """Returns the names of which a pattern matches whole parts.

    For example, "mlp", "layers.0" and "*_proj" all match layers.0.mlp.up_proj.
    """
    found: set[str] = set()
    for pattern in patterns_of(skip):
        if not (matching := {name for name in names if _matches(name, pattern)}):
            examples = ", ".join(list(names)[-3:]) or "none at all"
            raise ArgumentError(f"skip: {pattern!r} matches no linear layer; the last of them are {examples}")
        found |= matching
    return found


def routers(names: Collection[str]) -> set[str]:
    """Returns the names within a MoE's router, which is called "router", or "gate" beside the "experts".

    A router stays dense, since rounding it would send many tokens to other experts, and would save almost nothing.
    """
    blocks = {f".{name}.".partition(".experts.")[0] for name in names if ".experts." in f".{name}."}
    in_gates = {name for name in names if ".gate." in f".{name}." and f".{name}.".partition(".gate.")[0] in blocks}
    return in_gates | {name for name in names if ".router." in f".{name}."}
