"""The binding's tables against the real library and its headers. No GPU is needed."""

import copy
import ctypes
import enum
import functools
import re
from pathlib import Path

import numpy as np
import pytest

import pycublaslt as lt
from pycublaslt import binding
from pycublaslt.binding.algorithms import RawResult
from pycublaslt.binding.enums import MEMBERS_SINCE
from pycublaslt.binding.library import FUNCTIONS_SINCE, SIGNATURES, function, library

pathfinder = pytest.importorskip("cuda.pathfinder", reason="needs the cu12 or cu13 extra")
TABLES_VERSION = 131199  # later headers may have more


@functools.cache
def header_text():
    files = [("cublas", "cublasLt.h"), ("cublas", "cublas_api.h"), ("cudart", "library_types.h")]
    text = "".join(Path(pathfinder.find_nvidia_header_directory(lib), name).read_text() for lib, name in files)
    return re.sub(r"/\*.*?\*/|//[^\n]*", "", text, flags=re.DOTALL)


@functools.cache
def header_constants():
    """Every enumerator and flag macro, evaluated as C would."""
    values = {"CUBLAS_POINTER_MODE_HOST": 0, "CUBLAS_POINTER_MODE_DEVICE": 1}
    for body in re.findall(r"enum\s*\w*\s*\{(.*?)\}", header_text(), re.DOTALL):
        value = -1
        for name, _, expression in (item.partition("=") for item in body.split(",") if item.strip()):
            value = eval(" ".join(expression.split()), {}, values) if expression else value + 1
            values[name.strip()] = value
    for name, expression in re.findall(r"#define (CUBLASLT_NUMERICAL_IMPL_FLAGS_\w+) (.*)", header_text()):
        values[name] = eval(expression.replace("ull", ""))
    return values


def with_prefix(prefix):
    names = (name for name in header_constants() if name.startswith(prefix) and not re.search("_END$|RESERVED", name))
    return {name.removeprefix(prefix): header_constants()[name] for name in names}


def assert_same_table(ours, theirs, newer=()):
    assert {name: value for name, value in ours.items() if name not in newer}.items() <= theirs.items()
    if binding.version() <= TABLES_VERSION:
        assert theirs.items() <= ours.items()


@pytest.mark.parametrize(
    ("table", "prefix", "ours_start"),
    [
        (binding.Status, "CUBLAS_STATUS_", ""),
        (binding.ComputeType, "CUBLAS_COMPUTE_", "COMPUTE_"),
        (binding.Operation, "CUBLAS_OP_", ""),
        (binding.FillMode, "CUBLAS_FILL_MODE_", ""),
        (binding.Order, "CUBLASLT_ORDER_", ""),
        (binding.BatchMode, "CUBLASLT_BATCH_MODE_", ""),
        (binding.IntegerWidth, "CUBLASLT_INTEGER_WIDTH_", "WIDTH_"),
        (binding.BatchInvariance, "CUBLASLT_BATCH_INVARIANCE_", ""),
        (binding.PointerModeMask, "CUBLASLT_POINTER_MODE_MASK_", ""),
        (binding.Epilogue, "CUBLASLT_EPILOGUE_", ""),
        (binding.MatrixScale, "CUBLASLT_MATMUL_MATRIX_SCALE_", ""),
        (binding.ReductionScheme, "CUBLASLT_REDUCTION_SCHEME_", ""),
        (binding.Search, "CUBLASLT_SEARCH_", ""),
        (binding.InnerShape, "CUBLASLT_MATMUL_INNER_SHAPE_", ""),
        (binding.NumericalImplFlags, "CUBLASLT_NUMERICAL_IMPL_FLAGS_", ""),
        (binding.Tile, "CUBLASLT_MATMUL_TILE_", "TILE_"),
        (binding.Stages, "CUBLASLT_MATMUL_STAGES_", "STAGES_"),
        (binding.ClusterShape, "CUBLASLT_CLUSTER_SHAPE_", "SHAPE_"),
    ],
)
def test_enums_match_the_header(table, prefix, ours_start):
    ours = {name.removeprefix(ours_start): int(value) for name, value in table.__members__.items()}
    from_13 = ("64F_EMULATED_FIXEDPOINT", "768xAUTO", "256x512", "256x1024", "512x512", "512x1024")
    from_12_9 = ("32F_EMULATED_16BFX9", "POINTER_ARRAY", "STRIDED", "OUTER_VEC_32F", "VEC128_32F", "BLK128x128_32F")
    from_13_6 = tuple(name for name in ours if table is binding.Tile and name.endswith("x1"))
    later = [(120900, from_12_9), (130100, from_13), (130600, from_13_6)]
    later += [({binding.IntegerWidth: 130200, binding.BatchInvariance: 130800}.get(table, 0), ours)]
    later += [(version, [member.name]) for member, version in MEMBERS_SINCE.get(table, {}).items()]
    newer = [name for version, names in later if binding.version() < version for name in names]
    assert_same_table(ours, with_prefix(prefix), newer)


