"""Models that transformers splits over ranks. tests/support/split_model_worker.py has the checks."""

import pytest

from tests.support.processes import output_of, start

pytest.importorskip("torch"), pytest.importorskip("transformers")


@pytest.mark.parametrize(("ranks", "device"), [(2, "cpu"), (4, "cpu"), pytest.param(2, "cuda", marks=pytest.mark.gpu)])
def test_a_split_model_gives_the_whole_ones_results_and_saves_it(ranks, device, tmp_path):
    environment = {"GLOO_SOCKET_IFNAME": "lo", "LOCAL_RANK": "0", "WORLD_SIZE": str(ranks), "TQDM_DISABLE": "1"}
    environment |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}
    environment |= {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    worker = "-m", "tests.support.split_model_worker"
    workers = [start(*worker, rank, ranks, tmp_path, device, RANK=str(rank), **environment) for rank in range(ranks)]
    assert all("passed" in output for output in [output_of(each) for each in workers])


@pytest.mark.gpu
def test_the_graph_holds_nccls_all_reduce(tmp_path):
    assert "passed" in output_of(
        start("-m", "tests.support.nccl_worker", tmp_path / "meeting", NCCL_SOCKET_IFNAME="lo")
    )
