"""Torch's ways to copy, move, average, wrap, trace, save and load a module. Each does what it does to `nn.Linear`.

A way is given `make(seed)`, which returns a model of one layer, and an input. It returns a result.
"""

import copy
import io
import pickle
import tempfile
import warnings
from functools import partial
from multiprocessing.reduction import ForkingPickler

import pytest

import pycublaslt as lt

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402
import torch.distributed.checkpoint as dcp  # noqa: E402
import torch.nn.functional as F  # noqa: E402
from torch import nn  # noqa: E402
from torch.distributed.checkpoint import state_dict as dcp_state  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.nn.utils import parametrize, prune  # noqa: E402
from torch.optim import swa_utils  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

import pycublaslt.torch as ltt  # noqa: E402
from tests.support.tensors import assert_close, normal  # noqa: E402

INT4 = lt.PerGroupInt4(32, symmetric=False)
WAYS = {}  # by name: the way, and the kinds of weight for which it raises


def way(function=None, *, refused=(), name=None):
    def register(function):
        WAYS[name or function.__name__] = function, refused
        return function

    return register(function) if function else register


def on_twin(name, duplicate, refused=()):
    """The twin's result, after the original has been given other weights."""

    def run(make, x):
        model = make(0)
        twin = duplicate(model)
        model.load_state_dict(make(1).state_dict())
        return twin(x)

    way(run, refused=refused, name=name)


def after(name, change, refused=()):
    """The model's result, after `change(model, another)`."""

    def run(make, x):
        (model := make(0))(x)
        with torch.no_grad():
            change(model, make(1))
        return model(x)

    way(run, refused=refused, name=name)


def through_file(value, save=torch.save, load=lambda file: torch.load(file, weights_only=False)):
    save(value, file := io.BytesIO())
    file.seek(0)
    return load(file)


def legacy_save(value, file):
    torch.save(value, file, _use_new_zipfile_serialization=False)


def tensors_of(model):
    return [*model.parameters(), *model.buffers()]


def like(model):
    return torch.ones(3, 64, device=model[0].bias.device)


QUANTIZED, BOTH = ("quantized",), ("dense", "quantized")

on_twin("copy", lambda model: copy.copy(model[0]))
on_twin("deepcopy", copy.deepcopy)
on_twin("deepcopy in inference mode", torch.inference_mode()(copy.deepcopy))
on_twin("pickle", lambda model: pickle.loads(pickle.dumps(model)))
on_twin("torch.save", through_file)
on_twin("torch.save in the legacy format", lambda model: through_file(model, legacy_save), QUANTIZED)
on_twin("compile", lambda model: torch.compile(model, fullgraph=True, backend="aot_eager"))
on_twin("fx", torch.fx.symbolic_trace)
on_twin("make_fx", lambda model: make_fx(model)(like(model)))
on_twin("make_fx before dispatch", lambda model: torch.no_grad()(make_fx(model, pre_dispatch=True))(like(model)))
on_twin("jit.trace", lambda model: torch.jit.trace(model, like(model)))
on_twin("jit.script", torch.jit.script, BOTH)
on_twin("export", lambda model: torch.export.export(model, (like(model),)).module())
on_twin("strict export", lambda model: torch.export.export(model, (like(model),), strict=True).module())
on_twin(
    "a saved export",
    lambda model: through_file(
        torch.export.export(model, (like(model),)), torch.export.save, torch.export.load
    ).module(),
)
on_twin("vmap", torch.vmap)
on_twin("DataParallel", lambda model: nn.DataParallel(model) if like(model).is_cuda else model)
on_twin("DistributedDataParallel", nn.parallel.DistributedDataParallel)
on_twin("AveragedModel", swa_utils.AveragedModel)
on_twin("checkpointing", lambda model: lambda x: checkpoint(model, x, use_reentrant=False))
on_twin("the weight in F.linear", lambda model: partial(F.linear, weight=model[0].weight))
on_twin("the weight in a product", lambda model: lambda x: (model[0].weight @ x.T).T + x @ model[0].weight.T)
on_twin("the weight in einsum", lambda model: lambda x: torch.einsum("mk,nk->mn", x, model[0].weight))
on_twin("a clone of the weight", lambda model: partial(F.linear, weight=model[0].weight.clone()))

