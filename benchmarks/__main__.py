"""Runs the benchmarks on the current GPU: python -m benchmarks [suite ...]. Needs torch."""

import argparse
import dataclasses
import importlib
import importlib.metadata
import json
import os
import platform
import sys
import tempfile
from pathlib import Path

import pycublaslt as lt
from pycublaslt import binding

from . import picture

FOLDERS = {
    "device": (
        *("dense", "complex", "dense_layers", "layers", "fp8", "kernels"),
        *("quantized", "formats", "nf4", "prefill", "rows"),
    ),
    "models": ("mlp", "dense_mlp", "experts", "decoder", "shapes", "generate", "mixture"),
    "resources": ("host", "eager", "warming", "memory", "loading"),
    "accuracy": ("embeddings",),
}
SUITES = {suite: f"benchmarks.{folder}.{suite}" for folder, suites in FOLDERS.items() for suite in suites}


def versions():
    import torch

    wanted = (
        "torch",
        "cupy-cuda12x",
        "cupy-cuda13x",
        "cuda-bindings",
        "nvmath-python",
        "humming-kernels",
        "bitsandbytes",
        "transformers",
    )
    installed = {package.name.replace("_", "-"): package.version for package in importlib.metadata.distributions()}
    return {
        "GPU": torch.cuda.get_device_name(),
        "Python": platform.python_version(),
        "pycublaslt": lt.__version__,
        "cuBLASLt": binding.version(),
        "CUDA": torch.version.cuda,
        **{name: installed[name] for name in wanted if name in installed},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--json", type=Path, default=Path("benchmark-results/results.json"))
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {', '.join(unknown)}")
    if not lt.gpu_available():
        sys.exit("The benchmarks need an NVIDIA GPU, and none was found.")
    import cupy
    import torch

    torch.manual_seed(0)
    torch.cuda.set_stream(torch.cuda.Stream())
    cupy.cuda.Stream.from_external(torch.cuda.current_stream()).use()
    results = {"versions": versions()}
    print(", ".join(f"{name} {version}" for name, version in results["versions"].items()))
    options.json.parent.mkdir(parents=True, exist_ok=True)
    kernels = lt.cache_dir().absolute() / "kernels"
    kernels.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernels").symlink_to(kernels)
        os.environ["PYCUBLASLT_CACHE_DIR"] = folder  # everything is tuned afresh, but not compiled afresh
        for suite in options.suites or SUITES:
            report = importlib.import_module(SUITES[suite]).run()
            print(f"\n{report}", flush=True)
            results[suite] = dataclasses.asdict(report)
            options.json.write_text(json.dumps(results, indent=1))
    picture.draw(results, options.json.parent)


if __name__ == "__main__":
    main()
