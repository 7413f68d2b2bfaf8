"""`pycublaslt check`."""

import json

import numpy as np
import pytest

import pycublaslt as lt
from pycublaslt.cli import check, main
from pycublaslt.cli.check_cases import Case
from pycublaslt.runtime import compiler
from pycublaslt.runtime.launch import KernelLaunch
from tests.support.processes import python


def test_every_case_runs_on_the_cpu():
    results = [check.outcome(case, "cpu") for case in check.cases("cpu")]
    assert len(results) > 30 and {row["result"] for row in results} == {"ok"}


@pytest.mark.parametrize("wrong", [[1, 1.5, 1], [1, np.nan, 1], [1, np.inf, 1], [1, 1]])
@pytest.mark.parametrize("tolerance", [0, 0.1])
def test_one_wrong_element_is_a_mismatch(wrong, tolerance):
    case = Case("family", "name", lambda device: [np.array([1, 1, 1] if device == "cpu" else wrong)], tolerance)
    assert check.outcome(case, "cuda")["result"] == "MISMATCH"


def test_the_cpu_is_refused(capsys):
    assert main(["check", "--device", "cpu"]) == 2 and "the CPU is the reference" in capsys.readouterr().err


@pytest.mark.gpu
def test_it_passes_and_loads_every_kernel(gpu):
    pytest.importorskip("transformers")
    program = """
import tests, json
from pycublaslt.cli import main
from pycublaslt.runtime import launch
assert main(["check"]) == 0
print(json.dumps([kernel.name for kernel, _ in launch._loaded]))
"""
    loaded = set(json.loads(python("-c", program).splitlines()[-1]))
    prefills = ("mma_prefill", "grouped_mma_prefill") if gpu.architecture.has_wgmma else ("prefill", "grouped_prefill")
    absent = {*prefills, *["quantize_gate"] * (not gpu.architecture.has_fp8)}
    absent |= {"tile_scales"}  # only cuBLASLt's GEMMs for Blackwell need it, which no emulation reaches
    every = {path.stem for path in compiler.SOURCE_DIR.glob("*/*.cu")}
    assert every - absent - loaded == set()


@pytest.mark.gpu
def test_a_kernel_that_is_wrong_fails_it(gpu, capsys, monkeypatch, cache_dir):
    def load_with_fault(self, device, load=KernelLaunch.load):
        run = load(self, device)
        return lambda pointers, stream, alpha, beta: run(
            pointers, stream, alpha * 1.1 ** (self.kernel.name == "decode"), beta
        )

    cases = list(check.cases("cuda:0"))[:2]
    lt.clear_memory_cache()
    monkeypatch.setattr(KernelLaunch, "load", load_with_fault)
    monkeypatch.setattr(check, "cases", lambda device: cases)
    status = main(["check"])
    lt.clear_memory_cache()
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith(("cublaslt", "decode"))]
    assert status == 1 and [line.split()[-1] for line in lines] == ["ok", "MISMATCH"]
