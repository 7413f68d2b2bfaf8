"""The linear layer."""

from collections.abc import Collection, Mapping

from ..calls.operands import Array, common_device
from ..dtypes import DType, DTypeLike
from ..errors import ArgumentError, ArgumentTypeError
from ..planning.matmul import TuneLike
from ..planning.plan import Plan
from ..planning.planner import parse_tune
from ..precision import PrecisionLike
from ..problem.request import Request, check_type, count
from ..runtime.streams import StreamLike
from .base import Layer
from .passes import Pass, Projection
from .state import Grads


class Linear(Layer):
    """`activation(x @ weight.T + bias) + residual`, for `weight` [N, K], dense or a `QuantizedWeight`.

    It refers to the caller's weight and bias, so an update in place takes effect at once.
    """

    _stored_k_first = False

    def __init__(
        self,
        weight: Array,
        bias: Array | None = None,
        *,
        activation: str | None = None,
        precision: PrecisionLike = None,
        tune: TuneLike = "auto",
        workspace_limit: int | None = None,
        name: str | None = None,
    ) -> None:
        if weight is None:
            raise ArgumentTypeError("weight: got None; pass an array")
        super().__init__(name, {"weight": weight, "bias": bias})
        self._request, self._tune = Request.parse(activation, None, precision, workspace_limit), parse_tune(tune)
        self._settings = repr((self._stored_k_first, self._in_torch_operator, self._request))  # a string keeps its hash
        operands = self._operands()
        common_device(operands)
        for slot, operand in operands.items():
            check_type(slot, operand.view.dtype)
        shape, self._is_quantized = operands["weight"].view.shape, bool(operands["weight"].view.packed)
        if len(shape) != 2:
            raise ArgumentError(f"weight has shape {shape}; it must be a matrix")
        self.out_features, self.in_features = shape[::-1] if self._stored_k_first else shape
        if bias is not None and operands["bias"].view.shape != (self.out_features,):
            raise ArgumentError(
                f"bias has shape {operands['bias'].view.shape}; this weight needs ({self.out_features},)"
            )

    @property
    def weight(self) -> Array:
        return self._parameters[0]

    @property
    def bias(self) -> Array | None:
        return self._parameters[1] if len(self._parameters) > 1 else None

    @property
    def activation(self) -> str | None:
        return self._request.activation

    def __repr__(self) -> str:
        return f"<{self.name}: {self.in_features} -> {self.out_features}, {self.activation or 'no activation'}>"

    def plan(self, rows: int, dtype: DTypeLike = None, *, residual: bool = False, out_dtype: DTypeLike = None) -> Plan:
        """The plan that a call on a contiguous `x` of that many rows would use."""
        return self._passes(self._operands(), count("rows", rows), dtype, residual, out_dtype)[0].plans[0]

    def _projection(self, work: Pass, prefix: str = "") -> Projection:
        return Projection(work, prefix, self._request, self._tune, self._stored_k_first)

    def _forward(self, work: Pass, out_dtype: DType | None, train: bool) -> None:
        layer, x = self._projection(work), work.views["x"]
        out = work.result("out", out_dtype or x.dtype, layer.out_shape(x))
        layer.forward(x, out, work.views.get("residual"), train)

    def _backward(self, work: Pass, needs: Collection[str]) -> None:
        layer, x = self._projection(work), work.views["x"]
        dz = layer.preactivation_gradient(
            work.output_gradient(layer.out_shape(x)), x, "bias" in needs, "input" in needs or "weight" in needs
        )
        if "input" in needs:
            layer.input_gradient(dz, x, {"out": work.result("out", x.dtype, x.shape)})
        if "weight" in needs:
            layer.weight_gradient(dz, x)

    def _gradient_names(self) -> tuple[str, ...]:
        return ("input", *self._roles[3 + self._is_quantized :])

    def _buffers(self, grads: Grads, needs: Collection[str], prefix: str = "") -> dict[str, Array]:
        given = {name: buffer for name, buffer in vars(grads).items() if buffer is not None and name != "input"}
        for name in sorted(given.keys() - set(needs)):
            raise ArgumentError(f"accumulate_into has {prefix}{name}, whose gradient is not computed; leave it out")
        return {f"{prefix}{name}_grad": buffer for name, buffer in given.items()}

    def _grads(self, arrays: Mapping[str, Array], prefix: str = "") -> Grads:
        return Grads(arrays.get(f"{prefix}out"), arrays.get(f"{prefix}weight_grad"), arrays.get(f"{prefix}bias_grad"))


class MatmulBiasGelu(Linear):
    """`gelu(x @ weight + bias)`, for `weight` [K, N], whose gradient is [K, N] too."""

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
    precision: PrecisionLike = None,
    tune: TuneLike = "auto",
    workspace_limit: int | None = None,
    out: Array | None = None,
    out_dtype: DTypeLike = None,
    residual: Array | None = None,
    stream: StreamLike = None,
) -> Array:
    """Makes a `Linear` and calls it. Its plans are kept for the next call like this one."""
    layer = Linear(weight, bias, activation=activation, precision=precision, tune=tune, workspace_limit=workspace_limit)
    return layer(x, out=out, out_dtype=out_dtype, residual=residual, stream=stream)