after("load_state_dict", lambda model, other: model.load_state_dict(other.state_dict()))
after("load_state_dict by assignment", lambda model, other: model.load_state_dict(other.state_dict(), assign=True))
after("a saved state", lambda model, other: model.load_state_dict(through_file(other.state_dict(), load=torch.load)))
after("a copied state", lambda model, other: model.load_state_dict(copy.deepcopy(other.state_dict())))
after("set_model_state_dict", lambda a, b: dcp_state.set_model_state_dict(a, dcp_state.get_model_state_dict(b)))
after("copies into the state", lambda a, b: [p.copy_(q) for p, q in zip(*(m.state_dict().values() for m in (a, b)))])
after("copies into its tensors", lambda a, b: [p.copy_(q) for p, q in zip(tensors_of(a), tensors_of(b))])
after("copies into their data", lambda a, b: [p.data.copy_(q) for p, q in zip(tensors_of(a), tensors_of(b))])
after("new data", lambda a, b: [setattr(p, "data", q.data) for p, q in zip(tensors_of(a), tensors_of(b))])
after("_foreach_copy_", lambda a, b: torch._foreach_copy_(tensors_of(a), tensors_of(b)))
after("swap_tensors", lambda a, b: [torch.utils.swap_tensors(p, q) for p, q in zip(tensors_of(a), tensors_of(b))])
after("a new weight", lambda model, other: setattr(model[0], "weight", other[0].weight))
after("a new dense weight", lambda model, other: setattr(model[0], "weight", nn.Parameter(other[0].weight * 2)))
after("weight.data =", lambda model, other: setattr(model[0].weight, "data", other[0].weight.data))
after("weight.copy_", lambda model, other: model[0].weight.copy_(other[0].weight))
after("weight.data.mul_", lambda model, _: model[0].weight.data.mul_(3))
after("a power of two", lambda model, _: model[0].weight.div_(8).T.mul_(2))
after("weight[0] =", lambda model, _: model[0].weight.__setitem__(0, 1))
after("fill_diagonal_", lambda model, _: model[0].weight.fill_diagonal_(2))
after("a write to a row", lambda model, _: model[0].weight[0].zero_())
after("a write to a view", lambda model, _: model[0].weight.view(-1).add_(1))
after("out=weight", lambda model, other: torch.add(other[0].weight, 1, out=model[0].weight))
after("nn.init", lambda model, _: nn.init.constant_(model[0].weight, 0.5))
after("nn.init.zeros_", lambda model, _: nn.init.zeros_(model[0].weight))
after("halving the state", lambda model, _: [t.copy_(t / 2) for t in model.state_dict().values()], QUANTIZED)
after("halving its tensors", lambda model, _: [t.copy_(t / 2) for t in tensors_of(model)])
after("pruning", lambda model, _: prune.l1_unstructured(model[0], "weight", 0.5))
after("to the CPU and back", lambda model, other: model.cpu().to(like(other).device))
after("to float64 and back", lambda model, _: model.double().float())
after("type", lambda model, _: model.type(torch.float32))
after("share_memory", lambda model, _: model.share_memory())
after("requires_grad_", lambda model, _: model.requires_grad_(False).requires_grad_().zero_grad())


@way(refused=QUANTIZED)
def to_meta_and_back(make, x):
    model = make(0).to("meta").to_empty(device=x.device)
    model.load_state_dict(make(1).state_dict())
    return model(x)


@way
def distributed_checkpoint(make, x):
    with tempfile.TemporaryDirectory() as folder:
        dcp.save(make(1).state_dict(), checkpoint_id=folder, no_dist=True)
        dcp.load((model := make(0)).state_dict(), checkpoint_id=folder, no_dist=True)
    return model(x)


@way
def safetensors_file(make, x):
    from safetensors.torch import load_model, save_model

    with tempfile.NamedTemporaryFile() as file:
        save_model(make(1), file.name)
        load_model(model := make(0), file.name)
    return model(x)


@way
def sent_to_a_process(make, x):
    twin = pickle.loads(ForkingPickler.dumps(model := make(0).cpu()))
    model.load_state_dict(make(1).state_dict())  # the two share their memory
    return twin(x.cpu())


@way
def tied_layers_stay_tied(make, x):
    model = make(0)
    model.append(copy.copy(model[0]))
    twin = through_file(copy.deepcopy(model).cpu().to(x.device))
    twin[0].load_state_dict(make(1)[0].state_dict())
    return twin[1](x)


@way
def functional_call(make, x):
    other = make(1)
    return torch.func.functional_call(make(0), dict(other.named_parameters()) | dict(other.named_buffers()), x)


@way(refused=QUANTIZED)
def functional_call_with_a_state(make, x):
    return torch.func.functional_call(make(0), make(1).state_dict(), x)


@way
def an_ensemble(make, x):
    stacked, first = torch.func.stack_module_state([make(1), make(2)]), make(0)
    with torch.no_grad():
        return torch.vmap(lambda *state: torch.func.functional_call(first, state, x))(*stacked)


