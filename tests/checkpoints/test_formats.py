"""Every format gives its producer's values, and runs on the decode kernel."""

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

import pycublaslt as lt
from pycublaslt.checkpoints.loading import CheckpointIndex, is_quantized_tensor
from tests.support import published
from tests.support.oracle import Expected, random
from tests.support.published import SAMPLE_NAMES, SAMPLES, awq, fp4, fp8, gptq, named, packed_integers, write
from tests.support.weights import expected_on


def check_layer(backend, layer, values, bias=None):
    # A global scale takes up to three roundings, where it is stored as a divisor; all others are exact.
    tolerance = 2**-22 if layer.weight.unpack().global_scale else 0
    np.testing.assert_allclose(backend.get(layer.weight.dequantize()), values.astype("f4"), rtol=tolerance, atol=0)
    x = random((3, values.shape[1]), str(layer.dtype))
    route = layer.plan(3).route
    assert route == ("decode" if backend.device == "cuda" else "reference")
    expected_on(route, x, values.T, policy=layer.weight.policy, bias=bias).check(backend.get(layer(backend.put(x))))


@pytest.mark.parametrize("name", SAMPLE_NAMES)
def test_a_producers_own_file(backend, name):
    layers, expected = (
        lt.load_checkpoint(SAMPLES / name, backend.device),
        load_file(SAMPLES / name / "expected.safetensors"),
    )
    assert {f"{key}.weight" for key, layer in layers.items() if hasattr(layer.weight, "policy")} == expected.keys()
    stored = safe_open(SAMPLES / name / "model.safetensors", "numpy").keys()
    for key, values in expected.items():
        layer = layers[key.removesuffix(".weight")]
        assert (layer.bias is not None) == (key.replace(".weight", ".bias") in stored)
        check_layer(backend, layer, values, None if layer.bias is None else backend.get(layer.bias))


def with_settings(layer, **changes):
    parts, settings, values = layer
    return parts, settings | changes, values


