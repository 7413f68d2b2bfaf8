"""The custom operators under `pycublaslt::`, and the functions through which modules call them.

Exported programs store the operators' names and arguments, so those cannot change.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NoReturn, overload

import torch
from torch import Tensor

from ..calls.torch_private import is_any_autocast_enabled
from ..errors import ArgumentError, UnsupportedError
from ..formats import Format
from ..planning.matmul import matmul
from ..precision import Precision
from . import direct, weight_bytes
from .direct import Roles
from .running import Operator, gradients_like, run, save, spread
from .spec import FusedSpec, experts_computation, fused_computation, linear_computation, parse_options

_UNBIASED, _BIASED = ("x", "weight"), ("x", "weight", "bias")


def _present(**tensors: Tensor | None) -> tuple[Roles, list[Tensor]]:
    given = {role: tensor for role, tensor in tensors.items() if tensor is not None}
    return tuple(given), list(given.values())


@torch.library.custom_op("pycublaslt::linear", mutates_args=())
def linear_op(
    x: Tensor, weight: Tensor, bias: Tensor | None, options: str, keep: bool, out_dtype: torch.dtype | None
) -> tuple[Tensor, Tensor]:
    """Returns the result and, with `keep` and an activation, the pre-activation; otherwise an empty tensor."""
    with torch.no_grad():
        held = direct.forward(linear_computation, options, *_present(x=x, weight=weight, bias=bias), keep, out_dtype)
    return held["out"], held["preactivation"] if "preactivation" in held else x.new_empty(0)


@linear_op.register_fake
def _linear_fake(
    x: Tensor, weight: Tensor, bias: Tensor | None, options: str, keep: bool, out_dtype: torch.dtype | None
) -> tuple[Tensor, Tensor]:
    n, k = direct.features_of(linear_computation(options, False), {"weight": weight})
    torch._check(x.shape[-1] == k, lambda: f"x has shape {tuple(x.shape)}, but the weight takes {k} features")
    y = x.new_empty((*x.shape[:-1], n), dtype=out_dtype)
    if not (keep and parse_options(options)[0].activation):
        return y, x.new_empty(0)
    return y, torch.empty_like(y, dtype=y.dtype if y.itemsize > 1 else x.dtype)


@torch.library.custom_op("pycublaslt::linear_backward", mutates_args=())
def linear_backward_op(
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    preactivation: Tensor | None,
    options: str,
    needs: Sequence[bool],
) -> list[Tensor]:
    """Returns the gradients of x, the weight and the bias, leaving out those that `needs` does not mark."""
    if bias is None and needs[2]:
        raise ArgumentError("needs: there is no bias, so it has no gradient")
    if not parse_options(options)[0].activation:
        preactivation = None
    elif preactivation is None:
        preactivation = linear_op(x, weight, bias, options, True, dy.dtype)[1]
    roles, tensors = _present(x=x, weight=weight, bias=bias, preactivation=preactivation)
    with torch.no_grad():
        gradients = direct.backward(linear_computation, options, roles, tensors, dy, tuple(needs))
    return [gradient for gradient in gradients if gradient is not None]


@linear_backward_op.register_fake
def _linear_backward_fake(dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, *others: Any) -> list[Tensor]:
    return gradients_like((x, weight, bias), others[-1])


def _linear_gradients(options: str, given: dict[str, Any], dy: Tensor, needs: Sequence[bool]) -> list[Tensor | None]:
    tensors = given["x"], given["weight"], given.get("bias"), given.get("preactivation")
    return spread(linear_backward_op(dy, *tensors, options, [*needs, False][:3]), needs)


def _save_linear(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, bias, ctx.options, keep, _ = inputs
    save(ctx, x, weight, bias, output[1] if keep else None)
    ctx.mark_non_differentiable(output[1])


def _differentiate_linear(ctx: Any, dy: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if dy is None:
        return (None,) * 6
    given = dict(zip((*_BIASED, "preactivation"), ctx.saved_tensors))
    return *_linear_gradients(ctx.options, given, dy, ctx.needs_input_grad[:3]), None, None, None


linear_op.register_autograd(_differentiate_linear, setup_context=_save_linear)


def _experts_roles(options: str) -> Roles:
    return "x", "ids", "weights", *experts_computation(options).formats


@torch.library.custom_op("pycublaslt::experts", mutates_args=())
def experts_op(x: Tensor, ids: Tensor, weights: Tensor, parameters: Sequence[Tensor], recipe: str) -> Tensor:
    with torch.no_grad():
        return direct.forward(experts_computation, recipe, _experts_roles(recipe), (x, ids, weights, *parameters))[
            "out"
        ]


@torch.library.custom_op("pycublaslt::experts_backward", mutates_args=())
def experts_backward_op(
    dy: Tensor,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    parameters: Sequence[Tensor],
    recipe: str,
    needs: Sequence[bool],
) -> list[Tensor]:
    """Returns the gradients of those of the tensors after `dy` that `needs` marks.

    It repeats the forward pass, because keeping that pass's rows would take k times the memory of x.
    """
    roles, tensors = _experts_roles(recipe), (x, ids, weights, *parameters)
    with torch.no_grad():
        held = direct.forward(experts_computation, recipe, roles, tensors, keep=True) | dict(zip(roles, tensors))
        del held["out"]
        gradients = direct.backward(experts_computation, recipe, tuple(held), list(held.values()), dy, tuple(needs))
    return [gradient for gradient in gradients if gradient is not None]


def _experts_gradients(options: str, given: dict[str, Any], dy: Tensor, needs: Sequence[bool]) -> list[Tensor | None]:
    x, ids, weights, *parameters = (given[role] for role in _experts_roles(options))
    return spread(experts_backward_op(dy, x, ids, weights, parameters, options, needs), needs)


def _save_experts(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, parameters, ctx.options = inputs
    ctx.needs = [each.requires_grad for each in (*tensors, *parameters)]
    save(ctx, *tensors, *parameters)
    ctx.set_materialize_grads(True)


def _differentiate_experts(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
    gradients = _experts_gradients(
        ctx.options, dict(zip(_experts_roles(ctx.options), ctx.saved_tensors)), dy, ctx.needs
    )
    return *gradients[:3], gradients[3:], None


experts_op.register_fake(lambda x, *_: x.new_empty(x.shape))
experts_backward_op.register_fake(
    lambda dy, x, ids, weights, parameters, _, needs: gradients_like((x, ids, weights, *parameters), needs)
)
experts_op.register_autograd(_differentiate_experts, setup_context=_save_experts)


@torch.library.custom_op("pycublaslt::grouped", mutates_args=())
def grouped_op(x: Tensor, offsets: Tensor, weight: Tensor, options: str, transposed: bool) -> Tensor:
    """Multiplies each group of rows by its frozen weight [N, K], as a linear layer does.

    Without `transposed`, the sum runs along N, as for the gradient of x. `options` are a linear layer's.
    """
    spec, packed = parse_options(options)
    stack: Any = weight_bytes.as_weight(weight, packed, len(offsets)) if packed else weight.detach()
    is_exact = spec.precision.precision is Precision.FP32  # the only setting that a backward pass follows
    b, precision = stack.mT if transposed else stack, spec.precision if transposed or is_exact else None
    with torch.no_grad():
        return matmul(x.detach(), b, offsets=offsets, precision=precision, tune=spec.tune)


@grouped_op.register_fake
def _grouped_fake(x: Tensor, offsets: Tensor, weight: Tensor, options: str, transposed: bool) -> Tensor:
    packed = parse_options(options)[1]
    n, k = (packed.n, packed.k) if packed else weight.shape[1:]
    return x.new_empty((x.shape[0], n if transposed else k))


def _save_grouped(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, offsets, weight, ctx.options, ctx.transposed = inputs
    save(ctx, offsets, weight)
    ctx.set_materialize_grads(True)


def _differentiate_grouped(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    return grouped_op(dy, *ctx.saved_tensors, ctx.options, not ctx.transposed), None, None, None, None


grouped_op.register_autograd(_differentiate_grouped, setup_context=_save_grouped)


@torch.library.custom_op("pycublaslt::fused", mutates_args=())
def fused_op(
    tensors: list[Tensor],
    roles: str,
    options: str,
    gate_options: str,
    gate_activation: str,
    normed: bool,
    eps: float,
    offset: float,
) -> Tensor:
    """Runs a fused call, which has no derivative. `roles` names the tensors, separated by spaces."""
    spec = FusedSpec(options, gate_options, gate_activation, normed, eps, offset)
    with torch.no_grad():
        return direct.forward(fused_computation, spec, tuple(roles.split()), tensors)["out"]


@fused_op.register_fake
def _fused_fake(tensors: list[Tensor], roles: str, *fields: Any) -> Tensor:
    n, _ = direct.features_of(fused_computation(FusedSpec(*fields), False), dict(zip(roles.split(), tensors)))
    return tensors[0].new_empty((*tensors[0].shape[:-1], n))


@torch.library.custom_op("pycublaslt::dequantize", mutates_args=())
def dequantize_op(weight: Tensor, options: str, dtype: torch.dtype, count: int = 0) -> Tensor:
    """Returns a quantized weight's values [N, K], or with a `count` those of a stack [count, N, K]."""
    return weight_bytes.as_weight(weight, _quantized_format(options), count).dequantize().to(dtype)


