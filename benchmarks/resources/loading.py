"""Time and memory of loading a 4 GB GPTQ checkpoint from the page cache, in a new process."""

import json
import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import cupy
import numpy as np
from safetensors.numpy import save_file

import pycublaslt as lt

from ..report import Report

BLOCKS, MIB = 36, 1 << 20
SHAPES = {"q": (4096, 4096), "k": (1024, 4096), "v": (1024, 4096), "o": (4096, 4096)}
SHAPES |= {"gate": (14336, 4096), "up": (14336, 4096), "down": (4096, 14336)}


def generate(folder):
    generator, block, places = np.random.default_rng(0), {}, {}
    for name, (n, k) in SHAPES.items():
        block[f"{name}.qweight"], block[f"{name}.qzeros"] = (
            generator.integers(-(2**31), 2**31, shape, np.int32) for shape in ((k // 8, n), (k // 128, n // 8))
        )
        block[f"{name}.scales"] = generator.uniform(1e-3, 1e-2, (k // 128, n)).astype(np.float16)
        block[f"{name}.g_idx"] = np.arange(k, dtype=np.int32) // 128
    for index in range(BLOCKS):
        tensors = {f"layers.{index}.{name}": array for name, array in block.items()}
        save_file(tensors, folder / f"{index}.safetensors")
        places |= dict.fromkeys(tensors, f"{index}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 128, "sym": False}))


def used_bytes():
    """On the GPU by the driver's count, and on the host without mapped files."""
    free, total = cupy.cuda.runtime.memGetInfo()
    return total - free, 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def load(folder):
    samples, done = [used_bytes()], threading.Event()

    def watch():
        while not done.wait(0.002):
            samples.append(used_bytes())

    watcher, start = threading.Thread(target=watch, daemon=True), time.perf_counter()
    watcher.start()
    layers = dict(lt.load_checkpoint(folder))
    seconds = time.perf_counter() - start
    done.set()
    watcher.join()
    (gpu, host), sizes = zip(*samples, used_bytes()), [layer.weight.nbytes for layer in layers.values()]
    mib = {
        "weights": sum(sizes),
        "largest layer": max(sizes),
        "GPU, peak": max(gpu) - gpu[0],
        "GPU, after": gpu[-1] - gpu[0],
        "host, peak": max(host),
    }
    return {"seconds": seconds} | {name: size / MIB for name, size in mib.items()}


def run():
    with tempfile.TemporaryDirectory() as folder:
        generate(Path(folder))
        size = sum(path.stat().st_size for path in Path(folder).iterdir())
        row = json.loads(subprocess.check_output([sys.executable, "-m", __name__, folder]))
    report = Report(f"Loading {size / 1e9:.2f} GB of GPTQ layers; memory in MiB", [row])
    report.target("seconds", row["seconds"], at_most=10)
    report.target("host memory beyond mapped files", row["host, peak"], at_most=round(1e9 / MIB))
    report.target(
        "GPU memory beyond the weights", row["GPU, peak"] - row["weights"], at_most=round(row["largest layer"])
    )
    return report


if __name__ == "__main__":
    print(json.dumps(load(sys.argv[1])))
