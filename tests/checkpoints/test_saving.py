"""Saved checkpoints open to the same values, and a save loses nothing."""

import signal

import numpy as np
import pytest
from safetensors.numpy import load_file

import pycublaslt as lt
from pycublaslt.checkpoints import draft
from tests.quant.test_quantized_weight import assert_same_parts, every_policy, plain
from tests.support.oracle import random
from tests.support.processes import ROOT, start
from tests.support.published import SAMPLE_NAMES, SAMPLES, copy_of, edit
from tests.support.weights import random_weight

VERSION_1 = ROOT / "tests/data/saved-v1"


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def small(value):
    return {"a": lt.Linear(np.full((4, 8), value, "f4"))}


@every_policy
def test_a_layer_comes_back_bit_for_bit(backend, policy, tmp_path):
    weight, _ = random_weight(backend, policy, 70, 301, reordered=policy.zero_points, global_scale=0.3)
    bias = random((70,), "bf16")
    lt.save_checkpoint({"x.0": lt.Linear(weight, backend.put(bias), activation="silu")}, tmp_path / "new" / "folder")
    layer = lt.load_checkpoint(tmp_path / "new" / "folder", backend.device)["x.0"]
    assert_same_parts(plain(backend, layer.weight), plain(backend, weight))
    assert layer.activation == "silu" and backend.get(layer.bias).tobytes() == bias.tobytes()


def test_dense_layers_other_tensors_and_the_config(backend, tmp_path, monkeypatch):
    monkeypatch.setattr(draft, "_SHARD_BYTES", 1000)
    weight, tensors = (
        random((24, 16), "bf16"),
        {"norm": random((9, 4), "fp16")[::-1], "ids": np.arange(3), "one": np.array(2.5)},
    )
    layers = {"embed_proj": lt.MatmulBiasGelu(backend.put(weight)), "../é": lt.Linear(backend.put(weight))}
    lt.save_checkpoint(layers, tmp_path, tensors=backend.put_all(tensors), config={"model_type": "gpt2", "é": [1]})
    found = lt.load_checkpoint(tmp_path, backend.device)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1 and found.config["é"] == [1]
    assert (
        np.array_equal(backend.get(found["embed_proj"].weight), weight.T) and found["embed_proj"].activation == "gelu"
    )
    assert np.array_equal(backend.get(found["../é"].weight), weight)
    assert_same_parts({name: backend.get(array) for name, array in found.tensors.items()}, tensors)


@pytest.mark.parametrize("name", SAMPLE_NAMES)
def test_a_published_checkpoint_is_saved_whole_and_then_over_itself(name, tmp_path):
    original = lt.load_checkpoint(SAMPLES / name, "cpu")
    lt.save_checkpoint(original, tmp_path)
    lt.save_checkpoint(lt.load_checkpoint(tmp_path, "cpu"), tmp_path)
    saved = lt.load_checkpoint(tmp_path, "cpu")
    assert (list(saved), list(saved.tensors), len(files_of(tmp_path))) == (list(original), list(original.tensors), 2)
    assert saved.config["model_type"] == "llama"
    for layer in original.values():
        x = random((2, layer.in_features), str(layer.dtype))
        assert np.array_equal(saved[layer.name](x), layer(x))


def test_version_1_still_opens(backend):
    """The sample is never made again: it stands for what users have stored."""
    layers, expected = lt.load_checkpoint(VERSION_1, backend.device), load_file(VERSION_1 / "expected.safetensors")
    found = {name: backend.get(array) for name, array in layers.tensors.items()}
    for name, layer in layers.items():
        found[f"{name}.weight"] = backend.get(layer.weight if name == "dense" else layer.weight.dequantize())
        found |= {} if layer.bias is None else {f"{name}.bias": backend.get(layer.bias)}
    assert found.keys() == expected.keys() and len(layers) == 6
    for name, values in expected.items():
        np.testing.assert_allclose(found[name].astype("f8"), values, rtol=2**-22 * (name == "fp4.weight"))
    assert (layers["int4"].activation, layers.config["hidden_size"]) == ("silu", 45)


def test_only_an_empty_folder_or_our_own_is_replaced(tmp_path):
    notes, published, later = tmp_path / "notes", copy_of("ct_nvfp4", tmp_path / "published"), tmp_path / "later"
    notes.mkdir()
    (notes / ".thesis").write_text("years of work")
    lt.save_checkpoint(small(1), later)
    edit(later / "config.json", lambda config: config["quantization_config"].update(format_version=2))
    for folder, pattern in ((notes, "neither empty nor"), (published, "neither empty nor"), (later, "upgrade")):
        before = files_of(folder)
        with pytest.raises(lt.CheckpointError, match=pattern):
            lt.save_checkpoint(small(2), folder)
        assert files_of(folder) == before
    with pytest.raises(lt.CheckpointError, match="upgrade"):
        lt.load_checkpoint(later, "cpu")
    with pytest.raises(lt.CheckpointError, match="cannot be written"):
        lt.save_checkpoint(small(2), notes / ".thesis")


