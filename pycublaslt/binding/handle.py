"""The library's handle, and the calls that need one."""

import ctypes
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..calls import operands, torch_state
from ..calls.operands import Array, pointer_of
from ..errors import ArgumentError, ArgumentTypeError
from ..runtime import cuda, streams
from .algorithms import Algo, HeuristicResult, RawResult
from .attributes import integer, member
from .descriptors import MatmulDesc, MatrixLayout, Preference, Resource, TransformDesc
from .enums import ComputeType, DataType, PointerMode, Status
from .library import call, failure, function

_HOST_SCALARS: dict[DataType, Any] = {
    DataType.R_16F: np.float16,
    DataType.R_32F: np.float32,
    DataType.R_64F: np.float64,
    DataType.R_32I: np.int32,
    DataType.C_32F: np.complex64,
    DataType.C_64F: np.complex128,
}


def _address(name: str, value: Any, kind: type) -> int:
    if not isinstance(value, kind):
        raise ArgumentTypeError(f"{name}: got {type(value).__name__}; pass a {kind.__name__}")
    if isinstance(value, MatrixLayout):
        value.check(name)
    return value.address  # type: ignore[attr-defined]


def _layouts(*layouts: MatrixLayout) -> list[int]:
    return [_address(f"{letter}_layout", layout, MatrixLayout) for letter, layout in zip("abcd", layouts)]


def _types(compute_type: ComputeType, *types: Any) -> list[int]:
    names = ("scale_type", "a_type", "b_type", "c_type", "d_type")
    return [member("compute_type", compute_type, ComputeType), *map(member, names, types, [DataType] * 5)]


def _scalar(name: str, value: Any, desc: MatmulDesc | TransformDesc) -> bytes | int:
    """Returns alpha or beta as a number's bytes or as a device address, according to the descriptor's pointer mode."""
    mode = desc.pointer_mode
    if not (mode == PointerMode.HOST or (name == "beta" and mode == PointerMode.ALPHA_DEVICE_VECTOR_BETA_HOST)):
        if name == "beta" and mode == PointerMode.ALPHA_DEVICE_VECTOR_BETA_ZERO and not value:
            return 0
        return pointer_of(name, value)
    scalar = _HOST_SCALARS.get(desc.scale_type)
    if scalar is None:
        raise ArgumentError(f"{name}: {desc.scale_type.name} is not a scale type; set the descriptor's scale_type")
    if not isinstance(value, numbers.Complex if np.dtype(scalar).kind == "c" else numbers.Real):
        raise ArgumentTypeError(f"{name}: got {value!r}; this pointer mode takes a {desc.scale_type.name} number")
    if scalar is np.int32:
        value = integer(name, int(value) if isinstance(value, float) and value.is_integer() else value, ctypes.c_int32)
    return np.array(value, scalar).tobytes()


def _workspace_size(workspace: Array | int | None, given: int | None) -> int:
    size = None if given is None else integer("workspace_size", given, ctypes.c_size_t)
    if isinstance(workspace, numbers.Integral) and workspace:
        if size is None:
            raise ArgumentError("workspace_size: a workspace given as an address needs its size in bytes")
        return size
    available = 0
    if workspace is not None and not isinstance(workspace, numbers.Integral):
        view = operands.describe(operands.read(["workspace"], [workspace])[2])["workspace"].array
        if not view.is_dense:
            raise ArgumentError("workspace is not contiguous; pass one block of memory")
        available = view.extent[1]
    if size is not None and size > available:
        raise ArgumentError(f"workspace_size: got {size}, but the workspace has {available} bytes")
    return available if size is None else size


def _stream(stream: streams.StreamLike) -> int:
    return 0 if stream is None else streams.handle_of(stream)


def _for_stream(name: str, stream: streams.StreamLike) -> tuple[str, list[int]]:
    """Returns a query's function, and its further arguments."""
    return (name, []) if stream is None else (f"{name}ForStream", [streams.handle_of(stream)])


