import re
import runpy

import numpy as np
import pytest

import pycublaslt as lt
from tests.support.oracle import random
from tests.support.processes import ROOT, python, start
from tests.support.published import skip_unless_on_the_hub

WHERE = "NVIDIA" if lt.gpu_available() else "No GPU"


def test_the_demo(cache_dir):
    output = python("examples/demo.py", "--rows", 64)
    assert all(word in output for word in (WHERE, "relative error", "measured", "int4"))


def test_the_gpt2_example_from_a_file_twice(cache_dir, tmp_path):
    save_file = pytest.importorskip("safetensors.numpy").save_file
    shapes = {"c_fc.weight": (64, 256), "c_fc.bias": (256,), "c_proj.weight": (256, 64), "c_proj.bias": (64,)}
    tensors = {f"transformer.h.2.mlp.{name}": random(shape, scale=0.1) for name, shape in shapes.items()}
    tensors |= {f"transformer.h.2.ln_2.{name}": np.ones(64, np.float32) for name in ("weight", "bias")}
    save_file(tensors, tmp_path / "model.safetensors")
    command = ("examples/gpt2_mlp.py", tmp_path / "model.safetensors", "--rows", 32)
    first, second = (python(*command, "--block", 2) for _ in range(2))
    assert "from: measured" in first and "from: cache" not in first
    assert "from: cache" in second and "from: measured" not in second
    wrong_block = start(*command)
    assert "h.0.ln_2.weight" in wrong_block.communicate()[1]
    assert wrong_block.returncode == 1


def run_in_this_process(name, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    runpy.run_path(ROOT / "examples" / f"{name}.py", run_name="__main__")
    return capsys.readouterr().out


@pytest.mark.parametrize(
    "name",
    [
        "experts",
        "fp32",
        "tf32",
        "fp16",
        "bf16",
        "fp8",
        "fp8_prefill",
        "int8",
        "microscaled",
        "conjugate_gradient",
        "w8a16",
        "w4a16",
        pytest.param("bare_binding", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.asks_for_fp8
def test_an_example_stays_within_its_error_limit(name, monkeypatch, capsys):
    assert re.search(r"relative error \S+ against float64, \S+ us", run_in_this_process(name, monkeypatch, capsys))


def test_the_decoder_block(torch, monkeypatch, capsys):
    assert (
        float(re.search(r"relative error (\S+)", run_in_this_process("decoder_block", monkeypatch, capsys))[1]) < 0.01
    )


@pytest.mark.asks_for_fp8
def test_training_reaches_float32s_accuracy_in_every_precision(monkeypatch, capsys):
    pytest.importorskip("sklearn")
    results = re.findall(
        r"(\w+): (\S+)% of held-out digits, (\d+)", run_in_this_process("train_digits", monkeypatch, capsys)
    )
    assert [(name, float(accuracy) > 95, skipped != "0") for name, accuracy, skipped in results] == [
        (name, True, name == "fp16") for name in ("fp32", "bf16", "fp16", "fp8")
    ]


@pytest.mark.hub
def test_a_real_model_answers_when_it_is_split_over_three_processes():
    pytest.importorskip("transformers")
    skip_unless_on_the_hub(name := "HuggingFaceTB/SmolLM2-135M-Instruct")
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 3
    example = "examples/tensor_parallel.py", name, "--policy", "int8", "--tokens", 1
    assert "France is Paris" in python(*torchrun, *example, CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")


@pytest.mark.hub
def test_trainer_gives_a_real_model_the_stock_loss():
    pytest.importorskip("accelerate")
    skip_unless_on_the_hub(name := "HuggingFaceTB/SmolLM2-135M-Instruct")
    command = "examples/trainer.py", name, "--steps", 2, "--batch", 1, "--length", 24
    ours, stock = (float(re.search(r"mean loss (\S+),", python(*command, *extra))[1]) for extra in ([], ["--stock"]))
    assert ours == pytest.approx(stock, rel=5e-3)
