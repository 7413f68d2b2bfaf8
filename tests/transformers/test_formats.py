"""Whole models in each published format give the logits of a dense model with the same values."""

import json
import shutil

import numpy as np
import pytest

import pycublaslt as lt
from tests.support import published
from tests.support.processes import ROOT
from tests.support.published import SAMPLES

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
pytest.importorskip("accelerate")

from safetensors import numpy as as_numpy  # noqa: E402
from safetensors.torch import load_file  # noqa: E402

import pycublaslt.torch as ltt  # noqa: E402
from tests.transformers.test_mixtures import LIMITS, Auto, assert_near, by_plugin, mixtures_in, short_warm_up  # noqa: E402, F401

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


def test_stacked_fp8_experts_are_not_taken_for_dense(tmp_path):
    Auto.from_pretrained(MIXTURE, dtype=torch.float32).save_pretrained(tmp_path, save_original_format=False)
    tensors = as_numpy.load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if ".experts." in name]:
        tensors |= {name: tensors[name].astype(lt.DType.FP8_E4M3.numpy), f"{name}_weight_scale": np.float32(0.5)}
    config = json.loads((MIXTURE / "config.json").read_text())
    published.write(tmp_path, tensors, {"quant_method": "modelopt", "quant_algo": "FP8"}, **config)
    with pytest.raises(lt.CheckpointError, match="stacked experts are not supported"):
        by_plugin(tmp_path)