def test_enums_that_share_a_prefix_match_the_header():
    modes = {name: value for name, value in with_prefix("CUBLASLT_POINTER_MODE_").items() if "MASK" not in name}
    assert_same_table(binding.PointerMode.__members__, modes)
    types = {name: value for name, value in with_prefix("CUDA_").items() if name[:2] in ("R_", "C_")}
    assert_same_table(binding.DataType.__members__, types, ["R_8F_UE5M3"] * (binding.version() < 131100))
    assert all(header_constants()[name] == value for name, value in binding.LibraryProperty.__members__.items())
    assert {binding.DataType(dtype.cuda_data_type).name for dtype in lt.DType} == {
        *("R_64F", "R_32F", "R_16F", "R_16BF", "R_8F_E4M3", "R_8F_E5M2", "R_32I", "R_8I", "R_8U", "C_32F", "C_64F"),
        *("R_4F_E2M1", "R_8F_UE8M0"),
    }


DESCRIPTORS = {
    "CUBLASLT_MATMUL_DESC_": lambda: binding.MatmulDesc(binding.ComputeType.COMPUTE_32F, "fp32"),
    "CUBLASLT_MATRIX_LAYOUT_": lambda: binding.MatrixLayout("bf16", 4, 5),
    "CUBLASLT_GROUPED_MATRIX_LAYOUT_": lambda: binding.GroupedMatrixLayout("bf16", 3, 256, 512, 768),
    "CUBLASLT_MATMUL_PREF_": binding.Preference,
    "CUBLASLT_MATRIX_TRANSFORM_DESC_": lambda: binding.TransformDesc("fp32"),
    "CUBLASLT_EMULATION_DESC_": binding.EmulationDesc,
    "CUBLASLT_ALGO_CONFIG_": binding.Algo,
    "CUBLASLT_ALGO_CAP_": lambda: binding.Algo().caps,
}


@pytest.mark.parametrize("prefix", DESCRIPTORS)
def test_attributes_match_the_header_and_the_library(prefix):
    for word, since, text in (("EMULATION", 130100, "13.1.0"), ("GROUPED", 130200, "13.2.0")):
        if word in prefix and binding.version() < since:
            with pytest.raises(lt.UnsupportedError, match=f"Create needs cuBLASLt {text}"):
                DESCRIPTORS[prefix]()
            return
    subject = DESCRIPTORS[prefix]()
    rows = {name: row for name, row in subject.attributes().items() if name in vars(type(subject))}
    table = {name: row for name, row in rows.items() if row.since <= binding.version()}
    theirs = {name: number for name, number in with_prefix(prefix).items() if "ATOMIC_SYNC" not in name}  # withdrawn
    assert_same_table({name.upper(): row.number for name, row in table.items()}, theirs)
    for name, row in table.items():
        if isinstance(subject, binding.AlgoCaps):
            continue  # only an algorithm from a GPU has capabilities
        assert len(subject.get_raw(row.number)) == ctypes.sizeof(row.ctype), name
        if not row.read_only and name != "emulation_descriptor":
            value = list(row.kind)[1] if isinstance(row.kind, enum.EnumType) else row.kind(1)
            setattr(subject, name, value)
            assert getattr(subject, name) == value, name
    for name in rows.keys() - table.keys():
        with pytest.raises(lt.UnsupportedError, match=name):
            getattr(subject, name)


