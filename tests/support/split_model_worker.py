"""One rank of tests/transformers/test_split_models.py: split_model_worker.py RANK RANKS FOLDER DEVICE."""

import contextlib
import datetime
import re
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from transformers.distributed import DistributedConfig

import pycublaslt as lt
import pycublaslt.torch as ltt
from pycublaslt.checkpoints import shards
from pycublaslt.checkpoints.loading import CheckpointIndex
from pycublaslt.torch import operators
from pycublaslt.transformers import PycublasltConfig, decoding, graph_decode, quantizer
from pycublaslt.transformers.decode_graph import DecodeGraph
from tests.support import published
from tests.support.processes import end_rank

SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 1, "vocab_size": 68, "head_dim": 32}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4}
ROUTED = {"num_local_experts": 4, "num_experts_per_tok": 2}
FAMILIES = {
    "Llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "Phi3": {"pad_token_id": 0},
    "Qwen3Moe": ROUTED | {"moe_intermediate_size": 192},
    "GptOss": ROUTED,
}
FORMATS = {
    "act-order": lambda n, k, seed: published.gptq(n, k, group=64, shuffled=True, seed=seed),
    "awq": lambda n, k, seed: published.awq(n, k, 64, seed),
    "block fp8": lambda n, k, seed: published.fp8(n, k, (64, 64), seed=seed),
    "nf4": lambda n, k, seed: published.bitsandbytes(n, k, double=True, seed=seed),
}
POLICIES = {"int4": lt.PerGroupInt4(128), "fp8": lt.PerChannelFp8(), "dense": lt.NoWeightQuant()}
CASES = [("Llama", "int4", "layers"), ("Phi3", "act-order", "auto"), ("GptOss", "int4", "experts")]
CASES += [("Qwen3Moe", "awq", "experts"), ("Qwen3Moe", "act-order", "inner"), ("Llama", "block fp8", "layers")]
MORE_CASES = [("Llama", form, "layers") for form in (*POLICIES, *FORMATS)]
MORE_CASES += [("Qwen3Moe", form, how) for form in ("int4", *FORMATS) for how in ("experts", "inner")]
MORE_CASES += [("Phi3", "int4", "auto"), ("Qwen3Moe", "int4", "layers")]
TOKENS = torch.arange(3, 23).reshape(2, 10)
# This splits each expert along its inner features, which is the default of transformers 5.17.
INNER_PLAN = {"gate_up_proj": "packed_colwise", "down_proj": "rowwise", "": "moe_tp_experts"}


def on_first_rank(work, *arguments):
    if not RANK:
        work(*arguments)
    dist.barrier()


def write(family, form, folder, **changes):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        getattr(transformers, f"{family}Config")(**SIZES | FAMILIES[family] | changes)
    )
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.1)
    model.save_pretrained(folder / "dense" if form in FORMATS else folder)
    if form in FORMATS:
        tensors = {name: each.numpy() for name, each in load_file(folder / "dense/model.safetensors").items()}
        for seed, name in enumerate([name for name in tensors if name.endswith("_proj.weight")]):
            parts, settings, _ = FORMATS[form](*tensors.pop(name).shape, seed)
            tensors |= published.named(name.removesuffix(".weight"), parts)
        published.write(folder, tensors, settings, **model.config.to_dict())


def load(folder, form, how=None, dtype=torch.float32, **options):
    config = PycublasltConfig(POLICIES.get(form), **options)
    if how == "experts":
        sizes = (
            {"ep_size": RANKS}
            if "ep_size" in DistributedConfig.__dataclass_fields__
            else {"enable_expert_parallel": True}
        )
        place = {"distributed_config": DistributedConfig(tp_size=RANKS, **sizes)}
    elif how == "auto":
        place = {"tp_plan": "auto"}
    elif how == "inner":
        plan = {f"model.layers.*.mlp.experts.{name}".rstrip("."): style for name, style in INNER_PLAN.items()}
        place = {"distributed_config": DistributedConfig(tp_size=RANKS, tp_plan=plan)}
    else:
        place = {"distributed_config": DistributedConfig(tp_size=RANKS)} if how else {"device_map": DEVICE}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, dtype=dtype, **place)


