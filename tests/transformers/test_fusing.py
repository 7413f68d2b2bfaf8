"""A fused model computes what it did, and behaves as it did."""

import copy
import pickle
import warnings

import pytest

import pycublaslt as lt

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

import torch.nn.functional as F  # noqa: E402
from torch import nn  # noqa: E402

import pycublaslt.torch as ltt  # noqa: E402
from pycublaslt.torch import operators  # noqa: E402
from tests.support.families import FAMILIES, FROM_TEXT, TOKENS, made, quantized_in, result, twin_of  # noqa: E402
from tests.support.tensors import assert_close, normal  # noqa: E402
from tests.support.weights import random_codes  # noqa: E402

LLAMA, QWEN, PHI3, INT4 = "LlamaForCausalLM", "Qwen2ForCausalLM", "Phi3ForCausalLM", lt.PerGroupInt4(32)
# A block's fused calls, in order: n for a norm, p for a product, g for a gated one, and r for a residual.
WHOLLY, SANDWICHED = "np pr ng pr", "np p n ng p n"
CALLS = dict.fromkeys([LLAMA, QWEN, PHI3, "MistralForCausalLM", "GemmaForCausalLM", "SmolLM3ForCausalLM"], WHOLLY) | {
    "Qwen3ForCausalLM": "np n n pr ng pr",
    "Gemma2ForCausalLM": SANDWICHED,
    "Glm4ForCausalLM": SANDWICHED,
    "Gemma3ForCausalLM": "np n n p n ng p n",
    "GraniteForCausalLM": "np p ng p",  # it scales what it adds
    "Olmo2ForCausalLM": "p n n p n g p n",  # its norms come last
    "CohereForCausalLM": "p g pr pr",  # attention and MLP are side by side, after a layer norm
    "StableLmForCausalLM": "p pr g pr",
    "Starcoder2ForCausalLM": "p pr p pr",
    "GPT2LMHeadModel": "p pr p pr",
}


def with_random_gains(model):
    for name, parameter in model.named_parameters():
        if "norm" in name.lower() and name.endswith("weight"):
            parameter.data += normal(*parameter.shape, dtype=parameter.dtype, seed=len(name)) / 3
    return model


def converted(family, policy=INT4, device="cpu", dtype=torch.float32, **changes):
    """The model, and its twin in float64 on torch's own layers."""
    original = with_random_gains(made(family, **changes)).to(dtype)
    with warnings.catch_warnings(action="ignore"):  # of a tied head
        model = ltt.convert(copy.deepcopy(original).to(device), policy)
    return model, twin_of(original, model)


def fused(*arguments, **options):
    model, twin = converted(*arguments, **options)
    with warnings.catch_warnings(action="error", category=UserWarning):
        return ltt.fuse(model), twin


@pytest.mark.filterwarnings("ignore:fuse found no block")
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_keeps_its_result(backend, family, calls, recwarn):
    model, twin = converted(family, device=backend.device)
    names, inputs = (
        list(model.state_dict()),
        {name: each.to(backend.device) for name, each in FAMILIES[family][1].items()},
    )
    assert ltt.fuse(model, None if FAMILIES[family][1] is FROM_TEXT else inputs) is model
    assert not [each for each in recwarn if "fuse leaves" in str(each.message)] and list(model.state_dict()) == names
    calls.clear()
    assert_close(result(model, family), result(twin, family), 2e-4)
    assert calls or family == "FalconForCausalLM"  # which adds in place
    assert family not in CALLS or calls == CALLS[family].split() * 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("policy", [None, lt.PerChannelFp8(), lt.PerGroupInt4(32, symmetric=False)], ids=str)
@pytest.mark.parametrize("family", [QWEN, PHI3, "Gemma3ForCausalLM"])
def test_in_16_bits_it_is_no_less_accurate(backend, family, policy, dtype):
    model, twin = converted(family, policy, backend.device, dtype)
    tokens = [torch.arange(rows)[None] % 90 + 3 for rows in (1, 14, 150)]
    with torch.no_grad():
        exact = torch.cat([twin(each).logits for each in tokens], 1)
        errors = []
        for step in (lambda model: model, ltt.fuse):
            step(model)
            errors.append((torch.cat([model(e.to(backend.device)).logits for e in tokens], 1).cpu() - exact).abs())
    assert errors[1].norm() < 1.1 * errors[0].norm() and errors[1].max() < 2 * errors[0].max()


