"""The suites, and the process that each runs in."""

import importlib
import importlib.metadata
import multiprocessing
import os
import platform
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pycublaslt as lt
from pycublaslt import binding

FOLDERS = {
    "device": (
        *("dense", "plans", "complex", "dense_layers", "layers", "fp8", "kernels"),
        *("quantized", "formats", "policies", "nf4", "prefill", "rows", "portable"),
    ),
    "models": ("mlp", "dense_mlp", "experts", "decoder", "shapes", "generate", "ranks", "training"),
    "resources": ("host", "eager", "warming", "memory", "loading", "plugin"),
    "accuracy": ("embeddings",),
}
SUITES = {suite: f"benchmarks.{folder}.{suite}" for folder, suites in FOLDERS.items() for suite in suites}
TIMES_ITS_COMPILING = {"plugin"}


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


def run_suite(suite):
    """Everything is tuned afresh, but compiled kernels are kept."""
    with tempfile.TemporaryDirectory() as folder:
        if suite in TIMES_ITS_COMPILING:
            # Empty, not disabled: cuDNN's attention plans for each new length, and may compile when it does.
            os.environ |= {"CUDA_CACHE_PATH": f"{folder}/cuda", "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor"}
        else:
            kernels = lt.cache_dir().absolute() / "kernels"
            kernels.mkdir(parents=True, exist_ok=True)
            Path(folder, "kernels").symlink_to(kernels)
        os.environ["PYCUBLASLT_CACHE_DIR"] = folder
        import cupy
        import torch

        torch.manual_seed(0)
        torch.cuda.set_stream(torch.cuda.Stream())
        cupy.cuda.Stream.from_external(torch.cuda.current_stream()).use()
        return importlib.import_module(SUITES[suite]).run()


def in_a_new_process(function, *arguments):
    """So that no suite inherits another's memory, plans or failure."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()
