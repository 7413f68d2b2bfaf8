"""Calibrating whole models, through `convert`, the plug-in and the command line."""

import collections
import copy
import pickle

import pytest

import pycublaslt as lt

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
pytest.importorskip("accelerate")

import tokenizers  # noqa: E402
from safetensors.torch import load_file, save_file  # noqa: E402

import pycublaslt.torch as ltt  # noqa: E402
from pycublaslt import cli  # noqa: E402
from pycublaslt.torch.calibration import fitting, samples  # noqa: E402
from pycublaslt.torch.models import calibrating  # noqa: E402
from pycublaslt.transformers import PycublasltConfig  # noqa: E402
from tests.support.families import FAMILIES, HEADS, IMAGE, made, quantized_in, twin_of  # noqa: E402

INT4, LLAMA = lt.PerGroupInt4(32), "LlamaForCausalLM"
MIXTURES = {
    "MixtralForCausalLM": {"num_local_experts": 4},
    "GptOssForCausalLM": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "Qwen2MoeForCausalLM": {"num_experts": 6, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 64},
}
Auto = transformers.AutoModelForCausalLM
pytestmark = pytest.mark.filterwarnings("ignore:fuse ", "ignore:the model is not fused")


@pytest.fixture(autouse=True)
def short(monkeypatch):
    monkeypatch.setattr("pycublaslt.transformers.quantizer._WARM_ROWS", 1)
    monkeypatch.setattr(samples, "LENGTH", 16)
    monkeypatch.setattr(samples, "BATCH_TOKENS", 256)
    monkeypatch.setattr(samples, "SAMPLED_TOKENS", {"cpu": 512, "cuda": 512})


@pytest.fixture
def device(backend):
    return backend.device


@pytest.fixture
def streaming(monkeypatch):
    """The plug-in works on the CPU as it does on a GPU."""
    monkeypatch.setattr("pycublaslt.transformers.quantizer._stays_on_cpu", lambda _: False)


def ids(seed, shape=(32, 16)):
    return torch.randint(3, IMAGE, shape, generator=torch.Generator().manual_seed(seed))


def varied(family, seed):
    """The family's inputs, with other tokens and pixels."""
    torch.manual_seed(seed)
    inputs = dict(FAMILIES[family][1])
    for name, value in inputs.items():
        if value.is_floating_point():
            inputs[name] = torch.randn_like(value)
        elif name.endswith("input_ids"):
            inputs[name] = ids(seed, value.shape).where(value != IMAGE, IMAGE)
    return inputs


def decoder(family):
    if family not in MIXTURES:
        return made(family)
    torch.manual_seed(0)
    kind = getattr(transformers, family)
    model = kind(kind.config_class(**HEADS | MIXTURES[family])).eval()
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 20
    return model


@torch.no_grad()
def error(model, dense, tokens):
    """The median over tokens, since a few choose other experts."""
    found, exact = (each(tokens.to(each.device)).logits.double().cpu() for each in (model, dense))
    return float((found - exact).norm(dim=-1).median())


def values(model):
    weights = ((name, each) for name, each in model.named_parameters() if isinstance(each, lt.QuantizedWeight))
    return {name: weight.dequantize().cpu() for name, weight in weights}


def assert_same(found, expected):
    assert expected and found.keys() == expected.keys()
    assert [name for name in expected if not torch.equal(found[name], expected[name])] == []


def hooks_in(model):
    return [name for name, each in model.named_modules() if each._forward_pre_hooks]


def inputs_in(model, batches, names):
    found = collections.defaultdict(list)
    for name in names:
        model.get_submodule(name).register_forward_pre_hook(lambda _, x, name=name: found[name].append(x[0].clone()))
    with torch.no_grad():
        for batch in batches:
            model(**{name: each.double() if each.is_floating_point() else each for name, each in batch.items()})
    return found


