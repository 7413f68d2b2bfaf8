"""Stock transformers, with the compressed-tensors package, gives our results from a folder that we saved."""

import copy

import numpy as np
import pytest

import pycublaslt as lt
from pycublaslt import cli
from tests.support import published, vllm_rules
from tests.support.weights import random_codes

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
pytest.importorskip("compressed_tensors")

import pycublaslt.torch as ltt  # noqa: E402
from tests.support.families import FAMILIES, made, quantized_in, result, twin_of  # noqa: E402
from tests.support.tensors import assert_close  # noqa: E402

FORMAT, LLAMA = "compressed-tensors", "LlamaForCausalLM"


def stock(family, folder, **options):
    model, report = getattr(transformers, family).from_pretrained(folder, output_loading_info=True, **options)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model


@pytest.mark.parametrize(
    "policy",
    [
        lt.PerGroupInt4(32),
        lt.PerGroupInt4(32, symmetric=False),
        lt.QuantPolicy("int4", None, True),
        lt.PerChannelInt8(),
        lt.QuantPolicy("int8", 16, True),
        lt.PerChannelFp8(),
    ],
    ids=str,
)
def test_a_policy_beside_another_and_a_dense_layer(tmp_path, policy):
    original = made(LLAMA)
    model = ltt.convert(copy.deepcopy(original), policy, skip=["o_proj", "lm_head"])
    ltt.convert(model.model.layers[0].self_attn.o_proj, lt.PerChannelFp8())
    ltt.save_model(model, tmp_path, format=FORMAT)
    expected = result(twin_of(original, model), LLAMA)
    assert_close(result(stock(LLAMA, tmp_path), LLAMA), expected, 2e-4)
    assert_close(result(ltt.from_pretrained(tmp_path, "cpu"), LLAMA), expected, 2e-4)


@pytest.mark.parametrize("group", [16, 32], ids=["NVFP4", "MXFP4"])
def test_fp4(tmp_path, group):
    """It unpacks these to BF16, which holds the values chosen here exactly."""
    policy = lt.PerGroupFp4(group)
    model = ltt.convert(made(LLAMA).bfloat16(), policy, skip="lm_head")
    for seed, module in enumerate(quantized_in(model).values()):
        parts = random_codes(policy, *module.weight.shape, "fp8_e4m3", global_scale=2.0**-6, seed=seed)
        if group == 32:
            parts["scales"] = 2 ** np.rint(parts["scales"].astype("f4"))
        module.weight = lt.QuantizedWeight.from_codes(policy, **parts)
    ltt.save_model(model, tmp_path, format=FORMAT)
    loaded = stock(LLAMA, tmp_path)
    result(loaded, LLAMA)  # which unpacks them
    for name, module in quantized_in(model).items():
        assert torch.equal(loaded.get_submodule(name).weight.float(), module.weight.dequantize())


@pytest.mark.parametrize(("precision", "scheme"), [(None, "fp8 w8a16"), ("fp8", "fp8 w8a8")])
def test_fp8_activations_are_exported_as_the_layers_have_them(tmp_path, precision, scheme):
    model = ltt.convert(made(LLAMA), lt.PerChannelFp8(), skip="lm_head", precision=precision)
    ltt.save_model(model, tmp_path, format=FORMAT)
    (group,) = lt.load_checkpoint(tmp_path, "cpu").config["quantization_config"]["config_groups"].values()
    assert vllm_rules.linear_scheme(group) == scheme
    result(loaded := stock(LLAMA, tmp_path), LLAMA)  # which unpacks them
    ours, theirs = (each.model.layers[0].mlp.up_proj for each in (model, loaded))
    x = torch.randn(2, 5, ours.in_features, generator=torch.Generator().manual_seed(0))
    scales = x.abs().amax(-1, keepdim=True) / 448
    rounded = (x / scales).to(torch.float8_e4m3fn).float() * scales if precision else x
    assert_close(theirs(x), rounded.double() @ ours.weight.dequantize().double().T, 2e-4)


@pytest.mark.parametrize("block", [(128, 128), (1, 32)], ids=["blocks", "MXFP8"])
def test_fp8_with_groups(tmp_path, block):
    """The scales are powers of two, so that any dtype to which a reader unpacks the weights holds them exactly."""
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 2, "vocab_size": 16}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=1))
    policy = lt.QuantPolicy("fp8_e4m3", block[1])
    for seed, module in enumerate(quantized_in(ltt.convert(model, policy, skip="lm_head")).values()):
        parts = random_codes(policy, *module.weight.shape, seed=seed)
        exponents = np.random.default_rng(seed).integers(-14, -10, parts["scales"].shape)
        parts["scales"] = 2 ** exponents[:: block[0]].repeat(block[0], 0).astype("f4")
        module.weight = lt.QuantizedWeight.from_codes(policy, **parts)
    ltt.save_model(model, tmp_path, format=FORMAT)
    loaded = stock(LLAMA, tmp_path, dtype=torch.bfloat16)
    loaded(torch.arange(4)[None])  # which unpacks them
    for name, module in quantized_in(model).items():
        assert torch.equal(loaded.get_submodule(name).weight.float(), module.weight.dequantize())


