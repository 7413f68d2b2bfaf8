"""The cases of `pycublaslt check` that need only arrays. Their sizes fit no tile, and their values are seeded."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..dtypes import DType
from ..functions.loss_scaler import LossScaler
from ..functions.quantizers import quantize_blocks, quantize_rows
from ..layers.experts import Experts
from ..layers.gated import Gated
from ..layers.linear import Linear
from ..layers.mlp import MLP
from ..layers.norm import RMSNorm
from ..planning.grouped import grouped_matmul
from ..planning.matmul import matmul, plan_matmul
from ..policies import PerChannelFp8, PerChannelInt8, PerGroupFp4, PerGroupInt4, PerGroupNf4, QuantPolicy
from ..precision import AMPConfig
from ..quant.quantizer import quantize
from ..quant.weight import QuantizedWeight
from ..runtime import cuda
from ..runtime.devices import parse_device

BF16, FP16, FP32 = DType.BF16, DType.FP16, DType.FP32
_INT4 = PerGroupInt4(128)
_FORMATS = (
    (_INT4, BF16),
    (PerGroupInt4(32, symmetric=False), FP16),
    (PerChannelInt8(), FP16),
    (PerChannelFp8(), BF16),
    (PerGroupFp4(32), BF16),
    (PerGroupNf4(), FP16),
)
_N, _K = 264, 2120


class Case(NamedTuple):
    family: str
    name: str
    run: Callable[[str], Sequence[Any]]  # takes a device's name, and returns NumPy arrays
    tolerance: float  # of an element, as a share of its magnitude plus a typical one


def _normal(dtype: DType, *shape: int, scale: float = 1.0, seed: int = 0) -> Any:
    return (scale * np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(dtype.numpy)


def _weight(dtype: DType, *shape: int, seed: int = 0) -> Any:
    return _normal(dtype, *shape, scale=shape[-1] ** -0.5, seed=seed)


def _on(device: str, value: Any) -> Any:
    if isinstance(value, QuantizedWeight):
        return value.to(device)
    return cuda.cupy().asarray(value) if isinstance(value, np.ndarray) and device != "cpu" else value


def _fetched(*arrays: Any) -> list[Any]:
    return [each if isinstance(each, np.ndarray) else each.get() for each in arrays]


def _products(device: str, name: str, tolerance: float, **given: Any) -> Iterator[Case]:
    """Yields a case for each backend that accepts `a @ w.mT`. Where FP8 is allowed, only those that use it."""

    def arguments(where: str) -> dict[str, Any]:
        placed = {key: _on(where, value) for key, value in given.items()}
        return {"b": placed.pop("w").mT, **placed}

    def choices(where: str) -> dict[str, Any]:
        found = plan_matmul(**arguments(where), tune="heuristic").candidates()
        return {choice["route"]: choice for choice in reversed(found) if "wide" not in choice}

    def run(route: str, where: str) -> list[Any]:
        offered = choices(where)
        return _fetched(matmul(**arguments(where), tune=offered[route] if where == device else offered.popitem()[1]))

    for route in sorted(choices(device)):
        yield Case(route, name, functools.partial(run, route), tolerance)


def _quantized_products(device: str, halves: dict[DType, DType]) -> Iterator[Case]:
    for policy, wanted in _FORMATS:
        dtype = halves[wanted]
        w, epilogue = quantize(_weight(dtype, _N, _K), policy), {"bias": _normal(dtype, _N), "activation": "silu"}
        for rows in (1, 13, 150, 1100) if policy is _INT4 else (5, 150):
            arrays = {"a": _normal(dtype, rows, _K), "w": w, "residual": _normal(dtype, rows, _N, seed=1)}
            yield from _products(device, f"{policy}, {dtype}, M = {rows}", 4 * dtype.eps, **arrays, **epilogue)
    ends, dtype = np.array([3, 3, 200, 291], np.int32), halves[BF16]
    dense = _weight(dtype, len(ends), _N, 328)
    for name, w in ((str(_INT4), quantize(dense, _INT4)), ("dense", dense)):
        yield from _products(device, f"{name}, {dtype}", 4 * dtype.eps, a=_normal(dtype, 300, 328), w=w, offsets=ends)


def _dense_products(device: str, halves: dict[DType, DType]) -> Iterator[Case]:
    for dtype in dict.fromkeys((*halves.values(), FP32, DType.FP64, DType.COMPLEX64)):
        tolerance = (4 if dtype.bits == 16 else 256) * dtype.eps
        for rows in (5, 150) if dtype.bits == 16 else (150,):
            arrays = {"a": _normal(dtype, rows, _K), "w": _weight(dtype, _N, _K), "bias": _normal(dtype, _N)}
            yield from _products(device, f"dense, {dtype}, M = {rows}", tolerance, **arrays)
    a, w = (_normal(DType.INT8, rows, _K, scale=20) for rows in (150, _N))
    yield from _products(device, "dense, int8", 0, a=a, w=w)
    x, factors = _normal(FP32, 1, 70001), {"alpha": np.array(0.3, np.float32)}
    yield from _products(device, "two vectors, alpha on the device", 256 * FP32.eps, a=x, w=x, **factors)


def _microscaled(name: str, device: str) -> list[Any]:
    (a, a_scale, *_), (w, w_scale, *_) = (
        quantize_blocks(_on(device, _normal(FP16, size, 416)), name) for size in (150, 288)
    )
    amax = _on(device, np.zeros(1, np.float32))
    y = matmul(a, w.T, a_scale=a_scale, b_scale=w_scale.T, amax_out=amax, out_dtype=FP32, tune="heuristic")
    return _fetched(y, amax)


def _lists(activation: str | None, device: str) -> list[Any]:
    a, b = ([_on(device, _normal(FP16, *shape, seed=seed)) for seed in range(5)] for shape in ((40, 72), (72, 24)))
    return _fetched(matmul(a, b, activation=activation, tune="heuristic"))


def _fp8_products(device: str) -> Iterator[Case]:
    a, w, tolerance = _normal(BF16, 150, _K), _weight(BF16, _N, _K), 4 * BF16.eps
    yield from _products(device, "dense, in FP8", tolerance, a=a, w=w, precision="fp8")
    yield from _products(device, "W8A8", tolerance, a=a, w=quantize(w, PerChannelFp8()), precision="fp8")


def _linear(
    device: str, policy: QuantPolicy | None, n: int, k: int, seed: int, dtype: DType = FP16, **options: Any
) -> Linear:
    weight = _weight(dtype, n, k, seed=seed)
    return Linear(_on(device, quantize(weight, policy) if policy else weight), tune="heuristic", **options)


def _mlp(
    device: str, policy: QuantPolicy | None, dtype: DType = FP16, norm: RMSNorm | None = None, **options: Any
) -> MLP:
    gate = _linear(device, policy, 336, 528, 1, dtype, activation="silu", **options)
    gated = Gated(gate, _linear(device, policy, 336, 528, 2, dtype, **options), norm=norm)
    return MLP(gated, _linear(device, policy, 528, 336, 3, dtype, **options))


def _inference(rows: int, device: str) -> list[Any]:
    x = _on(device, _normal(FP16, rows, 528))
    return _fetched(_mlp(device, _INT4, norm=RMSNorm(_on(device, _normal(FP16, 528))))(x))


def _training(device: str, dtype: DType = FP16, **options: Any) -> list[Any]:
    mlp, x, dy = (
        _mlp(device, None, dtype, RMSNorm(_on(device, 1 + _normal(dtype, 528, scale=0.1))), **options),
        *(_on(device, _normal(dtype, 144, 528, seed=seed)) for seed in (0, 1)),
    )
    y, saved = mlp.forward_train(x)
    grads = mlp.backward(dy, saved)
    assert grads.down
    return _fetched(y, grads.input, grads.down.weight)


def _groups_along_the_sum(dtype: DType, device: str) -> list[Any]:
    x, dy = (_on(device, _normal(dtype, 300, size)) for size in (136, _N))
    return _fetched(grouped_matmul(x.T, dy, _on(device, np.array([3, 3, 200, 291], np.int32))))


def _scaled_gradients(device: str) -> list[Any]:
    layer = _linear(device, None, 72, 200, 0, FP32, bias=_on(device, _normal(FP32, 72)), activation="gelu_erf")
    y, saved = layer.forward_train(_on(device, _normal(FP32, 70, 200)))
    grads, scaler = layer.backward(y, saved), LossScaler(device=device)
    scaler.update(scaler.unscale(grads))
    return _fetched(grads.input, grads.weight, grads.bias)


def _experts(tokens: int, device: str) -> list[Any]:
    shapes = (6, 136, 328), (6, 136, 328), (6, 328, 136)
    stacks = (_on(device, quantize(_weight(FP16, *shape, seed=seed), _INT4)) for seed, shape in enumerate(shapes))
    layer = Experts(*stacks, activation="silu", tune="heuristic")
    ids = np.argsort(_normal(FP32, tokens, 6))[:, :2].astype(np.int32)
    x, ids, shares = (
        _on(device, each) for each in (_normal(FP16, tokens, 328), ids, abs(_normal(FP32, tokens, 2)) / 4)
    )
    if tokens == 1:
        return _fetched(layer(x, ids, shares))
    y, saved = layer.forward_train(x, ids, shares)
    return _fetched(y, layer.backward(x, saved).input)


def _column_orders(device: str) -> list[Any]:
    parts, order = quantize(_weight(FP16, 72, 384), _INT4).unpack(), np.argsort(_normal(FP32, 384)).astype(np.int32)
    weight = QuantizedWeight.from_codes(_INT4, parts.codes, parts.scales, column_order=order)
    x, stack = _on(device, _normal(FP16, 9, 384)), _on(device, QuantizedWeight.stack([weight, weight]))
    grouped = matmul(x, stack.mT, offsets=_on(device, np.array([4, 9], np.int32)), tune="heuristic")
    return _fetched(matmul(x, _on(device, weight).T, tune="heuristic"), grouped)


def _invariance(device: str) -> list[Any]:
    """Returns the number of elements that depend on the batch, which is 0 on the CPU."""
    layer = _linear(device, _INT4, _N, _K, 0, precision=AMPConfig("default", batch_invariant=True))
    x = _on(device, _normal(FP16, 300, _K))
    whole, part = _fetched(layer(x), layer(x[131:134]))
    return [np.array(np.count_nonzero(whole[131:134] != part))]


def _quantizer(policy: QuantPolicy, device: str) -> list[Any]:
    weight = quantize(_on(device, _weight(FP16, 70, 301)), policy, scaling="absmax")
    repacked = QuantizedWeight.from_codes(**weight.unpack()._asdict())
    return _fetched(weight.dequantize(), repacked.dequantize())


def _calibration(device: str) -> list[Any]:
    """Returns the error that calibration minimises, since a single rounding may fall either way."""
    dense, samples = _weight(FP32, 256, 256), _normal(FP32, 512, 256).cumsum(1)
    (values,) = _fetched(quantize(_on(device, dense), _INT4, hessian=samples.T @ samples).dequantize())
    return [np.array(np.linalg.norm(samples @ (values - dense).T))]


def _fp8_quantizers(device: str) -> list[Any]:
    x = _on(device, _normal(FP16, 1040, 264))
    return _fetched(*quantize_rows(x), *quantize_rows(x.T), *quantize_blocks(x))


def array_cases(device: str) -> Iterator[Case]:
    """Yields the cases that a device has the hardware for."""
    gpu = parse_device(device)
    has_mma, has_fp8 = gpu.is_host or gpu.architecture.has_mma, gpu.is_host or gpu.architecture.has_fp8
    halves, several_roundings = {BF16: BF16 if has_mma else FP16, FP16: FP16}, 16 * FP16.eps
    yield from _quantized_products(device, halves)
    yield from _dense_products(device, halves)
    for name in ("mxfp8", "mxfp4", "nvfp4"):
        yield Case("plans", name, functools.partial(_microscaled, name), 2**-9)
    for name, activation in (("lists", None), ("lists with an epilogue", "relu")):
        yield Case("plans", name, functools.partial(_lists, activation), 4 * FP16.eps)
    if has_fp8:
        yield from _fp8_products(device)
        # An FP8 rounding that falls the other way moves a term by an eighth.
        yield Case(
            "layers",
            "training in FP8",
            functools.partial(_training, dtype=BF16, precision="fp8"),
            DType.FP8_E4M3.eps * 2,
        )
    if has_mma:
        yield Case("layers", "batch invariance", _invariance, 0)
    for rows in (1, 150):
        yield Case("layers", f"MLP with a norm, M = {rows}", functools.partial(_inference, rows), several_roundings)
        yield Case("layers", f"experts, M = {rows}", functools.partial(_experts, rows), several_roundings)
    yield Case("layers", "training in fp16", _training, several_roundings)
    yield Case("layers", "scaled gradients in fp32", _scaled_gradients, 256 * FP32.eps)
    for dtype, tolerance in ((FP16, 4 * FP16.eps), (FP32, 256 * FP32.eps)):
        yield Case(
            "layers", f"experts' gradients in {dtype}", functools.partial(_groups_along_the_sum, dtype), tolerance
        )
    yield Case("layers", "column orders", _column_orders, 4 * FP16.eps)
    for policy in (_INT4, PerChannelFp8()):
        yield Case("quantizers", str(policy), functools.partial(_quantizer, policy), 0)
    yield Case("quantizers", "calibrated", _calibration, 0.02)
    yield Case("quantizers", "rows, columns and blocks to FP8", _fp8_quantizers, 0)
