"""Quantized weights under FSDP2. tests/support/fsdp_worker.py has the checks."""

import pytest

from tests.support.processes import output_of, start

pytest.importorskip("torch"), pytest.importorskip("transformers"), pytest.importorskip("peft")

RUNS = {"cpu": [("gloo", 4, "save"), ("gloo", 3, "resume")], "cuda": [("gloo", 2, "save"), ("nccl", 1, "resume")]}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_qlora_matches_one_process_and_resumes_on_other_ranks(device, tmp_path):
    environment = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "LOCAL_RANK": "0"}
    environment |= {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    for backend, ranks, stage in RUNS[device]:
        workers = [
            start("-m", "tests.support.fsdp_worker", backend, rank, ranks, tmp_path, device, stage, **environment)
            for rank in range(ranks)
        ]
        assert all("passed" in output for output in [output_of(each) for each in workers])
