"""Tells what has become of a model's linear layers."""

import collections
from typing import NamedTuple

from torch import nn

from ..fusion.blocks import Described, fused_calls, fused_mixtures, plan_of, start_run
from ..layer_types import holds_codes, is_linear, linear_layers, why_not_linear
from ..linear import Linear
from ..names import by_cause, without_numbers


class _Kind(NamedTuple):
    name: str
    format: str
    notes: str


def _fused_parts(call: Described, names: dict[nn.Module, str]) -> str:
    layers = list(dict.fromkeys(call.layers))
    is_joined = len(layers) > 1 and layers[0]._operand()[2]
    parts = {
        f"joined ({', '.join(names[layer].rpartition('.')[2] for layer in layers)})": is_joined,
        "norm": call.recipe.normed,
        f"{call.recipe.gate_activation} gate": call.recipe.gate_activation,
        "residual": call.takes_residual,
    }
    return ", ".join(text for text, applies in parts.items() if applies)


def _weight_bytes(module: nn.Module) -> int:
    return sum(
        each.nbytes for name, each in module.named_parameters(recurse=False) if each.dim() > 1 and "bias" not in name
    )


def _kind(name: str, module: nn.Module, fused: str) -> _Kind:
    notes = [f"fused: {fused}"] if fused else []
    if isinstance(module, Linear) and (precision := module.spec.describe_precision()):
        notes.insert(0, f"precision: {precision}")
    if holds_codes(module):
        *_, weight = module.quantized_weights().values()
        notes += [f"{len(weight)} experts"] if weight.dim() == 3 else []
        return _Kind(without_numbers(name), str(weight.policy), "; ".join(notes))
    cause = None if is_linear(module) else why_not_linear(name, module)
    cause = cause or vars(module).get("_why_dense") or ("no policy" if isinstance(module, Linear) else "not converted")
    types = sorted({str(each.dtype).removeprefix("torch.") for each in module.parameters() if each.dim() > 1})
    notes.append(f"dense: {cause}")
    return _Kind(without_numbers(name), ", ".join(types), "; ".join(notes))


def _table(rows: list[tuple[str, ...]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    aligns = [str.rjust if title in ("Count", "MB") else str.ljust for title in rows[0]]
    lines = ("  ".join(align(cell, width) for align, cell, width in zip(aligns, row, widths)) for row in rows)
    return "\n".join(line.rstrip() for line in lines)


def summary(model: nn.Module) -> str:
    """Returns a table of the model's kinds of linear layer.

    Each row gives the format, the size, what is fused into those layers and, if they are dense, the reason.
    """
    layers, names = set(linear_layers(model).values()), {module: name for name, module in model.named_modules()}
    fused = {layer: _fused_parts(call, names) for call in fused_calls(model) for layer in call.layers}
    fused |= dict.fromkeys(fused_mixtures(model), "router")
    sizes = collections.defaultdict(list)
    for module, name in names.items():
        if module in layers or holds_codes(module) or why_not_linear(name, module):
            sizes[_kind(name, module, fused.get(module, ""))].append(_weight_bytes(module))
    rows: list[tuple[str, ...]] = [("Layers", "Count", "Format", "MB", "Notes")]
    for kind, each in sizes.items():
        rows.append((kind.name or "the model", str(len(each)), kind.format, f"{sum(each) / 1e6:.2f}", kind.notes))
    total = sum(each.nbytes for each in (*model.parameters(), *model.buffers()))
    runs = {names[block]: start_run(block, plan, trains=block.training) for block in names if (plan := plan_of(block))}
    halted = {name: run for name, run in runs.items() if isinstance(run, str)}
    lines = [_table(rows), f"With all else, the model takes {total / 1e6:.2f} MB. Fused blocks: {len(runs)}."]
    if halted:
        lines.append(f"These run unfused for now: {by_cause(halted)}.")
    for inner in names:
        describe = getattr(vars(inner).get("hf_quantizer"), "describe_decoding", None)
        if describe and (line := describe(inner)):
            lines.append(line)
    return "\n".join(lines)
