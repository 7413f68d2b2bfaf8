"""Plain `generate` on a model from the plug-in: its decode step, what that recognises, and its fall-backs."""

import copy
import logging
import sys

import pytest

import pycublaslt as lt

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

import pycublaslt.torch as ltt  # noqa: E402
from pycublaslt.torch.fusion.blocks import fused_mixtures, plan_of  # noqa: E402
from pycublaslt.transformers import PycublasltConfig, decoding, graph_decode, static_cache, stepper  # noqa: E402
from pycublaslt.transformers.step_inputs import HostPositions  # noqa: E402
from tests.support.families import TEXT, TOKENS  # noqa: E402
from tests.support.tensors import assert_close  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:fuse ", "ignore:PycublasltConfig ")

BASE = TEXT | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
WINDOW = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
LINEAR = {
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
LINEAR |= {"layer_types": ["linear_attention", "full_attention"]}
EXPERTS = {"moe_intermediate_size": 64, "num_experts_per_tok": 4}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
GROUPS = {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
# By model type: its settings, and how many attention modules and MoE blocks run on the kernels.
MODELS = {
    "llama": ({}, 2, 0),
    "mistral": ({"sliding_window": 9}, 2, 0),
    "qwen3": ({}, 2, 0),
    "gemma2": (
        WINDOW | {"attn_logit_softcapping": 2.0, "attn_implementation": "eager", "query_pre_attn_scalar": 8},
        2,
        0,
    ),
    "gemma3_text": (WINDOW, 2, 0),
    "gemma3n_text": (
        {
            "num_hidden_layers": 4,
            "num_kv_shared_layers": 2,
            "sliding_window": 9,
            "layer_types": 2 * WINDOW["layer_types"],
        }
        | {
            "vocab_size_per_layer_input": 96,
            "hidden_size_per_layer_input": 32,
            "activation_sparsity_pattern": [0.0] * 4,
        },
        0,
        0,
    ),
    "glm4": ({}, 2, 0),
    "cohere": ({"hidden_size": 128}, 2, 0),
    "phi3": ({"head_dim": 16, "original_max_position_embeddings": 128, "rope_parameters": LONGROPE}, 2, 0),
    "olmo2": ({}, 0, 0),
    "qwen3_moe": (EXPERTS | {"num_experts": 16, "norm_topk_prob": True}, 2, 2),
    "mixtral": ({"num_local_experts": 8}, 2, 2),
    "gpt_oss": (WINDOW | {"num_local_experts": 8}, 2, 2),
    "glm4_moe": (EXPERTS | GROUPS | {"routed_scaling_factor": 2.5}, 2, 1),
    "deepseek_v3": (EXPERTS | GROUPS | LATENT | {"num_key_value_heads": 4, "head_dim": 16}, 0, 1),
    "qwen3_5_text": (LINEAR, 1, 0),
    "qwen3_next": (LINEAR | EXPERTS | {"num_experts": 16, "shared_expert_intermediate_size": 64}, 1, 2),
    "lfm2": ({"layer_types": ["conv", "full_attention"], "head_dim": 16}, 1, 0),
    "granitemoehybrid": (MAMBA | {"layer_types": ["mamba", "attention"], "num_local_experts": 8}, 1, 2),
    "nemotron_h": (
        {
            "layers_block_type": ["mamba", "attention"],
            "mamba_num_heads": 8,
            "mamba_head_dim": 16,
            "n_groups": 1,
            "chunk_size": 8,
        },
        1,
        0,
    ),
}
# With these, no token is so close to a tie between two experts that rounding to 16 bits could break it.
SEEDS = {"qwen3_moe": 12, "granitemoehybrid": 2, "gpt_oss": 10, "qwen3_next": 11}
MASK = torch.tensor([[1] * 7, [0] * 3 + [1] * 4])


@pytest.fixture(autouse=True)
def short_warm_up(monkeypatch):
    monkeypatch.setattr("pycublaslt.transformers.quantizer._WARM_ROWS", 1)


@pytest.fixture
def any_device(monkeypatch):
    """The CPU has no graphs, so by default it keeps transformers' loop. This makes it run the GPU's loop."""
    why_not = decoding._why_not_by_default
    monkeypatch.setattr(
        decoding, "_why_not_by_default", lambda model: None if "not on a GPU" in str(why_not(model)) else why_not(model)
    )


def loaded(kind, device, dtype=torch.float32, seed=0, **options):
    torch.manual_seed(seed)
    settings = copy.deepcopy(BASE | MODELS[kind][0])
    attention = settings.pop("attn_implementation", None)
    dense = transformers.AutoModelForCausalLM.from_config(config := transformers.AutoConfig.for_model(kind, **settings))
    weights = {name: each + torch.randn(each.shape) / 20 for name, each in dense.state_dict().items()}
    if config.tie_word_embeddings:
        del weights["lm_head.weight"]
    options = {
        "quantization_config": PycublasltConfig(lt.PerGroupInt4(32), **options),
        "attn_implementation": attention,
    }
    return type(dense).from_pretrained(
        None, config=config, state_dict=weights, device_map=device, dtype=dtype, **options
    )


def generate(model, tokens=TOKENS, mask=MASK, **options):
    torch.manual_seed(3)
    options = {"max_new_tokens": 8, "eos_token_id": None} | options
    return model.generate(tokens.to(model.device), attention_mask=mask.to(model.device), **options)


def step_logits(model, *inputs, **options):
    """Returns the logits of each step, on tokens that do not depend on them."""
    options |= {"prefix_allowed_tokens_fn": lambda row, tokens: [3 + row + 5 * len(tokens) % 80]}
    return torch.stack(generate(model, *inputs, return_dict_in_generate=True, output_logits=True, **options).logits)


def stock(model, run, *inputs, **options):
    """Runs `generate` or `step_logits` with transformers' own loop."""
    model.hf_quantizer.quantization_config.graph = False
    try:
        return run(model, *inputs, **options)
    finally:
        model.hf_quantizer.quantization_config.graph = True


def fused_attention(model):
    plans = filter(None, map(plan_of, model.modules()))
    return sum(call.is_recognised() for plan in plans for call in plan.attention.values())


def under_a_graph(model):
    return ltt.summary(model).endswith("generate decodes under a CUDA graph.")


@pytest.mark.parametrize("kind", MODELS)
def test_a_family_gives_the_unfused_models_logits(backend, any_device, kind):
    """On a GPU only 16 bits reach the kernels, so the limit is the error that the unfused model has in 16 bits."""
    dtype = torch.float16 if backend.device == "cuda" else torch.float32
    model, one = loaded(kind, backend.device, dtype, SEEDS.get(kind, 0)), (TOKENS[:1, :1], MASK[:1, :1])
    unfused = loaded(kind, backend.device, dtype, SEEDS.get(kind, 0), fuse=False, graph=False)
    exact = copy.deepcopy(unfused).cpu().dequantize(torch.float32).float()
    for inputs, options in (((), {}), (one, {"max_new_tokens": 20})):
        found, plain, expected = (step_logits(each, *inputs, **options).cpu() for each in (model, unfused, exact))
        assert_close(found, expected, max(1e-4, 3 * float((plain - expected).abs().max() / expected.std())))
        assert (found - expected).norm() < 0.01 * expected.norm() and under_a_graph(model)
    assert (fused_attention(model), len(fused_mixtures(model))) == MODELS[kind][1:]


@pytest.mark.parametrize("kind", ["qwen3", "olmo2"])
def test_the_unused_cache_is_never_read(backend, any_device, kind, monkeypatch):
    model, extended = loaded(kind, backend.device, torch.bfloat16), static_cache._extended
    expected = step_logits(model, max_new_tokens=30)

    def poisoned(states, length, capacity):
        stacked = extended(states, length, capacity)
        stacked[..., length:, :] = torch.nan
        return stacked

    monkeypatch.setattr(static_cache, "_extended", poisoned)
    monkeypatch.setattr(stepper, "_GRANULE", 4), monkeypatch.setattr(stepper, "_LEAST_GROWTH", 4)
    assert torch.equal(step_logits(model, max_new_tokens=30), expected)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.1, "num_return_sequences": 2},
        {"repetition_penalty": 1.5, "min_new_tokens": 3, "eos_token_id": list(range(3, 70))},
        {
            "do_sample": True,
            "eos_token_id": list(range(3, 30)),
            "stopping_criteria": [lambda t, *_, **__: t[:, -1] > 80],
        },
        {"num_beams": 2},
        {"use_cache": False},
        {"do_sample": True, "typical_p": 0.8},
    ],
    ids=["greedy", "sampling", "penalty", "criteria", "beams", "no cache", "another processor"],
)
def test_a_seed_gives_the_tokens_of_transformers_own_loop(backend, any_device, options):
    model = loaded("llama", backend.device)
    assert torch.equal(generate(model, **options), stock(model, generate, **options))


