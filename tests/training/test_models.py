"""Fused transformers models in training. Every gradient is compared with that of the stock model in float64."""

import contextlib
import copy
import io
import pickle
from unittest import mock

import pytest

import pycublaslt as lt

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
import torch.nn.functional as F  # noqa: E402

import pycublaslt.torch as ltt  # noqa: E402
import pycublaslt.transformers  # noqa: E402
from pycublaslt.layers.operations import training as operation  # noqa: E402
from pycublaslt.torch.fusion import training  # noqa: E402
from pycublaslt.torch.fusion.logits import LazyLogits  # noqa: E402
from tests.support.tensors import assert_close  # noqa: E402

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 101, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
ROUTED = {"num_local_experts": 4, "num_experts_per_tok": 2}
FAMILIES = {
    "Llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "Mistral": {},
    "Qwen3": {},
    "Gemma2": {"final_logit_softcapping": 2.0, "attn_logit_softcapping": None},
    "Granite": {"logits_scaling": 4.0, "residual_multiplier": 0.5},
    "Olmo2": {},
    "Phi3": {},
    "Qwen3Moe": ROUTED | {"moe_intermediate_size": 32},
    "GptOss": ROUTED,
}
TOKENS = torch.randint(3, 101, (2, 24), generator=torch.Generator().manual_seed(0))


def pair(device, family="Mistral", policy=None, dtype=torch.float32, changes=(), **options):
    """Returns a fused model, and the stock one with the same values in float64."""
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**SIZES | FAMILIES[family] | dict(changes))
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 12
    stock = copy.deepcopy(model).double()
    ltt.fuse(ltt.convert(model.to(device, dtype), policy, **options))
    for own, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        theirs.data.copy_(own.dequantize() if isinstance(own, lt.QuantizedWeight) else own)
    if "num_local_experts" in FAMILIES[family]:
        model.set_experts_implementation("pycublaslt"), stock.set_experts_implementation("eager")
    return model.train(), stock.train()


def outputs_of(model, **options):
    tokens = TOKENS.to(model.device)
    return model(tokens, labels=tokens.where(tokens % 5 > 0, -100), use_cache=False, **options)


@contextlib.contextmanager
def fused_calls():
    with mock.patch.object(training, "trained", wraps=training.trained) as trained:
        yield trained.call_args_list


def assert_same_gradients(model, stock, limit):
    trained = [(name, each) for name, each in model.named_parameters() if each.requires_grad]
    assert trained
    for name, parameter in trained:
        if not name.endswith("k_proj.bias"):  # most of it cancels in the softmax
            assert_close(parameter.grad, stock.get_parameter(name).grad, limit)


def check(model, stock, limit, autocast=None, **options):
    """Returns the fused calls. The second step takes the shortcuts, and follows an update of the parameters."""
    for _ in range(2):
        model.zero_grad(), stock.zero_grad()
        with fused_calls() as calls:
            with torch.autocast(model.device.type, autocast, enabled=bool(autocast)):
                outputs = outputs_of(model, **options)
            outputs.loss.backward()
        (expected := outputs_of(stock, **options).loss).backward()
        assert type(outputs.logits) is LazyLogits and not outputs.logits._computed
        assert_close(outputs.loss, expected, min(limit, 0.005))
        assert_same_gradients(model, stock, limit)
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                parameter.data.mul_(0.5), stock.get_parameter(name).data.mul_(0.5)
    return [call.args for call in calls]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_in_float32(device, family):
    calls = check(*pair(device, family), 2e-4)
    assert bool(calls) == (family != "Phi3")  # which has dropout modules
    assert any("2.weight" in tensors for _, tensors in calls) == (family != "Phi3")


@pytest.mark.parametrize(
    ("family", "policy", "dtype", "autocast"),
    [
        ("Llama", None, torch.float32, torch.bfloat16),
        ("Qwen3", None, torch.float32, torch.float16),
        ("Gemma2", None, torch.bfloat16, None),
        ("Mistral", lt.PerGroupInt4(32), torch.float32, torch.bfloat16),
        ("Llama", lt.PerGroupInt4(32), torch.bfloat16, None),
    ],
    ids=str,
)
def test_16_bits(device, family, policy, dtype, autocast):
    check(*pair(device, family, policy, dtype), 0.03 if autocast is torch.float16 else 0.2, autocast)