def averaged(make, x, seeds, **options):
    average = swa_utils.AveragedModel(make(0), multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5), **options)
    for seed in seeds:
        average.update_parameters(make(seed))
    return average(x)


way(lambda make, x: averaged(make, x, [1]), name="the average of one")
way(lambda make, x: averaged(make, x, [1, 2]), name="the average of two's parameters")
way(lambda make, x: averaged(make, x, [1, 2], use_buffers=True), name="the average of two")
way(lambda make, x: averaged(make, x, [1, 1], use_buffers=True), name="the average of two alike")


@way(refused=QUANTIZED)
def averaged_states(make, x):
    model, first, second = make(0), make(1).state_dict(), make(2).state_dict()
    model.load_state_dict({name: (first[name] + second[name]) / 2 for name in first})
    return model(x)


@way
def averaged_over_training(make, x):
    """The weight is frozen, as a quantized one is."""
    (model := make(0))[0].weight.requires_grad = False
    average, optimizer = swa_utils.AveragedModel(model), torch.optim.SGD([model[0].bias], 0.01)
    for _ in range(3):
        model(x).square().sum().backward()
        optimizer.step()
        average.update_parameters(model)
    return average(x)


@way(refused=BOTH)
def torch_func_grad(make, x):
    model = make(0)
    return torch.func.grad(lambda x: model(x).square().sum())(x)


@way
def lora(make, x):
    peft = pytest.importorskip("peft")
    model = make(0)
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"], init_lora_weights=False))
    return torch.autograd.grad(model(x).square().sum(), model.base_model.model[0].lora_A.default.weight)[0]


@way
def merged_lora(make, x):
    peft = pytest.importorskip("peft")
    model = make(0)
    torch.manual_seed(0)
    return peft.get_peft_model(
        model, peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
    ).merge_and_unload()(x)


@way
def offloaded(make, x):
    return pytest.importorskip("accelerate").cpu_offload_with_hook(make(0), x.device)[0](x)


@pytest.fixture(scope="module", autouse=True)
def process_group():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("kind", BOTH)
@pytest.mark.parametrize("name", WAYS)
def test_a_way_does_what_it_does_to_torchs_layer_or_raises(backend, name, kind):
    def ours(seed):
        return ltt.convert(stock(seed, rounded=False), INT4 if kind == "quantized" else None)

    def stock(seed, rounded=True):
        layer, weight = nn.Linear(64, 48), normal(48, 64, dtype=torch.float32, seed=seed) / 8
        layer.weight.data = lt.quantize(weight, INT4).dequantize() if rounded and kind == "quantized" else weight
        layer.bias.data = normal(48, dtype=torch.float32, seed=seed)
        return nn.Sequential(layer).to(backend.device)

    (run, refused), x = WAYS[name], normal(3, 64, device=backend.device, dtype=torch.float32)
    torch.compiler.reset()
    with warnings.catch_warnings(action="ignore"):
        expected = run(stock, x)
        if kind in refused:
            with pytest.raises(lt.Error):
                run(ours, x)
        else:
            assert_close(run(ours, x), expected, 1e-5)


@pytest.mark.parametrize(
    "wrap",
    [nn.utils.parametrizations.weight_norm, lambda m: parametrize.register_parametrization(m, "weight", nn.Tanh())],
)
@pytest.mark.parametrize("policy", [None, INT4], ids=["dense", "int4"])
def test_a_parametrization_applies(wrap, policy):
    layer, x = nn.Linear(64, 48), normal(3, 64).float()
    ours = ltt.convert(copy.deepcopy(layer), policy)
    layer.weight.data = ours.weight.detach().clone()
    assert_close(wrap(ours)(x), wrap(layer)(x), 1e-5)


@pytest.mark.parametrize("ignore", [False, True], ids=["sharded", "ignored"])
def test_fsdp2_keeps_the_results(ignore):
    pytest.importorskip("transformers")
    from torch.distributed.fsdp import fully_shard

    from tests.support import released_models

    model = ltt.convert(released_models.moe(), INT4)
    ignored = {each for each in model.parameters() if ignore and isinstance(each, lt.QuantizedWeight)}
    with torch.no_grad():
        expected = model(tokens := torch.arange(8)[None]).logits
        fully_shard(model, mesh=dist.init_device_mesh("cpu", (1,)), ignored_params=ignored)
        assert_close(model(tokens).logits, expected, 1e-5)
    assert model.model.layers[0].mlp.experts.is_quantized