@pytest.mark.parametrize("kind", ["qwen3_moe", "lfm2"])
def test_calls_in_a_row_with_a_static_cache_and_in_inference_mode(backend, any_device, kind):
    with torch.inference_mode():
        model = loaded(kind, backend.device)
        expected = generate(model)
        for _ in range(2):
            assert torch.equal(generate(model, cache_implementation="static"), expected) and under_a_graph(model)
    assert torch.equal(stock(model, generate), expected)


def test_a_callback_changes_a_processor(backend, any_device):
    def run(model):
        warper = transformers.TemperatureLogitsWarper(0.01)
        heating = [lambda tokens, *_, **__: setattr(warper, "temperature", 50.0) or tokens[:, -1] < 0]
        return generate(model, do_sample=True, logits_processor=[warper], stopping_criteria=heating)

    model = loaded("llama", backend.device)
    assert torch.equal(run(model), stock(model, run))


def test_a_compiled_module_keeps_the_loop_of_transformers(any_device):
    model = loaded("llama", "cpu")
    model.model.norm.compile(backend="eager")
    assert "compiled modules" in ltt.summary(model)


def test_assisted_decoding(backend, any_device):
    model, one = loaded("llama", backend.device), (TOKENS[:1], MASK[:1])
    assert torch.equal(generate(model, *one, assistant_model=loaded("qwen3", backend.device)), generate(model, *one))


