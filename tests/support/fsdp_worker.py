"""One rank of tests/torch/test_fully_sharded.py: fsdp_worker.py BACKEND RANK RANKS FOLDER DEVICE save|resume."""

import copy
import datetime
import gc
import sys
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

import pycublaslt as lt
import pycublaslt.torch as ltt
from tests.support.parallel_worker import KINDS, whole_layer
from tests.support.processes import end_rank
from tests.support.split_model_worker import FAMILIES, SIZES
from tests.support.tensors import assert_close, normal, values_of

BATCHES = torch.randint(68, (4, 12, 8), generator=torch.Generator().manual_seed(0))


def sharded(module, **options):
    return fully_shard(module, mesh=dist.init_device_mesh(DEVICE, (RANKS,)), **options)


def live_bytes():
    gc.collect()
    tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
    return sum({each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}.values())


def check_layer(kind, n):
    """Each call gathers into new memory. 70 rows leave some ranks a part of a strip, and 1 row leaves them none."""
    whole = whole_layer(kind, n, 96, None)
    layer, values = sharded(copy.deepcopy(whole), reshard_after_forward=True), values_of(whole).double()
    for seed in range(3):
        x = normal(5, 96, seed=seed, device=DEVICE).float().requires_grad_()
        (y := layer(x)).sum().backward()
        assert_close(y, x.double().cpu() @ values.T + whole.bias.double(), 2e-5)
        assert_close(x.grad, values.sum(0).expand(5, -1), 2e-5)
    step = -(-n // RANKS)
    assert torch.equal(layer.weight.to_local().clone().cpu(), values[RANK * step :][:step].float())
    if RANK * step < n:
        with pytest.raises(lt.UnsupportedError, match="cannot take other values"):
            layer.weight.detach().to_local().add_(1)


def check_options():
    whole, x = whole_layer("int4", 256, 96, None), normal(5, 96, device=DEVICE)
    expected = x.double().cpu() @ values_of(whole).double().T + whole.bias.double()
    narrow = sharded(copy.deepcopy(whole), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    offloaded = sharded(copy.deepcopy(whole), offload_policy=CPUOffloadPolicy(pin_memory=DEVICE == "cuda"))
    with torch.no_grad():
        for _ in range(2):
            assert_close(narrow(x.float()), expected, 0.02)
            assert_close(offloaded(x.float()), expected, 2e-5)
    if RANKS > 1:
        different = ltt.Linear.from_weight(lt.quantize(normal(256, 96, seed=RANK), lt.PerGroupInt4(32)))
        with pytest.raises(lt.ArgumentError, match="different quantized weights"):
            sharded(different)(x)


def check_memory():
    before, layer = live_bytes(), ltt.Linear.from_weight(lt.quantize(normal(4096, 512), lt.PerGroupInt4(128)))
    size = layer.weight.nbytes
    with torch.no_grad():
        sharded(layer, reshard_after_forward=True)(normal(1, 512, device=DEVICE))
    assert size / RANKS <= live_bytes() - before <= 1.1 * size / RANKS


def adapted(family):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**SIZES | FAMILIES[family] | {"num_hidden_layers": 2})
    model = transformers.AutoModelForCausalLM.from_config(config)
    ltt.fuse(ltt.convert(model, lt.PerGroupNf4(64))).to(DEVICE)
    lora = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj", "o_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, lora).train()


def optimizer_of(model):
    return torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.5, momentum=0.9)


def step(model, optimizer, tokens):
    (loss := model(tokens.to(DEVICE), labels=tokens.to(DEVICE)).loss).backward()
    optimizer.step(), optimizer.zero_grad()
    return loss.detach()


def check_training(family, resumes):
    """Three steps match one process's. A later run, on another number of ranks, resumes with the fourth."""
    whole, model = adapted(family), adapted(family)
    for block in (*model.base_model.model.model.layers, model):
        sharded(block)
    optimizers, gathered = (optimizer_of(whole), optimizer_of(model)), []
    layer = model.base_model.model.model.layers[0]
    layer.mlp.register_forward_hook(lambda *_: gathered.extend(map(type, layer.parameters())))
    expected = [step(whole, optimizers[0], tokens) for tokens in BATCHES[: 3 + resumes]]
    if resumes:
        dcp.load(state := dict(zip("mo", get_state_dict(model, optimizers[1]))), checkpoint_id=FOLDER / family)
        set_state_dict(model, optimizers[1], model_state_dict=state["m"], optim_state_dict=state["o"])
    for index in [3] if resumes else range(3):
        dist.all_reduce(loss := step(model, optimizers[1], BATCHES[index].chunk(RANKS)[RANK]))
        assert_close(loss / RANKS, expected[index].double(), 2e-5)
    quantized = [
        each for each in whole.base_model.model.model.layers[0].parameters() if isinstance(each, lt.QuantizedWeight)
    ]
    assert gathered.count(type(quantized[0])) == len(quantized) * (1 if resumes else 3)
    for own, reference in zip(model.parameters(), whole.parameters(), strict=True):
        if reference.requires_grad:
            rows = -(-len(reference) // RANKS)
            assert torch.allclose(own.to_local(), reference[RANK * rows :][:rows], atol=2e-5)
    if not resumes:
        dcp.save(dict(zip("mo", get_state_dict(model, optimizers[1]))), checkpoint_id=FOLDER / family)


if __name__ == "__main__":
    BACKEND, RANK, RANKS, FOLDER, DEVICE = (
        sys.argv[1],
        int(sys.argv[2]),
        int(sys.argv[3]),
        Path(sys.argv[4]),
        sys.argv[5],
    )
    dist.init_process_group(BACKEND, f"file://{FOLDER}/{sys.argv[6]}", datetime.timedelta(seconds=120), RANKS, RANK)
    torch.set_num_threads(1)
    for kind in sorted(KINDS.keys() - {"dense"}):
        for n in (256, 70, 1):
            check_layer(kind, n)
    check_options()
    check_memory()
    for family in ("Llama", "GptOss"):
        check_training(family, sys.argv[6] == "resume")
    end_rank()
