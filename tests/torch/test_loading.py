"""Loading and converting follow transformers' rules, and saving loses nothing."""

import copy
import json
import warnings

import numpy as np
import pytest
from safetensors.numpy import load_file

import pycublaslt as lt
from tests.checkpoints.test_saving import files_of
from tests.support import published

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

from torch import nn  # noqa: E402
from transformers.pytorch_utils import Conv1D  # noqa: E402

import pycublaslt.torch as ltt  # noqa: E402
from pycublaslt.torch.models import conversion  # noqa: E402
from tests.support.families import FROM_TEXT, TO_TEXT, TOKENS, made, quantized_in, result, twin_of, with_values  # noqa: E402
from tests.support.tensors import assert_close, normal  # noqa: E402
from tests.torch.test_families import publish  # noqa: E402

INT8 = lt.PerChannelInt8()
LLAMA, T5 = "LlamaForCausalLM", "T5ForConditionalGeneration"
HUB = {
    "google-t5/t5-small": (T5, FROM_TEXT | TO_TEXT),
    "openai-community/gpt2": ("GPT2LMHeadModel", FROM_TEXT),
    "google/vit-base-patch16-224": ("ViTForImageClassification", {"pixel_values": normal(1, 3, 224, 224).float()}),
    "google-bert/bert-base-cased": ("BertForMaskedLM", FROM_TEXT),
}


@pytest.mark.filterwarnings("ignore:the model does not use")
@pytest.mark.hub
@pytest.mark.parametrize("name", HUB)
def test_a_model_from_the_hub_gives_transformers_outputs(name):
    published.skip_unless_on_the_hub(name, listed_at="main")
    family, inputs = HUB[name]
    ours, stock = ltt.from_pretrained(name, "cpu"), getattr(transformers, family).from_pretrained(name)
    assert type(ours) is type(stock)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
    with torch.no_grad():  # torch's sums on the CPU depend on a weight's address
        assert_close(ours(**inputs).logits, stock(**inputs).logits, 1e-5)
    assert not stock.can_generate() or ours.generation_config == stock.generation_config


@pytest.mark.parametrize("path", ["loaded", "filled", "converted", "saved"])
def test_t5_keeps_its_wide_layers_in_float32(backend, path, tmp_path):
    original = made(T5)
    for name, parameter in original.named_parameters():
        parameter.data = (parameter * (3e4 if name.endswith("wo.weight") else 1)).half().float()
    peaks = []
    hook = original.encoder.block[0].layer[1].DenseReluDense.wo.register_forward_hook(lambda m, x, y: peaks.append(y))
    result(original, T5), hook.remove()
    assert peaks[0].abs().max() > 65504
    original.save_pretrained(tmp_path / "dense")

    if path == "filled":
        model = ltt.fill(made(T5).half(), tmp_path / "dense", backend.device)
    else:
        model = ltt.from_pretrained(tmp_path / "dense", backend.device, dtype=torch.float16)
    if path in ("converted", "saved"):
        ltt.convert(model, INT8, skip="lm_head")
    if path == "saved":
        ltt.save_model(model, tmp_path / "saved")
        model = ltt.from_pretrained(tmp_path / "saved", backend.device)
    assert model.shared.weight.dtype is torch.float16
    assert_close(result(model, T5), result(twin_of(original, model), T5), 0.02)


def test_whatever_stays_dense_is_named():
    class Clamping(nn.Linear):
        def forward(self, x):
            return super().forward(x).clamp(-1e4, 1e4)

    class Same(nn.Linear):
        def forward(self, x):
            return x @ self.weight.T + self.bias

    parts = {"table": nn.Embedding(8, 8), "head": nn.Linear(8, 8), "attention": nn.MultiheadAttention(8, 2)}
    model = nn.ModuleDict(parts | {"clamping": Clamping(8, 8), "same": Same(8, 8)})
    model["head"].weight = model["table"].weight
    with pytest.warns(UserWarning, match="attention.*clamping.*head") as caught:
        ltt.convert(copy.deepcopy(model), INT8)
    with warnings.catch_warnings(action="error"):
        ltt.convert(model, INT8, skip=["head", "attention", "clamping"])
    assert list(quantized_in(model)) == ["same"] and "same" not in str(caught[0].message)


