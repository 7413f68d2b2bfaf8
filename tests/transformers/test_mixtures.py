"""Whole models with stacked experts."""

import copy
import pickle
import shutil

import pytest

import pycublaslt as lt
from tests.support.processes import ROOT

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
pytest.importorskip("accelerate")

from safetensors.torch import load_file, save_file  # noqa: E402

import pycublaslt.torch as ltt  # noqa: E402
from pycublaslt.cli import main  # noqa: E402
from pycublaslt.torch.experts.gates import layout_of  # noqa: E402
from pycublaslt.torch.experts.module import QuantizedExperts  # noqa: E402
from pycublaslt.transformers import PycublasltConfig, graph_decode  # noqa: E402

SAMPLES = ROOT / "tests/data/mixtures"
QUANTIZED = ["qwen3_moe_ct_int4", "mixtral_gptq_int4", "gpt_oss_mxfp4", "deepseek_v3_fp8"]
DENSE, INT4 = "mixtral_bf16", lt.PerGroupInt4(32)
LIMITS = {torch.float32: 1e-4, torch.float16: 0.005, torch.bfloat16: 0.025}
Auto = transformers.AutoModelForCausalLM
pytestmark = pytest.mark.filterwarnings("ignore:fuse ", "ignore:the model is not fused")


@pytest.fixture(autouse=True)
def short_warm_up(monkeypatch):
    monkeypatch.setattr("pycublaslt.transformers.quantizer._WARM_ROWS", 1)


@pytest.fixture
def folder_of(tmp_path):
    """A copy of a sample without its expected values, and with any change to its tensors."""

    def copied(sample, change=lambda tensors: tensors):
        (folder := tmp_path / sample).mkdir()
        shutil.copy(SAMPLES / sample / "config.json", folder)
        save_file(change(load_file(SAMPLES / sample / "model.safetensors")), folder / "model.safetensors")
        return folder

    return copied


def by_plugin(folder, device="cpu", *arguments, dtype=torch.float32, **options):
    config = PycublasltConfig(*arguments, **options)
    return Auto.from_pretrained(folder, quantization_config=config, device_map=device, dtype=dtype)


def logits(model, sample=DENSE):
    tokens = load_file(SAMPLES / sample / "expected.safetensors")["input_ids"]
    with torch.no_grad():
        return model(tokens.to(model.device)).logits.cpu().double()


def assert_near(found, expected, limit):
    """Token by token."""
    assert ((found - expected).norm(dim=-1) <= 2 * limit * expected.norm(dim=-1)).all()
    assert (found - expected).norm() <= limit * expected.norm()


def check(model, sample):
    assert_near(
        logits(model, sample), load_file(SAMPLES / sample / "expected.safetensors")["logits"], LIMITS[model.dtype]
    )


def mixtures_in(model):
    return [module for module in model.modules() if isinstance(module, QuantizedExperts)]


@pytest.mark.parametrize("sample", QUANTIZED)
def test_published_checkpoints_give_their_producers_logits(backend, folder_of, sample):
    folder, narrow = folder_of(sample), torch.float16 if "gptq" in sample else torch.bfloat16
    models = (
        ltt.from_pretrained(folder, backend.device, dtype="float32"),
        by_plugin(folder, backend.device, dtype=narrow),
    )
    for model in models:
        assert len(mixtures_in(model)) == model.config.num_hidden_layers
        assert all(parameter.dim() < 3 or isinstance(parameter, lt.QuantizedWeight) for parameter in model.parameters())
        check(model, sample)