FORMS = {
    "gptq, zero points that borrow": lambda: gptq(72, 384),
    "gptq v2, 8 bits, asymmetric": lambda: gptq(68, 256, 8, 64, version="gptq_v2"),
    "gptq, 8 bits, act-order": lambda: gptq(64, 256, 8, 32, shuffled=True),
    "gptq, 2 bits": lambda: gptq(80, 256, 2, 64),
    "gptq, act-order with a partial group": lambda: gptq(72, 328, shuffled=True, scale_type=ml_dtypes.bfloat16),
    "gptq, groups of 1024": lambda: gptq(8, 2304, group=1024, symmetric=True),
    "gptq, groups of 96, act-order": lambda: gptq(16, 288, group=96, shuffled=True),
    "gptq, whole rows, words that are not full": lambda: gptq(13, 100, group=-1),
    "gptq, one word": lambda: gptq(1, 8),
    "awq, groups of 64": lambda: awq(136, 192, 64),
    "awq, whole rows": lambda: awq(8, 200, -1),
    "packed, padded both ways": lambda: packed_integers(67, 301, symmetric=False),
    "packed, 8 bits, act-order": lambda: packed_integers(66, 256, 8, 64, shuffled=True, symmetric=False),
    "packed, rows with zero points": lambda: packed_integers(66, 130, group=-1, symmetric=False),
    "packed, early zero points": lambda: packed_integers(64, 256, symmetric=False, plain_zeros=True),
    "signed bytes": lambda: packed_integers(70, 130, 8, -1, plain_codes=True),
    "signed bytes, zero points": lambda: packed_integers(70, 256, 8, 128, False, False, True, True),
    "4 bits in signed bytes": lambda: packed_integers(70, 256, 4, 128, False, False, True, True),
    "fp8, partial blocks": lambda: fp8(576, 300),
    "fp8, other blocks": lambda: fp8(100, 600, (32, 256), ml_dtypes.bfloat16, "scale"),
    "fp8, exponents as bytes": lambda: fp8(130, 256, scale_type=np.uint8),
    "fp8, exponents as e8m0": lambda: fp8(130, 256, (1, 32), ml_dtypes.float8_e8m0fnu),
    "fp8, one scale": lambda: fp8(70, 200, None, name="weight_scale"),
    "fp8, torch's name of the dtype": lambda: with_settings(fp8(16, 256), fmt="float8_e4m3fn"),
    "mxfp8 as a method": lambda: with_settings(
        fp8(70, 160, (1, 32), np.uint8), quant_method="mxfp8", weight_block_size=None
    ),
    "compressed fp8, blocks": lambda: fp8(200, 300, name="weight_scale", as_compressed=True),
    "compressed fp8, a scalar scale": lambda: fp8(70, 200, None, name="weight_scale", as_compressed=True),
    "nvfp4": lambda: fp4(70, 208, 16),
    "mxfp4": lambda: fp4(70, 160, 32),
    "mxfp8": lambda: published.mxfp8(70, 160),
    "fbgemm": lambda: published.fbgemm(70, 200),
    "modelopt, weights alone": lambda: published.modelopt(70, 208, "W4A16_NVFP4"),
    "nf4, double, blocks that cross rows": lambda: published.bitsandbytes(131, 208, double=True),
    "fp4, blocks of 512": lambda: published.bitsandbytes(70, 1280, "fp4", 512),
    "nf4, several rows in a block": lambda: published.bitsandbytes(70, 32, block=128),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_rest_of_each_description(backend, form, tmp_path, monkeypatch):
    monkeypatch.setattr("pycublaslt.quant.assembly._SLICE_BYTES", 1)  # a strip at a time
    parts, settings, values = FORMS[form]()
    bias = random(values.shape[:1], "fp16")
    layers = lt.load_checkpoint(
        write(tmp_path, named("up", parts | {"bias": bias}), settings, shards=2), backend.device
    )
    assert (list(layers), list(layers.tensors)) == (["up"], [])
    check_layer(backend, layers["up"], values, bias)


def values_in(folder):
    return {name: layer.weight.dequantize() for name, layer in lt.load_checkpoint(folder, "cpu").items()}


def test_gptq_overrides_by_the_first_pattern_that_matches(tmp_path):
    layers = {"a.up": gptq(16, 256, 8, 32), "b.a.up": gptq(16, 256), "a.down": gptq(16, 256, 4, 64)}
    dynamic = {r"+:a\.u": {"bits": 8, "group_size": 32}, r"-:.*gate": {}, r"a\.": {"group_size": 64}}
    tensors = {key: array for name, layer in layers.items() for key, array in named(name, layer[0]).items()}
    found = values_in(write(tmp_path, tensors, layers["b.a.up"][1] | {"dynamic": dynamic}))
    assert all(np.array_equal(found[name], layer[2]) for name, layer in layers.items())


def test_compressed_groups_rank_a_name_over_a_pattern_over_a_class(tmp_path):
    layers = {"x.q": packed_integers(16, 256, 8, -1), "x.k": fp4(16, 256, 16), "y.q": packed_integers(16, 256, 4, 32)}
    groups = {
        name: layers[name][1]["config_groups"]["group_0"] | {"targets": [target], "format": layers[name][1]["format"]}
        for name, target in (("y.q", "Linear"), ("x.k", r"re:x\."), ("x.q", "x.q"))
    }
    tensors = {key: array for name, layer in layers.items() for key, array in named(name, layer[0]).items()}
    found = values_in(write(tmp_path, tensors, published.compressed("mixed-precision") | {"config_groups": groups}))
    for name, layer in layers.items():
        np.testing.assert_allclose(found[name], layer[2], rtol=2**-22)


@pytest.mark.parametrize("name", ["modelopt_fp8", "modelopt_nvfp4"])
@pytest.mark.parametrize("key", ["quantization_config", "quant_method"])
def test_modelopt_needs_only_one_of_its_configs(name, key, tmp_path):
    published.edit(
        published.copy_of(name, tmp_path) / "config.json",
        lambda c: c.pop(key, None) or c["quantization_config"].pop(key),
    )
    if key == "quant_method":
        (tmp_path / "hf_quant_config.json").unlink()
    found, expected = (
        lt.load_checkpoint(each, "cpu")["model.layers.0.mlp.up_proj"] for each in (tmp_path, SAMPLES / name)
    )
    assert np.array_equal(found.weight.dequantize(), expected.weight.dequantize())


def test_modelopt_takes_the_algorithm_of_the_nearest_listed_module(tmp_path):
    algorithms = {"a.experts.0.up_proj": "NVFP4", "a.experts.0.down_proj": "FP8", "a.experts_gate": "FP8"}
    layers = {name: published.modelopt(16, 64, algorithm) for name, algorithm in algorithms.items()}
    listed = {"a": "FP8", "a.experts": "NVFP4", "a.experts.0.down_proj": "FP8"}
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {n: {"quant_algo": a} for n, a in listed.items()}}
    tensors = {key: array for name, layer in layers.items() for key, array in named(name, layer[0]).items()}
    found = values_in(write(tmp_path, tensors, settings))
    for name, layer in layers.items():
        np.testing.assert_allclose(found[name], layer[2], rtol=2**-22)


