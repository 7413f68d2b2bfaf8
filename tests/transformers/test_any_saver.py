"""Whoever saves a converted model, it reloads as the same model or something raises."""

import json

import pytest

import pycublaslt as lt
from pycublaslt import cli

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

from safetensors.torch import save_file  # noqa: E402

import pycublaslt.torch as ltt  # noqa: E402
from pycublaslt.transformers import PycublasltConfig  # noqa: E402
from tests.support.families import HEADS, TOKENS, made  # noqa: E402
from tests.support.tensors import assert_close  # noqa: E402

INT8, LLAMA, GPT2 = lt.PerChannelInt8(), "LlamaForCausalLM", "GPT2LMHeadModel"
load = transformers.AutoModelForCausalLM.from_pretrained
pytestmark = pytest.mark.filterwarnings("ignore:.* leaves these weights")


def mixture(kind="qwen3_moe"):
    sizes = HEADS | {"num_experts_per_tok": 2, "moe_intermediate_size": 64, "initializer_range": 0.1}
    if kind == "nemotron_h":
        del sizes["num_hidden_layers"]
        sizes |= {
            "layers_block_type": ["attention", "moe"],
            "n_routed_experts": 4,
            "moe_shared_expert_intermediate_size": 64,
        }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes | ({} if kind == "nemotron_h" else {"num_experts": 4}))
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def logits(model):
    with torch.no_grad():
        return model(TOKENS).logits


@pytest.mark.parametrize("part", ["model", "model.layers.0", "model.layers.1.mlp"])
@pytest.mark.parametrize("make", [lambda: made(LLAMA), mixture], ids=["dense", "MoE"])
def test_a_model_of_which_a_part_was_converted(make, part, tmp_path):
    ltt.convert((model := make()).get_submodule(part), INT8)
    model.save_pretrained(tmp_path)
    assert_close(logits(load(tmp_path)), logits(model), 1e-4)


@pytest.mark.parametrize("skip", ["lm_head", ["lm_head", "self_attn"]], ids=["layers and experts", "experts"])
def test_a_loader_that_knows_nothing_of_the_codes_raises(skip, tmp_path):
    state = ltt.convert(mixture(), INT8, skip=skip).state_dict()
    with pytest.raises(RuntimeError, match="size mismatch"):
        mixture().load_state_dict(state, strict=False)
    save_file(state, tmp_path / "model.safetensors", {"format": "pt"})
    mixture().config.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatch"):
        load(tmp_path)


