"""Every setting that changes a checkpoint's values is honoured or refused."""

import json

import numpy as np
import pytest

import pycublaslt as lt
from tests.checkpoints.test_formats import check_layer
from tests.support.oracle import random
from tests.support.published import awq, compressed, edit, fp8, gptq, named, packed_integers, words, write
from tests.support.weights import E4M3


def loaded(folder, parts, settings, device="cpu", name="a"):
    return lt.load_checkpoint(write(folder, named(name, parts), settings), device)[name]


@pytest.mark.parametrize(("method", "block"), [("block", (128, 128)), ("row", (1, 384)), ("tensor", None)])
def test_inverse_fp8_scales_divide(backend, method, block, tmp_path):
    parts, settings, _ = fp8(200, 384, block)
    down, across = block or (200, 384)
    divisors = np.atleast_2d(1 / parts["weight_scale_inv"])
    parts["weight_scale_inv"] = divisors if method == "block" else divisors.squeeze()
    settings |= {"weight_scale_method": method, "weight_scale_semantics": "inverse"}
    settings["weight_block_size"] = block if method == "block" else None
    values = E4M3[parts["weight"].view("u1")] / divisors[np.arange(200) // down][:, np.arange(384) // across]
    found = backend.get(loaded(tmp_path, parts, settings, backend.device).weight.dequantize())
    np.testing.assert_allclose(found, values, rtol=2**-23, atol=0)  # the reciprocal's rounding, and the product's


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (fp8, {"weight_scale_semantics": "log"}),
        (fp8, {"weight_scale_method": "block"}),
        (fp8, {"weight_scale_method": "column", "weight_scale_semantics": "inverse"}),
        (fp8, {"rotation": "hadamard"}),
        (awq, {"rotation": "hadamard"}),
        (awq, {"zero_point": False}),
        (gptq, {"sym": True}),
    ],
)
def test_a_setting_that_is_unknown_or_contradicted_is_refused(make, change, tmp_path):
    parts, settings, _ = make(128, 256)
    with pytest.raises(lt.CheckpointError, match=next(iter(change))):
        loaded(tmp_path, parts, settings | change)


@pytest.mark.parametrize("has_zeros", [True, False])
def test_symmetric_awq(backend, has_zeros, tmp_path):
    parts, settings, _ = awq(64, 256)
    parts["qzeros"] = np.full_like(parts["qzeros"].view("u4"), 0x88888888).view("i4")
    values = loaded(tmp_path, parts, settings).weight.dequantize()
    parts = parts if has_zeros else {name: parts[name] for name in ("qweight", "scales")}
    check_layer(backend, loaded(tmp_path, parts, settings | {"zero_point": False}, backend.device), values)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(("written", "label"), [("gptq_v2", "gptq"), ("gptq", "gptq_v2")])
def test_sym_settles_gptqs_zero_point_under_either_label(backend, bits, written, label, tmp_path):
    parts, settings, values = gptq(64, 256, bits, symmetric=True, version=written)
    check_layer(backend, loaded(tmp_path, parts, settings | {"checkpoint_format": label}, backend.device), values)


def test_a_zero_point_of_0_borrows_in_gptq_version_1(tmp_path):
    parts, settings, _ = gptq(8, 128)
    zeros = np.array([[0, 5, 0, 0, 9, 1, 0, 15]])
    parts["qzeros"] = (words(zeros, 4, 1) - np.uint32(0x11111111)).view("i4")
    assert np.array_equal(loaded(tmp_path, parts, settings).weight.unpack().zero_points, zeros.T)


@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        (["re:.*proj"], ["re:.*_proj"]),  # patterns are sorted as text
        (["up_proj"], ["up_proj"]),  # the last group has a repeated target
        (["re:up.*"], ["up_proj"]),
        (["Linear"], ["re:up.*"]),
    ],
)
def test_which_group_of_compressed_tensors_a_layer_is_in(wrong, right, tmp_path):
    parts, settings, values = packed_integers(64, 256)
    scheme = settings["config_groups"]["group_0"]["weights"]
    settings["config_groups"] = {
        "group_0": {"targets": wrong, "weights": scheme | {"num_bits": 8}},
        "group_1": {"targets": right, "weights": scheme},
    }
    assert np.array_equal(loaded(tmp_path, parts, settings, name="up_proj").weight.dequantize(), values)


def test_a_block_as_text(tmp_path):
    parts, _, values = fp8(200, 384, name="weight_scale")
    settings = compressed("float-quantized", num_bits=8, type="float", strategy="block", block_structure="128x128")
    assert np.array_equal(loaded(tmp_path, parts, settings).weight.dequantize(), values.astype("f4"))


@pytest.mark.parametrize("status", ["frozen", "decompressed"])
def test_plain_weights_beside_their_scales_are_rounded_unless_they_were(backend, status, tmp_path):
    weight, scales = random((24, 256)), (2.0 ** np.random.default_rng(0).integers(-3, 0, (24, 2))).astype("f4")
    settings = compressed("dense", num_bits=4, type="int", strategy="group", group_size=128, symmetric=True)
    parts, steps = {"weight": weight, "weight_scale": scales}, scales.repeat(128, axis=1).astype("f8")
    layer = loaded(tmp_path, parts, settings | {"quantization_status": status}, backend.device)
    if status == "frozen":
        assert np.array_equal(backend.get(layer.weight.dequantize()), np.rint(weight / steps).clip(-8, 7) * steps)
    else:
        assert np.array_equal(backend.get(layer.weight), weight)


def test_a_tensor_that_the_index_omits_is_read(tmp_path):
    tensors = {"a.weight": random((8, 16)), "b.weight": random((8, 16)), "a.bias": random((8,))}
    edit(write(tmp_path, tensors, shards=2) / "model.safetensors.index.json", lambda d: d["weight_map"].pop("a.bias"))
    assert np.array_equal(lt.load_checkpoint(tmp_path, "cpu")["a"].bias, tensors["a.bias"])


def test_another_programs_side_file_is_not_ours(tmp_path):
    onnx = {"per_channel": True, "reduce_range": True, "per_model_config": {"model": {"weight_type": "QInt8"}}}
    (write(tmp_path, {"a.weight": (weight := random((8, 16)))}) / "quantize_config.json").write_text(json.dumps(onnx))
    assert np.array_equal(lt.load_checkpoint(tmp_path, "cpu")["a"].weight, weight)


@pytest.mark.parametrize("symmetric", [True, False])
def test_quantizing_takes_the_wide_groups_that_files_have(backend, symmetric):
    dense = random((24, 288), "fp16")
    weight = lt.quantize(backend.put(dense), lt.PerGroupInt4(256, symmetric=symmetric), scaling="absmax")
    values = backend.get(weight.dequantize())
    for columns in (slice(0, 256), slice(256, 288)):
        group = dense[:, columns].astype("f8")
        step = abs(group).max(1) / 7 if symmetric else np.ptp(group, axis=1) / 15
        found = [np.diff(np.unique(row)).min() for row in values[:, columns]]
        np.testing.assert_allclose(found, step, rtol=2**-10)  # the scales are FP16
        assert (abs(values[:, columns] - group) <= 0.51 * step[:, None]).all()
