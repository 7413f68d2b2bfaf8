"""Every class of experts in the installed transformers, against its own forward pass in float64."""

import copy
import importlib
import inspect
import pickle
import re
from pathlib import Path

import pytest

import pycublaslt as lt

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

import pycublaslt.torch as ltt  # noqa: E402
import pycublaslt.transformers  # noqa: E402
from pycublaslt.torch.experts.module import QuantizedExperts  # noqa: E402

COUNT, WIDTH, INNER, POLICY = 4, 64, 32, lt.PerGroupInt4(32)
_DECLARATION = re.compile(
    r"^@use_experts_implementation.*\n(?:@.*\n)*class (\w+)|^class (Llama4TextExperts)", re.MULTILINE
)
CLASSES = {
    "".join(names): f"transformers.models.{path.parent.name}.{path.stem}"
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    for names in _DECLARATION.findall(path.read_text(encoding="utf-8"))
}
# One class for each kind of gate, layout and call.
KINDS = "Mixtral GptOss NemotronH DeepseekV4 Step3p7 Inkling2 MiniMaxM3VL Aria MuseSpark Ergo Llama4Text"
UNUSUAL = [f"{name}Experts" for name in KINDS.split() if f"{name}Experts" in CLASSES]


class Config:
    """Answers for any model's config. Its limits are so low that they change the results."""

    _experts_implementation = "eager"
    swiglu_limit, swiglu_limits, swiglu_alpha, limit_after_act = 0.75, (0.75,), 1.5, True
    mlp_gate_softcap, mlp_up_softcap, mlp_hidden_act = 0.5, 1.25, "relu2"
    moe_latent_size, zero_expert_num, num_experts_per_tok = None, 0, 2

    def __getattr__(self, name):
        answers = {"act": "silu", "eps": 1e-6, "intermediate|ffn": INNER, "experts": COUNT, "hidden": WIDTH}
        for pattern, answer in answers.items():
            if re.search(pattern, name):
                return answer
        raise AttributeError(name)


def made(name, device="cpu"):
    kind = getattr(importlib.import_module(CLASSES[name]), name)
    others = {"layer_idx": 0, "swiglu_limit": 0.75, "intermediate_size": INNER}
    module = kind(Config(), **{each: others[each] for each in others.keys() & inspect.signature(kind).parameters})
    torch.manual_seed(0)
    for parameter in module.parameters():
        parameter.data.normal_(0, 0.15)
    return module.to(device)


def quantized_and_exact(name, device, **options):
    model = torch.nn.ModuleDict({"experts": made(name, device)})
    exact, experts = copy.deepcopy(model.experts), ltt.convert(model, POLICY, **options).experts
    assert isinstance(experts, QuantizedExperts)
    for part, weight in experts.quantized_weights().items():
        dense = getattr(exact, part)
        assert (weight.dequantize() - dense).norm() < 0.1 * dense.norm()
        dense.data = weight.dequantize()
    return experts, exact.double().cpu()


def results(module, name, tokens=9):
    """Returns the result, and the gradients of the inputs."""
    generator, like = torch.Generator().manual_seed(1), module.down_proj
    x, scores, dy = (torch.randn(tokens, size, generator=generator).bfloat16() for size in (WIDTH, COUNT, WIDTH))
    weights, ids = scores.sigmoid().topk(2)
    x, weights = (each.to(like.device, like.dtype).requires_grad_() for each in (x, weights))
    if name == "Llama4TextExperts":
        factors = weights.new_zeros(tokens, COUNT).scatter(1, ids.to(like.device), weights)
        y = module((factors.T[..., None] * x).flatten(0, 1)).view(COUNT, tokens, WIDTH).sum(0)
    else:
        y = module(x, ids.to(like.device), weights)
    assert y.dtype == like.dtype
    return [each.detach().double().cpu() for each in (y, *torch.autograd.grad(y, (x, weights), dy.to(y)))]


def assert_same(found, expected, limit=2e-5):
    for one, other in zip(found, expected, strict=True):
        assert ((one - other).abs() <= limit * other.abs().max()).all()


@pytest.mark.parametrize("name", CLASSES)
def test_every_class_is_quantized_and_gives_its_own_results(name):
    experts, exact = quantized_and_exact(name, "cpu")
    assert_same(results(experts, name), results(exact, name))


