"""Compilation and the cubin cache. No GPU is needed."""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from kernel_variants import SETTINGS, variants

import pycublaslt as lt
from pycublaslt.ops.finish import Finish
from pycublaslt.runtime import compiler
from pycublaslt.runtime.views import View

pytest.importorskip("cuda.bindings.nvrtc", reason="needs the cu12 or cu13 extra")
ARCHITECTURES = ["sm_80", "sm_89", "sm_90a", "sm_100", "sm_120"]
COPY = Finish({role: View.dense(role, lt.DType.BF16, (4, 8)) for role in ("source", "out")}).specialization()


def check_machine_code(cubin, folder):
    """ptxas 13.0 can give a hinted copy an odd descriptor register, which is an illegal instruction."""
    wheels = (Path(entry, "nvidia/cu13/bin") for entry in sys.path)
    disassembler = shutil.which("nvdisasm", path=os.pathsep.join([*map(str, wheels), os.environ["PATH"]]))
    assert disassembler, "nvdisasm comes with the test extra"
    (folder / "kernel.cubin").write_bytes(cubin)
    code = subprocess.check_output([disassembler, "-c", folder / "kernel.cubin"], text=True)
    assert re.search("LDGSTS|UBLKCP|UTMALDG", code) and not re.search(r"desc\[UR\d*[13579]\]", code)
    assert not re.search(r"LDG\S*CONSTANT", code), "a read-only load may be moved ahead of the dependency wait"


@pytest.mark.compile
@pytest.mark.parametrize("name", sorted(path.stem for path in compiler.SOURCE_DIR.glob("*.cu")))
def test_every_kernel_compiles_for_every_architecture(name, tmp_path):
    assert name in SETTINGS
    jobs = variants(name, ARCHITECTURES)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = pool.map(lambda job: compiler.compile_cubin(job[1], job[0], "--ptxas-options=-v"), jobs)
        for job, (cubin, log) in zip(jobs, results):
            assert cubin.startswith(b"\x7fELF")
            assert "warning" not in log, (job, log)
            assert "serialized" not in log, (job, log)  # ptxas reports a broken wgmma pipeline as mere information
            if name in ("decode", "prefill"):
                check_machine_code(cubin, tmp_path)
            # Byte-wise access is a last resort, and FP8 is converted in software before sm_89.
            if not dict(job[1].settings).get("BYTEWISE") and job[0] != "sm_80":
                assert all(int(spilled) <= 64 for spilled in re.findall(r"(\d+) bytes spill stores", log)), (job, log)


def test_a_cubin_is_compiled_once_and_a_damaged_one_again(cache_dir, monkeypatch):
    path, content = compiler.cached_cubin(COPY, "sm_90a")
    other = compiler.cached_cubin(COPY, "sm_80")[1]
    for damaged in (content[:-100], content[:500] + bytes([content[500] ^ 1]) + content[501:], other, b""):
        path.write_bytes(damaged)
        assert compiler.cached_cubin(COPY, "sm_90a") == (path, path.read_bytes())
        assert path.read_bytes() == content
    monkeypatch.delattr(compiler, "compile_cubin")
    assert compiler.cached_cubin(COPY, "sm_90a") == (path, content)


def test_the_key_covers_included_headers(cache_dir, tmp_path, monkeypatch):
    def forget_sources():
        compiler._sources.cache_clear()
        compiler.source_hash.cache_clear()

    before = compiler.cached_cubin(COPY, "sm_80")[0]
    monkeypatch.setattr(compiler, "SOURCE_DIR", shutil.copytree(compiler.SOURCE_DIR, tmp_path / "kernels"))
    with open(tmp_path / "kernels" / "numbers.cuh", "a") as header:
        header.write("// changed\n")
    forget_sources()
    try:
        assert compiler.cached_cubin(COPY, "sm_80")[0] != before
    finally:
        forget_sources()


def test_a_failed_compilation_shows_the_log():
    with pytest.raises(lt.CudaError, match="BYTEWISE"):
        compiler.compile_cubin(compiler.Specialization.of("finish"), "sm_80")


@pytest.mark.gpu
def test_kernels_load_as_raw_kernels_even_without_a_writable_folder(gpu, cache_dir):
    from pycublaslt.runtime import devices, kernels

    cache_dir.write_text("a file is in the way")
    unseen = COPY._replace(settings=(*COPY.settings, ("UNUSED", 1)))
    with pytest.warns(RuntimeWarning, match="cannot write"):
        kernel = kernels.load(unseen, devices.get_device(0))
    assert isinstance(kernel, gpu.cupy.RawKernel)
    assert kernel.max_threads_per_block == 256
