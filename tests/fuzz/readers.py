"""Damages checkpoints and cache entries at random, and reads them under a cap on time and memory.

Nothing but `lt.Error` may come out. A failure names its seed, which `--seed N --cases 1` runs again.
"""

import argparse
import collections
import json
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import numpy as np

import pycublaslt as lt
from pycublaslt import cli
from pycublaslt.planning import cache
from tests.support.published import (
    SAMPLE_NAMES,
    SAMPLES,
    STACKED_FORMS,
    bitsandbytes,
    bitsandbytes_stacks,
    fbgemm,
    named,
    stacked_experts,
    write,
)

SECONDS, SPARE_BYTES = 5, 1 << 30
FOLDERS = [*(SAMPLES / name for name in SAMPLE_NAMES), *[SAMPLES.parent / "saved-v1"] * 3]
NUMBERS = [0, 1, -1, 2, 3, 4, 8, 16, 17, 128, 2**24, 2**31, 2**63, 10**30, -(10**9), 0.5, 1e308, float("nan")]
WORDS = [
    "",
    "\0",
    "\ud800",
    "../x",
    "x" * 5000,
    "(",
    "re:(.*)*(.*)*(.*)*x$",
    "re:(a{9999}){9999}",
    "re:(?R)",
    "re:" + "(" * 3000,
]
WORDS += [
    "gptq",
    "gptq_v2",
    "awq",
    "fp8",
    "bitsandbytes",
    "modelopt",
    "nvfp4",
    "mxfp4",
    "mxfp8",
    "fp8_pb_wo",
    "mixed_precision",
    "fp4",
    "auto-round",
    "auto_round:auto_awq",
    "quark",
    "per_channel",
    "fbgemm_fp8",
    "compressed-tensors",
    "pycublaslt",
    "group",
    "tensor",
    "block",
    "float",
    "int",
]
TYPES = [
    "F64",
    "F32",
    "F16",
    "BF16",
    "I64",
    "I32",
    "I16",
    "I8",
    "U8",
    "U32",
    "BOOL",
    "F8_E4M3",
    "F8_E5M2",
    "F8_E8M0",
    "F4",
    "C64",
]


def any_value(generator):
    plain = generator.choice([generator.choice(NUMBERS), generator.choice(WORDS), None, True, False])
    return generator.choice(
        [plain, plain, plain, [plain], [plain, plain], {str(plain).removeprefix("re:"): {}}, {"a": plain}, [], {}]
    )


def mutate(document, generator):
    """One value is replaced, removed, or given another name."""
    places, pending = [], [document]
    while pending:
        holder = pending.pop()
        for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
            places.append((holder, key))
            pending += [holder[key]] * isinstance(holder[key], dict | list)
    holder, key = generator.choice(places)
    if (action := generator.random()) < 0.15:
        del holder[key]
    elif action < 0.3 and isinstance(holder, dict):
        holder[generator.choice([*WORDS, "dynamic", "group_size", "block_structure", "weight_block_size"])] = (
            holder.pop(key)
        )
    else:
        holder[key] = generator.choice(NUMBERS) if type(holder[key]) is int and action < 0.8 else any_value(generator)


def scramble(content, generator):
    at = generator.randrange(len(content))
    return generator.choice([content[:at], content[:at] + generator.randbytes(4) + content[at + 4 :], content[:at] * 2])


