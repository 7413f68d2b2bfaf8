"""A core problem as cuBLASLt's descriptors, and its launch. Column-major appears here only."""

import ctypes
import functools
import struct
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

from ... import binding
from ...binding import ComputeType, Epilogue, MatmulDesc, MatrixLayout, MatrixScale, Operation
from ...binding.library import failure, function, library
from ...dtypes import DType
from ...lowering.needs import LARGEST_SIZE
from ...lowering.prologue import lines_of
from ...precision import COMPUTE_TYPES, Precision
from ...problem.problem import Problem
from ...runtime.devices import Device, using
from ...runtime.programs import SCRATCH, Run
from ...views import FULL_ALIGNMENT, View, alignment_of
from . import known_faults
from .known_faults import Platform

_STAND_IN = 256 + FULL_ALIGNMENT  # the heuristic reads a pointer's alignment, never what it points to
_POINTER = struct.Struct("@P")
_MICRO_MODES = {DType.E8M0: MatrixScale.VEC32_UE8M0, DType.FP8_E4M3: MatrixScale.VEC16_UE4M3}
_EPILOGUES = {None: 0, "relu": Epilogue.RELU, "gelu": Epilogue.GELU}


def _complex_scalar(part: Any) -> Any:
    """Returns a C type that is set through `value`, as ctypes' own are."""

    def assign(self: Any, value: complex) -> None:
        self.real, self.imag = value.real, value.imag

    members = {"_fields_": [("real", part), ("imag", part)], "value": property(fset=assign)}
    return type("Complex", (ctypes.Structure,), members)


_SCALARS: dict[DType, Any] = {
    DType.FP64: ctypes.c_double,
    DType.FP32: ctypes.c_float,
    DType.INT32: ctypes.c_int32,
    DType.COMPLEX64: _complex_scalar(ctypes.c_float),
    DType.COMPLEX128: _complex_scalar(ctypes.c_double),
}


@functools.cache
def handle_for(device: Device) -> binding.Handle:
    with using(device):
        return binding.Handle()


def epilogue_for(core: Problem) -> Epilogue | None:
    """Returns the cuBLASLt epilogue for the problem's stages, or None if it cannot fuse them."""
    if core.sum_type is DType.INT32:
        return None if core.stages else Epilogue.DEFAULT
    if core.sum_type.is_complex and core.bias:
        return None
    if core.activation not in _EPILOGUES or (core.residual and (core.c or core.activation)):
        return None
    exact_products = core.a.dtype.bits > 16 and core.precision is not Precision.TF32
    if core.activation == "gelu" and exact_products:
        return None  # its tanh is good to 5e-6 in float32 and to 3e-10 in float64
    may_be_a_slice = core.batch[0] > 1 or max(core.m, core.n) >= LARGEST_SIZE  # whose amax would replace the others'
    if core.out.dtype.is_fp8 and (core.c or core.residual or core.alpha or (core.amax_out and may_be_a_slice)):
        return None
    has_biases = core.bias and core.bias.steps[0]
    if has_biases and core.activation and known_faults.BIAS_OF_BATCH.concerns(Platform.of(core.device)):
        return None
    if auxiliary := core.preactivation or core.saved:
        # ReLU's auxiliary array is a bit mask, which the other backends could not share.
        lines = lines_of(auxiliary)
        if core.activation != "gelu" or auxiliary.alignment < FULL_ALIGNMENT or core.batch[0] > 1 or core.k == 1:
            return None
        if lines is None or lines.pitch % 8:
            return None
        return Epilogue.DGELU if core.saved else Epilogue.GELU_AUX_BIAS if core.bias else Epilogue.GELU_AUX
    return Epilogue(_EPILOGUES[core.activation] | (Epilogue.BIAS if core.bias else 0) or Epilogue.DEFAULT)


def _scale_modes(core: Problem) -> dict[str, MatrixScale]:
    a_scale, b_scale = core.a_scale, core.b_scale
    if not (a_scale and b_scale) or b_scale.shape[-2:] == (1, 1):
        return {}
    if core.is_microscaled:
        return {"a_scale_mode": _MICRO_MODES[b_scale.dtype], "b_scale_mode": _MICRO_MODES[a_scale.dtype]}
    if a_scale.shape[-1] == 1 and b_scale.shape[-2:] == (1, core.n):
        return dict.fromkeys(("a_scale_mode", "b_scale_mode"), MatrixScale.OUTER_VEC_32F)
    weight_mode = MatrixScale.VEC128_32F if b_scale.shape[-1] == core.n else MatrixScale.BLK128x128_32F
    return {"a_scale_mode": weight_mode, "b_scale_mode": MatrixScale.VEC128_32F}


