"""A fused block computes what its own code would, now, on this input, whatever that code does."""

import copy
import functools
import importlib
import sys

import pytest

import pycublaslt as lt

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

import torch.nn.functional as F  # noqa: E402
from torch import nn  # noqa: E402

import pycublaslt.torch as ltt  # noqa: E402
from pycublaslt.transformers import PycublasltConfig  # noqa: E402
from tests.support.families import FAMILIES, HEADS, TOKENS, made, twin_of  # noqa: E402
from tests.support.tensors import assert_close, normal  # noqa: E402

INT8, LLAMA = lt.PerChannelInt8(), "LlamaForCausalLM"
GAIN = 1.0
pytestmark = pytest.mark.filterwarnings("ignore:fuse found no block", "ignore:.* leaves these weights")


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(64, 64) for _ in range(3))
        self.act, self.factor = nn.SiLU(), 1.0

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x) * self.factor * GAIN)


class BranchingMlp(Mlp):
    def forward(self, x):
        return super().forward(x) + (1.0 if x.shape[1] == 1 else 0.0)


class RecordingMlp(Mlp):
    def forward(self, x):
        self.last = F.silu(self.gate(x)) * self.up(x)
        return self.down(self.last)


class BranchingNorm(nn.RMSNorm):
    def forward(self, x):
        return super().forward(x) * (2 if x.size(1) > 8 else 1)


class FixedAxisNorm(nn.RMSNorm):
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(2, keepdim=True) + self.eps) * self.weight


def pair(forward, mlp=Mlp, norm=nn.RMSNorm, device="cpu"):
    """A fused block with this forward pass, and its twin in float64 on torch's own layers."""
    torch.manual_seed(0)
    block = type("Block", (nn.Module,), {"forward": forward})()
    block.norm, block.other_norm, block.mlp, block.past = norm(64, 1e-6), nn.RMSNorm(64, 1e-6), mlp(), []
    block.a, block.b = nn.Linear(64, 64), nn.Linear(64, 64)
    model = ltt.convert(copy.deepcopy(block.eval()).to(device), INT8)
    twin = twin_of(block, model)
    return ltt.fuse(model), twin


def assert_alike(model, twin, mode=torch.no_grad, shapes=((2, 1, 64), (2, 3, 64), (1, 16, 64))):
    for shape in shapes:
        with mode():
            x = normal(*shape, dtype=torch.float32)
            assert_close(model(x.to(model.norm.weight.device, copy=True)), twin(x.double()), 1e-4)


def plain(self, x):
    return x + self.mlp(self.norm(x))


def writes_the_norms_input(self, x):
    normed = self.norm(x)
    x += self.a(self.other_norm(x))
    return x + self.b(normed)


def writes_on_one_branch(self, x):
    normed = self.norm(x)
    if x.shape[1] > 8:
        x.data.add_(1)
    return x + self.mlp(normed)


def writes_a_layers_input(self, x):
    y = self.a(x)
    x.mul_(3)
    return x + y


def writes_between_joined_layers(self, x):
    first = self.a(x)
    x[..., :8] = 0
    return first * self.b(x)


def writes_after_the_first_joined_layer(self, x):
    normed = self.norm(x)
    first = self.a(normed)
    x.sub_(2)
    return first * self.b(normed)


def skips_the_first_joined_layer(self, x):
    normed, first = self.norm(x), 1
    if x.shape[1] > 8:
        first = self.a(normed)
    x.sub_(2)
    return first * self.b(normed)


def writes_a_joined_result(self, x):
    first, second = self.a(x), self.b(x)
    first.view(-1).zero_()
    return first + second.view(-1, 8).transpose(0, 1).reshape(x.shape)


def merges_a_joined_results_axes(self, x):
    return self.a(x).view(-1, 8).transpose(0, 1) * self.b(x).view(-1, 8).transpose(0, 1)


def uses_a_result_otherwise(self, x):
    normed = self.norm(x)
    return normed**2 * (normed > 0) if x.shape[1] == 1 else x + self.mlp(normed)


def asks_for_the_class(self, x):
    y = self.a(x)
    return x + y if isinstance(y, torch.Tensor) and type(self.mlp) is Mlp else x


def closes_over_a_result(self, x):
    later = lambda: normed * 2  # noqa: E731
    normed = self.norm(x)
    y = self.mlp(normed)
    x.zero_()
    return y + later()


def loops(self, x):
    normed = self.norm(x)
    for _ in range(2):
        x += self.mlp(normed)
    return x


def keeps_a_tuple(self, x):
    results = self.a(x), x
    x.mul_(2)
    return results[0] + results[1]


def keeps_state(self, x):
    self.past.append(x.mean())
    return x + self.mlp(self.norm(x)) + sum(self.past)


def halved(forward):
    @functools.wraps(forward)
    def wrapper(self, x):
        return forward(self, x / 2)

    return wrapper


