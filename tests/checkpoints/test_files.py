"""Configs as people save them, and folders that are damaged or hostile."""

import gc
import json
import os
import pickle
import weakref

import numpy as np
import pytest

import pycublaslt as lt
from tests.support.oracle import random
from tests.support.published import (
    SAMPLE_NAMES,
    SAMPLES,
    auto_round,
    awq,
    bitsandbytes,
    copy_of,
    edit,
    fp8,
    gptq,
    modelopt,
    named,
    packed_integers,
    quark,
    write,
)


def everything(folder):
    layers = lt.load_checkpoint(folder, "cpu")
    weights = {name: layer.weight for name, layer in layers.items()}
    return {name: (w.dequantize() if hasattr(w, "policy") else w).tobytes() for name, w in weights.items()}


BY_LAYER = (
    "extra_config",
    "layer_quant_config",
    "quantized_layers",
)  # their keys are layers' names, which stay as they are


def shouted(value, key=""):
    if isinstance(value, dict):
        return {name if key in BY_LAYER else name.upper(): shouted(item, name) for name, item in value.items()}
    return value.upper() if isinstance(value, str) else value


def with_noise(value, key=""):
    if not isinstance(value, dict) or "group_0" in value or not value or key in BY_LAYER:
        return value
    absent = dict.fromkeys(["dynamic", "pack_dtype", "backend", "block_structure", "fmt", "text_config"])
    return absent | {name: with_noise(item, name) for name, item in value.items()} | {"added_in_2031": [1, {"x": None}]}


def under(*keys):
    def move(config):
        settings = config.pop("quantization_config")
        for key in keys:
            settings = {key: settings}
        return json.dumps(config | settings).encode()

    return move


