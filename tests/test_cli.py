import json

import numpy as np
import pytest

import pycublaslt as lt
from pycublaslt import cli
from tests.support.oracle import random
from tests.support.processes import ROOT, python, start
from tests.support.published import SAMPLES, write


@pytest.fixture
def run(capsys, cache_dir):
    def call(*arguments, status=0):
        try:
            code = cli.main([*map(str, arguments)])
        except SystemExit as exit:
            code = exit.code
        output, errors = capsys.readouterr()
        assert code == status, errors
        return json.loads(output) if "--json" in arguments else errors if status else output

    return call


@pytest.fixture
def model(tmp_path):
    tensors = {f"h.{index}.mlp.c_fc.weight": random((64, 96), seed=index) for index in range(3)}
    tensors |= {f"h.{index}.mlp.c_fc.bias": random((96,), seed=index) for index in range(3)}
    tensors |= {"lm_head.weight": random((40, 64)), "wte.weight": random((40, 64))}
    folder = write(tmp_path / "model", tensors, model_type="gpt2", torch_dtype="bfloat16")
    (folder / "tokenizer.json").write_text("{}")
    return folder


def test_info_says_what_is_missing_and_the_remedy(run):
    report = run("info", "--json")
    parts = {part["part"]: part for part in report["parts"]}
    assert report["gpu_ready"] == lt.gpu_available() == bool(report["gpus"])
    assert all(
        "install" in part["problem"] if part["version"] is None else not part["problem"] for part in parts.values()
    )
    assert (parts["driver"]["version"] is not None) == lt.gpu_available()
    assert "cuBLASLt" in run("info") and run("--json", "info", "--require-gpu", status=not lt.gpu_available()) == report


@pytest.mark.parametrize(("flags", "scaling"), [((), "best"), (("--scaling", "absmax"), "absmax")])
def test_quantize_takes_a_scaling(run, model, tmp_path, flags, scaling):
    run("quantize", model, tmp_path / "new", "--policy", "int4", "--head", "int4", *flags, "--device", "cpu")
    dense, found = (lt.load_checkpoint(each, "cpu")["lm_head"].weight for each in (model, tmp_path / "new"))
    assert (found.dequantize() == lt.quantize(dense, found.policy, scaling=scaling).dequantize()).all()
    refusal = run("quantize", model, tmp_path / "b", "--policy", "none", "--scaling", "absmax", status=2)
    assert "give a policy" in refusal


def test_it_runs_as_a_module_with_its_exit_status(tmp_path):
    assert python("-m", "pycublaslt", "--version").strip() == lt.__version__
    process = start("-m", "pycublaslt", "quantize", tmp_path, tmp_path / "new", "--policy", "int4", "--device", "cpu")
    assert (
        process.communicate() == ("", f"pycublaslt: {tmp_path}: it has no safetensors file\n")
        and process.returncode == 1
    )


def test_run_starts_a_tool_with_the_plugin_and_keeps_its_arguments_and_status(run, tmp_path):
    pytest.importorskip("transformers"), pytest.importorskip("torch")
    (package := tmp_path / "tool-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: tool\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[console_scripts]\nsome-tool = some_tool:main\n")
    code = "import sys\ndef main():\n    print(sys.argv, 'pycublaslt.transformers' in sys.modules)\n    return 7\n"
    (tmp_path / "some_tool.py").write_text(code)
    process = start("-m", "pycublaslt", "run", "some-tool", "--json", "-h", "a b", PYTHONPATH=f"{ROOT}:{tmp_path}")
    assert process.communicate()[0] == "['some-tool', '--json', '-h', 'a b'] True\n" and process.returncode == 7
    assert "has a command 'no-such-tool'" in run("run", "no-such-tool", status=2)


def test_quantize(backend, run, model, tmp_path):
    flags = "--policy", "INT4", "--group-size", 32, "--zero-points", "--skip", "lm_head", "--device", backend.device
    report = run("quantize", model, tmp_path / "new", *flags, "--json")
    assert (report["quantized_layers"], report["dense_layers"]) == (3, 1) and report["bytes_after"] < report[
        "bytes_before"
    ] / 2
    before, after = lt.load_checkpoint(model, "cpu"), lt.load_checkpoint(tmp_path / "new", "cpu")
    expected = lt.quantize(before["h.1.mlp.c_fc"].weight, lt.PerGroupInt4(32, symmetric=False))
    assert np.array_equal(after["h.1.mlp.c_fc"].weight.dequantize(), expected.dequantize())
    assert np.array_equal(after["lm_head"].weight, before["lm_head"].weight)
    assert np.array_equal(after.tensors["wte.weight"], before.tensors["wte.weight"])
    assert (tmp_path / "new/tokenizer.json").read_text() == "{}"
    assert "neither empty nor" in run("quantize", model, model, *flags, status=1)
    assert "quantized already" in run("quantize", tmp_path / "new", tmp_path / "again", *flags, status=2)
    assert "quantized layers: 1" in run("quantize", SAMPLES / "ct_nvfp4", tmp_path / "new", "--policy", "none")