@pytest.mark.filterwarnings("ignore:these weights are quantized without", "ignore:convert leaves")
@pytest.mark.parametrize("family", FAMILIES)
def test_each_layer_is_fitted_to_its_inputs_in_the_whole_model(family, monkeypatch):
    """The dense stream is the original's. In a plain decoder, the other one is the finished model's."""
    dense, batches, seen = made(family), [varied(family, seed) for seed in range(2)], collections.defaultdict(list)
    model, inputs_of = copy.deepcopy(dense), calibrating._BlockCalibration._inputs
    names = {module: name for name, module in model.named_modules()}

    def watched(self, layer):
        for call, x, tensors in inputs_of(self, layer):
            seen[names[layer]].append((x, tensors[0], fitting.has_every_token(x, call)))
            yield call, x, tensors

    monkeypatch.setattr(calibrating._BlockCalibration, "_inputs", watched)
    ltt.convert(model, INT4, calibration=batches)
    assert quantized_in(model).keys() == quantized_in(ltt.convert(copy.deepcopy(dense), INT4)).keys() and seen
    exact, finished = (
        inputs_in(each, batches, seen) for each in (copy.deepcopy(dense).double(), twin_of(dense, model))
    )
    # OPT has a layer before its blocks, and Mamba reads a weight without calling its layer.
    is_plain = family.endswith(("ForCausalLM", "LMHeadModel")) and "OPT" not in family and "Mamba" not in family
    for name, found in seen.items():
        assert len(found) == len(exact[name])
        for (x, z, is_aligned), exact_x, exact_z in zip(found, exact[name], finished[name]):
            assert not is_aligned or torch.allclose(x.double(), exact_x, atol=1e-3), name
            if is_plain:
                assert torch.allclose(z.double(), exact_z, atol=1e-3), name
    assert not hooks_in(model)


@pytest.mark.parametrize("family", [LLAMA, "GPT2LMHeadModel", *MIXTURES])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_it_lowers_the_error_on_other_text(family, dtype, device):
    dense = decoder(family).to(dtype)
    plain, fitted = (ltt.convert(copy.deepcopy(dense).to(device), INT4, calibration=each) for each in (None, ids(0)))
    assert error(fitted, dense.float(), ids(1)) < 0.9 * error(plain, dense, ids(1))
    assert [each.nbytes for each in fitted.parameters()] == [each.nbytes for each in plain.parameters()]


def test_self_repeats_and_leaves_the_model_and_the_generators_as_they_were(device):
    dense, found = made(LLAMA), []
    for seed in range(2):
        model = copy.deepcopy(dense).to(device).train()
        model.generation_config.update(repetition_penalty=1.0 + seed, eos_token_id=list(range(90 * seed + 1)))
        settings = model.generation_config.to_dict()
        torch.manual_seed(seed)
        expected = torch.rand(3, device=device)
        torch.manual_seed(seed)
        with torch.inference_mode(bool(seed)), torch.autocast(device, enabled=bool(seed)):
            found.append(values(ltt.convert(model, INT4, calibration="self")))
        assert torch.equal(torch.rand(3, device=device), expected)
        assert model.generation_config.to_dict() == settings and all(each.training for each in model.modules())
    assert_same(*found)
    assert error(model.eval(), dense, ids(1)) < 0.9 * error(ltt.convert(made(LLAMA), INT4), dense, ids(1))


def test_every_form_of_the_same_ids_gives_the_same_weights():
    tokens = ids(0, (16, 16))
    forms = (
        tokens.int().numpy(),
        [tokens.tolist()],
        iter([tokens]),
        [(tokens,)],
        {"input_ids": tokens, "labels": tokens},
    )
    expected = values(ltt.convert(made(LLAMA), INT4, calibration=tokens))
    for form in forms:
        assert_same(values(ltt.convert(made(LLAMA), INT4, calibration=form)), expected)
    assert_same(values(ltt.convert(ltt.convert(made(LLAMA)), INT4, calibration=tokens)), expected)


def test_a_model_inside_another_keeps_no_kv_cache_between_runs():
    wrapped = ltt.convert(torch.nn.Sequential(made(LLAMA)), INT4, calibration=ids(0))[0]
    assert wrapped.config.use_cache
    assert len(quantized_in(wrapped)) == 14 and error(wrapped, made(LLAMA), ids(1)) < 0.9 * error(
        ltt.convert(made(LLAMA), INT4), made(LLAMA), ids(1)
    )