def test_one_copy_of_the_weights_remains(backend):
    model, _ = converted(LLAMA, device=backend.device, head_dim=64)
    before = sum(each.nbytes for each in model.buffers())
    attention, mlp = (block := ltt.fuse(model).model.layers[0]).self_attn, block.mlp
    assert (
        attention.q_proj.weight._packed is attention.v_proj.weight._packed
        and mlp.gate_proj.weight._packed is mlp.up_proj.weight._packed
    )
    assert sum(each.nbytes for each in model.buffers()) <= before
    assert type(block).__name__ == "LlamaDecoderLayer" and attention.k_proj.weight.shape == (64, 64)


@pytest.mark.parametrize("family", [QWEN, PHI3])
def test_each_layer_still_works_alone(backend, family):
    model, twin = fused(family, device=backend.device)
    for name, layer in quantized_in(model).items():
        own, x = twin.get_submodule(name), normal(3, layer.in_features, dtype=torch.float32)
        assert torch.equal(layer.weight.dequantize().cpu().double(), own.weight)
        assert torch.equal(layer.weight.double().cpu(), own.weight) and layer.weight.policy == INT4
        for y in (layer(x.to(backend.device)), F.linear(x.to(backend.device), layer.weight, layer.bias)):
            assert_close(y, own(x.double()), 1e-5)
            assert y.is_contiguous()


@pytest.mark.parametrize("family", [QWEN, PHI3])
def test_gradients_flow_and_each_joint_product_is_computed_once(backend, family, calls, monkeypatch):
    model, twin = fused(family, device=backend.device)
    for block in model.model.layers:  # so that it runs its own code
        block.input_layernorm.register_forward_hook(lambda *_: None)
    products, linear = [], operators.linear
    monkeypatch.setattr(operators, "linear", lambda *arguments: products.append(1) or linear(*arguments))
    calls.clear()
    for each in (model, twin):
        each(TOKENS.to(each.device)).logits.square().mean().backward()
    assert not calls and len(products) == 2 * 4 + 1
    for name, parameter in model.named_parameters():
        if not isinstance(parameter, lt.QuantizedWeight):
            assert_close(parameter.grad, twin.get_parameter(name).grad, 1e-3)


@pytest.mark.parametrize("name", ["input_layernorm", "self_attn", "self_attn.k_proj", "mlp.act_fn", "mlp.up_proj"])
def test_a_hook_sees_and_changes_what_it_did(name, calls):
    model, twin = fused(LLAMA)
    name, seen = f"model.layers.1.{name}", []

    def doubling(module, args, y):
        seen.append(y[0] if isinstance(y, tuple) else y)
        return (2 * y[0], *y[1:]) if isinstance(y, tuple) else 2 * y

    hooks = [each.get_submodule(name).register_forward_hook(doubling) for each in (model, twin)]
    calls.clear()
    assert_close(result(model, LLAMA), result(twin, LLAMA), 2e-4)
    assert_close(*seen, 2e-4)
    assert len(calls) == 4 and f"{name.partition('1.')[2]} has a hook" in ltt.summary(model)
    hooks[0].remove(), result(model, LLAMA)
    assert len(calls) == 12


def test_asking_for_attentions_leaves_it_fused_afterwards(calls):
    model, twin = fused(LLAMA, attn_implementation="eager")
    with torch.no_grad():
        ours, theirs = (each(TOKENS, output_attentions=True, output_hidden_states=True) for each in (model, twin))
    for found, exact in zip(
        ours.attentions + ours.hidden_states, theirs.attentions + theirs.hidden_states, strict=True
    ):
        assert_close(found, exact, 2e-4)
    calls.clear(), result(model, LLAMA)
    assert len(calls) == 8