def test_modelopt_with_only_its_kv_cache_quantized_is_dense(tmp_path):
    weight, settings = random((8, 16), "bf16"), {"quant_method": "modelopt", "kv_cache_scheme": {"num_bits": 8}}
    layers = lt.load_checkpoint(write(tmp_path, {"a.weight": weight, "a.k_scale": np.float32(1)}, settings), "cpu")
    assert np.array_equal(layers["a"].weight, weight)


@pytest.mark.parametrize("is_outside", [False, True])
def test_fp4_experts_beside_fp8_layers(is_outside, tmp_path):
    layers = {"ffn.experts.0.w1": published.fp4_in_fp8(16, 256), "ffn.shared_experts.w1": fp8(16, 256, name="scale")}
    settings = layers["ffn.experts.0.w1"][1]
    config = {"expert_dtype": settings.pop("expert_dtype")} if is_outside else {}
    tensors = {key: array for name, layer in layers.items() for key, array in named(name, layer[0]).items()}
    found = values_in(write(tmp_path, tensors, settings, **config))
    assert all(np.array_equal(found[name], layer[2].astype("f4")) for name, layer in layers.items())


@pytest.mark.parametrize(("k", "double"), [(3420, True), (40, False), (7, False)])
def test_bitsandbytes_blocks_that_fit_no_group_give_a_dense_layer(backend, k, double, tmp_path):
    (parts, settings, values), bias = published.bitsandbytes(6, k, double=double), random((6,), "bf16")
    layers = lt.load_checkpoint(write(tmp_path, named("a", parts | {"bias": bias}), settings), backend.device)
    assert (list(layers), list(layers.tensors)) == (["a"], [])
    rounded, x = values.astype("f4").astype(ml_dtypes.bfloat16), random((3, k), "bf16")
    assert np.array_equal(backend.get(layers["a"].weight), rounded)
    Expected(x, rounded.T, bias=bias).check(backend.get(layers["a"](backend.put(x))))


def test_in_auto_round_the_name_of_a_module_is_no_pattern(tmp_path):
    layers = {"m.gate": 32, "m.gate_proj": 64, "m.up_proj": 128}
    layers = {name: published.auto_round(16, 256, group) for name, group in layers.items()}
    extra = {"m.gate": {"group_size": 32}, "up_": {"group_size": 128}, "up_p": {"bits": 8}}
    tensors = {key: array for name, layer in layers.items() for key, array in named(name, layer[0]).items()}
    found = values_in(write(tmp_path, tensors, layers["m.gate_proj"][1] | {"extra_config": extra}))
    assert all(np.array_equal(found[name], layer[2]) for name, layer in layers.items())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"weight.quant_map": np.linspace(-1, 1, 16, dtype="f4")}, "not the table of nf4"),
        ({"weight.quant_state.bitsandbytes__nf4": np.uint8([255, 1])}, "does not hold a JSON object"),
        ({"weight.quant_state.bitsandbytes__fp4": np.uint8([1])}, "ambiguous"),
        ({"weight": np.zeros((100, 1), "u1")}, "has 200 codes"),
        ({"weight.absmax": np.ones(16, "u1")}, "absmax has the type U8"),
        ({"weight.absmax": np.full(16, np.nan, "f4")}, "finite"),
    ],
)
def test_bitsandbytes_tensors_that_disagree_are_refused(change, cause, tmp_path):
    parts, settings, _ = published.bitsandbytes(16, 64)
    with pytest.raises(lt.CheckpointError, match=cause):
        values_in(write(tmp_path, named("a", parts | change), settings))


