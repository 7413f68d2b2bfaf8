"""The descriptors. Each class body is its table of attributes."""

import ctypes
from ctypes import c_float, c_int8, c_int32, c_int64, c_uint32, c_uint64
from typing import Any, Self

from ..calls.operands import pointer_of
from ..errors import ArgumentError
from ..runtime import cuda
from . import enums
from .attributes import Attribute, Attributed, OptionalType, Pointer, integer, member
from .enums import ComputeType, DataType, MatrixScale, Operation, PointerMode
from .library import call, function


class Resource:
    """Owns a C object, which is freed by `close`, on leaving a `with` block, or with this object."""

    _variant = ""  # what stands before the prefix in the name of the function that creates it

    def _create(self, prefix: str, *arguments: int) -> None:
        address = ctypes.c_void_p()
        call(f"{self._variant}{prefix}Create", ctypes.byref(address), *arguments)
        self._address = address.value or 0
        self._finalizer = cuda.release_with(self, function(f"{prefix}Destroy"), self._address)

    @property
    def address(self) -> int:
        """The C handle."""
        if not self._finalizer.alive:
            raise ArgumentError(f"this {type(self).__name__} is closed; make a new one")
        return self._address

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise ArgumentError(f"a {type(self).__name__} owns a C object, and cannot be copied or pickled")


class Descriptor(Resource, Attributed):
    def __init__(self, *arguments: int, **attributes: Any) -> None:
        self._kept = {}
        self._create(self._prefix, *arguments)
        self._set_all(attributes)


class MatmulDesc(Descriptor):
    """Wraps `cublasLtMatmulDesc_t`. Any attribute may be given as a keyword."""

    _prefix = "MatmulDesc"

    compute_type = Attribute(0, c_int32, ComputeType)
    scale_type = Attribute(1, c_int32, DataType)
    pointer_mode = Attribute(2, c_int32, PointerMode)
    transa = Attribute(3, c_int32, Operation)
    transb = Attribute(4, c_int32, Operation)
    transc = Attribute(5, c_int32, Operation)
    fill_mode = Attribute(6, c_int32, enums.FillMode)
    epilogue = Attribute(7, c_uint32, enums.Epilogue)
    bias_pointer = Pointer(8)
    bias_batch_stride = Attribute(10, c_int64, int)
    epilogue_aux_pointer = Pointer(11)
    epilogue_aux_ld = Attribute(12, c_int64, int)
    epilogue_aux_batch_stride = Attribute(13, c_int64, int)
    alpha_vector_batch_stride = Attribute(14, c_int64, int)
    sm_count_target = Attribute(15, c_int32, int)
    a_scale_pointer = Pointer(17)
    b_scale_pointer = Pointer(18)
    c_scale_pointer = Pointer(19)
    d_scale_pointer = Pointer(20)
    amax_d_pointer = Pointer(21)
    epilogue_aux_data_type = OptionalType(22)
    epilogue_aux_scale_pointer = Pointer(23)
    epilogue_aux_amax_pointer = Pointer(24)
    fast_accum = Attribute(25, c_int8, bool)
    bias_data_type = OptionalType(26)
    a_scale_mode = Attribute(31, c_int32, MatrixScale)
    b_scale_mode = Attribute(32, c_int32, MatrixScale)
    c_scale_mode = Attribute(33, c_int32, MatrixScale)
    d_scale_mode = Attribute(34, c_int32, MatrixScale)
    epilogue_aux_scale_mode = Attribute(35, c_int32, MatrixScale)
    d_out_scale_pointer = Pointer(36)
    d_out_scale_mode = Attribute(37, c_int32, MatrixScale)
    emulation_descriptor = Pointer(38, since=130100)
    alpha_batch_stride = Attribute(39, c_int64, int, since=130200)
    beta_batch_stride = Attribute(40, c_int64, int, since=130200)
    batch_invariance_flags = Attribute(41, c_int32, enums.BatchInvariance, since=130800)

    def __init__(self, compute_type: ComputeType, scale_type: Any, **attributes: Any) -> None:
        compute = member("compute_type", compute_type, ComputeType)
        super().__init__(compute, member("scale_type", scale_type, DataType), **attributes)


