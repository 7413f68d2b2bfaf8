"""`fuse`: finds a model's blocks, and fuses those whose structure can be established."""

import collections
import copy
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...calls.torch_private import tree_leaves
from ...errors import ArgumentError, ArgumentTypeError, Error
from ...precision import Precision
from ...runtime import cuda
from ..hooks import has_user_hooks
from ..layer_types import check_model, is_quantized
from ..linear import Linear
from ..names import by_cause, inside
from .blocks import make_fused, plan_of, run_fused, start_run, unfuse
from .head import fuse_loss
from .joining import undone_on_error
from .planning import NotFusedError, plan_for

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_EXACT = (Precision.DEFAULT, Precision.FP32)  # the precisions that round nothing further
_ROUNDINGS = 8  # by how many a fused block's rows may differ


def _our_layers(module: nn.Module) -> list[Linear]:
    return [each for each in module.modules() if isinstance(each, Linear)]


def _blocks(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yields the outermost modules that have several converted layers and hold no list of such modules."""
    lists = [each for each in module.modules() if isinstance(each, nn.ModuleList | nn.Sequential | nn.ModuleDict)]
    if module in lists or any(len(_our_layers(item)) > 1 for each in lists for item in each.children()):
        for part, child in module.named_children():
            yield from _blocks(child, inside(name, part))
    elif len(_our_layers(module)) > 1:
        yield name, module


def _scratch_copy(module: nn.Module, arguments: Any) -> tuple[nn.Module, Any]:
    """Returns copies that a call may change. They share only the weights, and are in evaluation mode."""
    twin, arguments = copy.deepcopy((module, arguments), {id(each): each for each in module.parameters()})
    for each in twin.modules():
        each.training = False
    return twin, arguments


def _first_calls(model: nn.Module, names: Collection[str], inputs: Any) -> dict[str, Arguments]:
    """Runs a copy of the model, and returns the arguments with which it first calls each of these blocks."""
    twin, (args, kwargs) = _scratch_copy(model, ((), dict(inputs)) if isinstance(inputs, Mapping) else (inputs, {}))
    blocks, found = {twin.get_submodule(name): name for name in names}, {}

    def record(block: nn.Module, *arguments: Any) -> None:
        if blocks[block] not in found:
            found[blocks[block]] = copy.deepcopy(arguments)

    for block in blocks:
        block.register_forward_pre_hook(record, with_kwargs=True)
    try:
        twin(*args, **kwargs)
    except Exception as error:
        if isinstance(error, Error | torch.OutOfMemoryError) and not isinstance(error, ValueError | TypeError):
            raise
        raise ArgumentError(
            f"inputs: the model fails on them ({type(error).__name__}: {error}); pass the arguments of a small call, "
            "or leave them out"
        ) from error
    return found


def _check_same(block: nn.Module, given: Arguments, found: Any, expected: Any) -> None:
    exact = all(each.spec.precision.precision in _EXACT for each in _our_layers(block))
    inputs = [each for each in tree_leaves(given) if isinstance(each, Tensor)]
    for result, reference in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        if isinstance(reference, Tensor) and reference.is_floating_point() and reference.numel():
            # Where a block cancels its input, the roundings are those of the input.
            rows = [each for each in (reference, *inputs) if each.shape == reference.shape]
            sizes = torch.stack([each.double().norm(dim=-1) for each in rows]).amax(0)
            tolerance = max(_ROUNDINGS * torch.finfo(reference.dtype).eps, 1e-4 if exact else 0.1)
            errors = (result.double() - reference.double()).masked_fill(result == reference, 0)  # a mask's infinities
            is_alike = (result.shape, result.dtype) == (reference.shape, reference.dtype)
            if not (is_alike and (errors.norm(dim=-1) <= tolerance * sizes).all()):
                raise NotFusedError("fused, it gave another result")


def _fuse_block(block: nn.Module, arguments: Arguments | None, tied: Collection[nn.Module]) -> None:
    """Fuses one block. With `arguments`, it stays as it is unless fusing keeps its result for them."""
    if any(has_user_hooks(module) for module in block.modules() if module is not block) or "forward" in vars(block):
        raise NotFusedError("it has a hook inside")
    if arguments:
        twin, (args, kwargs) = _scratch_copy(block, arguments)
        expected = twin.forward(*args, **kwargs)
    with undone_on_error(_our_layers(block)):
        if (plan := plan_for(block, tied)) is None:
            return
        if arguments:
            twin, (own_plan, (args, kwargs)) = _scratch_copy(block, (plan, arguments))
            if isinstance(run := start_run(twin, own_plan), str):
                raise NotFusedError(run)
            if (found := run_fused(run, args, kwargs)) is not NotImplemented:
                _check_same(block, arguments, found, expected)
        make_fused(block, plan)


def _tied_layers(model: nn.Module) -> set[nn.Module]:
    holders = collections.defaultdict(list)
    for layer in filter(is_quantized, model.modules()):
        holders[id(layer.weight)].append(layer)
    return {layer for layers in holders.values() if len(layers) > 1 for layer in layers}


def fuse(model: nn.Module, inputs: tuple[Any, ...] | Mapping[str, Any] | None = None) -> nn.Module:
    """Joins projections that share an input, and fuses gates, RMS norms and residual additions into the GEMMs.

    It changes a converted model in place, and returns it. It reads each block's source code, and does not run the
    model. A warning names the blocks that stay as they are. A block runs fused, also in training, for as long as
    nothing that the fused calls replace has changed. A causal language model's head is fused with its loss.

    Args:
        inputs: The arguments of a small call of the model, by position or by name. A copy of the model is then run
            on them, and a block is fused only if that keeps its result.
    """
    check_model(model)
    if not isinstance(inputs, tuple | Mapping | None):
        raise ArgumentTypeError(f"inputs: got {type(inputs).__name__}; pass the model's arguments as a tuple or a dict")
    if not _our_layers(model):
        raise ArgumentError("model has no converted layers; call convert or from_pretrained first")
    blocks, tied = {block: name for name, block in _blocks(model)}, _tied_layers(model)
    left = {}
    with (
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
        cuda.translated(),
    ):
        calls = {} if inputs is None else _first_calls(model, blocks.values(), inputs)
        for block, name in blocks.items():
            unfuse(block)
            try:
                _fuse_block(block, calls.pop(name, None), tied)
            except NotFusedError as cause:
                left[name] = str(cause)
            torch.cuda.empty_cache()  # the layers' former weights are too small for the next joint ones
    for inner in model.modules():
        fuse_loss(inner)
    if left:
        warnings.warn(f"fuse leaves these blocks as they are: {by_cause(left)}", stacklevel=2)
    elif not any(map(plan_of, blocks)):
        warnings.warn("fuse found no block with a gate, an RMS norm, a residual or layers to join", stacklevel=2)
    return model
