"""What the tests of torch's modules share."""

import ml_dtypes
import torch
import torch.nn.functional as F

ACTIVATE = {
    None: lambda z: z,
    "relu": F.relu,
    "gelu": lambda z: F.gelu(z, approximate="tanh"),
    "gelu_erf": F.gelu,
    "relu2": lambda z: F.relu(z) ** 2,
    "silu": F.silu,
}


def normal(*shape, device="cpu", dtype=torch.bfloat16, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape))).to(device, dtype)


def on_host(tensor):
    tensor = tensor.detach().cpu()
    return tensor.float().numpy().astype(ml_dtypes.bfloat16) if tensor.dtype == torch.bfloat16 else tensor.numpy()


def values_of(module):
    return module.weight.dequantize() if hasattr(module.weight, "policy") else module.weight


def assert_close(found, exact, limit):
    """Every element, to a share of its own size plus a typical one."""
    exact = exact.detach().double().cpu()
    typical = float(exact.square().mean().sqrt())
    torch.testing.assert_close(found.detach().double().cpu(), exact, rtol=limit, atol=limit * typical)
