"""Runs one MLP of the published GPT-2 through tuned plans, and compares it with float64. Needs the `examples` extra."""

import argparse
import sys
from pathlib import Path

import numpy as np
from common import announce_device
from mlp import ERROR_LIMITS, run_mlp
from safetensors import SafetensorError, safe_open

TENSORS = ("ln_2.weight", "ln_2.bias", "mlp.c_fc.weight", "mlp.c_fc.bias", "mlp.c_proj.weight", "mlp.c_proj.bias")


def weights_file(model):
    path = Path(model)
    if path.exists() or path.suffix == ".safetensors":
        return path / "model.safetensors" if path.is_dir() else path
    from huggingface_hub import hf_hub_download

    return hf_hub_download(model, "model.safetensors")


def load_block(model, block):
    with safe_open(weights_file(model), "numpy") as file:
        stored = {name.removeprefix("transformer."): name for name in file.keys()}  # noqa: SIM118
        wanted = [f"h.{block}.{name}" for name in TENSORS]
        if missing := [name for name in wanted if name not in stored]:
            raise ValueError(f"it has no {', '.join(missing)}")
        return [file.get_tensor(stored[name]) for name in wanted]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", nargs="?", default="openai-community/gpt2", help="a hub name, folder or safetensors file"
    )
    parser.add_argument("--block", type=int, default=0)
    parser.add_argument("--rows", type=int, default=1024, help="tokens")
    options = parser.parse_args()
    try:
        gain, shift, *weights = load_block(options.model, options.block)
    except (OSError, ValueError, SafetensorError) as error:
        sys.exit(f"cannot load block {options.block} of {options.model}: {error}")

    announce_device()
    # What the block's own layer norm makes of seeded hidden states.
    x = np.random.default_rng(0).standard_normal((options.rows, len(gain))) * gain + shift
    for dtype in ERROR_LIMITS:
        for name, plan in run_mlp([x, *weights], dtype).items():
            fused = " + ".join(plan.choice["fused"]) or "nothing"
            print(f"  {name:5}{plan.route}, fusing {fused}, from: {plan.source}")


if __name__ == "__main__":
    main()
