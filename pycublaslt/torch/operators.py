"""The custom operators under `pycublaslt::`, and the one path by which modules call them or bypass them.

Exported programs store the operators' names and arguments, so those cannot change.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, overload

import torch
from torch import Tensor

from ..calls.torch_private import in_forward_ad, is_any_autocast_enabled
from ..errors import ArgumentError, UnsupportedError
from ..formats import Format
from ..planning.matmul import matmul
from ..precision import Precision
from . import direct, weight_bytes
from .direct import PLAIN_CLASSES, Roles
from .spec import FusedSpec, experts_computation, fused_computation, linear_computation, parse_options

_UNBIASED, _BIASED = ("x", "weight"), ("x", "weight", "bias")
_requires_grad = operator.attrgetter("requires_grad")


def _present(**tensors: Tensor | None) -> tuple[Roles, list[Tensor]]:
    given = {role: tensor for role, tensor in tensors.items() if tensor is not None}
    return tuple(given), list(given.values())


def _save(ctx: Any, *tensors: Tensor | None) -> None:
    # torch's own layer saves only what its gradients read, so it accepts tensors that were made in inference mode.
    ctx.save_for_backward(*[each.clone() if each is not None and each.is_inference() else each for each in tensors])
    ctx.set_materialize_grads(False)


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
    wanted = [like for like, needed in zip((x, weight, bias), others[-1]) if needed and like is not None]
    return [like.new_empty(like.shape) for like in wanted]


def _linear_gradients(options: str, given: dict[str, Any], dy: Tensor, needs: Sequence[bool]) -> list[Tensor | None]:
    tensors = given["x"], given["weight"], given.get("bias"), given.get("preactivation")
    gradients = iter(linear_backward_op(dy, *tensors, options, [*needs, False][:3]))
    return [next(gradients) if needed else None for needed in needs]


def _save_linear(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, bias, ctx.options, keep, _ = inputs
    _save(ctx, x, weight, bias, output[1] if keep else None)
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
    dy: Tensor, x: Tensor, ids: Tensor, weights: Tensor, parameters: Sequence[Tensor], recipe: str
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of x and the routing weights.

    It repeats the forward pass, because keeping that pass's rows would take k times the memory of x.
    """
    roles, tensors = _experts_roles(recipe), (x, ids, weights, *parameters)
    with torch.no_grad():
        held = direct.forward(experts_computation, recipe, roles, tensors, keep=True) | dict(zip(roles, tensors))
        del held["out"]
        needs = True, False, True
        gradients: Any = direct.backward(experts_computation, recipe, tuple(held), list(held.values()), dy, needs)
    return gradients[0], gradients[2]