@pytest.mark.parametrize("policy", [None, INT8], ids=["dense", "int8"])
def test_a_square_conv1d_keeps_its_orientation_all_its_life(policy, tmp_path):
    original, x = nn.Sequential(Conv1D(32, 32)), normal(3, 32).float()
    model = ltt.convert(copy.deepcopy(original), policy)
    expected = twin_of(original, model)(x.double())
    ltt.save_model(model, tmp_path)
    twins = [ltt.fill(nn.Sequential(kind(32, 32)), tmp_path, "cpu") for kind in (Conv1D, nn.Linear, ltt.Linear)]
    twins += [ltt.fill(ltt.convert(nn.Sequential(Conv1D(32, 32))), tmp_path, "cpu"), copy.deepcopy(model)]
    twins.append(ltt.convert(nn.Sequential(Conv1D(32, 32))))
    twins[-1].load_state_dict(model.state_dict())
    for twin in (model, *twins, lt.load_checkpoint(tmp_path, "cpu")["0"]):
        assert_close(torch.as_tensor(twin(x)), expected, 1e-5)
    if policy:
        model[0].weight = nn.Parameter(model[0].weight.dequantize())
        assert_close(model(x), expected, 1e-5)


def test_a_gpt2_inside_another_config_is_read_k_first(tmp_path):
    (model := made("VisionEncoderDecoderModel")).save_pretrained(tmp_path)
    layers, x = lt.load_checkpoint(tmp_path, "cpu"), normal(3, 64).float()
    for name in ("decoder.transformer.h.0.attn.c_proj", "decoder.transformer.h.1.crossattention.q_attn"):
        assert_close(torch.as_tensor(layers[name](x.numpy())), model.get_submodule(name)(x), 1e-5)


def rewrite(folder, change, settings=None):
    tensors = {name: array for path in folder.glob("*.safetensors") for name, array in load_file(path).items()}
    config = json.loads((folder / "config.json").read_text())
    return published.write(folder.with_name("changed"), change(tensors), settings, **config)


def test_awqs_scaled_activations_divide(backend, tmp_path):
    family, scales = "GPTNeoXForCausalLM", np.linspace(0.5, 2, 128, dtype="f4")
    publish(family, tmp_path, lambda n, k, seed: published.awq(n, k, 32, seed))
    folder = rewrite(tmp_path / "quantized", lambda tensors: tensors | {"gpt_neox.layers.1.mlp.act.scales": scales})
    stock = transformers.GPTNeoXForCausalLM.from_pretrained(tmp_path / "dense", dtype=torch.float64)
    stock.gpt_neox.layers[1].mlp.dense_4h_to_h.weight.data /= torch.as_tensor(scales)
    ltt.save_model(model := ltt.from_pretrained(folder, backend.device), tmp_path / "saved")
    for each in (model, ltt.from_pretrained(tmp_path / "saved", backend.device)):
        assert_close(result(each, family), result(stock, family), 2e-4)


def test_frozen_compressed_tensors_round_any_module_that_they_target(backend, tmp_path):
    (model := made(LLAMA)).save_pretrained(tmp_path / "dense")
    table, layer = "model.embed_tokens", "model.layers.0.mlp.up_proj"
    scheme = {"num_bits": 4, "type": "int", "strategy": "channel", "symmetric": True}
    settings = published.compressed("dense", **scheme) | {"quantization_status": "frozen"}
    settings["config_groups"]["group_1"] = {"targets": ["Embedding"], "weights": scheme | {"num_bits": 8}}
    scales, reference = {}, with_values(model, {})
    for name, half in ((table, 128), (layer, 8)):
        weight = reference.get_submodule(name).weight
        scales[f"{name}.weight_scale"] = np.full((len(weight), 1), 2.0**-6, "f4")
        weight.data = (weight * 64).round().clamp(-half, half - 1) / 64
    with pytest.warns(UserWarning, match="embed_tokens: stored quantized, but dense"):
        loaded = ltt.from_pretrained(rewrite(tmp_path / "dense", lambda t: t | scales, settings), backend.device)
    assert list(quantized_in(loaded)) == [layer]
    assert_close(result(loaded, LLAMA), result(reference, LLAMA), 2e-4)


def test_a_config_without_a_type_or_a_generation_file(tmp_path):
    made(LLAMA).bfloat16().save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    published.edit(tmp_path / "config.json", lambda config: (config.pop("dtype"), config.update(eos_token_id=[2, 7])))
    model = ltt.from_pretrained(tmp_path, "cpu")
    assert model.dtype is torch.bfloat16 and model.generation_config.eos_token_id == [2, 7]


