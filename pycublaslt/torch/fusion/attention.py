"""Runs a fused block's attention module, during a decode step, as its projections and one attention kernel."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ...steps.norm import NormOptions
from ..decoding.attention import attend, can_attend, takes_cache
from ..decoding.step import DecodeStep
from ..hooks import result_features
from ..structure.interpreter import is_plain
from ..structure.reads import Reads
from .attention_form import Angles, AttentionForm, AttentionModule, Role, attention_form
from .functions import RUN
from .lazy import LazyResult, computed

if TYPE_CHECKING:
    from .rewrites import Run


def _is_one_token(value: Any) -> bool:
    return (
        type(value) in (Tensor, LazyResult)
        and value.ndim == 3
        and value.shape[1] == 1
        and value.dtype.is_floating_point
    )


def _described(value: Any, step: DecodeStep) -> Any:
    if value is step.cache:
        return Role.CACHE
    if _is_one_token(value):
        return Role.HIDDEN_STATES
    if type(value) is Tensor and value.ndim == 4:
        return Role.BOOLEAN_MASK if value.dtype is torch.bool else Role.ADDITIVE_MASK
    if type(value) is tuple and len(value) == 2 and all(type(each) is Tensor and _is_one_token(each) for each in value):
        cosines, sines = value
        if (cosines.shape, cosines.stride(), cosines.dtype) == (sines.shape, sines.stride(), sines.dtype):
            return Angles(cosines.shape[-1])
    return value if is_plain(value) else Role.OTHER


@dataclass
class AttentionCall:
    """A call of a module that may be attention. It is recognised at its first decode step, from the real arguments."""

    path: str
    layers: Mapping[str, int]  # for each of its layers, the index of the plan's rewrite
    norms: Mapping[str, NormOptions]
    returned: frozenset[int]  # the rewrites whose result is known to be the first item that it returns
    drops_second_result: bool
    _forms: dict[Any, tuple[AttentionForm | None, Reads]] = field(default_factory=dict)

    def __deepcopy__(self, memo: dict[int, Any]) -> "AttentionCall":
        return replace(self, _forms={})

    def is_recognised(self) -> bool:
        return any(form for form, _ in self._forms.values())

    def run(self, step: DecodeStep, unfused: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
        arguments: dict[Any, Any] = dict(enumerate(args)) | kwargs
        return self._fused(arguments.pop(RUN), step, arguments) or unfused(module, *args, **kwargs)

    def _form_for(self, run: "Run", described: dict[Any, Any]) -> AttentionForm | None:
        key = tuple(described.items())
        form, reads = self._forms.get(key, (None, None))
        if reads is None or reads.first_change(run.modules):
            reads = Reads()
            form = attention_form(
                AttentionModule(run.modules, self.path, tuple(self.layers), self.norms), described, reads
            )
            self._forms[key] = form, reads
        return form

    def _fused(self, run: "Run", step: DecodeStep, arguments: dict[Any, Any]) -> tuple[Any, None] | None:
        """Returns None, before anything has been written, unless the kernel can do the module's work."""
        described = {key: _described(value, step) for key, value in arguments.items()}
        states = [arguments[key] for key, each in described.items() if each is Role.HIDDEN_STATES]
        masks = [arguments[key] for key, each in described.items() if each in (Role.BOOLEAN_MASK, Role.ADDITIVE_MASK)]
        angles = [arguments[key] for key, each in described.items() if isinstance(each, Angles)]
        if len(states) != 1 or len(masks) != 1 or len(angles) > 1:
            return None
        if angles and len(angles[0][0]) not in (1, states[0].shape[0]):
            return None
        form = self._form_for(run, described)
        if form is None or (form.has_weights and not self.drops_second_result):
            return None
        layer = step.cache.layer_at(form.cache_index)
        if layer is None or not _suits(layer.keys, form, states[0]):
            return None

        def parameter(path: str) -> Tensor:
            owner, _, name = path.rpartition(".")
            return getattr(run.modules[owner], name)

        used = {each.layer for each in form.sources}
        results = {path: run.columns(index, states[0]) for path, index in self.layers.items() if path in used}
        if any(result.shape[-1] != result_features(run.modules[path]) for path, result in results.items()):
            return None
        operands = form.operands(results, (layer.keys, layer.values), masks[0], angles[0] if angles else (), parameter)
        if not can_attend(operands):
            return None
        layer.has_new_token = True
        result = run.take(index := self.layers[form.output], attend(form.formula, operands, step).flatten(1)[:, None])
        return result if index in self.returned else computed(result), None


def _suits(keys: Tensor, form: AttentionForm, states: Any) -> bool:
    """Rules out the usual misfits before the projections run, since they would then have to run again."""
    is_alike = keys.shape[:2] == (states.shape[0], form.sources[1].number) and keys.shape[-1] == form.width
    return is_alike and takes_cache(keys)
