"""The settings and arguments of gemm/epilogue.cuh, which all of pycublaslt's GEMM kernels share."""

from typing import NamedTuple

from ..dtypes import DType
from ..problem.problem import Problem
from ..runtime.kernel_arguments import of_type
from ..steps.gate import activation_named
from ..steps.step import is_bytewise, is_vectorized
from ..views import View

# These two are in the order of the header's enums.
_OPERANDS = ("out", "side", "second", "bias", "up_bias")
_SIDES = ("residual", "gate", "saved")

# The header's structs, as members of a kernel's arguments.
EPILOGUE_POINTERS = tuple(f"pointers.of[{index}]" for index in range(len(_OPERANDS)))
EPILOGUE_STEPS = of_type("i64", *(f"steps.{axis}[{i}]" for axis in ("row", "column") for i in range(len(_OPERANDS))))


def is_gated(core: Problem) -> bool:
    return core.paired_gate_activation is not None


def epilogue_activation(core: Problem) -> str | None:
    return activation_named(core.paired_gate_activation or core.gate_activation) or core.activation


def result_shaped(core: Problem) -> dict[str, View]:
    """Returns the epilogue's arrays that have a row for each row of the result, by their names in the kernels."""
    side, second = core.residual or core.gate or core.saved, core.preactivation or core.activated
    return {name: view for name, view in zip(_OPERANDS, (core.out, side, second)) if view}


def epilogue_views(core: Problem) -> dict[str, View]:
    biases = {"bias": core.bias or core.gate_bias, "up_bias": core.up_bias}
    return result_shaped(core) | {name: view for name, view in biases.items() if view}


def can_be_staged(core: Problem) -> bool:
    """Whether the 16-bit arrays of the result's shape can move 16 bytes at a time, and so through shared memory."""
    return all(is_vectorized(view) for view in result_shaped(core).values() if view.dtype.bits == 16)


def has_further_results(core: Problem) -> bool:
    return bool(core.preactivation or core.activated or core.bias_grad)


def can_fuse(core: Problem) -> bool:
    """Whether the epilogue of a plain GEMM can take these stages together, leaving aside any further results."""
    sides = [role for role in _SIDES if role in core.operands]
    if is_gated(core):
        return not (core.preactivation or core.bias or core.activation or sides)
    return len(sides) <= (core.out.dtype is not DType.FP32) and not (core.gate and core.activation)


def epilogue_pointers(core: Problem) -> dict[str, View | None]:
    return dict(zip(EPILOGUE_POINTERS, map(epilogue_views(core).get, _OPERANDS)))


def epilogue_steps(core: Problem) -> dict[str, int]:
    views = epilogue_views(core)
    steps = (views[name].steps[axis] if name in views else 0 for axis in (-2, -1) for name in _OPERANDS)
    return dict(zip(EPILOGUE_STEPS, steps))


class Epilogue(NamedTuple):
    """The header's settings. A type of None leaves its operand out."""

    out_t: DType
    side_t: DType | None = None
    second_t: DType | None = None
    bias_t: DType | None = None
    up_bias_t: DType | None = None
    gated: bool = False
    side: str = _SIDES[0]
    strided: bool = False
    bytewise: bool = False
    real: DType = DType.FP32

    @classmethod
    def of(cls, core: Problem) -> "Epilogue":
        views, gated = epilogue_views(core), is_gated(core)
        types = {name: view.dtype for name, view in views.items()}
        if not core.groups:  # A model's layers then share their kernels, with or without a bias and a residual.
            half = next((view.dtype for view in (core.out, core.a) if view.dtype.bits == 16), DType.BF16)
            types = dict.fromkeys(("bias", "up_bias") if gated else ("bias",), half) | types
            if core.out.dtype is half and not gated:
                types.setdefault("side", half)
        return cls(
            core.out.dtype,
            side_t=types.get("side"),
            second_t=types.get("second"),
            bias_t=types.get("bias"),
            up_bias_t=types.get("up_bias"),
            gated=gated,
            side=next((role for role in _SIDES if role in core.operands), _SIDES[0]),
            strided=any(view.shape[-1] > 1 and view.steps[-1] != view.dtype.itemsize for view in views.values()),
            bytewise=is_bytewise(views.values()),
            real=DType.FP64 if core.sum_type is DType.FP64 else DType.FP32,
        )

    def settings(self) -> dict[str, int | str]:
        values = self._asdict() | {"side": _SIDES.index(self.side)}
        return {
            name: "Absent" if value is None else value.kernel_name if isinstance(value, DType) else value
            for name, value in values.items()
        }