def results(model):
    """The logits without and with a graph of autograd, and the gradient of the embedded tokens."""
    x = torch.randn(2, 10, 128, generator=torch.Generator().manual_seed(0)).to(model.device, model.dtype)
    x.requires_grad_()
    with torch.no_grad():
        plain = model(TOKENS.to(model.device)).logits
    logits = model(inputs_embeds=x).logits
    return plain, logits, *torch.autograd.grad(logits.square().sum(), x)


def assert_same(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert ((one - other).abs() <= 1e-4 * other.abs().max()).all(), (one - other).abs().max() / other.abs().max()


def quantized_elements(model, pattern):
    weights = (each for name, each in model.named_parameters() if re.search(pattern, name))
    return sum(each.numel() for each in weights if isinstance(each, lt.QuantizedWeight))


@contextlib.contextmanager
def without_recording():
    with (
        mock.patch.object(decoding, "_lacks_nccl", return_value=False),
        mock.patch.object(DecodeGraph, "_record_and_run", DecodeGraph._call),
    ):
        yield


def logits_of_a_step(model):
    options = {"output_logits": True, "return_dict_in_generate": True, "sequence_bias": [[[5], 1e3]]}
    with without_recording():
        return model.generate(TOKENS.to(model.device), max_new_tokens=2, do_sample=False, **options).logits[1]


def check_fused(split, whole, can_join, options):
    """The shards run fused, also in the step that a graph would hold. gloo's collectives cannot be recorded."""
    tokens = TOKENS.to(split.device)
    with mock.patch.object(operators, "fused", wraps=operators.fused) as fused, torch.no_grad():
        split(tokens)
    is_joined = bool(can_join and split.model.layers[0].self_attn.q_proj.weight._packing.part)
    assert is_joined == can_join
    assert any(call.args[0].normed and (call.args[0].options or not is_joined) for call in fused.call_args_list)
    assert DEVICE == "cpu" or "without NCCL" in decoding.describe(split)
    with without_recording():
        found = split.generate(tokens, custom_generate=graph_decode, **options)
    assert torch.equal(found, whole.generate(tokens, **options))


def check(family, form, how):
    on_first_rank(write, family, form, folder := FOLDER / f"{family} {form} {how}")
    whole, split = load(folder, form), load(folder, form, how)
    assert_same(results(split), expected := results(whole))
    options = {"max_new_tokens": 6, "do_sample": False}
    assert torch.equal(*(each.generate(TOKENS.to(each.device), **options) for each in (split, whole)))
    check_fused(split, whole, family != "Phi3" and form in ("int4", "fp8", "awq", "block fp8"), options)
    pattern = "mlp" if family in ("Llama", "Phi3") else "attn" if how == "layers" else "experts"
    assert quantized_elements(split, pattern) * RANKS == quantized_elements(whole, pattern)
    assert form == "dense" or quantized_elements(whole, pattern)
    split.save_pretrained(saved := folder / "saved")
    dist.barrier()
    assert_same(results(load(saved, form if form == "dense" else None)), expected)
    if form != "dense":
        assert_same(results(load(saved, None, how)), expected)
    return split


def check_16_bits(family, form, how):
    """In FP16, where the fast kernels run, splitting adds no more than rounding."""
    folder = FOLDER / f"{family} {form} {how}"
    exact, whole, split = load(folder, form), *(load(folder, form, each, torch.float16) for each in (None, how))
    for expected, unsplit, found in zip(*map(results, (exact, whole, split))):
        assert (found - expected).abs().max() <= 3 * (unsplit - expected).abs().max()
    if DEVICE == "cuda":
        expected, unsplit, found = (logits_of_a_step(each) for each in (exact, whole, split))
        assert (found - expected).abs().max() <= 3 * (unsplit - expected).abs().max()
        assert all(call.is_recognised() for call in split.model.layers[0]._fused_plan.attention.values())


def check_state(model):
    """A rank's `state_dict` loads only on that rank, and nothing takes it for the whole model."""
    state, expected = {key: each.clone() for key, each in model.state_dict().items()}, results(model)
    model.load_state_dict(state)
    assert_same(results(ltt.fuse(model)), expected)
    theirs = {key.replace(f"shard_{RANK}", f"shard_{(RANK + 1) % RANKS}"): each for key, each in state.items()}
    with pytest.raises(RuntimeError):
        model.load_state_dict(theirs)
    with pytest.raises(lt.UnsupportedError, match="only this rank's part"):
        ltt.save_model(model, FOLDER / "refused")
    with pytest.raises(lt.UnsupportedError, match="cannot be dequantized"):
        model.dequantize()
    assert_same(results(model), expected)


def check_failures():
    on_first_rank(lambda: write("Llama", "int4", FOLDER / "odd", intermediate_size=200))
    with pytest.raises(lt.UnsupportedError, match=r"200 input features of model.layers.0.mlp.down_proj"):
        load(FOLDER / "odd", "int4", "layers")
    with pytest.raises(lt.UnsupportedError, match="split over ranks"):
        load(FOLDER / "odd", "int4", "layers", calibration="self")
    on_first_rank(write, "Llama", "awq", folder := FOLDER / "failing")
    codes = mock.Mock(side_effect=OSError("the disk has gone")) if RANK == 1 else CheckpointIndex.codes
    with mock.patch.object(CheckpointIndex, "codes", codes), pytest.raises(lt.Error, match="the disk has gone"):
        load(folder, "awq", "layers")


def check_refuses_conv1d():
    """Its weight is [K, N], so a style cuts the other axis than it means to. Square layers would hide that."""
    config = transformers.GPT2Config(vocab_size=68, n_embd=128, n_inner=128, n_layer=1, n_head=4)
    model = transformers.GPT2LMHeadModel(config)
    on_first_rank(model.save_pretrained, folder := FOLDER / "conv1d")
    plan = {"transformer.h.*.mlp.c_fc": "colwise", "transformer.h.*.mlp.c_proj": "rowwise"}
    for form in ("int4", "dense"):
        with pytest.raises(lt.UnsupportedError, match="c_fc is a Conv1D"):
            type(model).from_pretrained(
                folder,
                quantization_config=PycublasltConfig(POLICIES[form]),
                distributed_config=DistributedConfig(tp_size=RANKS, tp_plan=dict(plan)),
            )


def check_reads_only_its_experts():
    with mock.patch.object(CheckpointIndex, "codes", autospec=True, side_effect=CheckpointIndex.codes) as codes:
        load(FOLDER / "Qwen3Moe awq experts", "awq", "experts")
    read = {int(found[1]) for call in codes.call_args_list if (found := re.search(r"experts\.(\d)", call.args[1]))}
    assert read == set(range(RANK * 4 // RANKS, (RANK + 1) * 4 // RANKS))


def check_reads_only_its_slice():
    """No layer's codes are copied whole into the process. They are mapped, and the rank takes its part."""
    with mock.patch.object(shards, "_fill", wraps=shards._fill) as fill:
        load(folder := FOLDER / "Llama block fp8 layers", "block fp8", "layers")
    index = CheckpointIndex(folder)
    codes = {layer.tensors["weight"].start for name, layer in index.layers.items() if not index.is_dense(name)}
    assert len(codes) == 7 and fill.called and not codes & {call.args[1] for call in fill.call_args_list}


def gather(x, ranks, group_name):
    parts = [torch.empty_like(x, memory_format=torch.contiguous_format) for _ in range(ranks)]
    dist.all_gather(parts, x.contiguous())
    return torch.cat(parts)


if __name__ == "__main__":
    RANK, RANKS, FOLDER, DEVICE = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]), sys.argv[4]
    dist.init_process_group("gloo", f"file://{FOLDER}/meeting", datetime.timedelta(seconds=120), RANKS, RANK)
    torch.set_num_threads(1)
    if DEVICE == "cuda":  # with gloo, torch 2.11's own all-gather for DTensors crashes on a GPU
        (library := torch.library.Library("_c10d_functional", "IMPL")).impl("all_gather_into_tensor", gather, "CUDA")
    warnings.filterwarnings("error", "the model is loaded, but")
    quantizer._WARM_ROWS = 1
    for case in CASES if (RANKS, DEVICE) != (2, "cpu") else dict.fromkeys(CASES + MORE_CASES):
        print(case, flush=True)
        model = check(*case)
        if case[1] == "int4":
            check_state(model)
        if case[1] in ("awq", "act-order"):
            check_16_bits(*case)
    check_reads_only_its_experts()
    check_reads_only_its_slice()
    check_failures()
    check_refuses_conv1d()
    end_rank()