@pytest.mark.parametrize("family", [QWEN, PHI3])
def test_state_is_saved_and_loaded_as_before(backend, family, calls, tmp_path):
    model, other = converted(family, device=backend.device)[0], converted(family, initializer_range=0.05)
    before = copy.deepcopy(model.state_dict())
    torch.testing.assert_close(copy.deepcopy(ltt.fuse(model).state_dict()), before, rtol=0, atol=0)
    places = [each.data_ptr() for each in model.buffers()]
    view = next(iter(model.model.layers[0].mlp.children())).weight
    view.dequantize(), model.load_state_dict(other[0].state_dict()), calls.clear()
    assert_close(result(model, family), result(other[1], family), 2e-4)
    assert calls == WHOLLY.split() * 2 and places == [each.data_ptr() for each in model.buffers()]
    assert torch.equal(view.dequantize().cpu().double(), next(iter(other[1].model.layers[0].mlp.children())).weight)
    ltt.save_model(model, tmp_path)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), ltt.from_pretrained(tmp_path, "cpu")):
        assert_close(result(twin, family), result(other[1], family), 2e-4)
        assert_close(result(ltt.fuse(twin).cpu(), family), result(other[1], family), 2e-4)
    assert b"fusion" not in pickle.dumps(model) and b"joined" not in pickle.dumps(model)


@pytest.mark.parametrize("name", ["self_attn.k_proj", "mlp.gate_proj", "mlp.down_proj"])
@pytest.mark.parametrize("change", ["dense", "other format", "loaded", "doubled"])
def test_one_of_the_joined_layers_can_change(name, change):
    model, twin = fused(LLAMA)
    layer = model.get_submodule(name := f"model.layers.0.{name}")
    values = normal(*layer.weight.shape, dtype=torch.float32) / 8
    if change == "loaded":
        layer.load_state_dict(ltt.Linear.from_weight(lt.quantize(values, lt.PerChannelInt8())).state_dict())
    elif change == "doubled":
        layer.weight.mul_(2)
    else:
        layer.weight = values if change == "dense" else lt.quantize(values, lt.PerChannelFp8())
    own = twin.get_submodule(name).weight
    own.data = 2 * own.data if change == "doubled" else layer.weight.detach().double()
    assert_close(result(model, LLAMA), result(twin, LLAMA), 2e-4)
    assert_close(result(ltt.fuse(model), LLAMA), result(twin, LLAMA), 2e-4)


def test_weights_that_cannot_be_joined_keep_their_gate_fused(backend, calls):
    original = made(LLAMA)
    model = ltt.convert(copy.deepcopy(original), INT4, skip="lm_head")
    for seed, layer in enumerate(quantized_in(model).values()):
        parts = random_codes(INT4, *layer.weight.shape, reordered=True, global_scale=2.0**-5, seed=seed)
        layer.weight = lt.QuantizedWeight.from_codes(INT4, **parts)
    twin = twin_of(original, model)
    ltt.fuse(model.to(backend.device)), calls.clear()
    assert_close(result(model, LLAMA), result(twin, LLAMA), 2e-4)
    assert calls == ["n", "p", "p", "p", "pr", "ng", "pr"] * 2


@pytest.mark.parametrize("family", [QWEN, PHI3, "Gemma2ForCausalLM"])
def test_it_compiles_as_one_graph(backend, family):
    (model, twin), graphs = fused(family, device=backend.device), []
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    with torch.no_grad():
        assert_close(compiled(TOKENS.to(backend.device), use_cache=False).logits, result(twin, family), 2e-4)
    assert sum("pycublaslt.fused" in str(node.target) for node in graphs[0].graph.nodes) == 8


class Block(nn.Module):
    """A model of one's own, with what may be mistaken for a norm or a gate."""

    def __init__(self, norm=None, gating=lambda gate, up: F.silu(gate) * up, between=None):
        super().__init__()
        self.norm, self.mlp, self.between = norm or nn.RMSNorm(64, 1e-5), Mlp(gating), between

    def forward(self, x):
        normed = self.norm(x)
        if self.between:
            self.between(x, normed)
        return x + self.mlp(normed)


class Mlp(nn.Module):
    def __init__(self, gating):
        super().__init__()
        self.w1, self.w2, self.w3, self.gating = nn.Linear(64, 96), nn.Linear(96, 64), nn.Linear(64, 96), gating

    def forward(self, x):
        return self.w2(self.gating(self.w3(x), self.w1(x)))


