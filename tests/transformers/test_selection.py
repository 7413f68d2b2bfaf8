"""`convert`, the plug-in and the command line quantize the same layers, to the same bits."""

import pytest

import pycublaslt as lt
from pycublaslt import cli

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

import pycublaslt.torch as ltt  # noqa: E402
from pycublaslt.transformers import PycublasltConfig  # noqa: E402
from tests.support import released_models  # noqa: E402
from tests.support.families import TOKENS, made, twin_of  # noqa: E402
from tests.support.tensors import assert_close  # noqa: E402

INT4, INT8, LLAMA = lt.PerGroupInt4(32), lt.PerChannelInt8(), "LlamaForCausalLM"
# By name: a model, and its output head.
MODELS = {
    "dense": (lambda: made(LLAMA), "lm_head"),
    "MoE": (released_models.moe, "lm_head"),
    "vision-language": (lambda: made("LlavaForConditionalGeneration"), "lm_head"),
    "Conv1D": (lambda: made("GPT2LMHeadModel", tie_word_embeddings=False), "lm_head"),
    "classifier": (lambda: made("RobertaForSequenceClassification"), "classifier.out_proj"),
}


def assert_same_bits(model, expected):
    found, expected = model.state_dict(), expected.state_dict()
    assert found.keys() == expected.keys()
    assert [name for name in expected if not torch.equal(found[name], expected[name])] == []


@pytest.mark.parametrize("head", [None, INT8], ids=["dense head", "int8 head"])
@pytest.mark.parametrize("name", MODELS)
def test_the_three_entry_points_agree(backend, tmp_path, name, head):
    make, head_name = MODELS[name]
    (dense := make()).save_pretrained(tmp_path / "dense")
    load, device = type(dense).from_pretrained, backend.device
    converted = ltt.convert(dense.to(device), INT4, head=head)
    assert (f"{head_name}.codes" in converted.state_dict()) == bool(head)
    assert sum(key.endswith(".codes") for key in converted.state_dict()) >= 8

    config = PycublasltConfig(INT4, head=head)
    assert_same_bits(load(tmp_path / "dense", device_map=device, quantization_config=config), converted)

    flags = ["--policy=int4", "--group-size=32", f"--device={device}", f"--head={'int8' if head else 'none'}"]
    flags += ["--calibration=none"]
    assert cli.main(["quantize", str(tmp_path / "dense"), str(tmp_path / "new"), *flags]) == 0
    assert_same_bits(load(tmp_path / "new", device_map=device), converted)


def test_a_head_that_is_not_the_output_embeddings_stays_dense():
    sizes = {"src_vocab_size": 32, "tgt_vocab_size": 32, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1}
    model = transformers.FSMTForConditionalGeneration(transformers.FSMTConfig(**sizes, langs=["en", "de"]))
    decoder = ltt.convert(model, INT8).model.decoder
    assert decoder.layers[0].fc2.is_quantized and not decoder.output_projection.is_quantized


def test_a_tied_head_is_quantized_and_its_embedding_stays(backend, tmp_path):
    (dense := made(LLAMA, tie_word_embeddings=True)).save_pretrained(tmp_path / "dense")
    load, config = type(dense).from_pretrained, PycublasltConfig(INT4, head=INT8)
    model = load(tmp_path / "dense", device_map=backend.device, quantization_config=config)
    assert model.lm_head.weight.policy == INT8
    assert torch.equal(model.model.embed_tokens.weight.cpu(), dense.model.embed_tokens.weight)
    assert_close(model(TOKENS.to(backend.device)).logits, twin_of(dense, model)(TOKENS).logits, 1e-4)
    assert_same_bits(ltt.convert(dense.to(backend.device), INT4, head=INT8), model)

    model.save_pretrained(tmp_path / "first")
    ltt.save_model(model, tmp_path / "second")
    for folder in (tmp_path / "first", tmp_path / "second"):
        assert_same_bits(load(folder, device_map=backend.device), model)
        assert_same_bits(ltt.from_pretrained(folder, backend.device), model)
    with pytest.raises(lt.UnsupportedError, match="ties it"):
        ltt.save_model(model, tmp_path / "exported", format="compressed-tensors")


def test_the_dense_head_of_a_quantized_checkpoint_is_quantized_once(tmp_path):
    ltt.convert(made(LLAMA), INT4).save_pretrained(tmp_path / "first")
    load = transformers.LlamaForCausalLM.from_pretrained
    model = load(tmp_path / "first", quantization_config=PycublasltConfig(head=INT8))
    assert_same_bits(model, ltt.convert(made(LLAMA), INT4, head=INT8))
    model.save_pretrained(tmp_path / "second")
    with pytest.raises(lt.ArgumentError, match="already quantized"):
        load(tmp_path / "second", quantization_config=PycublasltConfig(head=INT4))


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: made(LLAMA), {"head": INT8, "skip": "lm_head"}, "pass only one"),
        (lambda: made(LLAMA).model, {"head": INT8}, "no transformers output head"),
        (lambda: made(LLAMA), {"head": "int8"}, "head: got 'int8'"),
    ],
)
def test_a_head_policy_that_cannot_apply_raises_and_changes_nothing(tmp_path, make, options, message):
    (model := make()).save_pretrained(tmp_path)
    with pytest.raises(lt.Error, match=message):
        ltt.convert(model, INT4, **options)
    assert_same_bits(model, make())
    with pytest.raises(lt.Error, match=message):
        type(model).from_pretrained(tmp_path, quantization_config=PycublasltConfig(INT4, **options))