def test_a_llama_block_is_three_calls_and_keeps_no_copy_of_a_weight(device):
    model, saved = pair(device)[0], []
    with (
        fused_calls() as calls,
        torch.autocast(device, torch.bfloat16),
        torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each),
    ):
        model.model(TOKENS.to(device))
    assert len(calls) == 6
    assert all(each.dtype is torch.float32 for each in saved if each.dim() == 2 and each.is_floating_point())


@pytest.mark.parametrize("least_size", [0, 900])
def test_fp8_applies_only_to_large_layers(device, monkeypatch, least_size):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8")
    monkeypatch.setattr(operation, "_LEAST_SIZE_FOR_FP8", least_size)
    models = [pair(device, precision=each, workspace_limit=(1 << 20) + least_size) for each in ("fp8", None)]
    for model in (models[0][0], *models[1]):
        with torch.autocast(device, torch.bfloat16, enabled=model.dtype is torch.float32):
            outputs_of(model).loss.backward()
    for fp8, bf16, exact in zip(models[0][0].parameters(), *(each.parameters() for each in models[1])):
        assert torch.equal(fp8.grad, bf16.grad) == bool(least_size)
        assert ((fp8.grad.cpu() - exact.grad).abs() <= 0.35 * exact.grad.abs().max()).all()


def test_the_sum_over_accumulated_batches_and_frozen_parts(device):
    model, stock = pair(device, "Llama")
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(
            not any(part in name for part in ("embed", "k_proj", "0.mlp.gate", "1.input_layernorm"))
        )
    check(model, stock, 2e-4, num_items_in_batch=torch.tensor(77))
    check(model, stock, 2e-4, shift_labels=TOKENS.flip(1).contiguous())


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(device, reentrant):
    model, stock = pair(device)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert len(check(model, stock, 2e-4)) == 12


@pytest.mark.parametrize(
    ("family", "policy"), [("Llama", None), ("Mistral", lt.PerGroupInt4(32)), ("Qwen3Moe", None)], ids=str
)
def test_the_compiler(device, family, policy):
    model, stock = pair(device, family, policy)
    outputs_of(model)  # dense experts are recognised at their first call
    torch.compiler.reset()
    operators = set()

    def backend(graph, inputs):
        operators.update(str(node.target) for node in graph.graph.nodes)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    outputs_of(torch.compile(model, backend=backend, fullgraph=True)).loss.backward()
    outputs_of(stock).loss.backward()
    assert "pycublaslt.trained.default" in operators
    assert_same_gradients(model, stock, 2e-4)


@pytest.mark.parametrize(
    ("options", "autocast"),
    [
        ({"target_modules": "all-linear"}, None),
        ({"target_modules": "all-linear"}, torch.bfloat16),
        ({"target_modules": ["q_proj", "v_proj"], "lora_alpha": 3}, None),
        ({"target_modules": ["up_proj"], "use_dora": True}, None),
        ({"target_modules": ["up_proj", "k_proj", "o_proj"], "rank_pattern": {"k_proj": 8}, "use_rslora": True}, None),
        ({"target_modules": "all-linear", "lora_dropout": 1e-9}, None),
    ],
    ids=str,
)
@pytest.mark.parametrize(("family", "policy"), [("Mistral", lt.PerGroupNf4(64)), ("Llama", None)], ids=["nf4", "dense"])
def test_lora(device, family, policy, options, autocast):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, init_lora_weights=False, task_type="CAUSAL_LM", **options)
    model, stock = (peft.get_peft_model(each, copy.deepcopy(config)) for each in pair(device, family, policy))
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            stock.get_parameter(name).data.copy_(parameter)
    calls = check(model, stock, 0.25 if autocast else 2e-4, autocast)
    assert calls and any(spec.adapters for spec, _ in calls) == options.keys().isdisjoint({"use_dora", "lora_dropout"})
    with model.disable_adapter(), stock.disable_adapter():
        assert_close(outputs_of(model).logits, outputs_of(stock).logits, 2e-4)


