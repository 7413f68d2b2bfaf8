"""`graph_decode` gives what `generate` gives. On the CPU it runs the same loop and cache, without a graph."""

import copy
import functools
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

import pycublaslt as lt

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

import pycublaslt.torch as ltt  # noqa: E402
from pycublaslt.transformers import graph_decode, stepper  # noqa: E402
from tests.support.families import DECODERS, FAMILIES, TOKENS, made, twin_of  # noqa: E402
from tests.support.tensors import assert_close  # noqa: E402

LLAMA, INT4 = "LlamaForCausalLM", lt.PerGroupInt4(32)
PADDED = {"input_ids": TOKENS, "attention_mask": torch.tensor([[1] * 7, [0] * 3 + [1] * 4])}
ENDLESS = {"max_new_tokens": 12, "eos_token_id": None}
WITH_LOGITS = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}


def fused(family, device, **changes):
    with warnings.catch_warnings(action="ignore"):
        return ltt.fuse(ltt.convert(made(family, **changes).to(device), INT4, skip=()))


def generate(model, **options):
    torch.manual_seed(3)
    return model.generate(**{k: v.to(model.device) if isinstance(v, torch.Tensor) else v for k, v in options.items()})


def assert_same(model, **options):
    expected = generate(model, **options, **WITH_LOGITS)
    found = generate(model, **options, **WITH_LOGITS, custom_generate=graph_decode)
    assert torch.equal(found.sequences, expected.sequences) and found.keys() == expected.keys()
    assert_close(torch.stack(found.logits), torch.stack(expected.logits), 1e-4)
    torch.testing.assert_close(found.scores, expected.scores, rtol=1e-3, atol=1e-3)
    return found, expected


@pytest.fixture
def llama(backend):
    return fused(LLAMA, backend.device)


@pytest.mark.parametrize("family", [*DECODERS, "LlavaForConditionalGeneration", "Qwen2_5_VLForConditionalGeneration"])
def test_a_family_gives_the_same_or_is_refused(backend, family):
    model, inputs = fused(family, backend.device), PADDED if family in DECODERS else FAMILIES[family][1]
    indexes_with_a_list = backend.device == "cuda" and family == "FalconForCausalLM"
    if model._can_compile_fullgraph and "Mamba" not in family and not indexes_with_a_list:
        assert_same(model, **inputs, **ENDLESS)
    else:
        with pytest.raises(lt.UnsupportedError, match="leave out custom_generate"):
            generate(model, **inputs, **ENDLESS, custom_generate=graph_decode)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("window", [4, 10])
def test_sliding_windows(backend, window, attention):
    model = fused("Gemma3ForCausalLM", backend.device, sliding_window=window, attn_implementation=attention,
                  layer_types=["sliding_attention", "full_attention"])  # fmt: skip
    assert_same(model, **PADDED, **ENDLESS)
    assert_same(model, **PADDED, **ENDLESS, cache_implementation="static", disable_compile=True)


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.9, "num_return_sequences": 2},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "bad_words_ids": [[5]], "min_new_tokens": 3},
        {"prefix_allowed_tokens_fn": lambda row, tokens: [3 + row, 40 + len(tokens)]},
        {"max_new_tokens": 1},
        {"max_new_tokens": 2, "prefill_chunk_size": 3},
    ],
    ids=["sampling", "processors", "constrained", "one token", "chunked"],
)
def test_options(llama, options):
    assert_same(llama, **PADDED, **ENDLESS | options)


def test_a_prompt_of_embeddings(llama):
    assert_same(llama, inputs_embeds=llama.get_input_embeddings()(TOKENS.to(llama.device)).detach(), **ENDLESS)


class Watcher(transformers.StoppingCriteria):
    """A streamer, a logits processor and a stopping criterion that note all that they are given."""

    def __init__(self):
        self.seen = []

    def put(self, tokens):
        self.seen.append(("put", tokens.device.type, tokens.tolist()))

    def end(self):
        self.seen.append("end")

    def process(self, tokens, scores):
        self.seen.append(("process", tokens.tolist()))
        return scores

    def __call__(self, tokens, scores):
        self.seen.append(("stop?", tokens.tolist()))
        return torch.zeros(len(tokens), dtype=torch.bool, device=tokens.device)