def change_a_tensor(content, generator):
    """The file stays well formed, so that the change gets past its library."""
    start = 8 + int.from_bytes(content[:8], "little")
    header, data = json.loads(content[8:start]), bytearray(content[start:])
    name = generator.choice(sorted(header.keys() - {"__metadata__"}))
    entry, (low, high), action = header[name], header[name]["data_offsets"], generator.randrange(4)
    if "quant_state" in name:  # JSON in a tensor, which must keep its length
        mutate(state := json.loads(data[low:high]), generator)
        data[low:high] = json.dumps(state, separators=(",", ":")).encode().ljust(high - low)[: high - low]
    elif action == 0:
        parts = sorted(
            {other.rpartition(".")[2] for other in header} | {"bias", "weight", "g_idx", "weight_g_idx", "scale"}
        )
        header[f"{name.rpartition('.')[0]}.{generator.choice(parts)}"] = header.pop(name)
    elif action == 1:
        entry["dtype"] = generator.choice(TYPES)
        bits = 8 if entry["dtype"] == "BOOL" else int(entry["dtype"].partition("_")[0].lstrip("BFIUC"))
        rows = entry["shape"][:-1]
        entry["shape"] = [*rows, (high - low) * 8 // bits // int(np.prod(rows))]
    elif action == 2:
        entry["shape"] = generator.choice([entry["shape"][::-1], [1, *entry["shape"]], [int(np.prod(entry["shape"]))]])
    else:
        at = low + generator.randrange(high - low) // 4 * 4
        for byte, value in zip(
            range(at, high), generator.choice([b"\xff" * 4, bytes(4), b"\0\0\0\x7f", generator.randbytes(4)])
        ):
            data[byte] = value
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def damage(path, generator):
    content = path.read_bytes()
    if generator.random() < 0.15:
        return path.write_bytes(scramble(content, generator))
    if path.suffix == ".safetensors":
        return path.write_bytes(change_a_tensor(content, generator))
    mutate(document := json.loads(content), generator)
    if document.pop("checksum", None) and generator.random() < 0.9:  # sealed again, as no accident would
        document["checksum"] = cache._digest(document)
    return path.write_text(json.dumps(document))


def read_a_checkpoint(folder, generator):
    source = generator.choice([*FOLDERS, *STACKED_FORMS, fbgemm, bitsandbytes, bitsandbytes_stacks])
    if isinstance(source, Path):
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns("expected*"))
    elif source in STACKED_FORMS:
        first = generator.choice([{"gate_up_proj": (64, 64)}, {"gate_proj": (32, 64), "up_proj": (32, 64)}])
        stacks = stacked_experts(source, "experts", 2, first | {"down_proj": (64, 32)}, generator.random() < 0.5)
        write(folder, *stacks[:2], hidden_size=64, intermediate_size=32)
    elif source is bitsandbytes_stacks:
        shapes = {"gate_up_proj": (64, 64), "down_proj": (64, 32)}
        write(folder, *source("experts", 2, shapes, double=generator.random() < 0.5)[:2])
    else:  # no sample has FBGEMM's format, or bitsandbytes' blocks that fit no group
        parts, settings, _ = source(16, 40)
        write(folder, named("a", parts), settings)
    for path in generator.sample(sorted(folder.iterdir()), generator.choice([1, 1, 2])):
        damage(path, generator)
    layers = lt.load_checkpoint(folder, "cpu")
    for layer in layers.values():
        assert not hasattr(layer.weight, "policy") or np.isfinite(layer.weight.dequantize()).all()
        layer(np.ones(layer.in_features, layer.dtype.numpy))
    dict(layers.tensors)


def read_a_cache_entry(folder, generator):
    os.environ["PYCUBLASLT_CACHE_DIR"], x = str(folder), np.ones((3, 8), "f4")
    lt.plan_matmul(x, x.T, activation="relu", tune="measure")
    damage(next(folder.glob("plans/*")), generator)
    lt.clear_memory_cache()
    cli._render(cli.cache.listing(None))
    plan = lt.plan_matmul(x, x.T, activation="relu", tune=generator.choice(["auto", "cached", "measure", "exhaustive"]))
    assert plan.describe() and (plan.execute(x, x.T) == 8).all()


def run_seed(seed):
    generator = random.Random(seed)
    with tempfile.TemporaryDirectory() as folder:
        signal.alarm(SECONDS)
        try:
            (read_a_checkpoint if seed % 4 else read_a_cache_entry)(Path(folder, "case"), generator)
        except lt.OutOfMemoryError:
            raise
        except lt.Error:
            return "refused"
        finally:
            signal.alarm(0)
    return "read"


def on_alarm(*_):
    raise SystemError(f"it took more than {SECONDS} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the first")
    parser.add_argument("--cases", type=int, default=20_000)
    options, outcomes = parser.parse_args(), collections.Counter()
    signal.signal(signal.SIGALRM, on_alarm)
    warnings.simplefilter("error", RuntimeWarning)
    np.ones((512, 512)) @ np.ones((512, 512))  # BLAS maps its buffers
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + SPARE_BYTES,) * 2)
    for seed in range(options.seed, options.seed + options.cases):
        try:
            outcomes[run_seed(seed)] += 1
        except Exception:
            outcomes["failed"] += 1
            print(f"seed {seed}: {traceback.format_exc(limit=-3)}".encode(errors="replace").decode()[:2000])
    print(dict(outcomes))
    return bool(outcomes["failed"])


if __name__ == "__main__":
    sys.exit(main())
