"""Checkpoints saved as compressed-tensors keep their values."""

import importlib.util
import json

import numpy as np
import pytest

import pycublaslt as lt
from pycublaslt.checkpoints import draft
from tests.support import published, vllm_rules
from tests.support.oracle import random
from tests.support.published import SAMPLES
from tests.support.weights import INT4, random_codes, values_of

FORMAT = "compressed-tensors"
POLICIES = [
    lt.QuantPolicy(code, group, zero_points)
    for code in ("int4", "int8", "fp8_e4m3")
    for group in (None, 16, 128)[: 3 if code.startswith("int") else 1]
    for zero_points in (False, True)[: 1 + code.startswith("int")]
]


def layer_of(policy, n=21, k=256, activation=None, **options):
    parts = random_codes(policy, n, k, **options)
    return lt.Linear(lt.QuantizedWeight.from_codes(policy, **parts), activation=activation), values_of(policy, **parts)


@pytest.mark.parametrize("scale_type", ["fp32", "fp16", "bf16", "fp8_e4m3"])
def test_every_policy_in_one_checkpoint_of_many_shards(tmp_path, monkeypatch, scale_type):
    monkeypatch.setattr(draft, "_SHARD_BYTES", 10_000)
    made = {
        f"layers.{index}": layer_of(policy, k=256 if policy.group_size else 203, scale_type=scale_type)
        for index, policy in enumerate(POLICIES)
    }
    dense, gain = lt.Linear(random((8, 16)), random((8,))), random((16,), "bf16")
    layers = {name: layer for name, (layer, _) in made.items()} | {"head": dense}
    lt.save_checkpoint(layers, tmp_path, tensors={"norm.weight": gain}, config={"depth": 3}, format=FORMAT)
    loaded = lt.load_checkpoint(tmp_path, "cpu")
    for name, (_, values) in made.items():
        assert np.array_equal(loaded[name].weight.dequantize(), values.astype("f4")), name
    assert np.array_equal(loaded["head"].weight, dense.weight) and np.array_equal(loaded["head"].bias, dense.bias)
    assert np.array_equal(loaded.tensors["norm.weight"], gain) and loaded.config["depth"] == 3
    settings = loaded.config["quantization_config"]
    assert (settings["format"], settings["ignore"], len(settings["config_groups"])) == ("mixed-precision", ["head"], 13)
    assert all(map(vllm_rules.linear_scheme, settings["config_groups"].values()))
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert set(index["weight_map"].values()) == {path.name for path in tmp_path.glob("*.safetensors")}
    assert len(set(index["weight_map"].values())) > 5


@pytest.mark.parametrize("sample", ["ct_nvfp4", "ct_mxfp4"])
def test_published_fp4_comes_back(tmp_path, sample):
    before = lt.load_checkpoint(SAMPLES / sample, "cpu")
    if not importlib.util.find_spec("transformers") and "architectures" in before.config:
        with pytest.raises(lt.UnavailableError, match="must name each layer as transformers does"):
            lt.save_checkpoint(before, tmp_path, format=FORMAT)
        lt.save_checkpoint(before, tmp_path, config={}, format=FORMAT)
    else:
        lt.save_checkpoint(before, tmp_path, format=FORMAT)
    after = lt.load_checkpoint(tmp_path, "cpu")
    assert after.config["quantization_config"]["format"] == f"{sample[3:]}-pack-quantized" and list(after) == list(
        before
    )
    quantized = [name for name in before if isinstance(before[name].weight, lt.QuantizedWeight)]
    assert quantized
    for name in quantized:  # the file's global scale divides, so it is inverted twice
        np.testing.assert_allclose(after[name].weight.dequantize(), before[name].weight.dequantize(), rtol=2**-22)