def _save_experts(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, parameters, ctx.options = inputs
    _save(ctx, *tensors, *parameters)
    ctx.set_materialize_grads(True)


def _differentiate_experts(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
    x, ids, weights, *parameters = ctx.saved_tensors
    dx, weights_grad = experts_backward_op(dy, x, ids, weights, parameters, ctx.options)
    return dx, None, weights_grad, [None] * len(parameters), None


experts_op.register_fake(lambda x, *_: x.new_empty(x.shape))
experts_backward_op.register_fake(
    lambda dy, x, ids, weights, *_: (x.new_empty(x.shape), weights.new_empty(weights.shape))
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
    _save(ctx, offsets, weight)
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


class _Operator(NamedTuple):
    """Connects one kind of spec with its custom operators, which serve tracers, modes and the compiler."""

    parse: direct.Parser
    dispatch: Callable[[Any, Roles, Sequence[Tensor], torch.dtype | None], Tensor]
    gradients: Callable[..., list[Tensor | None]] | None = None  # without it, autograd also takes `dispatch`


def _dispatch_linear(options: str, roles: Roles, tensors: Sequence[Tensor], out_dtype: torch.dtype | None) -> Tensor:
    # torch.jit.trace checks its trace by running it again without gradients.
    keep = torch.is_grad_enabled() and not torch.jit.is_tracing()  # type: ignore[attr-defined]
    return linear_op(tensors[0], tensors[1], tensors[2] if len(tensors) > 2 else None, options, keep, out_dtype)[0]


def _dispatch_experts(options: str, roles: Roles, tensors: Sequence[Tensor], _: torch.dtype | None) -> Tensor:
    x, ids, weights, *others = tensors
    if "residual" in roles:
        return others[0] + experts_op(x, ids, weights, others[1:], options)
    return experts_op(x, ids, weights, others, options)


_LINEAR = _Operator(linear_computation, _dispatch_linear, _linear_gradients)
_EXPERTS = _Operator(experts_computation, _dispatch_experts)
_FUSED = _Operator(fused_computation, lambda spec, roles, tensors, _: fused_op([*tensors], " ".join(roles), *spec))


class _Eager(torch.autograd.Function):
    """An operator and its derivative without the dispatcher, which costs several times as much as the call."""

    @staticmethod
    def forward(ctx: Any, details: tuple[Any, ...], *tensors: Tensor) -> Tensor:
        ctx.operator, ctx.spec, roles, out_dtype, found = details
        if found:
            call, held, pointers = found
            call.run(held, pointers)
        else:
            held = direct.forward(ctx.operator.parse, ctx.spec, roles, tensors, True, out_dtype)
        if "preactivation" in held:
            roles, tensors = (*roles, "preactivation"), (*tensors, held["preactivation"])
        ctx.roles = roles
        _save(ctx, *tensors)
        return held["out"]

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors, needs = ctx.saved_tensors, ctx.needs_input_grad[1:]
        if dy is None:
            return (None,) * (len(needs) + 1)
        # A second derivative must reach the operator, which says that it has none.
        if not (torch.is_grad_enabled() or torch.compiler.is_compiling()) and (
            gradients := direct.backward(ctx.operator.parse, ctx.spec, ctx.roles, tensors, dy, needs, True)
        ):
            return None, *gradients
        return None, *ctx.operator.gradients(ctx.spec, dict(zip(ctx.roles, tensors)), dy, needs)


# Function.apply only adds the handling of torch.func's transforms, which never come this way.
_apply_eagerly = super(torch.autograd.Function, _Eager).apply


def _run(
    kind: _Operator, spec: Any, roles: Roles, tensors: Sequence[Tensor], out_dtype: torch.dtype | None = None
) -> Tensor:
    if in_forward_ad():
        raise UnsupportedError("forward-mode differentiation is not supported; use backward, or torch.nn.Linear")
    if not torch.compiler.is_compiling() and type(tensors[0]) in PLAIN_CLASSES and type(tensors[-1]) in PLAIN_CLASSES:
        records = torch.is_grad_enabled() and any(map(_requires_grad, tensors))
        found = direct.find(spec, roles, tensors, (records, out_dtype))
        if found and not records:
            call, held, pointers = found
            call.run(held, pointers)
            return held["out"]
        if found or direct.is_unobserved(tensors):
            if not records:
                return direct.forward(kind.parse, spec, roles, tensors, False, out_dtype)["out"]
            if kind.gradients:
                return _apply_eagerly((kind, spec, roles, out_dtype, found), *tensors)
    try:
        return kind.dispatch(spec, roles, tensors, out_dtype)
    except RuntimeError as error:
        if "functorch transforms" not in str(error):
            raise
        raise UnsupportedError("torch.func cannot differentiate this module; use torch.autograd.grad") from None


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
        return _run(_LINEAR, options, _UNBIASED, (x, weight), out_dtype)
    return _run(_LINEAR, options, _BIASED, (x, weight, bias), out_dtype)


def _check_frozen(parameters: Iterable[Tensor]) -> None:
    if torch.is_grad_enabled() and any(each.requires_grad for each in parameters):
        raise UnsupportedError(
            "pycublaslt's experts give no gradient for their own parameters; freeze those with "
            "requires_grad_(False), use torch.no_grad(), or train with another experts_implementation"
        )


def grouped(x: Tensor, offsets: Tensor, weight: Tensor, options: str) -> Tensor:
    """Runs one projection of a MoE's experts on rows that are sorted by expert."""
    _check_frozen([weight])
    return grouped_op(x, offsets, autocast(weight), options, True)


def experts(
    x: Tensor, ids: Tensor, weights: Tensor, parameters: dict[str, Tensor], options: str, residual: Tensor | None = None
) -> Tensor:
    """Runs a MoE's experts, whose `parameters` are by slot, in the order that `options` has."""
    _check_frozen(parameters.values())
    parameters = parameters if residual is None else {"residual": residual, **parameters}
    roles = "x", "ids", "weights", *parameters
    if not is_any_autocast_enabled():
        return _run(_EXPERTS, options, roles, (x, ids, weights, *parameters.values()))
    return _run(_EXPERTS, options, roles, (autocast(x), ids, weights, *map(autocast, parameters.values()))).to(x.dtype)


def fused(spec: FusedSpec, tensors: dict[str, Tensor]) -> Tensor:
    """Runs a fused call. `tensors` start with "x" and any "residual", and end with a weight if there is one."""
    return _run(_FUSED, spec, tuple(tensors), tuple(tensors.values()))