FORWARDS = [
    *(plain, writes_the_norms_input, writes_on_one_branch, writes_a_layers_input, writes_between_joined_layers),
    *(writes_after_the_first_joined_layer, skips_the_first_joined_layer, writes_a_joined_result, keeps_state),
    *(merges_a_joined_results_axes, uses_a_result_otherwise, asks_for_the_class, closes_over_a_result, loops),
    *(keeps_a_tuple, halved(plain)),
]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode], ids=lambda mode: mode.__name__)
@pytest.mark.parametrize("forward", FORWARDS, ids=lambda forward: forward.__name__)
def test_any_forward_pass_keeps_its_result(backend, forward, mode):
    assert_alike(*pair(forward, device=backend.device), mode)


@pytest.mark.parametrize(
    ("forward", "parts", "expected"),
    [
        (plain, {}, "ng pr"),
        (plain, {"mlp": BranchingMlp}, "n"),
        (plain, {"mlp": RecordingMlp}, "np pr"),
        (plain, {"norm": BranchingNorm}, "g pr"),
        (plain, {"norm": FixedAxisNorm}, "g pr"),
        (writes_after_the_first_joined_layer, {}, "np"),
        (merges_a_joined_results_axes, {}, "p"),
    ],
)
def test_only_what_is_established_is_replaced(forward, parts, expected, calls):
    model, twin = pair(forward, **parts)
    assert_alike(model, twin)
    assert calls == expected.split() * 3
    assert_alike(model, twin, shapes=[(2, 3, 64, 64)])


def test_a_result_that_a_block_keeps_is_a_tensor():
    def forward(self, x):
        self.last = self.a(x)
        return x + self.last + self.mlp(self.norm(x))

    (model, twin), x = pair(forward), normal(2, 8, 64, dtype=torch.float32)
    with torch.no_grad():
        model(given := x.clone()), twin(x.double()), given.zero_()
    assert type(model.last) is torch.Tensor
    assert_close(model.last, twin.last, 1e-4)


def test_fusing_with_inputs_changes_no_state():
    model, _ = pair(keeps_state)
    random_state, x = torch.get_rng_state(), normal(2, 8, 64, dtype=torch.float32)
    ltt.fuse(model.train(), (given := x.clone(),))
    assert not model.past and model.mlp.training and torch.equal(given, x)
    assert torch.equal(torch.get_rng_state(), random_state) and "Fused blocks: 1" in ltt.summary(model)


CHANGES = {
    "an attribute": lambda model, patch: patch.setattr(model.mlp, "factor", -2.0),
    "an epsilon": lambda model, patch: patch.setattr(model.norm, "eps", 3.0),
    "an activation": lambda model, patch: patch.setitem(model.mlp._modules, "act", nn.Tanh().eval()),
    "a global": lambda _, patch: patch.setattr(sys.modules[__name__], "GAIN", -2.0),
    "a function of torch": lambda _, patch: patch.setattr(F, "silu", lambda x, inplace: x),
    "an MLP's class": lambda _, patch: patch.setattr(Mlp, "forward", lambda self, x: x),
    "a norm's class": lambda _, patch: patch.setattr(nn.RMSNorm, "forward", lambda self, x: 3 * x),
    "reloaded code": lambda _, patch: patch.setattr(plain, "__code__", loops.__code__),
}


