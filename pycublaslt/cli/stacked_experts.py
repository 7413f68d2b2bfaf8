"""Gives a checkpoint a dense layer for each expert, where one tensor holds all those of a module."""

import warnings
from collections.abc import Collection
from typing import Any, NamedTuple

from ..checkpoints.formats.reader import WIDE
from ..checkpoints.loading import CheckpointIndex
from ..checkpoints.shards import Stored
from ..errors import CheckpointError
from ..saving import has_transformers
from ..steps.host import Values


class Slice(NamedTuple):
    stack: Stored
    layout: Any
    expert: int
    projection: str

    def weight(self) -> Values:
        one = self.stack.at(self.expert).array()[None]
        return self.layout.by_projection(self.stack.name.rpartition(".")[2], one)[self.projection][0]


def _layouts(contents: CheckpointIndex, names: Collection[str]) -> dict[str, Any]:
    """Asks the model's own code how these expert weights are laid out, which nothing in the files says."""
    if not names or not has_transformers():
        return {}
    from ..torch.models.stock_loading import stack_layouts

    try:
        return stack_layouts(contents, names)
    except CheckpointError:
        return {}


def slices_in(contents: CheckpointIndex, can_split: bool) -> dict[str, Slice]:
    """Returns each expert's slices of the 3-D weights, by layer name, and warns of the weights that stay whole."""
    stacks = {
        name: each
        for name, each in contents.others.items()
        if len(each.shape) == 3 and each.dtype in WIDE and ("expert" in name or "moe" in name)
    }
    layouts, slices = _layouts(contents, stacks) if can_split else {}, dict[str, Slice]()
    for name, layout in layouts.items():
        module, _, part = name.rpartition(".")
        if all(f"{module}.{each}" in layouts for each in layout.weight_names):
            stack, projections = stacks.pop(name), ["down"] if part == "down_proj" else layout.projections[:-1]
            for expert in range(stack.shape[0]):
                slices |= {f"{module}.{expert}.{each}_proj": Slice(stack, layout, expert, each) for each in projections}
    if stacks:
        warnings.warn(
            f"{len(stacks)} tensors of stacked experts, such as {min(stacks)}, stay dense. Quantizing them needs our "
            "own format, torch and transformers, and experts of a supported kind",
            stacklevel=2,
        )
    return slices
