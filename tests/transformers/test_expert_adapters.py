"""PEFT's LoRA on quantized experts, against PEFT on the dequantized model in float64."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest

import pycublaslt as lt

torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")
pytest.importorskip("transformers")

import pycublaslt.torch as ltt  # noqa: E402
from tests.transformers.test_mixtures import INT4, assert_near, mixtures_in, small  # noqa: E402

BOTH = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
CASES = {
    "all-linear": ("Mixtral", {"target_modules": "all-linear"}),
    "projections": ("Qwen3Moe", {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]}),
    "down alone": ("Mixtral", {"target_modules": [], "target_parameters": ["experts.down_proj"], "use_rslora": True}),
    "gpt-oss": ("GptOss", BOTH),
    "Llama 4": ("Llama4Text", BOTH),
}
pytestmark = pytest.mark.filterwarnings("ignore:fuse ", "ignore:.* leaves these", "ignore:Unsupported layer type")


def pair(family, device, dtype=torch.float32, policy=INT4, inner=48):
    """Returns a quantized model, and its dense twin."""
    twin = small(family, intermediate_size=inner, moe_intermediate_size=inner, intermediate_size_mlp=64).to(dtype)
    model = ltt.convert(copy.deepcopy(twin).to(device), policy)
    for name, weight in model.named_parameters():
        twin.get_parameter(name).data = (
            weight.dequantize() if isinstance(weight, lt.QuantizedWeight) else weight.data
        ).cpu()
    return model, twin.double()


def adapted(family, options, device, folder, **others):
    """Returns both with one adapter, which was made on the dense model."""
    model, twin = pair(family, device, **others)
    twin = peft.get_peft_model(twin, peft.LoraConfig(r=4, **options)).double()
    for name, parameter in twin.named_parameters():
        if "lora_" in name:
            parameter.data = torch.randn(parameter.shape).double() / 8
    twin.save_pretrained(folder)
    return peft.PeftModel.from_pretrained(model, folder, is_trainable=True).eval(), twin.eval()


def logits(model, length=24):
    tokens = torch.arange(length)[None] * 7 % 61
    return model(tokens.to(model.device)).logits.cpu().double()


def gradients(model, length):
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    return dict(zip(trained, torch.autograd.grad(logits(model, length).square().mean(), [*trained.values()])))


@pytest.mark.parametrize("case", CASES)
def test_an_adapter_made_on_the_dense_model_loads_and_has_its_gradients(backend, case, tmp_path):
    model, twin = adapted(*CASES[case], backend.device, tmp_path)
    assert mixtures_in(model)
    for length in (1, 24, 400):  # for tiles of 1, 4 and 64 rows
        assert_near(logits(model, length), logits(twin, length), 1e-4)
        found, expected = gradients(model, length), gradients(twin, length)
        assert found.keys() == expected.keys() and any("experts" in name for name in found)
        for name, exact in expected.items():
            assert ((found[name].cpu() - exact).abs() <= 1e-3 * exact.abs().max() + 1e-6).all(), name
    with model.disable_adapter(), twin.disable_adapter():
        assert_near(logits(model), logits(twin), 1e-4)


@pytest.mark.parametrize(("policy", "inner"), [(INT4, 48), (lt.PerChannelFp8(), 35)], ids=str)
def test_in_16_bits_and_with_ids_that_name_no_expert(backend, policy, inner, tmp_path):
    options = {"dtype": torch.bfloat16, "policy": policy, "inner": inner}
    models, results = adapted("Mixtral", BOTH, backend.device, tmp_path, **options), []
    x, (weights, ids) = torch.randn(200, 64).bfloat16(), torch.rand(200, 5).topk(2)
    for model in models:
        own_ids, own_weights, experts = ids.clone(), weights.clone(), model.base_model.model.model.layers[0].mlp.experts
        if mixtures_in(model):
            own_ids[3], own_ids[5, 0], own_weights[3], own_weights[5, 0] = -1, 5, torch.nan, torch.nan
        else:
            own_weights[3] = own_weights[5, 0] = 0
        own_x = x.to(model.device, model.dtype).requires_grad_()
        y = experts(own_x, own_ids.to(model.device), own_weights.to(model.device))
        trained = [each for each in experts.parameters() if each.requires_grad]
        results.append([y, *torch.autograd.grad(y, [own_x, *trained], x.to(y))])
    for found, exact in zip(*results, strict=True):
        assert ((found.cpu() - exact).abs() <= 0.02 * exact.abs().max()).all()


def test_it_trains_under_checkpointing_and_what_it_saves_loads_on_the_dense_model(backend, tmp_path):
    model, twin = pair("Mixtral", backend.device)
    model = peft.get_peft_model(peft.prepare_model_for_kbit_training(model), peft.LoraConfig(**BOTH)).train()
    tokens, losses = torch.arange(40, device=backend.device)[None], []
    optimizer = torch.optim.Adam(
        [each for name, each in model.named_parameters() if "experts" in name and "lora" in name], 0.01
    )
    for _ in range(16):
        with torch.autocast(backend.device, torch.bfloat16):
            losses.append(model(tokens, labels=tokens).loss)
        losses[-1].backward(), optimizer.step(), model.zero_grad()
    assert losses[-1] < 0.8 * losses[0] and mixtures_in(model)
    model.eval().save_pretrained(tmp_path)
    assert_near(logits(model), logits(peft.PeftModel.from_pretrained(twin, tmp_path).double().eval()), 1e-4)


@pytest.mark.parametrize("case", ["all-linear", "down alone", "gpt-oss", "Llama 4"])
@pytest.mark.parametrize("merge", [ltt.merge_lora, lambda model: model.merge_and_unload()], ids=["ours", "PEFT's"])
def test_merging(backend, case, merge, tmp_path):
    model, twin = adapted(*CASES[case], backend.device, tmp_path)
    merged = merge(model)
    assert not mixtures_in(merged) and not any(
        "lora" in name or each.requires_grad for name, each in merged.named_parameters()
    )
    assert_near(logits(merged), logits(twin), 1e-4)


@pytest.mark.parametrize("case", ["down alone", "gpt-oss"])
def test_merging_and_quantizing_again(backend, case, tmp_path):
    model, twin = adapted(*CASES[case], backend.device, tmp_path)
    with pytest.warns(UserWarning, match=r"moved them 0\.0\d times"):
        (experts,) = mixtures_in(ltt.merge_lora(model, lt.PerChannelInt8()))
    exact = twin.merge_and_unload().model.layers[0].mlp.experts
    for name, weight in experts.quantized_weights().items():
        assert (
            (weight.dequantize().cpu() - getattr(exact, name)).abs() <= getattr(exact, name).abs().max() / 250
        ).all()


def test_a_fused_model_generates_with_its_adapter_as_it_now_is(backend, tmp_path):
    model, twin = pair("Qwen3Moe", backend.device)
    prompt, options = torch.arange(3, 12)[None], {"max_new_tokens": 12, "do_sample": False}

    def tokens():
        found = model.generate(prompt.to(backend.device), **options).cpu()
        assert torch.equal(found, twin.generate(prompt, **options))
        return found.tolist()

    ltt.fuse(model)
    plain = tokens()
    twin = peft.get_peft_model(twin, peft.LoraConfig(**BOTH, init_lora_weights=False, lora_alpha=64)).double().eval()
    for name, parameter in twin.named_parameters():
        if "experts" in name and "lora_B" in name:
            parameter.data *= 4
    twin.save_pretrained(tmp_path)
    model = peft.PeftModel.from_pretrained(model, tmp_path)
    assert (first := tokens()) != plain
    for module in (*model.modules(), *twin.modules()):
        if isinstance(module, peft.tuners.lora.ParamWrapper):
            module.set_scale("default", -4)
    assert tokens() != first
    with model.disable_adapter(), twin.disable_adapter():
        assert tokens() == plain


def test_adapted_experts_compile_as_one_graph(tmp_path):
    experts = adapted("GptOss", BOTH, "cpu", tmp_path)[0].base_model.model.model.layers[0].mlp.experts
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    for tokens in (5, 60):
        x, (weights, ids) = torch.randn(tokens, 64, requires_grad=True), torch.rand(tokens, 5).topk(2)
        found, expected = (each(x, ids, weights) for each in (compiled, experts))
        assert torch.equal(found, expected)
        assert torch.allclose(*(torch.autograd.grad(each.sum(), x)[0] for each in (found, expected)), atol=1e-4)


def test_threads_share_adapted_experts(tmp_path):
    model = adapted("Mixtral", BOTH, "cpu", tmp_path)[0]
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(logits, [model] * 24)
    assert all(torch.equal(each, first) for each in (*others, logits(model)))


def test_converting_a_model_that_has_its_adapters_leaves_those_to_train():
    model = peft.get_peft_model(small("Mixtral"), peft.LoraConfig(**BOTH, init_lora_weights=False))
    expected = gradients(model, 24)
    found = gradients(ltt.convert(model, lt.PerChannelInt8()), 24)
    assert mixtures_in(model) and found.keys() == expected.keys()
    assert all((found[name] - each).norm() < 0.1 * each.norm() for name, each in expected.items())
