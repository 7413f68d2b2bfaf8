"""Writes checkpoints in other programs' formats, from their descriptions. It shares no code with the readers."""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.support.processes import ROOT
from tests.support.weights import E2M1, E4M3, TABLES

SAMPLES = ROOT / "tests/data/published"
SAMPLE_NAMES = sorted(path.name for path in SAMPLES.iterdir() if path.is_dir())
AWQ_COLUMNS = (0, 2, 4, 6, 1, 3, 5, 7)  # that a word's fields hold


def copy_of(name, folder):
    shutil.copytree(SAMPLES / name, folder, dirs_exist_ok=True)
    return folder


def edit(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def write(folder, tensors, settings=None, shards=1, **config):
    """Tensors are dealt to the shards in turn, so that each layer lies in several."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | ({"quantization_config": settings} if settings else {})))
    files = (
        [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)] if shards > 1 else ["model.safetensors"]
    )
    places = {name: files[index % shards] for index, name in enumerate(tensors)}
    for file in files:
        save_file({name: np.array(tensors[name], order="C") for name in tensors if places[name] == file}, folder / file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return folder


def named(layer, parts):
    return {f"{layer}.{part}": array for part, array in parts.items()}


def words(values, bits, axis, order=None):
    count = 32 // bits
    lines = np.moveaxis(values, axis, -1).astype(np.uint32)
    lines = np.pad(lines, ((0, 0), (0, -lines.shape[1] % count)))
    packed = sum(
        lines[:, column::count] << np.uint32(bits * field) for field, column in enumerate(order or range(count))
    )
    return np.moveaxis(packed, -1, axis).astype(np.uint32)


def _integers(n, k, bits, group, shuffled, symmetric, scale_type, seed):
    generator, size = np.random.default_rng([seed, n, k]), k if group == -1 else group
    index = np.arange(k) // size
    index, shape = generator.permutation(index) if shuffled else index, (n, index.max() + 1)
    codes = generator.integers(1 << bits, size=(n, k))
    zeros = np.full(shape, 1 << bits - 1) if symmetric else generator.integers(1 << bits, size=shape)
    scales = (generator.uniform(0.05, 0.2, shape) / (1 << bits)).astype(scale_type)
    return codes, zeros, scales, index.astype(np.int32), (codes - zeros[:, index]) * scales.astype(np.float64)[:, index]


def gptq(n, k, bits=4, group=128, shuffled=False, symmetric=False, version="gptq", scale_type=np.float16, seed=0):
    """Like the others, it returns a layer's tensors, the settings, and the weight's values."""
    codes, zeros, scales, index, values = _integers(n, k, bits, group, shuffled, symmetric, scale_type, seed)
    stored = words(zeros.T, bits, 1)
    if version == "gptq":
        stored -= np.uint32({2: 0x55555555, 4: 0x11111111, 8: 0x01010101}[bits])
    parts = {
        "qweight": words(codes.T, bits, 0).view(np.int32),
        "qzeros": stored.view(np.int32),
        "scales": scales.T,
        "g_idx": index,
    }
    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": symmetric, "desc_act": shuffled}
    return parts, settings | {"checkpoint_format": version}, values


def awq(n, k, group=128, seed=0):
    codes, zeros, scales, _, values = _integers(n, k, 4, group, False, False, np.float16, seed)
    qweight, qzeros = (words(each.T, 4, 1, AWQ_COLUMNS).view(np.int32) for each in (codes, zeros))
    settings = {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True, "version": "gemm"}
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, settings, values


def compressed(layout, **scheme):
    groups = {"group_0": {"targets": ["Linear"], "weights": scheme}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


def packed_integers(
    n, k, bits=4, group=128, shuffled=False, symmetric=True, plain_zeros=False, plain_codes=False, seed=0
):
    codes, zeros, scales, index, values = _integers(n, k, bits, group, shuffled, symmetric, ml_dtypes.bfloat16, seed)
    parts = {"weight_packed": words(codes, bits, 1).view(np.int32), "weight_shape": np.array([n, k])}
    parts = ({"weight": (codes - (1 << bits - 1)).astype(np.int8)} if plain_codes else parts) | {"weight_scale": scales}
    if not symmetric:
        signed = (zeros - (1 << bits - 1)).astype(np.int8)
        parts["weight_zero_point"] = signed if plain_zeros else words(zeros, bits, 0).view(np.int32)
    scheme = {"strategy": "channel"} if group == -1 else {"strategy": "group", "group_size": group}
    scheme |= {"num_bits": bits, "type": "int", "symmetric": symmetric, "actorder": "group" if shuffled else None}
    layout = "int-quantized" if plain_codes else "pack-quantized"
    return parts | ({"weight_g_idx": index} if shuffled else {}), compressed(layout, **scheme), values


def fp8(n, k, block=(128, 128), scale_type=np.float32, name="weight_scale_inv", as_compressed=False, seed=0):
    generator, (down, across) = np.random.default_rng([n, k, seed]), block or (n, k)
    codes = (
        generator.integers(127, size=(n, k), dtype=np.uint8) | generator.integers(2, size=(n, k), dtype=np.uint8) << 7
    )
    shape = -(-n // down), -(-k // across)
    if scale_type in (np.uint8, ml_dtypes.float8_e8m0fnu):
        exponents = generator.integers(112, 118, size=shape, dtype=np.uint8)
        scales, factors = exponents.view(scale_type), 2.0 ** (exponents - 127.0)
    else:
        scales = generator.uniform(1e-4, 1e-3, shape).astype(scale_type)
        factors = scales.astype(np.float64)
    values = E4M3[codes] * factors[np.arange(n) // down][:, np.arange(k) // across]
    parts = {"weight": codes.view(ml_dtypes.float8_e4m3fn), name: scales if block else scales.reshape(())}
    if as_compressed:
        scheme = {"strategy": "block", "block_structure": list(block)} if block else {"strategy": "tensor"}
        return parts, compressed("float-quantized", num_bits=8, type="float", **scheme), values
    return parts, {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}, values


def fp4(n, k, group, seed=0):
    generator = np.random.default_rng([n, k, seed])
    codes, shape = generator.integers(16, size=(n, k), dtype=np.uint8), (n, k // group)
    parts = {"weight_packed": codes[:, ::2] | codes[:, 1::2] << 4}
    if group == 16:
        bits = generator.integers(1, 127, size=shape, dtype=np.uint8)
        parts |= {"weight_scale": bits.view(ml_dtypes.float8_e4m3fn), "weight_global_scale": np.float32([9001.5])}
        factors, layout, strategy = E4M3[bits] / 9001.5, "nvfp4-pack-quantized", "tensor_group"
    else:
        parts["weight_scale"] = generator.integers(115, 124, size=shape, dtype=np.uint8)
        factors, layout, strategy = 2.0 ** (parts["weight_scale"] - 127.0), "mxfp4-pack-quantized", "group"
    settings = compressed(layout, num_bits=4, type="float", strategy=strategy, group_size=group)
    return parts, settings, E2M1[codes] * factors.repeat(group, axis=1)


def mxfp8(n, k):
    parts, _, values = fp8(n, k, (1, 32), np.uint8, "weight_scale")
    return parts, compressed("mxfp8-quantized", num_bits=8, type="float", strategy="group", group_size=32), values


def fp4_in_fp8(n, k, seed=0):
    """Returns one of DeepSeek-V4's experts."""
    theirs, _, values = fp4(n, k, 32, seed)
    parts = {
        "weight": theirs["weight_packed"].view(np.int8),
        "weight_scale_inv": theirs["weight_scale"].view(ml_dtypes.float8_e8m0fnu),
    }
    return parts, {"quant_method": "fp8", "weight_block_size": [128, 128], "expert_dtype": "fp4"}, values


def fbgemm(n, k):
    parts, _, values = fp8(n, k, (1, k), name="weight_scale")
    return parts, {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, values


def quark(n, k):
    parts, _, values = fp8(n, k, None, name="weight_scale")
    scheme = {"weight": {"dtype": "fp8_e4m3", "qscheme": "per_tensor"}}
    return parts, {"quant_method": "quark", "global_quant_config": scheme}, values


def modelopt(n, k, algorithm="NVFP4", seed=0):
    if algorithm == "FP8":
        parts, _, values = fp8(n, k, None, name="weight_scale")
        parts["weight_scale"], values = parts["weight_scale"] * np.float32(2 ** -(seed % 3)), values / 2 ** (seed % 3)
    else:
        (theirs, _, values), factor = fp4(n, k, 16), np.float32(1e-4 + seed * 1e-6)
        parts = {"weight": theirs["weight_packed"], "weight_scale": theirs["weight_scale"], "weight_scale_2": factor}
        values = values * 9001.5 * float(factor)
    parts |= {} if algorithm.startswith("W4A16") else {"input_scale": np.float32(0.5)}
    return parts, {"quant_method": "modelopt", "quant_algo": algorithm}, values


def auto_round(n, k, group=32, seed=0):
    parts, _, values = gptq(n, k, group=group, version="gptq_v2", seed=seed)
    settings = {"quant_method": "auto-round", "packing_format": "auto_round", "bits": 4, "group_size": group}
    return {name: parts[name] for name in ("qweight", "qzeros", "scales")}, settings | {"sym": False}, values


def bitsandbytes(n, k, kind="nf4", block=64, double=False, seed=0):
    generator, table = np.random.default_rng([seed, n, k]), TABLES["nf4" if kind == "nf4" else "bnb_fp4"]
    codes, blocks = generator.integers(16, size=n * k, dtype=np.uint8), -(-n * k // block)
    parts = {"weight": (codes[::2] << 4 | codes[1::2])[:, None], "weight.quant_map": table}
    state = {"quant_type": kind, "blocksize": block, "dtype": "bfloat16", "shape": [n, k]}
    scales = parts["weight.absmax"] = generator.uniform(0.05, 0.2, blocks).astype("f4")
    if double:
        levels, factors = (
            np.linspace(-1, 1, 256, dtype="f4"),
            generator.uniform(0.02, 0.05, -(-blocks // 256)).astype("f4"),
        )
        indices = generator.integers(256, size=blocks, dtype=np.uint8)
        parts |= {"weight.absmax": indices, "weight.nested_quant_map": levels, "weight.nested_absmax": factors}
        state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": 0.1}
        scales = levels[indices] * factors.repeat(256)[:blocks] + np.float32(0.1)
    parts[f"weight.quant_state.bitsandbytes__{kind}"] = np.frombuffer(json.dumps(state).encode(), np.uint8)
    values = table.astype("f8")[codes] * scales.repeat(block)[: n * k]
    return parts, {"quant_method": "bitsandbytes", "load_in_4bit": True}, values.reshape(n, k)


# For each form, what joins a part's name to its projection's, and the writer of one expert's layer.
STACKED_FORMS = {
    "fp8": ("_", lambda n, k, seed: fp8(n, k, (32, 32), seed=seed)),
    "fp4 in fp8": (".", lambda n, k, seed: fp4_in_fp8(n, k, seed)),
    "modelopt fp8": ("_weight_", lambda n, k, seed: modelopt(n, k, "FP8", seed)),
    "modelopt nvfp4": ("_weight_", lambda n, k, seed: modelopt(n, k, "NVFP4", seed)),
    "compressed int4": (".", lambda n, k, seed: packed_integers(n, k, group=32, symmetric=False, seed=seed)),
    "compressed mxfp4": ("_", lambda n, k, seed: fp4(n, k, 32, seed)),
    "gptq": (".", lambda n, k, seed: gptq(n, k, group=32, seed=seed)),
    "awq": (".", lambda n, k, seed: awq(n, k, 32, seed)),
}


def stacked_experts(form, module, count, shapes, k_first=False):
    """Returns the tensors of a module's experts, the settings, and the values of each expert's layers by name.

    GPTQ and AWQ define their own axes, so `k_first` does not apply to them.
    """
    (joint, make), tensors, expected = STACKED_FORMS[form], {}, {}
    for offset, (projection, shape) in enumerate(shapes.items()):
        experts = [make(*shape, offset * count + index) for index in range(count)]
        expected |= {f"{module}.{index}.{projection}": values for index, (_, _, values) in enumerate(experts)}
        for part in experts[0][0]:
            stack = np.stack([parts[part] for parts, _, _ in experts])
            is_turned = k_first and stack.ndim == 3 and "qweight" not in experts[0][0]
            suffix = f".{part}" if joint == "." else f"_{part}".replace("_weight_", joint).removesuffix("_weight")
            tensors[f"{module}.{projection}{suffix}"] = stack.swapaxes(1, 2) if is_turned else stack
    return tensors, experts[0][1], expected


def bitsandbytes_stacks(module, count, shapes, **options):
    """Like `stacked_experts`. bitsandbytes quantizes a stack as one flat array."""
    tensors, expected = {}, {}
    for seed, (projection, (n, k)) in enumerate(shapes.items()):
        parts, settings, values = bitsandbytes(count * n, k, seed=seed, **options)
        (state,) = (part for part in parts if "quant_state" in part)
        text = json.dumps(json.loads(parts[state].tobytes()) | {"shape": [count, n, k]})
        parts[state] = np.frombuffer(text.encode(), np.uint8)
        tensors |= {part.replace("weight", f"{module}.{projection}"): each for part, each in parts.items()}
        expected |= {f"{module}.{e}.{projection}": each for e, each in enumerate(values.reshape(count, n, k))}
    return tensors, settings, expected


def skip_unless_on_the_hub(name, listed_at=None):
    """Our own download lists the files at a revision, which a mirror that serves each of them may still refuse."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url, list_repo_files, model_info

    try:
        get_hf_file_metadata(hf_hub_url(name, "config.json"), timeout=5)
        if listed_at:
            list_repo_files(name, revision=model_info(name, revision=listed_at).sha)
    except Exception as error:
        pytest.skip(f"needs {name} from the Hugging Face hub ({type(error).__name__})")
