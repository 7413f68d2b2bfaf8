"""Compilation and the cubin cache. No GPU is needed."""

import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

import pycublaslt as lt
from pycublaslt.runtime import compiler
from pycublaslt.steps.finish import Finish
from pycublaslt.views import View
from tests.support import machine_code
from tests.support.kernel_variants import SETTINGS, variants

pytest.importorskip("cuda.bindings.nvrtc", reason="needs the cu12 or cu13 extra")
ARCHITECTURES = ["sm_80", "sm_89", "sm_90a", "sm_100", "sm_120"]
COPY = Finish({role: View.dense(role, lt.DType.BF16, (4, 8)) for role in ("source", "out")}).specialization()


@pytest.mark.compile
@pytest.mark.parametrize("name", sorted(path.stem for path in compiler.SOURCE_DIR.glob("*/*.cu")))
def test_every_kernel_compiles_for_every_architecture(name):
    assert name in SETTINGS
    jobs = variants(name, ARCHITECTURES)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = pool.map(lambda job: compiler.compile_cubin(job[1], job[0], "--ptxas-options=-v"), jobs)
        for job, (cubin, log) in zip(jobs, results):
            assert cubin.startswith(b"\x7fELF")
            assert "warning" not in log, (job, log)
            assert "serialized" not in log, (job, log)  # ptxas reports a broken wgmma pipeline as mere information
            if name in ("decode", "prefill"):
                code = machine_code.disassemble(cubin)
                machine_code.check_copies(code)
                assert name == "decode" or not machine_code.overwritten_operands(code), job
            # Byte-wise access is a last resort, and FP8 is converted in software before sm_89.
            if not dict(job[1].settings).get("BYTEWISE") and job[0] != "sm_80":
                assert all(int(spilled) <= 64 for spilled in re.findall(r"(\d+) bytes spill stores", log)), (job, log)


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
    content = compiler.cached_cubin(COPY, "sm_90a")
    (path,), other = list(cache_dir.glob("kernels/*")), compiler.cached_cubin(COPY, "sm_80")
    for damaged in (content[:-100], content[:500] + bytes([content[500] ^ 1]) + content[501:], other, b""):
        path.write_bytes(damaged)
        assert compiler.cached_cubin(COPY, "sm_90a") == content == path.read_bytes()
    monkeypatch.delattr(compiler, "compile_cubin")
    assert compiler.cached_cubin(COPY, "sm_90a") == content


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
        compiler.compile_cubin(compiler.Specialization.of("finish"), "sm_80")


@pytest.mark.gpu
def test_kernels_load_as_raw_kernels_even_without_a_writable_folder(gpu, cache_dir):
    from pycublaslt.runtime import devices, launch

    cache_dir.write_text("a file is in the way")
    unseen = COPY._replace(settings=(*COPY.settings, ("UNUSED", 1)))
    with pytest.warns(RuntimeWarning, match="cannot write"):
        kernel = launch.load(unseen, devices.get_device(0))
    assert isinstance(kernel, gpu.cupy.RawKernel)
    assert kernel.max_threads_per_block == 256