class MatrixLayout(Descriptor):
    """Wraps `cublasLtMatrixLayout_t`, which is column-major unless `order` says otherwise. `ld` is dense by default."""

    _prefix = "MatrixLayout"

    type = Attribute(0, c_uint32, DataType)
    order = Attribute(1, c_int32, enums.Order)
    rows = Attribute(2, c_uint64, int)
    cols = Attribute(3, c_uint64, int)
    ld = Attribute(4, c_int64, int)
    batch_count = Attribute(5, c_int32, int)
    strided_batch_offset = Attribute(6, c_int64, int)
    plane_offset = Attribute(7, c_int64, int)
    batch_mode = Attribute(8, c_int32, enums.BatchMode, since=120900)

    def __init__(self, type: Any, rows: int, cols: int, ld: int | None = None, **attributes: Any) -> None:
        order = member("order", attributes.get("order", enums.Order.COL), enums.Order)
        if ld is None and order > enums.Order.ROW:
            raise ArgumentError(f"ld: the tiled order {order.name} has no default; give its leading dimension")
        rows, cols = integer("rows", rows, c_uint64), integer("cols", cols, c_uint64)
        ld = (cols if order == enums.Order.ROW else rows) if ld is None else integer("ld", ld, c_int64)
        super().__init__(member("type", type, DataType), rows, cols, ld, **attributes)

    def check(self, name: str) -> None:
        """Refuses lines that overlap. This waits for use, because the attributes can be set in any order."""
        line = {enums.Order.COL: self.rows, enums.Order.ROW: self.cols}.get(self.order, 0)
        if 0 < self.ld < line:
            raise ArgumentError(f"{name}: ld is {self.ld}, but in {self.order.name} order it must be at least {line}")


class GroupedMatrixLayout(MatrixLayout):
    """A layout whose sizes differ from group to group, from cuBLASLt 13.2.

    The three arrays are on the device, and hold 32-bit integers unless their width is set. In `matmul`, its matrix is
    a device array of the groups' addresses.
    """

    _variant = "Grouped"

    rows_array = Pointer(9)
    cols_array = Pointer(10)
    ld_array = Pointer(11)
    rows_cols_array_integer_width = Attribute(12, c_int32, enums.IntegerWidth)
    ld_array_integer_width = Attribute(13, c_int32, enums.IntegerWidth)

    def __init__(
        self, type: Any, group_count: int, rows_array: Any, cols_array: Any, ld_array: Any, **attributes: Any
    ) -> None:
        arrays = {"rows_array": rows_array, "cols_array": cols_array, "ld_array": ld_array}
        element, count = member("type", type, DataType), integer("group_count", group_count, c_int32)
        Descriptor.__init__(self, element, count, *map(pointer_of, arrays, arrays.values()), **attributes)
        self._kept |= arrays

    def check(self, name: str) -> None:
        """Checks nothing, since a grouped layout's sizes are in GPU memory."""


class Preference(Descriptor):
    """Wraps `cublasLtMatmulPreference_t`."""

    _prefix = "MatmulPreference"

    search_mode = Attribute(0, c_uint32, enums.Search)
    max_workspace_bytes = Attribute(1, c_uint64, int)
    reduction_scheme_mask = Attribute(3, c_uint32, enums.ReductionScheme)
    min_alignment_a_bytes = Attribute(5, c_uint32, int)
    min_alignment_b_bytes = Attribute(6, c_uint32, int)
    min_alignment_c_bytes = Attribute(7, c_uint32, int)
    min_alignment_d_bytes = Attribute(8, c_uint32, int)
    max_waves_count = Attribute(9, c_float, float)
    impl_mask = Attribute(12, c_uint64, enums.NumericalImplFlags)
    # The header gives these three 32 bits, but the library takes 64.
    grouped_average_reduction_dim = Attribute(13, c_uint64, int, since=130200)
    grouped_desc_d_average_rows = Attribute(14, c_uint64, int, since=130200)
    grouped_desc_d_average_cols = Attribute(15, c_uint64, int, since=130200)
    a_equals_b = Attribute(16, c_int32, bool, since=131100)

    def __init__(self, **attributes: Any) -> None:
        super().__init__(**attributes)


class TransformDesc(Descriptor):
    """Wraps `cublasLtMatrixTransformDesc_t`."""

    _prefix = "MatrixTransformDesc"

    scale_type = Attribute(0, c_int32, DataType)
    pointer_mode = Attribute(1, c_int32, PointerMode)
    transa = Attribute(2, c_int32, Operation)
    transb = Attribute(3, c_int32, Operation)

    def __init__(self, scale_type: Any, **attributes: Any) -> None:
        super().__init__(member("scale_type", scale_type, DataType), **attributes)


class EmulationDesc(Descriptor):
    """Wraps `cublasLtEmulationDesc_t`, which needs cuBLASLt 13.1."""

    _prefix = "EmulationDesc"

    strategy = Attribute(0, c_int32, enums.EmulationStrategy)
    special_values_support = Attribute(1, c_int32, enums.EmulationSpecialValuesSupport)
    fixedpoint_mantissa_control = Attribute(2, c_int32, enums.EmulationMantissaControl)
    fixedpoint_max_mantissa_bit_count = Attribute(3, c_int32, int)
    fixedpoint_mantissa_bit_offset = Attribute(4, c_int32, int)
    fixedpoint_mantissa_bit_count_pointer = Pointer(5)

    def __init__(self, **attributes: Any) -> None:
        super().__init__(**attributes)