def test_transformers_keywords_mean_what_they_mean_there(backend, tmp_path):
    made(LLAMA).half().save_pretrained(tmp_path / "inner")
    keywords = {
        "attn_implementation": "eager",
        "token": False,
        "subfolder": "inner",
        "dtype": "auto",
        "use_cache": False,
    }
    for device_map in (backend.device, {"": backend.device}):
        model = ltt.from_pretrained(tmp_path, device_map=device_map, **keywords)
        assert (model.device.type, model.dtype, model.config.use_cache) == (backend.device, torch.float16, False)
        assert model(TOKENS.to(model.device), output_attentions=True).attentions[0].shape == (2, 2, 7, 7)


@pytest.mark.parametrize(
    "keywords",
    [
        {"device_map": {"model": "cpu", "lm_head": "disk"}},
        {"trust_remote_code": True},
        {"no_such_setting": 1},
        {"attn_implementation": "none"},
        {"dtype": torch.int8},
    ],
    ids=lambda keywords: next(iter(keywords)),
)
def test_a_keyword_that_cannot_take_effect_raises(keywords, tmp_path):
    made(LLAMA).save_pretrained(tmp_path)
    with pytest.raises(lt.Error, match=next(iter(keywords))):
        ltt.from_pretrained(tmp_path, "cpu", **keywords)


@pytest.mark.parametrize("wrap", [lambda model: model, torch.compile, nn.DataParallel], ids=["bare", "compiled", "DP"])
def test_a_saved_model_returns_with_its_configs(wrap, tmp_path):
    model = ltt.convert(made(LLAMA), INT8, head=INT8)
    model.generation_config.update(eos_token_id=[2, 7, 9], do_sample=True, temperature=0.3)
    model.model.layers[0] = torch.compile(model.model.layers[0]) if wrap is torch.compile else model.model.layers[0]
    ltt.save_model(wrap(model), tmp_path)
    loaded = ltt.from_pretrained(tmp_path, "cpu")
    assert (loaded.generation_config.eos_token_id, loaded.generation_config.temperature) == ([2, 7, 9], 0.3)
    assert torch.equal(result(loaded, LLAMA), result(ltt.convert(made(LLAMA), INT8, head=INT8), LLAMA))


class Counting(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.count = count

    def get_extra_state(self):
        return self.count

    def set_extra_state(self, count):
        self.count = count


def test_all_of_a_state_dict_is_saved_or_the_save_is_refused(tmp_path):
    def model(count):
        return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), Counting(count))

    (first := model(torch.tensor([5])))[1](normal(4, 8).float())
    ltt.save_model(first, tmp_path)
    restored, files = ltt.fill(model(torch.tensor([0])), tmp_path, "cpu"), files_of(tmp_path)
    torch.testing.assert_close(restored.state_dict(), first.state_dict(), rtol=0, atol=0)
    with pytest.raises(lt.ArgumentTypeError, match="2._extra_state"):
        ltt.save_model(model({"steps": 5}), tmp_path)
    assert files_of(tmp_path) == files


def test_rwkv_rescales_its_quantized_weights(backend):
    torch.manual_seed(0)
    config = transformers.RwkvConfig(vocab_size=96, hidden_size=32, num_hidden_layers=3, rescale_every=1)
    original = transformers.RwkvForCausalLM(config).eval()
    for parameter in original.parameters():
        parameter.data += torch.randn_like(parameter) / 20
    model = ltt.convert(copy.deepcopy(original).to(backend.device), INT8)
    twin = twin_of(original, model)
    with torch.no_grad():
        assert_close(model(TOKENS.to(backend.device)).logits, twin(TOKENS).logits, 2e-4)


@pytest.mark.parametrize("held", [lambda model: None, nn.Module.state_dict, lambda model: list(model.parameters())])
def test_a_dense_weight_that_made_way_returns_after_a_failure(backend, held):
    model, x = nn.Sequential(Conv1D(24, 32)).to(backend.device), normal(3, 32, device=backend.device).float()
    _kept, expected = held(ltt.convert(model)), model(x).detach()
    with pytest.raises(KeyboardInterrupt), conversion._dense_on_host(list(model)):
        assert model[0].weight.is_cpu
        raise KeyboardInterrupt
    assert torch.equal(model(x), expected) and model[0].weight.requires_grad
