"""A core problem as cuBLASLt's descriptors, and its launch. Column-major appears here only."""

import ctypes
import functools
import struct
import threading
from typing import Any, NamedTuple

from .. import binding
from ..binding import ComputeType, Epilogue, MatmulDesc, MatrixLayout, Operation
from ..binding.library import failure, function, library
from ..dtypes import DType
from ..precision import Precision
from ..problem import Problem
from ..runtime.devices import Device, using
from ..runtime.programs import SCRATCH, Launch
from ..runtime.views import FULL_ALIGNMENT, View, alignment_of
from .bridge import lines_of

_STAND_IN = 256 + FULL_ALIGNMENT  # the heuristic reads a pointer's alignment, never what it points to
_EPILOGUES = {None: 0, "relu": Epilogue.RELU, "gelu": Epilogue.GELU}


@functools.cache
def handle_for(device: Device) -> binding.Handle:
    with using(device):
        return binding.Handle()


def epilogue_for(core: Problem) -> Epilogue | None:
    """None if cuBLASLt cannot fuse the core's stages."""
    if core.activation not in _EPILOGUES or (core.residual and (core.c or core.activation)):
        return None
    exact_products = core.a.dtype.bits > 16 and core.precision is not Precision.TF32
    if core.activation == "gelu" and exact_products:
        return None  # its tanh is good to 5e-6 in float32 and to 3e-10 in float64
    return Epilogue(_EPILOGUES[core.activation] | (Epilogue.BIAS if core.bias else 0) or Epilogue.DEFAULT)


class Matrix(NamedTuple):
    """One of the library's four matrices."""

    view: View
    layout: MatrixLayout
    operation: Operation
    pitch_bytes: int
    alignment: int


def _column_major(view: View, k_first: bool = False) -> Matrix:
    """The transpose of a row-major view, which is the same memory read as column-major."""
    lines = lines_of(view.T if k_first else view)
    assert lines is not None
    count, rows, columns = view.shape
    plain = lines.are_rows != k_first
    layout = MatrixLayout(view.dtype, *((columns, rows) if plain else (rows, columns)), lines.pitch)
    if count > 1:
        layout.batch_count, layout.strided_batch_offset = count, view.strides[0] // view.dtype.itemsize
    pitch_bytes = lines.pitch * view.dtype.itemsize
    alignment = alignment_of(view.alignment, view.steps[0])
    return Matrix(view, layout, Operation.N if plain else Operation.T, pitch_bytes, alignment)


class Gemm:
    """out.T = b.T @ a.T, so the library's A is our b, and its bias runs along N."""

    def __init__(self, core: Problem, epilogue: Epilogue) -> None:
        self.core, self.epilogue = core, epilogue
        out, addend = _column_major(core.out), core.c or core.residual
        c = out if addend is None else _column_major(addend)
        self.matrices = (_column_major(core.b, k_first=True), _column_major(core.a), c, out)
        self.layouts = (self.matrices[0].layout, self.matrices[1].layout, c.layout, out.layout)
        self.compute_type = {DType.FP64: ComputeType.COMPUTE_64F, DType.FP32: ComputeType.COMPUTE_32F}[core.sum_type]
        if core.precision is Precision.TF32:
            self.compute_type = ComputeType.COMPUTE_32F_FAST_TF32
        self.types = (self.compute_type, core.sum_type, core.b.dtype, core.a.dtype, c.view.dtype, core.out.dtype)
        self.pointer_attributes = {"bias_pointer": core.bias} if core.bias else {}
        self.query_desc = self._make_desc()

    def _make_desc(self) -> MatmulDesc:
        return MatmulDesc(
            self.compute_type,
            self.core.sum_type,
            transa=self.matrices[0].operation,
            transb=self.matrices[1].operation,
            epilogue=self.epilogue,
            **dict.fromkeys(self.pointer_attributes, _STAND_IN),
        )

    def launch(self, algo: binding.Algo, workspace_start: int, workspace_bytes: int) -> Launch:
        """The hot path. Arguments are ctypes objects made once, which halves the cost of passing them."""
        desc, lock, owners = self._make_desc(), threading.Lock(), (self, algo)
        matmul, set_attribute = _unchecked("Matmul"), _unchecked("MatmulDescSetAttribute")
        a, b, c, d, workspace, queue = (ctypes.c_void_p() for _ in range(6))
        (a_slot, a_at), (b_slot, b_at), (c_slot, c_at), (d_slot, d_at) = (
            (matrix.view.slot, matrix.view.offset) for matrix in self.matrices
        )
        scalar = ctypes.c_double if self.core.sum_type is DType.FP64 else ctypes.c_float
        alpha_value, beta_value, takes_beta = scalar(), scalar(bool(self.core.residual)), bool(self.core.c)
        fixed = ctypes.c_void_p.from_param
        a_layout, b_layout, c_layout, d_layout = (fixed(layout.address) for layout in self.layouts)
        desc_address, width = fixed(desc.address), fixed(8)
        arguments = (
            *(fixed(handle_for(self.core.device).address), desc_address),
            *(ctypes.byref(alpha_value), a, a_layout, b, b_layout, ctypes.byref(beta_value), c, c_layout, d, d_layout),
            *(fixed(algo.address), workspace, fixed(workspace_bytes), queue),
        )
        numbers = MatmulDesc.attributes()
        attributes = [(numbers[name].number, v.slot, v.offset) for name, v in self.pointer_attributes.items()]
        pack = struct.Struct("@P").pack

        def launch(
            pointers: dict[str, int], stream: int, alpha: float, beta: float, _: object = (desc, owners)
        ) -> None:
            with lock:  # the descriptor and the arguments are shared, and ctypes lets other threads run
                a.value = pointers[a_slot] + a_at
                b.value = pointers[b_slot] + b_at
                c.value = pointers[c_slot] + c_at
                d.value = pointers[d_slot] + d_at
                queue.value = stream
                alpha_value.value = alpha
                if takes_beta:
                    beta_value.value = beta
                if workspace_bytes:
                    workspace.value = pointers[SCRATCH] + workspace_start
                for number, slot, offset in attributes:
                    if status := set_attribute(desc_address, number, pack(pointers[slot] + offset), width):
                        raise failure("MatmulDescSetAttribute", status)
                if status := matmul(*arguments):
                    raise failure("Matmul", status)

        return launch


@functools.cache
def _unchecked(name: str) -> Any:
    """The function without declared argument types. Every argument must then be a ctypes object of the right width."""
    return library()[function(name).__name__]


@functools.lru_cache(maxsize=256)
def gemm_for(core: Problem) -> Gemm | None:
    epilogue = epilogue_for(core)
    return None if epilogue is None else Gemm(core, epilogue)
