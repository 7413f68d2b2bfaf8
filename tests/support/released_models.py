"""The torch models that users stored with release 6495535. Run under that release, this wrote tests/data/models-v1."""

import copy
from pathlib import Path

import torch
import transformers
from torch import nn

import pycublaslt as lt
import pycublaslt.torch as ltt

FOLDER = Path(__file__).parents[1] / "data/models-v1"
TOKENS = torch.arange(3, 13).view(2, 5)
ROWS = torch.linspace(-2, 2, 3 * 32).view(3, 32)


def moe():
    sizes = {"vocab_size": 32, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 16}
    experts = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    config = transformers.Qwen3MoeConfig(**sizes, **experts, num_key_value_heads=1, initializer_range=0.2)
    return transformers.Qwen3MoeForCausalLM(config).eval()


def gpt2():
    sizes = {"vocab_size": 32, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 8, "initializer_range": 0.2}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=1, eos_token_id=1)).eval()


def conv1d_layers():
    """A square layer that is used twice, and two that are not square, of which the last is quantized."""
    square, wide, last = (transformers.Conv1D(*sizes) for sizes in ((32, 32), (48, 32), (16, 48)))
    layers = ltt.convert(nn.Sequential(square, square, wide, last))
    ltt.convert(last, lt.PerChannelInt8())
    return layers


def write():
    torch.manual_seed(0)
    FOLDER.mkdir()
    mixture = ltt.fuse(ltt.convert(moe(), lt.PerGroupInt4(32), skip="lm_head"))
    dense, layers = ltt.convert(gpt2()), conv1d_layers()
    ltt.save_model(mixture, FOLDER / "moe-save-model")
    copy.deepcopy(mixture).save_pretrained(FOLDER / "moe-save-pretrained")
    torch.save({"moe": mixture.state_dict(), "gpt2": dense.state_dict()}, FOLDER / "state-dicts.pt")
    torch.save(layers, FOLDER / "conv1d-layers.pt")
    program = torch.export.export(layers, (ROWS,))
    for node in program.graph.nodes:  # which would name the files of the machine that wrote them
        node.meta.pop("stack_trace", None)
    torch.export.save(program, FOLDER / "exported.pt2")
    with torch.no_grad():
        results = {"moe": mixture(TOKENS).logits, "gpt2": dense(TOKENS).logits, "layers": layers(ROWS)}
    torch.save(results, FOLDER / "expected.pt")


if __name__ == "__main__":
    write()
