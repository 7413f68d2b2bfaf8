"""Time and memory of the readers at ten times the usual size: python -m benchmarks.resources.scaling. Needs no GPU."""

import json
import os
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import pycublaslt as lt
from pycublaslt.cli import cache

from ..report import Report


def checkpoint(folder, layers, rows):
    """A shard for every 30 layers, and a config that names each layer."""
    parts = {"weight": np.ones((rows, 1024), np.int8), "weight_scale": np.ones((rows, 1), np.float32)}
    names, places = [f"layers.{index}.up" for index in range(layers)], {}
    for first in range(0, layers, 30):
        tensors = {f"{name}.{part}": array for name in names[first : first + 30] for part, array in parts.items()}
        save_file(tensors, folder / f"{first}.safetensors")
        places |= dict.fromkeys(tensors, f"{first}.safetensors")
    groups = {"all": {"targets": names, "weights": {"strategy": "channel"}}}
    (folder / "quantize_config.json").write_text(json.dumps({"config_groups": groups}))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return lambda: [layer.name for layer in lt.load_checkpoint(folder, "cpu").values()]


def cache_folder(folder, entries):
    os.environ["PYCUBLASLT_CACHE_DIR"] = str(folder)
    problems = [[lt.Spec(shape, "fp32", device="cpu") for shape in ((1, 2), (2, n + 1))] for n in range(entries)]
    for specs in problems:
        lt.plan_matmul(*specs, tune="measure")

    def read():
        lt.clear_memory_cache()
        return [lt.plan_matmul(*specs, tune="cached").source for specs in problems], cache.listing(None)

    return read


CASES = {
    "300 layers": lambda folder, times: checkpoint(folder, 300 * times, 8),
    "a layer of 16 MB": lambda folder, times: checkpoint(folder, 1, 16384 * times),
    "300 cache entries": lambda folder, times: cache_folder(folder, 300 * times),
}


def measure(prepare, times):
    with tempfile.TemporaryDirectory() as folder:
        read, seconds = prepare(Path(folder), times), []
        for _ in range(3):
            start = time.process_time()
            read()
            seconds.append(time.process_time() - start)
        tracemalloc.start()
        read()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return min(seconds), peak / 2**20


def main():
    report = Report("Readers at ten times the size")
    for name, prepare in CASES.items():
        usual, large = measure(prepare, 1), measure(prepare, 10)
        for unit, before, after in zip(("seconds", "MiB"), usual, large):
            report.rows.append({"reading": f"{name}, {unit}", "usual": before, "ten times": after})
            report.target(f"{name}, growth of {unit}", after / before, at_most=15)
    print(report)


if __name__ == "__main__":
    main()
