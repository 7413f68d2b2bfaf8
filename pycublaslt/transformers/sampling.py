"""Chooses each sequence's next token and tells whether it has ended, with torch or in one kernel."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from ..runtime.compiler import Specialization
from ..runtime.kernel_arguments import Arguments, of_type
from ..runtime.launch import Grid
from ..torch import transformers_private as private
from ..torch.decoding import launching
from ..views import round_up

ARGUMENTS = Arguments(
    ("logits", "noise", "marks", "candidates", "tokens", "unfinished"),
    of_type("i64", "logits_stride", "padding")
    | of_type("u32", "vocabulary", "top_k")
    | of_type("float", "penalty", "inverse_penalty", "inverse_temperature", "top_p", "min_p")
    | {"samples": "u32"},
)
_SEEN, _BANNED, _ENDS = 1, 2, 4  # as in kernels/generate/next_token.cu
_THREADS, _RUN = 1024, 8
# The logits processors that the kernel applies, in its order.
_PROCESSORS = (
    transformers.RepetitionPenaltyLogitsProcessor,
    transformers.MinLengthLogitsProcessor,
    transformers.MinNewTokensLengthLogitsProcessor,
    transformers.TemperatureLogitsWarper,
    transformers.TopKLogitsWarper,
    transformers.TopPLogitsWarper,
    transformers.MinPLogitsWarper,
)


class Sampler:
    """Does what `generate`'s own loop does, with any logits processors and stopping criteria.

    Attributes:
        kept: Each step's scores and logits, where the generation config asks for them.
        state: A row of the last tokens, and a row that is 1 for an unfinished sequence, 0 for a finished one, and -1
            for one that could not be sampled.
    """

    def __init__(self, sequences: Tensor, processors: Any, criteria: Any, config: Any) -> None:
        self._processors, self._criteria, self._samples = processors, criteria, config.do_sample
        asked = (
            {"scores": config.output_scores, "logits": config.output_logits} if config.return_dict_in_generate else {}
        )
        self.kept: dict[str, tuple[Tensor, ...]] = {name: () for name, wanted in asked.items() if wanted}
        self.state = torch.ones(2, len(sequences), dtype=torch.long, device=sequences.device)
        self._tokens, self._unfinished = self.state
        pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        self._padding = private.padding_token(config).to(sequences.device) if pads else None

    def extended(self, sequences: Tensor, logits: Tensor) -> Tensor:
        """Returns the sequences with one more token, and updates `state`."""
        logits = logits.to(sequences.device, torch.float32, copy=True)
        scores = self._processors(sequences, logits)
        self.kept = {name: (*earlier, scores if name == "scores" else logits) for name, earlier in self.kept.items()}
        tokens = torch.multinomial(scores.softmax(-1), 1)[:, 0] if self._samples else scores.argmax(-1)
        self._tokens.copy_(
            tokens if self._padding is None else torch.where(self._unfinished > 0, tokens, self._padding)
        )
        sequences = torch.cat([sequences, self._tokens[:, None]], -1)
        self._unfinished.mul_(~self._criteria(sequences, self.kept.get("scores")))
        return sequences


class KernelSampler(Sampler):
    """Applies the usual logits processors, chooses the token and tests for an EOS token in one kernel.

    It draws the same random numbers as `torch.multinomial`, so a seed gives the tokens that it gives in `generate`.
    """

    def __init__(self, sequences: Tensor, processors: Any, criteria: Any, config: Any) -> None:
        super().__init__(sequences, processors, criteria, config)
        self._by_class = {type(each): each for each in processors}
        self._padding_id = -1 if self._padding is None else int(self._padding)
        self._endings = [each for each in criteria if type(each) is transformers.EosTokenCriteria]
        self._limits = [each for each in criteria if type(each) is transformers.MaxLengthCriteria]
        self._others = [each for each in criteria if each not in (*self._endings, *self._limits)]
        self._minimums = [each for each in processors if hasattr(each, "eos_token_id")]
        self._marked = [(each.eos_token_id.flatten().tolist(), _ENDS) for each in self._endings]
        self._marked += [(each.eos_token_id.flatten().tolist(), _BANNED) for each in self._minimums]
        self._tensors: dict[str, Tensor] = {}

    def applies(self, prompt_length: int) -> bool:
        """Whether the kernel has all of the logits processors, with their options and in their order."""
        kinds = [type(each) for each in self._processors]
        if self.kept or kinds != [kind for kind in _PROCESSORS if kind in kinds]:
            return False
        if (
            self._setting(transformers.RepetitionPenaltyLogitsProcessor, "prompt_ignore_length", 0) or 0
        ) > prompt_length:
            return False
        filters = [each for each in self._processors if hasattr(each, "filter_value")]
        if not all(each.filter_value == -math.inf and getattr(each, "min_tokens_to_keep", 1) == 1 for each in filters):
            return False
        has_one_ban = len({tuple(tokens) for tokens, mark in self._marked if mark == _BANNED}) <= 1
        has_padding = self._padding is None or self._padding_id >= 0
        return has_one_ban and has_padding and self._setting(transformers.TopKLogitsWarper, "top_k", 0) <= _THREADS

    def _setting(self, kind: type, name: str, default: Any) -> Any:
        return getattr(self._by_class.get(kind), name, default)

    def _start(self, sequences: Tensor, vocabulary: int) -> None:
        assert vocabulary <= 1 << 24, "the kernel keeps a token's id in 24 bits"
        marks = sequences.new_zeros(len(sequences), round_up(vocabulary, _RUN), dtype=torch.uint8)
        if penalty := self._by_class.get(transformers.RepetitionPenaltyLogitsProcessor):
            marks.scatter_(1, sequences[:, penalty.prompt_ignore_length or 0 :].long(), _SEEN)
        for tokens, mark in self._marked:
            for token in (token for token in tokens if 0 <= token < vocabulary):
                marks[:, token].bitwise_or_(mark)
        self._tensors = {"marks": marks, "tokens": self._tokens, "unfinished": self._unfinished}
        if self._samples:
            self._tensors["noise"] = marks.new_empty(len(marks), vocabulary, dtype=torch.float32)
            self._tensors["candidates"] = torch.empty_like(marks, dtype=torch.long)

    def _constants(self, logits: Tensor) -> dict[str, float]:
        """Reads the processors' settings, which a callback may change between two steps."""
        vocabulary, top_k = logits.shape[1], self._setting(transformers.TopKLogitsWarper, "top_k", 0)
        penalty = self._setting(transformers.RepetitionPenaltyLogitsProcessor, "penalty", 1.0)
        return {
            "logits_stride": logits.stride(0),
            "padding": self._padding_id,
            "vocabulary": vocabulary,
            "top_k": top_k if top_k < vocabulary else 0,
            "samples": bool(self._samples),
            "penalty": penalty,
            "inverse_penalty": 1 / penalty,
            "inverse_temperature": 1 / self._setting(transformers.TemperatureLogitsWarper, "temperature", 1.0),
            "top_p": self._setting(transformers.TopPLogitsWarper, "top_p", 1.0),
            "min_p": self._setting(transformers.MinPLogitsWarper, "min_p", 0.0),
        }

    def extended(self, sequences: Tensor, logits: Tensor) -> Tensor:
        if not self._tensors:
            self._start(sequences, logits.shape[1])
        logits = logits.to(sequences.device, logits.dtype if logits.dtype in launching.FLOATS else torch.float32)
        logits = logits if logits.stride(1) == 1 else logits.contiguous()
        if self._samples:
            self._tensors["noise"].exponential_()
        bans = any(sequences.shape[1] < _least_length(each) for each in self._minimums)
        is_aligned = not (logits.shape[1] % _RUN or logits.stride(0) % _RUN or logits.data_ptr() % 16)
        launching.launch(
            Specialization.of("next_token", ARGUMENTS, logits_t=launching.type_name(logits.dtype), aligned=is_aligned),
            Grid(len(logits), _THREADS, dependent=False),
            launching.device_of(logits),
            self._tensors | {"logits": logits},
            self._constants(logits),
            alpha=float(bans),
        )
        sequences = torch.cat([sequences, self._tokens[:, None]], -1)
        self._apply_other_criteria(sequences)
        return sequences

    def _apply_other_criteria(self, sequences: Tensor) -> None:
        """A limit on the length needs only the shape, so the host can test it."""
        for criterion in self._others:
            self._unfinished.masked_fill_(criterion(sequences, None) & (self._unfinished > 0), 0)
        shaped = torch.empty(1, device="cpu").expand(1, sequences.shape[1])
        if any(limit(shaped, None) for limit in self._limits):
            self._unfinished.clamp_(max=0)


def _least_length(processor: Any) -> int:
    if type(processor) is transformers.MinLengthLogitsProcessor:
        return processor.min_length
    return processor.prompt_length_to_skip + processor.min_new_tokens


def sampler_for(sequences: Tensor, processors: Sequence[Any], criteria: Sequence[Any], config: Any) -> Sampler:
    if sequences.is_cuda and all(type(each) in _PROCESSORS for each in processors):
        sampler = KernelSampler(sequences, processors, criteria, config)
        if sampler.applies(sequences.shape[1]):
            return sampler
    return Sampler(sequences, processors, criteria, config)