class Matrix(NamedTuple):
    """Describes one of cuBLASLt's four matrices, A to D."""

    view: View
    layout: MatrixLayout
    operation: Operation
    pitch_bytes: int
    alignment: int


@functools.lru_cache(maxsize=256)  # a weight's serves every row count
def _layout(dtype: DType, rows: int, columns: int, pitch: int, count: int, batch_pitch: int | None) -> MatrixLayout:
    """Without a `batch_pitch`, the matrix's pointer leads to an array of pointers."""
    per_byte = 2 if dtype is DType.FP4_E2M1 else 1  # cuBLASLt counts values, and a view counts their pairs
    layout = MatrixLayout(binding.DataType(dtype.cuda_data_type), rows * per_byte, columns, pitch * per_byte)
    if batch_pitch is None:
        layout.batch_count, layout.batch_mode = count, binding.BatchMode.POINTER_ARRAY
    elif count > 1:
        layout.batch_count, layout.strided_batch_offset = count, batch_pitch
    return layout


class Descriptor:
    """Two equal `MatmulDesc`s, for any sizes. Launches set the pointers of theirs, so they hold `lock`."""

    def __init__(self, compute_type: ComputeType, scale_type: DType, attributes: Mapping[str, Any]) -> None:
        self.for_queries, self.for_launches = (MatmulDesc(compute_type, scale_type, **attributes) for _ in range(2))
        self.lock = threading.Lock()


@functools.lru_cache(maxsize=256)
def _descriptor(
    device: Device, compute_type: ComputeType, scale_type: DType, *attributes: tuple[str, Any]
) -> Descriptor:
    """Returns a shared descriptor.

    Each device has its own, so that a thread which waits for one GPU holds up no other.
    """
    return Descriptor(compute_type, scale_type, dict(attributes))


def _column_major(view: View, k_first: bool = False, is_listed: bool = False) -> Matrix:
    """Returns the transpose of a row-major view, which is the same memory read as column-major."""
    by_columns = k_first or view.conjugated  # preferred where an axis of length 1 leaves a choice
    lines = lines_of(view.T if by_columns else view)
    assert lines is not None
    count, rows, columns = view.shape
    plain = lines.are_rows != by_columns
    assert not (plain and view.conjugated)
    operation = Operation.N if plain else Operation.C if view.conjugated else Operation.T
    sizes = (columns, rows) if plain else (rows, columns)
    layout = _layout(
        view.dtype, *sizes, lines.pitch, count, None if is_listed else view.steps[0] // view.dtype.itemsize
    )
    pitch_bytes = lines.pitch * view.dtype.itemsize
    # Of every line. The library offers algorithms that fault on D's pitch, where C's is better aligned.
    alignment = alignment_of(view.alignment, view.steps[0], pitch_bytes if sizes[1] > 1 else 0)
    return Matrix(view, layout, operation, pitch_bytes, alignment)


