import pytest

import pycublaslt as lt
from tests.support.processes import output_of, start

torch = pytest.importorskip("torch")


@pytest.mark.parametrize(
    ("backend", "device"),
    [
        ("gloo", "cpu"),
        pytest.param("gloo", "cuda", marks=pytest.mark.gpu),
        pytest.param("nccl", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_split_layers_give_the_whole_layers_results_and_gradients(backend, device, tmp_path):
    ranks = min(2, torch.cuda.device_count()) if backend == "nccl" else 2  # NCCL takes one rank for each GPU
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    workers = [
        start("-m", "tests.support.parallel_worker", backend, rank, ranks, tmp_path / "meeting", device, **loopback)
        for rank in range(ranks)
    ]
    assert all("passed" in output for output in [output_of(worker) for worker in workers])


def test_a_process_group_is_needed():
    from pycublaslt.torch import ColumnParallelLinear

    with pytest.raises(lt.ArgumentError, match="init_process_group"):
        ColumnParallelLinear(torch.nn.Linear(4, 4))