@pytest.mark.parametrize("name", UNUSUAL)
def test_each_kind_on_each_device_and_after_pickling(backend, name):
    experts, exact = quantized_and_exact(name, backend.device)
    assert_same(results(twin := pickle.loads(pickle.dumps(experts)), name), results(exact, name))
    for tokens in (1, 70):
        assert_same(results(twin.half(), name, tokens)[:1], results(exact, name, tokens)[:1], 4e-3)


@pytest.mark.parametrize("name", sorted(set(UNUSUAL) - {"Llama4TextExperts"}))
def test_each_kind_stays_dense_on_our_implementation(backend, name):
    module = made(name, backend.device).requires_grad_(False)
    expected = results(copy.deepcopy(module).double().cpu(), name)
    module.config._experts_implementation = "pycublaslt"
    assert_same(results(module, name), expected)
    assert_same(results(module.half(), name)[:1], expected[:1], 4e-3)


@pytest.mark.gpu
def test_dense_gpt_oss_experts_run_on_tensor_cores():
    module = made("GptOssExperts", "cuda").requires_grad_(False).bfloat16()
    module.config._experts_implementation = "pycublaslt"
    results(module, "GptOssExperts")
    with torch.profiler.profile() as profile:
        results(module, "GptOssExperts")
    kernels = " ".join(event.name for event in profile.events())
    assert "prefill" in kernels and "grouped_general" not in kernels


@pytest.mark.parametrize(("name", "setting"), [("DeepseekV4Experts", "limit"), ("Llama4TextExperts", "act_fn")])
def test_a_later_change_to_the_gate_is_followed(name, setting):
    experts, exact = quantized_and_exact(name, "cpu")
    results(experts, name)
    for module in (experts, exact):
        setattr(module, setting, 0.25 if setting == "limit" else torch.nn.ReLU())
    assert_same(results(experts, name), results(exact, name))


def test_the_norm_after_the_experts_still_trains():
    if "ErgoExperts" not in CLASSES:
        pytest.skip("this transformers has no such experts")
    experts, _ = quantized_and_exact("ErgoExperts", "cpu")
    experts(torch.randn(3, WIDTH), torch.tensor([[0, 1], [1, COUNT], [0, 1]]), torch.rand(3, 2)).sum().backward()
    assert experts.post_expert_norm.weight.grad.any(1).tolist() == [True, True, False, False]


def test_a_module_that_only_looks_like_llama_4s_stays_dense():
    module = made("Llama4TextExperts")

    class Swapped(type(module)):
        def forward(self, hidden_states):
            rows = hidden_states.view(self.gate_up_proj.shape[0], -1, self.hidden_size)
            up, gate = torch.bmm(rows, self.gate_up_proj).chunk(2, dim=-1)
            return torch.bmm(up * self.act_fn(gate), self.down_proj).view(-1, self.hidden_size)

    module.__class__ = Swapped
    with pytest.warns(UserWarning, match="stacked experts of an unsupported kind"):
        ltt.convert(torch.nn.ModuleDict({"experts": module, "other": torch.nn.Linear(32, 32)}), POLICY)


@pytest.mark.parametrize("precision", ["default", pytest.param("fp8", marks=pytest.mark.needs("has_wgmma"))])
def test_a_modules_precision_applies_and_is_pickled(backend, precision):
    name, amp = "MixtralExperts", lt.AMPConfig(precision, batch_invariant=True)
    experts, exact = quantized_and_exact(name, backend.device, precision=amp)
    experts = pickle.loads(pickle.dumps(experts)).half()
    assert "batch-invariant" in repr(experts)
    found, expected = results(experts, name, 200)[0], results(exact, name, 200)[0]
    error = (found - expected).norm() / expected.norm()
    assert 0.02 < error < 0.08 if precision == "fp8" else error < 0.002
    x, (weights, ids) = torch.randn(200, WIDTH).half(), torch.rand(200, COUNT).topk(2)
    inputs = [each.to(backend.device) for each in (x, ids, weights)]
    assert torch.equal(experts(*inputs)[7:8], experts(*(each[7:8] for each in inputs)))