@dequantize_op.register_fake
def _dequantize_fake(weight: Tensor, options: str, dtype: torch.dtype, count: int = 0) -> Tensor:
    matrix = _quantized_format(options).n, _quantized_format(options).k
    return weight.new_empty((count, *matrix) if count else matrix, dtype=dtype)


def _quantized_format(options: str) -> Format:
    if weight_format := parse_options(options)[1]:
        return weight_format
    raise ArgumentError("options: they describe a dense layer, which has nothing to dequantize")


def _dispatch_linear(options: str, roles: Roles, tensors: Sequence[Tensor], out_dtype: torch.dtype | None) -> Tensor:
    # torch.jit.trace checks its trace by running it again without gradients.
    keep = torch.is_grad_enabled() and not torch.jit.is_tracing()  # type: ignore[attr-defined]
    return linear_op(tensors[0], tensors[1], tensors[2] if len(tensors) > 2 else None, options, keep, out_dtype)[0]


def _dispatch_experts(options: str, roles: Roles, tensors: Sequence[Tensor], _: torch.dtype | None) -> Tensor:
    x, ids, weights, *others = tensors
    if "residual" in roles:
        return others[0] + experts_op(x, ids, weights, others[1:], options)
    return experts_op(x, ids, weights, others, options)


_LINEAR = Operator(linear_computation, _dispatch_linear, _linear_gradients)
_EXPERTS = Operator(experts_computation, _dispatch_experts)
_TRAINED_EXPERTS = _EXPERTS._replace(gradients=_experts_gradients)  # which keeps its rows, as torch's own do
_FUSED = Operator(fused_computation, lambda spec, roles, tensors, _: fused_op([*tensors], " ".join(roles), *spec))


