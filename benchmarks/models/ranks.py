"""One rank's decode step for Llama 3 70B under tensor parallelism, on a single GPU.

The model has the shapes of one rank's shards, and transformers' parallel styles on an NCCL group of one rank. Its
collectives therefore move nothing, and the rate of several GPUs is only a projection from an assumed latency.
"""

import copy
import gc

import torch.distributed as dist
import transformers
from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES

from ..report import Report
from .generate import COMMON, PROMPT, deepened, dense_model, quantized, rate

LAYERS, COLLECTIVE_US = 80, 10


def one_ranks_model(ranks, mesh):
    sizes = {"num_attention_heads": 64, "num_key_value_heads": 8, "intermediate_size": 28672, "vocab_size": 128256}
    sizes = {name: size // ranks for name, size in sizes.items()}
    dense = dense_model(
        transformers.LlamaConfig(**COMMON, **sizes, hidden_size=8192, head_dim=128, num_hidden_layers=2)
    )
    model = quantized(type(dense), dense.config, dense.state_dict())
    deepened(model, lambda layer: copy.deepcopy(layer, {id(model.config): model.config}), LAYERS)
    for name, layer in model.named_modules():
        if name.endswith("_proj"):
            style = "rowwise" if name.endswith(("o_proj", "down_proj")) else "colwise"
            ALL_PARALLEL_STYLES[style].install_forward(layer, mesh)
    return model


def run():
    report = Report(f"One rank of Llama 3 70B in INT4, batch 1, after a prompt of {PROMPT} tokens")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    mesh = dist.init_device_mesh("cuda", (1,))
    for ranks in (2, 4, 8):
        step = 1e3 / rate(one_ranks_model(ranks, mesh), more=100)
        projected = 1e3 / (step + (2 * LAYERS + 1) * COLLECTIVE_US / 1e3)
        name = f"tokens a second, projected with {COLLECTIVE_US} µs for each collective"
        report.rows.append({"ranks": ranks, "measured step, ms": step, name: projected})
        gc.collect()
    dist.destroy_process_group()
    return report
