"""A module's quantized weight: what it answers, where it lives, and what graphs and older files make of it."""

import copy
import gc
import io
import pickle

import pytest

import pycublaslt as lt
from tests.support.processes import ROOT

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402
from torch import nn  # noqa: E402

import pycublaslt.torch as ltt  # noqa: E402
from tests.support.tensors import assert_close, normal, on_host  # noqa: E402
from tests.torch.test_module import INT4, check_output, make  # noqa: E402

VERSION_1 = ROOT / "tests/data/torch-v1"


def test_it_answers_what_models_ask_and_stays_a_quantized_weight(backend):
    dense = normal(48, 96, device=backend.device, dtype=torch.float16)
    module = ltt.convert(ltt.Linear.from_weight(dense.clone()), INT4)
    weight, plain = module.weight, lt.quantize(dense, INT4)
    assert isinstance(module, nn.Linear) and isinstance(weight, lt.QuantizedWeight) and weight is module.weight
    assert (weight.dtype, weight.shape, weight.requires_grad) == (torch.float16, (48, 96), False)
    assert weight.device == dense.device and str(weight.device) == plain.device and weight.device.type == backend.device
    assert torch.ones(1).to(weight.device, weight.dtype).device == dense.device
    assert (weight.policy, weight.nbytes, weight.T.shape) == (INT4, plain.nbytes, (96, 48))
    for operation in (lambda w: w, lambda w: w.T, lambda w: w.narrow(0, 8, 16), lambda w: w.to("cpu"), copy.deepcopy):
        assert torch.equal(operation(weight).dequantize(), operation(plain).dequantize())

    x, exact = normal(3, 96, device=backend.device, dtype=torch.float16), plain.dequantize().double()
    for y in (F.linear(x, weight), x @ weight.T, (weight @ x.T).T, lt.matmul(x, weight.T), lt.Linear(weight)(x)):
        assert_close(y, x.double() @ exact.T, 2e-3)
    assert_close(x[:, :48] @ weight, x[:, :48].double() @ exact, 2e-3)
    assert module.bfloat16().weight.dtype is torch.bfloat16


def test_a_product_with_it_passes_the_gradient_on(backend):
    weight, t = make(backend.device, INT4, torch.float32).weight, normal(2, 96, 5, device=backend.device).float()
    (found,) = torch.autograd.grad((weight @ t.requires_grad_()).sum(), t)
    assert_close(found, weight.dequantize().double().sum(0)[:, None].expand(2, 96, 5), 1e-5)


def test_a_bound_layer_follows_a_load_or_raises(backend):
    module, x = make(backend.device, INT4), normal(3, 96, device=backend.device)
    step = lt.Linear(module.weight, module.bias.detach()).bind(x)
    module.load_state_dict((other := make(backend.device, INT4, seed=1)).state_dict())
    check_output(other, x, step())
    module.load_state_dict(with_a_tiny_group(other, 1e-30).state_dict())
    with pytest.raises(lt.ArgumentError, match="weight has changed"):
        step()


def with_a_tiny_group(module, factor):
    values = module.weight.dequantize()
    values[5, :32] *= factor
    return ltt.Linear.from_weight(lt.quantize(values.to(module.bias.dtype), INT4), module.bias)


def captured(module, x):
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad(), torch.cuda.graph(graph):
        return graph, module(x)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [4, 300])
@pytest.mark.parametrize(("dtype", "factor"), [(torch.bfloat16, 1e-3), (torch.float16, 1e-3), (torch.bfloat16, 1e-30)])
def test_a_graph_sees_a_weight_with_other_ranges_or_the_load_raises(dtype, factor, rows):
    module, x = make("cuda", INT4, dtype), normal(rows, 96, device="cuda", dtype=dtype)
    graph, y = captured(module, x)
    other = with_a_tiny_group(make("cuda", INT4, dtype, seed=1), factor)
    try:
        module.load_state_dict(other.state_dict())
        current = other
    except lt.Error as error:
        assert "CUDA graph reads" in str(error) and (dtype, factor) != (torch.bfloat16, 1e-3)
        current = make("cuda", INT4, dtype)
    graph.replay()
    assert_close(y, F.linear(x.double(), current.weight.dequantize().double(), current.bias.double()), 0.02)
    del graph
    module.load_state_dict(other.state_dict())
    assert torch.equal(module(x), other(x))


@pytest.mark.gpu
@pytest.mark.parametrize("policy", [lt.NoWeightQuant(), lt.PerChannelInt8()], ids=["dense", "int8"])
def test_a_weight_that_a_graph_reads_is_not_replaced(policy):
    module, x = make("cuda", policy), normal(4, 96, device="cuda")
    graph, y = captured(module, x)
    with pytest.raises(lt.Error, match="CUDA graph reads"):
        module.load_state_dict(make("cuda", INT4, seed=1).state_dict())
    graph.replay()
    check_output(make("cuda", policy), x, y)


@pytest.mark.gpu
def test_torchs_allocator_holds_the_one_copy():
    gc.collect()
    before = torch.cuda.memory_allocated()
    module = ltt.convert(nn.Linear(1024, 1024, False, "cuda", torch.bfloat16), INT4)
    state, size = module.state_dict(), module.weight.nbytes
    assert size <= torch.cuda.memory_allocated() - before <= size + 1024
    assert not any(tensor.is_cuda for tensor in state.values())
    module.cpu()
    assert torch.cuda.memory_allocated() == before


def test_files_of_format_1_give_their_results(backend):
    """Dense and quantized layers, two that were square Conv1Ds, and two that are tied."""
    model = torch.load(VERSION_1 / "modules.pt", backend.device, weights_only=False)
    expected, blank = torch.load(VERSION_1 / "expected.pt", backend.device), copy.deepcopy(model)
    assert all(isinstance(layer, nn.Linear) for layer in model) and model[1].weight.dtype is torch.float32
    for layer in blank:
        layer.weight = nn.Parameter(torch.eye(32, device=backend.device))
    blank.load_state_dict(state := torch.load(VERSION_1 / "state_dict.pt"))
    for each in (model, blank):
        assert_close(torch.stack([layer(expected["x"]) for layer in each]), expected["results"], 1e-5)
        written = each.state_dict()
        guards = {name.replace("codes", "weight") for name in state if name.endswith("codes")}
        assert [name for name in written if name not in guards] == list(state)
        assert all(
            on_host(written[name].double()).tobytes() == on_host(state[name].double()).tobytes() for name in state
        )


@pytest.mark.parametrize("way", ["pickle", "saved export"])
def test_a_fused_mixture_keeps_its_concatenated_weights_when_it_is_stored(way):
    pytest.importorskip("transformers")
    from tests.support import released_models

    model, tokens, file = ltt.fuse(ltt.convert(released_models.moe(), INT4)), torch.arange(8)[None], io.BytesIO()
    options = {"use_cache": False, "return_dict": False}
    if way == "pickle":
        twin = pickle.loads(pickle.dumps(model))
        attention = twin.model.layers[0].self_attn
        assert attention.q_proj.weight._packed is attention.k_proj.weight._packed
    else:
        torch.export.save(torch.export.export(model, (tokens,), options), file)
        twin = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert_close(twin(tokens, **options)[0], model(tokens, **options)[0], 1e-5)
