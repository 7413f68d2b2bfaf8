"""Generates text with a quantized model that is split over several GPUs or, without any, over CPU processes.

torchrun --nproc-per-node 3 examples/tensor_parallel.py HuggingFaceTB/SmolLM2-135M-Instruct --policy int8
"""

import argparse
import os

import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.distributed import DistributedConfig

import pycublaslt as lt
from pycublaslt.transformers import PycublasltConfig

POLICIES = {"int4": lt.PerGroupInt4(128), "int8": lt.PerChannelInt8()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder, or a name on the Hugging Face Hub")
    parser.add_argument("--policy", choices=POLICIES, help="leave it out for a checkpoint that is already quantized")
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--tokens", type=int, default=16)
    arguments = parser.parse_args()
    if "WORLD_SIZE" not in os.environ:
        parser.error("start this script with torchrun")

    model = AutoModelForCausalLM.from_pretrained(
        arguments.model,
        quantization_config=PycublasltConfig(POLICIES.get(arguments.policy)),
        distributed_config=DistributedConfig(tp_size=int(os.environ["WORLD_SIZE"])),
    )
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    inputs = tokenizer(arguments.prompt, return_tensors="pt").to(model.device)
    tokens = model.generate(**inputs, max_new_tokens=arguments.tokens, do_sample=False)  # on every rank
    if dist.get_rank() == 0:
        held = sum(each.nbytes for each in model.parameters() if isinstance(each, lt.QuantizedWeight))
        print(f"Each of {dist.get_world_size()} ranks holds {held / 1e6:.1f} MB of quantized weights.")
        print(tokenizer.decode(tokens[0]), flush=True)
    dist.destroy_process_group()
    if model.device.type == "cpu":  # gloo's threads are still alive, and can abort Python while it shuts down
        os._exit(0)


if __name__ == "__main__":
    main()
