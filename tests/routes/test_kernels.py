"""Compilation and the cubin cache. No GPU is needed."""

import itertools
import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

import pycublaslt as lt
from pycublaslt.runtime import compiler
from pycublaslt.steps.finish import Finish
from pycublaslt.views import View
from tests.support import machine_code
from tests.support.kernel_variants import SETTINGS, decode_variant, variants

pytest.importorskip("cuda.bindings.nvrtc", reason="needs the cu12 or cu13 extra")
ARCHITECTURES = ["sm_80", "sm_89", "sm_90a", "sm_100", "sm_120"]
WGMMA = ("prefill", "grouped_prefill")
COPY = Finish({role: View.dense(role, lt.DType.BF16, (4, 8)) for role in ("source", "out")}).specialization()


def compiled_with_log(arch, kernel):
    """With a driver, newer NVRTCs have a cache of their own, whose hits come without a log."""
    uncached = ["-no-cache"] if compiler.toolchain()[:2] >= (12, 9) else []
    return compiler.compile_cubin(kernel, arch, "--ptxas-options=-v", *uncached)


def spilled_bytes(log):
    return max(map(int, re.findall(r"(\d+) bytes spill stores", log)))


def spill_limit(arch, kernel):
    """As docs/architecture.md gives it."""
    if dict(kernel.settings).get("MAX_ROWS") == 32:
        return 192
    return 64


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.stem for path in compiler.SOURCE_DIR.glob("*/*.cu")))
def test_every_kernel_compiles_for_every_architecture(name):
    assert name in SETTINGS
    jobs = variants(name, ARCHITECTURES)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = pool.map(lambda job: compiled_with_log(*job), jobs)
        for job, (cubin, log) in zip(jobs, results):
            assert cubin.startswith(b"\x7fELF")
            assert "warning" not in log, (job, log)
            assert "serialized" not in log, (job, log)  # ptxas reports a broken wgmma pipeline as mere information
            machine_code.check_bytes(code := machine_code.disassemble(cubin))
            if name.endswith(("decode", "prefill")):
                machine_code.check_copies(code)
                assert name not in WGMMA or not machine_code.overwritten_operands(code), job
            if "mma" in name:  # its largest tiles spill while they hold one tile's sums and start on the next
                assert machine_code.spills_among_products(code) <= 4, job
            # Byte-wise access is a last resort, and FP8 is converted in software before sm_89.
            elif not dict(job[1].settings).get("BYTEWISE") and job[0] != "sm_80":
                assert spilled_bytes(log) <= spill_limit(*job), (job, log)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_86", "sm_103", "sm_121"])
def test_a_sample_of_each_kernel_compiles_for_a_sibling_architecture(arch):
    if arch != "sm_86" and compiler.toolchain()[:2] < (12, 9):
        pytest.skip("needs NVRTC 12.9")
    jobs = [variants(name, [arch])[0] for name in SETTINGS if name not in WGMMA]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for job, (cubin, log) in zip(jobs, pool.map(lambda job: compiled_with_log(*job), jobs)):
            assert job[0] == arch and cubin.startswith(b"\x7fELF") and "warning" not in log, (job, log)


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "shapes"), [("sm_90a", (18432, 28672)), ("sm_120", (28672,))])
def test_the_tilings_that_spill_most_stay_within_the_manuals_limit(arch, shapes):
    for n, group, zero_points in itertools.product(shapes, (32, 128), (False, True)):
        kernel = decode_variant(arch, "int4", group, lt.DType.BF16, zero_points, lt.DType.BF16, 32, n, 0)
        assert spilled_bytes(compiled_with_log(arch, kernel)[1]) <= spill_limit(arch, kernel)


def test_a_write_to_an_operand_in_flight_is_found():
    loop = [
        "LDSM.16.M88.4 R8, [R0]",
        "WARPGROUP.DEPBAR.LE gsb0, 0x0",
        "QGMMA.64x64x32.F32.E4M3.E4M3 R24, R8, gdesc[UR8], R24, gsb0",
        "@P0 BRA `(.L_x_1)",
        "WARPGROUP.DEPBAR.LE gsb0, 0x0",
    ]
    for lines, faults in ((loop, loop[:1]), ([loop[1], loop[0], *loop[2:]], [])):
        code = ".L_x_1:\n" + "".join(f"  /*0000*/ {line} ;\n" for line in lines)
        assert machine_code.overwritten_operands(code) == faults


