"""Each of many transformers families, against the same model in float64."""

import copy
import json
import warnings

import pytest
from safetensors.numpy import load_file

import pycublaslt as lt
from tests.support import published

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

import pycublaslt.torch as ltt  # noqa: E402
from tests.support.families import FAMILIES, linear_layers, made, quantized_in, result, twin_of  # noqa: E402
from tests.support.tensors import assert_close  # noqa: E402

every_family = pytest.mark.parametrize("family", FAMILIES)


@every_family
def test_converted_saved_and_reloaded(backend, family, tmp_path):
    original = made(family)
    with warnings.catch_warnings(action="error", category=UserWarning):
        model = ltt.convert(copy.deepcopy(original).to(backend.device), lt.PerChannelInt8())
    dense = linear_layers(original).keys() - quantized_in(model).keys()
    assert len(dense) <= 1 and ("dense: the output head" in ltt.summary(model)) == bool(dense)
    expected = result(twin_of(original, model), family)
    assert_close(result(model, family), expected, 2e-4)

    ltt.save_model(model, tmp_path)
    with warnings.catch_warnings(action="error", category=UserWarning):
        loaded = ltt.from_pretrained(tmp_path, backend.device)
    assert type(loaded) is type(model) and quantized_in(loaded).keys() == quantized_in(model).keys()
    assert_close(result(loaded, family), expected, 2e-4)


def publish(family, folder, writer):
    """Writes folder/quantized and, with the same values, folder/dense. transformers itself names the tensors.

    Returns the model's names for the layers that are quantized.
    """
    model = made(family)
    model.save_pretrained(folder / "original")
    stored, config = load_file(folder / "original/model.safetensors"), (folder / "original/config.json").read_text()
    tables = {id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    layers = {
        module.weight.detach().numpy().tobytes(): (name, isinstance(module, torch.nn.Linear))
        for name, module in linear_layers(model).items()
        if id(module.weight) not in tables and not module.weight.shape[0] % 8
    }
    quantized, dense, names = {}, {}, set()
    for seed, (key, array) in enumerate(stored.items()):
        if array.tobytes() in layers and key.endswith(".weight"):
            name, n_first = layers[array.tobytes()]
            parts, settings, values = writer(*(array.shape if n_first else array.shape[::-1]), seed)
            quantized |= published.named(key.removesuffix(".weight"), parts)
            dense[key] = values if n_first else values.T
            names.add(name)
        else:
            quantized[key] = dense[key] = array
    published.write(folder / "quantized", quantized, settings, shards=2, **json.loads(config))
    published.write(folder / "dense", dense, **json.loads(config))
    return names


def check_published(device, family, folder, writer):
    names = publish(family, folder, writer)
    stock = getattr(transformers, family).from_pretrained(folder / "dense", dtype=torch.float64)
    with warnings.catch_warnings(action="error", category=UserWarning):
        model = ltt.from_pretrained(folder / "quantized", device)
    assert type(model) is type(stock) and len(names) > 3 and quantized_in(model).keys() == names
    assert_close(result(model, family), result(stock, family), 2e-4)


@every_family
def test_loaded_from_gptq_under_the_published_names(backend, family, tmp_path):
    check_published(backend.device, family, tmp_path, lambda n, k, seed: published.gptq(n, k, group=32, seed=seed))


def test_a_vision_language_model_from_awq(backend, tmp_path):
    family = "Qwen2_5_VLForConditionalGeneration"
    check_published(backend.device, family, tmp_path, lambda n, k, seed: published.awq(n, k, 32, seed))
    assert "visual.merger.mlp.0.qweight" in (tmp_path / "quantized/model.safetensors.index.json").read_text()


@pytest.mark.parametrize("family", ["LlamaForCausalLM", "MambaForCausalLM", "T5ForConditionalGeneration"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_sixteen_bits_are_as_good_as_torchs(backend, family, dtype):
    original = made(family).to(dtype)
    with warnings.catch_warnings(action="ignore"):
        model = ltt.convert(copy.deepcopy(original).to(backend.device), lt.PerGroupInt4(32))
    twin = twin_of(original, model)
    exact = result(twin, family)
    ours, torchs = (result(each, family).cpu() - exact for each in (model, twin.to(backend.device, dtype)))
    assert ours.abs().max() <= 2 * torchs.abs().max()
