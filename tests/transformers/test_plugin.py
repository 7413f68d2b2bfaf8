"""Loading and saving through transformers' own methods."""

import copy
import json
import warnings

import pytest

import pycublaslt as lt
from tests.support import published
from tests.support.processes import python

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
pytest.importorskip("accelerate")

from safetensors.torch import load_file  # noqa: E402

import pycublaslt.torch as ltt  # noqa: E402
from pycublaslt.transformers import PycublasltConfig  # noqa: E402
from tests.support.families import FAMILIES, TOKENS, made, quantized_in, result, twin_of  # noqa: E402
from tests.support.tensors import assert_close  # noqa: E402
from tests.torch.test_families import publish  # noqa: E402

LLAMA, GPT2, INT4 = "LlamaForCausalLM", "GPT2LMHeadModel", lt.PerGroupInt4(32)
WRITERS = {
    "gptq": lambda n, k, seed: published.gptq(n, k, group=32, shuffled=True, seed=seed),
    "awq": lambda n, k, seed: published.awq(n, k, group=32, seed=seed),
    "compressed-tensors": lambda n, k, seed: published.packed_integers(n, k, group=32),
    "fp8": lambda n, k, seed: published.fp8(n, k),
}
pytestmark = pytest.mark.filterwarnings("ignore:fuse ", "ignore:the model is not fused")


def load(family, folder, *arguments, device_map="cpu", loading=None, **options):
    config = PycublasltConfig(*arguments, **options)
    kind = getattr(transformers, family)
    return kind.from_pretrained(folder, quantization_config=config, device_map=device_map, **loading or {})


@pytest.fixture
def dense(tmp_path):
    made(LLAMA).save_pretrained(tmp_path / "dense")
    return tmp_path / "dense"


@pytest.fixture
def gptq(tmp_path):
    publish(LLAMA, tmp_path / "gptq", WRITERS["gptq"])
    return tmp_path / "gptq/quantized"


def no_reading(monkeypatch):
    for name in ("pycublaslt.checkpoints.shards.Stored.array", "transformers.core_model_loading.spawn_materialize"):
        monkeypatch.setattr(name, lambda *_, **__: pytest.fail("it read a weight"))


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_quantized_while_loading_saved_and_loaded_again(family, tmp_path):
    (original := made(family)).save_pretrained(tmp_path / "dense")
    model = load(family, tmp_path / "dense", INT4)
    assert len(quantized_in(model)) > 3 and model.get_output_embeddings() not in quantized_in(model).values()
    for name, layer in quantized_in(model).items():
        weight = original.get_submodule(name).weight.detach()
        weight = weight if isinstance(original.get_submodule(name), torch.nn.Linear) else weight.T
        assert torch.equal(layer.weight.dequantize(), lt.quantize(weight, INT4, scaling="best").dequantize())
    expected = result(twin_of(original, model), family)
    assert_close(result(model, family), expected, 2e-4)
    model.save_pretrained(tmp_path / "saved", max_shard_size="50KB")
    again = getattr(transformers, family).from_pretrained(tmp_path / "saved")
    assert quantized_in(again).keys() == quantized_in(model).keys()
    assert_close(result(again, family), expected, 2e-4)


@pytest.mark.parametrize(
    ("family", "writer"),
    [(LLAMA, name) for name in WRITERS]
    + [(each, "gptq") for each in (GPT2, "T5ForConditionalGeneration", "LlavaForConditionalGeneration")],
)
def test_a_quantized_checkpoint_runs_as_it_is(backend, family, writer, tmp_path):
    names = publish(family, tmp_path, WRITERS[writer])
    stock = getattr(transformers, family).from_pretrained(tmp_path / "dense", dtype=torch.float64)
    model, report = load(
        family, tmp_path / "quantized", device_map=backend.device, loading={"output_loading_info": True}
    )
    assert quantized_in(model).keys() == names and not any(report.values())
    assert {each.device.type for each in (*model.parameters(), *model.buffers())} == {backend.device}
    assert_close(result(model, family), result(stock, family), 2e-4)


@pytest.mark.parametrize("source", ["dense", "gptq"])
@pytest.mark.parametrize("device_map", ["auto", "two names"])
def test_device_maps(backend, source, device_map, request):
    """Two names for one GPU make accelerate attach its hooks, as it does for two GPUs."""
    if device_map != "auto" and backend.device == "cpu":
        pytest.skip("accelerate takes the CPU for offloading")
    folder, policy = request.getfixturevalue(source), INT4 if source == "dense" else None
    device_map = device_map if device_map == "auto" else {"model": 0, "lm_head": "cuda:0"}
    model = load(LLAMA, folder, policy, device_map=device_map)
    assert model.device.type == ("cuda" if torch.cuda.is_available() else "cpu")
    assert_close(result(model, LLAMA), result(load(LLAMA, folder, policy), LLAMA), 2e-4)


