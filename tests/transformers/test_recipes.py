"""The usual recipes of torch, transformers and PEFT work unchanged on a quantized model."""

import copy

import pytest

import pycublaslt as lt

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

import pycublaslt.torch as ltt  # noqa: E402
from pycublaslt.transformers import PycublasltConfig  # noqa: E402
from tests.support import released_models  # noqa: E402
from tests.support.families import TOKENS, made, quantized_in, twin_of  # noqa: E402
from tests.support.tensors import assert_close, normal  # noqa: E402

INT4, LLAMA = lt.PerGroupInt4(32), "LlamaForCausalLM"


def test_preparing_for_kbit_training_turns_checkpointing_on_and_keeps_16_bits(backend, tmp_path):
    peft = pytest.importorskip("peft")
    made(LLAMA).bfloat16().save_pretrained(tmp_path)
    options = {"device_map": backend.device, "quantization_config": PycublasltConfig(INT4)}
    model = peft.prepare_model_for_kbit_training(transformers.LlamaForCausalLM.from_pretrained(tmp_path, **options))
    assert model.is_gradient_checkpointing and {each.dtype for each in model.parameters()} == {torch.bfloat16}

    model, tokens = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear")), TOKENS.to(backend.device)
    model.train()(tokens, labels=tokens).loss.backward()
    gradients = [each.grad for name, each in model.named_parameters() if "lora_B" in name]
    assert len(gradients) == 14 and all(each.any() for each in gradients)
    dense = peft.prepare_model_for_kbit_training(ltt.merge_lora(model))
    assert dense.dtype is torch.float32  # as PEFT treats any dense model


ADAPTERS = {
    "LoRA": {"init_lora_weights": False},
    "DoRA": {"init_lora_weights": False, "use_dora": True},
    "PiSSA": {"init_lora_weights": "pissa"},
    "OLoRA": {"init_lora_weights": "olora"},
}


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_trains_and_merges_as_on_the_dequantized_model(backend, tmp_path, kind, safe_merge):
    peft, original = pytest.importorskip("peft"), made(LLAMA)
    model = ltt.fuse(ltt.convert(copy.deepcopy(original).to(backend.device), INT4))
    logits = []
    for base in (twin_of(original, model).float().to(backend.device), model):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj", "down_proj"], **ADAPTERS[kind])
        adapted, tokens = peft.get_peft_model(base, config), TOKENS.to(backend.device)
        adapted(tokens, labels=tokens).loss.backward()
        torch.optim.SGD([each for each in adapted.parameters() if each.requires_grad], 0.5).step()
        with torch.no_grad():
            logits.append(adapted.eval()(tokens).logits)
    assert_close(logits[1], logits[0], 1e-3)
    merged = adapted.merge_and_unload(safe_merge=safe_merge)
    assert len(quantized_in(merged)) == 8 and type(merged.model.layers[0].mlp.up_proj.weight) is torch.nn.Parameter
    merged.save_pretrained(tmp_path)
    for each in (merged, type(original).from_pretrained(tmp_path, device_map=backend.device)):
        with torch.no_grad():
            assert_close(each(tokens).logits, logits[1], 1e-4)


@pytest.mark.parametrize("make", [lambda: made(LLAMA), released_models.moe], ids=["dense", "MoE"])
def test_a_model_counts_its_quantized_parameters_and_their_real_bytes(make):
    dense = make()
    model = ltt.convert(copy.deepcopy(dense), INT4)
    assert model.num_parameters() == dense.num_parameters()
    assert [(n, p.shape) for n, p in model.named_parameters()] == [(n, p.shape) for n, p in dense.named_parameters()]
    held = [inner for each in model.parameters() for inner in getattr(each, "_tensors", [each])]
    assert model.get_memory_footprint(return_buffers=False) == pytest.approx(sum(t.nbytes for t in held), rel=0.01)


def test_a_diffusers_model_fuses_its_lora_and_is_saved_and_filled(backend, tmp_path):
    diffusers, peft = pytest.importorskip("diffusers"), pytest.importorskip("peft")
    sizes = {"num_layers": 1, "attention_head_dim": 8, "num_attention_heads": 4, "caption_projection_dim": 32}
    kind = diffusers.SD3Transformer2DModel
    model = kind(**sizes, joint_attention_dim=32, pooled_projection_dim=32, pos_embed_max_size=8).to(backend.device)
    inputs = [normal(*shape, device=backend.device).float() for shape in ((1, 16, 8, 8), (1, 8, 32), (1, 32), (1,))]
    ltt.convert(model.eval(), INT4).add_adapter(peft.LoraConfig(target_modules=["to_q"], init_lora_weights=False))
    expected = model(*inputs).sample
    model.fuse_lora()
    model.unload_lora()
    model.save_pretrained(tmp_path)
    filled = ltt.fill(kind.from_config(model.config), tmp_path, backend.device).eval()
    assert quantized_in(filled).keys() == quantized_in(model).keys() != set()
    for each in (model, filled):
        assert_close(each(*inputs).sample, expected, 1e-4)


