"""Decodes under a graph with transformers' parallel styles on one NCCL rank: nccl_worker.py FILE."""

import sys
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES

import pycublaslt as lt
from pycublaslt.transformers import PycublasltConfig, decoding
from tests.support.processes import end_rank
from tests.support.split_model_worker import SIZES

if __name__ == "__main__":
    dist.init_process_group("nccl", f"file://{sys.argv[1]}", world_size=1, rank=0)
    torch.manual_seed(0)
    dense = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES | {"initializer_range": 0.2}))
    options = {"quantization_config": PycublasltConfig(lt.PerGroupInt4(32)), "device_map": "cuda"}
    model = type(dense).from_pretrained(None, config=dense.config, state_dict=dense.state_dict(), **options)
    tokens, greedy = torch.arange(3, 13, device="cuda")[None], {"min_new_tokens": 20, "max_new_tokens": 20}
    expected, mesh = model.generate(tokens, **greedy), dist.init_device_mesh("cuda", (1,))
    for name, layer in model.named_modules():  # transformers itself splits nothing for one rank
        if name.endswith("_proj"):
            ALL_PARALLEL_STYLES["rowwise" if name.endswith(("o_proj", "down_proj")) else "colwise"].install_forward(
                layer, mesh
            )
    captured, all_reduce = [], dist.all_reduce

    def averaged(x, **options):
        """For one rank's sum NCCL launches nothing, but for a scaled sum it runs a kernel."""
        captured.append(torch.cuda.is_current_stream_capturing())
        return all_reduce(x.mul_(0.5), dist._make_nccl_premul_sum(2.0), **options)

    with mock.patch.object(dist, "all_reduce", averaged):
        assert torch.equal(model.generate(tokens, **greedy), expected)
    assert captured == [False, False, True, True], captured
    assert decoding.describe(model) == "generate decodes under a CUDA graph."
    end_rank()