class Gemm:
    """out.T = b.T @ a.T, so the library's A is pycublaslt's b, and its bias runs along N."""

    def __init__(self, core: Problem, epilogue: Epilogue) -> None:
        assert isinstance(core.b, View)
        self.core, self.epilogue = core, epilogue
        matrix, addend = functools.partial(_column_major, is_listed=bool(core.listed)), core.c or core.residual
        out = matrix(core.out)
        c = out if addend is None else matrix(addend)
        if core.out.dtype.is_fp8:  # C is never read, but its dtype decides the bias's
            c = _column_major(View.dense("", DType.BF16, core.out.shape))
        self.matrices = (matrix(core.b, k_first=True), matrix(core.a), c, out)
        self.layouts = (self.matrices[0].layout, self.matrices[1].layout, c.layout, out.layout)
        tf32 = core.precision is Precision.TF32
        self.compute_type = ComputeType.COMPUTE_32F_FAST_TF32 if tf32 else COMPUTE_TYPES[core.sum_type]
        self.types = (self.compute_type, core.sum_type, core.b.dtype, core.a.dtype, c.view.dtype, core.out.dtype)
        pointed = {
            "bias_pointer": core.bias,
            "a_scale_pointer": core.b_scale,
            "b_scale_pointer": core.a_scale,
            "d_scale_pointer": core.out_scale,
            "amax_d_pointer": core.amax_out,
            "epilogue_aux_pointer": core.preactivation or core.saved,
        }
        self.pointer_attributes = {name: view for name, view in pointed.items() if view}
        attributes: dict[str, Any] = {"transa": self.matrices[0].operation, "transb": self.matrices[1].operation}
        attributes |= {"epilogue": epilogue, **_scale_modes(core), **dict.fromkeys(self.pointer_attributes, _STAND_IN)}
        if core.fast_accumulation:
            attributes["fast_accum"] = True
        if core.alpha or core.beta:
            attributes["pointer_mode"] = binding.PointerMode.DEVICE
        if core.bias and core.bias.steps[0]:
            attributes["bias_batch_stride"] = core.bias.steps[0] // core.bias.dtype.itemsize
        if auxiliary := self.pointer_attributes.get("epilogue_aux_pointer"):
            attributes["epilogue_aux_ld"] = _column_major(auxiliary).layout.ld
        self._descriptor = _descriptor(core.device, self.compute_type, core.sum_type, *attributes.items())
        self.query_desc = self._descriptor.for_queries
        self.workspaces: dict[bytes, int] = {}  # of the algorithms that the library has accepted for it

    def launch(
        self, algo: binding.Algo, workspace_start: int, workspace_bytes: int, coefficients: tuple[View, ...]
    ) -> Run:
        """Launches the GEMM. `coefficients` hold alpha and beta if those are on the device.

        Its arguments are ctypes objects that were made once, which halves the cost of passing them.
        """
        desc, lock, owners = self._descriptor.for_launches, self._descriptor.lock, (self, algo)
        matmul, set_attribute = _unchecked("Matmul"), _unchecked("MatmulDescSetAttribute")
        a, b, c, d, workspace, queue = (ctypes.c_void_p() for _ in range(6))
        (a_slot, a_at), (b_slot, b_at), (c_slot, c_at), (d_slot, d_at) = (
            (matrix.view.slot, matrix.view.offset) for matrix in self.matrices
        )
        scalar = _SCALARS[self.core.sum_type]
        alpha_value, beta_value = scalar(1), scalar(bool(self.core.residual))
        takes_alpha = not (self.core.sum_type.is_integer or coefficients)
        takes_beta = bool(self.core.c and not coefficients)
        on_device = [(ctypes.c_void_p(), view.offset) for view in coefficients]
        alpha_at, beta_at = [each for each, _ in on_device] or map(ctypes.byref, (alpha_value, beta_value))
        # Without an addend, C is null or, where cuBLASLt cannot tell beforehand that it is unused, D.
        has_c = bool(self.core.c or self.core.residual or coefficients or self.core.listed)
        fixed = ctypes.c_void_p.from_param
        a_layout, b_layout, c_layout, d_layout = (fixed(layout.address) for layout in self.layouts)
        desc_address, width = fixed(desc.address), fixed(8)
        arguments = (
            *(fixed(handle_for(self.core.device).address), desc_address),
            *(alpha_at, a, a_layout, b, b_layout, beta_at, c, c_layout, d, d_layout),
            *(fixed(algo.address), workspace, fixed(workspace_bytes), queue),
        )
        attributes = [
            (getattr(MatmulDesc, name).number, v.slot, v.offset) for name, v in self.pointer_attributes.items()
        ]
        pack = _POINTER.pack

        # The last parameter keeps alive what the arguments point to.
        def launch(
            pointers: dict[str, int], stream: int, alpha: float, beta: float, _: object = (desc, owners)
        ) -> None:
            with lock:  # the descriptor and the arguments are shared, and ctypes lets other threads run
                a.value = pointers[a_slot] + a_at
                b.value = pointers[b_slot] + b_at
                d.value = pointers[d_slot] + d_at
                queue.value = stream
                if takes_alpha:
                    alpha_value.value = alpha
                if has_c:
                    c.value = pointers[c_slot] + c_at
                if takes_beta:
                    beta_value.value = beta
                for pointer, offset in on_device:
                    pointer.value = pointers[SCRATCH] + offset
                if workspace_bytes:
                    workspace.value = pointers[SCRATCH] + workspace_start
                for number, slot, offset in attributes:
                    if status := set_attribute(desc_address, number, pack(pointers[slot] + offset), width):
                        raise failure("MatmulDescSetAttribute", status)
                if status := matmul(*arguments):
                    raise failure("Matmul", status)

        return launch


class GemmLaunch(NamedTuple):
    gemm: Gemm
    algo: binding.Algo
    workspace_start: int
    workspace_bytes: int
    coefficients: tuple[View, ...] = ()

    def load(self, device: Device) -> Run:
        return self.gemm.launch(self.algo, self.workspace_start, self.workspace_bytes, self.coefficients)


@functools.cache
def _unchecked(name: str) -> Any:
    """Returns the function without declared argument types.

    Every argument must then be a ctypes object of the right width.
    """
    return library()[function(name).__name__]


@functools.lru_cache(maxsize=256)
def gemm_for(core: Problem) -> Gemm | None:
    epilogue = epilogue_for(core)
    return None if epilogue is None else Gemm(core, epilogue)
