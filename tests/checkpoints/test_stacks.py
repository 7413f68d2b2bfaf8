"""Quantized tensors that hold all of a module's experts become a layer for each expert."""

import numpy as np
import pytest

import pycublaslt as lt
from pycublaslt.checkpoints.loading import CheckpointIndex, is_quantized_tensor
from tests.support.published import STACKED_FORMS, bitsandbytes_stacks, fp8, stacked_experts, write

SIZES = {"hidden_size": 128, "moe_intermediate_size": 64}
FUSED, SPLIT = {"gate_up_proj": (128, 128), "down_proj": (128, 64)}, {"gate_proj": (64, 128), "up_proj": (64, 128)}
SPLIT["down_proj"] = FUSED["down_proj"]


def check(folder, expected, device="cpu", get=np.asarray):
    layers = lt.load_checkpoint(folder, device)
    assert layers.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(get(layers[name].weight.dequantize()), values, rtol=2**-22, err_msg=name)


@pytest.mark.parametrize("shapes", [FUSED, SPLIT], ids=["fused", "split"])
@pytest.mark.parametrize("k_first", [False, True], ids=["N first", "K first"])
@pytest.mark.parametrize("form", STACKED_FORMS)
def test_every_layout(backend, form, k_first, shapes, tmp_path):
    tensors, settings, expected = stacked_experts(form, "moe.experts", 3, shapes, k_first)
    check(write(tmp_path, tensors, settings, shards=2, **SIZES), expected, backend.device, backend.get)
    assert any(map(is_quantized_tensor, tensors))


@pytest.mark.parametrize("k_first", [False, True])
@pytest.mark.parametrize("inner", [32, 64, 128, 256])
@pytest.mark.parametrize("form", ["fp8", "modelopt nvfp4"])
def test_a_fused_stacks_shapes_alone_tell_its_orientation(form, inner, k_first, tmp_path):
    shapes = {"gate_up_proj": (2 * inner, 128), "down_proj": (128, inner)}
    tensors, settings, expected = stacked_experts(form, "experts", 2, shapes, k_first)
    check(write(tmp_path, tensors, settings), expected)


@pytest.mark.parametrize(
    ("inner", "sizes"),
    [
        (128, {"hidden_size": 128, "intermediate_size": 128}),
        (64, {}),
        (64, {"hidden_size": 64, "intermediate_size": 7}),
    ],
)
def test_an_orientation_is_never_guessed(inner, sizes, tmp_path):
    shapes = {"gate_proj": (inner, 128), "up_proj": (inner, 128), "down_proj": (128, inner)}
    tensors, settings, _ = stacked_experts("fp8", "experts", 2, shapes)
    with pytest.raises(lt.CheckpointError, match=r"tell whether the experts are \[E, N, K\] or \[E, K, N\]"):
        CheckpointIndex(write(tmp_path, tensors, settings, **sizes))


def test_the_configs_sizes_may_have_any_letter_case(tmp_path):
    tensors, settings, expected = stacked_experts("fp8", "experts", 2, SPLIT, k_first=True)
    check(write(tmp_path, tensors, settings, **{name.upper(): size for name, size in SIZES.items()}), expected)


def test_all_experts_may_share_a_scale(tmp_path):
    tensors, settings, _ = stacked_experts("modelopt fp8", "experts", 3, FUSED)
    tensors |= {f"experts.{name}_weight_scale": np.float32(0.25) for name in FUSED}
    expected = {
        f"experts.{e}.{name}": tensors[f"experts.{name}"][e].astype("f8") / 4 for name in FUSED for e in range(3)
    }
    check(write(tmp_path, tensors, settings), expected)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: t.pop("experts.down_proj"), "other projections are not"),
        (lambda t: t.pop("experts.down_proj_scale_inv"), "experts.0.down_proj.weight_scale_inv is missing"),
        (lambda t: t.update({"experts.gate_up_proj": t["experts.gate_up_proj"][:2]}), "but there are 3 experts"),
        (lambda t: t.update({"experts.down_proj.weight": t["experts.down_proj"]}), "ambiguous"),
        (
            lambda t: t.update({"experts.1.down_proj.weight": t["experts.down_proj"][1]}),
            "both as a layer and in a stack",
        ),
    ],
)
def test_stacks_that_disagree_are_refused(change, cause, tmp_path):
    tensors, settings, _ = stacked_experts("fp8", "experts", 3, FUSED)
    change(tensors)
    with pytest.raises(lt.CheckpointError, match=cause):
        dict(lt.load_checkpoint(write(tmp_path, tensors, settings), "cpu"))


@pytest.mark.parametrize("inner", [64, 128])
def test_fbgemms_llama_4_has_a_scale_for_each_output_in_two_orientations(inner, tmp_path):
    tensors, expected = {}, {}
    for name, (n, k), shape in [
        ("gate_up_proj", (2 * inner, 128), (2, 1, -1)),
        ("down_proj", (128, inner), (2, -1, 1)),
    ]:
        experts = [fp8(n, k, (1, k), name="scale", seed=seed) for seed in range(2)]
        tensors[f"experts.{name}"] = np.stack([parts["weight"].T for parts, _, _ in experts])
        tensors[f"experts.{name}_scale"] = np.stack([parts["scale"] for parts, _, _ in experts]).reshape(shape)
        expected |= {f"experts.{index}.{name}": values for index, (_, _, values) in enumerate(experts)}
    check(write(tmp_path, tensors, {"quant_method": "fbgemm_fp8"}), expected)


@pytest.mark.parametrize("shapes", [FUSED, SPLIT], ids=["fused", "split"])
@pytest.mark.parametrize("options", [{}, {"double": True}, {"kind": "fp4", "block": 128}], ids=str)
def test_bitsandbytes_stacks(shapes, options, tmp_path):
    tensors, settings, expected = bitsandbytes_stacks("moe.experts", 3, shapes, **options)
    layers = lt.load_checkpoint(write(tmp_path, tensors, settings, **SIZES), "cpu")
    assert layers.keys() == expected.keys() and not layers.tensors and any(map(is_quantized_tensor, tensors))
    for name, values in expected.items():
        assert np.array_equal(layers[name].weight.dequantize(), values.astype(np.float32))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"gate_up_proj": (128, 64), "down_proj": (32, 128)}, r"is \[E, K, N\]"),
        ({"gate_up_proj": (48, 64), "down_proj": (64, 24)}, "do not divide"),
    ],
)
def test_bitsandbytes_stacks_that_no_policy_holds_are_refused(shapes, message, tmp_path):
    with pytest.raises(lt.CheckpointError, match=message):
        lt.load_checkpoint(write(tmp_path, *bitsandbytes_stacks("experts", 2, shapes)[:2]), "cpu")
