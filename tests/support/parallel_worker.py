"""One rank of tests/torch/test_parallel.py: parallel_worker.py BACKEND RANK RANKS FILE DEVICE."""

import copy
import datetime
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Replicate, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import pycublaslt as lt
import pycublaslt.torch as ltt
from tests.support.processes import end_rank
from tests.support.tensors import ACTIVATE, assert_close, normal, values_of
from tests.support.weights import random_codes

KINDS = {
    "dense": (None, False),
    "int4": (lt.PerGroupInt4(128, symmetric=False), False),
    "act-order": (lt.PerGroupInt4(32), True),
    "fp8": (lt.PerChannelFp8(), False),
}


def whole_layer(kind, n, k, activation):
    policy, reordered = KINDS[kind]
    weight = normal(n, k, dtype=torch.float32) / 8
    weight = (
        lt.QuantizedWeight.from_codes(policy, **random_codes(policy, n, k, reordered=reordered)) if policy else weight
    )
    return ltt.Linear.from_weight(weight, normal(n, dtype=torch.float32), activation=activation)


def check(call, layers, device, dtype=torch.float32, limit=2e-5):
    """Returns the layers' weights and biases in float64, with their gradients."""
    x = normal(2, 3, layers[0].in_features, device=device, dtype=dtype).requires_grad_()
    wide = [[each.detach().double().requires_grad_() for each in (values_of(layer), layer.bias)] for layer in layers]
    expected = wide_x = x.detach().double().cpu().requires_grad_()
    for layer, parameters in zip(layers, wide):
        expected = ACTIVATE[layer.activation](torch.nn.functional.linear(expected, *parameters))
    y, dy = call(x), normal(*expected.shape)
    y.backward(dy.to(y))
    expected.backward(dy.double())
    assert y.dtype == dtype
    assert_close(y, expected, limit)
    assert_close(x.grad, wide_x.grad, limit)
    return wide


def check_pair(kind, hidden, device):
    up, down = whole_layer(kind, hidden, 96, "silu"), whole_layer(kind, 40, hidden, "gelu")
    column, row = ltt.ColumnParallelLinear(up, device=device), ltt.RowParallelLinear(down, device=device)
    (up_weight, up_bias), (down_weight, down_bias) = check(lambda x: row(column(x)), [up, down], device)
    own = slice(column.start, column.start + column.length)
    assert torch.equal(values_of(column.local).cpu(), values_of(up)[own])
    assert torch.equal(
        values_of(row.local).cpu(), values_of(down)[:, own if row.columns is None else row.columns.cpu()]
    )
    assert row.local.is_quantized == column.local.is_quantized == (kind != "dense")
    assert_close(column.local.bias.grad, up_bias.grad[own], 2e-5)
    assert_close(row.bias.grad, down_bias.grad, 2e-5)
    if kind == "dense":
        assert_close(column.local.weight.grad, up_weight.grad[own], 2e-5)
        assert_close(row.local.weight.grad, down_weight.grad[:, own], 2e-5)
    check(ltt.ColumnParallelLinear(up, gather_output=True, device=device), [up], device)
    alone = ltt.RowParallelLinear(down, input_is_parallel=False, device=device)
    check(alone, [down], device)
    check(alone.bfloat16(), [down.bfloat16()], device, torch.bfloat16, 0.03)
    with torch.no_grad():
        eager = row(column(x := normal(5, 96, device=device).float()))
    assert torch.equal(eager, row(column(x.requires_grad_())))
    if kind == "act-order" and hidden == 301:
        torch.compiler.reset()
        compiled = torch.compile(lambda x: row(column(x)), fullgraph=True, backend="aot_eager")
        check(compiled, [up, whole_layer(kind, 40, hidden, "gelu")], device)


def parallelized(layers, device, *styles):
    mesh = init_device_mesh(torch.device(device).type, (dist.get_world_size(),))
    plan = {str(index): style for index, style in enumerate(styles or (ColwiseParallel(), RowwiseParallel()))}
    return parallelize_module(torch.nn.Sequential(*copy.deepcopy(layers)).to(device), mesh, plan)