def test_sequences_end_apart_and_nothing_hears_of_a_token_too_many(llama):
    options = PADDED | ENDLESS | {"do_sample": True}
    endless = generate(llama, **options)
    options["eos_token_id"], runs = [int(endless[0, 9]), int(endless[1, 12])], []
    for loop in (None, graph_decode):
        watcher = Watcher()
        watching = {"streamer": watcher, "logits_processor": [watcher.process], "stopping_criteria": [watcher]}
        tokens = generate(llama, **options, **watching, custom_generate=loop)
        runs.append((tokens.tolist(), watcher.seen, float(torch.rand((), device=llama.device))))
    assert runs[0] == runs[1] and tokens.shape[1] <= 13 and 0 in tokens[:, -1]


def test_a_conversation_continues_from_its_cache(llama):
    name = next(
        key for key in generate(llama, inputs=TOKENS, **ENDLESS, return_dict_in_generate=True) if key != "sequences"
    )
    first, expected = assert_same(llama, inputs=TOKENS, **ENDLESS)
    assert first[name].get_seq_length() == expected[name].get_seq_length() == 18
    more = {"inputs": torch.cat([first.sequences.cpu(), TOKENS], 1), **ENDLESS}
    more["attention_mask"] = torch.ones_like(more["inputs"])
    assert torch.equal(
        generate(llama, **more, **{name: first[name]}, custom_generate=graph_decode), generate(llama, **more)
    )
    assert first[name].get_seq_length() == 37


def test_the_cache_grows_during_a_long_answer(llama, monkeypatch):
    monkeypatch.setattr(stepper, "_GRANULE", 4), monkeypatch.setattr(stepper, "_LEAST_GROWTH", 4)
    assert_same(llama, **PADDED, **ENDLESS | {"max_new_tokens": 30})


def test_a_new_dynamic_cache_is_filled(llama):
    name = next(key for key in generate(llama, **PADDED, **ENDLESS, return_dict_in_generate=True) if key != "sequences")
    caches = [transformers.DynamicCache(), transformers.DynamicCache()]
    runs = [
        generate(llama, **PADDED, **ENDLESS, **{name: c}, custom_generate=loop)
        for c, loop in zip(caches, (None, graph_decode))
    ]
    assert torch.equal(*runs)
    assert_close(caches[1].layers[1].keys[0], caches[0].layers[1].keys[0], 1e-4)


def test_no_step_runs_beyond_the_last_position(backend):
    model = fused("GPT2LMHeadModel", backend.device, n_positions=16)
    stop = [lambda tokens, *_, **__: torch.full((2,), tokens.shape[1] >= 17, device=tokens.device)]
    found, _ = assert_same(model, inputs=TOKENS, **ENDLESS | {"max_new_tokens": 100}, stopping_criteria=stop)
    assert found.sequences.shape[1] == 17


@pytest.mark.parametrize("new_tokens", [4, 5, 6, 12])
def test_phi3_starts_a_new_cache_at_its_original_context_length(backend, new_tokens):
    model = fused("Phi3ForCausalLM", backend.device, original_max_position_embeddings=10)
    runs = assert_same(model, **PADDED, **ENDLESS | {"max_new_tokens": new_tokens})
    name = next(key for key, value in runs[0].items() if isinstance(value, transformers.Cache))
    assert runs[0][name].get_seq_length() == runs[1][name].get_seq_length()


def test_a_streamer_works_through_a_partial(llama):
    watchers = Watcher(), Watcher()
    for watcher, loop in zip(watchers, (None, functools.partial(functools.partial(graph_decode)))):
        generate(llama, **PADDED, **ENDLESS, streamer=watcher, custom_generate=loop)
    assert watchers[0].seen == watchers[1].seen and watchers[1].seen[-1] == "end"


def test_global_hooks_and_prompt_learning_are_refused():
    model = made(LLAMA)
    with (
        torch.nn.modules.module.register_module_forward_hook(lambda *_: None),
        pytest.raises(lt.UnsupportedError, match="hooks"),
    ):
        model.generate(TOKENS, **ENDLESS, custom_generate=graph_decode)
    peft = pytest.importorskip("peft")
    tuned = peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)).eval()
    with pytest.raises(lt.UnsupportedError, match="prompt learning"):
        tuned.generate(**PADDED, **ENDLESS, custom_generate=graph_decode)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_dense_experts(backend, dtype):
    config = transformers.Qwen3MoeConfig(
        **FAMILIES["Qwen3ForCausalLM"][0], num_experts=2, num_experts_per_tok=2, moe_intermediate_size=64
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).to(backend.device).eval()
    forced = {"prefix_allowed_tokens_fn": lambda row, tokens: [3 + len(tokens)]}
    runs = [
        generate(model, **PADDED, **ENDLESS, **WITH_LOGITS, **forced, custom_generate=loop)
        for loop in (graph_decode, None)
    ]
    assert_close(*(torch.stack(each.logits) for each in runs), 1e-4 if dtype is torch.float32 else 0.05)