@pytest.mark.parametrize(
    ("policy", "options", "cause"),
    [
        (INT4, {"k": 576}, "128 does not divide K = 576"),
        (INT4, {"reordered": True}, "act-order"),
        (INT4, {"global_scale": 0.5}, "global scale only for FP4"),
        (INT4, {"activation": "silu"}, "ends in silu"),
        (lt.QuantPolicy("fp8_e4m3", 128), {}, "vLLM takes FP8 only with"),
        (lt.QuantPolicy("fp8_e4m3", 32), {}, "vLLM takes FP8 only with"),
        (lt.PerGroupFp4(16), {}, "only as NVFP4"),
        (lt.PerGroupFp4(32), {}, "only as NVFP4"),
        (lt.QuantPolicy("fp4_e2m1"), {"k": 203}, "only as NVFP4"),
    ],
)
def test_what_the_format_cannot_hold_is_refused_and_leaves_nothing(tmp_path, monkeypatch, policy, options, cause):
    monkeypatch.setattr(draft, "_SHARD_BYTES", 100)
    layers = {"first": layer_of(INT4)[0], "second": layer_of(policy, **options)[0]}
    with pytest.raises(lt.UnsupportedError, match=f"'second' cannot be saved as {FORMAT}: .*{cause}"):
        lt.save_checkpoint(layers, tmp_path / "new", format=FORMAT)
    assert not list(tmp_path.iterdir())


def test_it_replaces_nothing_and_nothing_replaces_it(tmp_path):
    layers = {"a": layer_of(INT4)[0]}
    lt.save_checkpoint(layers, tmp_path / "ours")
    lt.save_checkpoint(layers, tmp_path / "theirs", format=FORMAT)
    before = {path: path.read_bytes() for path in tmp_path.glob("*/*")}
    for folder, name in (("ours", FORMAT), ("theirs", FORMAT), ("theirs", "pycublaslt")):
        with pytest.raises(lt.CheckpointError, match="empty"):
            lt.save_checkpoint(layers, tmp_path / folder, format=name)
    assert {path: path.read_bytes() for path in tmp_path.glob("*/*")} == before


def test_other_refusals(tmp_path):
    layer = layer_of(INT4)[0]
    for layers, options, error, message in (
        ({"a": layer}, {"format": "gptq"}, lt.ArgumentError, "use 'pycublaslt' or 'compressed-tensors'"),
        ({"a": layer}, {"tensors": {"a.weight_scale": np.ones(1)}}, lt.ArgumentError, "a part of the layer a"),
        ({"a": lt.Linear(random((4, 8)))}, {}, lt.UnsupportedError, "no layer is quantized"),
        ({"lm_head": layer}, {"config": {"tie_word_embeddings": True}}, lt.UnsupportedError, "must stay dense"),
        ({"h.0.c_fc": layer}, {"config": {"model_type": "gpt2"}}, lt.UnsupportedError, "Conv1D"),
    ):
        with pytest.raises(error, match=message):
            lt.save_checkpoint(layers, tmp_path, **{"format": FORMAT} | options)
    assert not list(tmp_path.iterdir())


def nvfp4(global_scale, seed):
    policy = lt.PerGroupFp4(16)
    parts = random_codes(policy, 16, 64, "fp8_e4m3", global_scale=global_scale, seed=seed)
    parts["scales"] = (1 + np.arange(64).reshape(16, 4) % 8 / 8).astype(parts["scales"].dtype)
    return lt.Linear(lt.QuantizedWeight.from_codes(policy, **parts))


@pytest.mark.parametrize(
    "names", [("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")], ids=lambda names: names[0]
)
def test_layers_that_vllm_runs_as_one_get_one_global_scale(tmp_path, names):
    layers = {f"block.{name}": nvfp4(2**index / 1000, index) for index, name in enumerate(names)}
    lt.save_checkpoint(layers, tmp_path, format=FORMAT)
    loaded = lt.load_checkpoint(tmp_path, "cpu")
    assert len({loaded[name].weight.unpack()[-1] for name in layers}) == 1
    for name, layer in layers.items():
        np.testing.assert_allclose(loaded[name].weight.dequantize(), layer.weight.dequantize(), rtol=2**-22)


