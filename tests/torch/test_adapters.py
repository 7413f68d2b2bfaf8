"""LoRA on converted models: training, saving, and merging."""

import copy
import re

import pytest

import pycublaslt as lt

torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")

import pycublaslt.torch as ltt  # noqa: E402
from tests.support.families import FAMILIES, made, quantized_in, result, twin_of  # noqa: E402
from tests.support.tensors import assert_close, normal  # noqa: E402

LLAMA, GPT2, INT4 = "LlamaForCausalLM", "GPT2LMHeadModel", lt.PerGroupInt4(32)
pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


def adapted(model, targets="all-linear", **options):
    """With adapters that are the same for the same shapes, and far from zero."""
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets, **options))
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data = normal(*parameter.shape, dtype=parameter.dtype, seed=len(name)) / 8
    return model.eval()


def one_layer(policy=INT4, bias=True, **options):
    weight, bias = normal(48, 64, dtype=torch.float32) / 8, normal(48, dtype=torch.float32) if bias else None
    return torch.nn.Sequential(
        ltt.Linear.from_weight(lt.quantize(weight, policy) if policy else weight, bias, **options)
    )


@pytest.mark.parametrize("policy", [None, INT4], ids=["dense", "int4"])
@pytest.mark.parametrize("family", [LLAMA, GPT2])
def test_a_merged_model_gives_what_the_adapted_one_does_in_float64(family, policy, recwarn):
    """GPT-2's weights are [K, N], and one of them is square."""
    original = made(family)
    model = ltt.convert(copy.deepcopy(original), policy, skip="lm_head")
    options = {"use_rslora": True, "lora_bias": family == GPT2}
    expected = result(adapted(twin_of(original, model), **options).double(), family)
    assert not torch.allclose(result(model, family).double(), expected, atol=0.01)
    model = adapted(model, **options)
    recwarn.clear()
    merged = ltt.merge_lora(model)
    assert not recwarn.list and type(merged) is type(original) and not quantized_in(merged)
    assert merged.state_dict().keys() == original.state_dict().keys()
    assert_close(result(merged, family), expected, 2e-4)


@pytest.mark.parametrize("converted", [False, True])
def test_requantizing_says_what_it_costs(converted):
    base = one_layer() if converted else torch.nn.Sequential(torch.nn.Linear(64, 48))
    old = (base[0].weight.dequantize() if converted else base[0].weight).detach().double()
    model = adapted(base, ["0"], lora_alpha=2)
    update = (base[0].lora_B.default.weight.double() @ base[0].lora_A.default.weight.double()).detach() / 2
    with pytest.warns(UserWarning, match="times as far as the adapters did") as caught:
        new = ltt.merge_lora(model, lt.PerGroupInt4(64))[0].weight
    assert new.policy == lt.PerGroupInt4(64)
    assert torch.equal(new.dequantize(), lt.quantize((old + update).float(), new.policy).dequantize())
    said = float(re.search(r"them (\S+) times", str(caught[0].message))[1])
    assert said == pytest.approx(float((new.dequantize() - old - update).norm() / update.norm()), abs=0.006)


@pytest.mark.filterwarnings(
    "ignore:Model has .tie_word", "ignore:Input and output embeddings", "ignore:Model with .tie"
)
def test_a_tied_head_is_untied_and_layers_without_adapters_stay_quantized():
    model = adapted(ltt.convert(made(GPT2), INT4, skip="lm_head"), ["lm_head", "c_fc"])
    expected, embeddings = result(model, GPT2), model.get_input_embeddings().weight.clone()
    merged = ltt.merge_lora(model)
    assert torch.equal(merged.get_input_embeddings().weight, embeddings) and not merged.config.tie_word_embeddings
    assert {name.rpartition(".")[2] for name in quantized_in(merged)} == {"c_attn", "c_proj"}
    assert_close(result(merged, GPT2), expected, 2e-4)


def test_only_the_active_adapters_are_merged():
    model, x = adapted(one_layer(), ["0"]), normal(3, 64, dtype=torch.float32)
    for name in ("second", "third"):
        model.add_adapter(name, peft.LoraConfig(target_modules=["0"], init_lora_weights=False))
    model.base_model.set_adapter(["default", "third"])
    expected = model(x)
    assert_close(ltt.merge_lora(model)(x), expected, 1e-5)


def test_an_adapter_trains_saves_and_loads_on_a_quantized_base(tmp_path):
    base, tokens = ltt.convert(made(LLAMA), INT4, skip="lm_head"), FAMILIES[LLAMA][1]["input_ids"]
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(target_modules="all-linear"))
    optimiser, losses = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 0.01), []
    for _ in range(8):
        optimiser.zero_grad()
        (loss := model(input_ids=tokens, labels=tokens).loss).backward()
        optimiser.step()
        losses.append(loss.item())
    assert losses[-1] < 0.8 * losses[0]
    model.save_pretrained(tmp_path)
    assert torch.equal(result(peft.PeftModel.from_pretrained(base, tmp_path), LLAMA), result(model.eval(), LLAMA))


@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_a_refusal_changes_nothing():
    broken = adapted(one_layer(), ["0"])
    broken.base_model.model[0].lora_B.default.weight.data[0, 0] = torch.inf
    for model, policy, error, message in (
        (one_layer(), None, lt.ArgumentTypeError, "pass a PeftModel"),
        (adapted(one_layer(), ["0"]), "int4", lt.ArgumentTypeError, "policy"),
        (adapted(one_layer(activation="relu"), ["0"]), None, lt.UnsupportedError, "added after its relu"),
        (adapted(one_layer(None), ["0"], use_dora=True), None, lt.UnsupportedError, "use merge_and_unload"),
        (
            adapted(one_layer(bias=False).append(torch.nn.LayerNorm(48)), ["0"], lora_bias=True),
            None,
            lt.UnsupportedError,
            "has a bias",
        ),
        (adapted(one_layer(precision="fp8"), ["0"]), lt.PerChannelInt8(), lt.Error, "fp8"),
        (broken, None, lt.ArgumentError, "is not finite"),
    ):
        before = copy.deepcopy(model.state_dict())
        with pytest.raises(error, match=message):
            ltt.merge_lora(model, policy)
        after = model.state_dict()
        assert after.keys() == before.keys() and all(torch.equal(after[key], before[key]) for key in before)
