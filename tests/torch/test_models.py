"""Whole models: converted, filled from checkpoints, and saved."""

import copy
import json

import numpy as np
import pytest
from safetensors.numpy import load_file

import pycublaslt as lt
from tests.support import published

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

from torch import nn  # noqa: E402

import pycublaslt.torch as ltt  # noqa: E402
from tests.support.families import quantized_in, with_values  # noqa: E402
from tests.support.tensors import assert_close, normal, on_host  # noqa: E402

INT8 = lt.PerChannelInt8()
SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
MODELS = {
    "llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, tie_word_embeddings=False)),
    "gpt2": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=96, n_embd=64, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    ),
    "bert": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**SIZES)),
}
TOKENS = torch.arange(3, 17).reshape(2, 7)
every_model = pytest.mark.parametrize("kind", MODELS)


def made(kind, device="cpu"):
    torch.manual_seed(0)
    model = MODELS[kind]().eval()
    for parameter in model.parameters():  # or the biases would be zeros
        parameter.data += torch.randn_like(parameter) / 20
    return model.to(device)


def logits(model):
    with torch.no_grad():
        return model(TOKENS.to(model.device)).logits


@every_model
def test_a_dense_conversion_keeps_results_gradients_and_names(backend, kind):
    model = made(kind, backend.device)
    reference, parameters = with_values(model, {}), dict(model.named_parameters(remove_duplicate=False))
    assert ltt.convert(model) is model
    assert not any(type(module).__name__ == "Conv1D" or type(module) is nn.Linear for module in model.modules())
    assert all(parameters[name] is parameter for name, parameter in model.named_parameters(remove_duplicate=False))
    assert list(model.state_dict()) == list(reference.state_dict())
    assert_close(logits(model), logits(reference), 1e-4)
    for each in (model, reference):
        each(TOKENS.to(each.device)).logits.square().mean().backward()
    turned = {module.weight for module in reference.modules() if type(module).__name__ == "Conv1D"}
    exact = [(p.grad.T if p in turned else p.grad).ravel() for p in reference.parameters()]
    assert_close(torch.cat([p.grad.ravel() for p in model.parameters()]), torch.cat(exact), 1e-3)


@every_model
def test_quantizing_keeps_tied_weights_and_survives_saving(backend, kind, tmp_path):
    original = made(kind, backend.device)
    model = ltt.convert(copy.deepcopy(original), INT8, skip=["1.mlp" if kind != "bert" else "1.output"])
    layers = quantized_in(model)
    assert len(layers) == {"llama": 11, "gpt2": 6, "bert": 12}[kind]
    tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    assert tied == (kind != "llama")
    expected = logits(with_values(original, {name: layer.weight.dequantize() for name, layer in layers.items()}))
    assert_close(logits(model), expected, 1e-4)

    ltt.save_model(model, tmp_path)
    loaded = ltt.from_pretrained(tmp_path, backend.device)
    assert type(loaded) is type(model) and quantized_in(loaded).keys() == layers.keys() and not loaded.training
    assert (loaded.get_output_embeddings().weight is loaded.get_input_embeddings().weight) == tied
    assert_close(logits(loaded), expected, 1e-4)
    restored = ltt.convert(made(kind, backend.device))
    restored.load_state_dict(model.state_dict())
    assert_close(logits(restored), expected, 1e-4)


def test_a_converted_model_compiles_whole():
    model = ltt.convert(made("llama"), lt.PerGroupInt4(32))
    torch.compiler.reset()
    assert torch.equal(logits(torch.compile(model, fullgraph=True, backend="aot_eager")), logits(model))


def test_hooks_sharing_and_subclasses():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    shared, twin, calls = nn.Linear(32, 32), nn.Linear(32, 32), []
    twin.weight = shared.weight
    shared.register_forward_hook(lambda *_: calls.append(1))
    model, x = nn.Sequential(shared, Doubling(32, 32), shared, twin), normal(3, 32).float()
    expected = model(x)
    ltt.convert(model, INT8)
    assert [type(module) for module in model] == [ltt.Linear, Doubling, ltt.Linear, ltt.Linear]
    assert twin.weight is shared.weight and twin.is_quantized
    assert_close(model(x), expected, 0.03)
    assert len(calls) == 4 and ltt.convert(nn.Linear(4, 4), INT8).is_quantized


def test_torchs_encoder_calls_the_converted_layers():
    torch.manual_seed(0)
    original = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 2).eval()
    model, x, padding = (
        ltt.convert(copy.deepcopy(original), INT8),
        normal(2, 5, 32).float(),
        torch.zeros(2, 5, dtype=bool),
    )
    reference = with_values(original, {name: layer.weight.dequantize() for name, layer in quantized_in(model).items()})
    with torch.no_grad():
        assert_close(model(x, src_key_padding_mask=padding), reference(x.double()), 1e-4)