@pytest.mark.parametrize("kind", ["qwen3_5_text", "lfm2"])
def test_a_hybrid_leaves_its_cache_at_the_last_token(backend, any_device, kind):
    model, one = loaded(kind, backend.device), (TOKENS[:1], MASK[:1])
    options = {"eos_token_id": int(generate(model, *one)[0, -3]), "return_dict_in_generate": True}
    results = generate(model, *one, **options), stock(model, generate, *one, **options)
    caches = [next(each for each in result.values() if isinstance(each, transformers.Cache)) for result in results]
    assert_close(*(cache.layers[0].conv_states[0] for cache in caches), 1e-4)
    assert_close(*(cache.layers[1].keys for cache in caches), 1e-4)


def test_the_summary_and_the_log_say_why_there_is_no_graph(backend, any_device, caplog):
    model, seen = loaded("llama", backend.device), []
    with caplog.at_level(logging.INFO, "pycublaslt"), model.model.norm.register_forward_hook(lambda *_: seen.append(1)):
        generate(model)
        assert "does not serve a model with hooks" in ltt.summary(model)
    assert len(seen) == 8 and "hooks" in caplog.text
    generate(model)
    assert under_a_graph(model)
    assert "graph=False" in ltt.summary(loaded("llama", backend.device, graph=False))
    assert not PycublasltConfig.from_dict(PycublasltConfig(graph=False).to_dict()).graph


def test_the_cpu_keeps_the_loop_of_transformers():
    assert "not on a GPU" in ltt.summary(loaded("llama", "cpu"))


def test_no_memory_for_the_cache(backend, any_device, monkeypatch):
    model = loaded("qwen3_5_text", backend.device)
    expected = generate(model)

    def exhausted(*_):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr(static_cache, "_extended", exhausted)
        assert torch.equal(generate(model), expected) and "OutOfMemoryError" in ltt.summary(model)
        with pytest.raises(torch.OutOfMemoryError):
            generate(model, custom_generate=graph_decode)
    assert torch.equal(generate(model), expected) and under_a_graph(model)


@pytest.mark.gpu
def test_a_step_that_cannot_be_recorded_runs_without_a_graph():
    model = loaded("llama", "cuda", torch.float16)
    expected, norm = step_logits(model), type(model.model.norm)
    model.model.norm.__class__ = type(
        "Waiting", (norm,), {"forward": lambda self, x: norm.forward(self, x) * bool(x.any())}
    )
    assert torch.equal(step_logits(model), expected) and "a CUDA graph cannot hold" in ltt.summary(model)