@pytest.mark.parametrize(
    "arguments",
    [
        {"layers": [1]},
        {"layers": small(2) | {"b": np.ones((2, 2))}},
        {"layers": {3: None}},
        {"tensors": {"a.bias": np.ones(4)}},
        {"tensors": {"text": np.array(["x"])}},
        {"tensors": {"list": [1]}},
        {"config": {"set": {1}}},
    ],
)
def test_a_refused_save_leaves_the_old_one_and_the_users_files(arguments, tmp_path):
    lt.save_checkpoint(small(1), tmp_path)
    (tmp_path / "tokenizer.json").write_text("{}")
    before = files_of(tmp_path)
    with pytest.raises(lt.Error):
        lt.save_checkpoint(**{"layers": small(2), "folder": tmp_path} | arguments)
    assert files_of(tmp_path) == before
    lt.save_checkpoint(small(3), tmp_path)
    assert (tmp_path / "tokenizer.json").read_text() == "{}"


KILLED = """
import os, sys, numpy as np, pycublaslt as lt
from pycublaslt.checkpoints import draft
draft._SHARD_BYTES, left, sync = 1, [int(sys.argv[2])], os.fsync
def die(descriptor):
    left[0] -= 1
    os.kill(os.getpid(), 9) if left[0] < 0 else sync(descriptor)
os.fsync = die
lt.save_checkpoint({name: lt.Linear(np.full((4, 8), 2, "f4")) for name in "ab"}, sys.argv[1])
"""


@pytest.mark.parametrize(
    ("files_written", "whole"), [(0, {"a": 1}), (1, {"a": 1}), (2, {"a": 1}), (3, {"a": 2, "b": 2})]
)
def test_a_killed_save_leaves_one_whole_checkpoint(files_written, whole, tmp_path):
    lt.save_checkpoint(small(1), tmp_path)
    process = start("-c", KILLED, tmp_path, files_written)
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    assert {name: layer.weight.mean() for name, layer in lt.load_checkpoint(tmp_path, "cpu").items()} == whole
    lt.save_checkpoint(small(3), tmp_path)
    assert len(files_of(tmp_path)) == 2


def test_a_first_save_that_was_killed_does_not_block_the_next(tmp_path):
    start("-c", KILLED, tmp_path, 1).communicate()
    with pytest.raises(lt.CheckpointError):
        lt.load_checkpoint(tmp_path, "cpu")
    lt.save_checkpoint(small(3), tmp_path)
    assert lt.load_checkpoint(tmp_path, "cpu")["a"].weight.mean() == 3


def test_our_own_shards_without_their_config_are_not_taken_for_a_dense_model(tmp_path):
    lt.save_checkpoint({"a": lt.Linear(lt.quantize(random((4, 32)), lt.PerChannelInt8()))}, tmp_path)
    (tmp_path / "config.json").unlink()
    with pytest.raises(lt.CheckpointError, match="config.json"):
        lt.load_checkpoint(tmp_path, "cpu")


def test_a_save_does_not_drop_tensors_or_a_config_unasked(tmp_path):
    lt.save_checkpoint(small(1), tmp_path, tensors={"table": np.ones(3)}, config={"model_type": "x"})
    before, old = files_of(tmp_path), lt.load_checkpoint(tmp_path, "cpu")
    for given, dropped in (({}, "tensors, such as table"), ({"tensors": old.tensors}, "config, such as model_type")):
        with pytest.raises(lt.CheckpointError, match=dropped):
            lt.save_checkpoint(dict(old), tmp_path, **given)
    assert files_of(tmp_path) == before
    lt.save_checkpoint(dict(old), tmp_path, tensors={}, config={})
    assert not lt.load_checkpoint(tmp_path, "cpu").tensors


@pytest.mark.parametrize("name", ["a.weight_scale_inv", "a.qweight", "b.weight", "b.codes", "b.weight_scale_inv"])
def test_a_tensor_named_like_a_part_of_a_layer_comes_back_as_a_tensor(name, tmp_path):
    lt.save_checkpoint(small(2), tmp_path, tensors={name: np.ones((2, 2), "f4")})
    saved = lt.load_checkpoint(tmp_path, "cpu")
    assert (list(saved), list(saved.tensors)) == (["a"], [name]) and (saved["a"].weight == 2).all()


def test_a_refused_save_leaves_shards_that_have_lost_their_config(tmp_path):
    lt.save_checkpoint({"a": lt.Linear(np.ones((4, 8), "f4"))}, tmp_path)
    (tmp_path / "config.json").unlink()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(lt.ArgumentTypeError):
        lt.save_checkpoint({"a": "no layer"}, tmp_path)
    assert before and {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_tensor_of_any_layout_is_saved(tmp_path, torch):
    whole = torch.arange(16.0).view(4, 4)
    tensors = {"one": whole[:1, 1], "scalar": whole[2, 2], "columns": whole.T[1:], "none": whole[:0, 1]}
    lt.save_checkpoint({"a": lt.Linear(np.ones((4, 8), "f4"))}, tmp_path, tensors=tensors)
    loaded = lt.load_checkpoint(tmp_path, "cpu").tensors
    assert all(np.array_equal(loaded[name], tensor.numpy()) for name, tensor in tensors.items())