class Handle(Resource):
    """Wraps a `cublasLtHandle_t` for the current device. As in C, a call without `stream` uses the default stream."""

    def __init__(self) -> None:
        cuda.driver()  # names the remedy when there is no GPU
        self._create("")

    def heuristics(
        self,
        desc: MatmulDesc,
        a_layout: MatrixLayout,
        b_layout: MatrixLayout,
        c_layout: MatrixLayout,
        d_layout: MatrixLayout,
        preference: Preference | None = None,
        count: int = 8,
        stream: streams.StreamLike = None,
    ) -> list[HeuristicResult]:
        """Returns at most `count` algorithms, with the fastest by estimate first, or none if the problem is
        unsupported.

        With a `stream`, they keep to the limits of its context.
        """
        if integer("count", count, ctypes.c_int) < 1:
            raise ArgumentError(f"count: got {count}; ask for at least one algorithm")
        preference = Preference() if preference is None else preference
        results, found = (RawResult * count)(), ctypes.c_int()
        name, further = _for_stream("MatmulAlgoGetHeuristic", stream)
        status = function(name)(
            self.address,
            _address("desc", desc, MatmulDesc),
            *_layouts(a_layout, b_layout, c_layout, d_layout),
            _address("preference", preference, Preference),
            count,
            results,
            ctypes.byref(found),
            *further,
        )
        if status == Status.NOT_SUPPORTED:
            return []
        if status:
            raise failure(name, status)
        return [
            HeuristicResult(Algo.from_bytes(bytes(result.algo)), result.workspace_size, result.waves_count)
            for result in results[: found.value]
            if result.state == Status.SUCCESS
        ]

    def algo_ids(
        self, compute_type: ComputeType, scale_type: Any, a_type: Any, b_type: Any, c_type: Any, d_type: Any
    ) -> list[int]:
        ids, found = (ctypes.c_int * 1024)(), ctypes.c_int()
        types = _types(compute_type, scale_type, a_type, b_type, c_type, d_type)
        call("MatmulAlgoGetIds", self.address, *types, len(ids), ids, ctypes.byref(found))
        return list(ids[: found.value])

    def algo_init(
        self,
        compute_type: ComputeType,
        scale_type: Any,
        a_type: Any,
        b_type: Any,
        c_type: Any,
        d_type: Any,
        algo_id: int,
        **config: int,
    ) -> Algo:
        """Returns an algorithm by its id. Any of its attributes may be given as a keyword."""
        algo, types = Algo(), _types(compute_type, scale_type, a_type, b_type, c_type, d_type)
        call("MatmulAlgoInit", self.address, *types, integer("algo_id", algo_id, ctypes.c_int), algo.address)
        algo._set_all(config)
        return algo

    def algo_check(
        self,
        desc: MatmulDesc,
        a_layout: MatrixLayout,
        b_layout: MatrixLayout,
        c_layout: MatrixLayout,
        d_layout: MatrixLayout,
        algo: Algo,
        stream: streams.StreamLike = None,
    ) -> HeuristicResult:
        """Returns what the algorithm needs for this problem, or raises `CublasLtError` if it cannot run it."""
        result, (name, further) = RawResult(), _for_stream("MatmulAlgoCheck", stream)
        call(
            name,
            self.address,
            _address("desc", desc, MatmulDesc),
            *_layouts(a_layout, b_layout, c_layout, d_layout),
            _address("algo", algo, Algo),
            ctypes.byref(result),
            *further,
        )
        return HeuristicResult(algo, result.workspace_size, result.waves_count)

    def matmul(
        self,
        desc: MatmulDesc,
        alpha: Any,
        a: Array | int,
        a_layout: MatrixLayout,
        b: Array | int,
        b_layout: MatrixLayout,
        beta: Any,
        c: Array | int | None,
        c_layout: MatrixLayout,
        d: Array | int,
        d_layout: MatrixLayout,
        algo: Algo | None = None,
        workspace: Array | int | None = None,
        workspace_size: int | None = None,
        stream: streams.StreamLike = None,
    ) -> None:
        """Calls `cublasLtMatmul`. As in C, the arrays must outlive the work, and be as large as their layouts say."""
        matrices = _interleave((a, b, c, d), _layouts(a_layout, b_layout, c_layout, d_layout))
        call(
            "Matmul",
            self.address,
            _address("desc", desc, MatmulDesc),
            _scalar("alpha", alpha, desc),
            *matrices[:4],
            _scalar("beta", beta, desc),
            *matrices[4:],
            None if algo is None else _address("algo", algo, Algo),
            pointer_of("workspace", workspace),
            _workspace_size(workspace, workspace_size),
            _stream(stream),
        )
        torch_state.mark_written(d)
        torch_state.mark_written(workspace)

    def transform(
        self,
        desc: TransformDesc,
        alpha: Any,
        a: Array | int,
        a_layout: MatrixLayout,
        beta: Any,
        b: Array | int | None,
        b_layout: MatrixLayout | None,
        c: Array | int,
        c_layout: MatrixLayout,
        stream: streams.StreamLike = None,
    ) -> None:
        """Calls `cublasLtMatrixTransform`: C = alpha * op(A) + beta * op(B). B and its layout may be None if beta
        is 0.
        """
        matrices = _interleave((a, b, c), _layouts(a_layout, b_layout or a_layout, c_layout))
        if b_layout is None:
            matrices[3] = 0
        call(
            "MatrixTransform",
            self.address,
            _address("desc", desc, TransformDesc),
            _scalar("alpha", alpha, desc),
            *matrices[:2],
            _scalar("beta", beta, desc),
            *matrices[2:],
            _stream(stream),
        )
        torch_state.mark_written(c)


def _interleave(arrays: Sequence[Array | int | None], layouts: list[int]) -> list[int]:
    """Returns each matrix's address followed by its layout, as the C functions take them."""
    return [item for name, array, layout in zip("abcd", arrays, layouts) for item in (pointer_of(name, array), layout)]