def test_an_adapter_can_be_switched_off(llama):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(llama, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)).eval()
    adapted = assert_same(model, **PADDED, **ENDLESS)[0]
    with model.disable_adapter():
        assert not torch.equal(assert_same(model, **PADDED, **ENDLESS)[0].sequences, adapted.sequences)


def test_threads_share_a_model(llama):
    prompts = [(TOKENS + 7 * index).to(llama.device) for index in range(6)]
    expected = [llama.generate(each, **ENDLESS) for each in prompts]
    with ThreadPoolExecutor(3) as pool:
        found = pool.map(lambda each: llama.generate(each, **ENDLESS, custom_generate=graph_decode), prompts)
    assert all(map(torch.equal, found, expected))


def test_the_step_is_compiled_on_request(llama):
    graphs = []
    recording = {"backend": lambda graph, _, **__: graphs.append(graph) or graph}
    config = transformers.CompileConfig(fullgraph=True, **recording if llama.device.type == "cpu" else {})
    torch.compiler.reset()
    found = generate(llama, **PADDED, **ENDLESS, custom_generate=graph_decode, compile_config=config)
    assert torch.equal(found, generate(llama, **PADDED, **ENDLESS)) and len(graphs) == (llama.device.type == "cpu")


def test_a_compiled_step_is_kept_until_a_class_changes(monkeypatch):
    model, graphs = made(LLAMA), []
    config = transformers.CompileConfig(fullgraph=True, backend=lambda graph, _, **__: graphs.append(graph) or graph)
    torch.compiler.reset()
    for compilations in (1, 1, 2):
        if compilations == 2:
            monkeypatch.setattr(type(model.model.layers[0].mlp), "forward", lambda self, x: x)
        found = generate(model, **PADDED, **ENDLESS, custom_generate=graph_decode, compile_config=config)
        assert torch.equal(found, generate(model, **PADDED, **ENDLESS)) and len(graphs) == compilations


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"prompt_lookup_num_tokens": 2}, "assisted generation"),
        ({"assistant_model": None}, "assisted generation"),
        ({"use_cache": False}, "without a KV cache"),
        ({"output_hidden_states": True, "return_dict_in_generate": True}, "output_hidden_states"),
    ],
)
def test_what_it_cannot_serve_raises(options, cause):
    model = made(LLAMA)
    options = {name: copy.deepcopy(model) if value is None else value for name, value in options.items()}
    with pytest.raises(lt.UnsupportedError, match=cause):
        model.generate(TOKENS[:1], **ENDLESS, **options, custom_generate=graph_decode)


def test_hooks_and_encoders_are_refused_and_the_streamer_ends():
    model, watcher = made(LLAMA), Watcher()
    model.model.norm.register_forward_hook(lambda *_: None)
    for each, cause in ((model, "hooks"), (made("T5ForConditionalGeneration"), "an encoder")):
        with pytest.raises(lt.UnsupportedError, match=cause):
            each.generate(TOKENS, **ENDLESS, streamer=watcher, custom_generate=graph_decode)
        assert watcher.seen[-1] == "end"


@pytest.mark.gpu
def test_a_model_that_waits_for_the_gpu_is_refused_and_torch_still_works():
    model = fused(LLAMA, "cuda", rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    with pytest.raises(lt.UnsupportedError, match="reads a value from the GPU"):
        generate(model, inputs=TOKENS, **ENDLESS, custom_generate=graph_decode)
    torch.cuda.empty_cache()
    assert_same(fused(LLAMA, "cuda"), inputs=TOKENS, **ENDLESS, do_sample=True)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [64, 36, 256])
@pytest.mark.parametrize(
    ("inputs", "loop"), [({"input_ids": TOKENS}, None), (PADDED, graph_decode)], ids=["plain", "graph"]
)
def test_attention_in_16_bits_matches_float64(inputs, loop, width):
    """Only these types reach the kernels of flash attention and cuDNN."""
    original = made(LLAMA, head_dim=width, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.1).half()
    model = ltt.fuse(ltt.convert(copy.deepcopy(original).cuda(), INT4))
    found = generate(model, **inputs, **ENDLESS, **WITH_LOGITS, custom_generate=loop)
    mask = torch.cat([inputs.get("attention_mask", torch.ones(2, 7).long()), torch.ones(2, 12).long()], 1)
    with torch.no_grad():
        exact = twin_of(original, model)(found.sequences.cpu(), mask, position_ids=mask.cumsum(1) - 1).logits
    assert_close(torch.stack(found.logits, 1), exact[:, 6:-1], 0.02)