def test_two_fp8_scales_are_ambiguous(tmp_path):
    parts, settings, _ = fp8(16, 128, None)
    with pytest.raises(lt.CheckpointError, match="both weight_scale_inv and weight_scale,"):
        values_in(write(tmp_path, named("a", parts | {"weight_scale": parts["weight_scale_inv"]}), settings))


@pytest.mark.parametrize("name", SAMPLE_NAMES)
def test_a_producers_file_is_known_as_quantized_by_its_names_alone(name):
    assert any(map(is_quantized_tensor, CheckpointIndex(SAMPLES / name).stored))


def test_a_dense_models_names_are_not_known_as_quantized():
    assert not any(map(is_quantized_tensor, ["a.weight", "a.bias", "norm.scale", "experts.down_proj", "codes"]))


def test_codes_typed_as_floats_are_not_dense_without_their_config(tmp_path):
    published.edit(
        published.copy_of("bnb_nf4_double", tmp_path) / "config.json", lambda c: c.pop("quantization_config")
    )
    with pytest.raises(lt.CheckpointError, match="has no quantization_config"):
        lt.load_checkpoint(tmp_path, "cpu")


def test_the_index_of_groups_counts_and_not_the_flag(tmp_path):
    parts, settings, values = gptq(16, 256, shuffled=True)
    assert np.array_equal(values_in(write(tmp_path, named("a", parts), settings | {"desc_act": False}))["a"], values)
    parts, settings, values = gptq(16, 256)
    layer = lt.load_checkpoint(write(tmp_path, named("a", parts), settings | {"desc_act": True}), "cpu")["a"]
    assert layer.weight.unpack().column_order is None
    del parts["g_idx"]
    assert np.array_equal(values_in(write(tmp_path, named("a", parts), settings))["a"], values)
    parts, settings, values = packed_integers(16, 256)
    parts["weight_g_idx"] = np.full(256, -1, np.int32)
    assert np.array_equal(values_in(write(tmp_path, named("a", parts), settings))["a"], values)


def test_a_dense_checkpoint_tells_layers_from_tables(backend, tmp_path):
    tensors = {f"h.{index}.attn.c_proj.weight": random((24, 40), "bf16", index) for index in (10, 9)}
    others = {
        "wte.weight": random((50, 24)),
        "ln.weight": random((24,), "fp16"),
        "ids": np.arange(6).reshape(2, 3),
        "flag": np.array(True),
    }
    tensors |= others | {"head.weight": random((50, 24), "fp16")}
    layers = lt.load_checkpoint(
        write(tmp_path, tensors, shards=3, model_type="gpt2"), backend.device, activation="relu"
    )
    assert list(layers) == ["h.9.attn.c_proj", "h.10.attn.c_proj", "head"] and layers.config == {"model_type": "gpt2"}
    assert layers.tensors.keys() == others.keys()
    for name, array in others.items():
        found = backend.get(layers.tensors[name])
        assert (found.dtype, found.shape, found.tobytes()) == (array.dtype, array.shape, array.tobytes())
    x = random((5, 24), "bf16")
    expected = Expected(x, tensors["h.9.attn.c_proj.weight"], activation="relu")
    expected.check(backend.get(layers["h.9.attn.c_proj"](backend.put(x))))
    assert layers["head"].weight.shape == (50, 24)
