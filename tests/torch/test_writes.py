"""A write to a quantized weight takes effect everywhere, or changes nothing. Modules follow torch's settings."""

import functools

import pytest

import pycublaslt as lt

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402
from torch import nn  # noqa: E402
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts  # noqa: E402

import pycublaslt.torch as ltt  # noqa: E402
from pycublaslt.torch import direct  # noqa: E402
from tests.support.tensors import assert_close, normal  # noqa: E402

INT4 = lt.PerGroupInt4(128)
WRITES = {
    "copy_": lambda old, new: old.copy_(new),
    "through data": lambda old, new: old.data.copy_(new),
    "_foreach_copy_": lambda old, new: torch._foreach_copy_([old.data], [new]),
}


def layer_of(size, device, seed=0):
    return ltt.Linear.from_weight(lt.quantize(normal(512, 512, device=device, seed=seed) * size, INT4))


def exact(layer, x):
    return x.double() @ layer.weight.dequantize().double().T


@pytest.mark.parametrize("write", WRITES)
def test_a_weight_with_much_larger_scales_is_seen(backend, write):
    layer, new, x = (
        layer_of(0.05, backend.device),
        layer_of(200, backend.device),
        normal(64, 512, device=backend.device),
    )
    for _ in range(3):
        layer(x)
    WRITES[write](layer.weight, new.weight)
    assert layer.is_quantized
    assert_close(layer(x), exact(new, x), 0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("write", WRITES)
def test_a_graph_sees_a_write_or_the_write_raises(write):
    layer, x = layer_of(0.05, "cuda"), normal(64, 512, device="cuda")
    layer(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(x)
    WRITES[write](layer.weight, (alike := layer_of(0.1, "cuda", seed=1)).weight)
    with pytest.raises(lt.UnsupportedError, match="a CUDA graph reads this weight"):
        WRITES[write](layer.weight, layer_of(200, "cuda").weight)
    graph.replay()
    for found in (y, layer(x)):
        assert_close(found, exact(alike, x), 0.02)


class Pair(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.first, self.second = layer_of(0.05, "cpu", seed), layer_of(0.05, "cpu", seed + 1)

    def forward(self, x):
        return self.first(x) * self.second(x)


@pytest.mark.parametrize("write", [*WRITES, "new memory"])
def test_a_write_to_a_concatenated_layer_leaves_its_siblings_alone(write):
    model, other, x = ltt.fuse(Pair(0)), ltt.fuse(Pair(2)), normal(3, 512)
    WRITES.get(write, lambda old, new: setattr(old, "data", new.data))(model.first.weight, other.first.weight)
    assert_close(model.first(x), exact(Pair(2).first, x), 0.02)
    assert_close(model.second(x), exact(Pair(0).second, x), 0.02)
    with torch.no_grad():
        assert_close(model.eval()(x), exact(Pair(2).first, x) * exact(Pair(0).second, x), 0.03)


def test_a_write_that_the_codes_cannot_hold_makes_the_same_parameter_dense(backend):
    layer, x = layer_of(0.05, backend.device), normal(3, 512, device=backend.device)
    weight, alias, stale, expected = layer.weight, layer.weight.data, layer.weight.data, exact(layer, x)
    alias *= 3
    assert layer.weight is weight and type(weight) is nn.Parameter and not layer.is_quantized
    alias *= 3
    assert_close(layer.to(x.dtype)(x), 9 * expected, 0.02)
    with pytest.raises(lt.UnsupportedError, match="out of date"):
        stale *= 3


def test_a_quantized_weight_stays_frozen_and_says_so():
    with pytest.warns(UserWarning, match="stays frozen"):
        layer = layer_of(0.05, "cpu").requires_grad_()
    assert layer.is_quantized and not layer.weight.requires_grad


def test_two_forward_passes_and_one_backward_under_ddp(backend, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    model = nn.Sequential(nn.Linear(512, 512), layer_of(0.05, "cpu"), layer_of(0.05, "cpu", 1)).to(backend.device)
    x = normal(4, 512, device=backend.device, dtype=torch.float32)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(model)
        (wrapped(x).sum() + wrapped(2 * x).sum()).backward()
    finally:
        dist.destroy_process_group()
    assert model[1].is_quantized and model[2].is_quantized
    weights = [layer.weight.dequantize().double() for layer in model[1:]]
    assert_close(model[0].bias.grad, 8 * (weights[1] @ weights[0]).sum(0), 1e-4)


def test_a_new_weight_before_the_backward_pass_is_refused_and_the_same_one_is_not(backend):
    layer, x = layer_of(0.05, backend.device), normal(4, 512, device=backend.device).requires_grad_()
    y = layer(x)
    layer.weight.copy_(layer.weight.clone())
    assert_close(
        torch.autograd.grad(y.sum(), x, retain_graph=True)[0][0], layer.weight.dequantize().double().sum(0), 0.02
    )
    layer.load_state_dict(layer_of(0.05, backend.device, seed=1).state_dict())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("setting", "precision", "rounds"), [("highest", None, False), ("high", None, True), ("high", "fp32", False)]
)
def test_a_float32_module_follows_torchs_tf32_setting(setting, precision, rounds):
    layer = ltt.Linear(512, 512, bias=False, device="cuda", precision=precision)
    x = normal(512, 512, device="cuda", dtype=torch.float32).requires_grad_()
    for _ in range(3):  # under torch's default
        layer(x).backward(x.detach())
    torch.set_float32_matmul_precision(setting)
    try:
        y = layer(x)
        (gradient,) = torch.autograd.grad(y, x, x.detach())
    finally:
        torch.set_float32_matmul_precision("highest")
    for found, weight in ((y, layer.weight.T), (gradient, layer.weight)):
        expected = x.double() @ weight.double()
        assert_close(found, expected, 4e-3)
        assert ((found - expected).norm() > 2e-5 * expected.norm()) == rounds


def test_selective_checkpointing_saves_the_operator_that_the_manual_names(monkeypatch):
    layer, x, forward, counts = ltt.Linear(8, 8), torch.ones(2, 8, requires_grad=True), direct.forward, []
    monkeypatch.setattr(direct, "forward", lambda *arguments: counts.append(1) or forward(*arguments))
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.pycublaslt.linear.default])
    checkpoint(lambda x: layer(x).sin(), x, use_reentrant=False, context_fn=contexts).sum().backward()
    assert len(counts) == 1 and x.grad.any()


def test_a_view_of_a_quantized_weight_is_no_output_of_a_kernel():
    layer = ltt.convert(torch.nn.Linear(64, 16), lt.PerGroupInt4(32))
    with pytest.raises(lt.ArgumentTypeError, match="no memory of its own"):
        lt.matmul(torch.ones(8, 4), torch.ones(4, 64), out=layer.weight[:8])