@pytest.mark.parametrize(
    ("spoil", "arguments", "pattern"),
    [
        (lambda layer: layer.weight.data[1].fill_(np.nan), {}, "1.weight is not finite"),
        (lambda layer: layer.to("meta"), {}, "1.weight is on meta"),
        (nn.utils.spectral_norm, {}, "in a hook"),
        (lambda layer: setattr(layer, "forward", layer.forward), {}, "forward replaced"),
        (id, {"skip": "lm_head"}, "matches no linear layer"),
        (id, {"skip": [0]}, "skip: got 0"),
        (id, {"policy": "int8"}, "policy"),
        (id, {"precision": "fp8"}, "would round int8"),
    ],
)
def test_a_refused_conversion_changes_nothing(spoil, arguments, pattern):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    spoil(model[1])
    with pytest.raises(lt.Error, match=pattern):
        ltt.convert(model, **{"policy": INT8} | arguments)
    assert [type(module) for module in model] == [nn.Linear] * 2


def as_published(model, folder, writer, change=dict):
    """With random quantized weights in its blocks. Returns the model that the folder stands for."""
    tensors, values = {name: on_host(parameter) for name, parameter in model.named_parameters()}, {}
    for seed, (name, module) in enumerate(model.named_modules()):
        if type(module).__name__ in ("Linear", "Conv1D") and "head" not in name and "cls" not in name:
            shape = tensors.pop(f"{name}.weight").shape
            parts, settings, values[name] = writer(
                *(shape if isinstance(module, nn.Linear) else shape[::-1]), seed=seed
            )
            tensors |= published.named(name, parts)
    config = json.loads(model.config.to_json_string()) | {"architectures": [type(model).__name__]}
    published.write(folder, change(tensors), settings, shards=3, **config)
    return with_values(model, values)


def act_order(n, k, seed):
    return published.gptq(n, k, group=32, shuffled=True, seed=seed)


@every_model
@pytest.mark.parametrize("writer", [act_order, published.awq])
def test_filling_from_a_quantized_checkpoint_makes_no_dense_weight(backend, kind, writer, tmp_path, monkeypatch):
    expected = logits(as_published(made(kind), tmp_path, writer))
    monkeypatch.delattr(lt.QuantizedWeight, "dequantize")
    (tmp_path / "config.json").write_bytes(b"\xef\xbb\xbf" + (tmp_path / "config.json").read_bytes())
    assert_close(logits(ltt.from_pretrained(tmp_path, backend.device)), expected, 1e-4)
    narrow = ltt.from_pretrained(tmp_path, backend.device, dtype=torch.float16)
    assert logits(narrow).dtype == torch.float16 and not any(p.is_meta for p in narrow.parameters())
    assert_close(logits(narrow), expected, 0.02)


def test_a_model_without_its_head_or_prefix_and_with_older_names(tmp_path):
    def older(tensors):
        renamed = {
            name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): t
            for name, t in tensors.items()
        }
        return renamed | {
            "bert.embeddings.position_ids": np.arange(4),
            "bert.encoder.layer.0.output.dense.input_scale": np.ones(1),
        }

    reference = as_published(made("bert"), tmp_path, act_order, older)
    model = transformers.BertModel(reference.config, add_pooling_layer=False).eval()
    with pytest.warns(UserWarning, match="does not use .* cls.predictions"):
        assert ltt.fill(model, tmp_path, "cpu") is model
    assert_close(model(TOKENS)[0], reference.bert(TOKENS)[0], 1e-4)


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        (
            lambda tensors: {name: t for name, t in tensors.items() if name != "model.norm.weight"},
            "lacks 1 .* model.norm.weight",
        ),
        (lambda tensors: tensors | {"model.norm.weight": np.ones(63, "f4")}, r"model.norm.weight has shape \(63,\)"),
        (
            lambda tensors: tensors | {"model.layers.0.mlp.act_fn.scales": np.ones(128, "f4")},
            "no place for .*act_fn.scales",
        ),
        (
            lambda tensors: tensors | {"model.layers.1.mlp.up_proj.bias": np.ones(128, "f2")},
            "no place for .*up_proj.bias",
        ),
        (
            lambda tensors: tensors | published.named("model.layers.1.mlp.up_proj", act_order(64, 64, 0)[0]),
            "up_proj.weight has shape",
        ),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(change, pattern, tmp_path):
    as_published(model := made("llama"), tmp_path, act_order, change)
    before = list(model.parameters())
    with pytest.raises(lt.CheckpointError, match=pattern):
        ltt.fill(model, tmp_path, "cpu")
    assert all(a is b for a, b in zip(before, model.parameters(), strict=True))


def test_buffers_that_no_checkpoint_holds_must_be_real(tmp_path):
    as_published(made("llama"), tmp_path, act_order)
    with torch.device("meta"):
        model = MODELS["llama"]()
    with pytest.raises(lt.ArgumentError, match="inv_freq is on the meta device"):
        ltt.fill(model, tmp_path, "cpu")


@every_model
def test_what_transformers_saved_opens(kind, tmp_path):
    (model := made(kind)).save_pretrained(tmp_path)
    assert load_file(tmp_path / "model.safetensors")
    assert torch.equal(logits(ltt.from_pretrained(tmp_path, "cpu")), logits(model))
