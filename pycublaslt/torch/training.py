"""The operators of the fused calls that have a backward pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..calls.frameworks import torch_dtype
from ..dtypes import dtype as dtype_named
from ..layers.operations.adapters import KEPT
from . import direct
from .direct import Roles
from .running import Operator, gradients_like, run, save, spread
from .spec import FusedSpec, TrainingSpec, parse_options, training_computation


def _spec_of(texts: str, normed: bool, eps: float, offset: float) -> TrainingSpec:
    options, gate_options, activation, down_options, dtype, paired, adapters = texts.split("|")
    return TrainingSpec(
        FusedSpec(options, gate_options, activation, normed, eps, offset), down_options, dtype, bool(paired), adapters
    )


def _fields_of(spec: TrainingSpec) -> tuple[str, bool, float, float]:
    """Returns a spec as arguments that an operator can take."""
    call = spec.call
    texts = call.options, call.gate_options, call.gate_activation, spec.down_options, spec.dtype
    return "|".join([*texts, "paired" if spec.paired else "", spec.adapters]), call.normed, call.eps, call.offset


def _kept_slots(spec: TrainingSpec) -> tuple[str, ...]:
    if not spec.down_options:
        return KEPT if spec.adapters else ()
    return ("up.gate.preactivation", "up.up.preactivation") if spec.call.gate_options else ("up.preactivation",)


@torch.library.custom_op("pycublaslt::trained", mutates_args=())
def trained_op(tensors: list[Tensor], roles: str, texts: str, normed: bool, eps: float, offset: float) -> list[Tensor]:
    """Returns the result, and then what the backward pass needs. `roles` names the tensors, separated by spaces."""
    with torch.no_grad():
        held = direct.forward(
            training_computation, spec := _spec_of(texts, normed, eps, offset), tuple(roles.split()), tensors, True
        )
    return [held[slot] for slot in ("out", *_kept_slots(spec))]


@trained_op.register_fake
def _trained_fake(
    tensors: list[Tensor], roles: str, texts: str, normed: bool, eps: float, offset: float
) -> list[Tensor]:
    spec, given, x = _spec_of(texts, normed, eps, offset), dict(zip(roles.split(), tensors)), tensors[0]
    assert spec.call.options and not spec.adapters  # the compiler takes a norm alone, a gate and adapters itself

    def features(options: str, *slots: str) -> int:
        packed = parse_options(options)[1]
        return packed.n if packed else sum(given[slot].shape[0] for slot in slots)

    dtype, weights = torch_dtype(dtype_named(spec.dtype)), [role for role in given if role.endswith("weight")]
    width = features(spec.down_options, "down.weight") if spec.down_options else features(spec.call.options, *weights)
    out = x.new_empty((*x.shape[:-1], width), dtype=given["residual"].dtype if "residual" in given else dtype)
    kept = [(*x.shape[:-1], features(spec.call.options, "up.up.weight")) for _ in _kept_slots(spec)]
    return [out, *(x.new_empty(shape, dtype=dtype) for shape in kept)]


@torch.library.custom_op("pycublaslt::trained_backward", mutates_args=())
def trained_backward_op(
    dy: Tensor,
    tensors: list[Tensor],
    roles: str,
    texts: str,
    normed: bool,
    eps: float,
    offset: float,
    needs: Sequence[bool],
) -> list[Tensor]:
    """Returns the gradients of the tensors that `needs` marks. They lack the residual, and end with what was kept."""
    with torch.no_grad():
        found = direct.backward(
            training_computation, _spec_of(texts, normed, eps, offset), tuple(roles.split()), tensors, dy, tuple(needs)
        )
    return [gradient for gradient in found if gradient is not None]


trained_backward_op.register_fake(lambda dy, tensors, *others: gradients_like(tensors, others[-1]))


def _gradients(spec: TrainingSpec, given: dict[str, Any], dy: Tensor, needs: Sequence[bool]) -> list[Tensor | None]:
    return spread(trained_backward_op(dy, list(given.values()), " ".join(given), *_fields_of(spec), needs), needs)


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    tensors, roles, *fields = inputs
    ctx.spec, given = _spec_of(*fields), dict(zip(roles.split(), tensors))
    ctx.needs = {role: tensor.requires_grad for role, tensor in given.items()}
    given.pop("residual", None)
    given |= dict(zip(_kept_slots(ctx.spec), output[1:]))
    ctx.roles = tuple(given)
    save(ctx, *given.values())
    ctx.mark_non_differentiable(*output[1:])


def _differentiate(ctx: Any, gradients: list[Tensor | None]) -> tuple[Any, ...]:
    dy, needs = gradients[0], [needed for role, needed in ctx.needs.items() if role != "residual"]
    found = (
        {}
        if dy is None
        else dict(zip(ctx.roles, _gradients(ctx.spec, dict(zip(ctx.roles, ctx.saved_tensors)), dy, needs)))
    )
    found["residual"] = dy
    return [found.get(role) if needed else None for role, needed in ctx.needs.items()], *[None] * 5


trained_op.register_autograd(_differentiate, setup_context=_save)


def _dispatch(spec: TrainingSpec, roles: Roles, tensors: Sequence[Tensor], _: torch.dtype | None) -> Tensor:
    return trained_op([*tensors], " ".join(roles), *_fields_of(spec))[0]


_TRAINED = Operator(training_computation, _dispatch, _gradients)


def trained(spec: TrainingSpec, tensors: dict[str, Tensor]) -> Tensor:
    """Runs a fused call differentiably. `tensors` start with "x" and any "residual"."""
    return run(_TRAINED, spec, tuple(tensors), tuple(tensors.values()))