def test_after_gradient_checkpointing_with_an_adapter(backend, any_device):
    peft = pytest.importorskip("peft")
    inner = loaded("llama", backend.device)
    model = peft.get_peft_model(inner, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.gradient_checkpointing_enable()
    model.train()(TOKENS.to(model.device), labels=TOKENS.to(model.device)).loss.backward()
    found = step_logits(model.eval())
    assert under_a_graph(model)
    assert_close(found, stock(inner, lambda _: step_logits(model)), 1e-4)


def rotated_backwards(x):
    return torch.cat((x[..., x.shape[-1] // 2 :], -x[..., : x.shape[-1] // 2]), dim=-1)


def rotated_unless_two(x):
    rotated = torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), dim=-1)
    return -rotated if x.shape[0] == 2 else rotated


def rotated_unless_float64(x):
    rotated = torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), dim=-1)
    return rotated if x.dtype == torch.float64 else -rotated


def code_of(model):
    return sys.modules[type(model).__module__]


CHANGES = {
    "the scale": lambda model, _: setattr(model.model.layers[0].self_attn, "scaling", 3.0),
    "a norm's gain": lambda model, _: model.model.layers[0].self_attn.k_norm.weight.data.mul_(-2),
    "a norm's epsilon": lambda model, _: setattr(model.model.layers[0].self_attn.q_norm, "variance_epsilon", 9.0),
    "the rotation": lambda model, patch: patch.setattr(code_of(model), "rotate_half", rotated_backwards),
    "a branch on the batch": lambda model, patch: patch.setattr(code_of(model), "rotate_half", rotated_unless_two),
    "a branch on the dtype": lambda model, patch: patch.setattr(code_of(model), "rotate_half", rotated_unless_float64),
    "the router's weight": lambda model, _: model.model.layers[0].mlp.gate.weight.data.neg_(),
    "the number of experts": lambda model, _: setattr(model.model.layers[0].mlp.gate, "top_k", 1),
    "renormalising": lambda model, _: setattr(model.model.layers[0].mlp.gate, "norm_topk_prob", False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_attention_or_to_the_router_is_followed(backend, any_device, change, monkeypatch):
    dtype, limit = (torch.float16, 0.02) if backend.device == "cuda" else (torch.float32, 1e-4)
    model, unfused = (loaded("qwen3_moe", backend.device, dtype, fuse=each, graph=each) for each in (True, False))
    before = step_logits(model)
    for each in (model, unfused):
        CHANGES[change](each, monkeypatch)
    assert_close(after := step_logits(model), step_logits(unfused), limit)
    assert (after - before).abs().max() > 3 * limit * before.std()


def test_heads_that_are_pruned_after_a_call(backend, any_device):
    models = [loaded("llama", backend.device, torch.float16, fuse=each, graph=each) for each in (True, False)]
    for model in models:
        step_logits(model)
        attention = model.model.layers[0].self_attn
        queries, output = attention.q_proj.weight.dequantize()[:64], attention.o_proj.weight.dequantize()[:, :64]
        attention.q_proj, attention.o_proj = (
            ltt.Linear.from_weight(lt.quantize(each.half(), lt.PerGroupInt4(32))).eval() for each in (queries, output)
        )
        attention.num_key_value_groups = 1
    assert_close(*map(step_logits, models), 0.02)


def test_the_host_answers_only_tests_of_the_largest_position():
    host = HostPositions(9)
    positions = host.watched(torch.tensor([[3], [4]]))  # which differ, to show whose answer it is
    assert torch.max(positions) + 1 > 8 and not torch.max(positions) > 10 and not torch.min(positions) + 1 > 8
    assert type(positions[..., None]) is torch.Tensor and torch.where(torch.max(positions) > 8, 1, 0) == 0
    assert host.answers_hold()
    host.largest = 11
    assert not host.answers_hold()


@pytest.mark.parametrize("length", [100, 124, 140])
def test_longrope_before_across_and_after_its_switch(backend, any_device, length):
    model, tokens = loaded("phi3", backend.device), torch.arange(length)[None] % 90 + 3
    inputs = tokens, torch.ones_like(tokens)
    assert_close(step_logits(model, *inputs), stock(model, step_logits, *inputs), 1e-4)
