"""The linear layer."""

from collections.abc import Collection, Mapping

from .. import stored
from ..calls.operands import Array, common_device
from ..dtypes import DTypeLike
from ..errors import ArgumentError, ArgumentTypeError
from ..planning.matmul import TuneLike
from ..planning.plan import Plan, views_of
from ..planning.planner import parse_tune
from ..precision import PrecisionLike
from ..problem.request import Request
from ..runtime.streams import StreamLike
from .layer import Layer
from .norm import RMSNorm, options_of
from .operations.linear import LinearOperation
from .state import Grads


class Linear(Layer):
    """Computes `activation(norm(x) @ weight.T + bias) + residual` when it is called on `x` [..., K].

    It refers to the caller's weight and bias, so an update in place takes effect at once. Each shape of `x` is planned
    at its first call, or ahead by `build`. `forward_train` and `backward` train it.

    Args:
        weight: [N, K]: a CuPy, torch, NumPy or DLPack array, or a `QuantizedWeight`.
        bias: [N], of any float dtype.
        norm: An `RMSNorm` for `x`, if any.
        activation, precision, tune, workspace_limit: As in `plan_matmul`.
        name: For messages.

    Example:
        layer = lt.Linear(lt.quantize(weight, lt.PerGroupInt4()), activation="silu")
        y = layer(x)
    """

    _operation: LinearOperation
    _stored_k_first = False

    def __init__(
        self,
        weight: Array,
        bias: Array | None = None,
        *,
        activation: str | None = None,
        norm: RMSNorm | None = None,
        precision: PrecisionLike = None,
        tune: TuneLike = "auto",
        workspace_limit: int | None = None,
        name: str | None = None,
    ) -> None:
        if weight is None:
            raise ArgumentTypeError("weight: got None; pass an array")
        request = Request.parse(activation, None, precision, workspace_limit)._replace(norm=options_of(norm))
        super().__init__(name, {"weight": weight, "bias": bias, "gain": norm.gain if norm else None})
        self._norm = norm
        self._operation = LinearOperation.of(request, parse_tune(tune), self._stored_k_first)
        operands = self._operands()
        common_device(operands)
        self.out_features, self.in_features = self._operation.features(views_of(operands))
        self._is_quantized = operands["weight"].kind == "quantized"

    def __getstate__(self) -> stored.State:
        return self._pickled(settings=stored.settings_of(self._operation.request, self._operation.tune))

    def __setstate__(self, state: stored.State) -> None:
        settings = self._unpickle(state, stored.upgrade_linear)["settings"]
        request = Request.from_settings(settings)._replace(norm=options_of(self._norm))
        self._operation = LinearOperation.of(request, parse_tune(settings["tune"]), self._stored_k_first)

    @property
    def weight(self) -> Array:
        """The caller's own weight."""
        return self._parameters[0]

    @property
    def bias(self) -> Array | None:
        """The caller's own bias, if any."""
        return self._slots().get("bias")

    @property
    def norm(self) -> RMSNorm | None:
        """The norm that is applied to `x` first, if any."""
        return self._norm

    @property
    def activation(self) -> str | None:
        """The name of the activation, if any."""
        return self._operation.request.activation

    def __repr__(self) -> str:
        return f"<{self.name}: {self.in_features} -> {self.out_features}, {self.activation or 'no activation'}>"

    def plan(self, rows: int, dtype: DTypeLike = None, *, residual: bool = False, out_dtype: DTypeLike = None) -> Plan:
        """Returns the plan that a call on a contiguous `x` of that many rows would use."""
        return self._plans(rows, dtype, residual, out_dtype)[0]

    def _gradient_names(self) -> tuple[str, ...]:
        trainable = ("bias",) if self._is_quantized else ("weight", "bias")
        return "input", *(name for name in trainable if name in self._roles), *self._norm_names()

    def _buffers(self, grads: Grads, needs: Collection[str], prefix: str = "") -> dict[str, Array]:
        given = {name: buffer for name, buffer in vars(grads).items() if buffer is not None and name != "input"}
        if unneeded := given.keys() - set(needs):
            name = min(unneeded)
            raise ArgumentError(f"accumulate_into has {prefix}{name}, whose gradient is not computed; leave it out")
        return {f"{prefix}{'gain' if name == 'norm' else name}_grad": buffer for name, buffer in given.items()}

    def _grads(self, arrays: Mapping[str, Array], prefix: str = "") -> Grads:
        dx, weight, bias, gain = (
            arrays.get(prefix + slot) for slot in ("out", "weight_grad", "bias_grad", "gain_grad")
        )
        return Grads(dx, weight, bias, norm=None if prefix else gain)


class MatmulBiasGelu(Linear):
    """Computes `gelu(x @ weight + bias)`, for `weight` [K, N], whose gradient is [K, N] too."""

    _stored_k_first = True

    def __init__(
        self,
        weight: Array,
        bias: Array | None = None,
        *,
        precision: PrecisionLike = None,
        tune: TuneLike = "auto",
        workspace_limit: int | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(
            weight, bias, activation="gelu", precision=precision, tune=tune, workspace_limit=workspace_limit, name=name
        )


def linear(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    activation: str | None = None,
    norm: RMSNorm | None = None,
    precision: PrecisionLike = None,
    tune: TuneLike = "auto",
    workspace_limit: int | None = None,
    out: Array | None = None,
    out_dtype: DTypeLike = None,
    residual: Array | None = None,
    stream: StreamLike = None,
) -> Array:
    """Returns `activation(norm(x) @ weight.T + bias) + residual`. It takes the arguments of `Linear` and of its call.

    Its plans are kept for the next call like this one. Keeping a `Linear` costs less host time.
    """
    layer = Linear(
        weight, bias, activation=activation, norm=norm, precision=precision, tune=tune, workspace_limit=workspace_limit
    )
    return layer(x, out=out, out_dtype=out_dtype, residual=residual, stream=stream)
