"""`grouped_matmul`, in both of its forms."""

from .. import dtypes
from ..arguments import check_type
from ..calls.call import Call
from ..calls.operands import Array, Operand, read
from ..dtypes import DType, DTypeLike
from ..errors import ArgumentError, ArgumentTypeError, UnsupportedError
from ..functions.casts import run_op
from ..lowering.prologue import Preparation
from ..problem.groups import LARGEST_SIZE
from ..runtime.devices import Device
from ..runtime.streams import StreamLike
from ..steps.grouped_outer import GroupedOuter
from ..steps.step import is_vectorizable, program_of, runs_down
from ..views import View
from .matmul import TuneLike, matmul
from .planner import parse_tune


def _along_sum(
    a: Array, b: Array, offsets: Array, out: Array | None, out_dtype: DType | None, stream: StreamLike
) -> Array:
    def prepare(operands: dict[str, Operand], device: Device) -> Call:
        left, right, ends = (operands[role].array for role in ("a", "b", "offsets"))
        if len(left.shape) != 2 or left.shape[1] != right.shape[0] or len(ends.shape) != 2 or not ends.size:
            raise ArgumentError(
                f"a has shape {left.shape}, b {right.shape} and offsets {ends.shape[:-1]}; with a matrix as b, a "
                "grouped GEMM takes [K, M], [M, N] and [G], with G above 0"
            )
        if max(*left.shape, *right.shape, ends.shape[0]) > LARGEST_SIZE:
            raise UnsupportedError("a grouped GEMM's sizes are limited to 2**30")
        check_type("a", left.dtype)
        if left.dtype is not right.dtype:
            raise ArgumentTypeError(f"a is {left.dtype} but b is {right.dtype}; their types must match, so cast one")
        result = View.dense("out", out_dtype or left.dtype, (ends.shape[0], left.shape[0], right.shape[1]))
        check_type("out_dtype", result.dtype)
        target = result if out is None else operands["out"].array
        if (target.shape, target.dtype) != (result.shape, result.dtype):
            raise ArgumentError(f"out is {target.dtype} {target.shape}; pass {result.dtype} {result.shape}")
        work, views = Preparation(), {"a": left.T, "b": right}
        for role, view in views.items():  # the tensor cores' kernel needs contiguous rows
            if view.dtype.bits == 16 and runs_down(view) and not is_vectorizable(view):
                views[role] = work.copy(view, view.shape, view.dtype)
        steps = [*work.steps, GroupedOuter(views | {"offsets": ends, "out": target})]
        program = program_of(steps, device).needing(work.scratch.size)
        return Call(program, device, operands, ["out"], [result] if out is None else [])

    held = run_op(("outer", out_dtype), {"a": a, "b": b, "offsets": offsets, "out": out}, prepare, stream)
    return held["out"] if out is None else out


def _is_dense_matrix(array: Array) -> bool:
    return any(kind != "quantized" and len(shape) == 2 for _, kind, shape, *_ in read(["b"], [array])[2])


def grouped_matmul(
    a: Array,
    b: Array,
    offsets: Array,
    *,
    bias: Array | None = None,
    activation: str | None = None,
    out: Array | None = None,
    out_dtype: DTypeLike = None,
    tune: TuneLike = "auto",
    stream: StreamLike = None,
) -> Array:
    """Multiplies each group of rows by a matrix of its own: `activation(a[start:end] @ b[g] + bias[g])`.

    The offsets are read on the device, so a captured graph replays with other ones. Rows past the last are zeros.

    If `b` is a matrix, the groups divide the sum instead, as in a weight's gradient: [K, M] and [M, N] give [G, K, N],
    whose g-th matrix is `a[:, start:end] @ b[start:end]`. That form takes no bias, activation or tuning.

    Args:
        a: [M, K], with its rows sorted by group.
        b: [G, K, N], or the `mT` of a stack of quantized weights.
        offsets: [G] of int32 or int64: where each group ends. One that falls or passes M is clamped.
        bias: [G, N].
        activation, out, out_dtype, tune, stream: As in `matmul`.
    """
    if offsets is None:
        raise ArgumentTypeError("offsets: got None; pass an array")
    if _is_dense_matrix(b):
        if bias is not None or activation is not None or parse_tune(tune) not in ("auto", "heuristic"):
            raise ArgumentError("bias, activation, tune: groups along the sum take none of these; leave them out")
        return _along_sum(
            a, b, offsets, out, None if out_dtype is None else dtypes.dtype(out_dtype, "out_dtype"), stream
        )
    return matmul(
        a, b, offsets=offsets, bias=bias, activation=activation, out=out, out_dtype=out_dtype, tune=tune, stream=stream
    )