def test_tuning_fills_the_cache_for_the_models_own_calls(backend, run, model, cache_dir):
    command = "tune", model, "--max-rows", 20, "--device", backend.device, "--json"
    first = run(*command)
    assert [(row["M"], row["N"]) for row in first["plans"]] == [(m, n) for n in (96, 40) for m in (1, 16, 20)]
    lt.clear_memory_cache()
    assert (first["measured"], run(*command)["measured"]) == (6, 0)
    weight, bias, x = (backend.put(random(shape, "bf16")) for shape in ((64, 96), (96,), (2, 8, 64)))
    assert lt.Linear(weight.T, bias, tune="cached")(x).shape == (2, 8, 96)

    (cache_dir / "plans/notes.json").write_text("mine")
    (cache_dir / f"plans/{'0' * 32}.json").write_text("{")
    listing = run("cache", "list", "--json")
    assert (len(listing["plans"]), listing["damaged_or_newer"]) == (6, 1) and "16 x 96 x 64" in run("cache", "list")
    assert run("cache", "clear", "--only", "kernels", "--json").keys() == {"folder", "kernels_deleted"}
    assert run("cache", "clear", "--json")["plans_deleted"] == 7
    assert [path.name for path in cache_dir.glob("*/*")] == ["notes.json"]


def test_tuning_a_quantized_checkpoint(backend, run):
    folder = SAMPLES / "gptq_int4_g32_asym_descact"
    assert "zero points" in run("tune", folder, "--rows", "1", "--device", backend.device)
    (layer,) = lt.load_checkpoint(folder, backend.device, tune="cached").values()
    assert layer.plan(1).source == "cache"


def test_bench_times_without_tuning(backend, run, cache_dir):
    flags = "--shape", "128x256", "--policy", "fp8", "--activation", "relu", "--device", backend.device
    rows = run("bench", *flags, "--rows", "1,3", "--json")["times"]
    assert [(row["M"], row["weight"]) for row in rows] == [(m, "fp8_e4m3 with row scales") for m in (1, 3)]
    assert all(row["microseconds"] > 0 and row["dense_untuned"] > 0 for row in rows) and not list(
        cache_dir.glob("plans/*")
    )


@pytest.mark.parametrize(
    "arguments",
    [
        "",
        "cache",
        "tune",
        "tune a --shape 8x8",
        "tune --shape 8",
        "tune --shape 8x8 --rows 0",
        "tune --shape 8x8 --rows 1 --max-rows 2",
    ]
    + [
        f"bench --shape 8x8 --device cpu {flags}"
        for flags in (
            "--zero-points",
            "--policy fp8 --zero-points",
            "--dtype int8",
            "--precision half",
            "--policy int4 --skip a",
        )
    ],
)
def test_wrong_use(run, arguments):
    assert "pycublaslt" in run(*arguments.split(), status=2)


def test_failures_and_interruptions(run, cache_dir, tmp_path, monkeypatch):
    assert run("tune", tmp_path / "absent", "--device", "cpu", "--json", status=1)["error"] == "CheckpointError"
    monkeypatch.setenv("PYCUBLASLT_CACHE_DIR", __file__)
    assert __file__ in run("tune", "--shape", "8x8", "--device", "cpu", status=1)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(cli.models, "_microseconds", interrupt)
    assert "interrupted" in run("bench", "--shape", "8x8", "--device", "cpu", status=130)


def test_quantizing_copies_all_that_is_not_weights(run, model, tmp_path):
    names = [
        "sentencepiece.bpe.model",
        "source.spm",
        "normalizer.json",
        "tekken.json",
        "LICENSE",
        "1_Pooling/config.json",
    ]
    (model / "1_Pooling").mkdir()
    for name in (*names, "pytorch_model.bin"):
        (model / name).write_text(name)
    report = run("quantize", model, tmp_path / "target", "--policy", "int8", "--json")
    assert [(tmp_path / "target" / name).read_text() for name in names] == names
    assert report["files_not_copied"] == "pytorch_model.bin" and not (tmp_path / "target/pytorch_model.bin").exists()


def test_another_model_does_not_inherit_files_and_no_edit_is_lost(run, model, tmp_path):
    other, target = write(tmp_path / "other", {"a.weight": random((8, 32))}, model_type="llama"), tmp_path / "target"
    (model / "chat_template.jinja").write_text("the first model's")
    run("quantize", model, target, "--policy", "int8")
    (target / "tokenizer.json").write_text("edited")
    (target / "notes.txt").write_text("mine")
    warned = start("-m", "pycublaslt", "quantize", model, target, "--policy", "int4", "--device", "cpu").communicate()
    assert "tokenizer.json was edited" in warned[1]
    assert "tokenizer.json" in run("quantize", other, target, "--policy", "int8", status=1)
    assert (target / "tokenizer.json").read_text() == "edited" and "lm_head" in lt.load_checkpoint(target, "cpu")

    (target / "tokenizer.json").unlink()
    run("quantize", other, target, "--policy", "int8")
    assert not (target / "chat_template.jinja").exists() and (target / "notes.txt").read_text() == "mine"