def test_layers_that_vllm_would_misread_are_refused(tmp_path):
    int4, int8, dense = layer_of(INT4)[0], layer_of(lt.PerChannelInt8())[0], lt.Linear(random((4, 8)))
    for layers, message in (
        ({"a.q_proj": int4, "a.k_proj": int4, "a.v_proj": int8}, "'a.v_proj' .* one layer with a.q_proj"),
        ({"a.q_proj": int4, "a.k_proj": dense}, "give both one policy and precision, or skip both"),
        ({"a.gate_proj": nvfp4(1 / 1000, 0), "a.up_proj": nvfp4(1 / 700, 1)}, "cannot be rescaled"),
        ({"a.experts.0.down_proj": nvfp4(1 / 1000, 0)}, "drops the global scale of experts"),
    ):
        with pytest.raises(lt.UnsupportedError, match=message):
            lt.save_checkpoint(layers, tmp_path, format=FORMAT)
    assert not list(tmp_path.iterdir())


def loaded_from(folder, make, shapes, **others):
    """Returns a published checkpoint with layers of these shapes, and their values."""
    made = {name: make(*shape) for name, shape in shapes.items()}
    tensors = {key: array for name, each in made.items() for key, array in published.named(name, each[0]).items()}
    published.write(folder, tensors | others, next(iter(made.values()))[1])
    return lt.load_checkpoint(folder, "cpu"), {name: each[2] for name, each in made.items()}


@pytest.mark.parametrize(
    ("make", "linear", "experts"),
    [
        (published.fp8, "fp8 w8a16", "fp8 w8a8"),
        (published.fbgemm, "fp8 w8a16", "fp8 w8a8"),
        (published.quark, "fp8 w8a16", "fp8 w8a8"),
        (published.mxfp8, "mxfp8", "mxfp8"),
        (lambda n, k: published.fp4(n, k, 32), "mxfp4", "mxfp4"),
        (published.awq, "wna16", "wna16"),
    ],
)
def test_vllm_finds_a_scheme_for_layers_and_for_experts(tmp_path, recwarn, make, linear, experts):
    shapes = {"o_proj": (200, 256)} | {f"m.experts.0.{name}_proj": (256, 256) for name in ("gate", "up", "down")}
    source, values = loaded_from(tmp_path / "source", make, shapes)
    lt.save_checkpoint(source, tmp_path / "export", format=FORMAT)
    warned = any("transformers cannot read experts" in str(each.message) for each in recwarn)
    assert warned == (make in (published.fp8, published.mxfp8, published.awq))
    loaded = lt.load_checkpoint(tmp_path / "export", "cpu")
    assert all(np.array_equal(loaded[name].weight.dequantize(), each.astype("f4")) for name, each in values.items())
    groups = {
        "experts" in each["targets"][0]: each for each in loaded.config["quantization_config"]["config_groups"].values()
    }
    assert (vllm_rules.linear_scheme(groups[False]), vllm_rules.experts_scheme(groups[True])) == (linear, experts)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("a.k_proj", "needs whole blocks of 128 rows"),
        ("a.experts.0.up_proj", "needs whole blocks of 128 rows"),
        ("a.experts.0.gate_up_proj", "gate and up projection apart"),
    ],
)
def test_blocks_and_experts_that_vllm_cannot_load_are_refused(tmp_path, name, cause):
    source, _ = loaded_from(tmp_path / "source", published.fp8, {name: (192, 256)})
    with pytest.raises(lt.UnsupportedError, match=cause):
        lt.save_checkpoint(source, tmp_path / "export", format=FORMAT)
    assert not (tmp_path / "export").exists()


def test_static_activation_scales_are_left_out_and_a_models_own_scales_stay(tmp_path):
    own = {"norm.input_scale": np.float32(3)}
    source, _ = loaded_from(tmp_path / "source", published.modelopt, {"a": (16, 64)}, **own)
    assert "a.input_scale" in source.tensors
    lt.save_checkpoint(source, tmp_path / "export", format=FORMAT)
    assert dict(lt.load_checkpoint(tmp_path / "export", "cpu").tensors) == own