def test_blocks_that_are_compiled_one_by_one_share_their_graph():
    from torch._dynamo.testing import CompileCounter

    model, counter = pair("cpu", changes={"num_hidden_layers": 3})[0], CompileCounter()
    torch.compiler.reset()
    for block in model.model.layers:
        block.compile(backend=counter, fullgraph=True)
    assert not outputs_of(model).logits._computed and counter.frame_count == 1


def test_dropout_still_drops():
    model, stock = pair("cpu", "Phi3", changes={"resid_pdrop": 0.5})
    assert "where it has dropout" in ltt.summary(model)
    assert outputs_of(model).loss != outputs_of(model).loss
    assert check(model.eval(), stock.eval(), 2e-4)
    model = pair("cpu", changes={"attention_dropout": 0.5})[0]
    with fused_calls() as calls:
        assert outputs_of(model).loss != outputs_of(model).loss and calls


def test_a_changed_norm_and_a_hook_are_followed():
    model, stock = pair("cpu")
    for each in (model, stock):
        each.model.layers[0].input_layernorm.variance_epsilon = 0.5
        each.model.layers[1].mlp.up_proj.register_forward_hook(lambda module, inputs, result: result * 2)
    assert not check(model, stock, 2e-4)


def doubled(module, gradients, *_):
    return tuple(None if each is None else 2 * each for each in gradients)


@pytest.mark.parametrize("register", ["register_full_backward_hook", "register_full_backward_pre_hook"])
@pytest.mark.parametrize("path", ["mlp", "mlp.act_fn", "self_attn.v_proj", "input_layernorm", "lm_head"])
def test_a_backward_hook_changes_the_gradients(path, register):
    model, stock = pair("cpu")
    for each in (model, stock):
        module = each.lm_head if path == "lm_head" else each.model.layers[1].get_submodule(path)
        getattr(module, register)(doubled)
        outputs_of(each).loss.backward()
    assert_same_gradients(model, stock, 2e-4)


@pytest.mark.filterwarnings("ignore:(Full backward hook is firing|For backward hooks to be called)")
@pytest.mark.parametrize("register", ["register_module_full_backward_hook", "register_module_full_backward_pre_hook"])
def test_a_global_backward_hook_changes_the_gradients(register):
    def hook(module, *gradients):
        return doubled(module, *gradients) if isinstance(module, torch.nn.Linear) else None

    model, stock = pair("cpu")
    modules = torch.nn.modules.module  # which remembers the kind of the first global hook, even after its removal
    with mock.patch.object(modules, "_global_is_full_backward_hook", None), getattr(modules, register)(hook):
        outputs_of(model).loss.backward(), outputs_of(stock).loss.backward()
    assert_same_gradients(model, stock, 2e-4)


@pytest.mark.parametrize("path", ["", ".base_layer", ".lora_A.default", ".lora_B.default"])
def test_a_backward_hook_inside_an_adapter_changes_the_gradients(path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, init_lora_weights=False, target_modules=["v_proj"])
    model, stock = (peft.get_peft_model(each, copy.deepcopy(config)) for each in pair("cpu"))
    stock.load_state_dict(model.state_dict())
    for each in (model, stock):
        each.get_base_model().get_submodule(f"model.layers.1.self_attn.v_proj{path}").register_full_backward_hook(
            doubled
        )
        outputs_of(each).loss.backward()
    assert_same_gradients(model, stock, 2e-4)


def test_a_backward_hook_leaves_inference_fused():
    model = pair("cpu")[0].eval()
    model.model.layers[1].mlp.register_full_backward_hook(doubled)
    with torch.no_grad():
        assert "run unfused" not in ltt.summary(model)
    assert "its mlp has a hook" in ltt.summary(model.train())


def test_logits_that_the_loss_bypasses_take_no_hook():
    model, stock = pair("cpu")
    for watch in (lambda logits: logits.register_hook(lambda dy: 2 * dy), lambda logits: logits.retain_grad()):
        with pytest.raises(lt.UnsupportedError, match="model.loss_function = model.loss_function"):
            watch(outputs_of(model).logits)
    model.loss_function = model.loss_function
    for each in (model, stock):
        (outputs := outputs_of(each)).logits.register_hook(lambda dy: 2 * dy)
        outputs.loss.backward()
    assert_same_gradients(model, stock, 2e-4)


