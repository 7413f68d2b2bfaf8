"""Whole models in each published format give the logits of a dense model with the same values."""

import json
import re
import shutil

import numpy as np
import pytest

import pycublaslt as lt
from pycublaslt.cli import main
from tests.support import published
from tests.support.processes import ROOT
from tests.support.published import SAMPLES

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
pytest.importorskip("accelerate")

from safetensors.torch import load_file  # noqa: E402

import pycublaslt.torch as ltt  # noqa: E402
from tests.transformers.test_mixtures import LIMITS, Auto, assert_near, by_plugin, mixtures_in, short_warm_up, small  # noqa: E402, F401

MODELS = [name for name in published.SAMPLE_NAMES if name.startswith(("auto", "bnb", "modelopt", "quark", "ct_mxfp8"))]
MIXTURE = ROOT / "tests/data/mixtures/mixtral_bf16"
TOKENS = torch.arange(24).reshape(2, 12)
pytestmark = pytest.mark.filterwarnings("ignore:fuse ", "ignore:the model is not fused")


def logits(model, tokens=TOKENS):
    with torch.no_grad():
        return model(tokens.to(model.device)).logits.cpu().double()


def without_config(source, folder):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("expected*"))
    published.edit(folder / "config.json", lambda config: config.pop("quantization_config"))
    return folder


def dense_logits(name):
    config = transformers.AutoConfig.from_pretrained(SAMPLES / name)
    del config.quantization_config
    model = Auto.from_config(config).double()
    stored = load_file(SAMPLES / name / "model.safetensors") | load_file(SAMPLES / name / "expected.safetensors")
    model.load_state_dict({key: stored[key] for key in model.state_dict()})
    return logits(model)


@pytest.mark.parametrize("name", MODELS)
def test_a_producers_own_model(backend, name, tmp_path):
    expected, exact = dense_logits(name), ltt.from_pretrained(SAMPLES / name, backend.device, dtype="float32")
    assert_near(logits(exact), expected, LIMITS[torch.float32])
    model = by_plugin(SAMPLES / name, backend.device, dtype=torch.bfloat16)
    assert_near(logits(model), expected, LIMITS[torch.bfloat16])
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(by_plugin(tmp_path, backend.device, dtype=torch.bfloat16)), logits(model))


def test_modelopt_with_only_its_own_file(tmp_path):
    folder = without_config(SAMPLES / "modelopt_nvfp4", tmp_path / "model")
    for model in (by_plugin(folder), ltt.from_pretrained(folder, "cpu", dtype="float32")):
        assert_near(logits(model), dense_logits("modelopt_nvfp4"), LIMITS[torch.float32])


def test_nf4_gives_its_producers_logits_and_cannot_be_exported(backend, tmp_path):
    folder = ROOT / "tests/data/llama_bnb_nf4"
    model, expected = by_plugin(folder, backend.device), load_file(folder / "expected.safetensors")
    assert_near(logits(model, expected["input_ids"]), expected["logits"], LIMITS[torch.float32])
    with pytest.raises(lt.UnsupportedError, match="no nf4 codes"):
        ltt.save_model(model, tmp_path, format="compressed-tensors")


EXPERTS = {
    "awq": lambda n, k, seed: published.awq(n, k, 32, seed),
    "auto-round": lambda n, k, seed: published.auto_round(n, k, 32, seed),
    "nf4": lambda n, k, seed: published.bitsandbytes(n, k, double=True, seed=seed),
    "modelopt nvfp4": lambda n, k, seed: published.modelopt(n, k, "NVFP4", seed),
    "modelopt fp8": lambda n, k, seed: published.modelopt(n, k, "FP8", seed),
    "quark": lambda n, k, seed: published.quark(n, k),
    "fbgemm": lambda n, k, seed: published.fbgemm(n, k),
    "fp4 in fp8": published.fp4_in_fp8,
    "mxfp8": lambda n, k, seed: published.mxfp8(n, k),
}


@pytest.mark.parametrize("form", EXPERTS)
def test_experts(backend, form, tmp_path):
    config = json.loads((MIXTURE / "config.json").read_text())
    dense = {name: tensor.float().numpy() for name, tensor in load_file(MIXTURE / "model.safetensors").items()}
    stored = dict(dense)
    for seed, name in enumerate(name for name in dense if ".experts." in name):
        parts, settings, values = EXPERTS[form](*stored.pop(name).shape, seed)
        stored, dense[name] = stored | published.named(name.removesuffix(".weight"), parts), values
    twin = published.write(tmp_path / "dense", dense, **config)
    expected = logits(Auto.from_pretrained(twin, dtype=torch.float64, experts_implementation="eager"))
    model = by_plugin(published.write(tmp_path / "quantized", stored, settings, **config), backend.device)
    assert len(mixtures_in(model)) == model.config.num_hidden_layers
    assert_near(logits(model), expected, LIMITS[torch.float32])


