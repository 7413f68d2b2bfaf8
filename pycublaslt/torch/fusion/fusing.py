"""`fuse`: finds a model's blocks, and fuses each one that then gives the same result."""

import collections
import contextlib
import inspect
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ...errors import ArgumentError, ArgumentTypeError, Error
from ...precision import Precision
from ...runtime import cuda
from ..hooks import has_hooks
from ..kinds import check_model, is_quantized
from ..linear import Linear
from ..names import by_cause, inside
from ..options import Options
from .blocks import make_fused, run_fused, start_run, steps_of, unfuse
from .joining import undone_on_error
from .planning import planned_steps, units_of
from .probe import OTHER_USE, Probe

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_EXACT = (Precision.DEFAULT, Precision.FP32)  # the precisions that round nothing further
_PROBE_SHAPE = (2, 3)  # sequences, and the tokens of each
_ROUNDINGS = 8  # by how many a fused block's rows may differ


class _NotFusedError(Exception):
    """Says why a block stays as it is."""


def _our_layers(module: nn.Module) -> list[Linear]:
    return [each for each in module.modules() if isinstance(each, Linear)]


def _blocks(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The outermost modules with several layers of ours that hold no list of such modules."""
    lists = [each for each in module.modules() if isinstance(each, nn.ModuleList | nn.Sequential | nn.ModuleDict)]
    if module in lists or any(len(_our_layers(item)) > 1 for each in lists for item in each.children()):
        for part, child in module.named_children():
            yield from _blocks(child, inside(name, part))
    elif len(_our_layers(module)) > 1:
        yield name, module


def _default_arguments(model: nn.Module) -> Arguments:
    generator, first = torch.Generator().manual_seed(0), _our_layers(model)[0]
    if not hasattr(model, "get_input_embeddings"):
        x = torch.randn(*_PROBE_SHAPE, first.in_features, generator=generator, device="cpu")
        return (x.to(first._operand().device, first.weight.dtype),), {}
    table = model.get_input_embeddings().weight
    tokens = torch.randint(min(len(table), 64), _PROBE_SHAPE, generator=generator, device="cpu").to(table.device)
    return (), {"input_ids": tokens, **_accepted(model, decoder_input_ids=tokens)}


def _accepted(model: nn.Module, **keywords: Any) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if name in inspect.signature(model.forward).parameters}


def _copied(arguments: Any) -> Any:
    """A block may write into what it is given."""
    return tree_map_only(Tensor, Tensor.clone, arguments)


def _first_calls(model: nn.Module, blocks: Collection[nn.Module], inputs: Any) -> dict[nn.Module, Arguments]:
    found: dict[nn.Module, Arguments] = {}

    def record(block: nn.Module, *arguments: Any) -> None:
        found.setdefault(block, _copied(arguments))

    with contextlib.ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(record, with_kwargs=True))
        try:
            if inputs is None:
                args, kwargs = _default_arguments(model)
            else:
                args, kwargs = ((), dict(inputs)) if isinstance(inputs, Mapping) else (inputs, {})
            model(*args, **kwargs | _accepted(model, use_cache=False))  # a block is called again with what it got
        except Exception as error:
            if isinstance(error, Error | torch.OutOfMemoryError) and not isinstance(error, ValueError | TypeError):
                raise
            raise ArgumentError(
                f"inputs: the model fails on {'made-up ones' if inputs is None else 'them'} ({type(error).__name__}: "
                f"{error}); pass the arguments of a small call as inputs"
            ) from error
    return found


def _check_same(block: nn.Module, given: Arguments, found: Any, expected: Any) -> None:
    exact = all(Options.from_text(each.options).precision.precision in _EXACT for each in _our_layers(block))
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
                raise _NotFusedError("fused, it gave another result")


def _fuse_block(block: nn.Module, arguments: Arguments | None, tied: Collection[nn.Module]) -> None:
    if arguments is None:
        raise _NotFusedError("the inputs do not reach it")
    if any(has_hooks(module) for module in block.modules() if module is not block) or "forward" in vars(block):
        raise _NotFusedError("it has a hook inside")
    probe, (args, kwargs) = Probe(block, units := units_of(block)), _copied(arguments)
    with probe.watching():
        expected = block.forward(*args, **kwargs)
    probe.use(expected, OTHER_USE)
    with undone_on_error(_our_layers(block)):
        if steps := planned_steps(block, units, probe, tied):
            run = start_run(block, steps)
            assert not isinstance(run, str), run
            try:
                _check_same(block, arguments, run_fused(run, *_copied(arguments)), expected)
            except (TypeError, ValueError, AttributeError, RuntimeError) as error:
                if isinstance(error, torch.OutOfMemoryError | MemoryError):
                    raise
                raise _NotFusedError(f"fused, it raised {type(error).__name__}: {error}") from None
            make_fused(block, steps)


def _tied_layers(model: nn.Module) -> set[nn.Module]:
    holders = collections.defaultdict(list)
    for layer in filter(is_quantized, model.modules()):
        holders[id(layer.packed), layer._part].append(layer)
    return {layer for layers in holders.values() if len(layers) > 1 for layer in layers}


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            yield
    finally:
        for module in training:
            module.training = True


def fuse(model: nn.Module, inputs: tuple[Any, ...] | Mapping[str, Any] | None = None) -> nn.Module:
    """Joins projections that share an input, and moves gates, RMS norms and residual additions into our layers.

    It changes a converted model in place, and returns it. Each block is checked against its unfused self, and a
    warning names those that stay as they are. A block runs fused in evaluation mode, under `torch.no_grad`.

    Args:
        inputs: The arguments of a small call of the model, by position or by name, from which it learns what each
            block computes. By default a few tokens or, for a model without embeddings, a few random rows.
    """
    check_model(model)
    if not isinstance(inputs, tuple | Mapping | None):
        raise ArgumentTypeError(f"inputs: got {type(inputs).__name__}; pass the model's arguments as a tuple or a dict")
    if not _our_layers(model):
        raise ArgumentError("model has none of our layers; call convert or from_pretrained first")
    blocks, tied = {block: name for name, block in _blocks(model)}, _tied_layers(model)
    left = {}
    with _evaluating(model), cuda.translated():
        calls = _first_calls(model, blocks, inputs)
        for block, name in blocks.items():
            unfuse(block)
            try:
                _fuse_block(block, calls.pop(block, None), tied)
            except _NotFusedError as cause:
                left[name] = str(cause)
            torch.cuda.empty_cache()  # the layers' former weights are too small for the next joint ones
    if left:
        warnings.warn(f"fuse leaves these blocks as they are: {by_cause(left)}", stacklevel=2)
    elif not any(map(steps_of, blocks)):
        warnings.warn("fuse found no block with a gate, an RMS norm, a residual or layers to join", stacklevel=2)
    return model