def check_dtensors(kind, device):
    """torch's own styles. The hidden size of 320 cuts through a group of 128."""
    layers = up, down = whole_layer(kind, 320, 96, "silu"), whole_layer(kind, 40, 320, "gelu")
    check(parallelized([up], device, ColwiseParallel(output_layouts=Replicate())), [up], device)
    if kind == "act-order":
        with pytest.raises(lt.UnsupportedError, match="use RowParallelLinear"):
            parallelized(layers, device)
        return
    wide = check(model := parallelized(layers, device), layers, device)
    for layer, whole, (weight, bias) in zip(model, layers, wide):
        assert isinstance(layer.weight._local_tensor, lt.QuantizedWeight) == (kind != "dense")
        assert torch.equal(layer.weight.full_tensor().cpu(), values_of(whole).float())
        assert_close(layer.bias.grad.full_tensor(), bias.grad, 2e-5)
        if kind == "dense":
            assert_close(layer.weight.grad.full_tensor(), weight.grad, 2e-5)
    with torch.no_grad():
        eager = model(x := normal(5, 96, device=device).float())
    assert torch.equal(eager, model(x.requires_grad_()))
    check(parallelized([down], device, RowwiseParallel(input_layouts=Replicate())), [down], device)
    if kind == "int4":
        torch.compiler.reset()
        layers = up, whole_layer(kind, 40, 320, None)
        check(torch.compile(parallelized(layers, device), fullgraph=True, backend="aot_eager"), layers, device)


def check_distributed_checkpoint():
    """It stores the shards' values, which load again as codes, and into a whole dense layer."""
    layers = [whole_layer("int4", 320, 96, None), whole_layer("int4", 40, 320, None)]
    dcp.save((model := parallelized(layers, "cpu")).state_dict(), checkpoint_id=(folder := f"{sys.argv[4]}-dcp"))
    dcp.load(model.state_dict(), checkpoint_id=folder)
    assert all(isinstance(layer.weight._local_tensor, lt.QuantizedWeight) for layer in model)
    check(model, layers, "cpu")
    dense = torch.nn.Sequential(torch.nn.Linear(96, 320), torch.nn.Linear(320, 40))
    dcp.load(dense.state_dict(), checkpoint_id=folder)
    check(dense, layers, "cpu")
    model[1].weight.detach().mul_(3), layers[1].weight.mul_(3)
    check(model, layers, "cpu")


def check_broadcast():
    """DistributedDataParallel and parallelize_module give every rank the first one's weights."""
    layers = [torch.nn.Linear(64, 8) for _ in range(2)]
    for seed, layer in enumerate(layers):
        layer.weight.data, layer.bias.data = normal(8, 64, seed=seed).float(), normal(8, seed=seed).float()
        ltt.convert(layer, lt.PerGroupInt4(32))
    expected = layers[0](x := normal(3, 64).float())
    split = parallelized([layers[dist.get_rank()]], "cpu", ColwiseParallel(output_layouts=Replicate()))
    assert_close(split(x), expected.double(), 2e-5)
    assert torch.equal(torch.nn.parallel.DistributedDataParallel(layers[dist.get_rank()])(x), expected)


def check_two_ranks():
    layer = torch.nn.Linear(2, 1, bias=False, dtype=torch.bfloat16)
    layer.weight.data[:] = torch.tensor([[129 / 128, -1]])
    x = torch.tensor([[129.0, 130.0]], dtype=torch.bfloat16)  # the first product is 130 + 1/128
    wide, narrow = (ltt.RowParallelLinear(layer, input_is_parallel=False, wide_sums=wide)(x) for wide in (True, False))
    assert (wide.item(), narrow.item()) == (1 / 128, 0)
    grouped = whole_layer("int4", 8, 48, None)
    check(ltt.RowParallelLinear(grouped, sizes=[16, 32], input_is_parallel=False), [grouped], "cpu")
    for refused in (
        lambda: ltt.RowParallelLinear(grouped),
        lambda: ltt.ColumnParallelLinear(layer),
        lambda: ltt.ColumnParallelLinear(grouped, sizes=[4, 5]),
        lambda: ltt.RowParallelLinear(layer)(x),
        lambda: ltt.RowParallelLinear(torch.nn.ReLU()),
        lambda: ltt.save_model(ltt.ColumnParallelLinear(grouped), f"{sys.argv[4]}-saved"),  # one rank's part
    ):
        with pytest.raises(lt.Error):
            refused()


if __name__ == "__main__":
    backend, rank, ranks, file = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
    dist.init_process_group(backend, f"file://{file}", datetime.timedelta(seconds=120), ranks, rank)
    device = f"cuda:{rank % torch.cuda.device_count()}" if sys.argv[5] == "cuda" else "cpu"
    for kind in KINDS:
        for hidden in (320, 301):
            check_pair(kind, hidden, device)
        if backend == "nccl" or device == "cpu":  # gloo lacks DTensor's collectives on a GPU
            check_dtensors(kind, device)
    if (ranks, device) == (2, "cpu"):
        check_two_ranks()
        check_broadcast()
        check_distributed_checkpoint()
    end_rank()