def test_a_fused_model_and_a_head_are_calibrated(device):
    dense = made(LLAMA)
    models = [ltt.convert(made(LLAMA).to(device)) for _ in range(3)]
    ltt.fuse(models[0])
    for model, sample in zip(models, (ids(0), ids(0), None)):
        ltt.convert(model, INT4, head=INT4, calibration=sample)
    fused, unfused, plain = (error(model, dense, ids(1)) for model in models)
    assert fused < 1.05 * unfused < 0.9 * plain
    heads = (ltt.convert(made(LLAMA).to(device), head=INT4, calibration=each) for each in (ids(0), None))
    assert error(next(heads), dense, ids(1)) < error(next(heads), dense, ids(1))


def test_a_model_in_float64_is_calibrated():
    plain, fitted = (ltt.convert(made(LLAMA).double(), INT4, calibration=each) for each in (None, ids(0)))
    assert error(fitted, made(LLAMA), ids(1)) < 0.9 * error(plain, made(LLAMA), ids(1))


def test_padding_has_no_say():
    mask, found = (torch.arange(16) >= torch.arange(32)[:, None] % 8).long(), []
    for padding in (5, 50):
        batch = {"input_ids": ids(0).where(mask == 1, padding), "attention_mask": mask}
        found.append(values(ltt.convert(made(LLAMA), INT4, calibration=batch)))
    assert_same(*found)


def test_too_few_tokens_and_unused_layers_give_the_uncalibrated_weights(device):
    plain = values(ltt.convert(made(LLAMA).to(device), INT4))
    assert_same(values(ltt.convert(made(LLAMA).to(device), INT4, calibration=ids(0, (1, 3)))), plain)
    family = "LlavaForConditionalGeneration"
    with pytest.warns(UserWarning, match="without calibration.*vision_tower"):
        found = values(ltt.convert(made(family).to(device), INT4, calibration=ids(0)))
    for name, weight in values(ltt.convert(made(family).to(device), INT4)).items():
        assert torch.equal(found[name], weight) == ("language_model" not in name)


def test_an_expert_is_fitted_to_its_own_tokens_and_an_unused_one_is_not(device):
    dense = decoder("GptOssForCausalLM")
    dense.model.layers[0].mlp.router.bias.data[3] = -1e4
    plain, fitted = (
        values(ltt.convert(copy.deepcopy(dense).to(device), INT4, calibration=each)) for each in (None, ids(0))
    )
    for part in ("gate_up_proj", "down_proj"):
        name = f"model.layers.0.mlp.experts.{part}"
        assert [torch.equal(*each) for each in zip(fitted[name], plain[name])] == [False, False, False, True]