@pytest.mark.filterwarnings("ignore:convert leaves")
@pytest.mark.parametrize(
    "family",
    [
        "Gemma2ForCausalLM",
        "BertForMaskedLM",
        "T5ForConditionalGeneration",
        "Gemma3ForConditionalGeneration",
        "MambaForCausalLM",
    ],
)
def test_tied_weights_and_models_that_read_their_weights_on_loading(tmp_path, family):
    original = made(family)
    ltt.save_model(model := ltt.convert(copy.deepcopy(original), lt.PerChannelInt8()), tmp_path, format=FORMAT)
    loaded = stock(family, tmp_path)
    assert_close(result(loaded, family), result(twin_of(original, model), family), 2e-4)


def quantize(folder, *flags):
    return cli.main(
        [
            "quantize",
            str(folder / "dense"),
            str(folder / "new"),
            "--policy=int8",
            "--device=cpu",
            f"--format={FORMAT}",
            *flags,
        ]
    )


@pytest.mark.parametrize("family", [LLAMA, "ViTForImageClassification", "LlavaForConditionalGeneration"])
def test_the_command_line_also_where_transformers_renames_layers(tmp_path, family):
    made(family).save_pretrained(tmp_path / "dense")
    (tmp_path / "dense/tokenizer.json").write_text("{}")
    assert quantize(tmp_path) == 0 and (tmp_path / "new/tokenizer.json").exists()
    ours = ltt.from_pretrained(tmp_path / "new", "cpu")
    assert quantized_in(ours)
    assert_close(result(stock(family, tmp_path / "new"), family), result(ours, family), 2e-4)


@pytest.mark.hub
def test_a_model_from_the_hub(tmp_path):
    name, revision = "HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac"
    published.skip_unless_on_the_hub(name, listed_at=revision)
    flags = "--policy=int4", "--group-size=64", "--zero-points", "--device=cpu", f"--format={FORMAT}"
    assert cli.main(["quantize", name, str(tmp_path), f"--revision={revision}", *flags]) == 0
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path)("The capital of France is", return_tensors="pt")
    ours, theirs = (
        ltt.from_pretrained(tmp_path, "cpu", dtype=torch.float32),
        stock(LLAMA, tmp_path, dtype=torch.float32),
    )
    assert len(quantized_in(ours)) == 7 * 30
    with torch.no_grad():
        assert_close(theirs(**inputs).logits, ours(**inputs).logits, 2e-4)


def test_the_command_line_exports_a_mixture_with_its_router_unchanged(tmp_path):
    config = transformers.MixtralConfig(**FAMILIES[LLAMA][0], num_local_experts=2)
    (original := transformers.MixtralForCausalLM(config)).save_pretrained(tmp_path / "dense")
    assert quantize(tmp_path) == 0
    ours, theirs = ltt.from_pretrained(tmp_path / "new", "cpu"), stock("MixtralForCausalLM", tmp_path / "new")
    assert torch.equal(theirs.model.layers[0].mlp.gate.weight, original.model.layers[0].mlp.gate.weight)
    assert_close(result(theirs, LLAMA), result(ours, LLAMA), 2e-4)


def test_conv1d_layers_and_other_ties_are_refused(tmp_path):
    with pytest.raises(lt.UnsupportedError, match="Conv1D"):
        ltt.save_model(
            ltt.convert(made("GPT2LMHeadModel"), lt.PerChannelInt8(), skip="lm_head"), tmp_path, format=FORMAT
        )
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8), torch.nn.LayerNorm(8))
    model[2].weight = model[1].weight
    with pytest.raises(lt.UnsupportedError, match="2.weight is tied to 1.weight"):
        ltt.save_model(ltt.convert(model, lt.PerChannelInt8()), tmp_path, format=FORMAT)
    model = ltt.convert(made("Gemma2ForCausalLM"), lt.PerChannelInt8(), skip="lm_head")
    model.model.norm.weight = model.model.layers[0].input_layernorm.weight
    with pytest.raises(lt.UnsupportedError, match="model.norm.weight is tied"):
        ltt.save_model(model, tmp_path, format=FORMAT)


@pytest.mark.filterwarnings("ignore:convert leaves")
def test_what_transformers_would_leave_random_is_refused(tmp_path):
    config = transformers.Llama4TextConfig(**FAMILIES[LLAMA][0], intermediate_size_mlp=64, num_local_experts=2)
    model = ltt.convert(transformers.Llama4ForCausalLM(config), lt.PerChannelInt8(), skip=["lm_head", "experts"])
    with pytest.raises(lt.UnsupportedError, match="would leave .*experts.0.gate_proj random"):
        ltt.save_model(model, tmp_path / "new", format=FORMAT)
    ltt.save_model(ltt.convert(made(LLAMA), lt.PerChannelInt8(), skip="lm_head"), tmp_path / "ours")
    loaded = lt.load_checkpoint(tmp_path / "ours", "cpu")
    misnamed = {name.replace("o_proj", "out_proj"): layer for name, layer in loaded.items()}
    with pytest.raises(lt.UnsupportedError, match="would leave .*o_proj random"):
        lt.save_checkpoint(misnamed, tmp_path / "new", tensors=loaded.tensors, config=loaded.config, format=FORMAT)
    assert not (tmp_path / "new").exists()