def test_a_cubin_is_compiled_once_and_a_damaged_one_again(cache_dir, monkeypatch):
    content = compiler.cached_cubin(COPY, "sm_90a").content
    (path,), other = list(cache_dir.glob("kernels/*")), compiler.cached_cubin(COPY, "sm_80").content
    for damaged in (content[:-100], content[:500] + bytes([content[500] ^ 1]) + content[501:], other, b""):
        path.write_bytes(damaged)
        assert compiler.cached_cubin(COPY, "sm_90a") == (content, path) and path.read_bytes() == content
    monkeypatch.delattr(compiler, "compile_cubin")
    assert compiler.cached_cubin(COPY, "sm_90a") == (content, path)


def test_the_key_covers_included_headers(cache_dir, kernel_sources):
    compiler.cached_cubin(COPY, "sm_80")
    with open(kernel_sources / "common/numbers.cuh", "a") as header:
        header.write("// changed\n")
    compiler._sources.cache_clear()
    compiler.source_hash.cache_clear()
    compiler.cached_cubin(COPY, "sm_80")
    assert len(list(cache_dir.glob("kernels/*"))) == 2


def test_a_failed_compilation_shows_the_log():
    with pytest.raises(lt.CudaError, match="BYTEWISE"):
        compiler.compile_cubin(COPY._replace(settings=()), "sm_80")


@pytest.mark.gpu
def test_kernels_load_as_raw_kernels_even_without_a_writable_folder(gpu, cache_dir):
    from pycublaslt.runtime import devices, launch

    cache_dir.write_text("a file is in the way")
    unseen = COPY._replace(settings=(*COPY.settings, ("UNUSED", 1)))
    with pytest.warns(RuntimeWarning, match="cannot write"):
        kernel = launch.load(unseen, devices.get_device(0))
    assert isinstance(kernel, gpu.cupy.RawKernel)
    assert kernel.max_threads_per_block == 256


DISAGREEMENTS = [
    ("decode/decode.cu", "u32 m, n, k, x_row_bytes;", "u32 n, m, k, x_row_bytes;", "declares m at byte"),
    ("decode/decode.cu", "u32 m, n, k, x_row_bytes;", "int m, n, k, x_row_bytes;", "declares m as u32"),
    ("decode/decode.cu", "weight_row_bytes;", "weight_row_bytes, added;", "bytes of Arguments"),
    (
        "gemm/epilogue.cuh",
        "row[OPERANDS], column[OPERANDS]",
        "column[OPERANDS], row[OPERANDS]",
        r"steps.row\[0\] at byte",
    ),
    ("prefill/tiling.cuh", "TensorMap side, out,", "TensorMap out, side,", "declares side at byte"),
    ("steps/finish.cu", "C, BETA,", "BETA, C,", r"declares base\[C\] at byte"),
]


@pytest.mark.parametrize(("file", "old", "new", "message"), DISAGREEMENTS)
def test_a_struct_that_disagrees_with_its_declaration_does_not_compile(kernel_sources, file, old, new, message):
    path = kernel_sources / file
    path.write_text(path.read_text().replace(old, new))
    name = "prefill" if "prefill" in file else "finish" if "finish" in file else "decode"
    with pytest.raises(lt.CudaError, match=message):
        compiler.compile_cubin(variants(name, ["sm_90a"])[0][1], "sm_90a")


def test_the_sanitizers_edits_still_apply():
    pytest.importorskip("cupy")
    from tests.fuzz import sanitize

    for file, old, _ in (*sanitize.NO_NAMED_BARRIER[1:], *sanitize.EVERY_LANE_ARRIVES[1:]):
        assert old in (compiler.SOURCE_DIR / file).read_text()