def test_functions_take_the_arguments_that_the_header_declares():
    declared = dict(re.findall(r"CUBLASWINAPI\s+cublasLt(\w+)\(([^)]*)\);", header_text()))
    widths = {"size_t": 8, "uint64_t": 8, "int64_t": 8, "cudaStream_t": 8, "cublasLtLoggerCallback_t": 8}

    def width(parameter):
        kind = parameter.split()[-2]
        is_handle = re.search(r"(Handle|Desc|Layout|Preference)_t$", kind)
        return 8 if "*" in parameter or "[" in parameter or is_handle else widths.get(kind, 4)

    for name, ours in SIGNATURES.items():
        if binding.version() < FUNCTIONS_SINCE.get(name, 0):
            assert name not in declared
            with pytest.raises(lt.UnsupportedError, match=f"{name} needs cuBLASLt 13"):
                function(name)
        else:
            parameters = [text for text in declared[name].split(",") if text.strip() not in ("", "void")]
            assert [ctypes.sizeof(kind) for kind in ours] == [width(text) for text in parameters], name
            assert name == "DisableCpuInstructionsSetMask" or function(name).argtypes == ours
    if binding.version() <= TABLES_VERSION:  # the others fill memory of the caller's, in place of Create
        assert {name for name in declared if not name.endswith("Init_internal")} <= SIGNATURES.keys()
    assert (ctypes.sizeof(RawResult), RawResult.state.offset, RawResult.waves_count.offset) == (96, 72, 76)


def test_version_and_options():
    major, minor, patch = map(binding.get_property, binding.LibraryProperty)
    assert binding.version() == major * 10000 + minor * 100 + patch >= 120804
    assert binding.status_name(15) == "CUBLAS_STATUS_NOT_SUPPORTED"
    before = binding.heuristics_cache_capacity()
    binding.set_heuristics_cache_capacity(128)
    assert binding.heuristics_cache_capacity() == 128
    binding.set_heuristics_cache_capacity(before)
    if hasattr(library(), "cublasLtDisableCpuInstructionsSetMask"):
        assert binding.disable_cpu_instructions(binding.disable_cpu_instructions(1)) == 1
    else:
        with pytest.raises(lt.UnsupportedError, match="does not export"):
            binding.disable_cpu_instructions(1)


def test_a_member_that_the_library_lacks_names_its_version():
    desc = DESCRIPTORS["CUBLASLT_MATMUL_DESC_"]()
    for mode, since in MEMBERS_SINCE[binding.MatrixScale].items():
        if binding.version() < since:
            with pytest.raises(lt.UnsupportedError, match=f"{mode.name} needs cuBLASLt 13"):
                desc.a_scale_mode = mode
        else:
            desc.a_scale_mode = mode
            assert desc.a_scale_mode is mode


def test_a_grouped_layout_points_to_its_sizes():
    if binding.version() < 130200:
        pytest.skip("needs cuBLASLt 13.2")
    sizes, wide = [np.full(3, size, np.int64) for size in (8, 16, 32)], binding.IntegerWidth.WIDTH_64
    layout = binding.GroupedMatrixLayout("fp16", 3, *sizes, ld_array_integer_width=wide)
    assert [layout.rows_array, layout.cols_array, layout.ld_array] == [each.ctypes.data for each in sizes]
    assert (layout.batch_count, layout.batch_mode, layout.ld_array_integer_width) == (
        3,
        binding.BatchMode.GROUPED,
        wide,
    )


