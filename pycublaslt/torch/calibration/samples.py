"""The batches that a model is calibrated on: the user's, or text that the model samples itself."""

import contextlib
import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ...calls.torch_private import tree_leaves
from ...errors import ArgumentError, ArgumentTypeError
from ...policies import QuantPolicy
from ...progress import progress
from ..annotations import DuckModule

SELF = "self"
CalibrationLike: TypeAlias = str | Tensor | np.ndarray | Mapping[str, Any] | Iterable[Any] | None
LENGTH = 256  # of a sampled sequence
SAMPLED_TOKENS = {"cuda": 131072, "cpu": 16384}
BATCH_TOKENS = 4096
_MOST_ROOM = 4 << 30
_COMMON_TOKENS = range(300, 8000)  # vocabularies begin with special tokens and bytes, and go on by frequency
_FORMS = 'pass "self", token ids [sequences, length], or an iterable of batches for the model'


class Batch(NamedTuple):
    """The arguments of one call of the model."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Batches(tuple[Batch, ...]):
    """Batches that have been checked."""


def room_on(device: torch.device) -> int:
    """Returns the bytes that sampling's KV cache may take, and later the hidden states.

    It does not depend on the free memory, since the sampled text would then differ from run to run.
    """
    is_gpu = device.type == "cuda"
    return min(_MOST_ROOM, torch.cuda.get_device_properties(device).total_memory // 12) if is_gpu else _MOST_ROOM


def _tensor(value: Any) -> Any:
    """Turns NumPy arrays and lists of token ids into tensors."""
    if isinstance(value, np.ndarray):
        return torch.tensor(value.astype(np.int64) if value.dtype.kind in "iu" else value, device="cpu")
    leaves = tree_leaves(value) if isinstance(value, list) else ()
    if not leaves or not all(isinstance(leaf, numbers.Integral) for leaf in leaves):
        return value
    try:
        return torch.tensor(value, device="cpu")
    except (TypeError, ValueError):
        raise ArgumentError("calibration: a batch has sequences of unequal lengths; pad them, and add a mask") from None


def _batch(item: Any) -> Batch:
    if isinstance(item := _tensor(item), Mapping):
        return Batch((), {name: _tensor(value) for name, value in item.items()})
    if isinstance(item, Tensor):
        return Batch((item if item.is_floating_point() else torch.atleast_2d(item.long()),), {})
    if isinstance(item, tuple | list):
        return Batch(tuple(map(_tensor, item)), {})
    remedy = "tokenize the text first" if isinstance(item, str) else _FORMS
    raise ArgumentTypeError(f"calibration: a batch is a {type(item).__name__}; {remedy}")


def _check(index: int, batch: Batch) -> None:
    named = [("", batch.args), *batch.kwargs.items()]
    tensors = [(name, leaf) for name, value in named for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]
    if not any(tensor.numel() for _, tensor in tensors):
        raise ArgumentError(f"calibration: batch {index} has no values; {_FORMS}")
    for name, tensor in tensors:
        if (tensor.isnan() if "mask" in name else ~tensor.isfinite()).any():
            raise ArgumentError(f"calibration: batch {index} holds NaN or infinity; leave that sample out")


def _split(ids: Tensor) -> tuple[Tensor, ...]:
    if ids.dim() != 2 or ids.is_floating_point():
        raise ArgumentError(f"calibration: got a tensor of {ids.dtype} {tuple(ids.shape)}; {_FORMS}")
    return ids.split(max(1, BATCH_TOKENS // max(1, ids.shape[1])))


def checked(calibration: CalibrationLike, *policies: object) -> str | Batches | None:
    """Returns None, "self", or the user's batches. An iterator is read to its end."""
    if calibration is not None and not any(isinstance(policy, QuantPolicy) for policy in policies):
        raise ArgumentError("calibration says how to quantize; give a policy too, such as lt.PerGroupInt4()")
    if calibration is None or isinstance(calibration, Batches):
        return calibration
    if isinstance(calibration, str) and calibration == SELF:
        return SELF
    if isinstance(calibration, str | bytes) or not isinstance(calibration, Iterable):
        raise ArgumentError(f"calibration: got {calibration!r}; {_FORMS}")
    if isinstance(calibration, Tensor | np.ndarray):
        calibration = _split(_tensor(calibration))
    batches = Batches(map(_batch, [calibration] if isinstance(calibration, Mapping) else calibration))
    if not batches:
        raise ArgumentError(f"calibration has no batches; {_FORMS}")
    for index, batch in enumerate(batches):
        _check(index, batch)
    return batches


def can_sample(model: DuckModule) -> bool:
    """Whether it is a transformers model that continues a text."""
    return (
        hasattr(model, "generate")
        and hasattr(model, "can_generate")
        and model.can_generate()
        and not model.config.is_encoder_decoder
    )


def check_suits(calibration: str | Batches | None, model: DuckModule) -> None:
    if calibration == SELF and not can_sample(model):
        raise ArgumentError(
            f'calibration: "self" needs a causal language model of transformers, and {type(model).__name__} is not '
            "one; pass an iterable of batches for it"
        )


@contextlib.contextmanager
def _seeded(device: torch.device) -> Iterator[None]:
    """Seeds the generators that sampling uses, and gives them their state back afterwards."""
    gpus = [device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[index] for index in gpus)):
            generator.manual_seed(0)
        yield


def _sequences_at_once(model: DuckModule, config: Any) -> int:
    """Estimates how many sequences' KV cache fits the room for it."""
    heads = getattr(config, "num_attention_heads", None) or 1
    width = getattr(config, "head_dim", None) or model.get_input_embeddings().weight.shape[1] // heads
    shared_heads = getattr(config, "num_key_value_heads", None) or heads
    token_bytes = 2 * getattr(config, "num_hidden_layers", 1) * shared_heads * width * model.dtype.itemsize
    return min(max(1, room_on(model.device) // (LENGTH * token_bytes)), 256)


def sampled(model: DuckModule) -> Batches:
    """Samples text at temperature 1, past any end of sequence.

    A quarter of the sequences begin with the model's own first token, and the others with a random common one.
    """
    from transformers import GenerationConfig

    config, vocabulary = model.config.get_text_config(decoder=True), len(model.get_input_embeddings().weight)
    length = min(LENGTH, getattr(config, "max_position_embeddings", None) or LENGTH)
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": length - 1, "use_cache": True}
    # `generate` would fill any gap in the options from the model's own, which may penalise or stop.
    owners = [module for module in model.modules() if "generation_config" in vars(module)]
    with contextlib.ExitStack() as afterwards, _seeded(model.device):
        for owner in owners:
            afterwards.callback(setattr, owner, "generation_config", owner.generation_config)
            owner.generation_config = GenerationConfig(**options)
        common = _COMMON_TOKENS if vocabulary >= _COMMON_TOKENS.stop else range(vocabulary)
        starts = torch.randint(
            common.start, common.stop, (SAMPLED_TOKENS[model.device.type] // LENGTH, 1), device="cpu"
        )
        if (first := getattr(config, "bos_token_id", None)) is not None and 0 <= first < vocabulary:
            starts[::4] = first
        prompts = progress(starts.to(model.device).split(_sequences_at_once(model, config)), "sampling", "batches")
        texts = [model.generate(input_ids=each, attention_mask=torch.ones_like(each)).cpu() for each in prompts]
    return Batches(map(_batch, _split(torch.cat(texts))))