def with_stacked_experts(family, form, folder, projections, k_first):
    """Writes a small model with its experts in quantized stacks, and returns the logits of its dense twin."""
    twin = small(family, intermediate_size=32).double()
    ((name, experts),) = ((name, each) for name, each in twin.named_modules() if name.endswith(".experts"))
    shapes = {each: {"gate_up": (64, 64), "down": (64, 32)}.get(each[:-5], (32, 64)) for each in projections}
    if form == "bitsandbytes":
        stacks, settings, values = published.bitsandbytes_stacks(name, 5, shapes, double=True)
    else:
        stacks, settings, values = published.stacked_experts(form, name, 5, shapes, k_first)
    *first, down = (torch.tensor(np.stack([values[f"{name}.{e}.{each}"] for e in range(5)])) for each in projections)
    both = torch.stack(first, 2).flatten(1, 2) if family == "GptOss" else torch.cat(first, 1)
    for parameter, value in ((experts.gate_up_proj, both), (experts.down_proj, down)):
        parameter.data.copy_(value.mT if family in ("GptOss", "Llama4Text") else value)
    others = {key: each.float().numpy() for key, each in twin.state_dict().items() if not key.endswith("_proj")}
    if family == "GraniteMoe":
        older = {"experts.gate_up_proj": "input_linear", "experts.down_proj": "output_linear"}
        stacks = {re.sub("|".join(older), lambda found: older[found[0]], key): each for key, each in stacks.items()}
    config = twin.config.to_dict() | {"dtype": "float32", "architectures": [type(twin).__name__]}
    published.write(folder, others | stacks, settings, **config)
    return logits(twin)


FUSED, SPLIT = ("gate_up_proj", "down_proj"), ("gate_proj", "up_proj", "down_proj")


@pytest.mark.parametrize(
    ("family", "form", "projections", "k_first"),
    [
        *(("Mixtral", form, FUSED, False) for form in published.STACKED_FORMS),
        ("Mixtral", "bitsandbytes", FUSED, False),
        ("Mixtral", "fp8", FUSED, True),
        ("Mixtral", "fp8", SPLIT, True),
        ("Mixtral", "compressed int4", SPLIT, False),
        ("GptOss", "modelopt nvfp4", FUSED, True),
        ("GptOss", "fp8", SPLIT, False),
        ("GraniteMoe", "compressed int4", FUSED, False),
        ("Llama4Text", "modelopt nvfp4", FUSED, True),
        ("Llama4Text", "fp8", FUSED, True),
    ],
)
def test_stacked_experts(backend, family, form, projections, k_first, tmp_path):
    expected = with_stacked_experts(family, form, source := tmp_path / "source", projections, k_first)
    assert main(["quantize", str(source), str(tmp_path / "copy"), "--policy", "none", "--device", backend.device]) == 0
    for model in (by_plugin(source, backend.device), ltt.from_pretrained(tmp_path / "copy", backend.device)):
        assert len(mixtures_in(model)) == 1
        assert_near(logits(model), expected, LIMITS[torch.float32])


def test_quantized_experts_of_an_unsupported_module_are_refused_by_name(tmp_path):
    model, name = small("Mixtral", intermediate_size=32, hidden_act="mish"), "model.layers.0.mlp.experts"
    stacks, settings, _ = published.stacked_experts("fp8", name, 5, {"gate_up_proj": (64, 64), "down_proj": (64, 32)})
    tensors = {key: each.numpy() for key, each in model.state_dict().items()} | stacks
    with pytest.raises(lt.CheckpointError, match=f"{name} is quantized, but has a gate or parts"):
        by_plugin(published.write(tmp_path, tensors, settings, **model.config.to_dict()))


def test_an_fp8_tensor_that_belongs_to_no_layer_is_not_taken_for_dense(tmp_path):
    model = small("GptOss")
    tensors = {name: each.numpy() for name, each in model.state_dict().items()}
    name = "model.layers.0.self_attn.sinks"
    tensors[name] = tensors[name].astype(lt.DType.FP8_E4M3.numpy)
    published.write(tmp_path, tensors, {"quant_method": "modelopt", "quant_algo": "FP8"}, **model.config.to_dict())
    with pytest.raises(lt.CheckpointError, match="sinks is quantized but is neither"):
        by_plugin(tmp_path)