SAVED_AS = {
    "byte-order mark and CRLF": lambda c: json.dumps(c, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": lambda c: json.dumps(c).encode("utf-16"),
    "upper case": lambda c: json.dumps(shouted(c)).encode(),
    "nulls and unknown keys": lambda c: json.dumps(with_noise(c)).encode(),
    "compression_config": under("compression_config"),
    "text_config": under("quantization_config", "text_config"),
}


@pytest.mark.parametrize("way", SAVED_AS)
@pytest.mark.parametrize("name", SAMPLE_NAMES)
def test_a_config_as_people_save_it(name, way, tmp_path):
    path = copy_of(name, tmp_path) / "config.json"
    (tmp_path / "quantize_config.json").unlink(missing_ok=True)
    path.write_bytes(SAVED_AS[way](json.loads(path.read_text())))
    assert everything(tmp_path) == everything(SAMPLES / name)


@pytest.mark.parametrize(
    ("name", "file", "settings", "weights"),
    [
        (
            "awq_int4_g128",
            "quant_config.json",
            {"w_bit": 4, "q_group_size": 128, "version": "GEMM"},
            "Model.SafeTensors",
        ),
        ("gptq_int8_channel_sym", "Quantize_Config.JSON", {"wbits": 8, "groupsize": -1}, "model.safetensors"),
        (
            "gptq_v2_int4_g64_asym",
            "quantize_config.json",
            {"method": "gptq", "bits": 4, "group_size": 64, "format": "gptq_v2"},
            "model.safetensors",
        ),
        (
            "gptq_int4_g128_sym",
            "quantize_config.json",
            {"bits": 4, "desc_act": False, "model_file_base_name": "G-4bit"},
            "G-4bit.safetensors",
        ),
    ],
)
def test_older_files_and_key_names(name, file, settings, weights, tmp_path):
    for path in copy_of(name, tmp_path).glob("*.json"):
        path.unlink()
    (tmp_path / file).write_text(json.dumps(settings))
    (tmp_path / "model.safetensors").rename(tmp_path / weights)
    assert everything(tmp_path) == everything(SAMPLES / name)


def test_a_name_on_the_hub_opens_through_the_caches_links(tmp_path, monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    parts, settings, values = awq(16, 128)
    repository, commit = tmp_path / "models--some--model", "0123456789" * 4
    (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
    for index, path in enumerate(sorted(write(repository / "blobs", named("a", parts), settings, shards=2).iterdir())):
        (snapshot / path.name).symlink_to(f"../../blobs/{path.rename(path.with_name(str(index))).name}")
    (repository / "refs").mkdir()
    (repository / "refs/v2").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert np.array_equal(lt.load_checkpoint("some/model", "cpu", revision="v2")["a"].weight.dequantize(), values)
    with pytest.raises(lt.CheckpointError, match="some/other: there is no such folder, and the hub"):
        lt.load_checkpoint("some/other", "cpu")


def test_lookups_keep_nothing_alive():
    layers = lt.load_checkpoint(SAMPLES / "awq_int4_g128", "cpu")
    name = next(iter(layers))
    weight = weakref.ref(layers[name].weight)
    gc.collect()
    assert weight() is None and layers[name] is not layers[name] and layers.get("other") is None
    with pytest.raises(KeyError, match="no layer 'other'") as caught:
        layers["other"]
    assert isinstance(caught.value, lt.Error)


def refuses(folder, pattern):
    with pytest.raises(lt.CheckpointError, match=pattern) as caught:
        everything(folder)
    assert str(folder) in str(caught.value)


@pytest.mark.parametrize(
    ("make", "change", "pattern"),
    [
        (gptq, {"quant_method": "hqq"}, "config.json: quant_method is 'hqq'"),
        (gptq, {"bits": 3}, "config.json: bits is 3"),
        (gptq, {"bits": "4"}, "config.json: bits is '4'; it must be an integer"),
        (gptq, {"wbits": 8}, "has different values"),
        (gptq, {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        (gptq, {"is_marlin_format": True}, "is_marlin_format"),
        (gptq, {"pack_dtype": "int16"}, "pack_dtype"),
        (gptq, {"group_size": 0}, "group_size is 0"),
        (gptq, {"dynamic": {"(": {}}}, "not a regular expression"),
        (gptq, {"dynamic": {"(a{9999}){9999}": {}}}, "repeats too much"),
        (gptq, {"bits": 8}, "model.safetensors: a.g_idx has shape"),
        (gptq, {"group_size": 64}, "model.safetensors: a.qzeros has shape"),
        (gptq, {"group_size": 144}, "does not put 144 columns in each group"),
        (gptq, {"sym": True}, "a.qzeros is not symmetric"),
        (lambda n, k: gptq(n, k, group=8), {}, "groups of 8 columns"),
        (gptq, {"quant_method": "awq", "checkpoint_format": None}, "model.safetensors: a.qzeros has shape"),
        (awq, {"version": "gemv"}, "version is 'gemv'"),
        (awq, {"backend": "llm-awq"}, "llm-awq"),
        (awq, {"zero_point": False}, "zero_point"),
        (awq, {"quant_method": "fp8"}, "is for another format"),
        (fp8, {"weight_block_size": [64, 64]}, "a.weight_scale_inv has shape"),
        (fp8, {"weight_block_size": None}, "a.weight_scale_inv has shape"),
        (fp8, {"weight_block_size": [128]}, "two positive integers"),
        (fp8, {"fmt": "e5m2"}, "fmt is 'e5m2'"),
        (fp8, {"fmt": "float8_e4m3fnuz"}, "fmt is 'float8_e4m3fnuz'"),
        (fp8, {"expert_dtype": "int4"}, "expert_dtype is 'int4'"),
        (packed_integers, {"format": "marlin-24"}, "format is 'marlin-24'"),
        (packed_integers, {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        (packed_integers, {"transform_config": {"config_groups": {}}}, "transform_config"),
        (packed_integers, {"config_groups": {}}, "no group of config.json targets it"),
        (gptq, {"quant_method": "bitsandbytes"}, "is for another format"),
        (bitsandbytes, {"load_in_8bit": True}, "load_in_8bit"),
        (bitsandbytes, {"quant_method": "fp8"}, "is for another format"),
        (modelopt, {"quant_algo": "W4A8_AWQ"}, "quant_algo is 'w4a8_awq'"),
        (modelopt, {"quant_algo": "MIXED_PRECISION"}, "config.json gives it no quant_algo"),
        (modelopt, {"quant_algo": None}, "config.json gives it no quant_algo"),
        (
            modelopt,
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"b": {"quant_algo": "INT4_AWQ"}}},
            "'int4_awq'",
        ),
        (modelopt, {"quant_algo": "MXFP4"}, "weight_scale_2 belongs to another quant_algo"),
        (modelopt, {"quant_algo": "FP8"}, "weight_scale_2 belongs to another quant_algo"),
        (modelopt, {"group_size": 32}, "group_size is 32"),
        (auto_round, {"packing_format": "auto_round:llm_compressor"}, "packing_format is 'auto_round:llm_compressor'"),
        (auto_round, {"data_type": "mx_fp"}, "data_type is 'mx_fp'"),
        (auto_round, {"extra_config": {"a": {"bits": 3}}}, "bits is 3"),
        (auto_round, {"extra_config": {".*": {"data_type": "fp8"}}}, "data_type is 'fp8'"),
        (auto_round, {"rotation_config": {"block_size": 32}}, "rotation_config"),
        (auto_round, {"spinquant_config": {"r1": True}}, "spinquant_config"),
        (quark, {"global_quant_config": {"weight": {"dtype": "uint4"}}}, "dtype is 'uint4'"),
        (quark, {"layer_quant_config": {"*": {"weight": {"dtype": "fp8_e5m2"}}}}, "dtype is 'fp8_e5m2'"),
        (quark, {"algo_config": [{"name": "quarot"}]}, "name is 'quarot'"),
        (quark, {"export": {"weight_format": "fake_quantized"}}, "weight_format is 'fake_quantized'"),
    ],
)
def test_settings_that_are_unsupported_or_disagree_with_the_tensors(make, change, pattern, tmp_path):
    parts, settings, _ = make(16, 256)
    refuses(write(tmp_path, named("a", parts), settings | change), pattern)


@pytest.mark.parametrize(
    "make",
    [
        lambda: gptq(16, 256, shuffled=True),
        lambda: awq(16, 256),
        lambda: fp8(16, 256),
        lambda: packed_integers(16, 256, 4, 64, True, False),
    ],
)
def test_each_tensor_missing_cut_or_of_another_type(make, tmp_path):
    parts, settings, _ = make()
    for part, array in parts.items():
        for changed in ({}, {part: array[..., :-1]}, {part: np.zeros(array.shape, np.int16)}):
            if part == "weight" and changed and changed[part].shape != array.shape:
                continue  # a narrower FP8 weight is as valid
            others = {name: other for name, other in parts.items() if name != part}
            refuses(write(tmp_path, named("a", others | changed), settings), "model.safetensors: a")


def test_values_that_are_not_finite_and_a_lost_config(backend, tmp_path, monkeypatch):
    monkeypatch.setattr("pycublaslt.quant.assembly._SLICE_BYTES", 1)
    parts, settings, _ = fp8(80, 256)
    parts["weight"].view(np.uint8)[73, 200] = 0xFF
    with pytest.raises(lt.CheckpointError, match=r"model.safetensors: a: codes\[73, 200\] is a NaN"):
        lt.load_checkpoint(write(tmp_path, named("a", parts), settings), backend.device)["a"]
    refuses(write(tmp_path, named("a", parts)), "has no quantization_config")
    parts, settings, _ = awq(16, 256)
    parts["scales"][1, 2] = np.inf
    refuses(write(tmp_path, named("a", parts), settings), r"scales\[2, 1\] is inf")


@pytest.fixture
def sharded(tmp_path):
    parts, settings, _ = gptq(16, 256)
    return write(tmp_path / "model", named("a", parts), settings, shards=2)


SHARD, INDEX = "model-00002-of-00002.safetensors", "model.safetensors.index.json"


@pytest.mark.parametrize("size", [None, 0, 5, 40, -1])
def test_a_missing_or_truncated_shard(sharded, size):
    content = (sharded / SHARD).read_bytes()
    (sharded / SHARD).unlink() if size is None else (sharded / SHARD).write_bytes(content[:size])
    refuses(sharded, f"{SHARD}: .*(missing|truncated)")


@pytest.mark.parametrize(
    "name", ["../outside.safetensors", "inner/../../outside.safetensors", "{outside}", "a\0b", 7, None]
)
def test_a_shard_name_that_leaves_the_folder(sharded, name):
    outside = (sharded / SHARD).rename(sharded.parent / "outside.safetensors")
    name = name.format(outside=outside) if isinstance(name, str) else name
    edit(sharded / INDEX, lambda index: index["weight_map"].update({"a.qzeros": name, "a.g_idx": name}))
    refuses(sharded, f"{INDEX}: the shard name")


def test_a_wrong_or_missing_index(sharded):
    edit(sharded / INDEX, lambda index: index["weight_map"].update({"a.qweight": SHARD}))
    refuses(sharded, f"{SHARD}: a.qweight is missing")
    (sharded / INDEX).unlink()
    refuses(sharded, "index.json is missing")
    (sharded / SHARD).unlink()
    refuses(sharded, "index.json is missing")


@pytest.mark.parametrize(
    ("content", "pattern"),
    [
        (b'{"a":' * 65 + b"1" + b"}" * 65, "deeper than 64"),
        (b"[" * 10**6, "deeper than 64"),
        (b"{", "not valid JSON"),
        (b"\xff\xfe\xfd", "not valid JSON"),
        (b"[]", "a JSON object"),
    ],
    ids=range(5),
)
def test_a_config_that_is_none(sharded, content, pattern):
    (sharded / "config.json").write_bytes(content)
    refuses(sharded, f"config.json: .*{pattern}")


def test_the_limits_of_a_config(tmp_path):
    folder = write(tmp_path, {"a.weight": random((4, 4))})
    (folder / "config.json").write_bytes(b'{"a":' * 64 + b"1" + b"}" * 64)
    assert list(lt.load_checkpoint(folder, "cpu")) == ["a"]
    os.truncate(folder / "config.json", (64 << 20) + 1)
    refuses(folder, "config.json: it is larger than 64 MB")
    (folder / "config.json").unlink()
    os.mkfifo(folder / "config.json")
    refuses(folder, "config.json: it is not a file")


def test_a_pattern_that_would_never_finish_is_stopped(tmp_path):
    parts, settings, _ = gptq(16, 256)
    refuses(write(tmp_path, named("a" * 60, parts), settings | {"dynamic": {r"(a|aa)+\d": {}}}), "takes too long")


def test_no_pickle_is_loaded(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps(Trap()))
    refuses(tmp_path, "pickled weights are never loaded")
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"a.weight": "pytorch_model.bin"}}))
    refuses(tmp_path, "pytorch_model.bin: it is truncated, damaged")
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"source": None}, TypeError),
        ({"source": ""}, ValueError),
        ({"source": SAMPLES / "absent"}, lt.CheckpointError),
        ({"source": SAMPLES / "README.md"}, lt.CheckpointError),
        ({"device": "tpu"}, ValueError),
        ({"revision": "main"}, ValueError),
        ({"tune": "quickly"}, ValueError),
    ],
)
def test_bad_arguments(arguments, error):
    with pytest.raises(error) as caught:
        lt.load_checkpoint(**{"source": SAMPLES / "ct_mxfp4", "device": "cpu"} | arguments)
    assert isinstance(caught.value, lt.Error)
