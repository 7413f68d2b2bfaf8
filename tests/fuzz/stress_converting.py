"""Converts a model on a full GPU, so nothing else may be using it."""

import os
import sys
import tempfile

import torch

import pycublaslt as lt
import pycublaslt.torch as ltt
from tests.fuzz.stress import MIB, leaving
from tests.support.backends import Cuda
from tests.support.tensors import assert_close, values_of
from tests.support.weights import INT4

LAYERS, WIDTH = 128, 4096
LAYER_MIB = 2 * WIDTH * WIDTH // MIB


def dense_layer(seed):
    torch.manual_seed(seed)
    return torch.nn.Linear(WIDTH, WIDTH, False, "cuda", torch.bfloat16)


def check_every_layer(model):
    x = torch.randn(2, WIDTH, device="cuda", dtype=torch.bfloat16)
    for seed, layer in enumerate(model):
        weight = dense_layer(seed).weight.detach()
        assert torch.equal(values_of(layer), lt.quantize(weight, INT4).dequantize() if layer.is_quantized else weight)
        assert_close(layer(x), x.double() @ values_of(layer).double().T, 0.02)


def main():
    gpu = Cuda()
    # In the first case no kernel is loaded yet. In the last, a state_dict keeps the dense weights alive.
    for spare, is_held in ((LAYER_MIB, False), (512, False), (0, False), (0, True)):
        model = torch.nn.ModuleList(map(dense_layer, range(LAYERS)))
        held = model.state_dict() if is_held else {}
        torch.cuda.empty_cache()
        with leaving(gpu, spare * MIB):
            try:
                ltt.convert(model, INT4)
            except lt.OutOfMemoryError as error:
                print(error)
        done = sum(layer.is_quantized for layer in model)
        print(f"{spare} MiB free{', dense weights held' * is_held}: {done} of {LAYERS} layers", flush=True)
        assert done < LAYERS if is_held else done == LAYERS or not spare
        check_every_layer(model)
        if done < LAYERS:
            assert all(layer.is_quantized for layer in ltt.convert(model, INT4))
            check_every_layer(model)
        del model, held


if __name__ == "__main__":
    if not lt.gpu_available():
        sys.exit("Running out of GPU memory needs an NVIDIA GPU, and none was found.")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PYCUBLASLT_CACHE_DIR"] = folder
        main()