@pytest.mark.parametrize("result", ["loss", "logits"])
def test_the_head_refuses_a_second_derivative(result):
    model = pair("cpu")[0]
    with pytest.raises(lt.UnsupportedError, match="second derivative"):
        torch.autograd.grad(outputs_of(model)[result].sum(), model.lm_head.weight, create_graph=True)


@pytest.mark.parametrize("family", ["Llama", "Gemma2"])
def test_the_logits_are_right_after_an_update(device, family):
    model, stock = pair(device, family)
    outputs, expected = [outputs_of(model) for _ in range(5)], outputs_of(stock).logits
    outputs[0].loss.backward()
    torch.optim.AdamW(model.parameters(), 1.0, fused=True).step()
    file = io.BytesIO()
    torch.save(outputs[1].logits.detach(), file), file.seek(0)
    widened, alias = outputs[2].logits.float() * 2, outputs[2].logits.detach()
    alias[0] = 0
    assert not outputs[2].logits[0].any()
    for found in (outputs[0].logits, torch.load(file), widened / 2, torch.from_dlpack(outputs[3].logits.detach())):
        assert_close(found, expected, 2e-4)
    assert type(view := outputs[4].logits.view(-1)) is torch.Tensor and view.data_ptr() == outputs[4].logits.data_ptr()


def test_another_loss_on_the_logits_has_its_gradients(device):
    model, stock = pair(device, "Gemma2")
    for each in (model, stock):
        outputs = outputs_of(each)
        (outputs.loss + F.log_softmax(outputs.logits[:, 1:], -1).square().mean()).backward()
    assert_same_gradients(model, stock, 2e-4)


def test_the_model_stays_an_ordinary_one():
    model, stock = pair("cpu")
    with pytest.raises(IndexError):
        model(TOKENS + 1000, labels=TOKENS)
    assert type(model(TOKENS).logits) is torch.Tensor
    assert type(pickle.loads(pickle.dumps(model))) is type(stock)
    check(copy.deepcopy(model), copy.deepcopy(stock), 2e-4)
    model.loss_function = stock.loss_function = lambda logits, **_: logits.square().mean()
    assert_close(outputs_of(model).loss, outputs_of(stock).loss, 2e-4)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_data_parallel_wrappers(device, wrapper):
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard

    model, stock = pair(device)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        for each in (*model.model.layers, model) if wrapper == "fsdp" else ():
            fully_shard(each, mesh=dist.init_device_mesh(device, (1,)))
        wrapped = model if wrapper == "fsdp" else torch.nn.parallel.DistributedDataParallel(model)
        with fused_calls() as calls:
            (
                outputs := outputs_of(wrapped if wrapper == "fsdp" else mock.Mock(wraps=wrapped, device=device))
            ).loss.backward()
        assert len(calls) == 6 and not outputs.logits._computed
        (expected := outputs_of(stock)).loss.backward()
        for own, theirs in zip(model.parameters(), stock.parameters(), strict=True):
            assert_close(own.grad.to_local() if wrapper == "fsdp" else own.grad, theirs.grad, 2e-4)
        assert_close(outputs.logits, expected.logits, 2e-4)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("direction", ["forward", "full_backward"])
@pytest.mark.parametrize("policy", [None, lt.PerGroupInt4(32)], ids=str)
def test_a_hook_on_the_activation_of_experts_applies(device, policy, direction):
    def hooked(model):
        register = getattr(model.model.layers[1].mlp.experts.act_fn, f"register_{direction}_hook")
        register(doubled if direction == "full_backward" else lambda module, inputs, result: 2 * result)
        return model

    model, stock = pair(device, "Qwen3Moe", policy)
    outputs_of(model)
    check(hooked(model), hooked(stock), 2e-4)
    with torch.no_grad():
        assert_close(outputs_of(model.eval()).logits, outputs_of(stock).logits, 2e-4)