class LlamaRMSNorm(nn.RMSNorm):
    def forward(self, x):
        return super().forward(x - x.mean(-1, keepdim=True))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "ng pr"),
        ({"gating": lambda a, b: a * F.gelu(b)}, "ng pr"),
        ({"gating": lambda a, b: F.silu(a.clamp(max=30)) * b}, "np pr"),
        ({"gating": lambda a, b: a * torch.sigmoid(1.702 * a) * b}, "np pr"),
        ({"norm": LlamaRMSNorm(64, 1e-5)}, "g pr"),
        ({"norm": nn.RMSNorm(64)}, "g pr"),
        ({"between": lambda x, normed: normed.mul_(2)}, "n g pr"),
        ({"between": lambda x, normed: x.add_(1)}, "n g pr"),
    ],
    ids=["SwiGLU", "GeGLU", "clamped", "quick GELU", "centred", "eps of the type", "written to", "input written to"],
)
def test_a_block_is_judged_by_what_it_computes(options, expected, calls):
    torch.manual_seed(0)
    original, x = with_random_gains(Block(**options).eval()), 3 * normal(5, 64, dtype=torch.float32) + 1
    model = ltt.convert(copy.deepcopy(original), INT4)
    twin = twin_of(original, model)
    ltt.fuse(model), calls.clear()
    with torch.no_grad():
        assert_close(model(x.clone()), twin(x.double()), 1e-4)
    assert calls == expected.split()


def test_a_callback_that_is_added_later_gets_the_value():
    model = ltt.fuse(ltt.convert(Block().eval(), INT4))
    model.between, x = lambda x, normed: normed.sub_(torch.sin(normed)), normal(5, 64, dtype=torch.float32)
    with torch.no_grad():
        found = model(x)
    assert_close(found, model(x), 1e-5)


def test_with_inputs_a_block_that_gives_another_result_is_left_whole():
    model = ltt.convert(Block(between=lambda x, normed: x.add_(torch.rand(()))).eval(), INT4)
    with pytest.warns(UserWarning, match="the model itself .fused, it gave another result"):
        ltt.fuse(model, (normal(5, 64, dtype=torch.float32),))
    assert type(model) is Block and model.mlp.w1.weight._packed is not model.mlp.w3.weight._packed


def test_what_cannot_be_fused_is_said():
    with pytest.raises(lt.ArgumentError, match="call convert"):
        ltt.fuse(made(LLAMA))
    model = converted("ViTForImageClassification")[0]
    with pytest.raises(lt.ArgumentError, match="the model fails on them"):
        ltt.fuse(model, (TOKENS,))
    with pytest.raises(lt.ArgumentTypeError, match="as a tuple or a dict"):
        ltt.fuse(model, torch.ones(1))
    model = ltt.convert(type("WithoutSource", (Block,), {"forward": eval("lambda self, x: self.mlp(x)")})(), INT4)
    with pytest.warns(UserWarning, match="the source code of its forward pass cannot be read"):
        ltt.fuse(model)
    model = converted(LLAMA)[0].train()
    model.model.layers[1].mlp.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match=r"model.layers.1 \(it has a hook inside"):
        ltt.fuse(model)
    assert model.model.layers[0].mlp.training and "model.layers.0 (" not in ltt.summary(model)


def test_the_summary():
    model = ltt.convert(made(LLAMA, tie_word_embeddings=True), INT4, skip=["lm_head", "o_proj"])
    rows = {line.split()[0]: " ".join(line.split()[1:]) for line in ltt.summary(ltt.fuse(model)).splitlines()}
    assert rows["model.layers.*.self_attn.k_proj"].endswith("fused: joined (q_proj, k_proj, v_proj), norm")
    assert rows["model.layers.*.mlp.up_proj"] == f"2 {INT4} 0.02 fused: joined (gate_proj, up_proj), norm, silu gate"
    assert rows["model.layers.*.mlp.down_proj"].endswith("fused: residual")
    assert rows["model.layers.*.self_attn.o_proj"] == "2 float32 0.03 dense: named in skip"
    assert "dense: the output head" in ltt.summary(ltt.convert(model, INT4))


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["Qwen3ForCausalLM", QWEN])
def test_after_warming_up_no_call_compiles(family, monkeypatch):
    model, _ = fused(family, device="cuda", dtype=torch.bfloat16, hidden_size=256, intermediate_size=512)
    ltt.warm_up(model, 300)
    monkeypatch.setattr("pycublaslt.runtime.compiler.compile_cubin", lambda *_: pytest.fail("it compiled"))
    with torch.no_grad():
        for rows in (1, 2, 9, 33, 100, 299):
            assert model(torch.ones(1, rows, dtype=torch.long, device="cuda")).logits.isfinite().all()