@pytest.mark.parametrize("sample", QUANTIZED)
def test_every_way_of_saving_keeps_the_bits(folder_of, sample, tmp_path):
    model = by_plugin(folder := folder_of(sample), fuse=False)
    model.save_pretrained(tmp_path / "theirs")
    ltt.save_model(model, tmp_path / "ours")
    lt.save_checkpoint(lt.load_checkpoint(folder, "cpu"), tmp_path / "layers")
    twins = [by_plugin(tmp_path / "theirs", fuse=False), copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    twins += [ltt.from_pretrained(tmp_path / name, "cpu", dtype="float32") for name in ("theirs", "ours", "layers")]
    for twin in twins:
        assert torch.equal(logits(twin, sample), logits(model, sample))


def small(family, **changes):
    sizes = {"hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 1, "vocab_size": 64, "head_dim": 16}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 5, "num_experts_per_tok": 2}
    torch.manual_seed(0)
    model = Auto.from_config(
        getattr(transformers, f"{family}Config")(**sizes | changes), experts_implementation="eager"
    ).eval()
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.3)
    return model


def rounded(model, policy):
    """Returns the model in float64, with each projection of each expert rounded to the policy."""
    twin = copy.deepcopy(model)
    experts = twin.model.layers[0].mlp.experts
    both, down = (
        each.data.mT if experts.is_transposed else each.data for each in (experts.gate_up_proj, experts.down_proj)
    )
    halves = both.chunk(2, 1) if getattr(experts, "is_concatenated", True) else (both[:, ::2], both[:, 1::2])
    for stack in (*halves, down):
        for matrix in stack:
            matrix.copy_(lt.quantize(matrix, policy).dequantize())
    return twin.double()


ALL_BUT_EXPERTS = ["q_proj", "k_proj", "v_proj", "o_proj", "lm_head"]


@pytest.mark.parametrize("family", ["Mixtral", "GptOss"])
def test_converting_keeps_results_and_gradients(backend, family):
    model = small(family)
    exact, embedded = rounded(model, INT4), torch.randn(2, 9, 64)
    ltt.convert(model.to(backend.device), INT4, skip=ALL_BUT_EXPERTS)
    results = []
    for each in (model, exact):
        x, block = embedded.to(each.device, each.dtype).requires_grad_(), each.model.layers[0].mlp
        y = each(inputs_embeds=x).logits
        router = block.router if family == "GptOss" else block.gate
        results.append([y, *torch.autograd.grad(y.square().sum(), (x, router.weight))])
    for found, expected in zip(*results):
        assert_near(found.detach().cpu().flatten(), expected.detach().flatten(), 1e-4)
    assert "5 experts" in ltt.summary(model) and "5 of 64 -> 48 -> 64" in repr(model)


def test_the_plugin_quantizes_while_loading_as_convert_does(backend, folder_of):
    folder, policy = folder_of(DENSE), lt.PerChannelInt8()
    converted = ltt.convert(ltt.from_pretrained(folder, backend.device, dtype="float32"), policy, skip="lm_head")
    loaded = by_plugin(folder, backend.device, policy, fuse=False)
    assert mixtures_in(loaded) and torch.equal(logits(loaded), logits(converted))
    assert not mixtures_in(by_plugin(folder, "cpu", policy, skip="experts"))


UNUSUAL = {
    "Llama4Text": {"intermediate_size_mlp": 64, "num_experts_per_tok": 1},
    "NemotronH": {"layers_block_type": ["attention", "moe"], "num_hidden_layers": 2, "n_routed_experts": 5}
    | {"moe_intermediate_size": 48, "moe_shared_expert_intermediate_size": 32},
}


@pytest.mark.parametrize("family", UNUSUAL)
def test_unusual_experts_through_every_door(backend, family, tmp_path):
    (twin := small(family, **UNUSUAL[family])).save_pretrained(source := tmp_path / "dense")
    options = ["--policy", "int4", "--group-size", "32", "--device", backend.device, "--calibration", "none"]
    assert main(["quantize", str(source), str(tmp_path / "command"), *options]) == 0
    model = by_plugin(source, backend.device, INT4)
    model.save_pretrained(tmp_path / "saved")
    for name, weight in model.named_parameters():
        if isinstance(weight, lt.QuantizedWeight):
            twin.get_parameter(name).data = weight.dequantize().cpu()
    tokens, greedy = torch.arange(3, 23)[None], {"max_new_tokens": 8, "do_sample": False}
    others = by_plugin(tmp_path / "saved", backend.device), ltt.from_pretrained(tmp_path / "command", backend.device)
    for each in (model, *others):
        assert len(mixtures_in(each)) == 1
        assert_near(each(tokens.to(each.device)).logits.cpu(), twin.double()(tokens).logits, 1e-4)
    assert torch.equal(model.generate(tokens.to(model.device), **greedy).cpu(), twin.generate(tokens, **greedy))


@pytest.mark.parametrize("family", UNUSUAL)
def test_unusual_experts_gain_by_calibration(backend, family):
    dense, tokens = small(family, **UNUSUAL[family]).to(backend.device), torch.randint(12, (16, 64)).to(backend.device)
    skip = [name for name, module in dense.named_modules() if isinstance(module, torch.nn.Linear)]
    errors = [
        (
            ltt.convert(copy.deepcopy(dense), INT4, skip=skip, calibration=each)(tokens).logits - dense(tokens).logits
        ).norm()
        for each in (None, tokens)
    ]
    assert errors[1] < 0.8 * errors[0]


def test_the_command_line_quantizes_experts_that_are_stored_singly(folder_of, tmp_path):
    folder = folder_of(DENSE)
    options = ["--policy", "int8", "--device", "cpu", "--skip", "gate", "--skip", "lm_head"]
    assert main(["quantize", str(folder), str(tmp_path / "new"), *options]) == 0
    model = ltt.from_pretrained(tmp_path / "new", "cpu", dtype="float32")
    expected = by_plugin(folder, "cpu", lt.PerChannelInt8(), fuse=False)
    assert mixtures_in(model) and torch.equal(logits(model), logits(expected))


def test_dense_experts_run_on_our_implementation(backend, folder_of):
    model = ltt.from_pretrained(folder_of(DENSE), backend.device, experts_implementation="pycublaslt")
    check(model, DENSE)
    model(torch.zeros((1, 2), dtype=torch.long, device=model.device)).logits.sum().backward()
    assert all(each.grad.any() for name, each in model.named_parameters() if ".experts." in name)
    model, tokens = small("GptOss").to(backend.device), torch.arange(20, device=backend.device)[None]
    with torch.no_grad():
        expected = copy.deepcopy(model).double()(tokens).logits
        model.set_experts_implementation("pycublaslt")
        assert_near(model(tokens).logits, expected, 1e-4)


def test_graph_decoding_gives_generates_tokens(backend, folder_of):
    model = by_plugin(folder_of(QUANTIZED[0]), backend.device)
    prompt, options = torch.arange(3, 12, device=backend.device)[None], {"max_new_tokens": 8, "do_sample": False}
    assert torch.equal(
        model.generate(prompt, custom_generate=graph_decode, **options), model.generate(prompt, **options)
    )


@pytest.mark.parametrize("policy", [None, INT4], ids=str)
def test_a_block_compiles_as_one_graph(policy):
    model, x = small("GptOss"), torch.randn(1, 5, 64)
    model.set_experts_implementation("pycublaslt")
    block = (ltt.convert(model, policy, skip=ALL_BUT_EXPERTS) if policy else model).model.layers[0].mlp
    with torch.no_grad():
        assert torch.equal(block(x)[0], torch.compile(block, fullgraph=True, backend="aot_eager")(x)[0])


def test_a_state_dict_loads_in_place_and_a_wrong_one_changes_nothing():
    dense = small("Mixtral")
    source, target = (ltt.convert(each, INT4) for each in (copy.deepcopy(dense), Auto.from_config(dense.config)))
    (experts,), state, tokens = mixtures_in(target), source.state_dict(), torch.arange(20)[None]
    address, key = experts.down_proj._packed.data_ptr(), "model.layers.0.mlp.experts.3.up_proj.scales"
    target.load_state_dict(state)
    assert experts.down_proj._packed.data_ptr() == address
    other = ltt.convert(copy.deepcopy(dense), lt.PerChannelFp8()).model.layers[0].mlp.experts.state_dict()
    lacking = {name: each for name, each in experts.state_dict().items() if not key.endswith(name)}
    attempts = {"another format": other, "scales is missing": lacking, "gate_up_proj is missing": {"down_proj": 0}}
    for message, wrong in attempts.items():
        with pytest.raises(lt.CheckpointError, match=message):
            experts.load_state_dict(wrong, strict=False)
    with pytest.raises(lt.UnsupportedError, match="is a copy"):
        state[key].mul_(2)
    assert torch.equal(target.eval()(tokens).logits, source(tokens).logits)


def test_a_state_dict_with_dense_experts_among_quantized_layers_loads_whole():
    """Release 0.1 converted a mixture so."""
    stored, tokens = ltt.convert(small("GptOss"), INT4, skip="experts"), torch.arange(20)[None]
    model = ltt.convert(Auto.from_config(stored.config), INT4).eval()
    with pytest.warns(UserWarning, match="become dense"):
        model.load_state_dict(stored.state_dict())
    assert torch.equal(model(tokens).logits, stored(tokens).logits)


@pytest.mark.parametrize("sample", QUANTIZED[1:3])
def test_dequantizing_gives_transformers_own_experts_back(folder_of, sample):
    model = by_plugin(folder_of(sample)).dequantize()
    assert not mixtures_in(model)
    check(model, sample)


def test_what_quantized_experts_cannot_do_raises(tmp_path):
    with pytest.warns(UserWarning, match="precision bf16 does not apply to experts"):
        ltt.convert(small("Mixtral"), INT4, precision="bf16")
    with pytest.raises(lt.UnsupportedError, match="only as whole stacks"):
        ltt.save_model(ltt.convert(small("GptOss"), INT4), tmp_path, format="compressed-tensors")


@pytest.mark.parametrize("policy", [INT4, lt.PerChannelFp8()], ids=str)
def test_transformers_alone_reads_exported_experts(folder_of, tmp_path, policy):
    pytest.importorskip("compressed_tensors")
    folder = folder_of(DENSE, lambda tensors: {name: each.float() for name, each in tensors.items()})
    model = by_plugin(folder, "cpu", policy, fuse=False)
    ltt.save_model(model, tmp_path / "model", format="compressed-tensors")
    options = ["--policy", "int4", "--group-size", "32"] if policy == INT4 else ["--policy", "fp8"]
    options += ["--device", "cpu", "--skip", "gate", "--skip", "lm_head", "--format", "compressed-tensors"]
    options += ["--scaling", "best"]  # as the plug-in
    assert main(["quantize", str(folder), str(tmp_path / "command"), *options]) == 0
    for exported in (tmp_path / "model", tmp_path / "command"):
        assert "model.layers.0.block_sparse_moe.experts.3.w2" in lt.load_checkpoint(exported, "cpu")
        assert torch.equal(logits(ltt.from_pretrained(exported, "cpu", dtype="float32")), logits(model))
        theirs = Auto.from_pretrained(exported, dtype=torch.float32)  # it rounds each weight to its scale's type
        assert_near(logits(theirs), logits(model), 2**-7 if policy == INT4 else 1e-4)


def test_the_command_line_quantizes_experts_that_are_stored_stacked(tmp_path, capsys):
    (model := small("GptOss")).save_pretrained(source := tmp_path / "dense")
    options = ["--policy", "int4", "--group-size", "32", "--device", "cpu", "--skip", "router", "--skip", "lm_head"]
    assert main(["quantize", str(source), str(tmp_path / "new"), *options]) == 0
    found, tokens = ltt.from_pretrained(tmp_path / "new", "cpu"), torch.arange(20)[None]
    expected = ltt.convert(model, INT4, skip="lm_head")
    assert mixtures_in(found) and torch.equal(found(tokens).logits, expected(tokens).logits)
    assert main(["quantize", str(source), str(tmp_path / "skipped"), *options, "--skip", "experts"]) == 0
    assert not mixtures_in(ltt.from_pretrained(tmp_path / "skipped", "cpu"))
    assert main(["quantize", str(source), str(tmp_path / "some"), *options, "--skip", "down_proj"]) != 0
    assert "name all or none" in capsys.readouterr().err


def test_a_write_to_quantized_experts_raises_and_changes_nothing():
    model = ltt.convert(small("Mixtral"), INT4)
    before = model(torch.arange(20)[None]).logits
    with pytest.raises(lt.UnsupportedError, match="cannot be changed in place"):
        mixtures_in(model)[0].down_proj[0] /= 2
    assert torch.equal(model(torch.arange(20)[None]).logits, before)


def test_blocks_of_zeros_leave_a_stack_to_the_fastest_kernels(folder_of):
    name = "model.layers.0.mlp.experts.down_proj"

    def zeroed(tensors):
        tensors[f"{name}_blocks"][1, 2, 0], tensors[f"{name}_scales"][1, 2, 0] = 0x80, 0
        return tensors

    stack = mixtures_in(by_plugin(folder_of(QUANTIZED[2], zeroed)))[0].down_proj._stored()[0]
    assert stack._format.ranges.usual and not stack[1].dequantize()[2, :32].any()


@pytest.mark.parametrize(
    "gate",
    [
        lambda gate, up: torch.nn.functional.silu(gate.clamp(max=300)) * up,
        lambda gate, up: torch.nn.functional.silu(up) * gate,
        lambda gate, up: gate * torch.sigmoid(1.702 * gate) * up,
    ],
)
def test_a_gate_that_we_lack_stays_dense(gate):
    model = small("Mixtral")
    experts = model.model.layers[0].mlp.experts
    assert layout_of(experts).activation == "silu"
    experts._apply_gate = lambda both: gate(*both.chunk(2, -1))
    with pytest.warns(UserWarning, match="stacked experts of an unsupported kind"):
        assert not mixtures_in(ltt.convert(model, INT4))


def without(text):
    return lambda tensors: {name: each for name, each in tensors.items() if text not in name}


def with_a_bias(tensors):
    return tensors | {"model.layers.0.mlp.experts.1.up_proj.bias": torch.ones(128)}


@pytest.mark.parametrize(
    ("sample", "change", "message"),
    [
        (QUANTIZED[0], without("1.mlp.experts.2."), r"lacks the down projection of model.layers.1.mlp.experts.2"),
        (QUANTIZED[1], without("experts.3.w3"), "lacks the up projection"),
        (QUANTIZED[2], without("down_proj_scales"), "down_proj_scales is missing"),
        (
            QUANTIZED[2],
            lambda t: {n: e[:3].clone() if "_proj_blocks" in n or "_scales" in n else e for n, e in t.items()},
            "lacks",
        ),
        (QUANTIZED[3], without(".experts."), "lacks 2 of the model's tensors"),
        (QUANTIZED[3], with_a_bias, "bias has no place"),
    ],
)
@pytest.mark.parametrize("load", [by_plugin, ltt.from_pretrained])
def test_a_checkpoint_that_does_not_fit_the_experts_is_refused(folder_of, sample, change, message, load):
    with pytest.raises(lt.CheckpointError, match=message):
        load(folder_of(sample, change), "cpu")


def test_a_dense_checkpoint_that_lacks_an_expert_is_refused(folder_of):
    folder = folder_of(DENSE, without("experts.3."))
    for load in (lambda: by_plugin(folder, "cpu", INT4), lambda: ltt.from_pretrained(folder, "cpu")):
        with pytest.raises(lt.CheckpointError, match="lacks the down projection|is stored as"):
            load()


def test_mixtrals_experts_may_have_the_newer_names(folder_of):
    def renamed(name):
        for old, new in (("block_sparse_moe", "mlp"), ("w1", "gate_proj"), ("w3", "up_proj"), ("w2", "down_proj")):
            name = name.replace(f".{old}.", f".{new}.")
        return name

    folder = folder_of(QUANTIZED[1], lambda tensors: {renamed(name): each for name, each in tensors.items()})
    check(by_plugin(folder), QUANTIZED[1])


def test_a_checkpoint_gives_gpt_oss_experts_as_layers_and_stacks(folder_of):
    checkpoint = lt.load_checkpoint(folder_of(QUANTIZED[2]), "cpu")
    stack = checkpoint.stack("model.layers.1.mlp.experts.{}.gate_proj")
    assert (stack.shape, stack.policy) == ((4, 96, 192), lt.PerGroupFp4(32))
    assert not any("blocks" in name for name in checkpoint.tensors)


def test_experts_that_become_dense_again_stay_as_frozen_as_they_were():
    model = small("GptOss")
    model.model.layers[0].mlp.experts.down_proj.requires_grad_(False)
    before = {name: parameter.requires_grad for name, parameter in model.named_parameters()}
    mixtures_in(ltt.convert(model, INT4, skip=ALL_BUT_EXPERTS))[0].make_dense()
    assert {name: parameter.requires_grad for name, parameter in model.named_parameters()} == before