def test_options_take_effect_and_are_saved(dense, tmp_path):
    options = {"skip": "down_proj", "precision": "fp8", "tune": "heuristic", "fuse": False}
    model = load(LLAMA, dense, INT4, loading={"dtype": torch.bfloat16}, **options)
    assert json.loads(model.config.to_json_string())["quantization_config"]["policy"]["group_size"] == 32
    model.save_pretrained(tmp_path / "saved")
    for each in (model, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")):
        mlp = each.model.layers[0].mlp
        assert type(mlp.down_proj) is torch.nn.Linear and mlp.up_proj.weight.dtype is each.dtype is torch.bfloat16
        assert (mlp.up_proj.spec.precision, mlp.up_proj.spec.tune) == (lt.AMPConfig("fp8"), "heuristic")
        assert "Fused blocks: 0" in ltt.summary(each)
    assert "Fused blocks: 2" in ltt.summary(load(LLAMA, tmp_path / "saved"))
    config = PycublasltConfig(INT4, **options)
    assert PycublasltConfig.from_dict(json.loads(config.to_json_string())).to_dict() == dict(config)


@pytest.mark.parametrize("family", [LLAMA, GPT2, "LlavaForConditionalGeneration"])
@pytest.mark.parametrize("way", ["converted", "plug-in"])
def test_without_us_a_saved_folder_raises(family, way, tmp_path):
    (original := made(family)).save_pretrained(tmp_path / "dense")
    if way == "converted":
        model = ltt.convert(copy.deepcopy(original), INT4, skip="lm_head")
    else:
        model = load(family, tmp_path / "dense", INT4)
    model.save_pretrained(folder := tmp_path / "saved")
    assert_close(result(ltt.from_pretrained(folder, "cpu"), family), result(twin_of(original, model), family), 2e-4)
    assert lt.load_checkpoint(folder, "cpu").keys() >= quantized_in(model).keys()
    assert not model.load_state_dict(load_file(folder / "model.safetensors"), strict=False).unexpected_keys
    with pytest.raises(lt.CheckpointError, match="save_pretrained wrote it"):
        ltt.save_model(model, folder)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        patch.delitem(transformers.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "pycublaslt")
        getattr(transformers, family).from_pretrained(folder)


def test_a_folder_of_save_model_loads(tmp_path, monkeypatch):
    monkeypatch.setattr("pycublaslt.checkpoints.draft._SHARD_BYTES", 20_000)
    ltt.save_model(model := ltt.convert(made(LLAMA), INT4), tmp_path / "saved")
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert_close(result(again, LLAMA), result(model, LLAMA), 1e-5)
    assert torch.equal(result(load(LLAMA, tmp_path / "saved"), LLAMA), result(again, LLAMA))
    again.save_pretrained(tmp_path / "again")
    assert_close(result(load(LLAMA, tmp_path / "again"), LLAMA), result(model, LLAMA), 1e-5)


def test_dequantizing_gives_an_ordinary_model(dense, tmp_path):
    expected = result(model := load(LLAMA, dense, INT4), LLAMA)
    model.dequantize().save_pretrained(tmp_path / "saved")
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert not quantized_in(stock)
    assert_close(result(stock, LLAMA), expected, 1e-5)


def test_refusals_come_before_any_weight_is_read(dense, gptq, monkeypatch):
    no_reading(monkeypatch)
    for places in ({"model": "cpu", "lm_head": "disk"}, {"model": 0, "lm_head": "cpu"}):
        with pytest.raises(lt.UnsupportedError, match="offloads.*put all of it on GPUs"):
            load(LLAMA, dense, INT4, device_map=places)
    with pytest.raises(lt.UnsupportedError, match="offloads"):
        load(LLAMA, gptq, device_map="auto", loading={"max_memory": {"cpu": "40KB"}})
    with pytest.raises(lt.ArgumentError, match="matches no linear layer"):
        load(LLAMA, dense, INT4, skip="lm_haed")
    for options in ({"policy": INT4}, {"skip": "lm_head"}):
        with pytest.raises(lt.ArgumentError, match=r"quantized already.*pass PycublasltConfig\(\)"):
            load(LLAMA, gptq, **options)
    settings = json.loads((gptq / "config.json").read_text())["quantization_config"]
    published.edit(gptq / "config.json", lambda config: config.pop("quantization_config"))
    (gptq / "quantize_config.json").write_text(json.dumps(settings))  # which transformers does not read
    with pytest.raises(lt.ArgumentError, match="quantized already"):
        load(LLAMA, gptq, INT4)
    published.edit(dense / "config.json", lambda config: config.update(quantization_config={"quant_method": "new"}))
    with pytest.raises(lt.CheckpointError, match="quant_method"):
        load(LLAMA, dense, INT4)


def test_quantized_tensors_without_settings_are_refused(gptq, tmp_path, monkeypatch):
    """transformers would pass over them, and leave their layers random."""
    ltt.convert(made(LLAMA), INT4).save_pretrained(tmp_path / "saved")
    no_reading(monkeypatch)
    for folder in (gptq, tmp_path / "saved"):
        published.edit(folder / "config.json", lambda config: config.pop("quantization_config"))
        with pytest.raises(lt.CheckpointError, match="is quantized, but"):
            load(LLAMA, folder, INT4)


def test_an_unsupported_transformers_is_refused():
    code = "import transformers; transformers.__version__ = '4.57.1'\ntry: import pycublaslt.transformers\n"
    assert "needs transformers 5.17" in python("-c", code + "except ImportError as error: print(error)")


def test_bad_arguments_and_weights_get_our_errors(tmp_path):
    for arguments, error in (({"policy": "int4"}, "policy"), ({"skip": [3]}, "skip"), ({"fuse": "no"}, "fuse")):
        with pytest.raises(lt.Error, match=f"^{error}"):
            PycublasltConfig(**arguments)
    (model := made(LLAMA)).save_pretrained(tmp_path)
    with pytest.raises(lt.CheckpointError, match=r"down_proj.weight is stored as \(64, 128\)"):
        load(LLAMA, tmp_path, INT4, loading={"intermediate_size": 96})
    model.model.layers[1].mlp.up_proj.weight.data[0, 0] = torch.nan
    model.save_pretrained(tmp_path)
    with pytest.raises(lt.ArgumentError, match="layers.1.mlp.up_proj.weight is not finite"):
        load(LLAMA, tmp_path, INT4)


def test_what_stays_dense_is_said(dense, tmp_path):
    with pytest.warns(UserWarning, match="stays so without a policy"):
        model = load(LLAMA, dense)
    assert_close(result(model, LLAMA), result(made(LLAMA).double(), LLAMA), 2e-4)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert not quantized_in(load(LLAMA, dense, lt.NoWeightQuant()))


def test_generate_compiles_the_model_itself(backend, dense):
    model, graphs = load(LLAMA, dense, INT4, device_map=backend.device), []
    config = transformers.CompileConfig(fullgraph=True)
    if backend.device == "cpu":
        config = transformers.CompileConfig(
            True, backend=lambda graph, _, **__: graphs.append(graph) or graph, mode=None
        )
        config._compile_all_devices = True
    torch.compiler.reset()
    options = {"inputs": TOKENS.to(backend.device), "max_new_tokens": 5, "eos_token_id": None}
    found = model.generate(**options, cache_implementation="static", compile_config=config)
    assert torch.equal(found, model.generate(**options)) and hasattr(model, "_compiled_call")
    assert backend.device == "cuda" or "pycublaslt.fused" in graphs[0].code


@pytest.mark.parametrize("reentrant", [False, True])
def test_an_adapter_trains_alike_on_a_fused_base_and_loads_by_its_folder(backend, dense, tmp_path, reentrant):
    peft, runs = pytest.importorskip("peft"), []
    for fuse in (False, True):
        base = load(LLAMA, dense, INT4, fuse=fuse, device_map=backend.device)
        base.gradient_checkpointing_enable({"use_reentrant": reentrant})
        torch.manual_seed(0)
        model, tokens = (
            peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear")).train(),
            TOKENS.to(base.device),
        )
        optimiser, losses = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.5), []
        for _ in range(4):
            optimiser.zero_grad()
            (loss := model(input_ids=tokens, labels=tokens).loss).backward()
            optimiser.step()
            losses.append(loss.item())
        runs.append(losses)
    assert runs[1] == pytest.approx(runs[0], rel=1e-4) and losses[-1] < 0.99 * losses[0]
    model.eval().save_pretrained(tmp_path / "adapter")
    expected = result(model, LLAMA)
    assert_close(result(load(LLAMA, tmp_path / "adapter", INT4, device_map=backend.device), LLAMA), expected, 2e-4)
    assert_close(result(merged := ltt.merge_lora(model), LLAMA), expected, 2e-4)
    merged.save_pretrained(tmp_path / "merged")
    with pytest.MonkeyPatch.context() as patch:  # with no quantized layer left, transformers alone reads it
        patch.delitem(transformers.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "pycublaslt")
        assert_close(
            result(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), LLAMA), expected, 2e-4
        )


def test_a_fused_model_is_exported(dense, tmp_path):
    pytest.importorskip("compressed_tensors")
    ltt.save_model(model := load(LLAMA, dense, INT4), tmp_path / "exported", format="compressed-tensors")
    assert_close(
        result(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "exported"), LLAMA),
        result(model, LLAMA),
        2e-4,
    )


def test_batch_invariance_reaches_every_linear_layer_and_is_saved(backend, dense, tmp_path):
    options = {"skip": "o_proj", "loading": {"dtype": torch.bfloat16}, "device_map": backend.device}
    model = load(LLAMA, dense, INT4, precision=lt.AMPConfig("default", batch_invariant=True), **options)
    model.save_pretrained(tmp_path / "saved")
    for each in (model, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")):
        layers = [module for module in each.modules() if isinstance(module, torch.nn.Linear)]
        assert len(layers) == 15 and all(layer.spec.precision.batch_invariant for layer in layers)
    tokens = torch.arange(3, 90, device=backend.device)[:, None]  # one token each, so attention has no sum
    with torch.no_grad():
        assert torch.equal(model(tokens).logits[40], model(tokens[40:41]).logits[0])
