"""The cases of `pycublaslt check` that need torch: the kernels of a decode step, and the fused loss."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor

from ..runtime.devices import parse_device
from ..steps.norm import NormOptions
from ..torch.decoding.attention import Formula, Operands, Rotation, attend
from ..torch.decoding.router import Router, RouterWeights
from ..torch.decoding.step import DecodeStep
from ..torch.loss import linear_cross_entropy
from ..transformers.sampling import sampler_for
from .check_cases import Case

_HALF = torch.float16


def _normal(device: str, *shape: int, seed: int, scale: float = 1.0) -> Tensor:
    return (scale * torch.randn(shape, generator=torch.Generator().manual_seed(seed))).to(device, _HALF)


def _fetched(*tensors: Tensor) -> list[Any]:
    return [each.double().cpu().numpy() for each in tensors]


def _attention(sequences: int, device: str) -> list[Any]:
    position, capacity, width = 700, 720, 128
    shapes: dict[str, tuple[int, ...]] = {"queries": (sequences, 8, width)}
    shapes |= dict.fromkeys(("new_keys", "new_values"), (sequences, 2, width))
    shapes |= dict.fromkeys(("keys", "values"), (sequences, 2, capacity, width))
    tensors = {name: _normal(device, *shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
    angles, mask = _normal("cpu", 1, width, seed=9), torch.arange(capacity, device=device).view(1, 1, 1, -1) <= position
    given = Operands(**tensors, mask=mask, cosines=angles.cos().to(device), sines=angles.sin().to(device))
    step = DecodeStep(None, torch.tensor(position, device=device))
    result = attend(Formula(width**-0.5, rotation=Rotation(width)), given, step)
    return _fetched(result, given.keys[:, :, position], given.values[:, :, position])


def _router(device: str) -> list[Any]:
    router, x = Router(4, sum_eps=0.0, rounds_logits=False), _normal(device, 5, 512, seed=0)
    weights = RouterWeights(_normal(device, 64, 512, seed=1, scale=0.05))
    if x.is_cuda:
        _, ids, shares = router.with_kernel(x, weights, None, NormOptions(0, 0), DecodeStep(None, x.new_zeros(())))
    else:
        ids, shares = router.with_torch(x, weights)
    return _fetched(shares.new_zeros(5, 64).scatter(1, ids.long(), shares))


def _next_token(device: str) -> list[Any]:
    logits = _normal(device, 3, 50257, seed=0)
    prompt = _normal("cpu", 3, 50257, seed=0).topk(4).indices.to(device)  # so the penalty decides
    processors = transformers.LogitsProcessorList([transformers.RepetitionPenaltyLogitsProcessor(2.0)])
    criteria, config = transformers.StoppingCriteriaList(), transformers.GenerationConfig(do_sample=False)
    return _fetched(sampler_for(prompt, processors, criteria, config).extended(prompt, logits))


def _loss(device: str) -> list[Any]:
    x, weight = _normal(device, 70, 136, seed=0), _normal(device, 1003, 136, seed=1, scale=0.1)
    loss = linear_cross_entropy(x.requires_grad_(), weight, 14 * torch.arange(70, device=device), reduction="sum")
    return _fetched(loss.detach(), *torch.autograd.grad(loss, x))


def torch_cases(device: str) -> Iterator[Case]:
    gpu, tolerance = parse_device(device), 8 * torch.finfo(_HALF).eps
    if gpu.is_host or gpu.architecture.has_mma:
        for sequences in (1, 20):
            yield Case(
                "decode step", f"attention, batch of {sequences}", functools.partial(_attention, sequences), tolerance
            )
        yield Case("decode step", "router", _router, tolerance)
    yield Case("decode step", "next token", _next_token, 0)
    yield Case("layers", "head with cross entropy", _loss, tolerance)