@pytest.mark.parametrize("how", ["as it is", "copied", "compiled"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_fusing_takes_effect_until_it_is_undone(change, how, calls):
    model, twin = pair(plain)
    model = copy.deepcopy(model) if how == "copied" else model
    torch.compiler.reset()
    called = torch.compile(model, backend="eager", fullgraph=True) if how == "compiled" else model
    assert_alike(called, twin, shapes=[(2, 3, 64)])
    with pytest.MonkeyPatch.context() as patch:
        CHANGES[change](model, patch), CHANGES[change](twin, patch)
        assert_alike(called, twin, shapes=[(2, 3, 64)])
        assert "These run unfused for now" in ltt.summary(model)
    assert_alike(called, twin, shapes=[(2, 3, 64)])
    assert calls == ["ng", "pr"] * 2


def test_a_layer_with_an_activation_takes_a_gates_place():
    model, twin = pair(plain)
    model.mlp.up = ltt.Linear.from_weight(
        twin.mlp.up.weight.float(), twin.mlp.up.bias.float(), activation="relu"
    ).eval()
    model.mlp.gate.weight = model.mlp.gate.weight.dequantize()
    twin.mlp.up = nn.Sequential(twin.mlp.up, nn.ReLU())
    assert_alike(model, twin)


def test_a_source_file_that_was_edited_since_its_import_is_not_trusted(tmp_path, monkeypatch):
    source = tmp_path / "edited_block.py"
    source.write_text("def forward(self, x):\n    return x - self.mlp(self.norm(x))\n")
    monkeypatch.syspath_prepend(tmp_path)
    forward = importlib.import_module("edited_block").forward
    source.write_text(source.read_text().replace("-", "+"))
    with pytest.warns(UserWarning, match="source code"):
        assert_alike(*pair(forward))


def test_a_subclass_of_linear_with_a_switch_is_not_converted():
    class Switched(nn.Linear):
        doubles = False

        def forward(self, x):
            return super().forward(x) * 2 if self.doubles else super().forward(x)

    class ByRows(nn.Linear):
        def forward(self, x):
            return super().forward(x) + (x.shape[0] == 1)

    class Plain(nn.Linear):
        def forward(self, x):
            return super().forward(x)

    model = ltt.convert(nn.Sequential(Switched(8, 8), ByRows(8, 8), Plain(8, 8, False)))
    assert [type(layer) for layer in model] == [Switched, ByRows, ltt.Linear]


MOE = {"num_local_experts": 2, "num_experts_per_tok": 2}
MORE_FAMILIES = {
    "granitemoe": MOE,
    "granitemoe_swa": MOE,
    "xlm": {"emb_dim": 64, "n_layers": 2, "n_heads": 2},
    "gemma4_text": {"global_head_dim": 64, "vocab_size_per_layer_input": 96, "hidden_size_per_layer_input": 32},
    "falcon_h1": {
        "mamba_d_ssm": 64,
        "mamba_n_heads": 4,
        "mamba_d_head": 16,
        "mamba_d_state": 16,
        "mamba_chunk_size": 16,
    },
    "gpt_oss": MOE,
    "minimax_m3_vl_text": MOE | {"shared_intermediate_size": 64, "dense_intermediate_size": 64},
}


def small(kind):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this version of transformers has no {kind}")
    torch.manual_seed(0)
    sizes = {key: value for key, value in HEADS.items() if kind != "xlm" or key == "vocab_size"}
    config = transformers.AutoConfig.for_model(kind, **sizes, **MORE_FAMILIES[kind], initializer_range=0.1)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.filterwarnings("error:the model is loaded, but")
@pytest.mark.parametrize("family", [*FAMILIES, *MORE_FAMILIES])
def test_a_family_loads_through_the_plug_in_and_fusing_keeps_its_result(backend, family, tmp_path):
    original = made(family) if family in FAMILIES else small(family)
    inputs = FAMILIES[family if family in FAMILIES else LLAMA][1]
    original.save_pretrained(tmp_path)
    results = []
    for fuse in (True, False):
        options = {"device_map": backend.device, "quantization_config": PycublasltConfig(INT8, fuse=fuse)}
        model = type(original).from_pretrained(tmp_path, attn_implementation="eager", **options)
        assert ("Fused blocks: 0" in ltt.summary(model)) == (not fuse or family == "FalconForCausalLM")
        with torch.no_grad():
            results.append(model(**{name: each.to(backend.device) for name, each in inputs.items()})[0])
    assert_close(*results, 2e-4)


def test_a_failure_of_fusing_does_not_fail_a_load(tmp_path, monkeypatch):
    made(LLAMA).save_pretrained(tmp_path)
    monkeypatch.setattr("pycublaslt.torch.fusion.planning.join", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="the model is loaded, but fusing failed"):
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=PycublasltConfig(INT8))
    assert_close(model(TOKENS).logits, twin_of(made(LLAMA), model)(TOKENS).logits, 2e-4)


@pytest.mark.parametrize("quantized", [False, True], ids=["dense", "quantized"])
@pytest.mark.parametrize(("kind", "limit"), [("gpt_oss", "limit"), ("minimax_m3_vl_text", "swiglu_limit")])
def test_experts_follow_their_gate(backend, kind, limit, quantized):
    original = next(module for module in small(kind).modules() if hasattr(module, "has_gate"))
    ours = copy.deepcopy(original).to(backend.device)
    ours.config._experts_implementation = "pycublaslt"
    if quantized:
        ltt.convert(nn.ModuleList([ours]), INT8)
        (original := copy.deepcopy(ours).cpu()).make_dense()
    original.config._experts_implementation = "eager"
    inputs = 3 * normal(5, 64, dtype=torch.float32), torch.tensor([[0, 1]] * 5), torch.full((5, 2), 0.5)
    for value in (7.0, 0.5):
        setattr(ours, limit, value), setattr(original, limit, value)
        with torch.no_grad():
            exact = original.double()(inputs[0].double(), inputs[1], inputs[2].double())
            assert_close(ours(*(each.to(backend.device) for each in inputs)), exact, 1e-4)
    setattr(ours, limit, torch.tensor(2.0))
    with pytest.raises(lt.UnsupportedError, match="gate"), torch.no_grad():
        ours(*(each.to(backend.device) for each in inputs))