def test_the_logger_takes_an_open_file(tmp_path):
    with open(tmp_path / "log", "w") as file:
        binding.logger.set_file(file)
    binding.logger.set_level(5)
    try:
        binding.Preference(max_workspace_bytes=1)
    finally:
        binding.logger.set_level(0)
    assert "cublasLtMatmulPreferenceSetAttribute" in (tmp_path / "log").read_text()
    with open(tmp_path / "log") as readable:
        for wrong in (readable, file, "log"):
            with pytest.raises(lt.Error, match="file"):
                binding.logger.set_file(wrong)


def test_pointers_are_arrays_or_integers_and_arrays_are_kept():
    desc, bias = DESCRIPTORS["CUBLASLT_MATMUL_DESC_"](), np.ones(4, np.float32)
    desc.bias_pointer, desc.a_scale_pointer = bias, (1 << 47) + 16
    assert (desc.bias_pointer, desc.a_scale_pointer) == (bias.ctypes.data, (1 << 47) + 16)
    assert desc.bias_data_type is None
    desc.bias_data_type = "bf16"
    assert desc.bias_data_type is binding.DataType.R_16BF


@pytest.mark.parametrize(
    "keywords",
    [
        {"epilogue": 9999},
        {"epilogue": binding.Operation.T},
        {"transa": "T"},
        {"sm_count_target": 1 << 31},
        {"bias_pointer": -1},
        {"bias_pointer": 1.5},
        {"bias_data_type": 999},
        {"epilog": binding.Epilogue.BIAS},
    ],
)
def test_values_that_the_library_would_accept_are_refused(keywords):
    with pytest.raises(lt.Error, match=next(iter(keywords))):
        binding.MatmulDesc(binding.ComputeType.COMPUTE_32F, "fp32", **keywords)


def test_layouts_take_64_bit_sizes_and_refuse_overlapping_lines():
    layout = binding.MatrixLayout("fp16", rows=1 << 33, cols=3)
    assert (layout.rows, layout.ld) == (1 << 33, 1 << 33)
    assert binding.MatrixLayout("fp16", 5, 3, order=binding.Order.ROW).ld == 3
    with pytest.raises(lt.ArgumentError, match="rows"):
        binding.MatrixLayout("fp16", -1, 3)
    with pytest.raises(lt.ArgumentError, match="at least 8"):
        binding.MatrixLayout("fp16", 8, 3, ld=4).check("a_layout")


def test_a_closed_descriptor_raises_and_none_can_be_copied():
    with binding.Preference(max_workspace_bytes=1 << 35) as preference:
        assert preference.max_workspace_bytes == 1 << 35
        with pytest.raises(lt.Error, match="copied"):
            copy.copy(preference)
    preference.close()
    with pytest.raises(lt.Error, match="closed"):
        _ = preference.max_workspace_bytes


def test_algo_bytes_round_trip():
    algo = binding.Algo()
    algo.tile_id, algo.splitk_num = binding.Tile.TILE_128x256, 4
    assert binding.Algo.from_bytes(bytes(algo)).config == algo.config != binding.Algo().config
    with pytest.raises(lt.ArgumentError, match="64"):
        binding.Algo.from_bytes(b"short")


def test_a_failure_carries_its_status_and_the_logger_sees_the_call(tmp_path):
    messages = []
    binding.logger.open_file(tmp_path / "log")
    binding.logger.set_callback(lambda *message: messages.append(message))
    binding.logger.set_level(5)
    try:
        with pytest.raises(lt.CublasLtError, match="INVALID_VALUE") as caught:
            binding.Preference().set_raw(1, b"1")
    finally:
        binding.logger.set_level(0)
        binding.logger.set_callback(None)
    assert caught.value.status == binding.Status.INVALID_VALUE
    assert (5, "cublasLtMatmulPreferenceSetAttribute") in [message[:2] for message in messages]
