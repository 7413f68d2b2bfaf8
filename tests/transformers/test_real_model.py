"""SmolLM2 from the hub, through the plug-in."""

import copy
import subprocess
import sys

import pytest

import pycublaslt as lt
from tests.support import published

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

import pycublaslt.torch as ltt  # noqa: E402
from benchmarks.accuracy.perplexity import divergence, perplexity, predictions, quantized_twin  # noqa: E402
from benchmarks.accuracy.text import TEXT  # noqa: E402
from pycublaslt.transformers import PycublasltConfig, graph_decode  # noqa: E402
from tests.support.families import quantized_in  # noqa: E402
from tests.support.tensors import assert_close  # noqa: E402

NAME, INT4 = "HuggingFaceTB/SmolLM2-135M-Instruct", lt.PerGroupInt4(64)
pytestmark = pytest.mark.hub


def loaded(**options):
    published.skip_unless_on_the_hub(NAME)
    return transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, **options)


def with_weights(model, weight_of):
    """On torch's own layers, which are quicker than the reference route."""
    twin = copy.deepcopy(model)
    for name, layer in twin.named_modules():
        if isinstance(layer, torch.nn.Linear) and name != "lm_head":
            layer.weight.data = weight_of(name, layer.weight.data).dequantize()
    return twin


def test_from_its_name_to_tokens_and_an_adapter():
    model, tokenizer = (
        loaded(quantization_config=PycublasltConfig(INT4)),
        transformers.AutoTokenizer.from_pretrained(NAME),
    )
    assert len(quantized_in(model)) == 7 * 30 and "Fused blocks: 30" in ltt.summary(model)
    twin = with_weights(loaded(), lambda name, _: model.get_submodule(name).weight)
    tokenizer.padding_side = "left"
    inputs = tokenizer(["The capital of France is", "One, two,"], padding=True, return_tensors="pt")
    with torch.no_grad():
        assert_close(model(inputs.input_ids[:1]).logits, twin(inputs.input_ids[:1]).logits, 2e-4)
    tokens = model.generate(**inputs, max_new_tokens=4, custom_generate=graph_decode)
    assert torch.equal(tokens, twin.generate(**inputs, max_new_tokens=4)) and "Paris" in tokenizer.decode(tokens[0])

    pipeline = transformers.pipeline("text-generation", model, tokenizer=tokenizer)
    options = {"max_new_tokens": 4, "do_sample": False, "stop_strings": "Paris", "tokenizer": tokenizer}
    said = pipeline("The capital of France is", **options, custom_generate=graph_decode)
    assert said[0]["generated_text"] == "The capital of France is Paris"

    torch.manual_seed(0)
    model, text = peft.get_peft_model(model, peft.LoraConfig()), tokenizer(TEXT[:200], return_tensors="pt").input_ids
    optimiser, losses = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 0.002), []
    for _ in range(3):
        optimiser.zero_grad()
        (loss := model(input_ids=text, labels=text).loss).backward()
        optimiser.step()
        losses.append(loss.item())
    assert losses[2] < losses[1] < losses[0]


def test_trls_qlora_recipe_trains_merges_and_reloads_in_stock_transformers(tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    model = peft.prepare_model_for_kbit_training(loaded(quantization_config=PycublasltConfig(INT4), device_map="auto"))
    lora = peft.LoraConfig(r=8, lora_dropout=0.05, target_modules="all-linear", task_type="CAUSAL_LM")
    settings = {"max_steps": 2, "per_device_train_batch_size": 1, "learning_rate": 2e-3, "max_length": 24}
    trainer = trl.SFTTrainer(
        model=model,
        args=trl.SFTConfig(tmp_path / "run", **settings, bf16=False, report_to="none"),
        train_dataset=datasets.Dataset.from_dict({"text": [TEXT[:200], TEXT[200:400]]}),
        peft_config=lora,
    )
    trainer.train()
    assert len(quantized_in(model)) == 7 * 30
    tokens = trainer.processing_class(TEXT[:60], return_tensors="pt").input_ids.to(model.device)
    with torch.no_grad():
        adapted = trainer.model.eval()(tokens).logits
        with trainer.model.disable_adapter():
            assert (trainer.model(tokens).logits - adapted).abs().max() > 0.1
    trainer.model.merge_and_unload().save_pretrained(tmp_path / "merged")
    torch.save(tokens.cpu(), tmp_path / "tokens.pt")
    program = (
        "import sys, torch, transformers; model = transformers.AutoModelForCausalLM.from_pretrained('merged'); "
        "torch.save(model(torch.load('tokens.pt')).logits, 'logits.pt'); "
        "assert 'pycublaslt' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert_close(torch.load(tmp_path / "logits.pt"), adapted, 2e-4)


def test_the_best_scaling_closes_a_third_of_the_gap():
    """`python -m benchmarks.accuracy.perplexity` does the same for every policy."""
    dense = loaded()
    tokens = transformers.AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids[0]
    twins = dense, *(quantized_twin(dense, INT4, scaling=each) for each in ("absmax", "best"))
    original, usual, best = (perplexity(predictions(each, tokens), tokens) for each in twins)
    assert usual - best >= 0.3 * (usual - original)


def test_even_one_sampled_sequence_lowers_the_divergence_by_a_third(monkeypatch):
    monkeypatch.setattr("pycublaslt.torch.calibration.samples.SAMPLED_TOKENS", {"cpu": 256})
    dense = loaded()
    tokens = transformers.AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids[0, :1024]
    twins = (quantized_twin(dense, INT4, calibration=each) for each in (None, "self"))
    plain, fitted = (divergence(predictions(each, tokens), predictions(dense, tokens)) for each in twins)
    assert fitted < plain * 2 / 3
