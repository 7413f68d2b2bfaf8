"""A dense gated layer's backward pass in FP8, where the gate's kernel is also the quantizer of what it forms.

The GEMMs then take codes and scales, which are those that they would have made themselves.
"""

from collections.abc import Collection

from ...dtypes import DType
from ...precision import Precision
from ...problem.rows import row_bucket
from ...steps.quantize import Codes, Quantize
from ...steps.quantize_gate import Part, QuantizeGate
from ...steps.step import is_vectorized
from ...views import FULL_ALIGNMENT, View, round_up
from .passes import Pass
from .projection import Projection

_GRADIENT, _VALUE = DType.FP8_E5M2, DType.FP8_E4M3


def is_dense_fp8(layer: Projection, x: View) -> bool:
    return isinstance(layer.weight, View) and layer.resolved(x).precision is Precision.FP8


def suits(halves: Collection[Projection], x: View, inputs: Collection[View]) -> bool:
    """Whether the FP8 backward pass applies.

    `inputs` are the two saved pre-activations and the result's gradient. A bias's gradient needs 16 bits, and so rules
    it out.
    """
    return (
        all(is_dense_fp8(half, x) and not half.view("bias") for half in halves)
        and x.dtype.bits == 16
        and x.size > 0
        and all(view.size and view.dtype is x.dtype and is_vectorized(view) for view in inputs)
        and all(view.shape[1] % FULL_ALIGNMENT == 0 for view in inputs)
    )


def _room(work: Pass, name: str, dtype: DType, shape: tuple[int, ...], along_rows: bool) -> Codes:
    """Reserves workspace for an FP8 operand that is reduced along its last axis.

    Row counts that share a kernel config must also share its strides.
    """
    lines, length = shape
    pitch = round_up(row_bucket(length) if along_rows else length, FULL_ALIGNMENT)
    codes = work.temporary(f"{name} codes", dtype, (lines, pitch)).narrow(1, 0, round_up(length, FULL_ALIGNMENT))
    return Codes(codes, work.temporary(f"{name} scales", DType.FP32, (lines, 1)))


def _quantized(work: Pass, source: View, dtype: DType, along_rows: bool) -> Codes:
    room = _room(work, source.slot, dtype, source.shape, along_rows)
    work.add(Quantize({role: view.flattened(2) for role, view in {"source": source, **room._asdict()}.items()}))
    return room


def _weight_gradient(layer: Projection, x: View, dz_columns: Codes, x_columns: Codes) -> None:
    total, accumulate = layer.parameter_gradient("weight")
    a, b = (x_columns, dz_columns) if layer.stored_k_first else (dz_columns, x_columns)
    views = {"a": a.codes, "a_scale": a.scales, "b": b.codes.T, "b_scale": b.scales.T, "out": total}
    request = layer.backward_request(x)._replace(rows_axis="k")
    layer.work.multiply(views | {"c": total if accumulate else None}, request, layer.tune)


def backward(
    halves: dict[str, Projection],
    activation: str | None,
    inputs: dict[str, View],
    x: View,
    needs: Collection[str],
    down: tuple[Projection, View] | None,
) -> None:
    """Adds the FP8 backward pass of a gate.

    `down` is the next layer and its pre-activation's gradient, if that layer's weight gradient is needed too.
    """
    work, shape = halves["up"].work, inputs["dy"].shape
    parts: dict[Part, Codes] = {}
    for name, half in halves.items():
        if "input" in needs:
            parts[f"{name}_grad", False] = _room(work, f"{half.prefix}dz", _GRADIENT, shape, False)
        if name in needs:
            parts[f"{name}_grad", True] = _room(work, f"{half.prefix}dz.T", _GRADIENT, shape[::-1], True)
    if down:
        parts["out", True] = _room(work, "hidden.T", _VALUE, shape[::-1], True)
    work.add(QuantizeGate(inputs, parts, activation))

    for name, half in halves.items() if "input" in needs else ():
        assert isinstance(half.weight, View)
        dx, dz = work.result("out", x.dtype, x.shape), parts[f"{name}_grad", False]
        weight = _quantized(work, half.weight.T, _VALUE, False)
        views = {"a_scale": dz.scales.split_rows(x.shape[:-1]), "b": weight.codes.T, "b_scale": weight.scales.T}
        half.input_gradient(dz.codes, x, views | {"out": dx, "c": dx if name == "up" else None})
    if trained := [name for name in halves if name in needs]:
        x_columns = _quantized(work, work.as_matrix(x).T, _VALUE, True)
        for name in trained:
            _weight_gradient(halves[name], x, parts[f"{name}_grad", True], x_columns)
    if down:
        layer, dz_down = down
        _weight_gradient(layer, x, _quantized(work, dz_down.T, _GRADIENT, True), parts["out", True])