class Writing(torch.nn.Module):
    """A block that writes to its input, in a model that writes to the block's result."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(32, 32)

    def forward(self, x):
        return x.add_(self.layer(x.tanh()))


class Chain(torch.nn.Module):
    def __init__(self, writes):
        super().__init__()
        self.blocks, self.writes = torch.nn.ModuleList(Writing() for _ in range(3)), writes

    def forward(self, x):
        for block in self.blocks:
            x = block(x).mul_(3) if self.writes else block(x)
        return x


@pytest.mark.parametrize("writes", [False, True])
@pytest.mark.parametrize("room", [0, 1 << 30])
def test_writes_in_place_spoil_neither_a_stream_nor_the_data(writes, room, device, monkeypatch):
    model, x, seen, add = Chain(writes).to(device), torch.randn(64, 32), [], fitting.Statistics.add
    before, exact = x.clone(), inputs_in(copy.deepcopy(model).cpu().double(), [{"x": x}], ["blocks.2.layer"])
    monkeypatch.setattr(samples, "room_on", lambda _: room)
    monkeypatch.setattr(fitting.Statistics, "add", lambda self, *given: (seen.append(given[0]), add(self, *given)))
    ltt.convert(model, INT4, calibration=[x])
    assert torch.equal(x, before) and torch.allclose(seen[2].cpu().double(), exact["blocks.2.layer"][0], atol=1e-4)


@pytest.mark.parametrize(
    ("family", "calibration", "message"),
    [
        (LLAMA, [ids(0), ids(1) + 90], "outside an embedding table of 96"),
        (LLAMA, -ids(0), "outside an embedding table"),
        ("GPT2LMHeadModel", ids(0, (1, 1025)), "the id 1024 is outside"),
        ("Dinov2Model", [torch.ones(1, 3, 8, 8), torch.full((1, 3, 8, 8), torch.nan)], "batch 1 holds NaN"),
        ("BertForMaskedLM", "self", "needs a causal language model"),
        ("T5ForConditionalGeneration", "self", "needs a causal language model"),
        (LLAMA, "wikitext", 'pass "self"'),
        (LLAMA, ["some text"], "tokenize"),
        (LLAMA, [], "no batches"),
        (LLAMA, ids(0)[:, :0], "no values"),
        (LLAMA, ids(0).float(), "got a tensor of"),
        (LLAMA, [[[1, 2], [3]]], "unequal lengths"),
        (LLAMA, True, 'pass "self"'),
    ],
)
def test_bad_data_raises_before_any_layer_changes(family, calibration, message, device):
    model = made(family).to(device)
    before = [(type(each), *map(id, each.parameters(False))) for each in model.modules()]
    with pytest.raises(lt.Error, match=message):
        ltt.convert(model, INT4, calibration=calibration)
    assert before == [(type(each), *map(id, each.parameters(False))) for each in model.modules()]
    assert not hooks_in(model)


def test_it_needs_a_policy():
    for attempt in (lambda: ltt.convert(made(LLAMA), calibration="self"), lambda: PycublasltConfig(calibration="self")):
        with pytest.raises(lt.ArgumentError, match="give a policy"):
            attempt()


@pytest.mark.parametrize("failure", [KeyboardInterrupt, torch.OutOfMemoryError])
@pytest.mark.parametrize("at", [1, 4, 9, 13, 18])
def test_after_a_failure_inside_a_block_every_layer_works_and_the_rest_can_follow(failure, at, device):
    dense, model, calls = made(LLAMA), made(LLAMA).to(device), iter(range(1000))

    def fail(*_):
        if next(calls) == at:
            raise failure("no more")

    hooks = [layer.mlp.register_forward_pre_hook(fail) for layer in model.model.layers]
    with pytest.raises(failure):
        ltt.convert(model, INT4, calibration=ids(0))
    for hook in hooks:
        hook.remove()
    assert not hooks_in(model) and all(isinstance(each, torch.nn.Parameter) for each in model.parameters())
    assert error(model, twin_of(dense, model), ids(1)) < 1e-3
    assert len(quantized_in(ltt.convert(model, INT4, calibration=ids(0)))) == 14


# The plug-in and the command line.


def saved(family, folder):
    decoder(family).save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{each}": each for each in range(96)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Split(" ", "removed")
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder


def loaded(folder, device="cpu", **options):
    return Auto.from_pretrained(folder, device_map=device, quantization_config=PycublasltConfig(INT4, **options))


@pytest.mark.parametrize("family", [LLAMA, "GPT2LMHeadModel", *MIXTURES])
def test_streamed_weights_are_as_good_as_those_of_convert(family, device, streaming, tmp_path):
    dense, sample = decoder(family), ids(0)
    model = loaded(saved(family, tmp_path), device, calibration=sample, head=lt.PerChannelInt8())
    converted = ltt.convert(decoder(family).to(device), INT4, calibration=sample, head=lt.PerChannelInt8())
    assert error(model, dense, ids(1)) == pytest.approx(error(converted, dense, ids(1)), rel=0.05)
    assert model.config.quantization_config.calibration is None and values(model).keys() == values(converted).keys()
    options = {"quantization_config": PycublasltConfig(INT4, calibration=sample, head=lt.PerChannelInt8())}
    unsaved = type(dense).from_pretrained(
        None, config=dense.config, state_dict=dense.state_dict(), device_map=device, **options
    )
    assert_same(values(unsaved), values(model))


@pytest.mark.parametrize("family", [LLAMA, "MixtralForCausalLM"])
def test_the_plugin_samples_for_itself_and_saves_the_values(family, device, tmp_path):
    dense, folder = decoder(family), saved(family, tmp_path / "dense")
    model = loaded(folder, device, calibration="self")
    assert error(model, dense, ids(1)) < 0.9 * error(loaded(folder, device), dense, ids(1))
    assert_same(values(loaded(folder, device, calibration="self")), values(model))
    for name in ("pycublaslt", "compressed-tensors"):
        ltt.save_model(model, tmp_path / name, format=name)
        assert_same(values(ltt.from_pretrained(tmp_path / name, device)), values(model))


def test_a_checkpoint_that_changes_meanwhile_is_noticed(streaming, tmp_path, monkeypatch):
    path, traced = saved(LLAMA, tmp_path) / "model.safetensors", calibrating.traced

    def replacing(*arguments):
        save_file({name: -each for name, each in load_file(path).items()}, tmp_path / "new")
        (tmp_path / "new").replace(path)
        return traced(*arguments)

    monkeypatch.setattr(calibrating, "traced", replacing)
    with pytest.raises(lt.CheckpointError, match="has changed"):
        loaded(tmp_path, calibration=ids(0))


def test_a_config_keeps_self_and_never_drops_batches_silently():
    assert PycublasltConfig.from_dict(PycublasltConfig(INT4, calibration="self").to_dict()).calibration == "self"
    config = pickle.loads(pickle.dumps(PycublasltConfig(INT4, calibration=iter([ids(0)]))))
    assert torch.equal(config.calibration[0].args[0], ids(0))
    with pytest.raises(lt.ArgumentError, match="calibration"):
        PycublasltConfig.from_dict(config.to_dict())


def by_command(folder, target, device, *flags):
    flags = "--policy", "int4", "--group-size", "32", "--device", device, *flags
    assert cli.main([*map(str, ("quantize", folder, target, *flags))]) == 0
    return values(ltt.from_pretrained(target, "cpu"))


@pytest.mark.parametrize("family", [LLAMA, "GPT2LMHeadModel", *MIXTURES])
def test_the_command_gives_the_weights_of_the_plugin(family, device, tmp_path):
    folder = saved(family, tmp_path / "dense")
    skip = "0.self_attn.o_proj" if family == LLAMA else "0.attn" if "GPT2" in family else "0.self_attn"
    expected = [values(loaded(folder, device, skip=skip, calibration=each)) for each in (None, "self")]
    for flags, is_calibrated in (
        ((), device == "cuda"),
        (("--calibration", "Self"), True),
        (("--calibration", "none"), False),
    ):
        assert_same(by_command(folder, tmp_path / "new", device, "--skip", skip, *flags), expected[is_calibrated])


def test_the_command_takes_a_text_file(tmp_path, capsys):
    folder, tokens, path = saved(LLAMA, tmp_path / "dense"), ids(0, (17, 16)), tmp_path / "sample.txt"
    text = " ".join(f"w{each}" for each in tokens.flatten().tolist())
    expected = values(loaded(folder, calibration=tokens, head=lt.PerChannelInt8()))
    for encoding in ("utf-8", "utf-8-sig"):
        path.write_text(text, encoding)
        assert_same(by_command(folder, tmp_path / "new", "cpu", "--calibration", path, "--head", "int8"), expected)
    (tmp_path / "empty.txt").write_text(" \r\n")
    path.write_text(text, "utf-16")
    for flags, message in (
        (("--calibration", path), "UTF-8"),
        (("--calibration", tmp_path / "absent.txt"), "cannot be read"),
        (("--calibration", tmp_path / "empty.txt"), "no tokens"),
        (("--calibration", "self", "--scaling", "absmax"), "leave out --scaling"),
        (("--calibration", "self", "--policy", "none"), "give a --policy"),
    ):
        assert cli.main([*map(str, ("quantize", folder, tmp_path / "other", "--policy", "int4", *flags))]) == 2
        assert message in capsys.readouterr().err and not (tmp_path / "other").exists()