def autocast_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype | None:
    """Returns the dtype in which autocast would run a GEMM on such an input, or None if autocast does not apply."""
    applies = torch.is_autocast_enabled(device.type) and dtype is not torch.float64
    return torch.get_autocast_dtype(device.type) if applies else None


@overload
def autocast(tensor: Tensor) -> Tensor: ...
@overload
def autocast(tensor: None) -> None: ...
def autocast(tensor: Tensor | None) -> Tensor | None:
    """Casts a tensor as autocast does for the arguments of torch's own linear layer."""
    if tensor is None or not tensor.is_floating_point() or tensor.dtype is torch.float64 or tensor.is_meta:
        return tensor
    kind = tensor.device.type
    return tensor.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else tensor


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, options: str, out_dtype: torch.dtype | None = None
) -> Tensor:
    """Runs a linear layer. A quantized `weight` is its packed bytes, whose format is in `options`."""
    if is_any_autocast_enabled():
        x, weight, bias = autocast(x), autocast(weight), autocast(bias)
    if bias is None:
        return run(_LINEAR, options, _UNBIASED, (x, weight), out_dtype)
    return run(_LINEAR, options, _BIASED, (x, weight, bias), out_dtype)


def _is_trained(parameters: Iterable[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(each.requires_grad for each in parameters)


def _refuse_training() -> NoReturn:
    raise UnsupportedError(
        "experts that are quantized or have an adapter give no gradient for their own parameters; freeze those with "
        "requires_grad_(False), or use torch.no_grad()"
    )


def grouped(x: Tensor, offsets: Tensor, weight: Tensor, options: str) -> Tensor:
    """Runs one projection of a MoE's experts on rows that are sorted by expert."""
    if _is_trained([weight]):
        _refuse_training()
    return grouped_op(x, offsets, autocast(weight), options, True)


def experts(
    x: Tensor, ids: Tensor, weights: Tensor, parameters: dict[str, Tensor], options: str, residual: Tensor | None = None
) -> Tensor:
    """Runs a MoE's experts, whose `parameters` are by slot, in the order that `options` has."""
    kind = _TRAINED_EXPERTS if _is_trained(parameters.values()) else _EXPERTS
    if kind is _TRAINED_EXPERTS and not all(each.is_floating_point() for each in parameters.values()):
        _refuse_training()
    parameters = parameters if residual is None else {"residual": residual, **parameters}
    roles = "x", "ids", "weights", *parameters
    if not is_any_autocast_enabled():
        return run(kind, options, roles, (x, ids, weights, *parameters.values()))
    return run(kind, options, roles, (autocast(x), ids, weights, *map(autocast, parameters.values()))).to(x.dtype)


def fused(spec: FusedSpec, tensors: dict[str, Tensor]) -> Tensor:
    """Runs a fused call. `tensors` start with "x" and any "residual", and end with a weight if there is one."""
    return run(_FUSED, spec, tuple(tensors), tuple(tensors.values()))