def test_generating_leaves_transformers_own_attention_in_place():
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    model, names = ltt.convert(made(LLAMA), INT4), []
    model.register_forward_hook(lambda *_: names.append(model.config._attn_implementation))
    model.generate(TOKENS, max_new_tokens=1)
    assert names == ["pycublaslt"] and model.config._attn_implementation == "sdpa"
    assert transformers.AttentionInterface()["sdpa"] is sdpa_attention_forward


@pytest.mark.parametrize("loader", ["plug-in", "from_pretrained"])
def test_a_quantized_checkpoint_takes_a_new_classification_head(backend, tmp_path, loader):
    original, kind = made(LLAMA), transformers.LlamaForSequenceClassification
    (saved := ltt.convert(copy.deepcopy(original), INT4)).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="lacks score.weight"):
        if loader == "plug-in":
            model = kind.from_pretrained(tmp_path, device_map=backend.device, num_labels=3)
        else:
            model = ltt.from_pretrained(tmp_path, backend.device, model_class=kind, num_labels=3)
    head = model.score.weight
    assert head.requires_grad and head.shape == (3, 64) and 0.01 < head.std() < 0.04 and len(quantized_in(model)) == 14
    features = twin_of(original, saved).model(TOKENS).last_hidden_state[:, -1]
    assert_close(model(TOKENS.to(backend.device)).logits, features @ head.double().cpu().T, 1e-4)


def test_a_checkpoint_of_the_same_task_that_lacks_its_head_raises(tmp_path):
    model = ltt.convert(made("RobertaForSequenceClassification"), INT4)
    del model.classifier.out_proj
    ltt.save_model(model, tmp_path)
    with pytest.raises(lt.CheckpointError, match="lacks 2 of the model's tensors"):
        ltt.from_pretrained(tmp_path, "cpu")


def flops(model, x):
    with FlopCounterMode(display=False) as counter:
        model(x).sum().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("policy", [None, INT4], ids=["dense", "int4"])
def test_flops_are_counted_as_for_torchs_layer(backend, policy):
    stock = torch.nn.Linear(64, 48, device=backend.device)
    stock.weight.requires_grad_(policy is None)
    x = normal(2, 5, 64, device=backend.device, dtype=torch.float32).requires_grad_()
    assert flops(ltt.convert(copy.deepcopy(stock), policy), x) == flops(stock, x) == (2 if policy else 3) * 61440


def test_a_fused_model_has_the_flops_of_the_stock_one():
    """The counter's global hooks make the blocks run their original code, whose operators have formulas."""
    stock = made(LLAMA)
    fused = ltt.fuse(ltt.convert(copy.deepcopy(stock)))
    assert flops(lambda x: fused(x, labels=x).loss, TOKENS) == flops(lambda x: stock(x, labels=x).loss, TOKENS) > 0


def test_the_flops_of_experts_are_those_of_the_routed_tokens():
    experts = ltt.convert(released_models.moe(), INT4).model.layers[0].mlp.experts
    x, ids = normal(5, 32).float().requires_grad_(), torch.tensor([[0, 1]] * 5)
    forward = 2 * 10 * 3 * 32 * 32
    assert flops(lambda x: experts(x, ids, torch.ones(5, 2)), x) == 3 * forward


@pytest.mark.parametrize("policy", [None, INT4], ids=["dense", "int4"])
def test_a_jagged_input_keeps_its_sequences_and_gets_its_gradient(backend, policy):
    layer = ltt.convert(torch.nn.Linear(64, 64, device=backend.device), policy)
    weight = (layer.weight.dequantize() if policy else layer.weight.detach()).double()
    values = normal(9, 64, device=backend.device, dtype=torch.float32).requires_grad_()
    x = torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 2, 9], device=backend.device))
    y = layer(x) + x  # which needs the same jagged size
    assert_close(y.values(), values.double() @ weight.T + layer.bias.double() + values.double(), 1e-5)
    assert_close(torch.autograd.grad(y.values().sum(), values)[0], (weight.sum(0) + 1).expand(9, 64), 1e-5)


def test_repr_and_summary_show_the_precision():
    model = ltt.convert(torch.nn.Linear(64, 48), precision=lt.AMPConfig("fp8", fast_accumulation=True))
    assert "precision=fp8 + fast accumulation" in repr(model)
    assert "precision: fp8 + fast accumulation" in ltt.summary(model)
    assert "precision" not in repr(ltt.convert(model)) + ltt.summary(model)