def test_diffusers_raises_on_loading(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_layers": 1, "attention_head_dim": 8, "num_attention_heads": 2, "caption_projection_dim": 16}
    model = diffusers.SD3Transformer2DModel(
        **sizes, joint_attention_dim=16, pooled_projection_dim=16, pos_embed_max_size=8
    )
    ltt.convert(model, INT8).save_pretrained(tmp_path)
    with pytest.raises((ValueError, RuntimeError), match="shape"):
        type(model).from_pretrained(tmp_path)


@pytest.mark.parametrize("source", ["quantized", "dense"])
@pytest.mark.parametrize("make", [lambda: made(LLAMA), mixture], ids=["dense", "MoE"])
def test_save_pretrained_saves_the_state_dict_that_it_is_given(make, source, tmp_path):
    model, other = ltt.convert(make(), INT8, skip="lm_head"), make()
    for parameter in other.parameters():
        parameter.data *= 1.5
    if source == "quantized":
        ltt.convert(other, INT8, skip="lm_head")
    model.save_pretrained(tmp_path / "own")
    model.save_pretrained(tmp_path / "given", state_dict=other.state_dict())
    assert_close(logits(load(tmp_path / "given")), logits(other), 1e-4)


def test_a_model_that_merging_has_made_dense_is_saved_as_dense(tmp_path):
    peft = pytest.importorskip("peft")
    made(LLAMA).save_pretrained(tmp_path / "dense")
    model = load(tmp_path / "dense", quantization_config=PycublasltConfig(INT8))
    model = ltt.merge_lora(
        peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    )
    model.save_pretrained(tmp_path / "merged")
    assert "quantization_config" not in json.loads((tmp_path / "merged/config.json").read_text())
    assert_close(logits(load(tmp_path / "merged")), logits(model), 1e-4)


@pytest.mark.parametrize("trained", ["lm_head", "mlp"])
def test_modules_to_save_are_trained_and_come_back(trained, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=[trained])
    model = peft.get_peft_model(ltt.fuse(ltt.convert(made(LLAMA), INT8)), config)
    before = logits(model)
    model(TOKENS, labels=TOKENS).loss.backward()
    parameters = [each for name, each in model.named_parameters() if "modules_to_save" in name]
    assert parameters and all(each.grad.any() for each in parameters)
    torch.optim.SGD(parameters, 1).step()
    model.save_pretrained(tmp_path)
    again = peft.PeftModel.from_pretrained(ltt.convert(made(LLAMA), INT8), tmp_path)
    assert_close(logits(again), logits(model), 1e-4)
    assert (logits(again) - before).norm() > 0.1 * before.norm()


@pytest.mark.parametrize("kind", ["qwen3_moe", "nemotron_h", "jamba"])
def test_no_entry_point_rounds_a_router_and_what_the_command_line_writes_loads(kind, tmp_path):
    (original := mixture(kind)).save_pretrained(tmp_path / "dense")
    assert cli.main(["quantize", str(tmp_path / "dense"), str(tmp_path / "new"), "--policy=int8", "--device=cpu"]) == 0
    routers = {
        name: each for name, each in original.named_parameters() if name.endswith(("gate.weight", "router.weight"))
    }
    models = load(tmp_path / "new"), load(tmp_path / "dense", quantization_config=PycublasltConfig(INT8))
    for model in (*models, ltt.convert(mixture(kind), INT8)):
        assert routers and all(torch.equal(model.get_parameter(name), each) for name, each in routers.items())


@pytest.mark.parametrize("adapted", ["before converting", "after converting"])
def test_peft_merges_into_a_square_conv1d(adapted):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, lora_alpha=16, init_lora_weights=False, target_modules=["attn.c_proj", "c_fc"])
    model = peft.get_peft_model(
        made(GPT2) if adapted == "before converting" else ltt.convert(made(GPT2)), config
    ).eval()
    expected = logits(model)
    assert_close(logits(ltt.convert(model, skip=["lora_A", "lora_B"]).merge_and_unload()), expected, 1e-4)


@pytest.mark.parametrize("how", ["convert", "plug-in", "dequantize"])
def test_a_conv1d_becomes_out_by_in_and_is_saved_as_it_was(how, tmp_path):
    (original := made(GPT2)).save_pretrained(tmp_path / "dense")
    if how == "convert":
        model = ltt.convert(made(GPT2))
    else:
        model = load(
            tmp_path / "dense",
            quantization_config=PycublasltConfig(INT8 if how == "dequantize" else lt.NoWeightQuant()),
        )
        model = model.dequantize() if how == "dequantize" else model
    for name in ("attn.c_proj", "mlp.c_fc"):
        weights = (each.transformer.h[0].get_submodule(name).weight for each in (model, original))
        assert_close(next(weights), next(weights).T, 0.03 if how == "dequantize" else 0)
    (plain := made(GPT2)).load_state_dict(model.state_dict())
    model.save_pretrained(tmp_path / "theirs"), ltt.save_model(model, tmp_path / "ours")
    refilled = [
        ltt.fill(ltt.convert(made(GPT2, initializer_range=1.0)), tmp_path / name, "cpu") for name in ("theirs", "ours")
    ]
    for again in (plain, load(tmp_path / "theirs"), ltt.from_pretrained(tmp_path / "ours", "cpu"), *refilled):
        assert_close(logits(again), logits(model), 1e-4)


def test_a_dense_weight_for_a_layer_that_was_a_conv1d_is_out_by_in():
    block = ltt.convert(made(GPT2), INT8, skip="lm_head").transformer.h[0]
    layer, x = block.attn.c_proj, torch.randn(3, 64)
    layer.weight = torch.nn.Parameter(values := layer.weight.dequantize().T.contiguous())
    assert_close(layer(x), x.double() @ values.double().T + layer.bias, 1e-5)
    with pytest.raises(lt.ArgumentError, match=r"it must have \(256, 64\)"):
        block.mlp.c_fc.weight = torch.nn.Parameter(torch.ones(64, 256))


def test_other_configs_can_be_merged_by_keywords():
    merge = transformers.quantizers.AutoHfQuantizer.merge_quantization_configs
    merged = merge(quantization_config={"quant_method": "fp8"}, quantization_config_from_args=None)
    assert isinstance(merged, transformers.FineGrainedFP8Config)
